"""Stock schedules. On a CPU, a GPU's schedule runs with its threads one after another."""

import numpy as np
import pytest
import scipy.special
import tvm
from programs import HOPPER
from tvm import te, tirx, topi
from tvm.script import tirx as T

import tvm_dsm
from tvm_dsm.codegen.stock import stock_schedule
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.ir.loops import find, thread_tag
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.schedule import as_serial

WAYS = ["llvm", "serial", pytest.param(HOPPER, marks=pytest.mark.gpu)]
TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3}


def scheduled(func, target):
    return stock_schedule(tvm.IRModule({"main": func}), parse_target(target))


def runner(func, way):
    """From NumPy inputs to the outputs in float64."""
    if way == "serial":
        kernel = tvm_dsm.build(as_serial(scheduled(func, HOPPER).mod), "llvm -opt-level=0")
    else:
        kernel = tvm_dsm.build(scheduled(func, way), way)
    device = tvm.cuda() if way == HOPPER else tvm.cpu()
    return lambda *arrays: kernel(*(tvm.runtime.tensor(each, device) for each in arrays)).numpy().astype(np.float64)


def function(make, *shapes, dtype="float32"):
    inputs = [te.placeholder(shape, dtype, f"X{i}") for i, shape in enumerate(shapes)]
    return te.create_prim_func([*inputs, make(*inputs)])


def product(x, w, term=lambda a, b: a * b, init=0):
    k = te.reduce_axis((0, x.shape[1]))
    total = te.comm_reducer(lambda a, b: a + b, lambda dtype: tirx.const(init, dtype))
    return te.compute((x.shape[0], w.shape[0]), lambda i, j: total(term(x[i, k], w[j, k]), k), "product")


def attention(q, k, v):
    return topi.nn.batch_matmul(topi.nn.softmax(topi.nn.batch_matmul(q, k)), v, transpose_b=False)


def attention_in_numpy(q, k, v):
    return scipy.special.softmax(q @ k.transpose(0, 2, 1), -1) @ v


def convolution_in_numpy(x, w):
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", patches, w)


