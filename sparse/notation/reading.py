"""Reads a user's statements as a program, and refuses what could mean two things."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tvm_dsm.errors import ExpressionError

from .parser import (
    Access,
    Apply,
    IndexReduction,
    Node,
    Number,
    accesses,
    free_indices,
    mapped,
    mistake,
    parse,
    statements_in,
    walk,
)
from .product import ENTRIES, MAX_EXTENT, EntryOrder, Operand, extents_of, is_over_entries, whole_shape, with_scalars
from .program import Program, Statement
from .sums import ImplicitSums, refuse_crossing, vanishes


def read_program(
    text: str,
    operands: Mapping[str, Operand],
    sparse_name: str,
    entries: int,
    dtype: str,
    entry_order: EntryOrder,
    *,
    needs_matrix: bool = True,
) -> Program:
    """An operand with too few axes for its indices has one over the `entries`."""
    shape = operands[sparse_name]
    reader = _Reader(Program(sparse_name, dtype, entry_order, shape), operands, entries)  # type: ignore[arg-type]
    for piece, is_let in statements_in(text):
        reader.add(piece, is_let)
    return reader.finish(text, set() if needs_matrix else {sparse_name})


class _Reader:
    def __init__(self, program: Program, operands: Mapping[str, Operand], entries: int) -> None:
        self._program, self._operands, self._entries = program, operands, entries
        self._roles: dict[str, str] = {}
        self._lets, self._used = set[str](), set[str]()
        program.shapes = {name: each if isinstance(each, tuple) else () for name, each in operands.items()}
        for name, shape in program.shapes.items():
            for extent in (each for each in shape if name != program.sparse_name and isinstance(each, str)):
                if not re.fullmatch(rf"(?!({ENTRIES}|axis\d+)$)[A-Za-z]\w*", extent, re.ASCII):
                    raise ExpressionError(f"{name} has the extent {extent!r}. Name one that varies with a plain word.")

    def add(self, text: str, is_let: bool) -> None:
        program, (output, value), self._text = self._program, parse(text), text
        for access in sorted(accesses(value), key=lambda each: each.at):
            self._note_use(access)
        value = mapped(value, lambda node: program.read(node) if isinstance(node, Access) else node)
        extents = extents_of(text, accesses(value), program.shapes)
        if missing := [index for index in output.indices if index not in extents]:
            raise mistake(text, output.at, f"Index {missing[0]} is on the left only, so nothing gives its extent.")
        self._sparse = self._pattern(output, value)
        for index, extent in extents.items():
            if isinstance(extent, int) and not (0 if index in self._sparse.indices else 1) <= extent <= MAX_EXTENT:
                raise ExpressionError(f"Index {index} runs over {extent}, and must run over 1 to 2**31 - 1.")
        self._whole, self._output = with_scalars(value, self._operands), output
        value = self._explicit(output, mapped(self._whole, self._with_softmax_apart))
        self._declare(output, value, tuple(extents[index] for index in output.indices), is_let)
        is_softmax = isinstance(self._whole, IndexReduction) and self._whole.op == "softmax"
        is_alone = is_softmax and not any(isinstance(each, IndexReduction) for each in walk(value))
        program.statements.append(Statement(output, program.statements.pop().value if is_alone else value))

    def finish(self, text: str, spare: set[str]) -> Program:
        program = self._program
        used = {each.name for statement in program.statements for each in accesses(statement.value)} | self._used
        if unused := sorted((self._operands.keys() | self._lets) - used - spare - self._roles.keys()):
            raise ExpressionError(f"{', '.join(unused)} is given, but no right side of {text!r} uses it.")
        program.params = sorted(self._roles.items(), key=lambda pair: pair[1] != "input")
        program.name_sparse_axes()
        return program

    def _note_use(self, access: Access) -> None:
        program, name = self._program, access.name
        shape, order = self._operands.get(name), len(program.sparse_shape)
        if name not in self._used and isinstance(shape, tuple) and name != program.sparse_name:
            self._roles.setdefault(name, "input")
            if len(access.indices) - len(shape) == order - 1 > 0 and self._entries in shape:
                at = self._entry_axis(access, shape)
                program.shapes[name] = whole_shape((*shape[:at], ENTRIES, *shape[at + 1 :]), program.sparse_shape)
                program.entry_axes[name] = at
        self._used.add(name)

    def _entry_axis(self, access: Access, shape: tuple[int | str, ...]) -> int:
        """Where several extents are the number of entries, the sparse operand's own indices decide."""
        found = [i for i, extent in enumerate(shape) if extent == self._entries]
        uses = [each.indices for each in accesses(parse(self._text)[1]) if each.name == self._program.sparse_name]
        found = [i for i in found if uses and access.indices[i : i + len(uses[0])] == uses[0]] or found
        if found[1:]:
            raise mistake(self._text, access.at, f"Several axes of {access.name} could be the one over the entries.")
        return found[0]

    def _pattern(self, output: Access, value: Node) -> Access:
        """With no indices for a dense statement."""
        name = self._program.sparse_name
        uses = [access for access in accesses(value) if access.name == name]
        for access in (output, *uses):
            if len(set(access.indices)) < len(access.indices):
                raise mistake(
                    self._text, access.at, f"{access.name} repeats an index, which only a dense operand may do."
                )
            if access is not output and access != uses[0]:
                raise mistake(self._text, access.at, f"Each use of the pattern of {name} needs the same indices.")
        return uses[0] if uses else Access(name, ())

    def _with_softmax_apart(self, node: Node) -> Node:
        if not (isinstance(node, IndexReduction) and node.op == "softmax"):
            return node
        program, stored = self._program, self._sparse.indices
        if not set(node.indices) <= set(stored):
            raise mistake(
                self._text, node.at, f"softmax runs over a row's entries, so name an index of {program.sparse_name}."
            )
        inside = {each.at for each in accesses(node)}
        outside = {i for each in (self._output, *accesses(self._whole)) if each.at not in inside for i in each.indices}
        kept = Access("", (*stored, *(i for i in free_indices(node.body) if i in outside and i not in stored)))
        scores = program.let("scores", self._explicit(kept, Apply("on", (self._sparse, node.body))))
        weights = program.let("weights", replace(node, body=scores))
        return mapped(weights, lambda each: replace(each, at=node.at) if isinstance(each, Access) else each)

    def _explicit(self, output: Access, value: Node) -> Node:
        value, sum_dtype = ImplicitSums(self._text, output, self._sparse, value).placed(), self._sum_dtype
        for node in walk(value):
            if isinstance(node, Number) and abs(node.value) > float(np.finfo(sum_dtype).max):
                raise ExpressionError(f"The number {node.value} in {self._text!r} is too large for {sum_dtype}.")
            if isinstance(node, IndexReduction) and not node.at and is_over_entries(node, self._sparse.name):
                refuse_crossing(self._text, node, self._sparse)
        return value

    @property
    def _sum_dtype(self) -> str:
        return "float64" if self._program.dtype in ("float64", "complex128") else "float32"

    def _declare(self, output: Access, value: Node, shape: tuple[int | str, ...], is_let: bool) -> None:
        program, name, text, at = self._program, output.name, self._text, None
        if sparse := program.pattern_of(value):
            at = output.indices.index(sparse.indices[0])
            if output.indices[at : at + len(sparse.indices)] != sparse.indices:
                wanted = ",".join(sparse.indices)
                raise mistake(text, output.at, f"{name} has the pattern of {sparse.name}, so index it by {wanted}.")
            if not vanishes(value, sparse):
                raise mistake(
                    text, sparse.at, f"{name} would be dense: it is not zero where {sparse.name} is. Multiply by it."
                )
        if name in program.shapes:
            if is_let or name not in self._roles:
                reason = (
                    "is never read, so give no shape for it"
                    if name in self._operands.keys() - self._used
                    else "is taken"
                )
                raise mistake(text, output.at, f"{name} {reason}. Only an operand or an output can be updated.")
            if (shape, at) != (program.shapes[name], program.entry_axes.get(name)):
                raise mistake(text, output.at, f"{name} is updated in place, and so must keep its shape.")
        program.shapes[name] = shape
        program.entry_axes |= {} if at is None else {name: at}
        if is_let:
            self._lets.add(name)
        elif self._roles.get(name, "input") == "input":
            self._roles[name] = "inout" if self._roles.pop(name, None) else "output"
