"""The Deep Learning Matrix Collection: a line of sizes, a line of row pointers and a line of columns."""

import numpy as np

from .entries import Entries, from_zero, run_lengths
from .faults import FETCH_AGAIN, MAX_LINE, Fault, check_entries, check_shape
from .table import INTEGER, parse
from .text import Text


def read(text: Text) -> Entries:
    def numbers(due: int, name: str) -> np.ndarray:
        if (found := len(words := text.line(MAX_LINE + 12 * due).split())) != due:
            raise Fault(
                f"the line is truncated or too long, with {found:,} of {due:,} {name}", FETCH_AGAIN, text.number
            )
        return parse(words, [INTEGER], None, np.broadcast_to(text.number, due))[0]

    height, width, count = text.size_line("rows", "columns", "entries")
    check_shape((height, width), text.number)
    check_entries(count, text.number)
    lengths = run_lengths(numbers(height + 1, "pointers"), count, 0, text.number)
    columns = from_zero(numbers(count, "columns"), width, 0, np.broadcast_to(text.number, count), "column")
    if text.content():
        raise Fault("there is data after the columns", "Delete it: a .smtx file holds only a pattern.", text.number)
    return Entries((height, width), (np.repeat(np.arange(height, dtype=np.int32), lengths), columns), np.ones(count))
