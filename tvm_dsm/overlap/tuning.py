"""Tunes an operator on all its ranks at once. Rank 0 runs the usual job, whose runner has every rank time each plan."""

import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any

import torch
import tvm

from ..errors import Error, RankError
from ..ir.loops import entry, private_copy
from ..meta_schedule_rules import FuseChain
from ..runtime.target import gpu_of, with_model
from ..runtime.timing import gpu_time_us
from ..search.family import Family
from ..space.choice import recorded
from ..tuner.jobs import Job
from ..tuner.measure.reference import AnyFunction
from ..tuner.measure.workers import Failure
from ..tuner.settings import Settings
from .checking import example, expected, verify
from .executor import executor_of, kernels_of
from .kernels import build_ahead
from .plan import Operation, OverlapPlan, TileOrder
from .space import space_of
from .workspace import Workspace

_REPEATS, _GPU_REPEATS = 5, 31  # under load, a GPU and its link take some 30 ms to slow down


class Tuner:
    def __init__(self, workspace: Workspace, operation: Operation, settings: Settings) -> None:
        self._workspace, self._ranks, self._operation, self._settings = workspace, workspace.ranks, operation, settings
        self._space = space_of(operation, self._ranks.sms, self._ranks.link_bytes_per_us, settings.space or {})
        self._case: tuple[list[torch.Tensor], torch.Tensor] | None = None
        self._shared_error: Error | None = None

    def best(self) -> tuple[OverlapPlan, float | None, int]:
        """The same on every rank: the plan, its time if it was measured, and the number of trials."""
        if self._ranks.rank:  # each message is a plan to time, or else the end
            while isinstance(message := self._ranks.gathered(None)[0], OverlapPlan):
                self._trial(message)
            if isinstance(message, str):
                raise RankError(f"Rank 0 failed with {message}")
            return message
        try:
            result = self._job().tune(self._settings)
            self._build([plan := self._space.plan(recorded(result.schedule.trace)[1])])  # type: ignore[index]
        except Exception as error:
            if self._shared_error:
                raise self._shared_error from None
            self._ranks.gathered(f"{type(error).__name__}: {error}")
            raise
        return self._ranks.gathered((plan, result.time_us if result.measured else None, result.trials))[0]

    def _job(self) -> Job:
        ranks, operation = self._ranks, self._operation
        about = {name: each for name, each in asdict(operation).items() if each != ()}
        about |= {"sms": ranks.sms, "link": ranks.link_bytes_per_us}
        func = entry(operation.product(operation.tokens)).with_attr("tvm_dsm.overlap", repr(about))
        mod, target = private_copy(tvm.IRModule({"main": func})), with_model(ranks.target, gpu_of(ranks.target))
        family = Family(self._space, AnyFunction(mod), None, lambda func: (None, None))
        rules = [[FuseChain().within(self._space)]]
        return Job(mod, None, target, rules, False, family, "", self._settings.space, measure=self._measure)

    def _build(self, plans: Sequence[OverlapPlan]) -> None:
        orders = (TileOrder(self._operation, plan) for plan in plans)
        build_ahead([each for order in orders for each in kernels_of(order).values()], self._ranks.target)

    def _measure(self, modules: Sequence[tvm.IRModule]) -> list[Future]:
        self._build(plans := [self._space.plan_of(entry(mod)) for mod in modules])
        futures: list[Future] = [Future() for _ in plans]
        try:
            for future, plan in zip(futures, plans, strict=True):
                future.set_result(self._trial(self._ranks.gathered(plan)[0]))
        except Error as error:
            self._shared_error = error  # the scheduler would turn it into a RuntimeError
            raise
        return futures

    def _trial(self, plan: OverlapPlan) -> float | Failure:
        """The slowest rank's time. A wait that times out ends the tuning, on every rank."""
        ranks, operation = self._ranks, self._operation
        try:
            with ranks.together():
                self._case = self._case or (
                    example(operation, ranks.rank, ranks.device),
                    expected(operation, ranks.rank, ranks.device),
                )
                call, (inputs, want) = executor_of(self._workspace, TileOrder(operation, plan)), self._case
                out = inputs[0].new_empty(want.shape)
            self._workspace.rehearse(lambda: call(*inputs, out))
            time_us = self._time_us(lambda: call(*inputs, out))
            with ranks.together():
                self._workspace.poison()
                out.fill_(math.nan)
                ranks.check()
            with ranks.together():
                call(*inputs, out)
                ranks.check()
                verify(out, want)
        except Error as error:
            with ranks.together():
                ranks.check()
            return Failure(f"{plan}: {error}")
        return max(ranks.gathered(time_us))

    def _time_us(self, call: Callable[[], Any]) -> float:
        """Every rank makes as many calls, of which the first brings them into step."""
        ranks, in_graph = self._ranks, self._ranks.on_gpu and not self._operation.hosts

        def to_its_end() -> None:
            call()
            ranks.check()

        with ranks.together():
            if in_graph:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                    call()
        with ranks.together():
            if in_graph:
                time_us = gpu_time_us(graph.replay, torch.cuda.current_stream().cuda_stream, _GPU_REPEATS)
            else:
                time_us = 1e6 * statistics.median(timeit.repeat(to_its_end, number=1, repeat=_REPEATS + 1)[1:])
            ranks.check()
        return time_us
