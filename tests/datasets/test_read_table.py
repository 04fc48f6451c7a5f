import csv
import io
import re
from contextlib import nullcontext

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pbnn_core.datasets import read_table

pytestmark = pytest.mark.filterwarnings("error")  # an ordinary file raises no doubt
CLEAN = "town,area,price\nZürich,120.5,1250000\nLinz,,4200\nGraz,-0.25,310\n"
EXPECTED = pd.DataFrame(
    {
        "town": ["Zürich", "Linz", "Graz"],
        "area": [120.5, np.nan, -0.25],
        "price": [1250000, 4200, 310],
    }
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "table").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "table", **options)

    return read


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


ROWS = [
    ["town", "area", "price"],
    ["Zürich", 120.5, 1250000],
    ["Linz", None, 4200],
    ["Graz", -0.25, 310],
]
SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": CLEAN.replace(",,", ",NA,").replace(",", "   "),
    "aligned with decimal commas": EUROPEAN.replace(";;", ";NA;").replace(";", " "),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": EUROPEAN,
    "grouped": EUROPEAN.replace("1250000", "1.250.000").replace("4200", "4.200"),
    "money": CLEAN.replace("1250000", '"$1,250,000"').replace("-0.25", "(0.25)"),
    "minus sign": CLEAN.replace("-", "−"),
    "hint": "sep=;\r\n" + EUROPEAN,
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "no-break spaces": CLEAN.replace("Linz", "\xa0Linz").replace("1250000", "1\u202f250\u202f000"),
    "comments": "# Prices, in 2024, by town\n# 3 rows\n" + CLEAN,
    "full-width digits": CLEAN.replace("120.5", "１２０．５"),
    "mac": CLEAN.replace("\n", "\r"),
    "title": "Prices, by town\nExported 2024\n\n" + CLEAN,
    "padded title": "Prices;;\nYear;2024;\n;;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "dashes for units": CLEAN.replace("price\n", "price\n-,-,-\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "leading column": re.sub("(?m)^(?=.)", ",", CLEAN),
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
    },
    "xlsx": workbook(notes=[["Read me"]], data=[["Prices"], [], *ROWS]),
}


@pytest.mark.parametrize("name", SAME)
def test_each_way_of_saving_gives_the_clean_table(read, name):
    with pytest.warns(match="'Zürich'.*encoding=") if name == "cp1252" else nullcontext():
        pd.testing.assert_frame_equal(read(SAME[name]), EXPECTED)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1.5 2\n3.5 4\n", {}, {"column_1": [1.5, 3.5], "column_2": [2, 4]}),
        ("1,5;2\n3,5;4\n", {}, {"column_1": [1.5, 3.5], "column_2": [2, 4]}),
        ("a,1.5\nb,2.5\n", {}, {"column_1": ["a", "b"], "column_2": [1.5, 2.5]}),
        ("# made up\n# t u\n1.5 2\n3.5 4\n", {}, {"t": [1.5, 3.5], "u": [2, 4]}),
        ("# t,u\n1.5,2\n3.5,4\n", {}, {"t": [1.5, 3.5], "u": [2, 4]}),
        ("#,# of cats\n1,2\n2,4\n", {}, {"#": [1, 2], "# of cats": [2, 4]}),
        (",p,q\nu,a,b\nv,c,d\n", {}, {"column_1": ["u", "v"], "p": ["a", "c"], "q": ["b", "d"]}),
        ("n,2024-01-31\na,7\nb,9\n", {}, {"n": ["a", "b"], "2024-01-31": [7, 9]}),
        ("a,b\n00,00\n0.5,17\n8,3\n", {}, {"a": [0, 0.5, 8], "b": [0, 17, 3]}),
        ("a,b\n<1.5,1\n<2.5,2\n", {}, {"a": ["<1.5", "<2.5"], "b": [1, 2]}),
        ("a,b\nTRUE,1\nfalse,2\n", {}, {"a": ["TRUE", "false"], "b": [1, 2]}),
        ("a,b\nx,1\nTotal,1\n", {"totals": False}, {"a": ["x", "Total"], "b": [1, 1]}),
        ("a,b\nx,1\ny,1\nMean,1\n", {"totals": True}, {"a": ["x", "y"], "b": [1, 1]}),
        ("a,b\nЛев,1\n".encode("cp1251"), {"encoding": "cp1251"}, {"a": ["Лев"], "b": [1]}),
        ("1.000.000;2\n3.000;4\n", {}, {"column_1": [1000000, 3000], "column_2": [2, 4]}),
        ("a,b\n1,2\n-,-\n3,4\n", {}, {"a": [1, np.nan, 3], "b": [2, np.nan, 4]}),
        ("a,b\n07,1\n2.5,2\n", {}, {"a": [7, 2.5], "b": [1, 2]}),
        ("a,b\np,Good\nq,Average\n", {}, {"a": ["p", "q"], "b": ["Good", "Average"]}),
        ("Title;\na;b\n;1\n;2\n", {}, {"a": [np.nan, np.nan], "b": [1, 2]}),
        ("a,b\np,\nq,\n", {}, {"a": ["p", "q"], "b": [np.nan, np.nan]}),
        ("x\n1\n2\n", {}, {"x": [1, 2]}),
        ("x\n1,5\n2,5\n", {"sep": ";"}, {"x": [1.5, 2.5]}),
        (",x\n0,1.5\n1,2.5\n", {}, {"column_1": [0, 1], "x": [1.5, 2.5]}),
        (
            "id,c,p\n007,NA,5%\n12,AT,50%\n",
            {},
            {"id": ["007", "12"], "c": ["NA", "AT"], "p": [0.05, 0.5]},
        ),
        ("a;b\n1.234;x\n2;y\n", {"decimal": ","}, {"a": [1234, 2], "b": ["x", "y"]}),
        ("a,b\n<0.01,1\n2,2\n", {"text": ["a"]}, {"a": ["<0.01", "2"], "b": [1, 2]}),
        ("a,b\n<0.01,1\n2,2\n", {"missing": ["<0.01"]}, {"a": [np.nan, 2], "b": [1, 2]}),
        ("n,2019,2020\na,1,2\n", {"header": True}, {"n": ["a"], "2019": [1], "2020": [2]}),
        (workbook(a=ROWS, b=[["x", "y"], [1.125, 2]]), {"sheet": "b"}, {"x": [1.125], "y": [2]}),
    ],
)
def test_other_layouts_and_the_options(read, content, options, expected):
    pd.testing.assert_frame_equal(read(content, **options), pd.DataFrame(expected))


