"""Attention as one kernel: a chain with an online softmax between its products."""

import random
import re

import graphs
import numpy as np
import pytest
import scipy.special
import tvm
from graphs import Function, Value
from programs import HOPPER
from tvm import te

import tvm_dsm
from tvm_dsm.dense.attention import attention_of
from tvm_dsm.dense.partition import partition
from tvm_dsm.dense.problem import StagesProblem
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.runtime.nvrtc import compile_with_log

LOWEST = float(np.finfo("float32").min)


def hiding(scores, sees, hidden=LOWEST):
    """`sees` takes a row and a column, in TE and in NumPy."""
    rows, cols = np.indices(scores.shape[-2:])
    other = tvm.tirx.const(hidden, "float32")
    tensor = te.compute(scores.shape, lambda *at: te.if_then_else(sees(*at[-2:]), scores.tensor(*at), other))
    return Value(tensor, np.where(sees(rows, cols), scores.array, hidden))


def filled(f, scores, lengths=None):
    batch, keys = scores.shape[0], scores.shape[-1]
    array = np.array(lengths or [keys // 3 + 1, 0][:batch], "int32")
    f.params.append(Value(ends := te.placeholder((batch,), "int32", "Filled"), array))
    tensor = te.compute(scores.shape, lambda *at: te.if_then_else(at[-1] < ends[at[0]], scores.tensor(*at), LOWEST))
    return Value(tensor, np.where(np.arange(keys) < array[:, None, None, None], scores.array, LOWEST))


def by_array(f, scores, holes, added=False):
    """Each row sees a span of its own. With `holes` some do not see all of it, and one sees nothing."""
    batch, _, rows, cols = scores.shape
    rng, col = np.random.default_rng(rows + cols), np.arange(cols)
    first = cols // 4 + rng.integers(cols // 8 + 1, size=(batch, 1, rows, 1))
    sees = (col >= first) & (col <= first + cols // 2)
    if holes:
        sees[0, 0, :40] &= (col % 5 > 0) | (col == first[0, 0, :40])
        sees[-1, 0, -1] &= rows < 3
    if added:
        bias = f.input(*sees.shape, dtype="float32")
        f.params[-1].array[...] = bias.array[...] = np.where(sees, 0, LOWEST)
        return f.add(scores, bias)
    f.params.append(Value(mask := te.placeholder(sees.shape, "bool", "Mask"), sees))
    tensor = te.compute(
        scores.shape, lambda b, h, *at: te.if_then_else(mask(b, 0, *at), scores.tensor(b, h, *at), LOWEST)
    )
    return Value(tensor, np.where(sees, scores.array, LOWEST))


def capped(f, scores):
    return Value(tvm.topi.tanh(scores.tensor / 5.0) * 5.0, 5 * np.tanh(scores.array / 5))


MASKS = {
    "none": lambda f, s: s,
    "causal": lambda f, s: hiding(s, lambda i, j: j <= i),
    "causal from the end": lambda f, s: hiding(s, lambda i, j: j <= i + s.shape[-1] - s.shape[-2]),
    "window": lambda f, s: hiding(s, lambda i, j: (j <= i + 7) & (j > i - 40)),
    "stripes": lambda f, s: hiding(s, lambda i, j: (i + j) % 3 < 2),
    "filled": filled,
    "leading -inf": lambda f, s: hiding(s, lambda i, j: j >= s.shape[-1] * 2 // 3, -np.inf),
    "blind rows": lambda f, s: hiding(s, lambda i, j: j < i - 3),
    "bias": lambda f, s: f.add(s, f.input(*s.shape[1:], scale=3.0)),
    "padding": lambda f, s: f.add(s, f.input(s.shape[0], 1, 1, s.shape[-1], scale=50.0, dtype="float32")),
    "soft cap": capped,
    "array of spans": lambda f, s: by_array(f, s, holes=False),
    "array with holes": lambda f, s: by_array(f, s, holes=True),
    "added array": lambda f, s: by_array(f, s, holes=True, added=True),
}


def shared(x, group):
    tensor = te.compute((x.shape[0], x.shape[1] * group, *x.shape[2:]), lambda b, h, *at: x.tensor(b, h // group, *at))
    return Value(tensor, x.array.repeat(group, 1))


def attention(f, batch=1, heads=2, group=1, queries=70, keys=200, depth=64, width=None, mask="none", scale=1.0):
    q = f.input(batch, heads * group, queries, depth)
    k, v = (shared(f.input(batch, heads, keys, each), group) for each in (depth, width or depth))
    scores = MASKS[mask](f, f.times(f.product(q, k), scale * depth**-0.5))
    return f.returning(f.rounded(f.product(f.rounded(f.softmax(scores)), v, transposed=True)))


def sample(seed):
    rng = random.Random(seed)
    sizes = {
        "batch": rng.choice([1, 2]),
        "heads": rng.choice([1, 2]),
        "group": rng.choice([1, 1, 3]),
        "queries": rng.choice([1, 5, 33, 64, 130]),
        "keys": rng.choice([9, 64, 100, 197, 256, 521]),
        "depth": rng.choice([16, 32, 40, 64, 64, 80, 128, 256]),
        "width": rng.choice([None, None, None, 24, 208]),
        "scale": rng.choice([1.0, 60.0]),  # scores of over 100 overflow a plain exp
    }
    return attention(Function(seed, rng.choice(["float16", "bfloat16"])), mask=list(MASKS)[seed % len(MASKS)], **sizes)


def fused(f, seed, **pins):
    """One kernel, after any summary of its mask."""
    calls = f.random_calls(seed, lambda func: 1, **pins)
    assert len(calls) - 1 == sum("mask_holes" in str(call.func) for call in calls[:-1])
    return calls


def built(f, seed, **pins):
    return tvm_dsm.build(graphs.with_parts(f.mod, fused(f, seed, **pins)), HOPPER)


@pytest.mark.parametrize("mask", MASKS)
def test_any_mask_stays_in_one_part_whose_schedule_keeps_its_meaning(mask):
    f = attention(Function(), batch=2, heads=1, group=2, queries=9, keys=40, depth=16, mask=mask)
    f.check_calls_on_cpu(fused(f, 0))


@pytest.mark.parametrize("depth", [64, 128])
def test_it_is_tuned_to_one_kernel_with_no_scratch_and_no_spill(depth):
    f = attention(Function(), heads=4, group=2, queries=256, keys=512, depth=depth, mask="causal")
    source = tvm_dsm.tune(f.mod, HOPPER, max_trials=0).build().source
    assert set(re.findall(r"\bdsm_\w+", source)) == {f"dsm_batched_gemm_softmax_batched_gemm_2048x{depth}x512x{depth}"}
    assert not re.search(r"serialized|[1-9]\d* bytes (stack|spill)", compile_with_log(source, "sm_90a")[1])


@pytest.mark.parametrize(
    ("mask", "share"),
    [("causal", 0.5), ("window", 0.18), ("filled", 1), ("stripes", None), ("bias", None), ("leading -inf", 0.34)],
)
def test_a_mask_that_leaves_a_band_is_known_as_one(mask, share):
    found = attention_of(read_stages(attention(Function(), queries=256, keys=256, mask=mask).mod["main"]))
    assert (found.band and found.band.share(found.scores)) == (share and pytest.approx(share, abs=0.02))


@pytest.mark.parametrize("masked", [False, True])
def test_pytorchs_operator_is_one_part_and_its_mask_a_band(masked):
    torch = pytest.importorskip("torch")

    class Attend(torch.nn.Module):
        def forward(self, q, k, mask):
            options = {"attn_mask": mask} if masked else {"is_causal": True}
            return torch.nn.functional.scaled_dot_product_attention(q, k, k, enable_gqa=True, **options)

    inputs = torch.zeros(2, 4, 130, 64).half(), torch.zeros(2, 2, 130, 64).half(), torch.ones(130, 130).bool()
    result = tvm_dsm.tune(tvm_dsm.relax.from_torch(Attend(), inputs), HOPPER, max_trials=0)
    (found,) = filter(None, (attention_of(read_stages(task.schedule.mod["main"])) for task in result.tasks))
    assert found.band.is_read == masked


@pytest.mark.parametrize("mask", ["array of spans", "added array"])
def test_a_mask_that_is_an_array_gets_a_band_from_one_summary_for_all_its_uses(mask):
    f = Function()
    q, k = f.input(2, 3, 20, 16), f.input(2, 3, 136, 16)
    first = MASKS[mask](f, f.product(q, k))
    bias, other = f.params[-1], f.product(f.rounded(f.times(q, 0.5)), k)
    if mask == "added array":
        second = f.add(other, bias)
    else:
        tensor = te.compute(
            other.shape, lambda b, h, *at: te.if_then_else(bias.tensor(b, 0, *at), other.tensor(b, h, *at), LOWEST)
        )
        second = Value(tensor, np.where(bias.array, other.array, LOWEST))
    f.returning(*(f.rounded(f.product(f.rounded(f.softmax(each)), k, transposed=True)) for each in (first, second)))
    summary, *parts = partition(read_stages(f.mod["main"]), lambda func: 1)
    assert (summary.stages[0].rows, len(parts)) == (40, 2)
    assert all(attention_of(read_stages(part.func)).band.is_read for part in parts)
    f.check_calls_on_cpu(f.random_calls(0, lambda func: 1))


def test_heads_that_share_keys_are_the_rows_of_one_tile_for_a_new_token():
    f = attention(Function(), batch=2, heads=2, group=7, queries=1, mask="filled")
    assert [(each.batch, each.rows) for each in read_stages(f.mod["main"]).contractions] == [(4, 7)] * 2
    f.check_calls_on_cpu(fused(f, 0))


def test_scores_that_are_needed_elsewhere_are_stored():
    f = Function()
    scores = f.product(f.input(20, 32), f.input(48, 32))
    mixed = f.product(f.rounded(f.softmax(scores)), f.input(48, 32), transposed=True)
    f.returning(f.rounded(mixed), f.rounded(scores))
    parts = partition(read_stages(f.mod["main"]), lambda func: 1)
    assert all(len(part.stages) < 3 for part in parts)


def test_a_softmax_down_the_columns_is_not_taken_for_attention():
    f = Function()
    scores = f.product(f.input(48, 32), f.input(48, 32))
    weights = Value(tvm.topi.nn.softmax(scores.tensor, axis=0), scipy.special.softmax(scores.array, 0))
    f.returning(f.rounded(f.product(f.rounded(weights), f.input(48, 32), transposed=True)))
    f.check_calls_on_cpu(f.random_calls(0))
    assert len(partition(read_stages(f.mod["main"]), lambda func: 1)) > 1


@pytest.mark.parametrize("mask", MASKS)
def test_long_attention_is_checked_on_a_sample_of_its_rows(mask, monkeypatch):
    f = attention(Function(), batch=2, heads=1, group=2, queries=30, keys=40, depth=16, mask=mask)
    problem = StagesProblem(tvm.IRModule({"main": partition(read_stages(f.mod["main"]), lambda func: 1)[-1].func}))
    (whole,) = problem.case().expected.values()
    monkeypatch.setattr(tvm_dsm.dense.reference, "_MOST_SCORES", 1000)
    (some,) = problem.case().expected.values()
    known = ~np.isnan(some)
    assert 0.1 < known.mean() < 0.6
    np.testing.assert_allclose(some[known], whole[known], atol=1e-12)


def long_attention(length):
    """Causal and padded, with 32 heads, and extents of 32 bits."""
    q, ends = te.placeholder((2, 16, length, 64), "float16", "Q"), te.placeholder((2,), "int32", "Filled")
    k, d, t = te.placeholder((2, 4, length, 64), "float16", "K"), te.reduce_axis((0, 64)), te.reduce_axis((0, length))

    def times(a, b):
        return a.astype("float32") * b.astype("float32")

    dots = te.compute((2, 16, length, length), lambda b, h, i, j: te.sum(times(q[b, h, i, d], k[b, h // 4, j, d]), d))
    scores = te.compute(
        dots.shape, lambda b, h, i, j: te.if_then_else((j <= i) & (j < ends[b]), dots[b, h, i, j] / 8, LOWEST)
    )
    weights = tvm.topi.cast(tvm.topi.nn.softmax(scores), "float16")
    y = te.compute(q.shape, lambda b, h, i, c: te.sum(times(weights[b, h, i, t], k[b, h // 4, t, c]), t))
    return te.create_prim_func([q, k, ends, y])


def test_scores_beyond_32_bits_stay_on_the_chip():
    source = tvm_dsm.tune(long_attention(131_073), HOPPER, max_trials=0).build().source
    assert set(re.findall(r"\bdsm_\w+", source)) == {"dsm_batched_gemm_softmax_batched_gemm_4194336x64x131073x64"}


def test_any_other_array_beyond_32_bits_is_left_to_stock_kernels():
    torch = pytest.importorskip("torch")

    class Wide(torch.nn.Module):
        def forward(self, x, w):
            return (x @ x.T).relu() @ x, x @ w

    mod = tvm_dsm.relax.from_torch(Wide(), (torch.zeros(50_000, 64).half(), torch.zeros(64, 64).half()))
    result = tvm_dsm.tune(mod, HOPPER, max_trials=0)
    assert len([task for task in result.tasks if task.plan]) == 1 and result.build()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [8192, 70_001])
def test_scores_beyond_32_bits_give_the_right_rows(length):
    rng, ends = np.random.default_rng(0), np.array([length, length - 1000], "int32")
    q, k = (rng.standard_normal((2, heads, length, 64), "float32").astype("float16") for heads in (16, 4))
    arrays = [tvm.runtime.tensor(each, tvm.cuda()) for each in (q, k, ends, np.full(q.shape, np.nan, "float32"))]
    tvm_dsm.tune(long_attention(length), HOPPER, max_trials=2).build()(*arrays)
    y = arrays[-1].numpy()
    assert np.isfinite(y).all()
    for b, h, i in [(1, 15, length - 1), *rng.integers(q.shape[:3], size=(40, 3))]:
        seen = k[b, h // 4, : min(i + 1, ends[b])].astype("float64")
        np.testing.assert_allclose(y[b, h, i], scipy.special.softmax(seen @ q[b, h, i] / 8) @ seen, atol=3e-3)


@pytest.mark.gpu
@pytest.mark.digest(seed=[0, 1, 2, 3, 5, 11])
@pytest.mark.parametrize("seed", range(200))
def test_any_plan_is_right_on_the_gpu(seed):
    f = sample(seed)
    f.check_kernel(kernel := built(f, seed), tvm.cuda())
    if seed < len(MASKS):
        graphs.check_with_late_operands(f, kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_what_lies_beyond_the_filled_length_never_counts(seed):
    f, lengths = Function(), [1, 64, 201, 300, 2**31 - 1]
    q, k = f.input(5, 8, 1, 64), f.input(5, 2, 304, 64)
    v = f.input(5, 2, 64, 304) if seed % 2 else f.input(5, 2, 304, 64)
    weights = f.rounded(f.softmax(filled(f, f.product(q, shared(k, 4)), lengths)))
    f.returning(f.rounded(f.product(weights, shared(v, 4), transposed=not seed % 2)))
    for b, length in enumerate(lengths):
        values = f.params[2].array.swapaxes(2, 3) if seed % 2 else f.params[2].array
        f.params[1].array[b, :, length:] = values[b, :, length:] = np.nan
    f.check_kernel(built(f, seed), tvm.cuda())


def paged(f, page, heads_first=True, keys=192):
    """Three sequences whose pages lie anywhere in a pool. What no sequence has filled is NaN, or no page at all."""
    lengths, count = [keys, 1, 77], 3 * keys // page + 2
    table = np.random.default_rng(0).permutation(count)[:-2].reshape(3, -1).astype("int32")
    f.params.append(Value(entries := te.placeholder(table.shape, "int32", "Table"), table.copy()))

    def gathered():
        pool = f.input(*((count, 2, page, 64) if heads_first else (count, page, 2, 64)))
        stored, order = f.params[-1].array, (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
        for b, length in enumerate(lengths):
            stored.transpose(order)[table[b, -1], :, page - min(page, keys - length) :] = np.nan
        array = pool.array.transpose(order)[table].transpose(0, 2, 1, 3, 4).reshape(3, 2, keys, 64)

        def element(b, h, j, d):
            return pool.tensor(*([entries[b, j // page], h, j % page, d][axis] for axis in order))

        return shared(Value(te.compute(array.shape, element), array), 4)

    weights = f.rounded(f.softmax(filled(f, f.product(f.input(3, 8, 1, 64), gathered()), lengths)))
    return f.returning(f.rounded(f.product(weights, gathered(), transposed=True)))


@pytest.mark.parametrize(("page", "heads_first"), [(16, True), (96, False), (192, True)])
def test_a_cache_in_pages_is_read_where_it_is(page, heads_first):
    (part,) = partition(read_stages(paged(Function(), page, heads_first).mod["main"]), lambda func: 1)
    assert [each.weights[0].pages.lines for each in read_stages(part.func).contractions] == [page, page]
    case = StagesProblem(mod := tvm.IRModule({"main": part.func})).case()
    tvm_dsm.tune(mod, "llvm").build()(*case.arrays)
    np.testing.assert_allclose(case.arrays[-1], case.expected[len(case.arrays) - 1], atol=1e-3, rtol=2e-3)


@pytest.mark.gpu
@pytest.mark.digest(seed=range(2))
@pytest.mark.parametrize("seed", range(12))
def test_any_plan_reads_a_cache_in_pages(seed):
    f = paged(Function(seed), [16, 96, 192, 8, 64, 48][seed % 6], heads_first=seed < 6)
    f.params[0].array[1, 1:] = [-1, 2**31 - 1][seed % 2]
    f.check_kernel(built(f, seed), tvm.cuda())


@pytest.mark.gpu
@pytest.mark.parametrize("reducers", [1, 4])
def test_a_nan_or_a_row_of_minus_infinity_gives_nan_in_that_row_alone(reducers):
    f = Function()
    q, k, v, bias = f.input(8, 64), f.input(256, 64), f.input(256, 64), f.input(8, 256, dtype="float32")
    f.returning(f.rounded(f.product(f.rounded(f.softmax(f.add(f.product(q, k), bias))), v, transposed=True)))
    arrays = f.arrays
    arrays[3][2], arrays[3][5, 200] = -np.inf, np.nan
    built(f, 0, reducers=reducers)(*(tensors := [tvm.runtime.tensor(each, tvm.cuda()) for each in arrays]))
    assert list(np.isnan(tensors[-1].numpy()).sum(1)) == [0, 0, 64, 0, 0, 64, 0, 0]
