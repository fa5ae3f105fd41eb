"""A sparse program as the jobs that tune its steps, each as a function of its own."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm.target import Target

from ..codegen.compiler import generate
from ..codegen.host import Program
from ..runtime.binary import Binary
from ..runtime.device import planning_for
from ..runtime.kernel import Kernel
from ..runtime.target import gpu_architecture, gpu_of
from ..sparse.composite import Composite
from ..sparse.composite_kernel import CompositeKernel
from ..sparse.linking import link, link_parts
from ..sparse.logical import is_program, step_modules, workload_of
from ..sparse.lowering import lower_plan
from ..sparse.notation import program as notation
from ..sparse.notation.steps import Step, cut
from ..sparse.program_kernel import ProgramKernel
from .jobs import Job
from .result import Combined, Partition, Result
from .settings import Settings
from .units import Unit, tune_all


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
        tasks = dict(zip(self.names(), results, strict=True))
        whole = Combined.of(tasks, target, lambda: self.kernel(results), [1] * len(tasks))
        return replace(
            whole, plan=Partition(tasks), _time_conversion=lambda: sum(x.conversion_us or 0 for x in results)
        )

    def program(self, results: Sequence[Result]) -> Program:
        raise NotImplementedError

    def kernel(self, results: Sequence[Result]) -> Kernel:
        raise NotImplementedError

    def _by_unit(self, results: Sequence[Result]) -> list[list[Result]]:
        waiting = iter(results)
        return [[next(waiting) for _ in unit.jobs] for unit in self.units]


class ProgramUnit(Linked):
    @staticmethod
    def of(
        mod: tvm.IRModule, target: Target, settings: Settings, space_of: Callable[[Any], Any] | None = None
    ) -> "ProgramUnit":
        """`space` and `rules` are for the sparse steps. `space_of` gives each product its own."""
        program, steps = cut(workload_of(mod).product)

        def settings_of(step: Step) -> Settings:
            if not step.product:
                return replace(settings, space=None, rules=None)
            return replace(settings, space=space_of(step.product)) if space_of else settings

        pairs = zip(steps, step_modules(mod), strict=True)
        units = [Unit.of(own, target, settings_of(step), _rows_of(program, step)) for step, own in pairs]
        texts = (textwrap.shorten(str(step.statement), 150, placeholder=" ...") for step in steps)
        return ProgramUnit(mod, units, [f"Step {i}. {text}" for i, text in enumerate(texts, 1)])

    def program(self, results: Sequence[Result]) -> Program:
        (program, steps), target = cut(workload_of(self.mod).product), self.jobs[0].target
        with planning_for(gpu_of(target)):
            lowered = [
                lower_plan(x.product, own[0].plan, gpu_architecture(target), is_step=True)
                if x.product
                else unit.program(own)
                for x, unit, own in zip(steps, self.units, self._by_unit(results), strict=True)
            ]
            return link(program, steps, lowered, target)

    def kernel(self, results: Sequence[Result]) -> ProgramKernel:
        return ProgramKernel(generate(self.program(results), self.jobs[0].target), workload_of(self.mod))


class CompositeUnit(Linked):
    @staticmethod
    def of(mod: tvm.IRModule, target: Target, settings: Settings) -> "CompositeUnit":
        units = [
            ProgramUnit.of(x.mod, target, settings)
            if is_program(x.mod)
            else Unit.of(x.mod, target, replace(settings, space=None, rules=None))
            for x in Composite.of_module(mod).parts
        ]
        return CompositeUnit(mod, units, [f"Part {i}" for i in range(1, len(units) + 1)])

    def kernel(self, results: Sequence[Result]) -> CompositeKernel:
        target, lowered, hidden = self.jobs[0].target, [], list[Any]()
        for unit, own in zip(self.units, self._by_unit(results), strict=True):
            lowered.append(program := unit.program(own))
            if is_program(unit.mod):
                packed = ProgramKernel(Binary(None, program.signature, ""), workload_of(unit.mod))
                lowered[-1], hidden = (
                    replace(program, signature=packed._binary.signature),
                    [*hidden, *packed._constants],
                )
        composite = Composite.of_module(self.mod)
        return CompositeKernel(generate(link_parts(composite, lowered, target), target), composite.operands, hidden)


def _rows_of(program: notation.Program, step: Step) -> tuple[int, ...]:
    """A dense step is tuned for the matrix's own size, and serves any."""
    names = {each for name in step.arrays for each in program.shapes[name] if isinstance(each, str)}
    return tuple(program.sizes[each] for each in names) if len(names) == 1 and names <= program.sizes.keys() else ()
