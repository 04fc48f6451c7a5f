"""The make variables, checked with the standard library alone, so before anything is installed."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class Refused(Exception):
    """A failure that the user can act on, shown without a traceback."""


class Interrupted(Refused):
    """Ctrl-C, or a signal to stop. Unlike a chapter's own failure, it ends the whole command."""


@dataclass(frozen=True)
class Chapter:
    source: Path
    root: Path

    @property
    def name(self) -> str:
        return self.source.stem

    @property
    def number(self) -> int:
        return int(self.name[:2])

    @property
    def published(self) -> Path:
        return self.source.with_suffix(".ipynb")

    @property
    def baseline(self) -> Path:
        return self.root / "tests" / "baseline" / self.published.name

    @property
    def results(self) -> Path:
        return self.root / "book" / "results" / self.name

    def unfinished(self, profile: str) -> Path:
        """The folder of the runs and checkpoints from which an interrupted execution goes on."""
        return self.root / "_build" / "resume" / self.name / profile


@dataclass(frozen=True)
class Options:
    chapters: list[Chapter]
    profile: str = ""  # empty: chosen by the device
    device: str = "auto"
    seed: int = 0
    jobs: int = 0  # 0: chosen by the device and the profile
    scheduler: str = ""  # empty: local processes
    fresh: bool = False  # reuse nothing that is stored or kept
    graphs: bool = True  # replay CUDA graphs
    repository: str = ""  # its address on GitHub, if the pages are to link to it


def all_chapters(root: Path) -> list[Chapter]:
    sources = sorted(root.glob("book/*/[0-9][0-9]_*.py"), key=lambda path: path.name)
    return [Chapter(source, root) for source in sources]


def read(variables: Mapping[str, str], root: Path) -> Options:
    def checked(name: str, pattern: str, expected: str) -> str:
        value = variables.get(name, "").strip()
        if value and not re.fullmatch(pattern, value):
            raise Refused(f"{name} must be {expected}; got {value!r}")
        return value

    known = all_chapters(root)
    chosen = []
    words = f"{variables.get('CHAPTERS', '')} {variables.get('CHAPTER', '')}".replace(",", " ")
    for word in words.split():
        matches = [c for c in known if word == c.name or word.zfill(2) == c.name[:2]]
        if not matches:
            listed = ", ".join(chapter.name for chapter in known)
            raise Refused(f"there is no chapter {word!r}; give a number or one of {listed}")
        chosen += matches
    return Options(
        [chapter for chapter in known if chapter in chosen or not chosen],
        checked("PROFILE", "quick|full|paper", "quick, full or paper"),
        checked("DEVICE", r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N") or "auto",
        int(checked("SEED", r"\d{1,9}", "a whole number below a billion") or 0),
        int(checked("JOBS", r"[1-9]\d*", "a positive whole number") or 0),
        checked("SCHEDULER", r"(tcp|tls)://\S+", "a Dask address such as tcp://host:8786"),
        checked("FRESH", "0|1", "0 or 1") == "1",
        checked("GRAPHS", "0|1", "0 or 1") != "0",
        checked(
            "REPOSITORY", r"https://github\.com/[\w.-]+/[\w.-]+", "https://github.com/OWNER/NAME"
        ).removesuffix(".git"),
    )


if __name__ == "__main__":
    try:
        read(os.environ, ROOT)
    except Refused as error:
        sys.exit(f"error: {error}")
