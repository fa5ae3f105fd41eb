"""What edge lists and .tns files share: nothing need declare their size, or the number that indices start from."""

import math
from decimal import Decimal

import numpy as np

from .entries import Entries, first
from .faults import MAX_DIMENSION, Fault
from .keywords import Keywords
from .table import Table
from .text import NUMBER


def place(table: Table, keywords: Keywords, declared: tuple[int, ...], least: int = 0) -> Entries:
    """The table has a column for each index, and then the values. Sizes that nothing gives are at least `least`."""
    (*axes, values), base, shape = table.columns, keywords["base"], keywords.get("shape", "")
    if keywords.get("renumber"):
        axes = np.split(_renumber(np.concatenate(axes)), len(axes)) if shape == "square" else list(map(_renumber, axes))
        base, declared, least = 0, (), 0
    if len(sizes := declared if isinstance(shape, str) else shape) not in (0, len(axes)):
        raise Fault(f"an entry has {len(axes)} indices", "Give shape= a size for each.")
    for indices, size in zip(axes, sizes or [MAX_DIMENSION] * len(axes), strict=True):
        if (at := first(indices < base)) is not None:
            way_out = "Pass base=0 if the file counts from 0." if indices[at] == 0 else "Pass renumber=True."
            raise Fault(f"index {indices[at]} is below {base}, where indices start", way_out, table.lines[at])
        if (at := first(indices >= size + base)) is not None:
            cause = f"index {indices[at]} is past the {'size' if sizes else 'limit'} of {size:,}, counting from {base}"
            way_out = "Pass shape=(ROWS, COLUMNS) with room for it, or " if sizes else "Pass "
            raise Fault(cause, f"{way_out}renumber=True to close the gaps between the numbers.", table.lines[at])
    sizes = sizes or [max(int(indices.max(initial=-1)) + 1 - base, least) for indices in axes]
    coords = tuple((indices - base).astype(np.int32) for indices in axes)
    return Entries((max(sizes),) * len(axes) if shape == "square" else tuple(sizes), coords, values)


def _renumber(labels: np.ndarray) -> np.ndarray:
    """Each label's rank: as a number if all are whole, and else as text."""
    keys = {label: label.strip().strip('"') for label in set(labels)}
    if "" in keys.values():
        raise Fault("a node has an empty name", "Fill it in, or delete its row.")
    if all(NUMBER.fullmatch(key) and float(key).is_integer() for key in keys.values()):
        keys = {label: Decimal(key) for label, key in keys.items()}
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys.values())))}
    return np.fromiter(map({label: ranks[key] for label, key in keys.items()}.get, labels), np.int64, len(labels))


def check_first_row(table: Table, row: list[int]) -> None:
    """Refuses a first row of whole numbers that describes the rows below it as a size header would."""
    (*axes, values), rest = table.columns, len(table.lines) - 1
    if not rest or len(row) - len(axes) not in (0, 1):
        return
    # Where nodes are renumbered, they are labels, and only the sizes' count of entries can tell.
    largest = [0 if indices.dtype == object else int(indices[1:].max()) for indices in axes]
    # A count that is too high, on a square size, is how a truncated file with a header looks.
    if len(row) == 2:
        cut = row[1] == row[0] or row[1] > max(row[0], rest)
        could_be_sizes = row[0] >= max(*largest, 1) and (row[1] == rest or (cut and axes[0].dtype != object))
    else:
        cut = len(set(row[:-1])) == 1 and max(rest, np.abs(values[1:]).max()) < row[-1] <= math.prod(row[:-1])
        could_be_sizes = all(np.greater_equal(row[:-1], largest)) and (row[-1] == rest or cut)
    if could_be_sizes:
        way_out = "Pass header=True if it gives the sizes, or header=False if it is an entry."
        raise Fault(f"'{' '.join(map(str, row))}' could be a size header or an entry", way_out, table.lines[0])
