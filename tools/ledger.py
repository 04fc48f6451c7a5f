"""The ledger's page, and the chapters' links to it, from what ``report.claim`` recorded."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pbnn_core.report._claims import answer
from tools import pages
from tools.notebooks import Notebook, code_cells, glued, name_of
from tools.options import Chapter

Claim = dict[str, Any]
_OWNERS = {"paper": "The paper", "talk": "The talk", "book": "This book"}
#: For each verdict: a badge's style, a sign, and its words for a source's claim and for our own.
_VERDICTS = {
    "holds": ("success", "✓", "reproduced", "holds"),
    "holds in some cases, unresolved in the rest": (
        "success-line",
        "✓?",
        "reproduced in part",
        "holds in part",
    ),
    "holds under conditions": ("warning", "✓✗", "mixed", "mixed"),
    "does not hold": ("danger", "✗", "not reproduced", "does not hold"),
    "not testable at this size": ("muted-line", "?", *["undecided at this size"] * 2),
    "none": ("muted-line", "–", *["no verdict"] * 2),
}


def claims(chapters: Iterable[Notebook]) -> list[Claim]:
    return [json.loads(text) for chapter in chapters for text in glued(chapter, "claim: ").values()]


def numbered(chapter: Chapter, notebook: Notebook) -> dict[str, Claim]:
    return {f"{chapter.number}.{i}": c for i, c in enumerate(claims([notebook]), 1)}


def markdown_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in x) + " |" for x in lines)


def anchor(claim: Claim) -> str:
    """Its name on the ledger's page."""
    return "-".join(re.findall(r"[a-z0-9]+", claim["statement"].lower()))


def verdict(claim: Claim) -> str:
    """A sign and words, which tell the verdicts apart without colour."""
    _, sign, of_a_source, of_our_own = _VERDICTS[claim["verdict"]]
    return f"{sign} {of_our_own if claim['source'] == 'book' else of_a_source}"


def _badge(claim: Claim) -> str:
    return f"{{bdg-{_VERDICTS[claim['verdict']][0]}}}`{verdict(claim)}`"


def with_links(chapter: Chapter, notebook: Notebook) -> Notebook:
    """Each claim leaves its cell's outputs, and the section that tests it ends with a link."""
    links: dict[str, list[str]] = {}
    for number, claim in numbered(chapter, notebook).items():
        link = f"{{ref}}`claim {number} <{anchor(claim)}>` {_badge(claim)}"
        links.setdefault(claim["section"], []).append(link)
    for section, found in links.items():
        line = f":::{{div}} ledger-links\nIn the ledger: {' · '.join(found)}\n:::"
        _end_section_with(notebook, section, line)
    for cell in code_cells(notebook):
        cell.outputs = [out for out in cell.outputs if not name_of(out).startswith("claim: ")]
    return notebook


def _end_section_with(notebook: Notebook, label: str, line: str) -> None:
    cells, level = [c for c in notebook.cells if c.cell_type == "markdown"], 0
    for cell in cells:
        if heading := re.search(rf"^\({label}\)=\n(#+) .*", cell.source, re.M):
            level = max(len(heading[1]), 2)
        if not level:
            continue
        following = re.compile(rf"^(\([\w-]+\)=\n)?#{{2,{level}}} ", re.M)  # not a subsection's
        end = following.search(cell.source, heading.end() if heading else 0)
        if end or cell is cells[-1]:
            at = end.start() if end else len(cell.source)
            cell.source = f"{cell.source[:at]}\n\n{line}\n\n{cell.source[at:]}"
            return


def _entry(number: str, claim: Claim) -> str:
    header = ["", claim["measure"], "95% interval", claim["rule"] + "?"]
    table = markdown_table(header, ([condition, *row] for condition, row in claim["rows"].items()))
    return (
        f"`````{{div}} claim\n:name: {anchor(claim)}\n\n"
        f"**{number}. {claim['statement']}** {_badge(claim)}\n\n"
        f"{answer(claim)} See {{ref}}`the experiment <{claim['section']}>`.\n\n"
        f"```{{dropdown}} The measurements\n{table}\n```\n`````"
    )


def summary(chapters: Mapping[Chapter, Notebook]) -> str:
    """One table of all claims: the paper's, then the talk's, then our own."""
    found = [each for pair in chapters.items() for each in numbered(*pair).items()]
    rows = [
        [f"{{ref}}`{number} <{anchor(claim)}>`", f"*{owner}:* {claim['statement']}", _badge(claim)]
        for source, owner in _OWNERS.items()
        for number, claim in found
        if claim["source"] == source
    ]
    return f":::{{div}} all-claims\n{markdown_table(['No.', 'Claim', 'Verdict'], rows)}\n:::"


def details(chapters: Mapping[Chapter, Notebook]) -> str:
    parts = []
    for chapter, notebook in chapters.items():
        if found := numbered(chapter, notebook):
            parts.append(f"### Chapter {chapter.number}: {pages.title(notebook)}")
            parts += [_entry(number, claim) for number, claim in found.items()]
    return "\n\n".join(parts) + "\n"
