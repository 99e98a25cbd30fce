"""A table gives the values that were saved, or an error that names the cell and the cause."""

import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

import truedag as td
from truedag.io import readers
from truedag.io.dataset import read_dataset
from truedag.io.options import ReadOptions
from truedag.io.table import ColumnSelection
from truedag.language.values import Factor

CLEAN = """id,x,soil,y
1,0.5,clay,1203.25
2,-1.25,sand,980.5
3,0.125,clay,1500.75
4,2.5,sand,2100
5,1.5,None,
6,3,None,1700.5
7,-2,sand,310
"""
EXPECTED = {
    "x": [0.5, -1.25, 0.125, 2.5, 1.5, 3, -2],
    "soil": ["clay", "sand", "clay", "sand", "None", "None", "sand"],
    "y": [1203.25, 980.5, 1500.75, 2100, None, 1700.5, 310],
}
FRAME = pd.DataFrame(EXPECTED)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
AGES = [26, 42, 68, 39, 40, 65, 30, 45, 33, 20, 57, 23]
FORMATS = ["csv", "tsv", "csv.gz", "xlsx", "xls", "ods", "parquet", "dta", "sav", "zsav", "xpt"]


def read_values(source, names=tuple(EXPECTED), selection=None, **options):
    """Return each column as a list, with None for a missing value."""
    selection = ColumnSelection(names, **(selection or {}))
    return {
        name: [[*column.levels, None][code] for code in column.codes[0]]
        if isinstance(column, Factor)
        else [None if np.isnan(value) else value for value in column[0].tolist()]
        for name, column in read_dataset(
            source, selection, ReadOptions(**options)
        ).batch.columns.items()
    }


def write_table(frame, path):
    extension = path.suffix[1:]
    if extension == "xls":
        book = xlwt.Workbook()
        sheet = book.add_sheet("data")
        for row, cells in enumerate([frame.columns, *frame.itertuples(index=False)]):
            for column, cell in enumerate(cells):
                sheet.write(row, column, None if pd.isna(cell) else cell)
        book.save(path)
    elif extension in ("xlsx", "ods"):
        frame.to_excel(path, index=False)
    elif extension == "parquet":
        frame.to_parquet(path)
    elif extension == "zsav":
        pyreadstat.write_sav(frame, path, compress=True)
    elif extension in ("dta", "sav", "xpt"):
        getattr(pyreadstat, f"write_{extension.replace('xpt', 'xport')}")(frame, path)
    else:
        frame.to_csv(path, sep="\t" if extension == "tsv" else ",", index=False)
    return path


@pytest.fixture
def write_csv(tmp_path):
    def write_text(text, encoding="utf-8"):
        (path := tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return path

    return write_text


@pytest.fixture
def read_cells(write_csv):
    """Read `cells` as the column a of a text file."""

    def read_column(cells, selection=None, **options):
        text = "id\ta\n" + "".join(f"{index}\t{cell}\n" for index, cell in enumerate(cells))
        return read_values(write_csv(text), ["a"], selection, **options)["a"]

    return read_column


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.strip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n").replace("y,\n", "y\n", 1),
        CLEAN.replace("id,x,soil,y", "ID,X,Soil,Y"),
        CLEAN.replace("id,", '"row\nnumber",'),
        CLEAN.replace("\n3,", '\n"three\nor, so",'),
        CLEAN.replace("None,\n", "None,NA\n"),
        CLEAN.replace("None,\n", "None,n.a.\n"),
        CLEAN.replace("-", "−"),
        CLEAN.replace("1203.25", '"1,203.25"'),
        CLEAN.replace("2.5,sand", "2.5,Sand"),
        CLEAN.replace("2.5,sand", "2.5,sand."),
        CLEAN.replace("\n4,", "\n\n   \n,,,\n4,") + ",,,\n\n",
        "Field trial, 2024\nExported by,someone\n\n" + CLEAN,
        "sep=;\n" + EUROPEAN,
        EUROPEAN.replace("1203", "1.203").replace("2100", "2.100"),
        EUROPEAN.replace("1203", "1\u00a0203"),
        # R's write.table, whose header has no cell for the row names
        CLEAN.replace("id,x,soil,y", '"x","soil","y"').replace(",\n", ",NA\n").replace(",", " "),
        CLEAN.replace("id,x,soil,y", '"x","soil","y"').replace(",", "\t"),
        CLEAN.replace("\n", "," + ",".join(["unused_column"] * 12_000) + "\n"),
    ],
    ids=lambda text: repr(text[:24]),
)
def test_text_files(text, write_csv):
    assert read_values(write_csv(text)) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("level", ["argilé", "Größe", "€5 à", "señal", "Ærø"])
