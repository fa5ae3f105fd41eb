"""A sparse program as the jobs that tune its steps, each as a function of its own."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import tvm
import tvm_ffi
from tvm.target import Target

from ..codegen.compiler import generate
from ..codegen.host import Program
from ..errors import OptionError
from ..ir.loops import entry
from ..runtime.device import planning_for
from ..runtime.kernel import Kernel
from ..runtime.target import gpu_architecture, gpu_of
from ..space.pins import as_options
from ..sparse.formats.plan import can_project
from ..sparse.linking import has_own_kernel, link
from ..sparse.logical import is_sparse_function, module_of, step_modules, workload_of
from ..sparse.notation import program as notation
from ..sparse.notation.steps import Step, cut
from ..sparse.program_kernel import ProgramKernel
from .jobs import Job
from .result import Combined, Partition, Result
from .settings import Settings
from .units import Unit, tune_all

_Item = TypeVar("_Item")
_PLACEMENTS = {"global": None, "shared": can_project}  # of a layer's aggregated rows
_NO_LAYER = 'space: a program\'s placement is "global", or on a GPU "shared" if it has a layer that fits there.'
_IN_A_RUN = "work on vectors, in one launch with its neighbours as far as its sums allow"
MINOR_SHARE = 0.4


@dataclass(frozen=True, eq=False)
class Linked:
    """Units that run in turn, as one function."""

    mod: tvm.IRModule
    units: Sequence["Unit | Linked"]
    titles: Sequence[str]

    @property
    def jobs(self) -> list[Job]:
        return [job for unit in self.units for job in unit.jobs]

    def names(self) -> list[str]:
        return [
            title + f". {name}" * bool(unit.jobs[1:] or isinstance(unit, Linked))
            for title, unit in zip(self.titles, self.units, strict=True)
            for name in unit.names()
        ]

    def weights(self) -> list[float]:
        return [weight for unit in self.units for weight in unit.weights()]

    def tune(self, settings: Settings) -> Result:
        results, target = tune_all(self.jobs, self.weights(), settings), self.jobs[0].target
        tasks = self.shown(results)
        whole = Combined.of(tasks, target, lambda: self.kernel(results), [1] * len(tasks))
        return replace(
            whole,
            plan=Partition(tasks),
            trials=sum(each.trials for each in results),
            _time_conversion=lambda: sum(x.conversion_us or 0 for x in tasks.values()),
        )

    def shown(self, results: Sequence[Result]) -> dict[str, Result]:
        """Those that the kernel is made from, by their descriptions."""
        return dict(zip(self.names(), results, strict=True))

    def program(self, results: Sequence[Result]) -> Program:
        raise NotImplementedError

    def kernel(self, results: Sequence[Result]) -> Kernel:
        raise NotImplementedError

    def _by_unit(self, of_jobs: Sequence[_Item]) -> list[list[_Item]]:
        waiting = iter(of_jobs)
        return [[next(waiting) for _ in unit.jobs] for unit in self.units]


@dataclass(frozen=True, eq=False)
class _Cut:
    """One way to cut a program."""

    program: notation.Program
    steps: Sequence[Step]
    units: Sequence[int]
    """The number of each step's."""


