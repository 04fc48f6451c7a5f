import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core.kernels import RBF, Linear, Matern, Periodic
from pbnn_core.scores import kl_surrogate

pytestmark = pytest.mark.usefixtures("float64")
PAIRS = [
    (2, RBF([0.5, 2.0], variance=3.0), 3 * theirs.RBF([0.5, 2.0])),
    *[(2, Matern(0.7, nu=nu), theirs.Matern(0.7, nu=nu)) for nu in (0.5, 1.5, 2.5)],
    (1, Periodic(0.8, period=1.3), theirs.ExpSineSquared(0.8, 1.3)),
    (
        3,
        Linear(2.0) * RBF() + Matern(),
        0.25 * theirs.DotProduct(1e-12) * theirs.RBF() + theirs.Matern(),
    ),
]


@pytest.mark.parametrize(("size", "ours", "reference"), PAIRS)
@given(seed=st.integers(0, 999))
def test_the_gp_agrees_with_scikit_learn(size, ours, reference, seed):
    torch.manual_seed(seed)
    x, y, new = torch.randn(8, size), torch.randn(8), torch.randn(3, size)
    gp = pb.GaussianProcess(ours, noise_std=0.3)
    other = GaussianProcessRegressor(reference, alpha=0.09, optimizer=None).fit(x, y)
    close = {"atol": 1e-5, "rtol": 1e-5}
    assert_close(
        gp.log_marginal_likelihood(x, y).item(), other.log_marginal_likelihood_value_, **close
    )
    assert_close(
        gp.posterior(x, y, new), [*map(torch.tensor, other.predict(new, return_cov=True))], **close
    )


def test_a_fit_reaches_the_optimum_that_scikit_learn_finds():
    x = 6 * torch.rand(40, 1)
    y, kernel = x.sin() + 0.2 * torch.randn(40, 1), RBF()
    gp = pb.GaussianProcess(kernel).fit(x, y)
    other = GaussianProcessRegressor(1.0 * theirs.RBF() + theirs.WhiteKernel(0.01)).fit(x, y)
    assert abs(gp.log_marginal_likelihood(x, y) - other.log_marginal_likelihood_value_) < 1e-3
    assert kernel.log_lengthscale == 0  # the caller's kernel was copied
    pred, (mean, covariance) = gp.predict(x, y, x + 3, 20_000, seed=0), gp.posterior(x, y, x + 3)
    assert_close(pred.mean[:, 0], mean, atol=0.03, rtol=0)
    assert_close(pred.epistemic_std[:, 0], covariance.diag().sqrt(), atol=0, rtol=0.03)


def test_a_kernel_sees_only_its_columns():
    x = torch.randn(5, 3)
    assert_close(RBF(columns=[2])(x, x), RBF()(x[:, 2:], x[:, 2:]))


@pytest.mark.parametrize("implicit", [False, True])
def test_a_linear_network_reaches_the_exact_posterior_of_a_linear_prior(implicit):
    """Orthogonal columns make that posterior factorise, so the network can be exact."""
    x = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]) * torch.tensor([1, 0.3])
    y, gp = x @ torch.tensor([[1.0], [-2.0]]), pb.GaussianProcess(Linear(), noise_std=0.7)
    prior = (lambda x, count: torch.randn(count, 2) @ x.T) if implicit else gp
    model = pb.PartialBayes(
        lambda: torch.nn.Linear(2, 1, bias=False),
        fraction=1,
        members=2,
        likelihood=pb.GaussianLikelihood(0.7),
        initial_std=0.3,
        seed=0,
    )
    objective = pb.FunctionalELBO(prior, measure=(-2, 2), points=2, noise_std=0.05)
    options = {"steps": 300, "lr": 0.05, "samples": 150, "schedule": "cosine", "seed": 0}
    assert not pb.fit(model, x, y, objective=objective, **options).kl.any()
    mean, covariance = gp.posterior(x, y, torch.eye(2))
    exact = [part.expand(2, 1, 2) for part in (mean, covariance.diag().sqrt())]
    assert_close(list(model.posterior()["weight"]), exact, atol=0.08, rtol=0)


@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize("samples", [4, 30])  # fewer than the six inputs, and more
def test_a_fitted_gaussian_has_the_gradient_of_the_closed_form_kl(implicit, samples):
    x, drawn = torch.randn(6, 1), 1 + torch.randn(80, 6)
    values, gp = torch.randn(2, samples, 6, requires_grad=True), pb.GaussianProcess(RBF())
    prior = (lambda x, count: drawn) if implicit else gp
    objective = pb.FunctionalELBO(prior, measure=(0, 1), noise_std=0.3, estimator="gaussian")
    (ours,) = torch.autograd.grad(objective.kl(values, x, None).sum(), values)

    noise = 0.09 * torch.eye(6)
    mean, K = (drawn.mean(0), drawn.T.cov()) if implicit else (torch.zeros(6), gp.kernel(x, x))
    p = MultivariateNormal(mean, K + noise)
    total = sum(
        -p.log_prob(f).mean() - MultivariateNormal(f.mean(0), f.T.cov() + noise).entropy()
        for f in values
    )
    assert_close(ours, torch.autograd.grad(total, values)[0])


