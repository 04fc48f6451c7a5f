"""Classification on tables."""

import functools
import math
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from pbnn_core.models.likelihoods import CategoricalLikelihood
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.predictive import Predictive
from pbnn_core.tabular import _networks, _rows
from pbnn_core.tabular._blocks import Blocks, Run
from pbnn_core.tabular._estimator import Estimator
from pbnn_core.tabular._noise import TemperedClasses

_HALF_TRUSTED = 3  # the novelty at which a prediction is half the networks' and half a guess


class PBNNClassifier(ClassifierMixin, Estimator):
    """The counterpart of :class:`PBNNRegressor` for class labels, with the same arguments.

    Its probabilities are calibrated by one temperature, fitted on held-out rows. They are
    drawn towards equal chances for :meth:`unfamiliar` rows, the more the further these are from
    the training rows.

    By default it adds no layer, and takes at most 1,000 steps and one for every 100 rows.

    Attributes:
        classes_: The labels, sorted: the order of the columns of ``predict_proba``.

    Example:
        >>> import pbnn_core as pb
        >>> X, y = pb.datasets.load("glass")
        >>> pb.PBNNClassifier(steps=100, random_state=0).fit(X, y).predict_proba(X[:5]).shape
        (5, 6)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on ``X`` and one label a row; the rest is as in :meth:`PBNNRegressor.fit`."""
        y = column_or_1d(y, warn=True)
        if pd.isna(y).any():
            raise ValueError(
                f"Input y contains NaN or a missing label, in row {pd.isna(y).argmax()}"
            )
        check_classification_targets(y)
        weights = _rows.checked_weights(sample_weight, len(y))
        classes = np.unique(y[weights > 0])
        if len(classes) < 2:
            raise ValueError(f"y must hold at least two classes, got {len(classes)} class")
        learned = {"outputs": len(classes), "classes": classes.tolist(), "dtype": classes.dtype.str}
        self._fit(X, classes.searchsorted(y), weights, groups, learned)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``: ``[n, classes]``."""
        return self.predict_distribution(X).mean.cpu().numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each row."""
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(1)]

    def _adopt(self, model: PartialBayes, learned: dict[str, Any]) -> None:
        super()._adopt(model, learned)
        self.classes_ = np.array(learned["classes"], dtype=learned["dtype"])

    def _learn_targets(self, y: np.ndarray, x: np.ndarray, learned: dict[str, Any]) -> np.ndarray:
        return y

    def _usual_steps(self, rows: int) -> int:
        """A label holds a few bits at most, so a large table is learned sooner than for numbers."""
        return min(super()._usual_steps(rows), 1000 + rows // 100)

    def _likelihood(self, learned: dict[str, Any]) -> CategoricalLikelihood:
        return CategoricalLikelihood()

    def _calibration(self, model: PartialBayes) -> dict[str, Any]:
        """The model's outputs come at the temperature that suits its posterior."""
        without = 1 / model.inferred.get("laplace_temperature", 1)
        return {"calibration": {"temperature": without}, "laplace": {"temperature": 1, "doubt": 1}}

    def _draws(self, doubt: float) -> Run:
        """The logits at each draw, if the Laplace posterior's variance is scaled by ``doubt``."""
        deviations = self._deviations() * math.sqrt(doubt)
        classes = torch.eye(len(self.classes_)).to(deviations)

        def run(x: Tensor) -> Tensor:  # only the logits' differences matter
            found = _networks.changes(
                self.model_, x, lambda _: classes[1:] - classes[0], deviations
            )
            return self._outputs(x) + torch.nn.functional.pad(found, (1, 0))

        return run

    def _predictive(self, cells: np.ndarray, novelty: np.ndarray, laplace: bool) -> Predictive:
        calibration = self._learned["laplace" if laplace else "calibration"]
        run = self._draws(calibration["doubt"]) if laplace else self._outputs
        like, temperature = self.model_.weight_layout.loc, calibration["temperature"]
        widen = functools.partial(_less_sure, temperature)
        blocks = Blocks(cells, novelty, self._learned, like, run, widen)
        return Predictive(blocks, TemperedClasses(temperature))


def _less_sure(temperature: float, plausible: Tensor, ordinary: Any, novelty: Tensor) -> Tensor:
    """Average over the stand-ins, and mix in equal chances: the more, the more novel the row is.

    Scaling the logits would not do, since they grow without bound away from the data.
    """
    probs = (plausible / temperature).softmax(-1).mean(0)
    trust = 1 / (1 + novelty.square().sum(1, keepdim=True) / _HALF_TRUSTED**2)
    mixed = trust * probs + (1 - trust) / probs.shape[-1]
    return temperature * mixed.clamp_min(1e-300).log()
