"""Fitting the noise, or the temperature of classes, to rows that a member has not trained on."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring.held_out import HeldOut, Part
from pbnn_core.models.likelihoods import log_prob_of_rows

_OUTPUTS = 2**19  # in one block, of which autograd holds several copies
_DRAWS = 16
_OTHERS = 8  # members whose disagreement is looked at
# Weak priors on the logarithms of the changes, which matter only when few rows are held out.
_PULL_ON_TEMPERATURE, _PULL_ON_NOISE = 2.0, 0.05
_SHRINK, _MOST_SHRINKS = 0.2, 5  # of a posterior's variance, while it harms the held-out rows
# A search that starts on a steep slope can stop far off. Shorter ones then go on until it is flat.
_REACHES, _FLAT = (20, *[2] * 12), 0.05
_HARM = 0.005  # nats a row


class Calibration:
    """A likelihood whose noise comes from the network may subclass this, and then replaces it."""

    def score(self, model: Ensemble, held: HeldOut) -> Tensor:
        """Each team's held-out log-likelihood a row, as it would be after calibration. Unlike the
        raw one, it goes on rising while the mean improves, even if the noise has shrunk too far."""
        outputs = held.outputs(model, 2 * model.weight_posterior.is_variational)
        return Likeliest(model, held, outputs).scores

    def calibrate(self, model: Ensemble, held: HeldOut) -> None:
        """Before any Laplace posterior is found."""
        draws = held.outputs(model, _DRAWS * model.weight_posterior.is_variational)
        found = _of_ensemble(model, held, held.outputs(model, picked=False), draws)
        self._without_laplace = found.scores
        found.apply(model)

    def calibrate_with_laplace(self, model: Ensemble, held: HeldOut) -> None:
        """Rows like the training rows would often choose no posterior at all. So an inferred prior
        is narrowed only for as long as they are clearly the worse for it."""
        modes, draws = held.outputs(model, picked=False), held.outputs(model, _DRAWS)
        widths = torch.ones(model.members).to(modes[0])
        for attempt in range(_MOST_SHRINKS + 1):
            found = _of_ensemble(model, held, modes, draws)
            harms = found.scores < self._without_laplace - _HARM - 1 / held.rows.clamp_min(1)
            if not (model.infers_prior and harms.any()) or attempt == _MOST_SHRINKS:
                break
            factors = torch.where(harms, _SHRINK**0.5, 1)[held.team].to(widths)
            by_member = factors.view(-1, *[1] * (modes[0].ndim - 2))
            pairs = zip(map(Part.pick, held.parts, modes), draws, strict=True)
            draws = [mode.lerp(own, by_member) for mode, own in pairs]
            widths *= factors
        posterior: Any = model.weight_posterior
        posterior.deviations = posterior.deviations * widths[posterior.member, None]
        model.inferred["laplace_temperature"] = float(found.apply(model).mean())


def of(model: Ensemble) -> Calibration:
    return model.likelihood if isinstance(model.likelihood, Calibration) else Calibration()


def _of_ensemble(
    model: Ensemble, held: HeldOut, modes: list[Tensor], draws: list[Tensor]
) -> "Likeliest":
    if held.teams == 1 and model.members > 2:
        draws = list(map(_with_disagreement, held.parts, draws, modes))
    return Likeliest(model, held, draws)


def _with_disagreement(part: Part, picked: Tensor, modes: Tensor) -> Tensor:
    """One member errs by more than the ensemble, by the members' variance; and the ensemble's
    mixture will add that variance to the noise. So the noise should leave room for it twice."""
    shifts = range(1, min(modes.shape[1], _OTHERS + 1))
    others = torch.cat([part.pick(modes.roll(shift, 1)) for shift in shifts])
    turns = torch.arange(max(len(others), len(picked)), device=picked.device)
    return picked[turns % len(picked)] + 2**0.5 * (others - others.mean(0))[turns % len(others)]


class Likeliest:
    """The likelihood's parameters, or else a temperature, under which the held-out targets are
    likeliest. ``outputs`` are each part's draws for its held-out rows."""

    def __init__(self, model: Ensemble, held: HeldOut, outputs: list[Tensor]) -> None:
        from scipy.optimize import minimize  # importing the package loads torch and numpy only

        self._held = held
        self._blocks: list[tuple[Tensor, Tensor, Tensor]] = []
        for part, output in zip(held.parts, outputs, strict=True):
            rows = max(_OUTPUTS // output[:, :, 0].numel(), 1)
            pieces = output.split(rows, 2), part.y.split(rows, 1), part.weights.split(rows, 1)
            self._blocks += zip(*pieces, strict=True)
        self._likelihood = copy.deepcopy(model.likelihood)
        self._free: list[Tensor] = [p for p in self._likelihood.parameters() if p.requires_grad]
        self._pull, like = _PULL_ON_NOISE, model.weight_layout.loc
        self._log_temperature = like.new_zeros(model.members, 1)
        self._has_temperature = model.likelihood.has_temperature and not (
            self._free or model.is_specified
        )
        if self._has_temperature:
            self._free, self._pull = [self._log_temperature.requires_grad_()], _PULL_ON_TEMPERATURE
        sizes = held.by_team(torch.ones(model.members, 1))
        self._start = held.by_team(self._joined(self._free)) / sizes
        found = np.zeros(self._start.numel())
        options = {"maxiter": 100, "gtol": 0.002}
        for reach in _REACHES if self._free else ():
            bounds = [(each - reach, each + reach) for each in found]
            result = minimize(self._loss, found, jac=True, bounds=bounds, options=options)
            found = result.x
            if np.abs(result.jac).max() < _FLAT * held.rows.max():
                break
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
        for output, y, weights in self._blocks:
            output = output * self._likelihood.by_member((-self._log_temperature).exp(), output)
            log_prob = log_prob_of_rows(self._likelihood, output, y, per_member=True)
            log_prob = (log_prob.logsumexp(0) - np.log(len(output))).where(weights > 0, 0)
            sums = (log_prob.double() * weights).sum(1)
            if sums.requires_grad:
                sums.sum().backward()
            total += held.by_team(sums)
        self.scores = (total / held.rows.clamp_min(1e-30)).nan_to_num(-torch.inf)
        slopes = held.by_team(self._joined([p.grad for p in self._free])) - 2 * self._pull * change
        return -float(total.sum()), -slopes.flatten().numpy()

    @torch.no_grad()
    def apply(self, model: Ensemble) -> Tensor:
        """Gives each member's new temperature over its old one."""
        layout, temperature = model.weight_layout, self._log_temperature.exp()
        if self._has_temperature:
            layout.set_units(layout.units | {"unit": layout.units.get("unit", 1) / temperature})
        model.likelihood.load_state_dict(self._likelihood.state_dict())
        return temperature[:, 0]
