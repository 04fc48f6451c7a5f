"""`make book` on a small book whose chapters fail in different ways."""

import ast
import re
import signal
import threading
import time

import pytest
from bs4 import BeautifulSoup

from tests.tools.demo_book import edit, make_chapter, run, start
from tools import findings, machine, notebooks, schedule
from tools.options import ROOT, Options, all_chapters

RUN = "class run:\n    profile, gives_verdicts = profile, profile != 'quick'\n"


def book(root, chapters):
    """Each chapter logs its executions, and has a published version."""
    for name, (code, parameters) in chapters.items():
        log = f"print({name!r}, file=open({str(root / 'log')!r}, 'a'), flush=True)\n"
        chapter = make_chapter(root, log + RUN + code, name, parameters)
        published = notebooks.source(chapter)
        published.cells[0].source += " Published."
        notebooks.write(published, chapter.published)
    (root / "book" / "index.md").write_text("# Front\n")
    (root / "_config.yml").write_text('execute: {execute_notebooks: "off"}\n')
    files = "".join(f"  - file: book/part/{name}\n" for name in chapters)
    (root / "_toc.yml").write_text(f"format: jb-book\nroot: book/index\nchapters:\n{files}")
    return lambda: (root / "log").read_text().split()


def page(root, name):
    html = (root / "_build" / "html" / "book" / "part" / f"{name}.html").read_bytes()
    return BeautifulSoup(html, "html.parser").article


def test_no_chapter_holds_up_another_and_the_same_command_finishes_the_rest(tmp_path):
    false = "if run.gives_verdicts:\n    assert 1 > 2\n    assert 2 > 1\n    print('went', 'on')"
    executed = book(
        tmp_path,
        {
            "01_identity": ("assert 1 + 1 == 3", ""),
            "02_data": ("", "downloads = ['nothing']"),
            "03_finding": (false, ""),
        },
    )
    log = run(tmp_path, "book", succeeds=False, PROFILE="full")
    assert log.index("Expected time") < log.index("[1/3]")
    summary = log.partition("The site is in")[2]
    assert "03_finding: 1 > 2" in summary and "2 > 1" not in summary
    assert "01_identity stopped in code cell 2" in summary and "02_data needs data" in summary
    for name in ("01_identity", "02_data"):
        text = page(tmp_path, name).text
        assert "Published." in text and "this page is the published version" in text
    marked = page(tmp_path, "03_finding")
    notice, mark = marked.select(".admonition.danger")
    assert notice.a["href"] == f"#{mark['id']}" and mark.pre.text.strip() == "1 > 2"
    assert "went on" in marked.text and "assert 1 > 2" in marked.text

    edit(tmp_path / "book/part/01_identity.py", "== 3", "== 2")
    edit(tmp_path / "book/part/02_data.py", "nothing", "yacht")
    edit(tmp_path / "book/part/03_finding.py", "Text.", "Newer text.")
    assert "03_finding: 1 > 2" in run(tmp_path, "book", PROFILE="full")
    assert executed() == ["01_identity", "03_finding", "01_identity", "02_data"]
    assert "Published." not in page(tmp_path, "01_identity").text
    assert "Newer text." in page(tmp_path, "03_finding").text
    assert not list((tmp_path / "_build").glob("finished/**/*.ipynb"))  # the next one executes


def test_it_goes_on_after_ctrl_c_and_after_a_kill(tmp_path):
    flag = tmp_path / "flag"
    wait = f"import os, time\nwhile not os.path.exists({str(flag)!r}):\n    time.sleep(0.1)"
    executed = book(tmp_path, {"01_a": ("", ""), "02_b": (wait, ""), "03_c": ("", "")})
    (tmp_path / "log").touch()
    for count, number in enumerate([signal.SIGINT, signal.SIGKILL], start=1):
        process = start(tmp_path, "book")
        while executed().count("02_b") < count and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(number)
        process.communicate()  # which also waits for the kernel, as it holds the pipe
        assert process.returncode and not (tmp_path / "_build" / "html").exists()
    flag.touch()
    run(tmp_path, "book")
    assert executed() == ["01_a", "02_b", "02_b", "02_b", "03_c"]


