"""The kernel of a program, which holds the matrix as each of its sparse steps packs it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tvm_dsm.errors import ArgumentError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.runtime.binary import Binary, export, exported_arrays
from tvm_dsm.runtime.signature import Signature

from .formats.arrays import Packed
from .formats.pattern import Pattern
from .kernel import MatrixKernel, constants, numbers_of, packed_for
from .notation.product import ENTRIES, SparseProduct
from .notation.program import Program
from .workload import Workload

RECIPE = "program "
"""How its signature's recipe starts."""


@dataclass(frozen=True, eq=False)
class Steps:
    """What a linked function needs to know of its steps."""

    sparse: Sequence[tuple[SparseProduct, Signature]]
    has_dense: bool
    is_fixed: bool
    """Whether it serves only one shape of the matrix."""

    def to_recipe(self) -> str:
        sparse = [(product.to_json(), signature.to_json()) for product, signature in self.sparse]
        return RECIPE + json.dumps([sparse, self.has_dense, self.is_fixed])

    @staticmethod
    def of(signature: Signature) -> "Steps":
        sparse, *kinds = json.loads(signature.recipe.removeprefix(RECIPE))
        return Steps([(SparseProduct.from_json(product), Signature.from_json(own)) for product, own in sparse], *kinds)


class ProgramKernel(MatrixKernel):
    def __init__(self, built: Binary, workload: Workload, packed: Sequence[Packed] = ()) -> None:
        pattern, numbers, steps = workload.pattern, numbers_of(workload.pattern), Steps.of(built.signature)
        if steps.has_dense and 0 in pattern.shape:
            raise ArgumentError(
                f"A program with dense steps needs rows and columns, and the matrix is {pattern.shape}."
            )
        order = workload.product.entry_order
        products = [replace(each.with_sparse_shape(pattern.shape), entry_order=order) for each, _ in steps.sparse]
        pairs = list(zip(products, (signature for _, signature in steps.sparse), strict=True))
        self._steps, self._packed = steps, packed or [packed_for(own, product, pattern) for product, own in pairs]
        hidden: list[Any] = [*pattern.shape, numbers[ENTRIES]]
        for (product, signature), each in zip(pairs, self._packed, strict=True):
            hidden += constants(signature, pattern, each, each.values(replace(workload, product=product).stored))
        super().__init__(built, workload, hidden)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramKernel, (self._generic, self.workload, self._packed)

    def _with(self, workload: Workload) -> Self:
        if self._steps.is_fixed and workload.pattern.shape != self._pattern.shape:
            raise ArgumentError(
                f"The program has a product along a whole axis, and needs the shape {self._pattern.shape}."
            )
        return type(self)(self._generic, workload, self._packed if workload.pattern is self._pattern else ())

    def _export(self, path: Path) -> None:
        about = [self._product.to_json(), [each.numbers for each in self._packed]]
        arrays = {"about": np.frombuffer(json.dumps(about, default=int).encode(), np.uint8)}
        arrays |= {"coords": np.array(self._pattern.coords), "values": self.workload.values.view(np.uint8)}
        for i, each in enumerate(self._packed):
            arrays |= {f"index{i}": each.index, f"sources{i}": each.sources}
        export(self._generic, path, arrays)

    @staticmethod
    def of_export(built: Binary, path: Path) -> "ProgramKernel":
        about, coords, values = exported_arrays(path, ("about", "coords", "values"))
        text, numbers = json.loads(about.tobytes())
        program = Program.from_json(text)
        workload = Workload(
            program, Pattern(program.sparse_shape, tuple(coords)), values.view(numpy_dtype(program.dtype))
        )
        arrays = (exported_arrays(path, (f"index{i}", f"sources{i}")) for i in range(len(numbers)))
        packed = [Packed(index, sources, own) for (index, sources), own in zip(arrays, numbers, strict=True)]
        return ProgramKernel(built, workload, packed)
