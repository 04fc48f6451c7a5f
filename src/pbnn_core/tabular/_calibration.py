"""Fitting the spread of a regressor's mixture to rows that a member did not train on: step 5 of the
:ref:`recipe <recipe>`."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring.calibration import Calibration
from pbnn_core.models.inferring.held_out import MOST_ROWS, HeldOut
from pbnn_core.models.predictive import DRAWS
from pbnn_core.tabular._mixture import Mixture, MixtureNoise, calibrated, scale_disagreement
from pbnn_core.tabular._prediction import outputs

_LEVELS = (0.8, 0.85, 0.9, 0.95)  # the intervals whose coverage is matched
_GRID = list(product((0.8, 1, 1.4, 2), (0, 0.4, 1)))  # stretches, and floors in median errors
_MEDIAN_ERROR = 0.6745  # of a standard Gaussian
_CONTINUOUS = 0.02  # stds; half the smallest step of a target that is no grade
_UNSEEN = 2  # members differ about this much more, in variance, on rows that none has seen
_LAPLACE_SHARE = 0.15  # the most of a typical squared error that the Laplace posterior may claim


class CalibratedMixture(MixtureNoise, Calibration):
    """The regressor's likelihood in ``fit``. ``samples`` and ``seed`` are those of its predictions.

    ``found`` gets the settings: as ``"calibration"`` without the Laplace posterior, and as
    ``"laplace"`` with it.
    """

    def __init__(self, least: Any, samples: int, seed: int) -> None:
        super().__init__(least)
        self.samples, self.seed = samples, seed
        self.found = {"calibration": _settings(self.df, [(low, 0, 1, 0, 1) for low in least])}

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """In training, the beta-NLL: each row is weighted by the root of its predicted std, so that
        no hard region is written off as noise. The best distribution at each x is unchanged."""
        if not self.training:
            return super().log_prob(output, y)
        mixture = self.distribution(output)
        with torch.no_grad():
            root = mixture.variance.pow(0.25)
            emphasis = (root / root.mean(2, keepdim=True)).clamp_max(10)
        return (emphasis * mixture.log_prob(y)).sum(3)

    def score(self, model: Ensemble, held: HeldOut) -> Tensor:
        """The best of a coarse grid. Unlike the raw log-likelihood, it goes on rising while the
        mean improves, even if the noise has shrunk to the errors on the training rows."""
        targets = self._targets(model, held, 2, with_laplace=False)
        return sum(target.best_on_a_grid(self.df) for target in targets) / held.rows

    def calibrate_with_laplace(self, model: Ensemble, held: HeldOut) -> None:
        self.calibrate(model, held, with_laplace=True)

    def calibrate(self, model: Ensemble, held: HeldOut, with_laplace: bool = False) -> None:
        targets = list(self._targets(model, held, self.samples, with_laplace))
        fits = {df: [target.most_likely(df) for target in targets] for df in (4, 10, 30)}
        df = max(fits, key=lambda df: sum(score for score, _ in fits[df]))
        pairs = zip(targets, fits[df], strict=True)
        each = [(t.least, t.share, *t.covering(df, likeliest)) for t, (_, likeliest) in pairs]
        self.found["laplace" if with_laplace else "calibration"] = _settings(df, each)

    def correlation(self, model: Ensemble, x: Any, z: Any, weights: np.ndarray) -> np.ndarray:
        """Of the targets' scores in the copula, on some of the training rows."""
        some, like = slice(None, None, len(z) // MOST_ROWS + 1), model.weight_layout.loc
        if z.shape[1] == 1:
            return np.eye(1)
        output = outputs(model.eval(), like.new_tensor(x[some]), self.samples, self.seed)
        mixture = calibrated(self.found["calibration"]).distribution(output)
        scores = mixture.scores(like.new_tensor(z[some])).mean(DRAWS).double().cpu().numpy()
        covariance = np.cov(scores.T, aweights=weights[some])
        covariance += np.diag(covariance.diagonal() / len(scores) + 1e-9)  # it must have an inverse
        return covariance / np.sqrt(np.outer(*[covariance.diagonal()] * 2))

    def directions(self, output: Tensor) -> Iterator[Tensor]:
        """Only the outputs that set a prediction's location are linearised."""
        stds = calibrated(self.found["calibration"]).distribution(output).stddev
        for i, slope in enumerate(self.slopes_of_means(output)):
            yield slope / stds[..., i, None]

    def _targets(
        self, model: Any, held: HeldOut, samples: int, with_laplace: bool
    ) -> Iterator["_Target"]:
        rows = []
        for part in held.parts:
            at = part.weights.nonzero(as_tuple=True)
            rows.append((part.x[part.index[at]], part.y[at], part.weights[at].double(), at[0]))
        x, y, weights, member = map(torch.cat, zip(*rows, strict=True))
        output = outputs(model, x, samples, self.seed).double()
        if with_laplace:
            v = model.weight_posterior.variances(model, x, self.slopes_of_means).double()
        for t, least in enumerate(self.least):
            own = output[..., t :: len(self.least)], v[..., t] if with_laplace else None
            yield _Target(*own, y[:, t], weights, member, least)


def _settings(df: float, by_target: list[tuple[float, ...]]) -> dict[str, Any]:
    names = "least", "doubt", "stretch", "floor", "spread"  # the second is lambda
    return dict(zip(names, np.transpose(by_target).tolist(), strict=True), df=df)


class _Target:
    """One target's held-out rows, each predicted by the ``member`` that did not train on it.

    ``output`` and the Laplace variance ``v`` are ``[samples, members, rows, ...]``. *Settings* are
    the stretch and the floor of the scales, and the spread of the draws.
    """

    def __init__(
        self, output: Tensor, v: Any, y: Tensor, weights: Tensor, member: Tensor, least: float
    ) -> None:
        def own(values: Tensor) -> Tensor:
            return values[:, member, torch.arange(len(y), device=y.device)].unsqueeze(1)

        self.y, self.weights, self.has_draws = y, weights, len(output) > 1
        means = MixtureNoise([least], flat=True).distribution(output).mean.mean(0, keepdim=True)
        errors = (own(means) - y).abs().flatten()
        self.median_error = float(errors.median())
        # Where the networks all but hit the targets, a coarse grid of values is no reason to hedge.
        self.least = min(least, float(errors @ weights / weights.sum()))
        # Every interval holds a value that many rows share, such as 0 for no claim. So if the
        # target is otherwise continuous, those rows must not choose the scales of the others.
        _, which, copies = y.unique(return_inverse=True, return_counts=True)
        is_common = copies[which] > max(len(y) / 20, 5)
        self.is_atom = is_common & (self.least < _CONTINUOUS and not is_common.all())

        output = own(output)
        extra = output.new_zeros(output.shape[:3])
        if not self.has_draws:  # with draws, the factor on their spread does this
            # One member errs by more than the ensemble, by the members' variance; and the
            # ensemble's mixture will add that variance to the noise, which must not count it too.
            # But members that differ on which of several modes is likelier blur none of them.
            mixture = MixtureNoise([least], flat=True).distribution(output)
            within = mixture.average(mixture.t.variance) / mixture.variance
            extra += 2 * _UNSEEN * _variance_of_the_others(means, own(means)) * within
        self.share = 0.0  # not fitted, since rows like the training rows would often choose 0
        if v is not None:
            typical = float((errors / own(v).flatten().sqrt()).nanmedian()) / _MEDIAN_ERROR
            self.share = min(1.0, _LAPLACE_SHARE * typical**2)
            extra += self.share * own(v)
        self.output = torch.cat([output, extra[..., None]], -1)

    def mixture(self, df: float, settings: Any) -> Mixture:
        stretch, floor, spread = settings
        noise = MixtureNoise([self.least], df, [stretch], [floor], flat=True)
        return noise.distribution(scale_disagreement(self.output, [spread]))

    def score(self, df: float, settings: Any, counted: Tensor | int = 1) -> float:
        log_prob = self.mixture(df, settings).log_prob(self.y).logsumexp(DRAWS)
        return float(counted * log_prob @ self.weights)

    def best_on_a_grid(self, df: float) -> float:
        """The grid takes the members' axis, which is free here."""
        stretch, floor = np.transpose(_GRID)[..., None, None]
        noise = MixtureNoise([self.least], df, stretch, floor * self.median_error, flat=True)
        log_prob = noise.distribution(self.output.float()).log_prob(self.y).logsumexp(0)
        return float((log_prob.double() @ self.weights).max())

    def most_likely(self, df: float) -> tuple[float, np.ndarray]:
        floor = 0 if self.is_atom.any() else 0.3 * self.median_error
        free = 2 + self.has_draws

        def settings(logs: np.ndarray) -> np.ndarray:
            return np.array([1, floor, 1]) * np.exp(np.pad(logs, (0, 3 - free)))

        def loss(logs: np.ndarray) -> float:
            prior = logs**2 @ [2, 0.5, 2][:free]  # it matters only if few rows are held out
            return prior - self.score(df, settings(logs), ~self.is_atom)

        simplex = np.vstack([np.zeros(free), np.diag([-0.3, 0.8, -0.4][:free])])
        options = {"initial_simplex": simplex, "xatol": 0.1, "fatol": 0.3, "maxfev": 40}
        found = minimize(loss, simplex[0], method="Nelder-Mead", options=options)
        return -float(found.fun), settings(found.x)

    def covering(self, df: float, settings: np.ndarray) -> np.ndarray:
        """Scale the settings together until the usual intervals hold what they claim. The most
        likely scale is set by the few largest errors, which leaves intervals too wide."""
        if self.is_atom.any():
            return settings
        log_factor, scaled = 0.0, np.array([1, 1, self.has_draws])
        for step in 0.5 ** np.arange(1, 8):  # bisection between -1 and 1
            below = self.mixture(df, settings * np.exp(log_factor * scaled)).cdf(self.y).mean(DRAWS)
            excess = (((2 * below - 1).abs() <= level).double() - level for level in _LEVELS)
            log_factor += -step if sum(each @ self.weights for each in excess) > 0 else step
        # A few rows say little about coverage, so they move the settings only part of the way.
        return settings * np.exp(log_factor * len(self.y) / (len(self.y) + 20) * scaled)


def _variance_of_the_others(means: Tensor, own: Tensor) -> Tensor:
    others = max(means.shape[1] - 1, 1)
    centre = (means.sum(1, keepdim=True) - own) / others
    squares = (means - centre).square().sum(1, keepdim=True) - (own - centre).square()
    return squares.clamp_min(0) / others
