"""The Postproc that prunes illegal schedules."""

from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

from tvm_dsm.errors import ScheduleError
from tvm_dsm.ir.loops import entry
from tvm_dsm.runtime.target import HOPPER, gpu_architecture
from tvm_dsm.space.choice import allows, recorded
from tvm_dsm.space.task import task_of

from .families import lowering_of


@derived_object
class VerifyPlan(ms.postproc.PyPostproc):
    """Refuses a schedule of our rules that the target cannot run, such as one that overflows a level of memory."""

    def __init__(self) -> None:
        super().__init__()
        self._architecture: str | None = HOPPER
        self._context = 0

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._architecture = gpu_architecture(context.target)
        self._context = context.__chandle__()

    def apply(self, sch: Schedule) -> bool:
        if (found := recorded(sch.trace)) is None:
            return True
        if task := task_of(self._context):  # its space also knows the pattern, and what a user has pinned
            return allows(task.space, found[1])
        try:
            lowering_of(func := entry(sch.mod)).check(func, self._architecture)
        except ScheduleError:
            return False
        return True

    def clone(self) -> ms.Postproc:
        return VerifyPlan()
