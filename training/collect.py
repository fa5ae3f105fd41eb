"""Times many plans of many tasks on this machine, and prints a line for each. measurements.py stores those.

    python training/collect.py MATRIX_FOLDER "gpu SpMM float32 256" "gpu SpMV float32 1" --cases real > new.jsonl
    python training/collect.py . "gpu chain" --cases G4 S2@16 --proposals 16 --reused 0 >> new.jsonl

In each round a task takes the tuner's proposals, each sketch's leader, random changes to its fastest plans, and plans
that other tasks have had compiled. Processes compile side by side, and take turns on a GPU.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import pathlib
import random
import signal
import sys
import tempfile
import time
from dataclasses import replace

import measurements
import numpy as np
import patterns
import tasks
import tvm
from tvm.s_tir import Schedule

from tvm_dsm.cost.model import first_surrogate
from tvm_dsm.dense.lowering import lower_dense
from tvm_dsm.errors import BuildError, OptionError, ResourceError, TuningError
from tvm_dsm.ir.loops import entry
from tvm_dsm.runtime.binary import unstash
from tvm_dsm.runtime.target import gpu_architecture
from tvm_dsm.search.choices import ChoiceSearch
from tvm_dsm.space.choice import Choice, allows, apply
from tvm_dsm.sparse.lowering import lower_plan, plan_identity
from tvm_dsm.tuner.measure.artifacts import artifact_name, build_artifact, cached_artifact
from tvm_dsm.tuner.measure.bench import Bench, GpuBench

HANG_SECONDS = 30
loaded = functools.cache(unstash)


class Sampler:
    def __init__(self, name, options, known, scratch):
        self.name, self.options, self.random = name, options, np.random.default_rng()
        self.target, self.scratch = name.target, scratch
        family = tasks.family(name, options.folder)
        self.space = family.space
        if options.sketches:
            self.space.sketches = {k: v for k, v in self.space.sketches.items() if k in options.sketches}
            self.space.searched = self.space.sketches
            self.space.starts()  # before the bench is made for nothing
        case = family.problem.case()
        self.bench = (
            GpuBench(replace(case, follows_ours=name.device == "gpu"), 0) if name.on_gpu else Bench(case, tvm.cpu())
        )
        self.search = ChoiceSearch(first_surrogate(None, self.space), int(self.random.integers(1 << 30)))
        self.compiled, self.seen = scratch / str(name._replace(case="")), set()
        self.compiled.touch()
        for choice, time_us in known.items():
            if allows(self.space, choice):
                self.note(choice, time_us)

    def note(self, choice, time_us):
        self.seen.add(self.search.surrogate.kernel_of(choice))
        self.search.note(choice, time_us)

    def is_new(self, choice):
        return allows(self.space, choice) and self.search.surrogate.kernel_of(choice) not in self.seen

    def changes(self, count):
        """Plans near the fastest or a start, which the model may rate too low ever to propose."""
        times, found = self.search.surrogate.times_us, []
        for _ in range(50 * count):
            parents = sorted(times, key=times.get)[:8] if times and self.random.random() < 0.7 else self.space.starts()
            choice = parents[self.random.integers(len(parents))]
            knobs = {name: options for name, options in self.space.sketches[choice.sketch].items() if len(options) > 1}
            names = self.random.permutation(list(knobs))[: self.random.integers(1, 5)]
            choice = choice.but({str(name): int(self.random.choice(knobs[name])) for name in names})
            if len(found) < count and self.is_new(choice):
                found.append(choice)
        return found

    def leaders(self):
        """Each sketch's most promising start, or the model would never learn that it underrates one."""
        starts = [choice for choice in self.space.starts() if self.is_new(choice)]
        ranked = [starts[i] for i in np.argsort(-self.search.surrogate.marginal(starts)[0])]
        return list({choice.sketch: choice for choice in ranked}.values())

    def reused(self, count):
        """Mostly the promising ones."""
        lines = sorted(set(self.compiled.read_text().split("\n")[:-1])) if count else []
        choices = [choice for choice in (Choice.of(*json.loads(line)) for line in lines) if self.is_new(choice)]
        hopes = self.search.surrogate.marginal(choices)[0] - 0.25 * self.random.gumbel(size=len(choices))
        return [choices[i] for i in np.argsort(hopes)[:count]]

    def lower_chain(self, choice):
        return lower_dense(entry(apply(self.space, choice, Schedule(tasks.module(self.name))).mod), self.target)

    def binary(self, choice, is_own):
        plan = self.space.plan(choice)
        if self.name.op == "chain":
            identity, lower = f"{self.name} {plan!r}", functools.partial(self.lower_chain, choice)
        else:
            identity = plan_identity(self.space.product, plan)
            lower = functools.partial(lower_plan, self.space.product, plan, gpu_architecture(self.target))
        name = artifact_name(identity, self.target)
        path = cached_artifact(name) or build_artifact(lower, self.target, name, self.scratch)
        if is_own:
            with self.compiled.open("a") as file:
                file.write(json.dumps([choice.sketch, dict(choice.values)]) + "\n")
        return loaded(path)

    def everything(self):
        found = [
            Choice.of(sketch, dict(zip(knobs, values, strict=True)))
            for sketch, knobs in self.space.sketches.items()
            for values in itertools.product(*knobs.values())
        ]
        return [found[i] for i in self.random.permutation(len(found))]

    def drawn(self, count):
        """Legal plans, with a random sketch and random knobs. Tasks of one kind draw alike, and so share builds."""
        draws, found = random.Random(0), {}
        while len(found) < count:
            sketch, knobs = draws.choice(list(self.space.sketches.items()))
            choice = Choice.of(
                sketch, {name: values[int(draws.random() * len(values))] for name, values in knobs.items()}
            )
            if allows(self.space, choice):
                found[choice] = None
        return list(found)

    def time_us(self, choice, is_own=False, is_drawn=False):
        """It prints the plan's line. A plan that fails gives None."""
        try:
            binary = self.binary(choice, is_own)
            signal.alarm(HANG_SECONDS)
            time_us = self.bench.time_us(binary)
        except (BuildError, ResourceError, TuningError) as error:
            print(self.name, self.space.plan(choice), error, file=sys.stderr)
            return None
        finally:
            signal.alarm(0)
        line = [str(self.name), str(self.target), choice.sketch, dict(choice.values), round(time_us, 3), is_drawn]
        os.write(1, json.dumps(line).encode() + b"\n")
        return time_us

    def run_round(self, until):
        options = self.options
        if options.draws:
            # Processes start at different places, so that they seldom build the same plan at once.
            for choice in random.sample(self.drawn(options.draws), options.draws):
                if time.monotonic() < until:
                    self.time_us(choice, is_drawn=True)
            return
        own = (
            self.everything()
            if options.everything
            else self.search.propose(options.proposals) + self.leaders() + self.changes(options.changes)
        )
        for choice in own + self.reused(options.reused):
            if time.monotonic() < until and self.is_new(choice):
                self.note(choice, self.time_us(choice, choice in own))


