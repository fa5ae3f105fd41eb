"""Chains as the tuner sees them: a space, a problem to time, and a description."""

from dataclasses import dataclass

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import ScheduleError as StockScheduleError
from tvm.target import Target

from tvm_dsm.dense.analyzer import analyze
from tvm_dsm.dense.chain import read_chain
from tvm_dsm.dense.plan import Plan
from tvm_dsm.dense.reference import chain_reference
from tvm_dsm.dense.traffic import Traffic, floor_us, traffic
from tvm_dsm.errors import PatternError
from tvm_dsm.ir.expressions import dtype_of
from tvm_dsm.ir.graph import shape_of
from tvm_dsm.ir.loops import entry, private_copy, thread_tag
from tvm_dsm.runtime.signature import Param
from tvm_dsm.runtime.target import HOPPER, gpu_architecture
from tvm_dsm.search.family import Family, Options
from tvm_dsm.search.problem import Case, random_array

from .chain_sketches import normalise
from .chain_space import ChainSpace


def chain_family(mod: tvm.IRModule, target: Target, options: Options) -> Family:
    if gpu_architecture(target) != HOPPER:
        raise PatternError(f"the plans for dense chains need the target {HOPPER}")
    chain = read_chain(entry(mod))
    if any(thread_tag(loop) or len(loop.annotations) for nest in chain.graph.nests for loop in nest.loops):
        raise PatternError("it is already scheduled")
    try:
        normalise(Schedule(private_copy(mod)), chain)
    except StockScheduleError:
        raise PatternError("TVM cannot inline its elementwise blocks, or flatten its batch axes") from None
    return Family(
        ChainSpace(chain, options.pins, options.deterministic), ChainProblem(mod), floor_us(chain.size), _describe
    )


def _describe(func: tirx.PrimFunc) -> tuple[Plan, Traffic]:
    chain = read_chain(func)
    plan = analyze(chain)
    return plan, traffic(chain.size, plan)


@dataclass(frozen=True)
class ChainProblem:
    """Random operands, scaled so that each sum stays near 1. The weights are cold, as in a whole model."""

    mod: tvm.IRModule

    def case(self) -> Case:
        chain = read_chain(entry(self.mod))
        matrices = (part for stage in chain.stages for weights in stage.weights for part in weights.parts)
        scales = {matrix.buffer: matrix.cols**-0.5 for matrix in matrices}
        arrays = [
            random_array(Param(param.name, shape_of(param), dtype_of(param)), i, scales.get(i, 1.0))
            for i, param in enumerate(chain.graph.params)
        ]
        return Case(arrays, {chain.output: chain_reference(chain, arrays)}, set(scales))
