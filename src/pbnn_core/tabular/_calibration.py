"""Fitting the spread of a regressor's mixture to rows that it did not train on.

``output`` is the ensemble's ``[samples, members, N, ...]`` on the rows of ``held``.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.predictive import DRAWS
from pbnn_core.models.training.calibration import CalibratesItself
from pbnn_core.models.training.held_out import HeldOut
from pbnn_core.tabular import _networks
from pbnn_core.tabular._noise import Mixture, MixtureNoise, scale_disagreement

_LEVELS = (0.8, 0.85, 0.9, 0.95)  # the intervals whose coverage is matched
_MEDIAN_ERROR = 0.6745  # of a standard Gaussian
_CONTINUOUS = 0.02  # stds; half the smallest step of a target that is no grade
_UNSEEN = 2  # members differ about this much more, in variance, on rows that none has seen
_DOUBT_SHARE = 0.15  # the most of a typical squared error that the Laplace posterior may claim


def noise(settings: dict[str, Any], flat: bool = False) -> MixtureNoise:
    return MixtureNoise(
        settings["least"], settings["df"], flat, settings["stretch"], settings["floor"]
    )


class CalibratedMixture(MixtureNoise, CalibratesItself):
    """The regressor's likelihood in ``fit``. ``samples`` and ``seed`` are those of its predictions.

    ``found`` gets the settings for :func:`noise`: as ``"calibration"`` without the Laplace
    posterior, and as ``"laplace"`` with it.
    """

    def __init__(self, least: list[float], samples: int, seed: int) -> None:
        super().__init__(least)
        self.samples, self.seed = samples, seed
        each = {"stretch": 1.0, "floor": 0.0, "spread": 1.0, "doubt": 0.0}
        unchanged = {name: [value] * len(least) for name, value in each.items()}
        self.found = {"calibration": unchanged | {"least": least, "df": self.df}}

    def score(self, model: PartialBayes, held: HeldOut) -> float:
        rows = _Rows(held)
        output = rows.run(lambda x: _networks.outputs(model, x, 2, self.seed))
        return _rough_score(rows, output, self.least)

    def calibrate(self, model: PartialBayes, held: HeldOut, *, with_laplace: bool) -> None:
        rows, doubt = _Rows(held), None
        output = rows.run(lambda x: _networks.outputs(model, x, self.samples, self.seed)).double()
        if with_laplace:
            slopes = noise(self.found["calibration"]).slopes_of_means
            doubt = rows.run(lambda x: _networks.variances(model, x, slopes)).double()
        name = "laplace" if with_laplace else "calibration"
        self.found[name] = _settings(rows, output, self.least, doubt)

    def directions(self, output: Tensor) -> Iterator[Tensor]:
        """Only the outputs that set a prediction's location are linearised."""
        calibrated = noise(self.found["calibration"])
        precisions = 1 / calibrated.distribution(output).variance
        for i, slope in enumerate(calibrated.slopes_of_means(output)):
            yield slope * precisions[..., i, None].sqrt()


