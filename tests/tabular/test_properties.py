"""What neither estimator's predictions may depend on."""

import numpy as np
import pandas as pd
import pytest

import pbnn_core as pb

TINY = {"steps": 40, "members": 3, "hidden": (8,), "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training rows")


def table(rows, seed):
    """Many levels, few levels, blanks and a gap; and three targets, each on another scale."""
    rng = np.random.default_rng(seed)
    shop, size = rng.integers(130, size=rows), rng.uniform(1, 2, rows) * rng.choice([-1, 1], rows)
    X = pd.DataFrame({"shop": shop.astype(str), "town": rng.choice(["a", "b", None], rows)})
    level = np.sin(shop) + size + rng.normal(0, 0.3, rows)
    return X.assign(size=size), np.column_stack([level, np.exp(level), level + 1000 * (shop < 8)])


X, NUMBERS = table(600, seed=0)
NEW = table(30, seed=1)[0]
NEW.loc[:4, "size"], NEW.loc[4:6, "shop"] = [0, 0.5, 40, np.nan, 0], "new"
CASES = {"regressor": NUMBERS, "classifier": np.digitize(NUMBERS[:, 0], [-1, 1])}


def fit(X, y):
    return (pb.PBNNRegressor if y.dtype == float else pb.PBNNClassifier)(**TINY).fit(X, y)


def answers(model, rows=NEW):
    if isinstance(model, pb.PBNNClassifier):
        return model.predict_proba(rows)
    return np.dstack([*model.predict(rows, return_std=True), model.predict_interval(rows)])


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return fit(X, CASES[request.param]), CASES[request.param]


def test_the_order_of_the_rows_does_not_matter(case):
    (model, y), order = case, np.random.default_rng(0).permutation(len(X))
    np.testing.assert_allclose(answers(fit(X.iloc[order], y[order])), answers(model), rtol=1e-6)


def test_nor_do_the_targets_units_or_the_classes_names(case):
    model, y = case
    if y.dtype == float:
        units = np.array([1e-6, 1000, 3.6])
        found, expected = answers(fit(X, y * units)) / units[:, None], answers(model)
        assert (np.abs(found - expected) < 0.05 * expected[..., 1:2]).all()  # of the predicted std
    else:
        np.testing.assert_array_equal(answers(fit(X, np.array(list("abc"))[y])), answers(model))


def test_nor_do_the_batches_in_which_rows_are_predicted(case):
    parts = [answers(case[0], NEW[start:stop]) for start, stop in [(0, 1), (1, 6), (6, None)]]
    np.testing.assert_allclose(np.concatenate(parts), answers(case[0]), rtol=1e-7)


def test_nor_does_a_save_and_load(case, tmp_path):
    case[0].save(tmp_path / "model")
    np.testing.assert_allclose(answers(pb.load(tmp_path / "model")), answers(case[0]), rtol=1e-12)
