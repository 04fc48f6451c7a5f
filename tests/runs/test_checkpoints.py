import errno
import os
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pbnn_core as pb
from pbnn_core import _checkpoint

X = torch.linspace(-1, 1, 22)[:, None]
FORMATS = Path(__file__).parents[1] / "formats"


class Killed(Exception):
    pass


@pytest.fixture(autouse=True)
def _save_at_every_chance(monkeypatch):
    monkeypatch.setattr(_checkpoint, "SECONDS", 0)


def plain():
    return pb.mlp(1, 4, 1, activation="tanh")


def stateful():
    return nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))


def train(network=plain, die_at=None, seen=None, y=None, model=None, loader=None, **options):
    def schedule(step):
        if step == die_at:
            raise Killed
        if seen is not None:
            seen.append(step)
        return 1 / (1 + step / 50)

    usual = {"fraction": [0.25, 1], "inference": "mean_field", "seed": 0}
    model = pb.PartialBayes(network, **usual | (model or {}))
    options = {"steps": 120, "batch_size": 8, "schedule": schedule, "seed": 0} | options
    data = X, X.sin() if y is None else y
    if loader is not None:
        data = [DataLoader(TensorDataset(*data), **{"batch_size": 8, "shuffle": True} | loader)]
        del options["batch_size"]
    history = pb.fit(model, *data, progress=False, **options)
    return model.state_dict(), history.terms


#: The options of fit that lead a default model to each method.
METHODS = {"sampling": {}, "held_out": {"lr": 0.03, "batch_size": 8}}


def infer(method, network=plain, die_at=None, seen=None, y=None, model=None, **options):
    def look(step, model):
        if step == die_at:
            raise Killed
        if seen is not None:
            seen.append(step)

    model = pb.PartialBayes(network, **{"members": 2, "seed": 0} | (model or {}))
    options = {"steps": 40, "seed": 0, "progress": False} | METHODS[method] | options
    y = X.sin() if y is None else y
    history = pb.fit(model, X, y, callback=look, callback_every=8, **options)
    return model.state_dict(), history.terms, model.predict(X, seed=0).mean


def loop(die_at=None, seen=None, **options):
    torch.manual_seed(0)
    vae, estimator = pb.BinaryVAE(3, latents=2, hidden=[2]), pb.estimators.RODEO(hidden=2)
    optimizer, losses, totals = torch.optim.Adam(vae.parameters()), [], {"steps": 0}
    for step in pb.runs.resumable(range(6), vae, estimator, optimizer, losses, totals, **options):
        if step == die_at:
            raise Killed
        if seen is not None:
            seen.append(step)
        optimizer.zero_grad()
        losses.append(-vae.elbo(torch.rand(4, 3).round(), estimator).sum())
        losses[-1].backward()
        losses[-1], totals["steps"] = losses[-1].detach(), totals["steps"] + 1
        optimizer.step()
    return vae.state_dict(), estimator.state_dict(), losses, totals


@pytest.mark.parametrize("network", [plain, stateful])
def test_a_killed_fit_goes_on_to_the_same_bits(network, tmp_path):
    path, seen = tmp_path / "fit.pt", []
    with pytest.raises(Killed):
        train(network, die_at=70, checkpoint=path)
    assert_close(train(network, seen=seen, checkpoint=path), train(network), rtol=0, atol=0)
    assert seen == list(range(50, 120)) and not path.exists()


@pytest.mark.parametrize(
    ("method", "network"), [("sampling", plain), ("held_out", plain), ("held_out", stateful)]
)
def test_a_killed_default_fit_goes_on_to_the_same_bits(method, network, tmp_path):
    path, seen = tmp_path / "fit.pt", []
    with pytest.raises(Killed):
        infer(method, network, die_at=32, checkpoint=path)
    resumed = infer(method, network, seen=seen, checkpoint=path)
    assert_close(resumed, infer(method, network), rtol=0, atol=0)
    assert seen == [32, 40] and not path.exists()


def test_a_killed_loop_goes_on_to_the_same_bits(tmp_path):
    path, seen = tmp_path / "loop.pt", []
    with pytest.raises(Killed):
        loop(die_at=4, checkpoint=path)
    assert_close(loop(seen=seen, checkpoint=path), loop(), rtol=0, atol=0)
    assert seen == [4, 5] and not path.exists()


class Bent(nn.Module):
    """Its activation is in its code, where no list of layers shows it."""

    def __init__(self, activation=torch.tanh, dropout=0.1):
        super().__init__()
        self.first, self.last = nn.Linear(1, 4), nn.Linear(4, 1)
        self.bend = lambda z: nn.functional.dropout(activation(z), dropout)

    def forward(self, x):
        return self.last(self.bend(self.first(x)))


