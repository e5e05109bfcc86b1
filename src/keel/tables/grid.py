"""From a grid of cells, as a spreadsheet holds it, to a table: finding the header and passing over the decoration."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from keel.errors import UserError
from keel.tables.table import Table, fold

HEADER_WITHIN = 30


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def find_header(top: Sequence[Sequence[str]], expected: Collection[str]) -> tuple[int, int]:
    """The header's index among the `top` rows, and how many expected names it holds.

    A header follows nothing, a blank row or a narrower one (a title), or else it holds two expected names. Of those
    rows it is the first with the most expected names, and with none the widest.
    """
    names, widths = {fold(name) for name in expected}, [filled(row) for row in top]
    ranked = [
        (found, 0 if found else widths[index], -index)
        for index, row in enumerate(top)
        if (found := len(names & {fold(cell) for cell in row})) > 1
        or widths[index] > (widths[index - 1] if index else 0)
    ]
    found, _, index = max(ranked, default=(0, 0, 0))
    return -index, found


def tabulate(source: str, rows: Iterable[tuple[int, Sequence[str]]], unit: str) -> Table:
    """A table from numbered rows, of which the first is the header."""
    rows = iter(rows)
    number, header = next(rows, (1, []))
    names = [cell.strip() for cell in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{source}, {unit} {number}: two columns are named '{repeated[0]}'. Rename one.")
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    names, records, numbers = names[:width], [], []
    for number, cells in rows:
        if cells == header or not "".join(cells).strip():
            continue
        if len(cells) > width and filled(cells[width:]):
            raise UserError(
                f"{source}, {unit} {number}: has more cells than the header's {width} ({', '.join(names)}). "
                "Put quotes around text that holds the separator, or name the extra column."
            )
        record = dict(zip(names, cells if len(cells) >= width else [*cells, *[""] * width], strict=False))
        record.pop("", None)  # an unnamed column, such as a data frame's index
        records.append(record)
        numbers.append(number)
    return Table(source, [name for name in names if name], records, numbers, unit)
