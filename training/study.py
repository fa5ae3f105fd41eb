"""Replays searches on tasks that the model has not seen, and prints the tables of docs/search.md. It needs no GPU.

python training/study.py [headline] [encoder] [modalities] [families] [walks] [evolutionary]
"""

import functools
import pathlib
import sys
from dataclasses import replace

import measurements
import numpy as np
import patterns
import pretrain
import replay
import tasks
from folds import SEEDS, as_shipped, fold_of, is_large
from layers import kind_of

from tvm_dsm.cost.modalities import MODALITIES
from tvm_dsm.cost.model import first_surrogate
from tvm_dsm.cost.prior import Prior
from tvm_dsm.search.choices import ChoiceSearch, Effort

LARGE_TABLE = 350  # plans; such a table holds nearly all of a space
SMALL_TABLE = 16
QUICK = {"trees": 120, "eta": 0.2, "encoder_steps": 0}  # for the ablations, which train 135 models
PLOT = pathlib.Path(__file__).parents[1] / "docs" / "convergence.png"
SPACES = [replay.TableSpace(table) for table in measurements.read().values()]


def group_of(name):
    sparse = {"gpu": "Sparse, GPU", "cpu": f"{name.op}, Ice Lake", "amd": f"{name.op}, Zen 3"}
    return "Chains" if name.op == "chain" else sparse[name.device]


TESTS = [space for space in SPACES if space.table.drawn or len(space.choices) >= LARGE_TABLE]
GROUPS = sorted({group_of(space.table.name) for space in TESTS})


def trainer(keeps=as_shipped, **options):
    """Gives the prior for a fold and a seed."""

    @functools.cache
    def trained(fold, seed):
        kept = [space for space in SPACES if keeps(space.table.name) and fold_of(space.table.name) != fold]
        return pretrain.train([(space, space.table.times_us) for space in kept], seed=seed, **options)

    return trained


def untrained(fold, seed):
    return Prior()


def curves(run, tests):
    """By seed, task and trial."""
    return np.array([[run(space, seed) for space in tests] for seed in SEEDS])


def replayed(prior, tests, trials=8):
    return curves(
        lambda space, seed: replay.ours(space, prior(fold_of(space.table.name), seed), seed, trials)[0],
        tests,
    )


def gap(found, trial):
    """The geometric mean over the tasks: its mean and its standard deviation over the seeds."""
    means = 100 * (np.exp(np.log(found[:, :, trial - 1]).mean(1)) - 1)
    return f"{means.mean():.1f} ± {means.std(ddof=1):.1f}" if found.size else ""


def trials_needed(found):
    """The mean, with a search that never gets there counted at its last trial."""
    needed = np.minimum((found > 1.05).sum(2) + 1, found.shape[2]).mean(1)
    return f"{needed.mean():.1f} ± {needed.std(ddof=1):.1f}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def by_group(label, found, tests):
    groups = np.array([group_of(space.table.name) for space in tests])
    row(
        label,
        *(gap(found[:, groups == group], trial) if group in groups else "" for group in GROUPS for trial in (1, 8)),
    )


def headline():
    import matplotlib.pyplot as plt

    figure, plots = plt.subplots(1, len(GROUPS), figsize=(12, 3), sharey=True, layout="constrained")
    for group, plot in zip(GROUPS, plots, strict=True):
        tests = [space for space in TESTS if group_of(space.table.name) == group]
        runs = [[replay.ours(s, SHIPPED(fold_of(s.table.name), seed), seed, 64) for s in tests] for seed in SEEDS]
        found, stops = (np.array([[run[i] for run in each] for each in runs]) for i in (0, 1))
        lines = {"Pretrained": found, "Not pretrained": replayed(untrained, tests, 32)}
        lines["Random"] = curves(lambda space, seed: replay.uniform(space, seed, 64), tests)
        sizes = f"{len(tests)} tasks of {np.mean([len(space.choices) for space in tests]):.0f} plans"
        for label, each in lines.items():
            row(group, sizes, label, *(gap(each, trial) for trial in (1, 8, 16, 32)), trials_needed(each))
            means, trials = 100 * (np.exp(np.log(each).mean(1)) - 1)[:, :32], np.arange(1, 33)
            plot.plot(trials, means.mean(0), label=label)
            plot.fill_between(trials, means.min(0), means.max(0), alpha=0.2)
        at_stop = np.take_along_axis(found, stops[..., None] - 1, 2)
        row(group, f"stops after {stops.mean():.0f} of 64 trials, at {gap(at_stop, 1)} in place of {gap(found, 64)}")
        plot.set(title=group, xlabel="Trials", ylim=(0, 50), xticks=(1, 8, 16, 24, 32))
    plots[0].set_ylabel("% slower than the best known")
    plots[0].legend()
    figure.savefig(PLOT, dpi=90)


def encoder():
    def trees_alone(fold, seed):
        prior = SHIPPED(fold, seed)
        return replace(prior, stages=tuple(replace(stage, encoder=None) for stage in prior.stages))

    tests = [space for space in TESTS if space.table.name.op != "chain"]
    variants = {"Trees and encoder": SHIPPED, "Trees alone": trees_alone}
    variants["Both, with no pattern"] = trainer(modalities=set(MODALITIES) - {"pattern"})
    for label, prior in variants.items():
        by_group(label, replayed(prior, tests), tests)


