"""Prints our time beside that of stock MetaSchedule, with its own rules, search and cost model, and as many trials.

    python benchmarks/stock_search.py G1 G10 G4          # chains, on an H100
    python benchmarks/stock_search.py matrices/kim1.npz  # float32 SpMM, on this CPU

Both use our builder and runner. TVM cannot build its own tensor-core schedules with a cast after the product, so it
gets a plain chain's two bare products, and is spared the activation. Its rules need loops of fixed lengths, so a
matrix's rows are padded to the longest, and should be alike.
"""

import argparse
import pathlib
import tempfile

import chain_cases
import numpy as np
import tvm
from sparse_cases import PRODUCTS
from tvm import te
from tvm.s_tir import meta_schedule as ms

import tvm_dsm
from tvm_dsm.runtime.target import parse_target, usable_cores
from tvm_dsm.search.problem import Case
from tvm_dsm.tuner.measure.measuring import BATCH, workers_for

WIDTH = 256
POPULATION = 32  # with the usual 512, each round on a chain takes minutes


def stock_us(mod, target, workers, trials):
    with workers as (builder, runner), tempfile.TemporaryDirectory() as empty:
        parts = {"builder": builder, "runner": runner, "num_tuning_cores": usable_cores(), "seed": 1}
        parts["strategy"] = ms.search_strategy.EvolutionarySearch(population_size=POPULATION, init_min_unmeasured=BATCH)
        database = ms.tune_tir(mod, target, empty, trials, num_trials_per_iter=BATCH, **parts)
        return 1e6 * min(float(record.run_secs[0]) for record in database.get_all_tuning_records())


def ours_us(mod, target, trials):
    with tempfile.TemporaryDirectory() as empty:
        return tvm_dsm.tune(mod, target, max_trials=trials, work_dir=empty).time_us


def bare_product(rows, depth, cols):
    x, w, k = (
        te.placeholder((rows, depth), "float16"),
        te.placeholder((cols, depth), "float16"),
        te.reduce_axis((0, depth)),
    )
    y = te.compute((rows, cols), lambda i, j: te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), k))
    return tvm.IRModule({"main": te.create_prim_func([x, w, y])})


def chain(name, trials):
    (_, rows, (hidden, width, out_width)), target = chain_cases.parse(name), parse_target("nvidia/nvidia-h100")
    products = bare_product(rows, width, hidden), bare_product(rows, hidden, out_width)
    apart = sum(stock_us(mod, target, tvm_dsm.measuring(mod, target), trials // 2) for mod in products)
    return apart, ours_us(chain_cases.module(name), target, trials)


class PaddedRows:
    def __init__(self, a):
        self.a, self.lengths = a, np.diff(a.indptr)
        self.shape = a.shape[0], int(self.lengths.max())

    def function(self):
        values, cols = te.placeholder(self.shape), te.placeholder(self.shape, "int32")
        b, k = te.placeholder((self.a.shape[1], WIDTH)), te.reduce_axis((0, self.shape[1]))
        c = te.compute((self.shape[0], WIDTH), lambda i, j: te.sum(values[i, k] * b[cols[i, k], j], k))
        return tvm.IRModule({"main": te.create_prim_func([values, cols, b, c])})

    def case(self):
        values, cols = np.zeros(self.shape, np.float32), np.zeros(self.shape, np.int32)
        stored = np.arange(self.shape[1]) < self.lengths[:, None]
        values[stored], cols[stored] = self.a.data, self.a.indices
        b = np.random.default_rng(0).standard_normal((self.a.shape[1], WIDTH), np.float32)
        c = self.a.astype(np.float64) @ b
        return Case([values, cols, b, c.astype(np.float32)], {3: c})


def matrix(path, trials):
    a, target = tvm_dsm.sparse.load(path).astype(np.float32), parse_target("llvm")
    padded, mod = PaddedRows(a), tvm_dsm.sparse.compute(PRODUCTS["SpMM"], A=a, B=(a.shape[1], WIDTH))
    return stock_us(padded.function(), target, workers_for(padded, target, trials), trials), ours_us(
        mod, target, trials
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--trials", type=int, default=32)
    options = parser.parse_args()
    for case in options.cases:
        theirs, ours = (matrix if pathlib.Path(case).is_file() else chain)(case, options.trials)
        print(f"| {pathlib.Path(case).stem} | {theirs:.4g} | {ours:.4g} | {theirs / ours:.1f} |", flush=True)
