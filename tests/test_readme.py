"""Every figure in the README's findings, results and limits comes from a chapter or benchmark.

To quote a new one there, add its phrase to `phrases`.
"""

import ast
import functools
import math
import re

import pytest
from bs4 import BeautifulSoup

from tools import notebooks
from tools.options import ROOT, all_chapters

README = (ROOT / "README.md").read_text(encoding="utf-8")
WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
ORDINALS = {2: "half", 3: "third", 4: "quarter", 5: "fifth"}
# "One" is left out, being more often a pronoun.
NUMBER = re.compile(
    rf"\d+(?:[.,]\d+)*%?|\b(?:{'|'.join(WORDS[2:])}|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|dozen|hundred|thousand|[mb]illion|twice|half|third|quarter|fifth|tenth)s?\b",
    re.I,
)
#: Digits that state no result: a link's address, a version or chapter, and a method's name.
NOT_A_FIGURE = (
    r"\]\(.*?\)|\b(?:Python|torch|CUDA|chapter) \d+(?:\.\d+)*|\b10% ensemble|\brandom tenth"
)


def phrases():
    """The README's words around each figure, with the figure as its source has it."""
    steps = int(quoted(4, r"LONG = .*full=(\d+)"))
    yield f"at {glued(4, 'tenth-covers')} of the inputs after {steps:,} steps"
    yield f"and at {glued(4, 'longer-covers')} after {4 * steps:,},"
    yield f"at {glued(4, 'tenth-covers')} of the inputs at first,"
    yield f"and at {glued(4, 'longer-covers')} later"
    yield f"Among the data it is {glued(20, 'near-tenth')} from the exact"
    yield f"against {glued(20, 'near-paper')} for the paper's method"
    yield f"a constant band is at {glued(20, 'near-constant')},"
    yield f"or {glued(20, 'near-best-std')} with its width chosen in hindsight"
    yield f"the biases alone are at {glued(20, 'near-biases')}."
    yield f"it keeps {glued(20, 'mb-tenth')} MB,"
    yield f"in kernel form {glued(20, 'mb-kernel')} MB."
    count = int(quoted(20, r"COUNT = .*full=(\d+)"))
    yield f"over {count:,} weights has a log loss of {glued(20, 'images-random')},"
    yield f"against {glued(20, 'images-highest')} for just softening"
    yield f"they tie, at {glued(20, 'texts-random')} and {glued(20, 'texts-highest')}"
    yield f"on CIFAR-10 they classify {glued(18, 'code-mige')}% and {glued(18, 'code-components')}%"
    yield f"beats both, with {glued(18, 'code-local')}%."

    uci_tables = WORDS[len(table(7, "MC dropout"))]
    yield f"On {uci_tables} UCI tables"
    rivals = table(7, "MC dropout")["yacht"].keys() - {"ours"}
    yield f"the best of {WORDS[len(rivals)]} published methods"
    yield f"in log-likelihood on {WORDS[int(glued(7, 'over-all'))]},"
    level = quoted(7, r"The (\d+%) intervals cover")
    plain, partial = glued(7, "gap-plain-coverage"), glued(7, "gap-laplace-coverage")
    yield f"coverage of {level} intervals from {plain} to {partial},"
    yield f"raises it to {glued(7, 'gap-default-coverage')}."
    yield f"by {glued(7, 'gap-lead')} ± {glued(7, 'gap-lead-error')} nats a row"
    yield f"by {glued(19, 'table-gain')} nats a row"

    step = 1000
    yield f"has {glued(10, 'halfway')} of RLOO's variance by step {step:,}."
    long, short = (
        quoted(12, rf"Which {what}.* \| ([\d,]+) \|") for what in ("gradient", "estimator")
    )
    yield f"after {long} steps, it has {glued(12, 'double-ratio')},"
    yield f"DisARM {glued(12, 'disarm-ratio')} and RODEO {glued(12, 'rodeo-ratio')}."
    saved = 1 - min(float(glued(12, f"{key}-ratio")) for key in ("double", "disarm", "rodeo"))
    yield f"by up to a {ORDINALS[round(1 / saved)]}"
    yield f"compared after {short} steps for its {long}."

    length = quoted(21, r"On a Markov chain of (\d+) steps")
    yield f"of {length} choices, coupled paths have {glued(21, 'gain-fifty')} times less"
    yield f"is worth {glued(22, 'worth-particles')} to {glued(22, 'worth-ring')} times"

    yield f"in {glued(14, 'map-wins')} of {glued(14, 'map-cases')} non-Gaussian cases"
    yield f"in {glued(14, 'map-ssge')} of all {glued(14, 'map-all')}."

    yield f"reaches {glued(16, 'longer-smooth')} and {glued(16, 'longer-periodic')} of the exact"
    yield f"recipe's {level} intervals cover {glued(16, 'covers-mended')} of"

    yield f"a regret of {glued(17, 'wheel-laplace-ensemble')} against"
    yield f"the greedy network's {glued(17, 'wheel-greedy')}."
    share = quoted(17, r"\*Random (\d+%)\* has")
    yield f"in {share} of the rounds has {glued(17, 'wheel-random-20')},"
    yield f"a linear agent {glued(17, 'wheel-linear')}."
    yield f"the ensemble saves {glued(17, 'laplace-gain')} points"
    problems = table(17, "covertype*")["fBNN"].keys() - {"rank", "value"}
    yield f"On {WORDS[len(problems)]} bandit problems"
    regrets = [float(glued(17, f"value-{agent}")) for agent in ("fBNN", "PBNN", "Greedy")]
    points = math.ceil(max(regrets) - min(regrets))
    yield f"within {'a point' if points == 1 else f'{WORDS[points]} points'} of regret"

    speed = measured("ensemble")
    (ours,) = (row for row in speed if row.endswith("networks: `pbnn_core`"))
    low, high = sorted(speed["Speed-up over the faster"])
    yield f"the paper's {ours.split()[0]} networks train {low:.0f} to {high:.0f} times faster"
    low, high = sorted(speed["Speed-up with compilation"])
    yield f"and {low} to {high} times as fast as in NumPyro"
    compiled = speed["NumPyro, one a fraction, compiled already"]
    lead = max(us / them for us, them in zip(speed[ours], compiled, strict=True))
    yield f"NumPyro is up to {lead:.1f} times as fast"

    yield f"The regressor's {level} intervals can fail"
    yield f"in the worst that we tried they cover {glued(7, 'gap-default-worst')}."

    size, samples = 16, quoted(13, r"estimate has (\d+) samples")
    yield f"In {size} dimensions, an entropy gradient from {samples} samples"
    yield f"for two modes, {glued(13, f'modes-{size}')} times too large"