@dataclass(frozen=True, eq=False)
class ProgramUnit(Linked):
    """Where a graph layer can keep its aggregated rows on chip, that is tuned too, and the faster way is taken."""

    cuts: Sequence[_Cut]

    @staticmethod
    def of(
        mod: tvm.IRModule, target: Target, settings: Settings, space_of: Callable[[Any], Any] | None = None
    ) -> "ProgramUnit":
        """`space` and `rules` are for the sparse steps. `space_of` gives each product its own."""
        workload, architecture, pins = workload_of(mod), gpu_architecture(target), dict(settings.space or {})
        places = as_options(pins.pop("placement", tuple(_PLACEMENTS)))
        units, titles, cuts = list[Unit](), list[str](), list[_Cut]()

        def unit_of(program: notation.Program, step: Step, own: tvm.IRModule) -> Unit:
            space = (space_of(step.product) if space_of else pins or None) if step.product else None
            rules = settings.rules if step.product else None
            return Unit.of(own, target, replace(settings, space=space, rules=rules), _rows_of(program, step))

        for on_chip in (each for name, each in _PLACEMENTS.items() if name in places):
            program, steps = cut(workload.product, on_chip)
            if on_chip and (
                architecture in (None, "sm_75") or not any(x.product and x.product.projection for x in steps)
            ):
                continue
            modules, others = step_modules(module_of(workload, on_chip) if on_chip else mod), list(units)
            try:
                own = [_taken(others, x) or unit_of(program, step, x) for step, x in zip(steps, modules, strict=True)]
            except OptionError:
                if cuts:  # the decisions in `space` suit only the other way
                    continue
                raise
            titles += [_title(step) for step, unit in zip(steps, own, strict=True) if unit not in units]
            units += [unit for unit in own if unit not in units]
            cuts.append(_Cut(program, steps, list(map(units.index, own))))
        if not cuts:
            raise OptionError(_NO_LAYER)
        return ProgramUnit(mod, units, titles, cuts)

    def weights(self) -> list[float]:
        """The cost model knows a matrix product's plans better than a new pattern's. A second way seldom wins."""
        is_major = (is_sparse_function(entry(x.mod)) and n in self.cuts[0].units for n, x in enumerate(self.units))
        shares = (1 if each else MINOR_SHARE for each in is_major)
        return [share * weight for share, unit in zip(shares, self.units, strict=True) for weight in unit.weights()]

    def shown(self, results: Sequence[Result]) -> dict[str, Result]:
        way, by_unit, tasks = self._best(results), self._by_unit(results), {}
        for i, (step, statement, n) in enumerate(zip(way.steps, way.program.statements, way.units, strict=True), 1):
            for name, each in zip(self.units[n].names(), by_unit[n], strict=True):
                is_own = has_own_kernel(way.program, statement, gpu_architecture(each.target))
                shown = each if is_own else replace(each, plan=_IN_A_RUN, fallback_reason=None)
                tasks[f"Step {i}. {_title(step)}" + f". {name}" * bool(by_unit[n][1:])] = shown
        return tasks

    def program(self, results: Sequence[Result]) -> Program:
        way, by_unit, target = self._best(results), self._by_unit(results), self.jobs[0].target
        with planning_for(gpu_of(target)):
            lowered = {
                step: by_unit[n][0].plan if step.product else self.units[n].program(by_unit[n])
                for step, statement, n in zip(way.steps, way.program.statements, way.units, strict=True)
                if has_own_kernel(way.program, statement, gpu_architecture(target))
            }
            whole = way.program.copy()  # to which linking adds arrays
            whole.statements = way.program.statements
            return link(whole, way.steps, lowered, target)

    def _best(self, results: Sequence[Result]) -> _Cut:
        """A stock kernel has no time, and counts as slow. Otherwise a way with no trial yields to one with some."""
        by_unit, common = self._by_unit(results), set.intersection(*(set(way.units) for way in self.cuts))

        def rank(way: _Cut) -> tuple[bool, bool, float]:
            own = [each for n in way.units if n not in common for each in by_unit[n]]
            time_us = sum(each.time_us or math.inf for each in own)
            return time_us == math.inf, not any(each.measured for each in own), time_us

        return min(self.cuts[::-1], key=rank)

    def kernel(self, results: Sequence[Result]) -> ProgramKernel:
        return ProgramKernel(generate(self.program(results), self.jobs[0].target), workload_of(self.mod))


def _title(step: Step) -> str:
    return textwrap.shorten(str(step.statement), 150, placeholder=" ...")


def _taken(units: list[Unit], mod: tvm.IRModule) -> Unit | None:
    """Removes the one that has this function, if any."""
    same = (i for i, unit in enumerate(units) if tvm_ffi.structural_equal(entry(unit.mod), entry(mod)))
    return next((units.pop(i) for i in same), None)


def _rows_of(program: notation.Program, step: Step) -> tuple[int, ...]:
    """A dense step is tuned for the matrix's own size, and serves any."""
    names = {each for name in step.arrays for each in program.shapes[name] if isinstance(each, str)}
    return tuple(program.sizes[each] for each in names) if len(names) == 1 and names <= program.sizes.keys() else ()
