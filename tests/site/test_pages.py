"""Every page of the published site, and what a reader does on one."""

import functools
import re
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from PIL import Image
from playwright.sync_api import expect

from tools import ledger, notebooks, pages, site
from tools.options import ROOT, all_chapters
from tools.plain_markdown import Translator

pytestmark = pytest.mark.site
SOURCES = [*ROOT.glob("book/*.md"), *ROOT.glob("book/*/*.md")]
SOURCES += [chapter.source for chapter in all_chapters(ROOT)]
SOURCES += map(pages.results_path, all_chapters(ROOT))
PAGES = sorted(str(path.relative_to(ROOT).with_suffix(".html")) for path in SOURCES)
LAYOUT = (ROOT / "tests/site/layout.js").read_text(encoding="utf-8")
CONTRAST = (ROOT / "tests/site/contrast.js").read_text(encoding="utf-8")
FIGURES = "figures => figures.map(image => [image.src, image.alt, image.width])"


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
        for source, alt, width in page.locator("article figure img:visible").evaluate_all(FIGURES):
            image = Image.open(html / urlsplit(source).path[1:])
            if float(image.info.get("smallest type in pixels", 0)) * width / image.width < 8:
                found.append(f"type too small to read: {alt}")
        found += page.evaluate(CONTRAST, "light") + page.evaluate(CONTRAST, "dark")
        page.set_viewport_size({"width": 1280, "height": 800})
        return found + page.evaluate(LAYOUT)

    return faults


@pytest.mark.parametrize("page", PAGES)
def test_a_page_renders_offline(faults, page):
    assert faults(page) == []


WIDE = f"<tr><th>name</th>{'<td>123456789</td>' * 20}</tr>"
BROAD = '<th style="min-width: 300px">'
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
    "row names scroll": f'<table style="display: block; overflow: auto">{WIDE}</table>',
    "a cut title": '<p class="table-title" style="width: 500px">a title</p>',
    "a figure that": '<a href="index.html"><img src="../_images/headline.png"></a>',
    "cut off with no sign": f'<table style="display: block; overflow: auto">{WIDE}</table>',
    "row names overprint": f'<table class="dataframe"><tr><th rowspan=2>a</th></tr>{WIDE}</table>',
    "row names hide": f'<table class="dataframe">{WIDE.replace("<th>", BROAD)}</table>',
    "a narrow table": f'<div style="width: 250px"><table class="dataframe">{WIDE}</table></div>',
    "type too small": '<figure><img style="width: 99px" src="../_images/headline.png"></figure>',
    "too faint in the light": '<p class="table-title" style="color: #eee">a</p>',
    "too faint in the dark": '<p class="table-title" style="color: #111">a</p>',
    "console": "<script>console.error('a')</script>",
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


def both_pages(html, chapter):
    paths = chapter.published, pages.results_path(chapter)
    return [article(html / path.relative_to(ROOT).with_suffix(".html")) for path in paths]


@pytest.mark.parametrize("chapter", all_chapters(ROOT), ids=lambda chapter: chapter.name)
def test_a_claim_stands_in_the_ledger_and_its_chapter_links_to_it(html, chapter):
    own, page = both_pages(html, chapter), article(html / "book/reference/ledger.html")
    assert not any(each.select(".claim") or "Verdict:" in each.text for each in own)
    for claim in ledger.claims([notebooks.read(chapter.published)]):
        anchor, verdict = ledger.anchor(claim), ledger.verdict(claim)
        assert any(each.select(f".ledger-links a[href$='ledger.html#{anchor}']") for each in own)
        (link,) = page.select(f".all-claims a[href='#{anchor}']")
        assert link.find_parent("tr")("td")[-1].text == verdict
        entry = page.find(id=anchor)
        assert entry.p.text.endswith(verdict) and entry.strong
        rows = entry.select("details:not([open]) tbody tr")
        assert [[td.text for td in row("td")[1:]] for row in rows] == [*claim["rows"].values()]


@pytest.mark.parametrize("chapter", all_chapters(ROOT), ids=lambda chapter: chapter.name)
def test_every_table_of_results_is_on_one_page_under_a_title(html, chapter):
    tables = [table for page in both_pages(html, chapter) for table in page.select(".dataframe")]
    titles = [table.find_previous(class_=["table-title", "dataframe"]) for table in tables]
    assert all(title and title.name == "p" for title in titles)
    cells = notebooks.code_cells(notebooks.read(chapter.published))
    outputs = [o for c in cells if "remove-cell" not in notebooks.tags(c) for o in c.outputs]
    assert len(tables) == sum(
        "table-title" in o.get("data", {}).get("text/html", "") for o in outputs
    )


