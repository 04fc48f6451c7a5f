import numpy as np
import pytest
import torch

import pbnn_core as pb

SMALL = {"steps": 200, "members": 4, "hidden": (16,), "random_state": 0}


@pytest.mark.parametrize("kind", [pb.PBNNRegressor, pb.PBNNClassifier])
def test_leaving_the_posterior_out_gives_the_model_with_no_bayesian_weights(kind):
    X = np.random.default_rng(0).normal(size=(60, 2))
    y = np.sign(X[:, 0])
    ours, plain = (kind(**SMALL | {"steps": 20}, fraction=f).fit(X, y) for f in (0.1, 0))
    expected = plain.predict_distribution(X).std
    torch.testing.assert_close(ours.predict_distribution(X, laplace=False).std, expected)
    assert not torch.allclose(ours.predict_distribution(X).std, expected)


def test_the_posterior_widens_a_gap_and_not_the_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, 200) * rng.choice([-1, 1], 200)
    model = pb.PBNNRegressor(**SMALL).fit(x[:, None], np.sin(2.5 * x) + rng.normal(0, 0.1, 200))
    at = np.array([[-2.0], [2.0], [0.0]])
    stds = [model.predict_distribution(at, laplace=on, gaps=False).std for on in (True, False)]
    ratios = stds[0] / stds[1]
    assert ratios[:2].max() < 1.15 and ratios[2] > 1.5


def test_a_wide_table_does_not_get_a_huge_covariance():
    X = np.random.default_rng(0).normal(size=(10, 200))
    model = pb.PBNNRegressor(fraction=1, members=1, steps=1).fit(X, X[:, 0])
    assert model.model_.bayesian_counts == (400,)


@pytest.mark.parametrize("samples", [1, 4, 5])
def test_many_classes_get_the_same_draws_without_a_pass_for_each(monkeypatch, samples):
    X = np.random.default_rng(0).normal(size=(60, 3))
    model = pb.PBNNClassifier(**SMALL | {"steps": 5}, samples=samples).fit(X, np.arange(60) % 20)
    with torch.inference_mode():
        by_draw = model.predict_distribution(X).sample(9, noise=False, seed=0)
    monkeypatch.setattr("pbnn_core.tabular._prediction._MANY_CLASSES", 21)
    by_class = model.predict_distribution(X).sample(9, noise=False, seed=0)
    torch.testing.assert_close(by_draw, by_class, rtol=1e-9, atol=0)
