"""One reader for each file format."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from datetime import datetime, time
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any, Self

from keel.errors import UserError, describe, suggest
from keel.tables.grid import HEADER_WITHIN, filled, find_header, tabulate
from keel.tables.table import Table


def delimited(path: Path, expected: Collection[str]) -> Table:
    """CSV or TSV. The separator is the one under which the header is recognised."""
    text = path.read_text("utf-8-sig")
    csv.field_size_limit(2**31 - 1)
    declared = re.match(r"sep=(.)\n", text)
    separators = declared[1] if declared else "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    text = text[declared.end() - 1 :] if declared else text
    start = text[:200_000]

    def header_under(separator: str) -> tuple[int, int, int, str, list[str]]:
        top = list(islice(csv.reader(StringIO(start), delimiter=separator), HEADER_WITHIN)) or [[]]
        index, found = find_header(top, expected)
        return found, filled(top[index]), index, separator, top[index]

    _, _, index, separator, header = max(map(header_under, separators), key=lambda choice: choice[:2])
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])

    def rows() -> Iterator[tuple[int, list[str]]]:
        reader, line = csv.reader(StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True), 1
        try:
            for cells in reader:
                if reader.line_num > line and path.suffix.lower() == ".tsv":
                    # Many writers of TSV never quote, so these may be whole rows that hold quotation marks.
                    pieces = separator.join(cells).split("\n")
                    if len(header) > 1 and all(piece.count(separator) == len(header) - 1 for piece in pieces):
                        raise csv.Error(f"it would take in the rows up to line {reader.line_num}")
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line}: a quoted cell is not closed properly ({error}). "
                'Wrap the whole cell in quotes and double those inside it: "She said ""no"" twice".'
            ) from None

    return tabulate(str(path), islice(rows(), index, None), "line")


def workbook(path: Path, expected: Collection[str], sheet: str | None) -> Table:
    """The named sheet of an XLSX file, or the one whose header fits best."""
    from openpyxl import load_workbook

    try:
        with path.open("rb") as file:
            grids = {}
            for page in load_workbook(file, read_only=True, data_only=True).worksheets:
                page.reset_dimensions()  # some writers record a wrong size
                grids[page.title] = [[_shown(cell) for cell in row] for row in page.iter_rows()]
    except Exception as error:
        raise UserError(f"{path} is not a readable XLSX file ({describe(error)}). Save it again.") from None
    if sheet is not None and sheet not in grids:
        raise UserError(f"{path} has no sheet '{sheet}'. {suggest(sheet, grids)}")
    headers = {
        name: find_header(grid[:HEADER_WITHIN], expected)
        for name, grid in grids.items()
        if sheet in (None, name) and any(map(filled, grid))
    }
    best = [name for name, (_, found) in headers.items() if found == max(found for _, found in headers.values())]
    if len(best) > 1:
        raise UserError(f"{path}: any of the sheets {best} could be the data. Say {{name: FILE, sheet: {best[0]}}}.")
    rows = list(enumerate(grids[best[0]], 1))[headers[best[0]][0] :] if best else []
    return tabulate(str(path), rows, "row")


def _shown(cell: Any) -> str:
    """A cell as text, as it was typed: 7 under the format 000 is `007`, and 0.5 as a percentage is `50%`."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    if isinstance(value, int | float):
        if cell.number_format.endswith("%"):
            return f"{value * 100:.15g}%"
        return f"{value:.15g}".zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if value is None else str(value)


class Number(float):
    """A JSON number that prints as it was typed, so that `1.50` does not become `1.5`."""

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    text: str

    def __str__(self) -> str:
        return self.text


def json_rows(path: Path) -> Table:
    """A list of objects, an object that holds one such list, or objects one after another (JSON Lines)."""
    text = path.read_text("utf-8-sig")
    decoder, gap = json.JSONDecoder(parse_float=Number), re.compile(r"\s*")
    escapes = re.compile(r"\\u[dD]")
    values, at, line, counted = [], 0, 1, 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
            if escapes.search(text, counted, at):
                json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            near = ascii(error.object[max(error.start - 20, 0) : error.end])
            raise UserError(f"{path}, line {line}: {near} ends in half a character. Complete or remove it.") from None
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}: not valid JSON at column {error.colno}: {error.msg}."
            ) from None
        values.append((line, value))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and path.suffix.lower() == ".json":
        lists = [item for item in whole.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        whole = lists[0] if len(lists) == 1 and "role" not in lists[0][0] else None
    return Table.of(str(path), enumerate(whole, 1)) if isinstance(whole, list) else Table.of(str(path), values, "line")


def parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        return Table.of(str(path), enumerate(pyarrow.parquet.read_table(path).to_pylist(), 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}).") from None
