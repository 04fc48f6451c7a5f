"""Executing one notebook through papermill, in a temporary folder."""

import contextlib
import json
import logging
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import papermill
from nbclient.exceptions import DeadKernelError
from papermill.engines import NBClientEngine
from papermill.execute import raise_for_execution_errors

from tools import findings, notebooks
from tools.options import Chapter, Interrupted, Refused
from tools.store import hook


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - saved.keys():
            del os.environ[name]
        os.environ.update(saved)


@contextlib.contextmanager
def _interruptions() -> Iterator[list[int]]:
    """The signals that arrive. papermill hides them, or turns them into other errors."""
    arrived: list[int] = []

    def note(number: int, frame: object) -> None:
        arrived.append(number)
        raise KeyboardInterrupt

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    saved = {number: signal.signal(number, note) for number in numbers}
    try:
        yield arrived
    finally:
        for number, handler in saved.items():
            signal.signal(number, handler)


def execute(
    chapter: Chapter,
    parameters: Mapping[str, Any],
    jobs: int,
    scheduler: str = "",
    store: Mapping[str, Any] | None = None,
) -> notebooks.Notebook:
    """The executed notebook, which records the findings that the run contradicts.

    It writes nothing but the finished runs of an unfinished chapter and, given the settings of a
    ``store``, the results of named sweeps.
    """
    notebook = notebooks.source(chapter)
    # papermill would only warn about this, and run with the default.
    if unknown := parameters.keys() - notebooks.parameters(notebook).keys():
        raise Refused(f"{chapter.name} has no parameter {', '.join(sorted(unknown))}")
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    resume = chapter.unfinished(parameters.get("profile", ""))
    variables = hook() | {
        "PBNN_JOBS": str(jobs),
        "PBNN_SCHEDULER": scheduler,
        "PBNN_RESUME": str(resume),
        "PBNN_NETWORKS": os.environ.get("PBNN_NETWORKS", str(chapter.root / "_build" / "networks")),
        "PBNN_STORE": json.dumps(store),
        "JUPYTER_PATH": str(Path(sys.prefix, "share", "jupyter")),  # this environment's kernel
        # The kernel's end kills its idle workers. joblib tidies up after them, but calls it a leak.
        "PYTHONWARNINGS": f"ignore:resource_tracker,{os.environ.get('PYTHONWARNINGS', '')}",
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        _environment(variables),
        _interruptions() as interrupted,
    ):
        kernel = {"kernel_name": "python3", "language": "python"}
        executed = papermill.execute_notebook(
            findings.recorded(notebook), None, dict(parameters), prepare_only=True, **kernel
        )
        cause = ""
        try:  # the engine alone fills the notebook in place, and does not save it after each cell
            NBClientEngine.execute_notebook(
                executed,
                kernel["kernel_name"],
                resources={"metadata": {"path": folder}},
                progress_bar=False,
                stderr_file=sys.stderr,
                extra_arguments=[
                    "--IPKernelApp.log_level=CRITICAL",  # it logs a traceback on Ctrl-C
                    "--IPKernelApp.capture_fd_output=False",  # it shows workers' messages twice
                ],
            )
            raise_for_execution_errors(executed, None)
        except papermill.PapermillExecutionError as error:
            trace = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(error.traceback))
            cause = f"{error.ename}: {error.evalue}\n\n{trace}"
        except DeadKernelError:
            cause = "the kernel died; it was killed, or ran out of memory"
        except (KeyboardInterrupt, RuntimeError) as error:
            cause = repr(error)
    code = notebooks.code_cells(executed)
    for cell, original in zip(code, notebooks.code_cells(notebook), strict=True):
        cell.source = original.source
    # papermill calls every cell completed after a kill or an interrupt, so go by which ones began.
    begun = [cell for cell in code if cell.metadata.get("papermill", {}).get("start_time")]
    if cause or interrupted or len(begun) < len(code):
        first_line = begun[-1].source.partition("\n")[0] if begun else ""
        where = f" in code cell {len(begun)} ({first_line})" if begun else ""
        stopped = f"{chapter.name} stopped{where}"
        if interrupted:
            raise Interrupted(f"{stopped}: it was interrupted")
        raise Refused(f"{stopped}: {cause or 'its kernel was interrupted'}")
    if not ("quick" in (store or {}) and findings.contradicted(executed)):  # publishing tries again
        shutil.rmtree(resume, ignore_errors=True)
    return notebooks.normalised(executed, parameters.get("profile", ""))
