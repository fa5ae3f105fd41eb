"""Epilogues that finish a layer: rotary embeddings, norms of each head, and the write into a cache."""

import random

import graphs
import numpy as np
import pytest
import tvm
from graphs import Function, Value
from programs import HOPPER
from tvm import te, topi
from tvm.script import ir as I
from tvm.script import tirx as T

import tvm_dsm
from tvm_dsm.dense.partition import partition
from tvm_dsm.dense.problem import StagesProblem
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.errors import OptionError


def joined(*parts):
    return Value(
        topi.concatenate([graphs.wide(each) for each in parts], -1), np.concatenate([p.array for p in parts], -1)
    )


def taken(x, column):
    """`column` takes one of the result's, in TE and in NumPy."""
    tensor = te.compute(x.shape, lambda *at: x.tensor(*at[:-1], column(at[-1])))
    return Value(tensor, x.array[..., column(np.arange(x.shape[-1]))])


def rotated(f, x, partners):
    cos, sin = (f.input(x.shape[-2], x.shape[-1]) for _ in range(2))
    return f.add(f.times(x, cos), f.times(partners, sin))


def by_halves(f, x):
    half, width = x.shape[-1] // 2, x.shape[-1]
    return rotated(f, x, joined(f.times(f.columns(x, half, width), -1.0), f.columns(x, 0, half)))


def in_two_lines(f, x):
    half, width = x.shape[-1] // 2, x.shape[-1]
    a, b, cos, sin = f.columns(x, 0, half), f.columns(x, half, width), *(f.input(x.shape[-2], half) for _ in range(2))
    return joined(f.add(f.times(a, cos), f.times(f.times(b, sin), -1.0)), f.add(f.times(b, cos), f.times(a, sin)))


