"""Groups a graph's nodes into layers. A layer never takes in a value that anything else uses."""

import functools
import heapq
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ..ir.expressions import HALVES, numpy_dtype
from ..ir.operands import SEAM_UNIT, TMA_ALIGNMENT
from .nodes import ELEMENTWISE, Node

_MAX_TERMS = 1000  # of a result, once every shared value is spelled out
_REPEATING = ("gelu", "gelu_tanh", "max", "min", "pow", "relu", "silu", "square")  # they use an operand again


@dataclass(frozen=True, eq=False)
class Tail:
    """One product, or the two of a gate, with the elementwise work after them."""

    linears: tuple[Node, ...]
    members: tuple[Node, ...]
    """In order, with the linears."""
    is_gated: bool

    @property
    def result(self) -> Node:
        return self.members[-1]

    @property
    def x(self) -> Node:
        return self.linears[0].args[0]

    @property
    def operands(self) -> list[Node]:
        """What it reads beside its input: the weights first."""
        rest = (arg for node in self.members if node.op != "linear" for arg in node.args if arg not in self.members)
        found = (*(linear.args[1] for linear in self.linears), *(arg for arg in rest if arg.op != "number"))
        return list(dict.fromkeys(found))


@dataclass(frozen=True, eq=False)
class Layer:
    tails: tuple[Tail, ...]
    is_stacked: bool = False
    """Whether the tails lie side by side on one input. Otherwise a second one takes the first one's result."""

    @property
    def results(self) -> list[Node]:
        return [tail.result for tail in (self.tails if self.is_stacked else self.tails[-1:])]

    @property
    def starts(self) -> list[int]:
        """The first column of each result, in the function's output."""
        return list(itertools.accumulate((result.cols for result in self.results[:-1]), initial=0))

    @property
    def linears(self) -> list[Node]:
        return [linear for tail in self.tails for linear in tail.linears]

    @property
    def inputs(self) -> list[Node]:
        return [self.tails[0].x, *(operand for tail in self.tails for operand in tail.operands)]

    def __str__(self) -> str:
        first = self.tails[0]
        if self.is_stacked:
            kind, widths = f"{len(self.tails)} linear layers", ["+".join(str(node.cols) for node in self.results)]
        else:
            kind = "gated " * first.is_gated + ("chain" if len(self.tails) == 2 else "linear layer")
            widths = [str(tail.result.cols) for tail in self.tails]
        if window := first.linears[0].filter:
            kind += " from a {}x{} convolution".format(*window.size)
        return f"{kind}, {first.x.rows or 'any'} rows of {' -> '.join([str(first.x.cols), *widths])}, {first.x.dtype}"


def find_layers(nodes: Sequence[Node], *, residuals: bool = True) -> list[Layer]:
    """Without `residuals`, a layer ends before any operand that has rows of its own."""
    siblings: dict[Hashable, list[Node]] = {}
    for node in nodes:
        if node.op == "linear" and node.users:
            siblings.setdefault(_input_of(node), []).append(node)
    taken: set[Node] = set()
    tail_of = functools.partial(_tail, taken=taken, residuals=residuals)
    layers = []
    for linear in sorted((node for group in siblings.values() for node in group), key=lambda node: node.position):
        if linear in taken:
            continue
        pairs = ((linear, other) for other in siblings[_input_of(linear)] if other is not linear)
        gated = (tail_of(pair, 2) for pair in pairs if pair[1] not in taken)
        if not (first := next(filter(None, gated), None) or tail_of((linear,), 2)):
            continue
        taken.update(first.members)
        (user, *others), second = first.result.users or [first.result], None
        if not others and _takes_rows(user) and user.args[0] is first.result is not user.args[1]:
            second = tail_of((user,), 1)
            taken.update(second.members if second else ())
        layers.append(Layer((first, second) if second else (first,)))
    return _stacked(layers)


def _input_of(linear: Node) -> Hashable:
    return _value_of(linear.args[0]), linear.filter


def _takes_rows(node: Node) -> bool:
    """Whether it is a product that needs one row of its input at a time, and so can be fused with that."""
    return node.op == "linear" and (node.filter is None or node.filter.is_pointwise)


