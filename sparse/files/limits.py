"""The sizes past which a file is refused."""

from collections.abc import Sequence

from .faults import Fault

MAX_DIMENSION = 2**28
MAX_ENTRIES = 2**28
MAX_ORDER = 16
MAX_LINE = 2**20  # characters
MAX_UNPACKED = 2**33  # bytes of one array of a .npz file

SPLIT = "Correct the size if it is wrong, or split the matrix."


def check_shape(shape: Sequence[int], line: int | None = None) -> None:
    if len(shape) > MAX_ORDER:
        raise Fault(f"order {len(shape)} is past the limit of {MAX_ORDER}", "Merge some dimensions.", line)
    if min(shape) < 0:
        raise Fault(f"the size {min(shape)} is negative", "Correct it.", line)
    if max(shape) > MAX_DIMENSION:
        raise Fault(f"a dimension of {max(shape):,} is past the limit of {MAX_DIMENSION:,}", SPLIT, line)


def check_entries(count: int, line: int | None = None) -> None:
    if count > MAX_ENTRIES:
        raise Fault(f"{count:,} entries are past the limit of {MAX_ENTRIES:,}", SPLIT, line)


def check_unpacked(size: int, name: str) -> None:
    if size > MAX_UNPACKED:
        raise Fault(f"{name} unpacks to {size:,} bytes, past the limit of {MAX_UNPACKED:,}", SPLIT)
