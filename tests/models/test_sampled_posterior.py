"""HMC over the Bayesian weights; and what it shares with the Laplace posterior."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pbnn_core as pb
from tests.pretend_gpu import pretend_gpu

X = torch.linspace(-1, 2, 12)[:, None]
FORMATS = Path(__file__).parents[1] / "formats"
SHORT = {"laplace": {}, "mcmc": {"draws": 4, "warmup": 2, "steps": 2}}
unmixed = pytest.mark.filterwarnings("ignore:the chains have not mixed")


def test_a_linear_model_gets_its_exact_conditional_posterior(float64):
    x, network = torch.randn(12, 3), nn.Linear(3, 1)
    y, design = x.sum(1), torch.cat([x, torch.ones(12, 1)], 1)
    options = {"likelihood": pb.GaussianLikelihood(2.0), "prior": pb.GaussianPrior(0.5)}
    model = pb.PartialBayes(network, fraction=[0.5, 0, 1], inference="mcmc", seed=0, **options)
    report = model.condition(x, y, chains=40, draws=100, warmup=60, steps=4, step_size=0.3, seed=0)
    assert (report["r_hat"] < 1.05).all() and (report["effective_sample_size"] > 500).all()
    start = torch.cat([network.weight[0], network.bias]).detach()
    draws = model.draw_weights(20_000).detach()
    for member, variance in ((0, 0.5), (2, 0.25)):
        mask = draws[:, member].std(0) > 1e-9
        subset, rest = design[:, mask], y - design[:, ~mask] @ start[~mask]
        exact = torch.linalg.inv(subset.T @ subset / 4 + torch.eye(int(mask.sum())) / variance)
        mean = exact @ subset.T @ rest / 4
        assert_close(draws[:, member, mask].T.cov(), exact, atol=0.03, rtol=0)
        assert_close(draws[:, member, mask].mean(0), mean, atol=0.04, rtol=0)
    assert_close(model[2].predict(x, 1000).mean[:, 0], design @ mean, atol=0.1, rtol=0)
    marginals = [
        torch.cat([part[2].flatten() for part in kind])
        for kind in zip(*model.posterior().values(), strict=True)
    ]
    assert_close(marginals, [mean, exact.diag().sqrt()], atol=0.04, rtol=0)


def build(inference, **options):
    options = {"fraction": [0.3, 0, 1], "seed": 0} | options
    return pb.PartialBayes(lambda: pb.mlp(1, 3, 1), inference=inference, **options)


def conditioned(inference, device="cpu", **options):
    model = build(inference, **options).to(device)
    pb.fit(model, X, X.sin(), steps=5, condition=False, seed=0)
    model.condition(X, X.sin(), seed=0, **SHORT[inference])
    return model


@unmixed
def test_batches_and_a_loader_give_the_same_chains(float64):
    loader = DataLoader(TensorDataset(X, X), 5, shuffle=True)
    models = [build("mcmc", prior=torch.distributions.Laplace(0, 1)) for _ in range(3)]
    models[0].condition(X, X, seed=0, **SHORT["mcmc"])
    models[1].condition(X, X, batch_size=5, seed=0, **SHORT["mcmc"])
    models[2].condition(loader, seed=0, **SHORT["mcmc"])
    assert models[0].weight_posterior.std().min() > 0
    for other in models[1:]:
        assert_close(other.state_dict(), models[0].state_dict())


def test_chains_that_have_not_mixed_give_a_warning():
    model = build("mcmc")
    with pytest.warns(UserWarning, match="have not mixed: R-hat of the predictions is up to"):
        model.condition(X, X, draws=20, warmup=0, steps=1, step_size=1e-4, seed=0)
    assert (model.diagnostics["r_hat"] > 1.05).tolist() == [True, False, True]
    assert model[1:].diagnostics["r_hat"].equal(model.diagnostics["r_hat"][1:])


@unmixed
@pytest.mark.parametrize("inference", SHORT)
def test_a_saved_posterior_opens_and_its_members_can_be_picked(inference):
    model = conditioned(inference)
    other = build(inference, fraction=[1, 1, 0.1], seed=1)
    other.load_state_dict(model.state_dict())
    assert_close(other.predict(X, seed=0).std, model.predict(X, seed=0).std, rtol=0, atol=0)
    for name, (mean, std) in model.posterior().items():
        assert_close(model[[2, 0]].posterior()[name], (mean[[2, 0]], std[[2, 0]]))


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("inference", SHORT)
def test_a_state_dict_of_version_2_predicts_what_it_did(inference, is_named):
    saved = torch.load(FORMATS / f"partial_bayes_{inference}_v2.pt", weights_only=True)
    expected = json.loads((FORMATS / "partial_bayes_v2.json").read_text())[inference]
    model = build(inference if is_named else "auto", fraction=[1, 1, 0.1], seed=1)
    for _ in range(2):  # the second time, it has inferred units and a prior of its own
        model.load_state_dict(saved)
        pred = model.predict(X, seed=0)
        assert_close(
            torch.stack([pred.mean, pred.std]), torch.tensor(expected), rtol=1e-3, atol=1e-4
        )
        assert_close(model.state_dict(), saved)
        model = build(inference if is_named else "auto")
        pb.fit(model, X, 100 * X, steps=1, condition=False)


@unmixed
def test_one_familys_state_does_not_load_into_another():
    with pytest.raises(RuntimeError, match="posterior.draws"):
        build("laplace").load_state_dict(conditioned("mcmc").state_dict())


@unmixed
@pytest.mark.parametrize("inference", SHORT)
def test_new_training_discards_the_posterior_and_a_failure_keeps_it(inference):
    model = conditioned(inference, select="importance")
    before = model.state_dict()
    with pytest.raises(TypeError):
        model.condition(X, X, seed=1, nonsense=1)
    assert_close(model.state_dict(), before)
    pb.fit(model, X, X, steps=1, condition=False)
    with pytest.raises(RuntimeError, match="no posterior yet"):
        model.predict(X)


@unmixed
@pytest.mark.parametrize("inference", SHORT)
def test_it_stays_on_a_pretend_gpu(inference):
    with pretend_gpu() as device:
        model = conditioned(inference, device, select="importance")
        assert model.predict(X).interval(0.9)[0].is_cuda and model[2](X, 2).is_cuda
