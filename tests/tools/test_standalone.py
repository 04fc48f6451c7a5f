import re

import nbformat
import pytest

from tools import notebooks, options, standalone
from tools.options import ROOT, all_chapters
from tools.plain_markdown import Translator

CHAPTERS = all_chapters(ROOT)
REPOSITORY = "https://github.com/OWNER/NAME"


@pytest.fixture(scope="module")
def translate():
    return Translator(ROOT)


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.name)
def test_a_download_needs_nothing_that_plain_jupyter_lacks(chapter, translate):
    notebook = standalone.notebook(chapter, translate)
    nbformat.validate(notebook)
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    myst = r"\{[a-z:]+\}`|(?:```|:::)\{|^\([\w-]+\)=|\$\$ \(|\\(?:E|KL|Var|N|D|wB)(?![A-Za-z])"
    assert re.findall(myst, text, re.M) == []
    assert notebooks.parameters(notebook)["profile"] == "quick"
    assert re.search(r"takes [1-9][\d.]* (s|min|h) of one CPU core", text)
    outputs = [output for cell in notebooks.code_cells(notebook) for output in cell.outputs]
    figures = sum("image/png" in output.get("data", {}) for output in outputs)
    assert figures >= text.count("**Figure ") > 0


@pytest.mark.parametrize(
    ("myst", "plain"),
    [
        ("It is {glue:text}`share`.", "It is 12%."),
        (r"$\E_q \Exp \N$", r"$\mathbb{E}_q \Exp \mathcal{N}$"),
        ("{ref}`this\none <vae>`, {func}`~pbnn_core.fit`", "this\none, `fit`"),
        ("{doc}`../discrete/12_binary_vaes`", "chapter 12"),
        ("{cite:t}`blundell2015`", "[Blundell et al. (2015)](https://arxiv.org/abs/1505.05424)"),
        (
            "````{dropdown} Solution\n```python\nx\n```\n````",
            "<details><summary>Solution</summary>\n\n```python\nx\n```\n\n</details>\n",
        ),
    ],
)
def test_myst_becomes_plain_markdown(translate, myst, plain):
    assert translate(myst, {"share": "12%"}) == plain


def test_the_verdict_on_a_readers_table_is_computed_and_not_quoted(translate):
    cells = standalone.notebook(CHAPTERS[7], translate).cells
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert "glue:text" not in CHAPTERS[7].published.with_suffix(".py").read_text("utf-8")
    assert "its typical error is" in str([cell.get("outputs") for cell in cells])
    assert "*If the target is a class:*\n\nThe *Brier score*" in text


def test_addresses_appear_only_when_the_repository_is_known(translate):
    chapter = CHAPTERS[20]
    installer = standalone.notebook(chapter, translate).cells[2].source
    assert "http" not in installer + standalone.links(chapter, "") and "pyro-ppl" in installer
    installer = standalone.notebook(chapter, translate, REPOSITORY).cells[2].source
    assert f"{REPOSITORY}/raw/notebooks/{standalone.WHEEL}" in installer
    colab = f"https://colab.research.google.com/github/OWNER/NAME/blob/notebooks/{chapter.name}"
    assert colab in standalone.links(chapter, REPOSITORY)
    with pytest.raises(options.Refused, match="REPOSITORY must be"):
        options.read({"REPOSITORY": "OWNER/NAME"}, ROOT)
