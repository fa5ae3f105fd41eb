"""Reads the RowPlan that the loops of a row stage's reductions state."""

import math

from ..errors import ScheduleError
from ..ir.loops import Nest, mark, thread_tag
from ..ir.stages import RowStage
from ..schedule import marks
from .row_plans import RowPlan, row_needs, usual_plan
from .sizes import row_size

_USUAL_LANES = 256


def analyze_rows(stage: RowStage) -> RowPlan:
    """Raises ScheduleError if it is illegal or does not fit the device."""
    for nest in filter(None, (getattr(block, "nest", None) for block in stage.blocks)):
        if mark(nest.block, marks.PLACE) not in (None, "register", "shared"):
            raise ScheduleError(f'place: a CTA keeps its part of {nest.name} in "register" or "shared" memory.')
    nests = (each.nest for each in stage.leading_blocks if each.nest)
    plans = {_plan_of(nest) for nest in nests if nest.reduced or any(map(thread_tag, nest.loops))}
    if len(plans) > 1:
        raise ScheduleError("All reductions of a row run in one cluster, so split and bind their loops alike.")
    plan = plans.pop() if plans else usual_plan(row_size(stage))
    row_needs(row_size(stage), plan)
    return plan


def _plan_of(nest: Nest) -> RowPlan:
    across = nest.loops_over(nest.spatial if nest.reduced else nest.spatial[:-1])
    for loop in across:
        if int(loop.extent) > 1 and not thread_tag(loop):
            raise ScheduleError(
                f"Each row of {nest.name} gets its own threads. Bind loop {loop.loop_var.name} to blockIdx."
            )
    rows = math.prod(
        int(loop.extent) for loop in nest.loops if thread_tag(loop) == "threadIdx.y" and not _sums(nest, loop)
    )
    cluster, lanes = 1, []
    for loop in nest.loops:
        if mark(loop, marks.CLUSTER) or mark(loop, marks.EXCHANGE):
            if nest.reduced and mark(loop, marks.EXCHANGE) != marks.ALL_EXCHANGE:
                raise ScheduleError(
                    f"The CTAs of loop {loop.loop_var.name} each hold a part of {nest.name}, and a row's one value "
                    "cannot be scattered. Apply cluster_bind and dsm_all_exchange."
                )
            cluster *= int(loop.extent)
        elif thread_tag(loop) == "threadIdx.x" or (thread_tag(loop).startswith("threadIdx") and _sums(nest, loop)):
            lanes.append(int(loop.extent))
    return RowPlan(math.prod(lanes) if lanes else _USUAL_LANES, rows, cluster)


def _sums(nest: Nest, loop: object) -> bool:
    return any(each.same_as(loop) for each in nest.loops_over(nest.reduced))
