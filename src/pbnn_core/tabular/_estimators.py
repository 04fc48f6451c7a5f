"""The scikit-learn estimators."""

import os
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from pbnn_core.tabular import _rows, _saving
from pbnn_core.tabular._base import Estimator
from pbnn_core.tabular._mixture import OUTPUTS


class PBNNRegressor(RegressorMixin, Estimator):
    """An ensemble of partial Bayesian networks, with calibrated predictive distributions.

    ``X`` is a numeric array, or a DataFrame, which may also hold text, categories and dates.
    Missing values are allowed, and columns are matched by name. ``y`` is one target or several,
    of any scale. :ref:`recipe` explains what ``fit`` does.

    If no training target is negative, no mean, interval or draw is. Whole numbers that start at 0
    or 1 are taken for counts: intervals and draws are whole, and ``log_prob`` is a probability's.
    The noise of several targets has one correlation for all rows. A few targets that are over 50
    times further out than the rest, and that no column explains, are left out with a warning.

    Args:
        fraction: The share of each network's weights that is Bayesian. A Laplace posterior takes
            400 weights of a network at most.
        inference: Their posterior: ``"laplace"``, or ``"mean_field"`` as in the paper. ``"mcmc"``
            samples all weights instead, with a chain a member, and holds no rows out. It is
            slower, and ignores ``fraction``, ``prior_std``, ``lr`` and ``batch_size``.
        members: The size of the ensemble. Each member holds out another eighth of the rows.
        hidden: The widths of the hidden layers.
        extra_layers: Copies of the last hidden layer to add. By default one if the table has
            5,000 rows and ``hidden`` is left as it is, and otherwise none.
        prior_std: The std of the Gaussian prior. The points get it too, as weight decay.
        steps: The most training steps; training stops sooner once the rest promise the held-out
            rows under 0.01 nats a row. By default about 40 times the root of the number of rows,
            between 200 and 10,000.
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
        outputs = OUTPUTS * columns.shape[1]
        return self._fit(X, columns, weights, groups, outputs=outputs, flat=y.ndim == 1)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, shaped like ``y``; with ``return_std``, also the total std."""
        pred = self.predict_distribution(X)
        mean = pred.mean.cpu().numpy()
        return (mean, pred.std.cpu().numpy()) if return_std else mean

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Central intervals: ``[n, 2]``, or ``[n, targets, 2]``."""
        return torch.stack(self.predict_distribution(X).interval(coverage), -1).cpu().numpy()


class PBNNClassifier(ClassifierMixin, Estimator):
    """The counterpart of :class:`PBNNRegressor` for class labels, with the same arguments.

    Its probabilities are calibrated by one temperature, fitted on held-out rows. For a new
    category or a new blank they are averaged over ordinary values. For a number far outside the
    training range they are drawn towards the classes' shares of the training rows.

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
        if (is_blank := pd.isna(y)).any():
            raise ValueError(f"Input y contains NaN or a missing label, in row {is_blank.argmax()}")
        check_classification_targets(y)
        weights = _rows.checked_weights(sample_weight, len(y))
        classes = np.unique(y[weights > 0])
        if len(classes) < 2:
            raise ValueError(f"y must hold at least two classes, got {len(classes)} class")
        learned = {"outputs": len(classes), "classes": classes.tolist(), "dtype": classes.dtype.str}
        return self._fit(X, classes.searchsorted(y), weights, groups, **learned)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``: ``[n, classes]``."""
        pred = self.predict_distribution(X)  # whose own mean would compute the stds too
        return pred.map_blocks(lambda logits: [logits.softmax(-1).mean((0, 1))])[0].cpu().numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each row."""
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(1)]


def load(path: str | os.PathLike[str]) -> Any:
    """The :class:`PBNNRegressor` or :class:`PBNNClassifier` that was saved in ``path``, on the CPU.

    The file holds no pickle, so loading it runs no code from it.

    Raises:
        ValueError: The file is cut off, damaged, of another kind, or from a newer release.

    Example:
        >>> import tempfile, pbnn_core as pb
        >>> X, y = pb.datasets.load("yacht")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pb.PBNNRegressor(steps=5).fit(X, y).save(f"{folder}/yacht.safetensors")
        ...     load(f"{folder}/yacht.safetensors").predict(X).shape
        (308,)
    """
    description, state = _saving.read(path)
    kind = PBNNClassifier if description["task"] == "classification" else PBNNRegressor
    return kind.restored(description, state)
