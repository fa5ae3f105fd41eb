"""Sparse kernels in real use, on each device."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import tvm
from programs import HOPPER

import tvm_dsm
from tvm_dsm.errors import ArgumentError, CacheMissError, OptionError, ResourceError
from tvm_dsm.meta_schedule_rules import SparseFormats
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.search.family import Options
from tvm_dsm.sparse import compute
from tvm_dsm.sparse.formats.ordering import BY_COMMUNITIES
from tvm_dsm.sparse.formats.packing import pack
from tvm_dsm.sparse.formats.pattern import Rows
from tvm_dsm.sparse.formats.plan import SparsePlan
from tvm_dsm.sparse.logical import workload_of
from tvm_dsm.tuner.records.store import Record, Records

SPMV, SPMM, SDDMM = "y[i] = A[i,k] * x[k]", "C[i,j] = A[i,k] * B[k,j]", "D[i,j] = A[i,j] * B[i,k] * C[j,k]"

each_device = pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])


def picked(text, target, space=None, **operands):
    return tvm_dsm.tune(compute(text, dtype="float32", **operands), target, max_trials=0, space=space).build()


def run(kernel, target, *arrays):
    device, out = tvm.cpu() if target == "llvm" else tvm.cuda(), np.full(kernel.params[-1].shape, np.nan)
    return kernel(*(tvm.runtime.tensor(np.asarray(each, "float32"), device) for each in (*arrays, out))).numpy()


def random_matrix(rows, cols, seed=0):
    return scipy.sparse.random_array((rows, cols), density=0.2, format="csr", dtype=np.float32, rng=seed)


@each_device
@pytest.mark.parametrize("name", ["csr", "dcsr", "coo", "csc", "ell", "sell", "bcsr"])
def test_an_empty_row_is_written_on_every_call(target, name):
    kernel = picked(SPMV, target, {"format": name}, A=scipy.sparse.csr_array([[1, 2], [0, 0]]), x=(2,))
    assert run(kernel, target, [1, 1]).tolist() == run(kernel, target, [1, 1]).tolist() == [3, 0]


@each_device
@pytest.mark.parametrize("shape", [(10, 10), (0, 10), (10, 0)])
def test_a_matrix_with_no_entries(target, shape):
    a, b, c = scipy.sparse.csr_array(shape), np.ones((shape[0], 4)), np.ones((shape[1], 4))
    assert run(picked(SPMM, target, A=a, B=c.shape), target, c).tolist() == (0 * b).tolist()
    assert run(picked(SDDMM, target, A=a, B=b.shape, C=c.shape), target, b, c).shape == (0,)


@each_device
def test_the_identity_leaves_most_buckets_empty(target):
    b = np.arange(64.0 * 8).reshape(64, 8)
    kernel = picked(SPMM, target, {"bucket": 8}, A=scipy.sparse.eye_array(64), B=b.shape)
    np.testing.assert_array_equal(run(kernel, target, b), b)


@each_device
def test_a_width_and_a_diagonal_of_1_100_000(target):
    n, a = 1_100_000, scipy.sparse.csr_array([[1, 2], [0, 3]])
    b = np.arange(2.0 * n).reshape(2, n)
    np.testing.assert_array_equal(run(picked(SPMM, target, A=a, B=b.shape), target, b), a @ b)
    np.testing.assert_array_equal(
        run(picked(SPMV, target, A=2 * scipy.sparse.eye_array(n), x=(n,)), target, b[0]), 2 * b[0]
    )


@each_device
def test_other_values_and_another_matrix(target):
    a, other, b = random_matrix(30, 20), random_matrix(75, 41, 1), np.random.default_rng(0).random((41, 8))
    kernel = picked(SPMM, target, {"format": "bcsr"}, A=a, B=(20, 8))
    values = tvm.runtime.tensor(-2 * a.data, tvm.cpu() if target == "llvm" else tvm.cuda())
    np.testing.assert_allclose(run(kernel.with_values(values), target, b[:20]), -2 * a @ b[:20], rtol=1e-5)
    np.testing.assert_allclose(run(kernel.with_matrix(other), target, b), other @ b, rtol=1e-5)
    np.testing.assert_allclose(run(kernel, target, b[:20]), a @ b[:20], rtol=1e-5)
    with pytest.raises(ArgumentError, match="Expected 120 values"):
        kernel.with_values(a.data[1:])


@pytest.mark.parametrize("reach", [65_535, 65_536])
def test_scalar_loads_reach_any_column_and_padding_meets_no_nan(reach):
    rows, cols = [0, 0, 1, 3, 20], [7, 7 + reach, 40_000, 9, 199_999]
    a, x = scipy.sparse.csr_array(([1.0, 2, 3, 4, 5], (rows, cols)), (40, 200_000)), np.arange(200_000.0)
    kernel = picked(SPMV, "llvm", {"scalar_loads": 1, "sort": 0}, A=a, x=x.shape)
    for x[0], x[7] in [(0, 7), (np.nan, np.inf)]:
        np.testing.assert_array_equal(run(kernel, "llvm", x), a @ x)


@each_device
def test_communities_are_found_and_their_order_is_never_seen(target):
    rng = np.random.default_rng(0)
    ids, rows = rng.permutation(4096), np.repeat(np.arange(4000), 12)
    cols = np.where(rng.random(len(rows)) < 0.85, rows // 250, rng.integers(16, size=len(rows))) * 250
    a = scipy.sparse.csr_array(
        (rng.random(len(rows)), (ids[rows], ids[cols + rng.integers(250, size=len(rows))])), (4096, 4096)
    )
    planted = np.argsort(ids)[Rows(a.indptr, (a.indices,), a.indices).order(BY_COMMUNITIES)[:4000]] // 250
    assert np.mean(planted[1:] == planted[:-1]) > 0.9
    b, other = rng.random((4096, 128)), random_matrix(5, 300)
    kernel = picked(SPMM, target, {"sort": BY_COMMUNITIES}, A=a, B=b.shape)
    np.testing.assert_allclose(run(kernel, target, b), a @ b, rtol=1e-5)
    np.testing.assert_allclose(run(kernel.with_matrix(other), target, b[:300]), other @ b[:300], rtol=1e-5)


def test_views_give_what_their_copies_do():
    a, rng = random_matrix(12, 9), np.random.default_rng(0)
    b, c = rng.random((16, 12), np.float32).T, rng.random((9, 32), np.float32)[:, ::2]
    kernel = picked(SDDMM, "llvm", A=a, B=b.shape, C=c.shape)
    first = kernel(b.copy(), c.copy())
    np.testing.assert_array_equal(kernel(b, c, np.empty(a.nnz, "float32")), first)
    np.testing.assert_allclose(first, a.multiply(b @ c.T).tocsr().data, rtol=1e-5)


def test_an_output_that_is_not_aligned_for_streaming_stores():
    a, b = random_matrix(20, 20), np.ones(20 * 64 + 1, "float32")[1:].reshape(20, 64)
    out = np.empty(20 * 64 + 3, "float32")[3:].reshape(20, 64)
    kernel = picked(SPMM, "llvm", {"stream": 1}, A=a, B=b.shape)
    for _ in range(2):
        np.testing.assert_allclose(kernel(b, out), a @ b, rtol=1e-5)


def test_the_quick_path_refuses_what_the_first_call_does():
    kernel, x = picked(SPMV, "llvm", A=random_matrix(8, 8), x=(8,)), np.ones(8, "float32")
    kernel(x, x.copy())
    frozen = x.copy()
    frozen.flags.writeable = False
    wrong = {
        "overlaps": (x, x),
        "shape": (x[:7], x.copy()),
        "float64": (x.astype(float), x.copy()),
        "read-only": (x, frozen),
        "must have the shape": (x, np.ones((8, 1), "float32")),
        "takes 2": (x, x.copy(), x.copy()),
        "y overlaps": ((both := np.ones(15, "float32"))[:8], both[7:]),
    }
    for message, args in wrong.items():
        with pytest.raises(ArgumentError, match=message):
            kernel(*args)
    assert (frozen == 1).all()


def test_the_quick_path_leaves_awkward_arrays_to_the_long_one():
    a, x = random_matrix(8, 8), np.arange(16, dtype="float32")
    kernel = picked(SPMV, "llvm", A=a, x=(8,))
    misaligned = np.frombuffer(bytearray(33), "float32", offset=1)
    for awkward in (x[::2], x[:8].astype(">f4"), misaligned, np.frombuffer(x[:8].tobytes(), "float32")):
        kernel(x[:8], x[8:].copy())
        np.testing.assert_allclose(kernel(awkward, np.ones(8, "float32")), a @ awkward.astype("float32"), rtol=1e-5)


@pytest.mark.parametrize("pins", [{"format": "csr"}, {"format": "bcsr", "fill": 30}], ids=str)
def test_each_row_is_updated_once_when_threads_steal_work(pins):
    a = scipy.sparse.random_array((3000, 3000), density=0.02, format="csr", dtype="float32", rng=0)
    pins, b = pins | {"threads": 8, "strips_outside": 0}, np.ones((3000, 128), "float32")
    kernel, c = picked("C[i,j] = C[i,j] + A[i,k] * B[k,j]", "llvm -num-cores=8", pins, A=a, B=b.shape, C=b.shape), 0 * b
    for _ in range(20):
        kernel(b, c)
    np.testing.assert_allclose(c, 20 * (a @ b), rtol=1e-4)


def test_repeats_are_summed_zeros_stay_and_the_matrix_is_untouched():
    parts = (np.array([5.0, 1, 0, 2]), np.array([2, 0, 1, 2], "int64"), np.array([0, 4, 4], "int64"))
    a = scipy.sparse.csr_array(tuple(part.copy() for part in parts), shape=(2, 3))
    assert picked("D[i,j] = 2 * A[i,j]", "llvm", A=a, entry_order="csr")(np.empty(3, "float32")).tolist() == [2, 0, 14]
    for now, before in zip((a.data, a.indices, a.indptr), parts, strict=True):
        np.testing.assert_array_equal(now, before)


def test_a_format_that_pads_too_much_is_pruned_before_it_is_allocated():
    n = 20_000
    arrow = scipy.sparse.coo_array((np.ones(n), (np.zeros(n, int), np.arange(n))), shape=(n, n))
    with pytest.raises(OptionError, match="pads too much"):
        picked(SPMV, "llvm", {"format": "ell", "bucket": 0}, A=arrow, x=(n,))
    workload = workload_of(compute(SPMV, A=arrow, x=(n,)))
    tracemalloc.start()
    with pytest.raises(ResourceError, match="pad to 400000000 slots"):
        pack(workload.product, SparsePlan("ell", 4), Rows.of(workload.product, workload.pattern), False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


FORKING = """
import os, sys, numpy as np, scipy.sparse, tvm_dsm
cores, x = os.sched_getaffinity(0), np.ones(999, "float32")
mod = tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=scipy.sparse.eye_array(999, dtype="f"), x=(999,))
kernel = tvm_dsm.tune(mod, "llvm", max_trials=0, space={"threads": len(cores)}).build()
assert all(kernel(x, np.empty_like(x)).sum() == 999 for _ in range(3))
if not os.fork():
    print(all(kernel(x, np.empty_like(x)).sum() == 999 for _ in range(3)), flush=True)
    os._exit(0)
