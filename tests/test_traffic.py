"""The analyzer's counts, against sums done by hand."""

from dataclasses import replace

import pytest

from tvm_dsm.dense.footprint import footprints
from tvm_dsm.dense.plan import FusedPlan, GemmPlan, GlobalPlan, Pipelining
from tvm_dsm.dense.sizes import GemmSize
from tvm_dsm.dense.traffic import floor_us, traffic
from tvm_dsm.errors import ResourceError

CHAIN = (GemmSize(rows=128, cols=512, depth=256), GemmSize(rows=128, cols=64, depth=512))
X, W1, H, W2, Y = (2 * n for n in (128 * 256, 512 * 256, 128 * 512, 64 * 512, 128 * 64))


def test_two_kernels_pass_the_hidden_layer_through_l2():
    counts = traffic(CHAIN, GlobalPlan((GemmPlan(128, 64), GemmPlan(128, 64))))
    assert (counts.dram, counts.l2, counts.dsm) == (X + W1 + W2 + Y, 8 * X + W1 + 2 * H + W2 + Y, 0)


def test_fusion_and_multicast_trade_l2_for_dsm():
    plan = FusedPlan(128, 64, 64, reducers=8)
    assert (traffic(CHAIN, plan).l2, traffic(CHAIN, plan).dsm) == (8 * X + W1 + W2 + Y, 7 * 2 * Y)
    assert traffic(CHAIN, replace(plan, multicast_input=True)).l2 == X + W1 + W2 + Y


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    assert floor_us(CHAIN) == pytest.approx((X + W1 + W2 + Y) / 3e6)
    assert floor_us((GemmSize(4096, 4096, 4096),)) == pytest.approx(2 * 4096**3 / 798e6)


def test_the_ring_takes_the_shared_memory_that_is_left():
    size = (GemmSize(128, 4096, 4096),)
    (half,) = footprints(size, GlobalPlan((GemmPlan(128, 128, pipeline=Pipelining(shared_kb=113)),)))
    (whole,) = footprints(size, GlobalPlan((GemmPlan(128, 128),)))
    assert (half.rings[0].stages, half.per_sm, whole.rings[0].stages, whole.per_sm) == (3, 2, 7, 1)


@pytest.mark.parametrize(
    ("plan", "level"),
    [
        (FusedPlan(128, 256, 256, rounds=2), "registers"),
        (FusedPlan(128, 128, 64, placement="dsm", shufflers=8), "shared memory"),
        (FusedPlan(64, 64, 64, reducers=8, cluster_rows=4), "CTAs"),
    ],
)
def test_what_overflows_is_pruned(plan, level):
    with pytest.raises(ResourceError, match=level):
        footprints(CHAIN, plan)