def test_a_posterior_that_is_its_implicit_prior_is_hardly_pushed_with_few_samples():
    std, size = torch.tensor(1.0, requires_grad=True), 40
    objective = pb.FunctionalELBO(lambda x, count: torch.randn(count, size), measure=(0, 1))
    objective.kl(std * torch.randn(20, size + 1, size), torch.rand(size, 1), None).mean().backward()
    assert abs(std.grad) < 0.15 * size


@pytest.mark.parametrize("estimator", [None, "gaussian"])
@pytest.mark.parametrize("std", [0.2, 1.0, 2.0])
def test_an_implicit_prior_pulls_a_narrow_or_a_wide_posterior_as_its_density_does(estimator, std):
    """Less the entropy's, the KL's slope in the log of q's std is size * std ** 2."""
    log_std, size = torch.tensor(std).log().requires_grad_(), 30
    objective = pb.FunctionalELBO(
        lambda x, count: torch.randn(count, size),
        measure=(0, 1),
        noise_std=1e-4,
        estimator=estimator,
    )
    for _ in range(8):
        objective.kl(log_std.exp() * torch.randn(60, size), torch.rand(size, 1), None).backward()
    assert 0.8 < (log_std.grad / 8 + size) / (size * std**2) < 1.2


def test_a_fit_names_a_singular_covariance():
    gp = pb.GaussianProcess(RBF(), noise_std=1e-12, learn_noise=False)
    with pytest.raises(FloatingPointError, match="singular"):
        gp.fit(torch.zeros(5, 1), torch.randn(5), steps=3)


def test_an_implicit_prior_needs_no_noise():
    values, drawn = torch.randn(40, 3, requires_grad=True), 2 * torch.randn(40, 3)
    objective = pb.FunctionalELBO(lambda x, count: drawn, measure=(0, 1), noise_std=0)
    kls = objective.kl(values, torch.rand(3, 1), None), kl_surrogate(values, prior_samples=drawn)
    assert_close(*(torch.autograd.grad(kl, values) for kl in kls))


@pytest.mark.parametrize("linear", [False, True])
def test_the_piecewise_prior(linear):
    f = pb.PiecewisePrior(linear=linear)(torch.tensor([[0.0], [0.2], [0.3], [0.4], [1.0]]), 20_000)
    unbroken = (f[:, 1] + f[:, 3] - 2 * f[:, 2]).abs() < 1e-9
    assert abs(unbroken.double().mean() - torch.tensor(-3 * 0.2).exp()) < 0.015
    assert f.min() >= 0 and f.max() <= 1 and (f.mean(0) - 0.5).abs().max() < 0.01
    assert (f[:, [0, -1]].var(0) - 1 / 12).abs().max() < 0.003
    assert (f[unbroken, 1] == f[unbroken, 2]).all() != linear


def test_bad_input_is_named():
    x, gp = torch.randn(6, 2), pb.GaussianProcess(RBF())

    def train(prior=gp, measure=(0, 1), fraction=0.5, samples=30, **options):
        model = pb.PartialBayes(pb.mlp(2, 4, 1), fraction=fraction, inference="mean_field")
        objective = pb.FunctionalELBO(prior, measure=measure, **options)
        pb.fit(model, x, x[:, :1], objective=objective, samples=samples, steps=1)

    for call, message in [
        (lambda: train(samples=1), "samples of at least 10"),
        (lambda: train(samples=26), "6 rows and 20 points need samples of at least 27"),
        (lambda: train(pb.PiecewisePrior(), samples=26), "samples of at least 27"),
        (lambda: train(fraction=0), "Bayesian weights in every member"),
        (lambda: train(prior=RBF()), "GaussianProcess or a function"),
        (lambda: train(prior=lambda x, count: x), r"prior must return .*\(88, 26\)"),
        (lambda: train(estimator="ssge"), "estimator .*gaussian"),
        (lambda: train(noise_std=0), "noise_std"),
        (lambda: train(pb.PiecewisePrior(), noise_std=0, estimator="gaussian"), "noise_std"),
        (lambda: train(measure=(1, 0)), "low, high"),
        (lambda: train(measure=([0, 0, 0], 1)), "one number or 2"),
        (lambda: gp.fit(x, x), r"y must have shape \[6\]"),
        (lambda: gp.posterior(x, x[:, 0], x[:, :1]), "2 columns"),
        (lambda: RBF([1, 2, 3])(x, x), "3 length-scales"),
        (lambda: RBF() * 2, "see variance="),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
