"""Regression on tables."""

import functools
import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from pbnn_core import _random
from pbnn_core.models.predictive import Predictive
from pbnn_core.tabular import _calibration, _rows, _targets
from pbnn_core.tabular._blocks import Blocks
from pbnn_core.tabular._doubt import Ensemble
from pbnn_core.tabular._estimator import Estimator
from pbnn_core.tabular._noise import OUTPUTS
from pbnn_core.tabular._predictive import RegressionPredictive, TargetNoise
from pbnn_core.tabular._scale import is_wild


class PBNNRegressor(RegressorMixin, Estimator):
    """An ensemble of partial Bayesian networks, with calibrated predictive distributions.

    ``X`` is a numeric array, or a DataFrame, which may also hold text, categories and dates.
    Missing values are allowed, and columns are matched by name. ``y`` is one target or several,
    of any scale. :ref:`recipe` explains what ``fit`` does.

    If no training target is negative, no mean, interval or draw is. Whole numbers that start at 0
    or 1 are taken for counts: intervals and draws are whole, and ``log_prob`` is a probability's.

    Args:
        fraction: The share of each network's weights that is Bayesian. A Laplace posterior takes
            1,000 weights of a network at most.
        inference: Their posterior: ``"laplace"``, or ``"mean_field"`` as in the paper. ``"mcmc"``
            samples all weights instead, with a chain a member, and holds no rows out. It is
            slower, and ignores ``fraction``, ``prior_std``, ``lr`` and ``batch_size``.
        members: The size of the ensemble. Each member holds out another eighth of the rows.
        hidden: The widths of the hidden layers.
        extra_layers: Copies of the last hidden layer to add. By default one if the table has
            5,000 rows and ``hidden`` is left as it is, and otherwise none.
        prior_std: The std of the Gaussian prior. The points get it too, as weight decay.
        steps: The most training steps; training stops sooner once the held-out rows no longer
            gain. By default about 40 times the root of the number of rows, between 200 and 10,000.
        lr: Scales the learning rate, which starts at three times this and falls on a cosine.
        batch_size: By default 128, or 256 from 5,000 rows.
        samples: Weight draws of each member in a prediction. A Laplace regressor needs them only
            for joint draws.
        device: ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"auto"``.
        progress: Show a bar on stderr while fitting.
        random_state: As everywhere in scikit-learn.

    Attributes:
        model_: The trained :class:`PartialBayes`, on encoded inputs and before calibration.
        n_iter_: The number of steps after which the held-out rows were best predicted.

    Example:
        >>> import pbnn_core as pb
        >>> X, y = pb.datasets.load("yacht")
        >>> reg = pb.PBNNRegressor(steps=100, random_state=0).fit(X, y)
        >>> reg.predict_interval(X[:5], coverage=0.9).shape
        (5, 2)
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on ``X`` and targets ``[n]`` or ``[n, targets]``, none of them missing.

        Args:
            sample_weight: How much each row counts. A weight of 2 is the row given twice, and a
                weight of 0 leaves it out.
            groups: A label for each row, such as its patient. A group is held out as a whole, so
                that training stops, and the intervals are calibrated, for new groups.
        """
        if y is None:
            raise ValueError("PBNNRegressor requires y to be passed, but the target y is None")
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        columns, weights = y.reshape(len(y), -1), _rows.checked_weights(sample_weight, len(y))
        wild = np.any([_is_nonsense(column, weights) for column in columns.T], 0)
        if wild.any():
            warnings.warn(
                f"{wild.sum():,} of {len(y):,} rows are left out, since their targets are out of "
                f"all proportion to the rest: y is {y[wild][0]} in row {wild.argmax()}",
                stacklevel=2,
            )
        learned = {"outputs": OUTPUTS * columns.shape[1], "flat": y.ndim == 1}
        self._fit(X, columns, weights * ~wild, groups, learned)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, shaped like ``y``; with ``return_std``, also the total std."""
        pred = self.predict_distribution(X)
        mean = pred.mean.cpu().numpy()
        return (mean, pred.std.cpu().numpy()) if return_std else mean

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Central intervals: ``[n, 2]``, or ``[n, targets, 2]``."""
        return torch.stack(self.predict_distribution(X).interval(coverage), -1).cpu().numpy()

    def _learn_targets(self, y: np.ndarray, x: np.ndarray, learned: dict[str, Any]) -> np.ndarray:
        rng = np.random.default_rng(_random.derive(learned["seed"], "counts"))
        z, found = _targets.learn(y, x, rng)
        learned |= found
        return z

    def _likelihood(self, learned: dict[str, Any]) -> _calibration.CalibratedMixture:
        return _calibration.CalibratedMixture(learned["least"], self.samples, learned["seed"])

    def _calibration(self, model: Any) -> dict[str, Any]:
        return dict(model.likelihood.found)

    def _predictive(self, cells: np.ndarray, novelty: np.ndarray, laplace: bool) -> Predictive:
        learned = self._learned
        settings = {"least": learned["least"], "doubt": [0.0]}  # older files calibrated neither
        settings |= learned["laplace" if laplace else "calibration"]
        deviations = self._deviations() if laplace else None
        ensemble = Ensemble(self.model_, self._outputs, deviations, learned, settings)
        blocks = functools.partial(Blocks, cells, novelty, learned, self.model_.weight_layout.loc)
        return RegressionPredictive(
            blocks(ensemble.with_doubt, ensemble.widened),
            TargetNoise(_calibration.noise(settings, flat=learned["flat"]), learned),
            modes=blocks(ensemble.without_doubt, ensemble.averaged),
            draws=blocks(ensemble.drawn, ensemble.widened_draws),
        )


def _is_nonsense(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Wild values, unless there are so many that they are better taken for a second mode."""
    distinct = np.unique(y[weights > 0])  # so that a row given twice is the same as a weight of 2
    wild = np.isin(y, distinct[is_wild(distinct)])
    return wild & (weights[wild].sum() <= 0.05 * weights.sum())
