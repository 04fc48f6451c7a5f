import functools
import gc
import importlib
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref

import pandas as pd
import pytest
import torch

import pbnn_core as pb
from pbnn_core.runs import _fingerprint


def test_results_do_not_depend_on_the_workers_or_the_other_runs(float64):
    def work(size, seed):
        return [{"part": part, "value": torch.randn(size).sum()} for part in "ab"]

    alone = pb.runs.sweep(work, {"size": [1, 2]}, seeds=[0, 1], jobs=1)
    pd.testing.assert_frame_equal(
        alone, pb.runs.sweep(work, {"size": [1, 2]}, seeds=[0, 1], jobs=2)
    )
    assert list(alone) == ["size", "seed", "part", "value"] and alone["value"].nunique() == 8
    assert pb.runs.sweep(work, {"size": [2]}, seeds=[1])["value"].equals(
        alone["value"][-2:].reset_index(drop=True)
    )


def test_a_run_is_reused_only_while_code_settings_data_and_device_are_the_same(tmp_path, capsys):
    def runs(helper="x + 1", data=1.0, size=1, device="cpu"):
        space = {"__name__": "chapter", "data": torch.tensor([data])}
        space["run"] = pb.runs.Run("full", torch.device(device), 0)
        source = (
            f"class Helper:\n    def of(self, x): return {helper}\n"
            "def work(size, seed):\n    print('ran', run)\n    return {'y': Helper().of(data)[0]}"
        )
        exec(source, space)
        assert len(pb.runs.sweep(space["work"], {"size": [size]}, resume=tmp_path)["y"]) == 1
        return "ran" in capsys.readouterr().out

    assert runs() and not runs()
    assert runs(helper="x + 2") and runs(data=2.0) and runs(size=2) and runs(device="cuda")


SCRIPT = """
import dataclasses, enum, functools, os, pathlib, re, typing
import numpy as np, pandas as pd, torch
import pbnn_core as pb

@dataclasses.dataclass
class Options:
    names: frozenset = frozenset("abcdef")

    @functools.cached_property
    def count(self):
        return len(self.names)

class Point(typing.NamedTuple):
    x: float

torch.manual_seed(0)
table = pd.DataFrame({"a": np.arange(3), "b": list("xyz")})
model = pb.PartialBayes(lambda: pb.mlp(1, 3, 1), seed=0)
held = Point(1), enum.Enum("Kind", "a b").a, torch.Generator(), re.compile("a"), np.sqrt

def work(size, seed):
    print("ran", table, model, held, pathlib.Path(os.sep), torch.nn.functional.relu)
    return {"y": Options().count * (size in {"small", "large", "other"})}

pb.runs.sweep(work, {"size": ["small"]}, resume="kept")
"""


def test_a_run_is_reused_by_another_process(tmp_path):
    def runs(name):
        (tmp_path / name).write_text(SCRIPT)
        command = [sys.executable, "-W", "error::UserWarning", name]
        return "ran" in subprocess.check_output(command, cwd=tmp_path, text=True)

    assert runs("first.py") and not runs("second.py")


