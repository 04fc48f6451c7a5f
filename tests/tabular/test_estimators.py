import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pbnn_core as pb
from pbnn_core import metrics
from pbnn_core.tabular._mixture import MixtureNoise

SMALL = {"steps": 200, "members": 4, "hidden": (16,), "lr": 0.03, "random_state": 0}
TINY = SMALL | {"steps": 30, "members": 2, "samples": 2, "lr": 0.05}


pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training rows")


@parametrize_with_checks([pb.PBNNRegressor(**TINY), pb.PBNNClassifier(**TINY)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": rng.normal(5e6, 1e6, rows),
            "town": rng.choice(["Graz", "Linz", None], rows),
            "kind": pd.Categorical(rng.choice([1, 2], rows)),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
            "flag": pd.array(rng.choice([True, False, None], rows), dtype="boolean"),
            "constant": 0.1,
            "empty": np.nan,
        }
    )
    y = frame["size"] / 1e6 + 3 * (frame["town"] == "Graz") + rng.normal(0, 0.2, rows)
    hidden = rng.random(rows) < 0.1
    frame.loc[hidden, "size"] = np.nan
    return frame, np.where(hidden, -2, y)


@pytest.fixture(scope="module")
def fitted():
    return pb.PBNNRegressor(**SMALL | {"steps": 500}).fit(*table(600))


def test_text_dates_and_missing_values_are_learned(fitted):
    assert fitted.score(*table(300, seed=1)) > 0.97


def test_columns_go_by_name_and_new_values_are_tolerated(fitted):
    X = table(20, seed=1)[0]
    changed = X[X.columns[::-1]].assign(constant=7.0, empty=3.0, extra="x")
    changed["kind"] = changed["kind"].astype(float)
    np.testing.assert_array_equal(fitted.predict(changed), fitted.predict(X))
    assert np.isfinite(
        fitted.predict_interval(X.assign(town="Wien", sold=None, dataset_size=1e300))
    ).all()
    for bad, message in (
        (X.drop(columns="town"), r"lacks the columns \['town'\]"),
        (X.assign(size="large"), "column 'size' must hold numbers"),
        (X.assign(size=np.inf), "column 'size' holds infinity"),
        (X.assign(sold=3), "column 'sold' must hold dates"),
    ):
        with pytest.raises(ValueError, match=message):
            fitted.predict(bad)


def test_a_failed_fit_leaves_the_earlier_one(fitted):
    X, y = table(20)
    before = fitted.predict(X)
    with pytest.raises(ValueError, match="column 'other' holds mixed"):
        fitted.fit(pd.DataFrame({"other": [1.5, "a"] * 10}), y)
    np.testing.assert_array_equal(fitted.predict(X), before)


def test_an_identifier_draws_a_warning():
    with pytest.warns(UserWarning, match="column 'id' is text with 30 distinct"):
        pb.PBNNRegressor(**TINY).fit(pd.DataFrame({"id": list(map(str, range(30)))}), range(30))


def test_measurements_as_text_are_refused():
    X = pd.DataFrame({"size": np.linspace(0, 1, 30).astype(str)})
    with pytest.raises(ValueError, match="column 'size' holds numbers as text"):
        pb.PBNNRegressor(**TINY).fit(X, range(30))


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-30), (1e12, 1e3), (0, 1e100)])
def test_results_follow_the_targets_units(shift, scale):
    X, y = table(100)
    plain, moved = (pb.PBNNRegressor(**TINY).fit(X, target) for target in (y, shift + scale * y))
    ends = (moved.predict_interval(X) - shift) / scale
    np.testing.assert_allclose(ends, plain.predict_interval(X), atol=1e-2)
    expected = metrics.log_likelihood(plain.predict_distribution(X), y) - np.log(scale)
    found = metrics.log_likelihood(moved.predict_distribution(X), shift + scale * y)
    assert found == pytest.approx(expected, abs=1e-2)


def test_several_targets_each_get_their_own_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 1))
    y = np.hstack([X + 0.1 * rng.normal(size=X.shape), -1000 * X + 2000 * rng.normal(size=X.shape)])
    model = pb.PBNNRegressor(**SMALL).fit(X, np.hstack([y, np.full_like(X, 5)]))
    mean, std = model.predict(X[:50], return_std=True)
    np.testing.assert_allclose(np.median(std, 0)[:2], [0.1, 2000], rtol=0.25)
    np.testing.assert_allclose(mean[:, 2], 5, rtol=1e-5)
    assert model.predict_interval(X[:7]).shape == (7, 3, 2)
    assert model.predict_distribution(X[:7]).log_prob(np.ones((7, 3))).shape == (7,)


