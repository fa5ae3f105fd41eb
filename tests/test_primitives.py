import by_hand
import pytest
import tvm
from programs import HOPPER, check_on_cpu, check_on_gpu
from tvm.s_tir import Schedule, Trace

import tvm_dsm
from tvm_dsm.dense.analyzer import analyze
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.errors import PatternError, ResourceError, ScheduleError, TargetError
from tvm_dsm.ir.loops import private_copy
from tvm_dsm.schedule import (
    cluster_bind,
    dsm_all_exchange,
    dsm_reduce_scatter,
    dsm_shuffle,
    inter_cluster_reduce,
    multicast,
    place,
)

each_schedule = pytest.mark.parametrize("name", by_hand.SCHEDULES)


@each_schedule
def test_it_keeps_the_programs_meaning(name):
    program, sch = by_hand.SCHEDULES[name][0]()
    check_on_cpu(program, sch)


@each_schedule
def test_its_trace_replays(name):
    program, sch = by_hand.SCHEDULES[name][0]()
    replayed = Schedule(private_copy(program.mod))
    Trace.apply_json_to_schedule(sch.trace.as_json(), replayed)
    tvm.ir.assert_structural_equal(replayed.mod, sch.mod)


@each_schedule
def test_it_lowers_to_its_instruction(name):
    make, instruction = by_hand.SCHEDULES[name]
    assert instruction in tvm_dsm.build(make()[1], HOPPER).source


@pytest.mark.gpu
@pytest.mark.digest
@each_schedule
def test_it_is_right_on_the_gpu(name):
    program, sch = by_hand.SCHEDULES[name][0]()
    check_on_gpu(program, tvm_dsm.build(sch, HOPPER))


def test_a_cluster_holds_16_ctas():
    _, sch, pair, shared = by_hand.tiled_gemm(k=2048, sharers=12)
    cluster_bind(sch, pair)
    with pytest.raises(ScheduleError, match=r"12 iterations, its other cluster loops have 2.*at most 16"):
        cluster_bind(sch, shared)


def test_a_loop_is_bound_once():
    _, sch, pair, _ = by_hand.tiled_gemm()
    cluster_bind(sch, pair)
    with pytest.raises(ScheduleError, match="already bound"):
        cluster_bind(sch, pair)
    with pytest.raises(ScheduleError, match="already bound"):
        inter_cluster_reduce(sch, "first", pair)


@pytest.mark.parametrize("primitive", [dsm_all_exchange, dsm_reduce_scatter, dsm_shuffle])
def test_an_exchange_needs_a_cluster(primitive):
    _, sch, _, shared = by_hand.tiled_gemm()
    with pytest.raises(ScheduleError, match=f"{primitive.__name__}: .* cluster_bind"):
        primitive(sch, "first", shared)


@pytest.mark.parametrize("primitive", [dsm_all_exchange, dsm_reduce_scatter])
def test_a_reduction_needs_a_reduction_loop(primitive):
    _, sch, pair, _ = by_hand.tiled_gemm()
    cluster_bind(sch, pair)
    with pytest.raises(ScheduleError, match="not a reduction loop of first"):
        primitive(sch, "first", pair)


def test_ctas_that_split_a_sum_have_nothing_to_multicast_or_shuffle():
    _, sch, _, shared = by_hand.tiled_gemm()
    cluster_bind(sch, shared)
    with pytest.raises(ScheduleError, match="share no operand"):
        multicast(sch, shared)
    with pytest.raises(ScheduleError, match="does not slice the columns"):
        dsm_shuffle(sch, "first", shared)


@pytest.mark.parametrize(
    ("block", "level", "message"),
    [
        ("hidden", "l2", "unknown level"),
        ("hidden", "register", "Use compute_at first"),
        ("Y", "shared", "writes a parameter"),
        ("nothing", "shared", "does not name one block"),
    ],
)
def test_place_refuses(block, level, message):
    with pytest.raises(ScheduleError, match=message):
        place(Schedule(tvm_dsm.workloads.ffn(64, 64, 64)), block, level)


def test_a_stale_or_wrong_handle_is_named():
    sch = Schedule(tvm_dsm.workloads.linear(64, 64, 64))
    block = sch.get_sblock("product")
    loop = sch.get_loops(block)[0]
    sch.split(loop, [2, None])
    with pytest.raises(ScheduleError, match="no longer in the schedule"):
        cluster_bind(sch, loop)
    with pytest.raises(ScheduleError, match="expected a loop"):
        cluster_bind(sch, block)


def test_an_activation_never_sees_a_partial_sum():
    _, sch, _, _, [(_, halves)] = by_hand.fused(holders=2)
    cluster_bind(sch, halves)
    with pytest.raises(ScheduleError, match="Apply dsm_all_exchange"):
        tvm_dsm.build(sch, HOPPER)


def test_both_products_need_the_same_cluster():
    with pytest.raises(ScheduleError, match="same cluster"):
        tvm_dsm.build(by_hand.fused(holders=2)[1], HOPPER)


@pytest.mark.parametrize(("slices", "level"), [(1, "register"), (3, "shared")])
def test_the_hidden_layer_takes_the_fastest_level_with_room(slices, level):
    sch = by_hand.fused(slices=slices)[1]
    assert analyze(read_stages(sch.mod["main"])).placement == level


def test_a_level_that_overflows_is_refused():
    _, sch, hidden, _, _ = by_hand.fused(slices=3)
    place(sch, hidden, "register")
    with pytest.raises(ResourceError, match='Place it in "shared"'):
        tvm_dsm.build(sch, HOPPER)
    with pytest.raises(ResourceError, match="larger cluster"):
        tvm_dsm.build(by_hand.softmax(ctas=2)[1], HOPPER)


def test_clusters_need_hopper():
    with pytest.raises(TargetError, match="sm_90a"):
        tvm_dsm.build(by_hand.with_multicast()[1], "cuda -arch=sm_80")


def test_a_function_with_no_cluster_lowering_is_refused():
    x = tvm.te.placeholder((4, 64), "float32")
    sch = Schedule(tvm.te.create_prim_func([x, tvm.te.compute(x.shape, lambda i, j: x[i, j] + 1, name="Y")]))
    cluster_bind(sch, sch.get_loops(sch.get_sblock("Y"))[0])
    with pytest.raises(PatternError, match="neither"):
        tvm_dsm.build(sch, HOPPER)


@pytest.mark.parametrize(
    ("key", "message"), [("dsm.sharedkb", "nearest .* 'dsm.shared_kb'"), ("dsm.cluster", "belongs on a loop")]
)
def test_an_annotation_that_would_be_ignored_is_an_error(key, message):
    _, sch = by_hand.with_multicast()
    sch.annotate(sch.get_sblock("first"), key, 1)
    with pytest.raises(ScheduleError, match=message):
        tvm_dsm.build(sch, HOPPER)
