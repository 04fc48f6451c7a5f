"""The state of a long loop, kept in a file so that a killed run can go on from it."""

import io
import itertools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from pbnn_core._files import check_writable, write_atomically
from pbnn_core._stopwatch import Stopwatch

VERSION = 3
SECONDS = 60.0  # between saves


class _Run:
    """The checkpoints of one run of a sweep, and the computing time that is in them."""

    def __init__(self, folder: Path | None) -> None:
        self.slots = (folder / f"{i}.pt" for i in itertools.count()) if folder else None
        self._file, self._stopwatch, self._earlier = folder and folder / "seconds", Stopwatch(), 0.0
        if self._file:
            with suppress(OSError, ValueError):
                self._earlier = float(self._file.read_bytes())

    def seconds(self) -> float:
        return self._earlier + self._stopwatch()

    def save_seconds(self) -> None:
        if self._file:
            write_atomically(self._file, str(self.seconds()))


_run: ContextVar[_Run | None] = ContextVar("run", default=None)


@contextmanager
def kept_in(folder: Path | None) -> Iterator[Callable[[], float]]:
    """Inside the block, each loop that names no file takes the next one in ``folder``.

    It gives a function for the computing time so far, with that of the attempts it goes on from.
    """
    run = _Run(folder)
    token = _run.set(run)
    try:
        yield run.seconds
    finally:
        _run.reset(token)


def read(path: Path) -> dict[str, Any] | None:
    content = io.BytesIO(path.read_bytes())
    try:
        saved = torch.load(content, map_location="cpu", weights_only=True)
    except Exception:  # what torch raises depends on where the file breaks off
        return None
    return saved if isinstance(saved, dict) and "checkpoint_version" in saved else None


class Checkpoint:
    """``job`` describes the loop; a file from another job is refused. It is called only if a
    file is read or written. Without a ``path``, a run of a sweep supplies one if ``in_sweeps``."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        job: Callable[[], dict[str, Any]],
        *,
        in_sweeps: bool = True,
    ) -> None:
        self._run = _run.get()
        slots = self._run.slots if self._run and in_sweeps else None
        self._named, self._job, self._saved_at = path is not None, job, time.monotonic()
        self._path = Path(path) if path is not None else slots and next(slots)
        if self._named and self._path and not self._path.exists():  # fail now, not in a minute
            check_writable(self._path.parent)

    def load(self) -> dict[str, Any] | None:
        if not self._path or not self._path.exists():
            return None
        if (saved := read(self._path)) is None:
            problem = f"{self._path} is not a checkpoint, or it is damaged"
            if self._named:
                raise ValueError(f"{problem}; delete it, or name another file")
            warnings.warn(f"{problem}; its loop starts afresh", stacklevel=3)
            return None
        if saved["checkpoint_version"] > VERSION:
            raise ValueError(
                f"{self._path} is a checkpoint of version {saved['checkpoint_version']}, and this "
                f"release reads up to {VERSION}; upgrade pbnn_core"
            )
        # Version 1 records less of a job. None stands for what could not be told.
        now, then = self._job(), saved["job"]
        known = [k for k in now.keys() & then.keys() if None not in (now[k], then[k])]
        if other := [k for k in known if now[k] != then[k]] or list(then.keys() - now.keys()):
            raise self.refusal(sorted(other))
        return dict(saved["state"])

    def refusal(self, differences: list[str]) -> ValueError:
        return ValueError(
            f"{self._path} is the checkpoint of a run with other {', '.join(differences)}; "
            "delete it, or name another file"
        )

    def save_if_due(self, state: Callable[[], dict[str, Any]]) -> None:
        if self._path and time.monotonic() - self._saved_at >= SECONDS:
            self._save(self._path, state())

    def finish(self, state: Callable[[], dict[str, Any]] | None) -> None:
        """A named file goes. One in a sweep's folder stays, as the rest of its run may yet fail."""
        if self._path and self._path.exists():
            if self._named:
                self._path.unlink()
            elif state:
                self._save(self._path, state())

    def _save(self, path: Path, state: dict[str, Any]) -> None:
        content = io.BytesIO()
        torch.save({"checkpoint_version": VERSION, "job": self._job(), "state": state}, content)
        try:
            write_atomically(path, content.getvalue())
            if self._run:
                self._run.save_seconds()
        except OSError as error:  # the training is worth more than its checkpoint
            warnings.warn(f"no checkpoint was saved: {error}", stacklevel=4)
        self._saved_at = time.monotonic()
