import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pbnn_core as pb
from pbnn_core import metrics
from pbnn_core.models.inferring import held_out
from pbnn_core.tabular import _rows
from pbnn_core.tabular._encoding import jumps

SMALL = {"steps": 200, "members": 4, "hidden": (16,), "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training rows")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_codes_among_the_inputs_and_slips_among_the_targets_do_no_harm(rng):
    X = rng.normal(size=(620, 2))
    y = 10 + 2 * X[:, 0] - X[:, 1] + 0.1 * rng.normal(size=620)
    X[:3, 0], y[3:6] = -9999, 1e12
    with pytest.warns(UserWarning, match="3 of 120 rows are left out.*in row 3"):
        model = pb.PBNNRegressor(**SMALL).fit(X[:120], y[:120])
    assert model.score(X[120:], y[120:]) > 0.98


def customers(rng, rows, size):
    X = pd.DataFrame({"kind": np.where(rng.random(rows) < 0.03, "firm", "person")})
    X["visits"], is_large = rng.normal(size=rows), (X["kind"] == "firm").to_numpy()
    y = np.where(is_large, size, 30 + 3 * X["visits"]) + rng.normal(size=rows)
    return X, y, is_large


@pytest.mark.parametrize("size", [10_000, -100_000])
def test_large_targets_that_a_column_explains_are_learned_beside_a_slip(rng, size):
    (X, y, is_large), (new_X, new_y, large) = (customers(rng, 600, size) for _ in range(2))
    y[is_large.argmin()] = size  # the same number, in a row where nothing explains it
    with pytest.warns(UserWarning, match="1 of 600 rows are left out"):
        found = pb.PBNNRegressor(**SMALL | {"steps": 400}).fit(X, y).predict(new_X)
    assert found[large].mean() == pytest.approx(size, rel=0.1)
    assert np.sqrt(np.mean((found - new_y)[~large] ** 2)) < 2  # the noise is 1, the signal 3


def test_many_large_targets_count_even_if_nothing_explains_them(rng):
    X, y, is_large = customers(rng, 1000, 10_000)
    model = pb.PBNNRegressor(**SMALL | {"steps": 400}).fit(X[["visits"]], y)
    assert model.predict(X[["visits"]]).mean() == pytest.approx(y.mean(), rel=0.2)


def test_neither_a_heavy_tail_nor_a_rare_flag_is_outlier(rng):
    for values in (rng.lognormal(0, 3, 1000), np.arange(100) == 0, rng.pareto(1, 1000)):
        assert not jumps(values.astype(float)).any()


def test_numbers_as_column_names_are_matched(rng):
    X = pd.DataFrame(rng.normal(size=(50, 3)), columns=[2020, 2021, 7])
    model = pb.PBNNRegressor(**SMALL | {"steps": 10}).fit(X, X[2020])
    for same in (X[[7, 2021, 2020]], X.to_numpy(), pd.DataFrame(X.to_numpy())):
        np.testing.assert_array_equal(model.predict(same), model.predict(X))
    with pytest.raises(ValueError, match=r"lacks the columns \['7'\]"):
        model.predict(X.rename(columns={7: 8}))


def test_a_target_of_two_values_with_no_noise_gets_tight_intervals(rng):
    X = pd.DataFrame({"on": rng.choice(["yes", "no"], 200), "other": rng.normal(size=200)})
    y = 1000.0 * (X["on"] == "yes").to_numpy()
    ends = pb.PBNNRegressor(**SMALL).fit(X, y).predict_interval(X)
    assert np.abs(ends - y[:, None]).max() < 100 and ends.min() >= 0


def test_counts_get_whole_intervals_and_probabilities_near_the_truth(rng):
    X = rng.uniform(-2, 2, (2000, 1))
    truth = stats.nbinom(3, 1 / (1 + np.exp(X[:, 0] - 1)))
    y = truth.rvs(random_state=rng)
    model = pb.PBNNRegressor(**SMALL).fit(X[:1000], y[:1000])
    pred = model.predict_distribution(X[1000:])
    for values in (torch.stack(pred.interval(0.9)), pred.sample(5, seed=0)):
        assert values.min() == 0 and (values == values.round()).all()
    assert metrics.log_likelihood(pred, y[1000:]) > truth.logpmf(y)[1000:].mean() - 0.06
    assert np.median(pred.mean.numpy() / truth.mean()[1000:]) == pytest.approx(1, abs=0.15)
    one_row, counts = model.predict_distribution(np.zeros((60, 1))), np.arange(60)
    torch.testing.assert_close(one_row.log_prob(counts).exp().cumsum(0), one_row.cdf(counts))


