import csv
import json
from datetime import date
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keel import UserError, tables

ROWS = [{"prompt": "Café, or tea?", "answer": "007"}, {"prompt": "b", "answer": "NA"}]
CLEAN = 'prompt,answer\n"Café, or tea?",007\nb,NA\n'


def read(name, content=None, **settings):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tables.read(Path(name), ["prompt", "answer"], **settings)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("A.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", "prompt;answer\nCafé, or tea?;007\nb;NA"),
        ("a.csv", "sep=;\r\nprompt;answer\r\nCafé, or tea?;007\r\nb;NA\r\n"),
        ("a.csv", '\nprompt,answer\n\n"Café, or tea?",007\n,\nb,NA\n\n\n'),
        ("a.csv", "Tickets, March\n\n" + CLEAN),
        ("a.csv", "Tickets,\n" + CLEAN),
        ("a.csv", "Tickets, March, 2024\n" + CLEAN),
        ("a.csv", CLEAN.replace("prompt,answer", "Prompt ,ANSWER")),
        ("a.csv", 'prompt, answer\n"Café, or tea?", 007\nb, NA\n'),
        ("a.csv", ',prompt,answer,\n0,"Café, or tea?",007,\n1,b,NA,\n'),
        ("a.tsv", "prompt\tanswer\nCafé, or tea?\t007\nb\tNA\n"),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)).replace("prompt", "Prompt")),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, content):
    assert read(name, content).rows == ROWS


def test_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet")
    assert read("a.parquet").rows == ROWS


def test_a_workbook_is_searched_for_its_sheet_and_header():
    data = [["Tickets"], [], [None, "Prompt", "Answer"], *([None, *row.values()] for row in ROWS)]
    workbook(notes=[["Read me"]], data=data).save("a.xlsx")
    assert (read("a.xlsx").rows, read("a.xlsx").place(0)) == (ROWS, "a.xlsx, row 4")


def test_a_workbooks_cells_read_as_they_were_typed():
    book = workbook(data=[["prompt", "answer"], *(["q", value] for value in (7, 0.5, 3, 0.1 + 0.2, date(2020, 1, 2)))])
    book["data"]["B2"].number_format, book["data"]["B3"].number_format = "000", "0%"
    book.save("a.xlsx")
    assert [row["answer"] for row in read("a.xlsx").rows] == ["007", "50%", "3", "0.3", "2020-01-02"]


def test_two_sheets_that_both_fit_need_a_choice():
    workbook(one=[["prompt"], ["1"]], two=[["prompt"], ["2"]]).save("a.xlsx")
    with pytest.raises(UserError, match="any of the sheets"):
        read("a.xlsx")
    assert read("a.xlsx", sheet="two").rows == [{"prompt": "2"}]


def test_a_json_number_prints_as_it_was_typed():
    assert tables.as_text(read("a.jsonl", '{"answer": 1.50}').rows[0]["answer"]) == "1.50"


def test_a_rows_place_is_its_line_in_the_file():
    assert read("a.csv", 'prompt\n"two\nlines"\n\nlast\n').place(1) == "a.csv, line 5"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv", "prompt,answer\na,b\nOne, two,c\n", "line 3: has more cells than the header"),
        ("a.csv", 'prompt,answer\n"open,b\nc,d\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": }\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "\\ud83d\\ude00"}\n{"prompt": "a\\ud83d"}', "line 2: .* half a character"),
        ("a.tsv", 'prompt\tanswer\n"open\ta\nq\tb\nsize 5"\tc\n', "line 2: .* the rows up to line 4"),
        ("a.json", '["a"]', "row 1: expected named fields"),
        ("a.xlsx", CLEAN, "not a readable XLSX"),
        ("a.parquet", CLEAN, "not a readable Parquet"),
        ("a.xls", CLEAN, "cannot read '.xls' files"),
    ],
)
def test_a_file_that_cannot_be_trusted_gets_a_message(name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


cells = st.text('ab0 ,;\t|"\né', min_size=1, max_size=8).filter(str.strip)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("prompt", "answer"), *rows])
    assert [tuple(row.values()) for row in read(path).rows] == rows
