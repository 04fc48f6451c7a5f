"""The published site, built once and served on loopback to Chromium."""

import functools
import http.server
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

from tools import site
from tools.options import ROOT


@pytest.fixture(scope="session")
def html(tmp_path_factory):
    target = tmp_path_factory.mktemp("site") / "html"
    site.build(ROOT, {}, target)
    return target


@pytest.fixture(scope="session")
def home(html):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=html)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, home):
    """Opens a page at a phone's width; gives it, and a list of the faults met in loading it."""

    def visit(path, **options):
        page, faults = browser.new_page(viewport={"width": 390, "height": 800}, **options), []
        page.set_default_timeout(120_000)  # CI executes the book meanwhile
        page.route(
            lambda url: not url.startswith(home),
            lambda route: (faults.append(f"outside: {route.request.url}"), route.abort()),
        )
        page.on("pageerror", lambda error: faults.append(f"a script's error: {error}"))
        page.on("console", lambda m: m.type == "error" and faults.append(f"console: {m.text}"))
        page.on("response", lambda r: r.status >= 400 and faults.append(f"missing: {r.url}"))
        page.goto(home + path)
        return page, faults

    yield visit
    for context in browser.contexts:
        context.close()
