"""The committed book agrees with its sources, the package and the tests. Nothing is trained."""

import ast
import re
import subprocess
import sys

import pytest

import pbnn_core as pb
from tools import notebooks, results, site
from tools.options import ROOT, all_chapters

CHAPTERS = all_chapters(ROOT)
each_chapter = pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.name)


def text(path):
    return (ROOT / path).read_text(encoding="utf-8")


@each_chapter
def test_the_pair_and_the_baseline_match_the_source(chapter):
    assert notebooks.problems(chapter) == []
    defaults = notebooks.parameters(notebooks.source(chapter))
    assert (defaults["profile"], defaults["device"], defaults["seed"]) == ("full", "auto", 0)
    assert f"{chapter.source.parent.name}/{chapter.name}\n" in text("_toc.yml")


@each_chapter
def test_the_stored_results_are_up_to_date(chapter):
    assert results.problems(chapter) == []


@each_chapter
def test_every_sweep_has_a_name_and_so_is_stored(chapter):
    for node in ast.walk(ast.parse(chapter.source.read_bytes())):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("runs.sweep"):
            assert "name" in [keyword.arg for keyword in node.keywords], node.lineno


@each_chapter
def test_figures_are_small_and_have_alt_text(chapter):
    source = text(chapter.source)
    assert source.count("{glue:figure}") == source.count(":alt:") > 0
    for cell in notebooks.read(chapter.published).cells:
        for output in cell.get("outputs", []):
            assert len(output.get("data", {}).get(notebooks.GLUED_IMAGE, "")) * 3 / 4 < 165_000


def test_the_headline_figure_is_the_published_one():
    images = [site.headline(notebooks.read(chapter.published)) for chapter in CHAPTERS]
    assert [image for image in images if image] == [(ROOT / site.HEADLINE).read_bytes()]


def test_the_data_page_credits_every_data_set():
    for name, row in pb.datasets.catalogue().iterrows():
        cells = f"`{name}`", f"{row.rows:,}", row.about, f"{row.source}; {row.credit}", row.licence
        assert " | ".join(cells) in text("book/reference/data.md")


def test_every_public_name_is_in_the_api_reference_with_an_example():
    for name in pb.__all__:
        assert f":: pbnn_core.{name}\n" in text("book/reference/api.md")
        top = getattr(pb, name)
        for part in [getattr(top, n) for n in getattr(top, "__all__", [])] or [top]:
            assert not callable(part) or ">>>" in part.__doc__, part


@pytest.mark.parametrize(
    "page", ["README.md", *(f"book/reference/{name}.md" for name in ("api", "recipes", "modules"))]
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", text(page), re.S)
    assert blocks
    exec("\n".join(blocks), {})


def test_importing_the_package_loads_only_torch_and_numpy():
    program = (
        "import sys, torch, numpy; before = set(sys.modules)\n"
        "import pbnn_core; pbnn_core.PartialBayes, pbnn_core.fit, pbnn_core.BinaryVAE\n"
        "new = {name.partition('.')[0] for name in set(sys.modules) - before}\n"
        "assert new - sys.stdlib_module_names == {'pbnn_core', 'lazy_loader'}, new"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
