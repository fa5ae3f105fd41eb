"""Sparse chains as the tuner sees them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tvm_dsm.errors import OptionError, ScheduleError
from tvm_dsm.ir.arithmetic import ceil_div
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.ir.loops import Expr, entry
from tvm_dsm.runtime.device import current_gpu
from tvm_dsm.runtime.signature import Param, Signature
from tvm_dsm.runtime.target import gpu_architecture
from tvm_dsm.search.family import Family, Options
from tvm_dsm.search.problem import TOLERANCES, Case, random_array
from tvm_dsm.space.choice import Choice, Estimate, Knobs, Surroundings
from tvm_dsm.space.pins import narrowed
from tvm_dsm.sparse.chains.chain import KNOBS, SparseChain, StripPlan, read_strip_plan, workloads_of
from tvm_dsm.sparse.chains.lowering import packed_steps
from tvm_dsm.sparse.cpu.cost import cpu_estimate
from tvm_dsm.sparse.formats.pattern import Rows
from tvm_dsm.sparse.formats.plan import SparsePlan
from tvm_dsm.sparse.formats.statistics import Statistics
from tvm_dsm.sparse.gpu.cost import gpu_estimate
from tvm_dsm.sparse.reference import reference
from tvm_dsm.sparse.workload import Workload

from .sparse_space import SparseSpace


def sparse_chain_family(mod: tvm.IRModule, target: Target, options: Options) -> Family:
    chain, workloads = SparseChain.of(entry(mod)), workloads_of(mod)
    own = [SparseSpace(x.product, Statistics(Rows.of(x.product, x.pattern)), target, Options()) for x in workloads]
    least = sum(each.loads.least_bytes for each in own) - 2 * own[0].loads.output_bytes

    def describe(func: tirx.PrimFunc) -> tuple[StripPlan, str]:
        return read_strip_plan(func), f"{least / 1e6:.3g} MB of operands"

    space = SparseChainSpace(chain, own, gpu_architecture(target), options.pins or {})
    return Family(space, SparseChainProblem(chain, workloads), None, describe)


class SparseChainSpace:
    """Both products are CSR, with the same loops."""

    version = "sparse_chain1"
    uncertainty = 0.1

    def __init__(
        self, chain: SparseChain, spaces: Sequence[SparseSpace], architecture: str | None, pins: Mapping[str, Any]
    ) -> None:
        self._chain, self._spaces, self._architecture = chain, spaces, architecture
        knobs = {name: own for name, own in spaces[0].sketches["csr"].items() if name in KNOBS}
        if architecture:
            lanes = tuple(n for n in (1, 2, 4, 8, 16, 32) if n <= knobs["lanes"][-1])
            knobs |= {"lanes": lanes, "repeat": knobs["repeat"][:2], "threads": (256, 512, 1024)}
        self.sketches: Mapping[str, Knobs] = narrowed({"csr": knobs}, pins, "format")
        self.searched: Mapping[str, Knobs] = self.sketches

    def starts(self) -> Sequence[Choice]:
        knobs, found = self.sketches["csr"], []
        for values in itertools.product(*knobs.values()):
            with contextlib.suppress(ScheduleError):
                self.plan(choice := Choice("csr", tuple(zip(knobs, values, strict=True))))
                found.append(choice)
        if not found:
            raise OptionError("No plan in the given space keeps this hidden layer on chip.")
        return found

    def plan(self, choice: Choice) -> StripPlan:
        self._chain.check(plan := StripPlan(SparsePlan("csr", **dict(choice.values))), self._architecture)
        return plan

    def estimate(self, choice: Choice) -> Estimate:
        """That of the two products strip by strip, as far as the strips keep the threads or the SMs busy."""
        plan, estimate = self.plan(choice), gpu_estimate if self._architecture else cpu_estimate
        total = sum(estimate(each.loads, replace(plan.loops, strips_outside=1))[0] for each in self._spaces)
        workers = current_gpu().sms if self._architecture else plan.loops.threads
        strips = self._chain.up.width / plan.width
        return Estimate(total * workers * ceil_div(math.ceil(strips), workers) / strips, {})

    def surroundings(self) -> Surroundings:
        return Surroundings(self._spaces[0].surroundings().hardware)

    def features(self, choice: Choice) -> Mapping[str, np.ndarray]:
        return {"loops": np.log2([value for _, value in choice.values])}

    def schedule(self, sch: Schedule, knobs: Mapping[str, Expr], sketch: str) -> None:
        root = sch.get_sblock(entry(sch.mod).body.block.name_hint)
        for name, value in knobs.items():
            sch.annotate(root, f"sparse.{name}", value)


@dataclass(frozen=True, eq=False)
class SparseChainProblem:
    """The real patterns, with random values that keep each layer's near 1."""

    chain: SparseChain
    workloads: Sequence[Workload]

    def case(self) -> Case:
        chain, dtype = self.chain, self.chain.up.dtype
        arrays = [random_array(Param("", own.shape(x), dtype), 2 + i) for i, (own, x) in enumerate(chain.inputs)]
        workloads, last = list[Workload](), dict[str, np.ndarray]()
        for seed, (product, own) in enumerate(zip((chain.up, chain.down), self.workloads, strict=True)):
            scale = max(1, own.pattern.nnz / max(1, product.row_count)) ** -0.5
            workloads.append(
                Workload(product, own.pattern, random_array(Param("", (own.pattern.nnz,), dtype), seed, scale))
            )
            dense = {x.name: array for (whose, x), array in zip(chain.inputs, arrays, strict=True) if whose is product}
            expected = reference(workloads[-1], dense | last)
            last = {chain.hidden: expected.astype(numpy_dtype(dtype))}

        @functools.lru_cache(1)
        def constants(signature: Signature) -> list[Any]:
            return [each for hidden, _ in packed_steps(signature, workloads) for each in hidden]

        out = np.zeros(expected.shape, numpy_dtype(dtype))
        return Case([*arrays, out], {len(arrays): expected}, (), constants, 2 * TOLERANCES[dtype])  # it rounds twice
