"""The entries that a reader found, checked and assembled into a SciPy array."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .faults import FETCH_AGAIN, Fault, check_entries, check_shape


class Entries(NamedTuple):
    shape: tuple[int, ...]
    coords: tuple[np.ndarray, ...]  # from 0, and within the shape
    values: np.ndarray


def first(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def from_zero(indices: np.ndarray, size: int, base: int, lines: np.ndarray, name: str) -> np.ndarray:
    if (at := first((indices < base) | (indices >= size + base))) is not None:
        cause = f"{name} {indices[at]} is outside {base} to {size + base - 1}"
        raise Fault(cause, "Correct it, or the size in the header.", lines[at])
    return (indices - base).astype(np.int32)


def run_lengths(pointers: np.ndarray, count: int, base: int, line: int | None = None) -> np.ndarray:
    """The length of each row or column of a compressed format."""
    if (at := first(pointers[1:] < pointers[:-1])) is not None:
        raise Fault(f"the pointers fall from {pointers[at]} to {pointers[at + 1]}", FETCH_AGAIN, line)
    if (ends := (int(pointers[0]), int(pointers[-1]))) != (base, count + base):
        raise Fault(f"the first and last pointers are {ends}, not {base, count + base}", FETCH_AGAIN, line)
    return np.diff(pointers)


def from_scipy(matrix: sparse.sparray) -> Entries:
    check_shape(matrix.shape)
    check_entries(matrix.nnz)
    if matrix.format in ("csr", "csc", "bsr"):
        run_lengths(matrix.indptr, len(matrix.indices), 0)  # SciPy passes any pointers if the last is 0.
        matrix.check_format(full_check=True)
    listed = matrix.tocoo().reshape(matrix.shape if matrix.ndim > 1 else (*matrix.shape, 1))
    return Entries(listed.shape, listed.coords, listed.data)


def mirror(entries: Entries, symmetry: str, lines: np.ndarray) -> Entries:
    """Adds the triangle that the file leaves out."""
    if symmetry == "general":
        return entries
    shape, (rows, columns), values = entries
    if (at := first((rows < columns) & _is_mirrored(entries))) is not None:
        cause = f"the matrix is {symmetry}, yet lists both ({rows[at] + 1}, {columns[at] + 1}) and its mirror image"
        raise Fault(cause, "Declare it general, or keep one triangle.", lines[at])
    if symmetry == "skew-symmetric" and values.dtype.kind == "i" and (at := first(values == -(2**63))) is not None:
        raise Fault(f"the negative of {values[at]} does not fit 64 bits", "Declare the values real.", lines[at])
    images = -values if symmetry == "skew-symmetric" else values.conj() if symmetry == "hermitian" else values
    if (at := first((rows == columns) & (images != values) & ~np.isnan(values))) is not None:
        cause = f"a {symmetry} matrix cannot have {values[at]} on its diagonal"
        raise Fault(cause, "Correct the entry, or the symmetry in the header.", lines[at])
    return joined(entries, Entries(shape, (columns[off := rows != columns], rows[off]), images[off]))


def both_ways(entries: Entries, multigraph: bool) -> Entries:
    """An undirected graph. An edge that is listed in both directions is one edge, except in a multigraph."""
    shape, (rows, columns), values = entries
    if shape[0] != shape[1]:
        raise Fault(f"a symmetric matrix cannot be {shape[0]} by {shape[1]}", "Pass shape='square' or symmetric=False.")
    once = rows != columns if multigraph else ~_is_mirrored(entries)
    whole = joined(entries, Entries(shape, (columns[once], rows[once]), values[once]))
    if not np.allclose((total := assemble(whole)).data, total.T.tocsr().data, 1e-12, 0, equal_nan=True):
        raise Fault("an undirected edge has another weight or count in each direction", "Pass symmetric=False.")
    return whole


def _is_mirrored(entries: Entries) -> np.ndarray:
    size, (rows, columns) = entries.shape[0], entries.coords
    if not ((rows < columns).any() and (rows > columns).any()):
        return rows == columns
    listed, wanted = np.sort(rows.astype(np.int64) * size + columns), columns.astype(np.int64) * size + rows
    return listed.take(np.searchsorted(listed, wanted), mode="clip") == wanted


def joined(one: Entries, other: Entries) -> Entries:
    check_entries(len(one.values) + len(other.values))
    coords = tuple(map(np.concatenate, zip(one.coords, other.coords, strict=True)))
    return Entries(one.shape, coords, np.concatenate([one.values, other.values]))


def assemble(entries: Entries) -> sparse.csr_array | sparse.coo_array:
    def summed(dtype: np.dtype | type) -> sparse.csr_array | sparse.coo_array:
        listed = sparse.coo_array((entries.values.astype(dtype, copy=False), entries.coords), shape=entries.shape)
        (total := listed.tocsr() if listed.ndim == 2 else listed).sum_duplicates()
        return total

    if (total := summed(dtype := entries.values.dtype)).nnz < len(entries.values) and dtype.kind in "biu":
        total = summed(np.uint64 if dtype == np.uint64 else np.int64)  # A sum of integers may have wrapped around.
        if np.any(np.abs(summed(np.float64).data - total.data) > 2.0**62):
            raise Fault("the sum of a repeated entry does not fit 64 bits", "Store the values as reals.")
    return total