def work(names, turn, options, known, scratch, until):
    while time.monotonic() < until:
        with turn.get_lock():
            mine, turn.value = turn.value, turn.value + 1
        if mine >= len(names):
            return
        try:
            sampler = Sampler(names[mine], options, known.get(names[mine], {}), scratch)
        except OptionError:  # none of the sketches fits it
            continue
        for _ in range(options.rounds):
            if time.monotonic() < until:
                sampler.run_round(until)


def expanded(case):
    """`real`, `copies<seed>` and `generated<seed>` stand for several patterns."""
    if (kind := case.rstrip("0123456789")) in ("copies", "generated"):
        return getattr(patterns, kind)(int(case.removeprefix(kind)))
    return patterns.REAL if case == "real" else [case]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="with the real matrices")
    parser.add_argument("kinds", nargs="+", help="task names, less the case")
    parser.add_argument("--cases", nargs="+", required=True)
    for option, default in {
        "seconds": 600,
        "processes": 1,
        "rounds": 3,
        "proposals": 3,
        "changes": 1,
        "reused": 30,
    }.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--sketches", nargs="+", help="only these, such as a new one")
    parser.add_argument("--everything", action="store_true", help="every plan, of a small space")
    parser.add_argument("--draws", type=int, default=0, help="in each round, the same so many random plans")
    options = parser.parse_args()
    until, cases = time.monotonic() + options.seconds, [each for case in options.cases for each in expanded(case)]
    names = [tasks.Name.of(f"{kind} {case}") for kind in options.kinds for case in cases]
    names = [names[i] for i in np.random.default_rng(0).permutation(len(names))]
    known = {name: table.times_us for name, table in measurements.read().items()}
    context = multiprocessing.get_context("spawn")  # importing TVM may have started CUDA
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (names, context.Value("i"), options, known, pathlib.Path(scratch), until)
        processes = [context.Process(target=work, args=arguments) for _ in range(options.processes)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


if __name__ == "__main__":
    main()
