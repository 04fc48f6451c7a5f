"""Chain against sums over all sequences, over all of its noise, and a forward recursion."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Bernoulli, Categorical, Independent, OneHotCategorical
from torch.testing import assert_close

from pbnn_core.estimators import RELAX, Chain, _chain, _discrete, _side_paths

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]
METHODS = ["whole", "to_go", "coupled"]
each = pytest.mark.parametrize("method", METHODS)
#: The shape of one choice, and whether its last axis holds classes.
CHOICES = {"bit": ((1,), False), "bits": ((2,), False), "class": ((3,), True)}
CHOICES["classes"] = (2, 3), True


def problem(theta, choice, memory):
    """`theta`, [*batch, 4], has a parameter each for the policy, cost, transition and start."""
    (shape, is_classes), (a, b, c, d) = CHOICES[choice], theta[..., None].unbind(-2)
    ramp = torch.linspace(-1, 1.5, math.prod(shape) + 1)[1:].to(theta)

    def policy(state, t):
        logits = (a * ramp + (state[..., :1] * (t + 2 * ramp)).sin() - state[..., 1:]).unflatten(
            -1, shape
        )
        return (OneHotCategorical if is_classes else Bernoulli)(logits=logits)

    def step(state, x, t):
        y = (x.flatten(-len(shape)) * (3 * ramp).cos()).sum(-1, keepdim=True)
        cost = (b * y + state[..., :1] * (y - t) + 2 * state[..., 1:]).squeeze(-1)
        return torch.cat([c * y + memory * state[..., :1].tanh(), state[..., :1]], -1), cost

    return policy, step, torch.cat([d, -d], -1)


def by_enumeration(policy, step, start, length, choice):
    shape, is_classes = CHOICES[choice]
    values = torch.eye(shape[-1]) if is_classes else torch.tensor([0.0, 1.0])
    count = math.prod(shape[:-1] if is_classes else shape)
    options = [torch.stack(x).view(shape) for x in itertools.product(values, repeat=count)]
    paths = torch.stack([*map(torch.stack, itertools.product(options, repeat=length))])
    state, log_q, total = start.expand(len(paths), -1), 0, 0
    for t, x in enumerate(paths.unbind(1)):
        log_q = log_q + policy(state, t).log_prob(x).view(len(paths), -1).sum(1)
        state, cost = step(state, x, t)
        total = total + cost
    return log_q.exp() @ total


def z_scores(each, exact):
    return (each.mean(0) - exact).abs() / (each.std(0) / len(each) ** 0.5 + 1e-12)


def worst_z_score(method, choice, memory):
    theta = torch.tensor([0.7, -1.2, 0.9, 0.5], requires_grad=True)
    value = by_enumeration(*problem(theta, choice, memory), 3, choice)
    exact = torch.cat([value[None], torch.autograd.grad(value, theta)[0]])
    many = theta.detach().repeat(4000, 1).requires_grad_()
    values = Chain(method)(*problem(many, choice, memory), 3)
    each = torch.cat([values[:, None], torch.autograd.grad(values.sum(), many)[0]], 1)
    return z_scores(each, exact).max()


@each
@pytest.mark.parametrize("memory", [0, 1])
@pytest.mark.parametrize("choice", CHOICES)
def test_every_parameter_gets_the_gradient_of_the_sum_over_all_sequences(method, choice, memory):
    assert worst_z_score(method, choice, memory) < 4


@pytest.mark.parametrize("choice", CHOICES)
def test_that_sum_exposes_an_estimator_that_ignores_later_costs(choice, monkeypatch):
    monkeypatch.setattr(Chain, "_signals", lambda self, costs: costs - _chain.others_mean(costs))
    merged = _side_paths._merged
    monkeypatch.setattr(
        _side_paths, "_merged", lambda main, states: merged(main, main + 0 * states)
    )
    assert worst_z_score("to_go", choice, 1) > 6 and worst_z_score("coupled", choice, 1) > 6


def markov(logits, costs):
    """Both are [T, *batch, from, to], and the state is one-hot."""

    def row(table, state):
        return (state[..., None] * table).sum(-2)

    logits, costs = logits.unbind(), costs.unbind()
    return (
        lambda state, t: OneHotCategorical(logits=row(logits[t], state)),
        lambda state, x, t: (x, (row(costs[t], state) * x).sum(-1)),
    )


def by_forward_recursion(logits, costs, marginal):
    total = 0
    for transition, cost in zip(logits.softmax(-1), costs, strict=True):
        total, marginal = total + marginal @ (transition * cost).sum(-1), marginal @ transition
    return total


@each
def test_a_hidden_markov_models_exact_gradient(method):
    """The costs are the emissions' negative log-likelihoods; all 30 steps share the transitions."""
    logits = (torch.randn(3, 3) + 2 * torch.eye(3)).requires_grad_()
    costs = ((torch.randn(30, 1, 1) + 1 - torch.arange(3.0)) ** 2 / 2).expand(30, 3, 3)
    first = torch.eye(3)[0]
    value = by_forward_recursion(logits.expand(30, 3, 3), costs, first)
    (exact,) = torch.autograd.grad(value, logits)
    many = logits.detach().repeat(3000, 1, 1).requires_grad_()
    values = Chain(method)(*markov(many.expand(30, -1, 3, 3), costs), first.expand(3000, 3), 30)
    (each,) = torch.autograd.grad(values.sum(), many)
    assert z_scores(each, exact).max() < 4 < z_scores(each, 0.5 * exact).max()


