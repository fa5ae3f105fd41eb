"""Runs a search on a table of measured plans in place of a device. The table is then the whole space."""

import functools
import math

import numpy as np
import tasks
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api

from tvm_dsm.cost.surrogate import Surrogate
from tvm_dsm.ir.loops import private_copy
from tvm_dsm.meta_schedule_rules import FuseChain, MutateDecision, SparseFormats, VerifyPlan
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.search.choices import ChoiceSearch, Effort
from tvm_dsm.space.choice import recorded

ROUNDS = (8, 8, 16, 16, 16)
POPULATION = 128  # a quarter of the stock default, as each member is scheduled in Python


class TableSpace:
    def __init__(self, table):
        self.table, space = table, table.space
        self.version, self.uncertainty, self.sketches = space.version, space.uncertainty, space.sketches
        self.searched = space.sketches  # all that was measured
        self.estimate, self.features = functools.cache(space.estimate), functools.cache(space.features)
        self.surroundings, self.schedule = functools.cache(space.surroundings), space.schedule
        self.choices = [each for each in table.times_us if self.estimate(each).is_steady]
        self.best_us = min((table.times_us[each] for each in self.choices), default=math.inf)
        self.members = {sketch: [c for c in self.choices if c.sketch == sketch] for sketch in self.sketches}
        self.grids = {sketch: np.array(list(map(self.indices, each))) for sketch, each in self.members.items()}

    def starts(self):
        return self.choices

    def indices(self, choice):
        return [self.sketches[choice.sketch][name].index(value) for name, value in choice.values]

    def nearest(self, choice):
        return self.members[choice.sketch][np.abs(self.grids[choice.sketch] - self.indices(choice)).sum(1).argmin()]


class TableSearch(ChoiceSearch):
    """In place of a walk, each round scores the whole table."""

    def __init__(self, surrogate, seed):
        super().__init__(surrogate, seed, effort=Effort(walkers=0))

    def newcomers(self):
        choices = self.surrogate.space.choices
        return [choices[i] for i in self._random.permutation(len(choices))]


def ours(space, prior, seed, trials):
    """The best time after each trial over the table's best, and the trial at which it would have stopped early."""
    search, times, stop = TableSearch(Surrogate(space, prior), seed), [], trials
    for count in ROUNDS:
        if len(times) < trials:
            choices = search.propose(count)
            stop = min(stop, len(times)) if search.is_settled() else stop
            for choice in choices:
                times.append(space.table.times_us[choice])
                search.note(choice, times[-1])
    return curve(space, times, trials), stop


def uniform(space, seed, trials):
    """From the table's random draws if it has any, as the rest are mostly a tuner's picks."""
    times = [space.table.times_us[choice] for choice in space.choices if choice in (space.table.drawn or [choice])]
    return curve(space, np.random.default_rng(seed).permutation(times), trials)


def evolutionary(space, seed, trials, enough=1.05):
    """MetaSchedule's own search and model. A candidate gets the time of the nearest measured plan, and one that
    lands on a plan a second time is not counted as a trial."""
    table = space.table
    mod, target = private_copy(tasks.module(table.name, table.shape)), parse_target(table.target)
    rule = (FuseChain() if table.name.op == "chain" else SparseFormats()).within(space)
    generator = ms.space_generator.PostOrderApply(None, [rule], [VerifyPlan()], {MutateDecision(seed): 1.0})
    strategy = ms.search_strategy.EvolutionarySearch(population_size=POPULATION, init_min_unmeasured=16)
    context = _ffi_api.TuneContext(mod, target, generator, strategy, "main", 1, seed + 1, lambda *_: None)
    _ffi_api.TuneContextInitialize(context)
    config = ms.cost_model.xgb_model.XGBConfig(seed=seed, nthread=1)
    model = ms.cost_model.XGBModel(config=config, num_warmup_samples=16, adaptive_training=False)
    database, times = ms.database.MemoryDatabase(), {}
    np.random.seed(seed)  # the model's warm-up draws from it
    context.pre_tuning(4 * trials, 16, context.generate_design_space(), database, model)
    while len(times) < trials and min(times.values(), default=math.inf) > enough * space.best_us:
        if not (candidates := context.generate_measure_candidates()):
            break
        landed = [space.nearest(recorded(each.sch.trace)[1]) for each in candidates]
        times |= {choice: table.times_us[choice] for choice in landed}
        results = [ms.runner.RunnerResult([times[choice] / 1e6], None) for choice in landed]
        for each, result in zip(candidates, results, strict=True):
            record = (each.sch.trace, database.commit_workload(mod), result.run_secs, target, each.args_info)
            database.commit_tuning_record(ms.database.TuningRecord(*record))
        context.notify_runner_results(candidates, results)
        model.update(context, candidates, results)
    return curve(space, list(times.values()), trials)


def curve(space, times, trials):
    best = np.minimum.accumulate(times[:trials]) / space.best_us
    return np.pad(best, (0, trials - len(best)), "edge")