def test_encodings(encoding, level, write_csv):
    assert read_values(write_csv(CLEAN.replace("clay", level), encoding))["soil"][0] == level


@settings(max_examples=12, deadline=None)
@given(
    rows=st.lists(
        st.tuples(
            st.floats(-1e9, 1e9).map(lambda value: round(value, 4)) | st.none(),
            st.sampled_from(["a b", "é", "c,d", 'say "e"', "f;g", "東京", "h\ti", None]),
        ),
        max_size=6,
    )
)
@pytest.mark.parametrize("extension", FORMATS)
def test_random_tables_read_back_equal(extension, rows, tmp_path_factory):
    x, g = map(list, zip((0.5, "first"), *rows, strict=True))
    if extension == "ods":  # pandas writes a tab there as plain whitespace
        g = [level and level.replace("\t", "_") for level in g]
    expected = {"id": [*range(101, 101 + len(x))], "x": x, "g": g}
    path = write_table(pd.DataFrame(expected), tmp_path_factory.getbasetemp() / f"t.{extension}")
    assert read_values(path, [*expected]) == expected


@given(
    st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=3),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", ".")]),
)
def test_numbers_read_back_exactly(tmp_path_factory, values, marks):
    values, path = [0.5, *values], tmp_path_factory.getbasetemp() / "numbers.csv"
    pd.DataFrame({"x": values}).to_csv(path, sep=marks[0], decimal=marks[1])
    assert read_values(path, ["x"])["x"] == values


@pytest.mark.parametrize(
    "source",
    [
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
        FRAME.to_records(),
        FRAME.convert_dtypes(),
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        FRAME.astype(object),
        FRAME.astype(str),
        FRAME.set_index("soil"),
        pa.Table.from_pandas(FRAME),
    ],
)
def test_tables_in_memory(source):
    assert read_values(source) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2.5", "about 2"), 'row 5, column x: "about 2" is not a number'),
        ("Title\n\n" + CLEAN.replace("\n4,2.5", "\n\n \n4,<2"), 'row 9, column x: "<2"'),
        (CLEAN.replace("2.5", "inf"), "row 5, column x: the value is infinite"),
        (CLEAN.replace("2.5", "2,5"), "row 5: the header has 4 cells, but this row has 5"),
        (CLEAN.replace("soil", "soils"), "no column soil\nDid you mean soils?"),
        (CLEAN + CLEAN, "row 9: this row repeats the header"),
        (CLEAN.replace("id", "x"), "2 columns called x"),
        (CLEAN + "Total,4,,7795\n", "row 9: this row summarizes"),
        (CLEAN + "Mean,0.625,,1299.2\n", "row 9: this row summarizes"),
        (CLEAN + "Yhteensä,4.375,,7795\n", "row 9: this row summarizes"),
        (CLEAN.replace("2100", '"2100'), "row 5: a quote is not closed"),
        (CLEAN.replace("\n4,", '\n"4,'), "row 5: a quote is not closed"),
        ('x,soil,y,n\n1,a,2,ok\n2,b,3,"tall\n3,a,4,ok\n4,b,6,5"\n5,a,7,ok\n', "row 3: a quote"),
        ('x,soil,y,n\n1,a,2,"tall\n2,b,3,ok', "row 2: a quote"),
        ("x,soil,y\n1,a,2,5\n2,b,3,5\n", "row 2: the header has 3 cells"),
        ('x,soil,y\n1,a,"1,234"\n2,b,5\n', '"1,234" could be 1234 or 1.234'),
        ("x;soil;y\n1;a;25.314\n2;b;41.257\n", '"25.314" could be 25.314 or 25314'),
        ("x,soil,y\n1,a,950\n2,b,1.200\n", '"1.200" could be 1.2 or 1200'),
        ("x,soil,y\n5%,a,1\n7%,b,5\n", '"5%" is not a number'),
        ("x,soil,y\n", "no rows"),
        ("x,soil,y\n1,a,\n", "y has no values"),
        ("", "is empty"),
    ],
)
def test_ambiguous_or_malformed_text_is_refused(text, message, write_csv):
    with pytest.raises(td.TruedagError) as caught:
        read_values(write_csv(text))
    assert message in str(caught.value)


