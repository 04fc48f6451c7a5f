from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.ops import stats
from torch.distributions import Gamma, MultivariateNormal
from torch.testing import assert_close

from pbnn_core.samplers import annealed_langevin, effective_sample_size, hmc, r_hat
from tests.pretend_gpu import pretend_gpu
from tests.pretend_graph import Runtime

pytestmark = pytest.mark.usefixtures("float64")


def standard(x):
    return -x.square().sum(1) / 2


def assert_mean(values, exact):
    """``values`` is ``[draws, chains, ...]``; chains are independent, so they give the error."""
    means = values.mean(0)
    assert ((means.mean(0) - exact).abs() < 4.5 * means.std(0) / len(means) ** 0.5).all()


def test_it_finds_the_moments_and_scales_of_a_badly_scaled_gaussian():
    scale, mean = torch.tensor([0.01, 1, 30]), torch.tensor([0.5, -2, 10])
    correlation = torch.tensor([[1, 0.7, 0], [0.7, 1, -0.3], [0, -0.3, 1]])
    target = MultivariateNormal(mean, correlation * scale.outer(scale), validate_args=False)
    chains = hmc(target.log_prob, torch.randn(32, 3), draws=200, warmup=300, steps=10, seed=0)
    z = (chains.draws - mean) / scale
    assert_mean(z, 0)
    assert_mean(z[..., None] * z[..., None, :], correlation)
    assert_close(chains.scale.median(0).values, scale, rtol=0.3, atol=0)
    assert 0.7 < chains.acceptance.mean() < 0.92
    assert r_hat(chains.draws).max() < 1.05


def test_proposals_outside_the_support_are_rejected_and_counted():
    chains = hmc(lambda x: (2 * x.log() - x).sum(1), torch.ones(64, 1), draws=300, steps=6, seed=0)
    assert chains.draws.min() > 0 and chains.divergences.sum() > 0
    assert_mean(chains.draws, 3)  # Gamma(3, 1)
    assert_mean(chains.draws.square(), 12)


@pytest.mark.parametrize("has_force", [False, True])
def test_an_error_outside_the_support_rejects_the_chains_that_caused_it(has_force):
    shapes = torch.arange(2.0, 7.0)[:, None]  # each chain has a density of its own

    def run(log_prob):
        force = (lambda x: (shapes - 1) / x - 1 + 0 * log_prob(x)) if has_force else None
        options = {"draws": 60, "warmup": 0, "steps": 4, "step_size": 1.5, "seed": 0}
        return hmc(lambda x: log_prob(x).sum(1), shapes, force=force, **options)

    raising, silent = (
        run(Gamma(shapes, 1).log_prob),
        run(lambda x: (shapes - 1) * x.sqrt().log() * 2 - x),
    )
    assert_close(raising.draws, silent.draws)
    assert torch.equal(raising.divergences, silent.divergences) and raising.divergences.sum() > 10


def test_an_error_that_no_position_explains_is_raised():
    calls = iter(range(5))

    def breaking(x):
        if next(calls, None) is None:
            raise ValueError("broken")
        return standard(x)

    with pytest.raises(ValueError, match="broken"):
        hmc(breaking, torch.zeros(2, 1))


def test_langevin_stays_inside_the_support():
    def checked(x, noise):
        Gamma(1.0, 1.0).log_prob(x)
        return -torch.ones_like(x)

    options = {"start": torch.ones(20, 1), "noise_levels": [1], "steps": 40, "seed": 0}
    raising = annealed_langevin(checked, **options)
    assert_close(raising, annealed_langevin(lambda x, _: 0 * x.log() - 1, **options))
    many = annealed_langevin(lambda x, _: 0 * x.log() - 1, torch.ones(4000, 1), [0.2], steps=1500)
    assert many.min() > 0 and many.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("warmup", [0, 30])
def test_a_constant_that_rounds_the_density_away_is_refused(warmup, recwarn):
    options = {"draws": 5, "warmup": warmup, "seed": 0}
    hmc(lambda x: standard(x) + 1e8, torch.zeros(2, 1), **options)
    hmc(standard, torch.full((2, 1), 3e3).float(), **options | {"step_size": 0.2})
    assert not recwarn
    with pytest.raises(ValueError, match="1.0e.08.*float32.*start.double"):
        hmc(lambda x: standard(x) + 1e8, torch.zeros(2, 1).float(), **options)


