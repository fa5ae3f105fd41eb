"""The strategy, on made-up devices: its parts, and the whole of it under MetaSchedule's scheduler."""

import dataclasses
import sys
import types
import zlib
from concurrent.futures import Future
from unittest import mock

import numpy as np
import programs
import pytest
import scipy.sparse
from programs import HOPPER
from tvm import te
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api

import tvm_dsm
from tvm_dsm.cost import MultimodalModel
from tvm_dsm.cost.model import first_surrogate
from tvm_dsm.cost.prior import Guesser
from tvm_dsm.dense.footprint import footprints
from tvm_dsm.errors import OptionError
from tvm_dsm.meta_schedule_rules import FuseChain, SparseFormats, VerifyPlan
from tvm_dsm.runtime.device import H100
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.search import DQNAnnealing
from tvm_dsm.search.annealer import Annealer
from tvm_dsm.search.choices import ChoiceSearch
from tvm_dsm.search.family import Options
from tvm_dsm.search.qnetwork import QNetwork
from tvm_dsm.space.choice import recorded
from tvm_dsm.space.decisions import decisions_of, moved
from tvm_dsm.tuner.jobs import Job
from tvm_dsm.tuner.settings import Settings


def spmv():
    return tvm_dsm.sparse.compute(
        "y[i] = A[i,k] * x[k]", A=scipy.sparse.random_array((300, 300), density=0.05, rng=0), x=(300,)
    )


def matmul():
    x, w, k = te.placeholder((96, 64)), te.placeholder((64, 48)), te.reduce_axis((0, 64))
    return programs.module(x, w, te.compute((96, 48), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k), "Y"))


def tiled(sch):
    for loop in sch.get_loops(sch.get_sblock("Y")):
        sch.split(loop, sch.sample_perfect_tile(loop, 3, 16))
    sch.annotate(sch.get_sblock("Y"), "steps", sch.sample_categorical([1, 4, 16, 64], [0.25] * 4))


def search(mod, target, generator, time_us, trials, database=None, **options):
    """The traces that the strategy asks for, when `time_us` plays the device."""
    strategy, model, found = DQNAnnealing(**options), MultimodalModel(), []
    context = _ffi_api.TuneContext(mod, parse_target(target), generator, strategy, "main", 1, 1, print)
    _ffi_api.TuneContextInitialize(context)
    context.pre_tuning(trials, 16, context.generate_design_space(), database or ms.database.MemoryDatabase(), model)
    while candidates := context.generate_measure_candidates():
        traces = [each.sch.trace for each in candidates]
        results = [ms.runner.RunnerResult([time_us(trace) / 1e6], None) for trace in traces]
        context.notify_runner_results(candidates, results)
        model.update(context, candidates, results)
        found += traces
    return found


def search_spmv(time_us, trials, **options):
    generator = ms.space_generator.PostOrderApply(None, [SparseFormats()], [VerifyPlan()], {})
    return [recorded(trace)[1] for trace in search(spmv(), HOPPER, generator, time_us, trials, **options)]


def scattered_us(trace):
    return 2 + zlib.crc32(repr(recorded(trace)).encode()) % 100 / 100


def test_a_seed_and_the_same_times_repeat_a_search_in_which_nothing_comes_twice():
    first, again, other = (search_spmv(scattered_us, 40, seed=seed, stop_early=False) for seed in (3, 3, 4))
    assert first == again != other
    assert len(set(first)) == 40


def test_it_stops_early_when_nothing_more_is_gained():
    def time_us(trace, seen=[]):  # noqa: B006
        seen.append(trace)
        return 1 if len(seen) == 1 else 1.3

    assert 24 <= len(search_spmv(time_us, 200)) < 100


def test_the_estimates_favourite_gets_a_trial_though_the_trees_rule_it_out():
    space, guess = SparseFormats().family(spmv(), parse_target(HOPPER), Options()).space, Guesser.__call__
    favourite = min(space.starts(), key=lambda choice: space.estimate(choice).time_us).sketch

    def prejudiced(self, choices):
        return guess(self, choices) + [5 * (choice.sketch == favourite) for choice in choices]

    with mock.patch.object(Guesser, "__call__", prejudiced):
        one, eight = (ChoiceSearch(first_surrogate(None, space), 0).propose(count) for count in (1, 8))
    assert [choice.sketch == favourite for choice in one + eight] == [False] * 8 + [True]


