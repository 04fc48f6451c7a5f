"""A regressor's targets y, and the scale on which the networks see them:

    z = (g - centre) / unit,    g = asinh((y - origin) / bend).

Within a bend of the origin g is a straight line, and far beyond it a logarithm.
"""

import functools
import math
import warnings
from typing import Any

import numpy as np
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor
from torch.distributions import Distribution, constraints

from pbnn_core.models.likelihoods import Likelihood
from pbnn_core.tabular import _effects
from pbnn_core.tabular._columns import Column
from pbnn_core.tabular._encoding import jumps, winsorised_moments
from pbnn_core.tabular._mixture import OUTPUTS, Mixture, MixtureNoise

#: A bend so many times wider, or narrower, than the targets makes g a line, or a logarithm.
EXTREME = 1e8
_BULK = 30  # typical distances from the median, within which a g with two bent tails is straight
_LEAST_GAIN = 0.05  # nats a row that a linear model must gain from a bent g
_FARTHEST = 10  # units; a network is slow to reach a target that lies further out
_HEADROOM = math.log(20)  # no location of g lies further beyond the training targets
_MOST_LOG_VARIANCE = 2.25  # of a component, in the moments


def unexplained(
    cells: np.ndarray, columns: list[Column], y: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Which targets lie beyond a jump, in rows where no column says why."""
    found = np.zeros(y.shape, bool)
    for values, out in zip(y.T, found.T, strict=True):
        distinct, which = np.unique(values, return_inverse=True)
        beyond = jumps(distinct)[which]
        for jump in range(1, beyond.max() + 1):
            is_far = beyond == jump
            x, _ = _effects.learn(cells, columns, is_far[:, None], weights, None)
            out |= is_far & ~_is_explained(x, is_far)
    return found


def slips(
    y: np.ndarray, is_unexplained: np.ndarray, weights: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Which rows hold a typing error: an unexplained target, unless there are so many that they
    are a second mode. Heavy tails would keep the intervals safe from those, but not the mean."""
    distinct = [len(set(values[at])) for values, at in zip(y.T, is_unexplained.T, strict=True)]
    are_few = np.less_equal(distinct, max(0.02 * len(y), 5))
    found = (is_unexplained & are_few & (weights @ is_unexplained <= 0.05 * weights.sum())).any(1)
    if found.any():
        warnings.warn(
            f"{found.sum():,} of {len(y):,} rows are left out as typing errors, since their "
            "targets are far from the rest and no column says why: y is "
            f"{y[found][rows[found].argmin()].squeeze()} in row {rows[found].min()}",
            stacklevel=4,
        )
    return found


def _is_explained(x: np.ndarray, is_far: np.ndarray) -> np.ndarray:
    """Whether a small tree puts the row where far targets gather. Each split must gain more than
    the best of all that were tried would by chance."""
    bits = math.log2(20 * x.size)
    tree = DecisionTreeClassifier(
        criterion="entropy",
        min_samples_leaf=2,
        max_depth=8,
        ccp_alpha=bits / len(x),
        random_state=0,
    )
    return tree.fit(x, is_far).predict_proba(x)[:, 1] > 2 * is_far.mean()


def learn(
    y: np.ndarray, x: np.ndarray, is_unexplained: np.ndarray, seed: int
) -> tuple[np.ndarray, dict[str, Any]]:
    """z ``[N, targets]``, and the settings of :class:`TargetNoise`, with an entry a target."""
    is_whole = (y == y.round()).all() and set(y.min(0)) <= {0, 1}
    counts = bool(is_whole and all(_smallest_gap(column) == 1 for column in y.T))
    rng, found = np.random.default_rng(seed), []
    for values in y.T:
        signed, (origin, bend) = bool(values.min() < 0), _origin_and_bend(values, x)
        if counts:  # a count is a rounded number, and the networks learn that number's density
            values = values + rng.uniform(-0.5, 0.5, len(y))
        g = np.arcsinh((values - origin) / bend)
        centre, unit = winsorised_moments(g)
        unit = max(unit, np.abs(g - centre).max() / _FARTHEST) or 1 / EXTREME
        z = (g - centre) / unit
        # No scale may be below `least`, or the density would spike on grades and rounded values.
        least, ends = _smallest_gap(z) / 2, (z.min() - _HEADROOM / unit, z.max() + _HEADROOM / unit)
        found.append((z, origin, bend, centre, unit, signed, least, *ends, np.abs(g).max()))
    names = "z", "origin", "bend", "centre", "unit", "signed", "least", "bottom", "top", "edge"
    learned = dict(zip(names, zip(*found, strict=True), strict=True))
    z = np.column_stack(learned.pop("z")).astype(np.float32)
    far = np.ma.median(np.ma.array(z, mask=~is_unexplained), 0).filled(0).tolist()
    return z, learned | {"counts": counts, "far": far}


def _origin_and_bend(y: np.ndarray, x: np.ndarray) -> tuple[float, float]:
    """Of a line, of a line with bent tails, or of a logarithm: whichever makes y likeliest under a
    ridge regression with Laplace noise."""
    median = float(np.median(y))
    if not np.ptp(y):
        return median, 1e-6 * (abs(median) or 1) * EXTREME
    typical = np.median(np.abs(y - median)[y != median])
    choices = [(median, np.ptp(y) * EXTREME), (median, typical * _BULK)]
    if y.min() >= 0:
        offset = y.min() / 10 or np.quantile(y[y > 0], 0.1)  # it gives 0 a logarithm
        choices.append((-offset, offset / EXTREME))
    origins, bends = np.transpose(choices)
    some = slice(None, None, len(y) // 5000 + 1)
    distances, x = y[some, None] - origins, x[some] - x[some].mean(0, dtype=float)
    g = np.arcsinh(distances / bends)
    g -= g.mean(0)
    errors = g - x @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ g)
    losses = np.log(np.abs(errors).mean(0) + 1e-300) + np.log(np.hypot(distances, bends)).mean(0)
    losses[0] -= _LEAST_GAIN
    return choices[losses.argmin()]


def _smallest_gap(values: np.ndarray) -> float:
    gaps = np.diff(np.unique(values))
    return float(gaps.min()) if len(gaps) else 0.0


class TargetNoise(Likelihood):
    """The ``noise`` of z, carried back to y."""

    def __init__(self, noise: MixtureNoise, learned: dict[str, Any], like: Tensor) -> None:
        def setting(name: str) -> Tensor:
            return like.new_tensor(learned[name][0] if noise.flat else learned[name])

        super().__init__()
        self.noise, self.counts = noise, learned["counts"]
        self.origin, self.bend = setting("origin"), setting("bend")
        self.centre, self.unit = setting("centre"), setting("unit")
        self.lowest = torch.zeros_like(self.unit).masked_fill(setting("signed").bool(), -math.inf)
        # Bounds on a location of z, which keep an exponential from running away.
        self.bottom, self.top = setting("bottom"), setting("top")
        self.edge = setting("edge")  # the largest size of g in training
        self.correlation = like.new_tensor(learned["correlation"])

    def standardised(self, y: Tensor) -> Tensor:
        return (((y - self.origin) / self.bend).asinh() - self.centre) / self.unit

    def restored(self, z: Tensor) -> Tensor:
        g = (self.centre + self.unit * z).clamp(-300, 300)
        y = (self.origin + self.bend * g.sinh()).maximum(self.lowest)
        return y.round() if self.counts else y

    def distribution(self, output: Tensor) -> "_Target":
        return (_Count if self.counts else _Target)(self, output)

    def moments(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The sinh of a Student-t has no mean, so here each component of g counts as Gaussian.
        The variance v of the location widens a prediction, and does not move its mean."""
        own, v = output.tensor_split([OUTPUTS * self.unit.numel()], -1)
        mixture = self.noise.distribution(own)
        ceiling = torch.maximum(
            self.unit * self.top + self.centre, -self.unit * self.bottom - self.centre
        )
        g = (self.centre + self.unit * mixture.t.mean).clamp(-ceiling, ceiling)
        growth = (self.unit**2 * mixture.t.variance).clamp_max(_MOST_LOG_VARIANCE).expm1()
        # Noise lifts the mean of a sinh, but a few rows' wide noise must not lift it past them all.
        lift = (1 + growth).sqrt().minimum((self.edge - g.abs()).exp().clamp_min(1))
        means = self.bend * g.sinh() * lift
        variances = growth * (means**2 + self.bend**2 * (1 + growth / 2))
        v = (self.unit**2 * v.reshape(mixture.batch_shape)).expm1()
        mean = mixture.average(means)
        return (
            (self.origin + mean).maximum(self.lowest),
            v * mixture.average(means**2 + self.bend**2),
            mixture.average(variances + (means - mean).square()),
        )


class _Target(Distribution):
    """If no training target was negative, the mass below zero is moved to zero. The density is left
    as it is, so that one negative target does not make a score infinite."""

    support = constraints.real

    def __init__(self, scale: TargetNoise, output: Tensor) -> None:
        self.scale, self.output = scale, output
        super().__init__(output.shape[:3] + scale.unit.shape, validate_args=False)

    @functools.cached_property
    def z(self) -> Mixture:
        return self.scale.noise.distribution(self.output)

    @property
    def mean(self) -> Tensor:
        return self.scale.moments(self.output)[0]

    @property
    def variance(self) -> Tensor:
        return torch.add(*self.scale.moments(self.output)[1:])

    def log_prob(self, value: Tensor) -> Tensor:
        scale, z = self.scale, self.scale.standardised(value)
        dy_dz = scale.unit * torch.hypot(value - scale.origin, scale.bend)
        return self.z.log_prob(z) - dy_dz.log() + self.z.log_copula(z, scale.correlation)

    def cdf(self, value: Tensor) -> Tensor:
        return self.z.cdf(self.scale.standardised(value)) * (value >= self.scale.lowest)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.scale.restored(self.z.sample_together(self.scale.correlation))


class _Count(_Target):
    support = constraints.nonnegative_integer  # type: ignore[assignment]

    def log_prob(self, value: Tensor) -> Tensor:
        mass = self.cdf(value) - self.cdf(value - 1)
        # Far in a tail the difference is all rounding error, and the density is as good.
        return torch.where(mass > 1e-9, mass.log(), super().log_prob(value))

    def cdf(self, value: Tensor) -> Tensor:
        return super().cdf(value.floor() + 0.5)
