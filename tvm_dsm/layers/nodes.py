"""A model's graph, in the few kinds of operation that a layer is made of."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from ..ir.expressions import HALVES, dtype_of
from ..ir.loops import Expr
from ..sparse.notation.operations import IN_TIR
from .filters import Filter

FLOATS = ("float16", "bfloat16", "float32", "float64")


def _gelu_tanh(x: Expr) -> Expr:
    half, one, scale, cubic = (tirx.const(c, dtype_of(x)) for c in (0.5, 1, (2 / math.pi) ** 0.5, 0.044715))
    return half * x * (one + tirx.tanh(scale * (x + cubic * x * x * x)))


def _power(x: Expr, exponent: Expr) -> Expr:
    is_small = isinstance(exponent, tirx.FloatImm) and exponent.value in (2, 3)
    return (x * x if exponent.value == 2 else x * x * x) if is_small else tirx.pow(x, exponent)


def _extreme(wins: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """A NaN survives, as it does in the frameworks."""
    return lambda a, b: tirx.Select(tirx.any(wins(a, b), tirx.isnan(a)), a, b)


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

    - "linear" of an input and a matrix. `detail` says whether that is [in, out]. A convolution has a `filter`.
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
    image: tuple[int, ...] | None = None
    """The NCHW shape of `origin`, if the node stands for that value with its channels last."""
    filter: Filter | None = None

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
    """In the order of execution. A convolution's result is an image, and so is what elementwise work makes of one."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[Node, Node] = {}

    def add(
        self, op: str, args: Sequence[Node], shape: Sequence[Hashable], dtype: str, origin: Any, detail: Any = None
    ) -> Node:
        """An operation that is not of the form that its name promises becomes "other"."""
        keeps_image = op in (*ELEMENTWISE, "cast") and _is_fixed(shape, 4) and any(arg.image for arg in args)
        if op != "other":
            args = [self._seen_as(keeps_image, arg) for arg in args]
        node = Node(op, tuple(args), tuple(shape), dtype, origin, detail)
        return self._appended(_channels_last(node, node.shape) if keeps_image else node)

    def convolution(
        self, x: Node, weights: Node, shape: Sequence[Any], dtype: str, origin: Any, *steps: Any, nchw: bool = True
    ) -> Node:
        """`steps` are the stride, the dilation and the padding. Without `nchw`, all is NHWC and OHWI already."""
        if x.dtype not in HALVES or not all(_is_fixed(each, 4) for each in (x.shape, weights.shape, shape)):
            return self.add("other", (x, weights), shape, dtype, origin)
        x, weights = self._seen_as(nchw, x), self._seen_as(nchw, weights)
        rows, *terms = list[Any](weights.shape)
        matrix = Node("other", (weights,), (rows, math.prod(terms)), weights.dtype, weights.origin, image=weights.image)
        node = Node("linear", (x, self._appended(matrix)), tuple(shape), dtype, origin, False)
        node = _channels_last(node, node.shape) if nchw else node
        pairs: Any = [weights.shape[1:3], *(tuple(map(int, each))[:2] for each in steps), x.shape[1:3], node.shape[1:3]]
        node.filter = Filter(*pairs)
        return self._appended(node)

    def per_channel(self, uses: Sequence[Node], channels: Any, dtype: str, origin: Any) -> Node:
        """A vector, as an operand of an image."""
        return self._appended(_channels_last(Node("other", tuple(uses), (), dtype, origin), (1, channels, 1, 1)))

    def _seen_as(self, is_image: bool, node: Node) -> Node:
        if node.op == "number" or bool(node.image) == is_image:
            return node
        if node not in self._twins:
            twin = Node("other", (node,), node.image or (), node.dtype, node.origin)
            self._twins[node] = self._appended(_channels_last(twin, node.shape) if is_image else twin)
        return self._twins[node]

    def _appended(self, node: Node) -> Node:
        node.position = len(self)
        if not _is_usable(node):
            node.op = "other"
        for arg in dict.fromkeys(node.args):
            arg.users.append(node)
        self.append(node)
        return node

    def number(self, value: float, dtype: str) -> Node:
        return self.add("number", (), (), dtype, None, float(value))


def _is_fixed(shape: Sequence[Hashable], rank: int) -> bool:
    return len(shape) == rank and all(isinstance(extent, int) for extent in shape)


def _channels_last(node: Node, shape: Sequence[Any]) -> Node:
    batch, channels, *sides = node.image = (1,) * (4 - len(shape)) + tuple(shape)
    node.shape = (batch, *sides, channels)
    return node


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
        return is_matrix and isinstance(x.cols, int) and x.dtype == weights.dtype and len(x.shape) == len(node.shape)
    return node.op != "view" or (node.cols == node.args[0].cols and node.dtype == node.args[0].dtype)
