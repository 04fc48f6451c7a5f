"""What a call of ``fit`` will do: its data, its trainer, and what follows the last step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from pbnn_core import _checks
from pbnn_core.models import _conditioning
from pbnn_core.models._batched import inputs
from pbnn_core.models.batches import Batches, TensorBatches
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors import Laplace, Samples, samples
from pbnn_core.models.posteriors.conditioned import Conditioned
from pbnn_core.models.training import early_stopping, held_out, langevin, methods
from pbnn_core.models.training.checkpoint import INFERS_NOTHING
from pbnn_core.models.training.step import Adam, Objective
from pbnn_core.models.training.trainer import Trainer

_ADAM_STEPS, _ADAM_RATE = 1000, 0.01
_PATIENCE = 4  # times its usual steps that the sampler may take to mix, if it was asked for


@dataclass
class Request:
    """The arguments of ``fit`` that shape the plan. None is left unsaid."""

    steps: int | None
    lr: float | None
    samples: int
    batch_size: int | None
    schedule: str | Callable[[int], float] | None
    objective: Objective | None
    groups: Any
    stop_early: bool | None
    condition: bool

    def __post_init__(self) -> None:
        self.steps = None if self.steps is None else _checks.count("steps", self.steps)
        self.lr = None if self.lr is None else _checks.positive("lr", self.lr)
        self.samples = _checks.count("samples", self.samples)
        _checks.one_of("stop_early", self.stop_early, (None, True, False))
        if not (self.schedule is None or callable(self.schedule)):
            name = "schedule (unless it is a function)"
            _checks.one_of(name, self.schedule, ("constant", "cosine"))

    @property
    def optimises(self) -> bool:
        """Whether it asks for something that the sampler does not have."""
        options = self.lr, self.batch_size, self.schedule, self.groups
        return any(each is not None for each in options) or self.stop_early or not self.condition


class Plan:
    """Making one settles the model's likelihood, units and family, unless ``is_as_given``."""

    def __init__(
        self, model: PartialBayes, given: Batches, request: Request, is_as_given: bool
    ) -> None:
        self.model, self.given, self.request, self.held = model, given, request, None
        has_objective = request.objective is not None
        if is_as_given:
            self.method, self.whole = "as given", given.checked()
        else:
            needs = {"optimises": request.optimises, "has_steps": request.steps is not None}
            self.method, self.whole = methods.choose(
                model, given, has_objective=has_objective, **needs
            )
        if request.groups is not None and (self.method != "held out" or self.whole is not given):
            raise ValueError("groups need tensors, and a model whose noise or prior is inferred")
        self.data = self.whole
        if self.method == "held out":
            self.data, self.held = held_out.split(
                self.whole, model.members, request.groups, model.seed, in_common=has_objective
            )
            if self.held is None and not model.infers_noise:
                self.method = model.inferred["method"] = "as given"
            elif self.held is None:
                raise ValueError(
                    "there are too few distinct rows to hold any out; give the likelihood its "
                    "noise, or the model inference='mean_field'"
                )
        self.uses_soap = self.held is not None and not has_objective
        self._size_batches()
        posterior = model.weight_posterior
        self.conditions = request.condition and isinstance(posterior, Conditioned)
        if self.conditions and self.method != "sampling":
            is_sampled = self.held is not None and isinstance(posterior, Laplace)
            _conditioning.check(model, self.whole, needs_every_row=not is_sampled)
        self.keeps_progress = self.method == "as given" and not isinstance(posterior, Conditioned)

        self.until_mixed = model.inference == "mcmc" and request.steps is None
        usual = early_stopping.usual_steps(given.size) if self.uses_soap else _ADAM_STEPS
        if self.method == "sampling":
            usual = langevin.STEPS * (_PATIENCE if self.until_mixed else 1)
        self.steps = request.steps or usual
        self.schedule = request.schedule or ("cosine" if self.uses_soap else "constant")
        self.lr = request.lr or (_ADAM_RATE if self.method == "as given" or has_objective else None)
        #: What a checkpoint knows the plan by.
        self.job: dict[str, Any] = {"lr": self.lr or "inferred", "samples": request.samples}
        self.job["schedule"] = "function" if callable(self.schedule) else self.schedule
        self.job[INFERS_NOTHING] = is_as_given or None
        if self.method != "as given":
            self.job |= {"prior": model.infers_prior, "stop_early": str(request.stop_early)}
        if self.held:
            self.job["groups"] = [inputs.checksum(part.index) for part in self.held.parts]

    def _size_batches(self) -> None:
        data, size = self.data, self.request.batch_size
        self.given.check_batch_size()
        if not isinstance(data, TensorBatches):
            return
        if self.uses_soap and not size and self.whole is self.given and data.probe.is_independent:
            data.batch_size = min(early_stopping.usual_batch_size(data.size), data.size)

    def start(self, seed: int, steps_left: int) -> Trainer:
        model, data, request = self.model, self.data, self.request
        if isinstance(model.weight_posterior, Conditioned):
            model.weight_posterior.forget()
        if self.method == "sampling":
            how: dict[str, Any] = {"steps": request.steps or langevin.STEPS, "seed": seed}
            tensors, first = cast(TensorBatches, data), data.first_weights
            return langevin.Langevin(model, tensors, first, until_mixed=self.until_mixed, **how)
        how = {"lr": self.lr, "samples": request.samples, "seed": seed}
        if not (self.held and self.uses_soap):
            return Adam(model, data, request.objective, steps=steps_left, **how)
        stops = request.steps is None if request.stop_early is None else request.stop_early
        return early_stopping.EarlyStopping(
            model, data, self.held, data.first_weights, steps=self.steps, stops_early=stops, **how
        )

    def conclude(self, seed: int, progress: bool) -> None:
        model, posterior = self.model, self.model.weight_posterior
        if self.method == "sampling":
            if model.inference == "mcmc":  # otherwise the chains are an ensemble, mixed or not
                samples.warn_unless_mixed(model.diagnostics, "Give fit more steps")
            return
        if self.held:
            model.diagnostics = _conditioning.conclude(
                model, self.data, self.held, seed, progress, laplace=self.conditions
            )
        if self.conditions and (not self.held or isinstance(posterior, Samples)):
            model.diagnostics = _conditioning.condition(model, self.whole, seed, progress)
            if isinstance(posterior, Laplace) and model.is_specified and methods.is_linear(model):
                _newton_step(model, posterior, self.whole)


def _newton_step(model: PartialBayes, posterior: Laplace, data: Batches) -> None:
    """A linear model's loss is quadratic, so this lands on its mode, wherever Adam got to."""
    layout, prior = model.weight_layout, cast(Any, model.prior)
    if not any(layout.counts) or (posterior.inclusion != 1).any():
        return
    for _ in range(2):  # the second one mends the rounding errors of the first
        means = layout.bayesian_means().detach().clone().requires_grad_()
        prior.log_prob(layout.from_center(means)).sum().backward()
        for x, y, weights in data.one_pass():
            how = {"per_member": data.per_member, "training": False}
            rows = model.log_likelihood(x, y, means[None], **how)
            (rows if weights is None else rows * weights).sum().backward()
        slopes = cast(torch.Tensor, means.grad).split(layout.counts)
        moves = torch.cat([R @ (g @ R) for R, g in zip(posterior.roots(), slopes, strict=True)])
        places = layout.index if layout.train_points else torch.arange(len(moves)).to(layout.index)
        layout.loc.data.view(-1).index_add_(0, places, moves)
