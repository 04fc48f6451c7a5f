"""Learning which weights are Bayesian, by differentiating through a random mask."""

import copy
import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pbnn_core import _checks, _random
from pbnn_core.estimators import DoubleCV, Estimator
from pbnn_core.models import selection
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models.batches import TensorBatches
from pbnn_core.models.inferring import choices, scales
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.priors import GaussianPrior
from pbnn_core.models.training.fit import fit

# Adam moves every parameter at one rate. Log stds and logits have further to go than weights, and
# a std learns only while its gate is open, so they are stored divided by this.
_RATE_FACTOR = 5.0
_SHUT = -40.0  # the logit of a weight that may not be chosen


class LearnedMask(selection.Trained):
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
        self.x, self.y, self.held_out, self.objective = x, y, held_out, objective
        self.steps, self.lr = _checks.count("steps", steps), _checks.positive("lr", lr)
        self.estimator, self.samples = estimator, samples
        self.batch_size, self.progress = batch_size, progress
        self.probabilities = {}

    def learn(
        self, model: Any, counts: list[int], initial_std: float, train_points: bool, seed: int
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """:meta private:"""
        if model.prior.dimension is not None:
            raise ValueError("a learned mask needs a prior over one weight, not over a vector")
        data = TensorBatches(model, self.x, self.y)
        is_held = self._held_rows(data.size, seed).to(model.weight_layout.loc.device)
        if choices.infers(model):
            choices.infer_likelihood(model, data)
            scales.infer(model, TensorBatches(model, self.x, self.y, ~is_held).checked())
        data.checked()
        model, layout = copy.deepcopy(model), model.weight_layout
        model.inference = "mean_field"  # the gates are all the posterior that this phase has
        training = judging = data.x, data.y
        if data.probe.is_independent:
            training, judging = inputs.take(training, ~is_held), inputs.take(judging, is_held)
            weights = rows = None
        else:  # the network sees all rows, and each loss counts its own
            weights, rows = ~is_held, is_held.nonzero()[:, 0]
        # As a part of the model, the gates are trained and checkpointed by fit.
        model.gates = _Gates(self, model, counts, initial_std, (*judging, rows), train_points)
        fit(
            model,
            *training,
            weights=weights,
            objective=model.gates,
            steps=self.steps,
            lr=self.lr,
            batch_size=self.batch_size,
            schedule="cosine",
            condition=False,
            seed=_random.derive(seed, "selection"),
            progress=self.progress,
        )
        logits, means = model.gates.logits().detach(), model.weight_layout.loc.detach()
        self.probabilities = layout.split(logits.sigmoid())
        if not train_points:  # only the chosen weights may have moved
            rank = logits.argsort(dim=1, descending=True, stable=True).argsort(1)
            means = means.where(rank < rank.new_tensor(counts)[:, None], layout.loc.detach())
        return {name: layout.split(logits)[name] for name in model.eligible}, layout.split(means)

    def _held_rows(self, rows: int, seed: int) -> Tensor:
        if getattr(self.held_out, "ndim", 0):
            is_held = inputs.as_tensor("held_out", self.held_out, torch.empty(0))
            if is_held.dtype != torch.bool or is_held.shape != (rows,):
                raise ValueError(f"held_out must be a share, or {rows} booleans, one a row")
        else:
            count = round(_checks.share("held_out", self.held_out, ends=False) * rows)
            generator = _random.generator(_random.derive(seed, "held out"))
            is_held = torch.randperm(rows, generator=generator) < count
        if not 0 < is_held.sum() < rows:
            raise ValueError(f"held_out must leave some of the {rows} rows on each side")
        return is_held


@dataclass
class _GatedNetwork:
    """The model with w = mu + z sigma noise, :eq:`gated-weights`. The gates ``z`` are
    ``[masks, members, P]``, ``noise`` is ``[draws, members, P]``, and losses ``[masks, members]``.
    """

    model: PartialBayes
    mu: Tensor
    log_sigma: Tensor
    noise: Tensor
    #: If the points are fixed, their values, to which a shut gate returns its weight.
    points: Tensor | None = None
    training: bool = False

    def __post_init__(self) -> None:
        self.deviations = self.log_sigma.exp() * self.noise

    def log_likelihood(self, z: Tensor, x: Inputs, y: Tensor) -> Tensor:
        """Of each row, ``[masks, draws, members, N]``."""
        shut, change = self.mu, self.deviations
        if self.points is not None:
            shut, change = self.points, change + (self.mu - self.points)
        w = torch.addcmul(shut, z[:, None], change)
        log_p = self.model.log_likelihood(x, y, w.flatten(0, 1), training=self.training)
        return log_p.unflatten(0, w.shape[:2])

    def held_out_loss(self, z: Tensor, x: Inputs, y: Tensor, rows: Tensor | None) -> Tensor:
        """:eq:`mask-objective`, over the given ``rows`` or all."""
        log_p = self.log_likelihood(z, x, y)
        log_p = log_p if rows is None else log_p.index_select(-1, rows)
        return math.log(len(self.noise)) - log_p.logsumexp(1).mean(-1)

    def negative_elbo(self, z: Tensor, x: Inputs, y: Tensor, **batch: Any) -> Tensor:
        """An open gate pays its KL, and a shut one its weight decay."""
        prior, centre = self.model.prior, self.model.weight_layout.center
        mu = self.mu if centre is None else self.mu - centre
        if isinstance(prior, GaussianPrior):
            kl = prior.kl(mu, self.log_sigma)
        else:
            entropy = self.log_sigma + math.log(2 * math.pi * math.e) / 2
            kl = -entropy - prior.log_prob(mu + self.deviations).mean(0)
        decay = mu.square() * (self.model.weight_decay / 2 if self.points is None else 0)
        log_p = self.log_likelihood(z, x, y)
        penalties = {"kl": (z * kl).sum(-1), "decay": ((1 - z) * decay).sum(-1)}
        terms = negative_elbo(log_p, penalties, **batch)
        return torch.stack([*terms.values()]).sum(0)


class _Gates(nn.Module):
    """The selection phase's own parameters, each ``[members, P]``, and its objective for fit."""

    capturable = True
    shift: Tensor

    def __init__(
        self,
        rule: LearnedMask,
        model: PartialBayes,
        counts: list[int],
        initial_std: float,
        held_out: tuple[Inputs, Tensor, Tensor | None],
        train_points: bool,
    ) -> None:
        super().__init__()
        layout, mu = model.weight_layout, model.weight_layout.loc.detach()
        self.rule, self.held_out, self.points = rule, held_out, None if train_points else mu.clone()
        self.estimator = copy.deepcopy(rule.estimator).to(mu.device).train()
        self.raw_logits = nn.Parameter(torch.zeros_like(mu))
        self.raw_log_sigma = nn.Parameter(torch.full_like(mu, math.log(initial_std) / _RATE_FACTOR))
        is_eligible = torch.tensor([name in model.eligible for name in layout.packed])
        self.eligible = is_eligible.repeat_interleave(torch.tensor(layout.sizes)).to(mu.device)
        total = layout.size_of(model.eligible)
        self.budget = mu.new_tensor(counts)[:, None].clamp(0.01, total - 0.01)
        self.register_buffer("shift", (self.budget / total).logit())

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

    def forward(self, model: PartialBayes, x: Inputs, y: Tensor, **step: Any) -> dict[str, Tensor]:
        rule, generator = self.rule, step["generator"]
        batch = {"dataset_size": step["dataset_size"], "weights": step.get("weights")}
        mu, log_sigma = model.weight_layout.loc, _RATE_FACTOR * self.raw_log_sigma
        half = mu.new_empty(rule.samples // 2, *mu.shape).normal_(generator=generator)
        noise, logits = torch.stack([half, -half], 1).flatten(0, 1), self.logits()

        # The weights follow the ELBO, at one draw of the gates.
        z = logits.detach().sigmoid()[None].bernoulli(generator=generator)
        network = _GatedNetwork(model, mu, log_sigma, noise[:2], self.points, training=True)
        weights_loss = network.negative_elbo(z, x, y, **batch)[0]

        # The gates follow the rule's objective, with all else held fixed.
        fixed = _GatedNetwork(model, mu.detach(), log_sigma.detach(), noise, self.points)
        if rule.objective == "elbo":
            f = partial(fixed.negative_elbo, x=x, y=y, **batch)
        else:
            (x, y, rows), size = self.held_out, rule.batch_size
            if size and size < len(y) and rows is None:
                some = torch.randint(len(y), (size,), generator=generator, device=y.device)
                x, y = inputs.take(x, some), y[some]
            f = partial(fixed.held_out_loss, x=x, y=y, rows=rows)
        with ExitStack() as afterwards:
            for parameter in model.likelihood.parameters():
                afterwards.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            gates = torch.distributions.Bernoulli(logits=logits, validate_args=False)
            return {"weights": weights_loss, "mask": self.estimator(f, gates, generator=generator)}
