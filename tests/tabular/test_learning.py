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
