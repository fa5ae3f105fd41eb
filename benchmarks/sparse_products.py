"""Times sparse products beside the vendor's library, and beside our own best CSR plan.

    python benchmarks/sparse_products.py cuda SpMM matrices/*.npz [--dtype float16] [--trials 32]

It needs PyTorch, and on a CPU also `pip install mkl`.
"""

import argparse
import functools
import pathlib
import statistics
import tempfile
import time

import numpy as np
import sparse_vendors
import torch
from sparse_cases import PRODUCTS, dense_shapes

import tvm_dsm
from tvm_dsm.runtime.timing import replayed_us


def operand(shape, options):
    """PyTorch aligns it to a cache line."""
    array = torch.randn(shape, dtype=getattr(torch, options.dtype))
    return array.cuda() if options.target == "cuda" else array.numpy()


def time_us(call, target):
    if target == "cuda":
        return replayed_us([call] * 20)
    time.sleep(0.25)  # until the other library's threads stop spinning
    times = []
    while len(times) < 9 or sum(times) < 0.15:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1e6 * np.quantile(times, 0.25)


def compare(path, options):
    a, target = tvm_dsm.sparse.load(path).astype(np.float32), options.target
    a.data = np.random.default_rng(0).standard_normal(a.nnz, np.float32)
    a.indptr, a.indices = a.indptr.astype(np.int32), a.indices.astype(np.int32)
    shapes = dense_shapes(options.op, a.shape, options.width)
    mod = tvm_dsm.sparse.compute(PRODUCTS[options.op], A=a, dtype=options.dtype, **shapes)
    dense, times = [operand(shape, options) for shape in shapes.values()], []
    for space in [{"format": "csr"}] * options.csr + [None]:
        with tempfile.TemporaryDirectory() as empty:
            result = tvm_dsm.tune(mod, target, max_trials=options.trials, space=space, work_dir=empty)
        kernel = result.build()
        out = operand(kernel.params[-1].shape, options)
        times.append(time_us(functools.partial(kernel, *dense, out), target))
    vendor = sparse_vendors.on_gpu if target == "cuda" else sparse_vendors.on_cpu
    peer, ours = min(time_us(call, target) for call in vendor(options.op, a, dense, out)), times[-1]
    print(
        f"| {path.stem} | {peer:.4g} | {ours:.4g} | {peer / ours:.2f} | {times[0] / ours:.2f} | {result.plan} |",
        flush=True,
    )
    return peer / ours, times[0] / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=("cuda", "llvm"))
    parser.add_argument("op", choices=PRODUCTS)
    parser.add_argument("matrices", nargs="+", type=pathlib.Path)
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--csr", action="store_true", help="also tune CSR alone")
    options = parser.parse_args()
    if options.target == "llvm" and options.dtype != "float32":
        parser.error("MKL's sparse products have no float16.")
    print("| Matrix | Vendor | tvm_dsm | Ratio | Over CSR | Plan |\n" + "|---" * 6 + "|")
    ratios = zip(*(compare(path, options) for path in options.matrices), strict=True)
    for name, each in zip(("the vendor", "CSR alone")[: 1 + options.csr], ratios, strict=False):
        print(f"\nover {name}: geometric mean {statistics.geometric_mean(each):.2f}, worst {min(each):.2f}")


if __name__ == "__main__":
    main()