@pytest.mark.parametrize("chapter", all_chapters(ROOT), ids=lambda chapter: chapter.name)
def test_a_solution_is_folded_with_its_code_and_what_that_showed(html, chapter):
    folds = both_pages(html, chapter)[0].select("details.solution:not([open])")
    assert any(f.select(".highlight-python") and f.select(".output, img, table") for f in folds)


def test_downloads_number_equations_and_figures_as_the_pages_do(html):
    translate, equations, figures = Translator(ROOT), {}, {}
    for page in (page for chapter in all_chapters(ROOT) for page in both_pages(html, chapter)):
        for number in page.select(".eqno"):
            equations[number.parent["id"].removeprefix("equation-")] = number.text.strip("()#")
        for number in page.select("figure .caption-number"):
            figures[number.find_parent("figure")["id"]] = number.text.split()[1]
    assert (translate.equations, translate.figures) == (equations, figures)


def test_an_old_address_leads_to_the_page_and_its_section(visit, html, home):
    for old, new in site.moved(ROOT).items():
        target = article(html / f"{new}.html").h1.text
        link = BeautifulSoup((html / f"{old}.html").read_bytes(), "html.parser").a["href"]
        assert article((html / old).with_name(link)).h1.text == target
    page, _ = visit("book/scores/15_bandits.html#exercises")
    expect(page).to_have_url(f"{home}book/scores/17_bandits.html#exercises")


def test_every_method_links_to_its_source(html):
    methods = article(html / "book/reference/api.html").select("dl.py.method > dt")
    assert methods and [m["id"] for m in methods if not m.select(".viewcode-link")] == []


def test_the_first_screen_has_the_findings_and_where_to_start(visit):
    page, _ = visit("book/index.html")
    page.set_viewport_size({"width": 1280, "height": 800})
    findings = page.locator("#main-findings li")
    assert findings.count() == 5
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
    excerpts = page.locator("#search-results .context")
    expect(excerpts.filter(has_text="[formula]").first).to_be_visible()
    assert not any("\\(" in text or "\\[" in text for text in excerpts.all_text_contents())


def test_the_phone_menu_opens(visit):
    page, _ = visit("book/index.html")
    link = page.locator(".bd-sidebar-primary a[href$='17_bandits.html']")
    expect(link).not_to_be_in_viewport()
    page.locator("button.primary-toggle:visible").first.click()
    link.click()
    expect(page.locator("article h1")).to_contain_text("Bandits")


def test_the_explorable_opens_on_the_first_finding(visit):
    page, _ = visit("book/index.html")

    def shares():
        text = page.locator("#explorable .panels").text_content()
        return [int(share) for share in re.findall(r"truth at (\d+)%", text)]

    longer, exact, _ = shares()
    page.get_by_label("Training steps").select_option("6,000")
    assert longer < 60 and min(shares()[0], exact) > 80
    expect(page.locator("#explorable output")).not_to_contain_text("R-hat")
    assert page.locator("#explorable").bounding_box()["height"] < 700  # a phone shows all of it


def test_the_explorable_answers_the_keyboard(visit):
    page, _ = visit("book/index.html")
    expect(page.locator("#explorable-fallback")).to_be_hidden()
    page.locator("#explorable select").first.focus()
    seen = {page.locator("#explorable polygon").first.get_attribute("points")}
    for key in ("Up", "Down", "Down", "Up", "Down", "Down"):  # one for each control
        page.keyboard.press(f"Arrow{key}")
        seen.add(page.locator("#explorable polygon").first.get_attribute("points"))
        page.keyboard.press("Tab")
    assert len(seen) == 7
    distance = page.evaluate("EXPLORABLE.functions.f3.fits['Laplace 25% 3 6000'].distance")
    expect(page.locator("#explorable output")).to_contain_text(f"{distance:.2f} for your choice")


def test_the_explorable_agrees_with_its_controls_after_back(visit):
    page, _ = visit("book/index.html")
    page.get_by_label("Bayesian weights").select_option("25%")
    chosen = page.locator("#explorable polygon").first.get_attribute("points")
    page.locator("article a[href*='01_points']").first.click()
    page.go_back()
    expect(page.get_by_label("Bayesian weights")).to_have_value("25%")
    expect(page.locator("#explorable polygon").first).to_have_attribute("points", chosen)


def test_without_scripts_a_figure_stands_in(visit):
    page, _ = visit("book/index.html", java_script_enabled=False)
    assert page.locator("#explorable-fallback img").is_visible()
    assert not page.locator("#explorable").is_visible()
