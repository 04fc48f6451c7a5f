"""Distributions other than bits and one-hot classes, and the event axes of `Independent`."""

import math

import pytest
import torch
from torch import distributions as D
from torch.testing import assert_close

from pbnn_core import estimators as e
from tests.estimators import problems as p

pytestmark = pytest.mark.usefixtures("float64")
SCORE_FUNCTION = {name: p.ENUMERABLE[name] for name in ("Reinforce", "moving", "given", "RLOO")}


def normal_cdf(a):
    return D.Normal(0.0, 1.0).cdf(a)


def log_normal(a):
    return D.TransformedDistribution(D.Normal(a, 1.0), D.ExpTransform(cache_size=1))


class Duck:
    def __init__(self, a):
        self.sample, self.log_prob = D.Normal(a, 1.0).sample, D.Normal(a, 1.0).log_prob


#: From parameters [*batch, 2]: a distribution, an f with no gradient, and the mean of f.
CASES = {
    "Categorical": (
        lambda a: D.Categorical(logits=a[..., None, :]),
        lambda x: x.sum(-1),
        lambda a: a.softmax(-1)[..., 1],
    ),
    "one Categorical a row": (
        lambda a: D.Categorical(logits=a),
        lambda x: x == 1,
        lambda a: a.softmax(-1)[..., 1],
    ),
    "Poisson": (D.Poisson, lambda x: x.prod(-1), lambda a: a.prod(-1)),
    "Normal": (
        lambda a: D.Normal(a, 1.0),
        lambda x: torch.from_numpy((x.numpy() > 0).prod(-1)),
        lambda a: normal_cdf(a).prod(-1),
    ),
    "MultivariateNormal": (
        lambda a: D.MultivariateNormal(a, torch.eye(2)),
        lambda x: x.sum(-1) > 0,
        lambda a: normal_cdf(a.sum(-1) / math.sqrt(2)),
    ),
    "Independent": (
        lambda a: D.Independent(D.Poisson(a[..., None]), 2),
        lambda x: x.mul_(2).sum((-2, -1)),
        lambda a: 2 * a.sum(-1),
    ),
    "cached transform": (log_normal, lambda x: (x > 1).sum(-1), lambda a: normal_cdf(a).sum(-1)),
    "no torch class": (Duck, lambda x: (x > 0).sum(-1), lambda a: normal_cdf(a).sum(-1)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", SCORE_FUNCTION)
def test_any_distribution_gets_an_unbiased_gradient(name, case):
    (q, f, mean), estimator = CASES[case], SCORE_FUNCTION[name](2)
    a = torch.tensor([0.4, 1.1], requires_grad=True)
    (exact,) = torch.autograd.grad(mean(a), a)
    for _ in range(2):  # the second has a moving baseline
        many = a.detach().repeat(10_000, 1).requires_grad_()
        each = p.gradient(estimator, f, q, many)
    error = each.std(0) / 100
    assert ((each.mean(0) - exact).abs() < 4 * error).all() and (exact.abs() > 8 * error).all()
    assert estimator(f, q(a)).shape == ()


@pytest.mark.parametrize("name", SCORE_FUNCTION)
def test_class_numbers_give_what_one_hot_classes_do(name):
    logits, q, f = p.problem("masked", (2, 3))
    numbers, weights = q(logits).sample((3,)).argmax(-1), torch.randn(2, 3)
    scale, results = torch.tensor(2.0, requires_grad=True), []
    for kind, x, encode in [
        (D.Categorical, numbers, lambda x: torch.eye(4)[x]),
        (D.OneHotCategorical, torch.eye(4)[numbers], lambda x: x),
    ]:
        estimator = SCORE_FUNCTION[name](3)
        for _ in range(2):
            value = estimator(lambda x, to=encode: scale * f(to(x)), kind(logits=logits), draws=x)
            gradients = torch.autograd.grad(value, (logits, scale), weights)
        results.append((value, gradients))
    assert_close(*results)


def test_a_generator_fixes_the_samples_and_no_grad_changes_nothing():
    q, before = D.Poisson(torch.full((50, 2), 5.0, requires_grad=True)), torch.get_rng_state()

    def value(seed):
        return e.RLOO()(lambda x: x.sum(-1), q, generator=torch.Generator().manual_seed(seed))

    with torch.no_grad():
        plain = value(0)
    assert torch.equal(plain, value(0)) and not torch.equal(plain, value(1))
    assert torch.equal(before, torch.get_rng_state()) and not plain.requires_grad


def through(base, *transforms):
    return D.TransformedDistribution(base, list(transforms))


def shift(t):
    return D.AffineTransform(t, 1.0)


def stretch(t):
    return D.AffineTransform(0.0, t)


#: From a parameter [d]: a distribution whose support moves with it.
MOVING = {
    "uniform": lambda t: D.Uniform(0.0, t),
    "Independent": lambda t: D.Independent(D.Uniform(-t, 0.0), 1),
    "Pareto": lambda t: D.Pareto(t, 3.0),
    "shifted uniform": lambda t: through(D.Uniform(0.0, 1.0), shift(t)),
    "stretched uniform": lambda t: through(D.Uniform(0.0, 1.0), stretch(t)),
    "shifted exponential": lambda t: through(D.Exponential(1.0), shift(t)),
    "moving base": lambda t: through(D.Uniform(0.0, t), D.ExpTransform()),
    "nested": lambda t: through(
        through(D.Exponential(1.0), shift(1.0)), D.PowerTransform(2.0), stretch(t)
    ),
    "composed": lambda t: through(
        D.Normal(0.0, 1.0), D.ComposeTransform([D.SigmoidTransform(), stretch(t)])
    ),
    "inverse": lambda t: through(D.Exponential(1.0), shift(t).inv),
    "vectors": lambda t: through(D.Independent(D.HalfNormal(torch.ones(2)), 1), shift(t)),
    "stretched counts": lambda t: through(D.Poisson(3.0, validate_args=False), stretch(t)),
    "mixture": lambda t: D.MixtureSameFamily(D.Categorical(torch.ones(2)), D.Uniform(0.0, t)),
}
#: Those whose support stays, with the derivative of the mean at t = 2.
STAYING = {
    "stretched exponential": (lambda t: through(D.Exponential(1.0), stretch(t)), 1.0),
    "shifted normal": (lambda t: through(D.Normal(0.0, 1.0), shift(t)), 1.0),
    "logistic": (lambda t: through(D.Uniform(0.0, 1.0), D.SigmoidTransform().inv, shift(t)), 1.0),
    "squashed": (lambda t: through(D.Normal(t - 2, 1.0), D.SigmoidTransform(), stretch(5.0)), 1.03),
    "stretched mixture": (
        lambda t: through(
            D.MixtureSameFamily(D.Categorical(torch.ones(1, 3)), D.Exponential(torch.ones(1, 3))),
            stretch(t),
        ),
        1.0,
    ),
    "Gumbel": (lambda t: D.Gumbel(t, 1.0), 1.0),
    "Weibull": (lambda t: D.Weibull(t, 1.0), 1.0),
}


@pytest.mark.parametrize("case", MOVING)
@pytest.mark.parametrize("kind", [e.RLOO, e.Reinforce])
def test_a_support_that_moves_is_refused_if_its_gradient_is_wanted(kind, case):
    t = torch.full((2,), 2.0, requires_grad=True)

    def f(x):
        return x.view(len(x), -1).sum(1)

    with pytest.raises(ValueError, match="support of this .* moves.*Use Pathwise"):
        kind()(f, MOVING[case](t))
    assert kind()(f, MOVING[case](t.detach())).isfinite()
    q = MOVING[case](t)
    with torch.no_grad():
        assert kind()(f, q).isfinite()


@pytest.mark.parametrize("case", STAYING)
def test_a_support_that_stays_gets_its_gradient(case):
    (q, exact), t = STAYING[case], torch.full((1,), 2.0, requires_grad=True)
    e.RLOO(100_000)(lambda x: x.sum(-1), q(t)).backward()
    assert t.grad.item() == pytest.approx(exact, abs=0.06)


def test_the_advice_for_a_support_that_moves_works():
    t = torch.full((1,), 2.0, requires_grad=True)
    e.Pathwise(10_000)(lambda x: x.sum(-1), D.Uniform(0.0, t)).backward()
    e.RLOO(10_000)(lambda u: (t * u[:, None]).sum(-1), D.Uniform(0.0, 1.0)).backward()
    assert t.grad.item() == pytest.approx(2 * 0.5, abs=0.02)


def reshaped(kind, shape):
    """A problem, and the same with its variables on the event axes `shape` of an Independent."""
    flat = torch.randn(3, math.prod(shape), *([] if kind is D.Bernoulli else [3]))
    weights = torch.randn(flat.shape[1:]).flatten()
    shaped = flat.view(3, *shape, *flat.shape[2:])

    def f_of(logits):
        def f(x):
            assert x.shape[x.ndim - logits.ndim :] == logits.shape
            return (x.reshape(*x.shape[: x.ndim - logits.ndim + 1], -1) @ weights).sin()

        return f

    return [
        (flat, lambda logits: kind(logits=logits), f_of(flat)),
        (shaped, lambda logits: D.Independent(kind(logits=logits), len(shape)), f_of(shaped)),
    ]


each_layout = pytest.mark.parametrize("shape", [(), (2,), (2, 2)])


@each_layout
@pytest.mark.parametrize("name", [*p.EVERY, "Exact"])
def test_the_event_axes_of_independent_are_the_variables(name, shape):
    for kind in [D.Bernoulli] if name in p.FOR_BITS else [D.Bernoulli, D.OneHotCategorical]:
        results = []
        for logits, q, f in reshaped(kind, shape):
            estimator = e.Exact() if name == "Exact" else p.EVERY[name](2)
            logits, generator = logits.clone().requires_grad_(), torch.Generator().manual_seed(0)
            for _ in range(2):
                gradient = p.gradient(estimator, f, q, logits, generator=generator)
            results.append(gradient.flatten())
        assert_close(*results)


@each_layout
@pytest.mark.parametrize("kind", [D.Bernoulli, D.OneHotCategorical])
def test_operators_diagnostics_and_given_draws_keep_the_event_axes(kind, shape):
    results, layouts = [], reshaped(kind, shape)
    draws = kind(logits=layouts[0][0]).sample((2,))
    for logits, q, f in layouts:
        x = draws.view(2, *logits.shape)
        found = [
            e.check_bias(e.StraightThrough(), f, q(logits)).bias,
            e.gradient_variance(e.RLOO(), f, q(logits), repeats=5, seed=0),
            e.Gibbs()(f, q(logits), x).vector[0],
            e.Gibbs().from_values(f(x), 3 * x, q(logits), x).vector[0],
            p.gradient(e.RLOO(), f, q, logits.clone().requires_grad_(), draws=x),
        ]
        assert all(part.shape == logits.shape for part in found)
        results.append([part.flatten() for part in found])
    assert_close(*results)


def test_pathwise_keeps_the_event_axes():
    mean = torch.zeros(5, 4, 4, requires_grad=True)
    value = e.Pathwise()(lambda x: 3 * x.sum((-2, -1)), D.Independent(D.Normal(mean, 1), 2))
    assert value.shape == (5,) and (torch.autograd.grad(value.sum(), mean)[0] == 3).all()


COUNTS = D.Poisson(torch.ones(4, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: e.RLOO()(lambda x: x.sum((1, 2)), COUNTS), r"shape \(2, 4\), got \(2,\)"),
        (lambda: e.RLOO()(lambda x: x.sum((1, 2)), D.Independent(COUNTS, 1)), r"shape \(2, 4\)"),
        (lambda: e.RLOO()(lambda x: x.sum(-1), COUNTS, draws=torch.ones(2, 3)), r"\(2, 4, 3\)"),
        (lambda: e.RLOO()(lambda x: x.sum(-1), torch.ones(3)), "sample and log_prob; got Tensor"),
        (lambda: e.RODEO()(lambda x: x.sum(-1), COUNTS), "RODEO needs.*got Poisson.*RLOO"),
        (lambda: e.Exact()(lambda x: x.sum(-1), COUNTS), "Exact needs.*RLOO"),
        (lambda: e.Pathwise()(lambda x: x.sum(-1), COUNTS), "use RLOO"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("kind", [e.DoubleCV, e.RODEO])
def test_the_advice_for_one_class_a_row_works(kind):
    logits, prices = torch.randn(4, 3), torch.randn(3)
    advice = r"Independent\(OneHotCategorical\(logits=logits\), 0\)"
    with pytest.raises(TypeError, match=advice):
        kind()(lambda x: prices[x], D.Categorical(logits=logits))
    q = D.Independent(D.OneHotCategorical(logits=logits), 0)
    assert e.check_bias(p.stirred(kind(), "classes"), lambda x: (x @ prices).sin(), q).passed
