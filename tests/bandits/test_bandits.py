import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pbnn_core import FunctionalELBO, bandits, scores
from pbnn_core.bandits import _gp, _neural, _problems, _snapshot
from tests.pretend_gpu import pretend_gpu
from tests.pretend_graph import Runtime

AGENTS = {"linear": bandits.LinearPosterior(), "gp": bandits.MultitaskGP(every=40, steps=5)} | {
    method: bandits.Neural(
        method, every=40, steps=20, batch_size=16, lr=0.02, prior_steps=3, samples=30
    )
    for method in _neural.METHODS
}


def sides(rounds=200, scale=1.0):
    contexts = np.random.default_rng(0).normal(size=(rounds, 2))
    return bandits.Problem(scale * contexts, scale * contexts[:, :1] * [1, -1])


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_learns_an_easy_problem(name):
    before = torch.get_rng_state()
    assert bandits.play(sides(), AGENTS[name], seed=0).regret[120:].mean() < 0.2  # uniform: 0.8
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["gp", "pbnn", "neural linear"])
def test_an_agent_starts_afresh_and_ignores_units(name):
    plain, scaled = (bandits.play(sides(60, scale), AGENTS[name], seed=1) for scale in (1, 2**20))
    assert (plain.arms == scaled.arms).all() and list(plain.arms[:4]) == [0, 1, 0, 1]


@pytest.mark.parametrize("name", ["gp", "laplace"])
def test_an_agent_that_has_played_can_be_pickled(name):
    bandits.play(sides(10), AGENTS[name], seed=0)
    contexts, loaded = sides(10).contexts, pickle.loads(pickle.dumps(AGENTS[name]))
    assert [*map(loaded.best_guess, contexts)] == [*map(AGENTS[name].best_guess, contexts)]


@given(st.integers(0, 999), st.integers(1, 20))
def test_the_linear_updates_are_the_batch_formula(seed, count):
    rng, agent = np.random.default_rng(seed), bandits.LinearPosterior()
    X, y = np.column_stack([rng.normal(size=(count, 3)), np.ones(count)]), rng.normal(size=count)
    agent.reset(3, 2, rng)
    for row, reward in zip(X, y, strict=True):
        agent.update(row[:3], 1, reward)
    precision = X.T @ X + 0.25 * np.eye(4)
    mean = np.linalg.solve(precision, X.T @ y)
    assert np.allclose(agent._mean[1], mean) and np.allclose(
        agent._covariance[1] @ precision, np.eye(4)
    )
    assert np.isclose(agent._scale[1], 6 + (y @ y - mean @ precision @ mean) / 2)


def test_the_gp_agent_uses_the_exact_posterior(float64):
    agent, problem = bandits.MultitaskGP(every=20, steps=2), sides(20)
    arms = bandits.play(problem, agent, seed=0).arms
    y = problem.rewards[np.arange(20), arms]
    pairs = np.column_stack([problem.contexts / agent._context_scale, arms])
    exact = agent._gp.posterior(pairs, (y - y.mean()) / y.std(), [[0.3, 1, 0], [0.3, 1, 1]])
    torch.testing.assert_close([*map(torch.tensor, agent._moments(np.array([[0.3, 1]])))], exact)


def test_the_wheel():
    wheel = bandits.problem("wheel", 40_000, seed=0)
    best, (x, y) = wheel.expected.argmax(1), wheel.contexts.T
    assert ((best == 4) == (np.hypot(x, y) <= 0.95)).all() and abs(
        (best < 4).mean() - 0.0975
    ) < 0.005
    assert (x[best == 1] < 0).all() and (y[best == 1] > 0).all() and wheel.expected.max() == 50
    assert abs(bandits.play(wheel, bandits.Uniform(), seed=0).relative_regret - 100) < 3
    easier = bandits.problem("wheel", 40_000, radius=0.5, seed=0)
    assert abs((easier.expected.max(1) == 50).mean() - 0.75) < 0.01


