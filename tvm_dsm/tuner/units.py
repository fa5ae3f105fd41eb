"""A function as the jobs that tune it, one for each part and each range of rows, and how jobs share a budget."""

import functools
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ..codegen.compiler import generate
from ..codegen.host import Program
from ..dense.lowering import Call, lower_ranges, with_parts
from ..dense.partition import partition
from ..dense.problem import unscheduled_stages
from ..dense.varying import RANGES, Varying, is_varying, read_varying
from ..errors import OptionError, PatternError
from ..ir.loops import entry
from ..runtime.device import planning_for
from ..runtime.kernel import Kernel
from ..runtime.target import HOPPER, gpu_architecture, gpu_of
from .building import build, lower
from .jobs import Job
from .neighbours import among_neighbours
from .result import Combined, Partition, Result
from .settings import Settings
from .side_by_side import side_by_side


@dataclass(frozen=True, eq=False)
class _Use:
    """One part of a function, or all of it. Equal parts share their job."""

    name: str
    job: Job
    arrays: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class Unit:
    mod: tvm.IRModule
    ranges: Sequence[Sequence[_Use]]
    """The parts for each range of rows. With fixed sizes there is one."""
    varying: Varying | None = None

    @staticmethod
    def of(mod: tvm.IRModule, target: Target, settings: Settings, ranges: Sequence[int] = ()) -> "Unit":
        """`ranges` has the rows to tune for, if they vary."""
        planner = _Planner(target, settings)
        try:
            if gpu_architecture(target) == HOPPER and is_varying(entry(mod)):
                varying = read_varying(entry(mod), ranges or RANGES)
                unit = Unit(mod, [planner.parts(tvm.IRModule({"main": each})) for each in varying.functions], varying)
                if stock := [job for job in unit.jobs if not job.family or job.has_foreign_rules]:
                    raise PatternError(stock[0].reason or "its rows vary")
                if any(job.family and "persistent" in job.family.space.sketches for job in unit.jobs):
                    raise OptionError("A persistent plan needs a fixed number of rows. Choose another placement.")
            else:
                unit = Unit(mod, [planner.parts(mod)])
        except PatternError as error:
            return Unit(mod, [[_Use("", replace(Job.of(mod, target, settings), reason=str(error)))]])
        planner.check_pins(unit.jobs)
        return unit

    @property
    def jobs(self) -> list[Job]:
        return list({id(use.job): use.job for uses in self.ranges for use in uses}.values())

    @property
    def is_one_job(self) -> bool:
        return not (self.varying or self.ranges[0][0].name)

    def names(self) -> list[str]:
        """In words, for each job."""
        return [next(name for name, use in self._named().items() if use.job is job) for job in self.jobs]

    def weights(self) -> list[float]:
        """Each job's share of the trials. Whatever its time, each range of rows is as likely to be the one in use."""
        shares = dict.fromkeys(map(id, self.jobs), 0.0)
        for uses in self.ranges:
            times = [use.job.estimate_us() if use.job.rules and uses[1:] else 1.0 * bool(use.job.rules) for use in uses]
            for use, time_us in zip(uses, times, strict=True):
                shares[id(use.job)] += (time_us + statistics.mean(times)) / (2 * sum(times) or 1)
        return list(shares.values())

    def order(self) -> list[int | None]:
        """The job of each part in turn. Where rows vary, that is not known before the call."""
        numbers = {id(job): i for i, job in enumerate(self.jobs)}
        return [None] if self.varying else [numbers[id(use.job)] for use in self.ranges[0]]

    def tune(self, settings: Settings) -> Result:
        if self.is_one_job:
            return self.jobs[0].tune(settings)
        results, target = tune_all(self.jobs, self.weights(), settings), self.jobs[0].target
        results = among_neighbours(self.jobs, results, self.order(), settings)
        by_job = dict(zip(map(id, self.jobs), results, strict=True))
        tasks = {name: by_job[id(use.job)] for name, use in self._named().items()}
        if self.varying:
            return Combined.of(tasks, target, lambda: Kernel(generate(self.program(results), target)))
        sch = with_parts(self.mod, self._calls(results)[0])
        whole = Combined.of(tasks, target, lambda: build(sch, target), [1] * len(tasks))
        plan = results[0].plan if len(tasks) == 1 else Partition(tasks)
        return replace(whole, plan=plan, schedule=sch, trials=sum(each.trials for each in results))

    def program(self, results: Sequence[Result]) -> Program:
        """`results` has one for each job."""
        target = self.jobs[0].target
        if self.varying:
            with planning_for(gpu_of(target)):
                return lower_ranges(self.varying, self._calls(results), target)
        sch = with_parts(self.mod, self._calls(results)[0]) if self.ranges[0][0].name else results[0].schedule
        return lower(entry(sch.mod), target)

    def _calls(self, results: Sequence[Result]) -> list[list[Call]]:
        functions = {id(job): entry(each.schedule.mod) for job, each in zip(self.jobs, results, strict=True)}
        return [[Call(functions[id(use.job)], list(use.arrays)) for use in uses] for uses in self.ranges]

    def _named(self) -> dict[str, _Use]:
        *limits, most = self.varying.rows if self.varying else [0]
        ranges = [*(f"Up to {rows} rows" for rows in limits), f"Any more rows, {most} at a time" * bool(most)]
        return {
            ". ".join(filter(None, (rows, f"Part {number}" * bool(uses[1:]), use.name))): use
            for rows, uses in zip(ranges, self.ranges, strict=True)
            for number, use in enumerate(uses, 1)
        }


