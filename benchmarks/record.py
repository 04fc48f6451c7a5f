"""Writing a benchmark's table for the book, with the hardware that it ran on."""

import json
import os
import platform
import re
import resource
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from pbnn_core._files import write_atomically

TABLES = Path(__file__).resolve().parents[1] / "book" / "reference" / "measured"
_missed: list[str] = []
_headlines: list[tuple[str, str, float]] = []


def one_core() -> None:
    """JAX has no setting for its threads, so where the system allows, all share one core."""
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def peak_bytes() -> int:
    """The most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def judged(value: float, spec: str, *, least: float = 0, most: float = float("inf")) -> str:
    """The value as text. If it is outside its target, `record` reports that as a failure."""
    if not least <= value <= most:
        _missed.append(f"{value:{spec}} should be from {least:g} to {most:g}")
    return format(value, spec)


def headline(task: str, peer: str, ratio: float) -> None:
    """A row of the page's opening table, for `record` to store: the peer's time over ours."""
    _headlines.append((task, peer, float(f"{ratio:.3g}")))


def record(name: str, rows: list[dict[str, str]], *packages: str) -> int:
    """Print and store the table. The result is an exit status: 1 if a target was missed."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    text = "\n".join("| " + " | ".join(line) + " |" for line in lines)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    software = ", ".join(f"{p} {version(p).partition('+')[0]}" for p in ("torch", *packages))
    text += f"\n\nOne thread of {model[1] if model else platform.machine()}; {software}.\n"
    print(text)
    write_atomically(TABLES / f"{name}.md", text)
    if _headlines:
        write_atomically(TABLES / f"{name}.json", json.dumps(_headlines, indent=1) + "\n")
        _headlines.clear()
    for miss in _missed:
        print(f"missed target: {miss}", file=sys.stderr)
    return int(bool(_missed))