@pytest.mark.parametrize(
    "dates",
    ["01.02.2024 13.02.2024", "1.2.24 13.2.24", "2/1/2024 2/13/2024", "2024-02-01 2024-02-13"],
)
def test_dates_are_read_where_their_order_is_proven(read, dates):
    found = read("when,x\n{},1\n{},2".format(*dates.split()))["when"]
    assert found.tolist() == [pd.Timestamp(2024, 2, 1), pd.Timestamp(2024, 2, 13)]


@pytest.mark.parametrize(
    "written",
    [
        "2024-02-13 20:05:00+00",
        "2024-02-13T21:05:00.000+01:00",
        "2024-02-13 15:05:00 -0500",
        "2024-02-13 20:05 UTC",
        "2024/2/13 22:05 GMT+2",
        "2/13/24 8:05 pm",
        "2/13/2024, 8:05:00\u202fP.M.",
        "13.02.2024 20:05:00,000",
        "Tue, 13 Feb 2024 20:05:00 GMT",
        "February 13th, 2024 8:05PM",
        "13FEB2024 20:05",
    ],
)
def test_each_way_of_writing_a_time_gives_it_in_utc(read, written):
    assert read(f"when;x\n{written};1\n")["when"][0] == pd.Timestamp(2024, 2, 13, 20, 5)


@given(
    st.lists(st.datetimes(pd.Timestamp(1900, 1, 1), pd.Timestamp(2100, 1, 1)), max_size=5),
    st.sampled_from(["%d/%m/%Y %H:%M:%S", "%m-%d-%Y %I:%M:%S %p", "%a %d %B %Y, %H:%M:%S"]),
)
def test_what_strftime_writes_comes_back(tmp_path_factory, times, form):
    times = [time.replace(microsecond=0) for time in [pd.Timestamp(2024, 1, 31), *times]]
    path = tmp_path_factory.getbasetemp() / "times"
    path.write_text("when;x\n" + "".join(f"{time:{form}};1\n" for time in times))
    assert read_table(path)["when"].tolist() == times


def days(*written):
    return list(map(pd.Timestamp, written))


