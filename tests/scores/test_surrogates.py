import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

from pbnn_core import scores

pytestmark = pytest.mark.usefixtures("float64")


def slope(total, parameter):
    return torch.autograd.grad(total.mean(), parameter, retain_graph=True)[0]


@given(st.integers(0, 999), st.integers(1, 5))
def test_an_affine_map_of_anything_has_the_gradient_of_its_log_determinant(seed, size):
    torch.manual_seed(seed)
    matrix = (torch.eye(size) + 0.2 * torch.randn(size, size)).requires_grad_()
    x = (torch.rand(40, size) ** 3 @ matrix + matrix[0]) * torch.logspace(-5, 5, size)
    assert_close(slope(scores.entropy_surrogate(x), matrix), matrix.detach().inverse().T)


def test_the_information_of_correlated_gaussians_in_32_dimensions():
    rho, (x, noise) = torch.tensor(0.8, requires_grad=True), torch.randn(2, 5, 256, 32)
    total = scores.mutual_information_surrogate(x, rho * x + (1 - rho**2).sqrt() * noise)
    assert total.shape == (5,)
    assert slope(total, rho).item() == pytest.approx(32 * 0.8 / 0.36, rel=0.12)


def test_the_entropy_of_a_bent_gaussian_by_the_change_of_variables():
    a, noise = torch.tensor(0.3, requires_grad=True), torch.randn(10, 256, 2)
    exact = slope((1 + 3 * a * torch.randn(10**5, 2) ** 2).log().sum(-1), a)
    assert_close(slope(scores.entropy_surrogate(noise + a * noise**3), a), exact, atol=0, rtol=0.1)


def test_the_information_in_a_channel_with_uniform_input_and_noise():
    """For a gain a over 1, the entropy of a x + noise is log(a) + 1 / (2 a)."""
    a, (x, noise) = torch.tensor(3.0, requires_grad=True), torch.rand(2, 10, 256, 1)
    exact = slope(a.log() + 1 / (2 * a), a)
    for pair in [(x, a * x + noise), (a * x + noise, x)]:
        assert_close(slope(scores.mutual_information_surrogate(*pair), a), exact, atol=0, rtol=0.1)


@pytest.mark.parametrize("implicit", [False, True])
def test_the_divergence_between_gaussians(implicit):
    theta = torch.tensor([0.5, -0.4, 0.6, 0.8], requires_grad=True)
    q = MultivariateNormal(theta[:2], scale_tril=theta[2:].diag())
    p = MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.5], [0.5, 2]]))
    prior = {"prior_samples": p.sample((20, 300))} if implicit else {"log_prob": p.log_prob}
    ours = slope(scores.kl_surrogate(q.rsample((20, 300)), **prior), theta)
    assert_close(ours, slope(kl_divergence(q, p), theta), atol=0.1, rtol=0)


def test_flat_directions_and_few_samples_stay_finite_and_the_estimator_is_not_touched():
    for x in (torch.randn(5, 20), torch.randn(50, 1).repeat(1, 3) * torch.tensor([1, 0, 2])):
        x = x.float().requires_grad_()
        gradient = slope(scores.entropy_surrogate(x, estimator=scores.Whitened()), x)
        rank = torch.linalg.matrix_rank(x - x.mean(0), rtol=1e-4)
        assert_close((gradient * x).sum(), rank.float())  # the derivative in a log scale
    mine = scores.SSGE()
    scores.entropy_surrogate(x, estimator=mine)
    with pytest.raises(RuntimeError, match="not fitted"):
        mine(x)


@pytest.mark.parametrize(
    ("rows", "prior_rows", "message"),
    [(64, 0, "more rows than"), (64, 512, "more rows than"), (256, 200, "at least 394 rows")],
)
def test_a_divergence_from_too_few_samples_is_refused_with_advice_that_works(
    rows, prior_rows, message
):
    std = torch.tensor(1.0, requires_grad=True)
    x, prior = std * torch.randn(rows, 128), {"log_prob": lambda x: -x.square().sum(-1) / 2}
    if prior_rows:
        prior = {"prior_samples": torch.randn(prior_rows, 128)}
    with pytest.raises(ValueError, match=rf"{message}.*estimator=Gaussian\(\)"):
        scores.kl_surrogate(x, **prior)
    assert abs(slope(scores.kl_surrogate(x, estimator=scores.Gaussian(), **prior), std)) < 0.1 * 128


@pytest.mark.parametrize("size", [2, 8, 32])
def test_the_fewest_samples_that_are_accepted_give_a_small_gradient_at_the_optimum(size):
    std = torch.tensor(1.0, requires_grad=True)
    x, drawn = std * torch.randn(200, size + 1, size), torch.randn(200, 3 * size + 10, size)
    assert abs(slope(scores.kl_surrogate(x, prior_samples=drawn), std)) < 0.2 * size


def test_bad_input_is_named():
    x = torch.randn(20, 2)
    for call, message in [
        (lambda: scores.kl_surrogate(x), "exactly one"),
        (lambda: scores.kl_surrogate(x, log_prob=lambda x: x), "Independent"),
        (lambda: scores.kl_surrogate(x, prior_samples=x[:, :1]), "2 columns"),
        (lambda: scores.mutual_information_surrogate(x, x[:10]), "paired"),
        (lambda: scores.mutual_information_surrogate(x[:4], x[:4]), r"more rows.*\(4, 4\)"),
        (lambda: scores.entropy_surrogate(x.T), "more rows than columns"),
        (lambda: scores.entropy_surrogate(x, estimator=scores.SSGE), "such as SSGE"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
