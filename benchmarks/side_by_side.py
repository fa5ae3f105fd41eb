"""How much of the GPU a tuning takes, and how much longer six side by side take than one. It needs an idle Hopper GPU.

Each tuning is a new process with an empty cache and the same seed. The seconds are the mean over a group's processes.

    python benchmarks/side_by_side.py [--together 6] [--trials 64] [chain] [spmv]
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.modules["torch"] = None  # importing it may start CUDA, which does not survive the forks below

import numpy as np  # noqa: E402
import psutil  # noqa: E402
import scipy.sparse  # noqa: E402

import tvm_dsm.tuning  # noqa: E402
from tvm_dsm.tuner.measure import bench, builder, runner  # noqa: E402

del sys.modules["torch"]


def spmv():
    matrix = scipy.sparse.random_array((20_000, 20_000), density=1e-3, rng=0, dtype=np.float32)
    return tvm_dsm.sparse.compute("y[i] = A[i,k] * x[k]", A=matrix.tocsr(), x=(20_000,))


CASES = {"chain": lambda: tvm_dsm.workloads.ffn(128, 768, 3072), "spmv": spmv}


@contextlib.contextmanager
def noting(log, what):
    started = time.perf_counter()
    yield
    with open(log, "a") as file:
        file.write(f"{what},{time.perf_counter() - started}\n")


def noted_prepare(log, problem, gpu):
    """In the runner's process, in place of its own preparation."""
    turn_on = bench.turn_on

    @contextlib.contextmanager
    def noted_turn(index):
        with contextlib.ExitStack() as held:
            with noting(log, "runner awaits its turn"):
                held.enter_context(turn_on(index))
            with noting(log, "runner holds the GPU"):
                yield

    bench.turn_on = noted_turn
    with noting(log, "runner starts"):
        runner._bench = runner.new_bench(problem, gpu)


def tune(case, number, trials, log):
    os.environ["TVM_DSM_CACHE"] = str(log.with_name(f"cache{number}"))
    builder.awaited = noting(log, "caller awaits builders")(builder.awaited)
    runner.awaited = noting(log, "caller awaits runner")(runner.awaited)
    runner._prepare = functools.partial(noted_prepare, log)
    mod, started = CASES[case](), time.process_time()
    with noting(log, "tune"):
        result = tvm_dsm.tune(mod, "cuda", max_trials=trials)
    with open(log, "a") as file:
        file.write(f"caller's CPU,{time.process_time() - started}\ntrials,{result.trials}\nbest us,{result.time_us}\n")


def group(case, count, trials):
    """Prints its figures, and returns the seconds until the last tuning has ended."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watch:
        log, idle_mib, fork = Path(folder, "log"), int(watch.stdout.readline()), multiprocessing.get_context("fork")
        runs = [fork.Process(target=tune, args=(case, number, trials, log)) for number in range(count)]
        started, cpu = time.perf_counter(), np.array(psutil.cpu_times()[:4])
        for run in runs:
            run.start()
        for run in runs:
            run.join()
        seconds, (user, nice, system, idle) = time.perf_counter() - started, np.array(psutil.cpu_times()[:4]) - cpu
        watch.terminate()
        peak_mib = max(map(int, watch.stdout.read().split()), default=idle_mib) - idle_mib
        assert not any(run.exitcode for run in runs)
        means = Counter()
        for what, value in (line.split(",") for line in log.read_text().splitlines()):
            means[what] += float(value) / count
    print(f"{count} x {case}: {seconds:.1f} s, {peak_mib * 2**20 / 1e9:.2f} GB of the GPU at most")
    print(f"    all cores: {user + nice:.0f} s in programs, {system:.0f} s in the kernel, {idle:.0f} s idle")
    print("    " + ", ".join(f"{what} {value:.1f}" for what, value in sorted(means.items())), flush=True)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--together", type=int, default=6)
    parser.add_argument("--trials", type=int, default=64)
    options = parser.parse_args()
    for case in options.cases:
        alone, together = (group(case, count, options.trials) for count in (1, options.together))
        print(f"{case}: {options.together} side by side take {together / alone:.2f} times as long as one", flush=True)
