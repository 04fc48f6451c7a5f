import pytest
import torch
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import scores

X = pb.datasets.toy_density("two modes", 1).sample(3000, seed=0)


def smoothed_score(z, noise):
    """Of unit Gaussians at 2 and -2, plus noise."""
    variance = 1 + noise**2
    return (2 * torch.tanh(2 * z / variance) - z) / variance


def error(estimate, truth):
    return (estimate - truth).square().mean() / truth.square().mean()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (scores.Sliced, {}),
        (scores.Sliced, {"reduce_variance": False}),
        (scores.Denoising, {"noise": 0.4}),
    ],
)
def test_each_learns_its_own_target(kind, options):
    score, noise = kind(steps=800, seed=0, **options).fit(X), options.get("noise", 0) * X.std()
    assert error(score(X), smoothed_score(X, noise)) < 0.05


def test_one_network_learns_every_level():
    score = scores.NoiseConditional(smallest=0.2, levels=4, steps=500, seed=0).fit(X)
    assert score.noise_levels[0] == pytest.approx(4 * X.std().item())
    for noise in score.noise_levels:
        z = X + noise * torch.randn_like(X)
        assert error(score(z, noise), smoothed_score(z, noise)) < 0.1
    assert_close(score(X), score(X, noise))


@pytest.mark.parametrize("kind", [scores.Sliced, scores.Denoising, scores.NoiseConditional])
def test_equivariance_and_the_seed(kind):
    x, before = X[:500].double(), torch.get_rng_state()
    plain, moved = (kind(steps=20, seed=1).fit(data)(data) for data in (x, 50 * x - 7))
    assert_close(50 * moved, plain)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("kind", [scores.Sliced, scores.Denoising])
def test_a_network_of_one_level_cannot_be_annealed(kind):
    with pytest.raises(TypeError):
        pb.samplers.annealed_langevin(kind(steps=1).fit(X[:20]), X[:2], [1.0])


def test_annealing_finds_the_weights_of_two_modes_and_plain_langevin_does_not():
    def score(x, std):  # of 0.8 N(5, std^2) + 0.2 N(-5, std^2)
        return (5 * torch.tanh(5 * x / std**2 + 0.6931) - x) / std**2

    start, levels = 16 * torch.rand(4000, 1) - 8, torch.logspace(1.3, 0, 10)
    annealed = pb.samplers.annealed_langevin(score, start, levels, seed=0)
    plain = pb.samplers.annealed_langevin(score, start, [1], seed=0)
    assert abs((annealed > 0).float().mean() - 0.8) < 0.04 and (plain > 0).float().mean() < 0.6
    assert abs(annealed[annealed > 0].std() - 1) < 0.06
    with pytest.raises(ValueError, match="largest down"):
        pb.samplers.annealed_langevin(score, start, [1, 2])
    with pytest.raises(FloatingPointError, match="lower step_size"):
        pb.samplers.annealed_langevin(score, start, [1], step_size=50)


@pytest.mark.parametrize("name", ["gaussian", "two modes", "grid", "banana", "spiral"])
def test_a_toy_density_integrates_to_one_and_has_its_samples(name):
    density = pb.datasets.toy_density(name)
    axis = torch.linspace(-35, 35, 141) if name == "spiral" else torch.linspace(-14, 14, 141)
    grid, x = torch.cartesian_prod(axis, axis), density.sample(20_000, seed=0)
    mass = density.log_prob(grid).exp() * (axis[1] - axis[0]) ** 2
    assert abs(mass.sum() - 1) < 1e-3
    assert_close(mass @ grid.square(), x.square().mean(0), rtol=0.06, atol=0)