def noise(std):
    return {"model": {"likelihood": pb.GaussianLikelihood(std)}}


def backbone(std):
    torch.manual_seed(0)
    return {"network": pb.mlp(1, 4, 1, weight_std=std), "model": {"train_points": False}}


def subset(rows):
    return {"loader": {"sampler": list(rows), "shuffle": False}}


@pytest.mark.parametrize(
    ("before", "change", "cause"),
    [
        ({}, {"lr": 0.5}, "lr"),
        ({}, {"steps": 130}, "steps"),
        ({}, {"y": X.cos()}, "data"),
        ({}, {"batch_size": 9}, "data"),
        ({}, {"seed": 1}, "seed"),
        ({}, {"objective": pb.PartialBayes.loss_terms}, "objective"),
        ({}, {"model": {"seed": 1}}, "seed of the model"),
        ({}, {"model": {"fraction": [0.5, 1]}}, "fraction"),
        ({}, {"model": {"select": "magnitude"}}, "select"),
        ({}, {"model": {"train_points": False}}, "fixed weights, train_points"),
        ({}, {"model": {"initial_std": 0.5}}, "initial_std"),
        (backbone(1), backbone(2), "fixed weights"),
        ({}, {"model": {"prior": pb.GaussianPrior(1.1)}}, "prior"),
        ({}, {"model": {"prior": pb.ScaleMixturePrior()}}, "prior"),
        ({}, {"model": {"weight_decay": 1}}, "weight_decay"),
        ({}, {"model": {"likelihood": pb.StudentTLikelihood()}}, "likelihood"),
        ({}, noise(0.5), "network or likelihood"),
        (noise(0.5), noise(0.55), "likelihood"),
        ({}, {"network": lambda: pb.mlp(1, 4, 1, activation="relu")}, "network"),
        ({"network": Bent}, {"network": lambda: Bent(torch.sin)}, "network"),
        ({"network": Bent}, {"network": lambda: Bent(dropout=0.2)}, "network"),
        ({"loader": {}}, {"loader": {}, "y": X.cos()}, "rows"),
        ({"loader": {}}, {"loader": {"batch_size": 9}}, "DataLoader"),
        ({"loader": {}}, {"loader": {"shuffle": False}}, "DataLoader"),
        (subset(range(10)), subset(range(10, 20)), "rows"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(before, change, cause, tmp_path):
    path = tmp_path / "fit.pt"
    with pytest.raises(Killed):
        train(die_at=51, checkpoint=path, **before)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=f"a run with other {cause};"):
        train(checkpoint=path, **change)
    assert path.read_bytes() == content
    with pytest.raises(Killed):
        train(die_at=50, seen=(seen := []), checkpoint=path, **before)
    assert seen == []  # it did not start afresh


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": 50}, "steps"),
        ({"lr": 0.5}, "lr"),
        ({"y": X.cos()}, "data"),
        ({"seed": 1}, "seed"),
        ({"model": {"seed": 1}}, "seed of the model"),
        ({"model": {"inference": "mean_field"}}, "inference"),
        ({"model": {"prior": pb.GaussianPrior(1.0)}}, "prior"),
        ({"model": {"prior": pb.GaussianPrior(1.1)}}, "prior"),
        (noise(0.5), "likelihood"),
        ({"network": lambda: pb.mlp(1, 4, 1, activation="relu")}, "network"),
    ],
)
def test_the_checkpoint_of_another_default_fit_is_refused_and_kept(change, cause, method, tmp_path):
    path = tmp_path / "fit.pt"
    with pytest.raises(Killed):
        infer(method, die_at=16, checkpoint=path)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=f"a run with other [^;]*{cause}"):
        infer(method, checkpoint=path, **change)
    assert path.read_bytes() == content


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
def test_a_program_without_seeds_and_with_random_rows_goes_on(inference, tmp_path):
    class Jittered(TensorDataset):
        def __getitem__(self, row):
            return X[row] + jitter.random(), X[row]

    def run(schedule):
        model = pb.PartialBayes(plain, fraction=0.5, inference=inference)
        loader = DataLoader(Jittered(X), 8)
        pb.fit(model, loader, steps=60, schedule=schedule, checkpoint=tmp_path / "fit.pt")

    jitter, seen = random.Random(0), []
    with pytest.raises(ZeroDivisionError):
        run(lambda step: 1 / (55 - step))
    run(lambda step: seen.append(step) or 1)
    assert seen == list(range(50, 60))


