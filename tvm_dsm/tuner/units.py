"""A function as the jobs that tune it, one for each range of rows, and how several jobs share a budget."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm
from tvm.target import Target

from ..codegen.compiler import generate
from ..codegen.host import Program
from ..dense.analyzer import analyze
from ..dense.chain import read_chain
from ..dense.kernels.chain import lower_ranges
from ..dense.varying import Varying, is_varying, read_varying
from ..errors import OptionError, PatternError
from ..ir.loops import entry
from ..runtime.kernel import Kernel
from ..runtime.target import HOPPER, gpu_architecture
from .building import lower
from .jobs import Job
from .result import Combined, Result
from .settings import Settings


@dataclass(frozen=True, eq=False)
class Unit:
    jobs: tuple[Job, ...]
    varying: Varying | None = None

    @staticmethod
    def of(mod: tvm.IRModule, target: Target, settings: Settings) -> "Unit":
        whole = None
        if gpu_architecture(target) == HOPPER and is_varying(entry(mod)):
            try:
                varying = read_varying(entry(mod))
                jobs = tuple(Job.of(tvm.IRModule({"main": each}), target, settings) for each in varying.functions)
                if any(job.family and "persistent" in job.family.space.sketches for job in jobs):
                    raise OptionError("A persistent plan needs a fixed number of rows. Choose another placement.")
                if all(job.family and not job.has_foreign_rules for job in jobs):
                    return Unit(jobs, varying)
            except PatternError as error:
                whole = replace(Job.of(mod, target, settings), reason=str(error))
        return Unit((whole or Job.of(mod, target, settings),))

    def tune(self, settings: Settings) -> Result:
        if self.varying is None:
            return self.jobs[0].tune(settings)
        results, target = tune_all(self.jobs, [1] * len(self.jobs), settings), self.jobs[0].target
        tasks = dict(zip(self.ranges(), results, strict=True))
        return Combined.of(tasks, target, lambda: Kernel(generate(self.program(results), target)))

    def ranges(self) -> list[str]:
        """In words, for each job."""
        if self.varying is None:
            return [""]
        rows = [read_chain(each).stages[0].rows for each in self.varying.functions]
        return [*(f"Up to {most} rows" for most in rows[:-1]), f"Any more rows, {rows[-1]} at a time"]

    def program(self, results: Sequence[Result]) -> Program:
        functions = [entry(result.schedule.mod) for result in results]
        if self.varying is None:
            return lower(functions[0], self.jobs[0].target)
        return lower_ranges(self.varying.shapes, [(chain, analyze(chain)) for chain in map(read_chain, functions)])


def tune_all(jobs: Sequence[Job], weights: Sequence[float], settings: Settings) -> list[Result]:
    """Each job gets its weight's share of the trials, and of the seconds that are left."""
    weights = [weight if job.rules else 0 for job, weight in zip(jobs, weights, strict=True)]
    ends = [round(settings.max_trials * each / (sum(weights) or 1)) for each in itertools.accumulate(weights)]
    started, results = time.monotonic(), []
    for i, (job, before, end) in enumerate(zip(jobs, [0, *ends], ends, strict=False)):
        seconds = settings.time_budget
        if seconds is not None:
            seconds = max(0, started + seconds - time.monotonic()) * weights[i] / (sum(weights[i:]) or 1)
        results.append(job.tune(replace(settings, max_trials=end - before, time_budget=seconds)))
    return results