def test_the_rewards_of_the_downloaded_problems(monkeypatch):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({i: rng.choice(["a", "b"], 300) for i in range(7)})
    people.loc[:9, 0] = None
    tables = {
        "mushroom": (pd.DataFrame({"cap": ["x", None]}), pd.Series(["e", "p"])),
        "adult": (people, pd.Series(["high", "low"] * 150)),
        "financial": (rng.normal(size=(300, 21)), None),
        "jester": (rng.normal(size=(300, 32)), np.full((300, 8), 9.0)),
    }
    monkeypatch.setattr(_problems, "_table", _problems._table.__wrapped__)
    monkeypatch.setattr("pbnn_core.datasets.load", lambda name, **_: tables[name])
    mushroom = bandits.problem("mushroom", 4000, seed=0)
    poisonous = mushroom.contexts[:, 0] == 1
    assert (mushroom.rewards[~poisonous] == [0, 5]).all() and (
        mushroom.expected[poisonous] == [0, -15]
    ).all()
    assert abs(mushroom.rewards[poisonous, 1].mean() + 15) < 2
    adult = bandits.problem("adult", 290, seed=0)
    assert adult.contexts.shape == (290, 14) and (adult.rewards.sum(1) == 1).all()
    stocks = bandits.problem("financial", 300, seed=0)
    assert np.allclose(
        np.linalg.norm(np.linalg.lstsq(stocks.contexts, stocks.expected)[0], axis=0), 1
    )
    jokes = bandits.problem("jester", 10, seed=0)
    assert 0 < (jokes.contexts == 9).all(0).sum() == 8 - (jokes.rewards == 9).all(0).sum()
    with pytest.raises(ValueError, match="290 rows, too few"):
        bandits.problem("adult", 291)


