"""Named sweeps: what is stored, and what changes a key."""

import json
import runpy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pbnn_core as pb
from pbnn_core import _stopwatch
from tools import columns, keys
from tools import store as stored_results

SCRIPT = """
import dataclasses, torch
import pbnn_core as pb

@dataclasses.dataclass
class Options:
    power: int = 1

RATE, mean, LABEL = 0.1, 5, "x"
run, xs = pb.runs.Run("full", torch.device("cpu"), 0), torch.linspace(0, 1, 50)
WAYS = {"a": lambda x: x + 1}

def _helper(x):
    return RATE * x.mean()

def work(size, seed):
    print("ran", run.profile)
    return {"y": WAYS["a"](_helper(xs)) * size ** Options().power}

table = pb.runs.sweep(work, {"size": [1, 2]}, name="demo")
"""


@pytest.fixture(autouse=True)
def _hooked(monkeypatch):
    for name, value in stored_results.hook().items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def store(tmp_path, monkeypatch):
    def turn_on(quick="one", fresh=False):
        settings = {"folder": str(tmp_path), "quick": {"demo": quick}, "device": "cpu"}
        monkeypatch.setenv("PBNN_STORE", json.dumps(settings | {"fresh": fresh}))

    turn_on()
    return turn_on


@pytest.fixture
def computes(store, tmp_path, capsys):
    def computes(script=SCRIPT):
        path = tmp_path / f"script{len(list(tmp_path.iterdir()))}.py"
        path.write_text(script)
        runpy.run_path(str(path))
        return "ran" in capsys.readouterr().out

    assert computes()
    return computes


@pytest.mark.parametrize(
    ("old", "new", "recomputed"),
    [
        ('"x"', '"a new label"', False),
        ("_helper", "_renamed", False),
        ("    return RATE", '    """Text."""\n    # A comment.\n    return   RATE', False),
        ("0.1, 5", "0.1, 6", False),  # a global that is named like a method it calls
        ('"cpu"', '"cuda"', False),
        ("(0, 1, 50)", "(0, 1, 50).nextafter(torch.eye(50)[7] + torch.linspace(0, 1, 50))", False),
        ("0.1, 5", "0.11, 5", True),
        ("int = 1", "int = 2", True),
        ("x + 1", "x - 1", True),
        ("x.mean()", "x.sum()", True),
        ("1, 50", "1.001, 50", True),
        ("[1, 2]", "[1, 3]", True),
        ('name="demo"', 'name="demo", seeds=[1]', True),
    ],
)
def test_only_an_experiments_own_code_and_settings_count(computes, old, new, recomputed):
    assert old in SCRIPT and computes(SCRIPT.replace(old, new)) == recomputed


def test_other_quick_results_fresh_and_an_altered_file_recompute(computes, store, tmp_path):
    store(quick="two")
    assert computes() and not computes()
    (tmp_path / "demo.csv").write_text((tmp_path / "demo.csv").read_text().replace("1.", "2."))
    assert computes() and not computes()
    store(quick="two", fresh=True)
    assert computes()


def test_a_long_run_is_shown_and_not_repeated(computes, tmp_path, monkeypatch):
    def show(*names):
        monkeypatch.setenv("PBNN_STORE", json.dumps({"folder": str(tmp_path), "long_runs": names}))

    show("demo")
    assert not computes()
    with pytest.raises(ValueError, match="does not hold these 3 runs; PROFILE=paper"):
        computes(SCRIPT.replace("[1, 2]", "[1, 2, 3]"))
    show("another")
    assert computes()


def test_a_page_reports_the_time_of_what_it_reused(computes, tmp_path, capsys, monkeypatch):
    record = json.loads((tmp_path / "demo.json").read_text())
    (tmp_path / "demo.json").write_text(json.dumps(record | {"seconds": 5000}))
    monkeypatch.setattr(_stopwatch, "other_processes", [])
    monkeypatch.setattr(_stopwatch, "reused", [])
    monkeypatch.setattr(_stopwatch, "this_process", lambda: 100)
    monkeypatch.setattr(_stopwatch, "Stopwatch", lambda: lambda: 1)
    assert not computes()
    pb.report.provenance(pb.runs.start("full", "cpu"))
    assert "computing time: 5099 s\n  demo: 5000 s of it stored" in capsys.readouterr().out


def test_stored_results_are_those_of_a_plain_sweep(store, monkeypatch):
    def work(widths, seed):
        row = {"text": 'a, "b"\nNA', "count": seed, "flag": seed > 0, "tenth": 0.1}
        row |= {"single": np.float32(0.1).item(), "curve": np.arange(6.0).reshape(2, 3) + seed}
        return [row, {"text": "007", "tenth": float("inf")}] if widths else []

    options = {"grid": {"widths": [(), (3, 4)]}, "seeds": [0, 1], "name": "demo"}
    stored = pb.runs.sweep(work, **options)
    monkeypatch.delenv("PBNN_SWEEP_HOOK")
    plain = pb.runs.sweep(work, **options)
    pd.testing.assert_frame_equal(stored.fillna(-1), plain.fillna(-1), check_exact=True)


@given(st.lists(st.floats(width=32) | st.floats(), min_size=1))
def test_floats_return_to_the_last_bit(values):
    results = [[{"y": value} for value in values]]
    (rows,) = columns.read(*columns.write([{"seed": 0}], results), [len(values)])
    np.testing.assert_array_equal([row["y"] for row in rows], values)


def test_a_digest_sees_small_changes_and_neither_rounding_nor_timings():
    def digest(y, seconds=1.0):
        return stored_results.digest([[{"y": value, "t": seconds} for value in y]], timings=["t"])

    y = np.random.default_rng(0).normal(size=2000)
    assert digest(y) == digest(y * (1 + 1e-13), seconds=2.0)
    others = [y * 1.00001, -y, y[::-1], y[1:], np.where(y == y.max(), 0, y), np.append(y, np.nan)]
    assert len({digest(y), *map(digest, others)}) == 1 + len(others)


def test_a_key_is_the_same_in_every_python_and_on_every_machine():
    def work(size, seed):
        return {"y": [np.sqrt(part * size) for part in (1, 2.5)], "text": f"{size:.1f}"}

    assert keys.portable((work, [{"size": 0.1}]), work) == "2ce9e2e0c20c75c4b691"


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        ({"y": [1, 2]}, {"name": "demo"}, "'y' must be always a number"),
        ({"y": 1}, {"name": "../demo"}, "name must consist of"),
        ({"y": 1}, {"name": "demo", "timings": ["seconds"]}, "timings must name results"),
    ],
)
def test_what_cannot_be_stored_is_refused_in_every_profile(result, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pb.runs.sweep(lambda seed: result, {}, **options)
