"""Prints the bytes that Nsight Compute counts for a chain, beside the analyzer's and PyTorch's. It needs `ncu`.

python benchmarks/traffic.py G4 G8 S2
"""

import argparse
import csv
import functools
import itertools
import subprocess
import sys

import chain_cases
import torch
from chains import fused_by_pytorch, operands

import tvm_dsm

COUNTERS = {"dram__bytes.sum": 1, "lts__t_sectors_srcunit_tex.sum": 32}  # and the bytes that each counts
CALLS = 4


def tuned(name, options, trials):
    return tvm_dsm.tune(chain_cases.module(name), "cuda -arch=sm_90a", max_trials=trials, work_dir=options.work_dir)


def profiled(name, options):
    """A marker, and then the first few calls, once the later ones have pushed their weights out of L2."""
    kernel = tuned(name, options, 0).build()
    x, copies, y = operands(kernel)
    for calls in ([functools.partial(kernel, x, *weights, y) for weights in copies], fused_by_pytorch(x, copies)):
        for call in calls:
            call()
        with torch.cuda.profiler.profile():
            torch.cuda._sleep(1)
            for call in calls[:CALLS]:
                call()


def counted_megabytes():
    """Of one call, for each marker."""
    command = ["ncu", "--csv", "--page=raw", "--print-units=base", "--profile-from-start=off", "--cache-control=none"]
    command += ["--clock-control=none", "--target-processes=application-only"]
    command += [f"--metrics={','.join(COUNTERS)}", sys.executable, *sys.argv, "--under-ncu"]
    lines = [line for line in subprocess.check_output(command, text=True).splitlines() if line.startswith('"')]
    launches = [row for row in csv.DictReader(lines) if row["ID"]]
    groups = [
        list(rows) for marks, rows in itertools.groupby(launches, lambda row: "spin" in row["Kernel Name"]) if not marks
    ]
    return [
        [sum(float(row[name].replace(",", "")) for row in rows) * unit / CALLS / 1e6 for name, unit in COUNTERS.items()]
        for rows in groups
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--work-dir")
    parser.add_argument("--under-ncu", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.under_ncu:
        for name in options.cases:
            profiled(name, options)
        return
    results = [tuned(name, options, options.trials) for name in options.cases]
    counted = counted_megabytes()
    print("| Case | DRAM: predicted | counted | PyTorch | L2: predicted | counted | PyTorch |\n" + "|---" * 7 + "|")
    for name, result, ours, theirs in zip(options.cases, results, counted[::2], counted[1::2], strict=True):
        levels = zip((result._traffic.dram / 1e6, result._traffic.l2 / 1e6), ours, theirs, strict=True)
        print("|", " | ".join([name, *(f"{each:.1f}" for level in levels for each in level)]), "|")


if __name__ == "__main__":
    main()
