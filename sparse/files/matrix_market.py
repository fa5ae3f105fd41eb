"""Matrix Market: coordinate or array, with every field and symmetry.

`scipy.io.mmread` does not serve: it reads "1,5" and "1D3" as 1, drops surplus fields, and can crash on a cut file.
"""

import re
from dataclasses import dataclass

import numpy as np

from .entries import SYMMETRIES, Entries, check_square, complex_values, from_zero, mirror
from .faults import Fault, quote
from .limits import check_entries, check_shape
from .table import INTEGER, NATURAL, REAL, read_table
from .text import Text

BANNER = re.compile(r"\s*%+\s*MatrixMarket\s+(?=matrix|vector)|\s*%%MatrixMarket", re.IGNORECASE)
_FIELDS = {
    "real": [REAL],
    "double": [REAL],
    "integer": [INTEGER],
    "unsigned-integer": [NATURAL],
    "complex": [REAL, REAL],
    "pattern": [],
}
_EXAMPLE = "Start the file with a line such as '%%MatrixMarket matrix coordinate real general'."


@dataclass(frozen=True)
class Banner:
    axes: tuple[str, ...]
    dense: bool
    kinds: list[str]
    """Of the fields that make up a value."""
    symmetry: str


def read(text: Text) -> Entries:
    banner = _read_banner(text)
    sizes = text.size_line(*banner.axes, *([] if banner.dense else ["entries"]))
    shape = (sizes[0], sizes[1] if len(banner.axes) == 2 else 1)
    check_shape(shape, text.number)
    check_square(shape, banner.symmetry, text.number)
    return _read_array(text, banner, shape) if banner.dense else _read_coordinates(text, banner, shape, sizes[-1])


def _read_banner(text: Text) -> Banner:
    while (line := text.line()) and not BANNER.match(line) and line.strip()[:1] in ("", "%", "#"):
        pass
    if not (match := BANNER.match(line)):
        raise Fault("the Matrix Market banner is missing", _EXAMPLE, 1)
    words = line[match.end() :].lower().split()
    if len(words) != 4:
        raise Fault(f"the banner {quote(line)} does not have five words", _EXAMPLE, text.number)
    choices = ("matrix", "vector"), ("coordinate", "array"), tuple(_FIELDS), SYMMETRIES
    for word, known in zip(words, choices, strict=True):
        if word not in known:
            raise Fault(f"the banner has the word {quote(word)}", f"Use one of {', '.join(known)}.", text.number)
    kind, layout, field, symmetry = words
    if (layout, field) == ("array", "pattern") or (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
        raise Fault(f"a {symmetry} {layout} file cannot have the field {field}", "Correct the banner.", text.number)
    return Banner(("rows", "columns") if kind == "matrix" else ("length",), layout == "array", _FIELDS[field], symmetry)


def _read_coordinates(text: Text, banner: Banner, shape: tuple[int, int], count: int) -> Entries:
    check_entries(count, text.number)
    order = len(banner.axes)
    table = read_table(text, [INTEGER] * order + banner.kinds, count=count)
    rows = from_zero(table.columns[0], shape[0], 1, table.line, "row")
    columns = from_zero(table.columns[1], shape[1], 1, table.line, "column") if order == 2 else np.zeros_like(rows)
    return mirror(Entries(shape, (rows, columns), _values(table.columns[order:], count)), banner.symmetry, table.line)


def _read_array(text: Text, banner: Banner, shape: tuple[int, int]) -> Entries:
    check_entries(shape[0] * shape[1], text.number)
    general, skip = banner.symmetry == "general", int(banner.symmetry == "skew-symmetric")
    count = shape[0] * shape[1] if general else shape[0] * (shape[0] + 1 - 2 * skip) // 2
    table = read_table(text, banner.kinds, count=count)
    values = _values(table.columns, count)
    kept = np.flatnonzero(values)
    if general:
        columns, rows = np.divmod(kept, max(shape[0], 1))
    else:
        columns, rows = (indices[kept] for indices in np.triu_indices(shape[0], skip))
    entries = Entries(shape, (rows.astype(np.int32), columns.astype(np.int32)), values[kept])
    return mirror(entries, banner.symmetry, lambda at: table.line(kept[at]))


def _values(parts: list[np.ndarray], count: int) -> np.ndarray:
    if not parts:
        return np.ones(count)
    return parts[0] if len(parts) == 1 else complex_values(*parts)
