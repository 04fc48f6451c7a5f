"""Intervals and the cdf for any distribution, against SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import distributions as D

import pbnn_core as pb
from pbnn_core import metrics


class Own(pb.Likelihood):
    def __init__(self, make):
        super().__init__()
        self.distribution = make


class HandWritten(D.Distribution):
    """A Poisson distribution that has only probabilities."""

    support = D.constraints.nonnegative_integer

    def __init__(self, rate):
        self.inner = D.Poisson(rate)
        super().__init__(rate.shape, validate_args=False)

    def log_prob(self, value):
        return self.inner.log_prob(value)


def twice(a):
    return D.MixtureSameFamily(
        D.Categorical(logits=a.new_zeros(*a.shape, 2)), D.Gamma(torch.stack([a, a], -1), 1.0)
    )


# Each makes torch's distribution and SciPy's from a positive number.
FAMILIES = {
    "t": (lambda a: D.StudentT(3.0, a, 2.0), lambda a: stats.t(3, a, 2)),
    "t without a variance": (lambda a: D.StudentT(1.5, a, 2.0), lambda a: stats.t(1.5, a, 2)),
    "cauchy": (lambda a: D.Cauchy(-a, 1e-3), lambda a: stats.cauchy(-a, 1e-3)),
    "gamma": (lambda a: D.Gamma(a, 1e6), lambda a: stats.gamma(a, scale=1e-6)),
    "log-normal": (lambda a: D.LogNormal(a, 1.0), lambda a: stats.lognorm(1, scale=np.exp(a))),
    "weibull": (lambda a: D.Weibull(a, 0.7), lambda a: stats.weibull_min(0.7, scale=a)),
    "beta": (lambda a: D.Beta(a, 2.0), lambda a: stats.beta(a, 2)),
    "gumbel": (lambda a: D.Gumbel(a, 20.0), lambda a: stats.gumbel_r(a, 20)),
    "reflected": (
        lambda a: D.TransformedDistribution(D.Gamma(a, 1.0), D.AffineTransform(0.0, -1.0)),
        lambda a: stats.pearson3(-2 / np.sqrt(a), -a, np.sqrt(a)),
    ),
    "independent": (lambda a: D.Independent(D.StudentT(3.0, a), 1), lambda a: stats.t(3, a)),
    "joint": (lambda a: D.MultivariateNormal(a, torch.eye(1).to(a)), stats.norm),
    "mixture": (twice, stats.gamma),
    "poisson": (lambda a: D.Poisson(a**4), lambda a: stats.poisson(a**4)),
    "negative binomial": (
        lambda a: D.NegativeBinomial(0.5, logits=a.log() * 3),
        lambda a: stats.nbinom(0.5, 1 / (1 + a**3)),
    ),
    "binomial": (lambda a: D.Binomial(7, a / 21), lambda a: stats.binom(7, a / 21)),
    "geometric": (lambda a: D.Geometric(1 / (1 + a)), lambda a: stats.geom(1 / (1 + a), -1)),
    "hand-written": (HandWritten, stats.poisson),
}


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=6)
@given(st.lists(st.floats(0.5, 20), min_size=1, max_size=3), st.sampled_from([0.013, 0.41, 0.996]))
def test_a_quantile_is_the_least_value_whose_cdf_reaches_its_level(name, numbers, level):
    ours, theirs = FAMILIES[name]
    outputs = torch.tensor(numbers, dtype=torch.float64).view(-1, 1, 1, 1)
    pred, oracle = pb.Predictive(outputs, Own(ours)), theirs(np.array(numbers))
    point = pred.quantile(level).item()
    if hasattr(oracle.dist, "pmf"):
        assert point.is_integer()
        assert oracle.cdf(point - 1).mean() < level <= oracle.cdf(point).mean()
    else:
        assert oracle.cdf(point).mean() == pytest.approx(level, abs=1e-6)
    for value in (point, -1.5, 0.0, 8.5):
        assert pred.cdf(np.array([value])).item() == pytest.approx(
            oracle.cdf(value).mean(), abs=1e-6
        )


def test_a_distribution_without_a_cdf_is_sampled_and_one_without_either_is_refused():
    shares = pb.Predictive(torch.tensor([2.0, 3.0, 5.0]).view(1, 1, 1, 3), Own(D.Dirichlet))
    marginals = stats.beta([2, 3, 5], [8, 7, 5])
    assert marginals.cdf(shares.quantile(0.9)[0]) == pytest.approx(0.9, abs=0.01)
    assert shares.cdf(marginals.ppf(0.3)[None])[0].numpy() == pytest.approx(0.3, abs=0.01)

    class DensityAlone(HandWritten):
        support = D.constraints.real

    pred = pb.Predictive(torch.ones(1, 1, 1), Own(DensityAlone))
    with pytest.raises(TypeError, match="need a method cdf or sample"):
        pred.interval()
    with pytest.raises(TypeError, match="has no mean"):
        metrics.rmse(pred, torch.ones(1))


def test_a_draw_that_overflows_moves_no_quantile_below_it():
    outputs = torch.tensor([1.0, 1.0, 1.0, 1e4]).view(4, 1, 1)
    for likelihood, oracle in [
        (pb.PoissonLikelihood(), stats.poisson(np.e)),
        (pb.NegativeBinomialLikelihood(1.0), stats.nbinom(1, 1 / (1 + np.e))),
    ]:
        quantiles = pb.Predictive(outputs, likelihood).quantile([0.6, 0.9])
        assert quantiles[:, 0].tolist() == [oracle.ppf(0.8), np.inf]


def test_the_scores_of_counts():
    oracle = stats.poisson(1.5)
    y, counts = oracle.ppf((np.arange(1000) + 0.5) / 1000).astype(int), np.arange(30)
    pred = pb.Predictive(torch.full((1, 50, 1000), 1.5).log(), pb.PoissonLikelihood())
    low, high = oracle.interval(0.5)
    assert metrics.coverage(pred, y, 0.5) == ((low <= y) & (y <= high)).mean()
    assert metrics.calibration_error(pred, y) < 0.002
    assert metrics.calibration_error(pred, 2 * y) > 0.1
    crps = ((oracle.cdf(counts) - (counts >= y[:, None])) ** 2).sum(1).mean()
    assert metrics.crps(pred, y, draws=200) == pytest.approx(crps, abs=0.01)
    assert metrics.rmse(pred, y) == pytest.approx(np.sqrt(np.mean((y - 1.5) ** 2)))


def test_a_quantile_finds_a_point_mass():
    class Rectified(D.Normal):
        def cdf(self, value):
            return super().cdf(value) * (value >= 0)

    pred = pb.Predictive(torch.full((1, 1, 1), 0.3), Own(lambda a: Rectified(a, 1.0)))
    assert pred.quantile([0.3, 0.9])[:, 0].tolist() == [0, pytest.approx(stats.norm.ppf(0.9, 0.3))]
