"""Reading and writing the table files of `sideloop batch`."""

import csv
import datetime
import decimal
import json
import os
import random
import re
import zipfile

import openpyxl
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sideloop import InvalidRequestError
from sideloop_apps.tables import Column, Output, Reading, Table, prompt_cells, read_table

HEADER = ["id", "title", "body"]
ROWS = [("007", "Café, again", 'It said "no";\nwhy?'), ("1e3", "#2 'a'", "C:\\"), ("NULL", "a|b", None)]
CLEAN = 'id,title,body\n007,"Café, again","It said ""no"";\nwhy?"\n1e3,#2 \'a\',C:\\\nNULL,a|b,\n'
SEMICOLONS = 'id;title;body\r\n007;Café, again;"It said ""no"";\nwhy?"\r\n1e3;#2 \'a\';C:\\\r\nNULL;a|b;\r\n'
TABS = 'id\ttitle\tbody\n007\tCafé, again\t"It said ""no"";\nwhy?"\n1e3\t#2 \'a\'\tC:\\\nNULL\ta|b\t\n'


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", wanted=("title",), **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, Reading(wanted, **options))

    return read


def contents(table):
    return [column.heading for column in table.columns], list(table.rows())


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


SAVED = {
    "clean": (CLEAN, {}),
    "semicolons and CRLF": (SEMICOLONS, {}),
    "a byte-order mark": (CLEAN.encode("utf-8-sig"), {}),
    "empty rows": ("\n" + CLEAN.replace("1e3", "\n,,\n  \n1e3") + "\n,,\n", {}),
    "a title": ("Tickets, May\n\n" + CLEAN, {}),
    "a title with a column's name in it": ("Tickets by title\n" + CLEAN, {}),
    "a title as wide as the header": ("Exported,May,Ann\n" + CLEAN, {"wanted": ["title", "body"]}),
    "a title from a spreadsheet": ("Tickets;;\r\n;;\r\n" + SEMICOLONS, {}),
    "a line that names the delimiter": ("sep=;\r\n" + SEMICOLONS, {}),
    "a short last row with no line end": (CLEAN.removesuffix(",\n"), {}),
    "tabs": (TABS, {"name": "in.TSV"}),
    "Excel's Unicode text": (TABS.encode("utf-16"), {"name": "in.txt"}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "a name like a pattern": (CLEAN, {"name": "in[1]*.csv"}),
    "JSON Lines": (
        "\ufeff" + "\r\n\r\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS),
        {"name": "in.jsonl"},
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, form):
    assert contents(read(SAVED[form][0], **SAVED[form][1])) == (HEADER, ROWS)


def test_text_in_a_file_of_one_column_is_not_cut(read):
    assert contents(read('title\nok\na; b\n"c, d"\ne|f\n'))[1] == [("ok",), ("a; b",), ("c, d",), ("e|f",)]


def test_a_file_of_one_column_may_have_a_title(read):
    assert contents(read("Report\n\ntitle\nok\ntitle\n")) == (["title"], [("ok",), ("title",)])


REVIEWS = ['"Best TV ever', "Fine", "Too dim", 'Mine is 27"', "Loud"]
LAYOUTS = {
    "last": lambda number, text: [number, text],
    "first": lambda number, text: [text, number],
    "between": lambda number, text: [number, text, "x"],
    "alone": lambda number, text: [text],
}
NAMES = [("in.tsv", "\t"), ("in.txt", "\t"), ("in.csv", ","), ("in.csv", ";"), ("in.txt", "|")]


def laid_out(texts, layout):
    return [tuple(LAYOUTS[layout](str(number), text)) for number, text in [("id", "title"), *enumerate(texts)]]


def unquoted(rows, delimiter, line_end="\n"):
    return "".join(delimiter.join(row) + line_end for row in rows)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "delimiter"), NAMES)
def test_stray_quotes_that_would_swallow_rows_stop_the_reading(read, name, delimiter, layout):
    rows = laid_out(REVIEWS, layout)
    content = "Reviews\r\n\r\n" + unquoted(rows, delimiter, "\r\n")
    with pytest.raises(InvalidRequestError, match=r"line 4, .* closes on line 7, .* 4 rows.* --quote ''"):
        read(content, name)
    assert contents(read(content, name, quote=""))[1] == rows[1:]
    assert len(read(content, name, quote='"')) == 2


