"""Tunes one function: from its records and new trials to its best schedule."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import tvm
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..codegen.stock import has_threads, stock_schedule
from ..cost.model import MultimodalModel, first_surrogate
from ..errors import CacheMissError, OptionError, PatternError, TuningError
from ..ir.loops import entry, private_copy
from ..meta_schedule_rules.families import lowering_of, rules_for
from ..runtime.device import planning_for
from ..runtime.driver import gpu_that_runs
from ..runtime.target import gpu_architecture, gpu_of, with_model
from ..search.choices import ChoiceSearch
from ..search.family import Family, Options
from ..search.strategy import DQNAnnealing
from ..space.choice import Choice, allowed_choice, apply, recorded
from ..space.task import Task
from .measure.delegating import Measure, delegating_to
from .measure.measuring import workers_for
from .measure.reference import AnyFunction
from .records.store import Record, Records
from .remote.address import Address
from .remote.pool import servers_for
from .result import Result
from .settings import Settings
from .trials import Search, Trials

_FLOPS_PER_US = 1e4
_Result = TypeVar("_Result")


def _for_its_gpu(method: Callable[..., _Result]) -> Callable[..., _Result]:
    @functools.wraps(method)
    def planned(job: "Job", *args: Any) -> _Result:
        with planning_for(gpu_of(job.target)):
            return method(job, *args)

    return planned


@dataclass(frozen=True)
class Job:
    """One function of fixed shapes, with the rules that take it."""

    mod: tvm.IRModule
    attrs: Any
    """The module's own, such as a sparse operand's arrays. They stay out of the records."""
    target: Target
    rules: Sequence[Sequence[ms.ScheduleRule]]
    """The family's rule, and then the others, in two groups. Empty when nothing but a stock schedule applies."""
    has_foreign_rules: bool
    family: Family | None
    reason: str
    pins: Mapping[str, Any] | None = None
    measure: Measure | None = None
    """In place of workers or servers."""

    @staticmethod
    def of(mod: tvm.IRModule, target: Target, settings: Settings) -> "Job":
        """For the GPU that would measure it, which its target then names."""
        with planning_for(gpu := settings.gpu(target)):
            return Job._of(mod, with_model(target, gpu), settings)

    @staticmethod
    def _of(mod: tvm.IRModule, target: Target, settings: Settings) -> "Job":
        whole, mod, rules = mod, private_copy(mod), settings.rules
        options = Options(settings.space, settings.deterministic, settings.allow_tf32)
        given = rules_for(entry(mod)) if rules is None else list(rules)
        foreign = [rule for rule in given if not hasattr(rule, "family")]
        if (needed := lowering_of(entry(mod)).needs_rule) and len(foreign) == len(given):
            raise OptionError(f"{needed} among its rules.")
        others, reason = [foreign] if foreign else [], "no rule was given"
        for rule in (rule for rule in given if hasattr(rule, "family")):
            try:
                family = rule.family(whole, target, options)
            except PatternError as error:
                reason = str(error)
                continue
            groups = [[rule.within(family.space)], *others]
            return Job(mod, whole.attrs, target, groups, bool(foreign), family, "", options.pins)
        if options.pins:
            raise OptionError(f"space has no decision to pin, as tvm_dsm has no plan for this function: {reason}.")
        return Job(mod, whole.attrs, target, others, bool(foreign), None, reason)

    @_for_its_gpu
    def tune(self, settings: Settings) -> Result:
        deadline = math.inf if settings.time_budget is None else time.monotonic() + settings.time_budget
        store, max_trials, cache = self.store(settings), settings.max_trials, settings.cache
        if not self.rules:
            return self.fallback(store)
        stored = store.stored()
        records, borrowed = self.sorted_out(stored)
        can_measure = settings.rpc is not None or self.has_device
        if cache == "refresh" and max_trials and can_measure:
            records = []
        if not any(record.time_us for record in records):
            if cache == "only" and not borrowed:
                raise CacheMissError(
                    f'{store.folder} has no record for this function and target. Tune with cache="use".'
                )
            records = []  # the failures may have been the machine's
            store.forget()
        count = max_trials - len(records) if cache != "only" and can_measure and settings.time_budget != 0 else 0
        settled = self.search_name() if settings.strategy is None else None
        if count > 0 and not (records and settled and store.settled_at(settled) >= max_trials):
            store.check_writable()
            with self.workers(settings, count) as workers:
                trials = Trials(self.mod, self.target, workers, count)
                parts = settings.strategy or DQNAnnealing(seed=settings.seed), settings.cost_model or MultimodalModel()
                search = Search(*parts, self.announcement(records, stored))
                trials.run(self.rules, search, store, settings.seed, deadline)
            records += trials.records
            if not any(record.time_us for record in records):
                reason = trials.failures[0] if trials.failures else "The rules gave no legal schedule."
                raise TuningError(f"None of {len(trials.records)} candidates worked. The first failure: {reason}")
            if settled and len(records) < max_trials and not trials.out_of_time:
                store.settle(settled, max_trials)
            return replace(self.best(records, borrowed, store, settings), _has_new_trials=True)
        return self.best(records, borrowed, store, settings)

    @_for_its_gpu
    def preferring(self, result: Result, sch: Schedule, saved_us: float, settings: Settings) -> Result:
        """For a plan that has been tried. Its new record has the best time so far, less what it saves on that."""
        record = Record(sch.trace, max((time_us := result.time_us or 0) - saved_us, time_us / 2))
        result._store.add([record], ms.arg_info.ArgInfo.from_entry_func(self.mod, False))
        preferred = self.best([record], [], result._store, settings)
        return replace(preferred, trials=result.trials, _measured=result._measured)

    def workers(self, settings: Settings, count: int) -> AbstractContextManager[tuple[ms.Builder, ms.Runner]]:
        if self.measure:
            return nullcontext(delegating_to(self.measure))
        problem = self.family.problem if self.family else AnyFunction(self.mod)
        if settings.rpc is None:
            return workers_for(problem, self.target, count)
        return servers_for(Address.of(settings.rpc), problem, self.target)

    @_for_its_gpu
    def recall(self, database: ms.Database, settings: Settings) -> Result:
        """The best of this database's records, or else the cost model's pick."""
        store = self.store(settings)
        return self.best(*self.sorted_out(store.stored_in(database)), store, settings)

    def store(self, settings: Settings) -> Records:
        return Records(None if settings.work_dir is None else Path(settings.work_dir), self.mod, self.target)

    @_for_its_gpu
    def estimate_us(self) -> float:
        """The same whatever has been measured. Without a plan of ours, it is only a rough proportion."""
        if self.family is None:
            return 1 + tvm.s_tir.analysis.estimate_tir_flops(self.mod) / _FLOPS_PER_US
        return min(self.family.space.estimate(choice).time_us for choice in self.family.space.starts())

    @property
    def has_device(self) -> bool:
        architecture = gpu_architecture(self.target)
        return architecture is None or gpu_that_runs(architecture) is not None

    def choice_of(self, record: Record) -> Choice | None:
        """The record's choice, if the space still allows it."""
        return allowed_choice(self.family.space, record.trace) if self.family else None

    def sorted_out(self, stored: list[Record]) -> tuple[list[Record], list[Record]]:
        """Each plan's fastest record, which counts as its trial, and those that worked on other models of GPU."""
        current = list(filter(self.is_current, stored))
        borrowed = [record for record in current if record.is_borrowed and record.time_us]
        slowest_first = sorted((x for x in current if not x.is_borrowed), key=lambda x: -(x.time_us or math.inf))
        return list({self.choice_of(record) or record: record for record in slowest_first}.values()), borrowed

    def is_current(self, record: Record) -> bool:
        found = recorded(record.trace)
        if found is None or self.family is None:
            return found is None and self.has_foreign_rules
        return found[0] == self.family.space.version and self.choice_of(record) is not None

    def search_name(self) -> str | None:
        """Names what is searched, unless other rules have a part in it."""
        if self.family is None or self.has_foreign_rules:
            return None
        return repr((self.family.space.version, self.family.space.sketches, self.pins))

    def announcement(self, records: list[Record], stored: list[Record]) -> Task | None:
        """The best of the records that no longer count are where the search starts."""
        if self.family is None:
            return None
        stale = [self.choice_of(record) for record in stored if record.time_us and record not in records]
        past = {choice: record.time_us for record in records if (choice := self.choice_of(record))}
        hints = [choice for choice in stale if choice and choice not in past]
        return Task(self.family.space, past, hints, self.family.floor_us if self.family.floor_holds else None)

    def best(self, records: list[Record], borrowed: list[Record], store: Records, settings: Settings) -> Result:
        sch = Schedule(tvm.IRModule(private_copy(self.mod).functions, attrs=self.attrs))
        timed = [record for record in records if record.time_us]
        if best := min(timed or borrowed, key=lambda record: record.time_us or 0, default=None):
            best.trace.apply_to_schedule(sch, remove_postproc=True)
            time_us, pick = best.time_us if timed else None, self.choice_of(best)
        elif self.family:
            (pick,) = ChoiceSearch(first_surrogate(settings.cost_model, self.family.space), settings.seed).propose(1)
            sch = apply(self.family.space, pick, sch)
        else:
            return self.fallback(store)
        if self.family and pick and not timed:
            guess = first_surrogate(settings.cost_model, self.family.space).guess([pick])[0]
            time_us = max(math.exp(guess), self.family.floor_us or 0)
        plan, traffic = self.family.describe(entry(sch.mod)) if self.family and pick else (None, None)
        floor = self.family.floor_us if self.family else None
        convert = self.family.conversion_us if self.family and pick else None
        counts = (len(records), bool(timed), None, functools.partial(convert, plan) if convert else None)
        times = {choice: each.time_us for each in timed if (choice := self.choice_of(each))}
        measured = (self.family.space, times) if self.family else None
        return Result(plan, sch, self.target, store.database, time_us, floor, *counts, traffic, measured, store)

    def fallback(self, store: Records) -> Result:
        sch = stock_schedule(self.mod, self.target)
        reason = self.reason
        if gpu_architecture(self.target) and not has_threads(entry(sch.mod)):
            reason += "; each of its steps needs the one before, so it runs on one thread"
        return Result(None, sch, self.target, store.database, None, None, 0, False, reason, _store=store)
