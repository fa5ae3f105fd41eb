"""Times the values of A x A and of a Galerkin product beside the numeric phase of MKL (from pip) or cuSPARSE.

    python benchmarks/sparse_times_sparse.py {llvm,cuda} MATRIX... [--trials 16]

The matrices are square files for `sparse.load`. The prolongation joins each four neighbouring rows.
"""

import argparse
import ctypes
import pathlib
import statistics
import tempfile
import time

import numpy as np
import scipy.sparse
import torch
from sparse_vendors import MKL_NOT_TRANSPOSED, CusparseProducts, General, load_mkl

import tvm_dsm
from tvm_dsm.runtime.timing import replayed_us

MKL_PATTERN_ONLY, MKL_VALUES = 93, 92


def handle_of(mkl, a):
    handle = ctypes.c_void_p()
    arrays = [each.ctypes for each in (a.indptr, a.indptr[1:], a.indices, a.data)]
    mkl.mkl_sparse_d_create_csr(ctypes.byref(handle), 0, *a.shape, *arrays)
    return handle


def numeric_phase(*matrices):
    """From the right, with each product's pattern worked out beforehand."""
    mkl = load_mkl()
    plain, right, steps = (MKL_NOT_TRANSPOSED, General(20, 0, 0)), handle_of(mkl, matrices[-1]), []
    for left in (handle_of(mkl, each) for each in matrices[-2::-1]):
        steps.append(((*plain, left, *plain, right), ctypes.byref(right := ctypes.c_void_p())))
        if any(mkl.mkl_sparse_sp2m(*steps[-1][0], stage, steps[-1][1]) for stage in (MKL_PATTERN_ONLY, MKL_VALUES)):
            raise SystemExit("MKL refused the matrices.")
    return lambda: [mkl.mkl_sparse_sp2m(*operands, MKL_VALUES, result) for operands, result in steps]


def lower_quartile_us(call):
    time.sleep(0.25)  # until the other library's threads stop spinning
    times, until = [], time.perf_counter() + 0.3
    while len(times) < 9 or time.perf_counter() < until:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.quantiles(times)[0]


def ratio(name, text, operands, factors, options):
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        mod = tvm_dsm.sparse.compute(text, **operands)
        kernel = tvm_dsm.tune(mod, options.target, max_trials=options.trials, work_dir=folder).build()
    seconds, got, want = time.perf_counter() - started, kernel.pattern, factors[-1]
    for each in factors[-2::-1]:
        want = each @ want
    if options.target == "llvm":
        ours, theirs = lower_quartile_us(lambda: kernel(got.data)), lower_quartile_us(numeric_phase(*factors))
    else:
        out, peer = torch.tensor(got.data).cuda(), CusparseProducts(*factors)
        ours, theirs = replayed_us([lambda: kernel(out)] * 10), replayed_us([peer] * 10)
        got.data[:] = out.cpu().numpy()
        assert torch.isclose(peer.values.norm(), out.norm())
    assert abs(got - want).max() < 1e-12 * abs(want).max()
    print(
        f"{name}: {ours:.1f} us, peer {theirs:.1f} us, ratio {theirs / ours:.2f}, {seconds:.0f} s to tune", flush=True
    )
    return theirs / ours


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=("llvm", "cuda"))
    parser.add_argument("matrices", nargs="+", type=pathlib.Path)
    parser.add_argument("--trials", type=int, default=16)
    options, squares, coarse = parser.parse_args(), [], []
    for path in options.matrices:
        a = scipy.sparse.csr_array(tvm_dsm.sparse.load(path), dtype=np.float64)
        a.data, rows = np.random.default_rng(0).standard_normal(a.nnz), np.arange(a.shape[0], dtype=np.int32)
        p = scipy.sparse.csr_array((np.cos(rows), (rows, rows // 4)))
        squares.append(ratio(f"{path.stem}, A x A", "C[i,j] = A[i,k] * A[k,j]", {"A": a}, [a, a], options))
        text, factors = "C[i,j] = P[k,i] * A[k,l] * P[l,j]", [p.T.tocsr(), a, p]
        coarse.append(ratio(f"{path.stem}, Galerkin", text, {"A": a, "P": p}, factors, options))
    print(f"Geometric means: {statistics.geometric_mean(squares):.2f} and {statistics.geometric_mean(coarse):.2f}")
