"""A regressor's targets y, and the scale on which the networks see them:
z = (g(y) - centre) / unit, where g(y) is y, or log(y + offset) for a *logged* target."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from pbnn_core.models.likelihoods import Likelihood
from pbnn_core.tabular._encoding import winsorised_moments
from pbnn_core.tabular._mixture import OUTPUTS, MixtureNoise

_LOG_GAIN = 0.05  # nats a row that a linear model must gain from the log
_HEADROOM = math.log(20)  # on the log scale, no location lies further above the largest target
_MOST_LOG_VARIANCE = 2.25  # of a component, in the moments


def learn(y: np.ndarray, x: np.ndarray, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
    """z ``[N, targets]``, and the settings of :class:`TargetNoise`, with an entry a target."""
    is_whole = (y == y.round()).all() and set(y.min(0)) <= {0, 1}
    counts = bool(is_whole and all(_smallest_gap(column) == 1 for column in y.T))
    rng, found = np.random.default_rng(seed), []
    for values in y.T:
        signed, offset, logged = bool(values.min() < 0), 0.0, False
        if not signed and np.ptp(values):  # the offset gives 0 a log
            offset = float(values.min() / 10 or np.quantile(values[values > 0], 0.1))
            logged = _gain_from_log(values + offset, x) > _LOG_GAIN
        if counts:  # a count is a rounded number, and the networks learn that number's density
            values = values + rng.uniform(-0.5, 0.5, len(y))
        g = np.log(values + offset) if logged else values
        centre, unit = winsorised_moments(g)
        unit = unit or 1e-6 * (abs(centre) or 1)
        z = (g - centre) / unit
        # No scale may be below `least`, or the density would spike on grades and rounded values.
        least, bottom, top = _smallest_gap(z) / 2, z.min(), z.max() + _HEADROOM / unit
        found.append((z, centre, unit, signed, logged, offset, least, bottom, top))
    names = "z", "centre", "unit", "signed", "logged", "offset", "least", "bottom", "top"
    learned = dict(zip(names, zip(*found, strict=True), strict=True))
    z = np.column_stack(learned.pop("z")).clip(-1e6, 1e6).astype(np.float32)
    return z, learned | {"counts": counts}


def _gain_from_log(y: np.ndarray, x: np.ndarray) -> float:
    """In the log-likelihood of a ridge regression with Laplace noise, nats a row."""
    some = slice(None, None, len(y) // 5000 + 1)
    y, x = y[some] / y.max(), x[some] - x[some].mean(0, dtype=float)
    both = np.column_stack([y, np.log(y)])
    both -= both.mean(0)
    errors = both - x @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ both)
    plain, logged = np.log(np.abs(errors).mean(0) + 1e-300)
    return float(plain - logged - np.log(y).mean())


def _smallest_gap(values: np.ndarray) -> float:
    gaps = np.diff(np.unique(values))
    return float(gaps.min()) if len(gaps) else 0.0


class TargetNoise(Likelihood):
    """The ``noise`` of z, carried back to y."""

    def __init__(self, noise: MixtureNoise, learned: dict[str, Any], like: Tensor) -> None:
        def setting(name: str) -> Tensor:
            return like.new_tensor(learned[name][0] if noise.flat else learned[name])

        super().__init__()
        self.noise, self.counts, self.logged = noise, learned["counts"], setting("logged").bool()
        self.centre, self.unit, self.offset = map(setting, ("centre", "unit", "offset"))
        self.lowest = torch.zeros_like(self.unit).masked_fill(setting("signed").bool(), -math.inf)
        # Bounds on a location of z, which keep an exponential from running away.
        self.bottom = setting("bottom").where(self.logged, -math.inf)
        self.top = setting("top").where(self.logged, math.inf)

    def standardised(self, y: Tensor) -> Tensor:
        logs = (y + self.offset).clamp_min(1e-300).log()
        return (torch.where(self.logged, logs, y) - self.centre) / self.unit

    def restored(self, z: Tensor) -> Tensor:
        g = self.centre + self.unit * z
        y = torch.where(self.logged, g.clamp_max(300).exp() - self.offset, g).maximum(self.lowest)
        return y.round() if self.counts else y

    def distribution(self, output: Tensor) -> "_Target":
        return (_Count if self.counts else _Target)(self, output)

    def moments(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The variance v of the location widens a prediction, and does not move its mean."""
        own, v = output.tensor_split([OUTPUTS * self.unit.numel()], -1)
        mixture = self.noise.distribution(own)
        means = self.centre + self.unit * mixture.t.mean
        variances = self.unit**2 * mixture.t.variance
        v = self.unit**2 * v.reshape(mixture.batch_shape)
        if self.logged.any():  # a Student-t on a log scale has no mean, so it counts as log-normal
            spread = variances.clamp_max(_MOST_LOG_VARIANCE)
            sizes = (means.minimum(self.centre + self.unit * self.top) + spread / 2).exp()
            means = torch.where(self.logged, sizes - self.offset, means)
            variances = torch.where(self.logged, sizes**2 * spread.expm1(), variances)
            v = torch.where(self.logged, mixture.average(sizes**2) * v.expm1(), v)
        mean = mixture.average(means)
        return mean.maximum(self.lowest), v, mixture.average(variances + (means - mean).square())


class _Target(Distribution):
    """If no training target was negative, the mass below zero is moved to zero. The density is left
    as it is, so that one negative target does not make a score infinite."""

    support = constraints.real

    def __init__(self, scale: TargetNoise, output: Tensor) -> None:
        self.scale, self.output = scale, output
        super().__init__(output.shape[:3] + scale.unit.shape, validate_args=False)

    @functools.cached_property
    def z(self) -> Distribution:
        return self.scale.noise.distribution(self.output)

    @property
    def mean(self) -> Tensor:
        return self.scale.moments(self.output)[0]

    @property
    def variance(self) -> Tensor:
        return torch.add(*self.scale.moments(self.output)[1:])

    def log_prob(self, value: Tensor) -> Tensor:
        scale = self.scale
        dy_dz = scale.unit * torch.where(scale.logged, value + scale.offset, 1)
        log_density = self.z.log_prob(scale.standardised(value)) - dy_dz.log()
        return log_density.where(dy_dz > 0, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return self.z.cdf(self.scale.standardised(value)) * (value >= self.scale.lowest)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.scale.restored(self.z.sample())


class _Count(_Target):
    support = constraints.nonnegative_integer  # type: ignore[assignment]

    def log_prob(self, value: Tensor) -> Tensor:
        mass = self.cdf(value) - self.cdf(value - 1)
        # Far in a tail the difference is all rounding error, and the density is as good.
        return torch.where(mass > 1e-9, mass.log(), super().log_prob(value))

    def cdf(self, value: Tensor) -> Tensor:
        return super().cdf(value.floor() + 0.5)
