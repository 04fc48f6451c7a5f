import numpy as np
import pandas as pd
import pytest

import pbnn_core as pb
from pbnn_core.models.training.step import Step

SMALL = {"steps": 200, "members": 4, "hidden": (16,), "fraction": 0, "random_state": 0}


def test_training_stops_once_the_held_out_rows_no_longer_gain(monkeypatch):
    steps, update = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *a: steps.append(1) or update(*a))
    noise = np.random.default_rng(0).normal(size=(100, 6))
    model = pb.PBNNRegressor(**SMALL | {"steps": 1000}).fit(noise[:, 1:], noise[:, 0])
    assert model.n_iter_ < len(steps) < 1000  # both lassos together could have taken 2,000


def test_a_common_value_may_have_an_effect_of_its_own():
    rng = np.random.default_rng(0)
    X = np.concatenate([rng.uniform(0, 10, 500), np.full(40, 4.1)])[:, None]
    y = X[:, 0] + 5 * (X[:, 0] == 4.1) + 0.3 * rng.normal(size=540)
    model = pb.PBNNRegressor(**SMALL).fit(X, y)
    for precision in (np.float64, np.float32):
        found = model.predict(np.array([[4.09], [4.1], [4.11]], precision))
        np.testing.assert_allclose(found, [4.09, 9.1, 4.11], atol=0.4)


def test_many_indicators_do_not_slow_the_learning_of_correlated_numbers():
    rng = np.random.default_rng(0)
    level, signal = rng.normal(size=(2, 900))
    X = pd.DataFrame({f"code {i}": rng.integers(70, size=900).astype(str) for i in range(3)})
    X = X.assign(a=level, b=level + 0.05 * signal)
    assert pb.PBNNRegressor(**SMALL).fit(X[:600], signal[:600]).score(X[600:], signal[600:]) > 0.9


@pytest.mark.filterwarnings("ignore:.*unlike the training rows")
@pytest.mark.parametrize(("shops", "spread"), [(150, 3), (2000, 3), (150, 0)])
def test_every_level_of_a_text_column_is_learned(shops, spread):
    rng = np.random.default_rng(0)
    shop, price = np.tile(np.arange(shops), 10), rng.normal(size=10 * shops)
    X = pd.DataFrame({"shop": [f"shop {k}" for k in shop], "price": price})
    y = spread * rng.normal(size=shops)[shop] - price + 0.5 * rng.normal(size=len(X))
    known, later = slice(6 * shops), slice(6 * shops, None)
    model = pb.PBNNRegressor(**SMALL).fit(X[known], y[known])
    pred = model.predict_distribution(X[later])
    assert pb.metrics.rmse(pred, y[later]) < 1.1 * 0.5 * np.sqrt(1 + bool(spread) / 6)
    assert 0.86 < pb.metrics.coverage(pred, y[later], 0.9) < 0.94
    new = model.predict_distribution(X[later].assign(shop="new"))
    assert new.mean.mean() == pytest.approx(y.mean(), abs=0.05 + spread / 10)
    assert pb.metrics.coverage(new, y[later], 0.9) > 0.88


def test_the_classifier_learns_many_levels_too():
    rng = np.random.default_rng(0)
    shop, truth = rng.integers(400, size=6000), rng.choice([0.1, 0.9], 400)
    X = pd.DataFrame({"shop": shop.astype(str)})
    model = pb.PBNNClassifier(**SMALL).fit(X, rng.random(6000) < truth[shop])
    assert np.abs(model.predict_proba(X)[:, 1] - truth[shop]).mean() < 0.05


def test_intervals_hold_in_a_gap_that_hides_a_step():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 3, (900, 3))
    y = 2 * (X[:, 0] > 1.4) + X[:, 1] + 0.2 * rng.normal(size=900)
    in_gap = np.abs(X[:, 0] - 1.5) < 0.5
    model = pb.PBNNRegressor(steps=300, random_state=0).fit(X[~in_gap], y[~in_gap])
    without, within = (model.predict_distribution(X[in_gap], gaps=on) for on in (False, True))
    assert pb.metrics.coverage(without, y[in_gap]) < 0.7 < pb.metrics.coverage(within, y[in_gap])
    assert within.log_prob(y[in_gap]).mean() > without.log_prob(y[in_gap]).mean()
    np.testing.assert_array_equal(within.mean, without.mean)
    familiar = (model.predict_distribution(X[~in_gap], gaps=on).std for on in (False, True))
    np.testing.assert_array_equal(*familiar)


def test_a_target_with_two_modes_is_covered():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    y = np.sign(np.sin(2 * X).sum(1) + rng.normal(size=3000)) + 0.05 * rng.normal(size=3000)
    model = pb.PBNNRegressor(**SMALL | {"members": 8}).fit(X[:1000], y[:1000])
    assert 0.86 < pb.metrics.coverage(model.predict_distribution(X[1000:]), y[1000:], 0.9) < 0.94


def test_a_rate_that_makes_training_overflow_is_named():
    X = np.random.default_rng(0).normal(size=(30, 2))
    with pytest.raises(FloatingPointError, match="lower lr"):
        pb.PBNNRegressor(**SMALL, lr=1e30).fit(X, X[:, 0])
