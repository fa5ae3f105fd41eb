"""Convolutions as products of patches: recognised, scheduled, compiled and run."""

import ctypes
import re
import subprocess

import numpy as np
import pytest
from convolutions import conv_chain, sample
from programs import HOPPER, Program, check_on_cpu, check_on_gpu, module
from sampling import random_plan
from tvm import te, topi

import tvm_dsm
from tvm_dsm.codegen.compiler import generate
from tvm_dsm.codegen.host import Host, params_of
from tvm_dsm.codegen.sm90.copies import readable
from tvm_dsm.dense.analyzer import analyze
from tvm_dsm.dense.chains import chain_size
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.dense.reference import reference
from tvm_dsm.errors import OptionError
from tvm_dsm.ir.arithmetic import ceil_div
from tvm_dsm.ir.definitions import shape_of
from tvm_dsm.ir.patches import Patches
from tvm_dsm.runtime.target import parse_target

POINTWISE, SQUARE = (32, 1, 1, 0), (32, 3, 1, 1)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_plan_is_read_back_as_the_same_program(seed):
    program = sample(seed)
    plan, sch = random_plan(program.mod, seed)
    scheduled, arrays = read_stages(sch.mod["main"]), program.inputs()
    assert (analyze(scheduled), chain_size(scheduled)) == (plan, chain_size(read_stages(program.mod["main"])))
    for chain in (read_stages(program.mod["main"]), scheduled):
        program.check(*reference(chain, [*arrays, None]).values(), arrays)
    if seed < 10:
        check_on_cpu(program, sch)
        assert "wgmma.mma_async" in tvm_dsm.build(sch, HOPPER).source


# Enough of CUDA to run a kernel whose threads only copy, one thread after another.
ON_THE_CPU = """
#include <cstdint>
using half = uint16_t; using nv_bfloat16 = half; using uint = unsigned;
struct { int x; } blockIdx, threadIdx;
#define __float2half_rn(zero) half(zero)
#define __float2bfloat16_rn(zero) half(zero)
#define __shfl_sync(...) 0
void kernel(%s
extern "C" void run(half* source, half* patches, int blocks) {
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < 256; threadIdx.x++) kernel(source, patches);
}
"""


@pytest.mark.parametrize(
    "program",
    [
        lambda: conv_chain((2, 9, 7, 12), (20, 3, 1, 1), (8, 3, 2, 1)),
        lambda: conv_chain((3, 8, 11, 3), (20, 7, 2, 3), SQUARE),
        lambda: conv_chain((1, 10, 10, 22), (70, 1, 2, 1), (8, 3, 1, 0), dtype="bfloat16"),
    ],
)
def test_the_cuda_that_copies_unaligned_patches_is_right_when_run_on_the_cpu(program, tmp_path):
    chain = read_stages(random_plan(program().mod, 0)[1].mod["main"])
    for n, patches in enumerate(stage.x for stage in chain.stages):
        host = Host(params_of([patches.buffer], []))
        host.bind([patches.buffer], host.arrays)
        image = np.random.default_rng(0).integers(1, 2**16, shape_of(patches.buffer), np.uint16)
        matrix = readable(host, patches)
        body = generate(host.program(), parse_target(HOPPER)).source.rpartition("dsm_im2col(")[2]
        (tmp_path / "k.cc").write_text(ON_THE_CPU % re.sub(r".*(griddepcontrol|touch_int).*", "", body))
        subprocess.run(["c++", "-shared", "-fPIC", "k.cc", "-o", f"{n}.so"], cwd=tmp_path, check=True)
        got = np.full((matrix.rows, matrix.row_stride), 7, np.uint16)
        blocks = ceil_div(patches.rows * patches.cols, 2048)
        ctypes.CDLL(tmp_path / f"{n}.so").run(image.ctypes, got.ctypes, blocks)
        np.testing.assert_array_equal(got[:, : matrix.cols], patches.of(image))
        assert (got[:, matrix.cols :] == 7).all()


def test_only_a_filter_that_moves_between_pixels_needs_patches():
    def gathered(*layers):
        stages = read_stages(conv_chain((2, 8, 8, 16), *layers).mod["main"]).stages
        return [stage.x.run if isinstance(stage.x, Patches) else None for stage in stages]

    assert gathered(POINTWISE, POINTWISE) == [None, None]
    assert gathered(SQUARE, POINTWISE) == [8, None]
    assert gathered(POINTWISE, SQUARE) == [None, 8]
    assert gathered((20, 1, 2, 0), SQUARE) == [8, 1]


def test_patches_of_aligned_channels_take_no_launch_and_no_memory_of_their_own():
    def launches(channels):
        mod = conv_chain((2, 8, 8, channels), SQUARE, POINTWISE).mod
        source = tvm_dsm.tune(mod, HOPPER, max_trials=0, space={"placement": "register", "splits": 1}).build().source
        return len(set(re.findall(r"\bdsm_\w+", source)))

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
    program.check(
        *reference(read_stages(result.schedule.mod["main"]), [*program.inputs(), None]).values(), program.inputs()
    )


def test_padding_that_is_not_zero_is_a_part_of_its_own():
    x, w = te.placeholder((1, 9, 9, 16), "float16", "X"), te.placeholder((3, 3, 16, 32), "float16", "W")
    y = topi.nn.conv2d_nhwc(topi.nn.pad(x, (0, 1, 1, 0), pad_value=1.0), w, 1, 0, 1, "float32")
    padding, product = tvm_dsm.tune(module(x, w, y), HOPPER, max_trials=0).tasks
    assert ("elementwise" in padding.fallback_reason, product.fallback_reason) == (True, None)


@pytest.mark.gpu
@pytest.mark.digest(seed=range(5))
@pytest.mark.parametrize("seed", range(100))
def test_it_is_right_on_the_gpu(seed):
    program = sample(seed)
    check_on_gpu(program, tvm_dsm.build(random_plan(program.mod, seed)[1], HOPPER))
