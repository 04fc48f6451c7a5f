"""The stored results of named sweeps, and the keys that tell whether they are up to date.

A key has two parts. ``code`` covers the experiment's own code and settings. ``quick`` is a digest
of what the experiment gives at a tiny size, and so covers the behaviour of all that it calls.

In the runner's kernels and in nbval's, ``sweep`` hands each named sweep to :func:`named_sweep`.
``make publish`` turns the store on, through ``PBNN_STORE``: JSON with the ``folder``, the ``quick``
digests by name, the ``device``, and ``fresh``, which recomputes everything. ``make book`` gives the
``folder`` and the ``long_runs``, which it shows and does not repeat.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from pbnn_core import _stopwatch
from pbnn_core._files import check_writable, write_atomically
from pbnn_core.report._outputs import hardware, show, versions
from tools import columns, keys
from tools.columns import Rows
from tools.options import ROOT

VERSION = 1
#: A notebook holds the digest of each named sweep as a hidden output, under this and its name.
PREFIX = "results: "
Results = tuple[list[Rows], float]  # the rows of each run, and the computing time of all


def hook() -> dict[str, str]:
    """The environment variables with which a process calls :func:`named_sweep`."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])
    return {"PBNN_SWEEP_HOOK": "tools.store:named_sweep", "PYTHONPATH": os.pathsep.join(paths)}


def named_sweep(
    name: str, function: Any, settings: Rows, timings: Sequence[str], compute: Callable[[], Results]
) -> Results:
    """Its results, through the store if that is on. A notebook gets their digest."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise ValueError(f"name must consist of lower-case letters, digits, - and _; got {name!r}")
    store = json.loads(os.environ.get("PBNN_STORE") or "null") or {}
    if "quick" in store:
        results, seconds = _kept(name, function, settings, compute, store)
    elif name in store.get("long_runs", ()):
        results, seconds = _not_repeated(Path(store["folder"], f"{name}.json"), len(settings))
    else:
        results, seconds = compute()
    show({}, PREFIX + name, {"text/plain": repr(digest(results, timings))})
    return results, seconds


def digest(results: list[Rows], timings: Sequence[str] = ()) -> str:
    """It sees a change in about the seventh digit, and agrees between processors in float64."""
    by_name, parts = columns.by_column(results), []
    if unknown := [name for name in timings if name not in by_name]:
        raise ValueError(f"timings must name results, among {list(by_name)}; got {unknown}")
    for name, column in by_name.items():
        values = list(column.values())
        is_text = columns.kind(name, values) == "text"
        if name not in timings:
            parts.append((name, list(column), values if is_text else keys.rounded(values, 6)))
    return _sha256(ascii(parts).encode())[:20]


def read(path: Path) -> tuple[dict[str, Any], list[Rows]] | None:
    """A record and its results; or None, if any of its files is missing or was altered."""
    try:
        record = json.loads(path.read_bytes())
        files = {suffix: path.with_suffix(suffix).read_bytes() for suffix in record["sha256"]}
        if record["version"] != VERSION or _checksums(files) != record["sha256"]:
            return None
        return record, columns.read(record["columns"], files, json.loads(record["rows a run"]))
    except (OSError, ValueError, KeyError):
        return None


def _not_repeated(path: Path, runs: int) -> Results:
    if not (stored := read(path)) or len(stored[1]) != runs:
        raise ValueError(f"{path} does not hold these {runs} runs; PROFILE=paper computes them")
    _stopwatch.reused.append(f"{path.stem}: not repeated; it took {stored[0]['seconds']:.0f} s")
    return stored[1], 0.0


def _kept(
    name: str, function: Any, settings: Rows, compute: Callable[[], Results], store: dict[str, Any]
) -> Results:
    """The stored results, which are first computed if they are out of date."""
    if name not in store["quick"]:
        raise ValueError(f"the sweep {name!r} must also run in the quick profile, for its key")
    path = Path(store["folder"], f"{name}.json")
    wanted, stored = key(function, settings, store["quick"][name]), read(path)
    if store["fresh"] or not stored:
        reason = "FRESH=1" if store["fresh"] else "it is not stored"
    elif stored[0]["key"]["code"] != wanted["code"]:
        reason = "its code or settings changed"
    elif stored[0]["key"]["quick"] != wanted["quick"]:
        reason = "its quick results changed"
    else:
        seconds, device = stored[0]["seconds"], stored[0]["device"]
        _stopwatch.reused.append(f"{name}: {seconds:.0f} s of it stored, from {device}")
        print(f"      {name}: up to date", file=sys.stderr)
        return stored[1], seconds
    check_writable(path.parent)
    print(f"      {name}: computing, since {reason}", file=sys.stderr)
    _write(path, wanted, settings, *compute(), torch.device(store["device"]))
    if not (stored := read(path)):  # so that a page shows exactly what is stored
        raise OSError(f"{path} or its results changed while they were in use")
    return stored[1], stored[0]["seconds"]


def _write(
    path: Path, key: Any, settings: Rows, results: list[Rows], seconds: float, device: torch.device
) -> None:
    kinds, files = columns.write(settings, results)
    record = {
        "version": VERSION,
        "key": key,
        "seconds": round(seconds, 1),
        "device": hardware(device),
        "versions": versions(),
        "columns": kinds,
        "rows a run": json.dumps([len(rows) for rows in results]),  # as text, on one line
        "sha256": _checksums(files),
    }
    for suffix, content in files.items():
        write_atomically(path.with_suffix(suffix), content)
    if ".npz" not in files:
        path.with_suffix(".npz").unlink(missing_ok=True)
    write_atomically(path, json.dumps(record, indent=1, ensure_ascii=False) + "\n")


def key(function: Callable[..., Any], settings: Rows, quick: str) -> dict[str, str]:
    return {"code": keys.portable((function, settings), function), "quick": quick}


def _checksums(files: dict[str, bytes]) -> dict[str, str]:
    return {suffix: _sha256(content) for suffix, content in files.items()}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
