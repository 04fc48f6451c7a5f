import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import pbnn_core as pb
from pbnn_core._command import main

HEADER = "id;code;sold;weight;price\n"


def rows(count=40):
    for i in range(count):
        code, weight = ["01", "12", "=2+2"][i % 3], f"{1000 + 50 * i},5"
        yield f"{i:03};{code};{i % 28 + 1:02}/0{i % 9 + 1}/2024;{weight};{100 + 3 * i}\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "sales.csv").write_text(HEADER + "".join(rows()))
    options = ["--target", "price", "--ignore", "id", "--steps", "10", "-o", folder / "model"]
    pbnn("fit", folder / "sales.csv", *options)
    return folder / "model"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sales.csv").write_text(HEADER + "".join(rows()))


def pbnn(*arguments):
    main(list(map(str, arguments)))


def test_a_later_file_is_read_as_the_training_file_was(model, tmp_path):
    # Alone, it would have a code that is a number, an unclear date and an unclear weight.
    (tmp_path / "new.csv").write_text(
        "weight;sold;code;price;note\n1.500;01/02/2024;12;soon;0.50\n"
    )
    pbnn("predict", model, "new.csv", "--coverage", "0.8")
    found = pd.read_csv("new-predictions.csv", dtype={"note": str})
    meant = pd.DataFrame({"code": ["12"], "sold": [pd.Timestamp(2024, 2, 1)], "weight": [1500]})
    assert found.iloc[0, :5].tolist() == [1500, "2024-02-01", 12, "soon", "0.50"]
    np.testing.assert_allclose(found["prediction"], pb.load(model).predict(meant))
    ends = pb.load(model).predict_interval(meant, 0.8)
    np.testing.assert_allclose(found[["lower 80%", "upper 80%"]], ends)


def test_a_model_of_format_2_still_knows_how_its_table_was_read(tmp_path):
    (tmp_path / "new.csv").write_text("code;sold;weight\n12;01/02/2024;1.500\n")
    pbnn("predict", Path(__file__).parent / "formats" / "command_v2.safetensors", "new.csv")
    found = pd.read_csv("new-predictions.csv").iloc[0]
    assert found[["sold", "weight", "unfamiliar"]].tolist() == ["2024-02-01", 1500, False]
    assert found[["prediction", "std"]].tolist() == pytest.approx([159.882588, 27.798712])


def test_what_a_later_file_proves_counts_for_more(model, tmp_path, capsys):
    (tmp_path / "new.csv").write_text("code,sold,weight\n01,02/13/2024,1500.25\n")
    pbnn("predict", model, "new.csv")
    assert pd.read_csv("new-predictions.csv").iloc[0, 1:3].tolist() == ["2024-02-13", 1500.25]
    assert "warning: new.csv: line 2 has '02/13/2024'" in capsys.readouterr().err


