"""The options of a product whose result goes to global memory: turns, TMA stores, swapped operands and more."""

import itertools
import random
from types import SimpleNamespace

import by_hand
import programs
import pytest
from convolutions import conv_chain
from programs import HOPPER, check_on_cpu, check_on_gpu
from sampling import random_plan

import tvm_dsm
from tvm_dsm.codegen.sm90.tile_schedulers import TileScheduler
from tvm_dsm.cost.model import first_surrogate
from tvm_dsm.dense.analyzer import analyze
from tvm_dsm.dense.footprint import footprints, gemm_footprint
from tvm_dsm.dense.plan import GemmPlan, GlobalPlan
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.dense.sizes import GemmSize
from tvm_dsm.dense.traffic import traffic
from tvm_dsm.errors import OptionError, ResourceError, ScheduleError
from tvm_dsm.ir.operands import Matrix
from tvm_dsm.meta_schedule_rules.chain_space import ChainSpace
from tvm_dsm.runtime.nvrtc import compile_with_log
from tvm_dsm.schedule import cluster_bind, dsm_reduce_scatter
from tvm_dsm.search.choices import ChoiceSearch
from tvm_dsm.space.choice import allows

WAYS = {
    "turns": {"placement": "global", "turns": (2, 3, 5), "reducers": 1, "splits": 1},
    "TMA stores": {"staging": (1, 2, 3), "turns": (1, 2, 3), "cols": range(64, 257), "reducers": 1, "splits": 1},
    "swapped": {"placement": "global", "swapped": 1, "turns": (1, 2), "cols": (8, 24, 64, 72, 128, 200)},
    "evicted": {"evict": 1},
    "persistent": {"placement": "persistent", "swapped": (0, 1), "up.turns": (1, 2, 3)},
}


def drawn(way, seed, largest=500):
    """A program with a plan of this kind."""
    rng = random.Random(seed)
    sizes = (8 * rng.randint(8, largest // 8) for _ in range(3))
    program = programs.chain(
        rng.choice([1, 7, 16, 30, 129, rng.randint(40, largest)]),
        *sizes,
        gate=rng.choice([None, None, "apart", "packed"]),
        dtype=rng.choice(["float16", "bfloat16"]),
        transposed=way != "swapped" and rng.random() < 0.3,
        bias=rng.random() < 0.3,
        residual=rng.random() < 0.3,
    )
    return program, *random_plan(program.mod, rng, **WAYS[way])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("way", WAYS)
def test_the_schedule_states_the_plan_and_keeps_the_programs_meaning(way, seed):
    program, plan, sch = drawn(way, seed, largest=100)
    assert analyze(read_stages(sch.mod["main"])) == plan
    assert way in str(plan)
    check_on_cpu(program, sch)


@pytest.mark.parametrize("seed", range(1))
@pytest.mark.parametrize("way", WAYS)
def test_ptxas_leaves_the_products_asynchronous(way, seed):
    source = tvm_dsm.build(drawn(way, seed)[2], HOPPER).source
    assert "wgmma.mma_async" in source
    assert "serialized" not in compile_with_log(source, "sm_90a")[1]


def test_a_persistent_kernel_with_more_ctas_than_run_at_once_is_refused():
    size = (GemmSize(rows=128, cols=8192, depth=256), GemmSize(rows=128, cols=256, depth=8192))
    assert footprints(size, GlobalPlan((GemmPlan(128, 64), GemmPlan(128, 64)), persistent=True))[0].ctas == 128
    with pytest.raises(ResourceError, match="run at once"):
        footprints(size, GlobalPlan((GemmPlan(128, 32), GemmPlan(128, 64)), persistent=True))


def test_a_persistent_kernel_needs_fixed_rows_and_an_input_that_is_a_matrix():
    for mod in (tvm_dsm.workloads.ffn("rows", 64, 128), conv_chain((1, 8, 8, 16), (32, 3, 1, 1), (32, 1, 1, 0)).mod):
        with pytest.raises(OptionError, match="persistent"):
            tvm_dsm.tune(mod, HOPPER, max_trials=0, space={"placement": "persistent"})


def test_each_tile_is_made_once():
    size, plan = GemmSize(rows=300, cols=1000, depth=64), GemmPlan(64, 48, cluster_rows=2, cluster_cols=2, turns=3)
    scheduler, made = TileScheduler(Matrix(0, 300, 64, 64), plan, gemm_footprint(size, plan)), []
    for row, col, down, across, turn in itertools.product(
        *map(range, (scheduler.grid["row"], scheduler.grid["col"], 2, 2, 3))
    ):
        places = {"in_grid": (row, col), "in_cluster": (down, across), "cluster": (2, 2)}
        tile = scheduler.work_tile(SimpleNamespace(**{k: {"row": v[0], "col": v[1]} for k, v in places.items()}), turn)
        made += [(tile.row, tile.col)] * (tile.row < size.rows and tile.col < size.cols)
    assert sorted(made) == list(itertools.product(range(0, 300, 64), range(0, 1000, 48)))


def test_turns_move_the_same_bytes():
    size = (GemmSize(rows=512, cols=1024, depth=256),)
    assert traffic(size, GlobalPlan((GemmPlan(128, 64, turns=4),))) == traffic(size, GlobalPlan((GemmPlan(128, 64),)))


def test_the_search_starts_from_turns_with_many_rows_and_from_swapped_operands_with_few():
    def first_kernels(rows):
        space = ChainSpace(read_stages(tvm_dsm.workloads.ffn(rows, 1024, 8192)["main"]), {"placement": "global"})
        return [space.plan(choice).kernels[0] for choice in space.starts()]

    assert any(each.turns > 1 and each.staging for each in first_kernels(2048))
    assert any(each.swapped for each in first_kernels(16))


def test_ctas_that_split_a_sum_take_no_turns():
    _, sch, _, shared = by_hand.tiled_gemm()
    cluster_bind(sch, shared)
    dsm_reduce_scatter(sch, "first", shared)
    with pytest.raises(ScheduleError, match="make one tile each"):
        tvm_dsm.build(sch, HOPPER)


@pytest.mark.gpu
@pytest.mark.digest(seed=range(3))
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("way", WAYS)
def test_it_is_right_on_the_gpu(way, seed):
    program, plan, sch = drawn(way, seed)
    print(plan)
    check_on_gpu(program, tvm_dsm.build(sch, HOPPER))


@pytest.mark.gpu
def test_tuning_at_a_prefill_size(tmp_path):
    program = programs.chain(1024, 4096, 512, 2048, bias=True)
    result = tvm_dsm.tune(program.mod, HOPPER, max_trials=4, space={"turns": (2, 4)}, work_dir=tmp_path)
    check_on_gpu(program, result.build())


def test_decisions_that_never_won_are_searched_only_on_request_and_their_records_still_count():
    graph = read_stages(tvm_dsm.workloads.ffn(16, 512, 1024)["main"])
    usual, pinned = ChainSpace(graph), ChainSpace(graph, {"splits": 2, "col_steps": 2})
    proposed = ChoiceSearch(first_surrogate(None, usual), 0).propose(64)
    assert {v for choice in proposed for name, v in choice.values if name.endswith(("splits", "col_steps"))} == {1}
    plan = pinned.plan(choice := pinned.starts()[0])
    assert (plan.splits, plan.col_steps, allows(usual, choice)) == (2, 2, True)
