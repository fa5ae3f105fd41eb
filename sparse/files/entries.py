"""The entries that a reader found, checked and assembled into a SciPy array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from .faults import FETCH_AGAIN, Fault
from .limits import check_entries, check_shape

LineOf = Callable[[int], int | None]
"""From the position of an entry to its line."""

SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


@dataclass(frozen=True)
class Entries:
    shape: tuple[int, ...]
    coords: tuple[np.ndarray, ...]
    """From 0, and within the shape."""
    values: np.ndarray


def first(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def from_zero(indices: np.ndarray, size: int, base: int, line_of: LineOf, name: str = "index") -> np.ndarray:
    if (at := first((indices < base) | (indices >= size + base))) is not None:
        raise Fault(
            f"{name} {indices[at]} is outside {base} to {size + base - 1}",
            "Correct it, or the size in the header.",
            line_of(at),
        )
    return (indices - base).astype(np.int32)


def run_lengths(pointers: np.ndarray, count: int, base: int, line_of: LineOf) -> np.ndarray:
    """The length of each row or column of a compressed format."""
    if pointers[0] != base:
        raise Fault(f"the first pointer is {pointers[0]}, not {base}", FETCH_AGAIN, line_of(0))
    if (at := first(pointers[1:] < pointers[:-1])) is not None:
        raise Fault(f"the pointers fall from {pointers[at]} to {pointers[at + 1]}", FETCH_AGAIN, line_of(at + 1))
    if pointers[-1] != count + base:
        raise Fault(
            f"the last pointer is {pointers[-1]}, and {count:,} entries need {count + base}",
            FETCH_AGAIN,
            line_of(len(pointers) - 1),
        )
    return np.diff(pointers)


def complex_values(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    # real + 1j * imaginary would turn an infinite part into NaN.
    values = real.astype(np.complex128)
    values.imag = imaginary
    return values


def from_scipy(matrix: sparse.sparray) -> Entries:
    check_shape(matrix.shape)
    check_entries(matrix.nnz)
    listed = matrix.tocoo()
    return Entries(listed.shape, listed.coords, listed.data)


def check_square(shape: Sequence[int], symmetry: str, line: int) -> None:
    if symmetry != "general" and shape[0] != shape[1]:
        raise Fault(f"a {symmetry} matrix cannot be {shape[0]} by {shape[1]}", "Correct the header.", line)


def mirror(entries: Entries, symmetry: str, line_of: LineOf) -> Entries:
    """Adds the triangle that the file leaves out."""
    if symmetry == "general":
        return entries
    (rows, columns), values = entries.coords, entries.values
    off = rows != columns
    check_entries(len(values) + int(off.sum()))
    _check_one_triangle(entries, symmetry, line_of)
    mirrored, wrong = values[off], None
    if symmetry == "skew-symmetric":
        if values.dtype.kind in "iu" and (at := first(values == np.iinfo(np.int64).min)) is not None:
            raise Fault(f"the negative of {values[at]} does not fit 64 bits", "Declare the values real.", line_of(at))
        mirrored, wrong = -mirrored, first(~off & (values != 0))
    elif symmetry == "hermitian":
        mirrored, wrong = mirrored.conj(), first(~off & (values.imag != 0))
    if wrong is not None:
        raise Fault(
            f"a {symmetry} matrix cannot have {values[wrong]} on its diagonal",
            "Correct the entry, or the symmetry in the header.",
            line_of(wrong),
        )
    coords = np.concatenate([rows, columns[off]]), np.concatenate([columns, rows[off]])
    return replace(entries, coords=coords, values=np.concatenate([values, mirrored]))


def _check_one_triangle(entries: Entries, symmetry: str, line_of: LineOf) -> None:
    rows, columns = entries.coords
    lower, upper = rows > columns, rows < columns
    if lower.any() and upper.any():
        pairs = np.maximum(rows, columns).astype(np.int64) * entries.shape[0] + np.minimum(rows, columns)
        if (at := first(upper & np.isin(pairs, pairs[lower]))) is not None:
            raise Fault(
                f"the matrix is declared {symmetry}, yet lists both ({rows[at] + 1}, {columns[at] + 1}) and its mirror"
                " image, which may be one entry or two",
                "Declare it general, or keep one triangle.",
                line_of(at),
            )


def assemble(entries: Entries) -> sparse.csr_array | sparse.coo_array:
    values = entries.values
    total = _summed(entries, values)
    if total.nnz == len(values) or values.dtype.kind not in "biu":
        return total
    # Repeats were summed in an integer type, which may have wrapped around.
    wide = np.dtype(np.uint64 if values.dtype == np.uint64 else np.int64)
    total = total if values.dtype == wide else _summed(entries, values.astype(wide))
    if np.any(np.abs(_summed(entries, values.astype(np.float64)).data - total.data) > 2.0**62):
        raise Fault("the sum of a repeated entry does not fit 64 bits", "Store the values as reals.")
    return total


def _summed(entries: Entries, values: np.ndarray) -> sparse.csr_array | sparse.coo_array:
    listed = sparse.coo_array((values, entries.coords), shape=entries.shape)
    total = listed.tocsr() if listed.ndim == 2 else listed
    total.sum_duplicates()
    return total
