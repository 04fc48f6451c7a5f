"""What the regressor and the classifier share: column encoding, a PartialBayes, and fit."""

import copy
import os
import warnings
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, RegressorMixin, is_regressor
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pbnn_core import _checks, _random
from pbnn_core.models.likelihoods import CategoricalLikelihood
from pbnn_core.models.networks import mlp
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors.mixing import MixingWarning
from pbnn_core.models.predictive import Predictive
from pbnn_core.models.training import early_stopping, langevin
from pbnn_core.models.training.fit import fit
from pbnn_core.runs._profile import device_named
from pbnn_core.tabular import _columns, _effects, _encoding, _prediction, _rows, _saving, _targets
from pbnn_core.tabular._calibration import CalibratedMixture
from pbnn_core.tabular._mixture import start_far

_LAPLACE_WEIGHTS = 400  # of a network; the covariances of eight then take 2.7 MB of a file


@dataclass(kw_only=True, repr=False, eq=False)
class Estimator(BaseEstimator):
    """All that ``fit`` learns besides the weights is plain data, in the dict ``_learned``."""

    fraction: float = 0.1
    inference: str = "laplace"
    members: int = 8
    hidden: tuple[int, ...] = (64, 64)
    extra_layers: int | None = None
    prior_std: float = 1.0
    steps: int | None = None
    lr: float = 0.01
    batch_size: int | None = None
    samples: int = 8
    device: str = "cpu"
    progress: bool = False
    random_state: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = isinstance(self, RegressorMixin)
        return tags

    def predict_distribution(
        self, X: Any, *, laplace: bool = True, gaps: bool = True
    ) -> Predictive:
        """The calibrated :class:`~pbnn_core.Predictive` for the rows of ``X``, in float64.

        It is in the units of ``y``; for a classifier, class ``i`` is ``classes_[i]``. Its
        ``sample`` gives joint draws over the rows, as active learning needs. The weight draws
        are fixed by ``fit``, so every call gives the same result. If some rows are
        :meth:`unfamiliar`, their predictions are widened, and there is one warning.

        ``laplace=False`` leaves out the Laplace posterior. That is several times faster, and gives
        just what ``fraction=0`` would have, with no second fit. ``gaps=False`` leaves out
        a regressor's :ref:`allowance for gaps <gap-allowance>`.
        """
        table, cells, novelty = self._read(X)
        if (flagged := novelty >= 1).any():
            examples = [
                next(_columns.reasons(table.iloc[flagged[:, i], i], self._learned["columns"][i]))
                for i in np.flatnonzero(flagged.any(0))[:3].tolist()
            ]
            message = (
                f"{flagged.any(1).sum():,} of {len(table):,} rows are unlike the training rows, so "
                f"trust their predictions less: {'; '.join(examples)}. unfamiliar(X) lists them all"
            )
            warnings.warn(message, _columns.UnfamiliarRowsWarning, stacklevel=3)
        arguments = self.model_, self._learned, self.samples, laplace
        if is_regressor(self):
            return _prediction.Numbers(*arguments, gaps=gaps).predictive(cells, novelty)
        return _prediction.Classes(*arguments).predictive(cells, novelty)

    def unfamiliar(self, X: Any) -> pd.DataFrame:
        """For each row of ``X``, whether it is ``unfamiliar``, and the ``reason``.

        A row is unfamiliar if it has a category that no training row had, a blank in a column
        that had none, or a value more than two stds outside a column's training range. Each
        column is judged alone, so an odd combination of ordinary values is not reported.
        """
        table, _, novelty = self._read(X)
        reasons = np.full(len(table), "", object)
        for i, spec in enumerate(self._learned["columns"]):
            rows = np.flatnonzero(novelty[:, i] >= 1)
            for row, reason in zip(rows, _columns.reasons(table.iloc[rows, i], spec), strict=False):
                reasons[row] += f"; {reason}" if reasons[row] else reason
        return pd.DataFrame({"unfamiliar": reasons != "", "reason": reasons}, table.index)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically, for :func:`pbnn_core.load`."""
        check_is_fitted(self)
        settings = self.get_params() | {"device": "cpu"}
        if not isinstance(self.random_state, int | np.integer):
            settings["random_state"] = None  # the seed that it gave is among what was learned
        description = {
            "task": "regression" if is_regressor(self) else "classification",
            "settings": settings,
            "learned": self._learned,
            "names": getattr(self, "feature_names_in_", None),
            "table": getattr(self, "table_conventions_", None),
        }
        _saving.write(path, description, self.model_.state_dict())

    @classmethod
    def restored(cls, description: dict[str, Any], state: dict[str, torch.Tensor]) -> Self:
        """The estimator that :meth:`save` described. It is for :func:`pbnn_core.load`."""
        settings, learned = description["settings"], description["learned"]
        self = cls(**settings | {"hidden": tuple(settings["hidden"])})
        model = self._build(learned).double()
        model.load_state_dict(state)
        if description["names"] is not None:
            self.feature_names_in_ = np.array(description["names"], dtype=object)
        if description.get("table"):
            self.table_conventions_ = description["table"]
        return self._adopt(model, learned)

    def _fit(self, X: Any, y: np.ndarray, weights: np.ndarray, groups: Any, **learned: Any) -> Self:
        """Nothing is assigned until the end, so a failed fit leaves the earlier one whole."""
        _checks.one_of("inference", self.inference, ("laplace", "mean_field", "mcmc"))
        _checks.count("samples", self.samples)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        learned |= {"inference": self.inference, "hidden": self._widths(len(y)), "seed": seed}
        learned["members"] = _checks.count("members", self.members)
        learned["labels"] = list(map(str, X.columns)) if isinstance(X, pd.DataFrame) else []

        table = _validated(copy.copy(self), _in_pandas(X), reset=True)
        groups = None if groups is None else _rows.numbered_groups(groups, len(y))
        index, weights, repeats = _rows.distinct(table, y, weights, groups)
        table, y, groups = table.iloc[index], y[index], None if groups is None else groups[index]
        columns = _encoding.learn(table, repeats, extrapolates=is_regressor(self))
        cells = _columns.read(table, columns)
        if is_regressor(self):
            is_unexplained = _targets.unexplained(cells, columns, y, weights)
            kept = ~_targets.slips(y, is_unexplained, weights, index)
            cells, y, weights = cells[kept], y[kept], weights[kept]
            groups, x = None if groups is None else groups[kept], _encoding.encode(cells, columns)
            y, scale = _targets.learn(y, x, is_unexplained[kept], _random.derive(seed, "counts"))
            learned |= scale | {"gap_factor": _prediction.GAP_FACTOR}
        else:
            learned["base_rates"] = np.bincount(y, weights) / weights.sum()
        numbers = y if is_regressor(self) else np.eye(learned["outputs"], dtype=bool)[y]
        x, learned["columns"] = _effects.learn(cells, columns, numbers, weights, groups)

        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        model: Any = self._build(learned).to(device_named(self.device), dtype)
        options = self._options(len(y), groups)
        # The chains are an ensemble, whether they mix or not.
        with warnings.catch_warnings(action="ignore", category=MixingWarning):
            fit(model, x, y, weights=weights, seed=seed, progress=self.progress, **options)
        if is_regressor(self):
            learned |= model.likelihood.found
            learned["correlation"] = model.likelihood.correlation(model, x, y, weights)
        else:  # the model's outputs come at the temperature that suits its posterior
            without = {"temperature": 1 / model.inferred.get("laplace_temperature", 1)}
            learned |= {"calibration": without, "laplace": {"temperature": 1, "doubt": 1}}
        validate_data(self, _in_pandas(X), skip_check_array=True)  # it notes the columns' names
        return self._adopt(model, learned | {"steps": model.inferred["steps"]})

    def _widths(self, rows: int) -> list[int]:
        if not np.iterable(self.hidden):
            raise ValueError(f"hidden must be a tuple of widths, got {self.hidden!r}")
        widths, extra = [_checks.count("each of hidden", w) for w in self.hidden], self.extra_layers
        if extra is None:
            extra = int(is_regressor(self) and rows >= 5000 and tuple(widths) == Estimator.hidden)
        return widths + widths[-1:] * _checks.count("extra_layers", extra, minimum=0)

    def _build(self, learned: dict[str, Any]) -> PartialBayes:
        std = _checks.positive("prior_std", self.prior_std)
        prior, seed = _encoding.TablePrior(std, learned["columns"]), learned["seed"]
        sizes = len(prior.roles), *learned["hidden"], learned["outputs"]
        for share in np.ravel(self.fraction).tolist():
            _checks.share("fraction", share)
        weights = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
        capped = np.minimum(self.fraction, _LAPLACE_WEIGHTS / weights).tolist()
        families: dict[str, dict[str, Any]] = {
            "laplace": {"inference": "laplace", "fraction": capped},
            # Named, the paper's method would hold no rows out.
            "mean_field": {"kl": "closed", "fraction": self.fraction, "weight_decay": std**-2},
            "mcmc": {"inference": "mcmc", "fraction": 1},
        }
        options = families[learned["inference"]] | {"members": learned["members"], "seed": seed}
        if is_regressor(self):
            options["likelihood"] = CalibratedMixture(learned["least"], self.samples, seed)
        else:
            options["likelihood"] = CategoricalLikelihood()

        def network() -> torch.nn.Module:
            layers: Any = mlp(*sizes).float()
            if "far" in learned:
                start_far(layers[-1].bias, learned["far"])
            return layers

        return PartialBayes(network, prior=prior, **options)

    def _options(self, rows: int, groups: np.ndarray | None) -> dict[str, Any]:
        if self.inference == "mcmc":
            if groups is not None:
                raise ValueError("inference='mcmc' holds no rows out, so it cannot take groups")
            return {"steps": langevin.STEPS if self.steps is None else self.steps}
        steps = early_stopping.usual_steps(rows)
        if not is_regressor(self):  # a label holds a few bits at most, so it is learned sooner
            steps = min(steps, 1000 + rows // 100)
        return {
            "steps": steps if self.steps is None else self.steps,
            "stop_early": True,
            "lr": 3 * _checks.positive("lr", self.lr),  # SOAP bears three times Adam's rate
            "batch_size": self.batch_size,
            "groups": groups,
        }

    def _adopt(self, model: PartialBayes, learned: dict[str, Any]) -> Self:
        # In float64 a row's prediction does not depend on which rows come with it.
        self.model_, self._learned = model.double().eval(), learned
        self.n_iter_, self.n_features_in_ = learned["steps"], len(learned["columns"])
        if "classes" in learned:
            self.classes_ = np.array(learned["classes"], dtype=learned["dtype"])
        return self

    def _read(self, X: Any) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        """The table, its cells as numbers, and how novel each is."""
        check_is_fitted(self, "model_")
        X, columns = _in_pandas(X), self._learned["columns"]
        table = _validated(self, self._by_name(X) if isinstance(X, pd.DataFrame) else X, False)
        cells = _columns.read(table, columns)
        return table, cells, _columns.novelty(cells, columns)

    def _by_name(self, X: pd.DataFrame) -> pd.DataFrame:
        """scikit-learn keeps only names that are text. Numbers are names too, unless ``X`` has text
        or pandas' own numbering in their place: then columns go by position."""
        names = list(getattr(self, "feature_names_in_", self._learned["labels"]))
        positions = {str(name): i for i, name in enumerate(X.columns)}
        if not (absent := [name for name in names if name not in positions]):
            return X.iloc[:, [positions[name] for name in names]] if names else X
        is_numbered = X.columns.equals(pd.RangeIndex(X.shape[1]))
        by_position = is_numbered or X.columns.inferred_type == "string"
        if hasattr(self, "feature_names_in_") or not by_position:
            raise ValueError(f"X lacks the columns {absent}; it has {list(X.columns)}")
        return X


def _in_pandas(X: Any) -> Any:
    """Any data frame as one of pandas; an array stays as it is."""
    if hasattr(X, "get_columns"):  # polars, whose own conversion needs pyarrow
        X = pd.DataFrame({column.name: column.to_numpy() for column in X.get_columns()})
    X = X.to_pandas() if hasattr(X, "to_pandas") else X
    if isinstance(X, pd.DataFrame) and X.columns.has_duplicates:
        raise ValueError(f"X repeats the columns {list(X.columns[X.columns.duplicated()])}")
    if isinstance(X, pd.DataFrame) and X.empty:
        raise ValueError(f"X must have at least one row and one column, got shape {X.shape}")
    return X


def _validated(estimator: Estimator, X: Any, reset: bool) -> pd.DataFrame:
    options = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
    is_frame = isinstance(X, pd.DataFrame)
    X = validate_data(estimator, X, reset=reset, skip_check_array=is_frame, **options)
    return pd.DataFrame(X, copy=False)
