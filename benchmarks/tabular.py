"""The table estimators at their defaults and the ``pbnn`` command, beside the first release.

Every measurement has a process of its own, which runs this file with either version's source.
"""

import io
import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT, RELEASE = Path(__file__).resolve().parents[1], "4a36e6d"
#: Each one's training rows, and whether the release fits it too.
TABLES = {
    "Friedman": (1000, True),
    "`concrete`": (900, True),
    "Friedman, long": (10_000, True),
    "100 classes": (2000, True),
    "500 columns": (1000, False),
    "Adult": (32_561, False),  # the rest is its usual test file
}
FLOORS = {"Adult": -0.295}  # of the log-likelihood
NEW_ROWS, MANY_ROWS = 1000, 100_000
PBNN = "-c", "from pbnn_core._command import main; main()"


def table(name: str, rows: int) -> tuple[Any, Any]:
    from sklearn.datasets import make_classification, make_friedman1
    from sklearn.utils import shuffle

    import pbnn_core as pb

    if name == "100 classes":
        shape = {"n_informative": 12, "n_classes": 100, "n_clusters_per_class": 1, "class_sep": 2}
        return make_classification(rows, 20, **shape, random_state=0)
    if name == "Adult":
        return pb.datasets.load("adult", as_frame=True)
    if name == "`concrete`":
        return shuffle(*pb.datasets.load("concrete"), random_state=0)
    return make_friedman1(rows, 500 if name == "500 columns" else 10, noise=1, random_state=2)


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def measure(name: str, path: str) -> dict[str, float]:
    """The peak is that of the whole process, after the fit and the prediction."""
    import numpy as np
    import torch

    import pbnn_core as pb

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rows = TABLES[name][0]
    X, y = table(name, rows + 3 * NEW_ROWS)
    kind = pb.PBNNClassifier if name in ("100 classes", "Adult") else pb.PBNNRegressor
    pb.PBNNRegressor(steps=1, hidden=(1,)).fit(np.eye(9), np.arange(9))  # the first fit loads code
    model = kind(random_state=0)
    found = {"fit": seconds(model.fit, X[:rows], y[:rows])}
    predict = getattr(model, "predict_proba", None) or model.predict_interval
    found["predict"] = seconds(predict, X.take(np.resize(range(rows, len(X)), NEW_ROWS), 0))
    unit = 1e6 if sys.platform == "darwin" else 1e3
    found["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    truth = model.classes_.searchsorted(y[rows:]) if kind is pb.PBNNClassifier else y[rows:]
    found["score"] = float(model.predict_distribution(X[rows:]).log_prob(truth).mean())
    model.save(path)
    return found | {"file": os.path.getsize(path) / 1e6}


def python(source: Path, *arguments: Any, status: int = 0) -> tuple[float, str]:
    """The CPU seconds of a new process, and what it prints."""
    before, command = os.times(), [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"error: {command} failed:\n{done.stderr}")
    return sum(os.times()[2:4]) - sum(before[2:4]), done.stdout


def released(folder: Path) -> Path:
    command = ["git", "archive", RELEASE, "src", "data"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def estimators(sources: dict[str, Path], folder: Path) -> list[dict[str, str]]:
    from benchmarks.record import judged

    rows = []
    for name, (count, is_compared) in TABLES.items():
        found = {}
        for version in list(sources)[not is_compared :]:
            path = folder / f"{name} {version}.safetensors"
            printed = python(sources[version], "-m", "benchmarks.tabular", name, path)[1]
            found[version] = own = json.loads(printed)
            rows.append(
                {
                    "Table": f"{name.removesuffix(', long')}, {count:,} rows",
                    "Version": version,
                    "Fit": f"{own['fit']:.1f} s",
                    "Predict": f"{own['predict']:.2f} s",
                    "Log-likelihood": judged(own["score"], ".3f", least=FLOORS.get(name, -99)),
                    "Peak MB": f"{own['peak']:,.0f}",
                    "File MB": judged(own["file"], ".1f", most=5 if version == "today" else 99),
                }
            )
            print(*rows[-1].values(), sep=", ", file=sys.stderr)
        if is_compared:
            old, new = found.values()
            aims = {"predict": 1 / 5, "peak": 1 / 2} if name == "100 classes" else {"fit": 1 / 3}
            ratios = {
                column: "× " + judged(new[key] / old[key], ".2f", most=aims.get(key, 99))
                for column, key in {"Fit": "fit", "Predict": "predict", "Peak MB": "peak"}.items()
            }
            change = judged(new["score"] - old["score"], "+.3f", least=-0.02)
            rows.append({"Version": "**change**", **ratios, "Log-likelihood": change})
    return rows


def commands(source: Path, folder: Path) -> list[dict[str, str]]:
    import pandas as pd

    import pbnn_core as pb
    from benchmarks.record import judged

    X, y = table("Friedman", 10 * MANY_ROWS)
    some = pd.DataFrame(X[:MANY_ROWS]).add_prefix("x").assign(y=y[:MANY_ROWS]).round(5)
    for rows in (NEW_ROWS, MANY_ROWS):
        some[:rows].to_csv(folder / f"{rows}.csv", index=False)
    small, large, model = folder / f"{NEW_ROWS}.csv", folder / f"{MANY_ROWS}.csv", folder / "model"
    times = {"`import torch`": python(source, "-c", "import torch")[0]}
    times["`pbnn --help`"] = python(source, *PBNN, "--help")[0]
    times["`pbnn fit`, with no target named"] = python(source, *PBNN, "fit", small, status=2)[0]
    for name in list(times)[1:]:
        judged(times[name] / times["`import torch`"], ".2f", most=1 / 4)
    for name, arguments in {
        f"`pbnn fit`, {NEW_ROWS:,} rows": ["fit", small, "--target", "y", "-o", model],
        f"`pbnn predict`, {NEW_ROWS:,} rows": ["predict", model, small, "-o", folder / "a.csv"],
        f"`pbnn predict`, {MANY_ROWS:,} rows": ["predict", model, large, "-o", folder / "b.csv"],
    }.items():
        times[name] = python(source, *PBNN, *arguments)[0]
    report = {"REPORT_DATA": str(small), "REPORT_TARGET": "y", "REPORT_OUT": str(folder / "report")}
    os.environ.update(report, DEVICE="cpu", JOBS="1")
    times[f"`make report`, {NEW_ROWS:,} rows"] = python(source, "-m", "tools", "report")[0]
    predict = pb.load(folder / "Friedman today.safetensors").predict
    for rows in (MANY_ROWS, 10 * MANY_ROWS):
        times[f"`predict` in Python, {rows:,} means"] = seconds(predict, X[:rows])
    return [{"Work": name, "Time": f"{taken:.2f} s"} for name, taken in times.items()]


def main() -> int:
    from benchmarks.record import one_core, record

    one_core()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sources = {"release": released(folder), "today": ROOT / "src"}
        record("tabular", estimators(sources, folder))
        return record("table_commands", commands(sources["today"], folder))


if __name__ == "__main__":
    sys.exit(print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main())