@pytest.mark.parametrize(
    "content",
    [
        'id,title\n1,"Best\n2,27"\n',
        'id,title\n1,"Best, really\n\n2,Fine, thanks\n3,27"\n',
        'id,title\n1,"a, b"\n2,"Best\n3,Fine\n4,27"\n',
        'id,title,body\n1,"Best,a\n2,b,27"\n',
        'id,title,body\n1,"Best,27"\n',
        'id,title,body\n0,Short\n1,"Best\n2,Fine,b\n3,27"\n',
        'id,title\n1,"Best\n2,an "" empty pair\n3,27"\n',
    ],
)
@pytest.mark.parametrize(("name", "delimiter"), [("in.csv", ","), ("in.tsv", "\t")])
def test_other_stray_pairs_stop_it_too(read, content, name, delimiter):
    with pytest.raises(InvalidRequestError, match="would join what look like"):
        read(content.replace(", ", "; ").replace(",", delimiter).replace("; ", ", "), name)


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hi" he said', "b"],
        ['"Hi" "there"', "b"],
        ['"Never closed', "b"],
        ['"Great product"', "ok", "fine"],
        ['"Well, yes"', "Well, no"],
        ['"Great"', 'A 27" screen'],
        [*REVIEWS, 'A 27" screen'],
    ],
)
@pytest.mark.parametrize("name", ["in.tsv", "in.txt"])
def test_tabs_without_quoting_keep_every_character(read, name, texts):
    rows = laid_out(texts, "between")
    assert contents(read(unquoted(rows, "\t"), name))[1] == rows[1:]


def test_commas_without_quoting_keep_every_character(read):
    rows = laid_out([*REVIEWS, '"Great"', 'A 27" screen'], "last")
    assert contents(read(unquoted(rows, ",")))[1] == rows[1:]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('id\ttitle\n1\t"Well, yes"\n2\tNo\n', ["Well, yes", "No"]),  # Excel
        ('"id"\t"title"\n1\t"Yes"\n', ["Yes"]),  # R
        ('id\ttitle\n1\t"Yes"\n2\t\n3\t"No"\n', ["Yes", None, "No"]),  # PostgreSQL's FORCE_QUOTE
        ('id\ttitle\n1\t""\n2\tNo\n', [None, "No"]),  # Polars
        ('id\ttitle\n1\t"a\nb"\n2\t27" wide\n', ["a\nb", '27" wide']),  # pasted from Excel
    ],
)
def test_tabs_with_quoting_lose_only_their_quotes(read, content, texts):
    assert read(content, "in.tsv").column("title").cells() == texts


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "delimiter"), [("in.csv", ","), ("in.tsv", "\t")])
def test_real_cells_of_several_lines_are_read(read, tmp_path, name, delimiter, layout):
    texts = ["12 Main St\nSpringfield, IL", "Hi,\n\nIt broke.\nThanks, Ann", "def f():\n\tg()\n\treturn 1"]
    for text in [*texts, "step 1\nstep 2", 'He said\n"no"', '"Best TV ever\nMine is 27"']:
        header, *rows = laid_out([text, "ok"], layout)
        pandas.DataFrame(rows, columns=header).to_csv(tmp_path / name, sep=delimiter, index=False)
        is_like_a_list_of_lines = (layout, delimiter) == ("alone", "\t") and '"' not in text
        if is_like_a_list_of_lines:
            with pytest.raises(InvalidRequestError, match="would join what look like"):
                read(None, name)
        assert contents(read(None, name, **{"quote": '"'} if is_like_a_list_of_lines else {}))[1] == rows


@pytest.mark.parametrize("name", ["in.tsv", "in.txt"])
@pytest.mark.parametrize("end", ['8"', '100"', 'wow"'])
def test_a_list_of_lines_loses_none_however_its_stray_quote_ends(read, name, end):
    with pytest.raises(InvalidRequestError, match="would join what look like 4 rows"):
        read("\n".join(["title", *REVIEWS[:3], f"Mine is {end}", "Loud"]), name)


