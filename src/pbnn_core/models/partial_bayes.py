"""The model that users make: an ensemble in which only some weights are Bayesian."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pbnn_core import _checks, _random
from pbnn_core.models import _saving, _start, batches, selection
from pbnn_core.models._batched import hooks, inputs
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Dense, Layout
from pbnn_core.models._batched.template import Output
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring import choices, conditioning
from pbnn_core.models.likelihoods import GaussianLikelihood, Likelihood, with_member_axis
from pbnn_core.models.posterior import Posterior
from pbnn_core.models.posteriors import FAMILIES
from pbnn_core.models.priors import GaussianPrior, ScaleMixturePrior, as_prior


class PartialBayes(Ensemble):
    """Independent copies of a network, each with a posterior on some of its weights.

    The other weights are points. Fraction 0 is a plain network and fraction 1 is Bayes by
    Backprop. The module that you pass is copied and never changed. Tied weights stay tied, frozen
    ones stay frozen and are never Bayesian, and layers handed over in eval mode stay in it.

    Args:
        network: A function that builds a module, called once a member, or a module, whose
            weights are every member's start. Its output has rows on the first axis.
        fraction: The share of the P trainable weights that is Bayesian, exactly
            ``round(fraction * P)`` of them; or a list, one a member. The default is all the
            weights that ``select`` names, or else 0.1; but ``fit`` may then choose another.
        count: The number of Bayesian weights, or a list of them, in place of ``fraction``.
        within: One or more names or patterns of layers or parameters, such as ``"encoder.*"``.
            Only their weights are chosen from, and P is their number.
        members: The size of the ensemble: 1, or the length of such a list, if not given.
        select: ``"random"``, with a fresh mask a member; ``"importance"``, which
            :meth:`condition` draws, favouring weights that the outputs depend on;
            ``"magnitude"``, the largest starting
            values; ``"last_layer"``, the last one defined; ``"biases"``; one or more patterns of
            parameter names, such as ``"head.*"``, of which a ``fraction`` or a ``count`` takes a
            random part; a dict from names to boolean masks or to
            scores (the highest are taken), each shaped like its parameter or ``[members, ...]``;
            or a :class:`LearnedMask`, which trains the networks first.
        prior: If not given it is inferred, or else ``GaussianPrior(1.0)``. A torch distribution
            may be over one weight, or over the vector of a member's Bayesian weights, in the
            order of its parameters.
        likelihood: If not given it is inferred, or else Gaussian with learned noise.
        inference: ``"auto"`` lets the first :func:`fit` or :meth:`condition` choose the posterior,
            and :ref:`infer what is not given <default-call>`. ``"laplace"``, a Gaussian with a full
            covariance around the trained weights, and ``"mcmc"``, a sampler's draws, name the
            posterior and infer the rest. Nothing is inferred with ``"mean_field"``, the paper's
            independent Gaussian on each weight, or with a subclass of :class:`Posterior`.
        rescale_prior: For ``"laplace"`` and ``"mcmc"``: divide each Bayesian weight's prior
            variance by its probability of being chosen, so that the subset stands for all
            P weights. By default this is done for a random choice and ``"importance"`` alone.
        kl: ``"closed"`` (for a :class:`GaussianPrior`), ``"sampled"``, or ``"auto"``, which is
            the closed form where there is one.
        prior_center: ``"zero"``, or ``"start"`` to shift the prior to the starting weights.
        weight_decay: Adds half of this, times the points' squared distance from the prior's
            centre, to the loss. ``1 / std**2`` puts the same prior on the points.
            With ``"laplace"`` and ``"mcmc"`` they have the prior unless this is given.
        train_points: ``False`` keeps the points fixed, stored once if the members agree on them.
        initial_std: The posterior's std before training.
        output: A key, position or function that picks a tensor from the network's result.
        independent_rows: Whether each row of the output comes from that row of the input alone,
            so that the input may be split. If not given, it is :ref:`found by trial <rows>`.
        seed: Fixes the starts and the masks.

    Example:
        >>> import pbnn_core as pb
        >>> model = pb.PartialBayes(lambda: pb.mlp(1, 40, 40, 1), fraction=[0, 0.1, 1], seed=0)
        >>> model.bayesian_counts
        (0, 176, 1761)
        >>> model(torch.zeros(7, 1), samples=5).shape
        torch.Size([5, 3, 7, 1])
        >>> model[1:].predict(torch.zeros(7, 1), seed=0).mean.shape
        torch.Size([7, 1])
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        network: nn.Module | Callable[[], nn.Module],
        *,
        fraction: float | Sequence[float] | None = None,
        count: int | Sequence[int] | None = None,
        within: str | Sequence[str] | None = None,
        members: int | None = None,
        select: selection.Select | selection.Trained = "random",
        prior: GaussianPrior | ScaleMixturePrior | Distribution | None = None,
        likelihood: Likelihood | None = None,
        inference: str | type[Posterior] = "auto",
        rescale_prior: bool | None = None,
        kl: str = "auto",
        prior_center: str = "zero",
        weight_decay: float = 0.0,
        train_points: bool = True,
        initial_std: float = math.exp(-5),
        output: Output = None,
        independent_rows: bool | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        budgets = _start.budgets(fraction, count, members)
        _checks.one_of("independent_rows", independent_rows, (None, True, False))
        _checks.one_of("kl", kl, ("auto", "closed", "sampled"))
        _checks.one_of("prior_center", prior_center, ("zero", "start"))
        if not (isinstance(inference, type) and issubclass(inference, Posterior)):
            names = ("auto", *FAMILIES)
            _checks.one_of("inference (unless it is a subclass of Posterior)", inference, names)
        if not isinstance(likelihood, Likelihood | None):
            raise TypeError(f"likelihood must be an instance of Likelihood, got {likelihood!r}")
        self.prior = as_prior(prior)
        if kl == "closed" and not isinstance(self.prior, GaussianPrior):
            raise ValueError("kl='closed' needs a GaussianPrior; use kl='sampled' with this prior")
        self.likelihood = with_member_axis(likelihood or GaussianLikelihood(), len(budgets))
        self.initial_std = _checks.positive("initial_std", initial_std)
        self.weight_decay = _checks.positive("weight_decay", weight_decay, or_zero=True)
        self.inference, self.monte_carlo_kl = inference, kl == "sampled"
        self.seed, self.inferred, self.diagnostics = _random.resolve(seed), {}, {}
        is_unsaid = {
            "prior": prior is None,
            "likelihood": likelihood is None,
            "kl": kl == "auto",
            "count": budgets[0] is None and select in ("random", "importance"),
            "subset": budgets[0] is None and select == "random" and train_points,
        }
        self.unsaid = frozenset(name for name, holds in is_unsaid.items() if holds)
        # What a checkpoint knows its model by.
        self.made_with = {
            "seed of the model": str(seed),
            "select": selection.summary(select) + ("" if within is None else f" within {within}"),
            "train_points": bool(train_points),
            "initial_std": self.initial_std,
        }
        self.starts_at_random = seed is None and not isinstance(network, nn.Module)

        networks = _start.networks(network, len(budgets), self.seed)
        self.batched_network = BatchedNetwork(networks[0], output, independent_rows)
        trainable = {name: p for name, p in networks[0].named_parameters() if p.requires_grad}
        rule, self.eligible = selection.narrow(select, within, list(trainable), budgets[0])
        self.selects_by_importance = select == "importance"
        self.needs_conditioning = bool(rescale_prior) or self.selects_by_importance
        self.selects_at_random = rule in ("random", "importance")
        self.rescale_prior = self.selects_at_random if rescale_prior is None else rescale_prior

        def build(dense: Dense, train_points: bool) -> None:
            found = {n: hooks.of_tensor(p) for n, p in trainable.items() if hooks.of_tensor(p)}
            self.weight_layout = Layout(dense, [*trainable], train_points=train_points, hooks=found)
            choices.new_posterior(self, "mean_field" if inference == "auto" else inference)

        start = functools.partial(
            _start.dense, networks, self.eligible, prior_center == "start", self.seed
        )
        if isinstance(rule, selection.Trained):
            build(start([0] * len(budgets), "random"), train_points=True)
            total = self.weight_layout.size_of(self.eligible)
            counts = [selection.exact_count(budget, total) for budget in budgets]
            scores, means = rule.learn(self, counts, self.initial_std, train_points, self.seed)
            dense = start(budgets, scores) | {"units": self.weight_layout.units}
            dense["mean"] = dense["mean"] | means
        else:
            dense = start(budgets, rule)
        build(dense, train_points)
        # By these, bayesian_state_dict knows which buffers training has changed.
        self.starting_buffers = {n: inputs.checksum(b[0]) for n, b in dense["buffer"].items()}
        conditioning.check_options(self)

    def condition(
        self,
        x: Inputs,
        y: Any = None,
        *,
        validation: Any = None,
        batch_size: int | None = None,
        weights: Any = None,
        per_member: bool = False,
        seed: int | None = None,
        progress: bool = True,
        **options: Any,
    ) -> dict[str, Tensor]:
        """Find the posterior around the weights as they stand. It changes none of them.

        :func:`fit` calls it. Call it yourself for a network that is :ref:`trained already
        <trained>`, and again after any training of your own. The data are given as to :func:`fit`.
        Layers are in eval mode. The time is linear in the rows. The memory does not grow with
        them, if ``"mcmc"`` has a ``batch_size`` or a DataLoader. Neither holds for a network whose
        :ref:`rows interact <rows>`.

        Args:
            validation: Rows that the network was not trained on: a DataLoader, or a pair
                ``(x, y)``. They set the noise or a temperature, and limit the prior's width.
            options: For ``"laplace"``, ``tune_prior`` infers the prior's std, which is done
                by default if no prior was given. For ``"mcmc"``: ``chains``
                (2), ``draws`` (200, and 1,000 if those do not mix),
                ``warmup`` (200), ``steps`` (32) and the other options of
                :func:`~pbnn_core.samplers.hmc`.

        Returns:
            Diagnostics with one value a member. ``"laplace"`` gives its ``"prior_std"``. ``"mcmc"``
            gives the ``"acceptance"``, the ``"divergences"``, and the worst ``"r_hat"`` and
            ``"effective_sample_size"`` of the predictions at some training rows. It warns if an
            R-hat exceeds 1.05. A member's chains start together, so they cannot see a far mode.
        """
        with torch.inference_mode(False), self.undone_on_error():
            data = batches.for_model(self, x, y, weights, batch_size, per_member)
            held = (
                None if validation is None else batches.for_validation(self, validation, per_member)
            )
            seed = _random.resolve(seed)
            self.diagnostics = conditioning.of_trained(self, data, held, seed, progress, **options)
            self.weight_posterior.settle(self.weight_layout)
        return self.diagnostics

    def summary(self) -> str:
        """A few lines on the posterior, the likelihood, the prior and the training, as they were
        given or inferred."""
        return choices.summary(self)

    def bayesian_state_dict(self) -> dict[str, Tensor]:
        """A copy of all that training has changed, without the network that it started from.

        For a mean-field posterior with ``train_points=False``, that is 16 bytes for each Bayesian
        weight of each member. Frozen weights are always left out. Store it with ``torch.save``.
        """
        return _saving.bayesian_state(self, self.starting_buffers)

    def load_bayesian_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take the masks and the posterior from a :meth:`bayesian_state_dict`.

        Raises:
            ValueError: This model was made from another base network, or has other members,
                another likelihood or another ``inference``. It is left as it was.
        """
        with _saving.refusing(self, ValueError):
            _saving.load_bayesian_state(self, state)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As for any module, but a state that is refused changes nothing."""
        with _saving.refusing(self, RuntimeError):
            if strict and "format_version" not in state_dict:
                raise ValueError(
                    "it has no format_version, so it is not the state of a PartialBayes"
                )
            return super().load_state_dict(state_dict, strict, assign)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in _saving.state(self).items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *reports: Any) -> None:
        given, (*_, missing, unexpected, _) = _saving.part(state_dict, prefix), reports
        with _saving.refusing(self, RuntimeError):
            own = _saving.load_state(self, given)
        missing += [prefix + key for key in own if key not in given]
        others = (key for key in given if not key.startswith("likelihood."))  # it reports its own
        unexpected += [prefix + key for key in others if key not in own]
