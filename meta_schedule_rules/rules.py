"""The ScheduleRules."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import SBlockRV
from tvm.target import Target

from tvm_dsm.errors import PatternError
from tvm_dsm.ir.loops import entry, private_copy
from tvm_dsm.runtime.target import usable_cores
from tvm_dsm.search.family import Family, Options
from tvm_dsm.space.choice import Space, apply
from tvm_dsm.space.task import Task, announce
from tvm_dsm.sparse.chains.chain import is_sparse_chain
from tvm_dsm.sparse.logical import identity_of

from .chain_family import chain_family
from .row_family import row_family
from .sparse_chain_family import sparse_chain_family
from .sparse_family import sparse_family


class _FamilyRule(ms.schedule_rule.PyScheduleRule):
    """Gives one design space for each sketch. It acts at the root block, and leaves other functions as they are."""

    def __init__(self) -> None:
        super().__init__()
        self.space: Space | None = None
        self.target: Target | None = None
        self._context: int | None = None

    def within(self, space: Space | None) -> ms.ScheduleRule:
        rule = self.another()
        rule.space = space
        return rule

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self.target, self._context = context.target, context.__chandle__()

    def apply(self, sch: Schedule, block: SBlockRV) -> list[Schedule]:
        if not sch.get(block).same_as(entry(sch.mod).body.block):
            return [sch]
        try:
            space = self.space or self.family(sch.mod, self.target, Options()).space
        except PatternError:
            return [sch]
        if self.space is None and self._context is not None:
            self._task = Task(space)
            announce(self._context, self._task)
        firsts = {choice.sketch: choice for choice in reversed(space.starts())}
        with ThreadPoolExecutor(usable_cores()) as threads:  # TVM schedules without Python's lock
            copies = ((space, each, Schedule(private_copy(sch.mod))) for each in firsts.values())
            return [each.result() for each in [threads.submit(copy_context().run, apply, *args) for args in copies]]

    def clone(self) -> ms.ScheduleRule:
        return self.within(self.space)


@derived_object
class FuseChain(_FamilyRule):
    """For a GEMM or a chain: a design space for each placement of the hidden layer."""

    def family(self, mod: tvm.IRModule, target: Target, options: Options) -> Family:
        return chain_family(mod, target, options)

    def another(self) -> ms.ScheduleRule:
        return FuseChain()


@derived_object
class ReduceRows(_FamilyRule):
    """For reductions along rows, such as a softmax or a norm: the threads and the CTAs that share a row."""

    def family(self, mod: tvm.IRModule, target: Target, options: Options) -> Family:
        return row_family(mod, target, options)

    def another(self) -> ms.ScheduleRule:
        return ReduceRows()


@derived_object
class SparseFormats(_FamilyRule):
    """For a module from `tvm_dsm.sparse.compute`: a design space for each format."""

    def __init__(self, mod: tvm.IRModule | None = None) -> None:
        """Stock `tune_tir` drops the matrix from its module, so give the rule the whole module there."""
        _FamilyRule.__init__(self)
        self._whole = mod

    def family(self, mod: tvm.IRModule, target: Target, options: Options) -> Family:
        if is_sparse_chain(entry(mod)):
            return sparse_chain_family(mod, target, options)
        is_same = self._whole is not None and identity_of(entry(mod)) == identity_of(entry(self._whole))
        return sparse_family(self._whole if is_same else mod, target, options)

    def another(self) -> ms.ScheduleRule:
        return SparseFormats(self._whole)