def modalities():
    sparse = [space for space in TESTS if space.table.name.op != "chain"]
    sampled = [space for space in sparse if space.table.name.op == "SDDMM"]
    everything = trainer(**QUICK)
    variants = {"All four modalities": (everything, TESTS), "Not pretrained": (untrained, TESTS)}
    for left_out in MODALITIES:
        variants[f"No {left_out}"] = trainer(modalities=set(MODALITIES) - {left_out}, **QUICK), TESTS
    variants["Real matrices, no copies"] = trainer(lambda name: not patterns.is_augmented(name.case), **QUICK), sparse
    variants["Generated patterns alone"] = trainer(lambda name: name.case.count("~") == 1, **QUICK), sparse
    for label, on_gpu in (("GPU", True), ("CPUs", False)):
        prior = trainer(lambda name, on_gpu=on_gpu: as_shipped(name) and name.on_gpu == on_gpu, **QUICK)
        others = [space for space in sparse if space.table.name.on_gpu != on_gpu]
        variants[f"Trained on the {label} alone"] = prior, others
    variants["SDDMM, trained on it"] = everything, sampled
    variants["SDDMM, trained without it"] = (
        trainer(lambda name: as_shipped(name) and name.op != "SDDMM", **QUICK),
        sampled,
    )
    variants["SDDMM, not pretrained"] = untrained, sampled
    for label, (prior, tests) in variants.items():
        by_group(label, replayed(prior, tests), tests)


def families():
    """Their tables are small, and have mostly a tuner's proposals."""

    def family_of(table):
        if table.name.op == "layer":
            return kind_of(table.space.size)
        if table.name.device in ("h100", "h200"):
            kind = "Chains" if table.name.op == "chain" else "Large matrices" if is_large(table.name) else "Sparse"
            return f"{kind}, {table.name.device.upper()}"
        return None

    tests = [space for space in SPACES if family_of(space.table) and len(space.choices) >= SMALL_TABLE]
    kinds = np.array([family_of(space.table) for space in tests])
    found = [replayed(prior, tests) for prior in (untrained, SHIPPED)]
    for kind in np.unique(kinds):
        sizes = [len(space.choices) for space, own in zip(tests, kinds, strict=True) if own == kind]
        cells = ("; ".join(gap(each[:, kinds == kind], n) for n in (1, 8)) for each in found)
        row(kind, f"{len(sizes)}, of {np.mean(sizes):.0f} plans", *cells)


def walks():
    """How close the first round gets to the model's own optimum, by its steps, in the whole spaces of new tasks."""
    chains = ("plain:2560,640,640@96", "gated:4864,896,896@32", "plain:1024,256,256@200", "gated:6912,2560,2560@512")
    products = ("SpMM float32 256 graph", "SpMM float16 256 band", "SpMV float32 1 graph", "SDDMM float32 256 mesh")
    groups = {"Chains": [f"gpu chain {x}" for x in chains], "Sparse, GPU": [f"gpu {x}~90" for x in products]}
    for group, names in groups.items():
        found = {"Annealing": [], "DQN + annealing": [], "With the pretrained Q-network": []}
        for name in names:
            surrogate = first_surrogate(None, tasks.family(tasks.Name.of(name), None).space)
            logs, pretrained = [], surrogate.policy
            for learns, policy in [(False, None), (True, None), (True, pretrained)][: 3 if pretrained else 2]:
                surrogate.policy = policy
                efforts = [Effort(first_steps=steps, learns=learns) for steps in (5, 10, 20)]
                searches = [ChoiceSearch(surrogate, seed, effort=effort) for seed in SEEDS for effort in efforts]
                logs.append(surrogate.guess([each.propose(1)[0] for each in searches]).reshape(len(SEEDS), -1))
            for gaps, own in zip(found.values(), logs, strict=False):
                gaps.append(np.exp(own - np.min(logs)))
        for label in filter(found.get, found):
            row(group, label, *(gap(np.swapaxes(found[label], 0, 1), column) for column in (1, 2, 3)))


def evolutionary():
    """On the largest tables of each kind. Chains are left out: scheduling their populations takes hours."""
    largest = sorted(TESTS, key=lambda space: -len(space.choices))
    for kind, count in (("amd SpMV", 7), ("gpu SpMM", 4)):
        tests = [space for space in largest if str(space.table.name).startswith(kind)][:count]
        found = {
            "Evolutionary": curves(lambda space, seed: replay.evolutionary(space, seed, 96), tests),
            "Random": curves(lambda space, seed: replay.uniform(space, seed, 96), tests),
            "DQN + annealing": np.pad(replayed(SHIPPED, tests, 64), ((0, 0), (0, 0), (0, 32)), "edge"),
        }
        row(*(f"{space.table.name} ({len(space.choices)})" for space in tests))
        for label, each in found.items():
            row(kind, label, trials_needed(each), f"{(each[:, :, -1] > 1.05).sum()} of {each[:, :, 0].size} never")


SHIPPED = trainer()

if __name__ == "__main__":
    for part in sys.argv[1:]:
        print(f"\n{part}")
        {each.__name__: each for each in (headline, encoder, modalities, families, walks, evolutionary)}[part]()