@pytest.mark.parametrize(
    ("method", "samples", "length"), [("whole", 2, 3), ("to_go", 2, 3), ("coupled", 1, 6)]
)
def test_no_bias_over_all_of_the_noise(method, samples, length, monkeypatch):
    """The probabilities are quarters, so four values of each uniform number cover every case."""
    grid = torch.cartesian_prod(*[torch.arange(0.125, 1, 0.25)] * (samples * length))
    noise = iter(grid.T.reshape(length, 1, samples, -1, 1))
    monkeypatch.setattr(_discrete.Discrete, "uniform", lambda *_: next(noise))
    shift, prices = torch.zeros(length, requires_grad=True), torch.randn(length, 3)

    def policy(state, t):
        return Bernoulli(logits=((state + 1) / 4).logit() + shift[t])

    def step(state, x, t):  # three states, whose side paths cross and merge
        following = (state * (1 + t % 2) + x) % 3
        return following, prices[t][following[..., 0].long()]

    exact = by_enumeration(policy, step, torch.zeros(1), length, "bit")
    mean = Chain(method, samples)(policy, step, torch.zeros(len(grid), 1), length).mean()
    assert_close(*((value, torch.autograd.grad(value, shift)) for value in (mean, exact)))


@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 3))
@pytest.mark.filterwarnings("ignore:the states")
def test_coupled_is_a_rerun_of_the_whole_path_for_each_flip(seed, length, bits):
    generator = torch.Generator().manual_seed(seed)
    table = torch.randn(length, 5, bits, generator=generator).requires_grad_()
    prices, moves = torch.randn(5, bits, generator=generator), torch.arange(1.0, bits + 1)

    def policy(state, t):
        return Bernoulli(logits=table[t, state[..., 0].long()])

    def step(state, x, t):
        cost = (prices[state[..., 0].long()] * x).sum(-1).sin()
        return (state // 2 + (x @ moves)[..., None]) % 5, cost

    def total(u, forced):
        state, visited, result = torch.zeros(1), [], 0
        for t in range(length):
            x = (u[t] < policy(state, t).probs).double()
            if forced and forced[0] == t:
                x[forced[1]] = forced[2]
            visited.append(int(state))
            state, cost = step(state, x, t)
            result += cost
        return result, visited

    generator.manual_seed(seed)
    u, expected = [torch.rand(bits, generator=generator) for _ in table], torch.zeros_like(table)
    for t, state in enumerate(total(u, None)[1]):
        for i, mean in enumerate(table[t, state].detach().sigmoid()):
            expected[t, state, i] = (total(u, (t, i, 1))[0] - total(u, (t, i, 0))[0]) * (
                mean * (1 - mean)
            )
    generator.manual_seed(seed)
    Chain("coupled", 1)(policy, step, torch.zeros(1), length, generator=generator).backward()
    assert_close(table.grad, expected)


@each
@given(
    batch=st.lists(st.integers(1, 3), max_size=3),
    choice=st.sampled_from(list(CHOICES)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_any_batch_shape_weights_and_dtype_and_a_generator(method, batch, choice, dtype):
    theta = torch.randn(*batch, 4, dtype=dtype, requires_grad=True)
    weights = torch.tensor([-2.0, 0.0, 30.0], dtype=dtype)[torch.randint(3, batch)]
    before = torch.get_rng_state()

    def value():
        generator = torch.Generator().manual_seed(1)
        return Chain(method)(*problem(theta, choice, 1), 2, generator=generator)

    first = value()
    (plain,) = torch.autograd.grad(first.sum(), theta, retain_graph=True)
    assert_close(torch.autograd.grad(first, theta, weights)[0], plain * weights[..., None])
    with torch.no_grad():
        assert torch.equal(value(), first) and not value().requires_grad
    assert (first.shape, first.dtype) == (tuple(batch), dtype)
    assert torch.equal(before, torch.get_rng_state())


def repeat(bias):
    return lambda state, t: Bernoulli(logits=bias + 2 * state[..., :1] - 1)


def last_bit(state, x, t):
    return x, x.sum(-1)


@each
def test_a_thousand_steps_take_a_fixed_number_of_evaluations_each(method):
    bias, rows = torch.zeros(1, requires_grad=True), []

    def step(state, x, t):
        rows.append(len(state))
        return last_bit(state, x, t)

    Chain(method)(repeat(bias), step, torch.zeros(8, 1), 1000).mean().backward()
    assert sum(rows) <= 1000 * (6 if method == "coupled" else 2)
    assert method != "coupled" or abs(bias.grad / 1000 - 0.3655) < 0.02  # sigmoid(1) / 2


def test_coupled_has_far_less_variance_for_as_many_evaluations():
    variances = []
    for chain in (Chain("whole", 3), Chain("to_go", 3), Chain("coupled", 1)):
        bias = torch.zeros(50, 500, 1, requires_grad=True)
        cost = chain(lambda s, t, b=bias: repeat(b[t])(s, t), last_bit, torch.zeros(500, 1), 50)
        variances.append(torch.autograd.grad(cost.sum(), bias)[0].var(1).mean())
    assert variances[0] > 1.5 * variances[1] and variances[0] > 20 * variances[2]


def test_states_that_never_merge_are_warned_of_by_coupled_alone():
    cell, head = torch.nn.GRUCell(1, 4), torch.nn.Linear(4, 1)
    recurrent = (
        lambda state, t: Bernoulli(logits=head(state)),
        lambda state, x, t: (cell(x, state), x.sum(-1)),
        torch.zeros(4),
    )
    counter = (
        lambda state, t: Bernoulli(logits=head.bias),
        lambda state, x, t: (state + x, state.sum(-1)),
        torch.zeros(1),
    )
    for arguments, length in [(recurrent, 8), (recurrent, 40), (counter, 20)]:
        with pytest.warns(RuntimeWarning, match="do not merge.*to_go") as caught:
            Chain("coupled")(*arguments, length)
        assert [warning.filename for warning in caught] == [__file__]
        Chain("to_go")(*arguments, length)
        with torch.no_grad():
            Chain("coupled")(*arguments, length)

    def window(state, x, t):
        return torch.cat([x, state[..., :-1]], -1), x.sum(-1)

    Chain("coupled")(repeat(head.bias), window, torch.zeros(3), 100)


@each
def test_noise_in_step_writes_to_its_input_and_steps_with_no_gradient(method):
    bias = torch.zeros(4000, 1, requires_grad=True)

    def policy(state, t):  # only step 1 has a parameter, and step 0 ignores the batch as well
        return Bernoulli(logits=bias if t == 1 else torch.zeros(1))

    def step(state, x, t):
        cost = 4 * state.sum(-1)
        state.copy_(x.mul_(torch.rand(x.shape) < 0.5))
        return state, cost

    cost = Chain(method)(policy, step, torch.zeros(4000, 1, dtype=torch.long), 4)
    assert z_scores(torch.autograd.grad(cost.sum(), bias)[0], 0.5) < 4


@each
@pytest.mark.parametrize("kind", [Bernoulli, OneHotCategorical])
def test_step_never_sees_an_impossible_value(method, kind):
    theta = torch.zeros(3, requires_grad=True)

    def policy(state, t):
        return kind(probs=(theta + state).sigmoid() * torch.tensor([1.0, 0, 1]))

    def step(state, x, t):
        return x, x[..., 0] / (1 - x[..., 1])

    Chain(method)(policy, step, torch.zeros(20, 3), 3).sum().backward()
    assert theta.grad.isfinite().all() and theta.grad[0] > 0 and theta.grad[1] == 0


@each
@pytest.mark.parametrize(
    ("make", "event"),
    [
        (lambda state: Bernoulli(logits=THETA[0]), (2,)),
        (lambda state: Bernoulli(logits=THETA), (2,)),
        (lambda state: OneHotCategorical(logits=THETA[0]), (2,)),
        (lambda state: OneHotCategorical(logits=THETA + state), (2,)),
        (lambda state: OneHotCategorical(logits=THETA.expand(2, 2, 2)), (2, 2)),
        (lambda state: Independent(Bernoulli(logits=THETA + state[..., None]), 2), (2, 2)),
        (lambda state: Independent(Bernoulli(logits=THETA[0] + state[..., 0]), 0), ()),
    ],
)
def test_a_choice_is_laid_out_rightly_when_every_size_is_two(method, make, event):
    def step(state, x, t):
        assert x.shape[1:] == (2, *event)
        return state, x.reshape(len(x), 2, -1)[..., 0]

    cost = Chain(method)(lambda state, t: make(state), step, torch.zeros(2, 1), 2)
    assert torch.autograd.grad(cost.sum(), THETA)[0].isfinite().all()


THETA = torch.zeros(2, 2, dtype=torch.float64, requires_grad=True)


@each
def test_a_nan_in_a_row_with_no_weight_reaches_no_logit(method):
    bias = torch.zeros(3, 1, requires_grad=True)

    def step(state, x, t):
        return x, x.sum(-1) * torch.tensor([1, math.nan, 1])

    Chain(method)(repeat(bias), step, torch.zeros(3, 1), 4)[[0, 2]].sum().backward()
    assert bias.grad.isfinite().all() and not bias.grad[1]


@pytest.mark.parametrize("method", ["whole", "to_go"])
def test_without_side_paths_it_never_waits_for_the_device(method):
    bias = torch.zeros(1, device="meta", requires_grad=True)

    def policy(state, t):
        return Bernoulli(logits=bias + state, validate_args=False)

    Chain(method)(policy, last_bit, torch.zeros(3, 1, device="meta"), 3).sum().backward()
    assert bias.grad.is_meta


@each
@pytest.mark.parametrize(
    ("policy", "step", "message"),
    [
        (lambda s: Bernoulli(logits=s[..., 0]), None, r"policy must give .*\(2, 2, d\).* \(2, 2\)"),
        (lambda s: Bernoulli(logits=s.mean(0, keepdim=True).repeat(5, 1, 1)), None, "policy must"),
        (lambda s: Bernoulli(logits=s[..., None]), None, "policy must give logits"),
        (lambda s: Bernoulli(logits=torch.zeros(3, 1)), None, "policy must give logits"),
        (lambda s: Categorical(logits=s), None, "OneHotCategorical, got Categorical"),
        (lambda s: s, None, "got Tensor"),
        (lambda s: s @ torch.ones(3), None, r"Chain called policy on \(2, 2, 1\)"),
        (None, lambda x: x, "a pair"),
        (None, lambda x: (x[..., 0], x[..., 0]), r"\(2, 2, 1\), got \(2, 2\).*next state"),
        (None, lambda x: (x, x), r"\(2, 2\), got \(2, 2, 1\).*cost"),
        (None, lambda x: (x, 0.0), "got float"),
    ],
)
def test_a_wrong_result_is_named_with_its_step(method, policy, step, message):
    right = repeat(torch.zeros(1, requires_grad=True))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=f"t step 3, .*{message}"):
        Chain(method)(
            lambda state, t: policy(state) if policy and t == 3 else right(state, t),
            lambda state, x, t: step(x) if step and t == 3 else last_bit(state, x, t),
            torch.zeros(2, 1),
            5,
        )


def cost_of(bias, length=2):
    return Chain()(repeat(bias), last_bit, torch.zeros(*bias.shape), length)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Chain("rloo"), "method must be one of"),
        (lambda: Chain("to_go", 1), "at least 2"),
        (lambda: cost_of(THETA, length=0), "length must be"),
        (lambda: Chain()(repeat(0), last_bit, (THETA, THETA), 2), "start must be .* got tuple"),
        (lambda: Chain()(Bernoulli(0.5), last_bit, THETA, 2), "policy must be a function"),
        (lambda: torch.autograd.grad(cost_of(THETA).sum(), THETA, create_graph=True), "first der"),
        (lambda: RELAX()(cost_of, Bernoulli(logits=THETA)), "Chain cannot be called inside RELAX"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()
