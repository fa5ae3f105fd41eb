"""Times a float32 feed-forward block with randomly pruned weights, with its hidden layer in memory and on chip.

    python benchmarks/pruned_block.py llvm 256,1024,8192,0.05 [--trials 16]

A case is the width, the hidden width, the tokens and the density. Each way is tuned on its own, and its result checked.
"""

import argparse

import numpy as np
import scipy.sparse
import tvm

import tvm_dsm
from tvm_dsm.runtime.timing import cpu_time_us, gpu_time_us

TARGETS = {"llvm": "llvm", "cuda": "cuda -arch=sm_90a"}
BLOCK = "let H[n,j] = relu(U[n,k] * X[k,j]); Y[o,j] = D[o,n] * H[n,j]"


def times_us(case, device, trials):
    *sizes, density = case.split(",")
    (width, hidden, tokens), rng = map(int, sizes), np.random.default_rng(0)
    up, down = (
        scipy.sparse.random_array(x, density=float(density), rng=rng) for x in ((hidden, width), (width, hidden))
    )
    x, calls = rng.standard_normal((width, tokens), "float32"), []
    mod = tvm_dsm.sparse.compute(BLOCK, U=up, D=down, X=x.shape, dtype="float32")
    want, arrays = (
        down @ (up @ x).clip(0),
        [tvm.runtime.tensor(x, tvm.device(device.replace("llvm", "cpu"))) for _ in "xy"],
    )
    for placement in ("global", "shared"):
        kernel = tvm_dsm.tune(mod, TARGETS[device], max_trials=trials, space={"placement": placement}).build()
        assert np.linalg.norm(kernel(*arrays).numpy() - want) < 1e-5 * np.linalg.norm(want)
        calls.append(lambda kernel=kernel: kernel(*arrays))
    timed = cpu_time_us if device == "llvm" else lambda call: gpu_time_us(call, 0, 20)
    return np.median([list(map(timed, calls)) for _ in range(9)], 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=TARGETS)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--trials", type=int, default=16)
    options = parser.parse_args()
    print("| Case | In memory, us | On chip, us | Ratio |")
    for case in options.cases:
        apart, fused = times_us(case, options.device, options.trials)
        print(f"| {case} | {apart:.0f} | {fused:.0f} | {apart / fused:.2f} |", flush=True)
