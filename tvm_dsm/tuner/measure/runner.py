"""The MetaSchedule Runner."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ...runtime.binary import stashed_signature, unstash
from ...runtime.target import usable_cores
from ...search.problem import Problem
from .bench import Bench, new_bench
from .workers import Failure, Workers, awaited

_PREPARED = 8  # candidates at once, as a large matrix's conversions cannot all be kept
_bench: Bench  # in the worker


@derived_object
class VerifyingRunner(ms.runner.PyRunner):
    """Runs candidates one at a time in another process. A time counts only with a right result."""

    def __init__(self, problem: Problem, gpu: int | None, timeout: float) -> None:
        super().__init__()
        self.workers = Workers(1, _prepare, problem, gpu)
        self._timeout = timeout

    def run(self, runner_inputs: Sequence[ms.runner.RunnerInput]) -> list[ms.runner.RunnerFuture]:
        # A failed candidate may have broken the CUDA context, or written over the inputs.
        paths = [Path(each.artifact_path).parent for each in runner_inputs]
        found = []
        for first in range(0, len(paths), _PREPARED):
            group = paths[first : first + _PREPARED]
            self.workers.submit(_prepare_constants, group, timeout=self._timeout * len(group), restart=True)
            found += [Pending(self.workers.submit(_run, path, timeout=self._timeout, restart=True)) for path in group]
        return found


@derived_object
class Pending(ms.runner.PyRunnerFuture):
    """Around a future that gives microseconds or a Failure."""

    def __init__(self, future: Future) -> None:
        super().__init__()
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> ms.runner.RunnerResult:
        outcome = awaited(self._future)
        if isinstance(outcome, Failure):
            return ms.runner.RunnerResult(None, outcome.reason)
        return ms.runner.RunnerResult([outcome / 1e6], None)


def _prepare(problem: Problem, gpu: int | None) -> None:
    global _bench
    _bench = new_bench(problem, gpu)


def _prepare_constants(paths: list[Path]) -> None:
    signatures = [stashed_signature(path) for path in paths]
    with ThreadPoolExecutor(usable_cores()) as threads:
        _bench.case.prepare(signatures, threads)


def _run(path: Path) -> float:
    return _bench.time_us(unstash(path))