def test_unreadable_files(tmp_path, monkeypatch):
    causes = {"none.csv": "No such", "t.json": ".csv", "large.csv.gz": "over the limit"}
    for extension in ("xlsx", "ods", "parquet", "dta", "sav", "sas7bdat", "csv.gz"):
        (tmp_path / f"text.{extension}").write_text(CLEAN)
        causes[f"text.{extension}"] = "cannot read"
    (tmp_path / "large.csv.gz").write_bytes(gzip.compress(100 * CLEAN.encode()))
    monkeypatch.setattr(readers, "MAX_TABLE_BYTES", 1000)
    for name, cause in causes.items():
        with pytest.raises(td.TruedagError, match=cause):
            read_values(tmp_path / name)


def test_a_path_may_start_with_a_tilde(write_csv, monkeypatch):
    monkeypatch.setenv("HOME", str(write_csv(CLEAN).parent))
    assert read_values("~/table.csv") == EXPECTED


@pytest.mark.parametrize(("decimal", "expected"), [(".", 25.314), (",", 25314)])
def test_decimal_resolves_an_ambiguous_number(decimal, expected, write_csv):
    path = write_csv("x;y\n1;25.314\n2;41.257\n")
    assert read_values(path, ["y"], decimal=decimal)["y"][0] == expected


def test_a_wrong_decimal_mark_is_named(write_csv):
    with pytest.raises(td.TruedagError, match=r"row 2, column x: .*\n.*--decimal"):
        read_values(write_csv(CLEAN), ["x"], decimal=",")


def test_sheets(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"notes": ["x is the dose"]}).to_excel(book, sheet_name="About")
        FRAME[:3].to_excel(book, sheet_name="2023")
        FRAME.to_excel(book, sheet_name="2024", startrow=2, startcol=1)
    with pytest.raises(td.TruedagError, match=r"2023 and 2024.*\n.*--sheet"):
        read_values(path)
    with pytest.raises(td.TruedagError, match="no sheet 2025"):
        read_values(path, sheet="2025")
    assert read_values(path, sheet="2024") == read_values(path, sheet=3) == EXPECTED


