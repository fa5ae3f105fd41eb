"""Parses index notation into a tree. The text is never evaluated."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tvm_dsm.errors import ExpressionError

MAX_LENGTH = 500
MAX_DEPTH = 40
FUNCTIONS = ("abs", "exp", "gelu", "log", "relu", "sigmoid", "silu", "sqrt", "tanh")
REDUCTIONS = ("sum", "max", "min")

_TOKEN = re.compile(r"(?P<number>(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)|(?P<name>[^\W\d]\w*)|(?P<sign>\S)")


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


@dataclass(frozen=True)
class Apply:
    """`op` is a function, "neg", "max" or "min" of two, or one of + - * /. A product has any number of factors."""

    op: str
    args: tuple["Node", ...]
    at: int = field(default=0, compare=False)


@dataclass(frozen=True)
class IndexReduction:
    op: str
    body: "Node"
    indices: tuple[str, ...] = ()
    """Empty as parsed; the analysis says what is reduced."""
    at: int = field(default=0, compare=False)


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


def mistake(text: str, at: int, message: str) -> ExpressionError:
    shown = re.sub(r"\s", " ", text)
    return ExpressionError(f"{message}\n    {shown}\n    {' ' * at}^")


def parse(text: str) -> tuple[Access, Node]:
    """The left and the right side of an assignment."""
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise ExpressionError(f'Give a string of at most {MAX_LENGTH} characters, such as "y[i] = A[i,k] * x[k]".')
    return _Parser(text).assignment()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._depth, self._brackets = text, 0, [0]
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
        if self._depth > MAX_DEPTH:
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
        if name not in FUNCTIONS + REDUCTIONS:
            raise mistake(self._text, at, f"Unknown function {name}. There are {', '.join(FUNCTIONS + REDUCTIONS)}.")
        args = [self._sum()]
        if name in ("max", "min") and self._take(","):
            args.append(self._sum())
        self._expect(")")
        return (
            IndexReduction(name, args[0], at=at)
            if name in REDUCTIONS and len(args) == 1
            else Apply(name, tuple(args), at)
        )

    def _access(self, name: str, at: int) -> Access:
        indices: list[str] = []
        if self._take("[") and not self._take("]"):
            indices.append(self._name("an index")[0])
            while self._take(","):
                indices.append(self._name("an index")[0])
            self._expect("]")
        return Access(name, tuple(indices), at, self._brackets[-1])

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
