"""Convolutions as products of patches: recognised, scheduled, compiled and run."""

import re

import numpy as np
import pytest
from convolutions import conv_chain, sample
from programs import HOPPER, Program, check_on_cpu, check_on_gpu, module
from sampling import random_plan
from tvm import te, topi

import tvm_dsm
from tvm_dsm.dataflow.analyzer import analyze
from tvm_dsm.dataflow.chain import read_chain
from tvm_dsm.dataflow.patches import Patches
from tvm_dsm.dataflow.reference import chain_reference
from tvm_dsm.errors import OptionError

POINTWISE, SQUARE = (32, 1, 1, 0), (32, 3, 1, 1)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_plan_is_read_back_as_the_same_program(seed):
    program = sample(seed)
    plan, sch = random_plan(program.mod, seed)
    scheduled, arrays = read_chain(sch.mod["main"]), program.inputs()
    assert (analyze(scheduled), scheduled.size) == (plan, read_chain(program.mod["main"]).size)
    for chain in (read_chain(program.mod["main"]), scheduled):
        program.check(chain_reference(chain, [*arrays, None]), arrays)
    if seed < 10:
        check_on_cpu(program, sch)
        assert "wgmma.mma_async" in tvm_dsm.build(sch, HOPPER).source


def test_only_a_filter_that_moves_between_pixels_needs_patches():
    def gathered(*layers):
        stages = read_chain(conv_chain((2, 8, 8, 16), *layers).mod["main"]).stages
        return [stage.x.run if isinstance(stage.x, Patches) else None for stage in stages]

    assert gathered(POINTWISE, POINTWISE) == [None, None]
    assert gathered(SQUARE, POINTWISE) == [8, None]
    assert gathered(POINTWISE, SQUARE) == [None, 8]
    assert gathered((20, 1, 2, 0), SQUARE) == [8, 1]


def test_patches_of_aligned_channels_take_no_launch_and_no_memory_of_their_own():
    def launches(channels):
        mod = conv_chain((2, 8, 8, channels), SQUARE, POINTWISE).mod
        source = tvm_dsm.tune(mod, HOPPER, max_trials=0, space={"placement": "register", "splits": 1}).build().source
        return len(set(re.findall(r"main_kernel\w*", source)))

    assert (launches(16), launches(3)) == (1, 3)  # three channels need copies of the patches and the weights


def test_a_second_filter_over_several_pixels_is_never_fused():
    assert tvm_dsm.tune(conv_chain((1, 8, 8, 16), SQUARE, POINTWISE).mod, HOPPER, space={"placement": "shared"}).plan
    with pytest.raises(OptionError, match="placement"):
        tvm_dsm.tune(conv_chain((1, 8, 8, 16), POINTWISE, SQUARE).mod, HOPPER, space={"placement": "shared"})


def test_tvms_own_operator_with_its_layout_of_weights_gets_a_plan():
    x, w = te.placeholder((2, 9, 9, 16), "float16", "X"), te.placeholder((3, 3, 16, 32), "float16", "W")
    y = topi.nn.conv2d_nhwc(x, w, 2, 1, 1, "float32")
    same = conv_chain((2, 9, 9, 16), (32, 3, 2, 1))
    program = Program(module(x, w, y), lambda x, w: same.meaning(x, np.moveaxis(w, 3, 0)), "float32")
    result = tvm_dsm.tune(program.mod, HOPPER, max_trials=0)
    assert result.fallback_reason is None
    program.check(chain_reference(read_chain(result.schedule.mod["main"]), [*program.inputs(), None]), program.inputs())


def test_padding_that_is_not_zero_gets_a_stock_schedule():
    x, w = te.placeholder((1, 9, 9, 16), "float16", "X"), te.placeholder((3, 3, 16, 32), "float16", "W")
    y = topi.nn.conv2d_nhwc(topi.nn.pad(x, (0, 1, 1, 0), pad_value=1.0), w, 1, 0, 1, "float32")
    assert "not a stored matrix" in tvm_dsm.tune(module(x, w, y), HOPPER, max_trials=0).fallback_reason


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100))
def test_it_is_right_on_the_gpu(seed):
    program = sample(seed)
    check_on_gpu(program, tvm_dsm.build(random_plan(program.mod, seed)[1], HOPPER))
