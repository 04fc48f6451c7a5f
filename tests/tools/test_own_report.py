import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pbnn_core as pb
from tools import own_report
from tools.options import ROOT, Refused

TARGET = "<b>price</b> $x^$ `a` $(shell false)"


@pytest.fixture
def files(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": [f"{i:03}" for i in range(60)], "=size": rng.normal(size=60)})
    frame["prediction"] = rng.choice(["12", "12b", "=1+1"], 60)
    frame[TARGET] = (2 * frame["=size"]).mask(frame.index < 2)
    frame["class"] = np.where(frame["=size"] > 0, "<i>big</i>", "-small")
    frame.to_csv(tmp_path / "my data.csv", index=False)
    new = frame[["class", "prediction", "=size", "id"]][:3].assign(prediction="12")
    new.to_csv(tmp_path / "it's new.csv", index=False, sep=";", decimal=",")
    return {
        "DATA": tmp_path / "my data.csv",
        "PREDICT": tmp_path / "it's new.csv",
        "OUT": tmp_path / "o ut",
    }


def make(files, **variables):
    given = {f"REPORT_{name}": str(value) for name, value in (files | variables).items()}
    return own_report.make(given, "quick", "cpu", 0, 1)


def test_make_report_keeps_names_and_cells_as_text(files):
    variables = files | {"TARGET": TARGET, "IGNORE": "id, class", "PY": sys.executable}
    command = ["make", "-o", "setup", "report", "PROFILE=quick", "DEVICE=cpu"]
    subprocess.run(command + [f"{k}={v}" for k, v in variables.items()], cwd=ROOT, check=True)
    out = files["OUT"]
    assert sorted(p.name for p in out.iterdir()) == sorted(own_report._FILES)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;price&lt;/b&gt; $x^$ `a` $(shell false)" in page and "<b>price" not in page
    assert "data:image/png" in page and "http" not in page and "{glue" not in page
    assert page.index("The verdict") < page.index("What was read") and "Brier" not in page
    assert page.count("<table") == 5 and page.count("<img") == 3 and "paired" not in page
    assert not re.search(r"\de[+-]\d", re.sub("base64,[^>]*", "", page))
    table = pd.read_csv(out / "predictions.csv", dtype={"id": str})
    held_out = table[table["model source"] == "held out"]
    error = np.sqrt(np.mean((held_out[TARGET] - held_out["model prediction"]) ** 2))
    assert float(re.search(r"typical error is ([\d.]+)\. ", page)[1]) == float(f"{error:.3g}")
    covered = held_out[TARGET].between(held_out["model lower 90%"], held_out["model upper 90%"])
    stated = re.search(r"<th>90%</th>\s*<td>([\d.]+)%", page)[1]
    assert float(stated) == pytest.approx(100 * covered.mean(), abs=0.5)
    assert table["model source"].value_counts().to_dict() == {
        "held out": 24,
        "predict file": 3,
        "blank target": 2,
    }
    assert table["id"].tolist()[-5:] == ["000", "001", "000", "001", "002"]
    assert "'=size" in table and "'=1+1" in set(table["prediction"])
    assert (table["model lower 90%"] < table["model upper 90%"]).all()
    model = pb.load(out / "model.safetensors")
    assert list(model.feature_names_in_) == ["=size", "prediction"]
    expected = model.predict(pb.datasets.read_table(files["PREDICT"]))
    np.testing.assert_allclose(table["model prediction"][-3:], expected, 5e-6)


def test_a_text_target_gets_class_probabilities(files):
    out = make(files, TARGET="class", IGNORE=f"id,{TARGET}")
    table = pd.read_csv(out / "predictions.csv")
    np.testing.assert_allclose(table.filter(like="probability of").sum(axis=1), 1, 5e-6)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<i>" not in page and "Brier" in page and "interval" not in page
    held_out = table[table["model source"] == "held out"]
    stated = re.search(r"right class for ([\d.]+)%", page)[1]
    right = held_out["class"] == held_out["model prediction"]
    assert float(stated) == pytest.approx(100 * right.mean(), abs=0.5)
    assert "relies most on “=size”" in page


def test_groups_are_held_out_whole_and_cells_stay_as_typed(tmp_path):
    rng, shops = np.random.default_rng(0), np.arange(60) // 3
    table = pd.DataFrame({"shop": shops, "cut": [f"{i % 9}%" for i in range(60)]})
    table.assign(y=rng.normal(size=60)).to_csv(tmp_path / "t.csv", index=False)
    files = {"DATA": tmp_path / "t.csv", "OUT": tmp_path / "out"}
    found = pd.read_csv(make(files, TARGET="y", GROUPS="shop") / "predictions.csv")
    assert set(found["shop"].value_counts()) == {3} and set(found["cut"]) <= set(table["cut"])
    for name, own in own_report._FILES.items():  # so the same command may be given again
        own_report._options.check_output(files["OUT"] / name, own)
    (files["OUT"] / "report.html").write_text("<h1>Mine</h1>")
    with pytest.raises(Refused, match=r"report\.html is not an earlier result"):
        make(files, TARGET="y")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TARGET": "prize"}, r"no column 'prize'; the columns are \['id', '=size'"),
        ({"TARGET": "class", "IGNORE": "ID"}, "no column 'ID'"),
        ({"TARGET": "class"}, "the table to predict lacks the columns"),
        ({"TARGET": "id"}, "classes that recur"),
        ({"TARGET": "class", "TASK": "regression"}, "not a column of numbers"),
        ({"TARGET": "class", "DATA": "nowhere.csv"}, "nowhere.csv"),
        ({"TARGET": "class", "HEADER": "maybe"}, "true or false"),
        ({"TARGET": TARGET, "GROUPS": "class"}, "at least 10 groups in 'class'"),
        ({}, "name a file and a column"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(files, variables, message):
    with pytest.raises(Refused, match=message):
        make(files, **variables)
    assert not files["OUT"].exists()


def test_an_input_is_never_overwritten(files, tmp_path):
    data = files["DATA"].rename(tmp_path / "predictions.csv")
    with pytest.raises(Refused, match="overwrite an input"):
        make({}, DATA=data, TARGET="class", OUT=tmp_path)
