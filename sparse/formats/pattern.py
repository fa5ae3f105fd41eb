"""Where a sparse operand's entries are: as a caller lists them, and grouped by the rows of a product."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..notation.product import SparseProduct
from .communities import communities
from .ordering import BY_COMMUNITIES, BY_LOCAL_LENGTH, by_local_length, row_order

MAX_ENTRIES = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Pattern:
    """The entries' coordinates, in the order of the values that a caller gives and gets."""

    shape: tuple[int, ...]
    coords: tuple[np.ndarray, ...]

    @property
    def nnz(self) -> int:
        return len(self.coords[0])

    @cached_property
    def is_canonical(self) -> bool:
        """Whether it has no repeats, and is sorted with the first axis slowest: for a matrix, in CSR order."""
        return bool(_rises(self.coords).all())

    @cached_property
    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The order that sorts the entries, and where in that each run of repeats starts."""
        fits = 0 < math.prod(self.shape) < 2**63
        order = np.lexsort([np.ravel_multi_index(self.coords, self.shape)] if fits else self.coords[::-1])
        rises = _rises(self.taken(order).coords)
        return order.astype(np.int32), np.flatnonzero(np.concatenate(([True], rises))[: self.nnz])

    @property
    def has_repeats(self) -> bool:
        return not self.is_canonical and len(self.runs[1]) < self.nnz

    @property
    def canonical(self) -> "Pattern":
        return self if self.is_canonical else self.taken(self.runs[0][self.runs[1]])

    def summed(self, values: np.ndarray) -> np.ndarray:
        """A value for each entry of the canonical pattern, from one for each of these."""
        if self.is_canonical:
            return values
        order, starts = self.runs
        if not self.has_repeats:
            return values[order]
        wide = {"b": np.int64, "i": np.int64, "u": np.uint64, "c": np.complex128}.get(values.dtype.kind, np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.add.reduceat(values[order].astype(wide), starts)

    def places(self) -> np.ndarray:
        """Where each entry is in the canonical pattern."""
        (order, starts), places = self.runs, np.empty(self.nnz, np.int32)
        places[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=self.nnz))
        return places

    def taken(self, entries: np.ndarray) -> "Pattern":
        return Pattern(self.shape, tuple(axis[entries] for axis in self.coords))

    @cached_property
    def fingerprint(self) -> str:
        """The same in any order."""
        digest = hashlib.sha256(repr(self.shape).encode())
        for axis in self.canonical.coords:
            digest.update(np.ascontiguousarray(axis, "<i4").data)
        return digest.hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Rows:
    """A pattern's entries, grouped by the rows of a product."""

    starts: np.ndarray
    cols: tuple[np.ndarray, ...]
    positions: np.ndarray
    """Where each entry's value is in `Workload.stored`, and its output, if it has one."""
    _orders: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(self.count, dtype=np.int32), self.lengths)

    @cached_property
    def communities(self) -> list[np.ndarray]:
        """Of the graph whose nodes are both the rows and the columns. `with_matrix` may bring an oblong one."""
        return communities(self.starts, self.cols[0] % self.count) if self.cols and len(self.positions) else []

    def order(self, sort: int) -> np.ndarray:
        if sort not in self._orders and sort == BY_LOCAL_LENGTH:
            self._orders[sort] = by_local_length(self.order(BY_COMMUNITIES), self.lengths)
        elif sort not in self._orders:
            cols, groups = self.cols[0] if self.cols else self.positions[:0], sort == BY_COMMUNITIES
            self._orders[sort] = row_order(self.starts, cols, sort, self.communities if groups else ())
        return self._orders[sort]

    @staticmethod
    def of(product: SparseProduct, pattern: Pattern) -> "Rows":
        if pattern.is_canonical:
            positions = np.arange(pattern.nnz, dtype=np.int32)
        elif pattern.has_repeats and product.sums_repeats:
            return Rows.of(product, pattern.canonical)
        else:
            pattern = pattern.taken(positions := pattern.runs[0])
        coords = dict(zip(product.sparse.indices, pattern.coords, strict=True))
        row = np.zeros(pattern.nnz, np.int32)
        for index in product.row_indices:
            row = row * np.int32(product.extents[index]) + coords[index]
        starts = np.concatenate(([0], np.cumsum(np.bincount(row, minlength=product.row_count))))
        cols = tuple(positions if index is None else coords[index] for index in product.coordinates)
        if product.sparse.indices[: len(product.row_indices)] == product.row_indices:
            return Rows(starts, cols, positions)
        order = np.argsort(row, kind="stable")
        return Rows(starts, tuple(axis[order] for axis in cols), positions[order])


def _rises(coords: tuple[np.ndarray, ...]) -> np.ndarray:
    """Whether each entry comes strictly after the one before it."""
    rises = np.zeros(max(0, len(coords[0]) - 1), bool)
    for axis in reversed(coords):
        rises = (axis[1:] > axis[:-1]) | ((axis[1:] == axis[:-1]) & rises)
    return rises
