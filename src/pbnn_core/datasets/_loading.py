"""Loading the catalogue's data sets by name."""

import tomllib
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from pbnn_core import _checks
from pbnn_core.datasets import _readers
from pbnn_core.datasets._locate import BUNDLE, locate


@cache
def _entries() -> dict[str, Any]:
    return tomllib.loads((BUNDLE / "catalogue.toml").read_text(encoding="utf-8"))


def catalogue() -> pd.DataFrame:
    """One row a data set: its size, subject, source, credit, licence and whether it is bundled.

    Example:
        >>> catalogue().loc["concrete", ["rows", "licence", "bundled"]].tolist()
        [1030, 'CC BY 4.0', True]
    """
    table = pd.DataFrame(_entries()).T.rename_axis("name")
    table["bundled"] = ["url" not in files[0] for files in table["files"]]
    return table[["rows", "about", "source", "credit", "licence", "bundled"]].astype(object)


def load(name: str, *, as_frame: bool = False, part: str = "all") -> tuple[Any, Any]:
    """The inputs and targets ``(X, y)`` of a data set in the :func:`catalogue`, as NumPy arrays.

    A set that is not bundled is looked for in the folders that the environment variable
    ``PBNN_DATA`` lists. Failing that it is downloaded, checked against its hash, and kept in
    ``PBNN_CACHE`` (by default the user's cache folder). Images are ``uint8``.

    Args:
        name: The data set.
        as_frame: Give a table as a DataFrame and a Series.
        part: ``"train"`` or ``"test"``, for a set that is published in those two parts.

    Example:
        >>> X, y = load("concrete")
        >>> X.shape, y.shape
        ((1030, 8), (1030,))
    """
    _checks.one_of("name", name, _entries())
    _checks.one_of("part", part, ("all", "train", "test"))
    entry = _entries()[name]
    paths = [locate(file) for file in entry["files"]]
    parts = getattr(_readers, entry["reader"])(paths, **entry.get("options", {}))
    if part != "all":
        if len(parts) == 1:
            raise ValueError(f"{name} has no published {part} part; see standard_splits")
        parts = [parts[part == "test"]]
    if as_frame and not isinstance(parts[0][0], pd.DataFrame):
        raise ValueError(f"as_frame is for tables, and {name} is a set of arrays")
    join: Any = partial(pd.concat, ignore_index=True) if as_frame else np.concatenate
    x, y = zip(*parts, strict=True)
    return join(x), None if y[0] is None else join(y)


def standard_splits(rows: int, count: int = 20) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ``(train, test)`` row numbers of the usual UCI regression benchmark: 90% and 10%.

    Example:
        >>> train, test = standard_splits(1030)[0]
        >>> len(train), len(test)
        (927, 103)
    """
    cut = round(_checks.count("rows", rows, minimum=10) * 9.0 / 10)
    state = np.random.RandomState(1)
    orders = [state.permutation(rows) for _ in range(_checks.count("count", count))]
    return [(order[:cut], order[cut:]) for order in orders]