@pytest.mark.parametrize("share", [0.01, 0.3, 0.6, 0.99])
def test_a_checkpoint_that_is_cut_off_is_named(share, tmp_path):
    content = (FORMATS / "checkpoint_fit_v2.pt").read_bytes()
    (path := tmp_path / "fit.pt").write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match="fit.pt is not a checkpoint, or it is damaged; delete"):
        train(checkpoint=path)
    path.rename(tmp_path / "0.pt")  # a sweep's own file, which no user should have to delete
    with _checkpoint.kept_in(tmp_path), pytest.warns(UserWarning, match="starts afresh"):
        assert len(train()[1]["nll"]) == 120


def test_a_full_disk_is_one_warning_and_the_training_goes_on(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"cannot write in {tmp_path}: No space left on device$"):
        train(checkpoint=tmp_path / "fit.pt")
    with _checkpoint.kept_in(tmp_path), pytest.warns(UserWarning, match="0.pt: No space left"):
        assert len(train()[1]["nll"]) == 120
    assert list(tmp_path.iterdir()) == []


def test_the_time_of_a_killed_attempt_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "Stopwatch", lambda: lambda: 100.0)
    with _checkpoint.kept_in(tmp_path), pytest.raises(Killed):
        loop(die_at=4)
    with _checkpoint.kept_in(tmp_path) as seconds:
        assert seconds() == 200


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"my notes"])
def test_a_file_that_is_no_checkpoint_is_left_alone(content, tmp_path):
    (path := tmp_path / "mine").write_bytes(content)
    with pytest.raises(ValueError, match="is not a checkpoint"):
        train(checkpoint=path)
    assert path.read_bytes() == content


def test_the_runs_of_a_sweep_checkpoint_by_themselves(tmp_path):
    die, log = str(tmp_path / "die"), str(tmp_path / "log")

    def run(seed):
        seen = []
        first = train(seen=seen)[1]["nll"]
        second = loop(die_at=4 if Path(die).exists() else None, seen=seen)[2]
        Path(log).write_text(str(seen))
        return {"total": first.sum() + sum(second) + torch.rand(())}

    Path(die).touch()
    with pytest.raises(RuntimeError, match="Killed"):
        pb.runs.sweep(run, {}, resume=tmp_path / "kept")
    Path(die).unlink()
    resumed = pb.runs.sweep(run, {}, resume=tmp_path / "kept")
    assert Path(log).read_text() == "[4, 5]"
    assert resumed.equals(pb.runs.sweep(run, {}))
    assert [path.suffix for path in (tmp_path / "kept").iterdir()] == [".pickle"]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(("name", "run", "left"), [("fit", train, 70), ("loop", loop, 2)])
def test_checkpoints_of_every_version_open(name, run, left, version, tmp_path):
    path, seen = tmp_path / "copy.pt", []
    path.write_bytes((FORMATS / f"checkpoint_{name}_v{version}.pt").read_bytes())
    assert_close(run(seen=seen, checkpoint=path), run(), rtol=1e-3, atol=1e-3)
    assert len(seen) == left


@pytest.mark.parametrize("version", [1, 2])
def test_a_default_model_goes_on_from_an_old_checkpoint_as_a_mean_field_one(version, tmp_path):
    path, seen = tmp_path / "copy.pt", []
    path.write_bytes((FORMATS / f"checkpoint_fit_v{version}.pt").read_bytes())
    resumed = train(seen=seen, checkpoint=path, model={"inference": "auto"})
    assert_close(resumed, train(), rtol=1e-3, atol=1e-3)
    assert len(seen) == 70


def test_an_old_checkpoint_can_be_killed_again(tmp_path):
    path, seen, default = tmp_path / "copy.pt", [], {"inference": "auto"}
    path.write_bytes((FORMATS / "checkpoint_fit_v2.pt").read_bytes())
    with pytest.raises(Killed):
        train(die_at=110, checkpoint=path, model=default)
    assert_close(train(seen=seen, checkpoint=path, model=default), train(), rtol=1e-3, atol=1e-3)
    assert len(seen) == 20


@pytest.mark.parametrize(
    ("method", "state"), [("sampling", ""), ("held_out", ""), ("held_out", "_state_v3")]
)
def test_a_default_fits_checkpoint_of_version_3_opens(method, state, tmp_path):
    path, seen = tmp_path / "copy.pt", []
    path.write_bytes((FORMATS / f"checkpoint_{method}_v3{state}.pt").read_bytes())
    before = torch.load(path, weights_only=True)["state"]["terms"]
    _, terms, mean = infer(method, seen=seen, checkpoint=path)
    assert seen == [32, 40]
    assert_close({name: term[:24] for name, term in terms.items()}, before, rtol=0, atol=0)
    expected = infer(method)[2]
    # Another library may give an eigenvector the other sign, and the sampler then other noise.
    assert_close(mean, expected, rtol=0, atol=0.2 if method == "sampling" else 0.01)
