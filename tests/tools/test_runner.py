"""The runner, on a one-chapter book of its own."""

import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.tools.demo_book import edit, make_chapter, run, start
from tools import notebooks, options
from tools.execute import execute
from tools.options import ROOT, Refused


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    root = tmp_path_factory.mktemp("book")
    make_chapter(root, "import sys\nprint('50%|##', file=sys.stderr)\nprint(profile * 2)")
    assert "50%|##" in run(root, "publish")
    return root


@pytest.fixture
def chapter(executed, tmp_path):
    shutil.copytree(executed, tmp_path, dirs_exist_ok=True)
    return options.all_chapters(tmp_path)[0]


def test_each_product_has_its_profile_and_no_progress_bar(chapter):
    assert notebooks.problems(chapter) == []
    for path, expected in ((chapter.published, "fullfull\n"), (chapter.baseline, "quickquick\n")):
        assert [output.text for output in notebooks.read(path).cells[-1].outputs] == [expected]
    assert notebooks.INJECTED not in chapter.published.read_text()
    assert notebooks.INJECTED in chapter.baseline.read_text()


def test_workers_messages_are_shown_once_and_their_end_is_quiet(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # under pytest, the kernel leaves its streams alone
    code = """import os, threading, time
import pbnn_core as pb
def job(seed):
    return {"status": os.system(f"echo careful {seed} >&2; sleep 1")}
found = pb.runs.sweep(job, {}, seeds=[0, 1])
threading.Thread(target=time.sleep, args=[60]).start()  # a kernel that is slow to end is killed"""
    make_chapter(tmp_path, code)
    log = run(tmp_path, "baseline", JOBS="2")
    assert log.count("careful 0") == log.count("careful 1") == 1
    assert "Warning" not in log


def test_a_text_edit_is_caught_and_can_be_synced(chapter):
    edit(chapter.source, "Text.", "Other text.")
    assert ["make sync" in problem for problem in notebooks.problems(chapter)] == [True]
    notebook = notebooks.with_new_text(chapter, notebooks.read(chapter.published))
    notebooks.write(notebook, chapter.published)
    assert notebooks.problems(chapter) == [] and "fullfull" in chapter.published.read_text()


def test_a_code_edit_is_caught_even_if_copied_into_the_notebooks(chapter):
    edit(chapter.source, "* 2", "* 3")
    with pytest.raises(Refused, match="make publish"):
        notebooks.with_new_text(chapter, notebooks.read(chapter.published))
    for path in (chapter.published, chapter.baseline):
        edit(path, "* 2", "* 3")
    assert ["other code" in problem for problem in notebooks.problems(chapter)] == [True, True]


def test_a_cell_that_never_ran_is_caught(chapter):
    edit(chapter.published, '"execution_count": 2', '"execution_count": null')
    assert "never ran" in notebooks.problems(chapter)[0]


def test_a_quick_page_says_so_and_gives_no_findings(chapter):
    page = notebooks.as_page(notebooks.read(chapter.published), "quick", 0)
    assert "`quick` run" in page.cells[0].source and "It holds" not in str(page)


@pytest.mark.parametrize(
    ("code", "interrupt", "cause"),
    [
        ("1 / 0", None, "ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", None, "the kernel died"),
        ("import time; open({flag!r}, 'w').close(); time.sleep(60)", signal.SIGINT, "interrupted"),
        ("import time; open({flag!r}, 'w').close(); time.sleep(60)", signal.SIGTERM, "interrupted"),
    ],
)
def test_a_chapter_that_stops_is_named_and_overwrites_nothing(chapter, code, interrupt, cause):
    before, flag = chapter.published.read_bytes(), chapter.root / "started"
    make_chapter(chapter.root, code.format(flag=str(flag)))
    process = start(chapter.root, "publish", DEVICE="cpu")
    if interrupt:
        while not flag.exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(interrupt)
    log = process.communicate()[0]
    assert process.returncode == 1
    assert "01_demo stopped in code cell 2" in log and cause in log, log
    assert chapter.published.read_bytes() == before


def test_only_an_unfinished_chapter_keeps_its_runs(tmp_path):
    log, flag = tmp_path / "log", tmp_path / "flag"
    code = (
        "import os, pbnn_core as pb\n"
        "def work(seed):\n"
        f"    print(seed, file=open({str(log)!r}, 'a'), flush=True)\n"
        f"    assert seed == 0 or os.path.exists({str(flag)!r})\n"
        "    return {}\n"
        "pb.runs.sweep(work, {}, seeds=[0, 1])"
    )
    chapter = make_chapter(tmp_path, code)
    with pytest.raises(Refused, match="1 of 2 runs failed"):
        execute(chapter, {"profile": "quick"}, 1)
    flag.touch()
    execute(chapter, {"profile": "quick"}, 1)
    assert log.read_text().split() == ["0", "1", "1"]
    assert not list(tmp_path.rglob("*.pickle"))


def test_a_misspelt_parameter_is_refused(chapter):
    with pytest.raises(Refused, match="no parameter profil"):
        execute(chapter, {"profil": "quick"}, 1)


def test_a_device_that_is_not_there_is_refused(chapter):
    log = start(chapter.root, "book", DEVICE="cuda:99").communicate()[0]
    assert "device cuda:99 is not here" in log and "01_demo" not in log


@pytest.mark.parametrize(
    "setting", ["PROFILE=fast", "CHAPTERS=1,99", "DEVICE=gpu", "JOBS=0", "FRESH=yes"]
)
def test_make_refuses_a_bad_setting_before_it_installs_anything(chapter, setting):
    shutil.copy(ROOT / "Makefile", chapter.root)
    command = ["make", "book", setting, f"PYTHON={sys.executable}"]
    result = subprocess.run(command, cwd=chapter.root, capture_output=True, text=True)
    assert result.returncode and repr(setting.replace(",", "=").split("=")[-1]) in result.stderr
    assert not (chapter.root / ".venv").exists()
