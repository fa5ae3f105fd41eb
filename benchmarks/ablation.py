"""Prints what DSM, fusion and the search each add to a chain. It needs an H100.

python benchmarks/ablation.py G2 G10 G6
"""

import argparse
import tempfile

import chain_cases

import tvm_dsm
from tvm_dsm.codegen.compiler import generate
from tvm_dsm.meta_schedule_rules import FuseChain
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.search.family import Options
from tvm_dsm.tuner.building import lower
from tvm_dsm.tuner.measure.bench import new_bench

TARGET = parse_target("cuda -arch=sm_90a")
VARIANTS = {
    "Everything": {},
    "No clusters": {"space": {"cluster": 1}},
    "Two kernels": {"space": {"placement": "global"}},
    "Neither": {"space": {"cluster": 1, "placement": "global"}},
    "No trials": {"max_trials": 0},
    "No trials, untrained": {"max_trials": 0, "cost_model": tvm_dsm.cost.MultimodalModel(pretrained=False)},
}


def times_us(name, trials):
    """Each variant is tuned from nothing, and then all are timed together."""
    mod, schedules = chain_cases.module(name), []
    for options in VARIANTS.values():
        with tempfile.TemporaryDirectory() as empty:
            schedules.append(tvm_dsm.tune(mod, TARGET, **{"max_trials": trials} | options, work_dir=empty).schedule)
    family = FuseChain().family(mod, TARGET, Options())
    binaries = [generate(lower(each.mod["main"], TARGET), TARGET) for each in schedules]
    return list(map(new_bench(family.problem, 0).time_us, binaries))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--trials", type=int, default=16)
    arguments = parser.parse_args()
    print("| Case |", " | ".join(VARIANTS), "|\n" + "|---" * (1 + len(VARIANTS)) + "|")
    for case in arguments.cases:
        print(f"| {case} |", " | ".join(f"{each:.1f}" for each in times_us(case, arguments.trials)), "|", flush=True)
