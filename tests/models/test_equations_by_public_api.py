"""Draws, the expected cost and the ensemble's density, against closed forms."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, MixtureSameFamily, Normal
from torch.testing import assert_close

import pbnn_core as pb

pytestmark = pytest.mark.usefixtures("float64")
NOISE = 0.5


def three_weights():
    """A linear model whose middle weight is a point."""
    return pb.PartialBayes(
        nn.Linear(3, 1, bias=False),
        select={"weight": torch.tensor([[True, False, True]])},
        likelihood=pb.GaussianLikelihood(NOISE),
        inference="mean_field",
        initial_std=0.3,
    )


def mean_and_std(model):
    return [part.flatten().clone() for part in model.posterior()["weight"]]


def gradients(model, cost):
    """In the means and the log stds, read from the effect of one plain step of descent."""
    mean, std = mean_and_std(model)
    cost.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    new_mean, new_std = mean_and_std(model)
    return mean - new_mean, (std / new_std)[std > 0].log()


def test_a_draw_is_the_mean_plus_the_std_times_standard_noise():
    model = three_weights()
    mean, std = mean_and_std(model)
    draws = model.forward(torch.eye(3), 50_000).detach().view(-1, 3)
    noise = ((draws - mean) / std)[:, std > 0]
    levels = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95])
    assert (noise.quantile(levels, 0).T - Normal(0.0, 1.0).icdf(levels)).abs().max() < 0.04
    assert_close(noise.T.cov(), torch.eye(2), atol=0.03, rtol=0)
    assert (draws[:, 1] == mean[1]).all()


def test_a_gradient_passes_through_the_draws_by_the_chain_rule():
    model = three_weights()
    mean, std = mean_and_std(model)
    draws = model.forward(torch.eye(3), 4).view(4, 3)
    by_mean, by_log_std = gradients(model, draws.sin().sum())
    draws = draws.detach()
    assert_close(by_mean, draws.cos().sum(0))
    assert_close(by_log_std, (draws.cos() * (draws - mean)).sum(0)[std > 0])


def test_the_nll_term_and_its_gradient_are_those_of_the_expected_cost():
    model, x, y = three_weights(), torch.randn(4, 3), torch.randn(4)
    mean, std = mean_and_std(model)
    expected = -Normal(x @ mean.requires_grad_(), NOISE).log_prob(y).sum()
    expected = expected + (x**2 @ std**2).sum() / (2 * NOISE**2)
    nll = model.loss_terms(x, y, dataset_size=4, samples=200_000)["nll"].sum()
    assert_close(nll, expected, atol=0, rtol=0.005)
    assert_close(gradients(model, nll)[0], torch.autograd.grad(expected, mean)[0], atol=0.1, rtol=0)


def test_an_ensemble_predicts_the_equal_mixture_of_its_members_draws():
    outputs, y = torch.randn(4, 3, 5, 1), torch.randn(5, 1)  # draws, members, rows, outputs
    pred = pb.Predictive(outputs, pb.GaussianLikelihood(NOISE))
    mixture = MixtureSameFamily(Categorical(torch.ones(12)), Normal(outputs.view(12, 5).T, NOISE))
    assert_close(pred.log_prob(y), mixture.log_prob(y[:, 0]))
    assert_close(pred.mean[:, 0], mixture.mean)
    assert_close(pred.std[:, 0], mixture.stddev)
