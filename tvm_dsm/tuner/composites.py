"""A composite as the jobs that tune its parts."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm.target import Target

from ..codegen.compiler import generate
from ..codegen.host import Program
from ..errors import OptionError
from ..ir.loops import entry
from ..runtime.binary import Binary
from ..space.pins import as_options
from ..sparse.chains.chain import SparseChain, chain_module, workloads_of
from ..sparse.chains.lowering import packed_steps
from ..sparse.composite import Composite, Part
from ..sparse.composite_kernel import CompositeKernel
from ..sparse.kernel import places_of_values
from ..sparse.linking import link_parts
from ..sparse.logical import is_program, step_modules, workload_of
from ..sparse.notation.steps import cut
from ..sparse.program_kernel import ProgramKernel
from .programs import MINOR_SHARE, Linked, ProgramUnit
from .result import Result
from .settings import Settings
from .units import Unit

_LARGE_HIDDEN = 1 << 21  # bytes; a smaller layer costs little on its way through a cache


@dataclass(frozen=True, eq=False)
class _Run:
    """Neighbouring parts that one unit computes."""

    first: int
    count: int
    arrays: Sequence[str]


@dataclass(frozen=True, eq=False)
class CompositeUnit(Linked):
    """Two parts that make a sparse chain are also tuned as one, which is taken where it has been timed as faster."""

    runs: Sequence[_Run]
    """For each unit. Those of chains come last."""

    @staticmethod
    def of(mod: tvm.IRModule, target: Target, settings: Settings) -> "CompositeUnit":
        composite, pins, chains = Composite.of_module(mod), dict(settings.space or {}), dict[_Run, Unit]()
        places = as_options(pins.pop("placement", ("global", "shared")))
        for run, own in _chains(composite) if "shared" in places else ():
            up = SparseChain.of(entry(own)).up
            if "global" not in places or up.row_count * up.width * up.itemsize >= _LARGE_HIDDEN:
                with contextlib.suppress(OptionError):  # no strip fits, or `space` suits only the other way
                    (unit := Unit.of(own, target, replace(settings, space=pins, rules=None))).jobs[0].estimate_us()
                    chains[run] = unit
        forced = {run.first + i for run in chains for i in range(run.count) if "global" not in places}
        rest = replace(settings, space=pins) if forced else settings
        units: dict[_Run, Unit | Linked] = {
            _Run(i, 1, x.arrays): ProgramUnit.of(x.mod, target, rest)
            if is_program(x.mod)
            else Unit.of(x.mod, target, replace(settings, space=None, rules=None))
            for i, x in enumerate(composite.parts)
            if i not in forced
        }
        units |= chains
        titles = [f"Parts {x.first + 1} and {x.first + 2}" if x.count > 1 else f"Part {x.first + 1}" for x in units]
        return CompositeUnit(mod, list(units.values()), titles, list(units))

    def weights(self) -> list[float]:
        pairs = zip(self.runs, self.units, strict=True)
        return [weight * (MINOR_SHARE if run.count > 1 else 1) for run, unit in pairs for weight in unit.weights()]

    def shown(self, results: Sequence[Result]) -> dict[str, Result]:
        names, by_unit = self._by_unit(self.names()), self._by_unit(results)
        return {name: each for n in self._taken(results) for name, each in zip(names[n], by_unit[n], strict=True)}

    def kernel(self, results: Sequence[Result]) -> CompositeKernel:
        target, composite, by_unit = self.jobs[0].target, Composite.of_module(self.mod), self._by_unit(results)
        calls, hidden, slots = list[tuple[Program, Sequence[str]]](), list[Any](), dict[int, str]()
        for n in self._taken(results):
            run, unit = self.runs[n], self.units[n]
            program, parts = unit.program(by_unit[n]), composite.parts[run.first : run.first + run.count]
            if run.count > 1:
                own = [(x, [packed]) for x, packed in packed_steps(program.signature, workloads_of(unit.mod))]
            elif is_program(unit.mod):
                alone = ProgramKernel(Binary(None, program.signature, ""), workload_of(unit.mod))
                program = replace(program, signature=alone._binary.signature)
                own = [([*alone._constants], [*alone._all_packed])]
            else:
                own = [([], [])]
            for part, (arguments, packs) in zip(parts, own, strict=True):
                for place, packed in zip(places_of_values(arguments), packs, strict=True) if part.operand else ():
                    arguments[place], slots[len(hidden) + place] = packed.sources, part.operand
                hidden += arguments
            calls.append((program, run.arrays))
        built = generate(link_parts(composite, calls, target), target)
        return CompositeKernel(built, composite.operands, hidden, slots)

    def _taken(self, results: Sequence[Result]) -> list[int]:
        """The units that run, in order."""
        by_unit, taken = self._by_unit(results), set(range(len(self.runs)))
        for n, run in (each for each in enumerate(self.runs) if each[1].count > 1):
            apart = {i for i, each in enumerate(self.runs) if i != n and 0 <= each.first - run.first < run.count}
            (ours,), theirs = by_unit[n], [each for i in apart for each in by_unit[i]]
            is_timed = all(each.measured for each in (ours, *theirs))
            wins = not apart or (is_timed and (ours.time_us or 0) < sum(each.time_us or 0 for each in theirs))
            taken -= apart if wins else {n}
        return sorted(taken, key=lambda n: self.runs[n].first)


def _chains(composite: Composite) -> Iterator[tuple[_Run, tvm.IRModule]]:
    """No two have a part in common."""
    parts, lets, taken = composite.parts, {each.name for each in composite.intermediates}, -1
    for i, pair in enumerate(itertools.pairwise(parts)):
        if i == taken or not all(each.operand and len(each.mod.functions) == 1 for each in pair):
            continue
        (*inputs, layer), (*others, output) = map(_arrays_of_step, pair)
        is_private = layer in lets and layer in others and sum(layer in each.arrays for each in parts) == 2
        if is_private and output not in (*inputs, *others):
            steps = [step_modules(each.mod)[0] for each in pair]
            hidden = workload_of(steps[1]).product.dense_operands[others.index(layer)].name
            if others.count(layer) == 1 and (mod := chain_module(steps, hidden)):
                taken = i + 1
                yield _Run(i, 2, [*inputs, *(each for each in others if each != layer), output]), mod


def _arrays_of_step(part: Part) -> list[str]:
    """The composite's array for each parameter of the part's only step."""
    program = workload_of(part.mod).product
    names = dict(zip((name for name, _ in program.params), part.arrays, strict=True))
    return [names[each] for each in cut(program)[1][0].arrays]
