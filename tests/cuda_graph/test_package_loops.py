"""The package's long loops are replayed, in silence, and end where eager ones do."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pbnn_core as pb
from pbnn_core import _checkpoint, _cuda_graph, estimators, scores
from tests.pretend_gpu import pretend_gpu
from tests.pretend_graph import Runtime

X = torch.linspace(-2, 2, 22)[:, None]
Y = X.sin()
STEPS = 12
#: Three calls come before the capture, and each of the three compared ones is replayed twice.
ALL_REPLAYED = STEPS - 3 + 3, []


def mlp():
    return pb.mlp(1, 5, 1, activation="rbf")


def stateful():
    return nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))


def build(device, network=mlp, **options):
    return pb.PartialBayes(
        network, fraction=[0.3, 1], inference="mean_field", seed=0, **options
    ).to(device)


def fitted(model, x=X, y=Y, **options):
    history = pb.fit(model, x, y, **({"steps": STEPS, "seed": 0} | options))
    return model.state_dict(), history.terms, history.state["adam"], history.state["streams"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {"schedule": "cosine", "samples": 3}),
        ({"network": stateful}, {"batch_size": 5, "weights": Y[:, 0].abs()}),
        ({"kl": "sampled", "weight_decay": 1.0, "prior_center": "start"}, {}),
        ({"train_points": False, "likelihood": pb.StudentTLikelihood()}, {}),
        ({"prior": torch.distributions.Laplace(0, 1)}, {"schedule": lambda step: 0.9**step}),
    ],
)
def test_fit_is_replayed(against_eager, model, options):
    assert against_eager(lambda device: fitted(build(device, **model), **options)) == ALL_REPLAYED


@pytest.mark.parametrize(
    ("method", "network", "options", "runs"),
    [
        ("sampling", mlp, {}, 1),
        ("held out", mlp, {"lr": 0.01}, 2),  # once with each lasso
        ("held out", stateful, {"batch_size": 5}, 2),
    ],
)
def test_a_default_fit_is_replayed(against_eager, method, network, options, runs):
    def work(device):
        model = pb.PartialBayes(network, members=2, seed=0).to(device)
        history = pb.fit(model, X, Y, steps=STEPS, seed=0, **options)
        assert history.state["method"] == method
        return model.state_dict(), history.terms

    descent = math.ceil(0.15 * STEPS) if method == "sampling" else 0  # which is not replayed
    assert against_eager(work) == (runs * ALL_REPLAYED[0] - descent, [])


def test_fit_is_replayed_in_float64(against_eager, float64):
    assert against_eager(lambda device: fitted(build(device))) == ALL_REPLAYED


def test_a_loaders_short_batch_is_not_replayed(against_eager):
    loader = DataLoader(TensorDataset(X, Y), 6, shuffle=True)  # 6, 6, 6 and 4 rows
    replays, messages = against_eager(lambda device: fitted(build(device), loader, None))
    assert (replays, messages) == (ALL_REPLAYED[0] - STEPS // 4, [])


def test_a_replayed_fit_goes_on_from_a_checkpoint(monkeypatch, tmp_path):
    def interrupt(step):
        if step == 55:
            raise KeyboardInterrupt
        return 1.0

    monkeypatch.setattr(_checkpoint, "SECONDS", 0)
    monkeypatch.setattr(_cuda_graph, "FEWEST_CALLS", 10)
    options, runtime = {"steps": 62, "batch_size": 5, "schedule": lambda step: 1.0}, Runtime()
    with pretend_gpu(runtime) as device:
        expected = fitted(build(device), **options)
        options["checkpoint"] = tmp_path / "fit.pt"
        with pytest.raises(KeyboardInterrupt):
            fitted(build(device), **(options | {"schedule": interrupt}))
        resumed = fitted(build(device), **options)
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)
    assert runtime.captures == 3


def test_a_short_fit_captures_nothing():
    with pretend_gpu(runtime := Runtime()) as device:
        fitted(build(device), steps=100)
    assert runtime.captures == 0


@pytest.mark.parametrize("capturable", [False, True])
def test_a_users_objective_is_replayed_only_if_it_says_so(against_eager, capturable):
    def objective(*args, **options):
        return pb.PartialBayes.loss_terms(*args, **options)

    if capturable:
        objective.capturable = True
    outcome = against_eager(lambda device: fitted(build(device), objective=objective))
    assert outcome == (ALL_REPLAYED if capturable else (0, []))


def test_a_layer_that_counts_its_calls_is_not_frozen(against_eager):
    class Annealed(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * (1 if self.calls < 12 else 2)

    replays, (message,) = against_eager(
        lambda device: fitted(build(device, lambda: Annealed(1, 1)))
    )
    assert replays == 0 and "a Python value" in message


def test_a_learned_mask_is_replayed(against_eager):
    def work(device):
        rule = pb.LearnedMask(X, Y, steps=STEPS, batch_size=3)
        model = pb.PartialBayes(lambda: mlp().to(device), fraction=0.3, select=rule, seed=0)
        return model.state_dict(), rule.probabilities

    assert against_eager(work) == ALL_REPLAYED


def test_the_hmc_reference_is_replayed(against_eager):
    def work(device):
        options = {"chains": 2, "draws": 4, "warmup": 4, "steps": 4, "step_size": 0.01, "seed": 0}
        return pb.HMCReference(build(device), X, Y, **options).chains.draws

    replays, messages = against_eager(work)
    assert replays > 10 and not messages


@pytest.mark.parametrize("kind", [scores.Sliced, scores.Denoising, scores.NoiseConditional])
def test_a_neural_score_estimator_is_replayed(against_eager, kind):
    def work(device):
        x = torch.randn(30, 2, device=device)
        return kind(hidden=[4], steps=STEPS - 1, seed=0).fit(x)(x)

    assert against_eager(work, exact=False) == ALL_REPLAYED


def test_the_tabular_regressor_is_replayed(against_eager):
    def work(device):
        x = torch.linspace(-1, 1, 40)[:, None].numpy()
        model = pb.PBNNRegressor(hidden=(4,), steps=STEPS, device=str(device), random_state=0)
        return model.fit(x, x[:, 0]).model_.weight_layout.loc.detach()

    assert against_eager(work) == (2 * ALL_REPLAYED[0], [])  # once with each lasso


@pytest.mark.parametrize(
    ("name", "likelihood"),
    [(name, "bernoulli") for name in ("RLOO", "ARMS", "DoubleCV")]
    + [(name, "gaussian") for name in ("DisARM", "RELAX", "RODEO")],
)
def test_a_vae_is_replayed_between_measurements(against_eager, name, likelihood):
    def work(device):
        model = pb.BinaryVAE(6, latents=3, hidden=[4], likelihood=likelihood, seed=0).to(device)
        estimator = getattr(estimators, name)(2)
        optimizer = torch.optim.Adam(model.parameters(), 2**-7, fused=True)

        def update(batch):
            optimizer.zero_grad()
            (-model.elbo(batch, estimator).sum()).backward()
            optimizer.step()

        step = pb.runs.graphed(update, device)
        for batch in torch.rand(STEPS, 5, 6, device=device).round():
            step(batch)
            coins = torch.distributions.Bernoulli(logits=model.encoder(batch).detach())
            estimators.gradient_variance(estimator, lambda x: x.sum(-1), coins, repeats=2, seed=0)
        return model.state_dict(), estimator.state_dict()

    assert against_eager(work, exact=False) == ALL_REPLAYED