class _Rows:
    """All held-out rows in one list, each with the member that did not train on it."""

    def __init__(self, held: HeldOut) -> None:
        self._parts = parts = held.parts
        starts = accumulate((len(part.x) for part in parts), initial=0)
        index = torch.cat([p.index + start for p, start in zip(parts, starts, strict=False)], 1)
        weights = torch.cat([part.weights for part in parts], 1)
        places = weights.nonzero(as_tuple=True)
        self.member, self.rows, self.weights = places[0], index[places], weights[places].double()
        self.y = torch.cat([part.y for part in parts], 1)[places]

    def run(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([function(part.x) for part in self._parts], 2)

    def pick(self, output: Tensor) -> Tensor:
        """From ``[samples, members, rows, ...]``, each row's own member: ``[samples, 1, ...]``."""
        return output[:, self.member, self.rows].unsqueeze(1)

    def total(self, values: Tensor) -> float:
        return float(values.double() @ self.weights)


def _rough_score(held: _Rows, output: Tensor, least: list[float]) -> float:
    """The best of a coarse grid. Unlike the raw log-likelihood, it goes on rising while the mean
    improves, even if the networks' noise has shrunk to their errors on the training rows."""
    grid = list(product((0.8, 1, 1.4, 2), (0, 0.4, 1)))
    return sum(
        max(target.score(8, (stretch, floor * target.median_error, 1)) for stretch, floor in grid)
        for target in _targets(held, output, least)
    )


def _settings(
    held: _Rows, output: Tensor, least: list[float], doubt: Tensor | None = None
) -> dict[str, Any]:
    """``df``, and the other settings with an entry a target."""
    targets = list(_targets(held, output, least, doubt))
    fits = {df: [target.most_likely(df) for target in targets] for df in (4, 10, 30)}
    df = max(fits, key=lambda df: sum(score for score, _ in fits[df]))
    settings = [t.covering(df, found) for t, (_, found) in zip(targets, fits[df], strict=True)]
    stretch, floor, spread = np.transpose(settings).tolist()
    found = {"least": [t.least for t in targets], "doubt": [t.share for t in targets]}
    return found | {"df": df, "stretch": stretch, "floor": floor, "spread": spread}


def _targets(
    held: _Rows, output: Tensor, least: list[float], doubt: Tensor | None = None
) -> Iterator["_Target"]:
    for t, low in enumerate(least):
        own_doubt = None if doubt is None else held.pick(doubt[..., t])
        yield _Target(held, output[..., t :: len(least)], held.y[:, t], low, own_doubt)


class _Target:
    def __init__(
        self, held: _Rows, output: Tensor, y: Tensor, least: float, doubt: Tensor | None
    ) -> None:
        self.held, self.y, self.has_draws = held, y, len(output) > 1
        mixture = MixtureNoise([least], flat=True).distribution(output)
        means = mixture.mean.mean(0, keepdim=True)
        errors = (held.pick(means) - y).abs().flatten()
        self.median_error = float(errors.median())
        # Where the networks all but hit the targets, a coarse grid of values is no reason to hedge.
        self.least = min(least, held.total(errors) / float(held.weights.sum()))
        # One member errs by more than the ensemble, by the members' variance; and the ensemble's
        # mixture will add that variance to the noise. The noise must not count it as well.
        extra = 2 * _UNSEEN * _variance_of_the_others(held, means)
        # But members that differ on which of several modes is likelier blur none of them. And
        # among draws, the factor on their spread allows for all this.
        within = held.pick(mixture.average(mixture.parts.variance) / mixture.variance)
        extra = torch.zeros_like(extra) if self.has_draws else extra * within
        # The posterior's factor is not fitted: rows like the training rows would often choose 0.
        self.share = 0.0
        if doubt is not None:
            typical = float((errors / doubt.flatten().sqrt()).nanmedian()) / _MEDIAN_ERROR
            self.share = min(1.0, _DOUBT_SHARE * typical**2)
            extra = extra + self.share * doubt
        self.output = torch.cat(
            [held.pick(output), extra[..., None].expand(len(output), 1, -1, 1)], -1
        )

    @functools.cached_property
    def is_atom(self) -> Tensor:
        """The rows that share one value, such as 0 for no claim, of a target that is otherwise
        continuous. Every interval holds them, and the narrower the scales the likelier they are,
        so they must not choose the scales of the other rows."""
        _, which, rows = self.y.unique(return_inverse=True, return_counts=True)
        is_common = rows[which] > max(len(self.y) / 20, 5)
        return is_common & (self.least < _CONTINUOUS and not is_common.all())

    def mixture(self, df: int, settings: Any) -> Mixture:
        stretch, floor, spread = settings
        likelihood = MixtureNoise([self.least], df, flat=True, stretch=[stretch], floor=[floor])
        return likelihood.distribution(scale_disagreement(self.output, [spread]))

    def score(self, df: int, settings: Any, counted: Tensor | int = 1) -> float:
        log_prob = self.mixture(df, settings).log_prob(self.y).logsumexp(DRAWS)
        return self.held.total(counted * log_prob)

    def most_likely(self, df: int) -> tuple[float, np.ndarray]:
        floor = 0 if self.is_atom.any() else 0.3 * self.median_error
        start, free = np.array([1, floor, 1]), 2 + self.has_draws

        def settings(logs: np.ndarray) -> np.ndarray:
            return start * np.exp(np.pad(logs, (0, 3 - free)))

        def loss(logs: np.ndarray) -> float:
            # A weak prior, which matters only when a handful of rows is held out.
            return float(logs**2 @ [2, 0.5, 2][:free]) - self.score(
                df, settings(logs), ~self.is_atom
            )

        simplex = np.vstack([np.zeros(free), np.diag([-0.3, 0.8, -0.4][:free])])
        options = {"initial_simplex": simplex, "xatol": 0.1, "fatol": 0.3, "maxfev": 40}
        found = minimize(loss, simplex[0], method="Nelder-Mead", options=options)
        return -float(found.fun), settings(found.x)

    def covering(self, df: int, settings: np.ndarray) -> np.ndarray:
        """Scale the settings together until the usual intervals hold what they claim.

        The most likely scale is set by the few largest errors, which leaves intervals too wide.
        """
        if self.is_atom.any():
            return settings
        rows, scaled = len(self.y), np.array([1, 1, self.has_draws])
        low, high = -1.0, 1.0
        for _ in range(7):
            middle = (low + high) / 2
            below = self.mixture(df, settings * np.exp(middle * scaled)).cdf(self.y).mean(DRAWS)
            centrality = (2 * below - 1).abs()
            excess = sum(
                self.held.total((centrality <= level).double() - level) for level in _LEVELS
            )
            low, high = (low, middle) if excess > 0 else (middle, high)
        # A few rows say little about coverage, so they move the settings only part of the way.
        return settings * np.exp((low + high) / 2 * rows / (rows + 20) * scaled)


def _variance_of_the_others(held: _Rows, means: Tensor) -> Tensor:
    """Among the members that trained on each held-out row, ``[1, 1, rows]``."""
    own, everyone, others = held.pick(means), means[:, :, held.rows], max(means.shape[1] - 1, 1)
    centre = (everyone.sum(1, keepdim=True) - own) / others
    squares = (everyone - centre).square().sum(1, keepdim=True) - (own - centre).square()
    return squares.clamp_min(0) / others
