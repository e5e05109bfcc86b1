"""Reading users' files as they are really saved. Values stay as typed: `007` is not 7, and `NA` is not missing."""

from collections.abc import Collection
from pathlib import Path

from keel.errors import UserError
from keel.tables import formats
from keel.tables.table import Table, as_text

__all__ = ["SUFFIXES", "Table", "as_text", "read"]

SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")


def read(path: Path, expected: Collection[str] = (), sheet: str | None = None) -> Table:
    """Read a file by its suffix.

    `expected` lists names that the header may hold. They locate the header and the sheet, and a column that differs
    from one only in case or spacing takes its spelling.
    """
    suffix = path.suffix.lower()
    if not path.is_file():
        raise UserError(f"{path} does not exist. Check the name; a recipe's paths are relative to the recipe.")
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: cannot read '{suffix}' files. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".xlsx":
            table = formats.workbook(path, expected, sheet)
        elif suffix == ".parquet":
            table = formats.parquet(path)
        elif suffix in (".csv", ".tsv"):
            table = formats.delimited(path, expected)
        else:
            table = formats.json_rows(path)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}.") from None
    return table.spelled(expected)
