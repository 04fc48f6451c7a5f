"""Building the site from a staged copy of the book, so that the work tree stays clean."""

import base64
import copy
import json
import posixpath
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from pbnn_core._files import write_atomically
from tools import explorable, ledger, notebooks, pages, results, standalone
from tools.notebooks import Notebook
from tools.options import ROOT, Chapter, Refused, all_chapters
from tools.plain_markdown import Translator

HTML = ROOT / "_build" / "html"
#: The README and the front page show the glued figure named "headline" from this file.
HEADLINE = Path("book/_static/headline.png")
#: The chapters' pages of full results are listed under this one.
RESULTS = "book/reference/results"
_REDIRECT = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>This page has moved</title>
<script>location.replace("{target}" + location.hash)</script>
<noscript><meta http-equiv="refresh" content="0; url={target}"></noscript>
<a href="{target}">This page has moved.</a></html>
"""


def headline(notebook: Notebook) -> bytes | None:
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if notebooks.name_of(output) == "headline":
                return base64.b64decode(output.data[notebooks.GLUED_IMAGE])
    return None


def _findings(root: Path) -> str:
    """The README's main findings, whose figures a test compares with the chapters'."""
    readme = (root / "README.md").read_text(encoding="utf-8")
    return re.split(r"^## ", readme.partition("## Main findings\n")[2], flags=re.M)[0].replace(
        "](book/", "]("
    )


def _wheel_link(stage: Path, page: Path) -> str:
    if not (stage / "book" / "_static" / standalone.WHEEL).is_file():
        standalone.build_wheel(stage / "book" / "_static")
    up = "../" * len(page.parent.relative_to(stage).parts)
    return f'<a href="{up}_static/{standalone.WHEEL}" download>{standalone.WHEEL}</a>'


def _speeds(root: Path) -> str:
    """The benchmarks' headlines, from the worst loss to the best win."""
    files = (root / "book" / "reference" / "measured").glob("*.json")
    rows = sorted((row for f in files for row in json.loads(f.read_bytes())), key=lambda r: r[::-1])
    return ledger.markdown_table(
        ["Task", "Best peer", "Our speed over the peer's"],
        (
            [task, peer, f"{ratio:.2f}, **slower**" if ratio < 1 else f"{ratio:.1f}"]
            for task, peer, ratio in rows
        ),
    )


def _stage_pages(
    root: Path, stage: Path, chapters: Mapping[Chapter, Notebook], address: str
) -> None:
    parts: dict[str, Callable[[Path], str]] = {
        "findings": lambda page: _findings(root),
        "all claims": lambda page: ledger.summary(chapters),
        "ledger": lambda page: ledger.details(chapters),
        "stored results": lambda page: results.page(all_chapters(root)),
        "speeds": lambda page: _speeds(root),
        "wheel": lambda page: _wheel_link(stage, page),
        "repository": lambda page: f"The code is at <{address}>." if address else "",
    }

    def filled(text: str, page: Path) -> str:
        return re.sub(f"<!-- ({'|'.join(parts)}) -->", lambda found: parts[found[1]](page), text)

    for path in stage.glob("book/**/*.md"):
        path.write_text(filled(path.read_text(encoding="utf-8"), path), encoding="utf-8")
    toc = yaml.safe_load((root / "_toc.yml").read_text(encoding="utf-8"))
    for chapter, original in chapters.items():
        notebook = notebooks.under_title(
            copy.deepcopy(original), standalone.links(chapter, address)
        )
        if (root / "book" / "reference" / "ledger.md").is_file():
            notebook = ledger.with_links(chapter, notebook)
        for path, page in pages.pages(chapter, notebook).items():
            name = path.relative_to(root)
            for cell in page.cells:
                cell.source = filled(cell.source, stage / name)
            notebooks.write(page, stage / name)
            if path != chapter.published:
                _entry(toc, RESULTS).setdefault("sections", []).append({"file": str(name)})
    (stage / "_toc.yml").write_text(yaml.safe_dump(toc), encoding="utf-8")


def _entry(toc: dict[str, Any], file: str) -> dict[str, Any]:
    return next(each for part in toc["parts"] for each in part["chapters"] if each["file"] == file)


def moved(root: Path) -> dict[str, str]:
    """The present address of each page that has had another."""
    path = root / "_moved.yml"
    return dict(yaml.safe_load(path.read_text(encoding="utf-8"))) if path.is_file() else {}


def _write_redirects(root: Path, built: Path) -> None:
    for old, new in moved(root).items():
        target = posixpath.relpath(f"{new}.html", posixpath.dirname(old))
        write_atomically(built / f"{old}.html", _REDIRECT.format(target=target))


def _stage_config(root: Path, stage: Path, banner: str, repository: str) -> None:
    config = yaml.safe_load((root / "_config.yml").read_text(encoding="utf-8"))
    sphinx = config.setdefault("sphinx", {})
    sphinx["local_extensions"] = {"sphinx_extension": "."}
    theme = sphinx.setdefault("config", {}).setdefault("html_theme_options", {})
    theme["announcement"] = banner
    if repository:
        theme |= {"repository_url": repository, "use_repository_button": True}
    (stage / "_config.yml").write_text(yaml.safe_dump(config), encoding="utf-8")
    shutil.copy(ROOT / "tools" / "sphinx_extension.py", stage)


def build(
    root: Path,
    fresh: Mapping[Chapter, Notebook],
    target: Path,
    banner: str = "",
    repository: str = "",
) -> None:
    """``fresh`` replaces those chapters' published outputs. ``target`` changes only on success."""
    published = [chapter for chapter in all_chapters(root) if chapter.published.is_file()]
    chapters = {chapter: notebooks.read(chapter.published) for chapter in published} | dict(fresh)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="stage-", dir=target.parent) as folder:
        stage = Path(folder).resolve()
        shutil.copytree(root / "book", stage / "book", ignore=shutil.ignore_patterns("*.py", ".*"))
        _stage_config(root, stage, banner, repository)
        _stage_pages(root, stage, chapters, repository)
        explorable.write_script(stage)
        # At Python's usual threshold, Sphinx spends over a third of its time looking for garbage.
        program = (
            "import gc; gc.set_threshold(200_000); import jupyter_book.cli.main as m; m.main()"
        )
        command = [sys.executable, "-c", program, "build", ".", "--all", "-W", "-n", "--keep-going"]
        result = subprocess.run([*command, "-q"], cwd=stage, capture_output=True, text=True)
        built = stage / "_build" / "html"
        if result.returncode or not (built / "book" / "index.html").is_file():
            log = (result.stdout + result.stderr).partition("Traceback")[0].replace(f"{stage}/", "")
            raise Refused(f"the site did not build:\n{log or result.stderr}")
        translate = Translator(root)
        for chapter in published:  # what the pages' download buttons give
            download = standalone.notebook(chapter, translate, repository)
            for page in (chapter.published, pages.results_path(chapter)):
                if (path := built / "_sources" / page.relative_to(root)).is_file():
                    notebooks.write(download, path)
        _write_redirects(root, built)
        if target.exists():
            target.rename(stage / "replaced")
        built.rename(target)
