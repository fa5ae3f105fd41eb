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
from tvm_dsm.codegen.host import Host
from tvm_dsm.codegen.sm90.copies import padded_matrix, readable
from tvm_dsm.dense.analyzer import analyze
from tvm_dsm.dense.chain import read_chain
from tvm_dsm.dense.reference import chain_reference
from tvm_dsm.errors import OptionError
from tvm_dsm.ir.arithmetic import ceil_div
from tvm_dsm.ir.expressions import dtype_of
from tvm_dsm.ir.graph import shape_of
from tvm_dsm.ir.operands import Matrix
from tvm_dsm.ir.patches import Patches
from tvm_dsm.runtime.target import parse_target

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
    chain = read_chain(random_plan(program().mod, 0)[1].mod["main"])
    for n, patches in enumerate(stage.x for stage in chain.stages):
        host, shape = Host(chain.graph), shape_of(patches.source)
        image = np.random.default_rng(0).integers(1, 2**16, shape, np.uint16).reshape(-1, shape[-1])
        like = Matrix(0, len(image), 0, 0)
        before = padded_matrix(host, "hidden layer", like, shape[-1], dtype_of(patches.source)) if n else None
        matrix = readable(host, patches, before)
        body = generate(host.program(), parse_target(HOPPER)).source.rpartition("main_kernel(")[2]
        (tmp_path / "k.cc").write_text(ON_THE_CPU % re.sub(r".*(griddepcontrol|touch_int).*", "", body))
        subprocess.run(["c++", "-shared", "-fPIC", "k.cc", "-o", f"{n}.so"], cwd=tmp_path, check=True)
        source = np.pad(image, [(0, 0), (0, before.row_stride - before.cols if before else 0)])
        got = np.full((matrix.rows, matrix.row_stride), 7, np.uint16)
        blocks = ceil_div(patches.rows * patches.cols, 2048)
        ctypes.CDLL(tmp_path / f"{n}.so").run(source.ctypes, got.ctypes, blocks)
        np.testing.assert_array_equal(got[:, : matrix.cols], patches.of(image))
        assert (got[:, matrix.cols :] == 7).all()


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
@pytest.mark.digest(seed=range(5))
@pytest.mark.parametrize("seed", range(100))
def test_it_is_right_on_the_gpu(seed):
    program = sample(seed)
    check_on_gpu(program, tvm_dsm.build(random_plan(program.mod, seed)[1], HOPPER))
