"""Parses index notation into a tree. The text is never evaluated."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from tvm_dsm.errors import ExpressionError

MAX_LENGTH = 500
MAX_DEPTH = 40
MAX_STATEMENTS = 32
FUNCTIONS = ("abs", "conj", "exp", "gelu", "leaky_relu", "log", "relu", "sigmoid", "silu", "softmax", "sqrt", "tanh")
REDUCTIONS = ("sum", "max", "min")
_INTERNAL = ("choose", "erf", "mix", "on", "weighted")
"""Only for the steps of a program, whose reductions also list their indices, as in `sum(x[k]; k)`."""
_LEAK = 0.01  # PyTorch's

_TOKEN = re.compile(r"(?P<number>(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)|(?P<name>[^\W\d]\w*)|(?P<sign>\S)")
_LET = re.compile(r"\s*let\s+(?=[^\W\d])")


@dataclass(frozen=True)
class Number:
    value: float


@dataclass(frozen=True)
class Access:
    name: str
    indices: tuple[str, ...]
    at: int = field(default=0, compare=False)
    bracket: int = field(default=0, compare=False)
    """Where the innermost bracket round it opens."""
    is_conjugate: bool = field(default=False, compare=False)
    """Only a complex program tells the two apart, until it is split into real parts."""


@dataclass(frozen=True)
class Apply:
    """`op` is a function, "neg", "max" or "min" of two, or one of + - * /. A product has any number of factors.

    `on(a, x)` is x, with the indices of `a` too, and only where `a` has an entry. `choose(c, x, y)` is x where c > 0.
    """

    op: str
    args: tuple["Node", ...]
    at: int = field(default=0, compare=False)


@dataclass(frozen=True)
class IndexReduction:
    """A softmax keeps its indices. `mix(weighted(s, v))` is the sum of v times the softmax of s."""

    op: str
    body: "Node"
    indices: tuple[str, ...] = ()
    """Empty as parsed; the analysis says what is reduced."""
    at: int = field(default=0, compare=False)
    empty: float = 0.0
    """The maximum or the minimum of a row with no entries."""


Node = Number | Access | Apply | IndexReduction


def children(node: Node) -> tuple[Node, ...]:
    return node.args if isinstance(node, Apply) else (node.body,) if isinstance(node, IndexReduction) else ()


def rebuilt(node: Node, parts: list[Node]) -> Node:
    if isinstance(node, Apply):
        return replace(node, args=tuple(parts))
    return replace(node, body=parts[0]) if isinstance(node, IndexReduction) else node


def walk(node: Node) -> Iterator[Node]:
    stack = [node]
    while stack:
        yield stack[-1]
        stack += reversed(children(stack.pop()))


def accesses(node: Node) -> list[Access]:
    return [each for each in walk(node) if isinstance(each, Access)]


def free_accesses(node: Node, bound: frozenset[str] = frozenset()) -> Iterator[tuple[Access, frozenset[str]]]:
    """Each with the indices that reductions round it have taken."""
    if isinstance(node, Access):
        yield node, bound
    own = node.indices if isinstance(node, IndexReduction) and node.op != "softmax" else ()
    for child in children(node):
        yield from free_accesses(child, bound.union(own))


def free_indices(node: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(i for access, bound in free_accesses(node) for i in access.indices if i not in bound))


def outermost(node: Node) -> Iterator[IndexReduction]:
    """The reductions that are in no other."""
    if isinstance(node, IndexReduction):
        yield node
    else:
        yield from (each for child in children(node) for each in outermost(child))


def mapped(node: Node, function: Callable[[Node], Node]) -> Node:
    """From the leaves up."""
    return function(rebuilt(node, [mapped(child, function) for child in children(node)]))


def spelled(node: Node) -> str:
    """It parses to the same tree."""
    if isinstance(node, Number):
        text = repr(abs(node.value)).replace("inf", "1e999")
        return f"(-{text})" if math.copysign(1, node.value) < 0 else text
    if isinstance(node, Access):
        return f"{node.name}[{','.join(node.indices)}]" if node.indices else node.name
    if isinstance(node, IndexReduction):
        empty = f", empty={node.empty}" * bool(node.empty)
        return f"{node.op}({spelled(node.body)}{empty}; {','.join(node.indices)})"
    args = [f"({spelled(x)})" if isinstance(x, Apply) and x.op in "+-*/" else spelled(x) for x in node.args]
    if node.op in "+-*/" or node.op == "neg":
        return f"(-{args[0]})" if node.op == "neg" else f" {node.op} ".join(args)
    return f"{node.op}({', '.join(map(spelled, node.args))})"


def mistake(text: str, at: int, message: str) -> ExpressionError:
    shown = re.sub(r"\s", " ", text)
    return ExpressionError(f"{message}\n    {shown}\n    {' ' * at}^")


def statements_in(text: str) -> list[tuple[str, bool]]:
    """The text of each, and whether it starts with `let`. A new line starts one unless an operator joins the two."""
    pieces, start, last, depth = list[str](), 0, None, 0
    for token in _TOKEN.finditer(text[: MAX_STATEMENTS * 2 * MAX_LENGTH] if isinstance(text, str) else ""):
        is_whole = last is not None and not depth and (last.lastgroup != "sign" or last[0] in ")]")
        if token[0] == ";" and not depth:
            pieces, start = [*pieces, text[start : token.start()]], token.end()
        elif last and is_whole and token.lastgroup == "name" and "\n" in text[last.end() : token.start()]:
            pieces, start = [*pieces, text[start : token.start()]], token.start()
        last, depth = token, depth + (token[0] in "([") - (token[0] in ")]")
    pieces = [each.strip() for each in (*pieces, text[start:]) if each.strip()] if pieces else [text]
    if not 1 <= len(pieces) <= MAX_STATEMENTS or any(not isinstance(x, str) or len(x) > MAX_LENGTH for x in pieces):
        raise ExpressionError(
            f"Give a string of up to {MAX_STATEMENTS} statements, each of at most {MAX_LENGTH} characters, such as "
            '"y[i] = A[i,k] * x[k]".'
        )
    return [(each[found.end() :], True) if (found := _LET.match(each)) else (each, False) for each in pieces]


def parse(text: str, *, is_ours: bool = False) -> tuple[Access, Node]:
    """The left and the right side of an assignment."""
    return _Parser(text, is_ours).assignment()


class _Parser:
    def __init__(self, text: str, is_ours: bool) -> None:
        self._text, self._depth, self._brackets, self._is_ours = text, 0, [0], is_ours
        self._tokens = [(match.lastgroup, match[0], match.start()) for match in _TOKEN.finditer(text)]
        self._tokens = [("end", "", len(text)), *reversed(self._tokens)]

    def assignment(self) -> tuple[Access, Node]:
        left = self._access(*self._name("the output's name"))
        self._expect("=")
        right = self._sum()
        if self._tokens[-1][0] != "end":
            raise self._unexpected("+, -, * or /")
        return left, right

    def _sum(self) -> Node:
        node = self._product()
        while sign := self._take("+", "-"):
            node = Apply(sign[0], (node, self._product()), sign[1])
        return node

    def _product(self) -> Node:
        node = self._factor()
        while sign := self._take("*", "/"):
            args: tuple[Node, ...] = (node, self._factor())
            if sign[0] == "*":
                args = tuple(
                    x for arg in args for x in (arg.args if isinstance(arg, Apply) and arg.op == "*" else [arg])
                )
            node = Apply(sign[0], args, sign[1])
        return node

    def _factor(self) -> Node:
        self._depth += 1
        if self._depth > MAX_DEPTH and not self._is_ours:
            raise mistake(self._text, self._tokens[-1][2], f"The expression nests more than {MAX_DEPTH} deep.")
        node = self._unnested_factor()
        self._depth -= 1
        return node

    def _unnested_factor(self) -> Node:
        if sign := self._take("-"):
            return Apply("neg", (self._factor(),), sign[1])
        if sign := self._take("("):
            self._brackets.append(sign[1])
            node = self._sum()
            self._brackets.pop()
            self._expect(")")
            return node
        if self._tokens[-1][0] == "number":
            return Number(float(self._tokens.pop()[1]))
        name, at = self._name("an operand, a number or a function")
        return self._call(name, at) if self._take("(") else self._access(name, at)

    def _call(self, name: str, at: int) -> Node:
        if name not in FUNCTIONS + REDUCTIONS + _INTERNAL * self._is_ours:
            raise mistake(self._text, at, f"Unknown function {name}. There are {', '.join(FUNCTIONS + REDUCTIONS)}.")
        args, indices, empty = [self._sum()], tuple[str, ...](), 0.0
        most = 3 if self._is_ours else 1 + (name in ("max", "min", "leaky_relu"))
        if name == "softmax" and not self._is_ours:
            self._expect(",")
            indices = self._indices()
        while len(args) < most and self._take(","):
            if name in ("max", "min") and [each[1] for each in self._tokens[-2:]] == ["=", "empty"]:
                empty = self._empty()
                break
            args.append(self._sum())
        if self._is_ours and self._take(";"):
            indices = self._indices()
        self._expect(")")
        if name == "conj":
            return mapped(
                args[0], lambda x: replace(x, is_conjugate=not x.is_conjugate) if isinstance(x, Access) else x
            )
        if indices or (name in REDUCTIONS and not args[1:]):
            return IndexReduction(name, args[0], indices, at, empty)
        return Apply(name, (*args, Number(_LEAK)) if name == "leaky_relu" and not args[1:] else tuple(args), at)

    def _empty(self) -> float:
        del self._tokens[-2:]
        sign = -1 if self._take("-") else 1
        if self._tokens[-1][0] != "number" and self._tokens[-1][1] != "inf":
            raise self._unexpected("a number or inf")
        return sign * float(self._tokens.pop()[1])

    def _access(self, name: str, at: int) -> Access:
        indices: tuple[str, ...] = ()
        if self._take("[") and not self._take("]"):
            indices = self._indices()
            self._expect("]")
        return Access(name, indices, at, self._brackets[-1])

    def _indices(self) -> tuple[str, ...]:
        first = self._name("an index")[0]
        return (first, *self._indices()) if self._take(",") else (first,)

    def _name(self, what: str) -> tuple[str, int]:
        if self._tokens[-1][0] != "name":
            raise self._unexpected(what)
        return self._tokens.pop()[1:]

    def _take(self, *signs: str) -> tuple[str, int] | None:
        return self._tokens.pop()[1:] if self._tokens[-1][1] in signs else None

    def _expect(self, sign: str) -> None:
        if not self._take(sign):
            raise self._unexpected(sign)

    def _unexpected(self, what: str) -> ExpressionError:
        _, token, at = self._tokens[-1]
        return mistake(self._text, at, f"Expected {what}, but found {token or 'the end'}.")
