"""The sampled decisions of any trace, as numbers that can each be moved up or down."""

import math
from typing import Any, NamedTuple

from tvm.s_tir import Trace

_LOCATIONS = 8  # loops that a block is likely to have above it


class Decision(NamedTuple):
    name: str
    value: float
    place: float
    """Between the lowest option, 0, and the highest, 1."""
    instruction: Any
    part: int = 0
    """Which factor of a tiling."""


def decisions_of(trace: Trace) -> list[Decision]:
    found = []
    samples = (inst for inst in trace.insts if inst.kind.name.startswith("Sample"))
    for n, inst in enumerate(samples):
        kind, decided = inst.kind.name, trace.get_decision(inst)
        if decided is None:
            continue
        if kind == "SampleCategorical" and len(options := inst.attrs[0]) > 1:
            found.append(Decision(f"option{n}", int(options[int(decided)]), int(decided) / (len(options) - 1), inst))
        elif kind == "SampleComputeLocation":
            found.append(Decision(f"location{n}", int(decided), (int(decided) + 2) / _LOCATIONS, inst))
        elif kind == "SamplePerfectTile" and min(factors := list(map(int, decided))) > 0 and math.prod(factors) > 1:
            whole = math.log(math.prod(factors))
            found += [Decision(f"tile{n}.{i}", f, math.log(f) / whole, inst, i) for i, f in enumerate(factors) if i]
    return found


def moved(trace: Trace, decision: Decision, step: int) -> Trace | None:
    """None at the end of the options. A tiling trades a prime factor with the nearest outer loop that can."""
    inst, decided = decision.instruction, trace.get_decision(decision.instruction)
    if inst.kind.name == "SamplePerfectTile":
        factors, part = list(map(int, decided)), decision.part
        givers = [*range(part - 1, -1, -1), *range(part + 1, len(factors))] if step > 0 else [part]
        if (giver := next((i for i in givers if factors[i] > 1), None)) is None:
            return None
        prime = next((p for p in range(2, math.isqrt(factors[giver]) + 1) if factors[giver] % p == 0), factors[giver])
        factors[giver] //= prime
        factors[part if step > 0 else max(0, part + step)] *= prime
        limit = int(inst.attrs[1])
        return None if 0 < limit < factors[-1] else trace.with_decision(inst, factors, True)
    options = range(len(inst.attrs[0])) if inst.kind.name == "SampleCategorical" else range(-2, _LOCATIONS)
    return trace.with_decision(inst, int(decided) + step, True) if int(decided) + step in options else None
