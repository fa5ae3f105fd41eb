"""What any Relax module computes, whoever imported it."""

import re

import numpy as np
import pytest
import tvm
from programs import HOPPER
from tvm import relax
from tvm.relax import op

import tvm_dsm
from tvm_dsm.errors import ArgumentError

torch = pytest.importorskip("torch")
from test_relax import TARGETS, function_of, on  # noqa: E402

F = torch.nn.functional


def built(body, arrays, target):
    types = {f"x{i}": (tuple(x.shape), str(x.dtype).removeprefix("torch.")) for i, x in enumerate(arrays)}
    return tvm_dsm.tune(function_of(lambda _, *xs: relax.Tuple(body(*xs)), **types), target, max_trials=0).build()


def results(body, arrays, target):
    return [each.cpu() for each in built(body, arrays, target)(*(on(target, x) for x in arrays))]


def sums(x, ones):
    image = op.reshape(ones, (1, 1, 64, 64))
    norm = op.nn.layer_norm(op.cumsum(ones, 0), ones, op.zeros_like(ones), [0])
    pools = op.nn.avg_pool2d(image, (64, 64)), op.nn.adaptive_avg_pool2d(image, (1, 1))
    return (
        op.nn.softmax(x),
        op.mean(ones),
        op.cumsum(ones, 0),
        norm,
        *pools,
        op.matmul(ones, ones),
        op.mean(x + relax.const(300, x.ty.dtype.dtype)),
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_reductions_sum_in_float32(dtype, target):
    x, ones = torch.zeros(32000, dtype=dtype), torch.ones(4096, dtype=dtype)
    counts = torch.arange(1, 4097).to(dtype)
    wanted = [1 / 32000, 1, counts, F.layer_norm(counts.double(), [4096]), 1, 1, 4096, 300]
    for got, value in zip(results(sums, (x, ones), target), wanted, strict=True):
        torch.testing.assert_close(got, torch.as_tensor(value).to(dtype).expand(got.shape), rtol=8e-3, atol=1e-7)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_is_kept(dtype, target):
    def body(x):
        zeros, pool = op.zeros_like(x), op.nn.max_pool1d(op.expand_dims(x, 0), 2, 2)
        extremes = op.maximum(x, zeros), op.minimum(zeros, x), op.clip(x, -1.0, 1.0), op.max(x, 1), op.min(x, 1)
        return op.nn.relu(x), *extremes, pool, op.argmax(x, 1), op.argmin(x)

    x = torch.tensor([[torch.nan, 2, -3, 2], [1, 5, 5, torch.nan], [-torch.inf] * 4, [0, 7, 7, -1]], dtype=dtype)
    extremes = x.relu(), x.clamp(max=0), x.clamp(-1, 1), x.amax(1), x.amin(1)
    wanted = [x.relu(), *extremes, F.max_pool1d(x[None], 2), x.argmax(1), x.argmin()]
    torch.testing.assert_close(results(body, (x,), target), wanted, equal_nan=True, rtol=0, atol=0)


def pairs(i):
    return op.stack([i, i], 1)


def column(x):
    return op.take(x, relax.const([0], "int64"), 1)


INDEXING = {
    "take": (lambda x, i: op.take(x, i, 1), lambda x, i: x[:, i]),
    "gather_elements": (lambda x, i: op.gather_elements(x, op.expand_dims(i, 0), 1), lambda x, i: x[:1, i]),
    "gather_nd": (lambda x, i: op.gather_nd(x, pairs(i)), lambda x, i: x[i, i]),
    "index_tensor": (lambda x, i: op.index_tensor(x, [i, i]), lambda x, i: x[i, i]),
    "index_put": (
        lambda x, i: op.index_put(x, (i, i), relax.const([2.0]), accumulate=True),
        lambda x, i: x.index_put((i, i), torch.tensor(2.0), accumulate=True),
    ),
    "scatter_elements": (
        lambda x, i: op.scatter_elements(column(x), op.expand_dims(i, 1), column(x), 0, "add"),
        lambda x, i: x[:, :1].index_put((i,), x[:, :1], accumulate=True),
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", INDEXING)
def test_a_negative_index_wraps_and_one_out_of_range_touches_nothing(name, target):
    (body, reference), x, i = INDEXING[name], torch.arange(15.0).view(3, 5), torch.tensor([-1, 1, -1])
    model = built(lambda x, i: [body(x, i)], (x, i), target)
    for wrong in (10**8, -6):
        if target == "llvm":
            with pytest.raises(ArgumentError, match="out of range"):
                model(x, torch.tensor([0, wrong, 0]))
        else:
            assert model(x.cuda(), torch.tensor([0, wrong, 0]).cuda()).max() < 30
    assert torch.equal(model(on(target, x), on(target, i)).cpu(), reference(x, i))


def test_no_block_of_a_scatter_is_left_to_the_host():
    x, i = torch.zeros(3, 5), torch.tensor([0, 0, 0])
    model = built(lambda x, i: [INDEXING["index_put"][0](x, i)], (x, i), HOPPER)
    (library,) = (each for each in model.executable.mod.imports if each.imports)
    assert len(set(re.findall(r"scatter_nd\w*_kernel\w*", library.imports[0].inspect_source()))) == 3


def test_all_of_those_compile_for_a_gpu():
    x, i, ones = torch.zeros(3, 5), torch.tensor([0, 0, 0]), torch.ones(4096, dtype=torch.bfloat16)

    def body(x, i, ones):
        return *(each(x, i) for each, _ in INDEXING.values()), *sums(ones, ones), op.argmax(ones), op.cumprod(x, 0)

    assert "run_or_capture" in built(body, (x, i, ones), HOPPER).executable.as_text()


@pytest.mark.parametrize("target", TARGETS)
def test_each_result_has_memory_of_its_own(target):
    table = relax.const(np.arange(6, dtype=np.float32))

    def body(builder, x):
        doubled = builder.emit(x + x)
        return relax.Tuple([x, op.reshape(x, (6,)), table, doubled, doubled, op.reshape(doubled, (3, 2))])

    model, x = tvm_dsm.tune(function_of(body, x=((2, 3), "float32")), target).build(), torch.ones(2, 3)
    given = on(target, x.clone())
    for _ in range(3):
        for got, wanted in zip(model(given), [x, x, torch.arange(6.0), 2 * x, 2 * x, 2 * x], strict=True):
            assert torch.equal(got.cpu().flatten(), wanted.flatten())
            got.fill_(9)


def test_no_second_copy_of_a_weight_is_made():
    w = relax.const(np.tri(256, dtype=np.float16))
    body = lambda _, x: op.add(op.astype(op.permute_dims(w), "float32"), x) + op.astype(w, "float32")  # noqa: E731
    model = tvm_dsm.tune(function_of(body, x=((256,), "float32")), "llvm").build()
    assert model.executable.stats().count("[256, 256]") - model.executable.stats().count("shapetuple[256, 256]") == 1
    assert (model(np.ones(256, np.float32)) == 2 + np.eye(256)).all()


def test_a_length_that_varies_gets_planned_scratch_on_a_gpu():
    n = tvm.ir.Var("n", "int64")
    mod = function_of(lambda _, x: op.nn.softmax(op.reshape(x, (2 * n, 64))), x=((n, 128), "float16"))
    (library, *_) = tvm_dsm.tune(mod, HOPPER).build().executable.mod.imports
    assert "softmax" in library.inspect_source("ll")
    assert "AllocWorkspace" not in library.inspect_source("ll")
