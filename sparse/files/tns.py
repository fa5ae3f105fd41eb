"""FROSTT tensors: each line has the indices of an entry, from 1, and then its value."""

from .entries import Entries
from .faults import Fault, quote
from .limits import check_shape
from .listing import Declared, Listing, check_first_row, place
from .table import INTEGER, REAL, read_table
from .text import Text, sizes, uncomment


def read(text: Text, header: bool | None, base: int | None) -> Entries:
    line = text.content()
    if not line:
        raise Fault("the file has no entries, so its order and size are unknown", "Check that it was written whole.")
    row, number, declared = sizes(line), text.number, None
    order = len(uncomment(line).split()) - 1
    if row and len(row) <= 2 and header is not False:
        declared = _read_extended_header(text, row)
    elif order < 2:
        raise Fault(f"{quote(line)} is not two or more indices and a value", "Separate them with spaces.", number)
    elif header:
        if row is None:
            raise Fault(f"{quote(line)} is not the sizes and a count of entries", "Leave header=True out.", number)
        declared = Declared(tuple(row[:-1]), row[-1], number)
    else:
        check_shape([1] * order, number)
        text.unread(line)
    order = len(declared.shape) if declared else order
    table = read_table(text, [INTEGER] * order + [REAL], count=declared.count if declared else None)
    listing = Listing(table.columns[:-1], table.columns[-1], table.line)
    if header is None and not declared:
        check_first_row(listing, row, number)
    return place(listing, 1 if base is None else base, declared)


def _read_extended_header(text: Text, row: list[int]) -> Declared:
    """The order, perhaps with a count of entries, and then a line of sizes."""
    number = text.number
    shape = sizes(text.content())
    if shape is None or len(shape) != row[0] or len(shape) < 2:
        raise Fault(
            "the line is neither an entry nor an order followed by that many sizes",
            "Write two or more indices and a value on each line.",
            number,
        )
    return Declared(tuple(shape), row[1] if len(row) == 2 else None, number)
