"""Searches whole spaces on this machine's device, each with a model that has not seen the task's fold.

    python training/live.py MATRIX_FOLDER MODEL_FOLDER "gpu chain G4" "gpu SpMM float32 256 cora" > new.jsonl

It trains the models that MODEL_FOLDER lacks, which needs no GPU. The best known plan is the fastest of all that
the searches tried and of the stored table's best, timed again. The figures go to the standard error.
"""

import argparse
import multiprocessing
import pathlib
import sys
import tempfile

import collect
import measurements
import numpy as np
import pretrain
import tasks
from folds import FOLDS, SEEDS, as_shipped, fold_of

from tvm_dsm.cost import storage
from tvm_dsm.cost.surrogate import Surrogate
from tvm_dsm.search.choices import ChoiceSearch

ROUNDS = (8, 8)
RETIMED = 8


def train(folder, tables):
    folder.mkdir(exist_ok=True)
    for fold in FOLDS:
        if not (path := folder / f"{fold}.zip").exists():
            kept = [table for name, table in tables.items() if as_shipped(name) and fold_of(name) != fold]
            storage.write(path, pretrain.train([(each.space, each.times_us) for each in kept]), {})


def gaps(name, options, stored):
    """By seed: the first trial's time and the best of all, over the best known."""
    with tempfile.TemporaryDirectory() as scratch:
        sampler = collect.Sampler(name, options, {}, pathlib.Path(scratch))
        prior, times, runs = storage.read(options.models / f"{fold_of(name)}.zip")[0], {}, []
        for seed in SEEDS:
            search, tried = ChoiceSearch(Surrogate(sampler.space, prior), seed), []
            for count in ROUNDS:
                for choice in search.propose(count):
                    times[choice] = times.get(choice) or sampler.time_us(choice)
                    search.note(choice, times[choice])
                    tried.append(times[choice] or np.inf)
            runs.append((tried[0], min(tried)))
        leaders = [sampler.time_us(choice) for choice in sorted(stored, key=stored.get)[:RETIMED]]
    found = np.array(runs) / min(filter(None, [*times.values(), *leaders]))
    print(name, found.mean(0).round(3), file=sys.stderr)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="with the real matrices")
    parser.add_argument("models", type=pathlib.Path)
    parser.add_argument("names", nargs="*", type=tasks.Name.of)
    parser.add_argument("--processes", type=int, default=1)
    parser.set_defaults(sketches=None)
    options, tables = parser.parse_intermixed_args(), measurements.read()
    train(options.models, tables)
    jobs = [(name, options, tables[name].times_us) for name in options.names]
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:  # CUDA may have started
        found = dict(zip(options.names, pool.starmap(gaps, jobs, 1), strict=True))
    for op in sorted({name.op for name in found}):
        means = 100 * (np.exp(np.log([each for name, each in found.items() if name.op == op]).mean(0)) - 1)
        cells = [f"{column.mean():.1f} ± {column.std(ddof=1):.1f}" for column in means.T]
        print(f"| {op} | {' | '.join(cells)} |", file=sys.stderr)


if __name__ == "__main__":
    main()
