"""The ScheduleRule for chains."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import SBlockRV
from tvm.target import Target

from tvm_dsm.errors import PatternError
from tvm_dsm.schedule.nest import entry, private_copy
from tvm_dsm.search.family import Family
from tvm_dsm.search.space import Space, apply

from .chain_family import chain_family


@derived_object
class FuseChain(ms.schedule_rule.PyScheduleRule):
    """Gives a GEMM or a chain one design space for each placement of its hidden layer.

    It acts at the root block, and leaves any other function as it is.
    """

    def __init__(self) -> None:
        super().__init__()
        self.space: Space | None = None
        self.target: Target | None = None

    def family(self, mod: tvm.IRModule, target: Target, pins: Mapping[str, Any] | None, deterministic: bool) -> Family:
        return chain_family(mod, target, pins, deterministic)

    def within(self, space: Space | None) -> ms.ScheduleRule:
        rule = FuseChain()
        rule.space = space
        return rule

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self.target = context.target

    def apply(self, sch: Schedule, block: SBlockRV) -> list[Schedule]:
        if not sch.get(block).same_as(entry(sch.mod).body.block):
            return [sch]
        try:
            space = self.space or self.family(sch.mod, self.target, None, True).space
        except PatternError:
            return [sch]
        firsts = {choice.sketch: choice for choice in reversed(space.starts())}
        return [apply(space, choice, Schedule(private_copy(sch.mod))) for choice in firsts.values()]

    def clone(self) -> ms.ScheduleRule:
        return self.within(self.space)
