"""Sparse products as the tuner sees them: a space, a problem to time, and a description."""

import functools
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import Executor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.target import Target

from tvm_dsm.errors import PatternError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.ir.loops import entry
from tvm_dsm.runtime.device import current_gpu
from tvm_dsm.runtime.signature import Param, Signature
from tvm_dsm.runtime.target import HOPPER, gpu_architecture
from tvm_dsm.search.family import Family, Options
from tvm_dsm.search.problem import Case, random_array
from tvm_dsm.sparse.codegen.function import Recipe
from tvm_dsm.sparse.formats.arrays import Packed
from tvm_dsm.sparse.formats.packing import format_of, pack
from tvm_dsm.sparse.formats.pattern import Pattern, Rows
from tvm_dsm.sparse.formats.plan import SparsePlan
from tvm_dsm.sparse.formats.statistics import Statistics
from tvm_dsm.sparse.kernel import constants
from tvm_dsm.sparse.logical import is_sparse_function, workload_of
from tvm_dsm.sparse.notation.product import SparseProduct
from tvm_dsm.sparse.reference import reference
from tvm_dsm.sparse.schedule import read_plan
from tvm_dsm.sparse.workload import Workload

from .sparse_space import SparseSpace

_TF32_TOLERANCE = 2e-3
_KEPT_ENTRIES = 1 << 27
_MEMORY_AN_ENTRY = 600  # bytes of the host's for each that is kept, as several may be converted at once
_SECONDS_AN_ENTRY, _SECONDS_A_TERM = 1e-6, 4e-9


def sparse_family(mod: tvm.IRModule, target: Target, options: Options) -> Family:
    if not is_sparse_function(entry(mod)):
        raise PatternError("it is not from tvm_dsm.sparse.compute")
    workload, architecture = workload_of(mod), gpu_architecture(target)
    product, rows = workload.product, Rows.of(workload.product, workload.pattern)
    space = SparseSpace(product, Statistics(rows), target, options)

    def describe(func: tirx.PrimFunc) -> tuple[SparsePlan, str]:
        plan = read_plan(func)
        slots = sum(load.slots for _, load in space.loads.of(plan)) / max(1, workload.pattern.nnz)
        return (
            plan,
            f"{space.loads.least_bytes / 1e6:.3g} MB of operands; the format has about {slots:.2f} slots an entry",
        )

    def conversion_us(plan: SparsePlan) -> float:
        """With the time to order the rows, which tuning has already done."""
        started = time.perf_counter()
        pack(product, plan, Rows(rows.starts, rows.cols, rows.positions), bool(architecture)).values(workload.stored)
        return 1e6 * (time.perf_counter() - started)

    # Operands that fit in L2 can beat the time of DRAM.
    streams = architecture == HOPPER and space.loads.least_bytes > current_gpu().l2_bytes
    floor = (space.loads.least_bytes - current_gpu().l2_bytes) / current_gpu().dram_bytes_per_us if streams else None
    pattern = workload.pattern if product.scatters else workload.pattern.canonical
    problem = SparseProblem(product.to_json(), pattern, options.allow_tf32)
    return Family(space, problem, floor, describe, conversion_us)


@dataclass(frozen=True)
class SparseProblem:
    """The real pattern, with random values: a record holds for any values, and the user's could hide a fault."""

    product: str
    pattern: Pattern
    allow_tf32: bool

    @property
    def extra_seconds(self) -> float:
        """To convert the matrix, and for a few calls on one slow core."""
        product = SparseProduct.from_json(self.product)
        width = math.prod(n for index, n in product.extents.items() if index not in product.sparse.indices)
        return self.pattern.nnz * (_SECONDS_AN_ENTRY + _SECONDS_A_TERM * width)

    def case(self) -> Case:
        product = SparseProduct.from_json(self.product)
        values = random_array(Param("values", (self.pattern.nnz,), product.dtype), 0)
        dense = {
            each.name: random_array(
                Param(each.name, product.array_shape(each, self.pattern.nnz), product.dtype_of(each.name)), 1 + i
            )
            for i, each in enumerate(product.dense_operands)
        }
        expected, rows = reference(Workload(product, self.pattern, values), dense), Rows.of(product, self.pattern)
        packer = _Conversions(product, self.pattern, rows, values)
        arrays = [*dense.values(), np.zeros(expected.shape, numpy_dtype(product.dtype_of(product.output.name)))]
        tolerance = _TF32_TOLERANCE if self.allow_tf32 and product.dtype == "float32" else None
        return Case(arrays, {len(dense): expected}, (), packer.constants, tolerance, packer.prepare)


class _Conversions:
    """Keeps the latest conversions, which candidates of one format share."""

    def __init__(self, product: SparseProduct, pattern: Pattern, rows: Rows, values: np.ndarray) -> None:
        self._product, self._pattern, self._rows, self._values = product, pattern, rows, values
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._room = max(1, min(64, min(_KEPT_ENTRIES, memory // _MEMORY_AN_ENTRY) // max(1, pattern.nnz)))
        self._converted = functools.lru_cache(self._room)(self._convert)

    def constants(self, signature: Signature) -> list[Any]:
        return constants(signature, self._pattern, *self._converted(*_format(signature)))

    def prepare(self, signatures: Sequence[Signature], threads: Executor) -> None:
        formats = list(dict.fromkeys(map(_format, signatures)))[: self._room]
        wait([threads.submit(self._converted, *each) for each in formats])

    def _convert(self, plan: SparsePlan, on_gpu: bool) -> tuple[Packed, np.ndarray]:
        if self._room == 1:  # of a matrix so large, two at once might not fit
            self._converted.cache_clear()
        packed = pack(self._product, plan, self._rows, on_gpu)
        return packed, packed.values(self._values)


def _format(signature: Signature) -> tuple[SparsePlan, bool]:
    on_gpu = bool(signature.architecture)
    return format_of(Recipe.from_json(signature.recipe).plan, on_gpu), on_gpu
