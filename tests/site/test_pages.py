"""Every page of the published site, and what a reader does on one."""

import functools
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

from tools import ledger, notebooks
from tools.options import ROOT, all_chapters
from tools.plain_markdown import Translator

pytestmark = pytest.mark.site
SOURCES = [*ROOT.glob("book/*.md"), *ROOT.glob("book/*/*.md")]
SOURCES += [chapter.source for chapter in all_chapters(ROOT)]
PAGES = sorted(str(path.relative_to(ROOT).with_suffix(".html")) for path in SOURCES)
LAYOUT = (ROOT / "tests/site/layout.js").read_text(encoding="utf-8")


@functools.cache
def anchors(file):
    return {tag["id"] for tag in BeautifulSoup(file.read_bytes(), "html.parser").select("[id]")}


@pytest.fixture
def faults(visit, html, home):
    def faults(path):
        page, found = visit(path)
        page.evaluate("window.MathJax?.startup?.promise")
        page.evaluate("document.body.offsetWidth && document.fonts.ready")  # layout asks for them
        if page.locator("mjx-container").count() < page.locator(".math").count():
            found.append("a formula was not typeset")
        if page.locator("mjx-merror, mjx-container [style*='red']").count():
            found.append("bad TeX")
        if page.evaluate("[...document.images].some(image => !image.naturalWidth)"):
            found.append("a broken image")
        for link in set(page.evaluate("[...document.links].map(link => link.href)")):
            parts = urlsplit(link)
            file, anchor = html / unquote(parts.path[1:]), unquote(parts.fragment)
            if link.startswith(home) and not (
                file.is_file() and (not anchor or anchor in anchors(file))
            ):
                found.append(f"a broken link: {link}")
        found += page.evaluate(LAYOUT)
        page.set_viewport_size({"width": 1280, "height": 800})
        return found + page.evaluate(LAYOUT)

    return faults


@pytest.mark.parametrize("page", PAGES)
def test_a_page_renders_offline(faults, page):
    assert faults(page) == []


WIDE = f"<tr><th>name</th>{'<td>123456789</td>' * 20}</tr>"
PLANTED = {
    "bad TeX": r'<p class="math">\(\nosuchmacro\)</p>',
    "a broken link": '<a href="index.html#nowhere">a</a>',
    "a broken image": '<img src="index.html">',
    "outside": '<img src="http://127.0.0.1:9/a.png">',
    "wider": '<b style="position: absolute; left: 0; top: 0; width: 500px">a</b>',
    "a script's error": "<script>missing()</script>",
    "out of view (table)": f'<table id="table" class="dataframe">{WIDE}</table>',
    "out of view (formula)": rf'<div id="formula" class="math">\[{"x + " * 60} y\]</div>',
    "out of view (code)": f'<pre id="code" style="white-space: pre">{"x " * 300}</pre>',
    "row names": f'<table style="display: block; overflow: auto">{WIDE}</table>',
    "a cut title": '<p class="table-title" style="width: 500px">a title</p>',
    "a figure that": '<a href="index.html"><img src="../_images/headline.png"></a>',
    "a name broken": '<p style="width: 3em; word-break: break-all"><code>a_long_name</code></p>',
}


def test_planted_faults_are_seen(faults, html):
    page = (html / "book/notation.html").read_text(encoding="utf-8")
    page = page.replace("</article>", f"{''.join(PLANTED.values())}</article>")
    (html / "book/planted.html").write_text(page, "utf-8")
    found = faults("book/planted.html")
    assert [fault for fault in PLANTED if not any(f.startswith(fault) for f in found)] == []


@functools.cache
def article(file):
    return BeautifulSoup(file.read_bytes(), "html.parser").article


@pytest.mark.parametrize("chapter", all_chapters(ROOT), ids=lambda chapter: chapter.name)
def test_a_claim_is_one_unit_in_its_chapter_and_in_the_ledger(html, chapter):
    page = article(html / chapter.source.relative_to(ROOT).with_suffix(".html"))
    claims = ledger.claims([notebooks.read(chapter.published)])
    assert len(page.select(".claim")) == len(claims) and "Verdict:" not in page.text
    for claim in claims:
        entry = article(html / "book/reference/ledger.html").find(id=ledger.anchor(claim))
        for unit in (page.find(id=f"claim-{ledger.anchor(claim)}"), entry):
            assert unit.p.text.endswith(claim["verdict"]) and unit.strong
            rows = unit.select("details:not([open]) tbody tr")
            assert [[td.text for td in row("td")[1:]] for row in rows] == [*claim["rows"].values()]


