"""Working through chapters: a failure holds up no other, and what is finished is not done twice."""

import hashlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path

import joblib

from pbnn_core import datasets
from pbnn_core._files import check_writable
from pbnn_core.runs._fingerprint import package_hash
from tools import machine, notebooks
from tools.notebooks import Notebook
from tools.options import Chapter, Interrupted, Options, Refused

_LOAD_TIMEOUT = 30  # seconds to wait for data on disk, so that the chapters keep their order


class FinishedChapters:
    """The chapters that a command has executed, kept on disk until it has wholly succeeded."""

    def __init__(self, command: str, options: Options, profile: str, device: str) -> None:
        self.command, self._chapters = command, options.chapters
        self._settings = profile, device, options.seed, options.fresh, package_hash()
        self.profile, self.device = profile, device

    def _path(self, chapter: Chapter) -> Path:
        code = [cell.source for cell in notebooks.code_cells(notebooks.source(chapter))]
        key = hashlib.sha256(ascii((code, self._settings)).encode()).hexdigest()[:16]
        return self._folder(chapter) / f"{key}.ipynb"

    def _folder(self, chapter: Chapter) -> Path:
        return chapter.root / "_build" / "finished" / self.command / self.profile / chapter.name

    def get(self, chapter: Chapter) -> Notebook | None:
        """With the source's present text, which may have been edited since."""
        path = self._path(chapter)
        try:
            return (
                notebooks.with_new_text(chapter, notebooks.read(path)) if path.is_file() else None
            )
        except ValueError:
            print(f"{path} is damaged; its chapter runs again", file=sys.stderr)
            return None

    def run(self, chapter: Chapter, work: Callable[[Chapter], Notebook]) -> Notebook:
        path = self._path(chapter)  # first, as the source may be edited during the work
        check_writable(path.parent)
        notebook = work(chapter)
        notebooks.write(notebook, path)
        return notebook

    def clear(self) -> None:
        for chapter in self._chapters:
            shutil.rmtree(self._folder(chapter), ignore_errors=True)


def run_chapters(
    options: Options, finished: FinishedChapters, work: Callable[[Chapter], Notebook]
) -> tuple[dict[Chapter, Notebook], dict[Chapter, str]]:
    """The executed chapters, and the causes of the others' failure."""
    machine.check_scheduler(options)
    done, failed, wanted = {}, {}, {}
    for chapter in options.chapters:
        try:
            if notebook := finished.get(chapter):
                done[chapter] = notebook
                print(f"{chapter.name} is kept from an unfinished run of this command.")
            else:
                names = notebooks.parameters(notebooks.source(chapter)).get("downloads", [])
                wanted[chapter] = names if finished.profile != "quick" else []
        except (Refused, SyntaxError) as error:
            failed[chapter] = f"{chapter.name} cannot be read: {error}"
    if wanted and finished.profile != "quick":
        jobs = machine.jobs(options, finished.profile, finished.device)
        print(machine.expected_time(list(wanted), finished.profile, finished.device, jobs))
        if finished.command == "publish" and not options.fresh:
            print("Stored results that are up to date take none of that time.")

    def attempt(
        position: int, chapter: Chapter, load_errors: list[BaseException]
    ) -> tuple[Chapter, Notebook | str]:
        """The executed chapter, or the cause of its failure."""
        print(f"[{position}/{len(wanted)}] {chapter.name} ({finished.profile})", flush=True)
        began = time.monotonic()
        try:
            if load_errors:
                raise Refused(f"{chapter.name} needs data: {load_errors[0]}")
            notebook = finished.run(chapter, work)
        except Interrupted:
            raise
        except Refused as error:
            print(error, file=sys.stderr, flush=True)
            return chapter, str(error)
        print(f"      {chapter.name} took {machine.duration(time.monotonic() - began)}", flush=True)
        return chapter, notebook

    at_once = machine.chapters_at_once(options, finished.profile, finished.device)
    ready = enumerate(_as_data_arrive(wanted), start=1)
    attempts = (joblib.delayed(attempt)(position, *each) for position, each in ready)
    for chapter, outcome in joblib.Parallel(at_once, batch_size=1)(attempts):
        (failed if isinstance(outcome, str) else done)[chapter] = outcome
    return done, failed


def raise_if_failed(failed: dict[Chapter, str], consequence: str) -> None:
    if failed:
        causes = "".join("\n  " + cause.partition("\n")[0] for cause in failed.values())
        count = "1 chapter" if len(failed) == 1 else f"{len(failed)} chapters"
        raise Refused(f"{count} failed. {consequence} The same command tries again.{causes}")


def _as_data_arrive(
    wanted: dict[Chapter, Sequence[str]],
) -> Iterator[tuple[Chapter, list[BaseException]]]:
    """Each chapter in turn, but one whose data are still downloading lets later ones go first."""
    loading = {name: _load_in_background(name) for name in set().union(*wanted.values())}
    futures.wait(loading.values(), timeout=_LOAD_TIMEOUT)
    waiting = {chapter: [loading[name] for name in names] for chapter, names in wanted.items()}
    while waiting:
        pending = [load for load in loading.values() if not load.done()]
        ready = [c for c, loads in waiting.items() if not any(load in pending for load in loads)]
        if ready:
            yield ready[0], [e for load in waiting.pop(ready[0]) if (e := load.exception())]
        else:
            futures.wait(pending, return_when=futures.FIRST_COMPLETED)


def _load_in_background(name: str) -> futures.Future[None]:
    future: futures.Future[None] = futures.Future()

    def load() -> None:
        try:
            datasets.load(name)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=load, daemon=True).start()  # an executor's would outlive Ctrl-C
    return future
