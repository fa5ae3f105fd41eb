"""The tuner's own time for each trial. Builds and runs are replaced by made-up times, so it needs no GPU.

python benchmarks/tuner_time.py [matrix.npz]
"""

import random
import sys
import tempfile
import time
from concurrent.futures import Future
from contextlib import nullcontext
from unittest import mock

import chain_cases
from sparse_cases import PRODUCTS, dense_shapes

import tvm_dsm
from tvm_dsm.tuner.measure.delegating import delegating_to

TRIALS = 64


def made_up(candidates):
    futures = [Future() for _ in candidates]
    for future in futures:
        future.set_result(random.uniform(10, 13))
    return futures


def main(paths):
    modules = {name: chain_cases.module(name) for name in ("G1", "G4", "S3")}
    for path in paths:
        a = tvm_dsm.sparse.load(path)
        modules[path] = tvm_dsm.sparse.compute(
            PRODUCTS["SpMM"], A=a, dtype="float32", **dense_shapes("SpMM", a.shape, 256)
        )
    tvm_dsm.tune(chain_cases.module("G2"), "cuda", max_trials=0)  # loads the model
    workers = mock.patch("tvm_dsm.tuner.jobs.workers_for", lambda *_: nullcontext(delegating_to(made_up)))
    with workers, mock.patch("tvm_dsm.tuner.jobs.Job.has_device", True):
        for name, mod in modules.items():
            with tempfile.TemporaryDirectory() as empty:
                started, strategy = time.perf_counter(), tvm_dsm.search.DQNAnnealing(stop_early=False)
                tvm_dsm.tune(mod, "cuda -arch=sm_90a", max_trials=TRIALS, strategy=strategy, work_dir=empty)
                print(f"{name}: {1e3 * (time.perf_counter() - started) / TRIALS:.0f} ms")


if __name__ == "__main__":
    main(sys.argv[1:])