def test_unfamiliar_rows_are_marked_and_text_stays_text(model, tmp_path, capsys):
    new = "007;=2+2;01/02/2024;1500;\n-5;@new;01/02/2024;1500;\n+1;01;01/02/2024;900000;\n"
    (tmp_path / "new.csv").write_text(HEADER + new)
    pbnn("predict", model, "new.csv")
    found = pd.read_csv("new-predictions.csv", dtype=str)
    assert found["unfamiliar"].tolist() == ["False", "True", "True"]
    assert "@new" in found["reason"][1] and "weight" in found["reason"][2]
    assert found["id"].tolist() == ["007", "-5", "'+1"] and found["code"][0] == "'=2+2"
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert "2 of 3 rows" in warning
    pbnn("predict", model, "new.csv", "--out", "new.xlsx")
    cells = openpyxl.load_workbook("new.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in cells[:2]] == [("007", "s"), ("=2+2", "s")]
    assert cells[5].value == pytest.approx(float(found["prediction"][0]))


def test_a_column_that_was_blank_in_training_may_hold_anything_later(tmp_path):
    pd.DataFrame({"x": range(30), "note": None, "y": range(30)}).to_csv("t.csv", index=False)
    (tmp_path / "new.csv").write_text("x,note\n3,late\n4,\n")
    pbnn("fit", "t.csv", "--target=y", "--steps=2")
    pbnn("predict", "t.safetensors", "new.csv")
    assert pd.read_csv("new-predictions.csv")["unfamiliar"].tolist() == [False, False]


def test_values_that_meant_blank_still_do(tmp_path):
    table = pd.DataFrame({"x": [-999, *range(29)], "day": "2024-01-31", "y": range(30)})
    table.to_csv("t.csv", index=False)
    (tmp_path / "new.csv").write_text("x,day,n\n-999,,1\nlost,,2\n4,,3\n")
    pbnn("fit", "t.csv", "--target=y", "--missing=-999", "--steps=2")
    pbnn("predict", "t.safetensors", "new.csv", "--missing=lost")
    assert pd.read_csv("new-predictions.csv")["x"].isna().tolist() == [True, True, False]


def test_classes_keep_their_spelling():
    pbnn("fit", "sales.csv", "--target=code", "--ignore=id", "--ignore=sold,price", "--steps=10")
    assert list(pb.load("sales.safetensors").feature_names_in_) == ["weight"]
    pbnn("predict", "sales.safetensors", "sales.csv")
    found = pd.read_csv("sales-predictions.csv").filter(like="probability of ")
    assert [name.split()[-1] for name in found] == ["01", "12", "=2+2"]
    np.testing.assert_allclose(found.sum(axis=1), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit sales.csv --target prize", "no column 'prize'"),
        ("fit nowhere.csv --target price", "nowhere.csv: No such file"),
        ("fit . --target price", "Is a directory"),
        ("fit sales.csv --target price --header maybe", "--header= takes true or false"),
        ("fit sales.csv --target price --encoding klingon", "not text in klingon"),
        ("fit sales.csv --target price --ignore id --steps 0", "steps"),
        ("fit sales.csv --target price -o link.csv", "overwrite an input, link.csv.*--out="),
        ("fit sales.csv --target price -o sales.csv/model", "cannot write in"),
        ("predict MODEL sales.csv -o ./sales.csv", "overwrite an input"),
        ("predict MODEL sales.csv -o MODEL", "overwrite an input"),
        ("predict MODEL sales.csv -o .", "is a folder"),
        ("predict MODEL sales.csv --coverage 90", "between 0 and 1"),
        ("predict sales.csv MODEL", "not a safetensors file"),
        ("predict MODEL dirty.csv", r"""line 2 .*--missing='"\$\(a,b\)"' .*--text=weight"""),
        ("predict MODEL dirty.csv --sep tab", r"lacks the columns \['code', 'sold', 'weight'\]"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(model, tmp_path, arguments, message):
    os.link("sales.csv", "link.csv")
    (tmp_path / "dirty.csv").write_text(HEADER + "1;01;13/02/2024;$(a,b);5\n")
    before = {path: path.read_bytes() for path in [model, *tmp_path.iterdir()]}
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        pbnn(*(model if word == "MODEL" else word for word in arguments.split()))
    assert {path: path.read_bytes() for path in [model, *tmp_path.iterdir()]} == before


def test_an_interrupted_write_keeps_the_earlier_model(model, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    (tmp_path / "sales.safetensors").write_text("earlier")
    monkeypatch.setattr("pbnn_core._command._options.check_writable", lambda folder: None)
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(SystemExit, match="error: interrupted"):
        pbnn("fit", "sales.csv", "--target=price", "--ignore=id", "--steps=2")
    assert sorted(os.listdir()) == ["sales.csv", "sales.safetensors"]
    assert (tmp_path / "sales.safetensors").read_text() == "earlier"


@pytest.mark.parametrize("arguments", ["--help", "--version", "fit --help", "fit t.csv", "predict"])
def test_help_and_wrong_arguments_load_no_large_library(arguments):
    program = (
        "import atexit, sys; from pbnn_core._command import main\n"
        "atexit.register(lambda: print({'torch', 'numpy'} & set(sys.modules))); main()"
    )
    command = [sys.executable, "-c", program, *arguments.split()]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("set()\n")


def test_every_exported_name_is_listed_and_loads():
    assert set(pb.__all__) <= set(dir(pb)) and not hasattr(pb, "torch")
    assert [getattr(pb, name).__name__.rpartition(".")[2] for name in pb.__all__] == pb.__all__
