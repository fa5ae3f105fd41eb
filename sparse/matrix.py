"""A sparse operand in one canonical form, whatever library and layout it came in."""

import hashlib
import math
import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from tvm_dsm.errors import ArgumentError

from .ordering import row_order
from .product import Product

MAX_ENTRIES = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Pattern:
    """Coordinates without repeats, sorted with the first axis slowest: for a matrix, CSR order."""

    shape: tuple[int, ...]
    coords: tuple[np.ndarray, ...]

    @property
    def nnz(self) -> int:
        return len(self.coords[0])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.shape).encode())
        for axis in self.coords:
            digest.update(np.ascontiguousarray(axis, "<i4").data)
        return digest.hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Rows:
    """A pattern's entries, grouped by the rows of a product."""

    starts: np.ndarray
    cols: tuple[np.ndarray, ...]
    positions: np.ndarray
    """Where each entry is in the pattern."""
    _orders: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(self.count, dtype=np.int32), self.lengths)

    def order(self, sort: int) -> np.ndarray:
        if sort not in self._orders:
            self._orders[sort] = row_order(self.starts, self.cols[0] if self.cols else self.positions[:0], sort)
        return self._orders[sort]

    @staticmethod
    def of(product: Product, pattern: Pattern) -> "Rows":
        coords = dict(zip(product.sparse.indices, pattern.coords, strict=True))
        row = np.zeros(pattern.nnz, np.int32)
        for index in product.row_indices:
            row = row * np.int32(product.extents[index]) + coords[index]
        count = math.prod(product.extents[index] for index in product.row_indices)
        starts = np.concatenate(([0], np.cumsum(np.bincount(row, minlength=count))))
        cols = tuple(coords[index] for index in product.col_indices)
        if product.sparse.indices[: len(product.row_indices)] == product.row_indices:
            return Rows(starts, cols, np.arange(pattern.nnz, dtype=np.int32))
        order = np.argsort(row, kind="stable").astype(np.int32)
        return Rows(starts, tuple(axis[order] for axis in cols), order)


def is_sparse(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return scipy.sparse.issparse(value) or bool(torch and torch.is_tensor(value) and value.layout != torch.strided)


def canonical(matrix: Any) -> tuple[Pattern, np.ndarray, str]:
    """Its pattern, its values with repeats summed, and its own type. The matrix itself is left alone."""
    if not is_sparse(matrix):
        raise ArgumentError(f"Expected a SciPy or PyTorch sparse matrix, not {type(matrix).__name__}.")
    shape = tuple(map(int, matrix.shape))
    if not shape or max(shape) > MAX_ENTRIES:
        raise ArgumentError(f"A sparse operand needs an axis, and at most 2**31 - 1 along each. This is {shape}.")
    try:
        coords, values, dtype = _from_scipy(matrix) if scipy.sparse.issparse(matrix) else _from_torch(matrix)
    except (ValueError, RuntimeError) as error:
        raise ArgumentError(f"Cannot read the sparse operand: {error}") from None
    if values.dtype.kind not in "biuf":
        raise ArgumentError(f"The sparse operand is {values.dtype}, and only real values work.")
    if len(values) > MAX_ENTRIES:
        raise ArgumentError(f"The sparse operand has {len(values)} entries, and the limit is 2**31 - 1.")
    if len(values) and any(axis.min() < 0 or axis.max() >= n for axis, n in zip(coords, shape, strict=True)):
        raise ArgumentError(f"The sparse operand has an index outside its shape {shape}.")
    coords = [axis.astype(np.int32) for axis in coords]
    if not _rises(coords).all():
        fits = math.prod(shape) < 2**63
        order = np.argsort(np.ravel_multi_index(coords, shape), kind="stable") if fits else np.lexsort(coords[::-1])
        coords = [axis[order] for axis in coords]
        firsts = np.flatnonzero(np.concatenate(([True], _rises(coords))))
        coords, values = [axis[firsts] for axis in coords], np.add.reduceat(values[order].astype(np.float64), firsts)
    return Pattern(shape, tuple(coords)), values, dtype


def _rises(coords: list[np.ndarray]) -> np.ndarray:
    """Whether each entry comes strictly after the one before it."""
    rises = np.zeros(max(0, len(coords[0]) - 1), bool)
    for axis in reversed(coords):
        rises = (axis[1:] > axis[:-1]) | ((axis[1:] == axis[:-1]) & rises)
    return rises


def _from_scipy(matrix: Any) -> tuple[list[np.ndarray], np.ndarray, str]:
    if hasattr(matrix, "indptr") and (np.diff(matrix.indptr) < 0).any():
        raise ValueError("its index pointers decrease")
    coo = matrix.tocoo(copy=False)
    return list(coo.coords), coo.data, coo.dtype.name


def _from_torch(matrix: Any) -> tuple[list[np.ndarray], np.ndarray, str]:
    if matrix.dense_dim():
        raise ValueError("it has dense dimensions; convert them with to_sparse()")
    coo = matrix.detach().cpu().to_sparse_coo()
    values = coo._values()
    values = values if values.is_complex() else values.double()
    return list(coo._indices().numpy()), values.numpy(), str(matrix.dtype).removeprefix("torch.")
