"""Our Builder and Runner for one function, with the worker processes that they own."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ...errors import PatternError
from ...ir.loops import entry, private_copy
from ...meta_schedule_rules.families import rules_for
from ...runtime.driver import gpu_that_runs
from ...runtime.target import gpu_architecture, parse_target, usable_cores
from ...search.family import Options
from ...search.problem import Problem
from ..building import as_module, identity, lower
from . import forker
from .builder import ParallelBuilder
from .reference import AnyFunction
from .runner import VerifyingRunner
from .workers import called_off

BATCH = 16
_RUN_TIMEOUT = 20  # seconds


@contextmanager
def measuring(
    mod: tvm.IRModule | tvm.tirx.PrimFunc, target: str | dict[str, Any] | Target
) -> Iterator[tuple[ms.Builder, ms.Runner]]:
    """The builder and the runner that `tune` uses, for MetaSchedule's own `tune_tir`."""
    mod, parsed = as_module(mod), parse_target(target)
    problem: Problem = AnyFunction(private_copy(mod))
    for rule in rules_for(entry(mod)):
        with suppress(PatternError):
            problem = rule.family(mod, parsed, Options()).problem
    with workers_for(problem, parsed, BATCH) as parts:
        yield parts


@contextmanager
def workers_for(
    problem: Problem, target: Target, trials: int, index: int | None = None
) -> Iterator[tuple[ms.Builder, ms.Runner]]:
    """They start at once, while the caller plans. `index` is the GPU's, for a caller that cannot ask CUDA."""
    if index is None and (architecture := gpu_architecture(target)):
        index = gpu_that_runs(architecture) or 0
    with leaving_no_process(), ExitStack() as stack:
        spare = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tvm_dsm")))
        runner = VerifyingRunner(problem, index, _RUN_TIMEOUT + getattr(problem, "extra_seconds", 0))
        stack.callback(runner.workers.close)
        cores = usable_cores() // (2 if called_off.get() else 1)  # other tunings have builders too
        builder = ParallelBuilder(spare, min(cores, trials, BATCH), target, lower, identity)
        stack.callback(builder.workers.close)
        yield builder, runner


@contextmanager
def leaving_no_process() -> Iterator[None]:
    """After an error or an interrupt, even the processes that would wait for the next run are stopped."""
    try:
        yield
    except BaseException:
        forker.stop()
        raise
