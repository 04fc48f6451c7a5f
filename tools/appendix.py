"""A chapter's two pages: its lecture, and the full results from the cell tagged ``appendix`` on."""

from typing import Any

from tools import notebooks
from tools.notebooks import Notebook


def split(notebook: Notebook) -> tuple[list[Any], list[Any]]:
    """The cells of the lecture, and those of the appendix."""
    starts = [i for i, cell in enumerate(notebook.cells) if "appendix" in notebooks.tags(cell)]
    start = starts[0] if starts else len(notebook.cells)
    return notebook.cells[:start], notebook.cells[start:]
