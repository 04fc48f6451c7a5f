from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from tools import notebooks, pages
from tools.options import ROOT, Chapter


def code(source, tag, printed=""):
    outputs = [new_output("stream", text=printed)] if printed else []
    return new_code_cell(source, metadata={"tags": [tag]}, outputs=outputs)


def test_each_cell_is_seen_on_one_page_and_silent_folds_are_joined():
    cells = [
        new_markdown_cell("# Title"),
        code("a", "hide-cell"),
        code("b", "hide-input", "shown"),
        code("c", "hide-cell"),
        code("d", "solution", "answer"),
        new_markdown_cell("## Full results\n\n### Settings", metadata={"tags": ["appendix"]}),
        code("e", "hide-input"),
    ]
    found = pages.pages(Chapter(ROOT / "03_demo.py", ROOT), new_notebook(cells=cells))
    lecture, results = (
        [cell.source for cell in page.cells if "remove-cell" not in notebooks.tags(cell)]
        for page in found.values()
    )
    assert lecture[:3] == ["# Title", "a\n\nb", "c"]
    (fold,) = lecture[3:]
    assert "{dropdown} Solution" in fold and "python\nd\n" in fold and "answer" in fold
    assert results[0].startswith("# Full results of chapter 3") and "\n## Settings" in results[0]
    assert results[1:] == ["e"]
