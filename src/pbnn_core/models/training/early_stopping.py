"""Training by SOAP, in which held-out rows choose among a few runs, and say when to stop."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _cuda_graph, _random
from pbnn_core.models.batches import Batch, Batches
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors.conditioned import Conditioned
from pbnn_core.models.priors import SparseInputs
from pbnn_core.models.training import calibration
from pbnn_core.models.training.held_out import HeldOut
from pbnn_core.models.training.soap import MEAN_DECAY, SQUARE_DECAY, Matrices, Soap
from pbnn_core.models.training.trainer import Trainer, overwrite

_RATE, _RATE_WIDTH = 0.03, 64  # a layer with more inputs than that gets a lower rate in proportion
_RATES_IF_TRAINED = (3e-3, 2e-4)
_AVERAGE_EVERY = 10  # steps
_AVERAGED_SHARE = 0.15  # of the steps so far
_LOOK_FACTOR = 1.2  # between the steps at which the held-out rows are scored
_AXES_EVERY = 40  # steps, after a few sooner ones
_HOPELESS = 0.2  # nats a row; a run that is so far behind at half time is given up
_MANY_ROWS = 10_000  # beyond this the data outweigh either lasso


def usual_steps(rows: int) -> int:
    return min(max(int(40 * rows**0.5), 200), 3000 + rows // 20, 10_000)


def usual_batch_size(rows: int) -> int:
    return 128 if rows < 5000 else 256


class Update:
    """One step on the negative ELBO or log-posterior, and on a group lasso if there is one.

    ``lasso`` has a strength for each input of the weights ``first``. A ``rate`` of None suits each
    layer's width. It has fixed shapes, and never waits for the device.
    """

    def __init__(
        self,
        model: PartialBayes,
        data: Batches,
        first: str | None,
        lasso: Tensor | None,
        rate: float | None,
        samples: int,
        seed: int,
    ) -> None:
        self.model, self.first, self.lasso, self.samples = model, first, lasso, samples
        self.rows, self.per_member, layout = data.size, data.per_member, model.weight_layout
        self.generator = _random.generator(_random.derive(seed, "weights"), layout.loc.device)
        self.parameters = [p for p in model.parameters() if p.numel() and p.requires_grad]
        self.matrices = None
        if layout.train_points and layout.loc.requires_grad:
            indicators = {first: data.indicators()} if first else {}
            self.matrices = Matrices(layout, layout.loc.shape[1], indicators)
        self.soaps = [Soap(block) for block in self._blocks([p.detach() for p in self.parameters])]
        widths = [soap.mean.shape[2] - 1 if soap.mean.ndim == 3 else 1 for soap in self.soaps]
        self.rates = [rate or _RATE * _RATE_WIDTH / max(width, _RATE_WIDTH) for width in widths]
        self.names: list[str] = []

    def _blocks(self, tensors: list[Tensor]) -> list[Tensor]:
        """Of the parameters or their gradients. The layout's table is cut into its matrices."""
        blocks = []
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            is_table = parameter is self.model.weight_layout.loc
            blocks += self.matrices.split(tensor) if is_table and self.matrices else [tensor]
        return blocks

    def __call__(self, batch: Batch, factor: Tensor) -> Tensor:
        self.model.zero_grad()
        terms = self.terms(*batch)
        self.names[:], values = terms, torch.stack([*terms.values()])
        values.sum().backward()
        with torch.no_grad():
            gradients = [0 * p if p.grad is None else p.grad for p in self.parameters]
            blocks = zip(self.soaps, self._blocks(gradients), self.rates, strict=True)
            moves = (soap.direction(block).mul_(rate * factor) for soap, block, rate in blocks)
            for parameter in self.parameters:
                if parameter is self.model.weight_layout.loc and self.matrices:
                    parameter.sub_(self.matrices.join([next(moves) for _ in self.matrices.shapes]))
                else:
                    parameter.sub_(next(moves))
        return values.detach()

    def terms(self, x: Any, y: Tensor, weights: Tensor | None) -> dict[str, Tensor]:
        model, layout = self.model, self.model.weight_layout
        if not isinstance(model.weight_posterior, Conditioned):
            draws = model.weight_posterior.draw(
                layout.bayesian_means(), self.samples, self.generator
            )
        else:
            draws = layout.loc[None] if layout.train_points else layout.bayesian_means()[None]
        penalties = model.penalties(draws)
        if self.first and self.lasso is not None:
            leaving = layout.split(layout.loc)[self.first]
            penalties["lasso"] = (leaving.square().sum(1) + 1e-8).sqrt() @ self.lasso
        if isinstance(model.likelihood, calibration.CalibratesItself):
            log_likelihood = model.likelihood.training_log_prob(model.outputs(x, draws), y)
        else:
            log_likelihood = model.log_likelihood(x, y, draws, per_member=self.per_member)
        return negative_elbo(log_likelihood, penalties, dataset_size=self.rows, weights=weights)


class _Run:
    """An update, and the running average of its weights. That average has none of the jitter of a
    high learning rate, so any step is a fit place to stop."""

    def __init__(self, update: Update, teams: int, steps: int) -> None:
        model, layout = update.model, update.model.weight_layout
        self.update, self.replay, self.average = update, update, copy.deepcopy(model).eval()
        if not (model.batched_network.recurrent or layout.is_large):
            self.replay = _cuda_graph.graphed(update, layout.loc.device, steps)
        #: Each team's best score, and its step.
        self.peak, self.peak_step = torch.full((teams,), -math.inf).double(), torch.zeros(teams)
        self.is_active = torch.tensor(True)

    def tensors(self) -> list[Tensor]:
        soaps = [tensor for soap in self.update.soaps for tensor in soap.tensors()]
        models = [*self.update.model.moving(), *self.average.moving()]
        return [*models, *soaps, self.peak, self.peak_step, self.is_active]


