"""Random expressions, patterns and plans against NumPy."""

import platform
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from programs import HOPPER, numpy_dtype
from sparse_sampling import EXPRESSIONS, Sample, sample
from tvm.s_tir import Schedule, Trace

import tvm_dsm
from tvm_dsm.ir.loops import private_copy
from tvm_dsm.meta_schedule_rules import sparse_space
from tvm_dsm.sparse.logical import workload_of
from tvm_dsm.sparse.reference import reference
from tvm_dsm.sparse.schedule import read_plan

each_device = pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(sparse_space, "_LARGE_OPERAND", 0)
    monkeypatch.setattr(sparse_space, "_LARGE_MATRIX", 0)


@pytest.mark.parametrize("seed", range(3 * len(EXPRESSIONS)))
def test_it_is_right_on_the_cpu(seed):
    case = sample(seed, "llvm")
    assert read_plan(case.sch.mod["main"]) == case.plan
    case.check(tvm_dsm.build(case.sch, "llvm"))


@pytest.mark.gpu
@pytest.mark.digest(seed=range(2 * len(EXPRESSIONS)))
@pytest.mark.parametrize("seed", range(10 * len(EXPRESSIONS)))
def test_it_is_right_on_the_gpu(seed):
    case = sample(seed, HOPPER)
    print(case.plan)
    case.check(tvm_dsm.build(case.sch, HOPPER))


@pytest.mark.parametrize("seed", range(len(EXPRESSIONS)))
def test_it_replays_and_compiles_for_hopper_or_ampere(seed):
    target = HOPPER if seed % 2 else "cuda -arch=sm_80"
    case = sample(seed, target)
    replayed = Schedule(private_copy(case.mod))
    Trace.apply_json_to_schedule(case.sch.trace.as_json(), replayed)
    assert read_plan(replayed.mod["main"]) == case.plan
    assert ("griddepcontrol" in tvm_dsm.build(case.sch, target).source) == (target == HOPPER)


@pytest.mark.parametrize("seed", range(2 * len(EXPRESSIONS)))
def test_the_tuners_reference_agrees_with_dense_numpy(seed):
    case = sample(seed, "llvm")
    workload = workload_of(case.mod)
    names = [access.name for access in workload.product.dense_operands]
    got = reference(workload, dict(zip(names, case.dense, strict=True)))
    np.testing.assert_allclose(got, case.expected, atol=1e-9, strict=True)


def spmm(target, dtype, spoil=False):
    rng = np.random.default_rng(0)
    density = np.where(np.arange(70) % 9, 0.03, 0.8)[:, None]
    a = scipy.sparse.csr_array(
        (rng.standard_normal((70, 3000)) * (rng.random((70, 3000)) < density)).astype(dtype).astype(float)
    )
    b = rng.standard_normal((3000, 72)).astype(dtype)
    if spoil:
        b[0, :5], b[1234, 9], b[2999, 70] = np.inf, np.nan, -np.inf
    mod = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=b.shape, dtype=dtype)
    return Sample(mod, target, [b], a @ b.astype(float))


@each_device
@pytest.mark.parametrize("name", ["ell", "sell", "bcsr"])
def test_padding_never_meets_an_infinity(target, name):
    case = spmm(target, "float32", spoil=True).with_random_plan(1, format=name)
    case.check(tvm_dsm.build(case.sch, target))


@pytest.mark.parametrize("seed", [n for n, (text, *_) in enumerate(2 * EXPRESSIONS) if text[0] == "D" and "j" in text])
def test_a_cpu_takes_several_entries_at_once(seed, as_if_large):
    pins = {"prefetch": 8} if seed >= len(EXPRESSIONS) else {}
    case = sample(seed, "llvm").with_random_plan(seed, unroll=[4, 8], **pins)
    case.check(tvm_dsm.build(case.sch, "llvm"))


