"""`tune`: from a module to its best schedule."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from .building import as_module
from .cost.model import MultimodalModel, first_belief
from .errors import CacheMissError, OptionError, PatternError, TuningError
from .lower.stock import has_threads, stock_schedule
from .measure.problem import AnyFunction
from .meta_schedule_rules.rules import rule_for
from .parts import workers_for
from .records import Record, Records
from .result import Result
from .runtime.driver import can_run
from .schedule.nest import entry, private_copy
from .search.choices import ChoiceSearch
from .search.family import Family, Options
from .search.space import Choice, allowed_choice, apply, recorded
from .search.strategy import DQNAnnealing
from .search.task import Task
from .sparse.logical import is_sparse_function
from .target import gpu_architecture, parse_target
from .trials import Search, Trials


def tune(
    mod: tvm.IRModule | tirx.PrimFunc,
    target: str | dict[str, Any] | Target,
    *,
    max_trials: int = 64,
    time_budget: float | None = None,
    seed: int = 0,
    work_dir: str | os.PathLike[str] | None = None,
    cache: Literal["use", "refresh", "only"] = "use",
    space: Mapping[str, Any] | None = None,
    rules: Sequence[ms.ScheduleRule] | None = None,
    strategy: ms.SearchStrategy | None = None,
    cost_model: ms.CostModel | None = None,
    deterministic: bool = True,
    allow_tf32: bool = False,
) -> Result:
    """Finds a fast schedule for a function. docs/api.md describes each option."""
    started = time.monotonic()
    _check_options(max_trials, time_budget, seed, work_dir, cache, space)
    _check_parts(rules, strategy, cost_model)
    task = _Task.of(as_module(mod), parse_target(target), rules, Options(space, deterministic, allow_tf32))
    store = Records(Path(work_dir) if work_dir is not None else None, task.mod, task.target)
    if not task.rules:
        return task.fallback(store)
    stored = store.stored()
    records = [record for record in stored if task.is_current(record)]
    if cache == "refresh" and max_trials and task.has_device:
        records = []
    if not any(record.time_us for record in records):
        if cache == "only":
            raise CacheMissError(f'{store.folder} has no record for this function and target. Tune with cache="use".')
        records = []  # the failures may have been the machine's
        store.forget()
    count = max_trials - len(records) if cache != "only" and task.has_device and time_budget != 0 else 0
    settled = task.search_name() if strategy is None else None
    if count > 0 and not (records and settled and store.settled_at(settled) >= max_trials):
        problem = task.family.problem if task.family else AnyFunction(task.mod)
        with workers_for(problem, task.target, count) as workers:
            trials = Trials(task.mod, task.target, workers, count)
            parts = (strategy or DQNAnnealing(seed=seed), cost_model or MultimodalModel())
            deadline = math.inf if time_budget is None else started + time_budget
            trials.run(task.rules, Search(*parts, task.announcement(records, stored)), store, seed, deadline)
        records += trials.records
        if not any(record.time_us for record in records):
            reason = trials.failures[0] if trials.failures else "The rules gave no legal schedule."
            raise TuningError(f"None of {len(trials.records)} candidates worked. The first failure: {reason}")
        if settled and len(records) < max_trials and not trials.out_of_time:
            store.settle(settled, max_trials)
    return task.best(records, store, cost_model, seed)


@dataclass(frozen=True)
class _Task:
    mod: tvm.IRModule
    attrs: Any
    """The module's own, such as a sparse operand's arrays. They stay out of the records."""
    target: Target
    rules: Sequence[Sequence[ms.ScheduleRule]]
    """The family's rule, and then the others, in two groups. Empty when nothing but the stock rules applies."""
    has_foreign_rules: bool
    family: Family | None
    reason: str
    pins: Mapping[str, Any] | None = None

    @staticmethod
    def of(mod: tvm.IRModule, target: Target, rules: Any, options: Options) -> "_Task":
        whole, mod = mod, private_copy(mod)
        given = [rule_for(mod)] if rules is None else list(rules)
        foreign = [rule for rule in given if not hasattr(rule, "family")]
        if is_sparse_function(entry(mod)) and len(foreign) == len(given):
            raise OptionError("A sparse product needs tvm_dsm.meta_schedule_rules.SparseFormats() among its rules.")
        others, reason = [foreign] if foreign else [], "no rule was given"
        for rule in (rule for rule in given if hasattr(rule, "family")):
            try:
                family = rule.family(whole, target, options)
            except PatternError as error:
                reason = str(error)
                continue
            groups = [[rule.within(family.space)], *others]
            return _Task(mod, whole.attrs, target, groups, bool(foreign), family, "", options.pins)
        if options.pins:
            raise OptionError(f"space has no decision to pin, as tvm_dsm has no plan for this function: {reason}.")
        return _Task(mod, whole.attrs, target, others, bool(foreign), None, reason)

    @property
    def has_device(self) -> bool:
        architecture = gpu_architecture(self.target)
        return architecture is None or can_run(architecture)

    def choice_of(self, record: Record) -> Choice | None:
        """The record's choice, if the space still allows it."""
        return allowed_choice(self.family.space, record.trace) if self.family else None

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
        return Task(self.family.space, past, [choice for choice in stale if choice])

    def best(self, records: list[Record], store: Records, model: ms.CostModel | None, seed: int) -> Result:
        sch = Schedule(tvm.IRModule(private_copy(self.mod).functions, attrs=self.attrs))
        timed = [record for record in records if record.time_us]
        if timed:
            best = min(timed, key=lambda record: record.time_us or 0)
            best.trace.apply_to_schedule(sch, remove_postproc=True)
            time_us, ours = best.time_us, recorded(best.trace) is not None
        elif self.family:
            belief = first_belief(model, self.family.space)
            (pick,) = ChoiceSearch(belief, seed).propose(1)
            sch, ours = apply(belief.space, pick, sch), True
            time_us = max(math.exp(belief.guess([pick])[0]), self.family.floor_us or 0)
        else:
            return self.fallback(store)
        plan, traffic = self.family.describe(entry(sch.mod)) if self.family and ours else (None, None)
        floor = self.family.floor_us if self.family else None
        convert = self.family.conversion_us if self.family and ours else None
        counts = (len(records), bool(timed), None, convert(plan) if convert else None)
        times = {choice: each.time_us for each in timed if (choice := self.choice_of(each))}
        measured = (self.family.space, times) if self.family else None
        return Result(plan, sch, self.target, store.database, time_us, floor, *counts, traffic, measured)

    def fallback(self, store: Records) -> Result:
        sch = stock_schedule(self.mod, self.target)
        reason = self.reason
        if gpu_architecture(self.target) and not has_threads(entry(sch.mod)):
            reason += "; none of those rules takes it either, so it runs on one thread"
        return Result(None, sch, self.target, store.database, None, None, 0, False, reason)