class EarlyStopping(Trainer):
    """The first run trains the model itself. In the end the model gets the best average of any."""

    def __init__(
        self,
        model: PartialBayes,
        data: Batches,
        held: HeldOut,
        first: str | None,
        *,
        steps: int,
        stops_early: bool,
        lr: float | None,
        samples: int,
        seed: int,
    ) -> None:
        self.model, self.held, self.steps, self.stops_early = model, held, steps, stops_early
        like, is_trained = model.weight_layout.loc, model.inferred["was_trained"]
        lassos: list[Any] = [None]
        if first and model.infers_prior and not is_trained:
            prior = model.prior if isinstance(model.prior, SparseInputs) else SparseInputs()
            strengths = like.new_tensor(prior.lassos(model.weight_layout.shapes[first][1]))
            lassos = [*strengths * min(data.size**0.5 / 3, 10)][: 1 + (data.size <= _MANY_ROWS)]
        rates = _RATES_IF_TRAINED if is_trained and lr is None else [lr]
        self.runs: list[_Run] = []
        for lasso, rate in [(lasso, rate) for lasso in lassos for rate in rates]:
            own = copy.deepcopy(model).train() if self.runs else model
            update = Update(own, data, first, lasso, rate, samples, seed)
            self.runs.append(_Run(update, held.teams, steps))
        self.names, self.best = self.runs[0].update.names, copy.deepcopy(model)
        self.score, self.best_step = self.runs[0].peak.clone(), torch.zeros(held.teams)
        self.factor, self.averaged_at, self.next_look = like.new_zeros(()), 0, 0.0
        if is_trained:  # it may be at its best already
            self._look(self.runs[0], 0)

    def step(self, batch: Batch, number: int, factor: float) -> Tensor:
        done, runs = number + 1, [run for run in self.runs if run.is_active]
        correction = (1 - SQUARE_DECAY**done) ** 0.5 / (1 - MEAN_DECAY**done)  # as Adam's
        self.factor.fill_(factor * correction)
        terms = [run.replay(batch, self.factor) for run in runs]
        if done % _AVERAGE_EVERY == 0:
            self._review(done, looks=done >= self.next_look)
        return terms[0]

    def _review(self, done: int, *, looks: bool) -> None:
        runs = [run for run in self.runs if run.is_active]
        share = min((done - self.averaged_at) / (_AVERAGED_SHARE * done), 1)
        for run in runs:
            soaps = run.update.soaps
            if not all(soap.square.isfinite().all() for soap in soaps):
                raise FloatingPointError(
                    f"the gradient is not finite by step {done}; try a lower lr"
                )
            for soap in soaps if done < _AXES_EVERY or done % _AXES_EVERY == 0 else ():
                soap.find_axes()
            _move(run.average, run.update.model, share)
            if looks:
                self._look(run, done)
        self.averaged_at = done
        if not looks:
            return
        self.next_look = _LOOK_FACTOR * done
        for run in runs if self.stops_early else ():
            is_outrun = (run.peak < self.score - _HOPELESS) & (done > self.steps / 2)
            has_stalled = done > 2 * run.peak_step + max(self.steps / 8, 60)
            run.is_active.fill_(not (is_outrun | has_stalled).all())
        self.is_done = not any(run.is_active for run in runs)

    def _look(self, run: _Run, done: int) -> None:
        score = calibration.score(run.average, self.held)
        is_best, is_peak = score >= self.score, score >= run.peak
        _move(self.best, run.average, is_best[self.held.team])
        self.score[is_best], self.best_step[is_best] = score[is_best], done
        run.peak[is_peak], run.peak_step[is_peak] = score[is_peak], done

    def finish(self, steps: int) -> None:
        if steps > self.averaged_at or self.next_look < _LOOK_FACTOR * steps:
            self._review(steps, looks=True)
        _move(self.model, self.best, 1)
        self.model.inferred["steps"] = int(self.best_step.max())

    def _tensors(self) -> list[Tensor]:
        runs = [tensor for run in self.runs for tensor in run.tensors()]
        return [*runs, *self.best.moving(), self.score, self.best_step]

    def _streams(self) -> list[torch.Generator]:
        own = [run.update.generator for run in self.runs]
        return [*own, *_random.global_generators(self.factor.device)]

    def state(self) -> dict[str, Any]:
        return {
            "tensors": [tensor.detach().clone() for tensor in self._tensors()],
            "steps": [self.averaged_at, self.next_look],
            "streams": [stream.get_state() for stream in self._streams()],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        overwrite(self._tensors(), state["tensors"])
        self.averaged_at, self.next_look = state["steps"]
        for stream, saved in zip(self._streams(), state["streams"], strict=True):
            stream.set_state(saved.cpu())
        if not any(run.is_active for run in self.runs):  # it had stopped, and is asked for more
            self.runs[0].is_active.fill_(True)


@torch.no_grad()
def _move(model: PartialBayes, towards: PartialBayes, share: Tensor | float) -> None:
    """``share`` may have an entry a member."""
    member = model.weight_posterior.member
    shares = (torch.zeros(model.members) + share).to(member.device)
    by_weight = {id(tensor) for tensor in model.weight_posterior.parameters()}
    by_weight |= set() if model.weight_layout.train_points else {id(model.weight_layout.loc)}
    for own, other in zip(model.moving(), towards.moving(), strict=True):
        rows = (shares[member] if id(own) in by_weight else shares).view(-1, *[1] * (own.ndim - 1))
        between = own.lerp(other, rows.to(own)) if own.is_floating_point() else other
        own.copy_(torch.where(rows > 0, torch.where(rows < 1, between, other), own))
