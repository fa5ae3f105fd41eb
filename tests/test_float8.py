"""Products of two 8-bit floats, where the program rounds its input to them."""

import random
import re

import ml_dtypes
import numpy as np
import pytest
import tvm
from graphs import Function, Value
from programs import HOPPER
from test_quantised import fp8, parts_of, stored
from tvm import te, topi

import tvm_dsm
from tvm_dsm.runtime.nvrtc import compile_with_log

WHOLE = 1 << 20


def rounded(f, x, group):
    """With a power of two for a scale, so that float32 and float64 round alike."""
    rows, group = x.tensor.shape[0], min(group, x.shape[1])
    k, wide = te.reduce_axis((0, group), "k"), topi.cast(x.tensor, "float32")
    peaks = te.compute((rows, x.shape[1] // group), lambda i, g: te.max(te.abs(wide[i, g * group + k]), k), "peaks")
    scales = te.compute(peaks.shape, lambda i, g: te.if_then_else(peaks[i, g] > 2.5, 2.0**-5, 2.0**-7), "scales")
    codes = te.compute(wide.shape, lambda i, j: (wide[i, j] / scales[i, j // group]).astype("float8_e4m3fn"), "codes")
    own = np.where(np.abs(x.array).reshape(len(x.array), -1, group).max(2) > 2.5, 2.0**-5, 2.0**-7).repeat(group, 1)
    tensor = te.compute(wide.shape, lambda i, j: codes[i, j].astype("float32") * scales[i, j // group])
    return Value(tensor, (x.array / own).astype(ml_dtypes.float8_e4m3fn).astype(float) * own)


def layer(f, rows=5, width=256, cols=160, group=WHOLE, block=(1, WHOLE), gated=False, dtype=ml_dtypes.float8_e4m3fn):
    if group:
        x = rounded(f, f.input(rows, width), group)
    else:
        codes = np.random.default_rng(0).standard_normal((rows, width)).astype(ml_dtypes.float8_e5m2)
        x = Value(stored(f, codes), codes.astype(float))

    def product():
        value, array = fp8(f, np.random.default_rng(len(f.params)), cols, width, block, dtype)
        return f.product(x, Value(te.compute((cols, width), value), array))

    y = f.times(f.activated(product()), product()) if gated else f.add(product(), f.input(cols))
    return f.returning(f.rounded(y))


def sample(seed):
    rng = random.Random(seed)
    f, group = Function(seed, rng.choice(["float16", "bfloat16"])), [WHOLE, 128, 32, 0][seed % 4]
    width = rng.choice([128, 384, 640] if group in (32, 128) else [48, 96, 336])
    block = rng.choice([(1, WHOLE), (WHOLE, WHOLE), (128, 128), (1, 64)])
    dtype = rng.choice([ml_dtypes.float8_e4m3fn] * 3 + [ml_dtypes.float8_e5m2])
    return layer(f, rng.choice([1, 9, 70, 150]), width, rng.choice([24, 100, 272]), group, block, seed % 3 == 1, dtype)


@pytest.mark.parametrize("seed", range(4))
def test_the_rounding_is_a_row_stage_and_the_product_takes_the_codes(seed):
    f = sample(seed)
    *others, product = parts_of(f)
    assert re.search(r"fp8 (gated )?gemm", str(product)) and [each.reason for each in others] == [None] * (seed < 3)
    f.check_calls_on_cpu(f.random_calls(seed))


def test_the_floor_is_that_of_the_fp8_tensor_cores_and_the_products_stay_asynchronous():
    result = tvm_dsm.tune(layer(Function(), 1024, 2048, 2048, 0, (128, 128)).mod, HOPPER, max_trials=0)
    assert result.floor_us == pytest.approx(1024 * 2048 * 2048 / 798e6, rel=0.02)
    source = result.build().source
    assert "k32.f32.e5m2.e4m3" in source
    assert not re.search(r"serialized|[1-9]\d* bytes (stack|spill)", compile_with_log(source, "sm_90a")[1])


@pytest.mark.gpu
@pytest.mark.digest(seed=range(4))
@pytest.mark.parametrize("seed", range(40))
def test_any_plan_is_right_on_the_gpu(seed):
    f = sample(seed)
    f.check_kernel(tvm_dsm.build(f.random_schedule(seed), HOPPER), tvm.cuda())


@pytest.mark.gpu
def test_the_rows_may_vary():
    f = layer(Function(rows=37), 37)
    result = tvm_dsm.tune(f.mod, HOPPER, max_trials=0)
    assert result.fallback_reason is None
    f.check_kernel(result.build(), tvm.cuda())
