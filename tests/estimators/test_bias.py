"""Unbiased means unbiased: by enumeration where possible, and by seeded statistics elsewhere."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Bernoulli, Normal
from torch.testing import assert_close

from pbnn_core import estimators as e
from tests.estimators import problems as p

pytestmark = pytest.mark.usefixtures("float64")


def enumerated_bias(estimator, kind):
    logits, q, f = p.problem(kind)
    x, probability = p.states(logits.detach())
    index = torch.tensor(list(itertools.product(range(len(x)), repeat=estimator.samples))).T
    many = p.problem(kind, index.shape[1:])[0]
    each = p.gradient(estimator, f, q, many, draws=x[index])
    mean = torch.tensordot(probability[index].prod(0), each, 1)
    return (mean - p.true_gradient(logits, f)).abs().max(), each


@pytest.mark.parametrize("kind", p.LOGITS)
@pytest.mark.parametrize("samples", [2, 3])
@pytest.mark.parametrize("name", p.ENUMERABLE)
def test_no_bias_over_all_tuples_of_samples(name, samples, kind):
    bias, each = enumerated_bias(p.stirred(p.ENUMERABLE[name](samples), kind), kind)
    assert bias < 1e-12
    if name != "RLOO":  # the control variates are at work
        assert (each - enumerated_bias(e.RLOO(samples), kind)[1]).abs().max() > 1e-2


@pytest.mark.parametrize("kind", p.LOGITS)
def test_exact_is_the_sum_and_never_shows_f_an_impossible_state(kind):
    logits, q, f = p.problem(kind)

    def strict(x):
        return f(x) / (x * logits.isinf()).flatten(1).sum(1).eq(0)

    assert_close(p.gradient(e.Exact(), strict, q, logits), p.true_gradient(logits, f))


@pytest.mark.parametrize(
    ("name", "samples", "kind"),
    [("DisARM", k, "bits") for k in (2, 4)]
    + [("ARMS", k, "bits") for k in (2, 3, 4)]
    + [(name, 1, kind) for name in ("RELAX", "REBAR") for kind in p.LOGITS]
    + [("RLOO", 2, kind) for kind in p.LOGITS],  # which checks the samplers
)
def test_no_bias_where_the_noise_is_continuous(name, samples, kind):
    logits, q, f = p.problem(kind)
    estimator = p.stirred(p.EVERY[name](samples), kind)
    result = e.check_bias(estimator, f, q(logits), repeats=100_000, seed=0)
    assert_close(result.exact, p.true_gradient(logits, f))
    assert estimator.unbiased and result.passed and result.standard_error.max() < 0.005


@pytest.mark.parametrize("name", p.BIASED)
def test_the_biased_say_so_and_are(name):
    logits, q, f = p.problem("bits")
    estimator = p.BIASED[name]()
    assert not estimator.unbiased
    assert not e.check_bias(estimator, f, q(logits), repeats=100_000, seed=0).passed


@given(st.integers(0, 999), st.sampled_from(["bits", "classes"]))
def test_reinmax_is_unbiased_for_a_quadratic(seed, kind):
    logits, q, _ = p.problem(kind)
    a = torch.randn(logits.numel(), 2, generator=torch.Generator().manual_seed(seed))

    def f(x):
        return (x.flatten(-logits.ndim) @ a + 1).prod(-1)

    assert e.check_bias(e.ReinMax(), f, q(logits)).bias.abs().max() < 1e-12


@pytest.mark.parametrize("hard", [False, True])
def test_gumbel_softmax_agrees_with_torch(hard):
    logits, q, f = p.problem("classes", (100_000,))
    ours = p.gradient(e.GumbelSoftmax(hard=hard), f, q, logits)
    relaxed = torch.nn.functional.gumbel_softmax(logits, tau=0.5, hard=hard)
    (theirs,) = torch.autograd.grad(f(relaxed).sum(), logits)
    assert_close(ours.mean(0), theirs.mean(0), atol=0.005, rtol=0)
    assert_close(ours.std(0), theirs.std(0), atol=0.005, rtol=0)


def test_the_pathwise_gradient_of_a_gaussian_moment():
    theta = torch.tensor([1.5, 0.5], requires_grad=True)
    e.Pathwise(100_000)(lambda x: x[..., 0] ** 2, Normal(theta[:1], theta[1:])).backward()
    assert_close(theta.grad, 2 * theta.detach(), atol=0.05, rtol=0)


class Wrong(e.Estimator):
    """The known mistakes. With ``mistake=None`` it is Double CV, written out."""

    needs_gradient = True

    def __init__(self, mistake):
        super().__init__(2)
        self.mistake = mistake

    def gradient(self, draws):
        f, g, s, mean = draws.values, draws.gradients, draws.score, draws.mean
        if self.mistake == "no K / (K - 1)":
            return draws.reinforce(f - f.mean(0))
        if self.mistake == "own sample in h":
            q = Bernoulli(probs=mean)
            local = e.Gibbs().from_values(f, f[..., None] + g * (1 - 2 * draws.x), q, draws.x)
            return draws.reinforce(f - f.flip(0)) + local.vector.mean(0)
        total = f - ((g if self.mistake == "own g in b" else g.flip(0)) * s).sum(-1)
        correction = 0 if self.mistake == "no correction" else mean * (1 - mean) * g.mean(0)
        return draws.reinforce(total - total.flip(0)) + correction


class Softened(e.Difference):
    def _row_sum(self, q, x, rates):
        own = torch.where(x > 0, q.mean, 1 - q.mean)
        return (rates - (1 - own) / (own + 1e-3) / q.size).sum(-1)


@pytest.mark.parametrize(
    "mistake", ["no K / (K - 1)", "own sample in h", "own g in b", "no correction", "epsilon"]
)
def test_the_known_mistakes_are_caught(mistake):
    logits, q, f = p.problem("bits")
    assert e.check_bias(Wrong(None), f, q(logits)).passed
    wrong = Wrong(mistake)
    if mistake == "epsilon":
        wrong = p.stirred(e.RODEO(operator=Softened()), "bits")
    result = e.check_bias(wrong, f, q(logits))
    assert not result.passed and result.bias.abs().max() > 1e-4
    assert_close(result.bias.abs().max(), enumerated_bias(wrong, "bits")[0])


def test_rebar_with_the_conditional_detached_is_caught(monkeypatch):
    def detached(draws, logits):
        x, mean, u = draws.x, draws.mean, torch.rand_like(draws.x)
        return logits + torch.where(x > 0, 1 - mean + u * mean, u * (1 - mean)).logit()

    logits, q, f = p.problem("bits")
    monkeypatch.setattr("pbnn_core.estimators._relaxed.noisy_logits", detached)
    assert not e.check_bias(p.EVERY["REBAR"](1), f, q(logits), repeats=20_000, seed=0).passed


@pytest.mark.parametrize("samples", [2, 3])
def test_arms_keeps_its_size_at_large_logits(samples):
    logits, x = torch.tensor([14.0], requires_grad=True), torch.ones(samples, 1)
    x[0] = 0  # one sample is rare with probability K m, and two never are
    value = p.gradient(
        e.ARMS(samples), lambda x: x[..., 0], lambda v: Bernoulli(logits=v), logits, draws=x
    )
    rare = torch.sigmoid(-logits.detach())
    assert_close(samples * rare * value, rare * (1 - rare), atol=0, rtol=1e-9)


NESTED = ["moving", "RLOO", "DoubleCV", "mean-field", "RODEO Gibbs()"]


@pytest.mark.parametrize(("first", "second"), [*itertools.product(NESTED, NESTED), ("same", "")])
def test_nested_calls_have_no_bias(first, second):
    """Two bits, then one bit that depends on them: all 4^2 x 2^4 tuples of samples."""
    if first == "same":  # one instance for both layers, which adapts between their gradients
        outer = inner = p.stirred(e.RODEO(hidden=8, lr=0.5), "bits").train()
    else:
        outer, inner = (p.stirred(p.ENUMERABLE[name](2), "bits") for name in (first, second))
    theta = torch.tensor([0.3, -0.8, 1.1, -0.6, 0.9], requires_grad=True)

    def cost(x, y):
        return torch.sin(theta[4] * x[..., 0] + 2 * y[..., 0]) + x[..., 1] * y[..., 0]

    def value(outer, inner, logits, x_draws=None, y_draws=None):
        def f(x):
            q = Bernoulli(logits=x @ theta[2:4, None])
            if y_draws is not None and len(x) == 1:  # the mean-field pass, which may be anything
                return e.Exact()(lambda y: cost(x, y), q)
            return inner(lambda y: cost(x, y), q, draws=y_draws)

        return outer(f, Bernoulli(logits=logits), draws=x_draws)

    bits = torch.tensor(list(itertools.product([0.0, 1.0], repeat=8))).T
    x, y = bits[:4].view(2, 2, -1).mT, bits[4:].reshape(2, 2, -1, 1)
    with torch.no_grad():
        log_p = Bernoulli(logits=theta[:2]).log_prob(x).sum((0, 2))
        log_p += Bernoulli(logits=x @ theta[2:4, None]).log_prob(y).sum((0, 1, 3))
    estimate = log_p.exp() @ value(outer, inner, theta[:2].expand(256, 2), x, y)
    exact = value(e.Exact(), e.Exact(), theta[:2])
    (ours,), (true,) = (torch.autograd.grad(v, theta) for v in (estimate, exact))
    assert (ours - true).abs().max() < 1e-12 and true.abs().min() > 1e-3


def test_relax_nests_inside_but_not_outside():
    logits, q, f = p.problem("bits")

    def layered(inner):
        return lambda x: inner(lambda y: f(y) * f(x), q(x - 0.5))

    inside = p.stirred(p.EVERY["RELAX"](1), "bits")
    result = e.check_bias(
        e.DoubleCV(alpha=-0.5), layered(inside), q(logits), repeats=50_000, seed=0
    )
    exact = p.true_gradient(logits, layered(e.Exact()))
    assert ((result.exact + result.bias - exact).abs() < 5 * result.standard_error).all()
    with pytest.raises(ValueError, match="RLOO cannot be called inside RELAX"):
        e.RELAX()(layered(e.RLOO()), q(logits))
    assert p.gradient(e.RLOO(), f, q, logits).isfinite().all()  # the refusal left nothing behind


def test_a_frozen_relax_needs_no_second_derivatives_and_so_nests_outside():
    logits, q, f = p.problem("bits")

    def layered(inner):
        return lambda x: inner(lambda y: f(y) * f(x), q(x - 0.5))

    outside = p.stirred(p.EVERY["RELAX"](1), "bits")
    result = e.check_bias(outside, layered(e.RLOO()), q(logits), repeats=100_000, seed=0)
    exact = p.true_gradient(logits, layered(e.Exact()))
    assert ((result.exact + result.bias - exact).abs() < 5 * result.standard_error).all()
    assert (exact.abs() > 10 * result.standard_error).any()
