"""METIS and Chaco graphs: a line of sizes, and then a line for each vertex, which lists its neighbours from 1."""

import numpy as np

from .entries import Entries, from_zero
from .faults import Fault, check_entries, check_shape, quote
from .table import INTEGER, REAL, parse
from .text import Text, sizes

_WAY_OUT = "Download or write it again, or pass format='edges' if it is an edge list."


def could_start(text: Text) -> bool:
    """Edge lists are called .graph too. Their rows are alike, and their first number does not bound the others."""
    text.rewind()
    first, *rest = [sizes(text.content()) for _ in range(8)]
    alike = all(len(row) in (0, len(first)) for row in rest)
    return bool(first and any(rest)) and not (alike and any(not 0 < x <= first[0] for row in rest for x in row))


def read(text: Text) -> Entries:
    row = sizes(line := text.content())
    if not 2 <= len(row) <= 4 or (flags := f"{[*row, 0][2]:03}").strip("01") or len(flags) > 3:
        raise Fault(f"{quote(line)} is not METIS's 'vertices edges [fmt [ncon]]'", _WAY_OUT, text.number)
    size, count = row[0], 2 * row[1]
    check_shape([size], text.number)
    check_entries(count, text.number)
    # A vertex's own size and weights come first, and are no part of the matrix.
    skip, step = int(flags[0]) + int(flags[1]) * [*row[3:], 1][0], 1 + int(flags[2])
    vertex, found, parts = 0, 0, [(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))]
    for first, lines in text.blocks():
        kept = {at: line.split()[skip:] for at, line in enumerate(lines, first) if not line.lstrip().startswith("%")}
        degrees = [len(words) // step for words in kept.values()]
        rows = np.repeat(np.arange(vertex, vertex + len(kept), dtype=np.int32), degrees)
        numbers, words = np.repeat(list(kept), degrees), [word for words in kept.values() for word in words]
        vertex, found = vertex + len(kept), found + len(rows)
        if len(words) != step * len(rows) or found > count or rows.max(initial=-1) >= size:
            raise Fault(f"the lists of neighbours do not fit the METIS header {quote(line)}", _WAY_OUT)
        columns = from_zero(parse(words[::step], [INTEGER], None, numbers)[0], size, 1, numbers, "vertex")
        parts.append((rows, columns, parse(words[1::2], [REAL], None, numbers)[0] if step > 1 else np.ones(len(rows))))
    if found < count:
        raise Fault(f"the METIS file is truncated: it lists {found:,} of {count:,} neighbours", _WAY_OUT, text.number)
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    return Entries((size, size), (rows, columns), values)