@pytest.mark.parametrize("pins", [{}, {"up.release": 2}])
def test_a_first_kernel_that_leaves_room_releases_the_second_late_only_on_request(pins):
    space = FuseChain().family(tvm_dsm.workloads.ffn(128, 768, 3072), parse_target(HOPPER), Options(pins)).space
    search, crowding = ChoiceSearch(first_surrogate(None, space), 0), []
    first = next(each for each in space.starts() if dict(each.values).get("up.shared_kb") == 113)
    search.note(first.but({"up.release": 2}), 1.0)  # an old record's, which was timed at its best
    for choice in search.propose(24):
        size = footprints(space.size, space.plan(choice))[0]
        leaves_room = size.per_sm > 1 and size.ctas <= H100.sms
        crowding.append(leaves_room and dict(choice.values).get("up.release") == 2)
    assert len(crowding) == 24 and any(crowding) == bool(pins)


def test_it_follows_times_that_contradict_the_model():
    space = FuseChain().family(tvm_dsm.workloads.ffn(128, 256, 512), parse_target(HOPPER), Options()).space

    def best_over_first(seed):
        surrogate = first_surrogate(None, space)
        searcher, plans = ChoiceSearch(surrogate, seed), []
        for _ in range(4):
            for choice in searcher.propose(16):
                plans.append(space.plan(choice))
                searcher.note(choice, space.estimate(choice).time_us * plans[-1].cluster ** 0.5)
        assert len(set(plans)) == 64
        return min(surrogate.times_us.values()) / next(iter(surrogate.times_us.values()))

    assert np.mean([best_over_first(seed) for seed in range(3)]) < 0.8


@pytest.mark.parametrize(("factor", "trials"), [(0.3, range(8, 24)), (3, range(1, 4))])
def test_a_sketch_that_the_model_never_saw_is_tried_and_then_judged_by_its_times(factor, trials):
    space = SparseFormats().family(spmv(), parse_target(HOPPER), Options({"format": ["csr", "coo"]})).space
    searcher = ChoiceSearch(surrogate := first_surrogate(None, space), 0)
    known = surrogate.guess
    surrogate.guess = mock.Mock(
        unseen={"coo"}, unsteady=(), side_effect=lambda cs: known(cs) + [0.3 * (c.sketch == "coo") for c in cs]
    )
    for _ in range(3):
        for choice in searcher.propose(8):
            searcher.note(choice, np.exp(known([choice])[0]) * (factor if choice.sketch == "coo" else 1))
    assert sum(choice.sketch == "coo" for choice in surrogate.times_us) in trials


def test_on_any_trace_it_beats_its_own_random_start():
    def time_us(trace):
        return 1 + sum(abs(np.log2(each.value / 4)) for each in decisions_of(trace))

    traces = search(matmul(), "llvm", ms.space_generator.ScheduleFn(tiled, [], [], {}), time_us, 64)
    times = list(map(time_us, traces))
    assert len({str(trace) for trace in traces}) == 64
    assert np.median(times[-16:]) < min(times[:8])


def test_the_records_of_a_database_are_not_measured_again():
    mod, database = matmul(), ms.database.MemoryDatabase()
    generator = ms.space_generator.ScheduleFn(tiled, [], [], {})
    first = search(mod, "llvm", generator, lambda trace: 1, 8)
    for trace in first:
        record = ms.database.TuningRecord(trace, database.commit_workload(mod), [1e-6], parse_target("llvm"), [])
        database.commit_tuning_record(record)
    second = search(mod, "llvm", generator, lambda trace: 1, 8, database)
    assert len({*map(str, first), *map(str, second)}) == 16


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_move_changes_its_decision_and_keeps_the_tiling_whole(seed):
    tiled(sch := Schedule(matmul(), seed=seed))
    for decision, step in ((each, step) for each in decisions_of(sch.trace) for step in (-1, 1)):
        if trace := moved(sch.trace, decision, step):
            trace.apply_to_schedule(replayed := Schedule(matmul()), True)
            after = {each.name: each.value for each in decisions_of(replayed.trace)}
            assert (after[decision.name] - decision.value) * step > 0
            assert np.prod([int(replayed.get(x).extent) for x in replayed.get_loops("Y")]) == 96 * 48 * 64