def test_rows_of_tabs_are_not_joined_because_another_cell_is_quoted(read):
    with pytest.raises(InvalidRequestError, match="would join what look like 2 rows"):
        read('id\ttitle\n1\t"Best TV ever\n2\tIt is 27"\n3\t"a ""b"" c"\n', "in.tsv")


@pytest.mark.parametrize(
    "rows",
    [
        [["name", "title"], ["Bob", "Fine"], ["Ann", "Nice\nCost $1,200"]],
        [["name", "title"], *[["Bob", "Well, yes"]] * 5, ["Ann", "Nice\nLondon,UK\nParis,France"]],
        [["title"], ["Hi team,\nsee you at 10:30"], ["ok"]],
        [["title"], ["Order placed\nTotal 25"], ["ok"]],
    ],
)
def test_what_pythons_writer_saves_is_read(read, tmp_path, rows):
    with open(tmp_path / "in.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    assert contents(read(None))[1] == list(map(tuple, rows[1:]))


def test_one_inch_mark_does_not_change_a_column_of_quoted_cells(read):
    content = "id,title\n" + '1,"Item"\n' * 9 + '2,27" screen\n'
    assert read(content).column("title").cells() == ["Item"] * 9 + ['27" screen']


def test_a_real_cell_that_looks_like_rows_is_read_among_others_of_several_lines(read):
    content = 'title,stars\n"Paid 1,000\nfor 2,000 pixels\nNever again",1\n"Good\nThanks",5\n'
    assert read(content).column("stars").cells() == ["1", "5"]


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_our_own_output_is_read_back_whatever_its_cells_look_like(read, tmp_path, name, delimiter):
    choose = random.Random(0)
    made_up = ["a" + "".join(choose.choices(['"', "\n", "b", ", ", delimiter], k=8)) for _ in range(20)]
    for text in [f"a\n2{delimiter}b\n3{delimiter}c", *made_up]:
        Output(tmp_path / name).write(Table([Column("id", ["1", "2"]), Column("title", [text, "ok"])]))
        assert contents(read(None, name))[1] == [("1", text), ("2", "ok")]
        Output(tmp_path / name).write(Table([Column("title", [text, "ok"])]))
        assert contents(read(None, name))[1] == [(text,), ("ok",)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"wanted": ["Titel"]}, "The nearest is 'title'"),
        ("Report\n" + CLEAN, {"wanted": ["Titel"]}, "The nearest is 'title'"),
        (",title\n0,a\n", {"wanted": ["titel"]}, "The nearest is 'title'"),
        ("id,kind\n1,title\n2,b\n", {}, "no column has that name"),
        ("title,title\na,b\n", {}, "2 columns are named 'title'"),
        (CLEAN.encode("cp1252"), {}, "line 2 is not UTF-8 text. Give the file's --encoding"),
        ("id,title\n1,a\n2,b, c\n", {}, "more cells than the header"),
        ("id,title\n1,a\n2,b, c\n", {"delimiter": ","}, "row 2, which starts with '2', has more cells"),
        ("Report\nid,title\n1,a\n2,b, c\n", {}, "row 2, which starts with '2', has more cells"),
        ('id,title\n1,"a\n2,b\n', {}, "quote that is never closed"),
        ('title\n"a\nb\n', {}, "quote that is never closed"),
        ('id,title\n1,"a" "b"\n', {}, "line 2, .* text after a closing one"),
        ('id\ttitle\n1\t"a\nb"\n2\t"c" "d"\n', {"name": "in.tsv"}, "line 4, .* text after a closing one"),
        ("id,title\r\n1,a\n2,b\r\n", {}, "mix of Windows and Unix line ends"),
        ("\n", {}, "it is empty"),
        (None, {}, "No such file"),
        (CLEAN, {"name": "in.xls"}, "Save it as one of .csv"),
        (CLEAN, {"name": "in.xlsx"}, "cannot be read as a workbook"),
        (CLEAN, {"name": "in.parquet"}, "cannot be read as Parquet"),
        (CLEAN, {"sheet": "a"}, "--sheet has no meaning for a .csv"),
        ('{"title": 1}\n\n{"title": \n', {"name": "in.jsonl"}, "line 3 is not JSON"),
        ('[{"title": 1}]', {"name": "in.jsonl"}, "line 1 is not an object"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(content, **options)


@pytest.mark.parametrize("ending", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_text_comes_back_as_it_was(read, tmp_path, ending):
    texts = ["007", " a ", "=1+1", "a\r\nb", "\x1b[0m\t", "_x0041_", "<r>&</r>", "#N/A", "👩‍🔬\u2028", '"', "-"]
    columns = [Column("=id", texts[::-1], file_suffix=".csv"), Column("title", texts, file_suffix=".csv")]
    Output(tmp_path / f"out.{ending}").write(Table(columns))
    assert contents(read(None, f"out.{ending}")) == (["=id", "title"], list(zip(texts[::-1], texts, strict=True)))


def test_headings_that_are_blank_or_repeat_are_kept(read, tmp_path):
    table = read(",a,a, title ,a_3\r\n0,1,2,3,4\r\n")
    for name in ("out.csv", "out.jsonl"):
        Output(tmp_path / name).write(table)
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "in.csv").read_bytes()
    assert list(json.loads((tmp_path / "out.jsonl").read_text()).values()) == list("01234")


def test_json_values_keep_their_types(read, tmp_path):
    records = [
        {"title": "2024-01-02", "mixed": 1, "big": 2**70, "tags": ["a"], "meta": {"a": 1}, "cut": "\ud83d", "n": 1},
        {"title": "007", "mixed": "1", "big": 1, "tags": [], "meta": {"b": None}, "cut": "é", "n": None},
    ]
    table = read("\n".join(map(json.dumps, records)), "in.jsonl")
    for ending in ("jsonl", "parquet", "csv", "xlsx"):
        Output(tmp_path / f"out.{ending}").write(table)
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())) == records
    as_text = {"mixed": "1", "big": str(2**70), "meta": '{"a": 1}', "cut": "\\ud83d"}
    assert pq.read_table(tmp_path / "out.parquet").to_pylist()[0] == records[0] | as_text
    assert next(read(None, "out.csv").rows()) == ("2024-01-02", "1", str(2**70), '["a"]', '{"a": 1}', "\\ud83d", "1")
    assert next(read(None, "out.xlsx").rows())[1:3] == (1, str(2**70))


