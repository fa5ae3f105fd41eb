"""Chains as the tuner sees them: a space, a problem to time, and a description."""

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import ScheduleError as StockScheduleError
from tvm.target import Target

from tvm_dsm.dense.analyzer import analyze
from tvm_dsm.dense.canonical import CANONICAL
from tvm_dsm.dense.chains import chain_size, check_chain
from tvm_dsm.dense.plan import Plan
from tvm_dsm.dense.problem import StagesProblem, unscheduled_stages
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.dense.traffic import Traffic, floor_us, least_bytes, least_weight_bytes, traffic
from tvm_dsm.errors import PatternError
from tvm_dsm.ir.definitions import shape_of, size_of
from tvm_dsm.ir.loops import entry, private_copy
from tvm_dsm.ir.stages import StageGraph
from tvm_dsm.search.family import Family, Options

from .chain_sketches import normalise
from .chain_space import ChainSpace

_NEARLY_ALL = 0.98


def chain_family(mod: tvm.IRModule, target: Target, options: Options) -> Family:
    graph, is_part = check_chain(unscheduled_stages(mod, target)), CANONICAL in entry(mod).attrs
    if not is_part and not _has_plain_loops(graph):
        raise PatternError("its blocks are not those of plain products, so it has to be partitioned first")
    try:
        normalise(Schedule(private_copy(mod)), graph)
    except StockScheduleError:
        raise PatternError("TVM cannot inline its elementwise blocks, or flatten its batch axes") from None
    space = ChainSpace(graph, options.pins, options.deterministic, follows_ours=is_part)
    # Only the weights are timed cold, and a mask may spare attention's.
    holds = least_weight_bytes(space.size) > _NEARLY_ALL * least_bytes(space.size) and not space.size[-1].softmax
    return Family(space, StagesProblem(mod), floor_us(space.size), _describe, floor_holds=holds)


def _has_plain_loops(graph: StageGraph) -> bool:
    """Whether each product and each result is a matrix with its columns last, and all of those are used."""
    for stage, size in zip(graph.contractions, chain_size(graph), strict=True):
        shapes = [(shape_of(each.buffer) or (1,))[-1] * stage.rows == size_of(each.buffer) for each in stage.products]
        is_used = sum(size_of(each.buffer) for each in stage.products) == size.sums
        if (
            size.scattered
            or size.transform
            or size.softmax
            or not (is_used and all(shapes) and all(p.indices for p in stage.products))
        ):
            return False
    return shape_of(graph.outputs[0])[-1:] == (graph.contractions[-1].cols,)


def _describe(func: tirx.PrimFunc) -> tuple[Plan, Traffic]:
    graph = read_stages(func)
    plan = analyze(graph)
    return plan, traffic(chain_size(graph), plan)