def test_bad_input_is_named():
    class Wild(bandits.Agent):
        def act(self, context):
            return -1

    for call, message in [
        (lambda: bandits.play(sides(), Wild()), "below 2; got -1 in round 4"),
        (lambda: bandits.play(sides(), bandits.Uniform), "a Problem and an Agent"),
        (lambda: bandits.Problem([[0]], [[0, 1], [1, 0]]), "one row a round"),
        (lambda: bandits.Problem([[0], [np.nan]], [[0, 1], [1, 0]]), "row 1"),
        (lambda: bandits.Problem([[0]], [[1]]), "two or more arms"),
        (lambda: bandits.problem("wheel", radius=2), "radius"),
        (lambda: bandits.play_trials(sides(), Wild()), "a list of problems"),
        (lambda: bandits.play_trials([], Wild()), "one or more"),
        (lambda: bandits.play_trials([sides(9), sides(8)], Wild()), "all with the same"),
        (lambda: bandits.Neural("ucb"), "'pbnn'"),
        (lambda: bandits.Neural("fbnn", fraction=0), "Bayesian weights"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def explorer_after(problem, method, **options):
    agent = bandits.Neural(method, **{"every": 20, "steps": 3, "hidden": [6, 5]} | options)
    arms = bandits.play(problem, agent, seed=0).arms
    rewards = problem.rewards[np.arange(len(arms)), arms]
    x = torch.tensor(problem.contexts / agent._context_scale)
    y = torch.tensor(np.column_stack([arms, (rewards - rewards.mean()) / rewards.std()]))
    return agent._explorer, x, y


def test_the_laplace_agent_learns_from_the_played_arms_alone_with_its_trained_noise(float64):
    explorer, x, y = explorer_after(sides(20), "laplace", fraction=0.5, members=1)
    model, network = explorer.model, explorer.network()
    means = {name: mean[0] for name, (mean, _) in model.posterior().items()}
    std = torch.cat([std.flatten() for _, std in model.posterior().values()])

    def played(weights):
        return torch.func.functional_call(network, weights, x)[range(20), y[:, 0].long()]

    J = torch.cat([each.flatten(1) for each in torch.func.jacrev(played)(means).values()], 1)
    J, prior_variance = J[:, std > 0], 9 * len(std) / (std > 0).sum()
    precision = J.T @ J / model.likelihood.std**2 + torch.eye(J.shape[1]) / prior_variance
    torch.testing.assert_close(std[std > 0] ** 2, precision.inverse().diag())
    assert abs(model.likelihood.std.log()) < 0.01  # six steps of 0.001, and not inferred anew
    assert model.likelihood.log_scale.requires_grad


def test_the_laplace_agent_draws_from_the_posterior_of_condition(float64):
    explorer, x, _ = explorer_after(sides(20), "laplace", fraction=0.5)
    model, zero = explorer.model, torch.zeros(sum(explorer.model.bayesian_counts))
    expected = model(x[:1], 20_000)[:, 1, 0].detach().numpy()
    deviations = model.weight_posterior.draw(zero, 2000, None).numpy()
    drawn = [explorer.snapshot.linearised(slice(3), x[:1].numpy(), d)[1] for d in deviations]
    assert_same_distribution(np.vstack(drawn), expected)


def test_the_laplace_agent_plays_the_average_of_its_members_draws(float64):
    explorer, x, _ = explorer_after(sides(20), "laplace", fraction=0.5, steps=100, lr=0.01)
    drawn, rng = explorer.model(x, 10_000), np.random.default_rng(0)
    by_the_average = drawn.mean(1).argmax(-1).double().mean(0)
    by_one_member = drawn.argmax(-1).double().mean((0, 1))
    apart, row = (by_the_average - by_one_member).abs().max(0)
    assert apart > 0.1  # so that this context tells the two rules apart
    played = [explorer.choose(0, x[row][None].numpy(), 20, rng) for _ in range(2000)]
    assert np.mean(played) == pytest.approx(by_the_average[row].item(), abs=0.04)


@pytest.mark.parametrize("method", ["bbb", "dropout"])
def test_a_round_draws_as_the_model_does(float64, method):
    explorer, x, _ = explorer_after(sides(20), method, fraction=1, members=2)
    with torch.no_grad():
        explorer.model.weight_posterior.log_std.uniform_(-3, -1)
        explorer.snapshot = _snapshot.Snapshot(explorer.model)
        expected = explorer.model.train()(x[:1], 4000)[:, 1, 0].numpy()
    rng = np.random.default_rng(0)
    drawn = np.vstack([explorer.draw(1, x[:1].numpy(), rng)[0] for _ in range(2000)])
    assert_same_distribution(drawn, expected)


def assert_same_distribution(drawn, expected):
    """Of each arm's value, and of their difference, which decides the round."""
    for weights in ([1, 0], [0, 1], [1, -1]):
        assert stats.ks_2samp(drawn @ weights, expected @ weights).statistic < 0.06


def test_the_laplace_agent_caps_only_its_default_fraction():
    counts = [
        explorer_after(sides(4), "laplace", hidden=[200], **given)[0].model.bayesian_counts
        for given in ({}, {"fraction": 0.1})
    ]
    assert counts == [(40,) * 3, (101,) * 3]


def test_the_neural_linear_head_is_the_linear_agent(float64):
    explorer, x, y = explorer_after(sides(20), "neural linear")
    plain = bandits.LinearPosterior()
    plain.reset(5, 2, np.random.default_rng(0))
    for features, (arm, reward) in zip(explorer.features(0, x.numpy()), y.tolist(), strict=True):
        plain.update(features, int(arm), reward)
    for name in ("_mean", "_covariance", "_shape", "_scale"):
        assert np.allclose(getattr(explorer.heads[0], name), getattr(plain, name))


def test_the_functional_agent_has_the_gradient_of_the_functional_elbo(float64, monkeypatch):
    """The plain version takes all draws at once, and has a Gaussian likelihood on one output."""
    explorer, x, y = explorer_after(sides(20), "fbnn", samples=10, prior_steps=1)
    model, pairs = explorer.model, torch.cat([x, y[:, :1]], 1)
    extra = explorer.measurement_points(pairs[None])
    monkeypatch.setattr(explorer, "measurement_points", lambda _: extra)
    monkeypatch.setattr(_neural, "_CACHED", 900)  # three draws at a time
    targets = y[:, 1:].where(y[:, :1] == torch.arange(2), _neural._UNPLAYED)
    step = {"dataset_size": 20, "generator": torch.Generator().manual_seed(0)}
    ours = sum(explorer.objective(model, x[None], targets[None], **step).values())

    generator, points = torch.Generator().manual_seed(0), torch.cat([pairs, extra[0]])
    f = model(points[:, :2], 10, generator=generator)[:, 0, range(30), points[:, 2].long()]
    estimator = scores.SSGE(bandwidth=1, width="per_column")
    elbo = FunctionalELBO(explorer.priors[0], measure=(0, 1), estimator=estimator)
    log_p = model.likelihood.distribution(f[:, None, :20]).log_prob(y[:, 1])
    plain = elbo.kl(f, points, generator) - log_p.mean(0).sum()
    parameters = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(loss, parameters) for loss in (ours, plain)))
    assert all((std > 0).all() == ("weight" in n) for n, (_, std) in model.posterior().items())