def test_parquet_keeps_its_types_and_index(read, tmp_path):
    moment = pandas.Timestamp("2024-01-02 03:04:05.123456789", tz="Europe/Oslo")
    columns = {"title": pandas.Categorical(["a"]), "at": [moment], "sum": [decimal.Decimal("1.10")], "raw": [b"\xff"]}
    frame = pandas.DataFrame(columns | {"x": [float("inf")]}, index=pandas.Index([9], name="key"))
    frame.to_parquet(tmp_path / "in.parquet")
    for ending in ("parquet", "jsonl", "xlsx"):
        Output(tmp_path / f"out.{ending}").write(read(None, "in.parquet"))
    pandas.testing.assert_frame_equal(pandas.read_parquet(tmp_path / "out.parquet"), frame)
    expected = {"title": "a", "at": moment.isoformat(), "sum": "1.10", "raw": "/w==", "x": "inf", "key": 9}
    assert json.loads((tmp_path / "out.jsonl").read_text()) == expected
    assert next(read(None, "out.xlsx").rows()) == ("a", str(moment), 1.1, "/w==", "inf", 9)


def test_float32_gains_no_digits(read, tmp_path):
    values = pa.array([0.1, 3, None, 1e-30, float("-inf"), float("nan")], pa.float32())
    pq.write_table(pa.table({"title": values}), tmp_path / "in.parquet")
    Output(tmp_path / "out.jsonl").write(table := read(None, "in.parquet"))
    written = [json.loads(line)["title"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert written == [0.1, 3, None, 1e-30, "-inf", None]
    assert prompt_cells(table, ["title"])["title"].to_pylist()[:2] == ["0.1", "3"]


def test_a_workbook_keeps_its_values_and_number_formats(read, tmp_path):
    row = [7, "a", datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 3, 4), 0.5, True, 12, "#N/A"]
    header = ["id", "title", "day", "at", "share", "paid", 2024, "lookup"]
    book = save_workbook(
        tmp_path / "in.xlsx", Notes=[["Read me"]], Data=[["May"], [], [None, *header], [], [None, *row]]
    )
    book["Data"]["B5"].number_format, book["Data"]["F5"].number_format = "000", "0%"
    book.save(tmp_path / "in.xlsx")
    table = read(None, "in.xlsx")
    for name in ("out.xlsx", "out.csv"):
        Output(tmp_path / name).write(table)
    assert contents(read(None, "out.xlsx")) == (list(map(str, header)), [("007", *row[1:])])
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["E2"].number_format == "0%"
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == "007,a,2024-01-02,2024-01-02 03:04:00,0.5,true,12,#N/A"


def test_several_sheets_that_fit_need_a_choice(read, tmp_path):
    save_workbook(tmp_path / "in.xlsx", May=[["title"], ["a"]], June=[["title"], ["b"]])
    assert contents(read(None, "in.xlsx", sheet="June"))[1] == [("b",)]
    for options, message in [
        ({}, "several sheets"),
        ({"sheet": "July"}, "no sheet 'July'"),
        ({"wanted": "x"}, "no sheet"),
    ]:
        with pytest.raises(InvalidRequestError, match=f"{message}.*'May', 'June'"):
            read(None, "in.xlsx", **options)


def test_what_the_model_wrote_stays_text_in_a_spreadsheet(tmp_path):
    texts = ["=1+1", "+A1", "- item", "@SUM(A1)", " =1", "\tx", "-1", "a=b"]
    table = Table([Column("in", texts, file_suffix=".csv"), Column("out", texts), Column("n", [-1] * 8)])
    for name in ("out.csv", "out.xlsx"):
        Output(tmp_path / name).write(table)
    with open(tmp_path / "out.csv", newline="") as file:
        assert list(csv.reader(file))[1:] == [[text, "'" * (i < 6) + text, "-1"] for i, text in enumerate(texts)]
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in texts]
    with zipfile.ZipFile(tmp_path / "out.xlsx") as book:
        assert b"<f>" not in book.read("xl/worksheets/sheet1.xml")


