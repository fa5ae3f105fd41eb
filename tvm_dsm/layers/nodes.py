"""A model's graph, in the few kinds of operation that a layer is made of."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from ..dataflow.expressions import dtype_of
from ..schedule.nest import Expr
from ..sparse.terms import IN_TIR

FLOATS = ("float16", "bfloat16", "float32", "float64")


def _gelu_tanh(x: Expr) -> Expr:
    half, one, scale, cubic = (tirx.const(c, dtype_of(x)) for c in (0.5, 1, (2 / math.pi) ** 0.5, 0.044715))
    return half * x * (one + tirx.tanh(scale * (x + cubic * x * x * x)))


def _power(x: Expr, exponent: Expr) -> Expr:
    is_small = isinstance(exponent, tirx.FloatImm) and exponent.value in (2, 3)
    return (x * x if exponent.value == 2 else x * x * x) if is_small else tirx.pow(x, exponent)


def _extreme(wins: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """A NaN survives, as it does in the frameworks."""
    return lambda a, b: tirx.Select(tirx.any(wins(a, b), tirx.NE(a, a)), a, b)


ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: IN_TIR[name] for name in ("+", "-", "*", "/", "neg", "abs", "exp", "log", "sqrt", "tanh", "relu", "gelu")},
    **{name: getattr(tirx, name) for name in ("erf", "sigmoid", "rsqrt")},
    "pow": _power,
    "silu": lambda x: x * tirx.sigmoid(x),
    "gelu_tanh": _gelu_tanh,
    "square": lambda x: x * x,
    "max": _extreme(tirx.GT),
    "min": _extreme(tirx.LT),
    ">": tirx.GT,
    "<": tirx.LT,
    "where": tirx.Select,
}


@dataclass(eq=False)
class Node:
    """`op` is a key of ELEMENTWISE, or one of these:

    - "linear" of an input and a matrix. `detail` says whether that is [in, out].
    - "view": the same elements in the same order, with the same last extent.
    - "slice": a run of the last axis, which starts at `detail`.
    - "cast", "number" (its value is `detail`), and "other".
    """

    op: str
    args: tuple["Node", ...]
    shape: tuple[Hashable, ...]
    """An extent that is not an int is known only at run time, and equal ones are equal."""
    dtype: str
    origin: Any = None
    """What holds its value in the framework's graph, if anything does."""
    detail: Any = None
    position: int = 0
    users: list["Node"] = field(default_factory=list, repr=False)

    @property
    def cols(self) -> Any:
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> int | None:
        extents = [extent for extent in self.shape[:-1] if isinstance(extent, int)]
        return math.prod(extents) if len(extents) == len(self.shape[:-1]) else None

    @property
    def source(self) -> "Node":
        """What it is a view of."""
        return self.args[0].source if self.op == "view" else self


class Nodes(list[Node]):
    """In the order of execution."""

    def add(
        self, op: str, args: Sequence[Node], shape: Sequence[Hashable], dtype: str, origin: Any, detail: Any = None
    ) -> Node:
        """An operation that is not of the form that its name promises becomes "other"."""
        node = Node(op, tuple(args), tuple(shape), dtype, origin, detail, len(self))
        if not _is_usable(node):
            node.op = "other"
        for arg in dict.fromkeys(node.args):
            arg.users.append(node)
        self.append(node)
        return node

    def number(self, value: float, dtype: str) -> Node:
        return self.add("number", (), (), dtype, None, float(value))


def _is_usable(node: Node) -> bool:
    if node.op in ("other", "number"):
        return True
    dtypes = [each.dtype for each in (node, *node.args)]
    if node.op in ("<", ">", "where"):
        if dtypes.pop(node.op == "where") != "bool":
            return False
    if not all(dtype in FLOATS for dtype in dtypes) or not isinstance(node.cols, int) or 0 in node.shape:
        return False
    if node.op == "linear":
        x, weights = node.args
        is_matrix = len(weights.shape) == 2 and all(isinstance(n, int) and n > 0 for n in weights.shape)
        return is_matrix and x.dtype == weights.dtype and len(x.shape) == len(node.shape)
    return node.op != "view" or (node.cols == node.args[0].cols and node.dtype == node.args[0].dtype)
