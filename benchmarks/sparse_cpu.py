"""Times sparse products on this CPU beside MKL, and beside our own best CSR plan. It needs `pip install mkl torch`.

python benchmarks/sparse_cpu.py SpMM matrices/*.npz [--trials 16]
"""

import argparse
import ctypes
import functools
import pathlib
import statistics
import sys
import tempfile
import time

import numpy as np

import tvm_dsm

WIDTH = 256
PRODUCTS = {
    "SpMV": "C[i] = A[i,k] * B[k]",
    "SpMM": "C[i,j] = A[i,k] * B[k,j]",
    "SDDMM": "D[i,j] = A[i,j] * B[i,k] * C[j,k]",
}
NOT_TRANSPOSED, ROW_MAJOR = 10, 101


class General(ctypes.Structure):
    """MKL's description of a matrix with no symmetry."""

    _fields_ = (("kind", ctypes.c_int), ("triangle", ctypes.c_int), ("diagonal", ctypes.c_int))


def cache_aligned(shape, rng):
    raw = np.empty(int(np.prod(shape)) + 16, np.float32)
    array = raw[-raw.ctypes.data % 64 // 4 :][: len(raw) - 16].reshape(shape)
    return rng.standard_normal(dtype=np.float32, out=array)


def vendor(op, a, dense, out):
    """MKL after its own analysis of the matrix. It has no SDDMM, for which PyTorch stands in."""
    if op == "SDDMM":
        import torch

        pattern = torch.sparse_csr_tensor(a.indptr, a.indices, a.data, a.shape)
        b, c = map(torch.from_numpy, dense)
        return lambda: torch.sparse.sampled_addmm(pattern, b, c.T, beta=0)
    mkl = ctypes.CDLL(next(pathlib.Path(sys.prefix, "lib").glob("libmkl_rt.so*")))
    handle, general, one, zero = ctypes.c_void_p(), General(20, 0, 0), ctypes.c_float(1), ctypes.c_float(0)
    arrays = [each.ctypes for each in (a.indptr, a.indptr[1:], a.indices, a.data)]
    mkl.mkl_sparse_s_create_csr(ctypes.byref(handle), 0, *a.shape, *arrays)
    x, y = (each.ctypes.data_as(ctypes.c_void_p) for each in (dense[0], out))
    if op == "SpMV":
        mkl.mkl_sparse_set_mv_hint(handle, NOT_TRANSPOSED, general, 1 << 20)
        call = functools.partial(mkl.mkl_sparse_s_mv, NOT_TRANSPOSED, one, handle, general, x, zero, y)
    else:
        mkl.mkl_sparse_set_mm_hint(handle, NOT_TRANSPOSED, general, ROW_MAJOR, WIDTH, 1 << 20)
        operands = (ROW_MAJOR, x, WIDTH, WIDTH, zero, y, WIDTH)
        call = functools.partial(mkl.mkl_sparse_s_mm, NOT_TRANSPOSED, one, handle, general, *operands)
    if mkl.mkl_sparse_optimize(handle) or call():
        raise SystemExit("MKL refused the matrix.")
    return call


def time_us(call):
    time.sleep(0.25)  # until the other library's threads stop spinning
    times = []
    while len(times) < 9 or sum(times) < 0.15:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1e6 * np.quantile(times, 0.25)


def compare(op, path, trials):
    rng, a = np.random.default_rng(0), tvm_dsm.sparse.load(path).astype(np.float32)
    a.data = rng.standard_normal(a.nnz, np.float32)
    a.indptr, a.indices = a.indptr.astype(np.int32), a.indices.astype(np.int32)
    shapes = {"B": (a.shape[1], WIDTH)[: 1 + (op == "SpMM")]}
    if op == "SDDMM":
        shapes = {"B": (a.shape[0], WIDTH), "C": (a.shape[1], WIDTH)}
    mod, dense = tvm_dsm.sparse.compute(PRODUCTS[op], A=a, **shapes), [cache_aligned(s, rng) for s in shapes.values()]
    times, plans = [], []
    for space in ({"format": "csr"}, None):
        with tempfile.TemporaryDirectory() as empty:
            result = tvm_dsm.tune(mod, "llvm", max_trials=trials, space=space, work_dir=empty)
        kernel = result.build()
        out = cache_aligned(kernel.params[-1].shape, rng)
        times.append(time_us(functools.partial(kernel, *dense, out)))
        plans.append(result.plan)
    peer = time_us(vendor(op, a, dense, out))
    print(
        f"| {path.stem} | {peer:.0f} | {times[0]:.0f} | {times[1]:.0f} | {peer / times[1]:.2f} | {plans[1]} |",
        flush=True,
    )
    return peer / times[1], times[0] / times[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op", choices=PRODUCTS)
    parser.add_argument("matrices", nargs="+", type=pathlib.Path)
    parser.add_argument("--trials", type=int, default=16)
    options = parser.parse_args()
    print("| Matrix | Vendor | CSR alone | tvm_dsm | Ratio | Plan |\n" + "|---" * 6 + "|")
    ratios = zip(*(compare(options.op, path, options.trials) for path in options.matrices), strict=True)
    for name, each in zip(("the vendor", "CSR alone"), ratios, strict=True):
        print(f"\nover {name}: geometric mean {statistics.geometric_mean(each):.2f}, worst {min(each):.2f}")


if __name__ == "__main__":
    main()
