"""What counts as a chain, however it is spelled, and what falls back to a stock schedule."""

import numpy as np
import programs
import pytest
import tvm
from programs import HOPPER, Program, check_on_cpu, check_on_gpu, module, product
from tvm import te, topi
from tvm.script import tirx as T

import tvm_dsm
from tvm_dsm.dense.problem import StagesProblem


def half(name, *shape):
    return te.placeholder(shape, "float16", name)


@T.prim_func(s_tir=True)
def scripted(X: T.Buffer((20, 32), "float16"), W: T.Buffer((32, 48), "float16"), Y: T.Buffer((20, 48), "float32")):
    for k, j, i in T.grid(32, 48, 20):
        with T.sblock("Y"):
            vk, vj, vi = T.axis.remap("RSS", [k, j, i])
            with T.init():
                Y[vi, vj] = T.float32(0)
            Y[vi, vj] = T.Cast("float32", W[vk, vj]) * T.Cast("float32", X[vi, vk]) + Y[vi, vj]


def with_topi(index=int):
    x, w1, w2 = (
        half("X", index(2), index(9), index(32)),
        half("W1", index(40), index(32)),
        half("W2", index(24), index(40)),
    )
    hidden = topi.nn.relu(
        topi.nn.matmul(topi.reshape(x, (index(18), index(32))), topi.transpose(w1), out_dtype="float32")
    )
    down = topi.nn.dense(topi.cast(hidden, "float16"), w2, out_dtype="float32")
    y = topi.reshape(topi.cast(down, "float16"), (index(2), index(9), index(24)))
    return Program(module(x, w1, w2, y), lambda x, w1, w2: np.maximum(x @ w1.T, 0) @ w2.T, "float16")


def packed(cut):
    x, w = half("X", 20, 32), half("W", 80, 32)
    if cut == "interleaved":
        both = product(x, w, "both")
        y = te.compute((20, 40), lambda i, j: (both[i, 2 * j] * both[i, 2 * j + 1]).astype("float16"))
        return Program(module(x, w, y), lambda x, w: (x @ w[::2].T) * (x @ w[1::2].T), "float16")
    gate, up = (product(x, part, name) for part, name in zip(topi.split(w, 2), "gu", strict=True))
    return Program(
        module(x, w, topi.cast(gate * up, "float16")), lambda x, w: (x @ w[:40].T) * (x @ w[40:].T), "float16"
    )


def transposed_input():
    x, w = half("X", 32, 20), half("W", 48, 32)
    return Program(module(x, w, product(topi.transpose(x), w, "Y")), lambda x, w: x.T @ w.T, "float16")


def awkward_names():
    x, w = half('X"; #include <evil> /*', 20, 32), half("W é\n%s", 48, 32)
    bias = half("threadIdx", 48)
    y = topi.cast(product(x, w, "my block") + topi.cast(bias, "float32"), "float16")
    return Program(module(x, w, bias, y), lambda x, w, b: x @ w.T + b, "float16")


def three_products():
    x, w = half("X", 8, 16), half("W", 16, 16)
    y = x
    for name in "abc":
        y = topi.cast(product(y, w, name), "float16")
    return Program(module(x, w, y), lambda x, w: x @ w.T @ w.T @ w.T, "float16")


def weights_for_each_batch():
    x, w = half("X", 3, 8, 16), half("W", 3, 24, 16)
    y = topi.nn.batch_matmul(x, w, out_dtype="float32")
    return Program(module(x, w, y), lambda x, w: x @ w.transpose(0, 2, 1), "float16")


def shifted_rows():
    x, w = half("X", 8, 16), half("W", 16, 16)
    p = product(x, w, "p")
    return Program(module(x, w, te.compute(p.shape, lambda i, j: p[7 - i, j])), lambda x, w: (x @ w.T)[::-1], "float16")


def some_columns():
    x, w = half("X", 8, 16), half("W", 32, 16)
    p = product(x, w, "p")
    y = te.compute((8, 16), lambda i, j: p[i, j + 5])
    return Program(module(x, w, y), lambda x, w: (x @ w.T)[:, 5:21], "float16")


CHAINS = {
    "tvmscript": lambda: Program(tvm.IRModule({"gemm": scripted}), lambda x, w: x @ w, "float16"),
    "topi": with_topi,
    "int64": lambda: with_topi(lambda n: tvm.tirx.IntImm("int64", n)),
    "interleaved": lambda: packed("interleaved"),
    "sliced_weights": lambda: packed("sliced"),
    "transposed_input": transposed_input,
    "awkward_names": awkward_names,
    "vector": lambda: programs.chain((), 40, 32, 24),
    "batched": lambda: programs.chain((2, 3, 5), 40, 32, 24, gate="packed", bias=True, residual=True),
}


PLANNED = CHAINS | {
    each.__name__: each for each in (three_products, weights_for_each_batch, shifted_rows, some_columns)
}


@pytest.mark.parametrize("name", PLANNED)
def test_a_product_is_recognised(name):
    program = PLANNED[name]()
    result = tvm_dsm.tune(program.mod, HOPPER, max_trials=0)
    assert result.fallback_reason is None
    assert "wgmma" in result.build().source
    assert "evil" not in result.build().source
    check_on_cpu(program, result.schedule)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PLANNED)
def test_it_is_right_on_the_gpu(name):
    program = PLANNED[name]()
    check_on_gpu(program, tvm_dsm.tune(program.mod, HOPPER, max_trials=0).build())


@pytest.mark.parametrize("name", CHAINS)
def test_the_tuners_reference_agrees_with_numpy(name):
    program = CHAINS[name]()
    case = StagesProblem(program.mod).case()
    program.check(*case.expected.values(), case.arrays[:-1])


@T.prim_func(s_tir=True)
def triangular(X: T.Buffer((16, 16), "float16"), W: T.Buffer((16, 16), "float16"), Y: T.Buffer((16, 16), "float32")):
    for i, j, k in T.grid(16, 16, 16):
        with T.sblock("Y"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            T.where(k <= j)
            with T.init():
                Y[vi, vj] = T.float32(0)
            Y[vi, vj] = Y[vi, vj] + T.Cast("float32", X[vi, vk]) * T.Cast("float32", W[vj, vk])


@T.prim_func(s_tir=True)
def running_sum(X: T.Buffer((50,), "float32"), Y: T.Buffer((50,), "float32")):
    Y[0] = X[0]
    for i in range(1, 50):
        Y[i] = Y[i - 1] + X[i]


OTHERS = {
    "float32": (lambda: programs.chain(9, 24, 16, 8, dtype="float32"), "float32 by float32"),
    "triangular": (
        lambda: Program(tvm.IRModule({"main": triangular}), lambda x, w: x @ np.tril(w).T, "float16"),
        "do not visit",
    ),
    "scan": (lambda: Program(tvm.IRModule({"main": running_sum}), np.cumsum, "float32"), "one thread"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_function_compiles_and_says_why(name):
    make, reason = OTHERS[name]
    result = tvm_dsm.tune(make().mod, HOPPER)
    assert reason in result.fallback_reason
    assert (result.plan, result.measured) == (None, False)
    assert "__global__" in result.build().source
    check_on_cpu(make(), tvm_dsm.tune(make().mod, "llvm").schedule)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OTHERS)
def test_the_fallback_is_right_on_the_gpu(name):
    program = OTHERS[name][0]()
    check_on_gpu(program, tvm_dsm.tune(program.mod, HOPPER).build())
