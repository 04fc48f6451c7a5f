import csv
import datetime
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import pbnn_core as pb
from pbnn_core._command import main

SIX_DIGITS = 5e-6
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


def assert_predicted(model, **meant):
    expected = pb.load(model).predict(pd.DataFrame(meant))
    found = pd.read_csv("new-predictions.csv")["prediction"]
    np.testing.assert_allclose(found, expected, SIX_DIGITS)


def cells_of(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def test_a_later_file_is_read_as_the_training_file_was(model, tmp_path):
    # Alone, it would have a code that is a number, an unclear date and an unclear weight.
    (tmp_path / "new.csv").write_text(
        "weight;sold;code;price;note\n1.500;01/02/2024;12;soon;0.50\n"
    )
    pbnn("predict", model, "new.csv", "--coverage", "0.8")
    found = pd.read_csv("new-predictions.csv", dtype={"weight": str, "note": str})
    meant = pd.DataFrame({"code": ["12"], "sold": [pd.Timestamp(2024, 2, 1)], "weight": [1500]})
    assert found.iloc[0, :5].tolist() == ["1.500", "01/02/2024", 12, "soon", "0.50"]
    np.testing.assert_allclose(found["prediction"], pb.load(model).predict(meant), SIX_DIGITS)
    ends = pb.load(model).predict_interval(meant, 0.8)
    np.testing.assert_allclose(found[["lower 80%", "upper 80%"]], ends, SIX_DIGITS)


def test_a_model_of_format_2_still_knows_how_its_table_was_read(tmp_path):
    (tmp_path / "new.csv").write_text("code;sold;weight\n12;01/02/2024;1.500\n")
    pbnn("predict", Path(__file__).parent / "formats" / "command_v2.safetensors", "new.csv")
    found = pd.read_csv("new-predictions.csv").iloc[0]
    assert found[["sold", "unfamiliar"]].tolist() == ["01/02/2024", False]
    assert found[["prediction", "std"]].tolist() == [159.883, 27.7987]


def test_what_a_later_file_proves_counts_for_more(model, tmp_path, capsys):
    (tmp_path / "new.csv").write_text("code,sold,weight\n01,02/13/2024,1500.25\n")
    pbnn("predict", model, "new.csv")
    assert_predicted(model, code=["01"], sold=[pd.Timestamp(2024, 2, 13)], weight=[1500.25])
    assert "warning: new.csv: line 2 has '02/13/2024'" in capsys.readouterr().err


def test_unfamiliar_rows_are_marked_and_text_stays_text(model, tmp_path, capsys):
    new = "007;=2+2;01/02/2024;1500;\n-5;@new;01/02/2024;1500;\n+1+A1;01;01/02/2024;900000;\n"
    (tmp_path / "new.csv").write_text(HEADER + new)
    pbnn("predict", model, "new.csv")
    found = pd.read_csv("new-predictions.csv", dtype=str)
    assert found["unfamiliar"].tolist() == ["False", "True", "True"]
    assert "@new" in found["reason"][1] and "weight" in found["reason"][2]
    assert found["id"].tolist() == ["007", "-5", "'+1+A1"] and found["code"][0] == "'=2+2"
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


@pytest.mark.filterwarnings("ignore:.*unlike the training rows")
def test_values_that_meant_blank_still_do(tmp_path):
    table = pd.DataFrame({"x": [-999, *range(29)], "day": "2024-01-31", "y": range(30)})
    table.to_csv("t.csv", index=False)
    (tmp_path / "new.csv").write_text("x,day,n\n-999,,1\nlost,,2\n4,,3\n")
    pbnn("fit", "t.csv", "--target=y", "--missing=-999", "--steps=2")
    pbnn("predict", "t.safetensors", "new.csv", "--missing=lost")
    assert_predicted("t.safetensors", x=[np.nan, np.nan, 4], day=[None] * 3)


def test_classes_keep_their_spelling():
    pbnn("fit", "sales.csv", "--target=code", "--ignore=id", "--ignore=sold,price", "--steps=10")
    assert list(pb.load("sales.safetensors").feature_names_in_) == ["weight"]
    pbnn("predict", "sales.safetensors", "sales.csv")
    found = pd.read_csv("sales-predictions.csv").filter(like="probability of ")
    assert [name.split()[-1] for name in found] == ["01", "12", "=2+2"]
    np.testing.assert_allclose(found.sum(axis=1), 1, SIX_DIGITS)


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
        ("predict MODEL dirty.csv", r"""line 2 .*--missing='"\$\(a,b\)"' to read it as blank$"""),
        ("predict MODEL sales.csv -o dirty.csv", "not an earlier result; remove it"),
        ("fit dirty.csv --target price -o sales.csv", "not an earlier result"),
        ("fit sales.csv --target price --groups shop", "no column 'shop'"),
        ("fit sales.csv --target price --weights price", "cannot be ignored, or be the groups"),
        ("fit sales.csv --target price --weights sold", "row 1 has '01/01/2024' .* a weight"),
        ("fit sales.csv --target price --first-year soon", "first_year must be an integer"),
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

    (tmp_path / "sales.safetensors").write_bytes(model.read_bytes())
    monkeypatch.setattr("pbnn_core._command._options.check_writable", lambda folder: None)
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(SystemExit, match="error: interrupted"):
        pbnn("fit", "sales.csv", "--target=price", "--ignore=id", "--steps=2")
    assert sorted(os.listdir()) == ["sales.csv", "sales.safetensors"]
    assert (tmp_path / "sales.safetensors").read_bytes() == model.read_bytes()


TYPED = {
    "order": ["90071992547409931", "", "90071992547409933"],
    "at": ["2024-03-01T23:30:00-05:00"] * 3,
    "change": ["-5%", "+1.5%", "-"],
    "zip": ["01234", "12345", "NA"],
    "size": ["2.50", "-3", ""],
    "either": ["1.500", "2", "3"],
    "note": [" café ", 'say "hi", then\nleave', "#N/A"],
    "code": ["01", "12", "12"],
    "sold": ["1/2/24", "13 Feb 2024", "n/a"],
    "weight": ["1 500,5", "$1.600,00", "-1,5e3"],
}


def test_the_users_cells_come_back_as_they_were_typed(model):
    pd.DataFrame(TYPED).to_csv("new.csv", index=False, quoting=csv.QUOTE_ALL)
    typed = cells_of("new.csv")
    pbnn("predict", model, "new.csv")
    written = cells_of("new-predictions.csv")
    assert [row[: len(TYPED)] for row in written] == typed
    assert all(len(cell.strip("-0.")) <= 7 for row in written[1:] for cell in row[len(TYPED) : -2])
    pbnn("predict", model, "new.csv", "-o", "out.xlsx")
    columns = {
        name.value: cells for name, *cells in openpyxl.load_workbook("out.xlsx").active.columns
    }
    sizes = [(cell.value, cell.number_format) for cell in columns["size"][:2]]
    assert sizes == [(2.5, "0.00"), (-3, "0")]
    for name in TYPED.keys() - {"size"}:
        assert [cell.value or "" for cell in columns[name]] == TYPED[name]
        assert all(cell.data_type == "s" for cell in columns[name] if cell.value)


def test_a_workbooks_cells_keep_their_values_and_formats(model):
    book, day = openpyxl.Workbook(), datetime.datetime(2024, 2, 13)
    book.active.append(["zip", "share", "sold", "weight", "code"])
    book.active.append([123, 0.07, day, 1.125, "=2+2"])
    cells = book.active[2]
    cells[0].number_format, cells[1].number_format, cells[4].data_type = "00000", "0%", "s"
    book.save("new.xlsx")
    pbnn("predict", model, "new.xlsx")
    assert cells_of("new-predictions.csv")[1][:5] == ["00123", "7%", "2024-02-13", "1.125", "'=2+2"]
    for _ in range(2):  # the second time, over its own result
        pbnn("predict", model, "new.xlsx", "-o", "out.xlsx")
    for old, new in zip(cells, openpyxl.load_workbook("out.xlsx").active[2], strict=False):
        for part in ("value", "number_format", "data_type"):
            assert getattr(new, part) == getattr(old, part)
    with pytest.raises(SystemExit, match="not an earlier result"):
        pbnn("predict", model, "sales.csv", "-o", "new.xlsx")


def test_new_numbers_keep_the_digits_that_their_std_needs():
    answers = pd.DataFrame({"prediction": [1 / 3, 2e9 / 3, 2e-9 / 3], "std": [9, 0.5, np.inf]})
    pb.report.write_predictions(pd.DataFrame({"x": [1, 2, 3]}), answers, "out.csv")
    assert [row[1] for row in cells_of("out.csv")[1:]] == [
        "0.333333",
        "666666666.667",
        "6.66667e-10",
    ]


def test_a_link_or_a_pipe_is_written_to_and_an_earlier_result_replaced(model, capsys):
    Path("new.csv").write_text(HEADER + next(rows()))
    os.symlink("kept/out.csv", "link.csv")
    pbnn("predict", model, "sales.csv", "-o", "link.csv")
    os.chmod("kept/out.csv", 0o600)
    pbnn("predict", model, "new.csv", "-o", "link.csv")
    assert Path("link.csv").is_symlink() and len(cells_of("kept/out.csv")) == 2
    assert os.stat("kept/out.csv").st_mode & 0o777 == 0o600
    assert "Predicting 1 row\n" in capsys.readouterr().err
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as end:
        pbnn("predict", model, "new.csv", "-o", "pipe")
        assert end.read() == Path("kept/out.csv").read_bytes() and Path("pipe").is_fifo()
    assert capsys.readouterr().out == ""


def test_groups_and_weights_reach_the_estimator():
    table = pd.DataFrame({"x": range(40), "shop": [*"abcdefgh"] * 5, "n": [0, 1, 2, 5] * 10})
    table.assign(y=np.sqrt(table["x"])).to_csv("t.csv", index=False)
    table[["x"]].to_csv("new.csv", index=False)
    pbnn("fit", "t.csv", "--target=y", "--groups=shop", "--weights=n", "--steps=5")
    direct = pb.PBNNRegressor(steps=5, random_state=0)
    direct.fit(table[["x"]], np.sqrt(table["x"]), table["n"], table["shop"]).save("direct")
    pbnn("predict", "t.safetensors", "new.csv")
    assert_predicted("direct", x=range(40))


@pytest.mark.parametrize(
    ("cells", "encoding"),
    [
        (["<5", *map(str, range(29))], "utf-8"),
        ([f"21/03/{day:02}" for day in range(1, 31)], "utf-8"),
        ([f"01/02/20{year:02}" for year in range(30)], "utf-8"),
        ([f"{day}/03/47" for day in range(1, 31)], "utf-8"),
        ([f"{i}.500" for i in range(1, 31)], "utf-8"),
        (["Łódź", "Gdańsk"] * 15, "cp1250"),
    ],
)
def test_each_option_that_an_error_suggests_works(cells, encoding):
    lines = "".join(f"{cell};{i}\n" for i, cell in enumerate(cells))
    Path("t.csv").write_text(f"x;y\n{lines}", encoding)
    fit = "fit", "t.csv", "--target=y", "--steps=1"
    with pytest.raises(SystemExit, match="pass --") as refusal:
        pbnn(*fit)
    for option in re.findall(r"--[a-z-]+=(?:'.*?'|\w+)", str(refusal.value)):
        pbnn(*fit, *shlex.split(option))
        pbnn("predict", "t.safetensors", "t.csv")


def test_one_odd_date_does_not_turn_the_others_round(model):
    Path("new.csv").write_text("code;sold;weight\n01;02/13/2024;1500\n01;01/02/2024;1500\n")
    with pytest.raises(SystemExit, match=r"unclear; pass --day-first=False$"):
        pbnn("predict", model, "new.csv")
    pbnn("predict", model, "new.csv", "--day-first=False")
    sold = pd.to_datetime(["2024-02-13", "2024-01-02"])
    assert_predicted(model, code=["01"] * 2, sold=sold, weight=[1500] * 2)


def test_the_training_table_settles_a_century_but_not_unicode():
    lines = [f"{['Łódź', 'Gdańsk'][i % 2]},13/02/{50 + i},{i}\n" for i in range(40)]
    Path("t.csv").write_text("town,born,y\n" + "".join(lines), "cp1250")
    pbnn("fit", "t.csv", "--target=y", "--encoding=cp1250", "--steps=5")
    for encoding in ("cp1250", "utf-8"):
        Path("new.csv").write_text("town,born\nŁódź,13/02/52\n", encoding)
        pbnn("predict", "t.safetensors", "new.csv")
        assert_predicted("t.safetensors", town=["Łódź"], born=[pd.Timestamp(1952, 2, 13)])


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
