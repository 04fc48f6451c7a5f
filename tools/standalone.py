"""A chapter as a notebook that needs nothing but Jupyter, and the wheel that it installs."""

import ast
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nbformat

from pbnn_core.report._outputs import HIDDEN
from tools import machine, notebooks, pages
from tools.notebooks import Notebook
from tools.options import ROOT, Chapter
from tools.plain_markdown import Translator

WHEEL = f"pbnn_core-{metadata.version('pbnn-core')}-py3-none-any.whl"
#: Colab opens only what is on GitHub, so the workflow pushes the notebooks and the wheel here.
BRANCH = "notebooks"
#: Modules that some chapters need and the package does not, and their names for pip.
_RIVALS = {"pyro": "pyro-ppl", "transformers": "transformers"}
#: A text with one of these tags is for one kind of target. A reader's own table may have either.
_TASKS = {"regression": "a number", "classification": "a class"}

_HOW = """**To run this notebook**, you need Python 3.11 or later and the package `pbnn_core`.
{where} The next cell installs it, with PyTorch, if it is missing.

The notebook starts with `profile = "quick"`, which runs every cell at a tiny size, too small to \
support a conclusion. The saved outputs and the numbers in the text are those of \
`profile = "full"`, which takes {cost} of one CPU core{downloads}."""
_BESIDE = (
    f"It is not on PyPI: download `{WHEEL}` from the book's page “Run it yourself”, and put it in "
    "this notebook's folder."
)


def build_wheel(folder: Path) -> None:
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", str(folder)]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)


def _installer(published: Notebook, repository: str) -> str:
    imported = {
        name.partition(".")[0]
        for cell in notebooks.code_cells(published)
        for node in ast.walk(ast.parse(cell.source))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in [getattr(node, "module", None) or node.names[0].name]
    }
    needs = {"pbnn_core": f"{repository}/raw/{BRANCH}/{WHEEL}" if repository else f"./{WHEEL}"}
    needs |= {module: name for module, name in _RIVALS.items() if module in imported}
    return "from importlib.util import find_spec\n" + "".join(
        f'\nif not find_spec("{module}"):\n    %pip install --quiet {target}'
        for module, target in needs.items()
    )


def _visible(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    for output in outputs:
        if "data" in output:
            output.data = {
                "image/png" if kind == notebooks.GLUED_IMAGE else kind: content
                for kind, content in output.data.items()
                if kind == notebooks.GLUED_IMAGE or not kind.startswith(HIDDEN)
            }
            output.metadata = {}
    return [output for output in outputs if output.get("data", True)]


def notebook(chapter: Chapter, translate: Translator, repository: str = "") -> Notebook:
    """From the published one, whose outputs it keeps until it is run."""
    result = notebooks.read(chapter.published)
    numbers = {
        name: ast.literal_eval(text)
        for name, text in notebooks.glued(result, "").items()
        if text.startswith(("'", '"'))
    }
    downloads = notebooks.parameters(result).get("downloads", [])
    how = _HOW.format(
        where=f"Its source is at <{repository}>." if repository else _BESIDE,
        cost=machine.duration(machine.published_seconds(chapter)),
        downloads=f", and may download these data sets: {', '.join(downloads)}" * bool(downloads),
    )
    installer = _installer(result, repository)
    result.cells = [
        cell
        for cell in result.cells
        if "remove-cell" not in notebooks.tags(cell) or _TASKS.keys() & notebooks.tags(cell)
    ]
    for cell in result.cells:
        if cell.cell_type == "markdown":
            if "remove-cell" in notebooks.tags(cell):  # the book gives its figure no number
                cell.source = re.sub(r"(?m)^:name: .*\n", "", cell.source)
            for task in _TASKS.keys() & notebooks.tags(cell):
                cell.source = f"*If the target is {_TASKS[task]}:*\n\n{cell.source}"
            cell.source = translate(cell.source.replace("<!-- wheel -->", f"`{WHEEL}`"), numbers)
            if "solution" in notebooks.tags(cell):
                cell.source = f"<details><summary>Solution</summary>\n\n{cell.source}\n</details>"
            continue
        cell.outputs = _visible(cell.outputs)
        if "parameters" in notebooks.tags(cell):
            cell.source = cell.source.replace('"full"', '"quick"  # or "full"')
        elif {"hide-cell", "hide-input", "solution"} & set(notebooks.tags(cell)):
            cell.metadata["jupyter"] = {"source_hidden": True}
    result.cells[1:1] = [
        nbformat.v4.new_markdown_cell(how, id="how-to-run"),
        nbformat.v4.new_code_cell(installer, id="install"),
    ]
    result.metadata = {"kernelspec": notebooks.KERNEL, "language_info": {"name": "python"}}
    return result


def links(chapter: Chapter, repository: str) -> str:
    """The line under a chapter's title, as MyST."""
    path = chapter.published.relative_to(chapter.root)
    up = "../" * len(path.parent.parts)
    has_appendix = bool(pages.split(notebooks.source(chapter))[1])
    found = [
        f'<a href="{up}_sources/{path}" download>Download this chapter as a notebook</a>',
        f"[What you need to run it]({up}book/run.md)" * (chapter.root / "book/run.md").is_file(),
        f"{{doc}}`Full results <{pages.results_path(chapter).stem}>`" * has_appendix,
    ]
    if repository:
        colab = repository.replace("github.com", "colab.research.google.com/github")
        found += [
            f"[Open in Colab]({colab}/blob/{BRANCH}/{path.name})",
            f"[Source]({repository}/blob/main/{path.with_suffix('.py')})",
        ]
    return f":::{{div}} chapter-links\n{' · '.join(filter(None, found))}\n:::"
