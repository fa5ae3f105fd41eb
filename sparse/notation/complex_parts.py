"""A complex program as a real one, in which each array is two: its real and its imaginary part."""

import functools
import itertools
import math
from dataclasses import replace

from tvm_dsm.errors import ExpressionError

from .parser import Access, Apply, IndexReduction, Node, Number, accesses, walk
from .product import is_over_entries
from .program import Program, Statement, differs_by_entry, product_of

REAL_TYPES = {"complex64": "float32", "complex128": "float64"}
PARTS = ("real", "imag")
_MOST_NODES = 2000

_Pair = tuple[Node, Node | None]
"""None is an imaginary part that is known to be zero."""


def planes(name: str) -> list[str]:
    return [f"{name}_{part}" for part in PARTS]


def in_real_parts(old: Program) -> Program:
    """The sparse operand must only give the pattern."""
    new = Program(f"{old.sparse_name}_pattern", REAL_TYPES[old.dtype], old.entry_order, old.sparse_shape)
    new.shapes = {own: shape for name, shape in old.shapes.items() for own in planes(name)}
    new.shapes[new.sparse_name] = old.shapes[old.sparse_name]
    new.entry_axes = {own: at for name, at in old.entry_axes.items() for own in planes(name)}
    new.params = [(own, role) for name, role in old.params for own in planes(name)]
    for statement in old.statements:
        _Splitter(new, old.sparse_name, statement).add()
    return new


class _Splitter:
    def __init__(self, program: Program, sparse_name: str, statement: Statement) -> None:
        self._program, self._statement = program, statement
        uses = [each for each in accesses(statement.value) if each.name == sparse_name]
        self._pattern = Access(program.sparse_name, uses[0].indices) if uses else None

    def add(self) -> None:
        program, output = self._program, self._statement.output
        real, imag = self._pair(self._statement.value)
        pattern = program.pattern_of(real)
        values = [real, imag or (Apply("on", (pattern, Number(0.0))) if pattern else Number(0.0))]
        outputs = [replace(output, name=name) for name in planes(output.name)]
        if outputs[0].name in (each.name for each in accesses(values[1])):  # which needs its old values
            waiting = replace(output, name=program.like("new", outputs[1].name))
            program.statements.append(Statement(waiting, values[1]))
            values[1] = program.read(waiting)
        program.statements += map(Statement, outputs, values)

    def _pair(self, node: Node) -> _Pair:
        if isinstance(node, Number):
            return Number(node.value.real), Number(node.value.imag) if node.value.imag else None
        if isinstance(node, Access):
            real, imag = (Access(name, node.indices) for name in planes(node.name))
            return real, _applied("neg", imag) if node.is_conjugate else imag
        if isinstance(node, IndexReduction):
            return self._reduced(node)
        if node.op == "on":
            assert self._pattern
            inner = self._pair(node.args[1])
            return _applied("on", self._pattern, inner[0]), inner[1] and _applied("on", self._pattern, inner[1])
        pairs = [self._pair(each) for each in node.args]
        if not any(imag for _, imag in pairs):
            return replace(node, args=tuple(real for real, _ in pairs)), None
        if node.op == "neg":
            return _plus("-", (Number(0.0), None), pairs[0])
        if node.op == "abs":
            return _modulus(pairs[0][0], pairs[0][1] or Number(0.0)), None
        if node.op not in "+-*/":
            raise _only_real(node.op)
        return functools.reduce({"*": _times, "/": _over}.get(node.op) or functools.partial(_plus, node.op), pairs)

    def _reduced(self, node: IndexReduction) -> _Pair:
        """A sum is an intermediate, as a product would hold it twice, unless it is one for each entry."""
        real, imag = self._pair(node.body)
        if (imag and node.op != "sum") or node.op == "softmax":
            raise _only_real(node.op)
        first, pattern = replace(node, body=real), self._pattern
        stays = pattern and differs_by_entry(first, pattern) and not is_over_entries(first, pattern.name)
        placed = (lambda x: x) if stays else functools.partial(self._program.let, "sum")
        return placed(first), imag and placed(replace(node, body=imag))


def _only_real(name: str) -> ExpressionError:
    return ExpressionError(f"{name} takes no complex numbers. They have + - * /, sum, conj and abs.")


def _applied(op: str, *args: Node) -> Node:
    node = product_of(args) if op == "*" else Apply(op, args)
    if next(itertools.islice(walk(node), _MOST_NODES, None), None):
        raise ExpressionError("The statement has too many complex products. Name a part of it with let.")
    return node


def _plus(op: str, left: _Pair, right: _Pair) -> _Pair:
    imag = right[1] if op == "+" or not right[1] else _applied("neg", right[1])
    return _applied(op, left[0], right[0]), _applied(op, left[1], right[1]) if left[1] and right[1] else left[1] or imag


def _times(left: _Pair, right: _Pair) -> _Pair:
    (a, b), (c, d) = left, right
    plain = _applied("*", a, c), b and _applied("*", b, c)
    if not d:
        return plain
    real = _applied("-", plain[0], _applied("*", b, d)) if b else plain[0]
    return real, _applied("+", plain[1], _applied("*", a, d)) if plain[1] else _applied("*", a, d)


def _over(left: _Pair, right: _Pair) -> _Pair:
    """The divisor is scaled first, so that its square neither overflows nor vanishes."""
    divisor, d = right
    if d:
        _, u, v = _scaled(divisor, d)
        left, divisor = (
            _times(left, (u, _applied("neg", v))),
            _applied("+", product_of([divisor, u]), product_of([d, v])),
        )
    return _applied("/", left[0], divisor), left[1] and _applied("/", left[1], divisor)


def _modulus(a: Node, b: Node) -> Node:
    size, u, v = _scaled(a, b)
    usual = product_of([size, _applied("sqrt", _applied("+", product_of([u, u]), product_of([v, v])))])
    return _applied("choose", size, _applied("choose", _applied("-", Number(math.inf), size), usual, size), size)


def _scaled(a: Node, b: Node) -> tuple[Node, Node, Node]:
    size = _applied("max", _applied("abs", a), _applied("abs", b))
    return size, _applied("/", a, size), _applied("/", b, size)