def test_formulas_without_values_and_merged_cells(tmp_path):
    book, path = Workbook(), tmp_path / "t.xlsx"
    for row in [["site", "y", "z"], ["a", 1, 1], [None, 2, "=B3+1"], ["b", 3, 3]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(path)
    assert read_values(path, ["site", "y"]) == {"site": ["a", "a", "b"], "y": [1, 2, 3]}
    with pytest.raises(td.TruedagError, match="formulas in C3"):
        read_values(path, ["y", "z"])


@pytest.mark.parametrize("write", [pyreadstat.write_dta, pyreadstat.write_sav])
def test_value_labels(write, tmp_path):
    frame = pd.DataFrame({"job": [2, 1, 3], "rating": [1, 3, 5], "age": [20, 99, 85]})
    labels = {
        "job": {1: "other", 2: "clerk", 3: "other"},
        "rating": {1: "low", 5: "high"},
        "age": {99: "refused"},
    }
    write(frame, path := tmp_path / f"t.{write.__name__[-3:]}", variable_value_labels=labels)
    with pytest.raises(td.TruedagError, match="row 2, column age: 99"):
        read_values(path, [*frame])
    assert read_values(path, [*frame], missing_values=99) == {
        "job": ["clerk", "other", "other"],
        "rating": [1, 3, 5],
        "age": [20, None, 85],
    }


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([0, 1] * 6, [9]),
        ([1, 2] * 6, [8, 9]),
        ([1, 2, 3, 4, 5] * 3, [9]),
        ([1, 2, 3, 4, 5] * 3, [-9]),
        ([1, 2, 3, 4, 5] * 3, [-1]),
        ([*range(11)], [99]),
        (AGES, [998, 999]),
        (AGES, [99, 99, 99]),
        (AGES, [-99]),
        ([age / 7 for age in AGES], [-9999]),
    ],
)
def test_a_likely_missing_code_stops_until_it_is_resolved(values, codes, read_cells):
    cells = values + codes
    with pytest.raises(td.TruedagError, match=f"row {len(values) + 2}, column a: {codes[0]}"):
        read_cells(cells)
    assert read_cells(cells, missing_values="none") == cells
    for option in (codes, {"a": codes}, ",".join(f"a={code}" for code in codes)):
        assert read_cells(cells, missing_values=option) == values + [None] * len(codes)
    with pytest.raises(td.TruedagError, match="may be a code"):
        read_cells(cells, missing_values={"id": codes})
    with pytest.raises(td.TruedagError, match="no column other"):
        read_cells(cells, missing_values={"other": codes})
    assert read_cells(cells, {"values": {"a": codes}}) == cells


@pytest.mark.parametrize(
    "cells",
    [
        [1, 1, 2, 4, 8, 16],
        [*range(10)] * 2,
        [-1, 0, 1] * 5,
        [*range(20, 100)],
        [0] * 20 + [1] * 10 + [2] * 5 + [3, 3, 4, 9],
        ["good", "poor", "good", "poor", "average"],
        ["AA", "Aa", "aa"],
        ["0", "1-5", "6-10", "1-5"],
    ],
)
def test_valid_data_are_not_refused(cells, read_cells):
    assert read_cells(cells) == cells


def test_a_word_among_numbers_is_a_level_or_missing_on_request(read_cells):
    cells = [1, 2, 1, 2, "3+", "3+", 1]
    with pytest.raises(td.TruedagError, match=r'row 6, column a: "3\+"'):
        read_cells(cells)
    assert read_cells(cells, {"factors": ["a"]}) == [*map(str, cells)]
    assert read_cells(cells, missing_values="3+") == [1, 2, 1, 2, None, None, 1]


def test_the_level_na(read_cells):
    regions = ["NA", "EU", "AS", "NA"]
    with pytest.raises(td.TruedagError, match='row 2, column a: "NA"'):
        read_cells(regions)
    assert read_cells(regions, missing_values="none") == regions
    assert read_cells(regions, {"levels": {"a": ["NA", "EU", "AS"]}}) == regions
    assert read_cells(regions, missing_values="NA") == [None, "EU", "AS", None]
    assert read_cells(['"NA"', '"EU"', "NA"]) == ["NA", "EU", None]
    assert read_cells(["north", "NA", "south"]) == ["north", None, "south"]


@pytest.mark.parametrize(
    "strings", [["NA", "EU", "null", "."], ["01", "1", "2"], ["yes", "Yes", "no", " no"]]
)
def test_strings_in_memory_are_literal(strings):
    assert read_values({"a": strings}, ["a"])["a"] == strings


