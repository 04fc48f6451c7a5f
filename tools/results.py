"""The stored results in ``book/results``: whether they are up to date, and their page."""

import ast
from collections.abc import Iterable
from typing import Any

from tools import ledger, machine, notebooks, pages, store
from tools.notebooks import Notebook
from tools.options import Chapter


def digests(notebook: Notebook) -> dict[str, str]:
    """Of each named sweep that the notebook ran."""
    found = notebooks.glued(notebook, store.PREFIX)
    return {name: ast.literal_eval(text) for name, text in found.items()}


def _records(chapter: Chapter) -> dict[str, dict[str, Any]]:
    """Those whose files are whole."""
    found = {path.stem: store.read(path) for path in sorted(chapter.results.glob("*.json"))}
    return {name: stored[0] for name, stored in found.items() if stored}


def _identity(record: dict[str, Any]) -> dict[str, str]:
    return dict(record["key"] | record["sha256"])


def record_and_prune(chapter: Chapter, notebook: Notebook) -> None:
    """Note in the notebook which results it shows, and delete those of sweeps that are gone."""
    names = digests(notebook)
    for path in chapter.results.glob("*"):
        if path.stem not in names and path.suffix in (".json", ".csv", ".npz"):
            path.unlink()
    notebook.metadata["pbnn_results"] = {n: _identity(r) for n, r in _records(chapter).items()}


def problems(chapter: Chapter) -> list[str]:
    """It executes nothing: nbval checks that the baseline's digests are still the code's."""
    records, found = _records(chapter), []
    shown = notebooks.read(chapter.published).metadata.get("pbnn_results", {})
    quick = digests(notebooks.read(chapter.baseline))
    for name in sorted({*records, *shown, *quick}):
        if name not in records:
            fault = "are missing, or were altered"
        elif records[name]["key"]["quick"] != quick.get(name):
            fault = "are out of date"
        elif _identity(records[name]) != shown.get(name):
            fault = "are not those of the published page"
        else:
            continue
        found.append(f"the results of {name} {fault}: run `make publish CHAPTERS={chapter.name}`")
    return found


def page(chapters: Iterable[Chapter]) -> str:
    parts = []
    for chapter in chapters:
        source = notebooks.source(chapter)
        path = pages.results_path(chapter) if pages.split(source)[1] else chapter.source
        page = f"../{path.parent.name}/{path.stem}"
        title = f"{chapter.number}. {pages.title(source)}"
        long_runs, rows = notebooks.long_runs(source), []
        for name, record in _records(chapter).items():
            files = [
                f"{{download}}`{suffix[1:]} <../results/{chapter.name}/{name}{suffix}>`"
                for suffix in (*record["sha256"], ".json")
            ]
            cost = machine.duration(record["seconds"])
            label = f"`{name}`" + " (long)" * (name in long_runs)
            rows.append([label, cost, record["device"], ", ".join(files)])
        parts.append(f"**{{doc}}`{title} <{page}>`**")
        if rows:
            table = ledger.markdown_table(["Experiment", "Computing time", "Device", "Files"], rows)
            parts.append(f"```{{dropdown}} Its files\n{table}\n```")
    return "\n\n".join(parts) + "\n"
