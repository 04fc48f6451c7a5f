"""A step of training or sampling copies nothing from the host, and never waits for the device."""

import collections

import pytest
import torch
from torch import nn

import pbnn_core as pb
from pbnn_core import _progress
from tests.pretend_gpu import pretend_gpu
from tests.pretend_graph import Runtime

X = torch.linspace(-2, 2, 22)[:, None]
Y = X.sin()
STEPS = 13  # the loss is looked at after the last, and after every fiftieth


class Counter(Runtime):
    """It stands in for the progress bar too, which tells it where each step ends."""

    is_watching, step = True, None

    def __init__(self):
        super().__init__()
        self.waits, self.steps = collections.Counter(), 0

    def wait(self):
        self.waits[self.step] += 1

    def __enter__(self):
        self.step = 1
        return self

    def update(self):
        self.steps, self.step = self.step, self.step + 1

    def __exit__(self, *error):
        self.step = None


@pytest.fixture
def steps_that_wait(monkeypatch):
    """Of the loop with this label, in ``work(device)``. The steps count from 1."""

    def count(work, label="fit", steps=STEPS):
        counter, bar = Counter(), _progress.bar
        monkeypatch.setattr(
            _progress, "bar", lambda n, own, **k: counter if own == label else bar(n, own, **k)
        )
        with pretend_gpu(counter) as device:
            work(device)
        assert counter.steps == steps
        return {step for step in counter.waits if step and step <= steps}

    return count


def mlp():
    return pb.mlp(1, 5, 1)


def stateful():
    return nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))


def fitting(network=mlp, y=Y, method="as given", options=None, **made):
    def work(device):
        model = pb.PartialBayes(network, members=2, seed=0, **made).to(device)
        history = pb.fit(model, X, y, steps=STEPS, seed=0, **options or {})
        assert history.state.get("method", "as given") == method

    return work


GIVEN = {"prior": pb.GaussianPrior(), "likelihood": pb.GaussianLikelihood(1.0)}
BATCHES = {"batch_size": 5, "weights": Y[:, 0].abs(), "schedule": "cosine", "samples": 2}


@pytest.mark.parametrize(
    "work",
    [
        fitting(inference="mean_field", options=BATCHES),
        fitting(stateful, inference="mean_field", kl="sampled", prior_center="start"),
        fitting(inference="laplace", weight_decay=1.0, options={"condition": False}, **GIVEN),
    ],
    ids=["mean field", "any module", "to the mode"],
)
def test_adam_waits_only_to_look_at_the_loss(steps_that_wait, work):
    assert steps_that_wait(work) == {STEPS}


@pytest.mark.parametrize(
    "work",
    [
        fitting(method="sampling"),
        fitting(lambda: pb.mlp(1, 5, 2), (X[:, 0] > 0).long(), "sampling"),
        fitting(method="held out", options=BATCHES),
    ],
    ids=["sampling", "sampling classes", "held out"],
)
def test_a_default_fit_also_waits_for_soaps_new_axes(steps_that_wait, work):
    assert steps_that_wait(work) == {10, STEPS}


def test_hmc_waits_only_to_check_its_start_and_its_rounding(steps_that_wait):
    def work(device):
        model = pb.PartialBayes(mlp, fraction=[0.3, 1], inference="mean_field").to(device)
        pb.HMCReference(model, X, Y, chains=2, warmup=4, draws=4, steps=2, seed=0)

    assert steps_that_wait(work, "hmc", 8) == {1, 5}


@pytest.mark.parametrize(
    "fault", [lambda loss: loss * float(loss.sum() > 0), lambda loss: loss * torch.ones(2).to(loss)]
)
def test_a_planted_wait_and_a_planted_copy_are_counted(steps_that_wait, fault):
    def objective(model, *batch, **options):
        return {name: fault(term) for name, term in model.loss_terms(*batch, **options).items()}

    work = fitting(inference="mean_field", options={"objective": objective})
    assert steps_that_wait(work) == set(range(1, STEPS + 1))
