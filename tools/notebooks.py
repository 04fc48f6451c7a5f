"""A chapter's three forms (source, published pair, nbval baseline), and whether they agree."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

import jupytext
import nbformat

from pbnn_core._files import write_atomically
from pbnn_core.report._outputs import HIDDEN
from tools.options import Chapter, Refused

Notebook = Any
KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}
GLUED_IMAGE = HIDDEN + "image/png"
INJECTED = "injected-parameters"


def tags(cell: Any) -> list[str]:
    return list(cell.metadata.get("tags", []))


def read(path: Path) -> Notebook:
    return nbformat.read(path, as_version=4)


def write(notebook: Notebook, path: Path) -> None:
    write_atomically(path, nbformat.writes(notebook) + "\n")


def source(chapter: Chapter) -> Notebook:
    notebook = jupytext.read(chapter.source, fmt="py:percent")
    notebook.metadata = nbformat.from_dict({"kernelspec": KERNEL})
    if sum("parameters" in tags(cell) for cell in notebook.cells) != 1:
        raise Refused(f"{chapter.source.name} must have exactly one cell tagged 'parameters'")
    return notebook


def parameters(notebook: Notebook) -> dict[str, Any]:
    values: dict[str, Any] = {}
    exec(next(c.source for c in notebook.cells if "parameters" in tags(c)), {}, values)
    return values


def long_runs(notebook: Notebook) -> list[str]:
    """The names of the sweeps that only the ``paper`` profile and publishing compute."""
    return list(parameters(notebook).get("long_runs", []))


def code_cells(notebook: Notebook) -> list[Any]:
    return [c for c in notebook.cells if c.cell_type == "code" and INJECTED not in tags(c)]


def _stamp(notebook: Notebook, profile: str) -> dict[str, str]:
    code = "\0".join(cell.source for cell in code_cells(notebook))
    return {"profile": profile, "code": hashlib.sha256(code.encode()).hexdigest()[:16]}


def name_of(output: Any) -> str:
    """The name under which an output was glued, if it was."""
    return str(output.get("metadata", {}).get("scrapbook", {}).get("name", ""))


def glued(notebook: Notebook, prefix: str) -> dict[str, str]:
    """The hidden text outputs whose names start with ``prefix``, by the rest of their names."""
    found: dict[str, str] = {}
    for output in (output for cell in code_cells(notebook) for output in cell.outputs):
        if (name := name_of(output)) and name.startswith(prefix):
            if name.removeprefix(prefix) in found:
                raise Refused(f"a chapter has two outputs named {name!r}")
            found[name.removeprefix(prefix)] = output.data[HIDDEN + "text/plain"]
    return found


def _outputs_hash(baseline: Notebook) -> str:
    outputs = [cell.outputs for cell in code_cells(baseline)]
    return hashlib.sha256(json.dumps(outputs, sort_keys=True).encode()).hexdigest()[:16]


def _numbered(notebook: Notebook) -> Notebook:
    count = 0
    for position, cell in enumerate(notebook.cells):
        cell.id = f"cell-{position}"
        cell.metadata = nbformat.from_dict({"tags": tags(cell)} if tags(cell) else {})
        if cell.cell_type == "code" and cell.execution_count is not None:
            cell.execution_count = count = count + 1
            for output in cell.outputs:
                if "execution_count" in output:
                    output.execution_count = count
    notebook.nbformat_minor = 5
    return notebook


def normalised(executed: Notebook, profile: str) -> Notebook:
    """Without what varies between runs, and without stderr, where the progress bars are."""
    notebook = copy.deepcopy(executed)
    for cell in code_cells(notebook):
        outputs: list[Any] = []
        for output in cell.outputs:
            if GLUED_IMAGE in output.get("data", {}):  # the page shows it with its caption
                output.data.pop("image/png")
            if output.get("name") == "stdout" and outputs and outputs[-1].get("name") == "stdout":
                outputs[-1].text += output.text
            elif output.get("name") != "stderr":
                outputs.append(output)
        cell.outputs = outputs
    metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    notebook.metadata = nbformat.from_dict(metadata | {"pbnn": _stamp(notebook, profile)})
    return _numbered(notebook)


def as_published(notebook: Notebook, baseline: Notebook) -> Notebook:
    """It records the baseline of the same code, and is out of date once that one changes."""
    notebook.cells = [cell for cell in notebook.cells if INJECTED not in tags(cell)]
    notebook.metadata["pbnn_baseline"] = _outputs_hash(baseline)
    return _numbered(notebook)


def as_baseline(notebook: Notebook) -> Notebook:
    """Code only. The injected cell stays: it is what makes nbval replay ``quick``."""
    notebook.cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in notebook.cells:
        if "nbval-ignore-output" in tags(cell):
            cell.outputs = []
        for output in cell.outputs:
            for kind in {GLUED_IMAGE, "image/png"} & output.get("data", {}).keys():
                output.data[kind] = ""
    return _numbered(notebook)


def as_page(notebook: Notebook, profile: str, seed: int) -> Notebook:
    """A reader's own run, marked as one. ``quick`` pages lose the text that states findings."""
    notice = f"This page is from a `{profile}` run with seed {seed}."
    if profile == "quick":
        notice += (
            " Its experiments are tiny, so their numbers and figures support no conclusion and the"
            " findings are left out. `make html` shows the published results."
        )
        notebook.cells = [cell for cell in notebook.cells if "finding" not in tags(cell)]
    if profile == "full" and (names := long_runs(notebook)):
        notice += (
            f" It shows the stored results of these long experiments, and did not repeat them: "
            f"{', '.join(names)}. `PROFILE=paper` does."
        )
    return with_notice(notebook, "warning" if profile == "quick" else "note", notice)


