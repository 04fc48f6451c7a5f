"""Samples whose rows repeat one another, or do not vary in some direction."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import scores
from pbnn_core.scores import _degenerate

pytestmark = pytest.mark.usefixtures("float64")
KERNELS = [scores.SSGE, scores.Stein, scores.Tikhonov, scores.Landweber, scores.NuMethod]


def error(score, size=2):
    """Relative, for a standard Gaussian."""
    z = torch.randn(500, size, generator=torch.Generator().manual_seed(1))
    return float((score(z) + z).square().sum() / z.square().sum())


def walk(draws, chains, step_size):
    options = {"force": torch.zeros_like, "steps": 1, "warmup": 0, "step_size": step_size}
    start = torch.randn(chains, 2)
    return pb.samplers.hmc(lambda x: -x.square().sum(1) / 2, start, draws=draws, **options).draws


@pytest.mark.parametrize("kind", KERNELS)
@given(st.integers(2, 5), st.sampled_from([0, 1e-9]))
def test_copies_of_every_row_change_no_estimate(kind, copies, jitter):
    x, z = torch.randn(60, 3, generator=torch.Generator().manual_seed(0)).split([50, 10])
    repeated = x.repeat(copies, 1) + jitter * torch.randn(50 * copies, 3)
    assert_close(kind(width=3).fit(repeated)(z), kind(width=3).fit(x)(z), atol=1e-5, rtol=0)


def test_rounded_values_are_not_taken_for_copies():
    x = torch.randn(400, 1).round(decimals=1)
    assert_close(scores.NuMethod().fit(x)(x), scores.NuMethod(steps=10).fit(x)(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.repeat_interleave(3, 0),
        lambda x: x[torch.randint(100, (100,))],
        lambda x: x.repeat(2, 1) + 1e-4 * torch.randn(200, 2),
        lambda x: (x.repeat(2, 1) + 0.02 * torch.randn(200, 2))[torch.randperm(200)],
        lambda x: torch.stack([x, x[torch.randint(100, (100,))]]),
        lambda x: walk(300, 1, 1.0)[:, 0],
        lambda x: walk(10, 30, 0.05).flatten(0, 1),
    ],
    ids=["thrice", "bootstrap", "near", "jittered", "batch", "chain", "slow chains in turn"],
)
def test_auto_is_not_fooled_by_repeats(make):
    assert error(scores.auto(make(torch.randn(100, 2)))) < 0.3


@pytest.mark.parametrize(("size", "copies", "jitter"), [(1, 2, 0.03), (2, 3, 0.1), (2, 8, 0.2)])
def test_noisy_copies_one_below_the_other_are_held_out_together(size, copies, jitter):
    x = torch.randn(60, size).repeat(copies, 1) + jitter * torch.randn(60 * copies, size)
    assert _degenerate.groups(x).tolist() == list(range(60)) * copies
    assert error(scores.auto(x), size) < error(scores.auto(x[:60]), size) + 0.3  # as with one copy


def test_many_tight_clusters_of_ten_are_repeats():
    x = torch.randn(40, 5).repeat(10, 1) + 0.03 * torch.randn(400, 5)
    assert error(scores.auto(x[torch.randperm(400)]), 5) < 0.3


def test_shuffled_clumps_that_overlap_are_refused_with_advice_that_works():
    origin = torch.randperm(500) % 100
    x = torch.randn(100, 2)[origin] + 0.12 * torch.randn(500, 2)
    with pytest.raises(ValueError, match=r"jittered repeats. Pass groups=.*range\(M\)"):
        scores.auto(x)
    assert error(scores.auto(x, groups=[f"row {n}" for n in origin])) < 0.3
    assert scores.auto(x, groups=range(500)).bandwidth < 1
    with pytest.raises(ValueError, match="a label for each of 500 rows"):
        scores.auto(x, groups=origin[1:])


def test_equal_rows_stay_together_whatever_their_labels():
    assert error(scores.auto(torch.randn(60, 2).repeat(3, 1), groups=torch.arange(180))) < 0.3


def test_repeats_keep_their_weight():
    wide = 2 * torch.randn(400, 1)  # resampled by importance, to a standard Gaussian
    x = wide[torch.multinomial((-3 / 8 * wide[:, 0] ** 2).exp(), 300, replacement=True)]
    assert error(scores.auto(x), 1) < error(scores.auto(x.unique(dim=0)), 1) < 0.5


def test_independent_rows_stay_apart_even_sorted_or_in_many_narrow_modes():
    centres = torch.cartesian_prod(*[torch.arange(5.0)] * 2)
    modes = centres[torch.randint(25, (500,))] + 0.02 * torch.randn(500, 2)
    listed = torch.cat([torch.randn(100, 2) - 4, torch.randn(100, 2) + 4])
    for x in (modes, listed, torch.randn(200, 1).sort(0).values, torch.randn(30, 50)):
        assert _degenerate.groups(x).tolist() == list(range(len(x)))


def test_a_network_is_validated_on_rows_that_it_has_not_seen():
    x, sliced = torch.randn(30, 2), scores.Sliced(steps=300, lr=0.02, seed=0)
    assert error(sliced.fit(x.repeat(10, 1))) < 2 * error(sliced.fit(x))


@pytest.mark.parametrize("fit", [scores.auto, *(kind().fit for kind in KERNELS)])
def test_a_flat_direction_has_no_score_and_leaves_the_others_alone(fit):
    x, z = torch.randn(70, 2).split([60, 10])
    expected = pad(fit(x)(z), (0, 1))
    x, z = pad(x, (0, 1), value=7.0), pad(z, (0, 1), value=7.0)
    assert_close(fit(x)(z), expected, atol=1e-5, rtol=0)
    turn = torch.linalg.qr(torch.randn(3, 3)).Q
    assert_close(fit((x @ turn).float())(z @ turn), expected @ turn, atol=1e-4, rtol=0)


def test_an_outlier_flattens_no_direction():
    x = torch.randn(200, 2)
    x[0, 0] = 3e6
    assert error(scores.NuMethod(bandwidth=8).fit(x)) < 0.2


def test_a_network_ignores_a_constant_column():
    x = pad(torch.randn(300, 2), (0, 1), value=7.0)
    score = scores.Sliced(steps=200, seed=0).fit(x)(x)
    assert not score[:, 2].any() and (score + x)[:, :2].square().mean() < 0.1


@pytest.mark.parametrize("noise", [1e-4, 1e-12])
def test_denoising_with_little_noise_finds_the_score_of_the_data(noise):
    density = pb.datasets.toy_density("two modes", 1)
    x = density.sample(2000, seed=0).float()
    score, truth = scores.Denoising(noise=noise, steps=500, seed=0).fit(x)(x), density.score(x)
    assert score.dtype == x.dtype and (score - truth).square().sum() < 0.1 * truth.square().sum()


def test_too_few_distinct_rows_are_refused():
    with pytest.raises(ValueError, match="at least 10 distinct rows, got 6"):
        scores.auto(torch.randn(6, 2).repeat(20, 1))
