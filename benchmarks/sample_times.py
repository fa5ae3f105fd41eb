"""Times many plans of one chain on the GPU, as data for fit_rates.py.

    python benchmarks/sample_times.py G4 120 | gzip >> benchmarks/chain_times.jsonl.gz

It takes the tuner's own proposals, and random changes to the fastest, for that many seconds. Several
copies can run at once: they compile side by side and take turns on the GPU.
"""

import json
import random
import sys
import time

from chain_cases import module
from filelock import FileLock

from tvm_dsm.cost.residual import Residuals
from tvm_dsm.errors import ScheduleError
from tvm_dsm.folders import cache_folder
from tvm_dsm.lower.binary import generate
from tvm_dsm.lower.chain import lower_chain
from tvm_dsm.measure.bench import GpuBench
from tvm_dsm.meta_schedule_rules.chain_family import chain_family
from tvm_dsm.search.family import Options
from tvm_dsm.search.proposer import Proposer
from tvm_dsm.target import parse_target


def changes(space, times, rng):
    """Plans near the fastest, which the model may rate too low ever to propose."""
    fastest = sorted(times, key=times.get)[:8]
    for _ in range(200 if fastest else 0):
        choice = rng.choice(fastest)
        knobs = {name: options for name, options in space.sketches[choice.sketch].items() if len(options) > 1}
        choice = choice.but({name: rng.choice(knobs[name]) for name in rng.sample(list(knobs), rng.randint(1, 4))})
        try:
            if space.predict_us(choice) < 1.4 * space.predict_us(fastest[0]):
                yield choice
        except ScheduleError:
            continue


def main(name, seconds):
    until, target, rng = time.monotonic() + float(seconds), parse_target("cuda -arch=sm_90a"), random.Random(0)
    family, turn = chain_family(module(name), target, Options()), FileLock(cache_folder() / "gpu.lock")
    space, case, residuals = family.space, family.problem.case(), Residuals(family.space)
    proposer, seen = Proposer(space, residuals, 0), set()
    with turn:
        bench = GpuBench(case)
    while time.monotonic() < until:
        others = [choice for choice, _ in zip(changes(space, residuals.times_us, rng), range(8), strict=False)]
        for choice in proposer.propose(12) + others:
            if (plan := space.plan(choice)) in seen or time.monotonic() > until:
                continue
            seen.add(plan)
            proposer.exclude(choice)
            binary = generate(lower_chain(space.chain, plan), target)
            binary.module["main"]  # compiles the host code before our turn
            with turn.acquire(poll_interval=0.002):
                time_us = residuals.times_us[choice] = bench.time_us(binary)
            print(json.dumps([name, choice.sketch, dict(choice.values), round(time_us, 3)]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
