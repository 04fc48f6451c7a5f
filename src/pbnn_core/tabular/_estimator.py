"""What the regressor and the classifier share: column encoding, a PartialBayes, and fit."""

import copy
import os
import warnings
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, is_regressor
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from pbnn_core import _checks, _random
from pbnn_core.models._choices import LAPLACE_WEIGHTS
from pbnn_core.models.likelihoods import Likelihood
from pbnn_core.models.networks import mlp
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.predictive import Predictive
from pbnn_core.models.training import early_stopping, langevin
from pbnn_core.models.training.fit import fit
from pbnn_core.runs._profile import device_named
from pbnn_core.tabular import _columns, _encoding, _networks, _rows, _saving, _unfamiliar
from pbnn_core.tabular._prior import TablePrior

_SPEED = 3  # SOAP bears this many times the learning rate that suits Adam
_SAMPLED_DRAWS = 32  # of each chain, at least
_LARGE = 5000  # rows
_HIDDEN = (64, 64)


class Estimator(BaseEstimator):
    #: Everything that fit learns apart from the weights, as plain data.
    _learned: dict[str, Any]

    def __init__(
        self,
        *,
        fraction: float = 0.1,
        inference: str = "laplace",
        members: int = 8,
        hidden: tuple[int, ...] = _HIDDEN,
        extra_layers: int | None = None,
        prior_std: float = 1.0,
        steps: int | None = None,
        lr: float = 0.01,
        batch_size: int | None = None,
        samples: int = 8,
        device: str = "cpu",
        progress: bool = False,
        random_state: Any = None,
    ) -> None:
        self.fraction = fraction
        self.inference = inference
        self.members = members
        self.hidden = hidden
        self.extra_layers = extra_layers
        self.prior_std = prior_std
        self.steps = steps
        self.lr = lr
        self.batch_size = batch_size
        self.samples = samples
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def predict_distribution(self, X: Any, *, laplace: bool = True) -> Predictive:
        """The calibrated :class:`~pbnn_core.Predictive` for the rows of ``X``, in float64.

        It is in the units of ``y``; for a classifier, class ``i`` is ``classes_[i]``. Its
        ``sample`` gives joint draws over the rows, as active learning needs. The weight draws
        are fixed by ``fit``, so every call gives the same result. If some rows are
        :meth:`unfamiliar`, their predictions are widened, and there is one warning.

        ``laplace=False`` leaves out the Laplace posterior. That is several times faster, and gives
        just what ``fraction=0`` would have, with no second fit.
        """
        table, cells, novelty = self._read(X)
        _unfamiliar.warn(table, novelty, self._learned["columns"])
        # A copy, so that a later fit or set_params does not change what was predicted.
        frozen = copy.copy(self)
        return frozen._predictive(cells, novelty, laplace and _networks.has_laplace(self.model_))  # noqa: SLF001

    def unfamiliar(self, X: Any) -> pd.DataFrame:
        """For each row of ``X``, whether it is ``unfamiliar``, and the ``reason``.

        A row is unfamiliar if it has a category that no training row had, a blank in a column
        that had none, or a value more than two stds outside a column's training range. Each
        column is judged alone, so an odd combination of ordinary values is not reported.
        """
        table, _, novelty = self._read(X)
        return _unfamiliar.report(table, novelty, self._learned["columns"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically, for :func:`pbnn_core.load`."""
        check_is_fitted(self)
        _saving.save(self, self._learned, path)

    def restore(self, learned: dict[str, Any], state: Mapping[str, Tensor]) -> None:
        """Become the fitted estimator that was saved. It is for :func:`pbnn_core.load`."""
        model = self._build(learned)
        model.load_state_dict(state)
        self._adopt(model, learned)
        self.n_features_in_ = len(learned["columns"])

    def _learn_targets(self, y: np.ndarray, x: np.ndarray, learned: dict[str, Any]) -> np.ndarray:
        """The targets to train on. It adds to ``learned``, the number of ``"outputs"`` at least."""
        raise NotImplementedError

    def _usual_steps(self, rows: int) -> int:
        return early_stopping.usual_steps(rows)

    def _widths(self, rows: int) -> list[int]:
        if not np.iterable(self.hidden):
            raise ValueError(f"hidden must be a tuple of widths, got {self.hidden!r}")
        widths, extra = [_checks.count("each of hidden", w) for w in self.hidden], self.extra_layers
        if extra is None:
            extra = int(is_regressor(self) and rows >= _LARGE and tuple(widths) == _HIDDEN)
        return widths + widths[-1:] * _checks.count("extra_layers", extra, minimum=0)

    def _likelihood(self, learned: dict[str, Any]) -> Likelihood:
        """The likelihood of training."""
        raise NotImplementedError

    def _calibration(self, model: PartialBayes) -> dict[str, Any]:
        """The settings that fit found: ``"calibration"``, and ``"laplace"`` with that posterior."""
        raise NotImplementedError

    def _predictive(self, cells: np.ndarray, novelty: np.ndarray, laplace: bool) -> Predictive:
        raise NotImplementedError

    def _outputs(self, x: Tensor) -> Tensor:
        is_sampled = self._learned.get("inference") == "mcmc"
        samples = max(self.samples, _SAMPLED_DRAWS * is_sampled)
        return _networks.outputs(self.model_, x, samples, self._learned["seed"])

    def _deviations(self) -> Tensor:
        """``[samples, K]`` from the Laplace posterior's mean, in opposite pairs."""
        zero = torch.zeros_like(self.model_.weight_layout.bayesian_means())
        generator = _random.generator(_random.derive(self._learned["seed"], "predict"), zero.device)
        half = self.model_.weight_posterior.draw(zero, (self.samples + 1) // 2, generator)
        return torch.cat([half, -half])[: self.samples]

    def _read(self, X: Any) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        """The table, its cells as numbers, and how novel each is."""
        check_is_fitted(self)
        table, columns = self._table(X, fitting=False), self._learned["columns"]
        cells = _columns.read(table, columns)
        return table, cells, _unfamiliar.novelty(cells, columns)

    def _table(self, X: Any, *, fitting: bool) -> pd.DataFrame:
        """Columns are matched by name if both tables have names, and otherwise by position."""
        if hasattr(X, "get_columns"):  # polars, whose own conversion needs pyarrow
            X = pd.DataFrame({column.name: column.to_numpy() for column in X.get_columns()})
        elif hasattr(X, "to_pandas"):
            X = X.to_pandas()
        if not isinstance(X, pd.DataFrame):
            options = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
            return pd.DataFrame(validate_data(self, X, reset=fitting, **options), copy=False)
        if X.columns.has_duplicates:
            raise ValueError(f"X repeats the columns {list(X.columns[X.columns.duplicated()])}")
        if 0 in X.shape:
            raise ValueError(f"X must have at least one row and one column, got shape {X.shape}")
        if not fitting and (names := self._names(X)):
            positions = {str(name): i for i, name in enumerate(X.columns)}
            if absent := [name for name in names if name not in positions]:
                raise ValueError(f"X lacks the columns {absent}; it has {list(X.columns)}")
            X = X.iloc[:, [positions[name] for name in names]]
        return validate_data(self, X, reset=fitting, skip_check_array=True)

    def _names(self, X: pd.DataFrame) -> list[str]:
        """The columns to take from ``X``. scikit-learn keeps only names that are text; numbers are
        names too, unless ``X`` has text or pandas' own numbering in their place."""
        if hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        labels = self._learned.get("labels", [])
        is_numbered = X.columns.equals(pd.RangeIndex(X.shape[1]))
        if set(labels) <= set(map(str, X.columns)):
            return labels
        return [] if is_numbered or X.columns.inferred_type == "string" else labels

    def _build(self, learned: dict[str, Any]) -> PartialBayes:
        sizes = _encoding.width(learned["columns"]), *learned["hidden"], learned["outputs"]
        prior = TablePrior(_checks.positive("prior_std", self.prior_std), learned["columns"])
        inference, fraction = learned.get("inference", "mean_field"), np.asarray(self.fraction)
        for share in fraction.ravel().tolist():
            _checks.share("fraction", share)
        weights = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
        capped = np.minimum(fraction, LAPLACE_WEIGHTS / weights)
        families: dict[str, dict[str, Any]] = {
            "laplace": {"inference": "laplace", "fraction": capped.tolist()},
            # Named, the paper's method would hold no rows out.
            "mean_field": {
                "kl": "closed",
                "fraction": self.fraction,
                "weight_decay": prior.std**-2,
            },
            "mcmc": {"inference": "mcmc", "fraction": 1},
        }
        return PartialBayes(
            lambda: mlp(*sizes).float(),
            members=learned["members"],
            prior=prior,
            likelihood=self._likelihood(learned),
            seed=learned["seed"],
            **families[inference],
        )

    def _fit(
        self, X: Any, y: np.ndarray, weights: np.ndarray, groups: Any, learned: dict[str, Any]
    ) -> None:
        """Train on a copy, so that a failed or interrupted fit leaves the earlier one whole."""
        _checks.one_of("inference", self.inference, ("laplace", "mean_field", "mcmc"))
        _checks.count("samples", self.samples)
        learned |= {
            "inference": self.inference,
            "hidden": self._widths(len(y)),
            "members": _checks.count("members", self.members),
            "seed": int(check_random_state(self.random_state).randint(2**31 - 1)),
        }
        new = copy.copy(self)
        new._train(X, y, weights, groups, learned)  # noqa: SLF001 (a copy of this very object)
        self.__dict__ = new.__dict__

    def _train(
        self, X: Any, y: np.ndarray, weights: np.ndarray, groups: Any, learned: dict[str, Any]
    ) -> None:
        seed, device = learned["seed"], device_named(self.device)
        table = self._table(X, fitting=True)
        rows = _rows.distinct(table, y, weights, groups)
        table, y = table.iloc[rows.index], y[rows.index]
        learned["labels"] = list(map(str, X.columns)) if isinstance(X, pd.DataFrame) else []
        learned["columns"] = _encoding.learn(table, rows.repeats)
        x = _encoding.encode(_columns.read(table, learned["columns"]), learned["columns"])
        y = self._learn_targets(y, x, learned)
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        model = self._build(learned).to(device, dtype)
        options = self._options(len(y), rows.groups)
        with warnings.catch_warnings():  # its chains are an ensemble, whether they mix or not
            warnings.filterwarnings("ignore", "the chains have not mixed")
            fit(model, x, y, weights=rows.weights, seed=seed, progress=self.progress, **options)
        self._adopt(model, learned | self._calibration(model) | {"steps": model.inferred["steps"]})

    def _options(self, rows: int, groups: np.ndarray | None) -> dict[str, Any]:
        """For fit."""
        if self.inference == "mcmc":
            if groups is not None:
                raise ValueError("inference='mcmc' holds no rows out, so it cannot take groups")
            return {"steps": langevin.STEPS if self.steps is None else self.steps}
        return {
            "steps": self._usual_steps(rows) if self.steps is None else self.steps,
            "stop_early": True,
            "lr": _SPEED * _checks.positive("lr", self.lr),
            "batch_size": self.batch_size,
            "groups": groups,
        }

    def _adopt(self, model: PartialBayes, learned: dict[str, Any]) -> None:
        # In float64 a row's prediction does not depend on which rows come with it.
        self.model_ = model.double().eval()
        self._learned, self.n_iter_ = learned, learned["steps"]
