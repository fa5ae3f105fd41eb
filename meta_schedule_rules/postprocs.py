"""The Postproc that prunes illegal chain schedules."""

from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

from tvm_dsm.dataflow.analyzer import analyze
from tvm_dsm.dataflow.chain import read_chain
from tvm_dsm.errors import ScheduleError
from tvm_dsm.schedule.nest import entry
from tvm_dsm.search.space import recorded


@derived_object
class VerifyPlan(ms.postproc.PyPostproc):
    """Refuses a schedule of `FuseChain` whose cluster is too large, or which overflows a level of memory."""

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        """It needs nothing of the task."""

    def apply(self, sch: Schedule) -> bool:
        if recorded(sch.trace) is None:
            return True
        try:
            analyze(read_chain(entry(sch.mod)))
        except ScheduleError:
            return False
        return True

    def clone(self) -> ms.Postproc:
        return VerifyPlan()
