"""A product or a program with its sparse operand's entries, and the rules for their order and their type."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import scipy.sparse

from tvm_dsm.errors import ArgumentError
from tvm_dsm.ir.expressions import numpy_dtype

from .formats.pattern import Pattern
from .notation.product import SparseProduct
from .notation.program import Program

Expression = TypeVar("Expression", SparseProduct, Program)


@dataclass(frozen=True, eq=False)
class Workload(Generic[Expression]):
    product: Expression
    pattern: Pattern
    """Canonical, unless the order of entries is the given one."""
    values: np.ndarray
    """In the pattern's order and the product's type."""

    @staticmethod
    def of(product: Expression, pattern: Pattern, values: np.ndarray, *, may_round: bool = False) -> "Workload":
        """From the entries as a matrix lists them."""
        if product.entry_order in ("obvious", "ambiguous"):
            product = replace(product, entry_order="obvious" if pattern.is_canonical else "ambiguous")
        if product.entry_order not in ("given", "apart"):
            pattern, values = pattern.canonical, pattern.summed(values)
        elif pattern.has_repeats and product.sums_repeats:
            converted(pattern.summed(values), product.dtype, may_round=may_round)
        elif pattern.has_repeats and product.entry_order == "given" and not product.is_linear:
            raise ArgumentError(
                f"{product.sparse_name} repeats an entry, and the output is not linear in it, so a repeat has no "
                'output of its own. Sum the repeats first, or pass entry_order="csr".'
            )
        workload = Workload(product, pattern, converted(values, product.dtype, may_round=may_round))
        if product.shows_entries:
            workload.require_order("an array over its entries")
        return workload

    @property
    def sums_repeats(self) -> bool:
        """Where each entry has an output, so has each repeat."""
        return self.product.sums_repeats and self.pattern.has_repeats

    @property
    def stored(self) -> np.ndarray:
        """The values that a format's slots are filled from."""
        if not self.sums_repeats:
            return self.values
        return converted(self.pattern.summed(self.values), self.product.dtype)

    def require_order(self, what: str) -> None:
        if self.product.entry_order == "ambiguous":
            raise ArgumentError(
                f"{self.product.sparse_name} is not in sorted CSR order without repeats, so the order of {what} is "
                'ambiguous. Give sparse.compute entry_order="given" for the order in which the matrix stores its '
                'entries, or entry_order="csr" for that of kernel.pattern.'
            )

    def with_values(self, values: np.ndarray) -> "Workload":
        self.require_order("a bare array of values")
        if values.shape != (self.pattern.nnz,) or not np.can_cast(values.dtype, np.complex128, "same_kind"):
            raise ArgumentError(f"Expected {self.pattern.nnz} values, not {values.dtype} of the shape {values.shape}.")
        return replace(self, values=converted(values, self.product.dtype))

    def with_entries(self, pattern: Pattern, values: np.ndarray) -> "Workload":
        """The same entries in any order. Further ones may be zeros, as blocks and diagonals are padded with."""
        ours = self.pattern
        if pattern.shape != ours.shape:
            raise ArgumentError(f"Expected a matrix of the shape {ours.shape}, not {pattern.shape}. Use with_matrix.")
        if not all(map(np.array_equal, pattern.coords, ours.coords)):
            if ours.has_repeats and not self.sums_repeats:
                raise ArgumentError("Each repeat has an output, so the matrix must list its entries as the first did.")
            values = _matched(ours, pattern.canonical, pattern.summed(values))
        return replace(self, values=converted(values, self.product.dtype))

    def to_scipy(self) -> scipy.sparse.sparray:
        values = self.pattern.summed(self.values).astype(np.promote_types(self.product.dtype.lstrip("b"), "float32"))
        return as_scipy(self.pattern.canonical, values)


def as_scipy(pattern: Pattern, values: np.ndarray) -> scipy.sparse.sparray:
    """SciPy has no 16-bit types, and no CSR for more than two axes."""
    wide = values.astype(np.promote_types(values.dtype.name.lstrip("b"), "float32"))
    matrix = scipy.sparse.coo_array((wide, pattern.coords), pattern.shape, copy=True)
    return matrix.tocsr() if matrix.ndim <= 2 else matrix


def converted(values: np.ndarray, dtype: str, *, may_round: bool = False) -> np.ndarray:
    """A copy. No value may overflow, and one of a type that no kernel has must stay exact, unless `may_round`."""
    if values.dtype.kind == "c" and "complex" not in dtype:
        raise ArgumentError(f"Expected real values for a kernel of {dtype}, not {values.dtype}.")
    with np.errstate(all="ignore"):
        result = np.array(values, numpy_dtype(dtype), order="C")
        if values.dtype == result.dtype:
            return result
        if (lost := np.isfinite(values) & ~np.isfinite(result)).any():
            raise ArgumentError(
                f"The entry {values[lost][0]} is too large for {dtype}. Use a wider dtype, or scale it."
            )
        if not may_round and (values.dtype.kind in "iu" or values.real.itemsize > 8):
            if (
                lost := ((result if values.dtype.kind == "c" else result.real).astype(values.dtype) != values)
                & (values == values)
            ).any():
                raise ArgumentError(
                    f"The {values.dtype} entry {values[lost][0]} would be rounded in {dtype}. Give sparse.compute "
                    'dtype="float64", or convert the values with astype if they may be rounded.'
                )
    return result


def _matched(ours: Pattern, theirs: Pattern, values: np.ndarray) -> np.ndarray:
    """Their values in our order. Of our repeats, the first takes all."""
    both = Pattern(ours.shape, tuple(map(np.concatenate, zip(theirs.coords, ours.coords, strict=True))))
    their_places, our_places = np.split(both.places(), [theirs.nnz])
    # If they have all our entries, the union is their own pattern.
    missing, extra = np.isin(our_places, their_places, invert=True), np.isin(their_places, our_places, invert=True)
    for pattern, wrong, fault in ((ours, missing, "lacks"), (theirs, extra & (values != 0), "adds")):
        if wrong.any():
            at = tuple(int(axis[wrong.argmax()]) for axis in pattern.coords)
            raise ArgumentError(f"The matrix has another pattern: it {fault} the entry {at}. Use with_matrix.")
    firsts, matched = ours.runs[0][ours.runs[1]], np.zeros(ours.nnz, values.dtype)
    matched[firsts] = values[our_places[firsts]]
    return matched