@pytest.mark.parametrize(
    ("content", "name", "if_true", "if_false"),
    [
        ("id,510,520\na,.2,.4\nb,.3,.1\n", "header", ["a", "b"], ["id", "a", "b"]),
        ("9.5,8.5,7.5\n1,4,2\n3,3,1\n", "header", [1, 3], [9.5, 1, 3]),
        ("90,10,40\n.1,.4,.2\n.3,.3,.1\n", "header", [0.1, 0.3], [90, 0.1, 0.3]),
        ("a,b\n2,4\n3,1\n5,7\n,12\n", "totals", [2, 3, 5], [2, 3, 5, np.nan]),
        ("a,b\np,2\nTotal,9\nq,5\n", "totals", ["p", "q"], ["p", "Total", "q"]),
        ("a,b\np,2\nq,3\nr,1\ns,4\nt,2\nAll,12\n", "totals", [*"pqrst"], [*"pqrst", "All"]),
        (
            "a,b\n21/06/09,1\n21/07/28,2\n",
            "year_first",
            days("2021-06-09", "2021-07-28"),
            days("2009-06-21", "2028-07-21"),
        ),
        (
            "a,b\n21-06-28,1\n21-07-02,2\n",
            "year_first",
            days("2021-06-28", "2021-07-02"),
            days("2028-06-21", "2002-07-21"),
        ),
        ("a,b\n01/02/03,1\n", "day_first", days("2003-02-01"), days("2003-01-02")),
        (
            "a,b\n3.1.12,1\n3.2.10,2\n",
            "day_first",
            days("2012-01-03", "2010-02-03"),
            days("2012-03-01", "2010-03-02"),
        ),
    ],
)
def test_two_readings_are_refused_until_the_option_settles_them(
    read, content, name, if_true, if_false
):
    with pytest.raises(ValueError, match=f"^table: line .*{name}="):
        read(content)
    np.testing.assert_equal(read(content, **{name: True}).iloc[:, 0].tolist(), if_true)
    np.testing.assert_equal(read(content, **{name: False}).iloc[:, 0].tolist(), if_false)


@pytest.mark.parametrize(
    "cells", [["3.1.12", "3.2.10"], ["5 kg", "6 kg", "7.5 kg"], [*"123456789", "10", "07"]]
)
def test_what_may_be_text_is_refused_until_it_is_named(read, cells):
    content = "a,b\n" + "".join(f"{cell},1\n" for cell in cells)
    with pytest.raises(ValueError, match=r"^table: line .*text=\['a'\]"):
        read(content)
    assert read(content, text=["a"])["a"].tolist() == cells


@pytest.mark.parametrize("last", [["Total,11"], []])
def test_labelled_totals_that_add_up_are_left_out_with_a_warning(read, last):
    lines = ["a,b", "p,2", "q,5", "East total,7", "r,1", "s,3", "West total,4", *last]
    with pytest.warns(match="^table: .*line 4, 7.*totals=False"):
        assert read("\n".join(lines))["a"].tolist() == [*"pqrs"]
    assert len(read("\n".join(lines), totals=False)) == len(lines) - 1


def test_nested_totals_are_left_out_and_a_name_with_total_in_it_never_is(read):
    east = "p,2\nq,5\nX total,7\nr,1\ns,3\nY total,4\nEast total,11"
    with pytest.warns(match="line 4, 7, 8, 10"):
        assert read(f"a,b\n{east}\nt,9\nTotal,20")["a"].tolist() == [*"pqrst"]
    films = "a,b\np,90000\nTotal Recall,5\nq,20000\nr,7\nTotal,110012\n"
    with pytest.raises(ValueError, match=r"line 6 .*totals=True"):
        read(films)
    assert read(films, totals=True)["a"].tolist() == ["p", "Total Recall", "q", "r"]


def born(years):
    return "a,b\n" + "".join(f"28/03/{year % 100:02},1\n" for year in years)


@pytest.mark.parametrize("years", [[1969, 2029], [1935, 1962, 1980, 2004], [2024, 2034]])
def test_a_century_is_read_where_the_other_years_show_it(read, years):
    assert read(born(years))["a"].dt.year.tolist() == years


@pytest.mark.parametrize("years", [[1947, 2005], [1955], [2025, 2055], [1925, 1933, 1960]])
def test_another_century_is_refused_until_it_is_named(read, years):
    with pytest.raises(ValueError, match=r"^table: line .*century is unclear.*first_year="):
        read(born(years))
    assert read(born(years), first_year=years[0])["a"].dt.year.tolist() == years


@pytest.mark.parametrize("frequency", ["MS", "ME"])
def test_months_that_start_with_their_year_are_not_taken_for_days(read, frequency):
    months = pd.date_range("2015", "2025", freq=frequency)
    content = "a,b\n" + "".join(f"{month:%y/%m/%d},1\n" for month in months)
    with pytest.raises(ValueError, match="year_first=True"):
        read(content)
    assert read(content, year_first=True)["a"].tolist() == months.tolist()


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("Łódź Kraków Gdańsk", "cp1250"),
        ("Лев Москва", "cp1251"),
        ("İstanbul Eskişehir Muğla", "cp1254"),
        ("Zürich Köln café", "mac_roman"),
        ("北京 上海", "gbk"),
    ],
)
def test_another_code_page_is_refused_and_never_garbled(read, words, encoding):
    content = "".join(f"{word},1\n" for word in ["a", *words.split()]).replace("1", "b", 1)
    with pytest.raises(ValueError, match="encoding="):
        read(content.encode(encoding))
    assert read(content.encode(encoding), encoding=encoding)["a"].tolist() == words.split()


