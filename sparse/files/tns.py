"""FROSTT tensors: each line has the indices of an entry, from 1, and then its value."""

from .entries import Entries
from .faults import Fault, check_entries, check_shape, quote
from .keywords import Keywords
from .listing import check_first_row, place
from .table import INTEGER, LABEL, REAL, read_table
from .text import Text, sizes, words_of


def read(text: Text, keywords: Keywords) -> Entries:
    if not (line := text.content()):
        raise Fault("the file has no entries, so its order and size are unknown", "Check that it was written whole.")
    row, number, header, order = sizes(line), text.number, keywords.get("header"), len(words_of(line)) - 1
    shape, count = (row[:-1], row[-1]) if header and row else ([], None)
    if extended := len(row) in (1, 2) and header is not False:  # the order, perhaps a count, and a line of sizes
        order, count, shape = row[0], [*row, None][1], sizes(text.content())
    if order < 2 or len(shape) != (order if header or extended else 0):
        cause = f"{quote(line)} is not {'a header with sizes' if header else 'an entry, or an order above its sizes'}"
        raise Fault(cause, "Write two or more indices and a value on each line, and leave out header=.", number)
    check_shape(shape or [1] * order, number)
    check_entries(count or 0, number)
    text.rewind(text.number if shape else number - 1)
    table = read_table(text, [LABEL if keywords.get("renumber") else INTEGER] * order + [REAL], count=count)
    check_first_row(table, row if header is None and not shape else [])
    return place(table, {"base": 1} | keywords, tuple(shape))
