"""Learning which weights are Bayesian, by differentiating through a random mask."""

import copy
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pbnn_core import _checks, _random
from pbnn_core.estimators import DoubleCV, Estimator
from pbnn_core.models import _choices
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models.batches import TensorBatches
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.priors import GaussianPrior
from pbnn_core.models.selection import rules
from pbnn_core.models.training import methods
from pbnn_core.models.training.fit import fit

# Adam moves every parameter at one rate. Log stds and logits have further to go than weights, and
# a std learns only while its gate is open, so they are stored divided by this.
_RATE_FACTOR = 5.0
_SHUT = -40.0  # the logit of a weight that may not be chosen


class _Settings(NamedTuple):
    objective: str
    estimator: Estimator
    samples: int
    batch_size: int | None


class _HeldOut(NamedTuple):
    x: Inputs
    y: Tensor
    #: Which rows are held out, if not all of these are.
    rows: Tensor | None


class LearnedMask(rules.Trained):
    """A ``select`` rule for :class:`PartialBayes` that learns the mask, by :eq:`mask-objective`.

    Making the model then runs a phase of training, on the network's device. Every weight has a std
    and a gate, which is open with a learned probability. The weights follow the ELBO of the
    training rows, and the probabilities follow ``objective``, with their sum held at the budget.
    The model gets the likeliest ``round(fraction * P)`` weights, and starts from the means reached;
    train it with :func:`fit` as usual. See :ref:`mask-advice` before you pay for this.

    Args:
        x: The inputs: a tensor, or a tuple or dict of the network's arguments.
        y: Their N targets, unless ``x`` holds them as ``"labels"``.
        held_out: The share of rows, drawn at random, that judge the mask and do not train the
            weights; or a boolean ``[N]`` that marks them.
        objective: ``"held_out"``, their predictive log-likelihood; or ``"elbo"``, which prefers
            weights that do not matter, and is here to show that.
        estimator: Of the gradient in the gates' logits; ``DoubleCV()`` if not given. It is copied.
        steps, lr, batch_size: As in :func:`fit`, on a cosine schedule.
        samples: Weight draws for each mask that is judged, an even number. They come in mirrored
            pairs, and all masks of a step share them.
        progress: Show a bar on stderr.

    Example:
        >>> import pbnn_core as pb
        >>> x = torch.linspace(-1, 1, 20)[:, None]
        >>> rule = pb.LearnedMask(x, x.sin(), steps=20)
        >>> model = pb.PartialBayes(lambda: pb.mlp(1, 13, 1), fraction=[0.1, 0.5], select=rule)
        >>> model.bayesian_counts, rule.probabilities["0.weight"].shape
        ((4, 20), torch.Size([2, 13, 1]))
    """

    #: After a model is made, each gate's probability by parameter, ``[members, *shape]``.
    probabilities: dict[str, Tensor]

    def __init__(
        self,
        x: Inputs,
        y: Any = None,
        *,
        held_out: Any = 0.2,
        objective: str = "held_out",
        estimator: Estimator | None = None,
        steps: int = 1000,
        lr: float = 0.01,
        batch_size: int | None = None,
        samples: int = 8,
        progress: bool = True,
    ) -> None:
        _checks.one_of("objective", objective, ("held_out", "elbo"))
        estimator = DoubleCV() if estimator is None else estimator
        if not isinstance(estimator, Estimator):
            raise TypeError(f"estimator must be an Estimator such as RLOO(), got {estimator!r}")
        if _checks.count("samples", samples, minimum=2) % 2:
            raise ValueError(f"samples must be even, got {samples}")
        self._data, self._held_out = (x, y), held_out
        self._settings = _Settings(objective, estimator, samples, batch_size)
        self._options: dict[str, Any] = {"progress": progress, "batch_size": batch_size}
        self._options |= {"steps": _checks.count("steps", steps), "lr": _checks.positive("lr", lr)}
        self.probabilities = {}

    def learn(
        self, model: Any, counts: list[int], initial_std: float, train_points: bool, seed: int
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """:meta private:"""
        if model.prior.dimension is not None:
            raise ValueError("a learned mask needs a prior over one weight, not over a vector")
        data = TensorBatches(model, *self._data)
        is_held = self._held_rows(data.size, seed).to(model.weight_layout.loc.device)
        if model.inference in _choices.INFERRING:
            _choices.infer_likelihood(model, data)
            methods.infer_units(model, TensorBatches(model, *self._data, ~is_held).checked())
        data.checked()
        model, layout = copy.deepcopy(model), model.weight_layout
        model.inference = "mean_field"  # the gates are all the posterior that this phase has
        if data.probe.is_independent:
            training, judging = (inputs.take((data.x, data.y), r) for r in (~is_held, is_held))
            held_out, weights = _HeldOut(judging[0], judging[1], None), None
        else:  # the network sees all rows, and each loss counts its own
            training, weights = (data.x, data.y), ~is_held
            held_out = _HeldOut(*training, is_held.nonzero()[:, 0])
        is_eligible = torch.tensor([name in model.eligible for name in layout.packed])
        gates = _Gates(
            self._settings,
            layout.loc,
            counts,
            initial_std,
            held_out,
            frozen=not train_points,
            eligible=is_eligible.repeat_interleave(torch.tensor(layout.sizes)),
        )
        model.gates = gates  # so that fit trains them, and checkpoints them
        seed = _random.derive(seed, "selection")
        fit(
            model,
            *training,
            weights=weights,
            objective=gates,
            schedule="cosine",
            condition=False,
            seed=seed,
            **self._options,
        )
        with torch.no_grad():
            logits, means = gates.logits(), model.weight_layout.loc.detach()
            self.probabilities = layout.split(logits.sigmoid())
            if not train_points:
                order = logits.cpu().argsort(dim=1, descending=True, stable=True).argsort(1)
                chosen = (order < torch.tensor(counts)[:, None]).to(means.device)
                means = torch.where(chosen, means, layout.loc)
        return {name: layout.split(logits)[name] for name in model.eligible}, layout.split(means)

    def _held_rows(self, rows: int, seed: int) -> Tensor:
        if getattr(self._held_out, "ndim", 0):
            is_held = inputs.as_tensor("held_out", self._held_out, torch.empty(0))
            if is_held.dtype != torch.bool or is_held.shape != (rows,):
                raise ValueError(f"held_out must be a share, or {rows} booleans, one a row")
        else:
            count = round(_checks.share("held_out", self._held_out, ends=False) * rows)
            generator = _random.generator(_random.derive(seed, "held out"))
            is_held = torch.randperm(rows, generator=generator) < count
        if not 0 < is_held.sum() < rows:
            raise ValueError(f"held_out must leave some of the {rows} rows on each side")
        return is_held


class _Gates(nn.Module):
    """The selection phase's own parameters, each ``[members, P]``, and its objective for fit."""

    capturable = True
    budget: Tensor
    shift: Tensor
    eligible: Tensor
    start: Tensor | None

    def __init__(
        self,
        settings: _Settings,
        means: Tensor,
        counts: list[int],
        initial_std: float,
        held_out: _HeldOut,
        *,
        frozen: bool,
        eligible: Tensor,
    ) -> None:
        super().__init__()
        self.settings, self.held_out = settings, held_out
        self.estimator = copy.deepcopy(settings.estimator)
        self.raw_logits = nn.Parameter(torch.zeros_like(means))
        self.raw_log_std = nn.Parameter(
            torch.full_like(means, math.log(initial_std) / _RATE_FACTOR)
        )
        total = int(eligible.sum())
        budget = means.new_tensor(counts)[:, None].clamp(0.01, total - 0.01)
        self.register_buffer("eligible", eligible.to(means.device), persistent=False)
        self.register_buffer("budget", budget)
        self.register_buffer("shift", (budget / total).logit())
        self.register_buffer("start", means.detach().clone() if frozen else None)
        self.estimator.to(means.device).train()

    def logits(self) -> Tensor:
        """Shifted so that the probabilities sum to the budget, :eq:`mask-budget`. Newton's method
        goes on from the last shift, and its final step carries the shift's gradient."""
        free, shift = torch.where(self.eligible, _RATE_FACTOR * self.raw_logits, _SHUT), self.shift
        for _ in range(3):
            shift = shift.detach()
            p = (free + shift).sigmoid()
            slope = (p * (1 - p)).detach().sum(1, keepdim=True).clamp_min(1e-6)
            shift = shift - ((p.sum(1, keepdim=True) - self.budget) / slope).clamp(-1, 1)
        self.shift.copy_(shift.detach())
        return free + shift

    def forward(
        self,
        model: PartialBayes,
        x: Inputs,
        y: Tensor,
        *,
        dataset_size: int,
        generator: torch.Generator,
        weights: Tensor | None = None,
        **unused: Any,
    ) -> dict[str, Tensor]:
        means, log_std, logits = (
            model.weight_layout.loc,
            _RATE_FACTOR * self.raw_log_std,
            self.logits(),
        )
        half = means.new_empty(self.settings.samples // 2, *means.shape).normal_(
            generator=generator
        )
        noise = torch.stack([half, -half], 1).flatten(0, 1)
        gates = logits.detach().sigmoid()[None].bernoulli(generator=generator)
        elbo = functools.partial(self.negative_elbo, x=x, y=y, size=dataset_size, weights=weights)
        loss = elbo(model, gates, means, log_std, noise[:2])

        fixed = (means.detach(), log_std.detach(), noise)
        if self.settings.objective == "held_out":
            (x, y, _), size = self.held_out, self.settings.batch_size
            if size and size < len(y) and self.held_out.rows is None:
                rows = torch.randint(len(y), (size,), generator=generator, device=y.device)
                x, y = inputs.take(x, rows), y[rows]

        def mask_loss(z: Tensor) -> Tensor:
            if self.settings.objective == "elbo":
                return elbo(model, z, *fixed, training=False)
            return self.held_out_loss(model, z, *fixed, x, y)

        learning = [p for p in model.likelihood.parameters() if p.requires_grad]
        coins = torch.distributions.Bernoulli(logits=logits, validate_args=False)
        try:
            model.likelihood.requires_grad_(False)  # the held-out rows train the gates alone
            return {
                "weights": loss[0],
                "mask": self.estimator(mask_loss, coins, generator=generator),
            }
        finally:
            for parameter in learning:
                parameter.requires_grad_()

    def log_prob(
        self,
        model: PartialBayes,
        z: Tensor,
        means: Tensor,
        deviations: Tensor,
        x: Inputs,
        y: Tensor,
        *,
        training: bool,
    ) -> Tensor:
        """Of each row, ``[masks, draws, members, N]``, under :eq:`gated-weights`."""
        centre = means if self.start is None else self.start
        deviations = deviations if self.start is None else deviations + (means - centre)
        weights = torch.addcmul(centre, z[:, None], deviations)
        log_likelihood = model.log_likelihood(x, y, weights.flatten(0, 1), training=training)
        return log_likelihood.unflatten(0, weights.shape[:2])

    def held_out_loss(
        self,
        model: PartialBayes,
        z: Tensor,
        means: Tensor,
        log_std: Tensor,
        noise: Tensor,
        x: Inputs,
        y: Tensor,
    ) -> Tensor:
        """``[masks, members]``, for gates ``z`` that are ``[masks, members, P]``."""
        log_prob = self.log_prob(model, z, means, log_std.exp() * noise, x, y, training=False)
        if self.held_out.rows is not None:
            log_prob = log_prob.index_select(-1, self.held_out.rows)
        return math.log(len(noise)) - log_prob.logsumexp(1).mean(-1)

    def negative_elbo(
        self,
        model: PartialBayes,
        z: Tensor,
        means: Tensor,
        log_std: Tensor,
        noise: Tensor,
        x: Inputs,
        y: Tensor,
        size: int,
        *,
        weights: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """Shaped likewise. An open gate pays its KL, and a shut one its weight decay."""
        deviations, centre = log_std.exp() * noise, model.weight_layout.center
        offset = means if centre is None else means - centre
        if isinstance(model.prior, GaussianPrior):
            kl = model.prior.kl(offset, log_std)
        else:
            entropy = log_std + math.log(2 * math.pi * math.e) / 2
            kl = -entropy - model.prior.log_prob(offset + deviations).mean(0)
        decay = offset.square() * (model.weight_decay / 2 if self.start is None else 0)
        log_prob = self.log_prob(model, z, means, deviations, x, y, training=training)
        penalties = {"kl": (z * kl).sum(-1), "decay": ((1 - z) * decay).sum(-1)}
        terms = negative_elbo(log_prob, penalties, dataset_size=size, weights=weights)
        return torch.stack([*terms.values()]).sum(0)