CPU_PARTS = {
    "jammed": {"format": "jammed"},
    "prefetch": {"prefetch": 8},
    "strips shared out": {"strips_outside": 2, "threads": 6, "repeat": [1, 2]},
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("part", CPU_PARTS)
def test_a_cpu_part_is_right(part, dtype, as_if_large):
    case = spmm("llvm -num-cores=6", numpy_dtype(dtype), spoil=True).with_random_plan(len(dtype), **CPU_PARTS[part])
    replace(case, target="llvm").check(tvm_dsm.build(case.sch, case.target))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is Intel's")
@pytest.mark.parametrize("seed", range(4))
def test_amx_is_right_and_so_are_the_vectors_that_stand_in_where_it_is_missing(seed):
    target = "llvm -mattr=+amx-tile,+amx-bf16"
    case = spmm(target, numpy_dtype("bfloat16"), spoil=seed % 2).with_random_plan(seed, tensor_cores=1)
    replace(case, target="llvm").check(kernel := tvm_dsm.build(case.sch, target))
    assert "tdpbf16ps" in kernel.source


GPU_PARTS = {
    "tensor cores, float16": ("float16", {"tensor_cores": 1, "lanes": 32}, "mma.sync.aligned.m16n8k16"),
    "warpgroups": ("float16", {"lanes": 128, "cluster": 1}, "wgmma.mma_async"),
    "warpgroups in a cluster": ("float16", {"lanes": 128, "cluster": [2, 4, 8]}, "st.async"),
    "tensor cores, float32": ("float32", {"tensor_cores": 1}, "mma.sync.aligned.m16n8k8"),
    "long rows through DSM": ("float32", {"format": "csr", "cluster": 4, "bucket": 2}, "ld.shared::cluster"),
    "bitmaps": ("float16", {"bitmaps": 1}, "__popc"),
    "staged, float16": ("float16", {"format": "staged"}, "atom.shared"),
    "staged, tensor cores": ("float16", {"format": "staged", "lanes": 8, "repeat": 1, "sharers": 4}, "ldmatrix"),
    "staged, float32": ("float32", {"format": "staged"}, "atom.shared"),
}


@pytest.mark.parametrize("part", GPU_PARTS)
def test_a_gpu_part_lowers_to_its_instruction(part, as_if_large):
    dtype, pins, instruction = GPU_PARTS[part]
    case = spmm(HOPPER, dtype).with_random_plan(0, **pins)
    source = tvm_dsm.build(case.sch, HOPPER).source
    assert instruction in source
    assert f"spmm_{case.plan.format}" in source


@pytest.mark.gpu
@pytest.mark.digest(seed=[0])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("part", GPU_PARTS)
def test_a_gpu_part_is_right(part, seed, as_if_large):
    dtype, pins, _ = GPU_PARTS[part]
    case = spmm(HOPPER, dtype, spoil=seed % 2).with_random_plan(seed, **pins)
    print(case.plan)
    case.check(tvm_dsm.build(case.sch, HOPPER))


def graph(seed, width, **pins):
    """Communities of 500 nodes, with rows from empty to very long, and an infinity that few of them meet."""
    rng, dtype = np.random.default_rng(seed), ["float32", "float16", "float64", "bfloat16"][seed % 4]
    dtype = "float32" if width % 2 and "16" in dtype else dtype
    ids, (rows, cols) = rng.permutation(4001), (500 * rng.random((2, 60_000)) ** 3).astype(int)
    groups = rng.integers(8, size=len(rows))
    others = np.where(rng.random(len(rows)) < 0.8, groups, rng.integers(8, size=len(rows)))
    a = scipy.sparse.csr_array((np.ones(len(rows)), (ids[500 * groups + rows], ids[500 * others + cols])), (4001, 4001))
    a.data[:] = rng.standard_normal(a.nnz).astype(numpy_dtype(dtype))
    x = rng.standard_normal((4001, width)[: 1 + (width > 1)]).astype(numpy_dtype(dtype))
    x[[0, ids[300]]] = np.inf
    text = "Y[i,j] = 2 * A[i,k] * X[k,j]" if width > 1 else "Y[i] = 2 * A[i,k] * X[k]"
    mod = tvm_dsm.sparse.compute(text, A=a, X=x.shape, dtype=dtype)
    return Sample(mod, HOPPER, [x], 2 * (a @ x.astype(float))).with_random_plan(seed, **pins)


@pytest.mark.gpu
@pytest.mark.digest(seed=range(3))
@pytest.mark.parametrize("seed", [*range(28), *range(29, 45, 2)])
def test_the_plans_for_large_matrices_are_right(seed, as_if_large):
    width, pins = [(1, {"offsets": 1}), *((n, {"format": "staged"}) for n in (1, 128, 1, 7, 40, 256))][seed % 7]
    if seed > 28:
        width, pins = [64, 72, 256][seed % 3], {"format": "staged", "lanes": 8, "repeat": 1, "sharers": [1, 4]}
    case = graph(seed, width, **pins)
    print(case.plan)
    case.check(kernel := tvm_dsm.build(case.sch, HOPPER))
    wide = scipy.sparse.csr_array(([1.0, 2.0, 4.0], [0, 70_000, 5], [0, 2, 2, 3]))
    x = np.ones((70_001, *case.dense[0].shape[1:]), case.dense[0].dtype)
    replace(case, dense=[x], expected=2 * wide @ x.astype(float)).check(kernel.with_matrix(wide))


def test_a_band_holds_the_columns_of_its_community(as_if_large):
    case = graph(0, 128, format="staged", sort=3, bands=64, held_kb=110, lanes=8, repeat=1, bucket=0)
    numbers = tvm_dsm.build(case.sch, HOPPER)._packed.numbers
    far, near = numbers["0.values"], numbers["0.near_values"]
    assert numbers["bands"] >= 64 and far - near > 0.3 * workload_of(case.mod).pattern.nnz


SAMPLED_PARTS = {
    "blocks, float32": ("float32", {"format": "bcsr"}),
    "blocks, float16": ("float16", {"format": "bcsr"}),
    "dots, float16": ("float16", {"format": "csr", "tensor_cores": 1}),
    "dots, bfloat16": ("bfloat16", {"format": "csr", "tensor_cores": 1}),
    "shares": ("float32", {"shares": 132}),
}


def sddmm(part, seed):
    """With two heads, a term of the row's own, and in every other case infinities."""
    rng, (dtype, pins) = np.random.default_rng(seed), SAMPLED_PARTS[part]
    stored = rng.random((70, 300)) < np.where(np.arange(70) % 9, 0.1, 0.8)[:, None] * (np.arange(70) % 7 > 0)[:, None]
    a, b, c, u, v = (
        rng.standard_normal(s).astype(numpy_dtype(dtype)) for s in (stored.shape, (2, 70, 128), (300, 128), 70, 300)
    )
    if seed % 2:
        b[0, 0, 3], b[1, 9, 5], c[0, 7], c[200, 100] = np.inf, -np.inf, np.inf, np.nan
    matrix = scipy.sparse.coo_array((a[stored].astype(float), stored.nonzero()), shape=a.shape)
    text = "D[h,i,k] = A[i,k] * (C[k,j] * B[h,i,j] + u[i] - v[k])"
    mod = tvm_dsm.sparse.compute(text, A=matrix, B=b, C=c, u=u, v=v, dtype=dtype)
    with np.errstate(invalid="ignore"):
        expected = a * (np.einsum("hij,kj->hik", b.astype(float), c.astype(float)) + u[:, None] - v)
    return Sample(mod, HOPPER, [c, b, u, v], expected[:, stored]).with_random_plan(seed, **pins)


@pytest.mark.parametrize("part", SAMPLED_PARTS)
def test_a_sampled_part_lowers_to_tensor_cores_if_it_should(part):
    case = sddmm(part, 0)
    assert ("mma.sync" in tvm_dsm.build(case.sch, HOPPER).source) == bool(case.plan.tensor_cores)


@pytest.mark.gpu
@pytest.mark.digest(seed=[0])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("part", SAMPLED_PARTS)
def test_a_sampled_part_is_right(part, seed):
    case = sddmm(part, seed)
    print(case.plan)
    case.check(tvm_dsm.build(case.sch, HOPPER))