@pytest.mark.skipif(machine.joblib.cpu_count() < 2, reason="needs two cores")
def test_quick_chapters_run_side_by_side_and_stop_together(tmp_path):
    wait = "import time\nwhile True:\n    print('tick', file=open({!r}, 'a'))\n    time.sleep(0.05)"
    wait = wait.format(str(tmp_path / "log"))
    executed = book(tmp_path, {"01_a": (wait, ""), "02_b": (wait, "")})
    (tmp_path / "log").touch()
    process = start(tmp_path, "book", JOBS="")
    while not {"01_a", "02_b"} <= set(executed()) and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    log = process.communicate()[0]
    assert process.returncode == 1 and "goes on from here" in log and "Traceback" not in log
    ticks = len(executed())
    time.sleep(0.5)
    assert len(executed()) == ticks


def test_a_kept_chapter_is_only_for_the_same_code_and_settings(tmp_path, monkeypatch, capsys):
    def finished(profile="full", device="cpu", **options):
        return schedule.FinishedChapters("book", Options([chapter], **options), profile, device)

    chapter = make_chapter(tmp_path, "x = 1")
    finished().run(chapter, notebooks.source)
    assert finished().get(chapter)
    others = [finished("paper"), finished(device="cuda"), finished(seed=1), finished(fresh=True)]
    with monkeypatch.context() as patch:
        patch.setattr(schedule, "package_hash", lambda: "other")
        assert not any(other.get(chapter) for other in [*others, finished()])
    (path,) = tmp_path.glob("_build/**/*.ipynb")
    path.write_bytes(path.read_bytes()[:100])
    assert not finished().get(chapter) and "is damaged" in capsys.readouterr().err
    finished().run(chapter, notebooks.source)
    assert not finished().get(make_chapter(tmp_path, "x = 2"))


def test_only_the_chapter_that_needs_a_slow_download_waits_for_it(monkeypatch):
    arrived = threading.Event()
    monkeypatch.setattr(schedule, "_LOAD_TIMEOUT", 0)
    monkeypatch.setattr(schedule.datasets, "load", lambda name: arrived.wait(30))
    order = schedule._as_data_arrive({"first": ["slow"], "second": []})
    assert next(order) == ("second", [])
    arrived.set()
    assert list(order) == [("first", [])]


@pytest.mark.parametrize("command", ["book", "html"])
def test_a_build_folder_that_cannot_be_written_is_one_line(tmp_path, command):
    book(tmp_path, {"01_a": ("", "")})
    (tmp_path / "_build").touch()
    log = run(tmp_path, command, succeeds=False)
    assert "Traceback" not in log and "cannot write in" in log.splitlines()[-1]
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("chapter", all_chapters(ROOT), ids=lambda chapter: chapter.name)
def test_every_assertion_that_quick_skips_is_known_as_a_finding(chapter):
    notebook = findings.recorded(notebooks.source(chapter))
    for node in ast.walk(ast.parse("\n".join(c.source for c in notebooks.code_cells(notebook)))):
        if isinstance(node, ast.If) and re.search("profile|gives_verdicts", ast.unparse(node.test)):
            assert not any(isinstance(inner, ast.Assert) for inner in ast.walk(node))
    assert machine.published_seconds(chapter) > 0


def test_runs_share_a_gpu_as_far_as_cores_and_memory_allow(monkeypatch):
    def jobs(cores, gigabytes, **options):
        monkeypatch.setattr(machine.joblib, "cpu_count", lambda: cores)
        monkeypatch.setattr(machine.torch.cuda, "mem_get_info", lambda _: (gigabytes * 2**30, 0))
        return machine.jobs(Options([], **options), "full", "cuda")

    assert [jobs(64, 80), jobs(2, 80), jobs(64, 8), jobs(64, 1)] == [8, 2, 3, 1]
    assert jobs(64, 1, jobs=5) == 5
