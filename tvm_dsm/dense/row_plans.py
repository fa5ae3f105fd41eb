"""Plans for a row stage: how many threads and CTAs share a row, whether that fits, and what it costs."""

import itertools
from dataclasses import dataclass

from ..codegen.cta import BARRIER_BYTES
from ..codegen.sm90.resources import Needs
from ..codegen.sm90.row_teams import IN_FLIGHT, RowTeams
from ..errors import ResourceError, ScheduleError
from ..ir.arithmetic import ceil_div
from ..runtime.device import cached_per_gpu, current_gpu
from .sizes import RowSize

LANES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
CLUSTERS = (1, 2, 4, 8, 16)
_WORKING_REGISTERS = 32

# Microseconds, and bytes or instructions for each of them on one SM. They are estimates, which trials correct.
_LAUNCH, _LOAD, _MERGE, _EXCHANGE, _PER_CTA = 1.0, 0.55, 0.06, 0.3, 0.0007
_INTAKE, _ISSUE, _PER_PASS = 7e4, 1.7e5, 7


@dataclass(frozen=True)
class RowPlan:
    """A CTA has `rows` rows, with `lanes` threads for each. The CTAs of a cluster share those rows."""

    lanes: int
    rows: int = 1
    cluster: int = 1

    @property
    def threads(self) -> int:
        return self.lanes * self.rows

    def __str__(self) -> str:
        shared = f", in each of a cluster's {self.cluster} CTAs" if self.cluster > 1 else ""
        return f"one kernel: {self.lanes} threads for a row{shared}" + f", {self.rows} rows in a CTA" * (self.rows > 1)


def holds_rows(size: RowSize, plan: RowPlan) -> bool:
    """Whether a thread keeps all that it fetches in registers, and so reads it once."""
    kept = size.all_words + size.placed.count("register") * size.width
    return _per_thread(size, plan) * kept <= min(2 * IN_FLIGHT, _most_registers(plan) - _WORKING_REGISTERS)


def row_needs(size: RowSize, plan: RowPlan) -> Needs:
    """Raises ScheduleError if the plan is illegal or does not fit."""
    gpu, elements = current_gpu(), _per_thread(size, plan) * size.width
    if plan.threads > 1024 or plan.threads % 32 or (plan.lanes % 32 and (32 % plan.lanes or plan.cluster > 1)):
        raise ScheduleError(
            f"A CTA has {plan.threads} threads, {plan.lanes} for each row. Give it a multiple of 32, up to 1,024, "
            "and give each row whole warps, or with no cluster a part of one."
        )
    if plan.cluster > gpu.max_cluster:
        raise ResourceError(f"The cluster has {plan.cluster} CTAs, and at most {gpu.max_cluster} fit. Shrink it.")
    if (registers := size.placed.count("register") * elements) > 3 * _most_registers(plan) // 4:
        raise ResourceError("A thread's part of the row overflows its registers. Use more CTAs, or shared memory.")
    holds = holds_rows(size, plan)
    own = Needs(
        shared=BARRIER_BYTES + size.placed.count("shared") * 4 * elements * plan.threads,
        registers=registers + _WORKING_REGISTERS + (_per_thread(size, plan) * size.all_words if holds else IN_FLIGHT),
        warps=plan.threads // 32,
        l2=size.input_bytes * (1 if holds else len(size.words)) + size.output_bytes,
    )
    needs = Needs.total(own, RowTeams.needs(size.reductions, plan.threads, plan.lanes, plan.cluster))
    if needs.shared > gpu.shared_per_cta:
        raise ResourceError(
            f"A CTA's part of the row needs {ceil_div(needs.shared, 1024)} KB of shared memory, and there are "
            f"{gpu.shared_per_cta >> 10} KB. Use a larger cluster."
        )
    return needs._replace(dsm=needs.sent * ctas_of(size, plan))


def ctas_of(size: RowSize, plan: RowPlan) -> int:
    return ceil_div(size.rows, plan.rows) * plan.cluster


def row_floor_us(size: RowSize) -> float:
    return (size.input_bytes + size.output_bytes) / current_gpu().dram_bytes_per_us


def row_estimate(size: RowSize, plan: RowPlan) -> tuple[float, dict[str, float]]:
    """The time, and the terms that it comes from. Raises ScheduleError for an illegal plan."""
    gpu, needs, ctas, runs = current_gpu(), row_needs(size, plan), ctas_of(size, plan), _per_thread(size, plan)
    load = ceil_div(ctas, gpu.sms)
    at_once = max(1, min(32, 64 // needs.warps, 4 * gpu.registers_per_partition // (plan.threads * needs.registers)))
    loads = 1 if holds_rows(size, plan) else sum(ceil_div(runs * max(4, words), IN_FLIGHT) for words in size.words)
    issued = runs * size.width * _PER_PASS * len(size.words) + 40 * len(size.words)
    merges = size.reductions * _MERGE * (plan.lanes.bit_length() / 6 + 2 * (plan.lanes > 32))
    limits = {
        "dram": row_floor_us(size),
        "intake": load * needs.l2 / ctas / _INTAKE,
        "issue": load * max(plan.threads, 128) * issued / _ISSUE,
        "latency": ceil_div(load, at_once) * (loads * _LOAD + merges + needs.exchanges * _EXCHANGE),
    }
    return _LAUNCH + _PER_CTA * ctas + sum(each**2 for each in limits.values()) ** 0.5, limits


def sensible_plans(size: RowSize) -> list[RowPlan]:
    """Those with no idle half of a team, or of a CTA's rows."""
    plans = itertools.starmap(RowPlan, itertools.product(LANES, ROWS, CLUSTERS))
    return [
        plan
        for plan in plans
        if plan.threads <= 1024
        and (plan.lanes * plan.cluster < 2 * size.cols // size.width or plan.lanes * plan.cluster == 1)
        and (plan.threads == 32 or (plan.threads > 32 and plan.rows < 2 * size.rows))
        and (plan.cluster == 1 or (plan.lanes >= 128 and plan.rows == 1 and plan.cluster <= current_gpu().max_cluster))
    ]


@cached_per_gpu(1 << 8)
def usual_plan(size: RowSize) -> RowPlan:
    """For a row stage that is not tuned by itself."""
    return min(sensible_plans(size), key=lambda plan: row_estimate(size, plan)[0])


def _per_thread(size: RowSize, plan: RowPlan) -> int:
    return ceil_div(size.cols // size.width, plan.lanes * plan.cluster)


def _most_registers(plan: RowPlan) -> int:
    return min(256, 4 * current_gpu().registers_per_partition // plan.threads)
