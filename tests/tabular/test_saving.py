import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import pbnn_core as pb

FORMATS = Path(__file__).parents[1] / "formats"
X = pd.DataFrame({"a": [0.5, np.nan, 2.0, 3.5] * 5, "b": ["x", "y", "=z", None, "x"] * 4})
TARGETS = {"regressor": np.arange(20.0) ** 0.5, "classifier": np.array(["no", "yes"] * 10)}


def fit(name):
    kind = pb.PBNNRegressor if name == "regressor" else pb.PBNNClassifier
    return kind(steps=10, members=2, hidden=(3,), random_state=0).fit(X, TARGETS[name])


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(
    ("version", "inference"), [(1, "mean_field"), *((n, "laplace") for n in (3, 4, 5, 6))]
)
def test_a_file_of_each_version_opens_whole(name, version, inference):
    model = pb.load(FORMATS / f"{name}_v{version}.safetensors")
    expected = json.loads((FORMATS / f"estimators_v{version}.json").read_text())[name]
    assert model.inference == inference
    pred = model.predict_distribution(X[["b", "a"]])
    np.testing.assert_allclose([pred.mean.tolist(), pred.std.tolist()], expected, rtol=1e-9)
    assert model.get_params()["hidden"] == (3,) and list(model.feature_names_in_) == ["a", "b"]


def test_an_old_file_widens_unfamiliar_rows_and_can_be_saved_again(tmp_path):
    model = pb.load(FORMATS / "regressor_v1.safetensors")
    model.save(tmp_path / "again")
    rows = pd.DataFrame({"a": 2.0, "b": ["x", "new"]})
    with pytest.warns(UserWarning, match="1 of 2 rows"):
        std, again = (each.predict(rows, True)[1] for each in (model, pb.load(tmp_path / "again")))
    assert std[1] > 1.15 * std[0]
    np.testing.assert_allclose(again, std, rtol=1e-12)


def test_a_model_trained_in_double_precision_is_not_rounded_by_its_file(tmp_path, float64):
    model = fit("regressor")
    model.save(tmp_path / "model")
    np.testing.assert_allclose(pb.load(tmp_path / "model").predict(X), model.predict(X), rtol=1e-12)


def test_a_default_model_of_a_wide_table_is_saved_whole_in_under_5_megabytes(tmp_path):
    wide = np.random.default_rng(0).normal(size=(40, 500))
    model = pb.PBNNClassifier(steps=1, random_state=0).fit(wide, np.arange(40) % 2)
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 5e6
    loaded = pb.load(tmp_path / "model").model_.state_dict()
    torch.testing.assert_close(loaded, model.model_.state_dict(), rtol=1e-7, atol=0)


def test_a_new_process_gives_the_same_predictions(tmp_path):
    expected = []
    for name in TARGETS:
        model = fit(name)
        model.save(tmp_path / name)
        expected += [model.predict(X).tolist(), model.predict_distribution(X).std.tolist()]
    X.to_csv(tmp_path / "x.csv", index_label="row")  # or the row with no values would be skipped
    program = (
        "import json, pbnn_core as pb; X = pb.datasets.read_table('x.csv')[['a', 'b']]\n"
        "found = []\n"
        "for m in map(pb.load, ['regressor', 'classifier']):\n"
        "    found += [m.predict(X).tolist(), m.predict_distribution(X).std.tolist()]\n"
        "print(json.dumps(found))"
    )
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))
        == expected
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-10], "cut off"),
        (lambda content: content[:50], "cut off"),
        (lambda content: b"", "cut off"),
        (lambda content: pickle.dumps({"a": 1}), "not a safetensors file"),
        (lambda content: safetensors.torch.save({"w": torch.ones(1)}), "not a saved pbnn_core"),
        (lambda content: content.replace(b'"version":"1"', b'"version":"9"'), "upgrade pbnn_core"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, spoil, message):
    (tmp_path / "model").write_bytes(spoil((FORMATS / "regressor_v1.safetensors").read_bytes()))
    with pytest.raises(ValueError, match=message):
        pb.load(tmp_path / "model")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        pb.load(FORMATS / "regressor_v1.safetensors").save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
