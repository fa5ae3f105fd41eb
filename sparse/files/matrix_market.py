"""Matrix Market. `scipy.io.mmread` reads "1,5" and "1D3" as 1, drops surplus fields, and can crash on a cut file."""

import re

import numpy as np

from .entries import Entries, from_zero, mirror
from .faults import Fault, check_entries, check_shape, quote
from .table import INTEGER, NATURAL, REAL, read_table
from .text import Text

BANNER = re.compile(r"\s*%+\s*MatrixMarket\s+(?=matrix|vector)|\s*%%MatrixMarket", re.IGNORECASE)
_FIELDS = {"real": [REAL], "double": [REAL], "complex": [REAL, REAL], "pattern": []}
_FIELDS |= {"integer": [INTEGER], "unsigned-integer": [NATURAL]}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


def read(text: Text) -> Entries:
    kind, layout, field, symmetry = _read_banner(text)
    axes, dense = ["rows", "columns"] if kind == "matrix" else ["length"], layout == "array"
    sizes = text.size_line(*axes, *["entries"] * (not dense))
    height, width = shape = (sizes[0], sizes[1] if kind == "matrix" else 1)
    check_shape(shape, text.number, symmetry)
    check_entries(count := height * width if dense else sizes[-1], text.number)
    if dense and symmetry != "general":
        count = height * (height + 1 - 2 * (skip := int(symmetry == "skew-symmetric"))) // 2
    order = 0 if dense else len(axes)
    fields, lines = read_table(text, [INTEGER] * order + _FIELDS[field], count=count)
    values = np.ones(count) if field == "pattern" else fields[order]
    values = np.stack(fields[order:], 1).view(complex)[:, 0] if field == "complex" else values
    if dense:  # by columns: whole, or the lower triangle
        kept = np.flatnonzero(values)
        columns, rows = (
            np.divmod(kept, height) if symmetry == "general" else np.array(np.triu_indices(height, skip))[:, kept]
        )
        return mirror(
            Entries(shape, (rows.astype(np.int32), columns.astype(np.int32)), values[kept]), symmetry, lines[kept]
        )
    rows = from_zero(fields[0], height, 1, lines, "row")
    columns = from_zero(fields[1], width, 1, lines, "column") if order == 2 else np.zeros_like(rows)
    return mirror(Entries(shape, (rows, columns), values), symmetry, lines)


def _read_banner(text: Text) -> list[str]:
    while (line := text.line()) and not BANNER.match(line) and line.strip()[:1] in ("", "%", "#"):
        pass
    if len(words := line[match.end() :].lower().split() if (match := BANNER.match(line)) else []) != 4:
        cause = f"the banner {quote(line)} does not have five words" if match else "the Matrix Market banner is missing"
        raise Fault(cause, "Start with a line like '%%MatrixMarket matrix coordinate real general'.", text.number)
    for word, known in zip(words, [("matrix", "vector"), ("coordinate", "array"), _FIELDS, _SYMMETRIES], strict=True):
        if word not in known:
            raise Fault(f"the banner has the word {quote(word)}", f"Use one of {', '.join(known)}.", text.number)
    if words[1:3] == ["array", "pattern"] or words[2:] == ["unsigned-integer", "skew-symmetric"]:
        raise Fault(f"a file cannot be {' '.join(words[1:])}", "Correct the banner.", text.number)
    return words
