"""Shapes, weights, adaptation, state and errors, for every estimator alike."""

import copy
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions
from torch.distributions import Bernoulli
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import estimators as e
from tests.estimators import problems as p
from tests.pretend_gpu import pretend_gpu

each = pytest.mark.parametrize("name", p.EVERY)
each_adaptive = pytest.mark.parametrize("name", p.ADAPTIVE)


def seeded():
    return {"generator": torch.Generator().manual_seed(1)}


def same_state(a, b):
    return all(torch.equal(value, b.state_dict()[key]) for key, value in a.state_dict().items())


@each
@given(batch=st.lists(st.integers(1, 3), max_size=3), kind=st.sampled_from(list(p.LOGITS)))
def test_any_batch_shape_and_any_weights(name, batch, kind):
    kind = "bits" if name in p.FOR_BITS else kind
    estimator = p.stirred(p.EVERY[name](2), kind)
    logits, q, f = p.problem(kind, batch)
    weights = torch.tensor([-2.0, 0.0, 1e-6, 30.0])[torch.randint(4, batch)]
    plain = p.gradient(estimator, f, q, logits, **seeded())
    value = estimator(f, q(logits), **seeded())
    (weighted,) = torch.autograd.grad(value, logits, weights)
    weights = weights.view(*batch, *[1] * (logits.ndim - len(batch)))
    assert value.shape == tuple(batch)
    assert_close(
        weighted / weights.where(weights != 0, 1), plain * (weights != 0), atol=1e-3, rtol=1e-4
    )


@each
def test_the_parameters_of_f_get_the_plain_gradient(name):
    logits, q, f = p.problem("bits", (4,))
    scale, estimator = torch.tensor(2.0, requires_grad=True), p.adapted(p.EVERY[name](2), "bits")
    before = torch.get_rng_state()
    value = estimator(lambda x: scale * f(x), q(logits), **seeded()).sum()
    value.backward()
    assert_close(scale.grad, value.detach() / 2)
    assert not list(estimator.parameters()) and torch.equal(before, torch.get_rng_state())
    with torch.no_grad():
        assert_close(estimator(f, q(logits), **seeded()).sum(), scale.grad)


@each
@pytest.mark.parametrize("size", [30.0, -30.0])
def test_large_logits_stay_finite(name, size):
    logits, q, f = p.problem("bits", (8,))
    logits.data[:, :2] = size
    estimator = p.adapted(p.EVERY[name](2), "bits")
    for _ in range(3):
        assert p.gradient(estimator, f, q, logits).isfinite().all()


@each
def test_a_step_stays_on_its_device_and_never_waits(name):
    model = pb.BinaryVAE(6, latents=3, hidden=[4]).to("meta")
    estimator = p.EVERY[name](2)
    for _ in range(2):
        model.elbo(torch.ones(5, 6, device="meta"), estimator).mean().backward()
    assert all(tensor.is_meta for tensor in [*estimator.buffers(), model.encoder[0].weight.grad])


@each
@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_a_training_step_neither_copies_from_the_host_nor_waits(name, likelihood):
    with pretend_gpu() as device:
        model = pb.BinaryVAE(6, latents=3, hidden=[4], likelihood=likelihood).to(device)
        estimator, data = p.EVERY[name](2), torch.ones(5, 6, device=device)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for mode in ("default", "error"):  # the first step moves the estimator's state
            torch.cuda.set_sync_debug_mode(mode)
            model.elbo(data, estimator).mean().backward()
            optimizer.step()


