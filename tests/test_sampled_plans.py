"""Random plans of random odd chains, through each stage of the pipeline."""

import pytest
import tvm
from programs import HOPPER, check_on_cpu, check_on_gpu
from sampling import sample
from tvm.s_tir import Schedule, Trace

import tvm_dsm
from tvm_dsm.dense.analyzer import analyze
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.ir.loops import private_copy
from tvm_dsm.runtime.nvrtc import compile_with_log


@pytest.mark.parametrize("seed", range(100))
def test_the_analyzer_reads_back_the_plan_that_was_chosen(seed):
    _, plan, sch = sample(seed)
    assert analyze(read_stages(sch.mod["main"])) == plan


@pytest.mark.parametrize("seed", range(20))
def test_the_trace_replays_from_json(seed):
    program, _, sch = sample(seed)
    replayed = Schedule(private_copy(program.mod))
    Trace.apply_json_to_schedule(sch.trace.as_json(), replayed)
    tvm.ir.assert_structural_equal(replayed.mod, sch.mod)


@pytest.mark.parametrize("seed", range(40))
def test_the_schedule_is_still_the_same_program(seed):
    program, _, sch = sample(seed, largest=100)
    check_on_cpu(program, sch)


@pytest.mark.parametrize("seed", range(10))
def test_it_compiles_to_wgmma_that_ptxas_leaves_asynchronous(seed):
    source = tvm_dsm.build(sample(seed)[2], HOPPER).source
    assert "wgmma.mma_async" in source
    assert "serialized" not in compile_with_log(source, "sm_90a")[1]


@pytest.mark.gpu
@pytest.mark.digest(seed=range(30))
@pytest.mark.parametrize("seed", range(300))
def test_it_is_right_on_the_gpu(seed):
    program, plan, sch = sample(seed)
    print(plan)
    check_on_gpu(program, tvm_dsm.build(sch, HOPPER))
