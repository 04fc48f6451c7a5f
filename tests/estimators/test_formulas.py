"""The fast forms against literal ones, and variances against closed forms."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Bernoulli
from torch.testing import assert_close

from pbnn_core import estimators as e
from pbnn_core.estimators._rodeo import network
from tests.estimators import problems as p

pytestmark = pytest.mark.usefixtures("float64")
each_operator = pytest.mark.parametrize("operator", p.OPERATORS, ids=repr)


def literal(operator, h, logits, x):
    """(A h)(x) at one binary x, for an h of any shape."""
    total, d = 0, len(x)
    for i in range(d):
        y = torch.where(torch.arange(d) == i, 1 - x, x)
        ratio = (Bernoulli(logits=logits).log_prob(y) - Bernoulli(logits=logits).log_prob(x)).sum()
        ratio = ratio.exp()
        total += {
            "Gibbs()": ratio / (1 + ratio) * (h(y) - h(x)) / d,
            "MPF()": ratio.sqrt() * (h(y) - h(x)),
            "BirthDeath()": (1 + ratio) * (h(y) - h(x)) / d,
            "Difference()": (h(y) - ratio * h(x)) / d,
        }[repr(operator)]
    return total


@each_operator
def test_each_operator_is_its_formula(operator):
    logits, q, h = p.problem("bits")
    logits = logits.detach()
    x = p.states(logits)[0]
    scalar, vector = operator(h, q(logits), x)
    assert_close(scalar, torch.stack([literal(operator, h, logits, row) for row in x]))
    rows = [literal(operator, lambda y: h(y) * (y - logits.sigmoid()), logits, row) for row in x]
    assert_close(vector, torch.stack(rows))


@each_operator
@pytest.mark.parametrize("kind", p.LOGITS)
def test_stein_terms_have_mean_zero(operator, kind):
    logits, q, h = p.problem(kind)
    x, probability = p.states(logits.detach())
    for term in operator(h, q(logits), x):
        assert torch.tensordot(probability, term, 1).abs().max() < 1e-14 < 0.01 < term.abs().max()


@each_operator
def test_an_operator_takes_a_million_bits(operator):
    x = torch.zeros(1, 10**6)  # a d x d tensor would be 8 TB
    terms = operator.from_values(torch.ones(1), torch.ones_like(x), Bernoulli(logits=x[0]), x)
    assert abs(terms.scalar) < 1e-9 and terms.vector.shape == x.shape


def dense(theta, f, inputs):
    units = theta[0] * f[..., None, None] + theta[1] * inputs[..., None] + theta[2]
    return (torch.nn.functional.leaky_relu(units, 0.3) @ theta[3:].T).movedim(-1, 0)


@given(st.integers(0, 999), st.integers(1, 12), st.sampled_from([None, 0.0, -0.0]))
def test_the_sorted_network_is_the_dense_one(seed, units, flat):
    torch.manual_seed(seed)
    theta, f, inputs = torch.randn(5, units), torch.randn(2, 3), 3 * torch.randn(2, 3, 7)
    if flat is not None:
        theta[1, 0] = flat
    fast, slow = (way(theta.requires_grad_(), f, inputs) for way in (network, dense))
    assert_close(fast, slow)
    cotangent = torch.randn_like(fast)
    assert_close(
        torch.autograd.grad(fast, theta, cotangent), torch.autograd.grad(slow, theta, cotangent)
    )


@each_operator
@pytest.mark.parametrize("count", [2, 3, 4])
def test_rodeo_is_its_formula(operator, count):
    logits, q, f = p.problem("bits")
    estimator = p.stirred(e.RODEO(count, operator=operator, hidden=6), "bits")
    estimator.moments.copy_(torch.tensor([1.0, 0, 1, 1, 1]))  # no scaling
    x = q(logits).sample((count,)).requires_grad_()
    ours = p.gradient(estimator, f, q, logits, draws=x)
    (g,), x, logits = torch.autograd.grad(f(x).sum(), x), x.detach(), logits.detach()

    def h(k, which, y):
        theta, others = estimator.theta.view(5, -1), set(range(count)) - {k}
        each = [dense(theta, f(x[j]), (g[j] @ (y - x[j]))[None])[which, 0] for j in others]
        return sum(each) / (count - 1) * (1 if repr(operator) == "MPF()" else 3)

    total, mean = 0, logits.sigmoid()
    for k in range(count):
        baseline = sum(
            f(x[j]) + literal(operator, lambda y, j=j: h(j, 0, y), logits, x[j])
            for j in set(range(count)) - {k}
        )
        total += (f(x[k]) - baseline / (count - 1)) * (x[k] - mean)
        total += literal(operator, lambda y, k=k: h(k, 1, y) * (y - mean), logits, x[k])
    assert_close(ours, total / count)


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("kind", p.LOGITS)
def test_gumbel_softmax_is_the_pathwise_gradient_of_one_draw_of_noise(kind, hard):
    logits, q, f = p.problem(kind, (4,))
    u = torch.rand(2, *logits.shape, generator=torch.Generator().manual_seed(0))
    if kind == "bits":
        soft = ((logits - u.logit()) / 0.7).sigmoid()
        rounded = soft.round()
    else:
        soft = ((logits - (-u.log()).log()) / 0.7).softmax(-1)
        rounded = (soft == soft.amax(-1, keepdim=True)).double()
    expected = f(soft + hard * (rounded - soft).detach()).mean(0)
    estimator = e.GumbelSoftmax(2, temperature=0.7, hard=hard)
    found = estimator(f, q(logits), generator=torch.Generator().manual_seed(0))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(value.sum(), logits) for value in (found, expected)))


@pytest.mark.parametrize("kind", p.LOGITS)
def test_gumbel_softmax_given_its_samples_has_the_same_mean(kind):
    logits, q, f = p.problem(kind, (50_000,))
    estimator = e.GumbelSoftmax()
    given = p.gradient(estimator, f, q, logits, draws=q(logits).sample((1,)))
    gap = given - p.gradient(estimator, f, q, logits)
    assert (gap.mean(0).abs() <= 5 * gap.std(0) / len(gap) ** 0.5).all()


@pytest.mark.parametrize("count", [2, 3])
def test_the_gap_between_rloo_and_r_star(count):
    logits, q, f = p.problem("bits")
    x, probability = p.states(logits.detach())
    mean, slope = probability @ f(x), p.true_gradient(logits, f)
    index = torch.tensor(list(itertools.product(range(8), repeat=count))).T
    many = p.problem("bits", index.shape[1:])[0]
    rloo, r_star = (
        probability[index].prod(0) @ (p.gradient(one, f, q, many, draws=x[index]) - slope) ** 2
        for one in (e.RLOO(count), e.Reinforce(count, baseline=mean))
    )
    gap = probability @ (f(x) - mean) ** 2 * q(logits).variance + slope**2
    assert_close(rloo - r_star, gap / (count * (count - 1)))


def test_the_measured_variance_of_rloo_on_the_quadratic(monkeypatch):
    monkeypatch.setattr("pbnn_core.estimators._diagnostics._CHUNK", 30_000)  # many chunks
    logits = torch.zeros(200, requires_grad=True)
    estimator, q = e.RLOO(), Bernoulli(logits=logits)
    variance = e.gradient_variance(
        estimator, lambda x: (x - 0.499).square().mean(-1), q, repeats=10_000, seed=0
    )
    assert variance.mean().item() == pytest.approx(1.25e-9, rel=0.04)
    assert logits.grad is None and estimator.training


def test_alpha_reaches_the_value_with_least_variance():
    logits, q, f = p.problem("bits")
    learner, many = e.DoubleCV(), p.problem("bits", (1000,))[0]
    for _ in range(150):
        p.gradient(learner, f, q, many)
    found = learner.alpha.item()
    low, middle, high = (
        e.gradient_variance(e.DoubleCV(alpha=a), f, q(logits), repeats=300_000, seed=0).sum().item()
        for a in (-1, 0, 1)
    )
    assert found == pytest.approx((low - high) / (2 * (low + high - 2 * middle)), abs=0.03)