def test_a_wrong_force_lowers_the_acceptance_and_keeps_the_target():
    def black_box(x):
        return torch.from_numpy(standard(x).numpy())

    options = {"draws": 300, "warmup": 0, "steps": 6, "step_size": 0.4, "seed": 0}
    start = torch.randn(64, 2)
    right = hmc(black_box, start, force=torch.neg, **options)
    wrong = hmc(black_box, start, force=lambda x: 0.5 - x.tanh(), **options)
    assert_close(right.draws, hmc(standard, start, **options).draws)
    assert wrong.acceptance.mean() < right.acceptance.mean() - 0.15
    assert_mean(wrong.draws, 0)
    assert_mean(wrong.draws.square(), 1)


def test_a_step_past_the_stability_limit_diverges():
    options = {"draws": 20, "warmup": 0, "steps": 30, "seed": 0}
    assert hmc(standard, torch.ones(4, 1), step_size=1.9, **options).divergences.sum() == 0
    assert hmc(standard, torch.ones(4, 1), step_size=2.5, **options).divergences.min() > 10


def test_a_seed_repeats_thinning_skips_and_nothing_else_changes():
    start = torch.randn(3, 2)
    before, state = start.clone(), torch.get_rng_state()
    every = hmc(standard, start, draws=12, warmup=5, seed=1).draws
    assert_close(hmc(standard, start, draws=4, thin=3, warmup=5, seed=1).draws, every[2::3])
    assert torch.equal(start, before) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "sample",
    [
        lambda x, count: hmc(standard, x, draws=count, warmup=10 * count, steps=2, seed=0),
        lambda x, count: hmc(standard, x, draws=count, warmup=0, force=torch.neg, seed=0),
        lambda x, count: annealed_langevin(lambda x, _: -x, x, [2, 1], steps=count, seed=0),
    ],
)
def test_more_steps_make_no_more_copies_or_waits_on_a_gpu(sample):
    counts = []
    for steps in (1, 4):
        runtime = Runtime()
        with pretend_gpu(runtime) as device, mock.patch.object(runtime, "wait") as wait:
            start = torch.zeros(2, 3).to(device)
            runtime.set_sync_debug_mode("warn")
            sample(start, steps)
        counts.append(wait.call_count)
    assert 0 < counts[0] == counts[1]  # the checks before and after the loop do wait


def test_sampling_never_waits_for_the_device():
    chains = hmc(standard, torch.zeros(2, 3, device="meta"), draws=2, warmup=35, steps=1, seed=0)
    assert chains.draws.is_meta and chains.draws.shape == (2, 2, 3)


@pytest.mark.parametrize(
    ("log_prob", "start", "options", "message"),
    [
        (standard, torch.zeros(3), {}, r"\[chains, d\]"),
        (standard, torch.full((2, 1), torch.nan), {}, "start must be finite"),
        (lambda x: x.log().sum(1), -torch.ones(2, 1), {}, r"log_prob\(start\) must be finite"),
        (lambda x: x.sum(), torch.zeros(2, 1), {}, r"log_prob must return .* \(2,\)"),
        (lambda x: standard(x.detach()), torch.zeros(2, 1), {}, "pass force="),
        (standard, torch.zeros(2, 1), {"force": standard}, "force must return"),
        (standard, torch.zeros(2, 1), {"target_acceptance": 1}, "target_acceptance"),
    ],
)
def test_bad_input_is_named(log_prob, start, options, message):
    with pytest.raises(ValueError, match=message):
        hmc(log_prob, start, **options)


def autoregression(rho, length=2000, chains=8):
    draws = torch.randn(length, chains)
    for t in range(1, length):
        draws[t] = rho * draws[t - 1] + (1 - rho**2) ** 0.5 * draws[t]
    return draws


@pytest.mark.parametrize("rho", [-0.3, 0, 0.5, 0.9])
def test_the_effective_size_of_an_autoregression_is_known(rho):
    exact = 16000 * (1 - rho) / (1 + rho)
    assert effective_sample_size(autoregression(rho)) == pytest.approx(exact, rel=0.2)


def test_r_hat_agrees_with_pyro_and_also_sees_unequal_spreads():
    shifted = autoregression(0.5, 500) + 0.15 * torch.arange(8)
    assert abs(r_hat(shifted) - stats.split_gelman_rubin(shifted.T)) < 0.005
    stretched = torch.randn(500, 4) * torch.tensor([1, 1, 1, 5])
    assert stats.split_gelman_rubin(stretched.T) < 1.01 and r_hat(stretched) > 1.1
    assert r_hat(torch.randn(500, 4) + torch.linspace(0, 3, 500)[:, None]) > 1.1  # a common drift


@given(st.integers(0, 99), st.floats(0.1, 3))
def test_the_effective_size_ignores_a_monotone_map(seed, power):
    draws = torch.randn(40, 3, 2, generator=torch.Generator().manual_seed(seed))
    assert_close(effective_sample_size((power * draws).exp()), effective_sample_size(draws))
