"""What a level is packed from, and what it is packed into."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tvm_dsm.errors import ResourceError
from tvm_dsm.ir.arithmetic import round_up

from .pattern import MAX_ENTRIES

SMALL = 1 << 16
"""Any format may have this many slots."""
_ALIGNMENT = 8  # elements, so that every array starts on 16 bytes


@dataclass(frozen=True)
class Listing:
    """A part's entries, row by row, in whole tiles of `height` rows."""

    height: int
    lengths: np.ndarray
    cols: tuple[np.ndarray, ...]
    positions: np.ndarray

    @cached_property
    def starts(self) -> np.ndarray:
        return pointers(self.lengths)

    @cached_property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def tile_pointers(self, tiles: np.ndarray) -> np.ndarray:
        return pointers(np.bincount(tiles, minlength=len(self.lengths) // self.height))


@dataclass(frozen=True, eq=False)
class Packed:
    index: np.ndarray
    """All index arrays, end to end."""
    sources: np.ndarray
    """For each slot of the values, its position in `Workload.stored`, or -1 for padding."""
    numbers: dict[str, int]
    """Where each array starts, and the counts."""

    def values(self, values: np.ndarray) -> np.ndarray:
        return values_at(self.sources, values)


class Packer:
    """The names of its arrays and numbers are those that exported kernels ask for."""

    def __init__(self, slots: int) -> None:
        self.prefix, self._slots = "", slots
        self._lists: dict[bool, list[np.ndarray]] = {False: [], True: []}
        self._numbers: dict[str, int] = {}

    def note(self, name: str, number: int) -> None:
        self._numbers[self.prefix + name] = number

    def add(self, name: str, array: np.ndarray, *, is_values: bool = False) -> None:
        arrays = self._lists[is_values]
        self.note(name, start := sum(map(len, arrays)))
        if start + len(array) > MAX_ENTRIES - SMALL:
            raise ResourceError("The format's arrays would pass 2**31 elements. Split the matrix.")
        gap = round_up(len(array), _ALIGNMENT) - len(array)
        arrays += [array.astype(np.int32, copy=False), np.full(gap, -1 if is_values else 0, np.int32)]

    def add_entries(self, cols: tuple[np.ndarray, ...], positions: np.ndarray, prefix: str = "") -> None:
        for axis, coords in enumerate(cols):
            self.add(f"{prefix}col{axis}", coords)
        self.add(f"{prefix}values", positions, is_values=True)

    def check(self, size: int) -> None:
        if size > self._slots:
            raise ResourceError(
                f"The format would pad to {size} slots, and the limit for this pattern is {self._slots}."
            )

    def scattered(self, size: int, slots: np.ndarray, entries: np.ndarray, padding: int) -> np.ndarray:
        self.check(size)
        array = np.full(size, padding, np.int32)
        array[slots] = entries
        return array

    def finish(self) -> Packed:
        # A kernel may load one element past an empty array, and then ignores it.
        index, sources = (np.concatenate([*self._lists[v], np.full(_ALIGNMENT, -v, np.int32)]) for v in (False, True))
        return Packed(index, sources, self._numbers)


def values_at(sources: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.concatenate((values, np.zeros(1, values.dtype)))[sources]


def pointers(counts: np.ndarray) -> np.ndarray:
    return np.concatenate(([0], np.cumsum(counts, dtype=np.int64)))


def run_starts(keys: np.ndarray) -> np.ndarray:
    """Marks the first of each run of equal keys."""
    return np.diff(keys, prepend=-1) != 0