def test_the_network_learns_the_value_of_a_delayed_reward():
    network, states = QNetwork(2, 2, np.random.default_rng(0)), np.eye(2)
    # Action 1 leads from state 0 to state 1, where it earns 1 and ends. Action 0 earns nothing, and ends.
    allowed = np.array([[0, 0], [1, 1], [0, 0], [0, 0]], bool)
    network.remember(states[[0, 0, 1, 1]], np.array([0, 1, 0, 1]), np.array([0, 0, 0, 1.0]), states[[1] * 4], allowed)
    for _ in range(600):
        network.learn()
    assert network.values(states) == pytest.approx(np.array([[0, 0.5], [0, 1]]), abs=0.1)


class Slope:
    """Twelve decisions, of which two gain by going up, and the rest lose by any move."""

    def places(self, state):
        return [(str(i), value / 60) for i, value in enumerate(state)]

    def moved(self, state, name, step):
        return tuple(value + step * (str(i) == name) for i, value in enumerate(state))

    def costs(self, states):
        return np.array([0.2 * np.abs(np.array(s[2:]) - 10).sum() - 0.05 * (s[0] + s[1]) for s in states])


def test_learned_moves_descend_faster_than_random_ones():
    def lowest(learns):
        return min(Annealer(Slope(), np.random.default_rng(0), learns).explore([(10,) * 12] * 16, 30).values())

    assert lowest(True) < lowest(False) - 0.4


def test_a_policy_from_one_walk_speeds_up_the_start_of_another():
    (teacher := Annealer(Slope(), np.random.default_rng(0))).explore([(10,) * 12] * 16, 30)

    def lowest(policy):
        walks = (Annealer(Slope(), np.random.default_rng(seed), True, policy) for seed in range(8))
        return np.mean([min(each.explore([(10,) * 12], 8).values()) for each in walks])

    assert lowest(teacher.policy) < lowest(None) - 0.1


def test_a_search_that_has_ended_by_itself_is_not_started_again(tmp_path):
    options = {"space": {"format": "csr", "threads": 1}, "work_dir": tmp_path}
    assert tvm_dsm.tune(spmv(), "llvm", **options).trials == 2
    with mock.patch("tvm_dsm.tuner.jobs.workers_for", side_effect=AssertionError):
        assert tvm_dsm.tune(spmv(), "llvm", **options).trials == 2


def test_a_stock_cost_model_has_the_last_word_on_our_plans(tmp_path):
    result = tvm_dsm.tune(spmv(), "llvm", max_trials=3, cost_model=ms.cost_model.RandomModel(), work_dir=tmp_path)
    assert (result.trials, result.measured) == (3, True)


def test_our_rules_strategy_and_model_run_in_stock_tune_tir(tmp_path, monkeypatch):
    # Our rules need none of these, and beside PyTorch's and transformers' modules their import takes minutes.
    monkeypatch.setitem(sys.modules, name := "tvm.s_tir.tensor_intrin", types.ModuleType(name))
    mod, target = spmv(), parse_target("llvm")
    space = ms.space_generator.PostOrderApply(None, [SparseFormats(mod)], [VerifyPlan()], {})
    parts = {"space": space, "strategy": DQNAnnealing(), "cost_model": MultimodalModel()}
    with tvm_dsm.measuring(mod, target) as (builder, runner):
        database = ms.tune_tir(mod, target, str(tmp_path), 4, builder=builder, runner=runner, **parts)
    assert [float(record.run_secs[0]) < 1 for record in database.get_all_tuning_records()] == [True] * 4
    kernel = tvm_dsm.tune(mod, target, work_dir=tmp_path, cache="only").build()
    expected = scipy.sparse.random_array((300, 300), density=0.05, rng=0).sum(1)
    np.testing.assert_allclose(kernel(np.ones(300)), expected)


def test_a_bad_seed_is_named():
    with pytest.raises(OptionError, match="seed"):
        DQNAnnealing(seed=-1)


@pytest.mark.parametrize(("rows", "trials"), [(1, 8), (512, 16)])
def test_a_product_that_streams_its_weights_at_the_floor_takes_no_more_trials(rows, trials, monkeypatch):
    def at_the_floor(modules):
        futures = [Future() for _ in modules]
        for each in futures:
            each.set_result(job.family.floor_us)
        return futures

    settings = Settings(max_trials=16)
    job = Job.of(tvm_dsm.workloads.linear(rows, 1024, 4096), parse_target("cuda -arch=sm_90a"), settings)
    monkeypatch.setattr(Job, "has_device", True)
    assert dataclasses.replace(job, measure=at_the_floor).tune(settings).trials == trials
