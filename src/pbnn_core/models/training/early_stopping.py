"""Training by SOAP, in which held-out rows choose among a few runs, and say when to stop."""

import copy
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models.batches import Batch, Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring import calibration
from pbnn_core.models.inferring.held_out import HeldOut
from pbnn_core.models.priors import SparseInputs
from pbnn_core.models.training.soap import MEAN_DECAY, SQUARE_DECAY, SoapOptimizer
from pbnn_core.models.training.step import Objective, Step
from pbnn_core.models.training.trainer import Terms, Trainer, overwrite, set_streams

_RATES_IF_TRAINED = (3e-3, 2e-4)
_AVERAGE_EVERY = 10  # steps
_AVERAGED_SHARE = 0.15  # of the steps so far
_LOOK_FACTOR = 1.2  # between the steps at which the held-out rows are scored
_AXES_EVERY = 40  # steps, after a few sooner ones
_LOOKS_A_DOUBLING = 4  # of the steps
_WORTHWHILE_GAIN = 0.01  # nats a row
_MANY_ROWS = 10_000  # beyond this the data outweigh either lasso


def usual_steps(rows: int) -> int:
    return min(max(int(40 * rows**0.5), 200), 3000 + rows // 20, 10_000)


def usual_batch_size(rows: int) -> int:
    return 128 if rows < 5000 else 256


def _objectives(model: Ensemble, data: Batches) -> list[Objective]:
    """The model's loss; with each strength of a group lasso on the weights that leave an input."""
    first, layout = data.first_weights, model.weight_layout
    if not (first and model.infers_prior) or model.inferred["was_trained"]:
        return [Ensemble.loss_terms]

    def with_lasso(strengths: Tensor, model: Ensemble, *batch: Any, **options: Any) -> Terms:
        leaving = model.weight_layout.split(model.weight_layout.loc)[first]
        lasso = (leaving.square().sum(1) + 1e-8).sqrt() @ strengths
        return model.loss_terms(*batch, **options) | {"lasso": lasso}

    prior = model.prior if isinstance(model.prior, SparseInputs) else SparseInputs()
    lassos = layout.loc.new_tensor(prior.lassos(layout.shapes[first][1]))
    lassos = lassos[: 1 if data.size > _MANY_ROWS else None] * min(data.size**0.5 / 3, 10)
    return [functools.partial(with_lasso, strengths) for strengths in lassos]


class _Run:
    """A model in training, and the running average of its weights. That average has none of the
    jitter of a high learning rate, so any step is a fit place to stop."""

    def __init__(self, step: Step, teams: int, steps: int) -> None:
        self.model, self.soaps, self.generator = step.model, step.optimizer.soaps, step.generator
        self.update, self.average = step.replayed(steps), copy.deepcopy(step.model).eval()
        #: Each team's best score so far; and what that was at the looks before, the oldest first.
        self.peak = torch.full((teams,), -math.inf).double()
        self.earlier = self.peak.repeat(_LOOKS_A_DOUBLING, 1)
        self.is_active = torch.tensor(True)

    def note(self, score: Tensor) -> None:
        self.earlier.copy_(torch.cat([self.earlier[1:], self.peak[None]]))
        self.peak.copy_(self.peak.fmax(score))

    def hope(self, doublings: float) -> Tensor:
        """Its score, if each further doubling of the steps gains as much as the last one did."""
        return self.peak + doublings * (self.peak - self.earlier[0])

    def tensors(self) -> list[Tensor]:
        soaps = [tensor for soap in self.soaps for tensor in soap.tensors()]
        models = [*self.model.moving(), *self.average.moving()]
        return [*models, *soaps, self.peak, self.earlier, self.is_active]


class EarlyStopping(Trainer):
    """The first run trains the model itself. In the end the model gets the best average of any."""

    def __init__(
        self,
        model: Ensemble,
        data: Batches,
        held: HeldOut,
        *,
        steps: int,
        stops_early: bool,
        lr: float | None,
        samples: int,
        seed: int,
    ) -> None:
        self.model, self.held, self.steps, self.stops_early = model, held, steps, stops_early
        self.factor, is_trained = (
            model.weight_layout.loc.new_zeros(()),
            model.inferred["was_trained"],
        )
        indicators = {data.first_weights: data.indicators()} if data.first_weights else {}
        options = {"dataset_size": data.size, "samples": samples, "per_member": data.per_member}
        rates = _RATES_IF_TRAINED if is_trained and lr is None else [lr]
        self.runs: list[_Run] = []
        for objective, rate in itertools.product(_objectives(model, data), rates):
            own = copy.deepcopy(model).train() if self.runs else model
            optimizer = SoapOptimizer(own, indicators, rate, self.factor)
            self.runs.append(
                _Run(Step(own, objective, optimizer, seed, **options), held.teams, steps)
            )
        self.streams = [run.generator for run in self.runs]
        self.streams += _random.global_generators(self.factor.device)
        self.best, self.averaged_at, self.next_look = copy.deepcopy(model), 0, 0.0
        self.score, self.best_step = self.runs[0].peak.clone(), torch.zeros(held.teams)
        if is_trained:  # it may be at its best already
            self._look(self.runs[0], 0)

    def step(self, batch: Batch, number: int, factor: float) -> Terms:
        done = number + 1
        correction = (1 - SQUARE_DECAY**done) ** 0.5 / (1 - MEAN_DECAY**done)  # as Adam's
        self.factor.fill_(factor * correction)
        terms = [run.update(batch) for run in self.runs if run.is_active]
        if done % _AVERAGE_EVERY == 0:
            self._review(done, looks=done >= self.next_look)
        return terms[0]

    def _review(self, done: int, *, looks: bool) -> None:
        runs = [run for run in self.runs if run.is_active]
        share = min((done - self.averaged_at) / (_AVERAGED_SHARE * done), 1)
        turns = done < _AXES_EVERY or done % _AXES_EVERY == 0
        for run in runs:  # only to look or to turn does it wait for the device
            if (looks or turns) and not all(soap.square.isfinite().all() for soap in run.soaps):
                raise FloatingPointError(
                    f"the gradient is not finite by step {done}; try a lower lr"
                )
            for soap in run.soaps if turns else ():
                soap.find_axes()
            _move(run.average, run.model, share)
            if looks:
                self._look(run, done)
        self.averaged_at = done
        if not looks:
            return
        self.next_look = _LOOK_FACTOR * done
        if self.stops_early and done >= max(self.steps / 8, 60):  # a run may be slow to start
            doublings = max(math.log2(self.steps / done), 1)
            for run in runs:
                run.is_active.fill_(not (run.hope(doublings) < self.score + _WORTHWHILE_GAIN).all())
        self.is_done = not any(run.is_active for run in runs)

    def _look(self, run: _Run, done: int) -> None:
        score = calibration.of(run.average).score(run.average, self.held)
        is_best = score >= self.score
        _move(self.best, run.average, is_best[self.held.team])
        self.score[is_best], self.best_step[is_best] = score[is_best], done
        run.note(score)

    def finish(self, steps: int) -> None:
        if steps > self.averaged_at or self.next_look < _LOOK_FACTOR * steps:
            self._review(steps, looks=True)
        _move(self.model, self.best, 1)
        self.model.inferred["steps"] = int(self.best_step.max())

    def _tensors(self) -> list[Tensor]:
        runs = [tensor for run in self.runs for tensor in run.tensors()]
        return [*runs, *self.best.moving(), self.score, self.best_step]

    def state(self) -> dict[str, Any]:
        return {
            "tensors": [tensor.detach().clone() for tensor in self._tensors()],
            "steps": [self.averaged_at, self.next_look],
            "streams": [stream.get_state() for stream in self.streams],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        own, saved = self._tensors(), list(state["tensors"])
        for place, tensor in enumerate(own[: len(saved)]) if state["version"] < 3 else ():
            if any(tensor is run.earlier for run in self.runs):  # it kept the peak's step there
                saved[place] = torch.full_like(tensor, -math.inf)
        overwrite(own, saved)
        self.averaged_at, self.next_look = state["steps"]
        set_streams(self.streams, state["streams"])
        if not any(run.is_active for run in self.runs):  # it had stopped, and is asked for more
            self.runs[0].is_active.fill_(True)


@torch.no_grad()
def _move(model: Ensemble, towards: Ensemble, share: Tensor | float) -> None:
    """``share`` may have an entry a member."""
    member = model.weight_posterior.member
    share = share.to(member.device) if isinstance(share, Tensor) else share
    shares = torch.zeros(model.members, device=member.device) + share
    by_weight = {id(tensor) for tensor in model.weight_posterior.parameters()}
    by_weight |= set() if model.weight_layout.train_points else {id(model.weight_layout.loc)}
    for own, other in zip(model.moving(), towards.moving(), strict=True):
        rows = (shares[member] if id(own) in by_weight else shares).view(-1, *[1] * (own.ndim - 1))
        between = own.lerp(other, rows.to(own)) if own.is_floating_point() else other
        own.copy_(torch.where(rows > 0, torch.where(rows < 1, between, other), own))
