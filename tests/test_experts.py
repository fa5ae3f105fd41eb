"""Products whose weights an array chooses for each row."""

import random
import re

import graphs
import numpy as np
import pytest
import tvm
from graphs import Function, Value
from programs import HOPPER
from test_quantised import parts_of, stored, weights
from tvm import te, topi

import tvm_dsm
from tvm_dsm.dense.problem import StagesProblem
from tvm_dsm.runtime.nvrtc import compile_with_log

ROUTERS = {
    "even": lambda rng, shape, count: rng.integers(count, size=shape),
    "one expert": lambda rng, shape, count: np.full(shape, count - 1),
    "few": lambda rng, shape, count: rng.choice([0, count // 2], shape, p=[0.9, 0.1]),
    "some none": lambda rng, shape, count: rng.choice([*range(count), -1, count, 2**31 - 1], shape),
}


def routed(f, x, chosen, w, transposed=False):
    """`x` has a row for each token, or for each of its choices."""
    count, k = w.shape[0], te.reduce_axis((0, x.shape[-1]), "k")
    cols, is_shared = w.shape[2 if transposed else 1], len(x.shape) == 2

    def element(i, s, j):
        expert = chosen.tensor[i, s]
        weight = w.tensor(expert, *((k, j) if transposed else (j, k)))
        weight = te.if_then_else(te.all(expert >= 0, expert < count), weight, tvm.tirx.const(0, f.dtype))
        return te.sum(
            (x.tensor[i, k] if is_shared else x.tensor[i, s, k]).astype("float32") * weight.astype("float32"), k
        )

    rows = np.broadcast_to(x.array[:, None] if is_shared else x.array, (*chosen.shape, x.shape[-1]))
    sums = np.zeros((*chosen.shape, cols))
    for expert, own in enumerate(w.array):
        sums[chosen.array == expert] = rows[chosen.array == expert] @ (own if transposed else own.T)
    return Value(te.compute(sums.shape, element, name="routed"), sums)


def mixture(f, tokens=9, top=2, count=5, width=96, hidden=64, router="even", form="packed", index="int32"):
    x = f.input(tokens, width)
    choices = ROUTERS[router](np.random.default_rng(tokens), (tokens, top), count).astype(index)
    chosen, share = Value(stored(f, choices), choices), f.input(tokens, top, 1, dtype="float32")

    def product(x, cols):
        if form in ("packed", "apart", "transposed"):
            shape = (x.shape[-1], cols) if form == "transposed" else (cols, x.shape[-1])
            return routed(f, x, chosen, f.input(count, *shape, scale=x.shape[-1] ** -0.5), form == "transposed")
        return routed(f, x, chosen, f.reshaped(weights(f, form, count * cols, x.shape[-1]), count, cols, x.shape[-1]))

    if form == "apart":
        gate, up = product(x, hidden), product(x, hidden)
    else:
        both = product(x, 2 * hidden)
        gate, up = f.columns(both, 0, hidden), f.columns(both, hidden, 2 * hidden)
    shares = f.times(product(f.rounded(f.times(f.activated(gate), up)), width), share)
    return f.returning(f.rounded(Value(topi.sum(shares.tensor, 1), shares.array.sum(1))))


def sample(seed):
    rng = random.Random(seed)
    f = Function(seed, rng.choice(["float16", "bfloat16"]))
    tokens, top, count = rng.choice(
        [(1, 2, 8), (1, 1, 3), (3, 1, 12), (9, 2, 5), (40, 4, 16), (150, 2, 3), (600, 2, 7)]
    )
    forms = ["packed", "apart", "transposed", "compressed-tensors", "fp8 by rows", "mxfp4"]
    sizes = 32 * rng.choice([2, 3, 5]), 32 * rng.choice([2, 3, 4])
    router, index = rng.choice(list(ROUTERS)), rng.choice(["int32", "int64"])
    return mixture(f, tokens, top, count, *sizes, router, forms[seed % len(forms)], index)


@pytest.mark.parametrize("seed", range(6))
def test_both_products_are_one_part_with_a_true_reference(seed):
    f = sample(seed)
    products, _ = parts_of(f)
    assert re.search(r"grouped (quantised )?gated gemm \+ grouped (quantised )?gemm", str(products))
    f.check_calls_on_cpu(f.random_calls(seed))
    case = StagesProblem(mod := tvm.IRModule({"main": products.func})).case()
    tvm_dsm.tune(mod, "llvm").build()(*case.arrays)
    (expected,) = case.expected.values()
    assert np.linalg.norm(case.arrays[-1] - expected) < 8e-3 * np.linalg.norm(expected)


def test_the_floor_counts_the_experts_that_are_used_and_one_token_needs_no_sort():
    for tokens, used, sorts in ((1, 4, False), (16, 20, True)):
        result = tvm_dsm.tune(mixture(Function(), tokens, 4, 21, 256, 256).mod, HOPPER, max_trials=0)
        products = result.tasks[0]
        assert products.floor_us == pytest.approx(used * 6 * 256 * 256 / 3e6, rel=0.03)
        source = result.build().source
        assert ("sort_by_expert" in source) == sorts
        assert not re.search(r"serialized|[1-9]\d* bytes (stack|spill)", compile_with_log(source, "sm_90a")[1])


def test_large_tiles_of_experts_compile():
    mod = tvm_dsm.workloads.ffn(2048, 256, 256, gated=True, experts=(4, 2))
    source = tvm_dsm.tune(mod, HOPPER, max_trials=0, space={"up.rows": 128, "up.cols": 128}).build().source
    assert "setmaxnreg" in source and "serialized" not in compile_with_log(source, "sm_90a")[1]


@pytest.mark.gpu
@pytest.mark.digest(seed=range(6))
@pytest.mark.parametrize("seed", range(60))
def test_any_plan_is_right_on_the_gpu_with_the_same_bits_each_time(seed):
    f = sample(seed)
    kernel, results = tvm_dsm.build(f.random_schedule(seed), HOPPER), []
    for _ in range(3):
        kernel(*(tensors := [tvm.runtime.tensor(each, tvm.cuda()) for each in f.arrays]))
        f.check([each.numpy() for each in tensors])
        results.append(tensors[-1].numpy().tobytes())
    assert len(set(results)) == 1
    if seed < 4:
        graphs.check_with_late_operands(f, kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_tiles_that_borrow_registers_are_right_with_few_rows_and_many(seed):
    f = mixture(Function(seed), 200, 2, 3, 512, 256, list(ROUTERS)[seed], ["packed", "apart"][seed % 2])
    space = {"up.rows": 128, "up.cols": 128, "up.turns": 1 + seed // 2, "down.rows": 128}
    f.check_kernel(kernel := tvm_dsm.tune(f.mod, HOPPER, max_trials=0, space=space).build(), tvm.cuda())
    assert "setmaxnreg" in kernel.source


@pytest.mark.parametrize("form", [None, "fp8", "int8", "int4"])
def test_the_ready_made_mixture_gets_a_plan_and_is_right_on_a_cpu(form):
    mod = tvm_dsm.workloads.ffn(3, 64, 32, activation="gelu_tanh", weights=form, experts=(4, 2))
    assert "grouped" in str(tvm_dsm.tune(mod, HOPPER, max_trials=0))
    kernel, rng = tvm_dsm.tune(mod, "llvm").build(), np.random.default_rng(0)
    arrays = [
        (rng.normal(size=p.shape) * {"int8": 9, "int32": 2**28}.get(p.dtype, 0.3)).astype(p.dtype)
        for p in kernel.params
    ]
    x, chosen, share, *rest, y = arrays
    chosen[...] = [[0, 3], [4, 1], [-1, 3]]
    kernel(*arrays)
    if form == "int4":
        rest[::2] = [
            ((each[..., None] >> 4 * np.arange(8) & 15) - 8).reshape(*each.shape[:2], -1) for each in rest[::2]
        ]
    up, down = [w.astype(float) * s for w, s in zip(rest[::2], rest[1::2], strict=True)] if form else rest
    h = np.einsum("ik,isjk->isj", x, up[chosen % 4], dtype=float)
    h = h / 2 * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h**3)))
    want = np.einsum("is,isk,isjk->ij", share * (chosen % 4 == chosen), h, down[chosen % 4])
    assert np.linalg.norm(y - want) < 2e-3 * np.linalg.norm(want)
