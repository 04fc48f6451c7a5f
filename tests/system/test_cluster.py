"""Sweeps on a real Dask scheduler, with two worker processes, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from distributed import LocalCluster

import pbnn_core as pb
from pbnn_core import _checkpoint
from pbnn_core.runs import _workers
from tools.options import ROOT

pytestmark = pytest.mark.site
GRID = {"fraction": [0.2, 1]}


@pytest.fixture(scope="module")
def address():
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster:
        yield cluster.scheduler_address


def training(folder=None):
    """With a folder, one run kills its worker once, midway, and logs the steps that it takes."""

    def train(fraction, seed):
        def schedule(step):
            if folder and (fraction, seed) == (1, 0):
                with Path(folder, "steps").open("a") as log:
                    print(step, file=log)
                if step == 70 and not Path(folder, "killed").exists():
                    Path(folder, "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
            return 1.0

        x, usual = torch.randn(10, 1), _checkpoint.SECONDS
        model = pb.PartialBayes(lambda: pb.mlp(1, 5, 1), fraction=fraction)
        _checkpoint.SECONDS = 0
        history = pb.fit(model, x, x.sin(), steps=120, schedule=schedule, progress=False)
        _checkpoint.SECONDS = usual
        return {"loss": history.loss.sum(), "next": torch.rand(())}

    return train


def test_the_results_are_those_of_a_local_run(address, float64):
    local = pb.runs.sweep(training(), GRID, seeds=range(4))
    remote = pb.runs.sweep(training(), GRID, seeds=range(4), scheduler=address)
    pd.testing.assert_frame_equal(remote, local, check_exact=True)
    places = pb.runs.sweep(lambda seed: {"pid": os.getpid()}, {}, scheduler=address)
    assert places["pid"][0] != os.getpid()


def test_a_worker_killed_midway_loses_nothing(address, tmp_path):
    options = {"seeds": range(3), "scheduler": address, "resume": tmp_path / "kept"}
    remote = pb.runs.sweep(training(str(tmp_path)), GRID, **options)
    local = pb.runs.sweep(training(), GRID, seeds=range(3))
    pd.testing.assert_frame_equal(remote, local, check_exact=True)
    steps = [int(step) for step in (tmp_path / "steps").read_text().split()]
    assert steps == [*range(71), *range(50, 120)]


def test_a_failed_run_is_named_and_the_finished_ones_are_kept(address, tmp_path):
    with pytest.raises(RuntimeError, match=r"1 of 3 runs failed:\n  \{'d': 0, 'seed': 0\}: Zero"):
        grid = {"d": [1, 0, 2]}
        pb.runs.sweep(lambda d, seed: {"y": 1 / d}, grid, scheduler=address, resume=tmp_path)
    assert len(list(tmp_path.glob("*.pickle"))) == 2


def test_a_worker_with_other_code_is_refused(address, monkeypatch):
    monkeypatch.setattr(_workers, "package_hash", lambda: "another")
    with pytest.raises(RuntimeError, match="a worker has other pbnn_core code"):
        pb.runs.sweep(lambda seed: {}, {}, scheduler=address)


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(_workers, "_CONNECT_TIMEOUT", 1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"no Dask scheduler answers at {address}"):
            pb.runs.sweep(lambda seed: {}, {}, scheduler=address)


def test_a_chapter_on_the_cluster_gives_its_baseline(address):
    program = (
        "import os; from tools import notebooks, options, publishing\n"
        "chosen = options.read(os.environ, options.ROOT)\n"
        "executed = publishing._baseline(chapter := chosen.chapters[0], chosen)\n"
        "assert executed.cells == notebooks.read(chapter.baseline).cells"
    )
    environment = os.environ | {"CHAPTERS": "15", "SCHEDULER": address}
    with _workers.connect(address) as client:
        before = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > before
