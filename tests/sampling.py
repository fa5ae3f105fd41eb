"""Seeded odd chains, each with a random legal plan."""

import random

import programs
from tvm.s_tir import Schedule

from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.errors import ScheduleError
from tvm_dsm.ir.loops import private_copy
from tvm_dsm.meta_schedule_rules.chain_space import ChainSpace
from tvm_dsm.space.choice import Choice, apply


def sample(seed, largest=700):
    """A program, a plan, and the schedule of that plan."""
    rng = random.Random(seed)

    def size():
        return rng.choice([rng.randint(2, 40), rng.randint(41, largest), 8 * rng.randint(5, largest // 8)])

    program = programs.chain(
        rng.choice([1, 7, 129, 64, size(), (3, 11), (2, 1, 40)]),
        size(),
        size(),
        size() if rng.random() < 0.85 else None,
        gate=rng.choice([None, None, "apart", "packed"]),
        activation=rng.choice(list(programs.ACTIVATIONS)),
        dtype=rng.choice(["float16", "float16", "bfloat16"]),
        transposed=rng.random() < 0.3,
        bias=rng.random() < 0.3,
        residual=rng.random() < 0.3,
        out_dtype="float32" if rng.random() < 0.1 else None,
    )
    return program, *random_plan(program.mod, rng)


def random_plan(mod, seed, **pins):
    """A legal plan and its schedule. `seed` may be a generator."""
    rng = seed if isinstance(seed, random.Random) else random.Random(seed)
    space = ChainSpace(read_stages(mod["main"]), pins, deterministic=False)
    while True:
        sketch = rng.choice([*space.sketches, *space.sketches.keys() & {"global"}])
        for _ in range(200):
            # Small values are likelier to be legal, and make rings wrap and loops repeat.
            knobs = space.sketches[sketch].items()
            choice = Choice.of(sketch, {name: rng.choice(v[: rng.randint(2, len(v) + 2)]) for name, v in knobs})
            try:
                plan = space.plan(choice)
            except ScheduleError:
                continue
            return plan, apply(space, choice, Schedule(private_copy(mod)))
