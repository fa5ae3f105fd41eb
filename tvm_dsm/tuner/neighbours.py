"""Times the fastest plans of a model's layers again, between their real neighbours, before the pick."""

import logging
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

from ..dense.problem import StagesProblem
from ..ir.loops import private_copy
from ..runtime.device import planning_for
from ..runtime.driver import gpu_that_runs
from ..runtime.target import HOPPER, gpu_of, usable_cores
from ..space.choice import apply
from .building import identity, lower
from .jobs import Job
from .measure.builder import ParallelBuilder
from .measure.in_order import Order, savings
from .measure.measuring import leaving_no_process
from .measure.workers import Failure, Workers, awaited
from .result import Result
from .settings import Settings

_log = logging.getLogger("tvm_dsm")
_LEADERS, _CLOSE = 4, 1.08
_MOST_USES = 8  # of one function; a deep model only repeats itself
_TIMEOUT = 60  # seconds


def among_neighbours(jobs: Sequence[Job], results: Sequence[Result], order: Order, settings: Settings) -> list[Result]:
    """`order` has the job of each call. Where a result changes, its records do too."""
    order = _shortened([i if i is not None and _takes_part(jobs[i], results[i]) else None for i in order])
    results = list(results)
    taking = sorted({i for i in order if i is not None})
    is_here = settings.rpc is None and settings.time_budget is None
    if not (is_here and taking[1:] and any(results[i]._has_new_trials for i in taking)):
        return results
    leaders = [_leaders(jobs[i], results[i]) for i in taking]
    if all(len(each) == 1 for each in leaders):
        return results
    outcome = _timed([jobs[i] for i in taking], leaders, [None if i is None else taking.index(i) for i in order])
    if isinstance(outcome, Failure):
        _log.info("The layers could not be timed together: %s", outcome.reason)
        return results
    for i, own, (pick, saved_us) in zip(taking, leaders, outcome, strict=True):
        if pick:
            results[i] = jobs[i].preferring(results[i], own[pick], saved_us, settings)
    return results


def _takes_part(job: Job, result: Result) -> bool:
    is_dense = job.family is not None and isinstance(job.family.problem, StagesProblem)
    return is_dense and result.measured and result.plan is not None


def _shortened(order: Order) -> Order:
    """One ordinary kernel stands for several in a row."""
    seen, kept = Counter[int | None](), list[int | None]()
    for i in order:
        seen[i] += 1
        if (i is None and kept[-1:] != [None]) or (i is not None and seen[i] <= _MOST_USES):
            kept.append(i)
    return kept


def _leaders(job: Job, result: Result) -> list[Schedule]:
    space, times = result._measured
    choices = [each for each in sorted(times, key=times.get) if times[each] <= _CLOSE * min(times.values())]
    with planning_for(gpu_of(job.target)):
        return [apply(space, each, Schedule(private_copy(job.mod))) for each in choices[:_LEADERS]]


def _timed(
    jobs: Sequence[Job], leaders: Sequence[Sequence[Schedule]], order: Order
) -> list[tuple[int, float]] | Failure:
    """Their builds are in the cache, unless that has been emptied."""
    target, operands = jobs[0].target, [StagesProblem(job.mod).operands for job in jobs]
    with (
        leaving_no_process(),
        tempfile.TemporaryDirectory(prefix="tvm_dsm") as spare,
        closing(Workers(1, int)) as worker,
    ):
        builder = ParallelBuilder(Path(spare), min(usable_cores(), _LEADERS), target, lower, identity)
        with closing(builder.workers):
            built = [builder.build([ms.builder.BuilderInput(sch.mod, target) for sch in own]) for own in leaders]
        if reasons := [each.error_msg for own in built for each in own if each.error_msg]:
            return Failure(str(reasons[0]))
        plans = [[Path(each.artifact_path).parent for each in own] for own in built]
        return awaited(worker.submit(savings, operands, plans, order, gpu_that_runs(HOPPER) or 0, timeout=_TIMEOUT))
