import itertools

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Normal, kl_divergence
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import estimators
from pbnn_core.models.learned_mask import _RATE_FACTOR, _GatedNetwork, _Gates
from pbnn_core.models.training.step import Step
from tests.models.test_training import NoWaiting

X = torch.linspace(-1, 1, 20)[:, None]


def tiny():
    return pb.mlp(1, 1, 1, activation="tanh")


def selection(rule, x, y, device="cpu", **options):
    model = pb.PartialBayes(tiny, fraction=0, seed=0, **options).to(device)
    model.gates = _Gates(rule, model, [2], 0.3, (x, y, None), train_points=True)
    return model, model.gates


def by_hand(z, means, noise, x, y):
    """Each draw's log-likelihood of each row."""
    w = means + z * 0.3 * noise
    output = (w[:, 0:1] * x.T + w[:, 1:2]).tanh() * w[:, 2:3] + w[:, 3:4]
    return Normal(output, 0.5).log_prob(y.T)


@pytest.mark.parametrize("kind", [estimators.RLOO, estimators.DoubleCV, estimators.RODEO])
def test_the_gradient_is_that_of_the_sum_over_all_masks(kind, float64):
    x, y = X.double(), X.double().sin()
    model, _ = selection(pb.LearnedMask(x, y), x, y, likelihood=pb.GaussianLikelihood(0.5))
    means, noise = model.weight_layout.loc.detach(), torch.randn(6, 1, 4)
    logits, total = torch.randn(1, 4, requires_grad=True), 0
    for z in torch.tensor(list(itertools.product([0.0, 1.0], repeat=4))):
        loss = -by_hand(z, means, noise[:, 0], x, y).exp().mean(0).log().mean()
        total = total + Bernoulli(logits=logits).log_prob(z).sum().exp() * loss

    def f(z):
        return _GatedNetwork(model, means, torch.tensor(0.3).log(), noise).held_out_loss(
            z, x, y, None
        )

    estimator, mean = kind(), 0
    for _ in range(5):  # so that the control variates are not zero
        estimator(f, Bernoulli(logits=logits)).backward()
    for pair in torch.tensor(list(itertools.product([0.0, 1.0], repeat=8))).view(-1, 2, 1, 4):
        value = estimator.eval()(f, Bernoulli(logits=logits), draws=pair)
        chance = Bernoulli(logits=logits.detach()).log_prob(pair).sum().exp()
        mean = mean + chance * torch.autograd.grad(value, logits)[0]
    assert_close(mean, torch.autograd.grad(total, logits)[0])


def test_the_gated_elbo_charges_open_gates_their_kl_and_shut_ones_their_decay():
    options = {"likelihood": pb.GaussianLikelihood(0.5), "weight_decay": 3.0}
    model, _ = selection(pb.LearnedMask(X, X), X, X, **options)
    means, noise, z = (
        model.weight_layout.loc.detach(),
        torch.randn(6, 1, 4),
        torch.tensor([1.0, 0, 0, 1]),
    )
    kl = kl_divergence(Normal(means, 0.3), Normal(0, 1))
    expected = (z * kl + (1 - z) * 1.5 * means**2).sum()
    expected -= 2 * by_hand(z, means, noise[:, 0], X, X).mean(0).sum()
    log_std = torch.full((1, 4), 0.3).log()
    network = _GatedNetwork(model, means, log_std, noise)
    loss = network.negative_elbo(z.view(1, 1, 4), X, X, dataset_size=40)
    assert_close(loss.squeeze(), expected)


def test_the_probabilities_sum_to_the_budget_and_so_does_their_gradient(float64):
    _, gates = selection(pb.LearnedMask(X, X), X, X)
    gates.raw_logits.data = torch.tensor([[3.0, -1, 0.5, 2]]) / _RATE_FACTOR
    p = [gates.logits().sigmoid() for _ in range(3)][-1][0]
    assert_close(p.sum().item(), 2.0)
    slope = (p * (1 - p)).detach()
    expected = slope[0] * (torch.eye(4)[0] - slope / slope.sum())
    assert_close(torch.autograd.grad(p[0], gates.raw_logits)[0][0] / _RATE_FACTOR, expected)


@pytest.mark.parametrize(("objective", "wanted"), [("held_out", 1), ("elbo", 2)])
def test_held_out_rows_pick_the_weight_in_doubt_and_the_elbo_the_idle_one(objective, wanted):
    """Input 0 is well known, input 1 varies only in the held-out rows, and input 2 is never on."""
    x, held_out = torch.randn(200, 3) * torch.tensor([1, 1, 0]), torch.arange(200) < 100
    x[~held_out, 1] *= 0.03
    y = x[:, :1] + 0.7 * x[:, 1:2] + 0.3 * torch.randn(200, 1)
    rule = pb.LearnedMask(x, y, held_out=held_out, objective=objective, steps=250, lr=0.03)
    options = {"fraction": 1 / 3, "members": 3, "likelihood": pb.GaussianLikelihood(0.3), "seed": 0}
    model = pb.PartialBayes(lambda: nn.Linear(3, 1, bias=False), select=rule, **options)
    assert model.posterior()["weight"][1][:, 0].argmax(1).tolist() == [wanted] * 3


def learned(y=X, network=tiny, **options):
    rule = pb.LearnedMask(X, y, held_out=torch.arange(20) < 5, steps=8, batch_size=4)
    return pb.PartialBayes(network, select=rule, **{"fraction": 0.5, "seed": 0} | options), rule


def test_held_out_rows_train_the_gates_alone():
    """With a budget of every weight the gates cannot matter, so nothing else may change."""
    other = torch.where(torch.arange(20)[:, None] < 5, 9.0, X)
    assert_close(learned(fraction=1)[0].state_dict(), learned(other, fraction=1)[0].state_dict())
    assert not learned()[1].probabilities["0.bias"].equal(learned(other)[1].probabilities["0.bias"])


def test_counts_are_exact_and_a_seed_repeats():
    options = {"fraction": [0, 0.25, 0.75, 1], "prior": pb.ScaleMixturePrior()}
    before, model = torch.get_rng_state(), learned(**options)[0]
    assert model.bayesian_counts == (0, 1, 3, 4) and torch.get_rng_state().equal(before)
    assert_close(model.state_dict(), learned(**options)[0].state_dict(), rtol=0, atol=0)
    pb.PartialBayes(tiny, **options).load_state_dict(model.state_dict())


def test_fixed_points_keep_their_values():
    network = nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model, _ = learned(network=network, train_points=False, prior_center="start", members=2)
    for name, (mean, std) in model.posterior().items():
        assert ((mean == network.get_parameter(name)) | (std > 0)).all()
    assert pb.fit(model, X, X, steps=2).loss.isfinite().all()


def test_a_step_of_selection_never_waits_for_the_device():
    x = X.to("meta")
    model, gates = selection(pb.LearnedMask(x, x, batch_size=5), x, x, "meta")
    step = Step(model, gates, torch.optim.Adam(model.parameters()), 0, dataset_size=20, samples=1)
    step((x, x, None))
    with NoWaiting():
        assert all(term.is_meta for term in step((x, x, None)).values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": 0.001}, "on each side"),
        ({"held_out": torch.ones(3, dtype=torch.bool)}, "20 booleans"),
        ({"objective": "test"}, "objective must be one of"),
        ({"samples": 3}, "even"),
        ({"estimator": "RLOO"}, "must be an Estimator"),
        ({"y": X / (X > -1), "held_out": torch.arange(20) < 5}, "finite"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pb.PartialBayes(tiny, fraction=0.5, select=pb.LearnedMask(X, **{"y": X} | options))