def _check_options(max_trials: Any, time_budget: Any, seed: Any, work_dir: Any, cache: Any, space: Any) -> None:
    checks = (
        ("max_trials", max_trials, isinstance(max_trials, Integral) and 0 <= int(max_trials) < 2**31, "0 or more"),
        (
            "time_budget",
            time_budget,
            time_budget is None or (isinstance(time_budget, Real) and float(time_budget) >= 0),
            "seconds",
        ),
        ("seed", seed, isinstance(seed, int) and seed >= 0, "an integer, 0 or more"),
        ("work_dir", work_dir, work_dir is None or isinstance(work_dir, str | os.PathLike), "a path"),
        ("cache", cache, cache in ("use", "refresh", "only"), '"use", "refresh" or "only"'),
        ("space", space, space is None or isinstance(space, Mapping), 'a dict, such as {"cluster": [2, 4]}'),
    )
    for name, value, is_valid, expected in checks:
        if not is_valid:
            raise OptionError(f"{name} must be {expected}, not {value!r}.")


def _check_parts(rules: Any, strategy: Any, cost_model: Any) -> None:
    if rules is not None and not (isinstance(rules, Sequence) and all(isinstance(r, ms.ScheduleRule) for r in rules)):
        raise OptionError("rules must be a list of MetaSchedule ScheduleRules.")
    for name, part, kind in (("strategy", strategy, ms.SearchStrategy), ("cost_model", cost_model, ms.CostModel)):
        if part is not None and not isinstance(part, kind):
            raise OptionError(f"{name} must be a MetaSchedule {kind.__name__}, not {type(part).__name__}.")
