"""A kernel that holds its packed matrix."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy.sparse
import tvm

from tvm_dsm.errors import ArgumentError, ResourceError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.runtime import driver
from tvm_dsm.runtime.arrays import library_of, upload
from tvm_dsm.runtime.binary import Binary, export, exported_arrays
from tvm_dsm.runtime.kernel import Kernel
from tvm_dsm.runtime.signature import Param, Signature

from .codegen.function import Recipe
from .formats.arrays import Packed
from .formats.layouts import entries_in, is_sparse
from .formats.on_device import DeviceRows, pack_on_device, packs_on_device
from .formats.packing import pack
from .formats.pattern import Pattern, Rows
from .notation.product import ENTRIES, SparseProduct
from .resident import ResidentKernel, Structure, gpu_holding, lasting_copy, sorted_entries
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

    def __init__(self, built: Binary, workload: Workload, packed: Sequence[Packed] = ()) -> None:
        """With the pattern as each of its sparse products takes it, or none to have it packed."""
        self._generic, self.workload, self._product, self._pattern = built, workload, workload.product, workload.pattern
        pattern, products = workload.pattern, self._products(workload.product)
        self._all_packed = packed or [packed_for(signature, product, pattern) for product, signature in products]
        hidden = self._leading(numbers_of(pattern))
        for (product, signature), each in zip(products, self._all_packed, strict=True):
            hidden += constants(signature, pattern, each, each.values(replace(workload, product=product).stored))
        super().__init__(_sized(built, numbers_of(pattern)), hidden)
        self._structures: dict[int, tuple[list[Any], dict[int, Any]]] = {}

    @property
    def pattern(self) -> scipy.sparse.sparray:
        """A copy of the matrix as sorted CSR without repeats, or as such a COO array if it has more than two axes."""
        return self.workload.to_scipy()

    def with_values(self, values: Any) -> Kernel:
        """The same pattern with other values, which are copied: a matrix in any layout, or an array in entry order."""
        dtype, entries = self._product.dtype, self._pattern.nnz
        gpu = gpu_holding(values, dtype, entries) if self._is_for_gpu and not self._pattern.has_repeats else None
        if gpu is None or self._product.entry_order == "ambiguous":
            return self._with(with_other_values(self.workload, values))
        if gpu not in self._structures:
            with driver.launching(), driver.allocating():
                hidden = list(self._bound(tvm.cuda(gpu)).args)
                routes = upload([each.sources for each in self._all_packed], tvm.cuda(gpu))
            self._structures[gpu] = hidden, dict(zip(places_of_values(hidden), routes, strict=True))
        structure = Structure(self._binary, gpu, dtype, entries, *self._structures[gpu], lambda: self, self)
        return ResidentKernel(structure, values)

    def with_matrix(self, matrix: Any) -> Kernel:
        """The same plan for another pattern, of any size. Nothing is tuned or compiled."""
        if (
            self._is_for_gpu
            and is_sparse(matrix)
            and getattr(matrix, "is_cuda", False)
            and (resident := self._packed_in_place(matrix))
        ):
            return resident
        pattern, values = entries_in(matrix)
        if len(pattern.shape) != len(self._pattern.shape):
            raise ArgumentError(f"Expected {len(self._pattern.shape)} axes, not the shape {pattern.shape}.")
        return self._with(Workload.of(self._product.with_sparse_shape(pattern.shape), pattern, values))

    def _packed_in_place(self, matrix: Any) -> Kernel | None:
        """On the matrix's GPU, if it and the formats allow that."""
        dtype, shape = self._product.dtype, tuple(matrix.shape)
        plans = [(product, Recipe.from_json(own.recipe).plan) for product, own in self._products(self._product)]
        if not (all(packs_on_device(*each) for each in plans) and (found := sorted_entries(matrix, dtype))):
            return None
        (coords, values), gpu = found, matrix.device.index
        numbers = {ENTRIES: len(values), "axis0": shape[0], "axis1": shape[1]}
        hidden, routes = self._leading(numbers), dict[int, Any]()
        for product, signature in self._products(self._product.with_sparse_shape(shape)):
            recipe, axis = Recipe.from_json(signature.recipe), product.sparse.indices.index(product.row_indices[0])
            own = pack_on_device(product, recipe.plan, DeviceRows.of(coords[axis], coords[1 - axis], shape[axis]))
            hidden += [
                *((own.numbers | numbers)[name] for name in recipe.numbers),
                lasting_copy(own.index, gpu, "int32"),
            ]
            routes[len(hidden)] = lasting_copy(own.sources, gpu, "int32")
            hidden.append(None)

        @functools.cache
        def on_host() -> Kernel:
            pattern = Pattern(shape, tuple(axis.cpu().numpy() for axis in coords))
            return self._with(Workload.of(self._product.with_sparse_shape(shape), pattern, np.zeros(pattern.nnz)))

        sized = _sized(self._generic, numbers)
        return ResidentKernel(Structure(sized, gpu, dtype, len(values), hidden, routes, on_host, self), values)

    def _with(self, workload: Workload) -> Self:
        return type(self)(self._generic, workload, self._all_packed if workload.pattern is self._pattern else ())

    def _products(self, whole: Any) -> list[tuple[SparseProduct, Signature]]:
        """The sparse ones of a product or a program, which may be for another matrix, and their functions."""
        raise NotImplementedError

    def _leading(self, numbers: dict[str, int]) -> list[Any]:
        """The hidden arguments before those of the products."""
        return []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._generic, self.workload, self._all_packed)


def _sized(built: Binary, numbers: dict[str, int]) -> Binary:
    params, scratch = (
        tuple(replace(x, shape=tuple(numbers.get(str(n), n) for n in x.shape or ())) for x in each)
        for each in (built.signature.params, built.signature.scratch)
    )
    return replace(built, signature=replace(built.signature, params=params, scratch=scratch))


def places_of_values(hidden: Sequence[Any]) -> list[int]:
    """Among a kernel's hidden arguments, where each product has an index and then its values."""
    return [i for i, each in enumerate(hidden) if isinstance(each, np.ndarray | tvm.runtime.Tensor)][1::2]


class SparseKernel(MatrixKernel):
    """Of one product."""

    @property
    def _packed(self) -> Packed:
        return self._all_packed[0]

    def _products(self, whole: Any) -> list[tuple[SparseProduct, Signature]]:
        return [(whole, self._generic.signature)]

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
        return SparseKernel(built, workload, [Packed(index, sources, about["numbers"])])


def packed_for(signature: Signature, product: SparseProduct, pattern: Pattern) -> Packed:
    plan, rows = Recipe.from_json(signature.recipe).plan, Rows.of(product, pattern)
    try:
        return pack(product, plan, rows, bool(signature.architecture), _PADDING_OF_OTHER_PATTERNS)
    except ResourceError as error:
        raise ResourceError(f'{error} Tune for this matrix, or with space={{"format": "csr"}}.') from None
