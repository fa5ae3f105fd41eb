"""Reductions along rows, such as a softmax or a norm, as the tuner sees them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tvm_dsm.dense.canonical import CANONICAL
from tvm_dsm.dense.problem import StagesProblem, unscheduled_stages
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.dense.row_analyzer import analyze_rows
from tvm_dsm.dense.row_plans import (
    CLUSTERS,
    LANES,
    ROWS,
    RowPlan,
    row_estimate,
    row_floor_us,
    row_needs,
    sensible_plans,
)
from tvm_dsm.dense.sizes import row_size
from tvm_dsm.dense.traffic import Traffic
from tvm_dsm.errors import OptionError, PatternError, ScheduleError
from tvm_dsm.ir.definitions import Definition
from tvm_dsm.ir.loops import Expr, contains, entry
from tvm_dsm.ir.stages import RowStage, StageGraph
from tvm_dsm.runtime.device import current_gpu
from tvm_dsm.schedule import cluster_bind, dsm_all_exchange
from tvm_dsm.search.family import Family, Options
from tvm_dsm.space.choice import Choice, Estimate, Knobs, Surroundings, allows
from tvm_dsm.space.pins import narrowed

_NO_ROWS = "it is not reductions along the same rows"


def row_family(mod: tvm.IRModule, target: Target, options: Options) -> Family:
    graph = unscheduled_stages(mod, target)
    stage = _only_stage(graph)
    if not (stage.reductions or CANONICAL in entry(mod).attrs):  # a part may be a short sum that has been unrolled
        raise PatternError(_NO_ROWS)
    if not all(_has_plain_loops(graph, each.block) for each in stage.reductions):
        raise PatternError("its reductions do not have plain loops of their own, so it has to be partitioned first")
    return Family(RowSpace(stage, options.pins or {}), StagesProblem(mod), row_floor_us(row_size(stage)), _describe)


class RowSpace:
    version = "rows1"
    uncertainty = 0.1

    def __init__(self, stage: RowStage, pins: Mapping[str, Any]) -> None:
        self._stage, self._size = stage, row_size(stage)
        self._sensible = dict.fromkeys(sensible_plans(self._size))
        knobs = {"lanes": LANES, "rows": ROWS, "cluster": CLUSTERS}
        self.sketches: Mapping[str, Knobs] = narrowed({"register": knobs}, pins, "placement")
        self.searched: Mapping[str, Knobs] = self.sketches

    def starts(self) -> Sequence[Choice]:
        choices = (Choice.of("register", asdict(plan)) for plan in self._sensible)
        if not (found := [choice for choice in choices if allows(self, choice)]):
            raise OptionError("No plan in the given space suits these rows. Pin fewer decisions, or other values.")
        return found

    def plan(self, choice: Choice) -> RowPlan:
        if (plan := RowPlan(**dict(choice.values))) not in self._sensible:
            raise ScheduleError("Half of its threads or more would be idle.")
        row_needs(self._size, plan)
        return plan

    def estimate(self, choice: Choice) -> Estimate:
        return Estimate(*row_estimate(self._size, self.plan(choice)))

    def surroundings(self) -> Surroundings:
        return Surroundings(current_gpu().features)

    def features(self, choice: Choice) -> Mapping[str, np.ndarray]:
        plan = self.plan(choice)
        return {"rows": np.array([*map(math.log2, astuple(plan)), math.log2(plan.lanes * plan.cluster)])}

    def schedule(self, sch: Schedule, knobs: Mapping[str, Expr], sketch: str) -> None:
        """Each reduction deals a row's columns to a cluster's threads, which all get the result."""
        for each in self._stage.leading_blocks:
            block = sch.get_sblock(each.name)
            loops, count = sch.get_loops(block), len(each.axes) - (not each.summed)
            rows, cols = (sch.fuse(*each) if each[1:] else each[0] for each in (loops[:count], loops[count:]))
            grid, within = sch.split(rows, [None, knobs["rows"]])
            part, _, lane = sch.split(cols, [knobs["cluster"], None, knobs["lanes"]])
            for loop, axis in ((grid, "blockIdx.x"), (within, "threadIdx.y"), (lane, "threadIdx.x")):
                sch.bind(loop, axis)
            cluster_bind(sch, part)
            if each.summed:
                dsm_all_exchange(sch, block, part)


def _only_stage(graph: StageGraph) -> RowStage:
    stage, *others = graph.stages
    if others or not isinstance(stage, RowStage):
        raise PatternError(_NO_ROWS)
    return stage


def _has_plain_loops(graph: StageGraph, block: Definition) -> bool:
    """One for each axis, with the rows outside. A schedule finds the block by its name."""
    nest, others = block.nest, [each for each in graph.nests if each is not block.nest]
    if not (nest and block.axes) or any(each.name == nest.name or each.is_under(nest.loops[0]) for each in others):
        return False
    extents = [extent for _, extent in (*block.axes, *block.summed)]
    inner = nest.loops[len(block.axes) :]
    is_sorted = all(contains(inner, loop) for loop in nest.loops_over(nest.reduced))
    return is_sorted and [int(loop.extent) for loop in nest.loops] == extents


def _describe(func: tirx.PrimFunc) -> tuple[RowPlan, Traffic]:
    stage = _only_stage(read_stages(func))
    size, plan = row_size(stage), analyze_rows(stage)
    return plan, Traffic.of(row_needs(size, plan), size.input_bytes + size.output_bytes)
