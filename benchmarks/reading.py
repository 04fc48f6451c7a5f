"""``read_table`` against ``pandas.read_csv``, on clean files of 10 MB."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.record import headline, judged, one_core, record
from pbnn_core.datasets import read_table

SIZE = 10_000_000


def tables() -> dict[str, tuple[pd.DataFrame, dict[str, str]]]:
    """Each is a little longer than is needed, and comes with the options that write and read it."""
    rng = np.random.default_rng(0)
    rows = 230_000
    sales = pd.DataFrame(
        {
            "id": [f"S{i:07}" for i in range(rows)],
            "day": pd.Timestamp(2020, 1, 1) + pd.to_timedelta(rng.integers(0, 1500, rows), "D"),
            "town": rng.choice(["Zürich", "Linz", "Frankfurt, Main"], rows),
            "rooms": rng.integers(1, 9, rows),
            "area": rng.gamma(9, 10, rows).round(1),
            "price": np.where(rng.random(rows) < 0.05, np.nan, rng.gamma(4, 1e5, rows).round(2)),
        }
    )
    log = pd.DataFrame(rng.normal(size=(rows * 2, 2)).round(3), columns=["x", "y"])
    log["time"] = pd.date_range("2024-01-01", periods=len(log), freq="97s")
    american = log["time"].dt.strftime("%m/%d/%Y %H:%M")
    wide = pd.DataFrame(rng.normal(size=(2400, 500)).round(6)).add_prefix("x")
    numbers = pd.DataFrame(rng.normal(size=(120_000, 10)).round(6)).add_prefix("x")
    counts = pd.DataFrame(rng.poisson(30, (180_000, 20))).add_prefix("x")
    return {
        "Decimals": (numbers, {}),
        "Whole numbers": (counts, {}),
        "Identifiers, days, quoted text, numbers, blanks": (sales, {}),
        "The same with semicolons and decimal commas": (sales, {"sep": ";", "decimal": ","}),
        "A distinct time in each row": (log, {}),
        "The same, written as 01/31/2024 09:30": (log.assign(time=american), {}),
        "Decimals in 500 columns": (wide, {}),
    }


def seconds(read: Callable[[], object]) -> float:
    began = time.process_time()
    read()
    return time.process_time() - began


def main() -> int:
    one_core()
    rows, ratios = [], []
    for name, (table, options) in tables().items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            content = table.to_csv(index=False, **options).encode()
            path.write_bytes(content[: content.index(b"\n", SIZE) + 1])
            readers = partial(read_table, path), partial(pd.read_csv, path, **options)
            ours, theirs = np.min([list(map(seconds, readers)) for _ in range(3)], 0)
        row = {"File": name, "read_table": f"{ours:.2f} s", "pandas": f"{theirs:.2f} s"}
        rows.append(row | {"Ratio": judged(ours / theirs, ".1f", most=5)})
        ratios.append(theirs / ours)
    headline("Read a CSV file of 10 MB", "pandas, told the layout", np.median(ratios))
    return record("reading", rows, "pandas")


if __name__ == "__main__":
    sys.exit(main())
