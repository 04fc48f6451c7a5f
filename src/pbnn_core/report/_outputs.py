"""Handing results to a page. In a plain script, tables print and glue does nothing."""

import builtins
import html
import platform
from typing import Any

import numpy as np
import pandas as pd
import torch

from pbnn_core import _stopwatch
from pbnn_core.runs import Run

HIDDEN = "application/papermill.record/"


def show(visible: dict[str, str], name: str = "", hidden: dict[str, str] | None = None) -> bool:
    """Each maps MIME types to content. False in a plain script, where nothing is shown.

    Jupyter ignores what is ``hidden``. MyST-NB's glue and the book's tools find it by its ``name``.
    """
    if not hasattr(builtins, "get_ipython"):  # which IPython defines while a cell runs
        return False
    from IPython.display import publish_display_data

    data = visible | {HIDDEN + kind: content for kind, content in (hidden or {}).items()}
    publish_display_data(data, {"scrapbook": {"name": name, "mime_prefix": HIDDEN}} if name else {})
    return True


def glue(name: str, value: Any, spec: str = "") -> None:
    """Store a number for the prose, formatted by ``spec``. nbval compares just those digits.

    Example:
        >>> glue("share", 0.123, ".0%")  # {glue:text}`share` now reads 12%
    """
    text = format(value.item() if hasattr(value, "item") else value, spec)
    show({}, name, {"text/plain": repr(text.replace("-", "−", text.startswith("-")))})


def table(frame: pd.DataFrame, spec: str = ".2f", *, title: str = "") -> None:
    """Show a table under its ``title``, with floats formatted by ``spec``. Text in it stays text.

    Example:
        >>> table(pd.DataFrame({"error": [0.1234]}, ["BNN"]), title="Test error in metres")
        Test error in metres
            error
        BNN  0.12
    """
    cells = frame.map(lambda v: format(v, spec) if isinstance(v, float) else v)
    text = cells.to_string()
    if cells.index.nlevels > 1:  # one column of row names stays in view while a table scrolls
        cells.index = pd.Index([", ".join(filter(None, map(str, row))) for row in cells.index])
    markup = cells.to_html(border=0)
    if title:  # not a <caption>, which would scroll away with a wide table
        text = f"{title}\n{text}"
        markup = f'<p class="table-title"><b>{html.escape(title)}</b></p>\n{markup}'
    if not show({"text/html": markup, "text/plain": text}):
        print(text)


def numbers(**rows: Any) -> None:
    """Print each name with its numbers, in columns, so that a reader can see whether they agree.

    Example:
        >>> numbers(by_hand=torch.tensor([0.5, -1e-17]), package=[0.5, 0])
        by hand    0.500   0.000
        package    0.500   0.000
    """
    width = max(map(len, rows))
    for name, values in rows.items():
        columns = (f"{number:z8.3f}" for number in torch.as_tensor(values).flatten().tolist())
        print(f"{name.replace('_', ' '):{width}}", "".join(columns))


def mean_and_error(values: Any, spec: str = ".2f") -> str:
    """The mean and its standard error, as text.

    Example:
        >>> mean_and_error([1.0, 2.0, 3.0])
        '2.00 ± 0.58'
    """
    values = np.asarray(values, dtype=float)
    if len(values) < 2:
        return format(values.mean(), spec)
    return f"{values.mean():{spec}} ± {values.std(ddof=1) / len(values) ** 0.5:{spec}}"


def provenance(run: Run) -> None:
    """Print how the page was made: profile, seed, device, versions and computing time.

    The time is summed over all workers, and includes that of results which were computed earlier.

    Example:
        >>> import torch
        >>> provenance(Run("full", torch.device("cpu"), seed=0))  # doctest: +ELLIPSIS
        profile full, seed 0, device cpu ...
    """
    print(f"profile {run.profile}, seed {run.seed}, device {hardware(run.device)}")
    print(versions())
    print(f"computing time: {_stopwatch.this_process() + sum(_stopwatch.other_processes):.0f} s")
    for line in _stopwatch.reused:
        print(f"  {line}")


def hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{device} ({name})"


def versions() -> str:
    return f"Python {platform.python_version()}, torch {torch.__version__}, NumPy {np.__version__}"
