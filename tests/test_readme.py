"""Every figure in the README's findings and limits comes from a chapter.

To quote a new one there, add its phrase to `phrases`.
"""

import ast
import functools
import re

import pytest

from tools import notebooks
from tools.options import ROOT, all_chapters

README = (ROOT / "README.md").read_text(encoding="utf-8")
WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
# "One" is left out, being more often a pronoun.
NUMBER = re.compile(
    rf"\d+(?:[.,]\d+)*%?|\b(?:{'|'.join(WORDS[2:])}|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|dozen|hundred|thousand|[mb]illion|twice|half|third|quarter|fifth|tenth)s?\b",
    re.I,
)
#: Digits that state no result: a link's address, and a chapter's number.
NOT_A_FIGURE = r"\]\(.*?\)|\bchapter \d+"


def phrases():
    """The README's words around each figure, with the figure as its source has it."""
    yield f"the truth at {glued(5, 'holds-early')} of the inputs, and later"
    yield f"at {glued(5, 'holds-late')}. With weight decay it keeps {glued(5, 'holds-late-decay')}"
    yield f"the log loss is {glued(20, 'images-random')},"
    yield f"against {glued(20, 'images-highest')} for just softening"
    yield f"RODEO has {glued(12, 'rodeo-ratio')} of the usual baseline's variance,"
    yield f"DisARM {glued(12, 'disarm-ratio')}."
    yield f"in {glued(14, 'map-wins')} of {glued(14, 'map-cases')} non-Gaussian cases"
    yield f"in {glued(14, 'map-ssge')} of all {glued(14, 'map-all')}"
    yield f"by {glued(17, 'lead-greedy')} ± {glued(17, 'lead-greedy-error')} percentage points"
    yield f"or {glued(17, 'lead-tuned-greedy')} ± {glued(17, 'lead-tuned-greedy-error')} once"
    yield f"regret is {glued(17, 'wheel-fbnn')}, greedy's {glued(17, 'wheel-greedy')},"
    yield f"partly random play's {glued(17, 'wheel-random-20')} and"
    yield f"a linear model's {glued(17, 'wheel-linear')}"
    yield "The regressor's 90% intervals can fail"  # a setting, and no result
    yield f"in the worst that we tried they cover {glued(7, 'gap-default-worst')}."


@functools.cache
def published(chapter):
    (found,) = (c for c in all_chapters(ROOT) if c.name.startswith(f"{chapter:02}_"))
    return notebooks.read(found.published)


def glued(chapter, name):
    """The text of a number that the chapter stored with `report.glue`."""
    return ast.literal_eval(notebooks.glued(published(chapter), name)[""])


def quoting_sections(readme):
    sections = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", readme, re.M | re.S))
    return " ".join((sections["Main findings"] + sections["Limits"]).split())


def faults(text, expected):
    found = []
    for phrase in expected:
        text, count = re.subn(rf"(?<![\w.]){re.escape(phrase)}(?!\w)", " ", text)
        found += [] if count else [f"it should say: {phrase}"]
    return found + [f"no source for: {n}" for n in NUMBER.findall(re.sub(NOT_A_FIGURE, "", text))]


def test_it_is_short():
    assert len(README.split()) <= 700


def test_every_figure_is_the_published_one():
    assert faults(quoting_sections(README), phrases()) == []


def test_a_change_to_any_figure_is_noticed():
    text, expected = quoting_sections(README), list(phrases())
    text = re.sub(NOT_A_FIGURE, "", text)
    figures = list(NUMBER.finditer(text))
    assert figures
    for figure in figures:
        assert faults(text[: figure.start()] + "7.77" + text[figure.end() :], expected), figure[0]


@pytest.mark.parametrize("figure", ["0.23", "45%", "1,000", "seven", "twice"])
def test_a_figure_with_no_source_is_noticed(figure):
    assert faults(f"It gains {figure} here.", []) == [f"no source for: {figure}"]