@pytest.mark.parametrize("name", [name for name in p.EVERY if name not in p.FOR_BITS])
def test_classes_do_not_wait_unless_torch_validates_them(name, monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", False)
    with pretend_gpu() as device:
        logits, estimator = torch.zeros(4, 2, 3, device=device).requires_grad_(), p.EVERY[name](2)
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            dice = distributions.OneHotCategorical(logits=logits)
            estimator(lambda x: x[..., 0].sum(-1).sin(), dice).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("name", p.ENUMERABLE)
def test_a_gpu_agrees_with_the_cpu(name, float64):
    logits, q, f = p.problem("classes", (4,))
    estimator, x = p.stirred(p.EVERY[name](2), "classes"), q(logits).sample((2,))
    results = [p.gradient(estimator, f, q, logits.to(on), draws=x) for on in ("cpu", "cuda")]
    assert_close(*results, check_device=False)


@each_adaptive
def test_adaptation_lowers_the_variance(name):
    kind = "bits" if name in ("moving", "mean-field") else "masked"
    logits, q, f = p.problem(kind)
    before, after = (
        e.gradient_variance(one, f, q(logits), repeats=20_000, seed=0).sum()
        for one in (p.EVERY[name](2), p.adapted(p.EVERY[name](2), kind, steps=200))
    )
    assert after < 0.97 * before


@each_adaptive
@pytest.mark.parametrize("scale", [2.0**-70, 2.0**70])
def test_adaptation_ignores_the_scale_of_f(name, scale):
    logits, q, f = p.problem("bits", (4,))
    plain, scaled = (p.adapted(p.EVERY[name](2), "bits", 20, s).eval() for s in (1.0, scale))
    expected = p.gradient(plain, f, q, logits, **seeded())
    assert_close(
        p.gradient(scaled, lambda x: scale * f(x), q, logits, **seeded()) / scale, expected
    )


@each_adaptive
def test_a_saved_estimator_goes_on_as_if_never_stopped(name):
    first, second, file = p.adapted(p.EVERY[name](2), "bits"), p.EVERY[name](2), io.BytesIO()
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.half()  # as when the model that holds it is cast
    assert same_state(p.adapted(first, "bits"), p.adapted(second, "bits"))


@each_adaptive
def test_nothing_is_learned_from_a_nan_in_eval_mode_or_twice(name):
    logits, q, f = p.problem("bits", (4,))
    estimator = p.adapted(p.EVERY[name](2), "bits")
    before, spoil = copy.deepcopy(estimator), torch.tensor([1, math.nan, 1, 1])
    assert p.gradient(estimator, lambda x: f(x) * spoil, q, logits)[1].isnan().all()
    p.gradient(estimator.eval(), f, q, logits)
    assert same_state(estimator, before)

    value = estimator.train()(f, q(logits)).sum()
    once = torch.autograd.grad(value, logits, retain_graph=True)
    after = copy.deepcopy(estimator)
    assert_close(torch.autograd.grad(value, logits), once)
    assert same_state(estimator, after) and not same_state(after, before)


@each
def test_a_nan_in_a_row_with_no_weight_reaches_no_logit(name):
    logits, q, f = p.problem("bits", (3,))
    value = p.EVERY[name](2)(lambda x: f(x) * torch.tensor([1, math.nan, 1]), q(logits))
    value[[0, 2]].sum().backward()
    assert logits.grad.isfinite().all() and not logits.grad[1].any()


@pytest.mark.parametrize("name", ["RLOO", "RODEO", "RELAX", "mean-field"])
def test_f_may_write_to_its_input(name):
    logits, q, f = p.problem("bits", (4,))
    estimator = p.stirred(p.EVERY[name](2), "bits")
    ways = (lambda x: f(x.mul_(2)), lambda x: f(2 * x))
    assert_close(*(p.gradient(estimator, way, q, logits, **seeded()) for way in ways))


def test_probabilities_independent_and_half_precision_are_accepted():
    probs = torch.tensor([[0.5, 0.0, 0.5]], requires_grad=True)
    q = distributions.Independent(distributions.OneHotCategorical(probs), 1)
    assert e.Exact()(lambda x: 1 / (1 - x[..., 0, 1]), q) == 1
    logits = torch.zeros(4, 3, dtype=torch.bfloat16, requires_grad=True)
    e.RODEO()(lambda x: x @ logits.detach()[0], Bernoulli(logits=logits)).sum().backward()
    assert logits.grad.dtype == torch.bfloat16


def total(x):
    return x.sum(-1)


def coins(*shape):
    return Bernoulli(logits=torch.zeros(shape, requires_grad=True))


def lookup(x):
    return torch.ones(2, requires_grad=True)[x[..., 0].long()]


DICE = distributions.OneHotCategorical(logits=torch.zeros(2, 3))
GAUSSIAN = distributions.Normal(torch.zeros(2, requires_grad=True), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: e.Exact()(total, coins(200)), r"2\^200 \(about 10\^60.2\)"),
        (lambda: e.RLOO(1), "samples of RLOO must be an integer of at least 2"),
        (lambda: e.DisARM(3), "must be even"),
        (lambda: e.RLOO()(lambda x: x, coins(4, 3)), r"shape \(2, 4\), got \(2, 4, 3\); sum"),
        (lambda: e.RLOO()(lambda x: 1.0, coins(3)), "got float"),
        (lambda: e.RLOO()(total, coins()), "one variable is d = 1"),
        (lambda: e.DoubleCV()(total, GAUSSIAN), "Bernoulli or OneHotCategorical.*RLOO"),
        (lambda: e.ARMS()(total, DICE), "Bernoulli variables only"),
        (lambda: e.DisARM()(total, DICE), "Bernoulli variables only"),
        (lambda: e.Pathwise()(total, coins(3)), "continuous distribution"),
        (lambda: e.Pathwise()(lambda x: total(x > 0), GAUSSIAN), "needs the gradient of f"),
        (lambda: e.DoubleCV()(lookup, coins(3)), "needs the gradient of f.*use RLOO"),
        (lambda: e.DoubleCV(slope="mean-field")(lookup, coins(3)), "needs the gradient of f"),
        (lambda: e.RODEO()(lambda x: total(x.detach()), coins(3)), "needs the gradient of f"),
        (lambda: e.RELAX()(lookup, coins(3)), "needs the gradient of f"),
        (lambda: p.adapted(e.RELAX(), "bits")(total, coins(5)), "another number of variables"),
        (lambda: e.RLOO()(total, coins(3), draws=torch.ones(3, 3)), r"shape \(2, 3\)"),
        (lambda: e.RLOO()(total, coins(3), draws=torch.rand(2, 3)), "zeros and ones"),
        (lambda: e.Reinforce(baseline=torch.ones(2))(total, coins(4, 3)), "broadcast"),
        (lambda: e.Reinforce(baseline="mean"), "'moving'"),
        (lambda: e.Gibbs()(total, coins(3), torch.ones(3)), r"shape \(K, 3\), got \(3,\)"),
        (lambda: e.RODEO(operator="gibbs"), "SteinOperator"),
        (lambda: e.check_bias(e.ARMS(), total, coins(3)), "pass repeats="),
        (lambda: e.check_bias(e.RLOO(), total, coins(12)), r"2\^24"),
        (lambda: e.RLOO()(total, coins(3)).backward(create_graph=True), "first derivatives"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


def test_relax_gives_the_same_gradients_with_a_compiled_f():
    def f(x):
        return (x - 0.3).square().sum(-1).sin()

    gradients = []
    for function in (f, torch.compile(f, backend="aot_eager")):
        logits, relax = torch.zeros(3, 4, requires_grad=True), pb.estimators.RELAX(lr=0.1)
        generator = torch.Generator().manual_seed(0)
        for _ in range(3):
            relax(function, Bernoulli(logits=logits), generator=generator).sum().backward()
        gradients.append(logits.grad)
    assert_close(*gradients)
