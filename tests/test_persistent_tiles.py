"""Plans in which a CTA makes several tiles."""

import itertools
from types import SimpleNamespace

import by_hand
import programs
import pytest
from programs import HOPPER, check_on_cpu, check_on_gpu
from sampling import sample

import tvm_dsm
from tvm_dsm.dataflow.analyzer import analyze
from tvm_dsm.dataflow.chain import read_chain
from tvm_dsm.dataflow.footprint import gemm_footprint
from tvm_dsm.dataflow.plan import GemmPlan, GlobalPlan
from tvm_dsm.dataflow.sizes import GemmSize, Matrix
from tvm_dsm.dataflow.traffic import traffic
from tvm_dsm.errors import ScheduleError
from tvm_dsm.lower.nvrtc import compile_with_log
from tvm_dsm.lower.tours import Tour
from tvm_dsm.meta_schedule_rules.chain_space import ChainSpace
from tvm_dsm.schedule import cluster_bind, dsm_reduce_scatter

PINS = {"turns": (2, 3, 5), "reducers": 1, "splits": 1}


@pytest.mark.parametrize("seed", range(8))
def test_the_schedule_states_the_plan_and_keeps_the_programs_meaning(seed):
    program, plan, sch = sample(seed, largest=100, **PINS)
    assert analyze(read_chain(sch.mod["main"])) == plan
    assert all(kernel.turns > 1 for kernel in plan.kernels)
    check_on_cpu(program, sch)


@pytest.mark.parametrize("seed", range(6))
def test_ptxas_leaves_the_products_asynchronous(seed):
    source = tvm_dsm.build(sample(seed, **PINS)[2], HOPPER).source
    assert "wgmma.mma_async" in source
    assert "serialized" not in compile_with_log(source, "sm_90a")[1]


def test_each_tile_is_made_once():
    size, plan = GemmSize(rows=300, cols=1000, depth=64), GemmPlan(64, 48, cluster_rows=2, cluster_cols=2, turns=3)
    tour, made = Tour(Matrix(0, 300, 64, 64), plan, gemm_footprint(size, plan)), []
    for row, col, down, across, turn in itertools.product(*map(range, (tour.grid["row"], tour.grid["col"], 2, 2, 3))):
        places = {"in_grid": (row, col), "in_cluster": (down, across), "cluster": (2, 2)}
        stop = tour.stop(SimpleNamespace(**{k: {"row": v[0], "col": v[1]} for k, v in places.items()}), turn)
        made += [(stop.row, stop.col)] * (stop.row < size.rows and stop.col < size.cols)
    assert sorted(made) == list(itertools.product(range(0, 300, 64), range(0, 1000, 48)))


def test_turns_move_the_same_bytes():
    size = (GemmSize(rows=512, cols=1024, depth=256),)
    assert traffic(size, GlobalPlan((GemmPlan(128, 64, turns=4),))) == traffic(size, GlobalPlan((GemmPlan(128, 64),)))


def test_only_a_kernel_that_is_named_takes_turns():
    chain = read_chain(tvm_dsm.workloads.ffn(2048, 4096, 1024)["main"])
    assert not any("turns" in name for name in ChainSpace(chain).sketches["global"])
    space = ChainSpace(chain, {"up.turns": range(1, 33)})
    up, down = zip(*(space.plan(choice).kernels for choice in space.starts()), strict=True)
    assert max(each.turns for each in up) > 1 == max(each.turns for each in down)


def test_ctas_that_split_a_sum_take_no_turns():
    _, sch, _, shared = by_hand.tiled_gemm()
    cluster_bind(sch, shared)
    dsm_reduce_scatter(sch, "first", shared)
    with pytest.raises(ScheduleError, match="make one tile each"):
        tvm_dsm.build(sch, HOPPER)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_it_is_right_on_the_gpu(seed):
    program, plan, sch = sample(seed, **PINS)
    print(plan)
    check_on_gpu(program, tvm_dsm.build(sch, HOPPER))


@pytest.mark.gpu
def test_tuning_at_a_prefill_size(tmp_path):
    program = programs.chain(1024, 4096, 512, 2048, bias=True)
    result = tvm_dsm.tune(program.mod, HOPPER, max_trials=4, space={"turns": (2, 4)}, work_dir=tmp_path)
    check_on_gpu(program, result.build())