HEAD_WORK = {
    "halves": by_halves,
    "two lines": in_two_lines,
    "modulo": lambda f, x: rotated(f, x, taken(x, lambda d: (d + x.shape[-1] // 2) % x.shape[-1])),
    "neighbours": lambda f, x: rotated(f, x, taken(x, lambda d: d + 1 - d % 2 * 2)),
    "partial": lambda f, x: joined(by_halves(f, f.columns(x, 0, 16)), f.columns(x, 16, x.shape[-1])),
    "norm": Function.rms_norm,
    "norm and halves": lambda f, x: by_halves(f, f.rounded(f.rms_norm(x))),
    "layer norm and two lines": lambda f, x: in_two_lines(f, f.layer_norm(x)),
}


def projections(f, work, rows=5, width=72, head=32, heads=(4, 2), packed=False, normed=False):
    x = f.input(rows, width)
    x, counts = f.rounded(f.rms_norm(x)) if normed else x, [*heads, heads[1]]
    if packed:
        ends = np.cumsum(counts).tolist()
        whole = f.linear(x, ends[-1] * head, bias=True)
        q, k, v = (f.columns(whole, (end - n) * head, end * head) for end, n in zip(ends, counts, strict=True))
    else:
        q, k, v = (f.linear(x, n * head, bias=not i) for i, n in enumerate(counts))
    q, k, v = (f.heads(each, n) for each, n in zip((q, k, v), counts, strict=True))
    return f.returning(f.rounded(HEAD_WORK[work](f, q)), f.rounded(HEAD_WORK[work](f, k)), f.rounded(v))


def sample(seed):
    rng = random.Random(seed)
    sizes = {"rows": rng.choice([1, 5, 16, 70]), "width": rng.choice([72, 256]), "head": rng.choice([32, 64, 80, 128])}
    flags = {name: rng.random() < 0.4 for name in ("packed", "normed")}
    work = list(HEAD_WORK)[seed % len(HEAD_WORK)]
    if sizes["head"] == 80 and work != "partial":
        sizes["head"] = 96
    return projections(Function(seed, rng.choice(["float16", "bfloat16"])), work, **sizes, **flags)


def parts_of(mod):
    return partition(read_stages(mod["main"]), lambda func: 1)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("work", HEAD_WORK)
def test_the_projections_and_their_work_on_heads_are_one_part(work, packed):
    f = projections(Function(), work, packed=packed)
    (part,) = parts_of(f.mod)
    assert ("rotary" in str(part), "headnorm" in str(part)) == (work != "norm", "norm" in work)
    f.check_calls_on_cpu(f.random_calls(0))


@pytest.mark.parametrize("work", ["neighbours", "layer norm and two lines"])
def test_the_reference_of_a_trial_is_the_functions_own_result(work):
    (part,) = parts_of(projections(Function(), work).mod)
    case = StagesProblem(mod := tvm.IRModule({"main": part.func})).case()
    tvm_dsm.tune(mod, "llvm").build()(*case.arrays)
    for i, expected in case.expected.items():
        np.testing.assert_allclose(case.arrays[i], expected, atol=5e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "partner",
    [
        lambda f, x: taken(x, lambda d: 31 - d),
        lambda f, x: taken(x, lambda d: (d + 4) % 32),
        lambda f, x: f.transposed(x, 1, 0, 2),
    ],
    ids=["reversed", "in another thread", "in another row"],
)
def test_other_mixing_follows_the_product_as_a_part_of_its_own(partner):
    f = Function()
    x = f.heads(f.linear(f.input(4, 72), 128), 4)
    f.returning(f.rounded(f.add(x, partner(f, x))))
    assert len(parts_of(f.mod)) == 2
    f.check_calls_on_cpu(f.random_calls(0))


def test_a_tile_that_would_cut_a_head_is_refused():
    with pytest.raises(OptionError, match="cols"):
        tvm_dsm.tune(projections(Function(), "halves", head=64).mod, HOPPER, space={"cols": 32})


@pytest.mark.gpu
@pytest.mark.digest(seed=range(8))
@pytest.mark.parametrize("seed", range(40))
def test_any_plan_is_right_on_the_gpu(seed):
    f = sample(seed)
    f.check_kernel(tvm_dsm.build(f.random_schedule(seed), HOPPER), tvm.cuda())


@I.ir_module(s_tir=True)
class Step:
    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((3, 72), "float16"),
        W: T.Buffer((128, 72), "float16"),
        Places: T.Buffer((3,), "int32"),
        Cache: T.Buffer((3, 4, 20, 32), "float16"),
    ):
        K = T.sblock_alloc_buffer((3, 128), "float32")
        for b, n, k in T.grid(3, 128, 72):
            with T.sblock("K"):
                vb, vn, vk = T.axis.remap("SSR", [b, n, k])
                with T.init():
                    K[vb, vn] = T.float32(0)
                K[vb, vn] += T.Cast("float32", X[vb, vk]) * T.Cast("float32", W[vn, vk])
        for b, h, d in T.grid(3, 4, 32):
            with T.sblock("write"):
                vb, vh, vd = T.axis.remap("SSS", [b, h, d])
                Cache[vb, vh, Places[vb], vd] = T.Cast("float16", K[vb, vh * 32 + vd] - K[vb, vh * 32 + (vd + 16) % 32])


def check_step(kernel, device, places):
    rng = np.random.default_rng(0)
    x, w, cache = (rng.standard_normal(shape).astype("float16") for shape in ((3, 72), (128, 72), (3, 4, 20, 32)))
    arrays = [tvm.runtime.tensor(each, device) for each in (x, w, np.array(places, "int32"), cache)]
    kernel(*arrays)
    k, want = (x.astype(float) @ w.astype(float).T).reshape(3, 4, 32), cache.astype(float)
    for b, place in enumerate(places):
        if 0 <= place < 20:
            want[b, :, place] = k[b] - np.roll(k[b], 16, -1)
    np.testing.assert_allclose(arrays[-1].numpy(), want, rtol=1e-3, atol=1e-3)


def test_the_write_into_a_cache_is_the_products_epilogue():
    kernel = tvm_dsm.tune(Step, HOPPER, max_trials=0).build()
    assert kernel.source.count("__launch_bounds__") == 2  # declared, and defined
    assert "dsm_gemm_rotary_scatter" in kernel.source and kernel.params[-1].role == "inout"
    (part,) = parts_of(Step)
    case = StagesProblem(mod := tvm.IRModule({"main": part.func})).case()
    (on_cpu := tvm_dsm.tune(mod, "llvm").build())(*case.arrays)
    np.testing.assert_allclose(case.arrays[-1], case.expected[3], atol=2e-3, rtol=2e-3)
    check_step(on_cpu, tvm.cpu(), [19, 20, 0])


@pytest.mark.gpu
@pytest.mark.digest(pins=[{}])
@pytest.mark.parametrize("pins", [{}, {"reducers": 2}, {"swapped": 1}], ids=str)
def test_a_place_beyond_the_cache_writes_nothing(pins):
    (part,) = parts_of(Step)
    kernel = tvm_dsm.build(graphs.random_plan(tvm.IRModule({"main": part.func}), 0, **pins)[1], HOPPER)
    for places in ([7, 0, 19], [20, -1, 2**31 - 1]):
        check_step(kernel, tvm.cuda(), places)
