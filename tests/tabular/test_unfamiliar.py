import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import pbnn_core as pb

SMALL = {"steps": 150, "members": 4, "hidden": (16,), "lr": 0.03, "random_state": 0}


def flats(rows, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "area": rng.uniform(30, 130, rows),
            "city": rng.choice(["Graz", "Linz", "Sankt Pölten", "Steyr"], rows),
            "lift": rng.choice(["yes", "no"], rows),
            "zone": rng.choice(["01", "02"], rows),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(rows) % 200, "D"),
            "floors": 3,
        },
        index=np.arange(rows) * 7,
    )
    level = X["city"].map({"Graz": 40, "Linz": 0, "Sankt Pölten": -30, "Steyr": 10})
    y = 100 + X["area"] + level + 20 * (X["lift"] == "yes") + 20 * (X["zone"] == "01")
    return X, y + rng.normal(0, 3, rows)


@pytest.fixture(scope="module")
def fitted():
    return pb.PBNNRegressor(**SMALL).fit(*flats(400))


CHANGES = [
    ("city", "Wels", "column 'city' is 'Wels', a category not seen"),
    ("city", None, "column 'city' is blank"),
    ("area", np.nan, "column 'area' is blank"),
    ("area", 900.0, "column 'area' is 900, far outside the usual 30.0"),
    ("area", -9999.0, "column 'area' is -9999, far outside"),
    ("sold", pd.Timestamp("2031-05-06"), "'sold' is 2031-05-06, far outside the usual 2020-01-01"),
    ("floors", 4, "column 'floors' is 4, but was always 3"),
]


@pytest.mark.parametrize(("column", "value", "reason"), CHANGES)
def test_an_unfamiliar_cell_is_named_in_its_row_and_in_one_warning(fitted, column, value, reason):
    X = flats(5, seed=1)[0]
    X.loc[[7, 21], column] = value
    found = fitted.unfamiliar(X)
    assert list(found) == ["unfamiliar", "reason"] and found.index.equals(X.index)
    assert found["unfamiliar"].tolist() == [False, True, False, True, False]
    assert reason in found["reason"][7] and found["reason"][0] == ""
    for predict in (fitted.predict, fitted.predict_interval):
        with pytest.warns(UserWarning, match="2 of 5 rows") as caught:
            predict(X)
        assert len(caught) == 1 and reason in str(caught[0].message)


def test_ordinary_rows_and_other_spellings_are_familiar(fitted):
    X = flats(300, seed=1)[0]
    respelt = X.assign(
        lift=X["lift"].str.title() + " ",
        zone=X["zone"].astype(int),
        city=X["city"].str.normalize("NFD").str.replace(" ", "\N{NO-BREAK SPACE}"),
    )
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(fitted.predict(respelt), fitted.predict(X))


def test_a_rare_category_is_familiar_and_so_is_a_new_identifier():
    X = pd.DataFrame({"kind": ["a", "A"] * 15 + ["b"], "id": [f"n{i}" for i in range(31)]})
    with pytest.warns(UserWarning, match="drop it if it is an identifier"):
        model = pb.PBNNClassifier(steps=1, hidden=(2,)).fit(X, np.arange(31) % 2)
    new = pd.DataFrame({"kind": ["b", "a ", "c"], "id": "n99"})  # "a " could be either of two
    assert model.unfamiliar(new)["unfamiliar"].tolist() == [False, True, True]


@pytest.mark.filterwarnings("ignore:.*unlike the training rows")
@pytest.mark.parametrize(("column", "value"), [change[:2] for change in CHANGES])
def test_an_unfamiliar_cell_widens_every_interval(fitted, column, value):
    X = flats(50, seed=1)[0]
    usual, new = (
        np.diff(fitted.predict_interval(each)) for each in (X, X.assign(**{column: value}))
    )
    assert (new > 1.15 * usual).all()


@pytest.mark.filterwarnings("ignore:.*unlike the training rows")
@pytest.mark.parametrize(("column", "value"), [("city", "Wels"), ("area", np.nan)])
def test_intervals_hold_whatever_the_unknown_value_was(fitted, column, value):
    X, y = flats(300, seed=1)
    pred = fitted.predict_distribution(X.assign(**{column: value}))
    assert pb.metrics.coverage(pred, y.to_numpy(), 0.9) > 0.9
    assert abs(pred.mean.mean() - y.mean()) < 8
    np.testing.assert_allclose(pred.mean, fitted.predict(X.assign(**{column: value}), True)[0])


def test_the_classifier_grows_less_sure_far_from_the_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 4))
    model = pb.PBNNClassifier(**SMALL).fit(X[:300], X[:300, 0] + X[:300, 1] > 0)
    with pytest.warns(UserWarning, match="far outside"):
        usual, far = (model.predict_proba(factor * X[300:]).max(1) for factor in (1, 10))
    assert roc_auc_score([1] * 300 + [0] * 300, np.concatenate([usual, far])) > 0.9
    assert np.median(far) < 0.6 < 0.95 < np.median(usual)


@pytest.mark.filterwarnings("ignore:.*unlike the training rows")
def test_a_rare_class_stays_rare_in_unfamiliar_rows():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"risk": rng.normal(size=3000), "shop": rng.choice(list("abcde"), 3000)})
    y = rng.random(3000) < 1 / (1 + np.exp(4.5 - 1.5 * X["risk"]))
    model = pb.PBNNClassifier(**SMALL).fit(X, y)

    def chance(**changes):
        return model.predict_proba(X.assign(**changes))[:, 1].mean()

    assert chance(shop="f") == pytest.approx(chance(), rel=0.15)
    assert chance(shop="f", risk=-3.0) < y.mean() / 10
    assert chance(risk=-5.0) < y.mean() / 4 and chance(risk=-12.0) < y.mean()
    assert chance(risk=1e6) == pytest.approx(y.mean(), rel=0.1)
