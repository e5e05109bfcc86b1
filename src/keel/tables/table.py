"""Rows that remember where they came from."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from keel.errors import UserError, suggest


def fold(name: str) -> str:
    """A column name without the differences that people do not mean: case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", name).casefold()


def as_text(value: Any) -> str:
    """A cell as the text that a person would have typed for it."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


@dataclass(frozen=True)
class Table:
    source: str
    columns: list[str]
    rows: list[dict[str, Any]]
    numbers: list[int]
    unit: str = "row"
    """What `numbers` count: lines of a text file, or rows."""

    def __post_init__(self) -> None:
        if not self.rows:
            raise UserError(f"{self.source} has no rows of data.")

    @classmethod
    def of(cls, source: str, records: Iterable[tuple[int, Any]], unit: str = "row") -> Self:
        """From numbered mappings. A key that a record lacks reads as None."""
        numbers, rows, columns = [], [], dict[str, None]()
        for number, record in records:
            if not isinstance(record, Mapping):
                raise UserError(f"{source}, {unit} {number}: expected named fields, but got {str(record)[:40]!r}.")
            if not columns.keys() >= record.keys():
                columns |= dict.fromkeys(record)
            numbers.append(number)
            rows.append(record)
        full = [row if type(row) is dict and len(row) == len(columns) else columns | dict(row) for row in rows]
        return cls(source, list(columns), full, numbers, unit)

    def place(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.numbers[index]}"

    def require(self, column: str, key: str) -> None:
        """Refuse a missing column, naming the `key` that asks for it."""
        if column not in self.columns:
            listed = ", ".join(map(repr, self.columns[:30]))
            near = suggest(column, self.columns)
            hint = f" {near}" if near.startswith("Did") else ""
            raise UserError(f"{self.source} has no column '{column}', which {key} needs. It has {listed}.{hint}")

    def spelled(self, names: Collection[str]) -> Self:
        """With each column that differs from one of `names` only in case or spacing renamed to it."""
        renamed = {}
        for name in names:
            alike = [column for column in self.columns if fold(str(column)) == fold(name)]
            if name not in alike and len(alike) > 1:
                raise UserError(f"{self.source}: '{name}' could be any of the columns {alike}. Rename all but one.")
            if name not in alike and alike and alike[0] not in names:
                renamed[alike[0]] = name
        if not renamed:
            return self
        rows = [{renamed.get(key, key): value for key, value in row.items()} for row in self.rows]
        return replace(self, columns=[renamed.get(column, column) for column in self.columns], rows=rows)

    def keeping(self, indices: list[int]) -> Self:
        return replace(self, rows=[self.rows[i] for i in indices], numbers=[self.numbers[i] for i in indices])