def written(table, path):
    Output(path).write(table)
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("output", ["out.csv", "out.tsv"])
@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "in.xlsx"])
def test_text_from_a_format_with_types_does_not_become_a_formula(read, tmp_path, name, output):
    risky = ["=1+1", "+A1", "-A1", "@A1", " =1", "\0=1", "\ufeff=1", "\uff1d1", "-1+A1"]
    harmless = ["a=b", "-1", "+4.5", "-1e-5", "-1,000.5", "-5%", "-"]
    Output(tmp_path / name).write(Table([Column("title", risky + harmless), Column("=A1", [-1.5e-7] * 16)]))
    header, *rows = written(read(None, name), tmp_path / output)
    assert header == ["title", "'=A1"]
    assert rows == [[text, "-1.5e-07"] for text in [*(f"'{text}" for text in risky), *harmless]]


def test_other_types_do_not_become_formulas_and_numbers_stay_numbers(read, tmp_path):
    row = {"title": ["=1"], "object": {"a": "=1"}, "bytes": b"\xf8\x0d\x7e", "sum": decimal.Decimal("-1.10"), "n": -7}
    table = pa.Table.from_pylist([row]).append_column("kind", pa.array(["=1"]).dictionary_encode())
    pq.write_table(table, tmp_path / "in.parquet")
    expected = ['["=1"]', '{"a": "=1"}', "'+A1+", "-1.10", "-7", "'=1"]
    assert written(read(None, "in.parquet"), tmp_path / "out.csv")[1] == expected


@pytest.mark.parametrize(
    ("name", "output", "mark"),
    [
        *[("in.csv", "out.csv", ""), ("in.csv", "out.tsv", ""), ("in.tsv", "out.tsv", "")],
        *[("in.tsv", "out.csv", "'"), ("in.txt", "out.csv", "'"), ("in.txt", "out.tsv", "'")],
    ],
)
def test_only_a_cell_that_was_a_formula_already_passes_unchanged(read, tmp_path, name, output, mark):
    table = read(unquoted([["title", "=A1"], ["- item", "=1+1"]], "," if name == "in.csv" else "\t"), name)
    assert written(table, tmp_path / output) == [["title", f"{mark}=A1"], [f"{mark}- item", f"{mark}=1+1"]]


