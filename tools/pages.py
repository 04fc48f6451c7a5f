"""A chapter's two pages: its lecture, and its full results, from the ``appendix`` cell on."""

import copy
import itertools
import re
from pathlib import Path
from typing import Any

import nbformat

from tools import notebooks
from tools.notebooks import Notebook
from tools.options import Chapter

_FOLDED = {"hide-cell", "hide-input"}
_APART = {"solution", "remove-cell"}


def split(notebook: Notebook) -> tuple[list[Any], list[Any]]:
    """The cells of the lecture, and those of the appendix."""
    starts = [i for i, cell in enumerate(notebook.cells) if "appendix" in notebooks.tags(cell)]
    start = starts[0] if starts else len(notebook.cells)
    return notebook.cells[:start], notebook.cells[start:]


def title(notebook: Notebook) -> str:
    return str(re.findall(r"^# (.*)", notebook.cells[0].source, re.M)[0])


def results_path(chapter: Chapter) -> Path:
    """Beside the chapter, so that relative links hold on both pages."""
    return chapter.published.with_stem(f"{chapter.name}_results")


def pages(chapter: Chapter, notebook: Notebook) -> dict[Path, Notebook]:
    """Each page also holds the other's outputs, unseen, so that it can quote what they glue."""
    lecture, appendix = map(_with_folds_joined, split(notebook))
    found = {chapter.published: _with_solutions_folded(lecture) + _unseen(appendix)}
    if appendix:
        for cell in (cell for cell in appendix if cell.cell_type == "markdown"):
            cell.source = re.sub(r"(?m)^#(#+ )", r"\1", cell.source)  # a level up
        heading = (
            f"# Full results of chapter {chapter.number}\n\nThese are the settings, tables and "
            f"side experiments behind {{doc}}`{chapter.name}`, whose notebook computes them."
        )
        appendix[0].source = appendix[0].source.replace("# Full results", heading, 1)
        found[results_path(chapter)] = appendix + _unseen(lecture)
    return {
        path: nbformat.v4.new_notebook(cells=cells, metadata=notebook.metadata)
        for path, cells in found.items()
    }


def _unseen(cells: list[Any]) -> list[Any]:
    code = [copy.deepcopy(cell) for cell in cells if cell.cell_type == "code"]
    for cell in code:
        cell.metadata["tags"] = ["remove-cell"]
    return code


def _with_folds_joined(cells: list[Any]) -> list[Any]:
    """Folded code that shows nothing goes into the fold that follows it."""

    def is_folded(cell: Any) -> bool:
        tags = set(notebooks.tags(cell))
        return cell.cell_type == "code" and bool(tags & _FOLDED) and not tags & _APART

    joined: list[Any] = []
    for cell in cells:
        follows_fold = joined and is_folded(cell) and is_folded(joined[-1])
        if follows_fold and all(map(notebooks.name_of, joined[-1].outputs)):
            earlier = joined.pop()
            cell.source = f"{earlier.source}\n\n{cell.source}"
            cell.outputs = earlier.outputs + cell.outputs
        joined.append(cell)
    return joined


def _with_solutions_folded(cells: list[Any]) -> list[Any]:
    """Neighbouring cells tagged ``solution`` go into one fold, with what their code printed."""
    folded: list[Any] = []
    for is_solution, group in itertools.groupby(cells, lambda c: "solution" in notebooks.tags(c)):
        run = list(group)
        if is_solution:
            body = "\n\n".join(map(_as_markdown, run))
            fold = f"`````{{dropdown}} Solution\n:class-container: solution\n\n{body}\n`````"
            run = [nbformat.v4.new_markdown_cell(fold), *_unseen(run)]
        folded += run
    return folded


def _as_markdown(cell: Any) -> str:
    if cell.cell_type == "markdown":
        return str(cell.source)
    parts = [f"```python\n{cell.source}\n```"]
    for output in cell.outputs:
        data = output.get("data", {})
        if "text/html" in data:
            parts.append(f"```{{raw}} html\n{data['text/html']}\n```")
        elif text := output.get("text") or data.get("text/plain"):
            parts.append(f"```{{code-block}} text\n:class: output stream\n\n{text.rstrip()}\n```")
    return "\n\n".join(parts)
