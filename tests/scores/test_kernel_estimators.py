"""reference.npz holds float64 outputs of two MIT-licensed TensorFlow libraries, thjashin's
spectral-stein-grad and miskcoo's kscore. Its entry ``meta`` describes each."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import scores
from pbnn_core.scores import SSGE, Landweber, NuMethod, Stein, Tikhonov, Whitened

pytestmark = pytest.mark.usefixtures("float64")
with np.load(Path(__file__).with_name("reference.npz")) as file:
    REFERENCE = {name: torch.tensor(file[name]) for name in file if name != "meta"}
X, Z = REFERENCE["x"], REFERENCE["z"]
KERNELS = {"imq": "imq", "rbf": "gaussian"}
ALL = [SSGE(), SSGE(kernel="imq"), Stein(), Stein(kernel="imq"), Whitened()] + [
    kind(curl_free=curl_free, kernel=kernel)
    for kind in (Tikhonov, Landweber, NuMethod)
    for curl_free, kernel in [(True, "imq"), (False, "gaussian")]
]
each = pytest.mark.parametrize("estimator", ALL, ids=[type(one).__name__ for one in ALL])


def test_they_match_the_authors_libraries():
    at_median = SSGE(terms=int(REFERENCE["ssge_r99_J"]), width=REFERENCE["median_ref"])
    ours = {
        "ssge_J6_z": SSGE(terms=6, width=2).fit(X)(Z),
        "ssge_J6_eta0p1_z": SSGE(terms=6, jitter=0.1, width=2).fit(X)(Z),
        "ssge_r99_median_x": at_median.fit(X).at_samples(),
        "stein_x": Stein(width=2).fit(X).at_samples(),
        "stein_z": Stein(width=2).fit(X)(Z),
    }
    for name, kernel in KERNELS.items():
        ridge = Tikhonov(ridge=0.04, tolerance=1e-13, kernel=kernel, width=2).fit(X)
        ours[f"tikhonov_{name}_z"], ours[f"tikhonov_{name}_logp_z"] = ridge(Z), ridge.log_prob(Z)
        ours[f"nu_{name}_z"] = NuMethod(steps=10, step_size=0.25, kernel=kernel, width=2).fit(X)(Z)
    assert_close(ours, {name: REFERENCE[name] for name in ours}, atol=1e-9, rtol=0)
    assert REFERENCE.keys() - ours.keys() == {"x", "z", "sigma", "median_ref", "ssge_r99_J"}


@pytest.mark.parametrize("curl_free", [True, False])
@pytest.mark.parametrize("kernel", ["gaussian", "imq"])
def test_landweber_and_tikhonov_against_a_dense_kernel_from_autograd(kernel, curl_free):
    x, func = X[:10], torch.func

    def scalar(r):
        return (-(r @ r) / 2).exp() if kernel == "gaussian" else (1 + r @ r) ** -0.5

    def matrix(r):
        return -func.hessian(scalar)(r) if curl_free else scalar(r) * torch.eye(3)

    r = (x[:, None] - x).flatten(0, 1)
    gram = func.vmap(matrix)(r).view(10, 10, 3, 3).transpose(1, 2).reshape(30, 30) / 10
    slopes = func.vmap(func.jacrev(matrix))(r).diagonal(0, -2, -1).sum(-1)
    zeta, s = -slopes.view(10, 30 // 3, 3).mean(1).flatten(), torch.zeros(30)
    for _ in range(7):
        s = s - (gram @ s + zeta)
    options = {"kernel": kernel, "curl_free": curl_free, "width": 1}
    assert_close(Landweber(steps=7, **options).fit(x).at_samples().flatten(), s)
    ours = Tikhonov(ridge=0.05, tolerance=1e-12, **options).fit(x).at_samples().flatten()
    assert_close(ours, -torch.linalg.solve(gram + 0.05 * torch.eye(30), zeta))


@pytest.mark.parametrize("kind", [Tikhonov, Landweber, NuMethod])
def test_the_score_is_the_gradient_of_the_log_density(kind):
    score, z = kind().fit(X), Z.clone().requires_grad_()
    assert_close(torch.autograd.grad(score.log_prob(z).sum(), z)[0], score(Z))


def test_stein_at_a_new_point_is_a_refit_with_that_point():
    score = Stein(kernel="imq", width=1.5)
    refits = [score.fit(torch.cat([X, z[None]])).at_samples()[-1] for z in Z]
    assert_close(score.fit(X)(Z), torch.stack(refits))


@given(st.integers(2, 12), st.floats(0.01, 1))
def test_the_median_and_the_share_rule(count, share):
    x = X[:count]
    width = torch.pdist(x).median()
    values = torch.linalg.eigvalsh((-((torch.cdist(x, x) / width) ** 2) / 2).exp()).flip(0)
    terms = int((values.cumsum(0) < share * count).sum()) + 1
    expected = SSGE(terms=terms, width=width).fit(x)(Z)
    assert_close(SSGE(share=share, bandwidth=1).fit(x)(Z), expected)


@each
@given(shift=st.floats(-1e3, 1e3), power=st.floats(-8, 8))
def test_equivariance(estimator, shift, power):
    expected, scale = estimator.fit(X)(Z), 10**power
    moved = estimator.fit((X + shift) * scale)((Z + shift) * scale) * scale
    assert_close(moved, expected, atol=1e-5, rtol=0)


@each
def test_batches_chunks_and_other_rows_change_nothing(estimator, monkeypatch):
    batch = torch.randn(2, 3, 20, 3) * torch.rand(2, 3, 1, 3).add(0.3)
    alone = torch.stack([estimator.fit(x)(Z) for x in batch.flatten(0, 1)]).view(2, 3, 7, 3)
    monkeypatch.setattr("pbnn_core.scores._kernels._CHUNK", 250)
    assert_close(estimator.fit(batch)(Z), alone, atol=1e-6, rtol=0)
    assert_close(estimator(Z[:1]), alone[:, :, :1], atol=1e-6, rtol=0)
    assert estimator(Z[:0]).shape == (2, 3, 0, 3)


@each
def test_writing_to_a_result_leaves_the_fit_alone(estimator):
    expected = estimator.fit(X).at_samples().clone()
    estimator.at_samples().zero_()
    assert_close(estimator.at_samples(), expected)


@each
def test_float32_far_from_the_origin(estimator):
    x, z = (X + 1000).float(), (Z + 1000).float()
    single = estimator.fit(x.numpy())(z)
    assert_close(single, estimator.fit(x.double())(z.double()).float())


@pytest.mark.gpu
@each
def test_a_gpu_agrees_with_the_cpu(estimator):
    assert_close(estimator.fit(X.cuda())(Z.cuda()).cpu(), estimator.fit(X)(Z), atol=1e-6, rtol=0)


def test_a_solver_that_stops_short_raises():
    with pytest.raises(ValueError, match="did not converge in 2 steps"):
        Tikhonov(max_steps=2).fit(X)


def test_the_loss_is_half_the_squared_error_plus_a_constant():
    density = pb.datasets.toy_density("grid", 6)
    x, score = density.sample(40_000, seed=0), Stein().fit(density.sample(30, seed=1))
    ours, true = (scores.score_matching_loss(s, x, seed=0) for s in (score, density.score))
    gap = ours - true - (score(x) - density.score(x)).square().sum(-1) / 2
    assert gap.mean().abs() < 4 * gap.std() / 200 < (ours - true).mean() / 10


def test_auto_narrows_the_kernel_for_two_modes_and_is_equivariant():
    density = pb.datasets.toy_density("two modes", 1)
    x, z = density.sample(400, seed=0).split(200)
    chosen, wide = scores.auto(x), NuMethod(bandwidth=8).fit(x)
    errors = [(score(z) - density.score(z)).square().mean() for score in (chosen, wide)]
    assert errors[0] < errors[1] / 2
    assert_close(scores.auto(4 * x + 1)(4 * z + 1) * 4, chosen(z), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SSGE().fit(X[:1]), "M at least 2"),
        (lambda: SSGE().fit(X[:, 0]), "pass a column"),
        (lambda: scores.auto(X[:9]), "M at least 10"),
        (lambda: Stein().fit(torch.full((9, 2), 0.1)), "all identical"),
        (lambda: Stein().fit(X[[0] * 9 + [1]]), "median distance is 0"),
        (lambda: NuMethod().fit(X.index_fill(0, torch.tensor(5), torch.nan)), "row 5"),
        (lambda: SSGE().fit(X)(Z[:, :2]), r"\[N, 3\], as fitted; got \(7, 2\)"),
        (lambda: SSGE().fit(X.view(2, 20, 3))(torch.ones(3, 1, 3)), r"\[2, N, 3\]"),
        (lambda: SSGE()(Z), "not fitted"),
        (lambda: Tikhonov().fit(torch.randn(2_000_000, 1)), "GB.*take at most"),
        (lambda: Tikhonov(curl_free=False).fit(X).log_prob(Z), "no gradient"),
        (lambda: Stein(ridge=1e-30, bandwidth=1e3).fit(X), "rounding error"),
        (lambda: SSGE(share=0), "share"),
        (lambda: SSGE(kernel="rbf"), "'gaussian', 'imq'"),
        (lambda: scores.Sliced().fit(X.view(2, 20, 3)), "one sample"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, RuntimeError, MemoryError), match=message):
        call()


@pytest.mark.parametrize("kind", [scores.SSGE, scores.Stein])
def test_a_width_per_column_makes_each_columns_units_irrelevant(kind):
    x = torch.randn(2, 400, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    units, z = torch.tensor([1e-3, 1.0, 50.0], dtype=torch.float64), x[:, :9] + 0.1
    plain, scaled = (kind(width="per_column").fit(each) for each in (x, x * units))
    torch.testing.assert_close(scaled(z * units) * units, plain(z))
    assert (scaled.at_samples() * units + x).square().mean() < 0.15
    # The plain version takes the median over all pairs.
    widths = 2 * 3**0.5 * (x[0, :, None] - x[0]).abs().flatten(0, 1).median(0).values
    slow = kind(width=1.0).fit(x[0] / widths).at_samples() / widths
    assert (plain.at_samples()[0] - slow).norm() < 0.05 * slow.norm()


def test_a_width_per_column_admits_a_constant_column_and_no_other_word():
    x = torch.randn(50, 2) * torch.tensor([1.0, 0.0])
    assert scores.SSGE(width="per_column").fit(x).at_samples()[:, 1].eq(0).all()
    with pytest.raises(ValueError, match="per_column"):
        scores.SSGE(width="columns")
