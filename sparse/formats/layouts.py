"""Reads the entries of a SciPy or PyTorch sparse array, in its own order.

Their own conversions are not used: those reorder entries, drop stored zeros, and crash on damaged index arrays.
"""

import itertools
import sys
from typing import Any

import numpy as np
import scipy.sparse

from tvm_dsm.errors import ArgumentError

from .pattern import MAX_ENTRIES, Pattern

_Entries = tuple[list[np.ndarray], np.ndarray]
"""The coordinates along each axis, and the values."""


def is_sparse(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return scipy.sparse.issparse(value) or bool(torch and torch.is_tensor(value) and value.layout != torch.strided)


def entries_in(matrix: Any) -> tuple[Pattern, np.ndarray]:
    """The values may be a view of the matrix's own."""
    if not is_sparse(matrix):
        raise ArgumentError(f"Expected a SciPy or PyTorch sparse matrix, not {type(matrix).__name__}.")
    try:
        shape = tuple(map(int, matrix.shape))
        if not shape or max(shape) > MAX_ENTRIES:
            raise ValueError(f"it needs an axis, and at most 2**31 - 1 along each, and is {shape}")
        coords, values = _from_scipy(matrix) if scipy.sparse.issparse(matrix) else _from_torch(matrix)
        _check(shape, coords, values)
    except (ValueError, TypeError, IndexError, OverflowError, RuntimeError) as error:
        raise ArgumentError(f"Cannot read the sparse operand: {error}.") from None
    return Pattern(shape, tuple(axis.astype(np.int32) for axis in coords)), values


def _check(shape: tuple[int, ...], coords: list[np.ndarray], values: np.ndarray) -> None:
    if not np.can_cast(values.dtype, np.complex128, "same_kind"):
        raise ValueError(f"it is {values.dtype}, and only numbers work")
    if len(values) > MAX_ENTRIES:
        raise ValueError(f"it has {len(values)} entries, and the limit is 2**31 - 1")
    if len(coords) != len(shape) or values.ndim != 1 or any(axis.shape != values.shape for axis in coords):
        raise ValueError("it has not one index on each axis for each value")
    for axis, extent in zip(coords, shape, strict=True) if len(values) else ():
        if axis.dtype.kind not in "iu":
            raise ValueError(f"its indices are {axis.dtype}, not integers")
        if axis.min() < 0 or axis.max() >= extent:
            raise ValueError(f"it has an index outside its shape {shape}")


def _from_scipy(matrix: Any) -> _Entries:
    if matrix.format in ("csr", "csc", "bsr"):
        block = matrix.data.shape[1:] if matrix.format == "bsr" else (1, 1)
        arrays = matrix.indptr, matrix.indices, matrix.data
        coords, values = _compressed(*arrays, (1, *matrix.shape)[-2:], block, by_column=matrix.format == "csc")
        return coords[-matrix.ndim :], values.reshape(-1)
    if matrix.format == "dia":
        if matrix.offsets.shape != matrix.data.shape[:1]:
            raise ValueError(f"it has {len(matrix.offsets)} offsets for {len(matrix.data)} diagonals")
        values = matrix.data[:, : matrix.shape[1]]
        rows = np.arange(values.shape[1]) - matrix.offsets[:, None]
        inside = (rows >= 0) & (rows < matrix.shape[0])
        return [rows[inside], inside.nonzero()[1]], values[inside]
    if matrix.format == "lil":
        lengths = list(map(len, matrix.rows))
        if lengths != list(map(len, matrix.data)):
            raise ValueError("its rows have not one value for each index")
        cols, flat = (list(itertools.chain.from_iterable(lists)) for lists in (matrix.rows, matrix.data))
        return [np.repeat(np.arange(len(lengths)), lengths), np.array(cols)], np.array(flat, matrix.dtype)
    coo = matrix.tocoo(copy=False)  # DOK's conversion is plain Python
    return list(coo.coords), coo.data


def _from_torch(tensor: Any) -> _Entries:
    torch, tensor = sys.modules["torch"], tensor.detach().cpu()
    is_coo = tensor.layout == torch.sparse_coo
    stored = tensor._values() if is_coo else tensor.values()
    is_narrow = stored.is_floating_point() and stored.element_size() < 4
    values = (stored.float() if is_narrow else stored).numpy(force=True)
    if is_coo:
        return _spread(list(tensor._indices().numpy()), values)
    by_column = tensor.layout in (torch.sparse_csc, torch.sparse_bsc)
    arrays = (
        (tensor.ccol_indices(), tensor.row_indices()) if by_column else (tensor.crow_indices(), tensor.col_indices())
    )
    pointers, indices = (array.numpy() for array in arrays)
    batch = pointers.ndim - 1
    shape, is_blocked = tensor.shape[batch : batch + 2], tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = values.shape[batch + 1 : batch + 3] if is_blocked else (1, 1)
    parts = [(np.empty((batch + 2, 0), int), np.empty((0, *tensor.shape[batch + 2 :]), values.dtype))]
    for at in np.ndindex(tensor.shape[:batch]):
        coords, part = _compressed(pointers[at], indices[at], values[at], shape, block, by_column)
        leading = [np.full_like(coords[0], index) for index in at]
        parts.append((np.array(leading + coords), part.reshape(len(coords[0]), *tensor.shape[batch + 2 :])))
    return _spread(list(np.hstack([each for each, _ in parts])), np.concatenate([each for _, each in parts]))


def _compressed(
    pointers: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    shape: tuple[int, ...],
    block: tuple[int, ...],
    by_column: bool,
) -> _Entries:
    """A block's entries come row by row. The values keep their axes."""
    if 0 in block or shape[0] % block[0] or shape[1] % block[1]:
        raise ValueError(f"its blocks of {block} do not divide its shape")
    count = shape[by_column] // block[by_column]
    if pointers.shape != (count + 1,):
        raise ValueError(f"it has {pointers.size} index pointers, and its shape needs {count + 1}")
    if pointers[0] != 0 or (pointers[1:] < pointers[:-1]).any() or pointers[-1] > min(len(indices), len(values)):
        raise ValueError("its index pointers do not rise from 0 to the number of its entries")
    outer, inner = np.repeat(np.arange(count, dtype=np.int32), np.diff(pointers)), indices[: pointers[-1]]
    coords = [inner, outer] if by_column else [outer, inner]
    if block != (1, 1):
        _check((shape[0] // block[0], shape[1] // block[1]), coords, outer)  # before a product can wrap round
        within = np.indices(block).reshape(2, -1)
        coords = [(coords[axis].astype(np.int64)[:, None] * block[axis] + within[axis]).ravel() for axis in (0, 1)]
    return coords, values[: pointers[-1]]


def _spread(coords: list[np.ndarray], values: np.ndarray) -> _Entries:
    """A hybrid tensor has a dense array at each coordinate, and each element of that is an entry."""
    if values.ndim == 1:
        return coords, values
    owners, *within = np.indices(values.shape).reshape(values.ndim, values.size)
    if any(len(axis) != len(values) for axis in coords):
        raise ValueError("it has not one index on each axis for each value")
    return [axis[owners] for axis in coords] + within, values.reshape(-1)
