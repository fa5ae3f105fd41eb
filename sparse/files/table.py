"""Rows of numbers, parsed a block at a time by NumPy, each traceable to its line."""

import csv
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .faults import FETCH_AGAIN, Fault, check_entries, quote
from .text import Text, uncomment

INTEGER, NATURAL, REAL, LABEL, IGNORED = "i8", "u8", "f8", "O", "U1"
_EXACT = 2**53  # below this, a float64 holds every whole number
_FORTRAN_EXPONENT = re.compile(r"(?<=[0-9.])[dD](?=[-+]?[0-9])")


class Table(NamedTuple):
    columns: list[np.ndarray]
    lines: np.ndarray


def split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return [field.strip('"') for field in re.findall(r'"[^"]*"|\S+', line)]
    return [field.strip() for field in next(csv.reader([line.strip("\n")], delimiter=delimiter, skipinitialspace=True))]


def read_table(text: Text, kinds: Sequence[str], delimiter: str | None = None, count: int | None = None) -> Table:
    """The rest of the file, which must have `count` rows if that is given."""
    blocks, total = [[np.empty(0, kind) for kind in (*kinds, np.uint32)]], 0
    for first, rows in text.blocks():
        lines = np.arange(first, first + len(rows), dtype=np.uint32)
        if (block := _attempt(rows, kinds, delimiter)) is None:
            rows = list(map(uncomment, rows))
            kept = [at for at, row in enumerate(rows) if row.strip().strip(',;" \t')]
            block = parse([rows[at] for at in kept], kinds, delimiter, lines := lines[kept])
        if count is not None and total + len(lines) > count:
            cause = f"there are more entries than the {count:,} that the header declares"
            raise Fault(cause, "Correct the header, or delete the surplus.", lines[count - total])
        check_entries(total := total + len(lines), text.number)
        blocks.append([*block, lines])
    if count is not None and total < count:
        raise Fault(f"the file is truncated: it ends after {total:,} of {count:,} entries", FETCH_AGAIN, text.number)
    *columns, numbers = map(np.concatenate, zip(*blocks, strict=True))
    return Table(columns, numbers)


def parse(rows: list[str], kinds: Sequence[str], delimiter: str | None, lines: np.ndarray) -> list[np.ndarray]:
    """One array for each of `kinds`. No row may be blank."""
    if (columns := _attempt(rows, kinds, delimiter)) is not None:
        return columns
    if LABEL not in kinds:
        rows = [_FORTRAN_EXPONENT.sub("e", row).replace("\N{MINUS SIGN}", "-") for row in rows]
    if (columns := _attempt(rows, kinds, delimiter) or _attempt_as_reals(rows, kinds, delimiter)) is not None:
        return columns
    if not (half := len(rows) // 2):
        raise _explain(rows[0], kinds, delimiter, lines[0])
    halves = parse(rows[:half], kinds, delimiter, lines[:half]), parse(rows[half:], kinds, delimiter, lines[half:])
    return [np.concatenate(parts) for parts in zip(*halves, strict=True)]


def _attempt(rows: list[str], kinds: Sequence[str], delimiter: str | None) -> list[np.ndarray] | None:
    if not rows:
        return [np.empty(0, kind) for kind in kinds]
    if {IGNORED, LABEL} & set(kinds) and any(uncomment(row) != row or not row.strip(',;" \t') for row in rows):
        return None
    try:
        with warnings.catch_warnings(action="error"):  # Older NumPy only warns as it cuts 1.5 down to an integer.
            dtype = [("", kind) for kind in kinds]
            records = np.loadtxt(rows, dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
    except (ValueError, Warning):
        return None
    columns = [records[name] for name in records.dtype.names or ()]
    infinite = sum(np.isinf(column) for column in columns if column.dtype == REAL)
    overflows = any(rows[at].lower().count("inf") < np.take(infinite, at) for at in np.flatnonzero(infinite))
    return None if overflows or len(records) != len(rows) else columns


def _attempt_as_reals(rows: list[str], kinds: Sequence[str], delimiter: str | None) -> list[np.ndarray] | None:
    """`numpy.savetxt` and spreadsheets write the index 3 as 3.0 or 3e+00."""
    columns = _attempt(rows, [REAL if kind == INTEGER else kind for kind in kinds], delimiter) or []
    pairs = list(zip(columns, kinds, strict=False))
    whole = all(np.all((np.abs(x) < _EXACT) & (x == np.floor(x))) for x, kind in pairs if kind == INTEGER)
    return [column.astype(kind) for column, kind in pairs] if pairs and whole else None


def _explain(row: str, kinds: Sequence[str], delimiter: str | None, line: int) -> Fault:
    if len(fields := split(row, delimiter)) != len(kinds):
        way_out = "Give every row the same fields, with no comma inside a number, or fetch it again if it is truncated."
        return Fault(f"{quote(row)} has {len(fields)} fields where {len(kinds)} are expected", way_out, line)
    for field, kind in zip(fields, kinds, strict=True):
        if kind in (IGNORED, LABEL) or _attempt([field], [kind], None) or _attempt_as_reals([field], [kind], None):
            continue
        if not field:
            return Fault(f"{quote(row)} has an empty field", "Fill it in, or delete the row.", line)
        if re.fullmatch(r"[-+]?[0-9.]*,[0-9.,eE+-]+", field):
            return Fault(f"the comma in {quote(field)} may mark decimals or thousands", "Write it as 1234.5.", line)
        wanted = "a number in the range of float64" if kind == REAL else "a whole number that fits 64 bits"
        return Fault(f"{quote(field)} is not {wanted}", "Correct it, or comment the line out with #.", line, kind)
    return Fault(f"{quote(row)} is not a row of numbers", "Check its quotes and separators.", line)
