"""The paper's equations, against closed forms. The book's equation index points here."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.testing import assert_close

import pbnn_core as pb

pytestmark = pytest.mark.usefixtures("float64")
NOISE, PRIOR = 0.5, 0.7


def linear_problem(rows=50):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 3, generator=generator) + 0.5
    y = x @ torch.tensor([1.0, -2.0, 0.5]) + 0.3 + NOISE * torch.randn(rows, generator=generator)
    return x, y, torch.cat([x, torch.ones(rows, 1)], 1)


def linear_model(masks, **options):
    masks = torch.as_tensor(masks).bool()
    return pb.PartialBayes(
        lambda: pb.mlp(3, 1),
        members=len(masks),
        select={"0.weight": masks[:, None, :3], "0.bias": masks[:, 3:]},
        prior=pb.GaussianPrior(PRIOR),
        likelihood=pb.GaussianLikelihood(NOISE),
        inference="mean_field",
        seed=0,
        **options,
    )


def flat(model):
    pairs = model.posterior().values()
    return [torch.cat([pair[i].flatten(1) for pair in pairs], 1) for i in (0, 1)]


def exact_loss(mean, std, mask, phi, y):
    nll = -Normal(phi @ mean, NOISE).log_prob(y).sum() + (phi**2 @ std**2).sum() / (2 * NOISE**2)
    return nll + kl_divergence(Normal(mean[mask], std[mask]), Normal(0.0, PRIOR)).sum()


@pytest.mark.parametrize("kl", ["closed", "sampled"])
def test_a_linear_model_reaches_its_exact_posterior_for_every_mask(kl):
    x, y, phi = linear_problem()
    masks = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4)
    model = linear_model(masks, kl=kl)
    pb.fit(model, x, y, steps=3000, lr=0.03, samples=16, batch_size=16, schedule="cosine", seed=0)
    for mean, std, mask in zip(*flat(model), masks, strict=True):
        precision = phi.T @ phi / NOISE**2 + mask.diag() / PRIOR**2  # no prior on a point
        assert_close(mean, torch.linalg.solve(precision, phi.T @ y / NOISE**2), atol=5e-3, rtol=0)
        assert_close(std, mask * precision.diag().rsqrt(), atol=0, rtol=0.05)


@pytest.mark.parametrize("kl", ["closed", "sampled"])
def test_the_loss_is_the_divergence_minus_the_log_evidence(kl):
    x, y, phi = linear_problem(10)
    model = linear_model([[1, 0, 1, 0]], kl=kl, initial_std=0.1)
    (mean,), (std,) = flat(model)
    marked = std > 0
    basis, residual = phi[:, marked], y - phi[:, ~marked] @ mean[~marked]
    precision = basis.T @ basis / NOISE**2 + torch.eye(2) / PRIOR**2
    centre = torch.linalg.solve(precision, basis.T @ residual / NOISE**2)
    covariance = PRIOR**2 * basis @ basis.T + NOISE**2 * torch.eye(10)
    expected = kl_divergence(
        MultivariateNormal(mean[marked], std[marked].square().diag()),
        MultivariateNormal(centre, precision_matrix=precision),
    ) - MultivariateNormal(torch.zeros(10), covariance).log_prob(residual)
    assert_close(model.loss(x, y, dataset_size=10, samples=400_000), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("samples", [1, 10])
def test_std_gradients_match_the_closed_form(samples):
    """For the very noise that was drawn; each draw must keep its own."""
    x, y, phi = linear_problem()
    model = linear_model([[1, 1, 1, 1]], initial_std=0.3)
    (mean,), (std,) = flat(model)
    generator = torch.Generator()
    model.loss(
        x, y, dataset_size=50, samples=samples, generator=generator.manual_seed(1)
    ).backward()
    eps = torch.randn(samples, 4, generator=generator.manual_seed(1))
    by_weight = ((mean + std * eps) @ phi.T - y) @ phi / NOISE**2
    assert_close(
        model.weight_posterior.log_std.grad,
        (by_weight * std * eps).mean(0) + (std / PRIOR) ** 2 - 1,
    )
    assert_close(model.weight_layout.loc.grad[0], by_weight.mean(0) + mean / PRIOR**2)


def test_the_sampled_gradient_is_unbiased_for_points_and_posterior():
    x, y, phi = linear_problem()
    model = linear_model([[0, 1, 0, 1]], kl="sampled", initial_std=0.3)
    mean, std = (t[0].requires_grad_() for t in flat(model))
    exact_loss(mean, std, std > 0, phi, y).backward()
    model.loss(x, y, dataset_size=50, samples=100_000).backward()
    assert_close(model.weight_layout.loc.grad[0], mean.grad, atol=1.5, rtol=0)
    assert_close(model.weight_posterior.log_std.grad, (std * std.grad)[std > 0], atol=2, rtol=0)


def test_fraction_zero_is_a_plain_network_under_adam():
    x, y, _ = linear_problem()
    network = pb.mlp(3, 8, 8, 1, activation="tanh")
    model = pb.PartialBayes(
        network, fraction=0, likelihood=pb.GaussianLikelihood(NOISE), inference="mean_field"
    )
    history = pb.fit(model, x, y, steps=60, lr=0.01, samples=3)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for step in range(60):
        optimizer.zero_grad()
        loss = -Normal(network(x)[:, 0], NOISE).log_prob(y).sum()
        assert_close(history.nll[step, 0], loss.detach())
        loss.backward()
        optimizer.step()
    assert not history.kl.any()
    for name, (mean, _) in model.posterior().items():
        assert_close(mean[0], network.get_parameter(name).detach())


@pytest.mark.parametrize("masks", [[[1, 1, 1, 1]], [[1, 0, 0, 1]], [[1, 0, 0, 1], [0, 1, 0, 0]]])
def test_the_prediction_averages_members_and_draws(masks):
    x, _, phi = linear_problem(5)
    model = linear_model(masks, initial_std=0.2)
    mean, std = flat(model)
    pred = model.predict(x, samples=20_000, seed=0)
    epistemic = (mean @ phi.T).var(0, correction=0) + (std**2 @ phi.T**2).mean(0)
    assert_close(pred.mean[:, 0], (mean @ phi.T).mean(0), atol=0.02, rtol=0)
    assert_close(pred.epistemic_std[:, 0], epistemic.sqrt(), atol=0, rtol=0.03)
    assert_close(pred.std**2, pred.epistemic_std**2 + NOISE**2)


@given(st.floats(-50, 50), st.floats(-30, 4.5), st.floats(0.01, 100))
def test_the_closed_form_kl_is_torchs(mean, log_std, prior_std):
    mean, log_std = torch.tensor(mean), torch.tensor(log_std)
    expected = kl_divergence(Normal(mean, log_std.exp()), Normal(0.0, prior_std))
    assert_close(pb.GaussianPrior(prior_std).kl(mean, log_std), expected)


def test_weight_decay_pulls_only_the_points():
    x, y, _ = linear_problem()
    model = linear_model([[1, 0, 1, 0]], weight_decay=3.0)
    (mean,), (std,) = flat(model)
    decay = model.loss_terms(x, y, dataset_size=50)["decay"]
    assert_close(decay[0], 1.5 * mean[std == 0].square().sum())


def test_learned_noise_finds_each_targets_std():
    x = torch.randn(2000, 1)
    y = x + torch.tensor([0.1, 2.0]) * torch.randn(2000, 2)
    likelihood = pb.GaussianLikelihood(outputs=2)
    model = pb.PartialBayes(
        nn.Linear(1, 2), fraction=[0, 1], likelihood=likelihood, inference="mean_field"
    )
    pb.fit(model, x, y, steps=500, lr=0.05, schedule="cosine")
    assert_close(model.likelihood.std, (y - x).std(0).expand(2, 2), atol=0, rtol=0.02)
    assert likelihood.std.tolist() == [[1, 1]]


def test_the_radial_activation_is_exp_of_minus_the_square():
    bump = pb.mlp(1, 1, 1, activation="rbf")[1]
    z = torch.linspace(-40, 40, 101, requires_grad=True)
    assert_close(bump(z), (-(z**2)).exp(), atol=1e-15, rtol=1e-12)
    assert torch.autograd.gradcheck(bump, z) and torch.autograd.gradgradcheck(bump, z)
    assert bump(z.float()).min() ** 2 > torch.finfo(torch.float32).tiny
    assert bump(torch.tensor(1.0)) == pytest.approx(1 / math.e)