def _value_of(node: Node) -> Hashable:
    """Equal for views and like casts of one value."""
    node = node.source
    return (node.dtype, _value_of(node.args[0])) if node.op == "cast" else node


def _tail(linears: tuple[Node, ...], most_sums: int, taken: set[Node], residuals: bool) -> Tail | None:
    """Follows the users in order, and ends at the last node that alone is used by the rest of the graph."""
    sums: dict[Node, set[tuple[Node, int]]] = {}
    waiting = [(node.position, node) for node in linears]
    seen, terms, best = set(linears), dict[Node, int](), None
    while waiting:
        _, node = heapq.heappop(waiting)
        inner = [arg for arg in node.args if arg in sums]
        if node in linears and not inner:
            own = {(node, 0)}
        elif node not in taken and _can_join(node, inner, residuals):
            shift = node.detail if node.op == "slice" else 0
            own = {(linear, start + shift) for arg in inner for linear, start in sums[arg]}
        else:
            break
        terms[node] = 1 + sum(terms[arg] for arg in inner) * (4 if node.op in _REPEATING else 1)
        if len(own) > most_sums or terms[node] > _MAX_TERMS:
            break
        sums[node] = own
        if not waiting and _covers(own, linears, node.cols) and _can_end(node):
            best = Tail(linears, tuple(sums), len(own) > 1)
        for user in set(node.users) - seen:
            seen.add(user)
            heapq.heappush(waiting, (user.position, user))
    return best


def _covers(sums: set[tuple[Node, int]], linears: tuple[Node, ...], cols: int) -> bool:
    """Whether these slices of the products use each of their columns once."""
    slices = {(each, start) for each in linears for start in range(0, each.cols, cols)}
    return sums == slices and all(each.cols % cols == 0 for each in linears)


def _can_join(node: Node, inner: list[Node], residuals: bool) -> bool:
    """A member keeps its rows and columns. Any other operand has all of the rows or one, and likewise columns."""
    if node.op in ("view", "slice", "cast"):
        return True

    def leading(each: Node) -> tuple[Hashable, ...]:
        return ((1,) * (len(node.shape) - len(each.shape)) + each.shape)[:-1]

    def fits(arg: Node) -> bool:
        if arg in inner:
            return leading(arg) == leading(node) and arg.cols == node.cols
        is_stored = (arg.origin is not None or arg.op == "number") and isinstance(arg.cols, int)
        return is_stored and (arg.rows == 1 or (residuals and leading(arg) == leading(node)))

    return node.op in ELEMENTWISE and all(map(fits, node.args))


def _can_end(node: Node) -> bool:
    """A widening cast is better left to its user."""
    source = node.source
    widens = source.op == "cast" and numpy_dtype(source.dtype).itemsize > numpy_dtype(source.args[0].dtype).itemsize
    return node.origin is not None and node.dtype != "bool" and not widens


def _stacked(layers: list[Layer]) -> list[Layer]:
    """Lone linear layers on one input become one layer, whose output holds their results side by side."""
    groups: dict[Hashable, list[Layer]] = {}
    for layer in layers:
        tail, key = layer.tails[0], None
        if len(layer.tails) == 1 and _is_plain(tail):
            key = (_value_of(tail.x), tail.linears[0].detail, tail.result.dtype)
            # The stack runs in the place of its first layer, so the operands of the others must be there by then.
            if key in groups and any(each.position > groups[key][0].results[0].position for each in tail.operands):
                key = None
        groups.setdefault(key or layer, []).append(layer)
    found = []
    for group in groups.values():
        tails = tuple(layer.tails[0] for layer in group)
        in_order = all(tails[0].result.position <= tail.result.position for tail in tails)
        found += [Layer(tails, True)] if len(group) > 1 and in_order else group
    return found


def _is_plain(tail: Tail) -> bool:
    """A product that TMA can load as it is, with at most a bias."""
    linear = tail.linears[0]
    aligned = linear.cols % SEAM_UNIT == 0 and tail.x.cols % TMA_ALIGNMENT == 0 and tail.x.dtype in HALVES
    simple = all(node.op in ("linear", "view", "cast", "+") for node in tail.members)
    return (
        aligned
        and simple
        and not (tail.is_gated or linear.filter)
        and all(each.rows == 1 for each in tail.operands[1:])
    )
