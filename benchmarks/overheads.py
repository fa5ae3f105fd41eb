"""What the package adds to importing TVM, to a repeated tune, and to a call, on this CPU and any H100."""

import statistics
import subprocess
import sys
import tempfile
import timeit

import numpy as np
import scipy.sparse
import torch
import tvm

import tvm_dsm
from tvm_dsm.runtime.driver import can_run

IMPORT = "import time, tvm; start = time.perf_counter(); import tvm_dsm; print(time.perf_counter() - start)"


def seconds(function, number=1):
    return statistics.median(timeit.repeat(function, number=number, repeat=7)) / number


def aligned(array):
    return torch.from_dlpack(array).numpy()


def main():
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)]
    print(f"import: {statistics.median(imports):.3f} s")
    a = scipy.sparse.random_array((10_000, 10_000), density=0.001, rng=0, dtype=np.float32)
    tasks = {
        "SpMM of 100,000 entries": (tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=(10_000, 64)), "llvm"),
        "chain": (tvm_dsm.workloads.ffn(128, 768, 3072), "cuda -arch=sm_90a"),
    }
    for name, task in tasks.items():
        with tempfile.TemporaryDirectory() as folder:
            again = seconds(lambda task=task, folder=folder: tvm_dsm.tune(*task, work_dir=folder).build())
        print(f"repeated tune and build, {name}: {again:.2f} s")
    tiny = {
        "sparse": tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=scipy.sparse.eye_array(8), x=(8,)),
        "dense": tvm_dsm.workloads.linear(1, 8, 8, dtype="float32"),
    }
    for name, mod in tiny.items():
        for library, view in (("NumPy", aligned), ("PyTorch", torch.from_dlpack), ("TVM", lambda array: array)):
            kernel = tvm_dsm.tune(mod, "llvm", max_trials=0).build()
            arrays = [view(tvm.runtime.tensor(np.ones(param.shape, param.dtype))) for param in kernel.params]
            ours, bare = (seconds(lambda f=f, x=arrays: f(*x), 20_000) for f in (kernel, kernel._bound(tvm.cpu())))
            print(f"call, {name}, {library} arrays: {1e6 * ours:.1f} us, against {1e6 * bare:.1f} for TVM's function")
    if can_run("sm_90a"):
        for placement in ("register", "global"):
            gpu_call(placement)


def gpu_call(placement):
    """The host's time. The kernel is so short that the GPU keeps up."""
    mod = tvm_dsm.workloads.ffn(16, 64, 64)
    kernel = tvm_dsm.tune(mod, "cuda -arch=sm_90a", max_trials=0, space={"placement": placement}).build()
    arrays = [torch.ones(param.shape, dtype=torch.half, device="cuda") for param in kernel.params]
    function, scratch = kernel._bound(tvm.cuda()), kernel._scratch(tvm.cuda(), 0, {})
    ours, bare = seconds(lambda: kernel(*arrays), 2000), seconds(lambda: function(*arrays, *scratch), 2000)
    print(f"GPU call, H in {placement}: {1e6 * ours:.1f} us, against {1e6 * bare:.1f} for TVM's function")


if __name__ == "__main__":
    main()
