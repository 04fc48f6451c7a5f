"""From a table's cells to the networks' inputs: step 1 of the :ref:`recipe <recipe>`."""

import math
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.priors import SparseInputs
from pbnn_core.tabular._columns import Column, as_numbers, as_text, distance, kind_of

#: How many ordinary values of each column are kept, to stand in for an unfamiliar one.
STAND_INS = 8
_FEW_LEVELS, _COMMON_SHARE = 100, 0.02  # beyond so many levels, only common ones get an indicator
_MOST_GAPS = 8  # of a column
_MOST_RAMPS = 128  # in the whole table
_RAMP_HEIGHT = 1.2
_SPIKE_ROWS = 20  # a value that occurs so often may have an effect of its own
_SAME = 1e-5  # stds; a value still matches after a trip through single precision
_LINEAR_RANGE = 5  # stds; further out an input grows only logarithmically
_PERIODS = [86_400 * days for days in (365.2425, 7, 1)]
_HARMONICS = 3  # enough to tell every day of the week from the others
# These two were chosen on gap splits of eight tables, none of them among the book's.
_GAP_VARIANCE = 30  # over the mean square of the weights of a column's ramps
_PRIOR_WIDTHS = (3, 0.0003)  # of the first member's prior variance, and of the last one's


def jumps(values: np.ndarray) -> np.ndarray:
    """For each value, how many jumps part it from the bulk. Beyond one lies a minority that is over
    50 times further from the median than all the rest, as codes like -9999 and slips of the hand
    are. A heavy tail has no such jump."""
    distances = np.abs(values / 2 - np.median(values / 2))  # halving keeps them finite
    ordered = np.sort(distances[distances > 0])
    outer = ordered[max(3 * len(ordered) // 4 - 1, 4) :]
    return outer[:-1][outer[1:] / 50 > outer[:-1]].searchsorted(distances)


def winsorised_moments(values: np.ndarray) -> tuple[float, float]:
    """The mean and std with the outer 1% pulled in, so that an outlier cannot flatten the rest."""
    size = np.abs(values).max() or 1.0  # dividing first keeps the squares finite
    low = np.quantile(values, 0.01, method="higher")
    high = np.quantile(values, 0.99, method="lower")
    values = (values.clip(low, high) if low < high else values) / size
    return float(values.mean() * size), float(values.std() * size if np.ptp(values) else 0)


def learn(table: pd.DataFrame, repeats: np.ndarray, *, extrapolates: bool) -> list[Column]:
    """``repeats`` says how many rows each of ``table`` stands for.

    A classifier does not extrapolate: its numbers stop at the ends of their range, and have no
    distance. Doubt about a logit would draw even the rarest class towards equal chances.
    """
    graded = sum(kind_of(column) != "text" and column.nunique() > 2 for _, column in table.items())
    ramps = min(max(int(math.sqrt(len(table)) / 5), 3), 32, _MOST_RAMPS // max(graded, 1))
    columns, rng = [], np.random.default_rng(0)
    for _, column in table.items():
        # Each column's stand-ins come in an order of their own, or their effects could cancel.
        levels = rng.permutation((np.arange(STAND_INS) + 0.5) / STAND_INS)
        spec: Column = {"kind": kind_of(column), "missing": bool(column.isna().any())}
        if spec["kind"] == "text":
            spec |= _learn_text(column, repeats) | {"ranks": levels}
        elif column.isna().all():
            spec |= {"missing": False, "centre": 0.0, "scale": 0.0, "stand_ins": [0.0] * STAND_INS}
        else:
            spec |= _learn_numbers(column.dropna(), spec["kind"], ramps, levels)
        if not extrapolates and spec.pop("gaps", None):
            spec["limits"] = spec["range"]
        columns.append(spec)
    return columns


def _learn_text(column: pd.Series, repeats: np.ndarray) -> Column:
    counts = pd.Series(repeats).groupby(as_text(column).to_numpy()).sum()
    counts = counts.sort_values(ascending=False, kind="stable")
    recurring = counts[counts > 1]  # a value seen once cannot show whether its effect repeats
    is_common = (recurring >= _COMMON_SHARE * counts.sum()) | (len(recurring) <= _FEW_LEVELS)
    kept, has_effects = recurring.index[is_common].tolist(), not is_common.all()
    # Where many values occur once, a new one is no surprise.
    identifier = bool((counts == 1).sum() > max(counts.sum() / 5, 5))
    rare = [] if identifier and not has_effects else counts.index[len(kept) :].tolist()
    if len(counts) > 20 and recurring.sum() < counts.sum() / 2:
        numbers = pd.to_numeric(counts.index.to_series(), errors="coerce")
        if column.dtype != "category" and (numbers % 1 > 0).mean() > 0.5:
            raise ValueError(
                f"column {column.name!r} holds numbers as text, such as {counts.index[0]!r}; "
                "convert it with pandas.to_numeric, or with astype('category') if they are labels"
            )
        warnings.warn(
            f"column {column.name!r} is text with {len(counts)} distinct values, most of them in "
            "one row only; drop it if it is an identifier, or convert it to numbers",
            stacklevel=2,
        )
    return {"categories": kept, "rare": rare, "identifier": identifier, "has_effects": has_effects}


def _learn_numbers(column: pd.Series, kind: str, ramps: int, levels: np.ndarray) -> Column:
    values = as_numbers(column, kind)
    inliers = values[jumps(values) == 0]
    centre, scale = winsorised_moments(inliers)
    distinct, counts = np.unique(values, return_counts=True)
    spec = {"centre": centre, "scale": scale, "range": distinct[[0, -1]].tolist()}
    spec["stand_ins"] = np.quantile(inliers, levels, method="nearest").tolist()
    if len(distinct) > 2 and ramps > 1:
        # Ranks among the rows alone would give few knots to a column that is mostly zero.
        among_rows = (counts.cumsum() - counts / 2) / len(values)
        ranks = (among_rows + (np.arange(len(distinct)) + 0.5) / len(distinct)) / 2
        chosen = ranks.searchsorted(np.linspace(0, 1, ramps + 1)).clip(max=len(distinct) - 1)
        spec["knots"] = np.unique(distinct[chosen]).tolist()
        if len(spec["knots"]) < len(distinct):
            commonest = np.argsort(-counts, kind="stable")[: 3 * ramps]
            spec["spikes"] = distinct[commonest[counts[commonest] >= _SPIKE_ROWS]].tolist()
    is_flag = len(distinct) == 2 and np.ptp(distinct) == 1
    if ramps > 1 and scale and not is_flag:
        widest = np.diff(distinct).argsort(kind="stable")[-_MOST_GAPS:]
        spec["gaps"] = [distinct[i : i + 2].tolist() for i in np.sort(widest)]
    if kind == "date" and scale:  # a period must be resolved, and seen
        step, span = np.diff(distinct).min(), np.ptp(inliers)
        spec["periods"] = [period for period in _PERIODS if 2 * step < period < span + 2 * step]
    return spec


def encode(cells: np.ndarray, columns: list[Column]) -> np.ndarray:
    """``[N, inputs]`` in float32, from what ``_columns.read`` gives."""
    pairs = zip(cells.T, columns, strict=True)
    parts = [part for values, spec in pairs for _, part in _inputs(values, spec) if len(part)]
    return np.concatenate(parts or [np.zeros((1, len(cells)))], dtype=np.float32).T


def _inputs(values: np.ndarray, spec: Column) -> Iterator[tuple[str, np.ndarray]]:
    """Each a role and ``[inputs, N]``. A constant gives none; a blank is the centre and a flag."""
    blank = np.isnan(values)[None]
    if spec["kind"] == "text":
        yield "category", values == np.arange(len(spec["categories"]))[:, None]
        if "effects" in spec:  # its last row serves every value that is not a rare level
            rare = np.fmax(values - len(spec["categories"]), -1).astype(int)
            yield "effect", _tempered(np.asarray(spec["effects"])[rare].T)
    elif spec["scale"]:
        values = np.where(blank, spec["centre"], values)
        limited = values.clip(*spec.get("limits", (-np.inf, np.inf)))
        with np.errstate(over="ignore"):
            z = np.nan_to_num((limited - spec["centre"]) / spec["scale"])
        yield "value", _tempered(z)
        # A ramp rises between two neighbouring quantiles. Together they add up to the rank.
        knots = np.array(spec.get("knots", []))[:, None]
        low, high = knots[:-1], knots[1:]
        yield "ramp", ((values.clip(low, high) - low) / (high - low) - 0.5) * _RAMP_HEIGHT
        if "gaps" in spec:
            yield "distance", ~blank * distance(values, spec)
        spikes = (np.array(spec.get("spikes", [])) - spec["centre"]) / spec["scale"]
        yield "spike", (np.abs(z - spikes[:, None]) < _SAME) & ~blank
        for period in spec.get("periods", []):
            angles = np.arange(1, _HARMONICS + 1)[:, None] * (2 * math.pi * values / period)
            yield "wave", np.concatenate([np.sin(angles), np.cos(angles)])
    if spec["missing"]:
        yield "blank", blank


def _tempered(z: np.ndarray) -> np.ndarray:
    inner = z.clip(-_LINEAR_RANGE, _LINEAR_RANGE)
    return inner + np.arcsinh(z - inner)


class TablePrior(SparseInputs):
    """A prior that knows the role of each input."""

    def __init__(self, std: float, columns: list[Column]) -> None:
        super().__init__(std)
        parts = [part for spec in columns for part in _inputs(np.zeros(1), spec)]
        self.roles = np.array([role for role, inputs in parts for _ in inputs] or ["blank"])

    def lassos(self, inputs: int) -> list[list[float]]:
        """The strong one is tripled for the inputs that a smooth function has no need of."""
        weak, strong = super().lassos(inputs)
        return [weak, (np.where(np.isin(self.roles, ["ramp", "spike"]), 3, 1) * strong).tolist()]

    def widths(self, layout: Layout) -> Tensor:
        """Rows like the training rows cannot say how wide the prior should be, so the members share
        out a range of widths, and their mixture pays little for a wrong one.

        A distance is 0 in every training row, so its weights keep their prior, which alone says
        what may happen in a gap. We take it from the column's ramps: where its effect bends among
        the data, it may bend between them.
        """
        widths = torch.ones_like(layout.loc)
        squares = layout.split(layout.loc.detach())["0.weight"].square().mean(1, keepdim=True)
        for place in np.flatnonzero(self.roles == "distance"):
            value = np.flatnonzero(self.roles[:place] == "value")[-1]
            ramps = squares[..., value + 1 : place].sum(-1)
            variance = _GAP_VARIANCE * ramps + squares[..., value] + 1e-8
            layout.split(widths)["0.weight"][..., place] = variance / self.std**2
        factors = widths.new_tensor(np.geomspace(*_PRIOR_WIDTHS, layout.members))
        return layout.gather(widths * factors[:, None])
