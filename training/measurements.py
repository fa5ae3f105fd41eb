"""The measurements that the pretrained model comes from: times and pattern statistics, but no matrices.

    python training/measurements.py MATRIX_FOLDER [NEW.jsonl ...] [RECORDS_FOLDER ...]

This adds what collect.py printed and the chains that a folder has records of, works out the statistics anew,
and drops plans that the rules no longer have.
"""

import functools
import json
import lzma
import math
import pathlib
import sys
from dataclasses import dataclass, field

import layers
import patterns
import tasks

from tvm_dsm.space.choice import Choice, allows
from tvm_dsm.sparse.formats.pattern import Rows
from tvm_dsm.sparse.formats.statistics import Statistics
from tvm_dsm.sparse.logical import workload_of

FILE = pathlib.Path(__file__).with_name("measurements.json.xz")
FORMAT = 1
STEPS = 250  # a time is stored as its logarithm, in steps of 0.4%


@dataclass(eq=False)
class Table:
    name: tasks.Name
    target: str
    times_us: dict
    shape: list = None
    answers: dict = None
    drawn: set = field(default_factory=set)
    """The plans that were drawn at random from the whole space."""

    @functools.cached_property
    def space(self):
        return tasks.stored_space(self.name, self.target, self.shape, self.answers)


def read():
    stored = json.loads(lzma.decompress(FILE.read_bytes()))
    if stored["format"] != FORMAT:
        raise SystemExit(f"{FILE} has format {stored['format']}, and this script reads {FORMAT}.")
    choices = [
        Choice(sketch, tuple(zip(knobs, values, strict=True)))
        for sketch, knobs, plans in stored["choices"]
        for values in plans
    ]
    tables = {}
    for text, (target, gaps, logs, *drawn) in stored["tasks"].items():
        name, at, times = tasks.Name.of(text), 0, {}
        for gap, log in zip(gaps, logs, strict=True):
            times[choices[at := at + gap]] = math.exp(log / STEPS)
        tables[name] = Table(name, target, times, *stored["patterns"].get(name.case, ()))
        tables[name].drawn = {choices[number] for number in drawn}
    return tables


def write(tables):
    layouts = {}
    for choice in {choice for table in tables for choice in table.times_us}:
        layouts.setdefault((choice.sketch, tuple(dict(choice.values))), []).append(tuple(dict(choice.values).values()))
    listed = [(*layout, sorted(plans)) for layout, plans in sorted(layouts.items())]
    ordered = [Choice(sketch, tuple(zip(knobs, v, strict=True))) for sketch, knobs, plans in listed for v in plans]
    numbers, stored = {choice: i for i, choice in enumerate(ordered)}, {}
    for table in sorted(tables, key=lambda table: table.name):
        at, times = zip(*sorted((numbers[choice], time) for choice, time in table.times_us.items()), strict=True)
        gaps = [b - a for a, b in zip((0, *at), at, strict=False)]
        drawn = sorted(numbers[choice] for choice in table.drawn & table.times_us.keys())
        stored[str(table.name)] = table.target, gaps, [round(STEPS * math.log(time)) for time in times], *drawn
    described = {table.name.case: (table.shape, table.answers) for table in tables if table.shape}
    whole = {"format": FORMAT, "choices": listed, "tasks": stored, "patterns": described}
    FILE.write_bytes(lzma.compress(json.dumps(whole, separators=(",", ":"), sort_keys=True).encode()))


def describe(tables, folder):
    """Asks the real pattern all that the tables' plans need to know of it."""
    source = None
    if (name := tables[0].name).op not in tasks.DENSE:
        workload = workload_of(tasks.module(name, patterns.pattern(name.case, folder)))
        source = Statistics(Rows.of(workload.product, workload.pattern))
    for table in tables:
        if source:
            table.shape, table.answers = workload.pattern.shape, source.answers
        space = tasks.stored_space(table.name, table.target, table.shape, source)
        space.surroundings()
        table.times_us = {choice: time for choice, time in table.times_us.items() if allows(space, choice)}
        for choice in table.times_us:
            space.estimate(choice)


def main(folder, *paths):
    tables, by_case = read() if FILE.exists() else {}, {}

    def add(name, target, choice, time_us, shape=None):
        times = tables.setdefault(name, Table(name, target, {}, shape)).times_us
        times[choice] = min(time_us, times.get(choice, math.inf))  # noise only adds time

    for path in map(pathlib.Path, paths):
        for case, stored, times in layers.recorded_in(path) if path.is_dir() else ():
            for each in times:
                add(tasks.Name("gpu", "layer", case), layers.TARGET, *each, json.loads(json.dumps(stored)))
        for line in () if path.is_dir() else path.read_text().splitlines():
            text, target, sketch, values, time_us, is_drawn = json.loads(line)
            add(name := tasks.Name.of(text), target, choice := Choice.of(sketch, values), time_us)
            if is_drawn:
                tables[name].drawn.add(choice)
    for name, table in tables.items():
        by_case.setdefault(name.case, []).append(table)
    for each in by_case.values():
        describe(each, folder)
    write(kept := [table for table in tables.values() if len(table.times_us) > 1])
    print(f"{sum(len(table.times_us) for table in kept)} times of {len(kept)} tasks, {FILE.stat().st_size} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
