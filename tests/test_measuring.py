"""The parts between a candidate and its record: workers, verification, the cost model and the database."""

import os
import time
from unittest import mock

import numpy as np
import programs
import psutil
import pytest
import scipy.sparse
import tvm
from programs import HOPPER
from sampling import sample
from tvm import te
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

import tvm_dsm
from tvm_dsm.errors import TuningError
from tvm_dsm.ir.loops import private_copy
from tvm_dsm.meta_schedule_rules import FuseChain, MutateDecision, VerifyPlan
from tvm_dsm.runtime.folders import cache_folder, trim
from tvm_dsm.runtime.signature import Param
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.search.family import Options
from tvm_dsm.space.choice import apply, recorded
from tvm_dsm.tuner.measure import forker
from tvm_dsm.tuner.measure.bench import Bench, GpuBench
from tvm_dsm.tuner.measure.difference import GpuDifference
from tvm_dsm.tuner.measure.in_order import fastest_in_turn
from tvm_dsm.tuner.measure.reference import AnyFunction, Expected
from tvm_dsm.tuner.measure.workers import Workers
from tvm_dsm.tuner.records.store import Record, Records

TARGET = parse_target(HOPPER)


@pytest.fixture(scope="module")
def space():
    return FuseChain().family(tvm_dsm.workloads.ffn(128, 256, 512), TARGET, Options()).space


def scheduled(space, choice):
    return apply(space, choice, Schedule(tvm_dsm.workloads.ffn(128, 256, 512)))


def test_a_hang_or_a_crash_costs_one_job():
    workers = Workers(1, int)
    try:
        assert "Timed out" in workers.submit(time.sleep, 60, timeout=0.5).result().reason
        assert "crashed" in workers.submit(os._exit, 1, timeout=60).result().reason
        assert "ZeroDivisionError" in workers.submit(divmod, 1, 0, timeout=60).result().reason
        assert workers.submit(divmod, 7, 2, timeout=60).result() == (3, 1)
    finally:
        workers.close()


def test_a_candidate_that_skips_a_row_is_rejected_after_a_right_one():
    x = te.placeholder((64, 8), "float32")
    mod = programs.module(x, te.compute(x.shape, lambda i, j: x[i, j] + 1))
    text = mod.script().replace("T.grid(64, 8)", "T.grid(63, 8)")
    axes = "v_i = T.axis.spatial(64, i); v_j = T.axis.spatial(8, j)"
    lazy = tvm.script.from_source(text.replace('v_i, v_j = T.axis.remap("SS", [i, j])', axes))
    bench = Bench(AnyFunction(mod).case(), tvm.cpu())
    assert bench.time_us(tvm_dsm.build(mod, "llvm")._binary) > 0
    with pytest.raises(TuningError, match="Wrong result"):
        bench.time_us(tvm_dsm.build(lazy, "llvm")._binary)


def test_a_slow_spell_of_the_machine_does_not_hide_a_faster_candidate(monkeypatch):
    mod = programs.chain(8, 8, 8).mod
    bench, binary = Bench(AnyFunction(mod).case(), tvm.cpu()), tvm_dsm.build(mod, "llvm")._binary
    clock = iter([100, *[135, 150] * 7, 300, 150, *[60, 100] * 7])
    monkeypatch.setattr("tvm_dsm.tuner.measure.bench.cpu_time_us", lambda *_: next(clock))
    assert [bench.time_us(binary) for _ in range(4)] == pytest.approx([100, 98, 196, 60])


@pytest.mark.parametrize(("follows_ours", "order"), [(False, "-a-b-c-d-e-fgh"), (True, "abcdefgh")])
def test_a_function_on_its_own_follows_ordinary_kernels_and_then_itself(follows_ours, order):
    bench = mock.Mock(**{"case.follows_ours": follows_ours, "_timer.ordinary": "-", "_ordinary_us": 1})
    bench._graph_us.side_effect = lambda launches: sum(1 if each == "-" else 5 for each in launches)
    assert GpuBench._call_us(bench, None, "abcdefgh") == 5
    bench._graph_us.assert_called_once_with(list(order))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("fault", [np.nan, 60])
def test_the_gpu_finds_one_wrong_element_of_a_large_output(dtype, fault):
    right = np.random.default_rng(0).standard_normal(1_000_003).astype(dtype)
    expected, got = Expected(right, right, None), tvm.runtime.tensor(right, tvm.cuda())
    difference, param = GpuDifference(expected, got), Param("Y", right.shape, dtype)
    assert difference.squares() == 0
    got.copyfrom(np.append(right[:-1], fault).astype(dtype))
    with pytest.raises(TuningError, match="Wrong result"):
        expected.verify(param, difference.squares())