@pytest.mark.parametrize("correlation", [0.9, -0.6])
def test_several_targets_share_their_correlated_noise(correlation):
    rng = np.random.default_rng(0)
    X, noise = (
        rng.normal(size=(1200, 2)),
        stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]]),
    )
    errors = noise.rvs(1200, random_state=rng)
    y = X @ [[1, 2], [-1, 0.5]] + errors
    pred = pb.PBNNRegressor(**SMALL).fit(X[:600], y[:600]).predict_distribution(X[600:])
    draws = pred.sample(100, seed=0)
    assert (draws - pred.mean).flatten(0, 1).T.corrcoef()[0, 1] == pytest.approx(
        correlation, abs=0.07
    )
    assert stats.kstest(pred.cdf(draws[0])[:, 1], "uniform").pvalue > 1e-3
    below = (draws.sum(-1).numpy() < y[600:].sum(-1)).mean(0)
    assert (np.abs(below - 0.5) < 0.45).mean() == pytest.approx(0.9, abs=0.04)
    assert pred.log_prob(y[600:]).mean() == pytest.approx(
        noise.logpdf(errors[600:]).mean(), abs=0.1
    )


@pytest.mark.parametrize("noise", [stats.norm(), stats.lognorm(1), stats.t(1.5)])
def test_skewed_and_heavy_residuals_are_calibrated(noise):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (6000, 2))
    residual = noise.rvs(6000, random_state=rng)
    y = 2 * X[:, 0] + residual
    pred = (
        pb.PBNNRegressor(**SMALL | {"steps": 600})
        .fit(X[:3000], y[:3000])
        .predict_distribution(X[3000:])
    )
    assert metrics.log_likelihood(pred, y[3000:]) > noise.logpdf(residual[3000:]).mean() - 0.12
    assert 0.86 < metrics.coverage(pred, y[3000:], 0.9) < 0.94


def test_the_defaults_cope_with_fifty_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1050, 3))
    y = 2 * X[:, 0] + 0.5 * rng.normal(size=1050)
    model = pb.PBNNRegressor(random_state=0).fit(X[:50], y[:50])
    assert model.score(X[50:], y[50:]) > 0.85
    assert metrics.coverage(model.predict_distribution(X[50:]), y[50:], 0.9) > 0.75


def test_the_density_does_not_spike_on_whole_numbers():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 1))
    grades = (6 + X[:, 0] + 0.7 * rng.normal(size=300)).round()
    pred = pb.PBNNRegressor(**SMALL).fit(X, grades).predict_distribution(X)
    assert pred.log_prob(grades).max() <= stats.norm(0, 0.5).logpdf(0)


@pytest.mark.parametrize("inference", ["laplace", "mean_field"])
def test_joint_draws_are_functions_and_doubt_grows_away_from_the_data(inference):
    X = np.random.default_rng(0).uniform(-1, 1, (200, 1))
    model = pb.PBNNRegressor(**SMALL, inference=inference, samples=200).fit(X, np.sin(3 * X[:, 0]))
    pred = model.predict_distribution(np.array([[0.0], [4.0], [4.0]]))
    draws = pred.sample(800, noise=False, seed=0)
    torch.testing.assert_close(draws[:, 1], draws[:, 2])
    torch.testing.assert_close(draws.std(0), pred.epistemic_std, rtol=0.1, atol=0)
    assert pred.epistemic_std[1] > 3 * pred.epistemic_std[0]


def test_the_noise_mixtures_density_moments_and_draws_agree():
    output = torch.randn(1, 1, 1, 9, dtype=torch.float64)
    mixture = MixtureNoise([0.1], 10, flat=True).distribution(output)
    y = torch.linspace(-200, 200, 400_001, dtype=torch.float64)
    mass = mixture.log_prob(y).exp().flatten() * (y[1] - y[0])
    torch.testing.assert_close(mass.cumsum(0), mixture.cdf(y).flatten(), atol=1e-3, rtol=0)
    assert mixture.mean.item() == pytest.approx(mass @ y)
    assert mixture.variance.item() == pytest.approx(mass @ y**2 - (mass @ y) ** 2)
    draws = MixtureNoise([0.1], 10).distribution(output.expand(1, 1, 5000, 9)).sample().flatten()
    assert stats.kstest(mixture.cdf(draws).flatten(), "uniform").pvalue > 1e-3


def test_both_work_in_a_pipeline_under_cross_validation():
    X = np.random.default_rng(0).normal(size=(200, 2))
    for kind, y in (
        (pb.PBNNRegressor, X.sum(1)),
        (pb.PBNNClassifier, np.where(X[:, 0] > 0, "a", "b")),
    ):
        assert (
            cross_val_score(make_pipeline(StandardScaler(), kind(**SMALL)), X, y, cv=2).min() > 0.9
        )


def test_class_probabilities_are_near_the_truth():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    truth = 1 / (1 + np.exp(-2 * X[:, 0]))
    model = pb.PBNNClassifier(**SMALL).fit(X, rng.random(3000) < truth)
    assert np.abs(model.predict_proba(X)[:, 1] - truth).mean() < 0.04
