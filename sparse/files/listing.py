"""What edge lists and .tns files share: nothing need declare their size, or the number that indices start from."""

import math
from dataclasses import dataclass

import numpy as np

from .entries import Entries, LineOf, first, from_zero
from .faults import FETCH_AGAIN, Fault
from .limits import MAX_DIMENSION, check_entries, check_shape


@dataclass(frozen=True)
class Listing:
    indices: list[np.ndarray]
    values: np.ndarray
    line_of: LineOf


@dataclass(frozen=True)
class Declared:
    shape: tuple[int, ...]
    count: int | None
    line: int

    def __post_init__(self) -> None:
        check_shape(self.shape, self.line)
        check_entries(self.count or 0, self.line)


def place(listing: Listing, base: int, declared: Declared | None) -> Entries:
    for indices in listing.indices:
        if (at := first(indices < base)) is not None:
            way_out = "Pass base=0 if the file counts from 0." if indices[at] == 0 else "Number them from 0 or 1."
            raise Fault(f"index {indices[at]} is below {base}, where indices start", way_out, listing.line_of(at))
        if (at := first(indices >= MAX_DIMENSION + base)) is not None:
            raise Fault(
                f"index {indices[at]} needs a dimension past the limit of {MAX_DIMENSION:,}",
                "Renumber the indices without gaps.",
                listing.line_of(at),
            )
    if declared and declared.count not in (None, len(listing.values)):
        raise Fault(
            f"the header declares {declared.count:,} entries and the file has {len(listing.values):,}",
            f"Correct the header, unless the file is truncated. {FETCH_AGAIN}",
            declared.line,
        )
    shape = declared.shape if declared else tuple(int(indices.max()) + 1 - base for indices in listing.indices)
    axes = zip(listing.indices, shape, strict=True)
    return Entries(
        shape, tuple(from_zero(indices, size, base, listing.line_of) for indices, size in axes), listing.values
    )


def check_first_row(listing: Listing, row: list[int] | None, line: int) -> None:
    """Refuses a first row of whole numbers that describes the rows below it as a size header would."""
    rest = len(listing.values) - 1
    if row is None or not rest:
        return
    largest = [int(indices[1:].max()) for indices in listing.indices]
    bounds = all(size >= index for size, index in zip(row, largest, strict=False))
    if len(row) == 2:
        could_be_sizes = row[0] >= max(largest) and (row[1] in (rest, row[0]) or row[1] > max(row[0], rest))
    else:
        # A count that is too high, on a square size, is how a truncated file with a header looks.
        cut = len(set(row[:-1])) == 1 and max(rest, np.abs(listing.values[1:]).max()) < row[-1] <= math.prod(row[:-1])
        could_be_sizes = bounds and (row[-1] == rest or cut)
    if could_be_sizes:
        raise Fault(
            f"'{' '.join(map(str, row))}' could be a size header or an entry",
            "Pass header=True if it gives the sizes, or header=False if it is an entry.",
            line,
        )