def save_formula(path, saved, asks_for_calculation):
    """A workbook whose cell B2 has a formula, with `saved` as the XML of its type and value."""
    save_workbook(path, Data=[["title", "twice"], [0, "=A2*2"]])
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    with zipfile.ZipFile(path, "w") as book:
        for name, xml in parts.items():
            xml = re.sub('<c r="B2">.*?</c>', f'<c r="B2" {saved}</c>', xml)
            book.writestr(name, xml if asks_for_calculation else xml.replace('fullCalcOnLoad="1"', ""))


@pytest.mark.parametrize("saved", ["><f>A2*2</f><v/>", "><f>A2*2</f><v>0</v>"], ids=["openpyxl", "XlsxWriter"])
def test_a_formula_with_no_saved_value_is_not_taken_for_a_blank_or_zero(read, tmp_path, saved):
    save_formula(tmp_path / "in.xlsx", saved, asks_for_calculation=True)
    with pytest.raises(InvalidRequestError, match=r"'twice' has formulas with no saved value, .* save it again"):
        read(None, "in.xlsx", wanted=["twice"])
    table = read(None, "in.xlsx")
    assert "'twice' has formulas with no saved value" in table.notes[0]
    assert written(table, tmp_path / "out.csv")[1] == ["0", "'=A2*2"]
    Output(tmp_path / "out.parquet").write(table)
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [{"title": 0, "twice": "=A2*2"}]


@pytest.mark.parametrize(("saved", "value"), [("><f>A2*2</f><v>0</v>", 0), ('t="str"><f>""</f><v></v>', None)])
def test_a_formula_that_was_calculated_gives_its_value(read, tmp_path, saved, value):
    save_formula(tmp_path / "in.xlsx", saved, asks_for_calculation=False)
    assert contents(read(None, "in.xlsx", wanted=["twice"]))[1] == [(0, value)]


def test_rows_above_the_header_are_told(read):
    assert read("Tickets\nMay\n" + CLEAN).notes == ["leaving out 2 rows above the header, starting with 'Tickets'."]


def test_a_workbook_of_several_sheets_is_not_replaced(tmp_path):
    save_workbook(tmp_path / "out.xlsx", Sheet1=[["a"]], Charts=[["b"]])
    with pytest.raises(InvalidRequestError, match="'Sheet1', 'Charts', and the output would replace them all"):
        Output(tmp_path / "out.xlsx")


@pytest.mark.parametrize(
    ("values", "message"),
    [(["a", "é" * 32_768], "32,767 characters"), (pa.chunked_array([pa.nulls(2**20)]), "1,048,576 rows")],
)
def test_a_write_that_fails_leaves_the_earlier_output(tmp_path, values, message):
    (target := tmp_path / "out.xlsx").write_text("earlier")
    with pytest.raises(InvalidRequestError, match=message):
        Output(target).write(Table([Column("a", values)]))
    assert (os.listdir(tmp_path), target.read_text()) == (["out.xlsx"], "earlier")


def test_an_output_keeps_its_link_and_mode_and_clears_a_killed_draft(tmp_path):
    (target := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(target)
    (tmp_path / ".private.csv.123.draft").touch()
    Output(link).write(Table([Column("a", [1])]))
    assert link.is_symlink() and (target.read_text(), target.stat().st_mode & 0o777) == ("a\n1\n", 0o600)
    assert sorted(os.listdir(tmp_path)) == ["link.csv", "private.csv"]


def test_cells_become_the_text_of_a_prompt():
    table = Table([Column(" a ", ["x\r\ny", 7.0, ["é"], float("nan")]), Column("b", [0.5] * 4), Column("c:d", [1] * 4)])
    cells = prompt_cells(table, ["a", "b:.0%", "c:d"]).to_pydict()
    assert (cells["a"], cells["b:.0%"][0], cells["c:d"][0]) == (["x\ny", "7", '["é"]', None], "50%", "1")
    with pytest.raises(InvalidRequestError, match="does not suit the value 'x"):
        prompt_cells(table, ["a:.2f"])