def test_signs_alone_leave_no_doubt_about_windows_1252(read):
    table = read("m²,°C,it’s\n5,6,£7\n".encode("cp1252"))
    assert table.to_dict("records") == [{"m²": 5, "°C": 6, "it’s": 7}]


def test_a_total_may_stand_among_years(read):
    with pytest.warns(match="totals are left out"):
        assert read("year,n\n2020,3\n2021,4\nTotal,7\n")["year"].tolist() == [2020, 2021]


LONG = "a;b\n" + "".join(f"{i + 10000};{i % 7}\n" for i in range(1500))


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("01234;1", ["01234", 1]),
        ("12345678901234567890;1", ["12345678901234567890", 1]),
        ("1.234;0,5", [1234, 0.5]),
        ("1.234;0.5", [1.234, 0.5]),
        ("(5);n.a.", [-5, np.nan]),
        ("1.234;1", "line 1502 has '1.234'.*decimal="),
        ("inf;1", "line 1502 has 'inf'"),
        ("1", "line 1502 has 1 cell "),
        ("1;2;3\n4", "line 1502 has 3 cells"),
        ('"1;2"', "line 1502 has 1 cell "),
        ('"1;2\n"3;4', "line 1502 has a quote"),
        ("a;b\n1;2", "line 1502 repeats the header"),
        (";\n\n1;x", "line 1504 has 'x'"),
    ],
)
def test_a_row_far_from_the_top_counts_like_any_other(read, last, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            read(LONG + last)
    else:
        np.testing.assert_equal(read(LONG + last).iloc[-1].tolist(), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("4200", "<0.01"), r"line 3 has '<0.01' in column 'price'.*missing="),
        ("a,b\n<0.01,1\n<0.01,2\n<0.01,2\n0.5,3\n", "line 2 has '<0.01'"),
        ("a;b\n1.234;x\n2;y\n", "line 2 has '1.234'.*decimal="),
        ("a\tb\n1,234\tx\n2\ty\n", "line 2 has '1,234'.*decimal="),
        ("a;b\n1,5;x\n2.5;y\n", "line 3 has '2.5'.*decimal mark"),
        ("a,b\n5%,1\n0.5,2\n", "another unit"),
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", "day_first="),
        ("x\n1,5\n2,5\n", "one column with decimal commas"),
        ("n,2019,2020\na,1,2\nb,3,4\n", "header=True or header=False"),
        ("a,x\nb,y\na,y\nb,x\n", "header=True or header=False"),
        (CLEAN + "Wien,1,5,2\n", "line 5 has 4 cells where line 1 has 3"),
        (CLEAN + "Wien,1\n", "line 5 has 2 cells"),
        (CLEAN + 'Wien,"1,2\nGraz,1,2\n', "line 5 has a quote"),
        (CLEAN + "Total,1,2\n", "looks like a total"),
        (CLEAN + "\nSource: us,,\n", "looks like a total or a note"),
        (CLEAN + CLEAN, "line 5 repeats the header"),
        ("a,a\n1,2\n", "more than one column 'a'"),
        (CLEAN.replace("price\n", "price\n,m2,\n"), "line 2 has 'm2'.*row of units"),
        ("a,b\n13/01/2024,1\n31/02/2024,2\n", "line 3 has '31/02/2024'.*a date is expected"),
        ("a,b\n", "no rows"),
        ("", "empty"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR\x81", "not text"),
        (b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
        (workbook(a=ROWS)[:-99], "not a whole .xlsx"),
        (workbook(a=ROWS, b=ROWS), r"sheets \['a', 'b'\]; choose one"),
        (workbook(a=[*ROWS, ["Wien", "=B2*2", 1]]), "line 5 has the formula"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_safely_is_refused_with_its_cause(read, content, message):
    with pytest.raises(ValueError, match=f"^table: .*{message}"):
        read(content)


def test_the_size_limit_covers_what_a_workbook_unpacks_to(read):
    with pytest.raises(ValueError, match="over max_bytes=10"):
        read(CLEAN, max_bytes=10)
    content = workbook(a=ROWS * 100)
    with pytest.raises(ValueError, match="unpacks to"):
        read(content, max_bytes=len(content))


@given(
    st.lists(st.tuples(st.text('ab ,;"\né'), st.floats(-1e15, 1e15)), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, sep):
    rows = [("first", 0.5), *((f"<{text}>", number) for text, number in rows)]
    path = tmp_path_factory.mktemp("csv") / "table"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=sep).writerows([("text", "number"), *rows])
    assert list(read_table(path).itertuples(index=False, name=None)) == rows
