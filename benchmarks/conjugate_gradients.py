"""Times a float64 step of conjugate gradients in a CUDA graph, beside cuSPARSE with cuBLAS. It needs PyTorch.

    python benchmarks/conjugate_gradients.py MATRIX... [--trials 16]

The matrices are square files for `sparse.load`. Each gives only its pattern: the system is its graph's Laplacian, with
0.01 added to the diagonal. Both sides keep their scalars on the device. The steps are counted to a residual of 1e-8.
"""

import argparse
import ctypes
import pathlib
import statistics

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
from sparse_vendors import address, on_gpu

import tvm_dsm
from tvm_dsm.runtime.timing import replayed_us

STEP = """let q[i] = A[i,k] * p[k]
          let alpha = rho / (p[i] * q[i])
          x[i] = x[i] + alpha * p[i]
          r[i] = r[i] - alpha * q[i]
          let fresh = r[i] * r[i]
          p[i] = r[i] + fresh / rho * p[i]
          rho = fresh"""
TOLERANCE, CUBLAS_SCALARS_ON_DEVICE = 1e-8, 1


def laplacian(path):
    a = scipy.sparse.csr_array(tvm_dsm.sparse.load(path), dtype=np.float64)
    a.data[:] = 1
    a = (a + a.T).tocsr()
    return (scipy.sparse.diags_array(a.sum(1) + 0.01) - a).tocsr()


def start(b):
    state = {"p": b, "rho": np.array(b @ b), "x": 0 * b, "r": b}
    return {name: torch.tensor(each, device="cuda") for name, each in state.items()}


def vendor_steps(a, p, rho, x, r):
    """One for each of cuSPARSE's algorithms. PyTorch does the arithmetic on the scalars."""
    cublas, handle = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}"), ctypes.c_void_p()
    cublas.cublasCreate_v2(ctypes.byref(handle))
    cublas.cublasSetPointerMode_v2(handle, CUBLAS_SCALARS_ON_DEVICE)
    q, workspace, (dot, fresh, alpha, minus) = torch.empty_like(p), p.new_empty(1 << 20), p.new_empty(4, 16)[:, 0]

    def step(product):
        cublas.cublasSetStream_v2(handle, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        cublas.cublasSetWorkspace_v2(handle, address(workspace), ctypes.c_size_t(workspace.nbytes))
        product()
        cublas.cublasDdot_v2(handle, len(p), address(p), 1, address(q), 1, address(dot))
        torch.neg(torch.div(rho, dot, out=alpha), out=minus)
        for factor, source, target in ((alpha, p, x), (minus, q, r)):
            cublas.cublasDaxpy_v2(handle, len(p), address(factor), address(source), 1, address(target), 1)
        cublas.cublasDdot_v2(handle, len(p), address(r), 1, address(r), 1, address(fresh))
        torch.addcmul(r, torch.div(fresh, rho, out=alpha), p, out=p)
        rho.copy_(fresh)

    return [lambda product=product: step(product) for product in on_gpu("SpMV", a, [p], q)]


def count(step, state, b):
    steps = 0
    while state["rho"].item() > TOLERANCE**2 * (b @ b):
        step()
        steps += 1
    return steps


def ratio(path, trials):
    a, iterates = laplacian(path), []
    b = np.random.default_rng(0).standard_normal(a.shape[0])
    ours, theirs = start(b), start(b)
    mod = tvm_dsm.sparse.compute(STEP, A=a, **{name: tuple(each.shape) for name, each in ours.items()})
    kernel, peers = tvm_dsm.tune(mod, "cuda -arch=sm_90a", max_trials=trials).build(), vendor_steps(a, **theirs)
    steps = [count(lambda: kernel(**ours), ours, b), count(peers[0], theirs, b)]
    scipy.sparse.linalg.cg(a, b, rtol=TOLERANCE, callback=lambda _: iterates.append(None))
    residual = np.linalg.norm(a @ ours["x"].cpu().numpy() - b) / np.linalg.norm(b)
    own, peer = replayed_us([lambda: kernel(**ours)] * 10), min(replayed_us([each] * 10) for each in peers)
    counts = f"{steps[0]} | {steps[1]} | {len(iterates)} | {residual:.0e}"
    print(f"| {path.stem} | {peer:.1f} | {own:.1f} | {peer / own:.2f} | {counts} |", flush=True)
    return peer / own


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("matrices", nargs="+", type=pathlib.Path)
    parser.add_argument("--trials", type=int, default=16)
    options = parser.parse_args()
    print("| Matrix | Vendor, us | tvm_dsm, us | Ratio | Our steps | The vendor's | SciPy's | Our residual |")
    print(f"Geometric mean: {statistics.geometric_mean(ratio(each, options.trials) for each in options.matrices):.2f}")
