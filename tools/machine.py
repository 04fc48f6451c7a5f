"""Where chapters run, with how many workers, and how long that should take."""

import re
from collections.abc import Sequence

import joblib
import torch

from pbnn_core.runs import _workers
from pbnn_core.runs._profile import device_named
from tools import notebooks, store
from tools.options import Chapter, Options, Refused

_MAX_CHAPTERS_AT_ONCE = 4  # each takes up to a gigabyte
_MAX_JOBS_PER_GPU = 8
_GPU_BYTES_PER_JOB = 2 * 2**30  # a process's CUDA context, and the book's largest model


def device(options: Options) -> str:
    try:
        return str(device_named(options.device))
    except ValueError as error:
        raise Refused(error) from None


def check_scheduler(options: Options) -> None:
    if options.scheduler:
        try:
            _workers.connect(options.scheduler).close()
        except (ConnectionError, ImportError) as error:
            raise Refused(error) from None


def jobs(options: Options, profile: str, device: str) -> int:
    """The book's networks are too small to fill a GPU, so several runs share one."""
    if options.jobs or profile == "quick":
        return options.jobs or 1
    if device == "cpu":
        return int(joblib.cpu_count())
    free, _ = torch.cuda.mem_get_info(torch.device(device).index)
    return max(1, min(int(joblib.cpu_count()), _MAX_JOBS_PER_GPU, free // _GPU_BYTES_PER_JOB - 1))


def chapters_at_once(options: Options, profile: str, device: str) -> int:
    """A quick chapter's sweeps are too small to share out, so whole chapters use the cores."""
    if options.jobs or (profile, device) != ("quick", "cpu"):
        return 1
    return min(int(joblib.cpu_count()), len(options.chapters), _MAX_CHAPTERS_AT_ONCE)


def published_seconds(chapter: Chapter) -> int:
    """From the page's provenance note, which a chapter without stored results gives in parts."""
    if not chapter.published.is_file():
        return 0
    outputs = notebooks.code_cells(notebooks.read(chapter.published))[-1].outputs
    note = "".join(output.get("text", "") for output in outputs)
    return sum(map(int, re.findall(r"(?:computing time:|elapsed:|earlier, in) (\d+) s", note)))


def long_run_seconds(chapter: Chapter) -> float:
    """The part of the published time that the ``full`` profile does not repeat."""
    names = notebooks.long_runs(notebooks.source(chapter))
    found = (store.read(chapter.results / f"{name}.json") for name in names)
    return float(sum(stored[0]["seconds"] for stored in found if stored))


def expected_time(chapters: Sequence[Chapter], profile: str, device: str, jobs: int) -> str:
    seconds = sum(max(0, published_seconds(c) - long_run_seconds(c)) for c in chapters)
    work = f"{duration(seconds)} of one CPU core"
    if profile == "paper":
        return (
            f"Expected time: days or more. The paper profile has never been timed; the full one "
            f"took {work}, and some of these runs are hundreds of times as long."
        )
    if device != "cpu":
        return (
            f"Expected time: unknown on a GPU, where the book has never been timed. The published "
            f"runs took {work}; {jobs} runs will share the GPU."
        )
    return (
        f"Expected time: about {duration(seconds / jobs)}, if all {jobs} workers stay busy. "
        f"The published runs took {work}."
    )


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