@functools.cache
def published(chapter):
    (found,) = (c for c in all_chapters(ROOT) if c.name.startswith(f"{chapter:02}_"))
    return notebooks.read(found.published)


def glued(chapter, name):
    """The text of a number that the chapter stored with `report.glue`."""
    return ast.literal_eval(notebooks.glued(published(chapter), name)[""])


def quoted(chapter, pattern):
    """The groups of a pattern's first match in the chapter; for a setting, never for a result."""
    return re.findall(pattern, "\n".join(cell.source for cell in published(chapter).cells))[0]


def table(chapter, column, nth=0):
    """The `nth` of the chapter's tables that have this column, as text by row and column."""
    found = []
    for output in (o for cell in notebooks.code_cells(published(chapter)) for o in cell.outputs):
        html = BeautifulSoup(output.get("data", {}).get("text/html", ""), "html.parser")
        rows = [[cell.text for cell in row(["th", "td"])] for row in html("tr")]
        if rows and column in rows[0]:
            found.append({r[0]: dict(zip(rows[0][1:], r[1:], strict=True)) for r in rows[1:]})
    return found[nth]


def measured(benchmark):
    """The leading number of each cell of a benchmark's table, by row."""
    text = (ROOT / f"book/reference/measured/{benchmark}.md").read_text(encoding="utf-8")
    rows = [line.replace("*", "").strip("| ").split(" | ") for line in text.splitlines()[2:]]
    return {name: [number(cell) for cell in cells] for name, *cells in rows if cells}


def number(cell):
    return float(cell.split()[0].replace(",", "").replace("−", "-").rstrip("%"))


def quoting_sections(readme):
    sections = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", readme, re.M | re.S))
    return " ".join((sections["Main findings"] + sections["Results"] + sections["Limits"]).split())


def faults(text, expected):
    found = []
    for phrase in expected:
        text, count = re.subn(rf"(?<![\w.]){re.escape(phrase)}(?!\w)", " ", text)
        found += [] if count else [f"it should say: {phrase}"]
    return found + [f"no source for: {n}" for n in NUMBER.findall(re.sub(NOT_A_FIGURE, "", text))]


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