def from_the_third(x):
    k = te.reduce_axis((2, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: te.sum(x[i, k], k))


def under_the_diagonal(x, w):
    k, zero = te.reduce_axis((0, x.shape[1])), tirx.const(0, x.dtype)
    return te.compute(
        (x.shape[0], w.shape[0]), lambda i, j: te.sum(te.if_then_else(k <= j, x[i, k] * w[j, k], zero), k)
    )


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


CASES = {
    "product": (product, lambda x, w: x @ w.T, [(37, 50), (45, 50)], "bfloat16"),
    "tall_and_deep": (product, lambda x, w: x @ w.T, [(511, 270), (5, 270)], "float64"),
    "three": (
        lambda x, w: product(product(product(x, w), w), w),
        lambda x, w: x @ w.T @ w.T @ w.T,
        [(8, 16), (16, 16)],
    ),
    "init": (lambda x, w: product(x, w, init=5), lambda x, w: x @ w.T + 5, [(37, 50), (45, 50)]),
    "scaled": (lambda x, w: product(x, w, lambda a, b: a * b * 0.5), lambda x, w: x @ w.T / 2, [(9, 99), (45, 99)]),
    "guarded": (under_the_diagonal, lambda x, w: x @ np.tril(w).T, [(40, 40), (40, 40)], "float16"),
    "one_row": (topi.matmul, np.matmul, [(1, 150), (150, 300)], "float16"),
    "attention": (attention, attention_in_numpy, [(2, 30, 20), (2, 35, 20), (2, 35, 24)]),
    "convolution": (lambda x, w: topi.nn.conv2d(x, w, 1, 1, 1), convolution_in_numpy, [(2, 31, 7, 6), (9, 31, 3, 3)]),
    "norm": (lambda x, g: topi.nn.layer_norm(x, g, g, [-1]), lambda x, g: normalised(x) * g + g, [(3, 700), (700,)]),
    "columns": (lambda x: topi.max(x, 0), lambda x: x.max(0), [(130, 300)], "bfloat16"),
    "total": (lambda x: topi.sum(x * x), lambda x: (x * x).sum(), [(201, 203)], "float16"),
    "offset": (from_the_third, lambda x: x[:, 2:].sum(1), [(5, 70)]),
    "argmax": (lambda x: topi.argmax(x, 1), lambda x: x.argmax(1), [(300, 120)]),
    "scan": (lambda x: topi.cumsum(x, 0), lambda x: x.cumsum(0), [(9, 300)]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CASES)
def test_a_stock_schedule_computes_what_the_function_says(name, way):
    make, reference, shapes, dtype = (*CASES[name], "float32")[:4]
    arrays = [
        np.random.default_rng(i).standard_normal(each).astype(numpy_dtype(dtype)) for i, each in enumerate(shapes)
    ]
    got = runner(function(make, *shapes, dtype=dtype), way)(*arrays)
    wanted = reference(*(each.astype(np.float64) for each in arrays))
    assert np.linalg.norm(got - wanted) <= TOLERANCES.get(dtype, 2e-6) * np.linalg.norm(wanted)


@T.prim_func(s_tir=True)
def first_terms(
    X: T.Buffer((128, 256), "float16"), W: T.Buffer((128, 256), "float16"), Y: T.Buffer((128, 128), "float16")
):
    for i, j, k in T.grid(128, 128, 256):
        with T.sblock("Y"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            T.where(k < 100)
            with T.init():
                Y[vi, vj] = T.float16(0)
            Y[vi, vj] = Y[vi, vj] + X[vi, vk] * W[vj, vk]


@pytest.mark.parametrize("way", WAYS)
def test_a_predicate_leaves_terms_out(way):
    ones = np.ones((128, 256), np.float16)
    assert (runner(first_terms, way)(ones, ones) == 100).all()


@pytest.mark.parametrize("way", WAYS)
def test_extents_that_vary_may_be_anything(way):
    n, m = tvm.ir.Var("n", "int64"), tvm.ir.Var("m", "int64")
    run = runner(function(attention, (2, n, 8), (2, m, 8), (2, m, 24)), way)
    for rows, keys in ((1, 1), (0, 3), (33, 70)):
        shapes = (2, rows, 8), (2, keys, 8), (2, keys, 24)
        arrays = [np.random.default_rng(0).standard_normal(each, np.float32) for each in shapes]
        np.testing.assert_allclose(run(*arrays), attention_in_numpy(*arrays), atol=1e-5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_nan_and_infinity_pass_through_a_maximum(dtype, way):
    x = np.zeros((4, 70), numpy_dtype(dtype))
    x[0, 0], x[1, 69], x[2], x[3, 5] = np.nan, np.nan, -np.inf, 9
    got = runner(function(lambda x: topi.max(topi.minimum(x, 3.0), 1), x.shape, dtype=dtype), way)(x)
    np.testing.assert_array_equal(got, [np.nan, np.nan, -np.inf, 3])


@pytest.mark.parametrize("way", ["llvm", WAYS[-1]])
def test_elementwise_work_has_numpys_numbers(way):
    def make(x):
        rounded = topi.nn.relu(x.astype("bfloat16")).astype("float32")
        tests = [
            topi.logical_not(topi.less(x, 1.0)),
            topi.not_equal(x, 1.0),
            x.astype("bool"),
            topi.equal(x, topi.identity(x)),
        ]
        return topi.stack(
            [topi.tanh(x), topi.sin(x), rounded, (x + 1e3) - 1e3, *(each.astype("float32") for each in tests)], 0
        )

    x = np.array([3e-9, 1 + 2**-9, 1 + 3 * 2**-8, 1, 0, 1e5, np.nan], np.float32)
    rounded = np.maximum(x.astype(numpy_dtype("bfloat16")).astype(np.float32), 0)
    wanted = [np.tanh(x), np.sin(x), rounded, (x + 1e3) - 1e3, ~(x < 1), x != 1, x.astype(bool), x == x]
    np.testing.assert_allclose(runner(function(make, x.shape), way)(x), wanted, rtol=1e-6)


def test_a_long_run_of_bfloat16_steps_rounds_after_each():
    def steps(x):
        for _ in range(30):
            x = x + x * x
        return x

    bits = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x3F808000, 0x3F818000, 0x7F7FFFFF, 0xBE99999A], np.uint32)
    x = bits.view(np.float32)
    both = function(lambda x: topi.stack([x.astype("bfloat16"), steps(x.astype("bfloat16"))], 0), x.shape)
    with np.errstate(all="ignore"):
        rounded = x.astype(numpy_dtype("bfloat16"))
        np.testing.assert_array_equal(runner(both, "llvm")(x), np.array([rounded, steps(rounded)], np.float64))


def test_a_nan_in_one_token_of_a_block_stays_in_its_row():
    x, w = np.ones((3, 16), np.float16), np.ones((16, 16), np.float16)
    x[1, 2] = np.nan
    y = tvm_dsm.tune(tvm_dsm.workloads.ffn(3, 16, 16), "llvm").build()(x, w, w)
    np.testing.assert_array_equal(y, np.broadcast_to([[256], [np.nan], [256]], y.shape))


@pytest.mark.parametrize("rows", [256, tvm.ir.Var("n", "int32")], ids=["fixed", "varying"])
def test_each_reduction_has_one_launch_of_many_threads(rows):
    sch = scheduled(function(attention, *[(4, rows, 64)] * 3), HOPPER)
    loops = [loop for loop in find(sch.mod["main"].body, tirx.For) if thread_tag(loop)]
    assert {int(loop.extent) for loop in loops if thread_tag(loop) == "threadIdx.x"} == {256}
    source = tvm_dsm.build(sch, HOPPER).source
    assert source.count("__syncthreads") == 8  # two in each of its four reductions
    assert source.count("X0_ptr[") == source.count("X2_ptr[") == 1


@pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_8_bit_floats_convert_as_in_numpy(dtype, target):
    codes = np.arange(256, dtype="uint8").view(numpy_dtype(dtype))
    halves = np.arange(1 << 16, dtype="uint16").view("float16").reshape(256, 256)
    a, b = te.placeholder((256,), dtype, "A"), te.placeholder((256, 256), "float16", "B")
    k = te.reduce_axis((0, 1), "k")
    doubled = te.compute((256,), lambda i: te.sum(a[i + k].astype("float32") * 2, k))
    rounded = te.compute((256,), lambda i: doubled[i].astype(dtype))
    results = [topi.cast(a, "float32"), topi.cast(b, dtype), topi.cast(rounded, "float16"), topi.flip(rounded) * a]
    with np.errstate(all="ignore"):
        wide, twice = codes.astype("float32"), (codes.astype("float32") * 2).astype(codes.dtype)
        expected = [wide, halves.astype(codes.dtype), twice.astype("float16"), twice[::-1] * codes]
    device = tvm.cpu() if target == "llvm" else tvm.cuda()
    tensors = [tvm.runtime.tensor(each, device) for each in (codes, halves, *map(np.zeros_like, expected))]
    tvm_dsm.tune(te.create_prim_func([a, b, *results]), target).build()(*tensors)
    for got, want in zip(tensors[2:], expected, strict=True):
        np.testing.assert_array_equal(got.numpy().astype("float32"), want.astype("float32"))