def test_a_failure_names_its_settings_and_spares_the_rest(tmp_path):
    with pytest.raises(RuntimeError, match=r"1 of 3 runs failed:\n  \{'d': 0, 'seed': 0\}: Zero"):
        pb.runs.sweep(lambda d, seed: {"y": 1 / d}, {"d": [1, 0, 2]}, resume=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("grid", [{"a": []}, {"a": "text"}, {"a": 3}, {"seed": [1]}, [], [1], "ab"])
def test_a_bad_grid_is_refused(grid):
    with pytest.raises(ValueError, match="non-empty list|seeds="):
        pb.runs.sweep(lambda **settings: {}, grid)


@pytest.mark.parametrize("arguments", [("fast", "cpu"), ("full", "gpu"), ("full", "cuda:99")])
def test_a_bad_profile_or_device_is_refused(arguments):
    with pytest.raises(ValueError, match="fast|gpu|cuda:99"):
        pb.runs.start(*arguments)


def test_a_chapter_that_starts_again_can_free_its_earlier_models():
    pb.runs.start("full", "cpu")
    model = torch.nn.Linear(1, 1)
    model.itself, gone = [model], weakref.ref(model)
    pb.runs.start("full", "cpu")
    del model
    gc.collect()
    assert gone() is None


def test_a_list_of_settings_runs_just_those():
    def work(a, seed):
        return {"value": a + torch.rand(())}

    listed = pb.runs.sweep(work, [{"a": 1}, {"a": 2, "seed": 1}], seeds=[0, 1])
    whole = pb.runs.sweep(work, {"a": [1, 2]}, seeds=[0, 1])
    pd.testing.assert_frame_equal(listed, whole.iloc[[0, 1, 3]].reset_index(drop=True))


HELPERS = """
import functools
RATE = 2

def scaled(x):
    return RATE * x + 0

@functools.cache
def cached(x):
    return scaled(x)

class Model:
    def of(self, x):
        return scaled(x)
"""


@pytest.mark.parametrize(
    ("imports", "body"),
    [
        ("from helpers import scaled", "y = scaled(3)"),
        ("from helpers import cached", "y = cached(3)"),
        ("from helpers import Model; model = Model()", "y = model.of(3)"),
        ("import helpers", "y = helpers.scaled(3)"),
        ("import helpers", "y = getattr(helpers, 'sca' + 'led')(3)"),
        ("", "from helpers import scaled; y = scaled(3)"),
        ("import torch, helpers; wrapped = torch.no_grad()(helpers.scaled)", "y = wrapped(3)"),
    ],
)
def test_a_change_in_an_imported_module_is_seen(imports, body, tmp_path, monkeypatch, capsys):
    def result(helpers):
        (tmp_path / "helpers.py").write_text(helpers)
        sys.modules.pop("helpers", None)
        importlib.invalidate_caches()
        space = {"__name__": "script"}
        exec(f"{imports}\ndef work(seed):\n {body}\n print('ran')\n return {{'y': y}}", space)
        y = pb.runs.sweep(space["work"], {}, resume=tmp_path / "kept")["y"][0]
        return y, "ran" in capsys.readouterr().out

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert result(HELPERS) == (6, True)
    commented = HELPERS.replace("    return R", '    """Text."""\n    # More.\n    return R')
    assert result(commented) == (6, False)
    assert result(HELPERS.replace("RATE = 2", "RATE = 3")) == (9, True)
    assert result(HELPERS.replace("+ 0", "+ 1")) == (7, True)


def test_settings_that_differ_only_in_code_or_in_a_repeat_keep_their_own_results(tmp_path):
    a, b = torch.nn.LeakyReLU(0.5), torch.nn.LeakyReLU(0.25)
    chains = [[lambda x: -3 * x], [lambda x: -10 * x], [a, b, a], [a, b, b]]

    def work(setting, seed):
        x = torch.tensor(-1.0)
        for function in setting["chain"]:
            x = function(x)
        return {"y": x}

    for _ in range(2):
        grid = {"setting": [{"chain": chain} for chain in chains]}
        assert list(pb.runs.sweep(work, grid, resume=tmp_path)["y"]) == [3, 10, -1 / 16, -1 / 32]


def test_a_run_cannot_change_the_settings_of_another():
    def work(layers, seed):
        layers.append(seed)
        return {"count": len(layers)}

    table = pb.runs.sweep(work, {"layers": [[]]}, seeds=range(3))
    assert list(table["count"]) == [1, 1, 1] and list(table["layers"]) == [[], [], []]


def test_a_job_may_refer_to_a_logger_a_lock_and_a_model(tmp_path, capsys):
    logger, lock = logging.getLogger("mine"), threading.Lock()

    def runs(seed):
        model = pb.PartialBayes(lambda: pb.mlp(1, 3, 1), fraction=0.5, seed=seed)

        def work(seed):
            with lock:
                logger.debug("here")
                print("ran")
            return {"y": model(torch.ones(1, 1)).sum()}

        pb.runs.sweep(work, {}, resume=tmp_path)
        return "ran" in capsys.readouterr().out

    assert [runs(0), runs(0), runs(1)] == [True, False, True]


def test_what_cannot_be_compared_is_computed_again(tmp_path):
    numbers = (n for n in range(5))
    for expected in range(2):
        with pytest.warns(UserWarning, match="will not be reused.*generator"):
            table = pb.runs.sweep(lambda seed: {"n": next(numbers)}, {}, resume=tmp_path)
        assert table["n"][0] == expected


def test_a_dead_worker_and_a_result_that_cannot_travel_are_named_and_spare_the_rest(tmp_path):
    def work(n, seed):
        if n == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"y": threading.Lock() if n == 4 else n}

    with pytest.raises(RuntimeError, match="2 of 6 runs failed") as caught:
        pb.runs.sweep(work, {"n": range(6)}, jobs=2, resume=tmp_path)
    assert all(f"{{'n': {n}, 'seed': 0}}: its worker died" in str(caught.value) for n in (1, 4))
    assert len(list(tmp_path.glob("*.pickle"))) == 4


