"""Tunes a transformer's feed-forward block for an H100, and checks the kernel against NumPy.

Without a GPU it still picks a plan and compiles its CUDA, and checks the schedule on the CPU.
"""

import numpy as np
import tvm

import tvm_dsm

# Y = relu(X W1') W2'. Any TE or TVMScript function would do in its place.
mod = tvm_dsm.workloads.ffn(tokens=128, width=768, hidden=3072)
result = tvm_dsm.tune(mod, target="cuda -arch=sm_90a", max_trials=64)
print(result)

kernel = result.build()
print(f"Compiled {len(kernel.source.splitlines())} lines of CUDA: {kernel}")

device = tvm.cuda()
if not result.measured or not device.exist:
    print("There is no H100 here, so the same schedule runs serially on the CPU.")
    device, kernel = tvm.cpu(), tvm_dsm.build(tvm_dsm.schedule.as_serial(result.schedule.mod), "llvm")

rng = np.random.default_rng(0)
x = rng.standard_normal((128, 768)).astype("float16")
w1 = (rng.standard_normal((3072, 768)) / 768**0.5).astype("float16")
w2 = (rng.standard_normal((768, 3072)) / 3072**0.5).astype("float16")
# PyTorch and CuPy arrays work as they are.
y = kernel(*(tvm.runtime.tensor(array, device) for array in (x, w1, w2))).numpy()

expected = np.maximum(x.astype("float64") @ w1.T.astype("float64"), 0) @ w2.T.astype("float64")
error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
print(f"Relative error against float64: {error:.1e}")
assert error < 1e-3
