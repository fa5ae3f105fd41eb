"""The kernel of a program, which holds the matrix as each of its sparse steps packs it."""

import functools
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
from .kernel import MatrixKernel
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
    @functools.cached_property
    def _steps(self) -> Steps:
        return Steps.of(self._generic.signature)

    def _products(self, whole: Any) -> list[tuple[SparseProduct, Signature]]:
        shape, steps = whole.sparse_shape, self._steps
        if steps.has_dense and 0 in shape:
            raise ArgumentError(f"A program with dense steps needs rows and columns, and the matrix is {shape}.")
        return [(replace(x.with_sparse_shape(shape), entry_order=whole.entry_order), own) for x, own in steps.sparse]

    def _leading(self, numbers: dict[str, int]) -> list[Any]:
        self._check(shape := tuple(numbers[name] for name in self._product.sizes))
        return [*shape, numbers[ENTRIES]]

    def _with(self, workload: Workload) -> Self:
        self._check(workload.pattern.shape)
        return super()._with(workload)

    def _check(self, shape: tuple[int, ...]) -> None:
        if self._steps.is_fixed and shape != self._pattern.shape:
            raise ArgumentError(
                f"The program has a product along a whole axis, and needs the shape {self._pattern.shape}."
            )

    def _export(self, path: Path) -> None:
        about = [self._product.to_json(), [each.numbers for each in self._all_packed]]
        arrays = {"about": np.frombuffer(json.dumps(about, default=int).encode(), np.uint8)}
        arrays |= {"coords": np.array(self._pattern.coords), "values": self.workload.values.view(np.uint8)}
        for i, each in enumerate(self._all_packed):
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
