"""What a call of ``fit`` will do, by what was left unsaid and by the size of the problem.

- ``"as given"``: Adam on all rows. There is nothing to infer, or the paper's method was named.
- ``"sampling"``: for small problems. See ``langevin.py``.
- ``"held out"``: for the rest. Held-out rows stop the training, and then set the noise.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pbnn_core import _checks
from pbnn_core.models._batched import inputs
from pbnn_core.models.batches import Batches, TensorBatches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring import choices, conditioning, held_out, scales
from pbnn_core.models.posteriors import mixing
from pbnn_core.models.priors import GaussianPrior
from pbnn_core.models.training import early_stopping, langevin
from pbnn_core.models.training.adam import Adam
from pbnn_core.models.training.checkpoint import INFERS_NOTHING
from pbnn_core.models.training.step import Objective
from pbnn_core.models.training.trainer import Trainer

SAMPLED_ROWS = 2500
# A step of the sampler takes all rows: these bound rows times weights, and times activations.
_SAMPLED_PRODUCTS, _SAMPLED_ACTIVATIONS = 2**24, 2**20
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
        self, model: Ensemble, given: Batches, request: Request, is_as_given: bool
    ) -> None:
        self.model, self.request, self.held = model, request, None
        has_objective = request.objective is not None
        self.method, self.whole = _choose(model, given, request, is_as_given)
        if request.groups is not None and (self.method != "held out" or self.whole is not given):
            raise ValueError("groups need tensors, and a model whose noise or prior is inferred")
        given.check_batch_size()
        self.data: Any = self.whole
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
        is_free = (
            self.whole is given and isinstance(given, TensorBatches) and not request.batch_size
        )
        if self.uses_soap and is_free and given.probe.is_independent:
            self.data.batch_size = min(
                early_stopping.usual_batch_size(self.data.size), self.data.size
            )
        self.posterior: Any = model.weight_posterior
        self.conditions = request.condition and not self.posterior.is_variational
        self.on_a_sample = bool(self.conditions and self.held and self.posterior.has_shortcut)
        if self.conditions and self.method != "sampling":
            conditioning.check(model, self.whole, on_a_sample=self.on_a_sample)
        self.keeps_progress = self.method == "as given" and self.posterior.is_variational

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

    def factor(self, step: int, last: int) -> float:
        """Of the learning rate."""
        if callable(self.schedule):
            return _checks.positive(f"schedule({step})", self.schedule(step), or_zero=True)
        return 0.5 * (1 + math.cos(math.pi * step / last)) if self.schedule == "cosine" else 1.0

    def start(self, seed: int, steps_left: int) -> Trainer:
        model, data, request = self.model, self.data, self.request
        if not self.posterior.is_variational:
            self.posterior.forget()
        if self.method == "sampling":
            steps = request.steps or langevin.STEPS
            return langevin.Langevin(
                model, data, steps=steps, until_mixed=self.until_mixed, seed=seed
            )
        how: dict[str, Any] = {"lr": self.lr, "samples": request.samples, "seed": seed}
        if not (self.held and self.uses_soap):
            return Adam(model, data, request.objective, steps=steps_left, **how)
        how["stops_early"] = (
            request.steps is None if request.stop_early is None else request.stop_early
        )
        return early_stopping.EarlyStopping(model, data, self.held, steps=self.steps, **how)

    def conclude(self, seed: int, progress: bool) -> None:
        """After the last step."""
        model = self.model
        if self.method == "sampling":
            if model.inference == "mcmc":  # otherwise the chains are an ensemble, mixed or not
                mixing.warn_unless_mixed(model.diagnostics, "Give fit more steps")
            return
        if self.held:
            model.inferred["held_out"] = round(float(self.held.rows.sum()))
            data = self.data if self.on_a_sample else self.whole
            how = {"on_a_sample": True} if self.on_a_sample else {}
            find = functools.partial(conditioning.condition, model, data, seed, progress, **how)
            model.diagnostics = conditioning.calibrated(
                model, self.held, find if self.conditions else None
            )
        elif self.conditions:
            model.diagnostics = conditioning.condition(
                model, self.whole, seed, progress, model.infers_noise
            )
            if self.posterior.has_shortcut and model.is_specified and _is_linear(model):
                conditioning.move_to_the_exact_mode(model, self.whole)


def _choose(
    model: Ensemble, data: Batches, request: Request, is_as_given: bool
) -> tuple[str, Batches]:
    """The method, and the checked data for it."""
    if model.inferred.get("family") in choices.PROBIT:  # which only condition finds
        choices.set_family(model, "laplace")
    is_auto, has_objective = model.inference == "auto", request.objective is not None
    if is_as_given or not choices.infers(model) or has_objective and not is_auto:
        return "as given", data.checked()
    choices.infer_likelihood(model, data)
    data.checked()
    if is_variational := is_auto and (has_objective or choices.needs_kl(model)):
        choices.set_family(model, "mean_field")
    if has_objective and not model.infers_noise:
        return "as given", data
    if model.is_specified and (is_variational or not is_auto):
        return "as given", data
    is_exact = model.is_specified and (request.steps is not None or _is_linear(model))
    scales.infer(model, data := data.in_memory())
    if "prior" in model.unsaid:
        model.prior = GaussianPrior()
    if not (is_variational or request.optimises) and _suits_sampling(model, data):
        choices.set_family(model, "mcmc", count=model.weight_layout.size_of(model.eligible))
        model.inferred["method"] = "sampling"
        return "sampling", data
    if is_auto and not is_variational:
        count = choices.laplace_count(model)
        if _affords_laplace(data, count or max(model.bayesian_counts)) or model.needs_conditioning:
            choices.set_family(model, "laplace", count=count)
        else:
            choices.set_family(model, "mean_field")
    model.inferred["method"] = "as given" if is_exact else "held out"
    return model.inferred["method"], data


def _affords_laplace(data: Batches, weights: int) -> bool:
    has_few_outputs = (
        data.has_one_label or data.first_output.shape[3:].numel() <= choices.AFFORDABLE_OUTPUTS
    )
    return data.probe.is_independent and weights <= choices.AFFORDABLE_WEIGHTS and has_few_outputs


def _is_linear(model: Ensemble) -> bool:
    """With Gaussian noise, so that the Laplace posterior is exact."""
    module = model.batched_network.template.module
    layers = list(module) if type(module) is nn.Sequential else [module]
    return model.likelihood.is_gaussian and [type(layer) for layer in layers] == [nn.Linear]


def _suits_sampling(model: Ensemble, data: Batches) -> bool:
    layout, earlier = model.weight_layout, model.inferred.get("method")
    layers = model.batched_network.template.module.modules()
    is_plain = not any(isinstance(layer, nn.Dropout) and layer.training for layer in layers)
    is_plain &= not (layout.hooks or model.weight_decay or model.needs_conditioning)
    is_plain &= all(part.is_floating_point() for part in layout.held("stateful").values())
    is_plain &= layout.floats in ((torch.float32,), (torch.float64,))
    is_whole = set(layout.counts) == {layout.size} or "subset" in model.unsaid
    is_whole &= model.eligible == layout.packed and isinstance(model.prior, GaussianPrior)
    if not (is_plain and is_whole and isinstance(data, TensorBatches)):
        return False
    if model.inference == "laplace" or model.inferred["was_trained"]:
        return False
    if earlier or model.inference == "mcmc":
        return earlier in (None, "sampling")
    return (
        data.size <= SAMPLED_ROWS
        and data.size * layout.size <= _SAMPLED_PRODUCTS
        and data.probe.rows * data.probe.width <= _SAMPLED_ACTIVATIONS
        and not (model.is_specified and _is_linear(model))
    )