os.wait()
print(os.sched_getaffinity(0) == cores)
"""


def test_a_forked_child_can_call_it_and_the_parent_keeps_its_cores(no_torch):
    assert subprocess.check_output([sys.executable, "-c", FORKING], text=True, timeout=120).split() == ["True", "True"]


def test_a_large_matrix_gives_its_candidates_more_time(monkeypatch):
    monkeypatch.setattr("tvm_dsm.tuner.measure.measuring._RUN_TIMEOUT", 0)
    monkeypatch.setattr("tvm_dsm.meta_schedule_rules.sparse_family._SECONDS_AN_ENTRY", 1)
    assert tvm_dsm.tune(compute(SPMM, A=random_matrix(200, 100), B=(100, 32)), "llvm", max_trials=1).measured


@each_device
def test_tuning_measures_and_its_records_belong_to_the_pattern(target, tmp_path):
    a = random_matrix(200, 100)
    result = tvm_dsm.tune(compute(SPMM, A=a, B=(100, 32)), target, max_trials=4, work_dir=tmp_path)
    assert (result.measured, result.trials) == (True, 4)
    assert all(float(record.run_secs[0]) < 1 for record in result.database.get_all_tuning_records())
    assert result.conversion_us > 0
    assert "sparse.coords" not in (tmp_path / "database_workload.json").read_text()

    again = tvm_dsm.tune(compute(SPMM, A=3 * a, B=(100, 32)), target, work_dir=tmp_path, cache="only")
    assert again.plan == result.plan
    np.testing.assert_allclose(run(again.build(), target, b := np.ones((100, 32))), 3 * a @ b, rtol=1e-5)
    for other in ({"A": random_matrix(200, 100, 1)}, {"A": a, "dtype": "float64"}):
        with pytest.raises(CacheMissError):
            tvm_dsm.tune(compute(SPMM, B=(100, 32), **other), target, work_dir=tmp_path, cache="only")


def searched(target, pins=None):
    mod = compute(SPMV, A=random_matrix(30, 20), x=(20,))
    space = SparseFormats().family(mod, parse_target(target), Options(pins)).space
    return {choice.sketch for choice in space.starts()}


def test_csc_and_a_gpus_diagonals_are_searched_only_if_asked_for():
    rare = {"csc", "bcsr+diagonals"}
    assert (searched("llvm") & rare, searched(HOPPER) & rare) == ({"bcsr+diagonals"}, set())
    assert searched(HOPPER, {"format": ["csc", "bcsr"]}) == {"csc", "bcsr"}
    assert searched(HOPPER, {"skew": 1}) == {"bcsr+diagonals"}


@pytest.mark.parametrize(
    ("cores", "width", "pins", "wanted"),
    [(2, 256, None, {0, 1}), (16, 256, None, {0}), (2, 264, None, {0}), (16, 256, {"stream": 1}, {1})],
)
def test_streaming_stores_are_searched_for_whole_lines_that_would_leave_l2(cores, width, pins, wanted):
    mod = compute(SPMM, A=random_matrix(1000, 20), B=(20, width))
    space = SparseFormats().family(mod, parse_target(f"llvm -num-cores={cores}"), Options(pins)).space
    assert {dict(choice.values)["stream"] for choice in space.starts()} == wanted


def test_a_record_of_csc_still_counts(tmp_path):
    mod = compute(SPMV, A=random_matrix(30, 20), x=(20,))
    pinned = tvm_dsm.tune(mod, "llvm", max_trials=0, space={"format": "csc"})
    Records(tmp_path, tvm.IRModule({"main": mod["main"]}), pinned.target).add([Record(pinned.schedule.trace, 1)], [])
    assert tvm_dsm.tune(mod, "llvm", work_dir=tmp_path, cache="only").plan == pinned.plan