def test_the_kernel_on_arms_is_that_of_their_embeddings():
    kernel = _gp.MultitaskPrior(2, 4).kernel
    a, b = torch.randn(2, 9, 2).double()
    arms_a, arms_b = torch.randint(4, (2, 9))
    distances = torch.cdist(kernel.embedding[arms_a], kernel.embedding[arms_b])
    found = kernel(torch.column_stack([a, arms_a]), torch.column_stack([b, arms_b]))
    torch.testing.assert_close(found, kernel.contexts(a, b) * (-distances.square()).exp())


class CountsWaits(Runtime):
    is_watching, waits = True, 0

    def wait(self):
        self.waits += 1


@pytest.mark.parametrize("name", ["gp", *_neural.METHODS])
def test_a_training_step_never_waits_for_a_gpu_unless_it_needs_eigenvalues(name):
    def waits(steps):
        with pretend_gpu(runtime := CountsWaits()) as device:
            options = {"steps": steps, "batch_size": 3, "device": device}
            if name == "gp":
                agent = bandits.MultitaskGP(**options)
            else:
                agent = bandits.Neural(name, hidden=[3], samples=10, prior_steps=1, **options)
            bandits.play_trials([sides(5)] * 2, agent, seed=0)
        return runtime.waits

    few, more = waits(1), waits(3)
    assert 0 < few < more if name == "fbnn" else 0 < few == more


@pytest.mark.parametrize("name", AGENTS)
def test_trials_side_by_side_see_only_their_own_rewards(name):
    one = sides(45)
    opposite = bandits.Problem(one.contexts[::-1], -one.rewards[::-1])
    agent = AGENTS[name]
    if name in _neural.METHODS:
        options = {"every": 20, "steps": 2, "lr": 0.1, "prior_steps": 1, "samples": 10}
        agent = bandits.Neural(name, hidden=[8], **options)
    same, mixed = (bandits.play_trials([first, one], agent, seed=0) for first in (one, opposite))
    assert (same[1].arms == mixed[1].arms).all() and (same[0].arms != mixed[0].arms).any()


def test_exploration_counts_departures_from_the_best_guess():
    class Restless(bandits.Agent):
        def best_guess(self, context):
            return 0

        def act(self, context):
            return int(context[0] % 4 == 0)

    counting = bandits.Problem(np.arange(44)[:, None], np.zeros((44, 2)))
    assert bandits.play(counting, Restless()).exploration == 25
    assert bandits.play(counting, bandits.Uniform()).exploration is None
    assert bandits.play(sides(20), AGENTS["greedy"]).exploration == 0
