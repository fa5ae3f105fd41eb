"""A kernel that holds its packed matrix."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy.sparse

from tvm_dsm.errors import ArgumentError, ResourceError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.runtime.arrays import library_of
from tvm_dsm.runtime.binary import Binary, export, exported_arrays
from tvm_dsm.runtime.kernel import Kernel
from tvm_dsm.runtime.signature import Param, Signature

from .codegen.function import Recipe
from .formats.arrays import Packed
from .formats.layouts import entries_in, is_sparse
from .formats.packing import pack
from .formats.pattern import Pattern, Rows
from .notation.product import ENTRIES, SparseProduct
from .workload import Workload

_PADDING_OF_OTHER_PATTERNS = 256  # a plan should serve the next graph, even one that it suits badly
_EXPORTED = ("about", "coords", "values", "index", "sources")


def numbers_of(pattern: Pattern) -> dict[str, int]:
    return {ENTRIES: pattern.nnz} | {f"axis{i}": extent for i, extent in enumerate(pattern.shape)}


def constants(signature: Signature, pattern: Pattern, packed: Packed, values: np.ndarray) -> list[Any]:
    """The arguments that come before the caller's. `values` are in the format's order."""
    numbers = packed.numbers | numbers_of(pattern)
    return [*(numbers[name] for name in Recipe.from_json(signature.recipe).numbers), packed.index, values]


def with_other_values(workload: Workload, values: Any) -> Workload:
    if is_sparse(values):
        return workload.with_entries(*entries_in(values))
    library = library_of(values)
    return workload.with_values(np.asarray(values if library is None else library.to_numpy(values)))


class MatrixKernel(Kernel):
    """Takes the dense operands in order of appearance, and then the outputs."""

    def __init__(self, built: Binary, workload: Workload, hidden: Sequence[Any]) -> None:
        self._generic, self.workload, self._product, self._pattern = built, workload, workload.product, workload.pattern
        numbers, signature = numbers_of(workload.pattern), built.signature
        params, scratch = (
            tuple(replace(x, shape=tuple(numbers.get(str(n), n) for n in x.shape or ())) for x in each)
            for each in (signature.params, signature.scratch)
        )
        super().__init__(replace(built, signature=replace(signature, params=params, scratch=scratch)), hidden)

    @property
    def pattern(self) -> scipy.sparse.sparray:
        """A copy of the matrix as sorted CSR without repeats, or as such a COO array if it has more than two axes."""
        return self.workload.to_scipy()

    def with_values(self, values: Any) -> Self:
        """The same pattern with other values, which are copied: a matrix in any layout, or an array in entry order."""
        return self._with(with_other_values(self.workload, values))

    def with_matrix(self, matrix: Any) -> Self:
        """The same plan for another pattern, of any size. Nothing is tuned or compiled."""
        pattern, values = entries_in(matrix)
        if len(pattern.shape) != len(self._pattern.shape):
            raise ArgumentError(f"Expected {len(self._pattern.shape)} axes, not the shape {pattern.shape}.")
        return self._with(Workload.of(self._product.with_sparse_shape(pattern.shape), pattern, values))

    def _with(self, workload: Workload) -> Self:
        raise NotImplementedError


class SparseKernel(MatrixKernel):
    """Of one product."""

    def __init__(self, built: Binary, workload: Workload, packed: Packed | None = None) -> None:
        self._packed = packed or packed_for(built.signature, workload.product, workload.pattern)
        values = self._packed.values(workload.stored)
        super().__init__(built, workload, constants(built.signature, workload.pattern, self._packed, values))

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseKernel, (self._generic, self.workload, self._packed)

    def _with(self, workload: Workload) -> Self:
        return type(self)(self._generic, workload, self._packed if workload.pattern is self._pattern else None)

    @property
    def sources(self) -> np.ndarray:
        """For each slot of the format's values, its position in `Workload.stored`, or -1 for padding."""
        return self._packed.sources

    def routes(self) -> list[np.ndarray]:
        """How a device makes the slots from values in entry order. The first array says which value each slot takes,
        with one past the last for padding. If repeats are to be summed before, their order and offsets follow."""
        if not self.workload.sums_repeats:
            return [self.sources % (self._pattern.nnz + 1)]
        order, starts = self._pattern.runs
        return [self.sources % (len(starts) + 1), order, np.append(starts, len(order))]

    def taking_slots(self) -> Kernel:
        """The same code, with the format's values as its first parameter."""
        signature = self._binary.signature
        params = (Param("values", self.sources.shape, self._product.dtype), *signature.params)
        return Kernel(replace(self._binary, signature=replace(signature, params=params)), self._constants[:-1])

    def _export(self, path: Path) -> None:
        """With its matrix, as it is and as it is packed."""
        about = json.dumps({"product": self._product.to_json(), "numbers": self._packed.numbers}, default=int)
        arrays = [np.frombuffer(about.encode(), np.uint8), np.array(self._pattern.coords)]
        arrays += [self.workload.values.view(np.uint8), self._packed.index, self._packed.sources]
        export(self._generic, path, dict(zip(_EXPORTED, arrays, strict=True)))

    @staticmethod
    def of_export(built: Binary, path: Path) -> "SparseKernel":
        text, coords, values, index, sources = exported_arrays(path, _EXPORTED)
        about = json.loads(text.tobytes())
        product = SparseProduct.from_json(about["product"])
        pattern = Pattern(product.shape(product.sparse), tuple(coords))
        workload = Workload(product, pattern, values.view(numpy_dtype(product.dtype)))
        return SparseKernel(built, workload, Packed(index, sources, about["numbers"]))


def packed_for(signature: Signature, product: SparseProduct, pattern: Pattern) -> Packed:
    plan, rows = Recipe.from_json(signature.recipe).plan, Rows.of(product, pattern)
    try:
        return pack(product, plan, rows, bool(signature.architecture), _PADDING_OF_OTHER_PATTERNS)
    except ResourceError as error:
        raise ResourceError(f'{error} Tune for this matrix, or with space={{"format": "csr"}}.') from None