@pytest.mark.parametrize("chapter", all_chapters(ROOT), ids=lambda chapter: chapter.name)
def test_every_table_of_results_has_a_title(html, chapter):
    page = article(html / chapter.source.relative_to(ROOT).with_suffix(".html"))
    outputs = [table.find_parent(class_="output") for table in page.select("table.dataframe")]
    assert [out.text[:80] for out in outputs if not out.select(".table-title")] == []


def test_downloads_number_equations_and_figures_as_the_pages_do(html):
    translate, equations, figures = Translator(ROOT), {}, {}
    for chapter in all_chapters(ROOT):
        page = article(html / chapter.source.relative_to(ROOT).with_suffix(".html"))
        for number in page.select(".eqno"):
            equations[number.parent["id"].removeprefix("equation-")] = number.text.strip("()#")
        for number in page.select("figure .caption-number"):
            figures[number.find_parent("figure")["id"]] = number.text.split()[1]
    assert (translate.equations, translate.figures) == (equations, figures)


def test_every_method_links_to_its_source(html):
    methods = article(html / "book/reference/api.html").select("dl.py.method > dt")
    assert methods and [m["id"] for m in methods if not m.select(".viewcode-link")] == []


def test_the_first_screen_has_the_findings_and_where_to_start(visit):
    page, _ = visit("book/index.html")
    page.set_viewport_size({"width": 1280, "height": 800})
    findings = page.locator("#main-findings li")
    assert findings.count() in (5, 6)
    expect(findings.last).to_be_in_viewport()
    expect(page.locator("article a[href*='01_points']").first).to_be_in_viewport()


def test_the_contents_drawer_closes_on_a_choice(visit):
    page, _ = visit("book/run.html")
    page.locator("button.secondary-toggle:visible").first.click()
    link = page.locator("dialog[open] a[href='#sizes']")
    link.click()
    expect(page.locator("dialog[open]")).to_have_count(0)
    expect(page.locator("#sizes h2")).to_be_in_viewport()


def test_search_finds_a_term(visit):
    page, _ = visit("book/index.html")
    page.locator("button.search-button__button:visible").first.click()
    page.keyboard.type("leapfrog\n")
    expect(page.locator("#search-results a[href*='04_does_it']").first).to_be_visible()


def test_the_phone_menu_opens(visit):
    page, _ = visit("book/index.html")
    link = page.locator(".bd-sidebar-primary a[href*='17_bandits']")
    expect(link).not_to_be_in_viewport()
    page.locator("button.primary-toggle:visible").first.click()
    link.click()
    expect(page.locator("article h1")).to_contain_text("Bandits")


def test_the_explorable_answers_the_keyboard(visit):
    page, _ = visit("book/index.html")
    expect(page.locator("#explorable-fallback")).to_be_hidden()
    page.locator("#explorable input:checked").first.focus()
    seen = {page.locator("#explorable polygon").first.get_attribute("points")}
    for _ in range(5):  # the function, the posterior, the fraction, the size, the view
        page.keyboard.press("ArrowLeft")
        seen.add(page.locator("#explorable polygon").first.get_attribute("points"))
        page.keyboard.press("Tab")
    assert len(seen) == 6
    distance = page.evaluate("EXPLORABLE.functions.f2.fits['Laplace 100% 3'].distance")
    expect(page.locator("#explorable output")).to_contain_text(f"{distance:.2f} for your choice")


def test_the_explorable_agrees_with_its_controls_after_back(visit):
    page, _ = visit("book/index.html")
    page.get_by_label("25%").check()
    page.locator("article a[href*='01_points']").first.click()
    page.go_back()
    expect(page.get_by_label("25%")).to_be_checked()
    expect(page.locator("#explorable .panels")).to_contain_text("25% Bayesian")


def test_without_scripts_a_figure_stands_in(visit):
    page, _ = visit("book/index.html", java_script_enabled=False)
    assert page.locator("#explorable-fallback img").is_visible()
    assert not page.locator("#explorable").is_visible()