def test_a_positive_target_with_a_season_is_learned_on_its_log(rng):
    days = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(0, 3650, 1200), "D")
    X = pd.DataFrame({"day": days, "size": rng.normal(size=1200)})
    level = X["size"] + np.cos(2 * np.pi * days.day_of_year / 365) + (days.day_of_week == 6)
    truth = stats.lognorm(0.2, scale=np.exp(level))
    y = truth.rvs(random_state=rng)
    model = pb.PBNNRegressor(**SMALL | {"steps": 300}).fit(X[:800], y[:800])
    pred = model.predict_distribution(X[800:])
    assert metrics.log_likelihood(pred, y[800:]) > truth.logpdf(y)[800:].mean() - 0.15
    assert np.median(pred.mean.numpy() / truth.mean()[800:]) == pytest.approx(1, abs=0.03)
    assert pred.quantile(0.01).min() > 0

    values = np.linspace(*model.predict_interval(X[:1], 0.998)[0], 1001)
    one_row = model.predict_distribution(X.iloc[[0] * 1001])
    area = torch.cumulative_trapezoid(one_row.log_prob(values).exp(), dx=values[1] - values[0])
    torch.testing.assert_close(0.001 + area, one_row.cdf(values)[1:], atol=1e-4, rtol=0)
    assert one_row.std[0] == pytest.approx(one_row.sample(5, seed=0).std(), rel=0.25)


def test_many_zeros_do_not_narrow_the_intervals_of_the_other_rows(rng):
    X = rng.normal(size=(3000, 1))
    y = (rng.random(3000) < 0.4) * rng.lognormal(X[:, 0], 0.7)
    model = pb.PBNNRegressor(**SMALL | {"members": 8, "steps": 400}).fit(X[:1000], y[:1000])
    pred = model.predict_distribution(X[1000:])
    assert (y[1000:] > pred.quantile(0.95).numpy()).mean() == pytest.approx(0.05, abs=0.02)
    assert pred.mean.mean() == pytest.approx(y[:1000].mean(), rel=0.12)


def test_with_groups_the_intervals_hold_for_new_groups(rng):
    def patients(count, visits):
        who = np.repeat(np.arange(count), visits)
        X = rng.normal(size=(count, 5))[who] + 0.02 * rng.normal(size=(len(who), 5))
        return X, X[:, 0] + rng.normal(size=count)[who] + 0.1 * rng.normal(size=len(who)), who

    (X, y, who), (new_X, new_y, _) = patients(80, 8), patients(400, 1)
    covered = [
        metrics.coverage(model.predict_distribution(new_X), new_y, 0.9)
        for groups in (None, [f"patient {i}" for i in who])
        for model in [pb.PBNNRegressor(**SMALL | {"members": 8}).fit(X, y, groups=groups)]
    ]
    assert covered[0] < 0.7 and 0.8 < covered[1] < 0.97  # 80 groups fix it to about 0.035


@pytest.mark.parametrize("discrete", [False, True])
def test_weights_can_balance_the_classes(rng, discrete):
    X, y = rng.normal(size=(600, 2)), rng.random(600) < 0.15
    X = X > 0 if discrete else X
    weights = np.where(y, 1 / y.mean(), 1 / (1 - y.mean()))
    model = pb.PBNNClassifier(**SMALL).fit(X, y, sample_weight=weights)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.5, abs=0.05)


def test_a_table_of_few_distinct_rows_is_learned(rng):
    X = pd.DataFrame({"drug": rng.choice(list("abc"), 3000)})
    truth = X["drug"].map({"a": 0.1, "b": 0.5, "c": 0.8})
    model = pb.PBNNClassifier(**SMALL).fit(X, rng.random(3000) < truth)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], truth, atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": [1, -1, 1, 1]}, "must not be negative, but is in row 1"),
        ({"sample_weight": [1, 1, np.nan, 1]}, "sample_weight contains NaN"),
        ({"groups": [1, 2]}, r"groups must have shape \(4,\)"),
        ({"groups": ["a", "a", None, "b"]}, "must not be blank, but is in row 2"),
        ({"groups": [7] * 4}, "at least two groups"),
    ],
)
def test_bad_weights_and_groups_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        pb.PBNNRegressor().fit(np.eye(4), np.arange(4.0), **options)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(0, 30)] * 2, st.integers(1, 4)), min_size=3, max_size=30))
def test_a_weight_is_a_repeated_row_in_any_order(rows):
    x, y, weights = np.transpose(rows)

    def seen(order, weights):
        kept, weights, _ = _rows.distinct(pd.DataFrame({"x": x[order]}), y[order], weights, None)
        index = order[kept]
        inputs, targets = (torch.tensor(each[index]).double() for each in (x[:, None], y))
        return [x[index], y[index], weights, held_out.folds(inputs, targets, None, 4)[0]]

    repeated = np.arange(len(x)).repeat(weights)[::-1]
    np.testing.assert_allclose(
        seen(repeated, np.ones(len(repeated))), seen(np.arange(len(x)), weights)
    )
