"""Each chapter, up to its appendix, is one lecture. Nothing is trained."""

import re

import pytest

from tools import notebooks, pages
from tools.options import ROOT, all_chapters

each_chapter = pytest.mark.parametrize("chapter", all_chapters(ROOT), ids=lambda c: c.name)


def shown(chapter):
    """The cells of the published page."""
    cells = pages.split(notebooks.read(chapter.published))[0]
    return [cell for cell in cells if "remove-cell" not in notebooks.tags(cell)]


def words(cells):
    """With captions and solutions, but not displayed formulas, alt texts or code."""
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    text = re.sub(r"(?s)\$\$.*?\$\$|```python.*?```", "", text)
    text = re.sub(r"(?m)^(:\w+:|```|\(.*\)=).*", "", re.sub(r"\$.*?\$", "x", text))
    return len([word for word in text.split() if re.search(r"\w", word)])


def figures_and_tables(cells):
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    outputs = [o for cell in cells for o in cell.get("outputs", [])]
    outputs = [o for o in outputs if not notebooks.name_of(o).startswith("claim: ")]
    computed = sum("<table" in o.get("data", {}).get("text/html", "") for o in outputs)
    return text.count("{glue:figure}"), computed + len(re.findall(r"(?m)^\| *:?---", text))


@each_chapter
def test_a_chapter_is_short(chapter):
    assert words(shown(chapter)) <= 3100


@each_chapter
def test_a_chapter_has_more_figures_than_tables(chapter):
    figures, tables = figures_and_tables(shown(chapter))
    assert figures > tables


@each_chapter
def test_the_code_that_is_shown_shows_something(chapter):
    code = [cell for cell in shown(chapter) if cell.cell_type == "code"]
    folded = {"hide-cell", "hide-input", "remove-input"}
    code = [cell for cell in code if not folded & set(notebooks.tags(cell))]
    assert code
    for cell in code:
        visible = [o for o in cell.outputs if not notebooks.name_of(o)]
        assert visible or "glue_figure" in cell.source, cell.source


@each_chapter
def test_an_exercise_has_a_solution_that_ran(chapter):
    assert any("solution" in notebooks.tags(c) and c.outputs for c in shown(chapter))
