"""Fitting the noise, or the temperature of classes, to rows that a member has not trained on."""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pbnn_core.models.likelihoods import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    Likelihood,
    log_prob_of_rows,
)
from pbnn_core.models.posteriors import MeanField
from pbnn_core.models.training.held_out import HeldOut, Part

if TYPE_CHECKING:
    from pbnn_core.models.partial_bayes import PartialBayes

DRAWS = 16
_OTHERS = 8  # members whose disagreement is looked at
# Weak priors on the logarithms of the changes, which matter only when few rows are held out.
_PULL_ON_TEMPERATURE, _PULL_ON_NOISE = 2.0, 0.05


class CalibratesItself(Likelihood):
    """A likelihood whose noise comes from the network, and which knows how to correct that."""

    def training_log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """What training maximises in place of ``log_prob``."""
        raise NotImplementedError

    def score(self, model: "PartialBayes", held: HeldOut) -> float:
        """The held-out rows' total log-likelihood, after a rough calibration."""
        raise NotImplementedError

    def calibrate(self, model: "PartialBayes", held: HeldOut, *, with_laplace: bool) -> None:
        raise NotImplementedError

    def directions(self, output: Tensor) -> Iterator[Tensor]:
        """Their outer products add up to the Fisher information that the posterior should use."""
        raise NotImplementedError


def score(model: "PartialBayes", held: HeldOut) -> Tensor:
    """Each team's held-out log-likelihood a row, as it would be after calibration. Unlike the raw
    one, it goes on rising while the mean improves, even if the noise has shrunk too far."""
    if isinstance(model.likelihood, CalibratesItself):
        return model.likelihood.score(model, held) / held.rows
    outputs = held.outputs(model, 2 * isinstance(model.weight_posterior, MeanField))
    picked = [part.pick(output) for part, output in zip(held.parts, outputs, strict=True)]
    return Calibration(model, held, picked).scores


def best(model: "PartialBayes", held: HeldOut, samples: int) -> "Calibration":
    """The calibration of the whole ensemble, with that many draws, or at the means."""
    modes = held.outputs(model)
    outputs = held.outputs(model, samples) if samples else modes
    picked = [part.pick(output) for part, output in zip(held.parts, outputs, strict=True)]
    if held.teams == 1 and model.members > 2:
        picked = list(map(_with_disagreement, held.parts, picked, modes))
    return Calibration(model, held, picked)


def _with_disagreement(part: Part, picked: Tensor, modes: Tensor) -> Tensor:
    """One member errs by more than the ensemble, by the members' variance; and the ensemble's
    mixture will add that variance to the noise. So the noise should leave room for it twice."""
    shifts = range(1, min(modes.shape[1], _OTHERS + 1))
    others = torch.cat([part.pick(modes.roll(shift, 1)) for shift in shifts])
    turns = torch.arange(max(len(others), len(picked)), device=picked.device)
    return picked[turns % len(picked)] + 2**0.5 * (others - others.mean(0))[turns % len(others)]


class Calibration:
    """The likelihood's parameters, or else a temperature, under which the held-out targets are
    likeliest. ``outputs`` are each part's draws for its held-out rows."""

    def __init__(self, model: "PartialBayes", held: HeldOut, outputs: list[Tensor]) -> None:
        from scipy.optimize import minimize  # importing the package loads torch and numpy only

        self._held, self._outputs = held, outputs
        self._likelihood = copy.deepcopy(model.likelihood)
        self._free: list[Tensor] = [p for p in self._likelihood.parameters() if p.requires_grad]
        self._pull, like = _PULL_ON_NOISE, model.weight_layout.loc
        self._log_temperature = like.new_zeros(model.members, 1)
        is_classes = isinstance(model.likelihood, BernoulliLikelihood | CategoricalLikelihood)
        self._has_temperature = is_classes and not (self._free or model.is_specified)
        if self._has_temperature:
            self._free, self._pull = [self._log_temperature.requires_grad_()], _PULL_ON_TEMPERATURE
        sizes = held.by_team(torch.ones(model.members, 1))
        self._start = held.by_team(self._joined(self._free)) / sizes
        found = np.zeros(self._start.numel())
        if self._free:
            bounds, options = [(-20, 20)] * len(found), {"maxiter": 100, "gtol": 0.002}
            found = minimize(self._loss, found, jac=True, bounds=bounds, options=options).x
        self._loss(found)

    def _joined(self, tensors: list[Any]) -> Tensor:
        nothing = self._log_temperature[:, :0]
        return torch.cat([nothing, *(each.reshape(len(nothing), -1) for each in tensors)], 1)

    @torch.enable_grad()
    def _loss(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        """And its gradient. It leaves each team's mean log-likelihood in ``scores``."""
        held, change = self._held, torch.from_numpy(flat).view(self._start.shape)
        values = (self._start + change)[held.team].split([p[0].numel() for p in self._free] or 1, 1)
        for parameter, value in zip(self._free, values, strict=False):
            parameter.data.copy_(value.view(parameter.shape))
            parameter.grad = torch.zeros_like(parameter)
        total = -self._pull * change.square().sum(1)
        for part, output in zip(held.parts, self._outputs, strict=True):
            output = output * self._likelihood.by_member((-self._log_temperature).exp(), output)
            log_prob = log_prob_of_rows(self._likelihood, output, part.y, per_member=True)
            log_prob = (log_prob.logsumexp(0) - np.log(len(output))).where(part.weights > 0, 0)
            sums = (log_prob.double() * part.weights).sum(1)
            if sums.requires_grad:
                sums.sum().backward()
            total += held.by_team(sums)
        self.scores = (total / held.rows.clamp_min(1e-30)).nan_to_num(-torch.inf)
        slopes = held.by_team(self._joined([p.grad for p in self._free])) - 2 * self._pull * change
        return -float(total.sum()), -slopes.flatten().numpy()

    @torch.no_grad()
    def apply(self, model: "PartialBayes") -> Tensor:
        """Gives each member's new temperature over its old one."""
        layout, temperature = model.weight_layout, self._log_temperature.exp()
        if self._has_temperature:
            layout.set_units(layout.units | {"unit": layout.units.get("unit", 1) / temperature})
        model.likelihood.load_state_dict(self._likelihood.state_dict())
        return temperature[:, 0]
