"""Rows of numbers, parsed a block at a time by NumPy, each traceable to its line."""

import csv
import re
import warnings
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .faults import FETCH_AGAIN, Fault, quote
from .limits import check_entries
from .text import Text, uncomment

INTEGER, NATURAL, REAL, IGNORED = "i8", "u8", "f8", "U1"
_EXACT = 2**53  # below this, a float64 holds every whole number
_FORTRAN_EXPONENT = re.compile(r"(?<=[0-9.])[dD](?=[-+]?[0-9])")


@dataclass(frozen=True)
class Table:
    columns: list[np.ndarray]
    lines: list[Sequence[int]]
    """The line of each row, block by block."""

    def __len__(self) -> int:
        return len(self.columns[0])

    def line(self, row: int) -> int:
        for block in self.lines:
            if row < len(block):
                return int(block[row])
            row -= len(block)
        raise IndexError(row)


def split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return [field.strip('"') for field in line.split()]
    return [field.strip() for field in next(csv.reader([line.strip("\n")], delimiter=delimiter, skipinitialspace=True))]


def read_table(text: Text, kinds: Sequence[str], delimiter: str | None = None, count: int | None = None) -> Table:
    """The rest of the file, which must have `count` rows if that is given."""
    blocks, lines, total = [parse([], kinds, delimiter, [])], [], 0
    for first, rows in text.blocks():
        numbers: Sequence[int] = range(first, first + len(rows))
        if (block := _attempt(rows, kinds, delimiter)) is None:
            rows = [uncomment(row) for row in rows]
            kept = [at for at, row in enumerate(rows) if row.strip().strip(',;" \t')]
            rows, numbers = [rows[at] for at in kept], array("q", (first + at for at in kept))
            block = parse(rows, kinds, delimiter, numbers)
        if count is not None and total + len(rows) > count:
            raise Fault(
                f"there are more entries than the {count:,} that the header declares",
                "Correct the header, or delete the surplus.",
                numbers[count - total],
            )
        total += len(rows)
        check_entries(total, text.number)
        blocks.append(block)
        lines.append(numbers)
    if count is not None and total < count:
        raise Fault(f"the file is truncated: it ends after {total:,} of {count:,} entries", FETCH_AGAIN, text.number)
    return Table([np.concatenate(parts) for parts in zip(*blocks, strict=True)], lines)


def parse(rows: list[str], kinds: Sequence[str], delimiter: str | None, lines: Sequence[int]) -> list[np.ndarray]:
    """One array for each of `kinds`. No row may be blank."""
    if (columns := _attempt(rows, kinds, delimiter)) is not None:
        return columns
    rows = [_FORTRAN_EXPONENT.sub("e", row).replace("\N{MINUS SIGN}", "-") for row in rows]
    if (columns := _attempt(rows, kinds, delimiter) or _attempt_as_reals(rows, kinds, delimiter)) is not None:
        return columns
    if len(rows) == 1:
        raise _explain(rows[0], kinds, delimiter, lines[0])
    half = len(rows) // 2
    halves = parse(rows[:half], kinds, delimiter, lines[:half]), parse(rows[half:], kinds, delimiter, lines[half:])
    return [np.concatenate(parts) for parts in zip(*halves, strict=True)]


def _attempt(rows: list[str], kinds: Sequence[str], delimiter: str | None) -> list[np.ndarray] | None:
    if not rows:
        return [np.empty(0, kind) for kind in kinds]
    if IGNORED in kinds and any(uncomment(row) != row for row in rows):
        return None
    try:
        with warnings.catch_warnings():
            # Older NumPy only warns as it cuts 1.5 down to an integer.
            warnings.simplefilter("error")
            records = np.loadtxt(
                rows, [("", kind) for kind in kinds], comments=None, delimiter=delimiter, quotechar='"', ndmin=1
            )
    except (ValueError, Warning):
        return None
    columns = [records[name] for name in records.dtype.names or ()]
    if len(records) != len(rows):
        return None
    infinite = sum(np.isinf(column) for column in columns if column.dtype == REAL)
    overflows = any(rows[at].lower().count("inf") < np.take(infinite, at) for at in np.flatnonzero(infinite))
    return None if overflows else columns


def _attempt_as_reals(rows: list[str], kinds: Sequence[str], delimiter: str | None) -> list[np.ndarray] | None:
    """`numpy.savetxt` and spreadsheets write the index 3 as 3.0 or 3e+00."""
    columns = _attempt(rows, [REAL if kind == INTEGER else kind for kind in kinds], delimiter)
    if columns is None:
        return None
    for column, kind in zip(columns, kinds, strict=True):
        if kind == INTEGER and not np.all((np.abs(column) < _EXACT) & (column == np.floor(column))):
            return None
    return [column.astype(kind) for column, kind in zip(columns, kinds, strict=True)]


def _explain(row: str, kinds: Sequence[str], delimiter: str | None, line: int) -> Fault:
    fields = split(row, delimiter)
    if len(fields) != len(kinds):
        return Fault(
            f"{quote(row)} has {len(fields)} fields where {len(kinds)} are expected",
            "Give every row the same fields, with no comma inside a number; if the file is truncated, fetch it again.",
            line,
        )
    for field, kind in zip(fields, kinds, strict=True):
        if kind == IGNORED or _attempt([field], [kind], None) or _attempt_as_reals([field], [kind], None):
            continue
        if not field:
            return Fault(f"{quote(row)} has an empty field", "Fill it in, or delete the row.", line)
        if re.fullmatch(r"[-+]?[0-9.]*,[0-9.,eE+-]+", field):
            return Fault(
                f"the comma in {quote(field)} may mark decimals or thousands",
                "Write numbers with a decimal point and no grouping.",
                line,
            )
        wanted = "a number in the range of float64" if kind == REAL else "a whole number that fits 64 bits"
        return Fault(f"{quote(field)} is not {wanted}", "Correct it, or comment the line out with #.", line)
    return Fault(f"{quote(row)} is not a row of numbers", "Check its quotes and separators.", line)
