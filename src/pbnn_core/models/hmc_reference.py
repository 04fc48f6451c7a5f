"""The exact posterior of a model's weights, by HMC, to judge its variational one by."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _checks, _random, samplers
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.batches import TensorBatches
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors import Samples, mixing
from pbnn_core.models.posteriors.log_posterior import LogPosterior
from pbnn_core.models.predictive import Predictive


class HMCReference:
    """Draws from a model's exact posterior. Making one runs the sampler, on all rows at once.

    The model is not changed. Its prior and likelihood, as given or as inferred, define the target,
    with layers in eval mode and any learned noise held at its fitted value. Chains start at draws
    from the model's own posterior, so fit it first, and see :meth:`mixing` before you trust them.

    Args:
        model: A :class:`PartialBayes`.
        x: The training inputs.
        y: Their targets, unless ``x`` holds them as ``"labels"``.
        over: ``"marked"`` samples each member's Bayesian weights, given its points. ``"all"``
            gives every trainable weight the prior. The members are then just starts for one
            posterior: use several, since chains from one start may all miss the same mode.
        chains: Chains a member.
        draws: Draws a chain; or a list of such lengths, which are tried until the chains mix.
        watch: The inputs at which they must mix, if not ``x``.
        seed: Fixes the starts and the sampler.
        options: For :func:`pbnn_core.samplers.hmc`, such as ``warmup`` and ``steps``.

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
        draws: int | Sequence[int] = 1000,
        watch: Inputs = None,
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
        self._has_one_posterior, self._model = over == "all", copy.deepcopy(model)
        layout = self._model.weight_layout
        if over == "all":
            dense = layout.dense()
            dense["mask"] |= {name: dense["mask"][name] | True for name in layout.trainable}
            layout.pack(dense)
        if model.prior.dimension not in (None, max(layout.counts)):
            raise ValueError(
                f"prior is over {model.prior.dimension} weights, but over='all' samples "
                f"{max(layout.counts)}"
            )
        means = layout.bayesian_means().detach()
        self._model.weight_posterior = posterior = Samples(layout.counts, means)
        if model.inferred.get("method") == "sampling":  # it found a scale for each weight
            posterior.inclusion = model.weight_posterior.get_buffer("inclusion")
        data = TensorBatches(model, x, y).checked()
        target = LogPosterior(self._model, data, posterior.inclusion, chains, seed)
        start = target.positions(layout.gather(_starts(model, layout, chains, seed)))
        options.setdefault("force", target.force())
        for length in draws if isinstance(draws, Sequence) else [draws]:
            self.chains = samplers.hmc(target, start, draws=length, seed=seed, **options)
            posterior.deviations = (target.weights(self.chains.draws) - means).T
            if isinstance(draws, Sequence) and self.has_mixed(x if watch is None else watch):
                break

    def predict(self, x: Inputs, *, chunk_size: int | None = None) -> Predictive:
        """The equal mixture over all draws of all chains, like :meth:`PartialBayes.predict`."""
        count = self.chains.draws.shape[:2].numel() // self._model.members
        return self._model.predict(x, count, chunk_size=chunk_size, seed=0)

    def mixing(self, x: Inputs) -> dict[str, Tensor]:
        """``"r_hat"`` and ``"effective_sample_size"`` of the predicted mean at each row of ``x``.

        Weights are no guide: swapping two hidden units changes them and no prediction. With
        ``over="marked"`` each member has its own posterior, and this gives the worst of them.
        """
        posteriors = 1 if self._has_one_posterior else self._model.members
        shape = len(self.chains.draws), -1, posteriors
        found = mixing.of_prediction(self.predict(x), lambda f: f.reshape(*shape, *f.shape[2:]))
        r_hat, size = found.values()
        return {"r_hat": r_hat.amax(1), "effective_sample_size": size.amin(1)}

    def has_mixed(self, x: Inputs) -> bool:
        """Whether no R-hat at ``x`` exceeds 1.05."""
        return mixing.has_mixed(self.mixing(x))


def _starts(model: PartialBayes, layout: Layout, chains: int, seed: int) -> Tensor:
    """Tables ``[chains, members, P]`` of ``layout``, drawn with the model's means and stds."""
    generator = _random.generator(_random.derive(seed, "start"), layout.loc.device)
    if model.inferred.get("method") == "sampling":  # the average of its chains is no network
        return model.draw_weights(chains, generator=generator).detach()
    starts = {
        name: mean + std * mean.new_empty(chains, *mean.shape).normal_(generator=generator)
        for name, (mean, std) in model.posterior().items()
        if name in layout.trainable
    }
    return torch.stack([layout.join(inputs.take(starts, chain)) for chain in range(chains)])
