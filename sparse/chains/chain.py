"""A sparse chain as a module, and its plans."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from tvm_dsm.errors import ResourceError, ScheduleError
from tvm_dsm.ir.loops import entry, mark
from tvm_dsm.runtime.device import current_gpu
from tvm_dsm.runtime.target import HOPPER

from ..formats.plan import SparsePlan
from ..functions import chain_function
from ..legality import check
from ..logical import identity_of, product_of, workload_of
from ..notation.parser import Access, accesses
from ..notation.product import SparseProduct
from ..workload import Workload

_CHAIN, _PATTERNS, _STEPS = "sparse.chain", "sparse.patterns", "sparse.chain_steps"
KNOBS = ("vector", "lanes", "repeat", "unroll", "threads")


@dataclass(frozen=True)
class StripPlan:
    """A thread of a CPU, or a CTA, takes a strip of columns through both products, and holds it of the hidden layer."""

    loops: SparsePlan

    @property
    def width(self) -> int:
        return self.loops.lanes * self.loops.repeat * self.loops.vector

    def __str__(self) -> str:
        return f"the hidden layer on chip, in strips of {self.width} columns; {self.loops}"


@dataclass(frozen=True, eq=False)
class SparseChain:
    up: SparseProduct
    down: SparseProduct
    hidden: str
    """The name under which `down` reads the output of `up`."""

    @staticmethod
    def of(func: tirx.PrimFunc) -> "SparseChain":
        up, down, hidden = json.loads(str(func.attrs[_CHAIN]))
        return SparseChain(SparseProduct.from_json(up), SparseProduct.from_json(down), hidden)

    @property
    def inputs(self) -> list[tuple[SparseProduct, Access]]:
        """In the order of the function's parameters. An array that both products read is passed twice."""
        own = [(self.down, each) for each in self.down.dense_operands if each.name != self.hidden]
        return [*((self.up, each) for each in self.up.dense_operands), *own]

    @property
    def has_strips(self) -> bool:
        """Whether each column of the result needs only the same column of the hidden layer."""
        for each in (self.up, self.down):
            is_spmm = each.reduction and each.lane_index and len(each.row_indices) == len(each.col_indices) == 1
            is_simple = each.is_plain and not (each.score or each.has_inner_loops)
            if not (is_spmm and is_simple and each.output.indices == (*each.row_indices, each.lane_index)):
                return False
        uses = {each.indices for each in accesses(self.down.value) if each.name == self.hidden}
        return uses == {(*self.down.col_indices, self.down.lane_index)}

    def held_bytes(self, plan: StripPlan) -> int:
        return self.up.row_count * plan.width * self.up.itemsize

    def check(self, plan: StripPlan, architecture: str | None) -> None:
        for each in (self.up, self.down):
            check(each, plan.loops, architecture)
        if architecture not in (None, HOPPER):
            raise ScheduleError("On a GPU, a sparse chain needs sm_90a.")
        if architecture and self.held_bytes(plan) > current_gpu().shared_per_cta:
            raise ResourceError(f"A strip of the hidden layer does not fit in shared memory: {plan}.")

    def to_json(self) -> str:
        return json.dumps([self.up.to_json(), self.down.to_json(), self.hidden])


def chain_module(steps: Sequence[tvm.IRModule], hidden: str) -> tvm.IRModule | None:
    """Of two sparse products' modules, if they make a chain."""
    up, down = map(entry, steps)
    if not (chain := SparseChain(product_of(up), product_of(down), hidden)).has_strips:
        return None
    attrs = {_CHAIN: chain.to_json(), _PATTERNS: " ".join(identity_of(each)[1] for each in (up, down))}
    func = chain_function(chain.up, chain.down, hidden).with_attr(attrs)
    return tvm.IRModule({"main": func}, attrs={_STEPS: list(steps)})


def is_sparse_chain(func: tirx.PrimFunc) -> bool:
    return _CHAIN in func.attrs


def workloads_of(mod: tvm.IRModule) -> list[Workload]:
    return list(map(workload_of, mod.attrs[_STEPS]))


def read_strip_plan(func: tirx.PrimFunc) -> StripPlan:
    return StripPlan(SparsePlan("csr", **{name: mark(func.body.block, f"sparse.{name}", 1) for name in KNOBS}))
