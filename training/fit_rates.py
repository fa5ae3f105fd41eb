"""Fits the analytical model's rates to measured plans, and prints them. It needs no GPU.

    python benchmarks/fit_rates.py [times.jsonl.gz ...]

It also reports how much slower than the fastest measured plan the model's favourite is, for each chain.
"""

import dataclasses
import gzip
import json
import pathlib
import sys
from collections import defaultdict

import numpy as np
import scipy.optimize
from chain_cases import module

from tvm_dsm.cost.analytical import Rates, predict_us
from tvm_dsm.dataflow.chain import read_chain
from tvm_dsm.meta_schedule_rules.chain_space import ChainSpace
from tvm_dsm.search.space import Choice

PULL_TO_CURRENT = 0.1  # keeps a rate that the data says little about where it is


def read(paths):
    """For each chain: its size, its plans, and their times."""
    rows = defaultdict(list)
    for path in paths:
        for line in gzip.decompress(path.read_bytes()).splitlines():
            name, sketch, values, time_us = json.loads(line)
            rows[name].append((Choice.of(sketch, values), time_us))
    for name, measured in rows.items():
        space = ChainSpace(read_chain(module(name)["main"]))
        yield name, space.size, [space.plan(c) for c, _ in measured], np.array([t for _, t in measured])


def main():
    paths = list(map(pathlib.Path, sys.argv[1:])) or [pathlib.Path(__file__).with_name("chain_times.jsonl.gz")]
    chains, current = list(read(paths)), np.log(dataclasses.astuple(Rates()))

    def errors(logs):
        rates = Rates(*map(float, np.exp(logs)))
        return [np.log([predict_us(size, plan, rates) for plan in plans] / times) for _, size, plans, times in chains]

    def residuals(logs):
        # The order within a chain matters more than its level, and each chain counts alike.
        parts = [(error - 0.7 * error.mean()) * (100 / len(error)) ** 0.5 for error in errors(logs)]
        return np.concatenate([*parts, PULL_TO_CURRENT * (logs - current)])

    fitted = scipy.optimize.least_squares(residuals, current, loss="soft_l1", f_scale=0.05, max_nfev=25).x
    for field, value in zip(dataclasses.fields(Rates), np.exp(fitted), strict=True):
        print(f"    {field.name}: float = {value:.3g}")
    for (name, _, _, times), error in zip(chains, errors(fitted), strict=True):
        favourite = times[np.argmin(error + np.log(times))] / times.min()
        print(f"{name:20} {len(times)} plans  bias {error.mean():+.2f}  spread {error.std():.2f}  pick {favourite:.2f}")


if __name__ == "__main__":
    main()