def with_notice(notebook: Notebook, kind: str, notice: str) -> Notebook:
    """An admonition under the page's title."""
    return under_title(notebook, f"```{{{kind}}}\n{notice}\n```")


def under_title(notebook: Notebook, text: str) -> Notebook:
    heading, _, rest = notebook.cells[0].source.partition("\n\n")
    notebook.cells[0].source = f"{heading}\n\n{text}\n\n{rest}"
    return _numbered(notebook)


def with_new_text(chapter: Chapter, executed: Notebook) -> Notebook:
    """The source's text and tags around the outputs of ``executed``, whose code must be equal."""
    notebook = source(chapter)
    if [c.source for c in code_cells(notebook)] != [c.source for c in code_cells(executed)]:
        raise Refused(f"the code of {chapter.name} changed; run `make publish` for it")
    for new, old in zip(code_cells(notebook), code_cells(executed), strict=True):
        new.outputs, new.execution_count = old.outputs, old.execution_count
    notebook.metadata = executed.metadata
    return _numbered(notebook)


def problems(chapter: Chapter) -> list[str]:
    """Every way in which the committed notebooks differ from the source. It executes nothing."""

    def content(cells: list[Any]) -> list[tuple[str, str, list[str]]]:
        return [(cell.cell_type, cell.source, tags(cell)) for cell in cells]

    wanted, found = source(chapter), []
    for path, profile, target in (
        (chapter.published, "full", "publish"),
        (chapter.baseline, "quick", "baseline"),
    ):
        remedy = f"run `make {target} CHAPTERS={chapter.name}`"
        where = path.relative_to(chapter.root)
        if not path.is_file():
            found.append(f"{where} is missing: {remedy}")
            continue
        notebook = read(path)
        code = code_cells(notebook)
        if notebook.metadata.get("pbnn") != _stamp(wanted, profile):
            found.append(f"{where} has outputs from other code or another profile: {remedy}")
        elif content(code) != content(code_cells(wanted)):
            found.append(f"{where} has code or tags that differ from its source: {remedy}")
        elif profile == "full" and content(notebook.cells) != content(wanted.cells):
            found.append(f"{where} has text that differs from its source: run `make sync`")
        outputs = [output for cell in code for output in cell.outputs]
        if any(cell.execution_count is None for cell in code):
            found.append(f"{where} has a cell that never ran: {remedy}")
        if any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs):
            found.append(f"{where} shows an error or a progress bar: {remedy}")
    if not found:
        then = read(chapter.published).metadata.get("pbnn_baseline")
        if then != _outputs_hash(read(chapter.baseline)):
            found.append(
                f"{chapter.name} was published when its quick run gave other results: "
                f"run `make publish CHAPTERS={chapter.name}`"
            )
    return found
