"""Gathers a program's work on vectors and scalars, such as a solver's, into as few launches as its sums allow.

A sum ends with a part for each CTA, or each thread of a CPU. The next launch adds those up for itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tvm_dsm.runtime.signature import Shape

from .parser import Access, IndexReduction, Node, accesses, free_indices, mapped, walk
from .program import Program, Statement
from .steps import Step

# Room for a count and for a part from each CTA: for each row of a sparse product, and for a launch of our own.
_FOR_A_ROW, _FOR_A_LAUNCH = 3, 1024


@dataclass(eq=False)
class VectorRun:
    """One launch: its totals, its scalars, and then a loop with its updates and terms."""

    extent: int | str | None = None
    totals: list[str] = field(default_factory=list)
    """The arrays of parts that it adds up. Each is then read as a scalar."""
    scalars: list[Statement] = field(default_factory=list)
    updates: list[Statement] = field(default_factory=list)
    """In order. One whose output has no index gives the terms of a sum, and names the array for its parts."""

    @property
    def statements(self) -> list[Statement]:
        return [*self.scalars, *self.updates]

    @property
    def sums(self) -> list[Statement]:
        return [each for each in self.updates if not each.output.indices]

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(x.name for each in self.statements for x in accesses(each.value)))

    @property
    def arrays(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.reads, *(each.output.name for each in self.statements)]))

    @property
    def writes_what_it_reads(self) -> bool:
        """A scalar, which one CTA would change while another still needs it."""
        written = set[str]()
        needed = {x.name for each in self.scalars for x in _first_reads(each, written)}
        return not needed.isdisjoint(written)

    def takes(self, statement: Statement, extent: int | str | None) -> bool:
        if not {each.output.name for each in self.sums}.isdisjoint(x.name for x in accesses(statement.value)):
            return False
        if extent is not None:
            return self.extent in (None, extent) and not self.writes_what_it_reads
        return not (
            self.updates and statement.output.name in {*self.reads, *(x.name for x in accesses(statement.value))}
        )


def _first_reads(statement: Statement, written: set[str]) -> Iterator[Access]:
    yield from (each for each in accesses(statement.value) if each.name not in written)
    written.add(statement.output.name)


def is_on_vectors(program: Program, statement: Statement) -> bool:
    """Whether it has only scalars, elementwise work on dense vectors, and plain sums of that."""
    uses = [statement.output, *accesses(statement.value)]
    if any(each.indices[1:] or each.name in (program.sparse_name, *program.entry_axes) for each in uses):
        return False
    sums = [each for each in walk(statement.value) if isinstance(each, IndexReduction)]
    is_plain = (x.op == "sum" and not (x.indices[1:] or free_indices(x)) and _has_no_sum(x.body) for x in sums)
    return all(is_plain) and set(free_indices(statement.value)) <= set(statement.output.indices)


def _has_no_sum(node: Node) -> bool:
    return not any(isinstance(each, IndexReduction) for each in walk(node))


def with_vector_runs(program: Program, steps: Sequence[Step], cores: int | None) -> list[Step | VectorRun]:
    """It declares the arrays of parts in the program, whose statements the steps have in order. A CPU has `cores`."""
    launches, parts = list[Step | VectorRun](), list[str]()

    def add(statement: Statement, extent: int | str | None) -> None:
        if not (launches and isinstance(run := launches[-1], VectorRun) and run.takes(statement, extent)):
            launches.append(run := VectorRun())
        run.totals += {x.name: 0 for x in accesses(statement.value) if x.name in parts and x.name not in run.totals}
        run.extent = run.extent if extent is None else extent
        (run.scalars if extent is None else run.updates).append(statement)

    def apart(node: Node) -> Node:
        if not isinstance(node, IndexReduction):
            return node
        extent = program.extents(node.body)[node.indices[0]]
        parts.append(name := program.fresh("parts"))
        on_gpu: Shape = (extent, _FOR_A_ROW) if extent in program.sizes else (_FOR_A_LAUNCH,)
        program.shapes[name] = (1 + cores,) if cores else on_gpu
        program.exact.append(name)
        add(Statement(Access(name, ()), node.body), extent)
        return Access(name, ())

    for step, statement in zip(steps, program.statements, strict=True):
        if step.product or not is_on_vectors(program, statement):
            launches.append(step)
        else:
            extent = next(iter(program.shapes[statement.output.name]), None)
            add(replace(statement, value=mapped(statement.value, apart)), extent)
    return launches
