"""Reads statements with complex numbers or several sparse operands as a composite.

The entries that meet in a product of sparse operands are a pattern too: `C[i,j] = A[i,k] * B[k,j]` is
`C[e] = sum(on(T[e,p,q], A[p] * B[q]))`, where each index counts the entries of one matrix. So it is tuned as any other.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import tvm

from tvm_dsm.errors import ExpressionError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.runtime.signature import Param, Shape

from .composite import Composite, Operands, Part
from .formats.joins import Meetings, join, union
from .formats.pattern import Pattern
from .functions import joining_function, splitting_function
from .kernel import numbers_of
from .logical import module_of
from .notation.complex_parts import REAL_TYPES, in_real_parts, planes
from .notation.gradients import with_values_as_operand
from .notation.parser import Access, Apply, IndexReduction, Node, accesses, mistake, parse, statements_in
from .notation.product import EntryOrder, Operand, extents_of, with_scalars
from .notation.program import Program, Statement
from .notation.reading import read_program
from .notation.terms import Term, terms_of
from .workload import Workload

Entries = tuple[Pattern, np.ndarray]
_ONE_ENTRY = Pattern((1,), (np.zeros(1, np.int32),))


def has_joins(text: str, sparse: Sequence[str]) -> bool:
    """Whether it has more than one pattern."""
    uses = ({x.indices for x in accesses(parse(piece)[1]) if x.name in sparse} for piece, _ in statements_in(text))
    return len(sparse) > 1 or any(len(each) > 1 for each in uses)


def compose(
    text: str, dense: Mapping[str, Operand], sparse: Mapping[str, Entries], dtype: str, order: EntryOrder, rounds: bool
) -> Composite:
    composer, first = _Composer(text, dense, sparse, dtype), next(iter(sparse))
    if has_joins(text, list(sparse)):
        for piece, is_let in statements_in(text):
            composer.add_statement(piece, is_let)
    else:
        pattern = sparse[first][0] if order == "given" else sparse[first][0].canonical
        program = read_program(text, {**dense, first: pattern.shape}, first, pattern.nnz, dtype, order)
        order = "apart" if order == "given" and program.entry_axes else order
        program.entry_order = "apart" if order == "apart" else "csr"
        composer.add_program(program, pattern if order == "apart" else pattern.canonical)
    workloads = {
        name: Workload.of(Program(name, dtype, order, own.shape), own, values, may_round=rounds)
        for name, (own, values) in sparse.items()
    }
    if composer.shows_entries:
        workloads[first].require_order("an array over its entries")
    return composer.finish(workloads)


class _Composer:
    def __init__(self, text: str, dense: Mapping[str, Operand], sparse: Mapping[str, Entries], dtype: str) -> None:
        self._text, self._dense, self._dtype, self._given = text, dict(dense), dtype, [*dense, *sparse]
        self._patterns = {name: pattern.canonical for name, (pattern, _) in sparse.items()}
        self._bound, self._used, self._lets, self.shows_entries = set(sparse), set[str](), list[str](), False
        self._shapes: dict[str, Shape] = {}
        self._roles: dict[str, str] = {}
        self._parts: list[Part] = []
        own = next(mark for n in itertools.count(1) if (mark := "_" * n) not in text)
        self._names = (f"t{own}{n}" for n in itertools.count())

    def add_program(self, program: Program, pattern: Pattern) -> None:
        """Its sparse operand is one of ours."""
        for statement in program.statements:
            self._used.update(each.name for each in accesses(statement.value))
        self._used.update(self._given)
        self._roles, self.shows_entries = dict(program.params), program.shows_entries
        self._add_with_values(program, pattern)

    def add_statement(self, text: str, is_let: bool) -> None:
        output, value = parse(text)
        reads = sorted(accesses(value), key=lambda each: each.at)
        shapes = {name: x if isinstance(x, tuple) else () for name, x in self._dense.items()}
        extents = extents_of(text, reads, shapes | {name: each.shape for name, each in self._patterns.items()})
        if missing := [index for index in output.indices if index not in extents]:
            raise mistake(text, output.at, f"Index {missing[0]} is on the left only, so nothing gives its extent.")
        for name in (each.name for each in reads):
            self._used.add(name)
            if name in self._given and isinstance(self._dense.get(name), tuple):
                self._roles.setdefault(name, "input")
        name, shape = output.name, tuple(extents[index] for index in output.indices)
        if name in self._patterns or (name in self._dense and (is_let or name not in self._roles)):
            raise mistake(text, output.at, f"{name} is taken. Only a dense operand or output can be updated.")
        if len({(each.name, each.indices) for each in reads if each.name in self._patterns}) > 1:
            self._add_sum(output, terms_of(text, output, with_scalars(value, self._dense), self._patterns), extents)
        else:
            self._add_plain(text, output, reads)
        if name in self._dense and (name in self._patterns or self._dense[name] != shape):
            raise mistake(text, output.at, f"{name} is updated in place, and so must stay dense and keep its shape.")
        self._dense |= {} if name in self._patterns else {name: shape}
        if is_let:
            self._lets.append(name)
        elif self._roles.get(name, "input") == "input":
            self._roles[name] = "inout" if self._roles.pop(name, None) else "output"

    def finish(self, workloads: Mapping[str, Workload]) -> Composite:
        if unused := sorted({*self._given, *self._lets} - self._used):
            raise ExpressionError(f"{', '.join(unused)} is given, but no right side of {self._text!r} uses it.")
        results = [name for name in self._roles if name in self._patterns]
        if results[1:]:
            raise ExpressionError(f"Only one output may be sparse, and {' and '.join(results)} are.")
        real, roles = REAL_TYPES.get(self._dtype), sorted(self._roles.items(), key=lambda pair: pair[1] != "input")
        params = [Param(name, self._shapes[name], real or self._dtype, role) for name, role in roles]  # type: ignore[arg-type]
        shapes = {
            x: shape for name, shape in self._shapes.items() if name not in self._bound for x in self._arrays(name)
        }
        others = [
            Param(name, shape, real or self._dtype) for name, shape in shapes.items() if real or name not in self._roles
        ]
        operands = Operands(workloads, self._patterns[results[0]] if results else None)
        if not real:
            return Composite(operands, params, others, self._parts)
        wholes = [replace(each, name=f"{each.name}_pairs", shape=(*(each.shape or ()), 2)) for each in params]
        pairs = list(zip(params, (each.name for each in wholes), strict=True))
        split = [Part(_module(splitting_function(x)), [own, *planes(x.name)]) for x, own in pairs if x.role != "output"]
        joined = [Part(_module(joining_function(x)), [*planes(x.name), own]) for x, own in pairs if x.role != "input"]
        return Composite(operands, wholes, others, [*split, *self._parts, *joined])

    def _arrays(self, name: str) -> list[str]:
        return planes(name) if self._dtype in REAL_TYPES else [name]

    def _add_plain(self, text: str, output: Access, reads: Sequence[Access]) -> None:
        name = next((each.name for each in reads if each.name in self._patterns), None) or next(self._names)
        pattern = self._patterns.get(name, _ONE_ENTRY)
        operands = {x.name: self._dense[x.name] for x in reads if x.name != name} | {name: pattern.shape}
        program = read_program(text, operands, name, -1, self._dtype, "csr", needs_matrix=False)
        self._patterns |= {output.name: pattern} if output.name in program.entry_axes else {}
        if pattern is _ONE_ENTRY:
            self._add_part(program, pattern, {})
        elif name in self._bound and self._dtype not in REAL_TYPES:
            self._add_part(program, pattern, {}, name)
        else:
            self._add_with_values(program, pattern)

    def _add_with_values(self, program: Program, pattern: Pattern) -> None:
        whole = with_values_as_operand(program)
        self._add_part(whole, pattern, {whole.named("input")[-1]: program.sparse_name})

    def _add_sum(self, output: Access, terms: Sequence[Term], extents: Mapping[str, int | str]) -> None:
        """Each term of entries is a part, which adds to the sum so far."""
        sparse = [self._pairwise(each, output, extents) for each in terms if each.sparse]
        rest = [each.value() for each in terms if not each.sparse]
        sizes = {index: extent for index, extent in extents.items() if isinstance(extent, int)}
        found = [join([(self._patterns[x.name], x.indices) for x in each.sparse], sizes) for each in sparse]
        rows = [{index: x.coords[index] for index in output.indices if index in x.coords} for x in found]
        if output.indices[1:] and not rest and all(len(each) == len(output.indices) for each in rows):
            self._patterns[output.name], places = union(found, output.indices, sizes)
            output = replace(output, indices=(next(self._names),))
            rows = [{output.indices[0]: each} for each in places]
            extents = {**extents, output.indices[0]: self._patterns[output.name].nnz}
        so_far: list[Node] = []
        for i, (term, meetings, own) in enumerate(zip(sparse, found, rows, strict=True), 1 - len(sparse)):
            covered = {*own, *term.dense_indices, *(index for each in so_far for index in accesses(each)[0].indices)}
            target = Access(next(self._names), tuple(x for x in output.indices if x in covered)) if i else output
            self._add_term(target, term, meetings, own, so_far if i else so_far + rest, dict(extents))
            so_far = [target]

    def _pairwise(self, term: Term, output: Access, extents: Mapping[str, int | str]) -> Term:
        """Two factors that alone have a summed index are multiplied first, as their sum has fewer entries."""
        for left, right in reversed(list(itertools.combinations(range(len(term.sparse)), 2))):
            pair = Term((term.sparse[left], term.sparse[right]))
            others = replace(term, sparse=tuple(x for i, x in enumerate(term.sparse) if i not in (left, right)))
            kept = tuple(x for x in pair.stored if x in (*others.stored, *term.dense_indices, *output.indices))
            if others.sparse and 2 <= len(kept) < len(pair.stored) < sum(len(each.indices) for each in pair.sparse):
                self._add_sum(product := Access(next(self._names), kept), [pair], extents)
                return self._pairwise(others * Term((product,)), output, extents)
        return term

    def _add_term(
        self,
        output: Access,
        term: Term,
        meetings: Meetings,
        rows: Mapping[str, np.ndarray],
        addends: Sequence[Node],
        extents: dict[str, int | str],
    ) -> None:
        entries = [replace(each, indices=(next(self._names),)) for each in term.sparse]
        extents |= {x.indices[0]: self._patterns[x.name].nnz for x in entries}
        axes = {**rows, **{x.indices[0]: own for x, own in zip(entries, meetings.entries, strict=True)}}
        axes |= {index: meetings.coords[index] for index in term.dense_indices if index in meetings.coords}
        pattern = Pattern(tuple(int(extents[index]) for index in axes), tuple(axes.values()))
        if rows:  # they are in order but for this
            pattern = pattern.taken(np.argsort(pattern.coords[0], kind="stable"))
        mark = Access(next(self._names), tuple(axes))
        value: Node = IndexReduction("sum", Apply("on", (mark, term.value(*entries))), tuple(axes)[len(rows) :])
        for each in addends:
            value = Apply("+", (value, each))
        program = Program(mark.name, self._dtype, "csr", pattern.shape, statements=[Statement(output, value)])
        program.shapes = {x.name: tuple(extents[index] for index in x.indices) for x in (*accesses(value), output)}
        inputs = [name for name in program.shapes if name not in (mark.name, output.name)]
        is_update = output.name in (each.name for each in accesses(value))
        program.params = [*((name, "input") for name in inputs), (output.name, "inout" if is_update else "output")]
        program.name_sparse_axes()
        self._add_part(program, pattern.canonical, {})

    def _add_part(self, program: Program, pattern: Pattern, renamed: Mapping[str, str], operand: str = "") -> None:
        numbers, names = numbers_of(pattern), [renamed.get(name, name) for name, _ in program.params]
        for name, (own, _) in zip(names, program.params, strict=True):
            self._shapes[name] = tuple(numbers.get(str(each), each) for each in program.array_shape(own))
        program = in_real_parts(program) if self._dtype in REAL_TYPES else program
        mod = module_of(Workload(program, pattern, np.ones(pattern.nnz, numpy_dtype(program.dtype))))
        self._parts.append(Part(mod, [each for name in names for each in self._arrays(name)], operand))


def _module(func: tvm.tirx.PrimFunc) -> tvm.IRModule:
    return tvm.IRModule({"main": func})
