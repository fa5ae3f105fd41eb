"""The Deep Learning Matrix Collection: a line of sizes, a line of row pointers and a line of columns."""

import numpy as np

from .entries import Entries, from_zero, run_lengths
from .faults import FETCH_AGAIN, Fault
from .limits import check_entries, check_shape
from .table import INTEGER, parse
from .text import Text


def read(text: Text) -> Entries:
    height, width, count = text.size_line("rows", "columns", "entries")
    check_shape((height, width), text.number)
    check_entries(count, text.number)
    lengths = run_lengths(_read_line(text, height + 1, "row pointers"), count, 0, lambda _: text.number)
    columns = from_zero(_read_line(text, count, "columns"), width, 0, lambda _: text.number, "column")
    if text.content():
        raise Fault("there is data after the columns", "Delete it: a .smtx file holds only a pattern.", text.number)
    return Entries((height, width), (np.repeat(np.arange(height, dtype=np.int32), lengths), columns), np.ones(count))


def _read_line(text: Text, count: int, name: str) -> np.ndarray:
    parts, found = [np.empty(0, INTEGER)], 0
    for words in text.words():
        found += len(words)
        if found > count:
            raise Fault(f"there are more than the {count:,} {name} declared", "Correct the sizes.", text.number)
        parts += parse(words, [INTEGER], None, [text.number] * len(words))
    if found < count:
        raise Fault(f"the line is truncated: it ends after {found:,} of {count:,} {name}", FETCH_AGAIN, text.number)
    return np.concatenate(parts)
