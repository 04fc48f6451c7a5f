"""The exact posterior of a model's weights, by HMC, to judge its variational one by."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _checks, _cuda_graph, _random, samplers
from pbnn_core.models._batched import chunks, inputs
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.batches import TensorBatches
from pbnn_core.models.likelihoods import log_prob_of_rows
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors.samples import Padding, Samples, mixing, with_gradient_alone
from pbnn_core.models.predictive import Predictive
from pbnn_core.models.training import fused_force


class HMCReference:
    """Draws from a model's exact posterior. Making one runs the sampler, on all rows at once.

    The model is not changed. Its prior and likelihood, as given or as inferred, define the target,
    with layers in eval
    mode and any learned noise held at its fitted value. Chains start at draws from the model's
    own posterior, so fit it first, and see :meth:`mixing` before you trust the result.

    Args:
        model: A :class:`PartialBayes`.
        x: The training inputs.
        y: Their targets, unless ``x`` holds them as ``"labels"``.
        over: ``"marked"`` samples each member's Bayesian weights, given its points. ``"all"``
            gives every trainable weight the prior. The members are then just starts for one
            posterior: use several, since chains from one start may all miss the same mode.
        chains: Chains a member.
        seed: Fixes the starts and the sampler.
        options: For :func:`pbnn_core.samplers.hmc`, such as ``draws``, ``warmup`` and ``steps``.

    Example:
        >>> import pbnn_core as pb
        >>> x = torch.linspace(-1, 1, 20)[:, None]
        >>> noise = pb.GaussianLikelihood(std=0.1)
        >>> model = pb.PartialBayes(lambda: pb.mlp(1, 1), fraction=1, likelihood=noise, seed=0)
        >>> exact = pb.HMCReference(model, x, 2 * x, draws=100, warmup=100, steps=4, seed=0)
        >>> exact.predict(x[-1:]).mean.round(decimals=1)
        tensor([[2.]])
        >>> bool(exact.mixing(x)["r_hat"].max() < 1.05)
        True
    """

    #: The sampler's result. Chain ``c`` of member ``m`` is number ``c * members + m``. Positions
    #: are measured from the prior's centre, and padded to the largest member's count.
    chains: samplers.Chains

    def __init__(
        self,
        model: PartialBayes,
        x: Inputs,
        y: Any = None,
        *,
        over: str = "marked",
        chains: int = 4,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, PartialBayes):
            raise TypeError(f"model must be a PartialBayes, got {type(model).__name__}")
        _checks.one_of("over", over, ("marked", "all"))
        chains, seed = _checks.count("chains", chains), _random.resolve(seed)
        if over == "marked" and not all(model.bayesian_counts):
            raise ValueError(
                f"each member needs a Bayesian weight, but they have {model.bayesian_counts}; "
                "pick members as model[1:], or pass over='all'"
            )
        data = TensorBatches(model, x, y).checked()
        x, y, like = data.x, data.y, model.weight_layout.loc

        self._one_target = over == "all"
        self._network = copy.deepcopy(model.batched_network)
        self._prior = copy.deepcopy(model.prior).requires_grad_(False)
        self._likelihood = copy.deepcopy(model.likelihood).eval().requires_grad_(False)
        self._layout = _centred_layout(model, over)
        start = self._layout.gather(_starts(model, self._layout, chains, seed))
        self._padding = Padding(self._layout.counts, like.device)
        if model.prior.dimension not in (None, self._padding.shape[1]):
            raise ValueError(
                f"prior is over {model.prior.dimension} weights, but over='all' samples "
                f"{self._padding.shape[1]}"
            )
        self._unit: Any = 1
        if model.inferred.get("method") == "sampling":  # it found a scale for each weight
            variances = 1 / model.weight_posterior.get_buffer("inclusion")
            self._unit = self._padding.add(variances.sqrt().expand(chains, -1), fill=1)
        log_prob = functools.partial(self._log_prob, x=x, y=y)
        index = model.weight_layout.index if over == "marked" else self._layout.index
        force = fused_force.force(model, x, y, index=index, padding=self._padding, chains=chains)
        options.setdefault("force", None if isinstance(self._unit, Tensor) else force)
        self.chains = samplers.hmc(
            log_prob if self._network.recurrent else _cuda_graph.capturable(log_prob),
            self._padding.add(start),
            seed=seed,
            **options,
        )

    def predict(self, x: Inputs, *, chunk_size: int | None = None) -> Predictive:
        """The equal mixture over all draws of all chains, like :meth:`PartialBayes.predict`."""
        draws = self._padding.remove(self.chains.draws)
        posterior = Samples(self._layout.counts, draws[0])
        posterior.deviations = draws.T
        parts = self._network, self._layout, posterior
        outputs = chunks.outputs(*parts, x, samples=len(draws), chunk_size=chunk_size)
        return Predictive(outputs, copy.deepcopy(self._likelihood))

    def mixing(self, x: Inputs) -> dict[str, Tensor]:
        """``"r_hat"`` and ``"effective_sample_size"`` of the predicted mean at each row of ``x``.

        Weights are no guide: swapping two hidden units changes them and no prediction. With
        ``over="marked"`` each member has its own posterior, and this gives the worst of them.
        """
        shape = len(self.chains.draws), -1, 1 if self._one_target else self._layout.members
        r_hat, size = mixing(self.predict(x), lambda f: f.reshape(*shape, *f.shape[2:])).values()
        return {"r_hat": r_hat.amax(1), "effective_sample_size": size.amin(1)}

    def _log_prob(self, position: Tensor, x: Inputs, y: Tensor) -> Tensor:
        def log_likelihood(position: Tensor) -> Tensor:
            draws = self._layout.bayesian_means() + self._padding.remove(position)
            output = self._network(self._layout, draws, x, training=False, widened=True)
            return log_prob_of_rows(self._likelihood, output, y).sum(2).flatten()

        if self._network.is_mlp:
            total = log_likelihood(position)
        else:  # it may have a checkpoint, which the sampler's autograd.grad cannot pass
            total = with_gradient_alone(log_likelihood, position)
        return total + self._padding.log_prior(self._prior, position / self._unit)


def _centred_layout(model: PartialBayes, over: str) -> Layout:
    """The model's weights, with those to be sampled at the prior's centre."""
    dense, trainable = model.weight_layout.dense(), model.weight_layout.trainable
    for name in trainable:
        dense["mask"][name] = sampled = dense["mask"][name] | (over == "all")
        dense["mean"][name] = torch.where(
            sampled, dense["center"].get(name, 0), dense["mean"][name]
        )
    return model.weight_layout.repacked(dense, train_points=False).requires_grad_(False)


def _starts(model: PartialBayes, layout: Layout, chains: int, seed: int) -> Tensor:
    """``[chains, members, P]``: Gaussian draws with the model's means and stds, measured from the
    means of ``layout``."""
    generator = _random.generator(_random.derive(seed, "start"), layout.loc.device)
    if model.inferred.get("method") == "sampling":  # the average of its chains is no network
        draws = model.draw_weights(chains, generator=generator).detach()
        return draws - layout.means()
    marginals, centres, starts = model.posterior(), layout.dense()["mean"], {}
    for name in layout.trainable:
        mean, std = marginals[name]
        noise = mean.new_empty(chains, *mean.shape).normal_(generator=generator)
        starts[name] = mean - centres[name] + std * noise
    return torch.stack([layout.join(inputs.take(starts, chain)) for chain in range(chains)])
