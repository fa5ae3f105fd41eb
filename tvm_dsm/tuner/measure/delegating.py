"""A Builder and a Runner for candidates that something else builds and times, such as servers or ranks."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from .runner import Pending

Measure = Callable[[list[tvm.IRModule]], Sequence[Future]]
"""From a round's scheduled modules to a future for each, which gives microseconds or a Failure."""


def delegating_to(measure: Measure) -> tuple[ms.Builder, ms.Runner]:
    modules: list[tvm.IRModule] = []
    return _Builder(modules), _Runner(modules, measure)


@derived_object
class _Builder(ms.builder.PyBuilder):
    """An artifact is a position in `modules`."""

    def __init__(self, modules: list[tvm.IRModule]) -> None:
        super().__init__()
        self._modules = modules

    def build(self, build_inputs: Sequence[ms.builder.BuilderInput]) -> list[ms.builder.BuilderResult]:
        self._modules[:] = [each.mod for each in build_inputs]
        return [ms.builder.BuilderResult(str(i), None) for i in range(len(build_inputs))]


@derived_object
class _Runner(ms.runner.PyRunner):
    def __init__(self, modules: list[tvm.IRModule], measure: Measure) -> None:
        super().__init__()
        self._modules, self._measure = modules, measure

    def run(self, runner_inputs: Sequence[ms.runner.RunnerInput]) -> list[ms.runner.RunnerFuture]:
        return list(map(Pending, self._measure([self._modules[int(each.artifact_path)] for each in runner_inputs])))
