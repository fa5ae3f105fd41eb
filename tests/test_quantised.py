"""Weights that are an expression of narrow codes, in the layouts that checkpoints have."""

import random
import re

import graphs
import ml_dtypes
import numpy as np
import pytest
import tvm
from graphs import Function, Value
from programs import HOPPER, numpy_dtype
from tvm import te

import tvm_dsm
from tvm_dsm.dense.partition import partition
from tvm_dsm.dense.problem import StagesProblem
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.runtime.nvrtc import compile_with_log

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stored(f, array):
    f.params.append(Value(te.placeholder(array.shape, array.dtype.name, f"P{len(f.params)}"), array))
    return f.params[-1].tensor


def packed(nibbles, axis=-1, order=range(8)):
    """Eight to a word along the axis. Field i has the one at order[i]."""
    moved = np.moveaxis(nibbles, axis, -1)
    fields = moved.reshape(*moved.shape[:-1], -1, 8)[..., list(order)].astype(np.uint32) << 4 * np.arange(
        8, dtype=np.uint32
    )
    return np.ascontiguousarray(np.moveaxis(fields.sum(-1, dtype=np.uint32).view(np.int32), -1, axis))


def field(word, i):
    return (word >> (4 * i)) & 15


def scales(f, rng, rows, depth, group, dtype=None, size=0.2):
    values = (size * depth**-0.5 * rng.uniform(0.5, 1.5, (rows, -(-depth // group)))).astype(
        numpy_dtype(dtype or f.dtype)
    )
    return values, values.astype(float).repeat(group, 1)[:, :depth]


def wide(x):
    return x.astype("float32")


def fp8(f, rng, rows, depth, block=(1, 1 << 20), dtype=ml_dtypes.float8_e4m3fn):
    codes = (30 * rng.standard_normal((rows, depth))).astype(dtype)
    own, whole = scales(f, rng, -(-rows // block[0]), depth, min(block[1], depth), "float32", 0.03)
    w, s = stored(f, codes), stored(f, own)
    return lambda n, k: wide(w[n, k]) * s[n // block[0], k // block[1]], codes.astype(float) * whole.repeat(
        block[0], 0
    )[:rows]


def int8(f, rng, rows, depth):
    codes, (own, whole) = (
        rng.integers(-128, 128, (rows, depth), dtype="int8"),
        scales(f, rng, rows, depth, depth, size=0.02),
    )
    w, s = stored(f, codes), stored(f, own)
    return lambda n, k: wide(w[n, k]) * wide(s[n, 0]), codes * whole


def compressed_tensors(f, rng, rows, depth, group=128, zeros=False):
    codes, (own, whole) = rng.integers(16, size=(rows, depth)), scales(f, rng, rows, depth, group)
    w, s = stored(f, packed(codes)), stored(f, own)
    if not zeros:
        return lambda n, k: wide(field(w[n, k // 8], k % 8) - 8) * wide(s[n, k // group]), (codes - 8) * whole
    points = rng.integers(16, size=own.shape)
    z = stored(f, packed(points, 0))

    def value(n, k):
        return wide(field(w[n, k // 8], k % 8) - 8 - (field(z[n // 8, k // group], n % 8) - 8)) * wide(s[n, k // group])

    return value, (codes - points.repeat(group, 1)[:, :depth]) * whole


def gptq(f, rng, rows, depth, reordered=False):
    codes, (own, _) = rng.integers(16, size=(rows, depth)), scales(f, rng, rows, depth, 64)
    points, groups = rng.integers(16, size=own.shape), np.arange(depth, dtype="int32") // 64
    w, s, z = stored(f, packed(codes.T, 0)), stored(f, own.T.copy()), stored(f, packed((points.T - 1) % 16))
    g = stored(f, groups := rng.permutation(groups)) if reordered else None

    def value(n, k):
        group = k // 64 if g is None else g[k]
        return wide(field(w[k // 8, n], k % 8) - ((field(z[group, n // 8], n % 8) + 1) & 15)) * wide(s[group, n])

    return value, (codes - points[:, groups]) * own.astype(float)[:, groups]


def awq(f, rng, rows, depth):
    codes, (own, whole) = rng.integers(16, size=(rows, depth)), scales(f, rng, rows, depth, 32)
    points = rng.integers(16, size=own.shape)
    w, z, s = *(stored(f, packed(each.T, -1, AWQ_ORDER)) for each in (codes, points)), stored(f, own.T.copy())

    def value(n, k):
        i = n % 8 // 2 + n % 2 * 4
        return wide(field(w[k, n // 8], i) - field(z[k // 32, n // 8], i)) * wide(s[k // 32, n])

    return value, (codes - points.repeat(32, 1)[:, :depth]) * whole


def mxfp4(f, rng, rows, depth):
    codes, powers = rng.integers(16, size=(rows, depth)), rng.integers(120, 124, (rows, depth // 32), dtype="uint8")
    w, s = stored(f, (codes[:, ::2] | codes[:, 1::2] << 4).astype("uint8").reshape(rows, -1, 16)), stored(f, powers)

    def value(n, k):
        code = field(w[n, k // 32, k % 32 // 2].astype("int32"), k % 2)
        size = wide(te.if_then_else((code & 6) > 0, (2 + (code & 1)) << ((code & 6) >> 1), (code & 1) * 2)) * 0.25
        return te.if_then_else(code > 7, -size, size) * tvm.tirx.exp2(wide(s[n, k // 32].astype("int32") - 127))

    return value, E2M1[codes] * 2.0 ** (powers.repeat(32, 1).astype(int) - 127)


FORMATS = {
    "fp8 by rows": fp8,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "mxfp4": mxfp4,
    "int8": int8,
    "fp8 in blocks": lambda *args: fp8(*args, block=(128, 128)),
    "e5m2 with one scale": lambda *args: fp8(*args, block=(1 << 20, 1 << 20), dtype=ml_dtypes.float8_e5m2),
    "groups of 32 with zeros": lambda *args: compressed_tensors(*args, group=32, zeros=True),
    "gptq in another order": lambda *args: gptq(*args, reordered=True),
}


def weights(f, name, rows, depth):
    value, array = FORMATS[name](f, np.random.default_rng(len(f.params)), rows, depth)
    tensor = te.compute((rows, depth), lambda n, k: value(n, k).astype(f.dtype), name="weights")
    return Value(tensor, array.astype("float32").astype(numpy_dtype(f.dtype)).astype(float))


def block(f, name, rows=5, width=96, hidden=160, normed=False, gate="apart"):
    x = f.input(rows, width)
    h = f.rounded(f.rms_norm(x)) if normed else x
    if gate == "packed":
        both = f.product(h, weights(f, name, 2 * hidden, width))
        h = f.times(f.activated(f.columns(both, 0, hidden)), f.columns(both, hidden, 2 * hidden))
    elif gate:
        h = f.times(
            f.activated(f.product(h, weights(f, name, hidden, width))), f.product(h, weights(f, name, hidden, width))
        )
    else:
        h = f.activated(f.add(f.product(h, weights(f, name, hidden, width)), f.input(hidden)))
    return f.returning(f.rounded(f.add(x, f.product(f.rounded(h), weights(f, name, width, hidden)))))


def stacked(f, name, rows):
    x = f.input(rows, 160)
    return f.returning(*(f.rounded(f.product(x, weights(f, name, n, 160))) for n in (128, 64, 96)))


def sample(seed):
    rng = random.Random(seed)
    f, name = Function(seed, rng.choice(["float16", "bfloat16"])), list(FORMATS)[seed % len(FORMATS)]
    rows, sizes = rng.choice([1, 5, 16, 33, 70, 150]), [32 * rng.choice([2, 3, 5, 8, 13]) for _ in range(2)]
    if rng.random() < 0.2:
        return stacked(f, name, rows)
    return block(f, name, rows, *sizes, rng.random() < 0.3, rng.choice([None, "apart", "packed"]))


def parts_of(f):
    return partition(read_stages(f.mod["main"]), lambda func: 1)


@pytest.mark.parametrize("name", FORMATS)
def test_a_block_is_one_part_that_reads_the_codes_and_has_a_true_reference(name):
    f = block(Function(), name, normed=True)
    (part,) = parts_of(f)
    assert "norm + quantised gated gemm + quantised gemm" in str(part)
    f.check_calls_on_cpu(f.random_calls(0))
    case = StagesProblem(mod := tvm.IRModule({"main": part.func})).case()
    tvm_dsm.tune(mod, "llvm").build()(*case.arrays)
    (expected,) = case.expected.values()
    assert 0.01 < np.abs(expected - case.arrays[0]).mean() < 100
    assert np.linalg.norm(case.arrays[-1] - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(("name", "nbytes"), [("fp8 by rows", 1 + 4 / 1024), ("compressed-tensors", 0.5 + 2 / 128)])
def test_the_floor_counts_the_stored_bytes_and_the_products_stay_asynchronous(name, nbytes):
    result = tvm_dsm.tune(block(Function(), name, 16, 1024, 1024).mod, HOPPER, max_trials=0)
    assert result.floor_us == pytest.approx((3 * 1024**2 * nbytes + 4 * 16 * 1024) / 3e6, rel=0.03)
    assert not re.search(
        r"serialized|[1-9]\d* bytes (stack|spill)", compile_with_log(result.build().source, "sm_90a")[1]
    )


@pytest.mark.gpu
@pytest.mark.digest(seed=range(6))
@pytest.mark.parametrize("seed", range(80))
def test_any_plan_is_right_on_the_gpu(seed):
    f = sample(seed)
    f.check_kernel(kernel := tvm_dsm.build(f.random_schedule(seed), HOPPER), tvm.cuda())
    if seed < 3:
        graphs.check_with_late_operands(f, kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["fp8 by rows", "e5m2 with one scale", "int8", "compressed-tensors", "awq", "mxfp4"])
def test_every_code_decodes_to_the_bits_that_the_cpu_gives(name, dtype):
    """Each row of weights repeats one byte, so a product with a unit vector shows a weight, NaN and infinity too."""
    f = Function(dtype=dtype)
    f.returning(f.rounded(f.product(f.input(2, 64), weights(f, name, 2048, 64))))
    x, codes, *others, y = f.arrays
    x[...], stored_bytes = np.eye(64)[[0, 33]], codes.view("uint8")
    stored_bytes[...] = (
        np.arange(256).reshape(-1, *[1] * (codes.ndim - 1)).repeat(8, 0) if name != "awq" else np.arange(1024) % 256
    )
    if (scale := others[-1]).size > 1:
        info = None if name == "mxfp4" else ml_dtypes.finfo(scale.dtype)
        extremes = [0, 1, 127, 254] if info is None else [info.smallest_subnormal, info.tiny, -1.7, info.max]
        scale[...] = np.resize(extremes, scale.T.shape).T if name != "awq" else np.resize(extremes, scale.shape)
    results = []
    for target, device in ((HOPPER, tvm.cuda()), ("llvm", tvm.cpu())):
        kernel = tvm_dsm.tune(f.mod, target, max_trials=0).build()
        kernel(*(tensors := [tvm.runtime.tensor(each, device) for each in (x, codes, *others, y)]))
        results.append(tensors[-1].numpy().astype("float32"))
    np.testing.assert_array_equal(*results)
