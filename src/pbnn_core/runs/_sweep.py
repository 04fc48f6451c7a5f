"""One function over a grid of settings and seeds."""

import itertools
import os
import pickle
import pkgutil
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from pbnn_core import _checks, _progress, _stopwatch
from pbnn_core._files import check_writable, write_atomically
from pbnn_core.runs import _workers
from pbnn_core.runs._fingerprint import fingerprint, package_hash
from pbnn_core.runs._workers import Outcome, Rows

Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]


def sweep(
    function: Callable[..., Any],
    grid: Grid,
    *,
    seeds: Iterable[int] = (0,),
    name: str | None = None,
    timings: Sequence[str] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    resume: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Call ``function(**settings, seed=seed)`` for every combination, and tabulate the results.

    Each run has one thread and a global generator seeded from its seed, so its result does not
    depend on where it runs or on the others. It gets its own copy of its settings. If runs
    fail, or their worker dies, the rest still finish; one error then lists the failed settings.

    Args:
        function: Returns a dict, which becomes a row, or a list of dicts.
        grid: A dict with the values of each setting, which are combined in every way; or a list
            of dicts, one a combination.
        seeds: Each combination runs once with each, unless it is listed with a ``"seed"``.
        name: Makes this an experiment whose results ``make publish`` stores, and reuses while
            they are up to date. They must be numbers, text, or arrays of one shape a column.
        timings: The results that are times, and so differ between two runs of the same code.
        jobs: Worker processes. The default is the environment variable ``PBNN_JOBS``, or 1.
        scheduler: The address of a Dask scheduler, whose workers then take the runs; the default
            is ``PBNN_SCHEDULER``, or none. They need the same ``pbnn_core`` and torch.
        resume: A folder of your own in which finished runs are kept (as pickles), with the
            checkpoints of :func:`~pbnn_core.fit` and :func:`resumable` in unfinished ones; the
            default is ``PBNN_RESUME``, or none.
            A run is reused if nothing has changed in its settings, this package, the versions of
            libraries, or the code and values that the function refers to, in any module of
            yours. So load data outside the function: a change to a file that it reads goes unseen.
        progress: Show a bar on stderr.

    Returns:
        A column for each setting, for ``seed`` and for each result, in the order of the grid.

    Example:
        >>> sweep(lambda width, seed: {"area": width**2}, {"width": [2, 3]})
           width  seed  area
        0      2     0     4
        1      3     0     9
        >>> listed = [{"a": 1, "b": 2}, {"a": 5, "b": 0, "seed": 7}]
        >>> sweep(lambda a, b, seed: {"sum": a + b}, listed)
           a  b  seed  sum
        0  1  2     0    3
        1  5  0     7    5
    """
    stopwatch, settings = _stopwatch.Stopwatch(), _combinations(grid, seeds)
    jobs = _checks.count("jobs", int(os.environ.get("PBNN_JOBS") or 1) if jobs is None else jobs)
    scheduler = scheduler or os.environ.get("PBNN_SCHEDULER")
    label = name or getattr(function, "__name__", "sweep")

    def compute() -> tuple[list[Rows], float]:
        """Each run's rows, and the computing time of all."""
        paths = _paths(function, settings, resume or os.environ.get("PBNN_RESUME"))
        done = {i: kept for i, path in enumerate(paths) if (kept := _load(path))}
        if done:
            earlier = sum(seconds for _, seconds in done.values())
            _stopwatch.reused.append(f"{label}: {earlier:.0f} s of it before an interruption")
        tasks = {i: (each, paths[i]) for i, each in enumerate(settings) if i not in done}
        failures = []
        with _progress.bar(len(tasks), label, show=progress) as bar:
            for i, outcome in _workers.outcomes(function, tasks, jobs, scheduler):
                if isinstance(outcome, str):
                    failures.append((settings[i], outcome))
                else:
                    done[i] = outcome
                    _save(paths[i], outcome)
                bar.update()
        if failures:
            listed = "\n".join(f"  {each}: {trace.splitlines()[-1]}" for each, trace in failures)
            count = f"{len(failures)} of {len(settings)}"
            raise RuntimeError(f"{count} runs failed:\n{listed}\n\n{failures[0][1]}")
        return [done[i][0] for i in sorted(done)], sum(seconds for _, seconds in done.values())

    if name is not None and (hook := os.environ.get("PBNN_SWEEP_HOOK")):  # tools/store.py sets it
        results, seconds = pkgutil.resolve_name(hook)(name, function, settings, timings, compute)
    else:
        results, seconds = compute()
    _stopwatch.other_processes.append(seconds - stopwatch())
    runs = zip(settings, results, strict=True)
    return pd.DataFrame([each | row for each, rows in runs for row in rows])


def _combinations(grid: Grid, seeds: Iterable[int]) -> Rows:
    listed: list[Any]
    if isinstance(grid, Mapping):
        if "seed" in grid:
            raise ValueError("grid must not hold 'seed'; pass seeds= instead")
        axes = [_listed(f"the values of {name}", values) for name, values in grid.items()]
        listed = [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]
    else:
        listed = _listed("grid, unless it is a dict,", grid)
        if not all(isinstance(each, Mapping) for each in listed):
            raise ValueError(f"grid must be a dict, or a non-empty list of dicts; got {grid!r:.80}")
    seeds = _listed("the values of seed", seeds)
    return [
        {**each, "seed": _checks.count("each seed", seed, minimum=0)}
        for each in listed
        for seed in ([each["seed"]] if "seed" in each else seeds)
    ]


def _listed(name: str, values: Any) -> list[Any]:
    listed = [] if isinstance(values, str) or not isinstance(values, Iterable) else [*values]
    if not listed:
        raise ValueError(f"{name} must be a non-empty list, got {values!r}")
    return listed


def _paths(function: Callable[..., Any], settings: Rows, folder: Any) -> list[Path | None]:
    """For each run the folder of its checkpoints. Its outcome is kept beside that."""
    if not folder:
        return [None] * len(settings)
    check_writable(folder)
    home = str(getattr(getattr(function, "func", function), "__module__", ""))

    def key(value: Any) -> str:
        try:
            return fingerprint(value, home)
        except Exception as error:  # what pickle raises depends on the object
            problem = f"the sweep refers to something that cannot be compared ({error})"
            warnings.warn(f"finished runs will not be reused: {problem}", stacklevel=2)
            return uuid.uuid4().hex

    code = key((function, torch.get_default_dtype(), package_hash()))
    return [Path(folder, key((code, each))).absolute() for each in settings]


def _load(path: Path | None) -> Outcome | None:
    if not path or not (file := path.with_suffix(".pickle")).is_file():
        return None
    try:
        rows, seconds = pickle.loads(file.read_bytes())
    except Exception:  # what pickle raises depends on where the file breaks off
        warnings.warn(f"{file} is damaged; its run is computed again", stacklevel=2)
        return None
    return rows, seconds


def _save(path: Path | None, outcome: Outcome) -> None:
    try:
        if path:
            write_atomically(path.with_suffix(".pickle"), pickle.dumps(outcome))
            shutil.rmtree(path, ignore_errors=True)
    except (OSError, pickle.PicklingError, TypeError, AttributeError) as error:
        warnings.warn(f"a finished run was not saved for resuming: {error}", stacklevel=2)