def test_a_result_that_cannot_be_kept_is_still_returned(tmp_path):
    with pytest.warns(UserWarning, match="not saved for resuming"):
        table = pb.runs.sweep(lambda seed: {"f": lambda: 7}, {}, resume=tmp_path)
    assert table["f"][0]() == 7


def test_a_kept_run_that_is_cut_off_is_computed_again(tmp_path):
    def run():
        return pb.runs.sweep(lambda seed: {"y": torch.rand(())}, {}, resume=tmp_path)

    first, (path,) = run(), tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:20])
    with pytest.warns(UserWarning, match="is damaged; its run is computed again"):
        assert run().equals(first)


def test_a_folder_that_cannot_be_written_is_refused_before_any_run(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot write in .*kept: Not a directory$"):
        pb.runs.sweep(lambda seed: 1 / 0, {}, resume=tmp_path / "file" / "kept")


def test_the_hash_of_the_package_sees_its_code_and_not_its_line_ends(tmp_path, monkeypatch):
    def package_hash(text):
        (tmp_path / "module.py").write_text(text)
        return _fingerprint.package_hash.__wrapped__()

    monkeypatch.setattr(_fingerprint, "__file__", str(tmp_path / "runs" / "_fingerprint.py"))
    assert package_hash("x = 1\n") == package_hash("x = 1\r\n")
    assert package_hash("x = 1") not in {package_hash(f"x = {v}") for v in (2, 1.0, True, 0)}


DECORATED = """
class Times:
    def __init__(self, function, k):
        functools.update_wrapper(self, function)
        self.k = k

    def __call__(self, x):
        return self.k * self.__wrapped__(x)
"""


@pytest.mark.parametrize(
    ("before", "body", "old", "new"),
    [
        ("def f(a=0, b=0): return a - b", "y = f(a=1)", "(a=1)", "(b=1)"),
        ("", "f = lambda a, b: a - b; y = f(5, 1)", "a, b:", "b, a:"),
        (
            "f = torch.func.grad(lambda a, b: a * b, argnums=0)",
            "y = f(*torch.eye(2)[0])",
            "=0",
            "=1",
        ),
        ("f = pb.datasets.toy_function('f1')", "y = f(torch.tensor(2.0))", "f1", "f2"),
        (DECORATED + "f = Times(abs, 2)", "y = f(1)", "abs, 2", "abs, 3"),
    ],
)
def test_a_small_edit_is_seen(before, body, old, new, tmp_path):
    def result(source):
        space = {"__name__": "script", "torch": torch, "pb": pb, "functools": functools}
        exec(source, space)
        return pb.runs.sweep(space["work"], {}, resume=tmp_path)["y"][0]

    source = f"{before}\ndef work(seed):\n {body}\n return {{'y': y}}"
    assert result(source) != result(source.replace(old, new))
    result(source)
    assert len(list(tmp_path.iterdir())) == 2


def test_settings_that_refer_to_one_another_still_do():
    def work(network, log, optimizer, seed):
        return {"same": optimizer.param_groups[0]["params"][0] is network.weight}

    network = torch.nn.Linear(1, 1)
    each = {"network": network, "log": threading.Lock()}
    assert pb.runs.sweep(work, [each | {"optimizer": torch.optim.SGD(network.parameters())}])[
        "same"
    ][0]