class _Planner:
    """Makes the jobs of a function's parts. The decisions in `space` hold for each part that has them."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self._target, self._settings = target, settings
        self._known: list[Job] = []
        self._refusals: list[OptionError] = []

    def parts(self, mod: tvm.IRModule) -> list[_Use]:
        """Raises PatternError if none of them has a plan of ours."""
        whole = self._job(mod)
        if whole.rules:
            return [_Use("", whole, range(len(entry(mod).params)))]
        graph = unscheduled_stages(mod, self._target)
        parts = partition(graph, lambda func: self._part(func).estimate_us())
        numbers = {buffer: i for i, buffer in enumerate(graph.params)}
        uses = []
        for part in parts:
            job = self._part(part.func)
            job = replace(job, rules=[], family=None, reason=part.reason) if part.reason else job
            arrays = [numbers.setdefault(each, len(numbers)) for each in part.arrays]
            uses.append(_Use(str(part), job, arrays))
        if not any(use.job.family for use in uses):
            raise PatternError(next(filter(None, (part.reason for part in parts)), whole.reason))
        return uses

    def check_pins(self, jobs: Sequence[Job]) -> None:
        if self._refusals and not any(job.pins for job in jobs):
            raise next((each for each in self._refusals if str(each).startswith("space:")), self._refusals[-1])

    def _part(self, func: tirx.PrimFunc) -> Job:
        if not (job := next((each for each in self._known if tvm_ffi.structural_equal(entry(each.mod), func)), None)):
            self._known.append(job := self._job(tvm.IRModule({"main": func})))
        return job

    def _job(self, mod: tvm.IRModule) -> Job:
        try:
            return Job.of(mod, self._target, self._settings)
        except OptionError as error:
            self._refusals.append(error)
            return Job.of(mod, self._target, replace(self._settings, space=None))


def tune_all(jobs: Sequence[Job], weights: Sequence[float], settings: Settings) -> list[Result]:
    """Each job gets its weight's share of the trials, and of the seconds that are left."""
    weights = [weight if job.rules else 0 for job, weight in zip(jobs, weights, strict=True)]
    ends = [round(settings.max_trials * each / (sum(weights) or 1)) for each in itertools.accumulate(weights)]
    started = time.monotonic()

    def tune(i: int) -> Result:
        if (seconds := settings.time_budget) is not None:
            seconds = max(0, started + seconds - time.monotonic()) * weights[i] / (sum(weights[i:]) or 1)
        return jobs[i].tune(replace(settings, max_trials=ends[i] - [0, *ends][i], time_budget=seconds))

    tunings = [functools.partial(tune, i) for i in range(len(jobs))]
    is_on_gpu = all(gpu_architecture(job.target) and not job.measure for job in jobs)  # a CPU's trials need quiet cores
    return [each() for each in (side_by_side(tunings, settings) if is_on_gpu else tunings)]