@pytest.mark.parametrize("seed", range(12))
def test_a_record_survives_reopening_and_gives_the_same_plan(seed, tmp_path):
    program, plan, sch = sample(seed)
    Records(tmp_path, private_copy(program.mod), TARGET).add([Record(sch.trace, each) for each in (5.0, None, 3.0)], [])
    result = tvm_dsm.tune(program.mod, HOPPER, work_dir=tmp_path, cache="only", deterministic=False)
    assert (result.plan, result.time_us, result.trials, result.measured) == (plan, pytest.approx(3), 1, True)


def test_a_mutated_trace_is_the_schedule_of_the_mutated_choice_or_is_pruned(space):
    trace, mutator, verdicts = scheduled(space, space.starts()[0]).trace, MutateDecision(), set()
    for _ in range(60):
        trace = mutator.apply(trace)
        sch, choice = Schedule(tvm_dsm.workloads.ffn(128, 256, 512)), recorded(trace)[1]
        trace.apply_to_schedule(sch, True)
        verdicts.add(legal := VerifyPlan().apply(sch))
        if legal:
            tvm.ir.assert_structural_equal(sch.mod, scheduled(space, choice).mod)
        else:
            with pytest.raises(tvm_dsm.errors.ScheduleError):
                space.plan(choice)
    assert verdicts == {True, False}


@pytest.mark.parametrize("cut", [1, 40])
def test_a_torn_last_line_loses_no_other_record(cut, tmp_path):
    program, _, sch = sample(0)
    store, path = Records(tmp_path, private_copy(program.mod), TARGET), tmp_path / "database_tuning_record.json"
    store.add([Record(sch.trace, 1.0), Record(sch.trace, 2.0)], [])
    path.write_bytes(path.read_bytes()[:-cut])  # one byte is only the end of the line
    store.add([Record(sch.trace, 3.0)], [])
    kept = [1, 2, 3] if cut == 1 else [1, 3]
    assert [record.time_us for record in store.stored()] == pytest.approx(kept)
    assert len(ms.database.JSONDatabase(work_dir=str(tmp_path))) == len(kept)


def test_two_writers_of_one_folder_keep_their_functions_apart(tmp_path):
    samples = [sample(seed) for seed in (0, 1)]
    stores = [Records(tmp_path, private_copy(program.mod), TARGET) for program, _, _ in samples]
    for time_us in (1, 2, 3, 4):
        stores[time_us % 2].add([Record(samples[time_us % 2][2].trace, time_us)], [])
    assert [[round(record.time_us) for record in store.stored()] for store in stores] == [[2, 4], [1, 3]]


def test_one_built_candidate_serves_every_matrix(tmp_path):
    for size in (50, 70):
        mod = tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=scipy.sparse.eye_array(size), x=(size,))
        assert tvm_dsm.tune(mod, "llvm", space={"format": "csr", "threads": 1, "sort": 0}).measured
    assert len(os.listdir(cache_folder() / "candidates")) == 1


def test_an_error_in_a_run_leaves_no_process_behind():
    forker.stop()
    of_other_tests = set(psutil.Process().children(recursive=True))
    with pytest.raises(KeyboardInterrupt), tvm_dsm.measuring(programs.chain(8, 8, 8).mod, "llvm") as (builder, _):
        assert builder.workers.submit(divmod, 7, 2, timeout=60).result() == (3, 1)
        started = set(psutil.Process().children(recursive=True)) - of_other_tests
        raise KeyboardInterrupt
    alive = psutil.wait_procs(started, timeout=3)[1]
    assert started
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_a_full_cache_keeps_its_newer_half(tmp_path, monkeypatch):
    monkeypatch.setattr("tvm_dsm.runtime.folders.MAX_CACHED", 3)
    for age, name in enumerate("abcd"):
        (tmp_path / name).mkdir() if age % 2 else (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 100 - age))
        trim(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_plans_change_one_function_at_a_time_and_a_lucky_graph_does_not_count():
    lucky = iter([50.0])

    def time_us(picks):
        return next(lucky, 200) if picks[1] == 2 else 100 - 4 * (picks[0] == 1) - 6 * (picks[:2] == [1, 1])

    assert fastest_in_turn(time_us, [3, 3, 1], [2, 3, 1]) == [(1, 2), (1, 2), (0, 0)]
