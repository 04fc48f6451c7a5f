"""Averaging over a group: its identities, the check of the group, and the test of the symmetry."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pbnn_core import scores

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]
NETWORK = {"steps": 20, "hidden": (8,), "seed": 0, "progress": False}
ESTIMATORS = [scores.SSGE(), scores.Stein(), scores.NuMethod(), scores.Tikhonov()]
ESTIMATORS += [scores.Whitened(), scores.Sliced(**NETWORK), scores.NoiseConditional(**NETWORK)]
each = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)


def rotations(count):
    angles = [2 * math.pi * k / count for k in range(count)]
    rows = [[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles]
    return torch.tensor(rows, dtype=torch.float64)


def permutations(size):
    return torch.eye(size)[torch.tensor(list(itertools.permutations(range(size))))]


SQUARE = torch.cat([rotations(4), rotations(4) * torch.tensor([1, -1])])


@each
def test_it_is_the_average_and_is_equivariant(estimator):
    x, z = torch.randn(40, 2), torch.randn(5, 2)
    score = scores.Equivariant(estimator, SQUARE).fit(x)
    assert not hasattr(estimator, "_samples")
    plain = scores.Equivariant(estimator, SQUARE[:1]).fit(x)._inner
    for point, found in zip(z, score(z), strict=True):
        assert_close(found, sum(R.T @ plain((R @ point)[None])[0] for R in SQUARE) / 8)
    for R in SQUARE:
        assert_close(score(z @ R.T), score(z) @ R.T)
    assert_close(score.at_samples(), score(x))
    assert not torch.allclose(plain(-z), -plain(z))


@given(st.integers(0, 999))
def test_the_error_falls_by_the_squared_norm_of_what_is_removed(seed):
    generator, group = torch.Generator().manual_seed(seed), permutations(3)
    x, z = torch.randn(2, 30, 3, generator=generator)
    z = (z @ group).flatten(0, 1)  # whole orbits, for which the identity is exact
    plain = scores.SSGE().fit(x)
    before, after = plain(z), scores.Equivariant(plain, group, check=False)(z)
    error, lower, removed = (v.square().mean() for v in (before + z, after + z, before - after))
    assert_close(error, lower + removed)
    assert removed > 0


def test_batches_dtypes_gradients_and_arguments_pass_through():
    x, z = torch.randn(2, 30, 2).float(), torch.randn(4, 2).float().requires_grad_()
    score = scores.Equivariant(scores.NuMethod(), SQUARE.float().numpy()).fit(x)
    one = scores.Equivariant(scores.NuMethod(), SQUARE.tolist()).fit(x[1])
    assert_close(score(z)[1], one(z))
    assert score(z).dtype == torch.float32 and torch.autograd.gradcheck(one, z.double())
    ladder = scores.NoiseConditional(**NETWORK).fit(x[0])
    odd = scores.Equivariant(ladder, rotations(2), check=False)
    assert_close(odd(z, noise=2.0), (ladder(z, 2.0) - ladder(-z, 2.0)) / 2)
    std = torch.tensor(2.0, requires_grad=True)
    inside = scores.Equivariant(scores.Whitened(), SQUARE, check=False)
    scores.entropy_surrogate(std * torch.randn(200, 2), estimator=inside).backward()
    assert abs(std.grad - 1) < 0.1
    with torch.inference_mode():
        assert_close(one(z), scores.Equivariant(scores.NuMethod(), SQUARE).fit(x[1])(z))


def ring(count, modes=8):
    return 3 * rotations(8)[torch.randint(modes, (count,)), 0] + torch.randn(count, 2) / 2


@pytest.mark.parametrize(
    ("samples", "group"),
    [
        (lambda: torch.randn(200, 2) + 0.5, SQUARE),
        (lambda: torch.randn(200, 2) + 1000, rotations(2)),
        (lambda: torch.randn(200, 2) * torch.tensor([1, 2.5]), SQUARE),
        (lambda: torch.randn(200, 2) * torch.tensor([1, 2.5]) + 1000, permutations(2)),
        (lambda: ring(200), rotations(7)),
        (lambda: ring(200, modes=6), rotations(8)),
        (lambda: torch.randn(200, 4).sort().values, permutations(4)),
    ],
)
def test_a_wrong_symmetry_is_refused(samples, group):
    with pytest.raises(ValueError, match="contradict the symmetry.*check=False"):
        scores.Equivariant(scores.SSGE(), group).fit(samples())
    unchecked = scores.Equivariant(scores.SSGE(), group, check=False).fit(rows := samples())
    assert unchecked(rows).isfinite().all()


def test_a_right_symmetry_is_not_even_with_rows_repeated_sorted_or_left_in_place():
    score = scores.Equivariant(scores.SSGE(), rotations(8))
    for _ in range(10):
        x = ring(100)
        for rows in (x, x[:3], x[:30].repeat(5, 1), x[x[:, 0].argsort()], 1e-8 * x):
            assert score.fit(rows).at_samples().isfinite().all()
    mirror = torch.stack([torch.eye(2), torch.tensor([[0, 1 - 1e-6], [1 - 1e-6, 0]])])
    scores.Equivariant(scores.SSGE(), mirror).fit(torch.randn(200, 1).expand(200, 2))


def test_a_fitted_estimator_and_each_set_of_a_batch_are_tested():
    x = torch.randn(200, 6)
    with pytest.raises(ValueError, match="contradict"):
        scores.Equivariant(scores.SSGE().fit(x + 1), torch.stack([torch.eye(6), -torch.eye(6)]))
    with pytest.raises(ValueError, match="of set 1 contradict"):
        scores.Equivariant(scores.SSGE(), SQUARE).fit(torch.stack([x[:, :2], x[:, :2] + 1]))


@given(st.sets(st.integers(0, 7), min_size=1))
def test_a_set_is_accepted_exactly_if_it_holds_all_its_products(chosen):
    subset = SQUARE[sorted(chosen)]
    products = (subset[:, None] @ subset).flatten(0, 1)
    if ((products[:, None] - subset).abs().amax((2, 3)).amin(1) < 1e-9).all():
        scores.Equivariant(scores.SSGE(), subset)
    else:
        with pytest.raises(ValueError, match="do not form a group"):
            scores.Equivariant(scores.SSGE(), subset)


def test_a_large_group_is_checked_to_the_last_matrix():
    assert len(scores.Equivariant(scores.SSGE(), permutations(6)).group) == 720
    with pytest.raises(ValueError, match="is not among them"):
        scores.Equivariant(scores.SSGE(), permutations(6)[:-1])


def test_a_group_is_checked_while_denormals_are_flushed():
    torch.set_flush_denormal(True)
    try:
        for group in (permutations(5), rotations(64)):
            scores.Equivariant(scores.SSGE(), group)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (SQUARE[0], r"\[G, d, d\], got \(2, 2\)"),
        ([], "matrices of one shape"),
        ([torch.eye(2), torch.eye(3)], "matrices of one shape"),
        ([torch.eye(2), [[0, 2], [0.5, 0]]], r"group\[1\] is not orthogonal"),
        (SQUARE * math.nan, "must be finite"),
        (SQUARE[1:], "identity is missing"),
        (rotations(8)[:4], "is not among them"),
        (SQUARE[[0, 2, 2]], r"group\[1\] and group\[2\] are equal"),
        (permutations(3), "acts on 3 dimensions, but the samples have 2"),
    ],
)
def test_a_bad_group_is_named(group, message):
    with pytest.raises(ValueError, match=message):
        scores.Equivariant(scores.SSGE(), group).fit(torch.randn(20, 2))


def test_it_needs_an_estimator_and_a_fit():
    with pytest.raises(TypeError, match="such as SSGE"):
        scores.Equivariant(scores.auto, SQUARE)
    with pytest.raises(RuntimeError, match="not fitted"):
        scores.Equivariant(scores.SSGE(), SQUARE)(torch.zeros(1, 2))
