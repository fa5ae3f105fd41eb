"""What a reader raises, and the sizes past which it does. `load` adds the file's name and makes it a FormatError."""

from collections.abc import Sequence
from typing import Any

MAX_DIMENSION, MAX_ENTRIES, MAX_ORDER = 2**28, 2**28, 16
MAX_LINE, MAX_UNPACKED = 2**20, 2**33  # the characters of a line, and the bytes of an array in a .npz file
FETCH_AGAIN, SPLIT = "Download or write the file again.", "Correct the size if it is wrong, or split the matrix."


class Fault(Exception):
    def __init__(self, cause: str, way_out: str, line: Any = None, kind: str = "") -> None:
        """`way_out` spells keywords as name=value, for the command to reword. `kind` is what a field failed to be."""
        self.cause, self.way_out, self.line, self.kind = cause, way_out, line, kind


def quote(*texts: str) -> str:
    quoted = [repr(text if len(text) <= 80 else text[:77] + "...") for text in map(str.strip, texts[:20])]
    return ", ".join(quoted + ["..."] * (len(texts) > 20)) or "nothing"


def check_shape(shape: Sequence[int], line: int | None = None, symmetry: str = "general") -> None:
    if len(shape) > MAX_ORDER:
        raise Fault(f"order {len(shape)} is past the limit of {MAX_ORDER}", "Merge some dimensions.", line)
    if (size := next((size for size in shape if not 0 <= size <= MAX_DIMENSION), None)) is not None:
        raise Fault(f"a dimension of {size:,} is outside the limits of 0 and {MAX_DIMENSION:,}", SPLIT, line)
    if symmetry != "general" and shape[0] != shape[1]:
        raise Fault(f"a {symmetry} matrix cannot be {shape[0]} by {shape[1]}", "Correct the header.", line)


def check_entries(count: int, line: int | None = None) -> None:
    if count > MAX_ENTRIES:
        raise Fault(f"{count:,} entries are past the limit of {MAX_ENTRIES:,}", SPLIT, line)