def test_levels_that_differ_in_case(read_cells):
    cells = ["Yes", "No", "yes", "Yes", "NO", "No"]
    assert read_cells(cells) == ["Yes", "No", "Yes", "Yes", "No", "No"]
    assert read_cells(cells, {"levels": {"a": ["no", "yes"]}}) == [cell.lower() for cell in cells]
    assert read_cells(cells[:4], {"levels": {"a": ["No", "yes", "Yes"]}}) == cells[:4]
    assert read_cells(cells, {"identifiers": ["a"]}) == cells


def test_booleans_are_0_and_1(read_cells):
    assert read_cells(["TRUE", "false", "NA"]) == [1, 0, None]


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%-m/%-d/%Y", "%d %b %Y",
        "%d-%b-%Y", "%d%b%Y", "%B %d, %Y", "%d %B %Y", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M",
        "%Y-%m-%dT02:00:00+02:00", "%m/%d/%Y %I:%M %p", "%Y-%m-%d %H:%M:%S UTC", "%m/%d/%y",
    ],
)  # fmt: skip
def test_dates_count_days_from_1970(date_format, read_cells):
    days = [10_000, 19_753, 19_754, 19_800]
    cells = pd.to_datetime(days, unit="D").strftime(date_format)
    assert read_cells([*cells, "NA"]) == [*days, None]


def test_ambiguous_dates_need_a_format(read_cells):
    cells = ["01/01/1970", "01/02/1970"]
    with pytest.raises(td.TruedagError, match=r'row 3, column a: "01/02/1970".*\n.*--date-format'):
        read_cells(cells)
    assert read_cells(cells, date_format="%d/%m/%Y") == [0, 31]
    assert read_cells(cells, date_format="%m/%d/%Y") == [0, 1]
    assert read_cells(["1970-01-03"], date_format="%m/%d/%Y") == [2]
    with pytest.raises(td.TruedagError, match='row 4, column a: "01/14/1970"'):
        read_cells(["13/01/1970", "14/01/1970", "01/14/1970"])


@pytest.mark.parametrize("dtype", ["int64", "Int64", "str"])
def test_long_identifiers_stay_distinct(dtype):
    groups = np.repeat([0, 1, 2], 2)
    data = pd.DataFrame({"g": groups + 10**18, "y": [1.0, 3, 4, 6, 10, 14]}).astype({"g": dtype})
    assert [*td.fit("y ~ 0 + C(g)", data).coef] == pytest.approx([2, 5, 12])


def test_labels_that_are_equal_as_numbers_stay_distinct(read_cells):
    cells = ["1.1", "1.2", "1.10"]
    assert read_cells(cells, {"identifiers": ["a"]}) == cells


@pytest.mark.parametrize(
    ("values", "note"),
    [
        (["yes", "no", "?"] * 3, 'a is "?" in 3 of the rows'),
        (["north", "south", "North"] * 3, "are two levels"),
        (["+", "-"] * 5, ""),
    ],
)
def test_likely_input_errors_are_noted(values, note):
    notes = read_dataset({"a": values}, ColumnSelection(["a"])).notes
    assert [note in message for message in notes] == [True] * bool(note)


@pytest.mark.parametrize(("no", "yes"), [("no", "Yes"), ("nein", "ja"), ("N", "Y")])
def test_no_comes_before_yes(no, yes):
    fit = td.fit("y ~ 1", {"y": [yes, yes, yes, no]})
    assert fit.coef["Intercept"] == pytest.approx(np.log(3))


def test_an_accent_is_one_level_however_it_is_encoded():
    values = read_values({"a": ["S\u00fcd", "Su\u0308d"]}, ["a"], {"levels": {"a": ["Su\u0308d"]}})
    assert values["a"] == ["Su\u0308d"] * 2


def test_months_are_times():
    data = pd.DataFrame({"time": pd.period_range("2023-11", periods=5, freq="M")})
    dataset = read_dataset(data[::-1], ColumnSelection(["time"]), ordered=True)
    assert [*dataset.source_rows] == [4, 3, 2, 1, 0]
