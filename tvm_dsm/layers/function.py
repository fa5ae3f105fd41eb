"""A layer as a TensorIR function of matrices, which is the same however the model spelled it."""

import functools
import math
from collections.abc import Callable, Sequence

import tvm
from tvm import te, tirx

from ..ir.expressions import cast, dtype_of, numpy_dtype
from ..ir.loops import Expr
from .filters import Filter
from .matching import Layer, Tail
from .nodes import ELEMENTWISE, Node

Element = Callable[[Expr, Expr], Expr]


def function_of(layer: Layer) -> tirx.PrimFunc:
    """It takes `layer.inputs`, each with its leading axes flattened, and then the output."""
    x = layer.tails[0].x
    rows = tvm.ir.Var("rows", "int64") if x.rows is None else _extent(layer.results[0].rows or x.rows)
    params = [te.placeholder((_extent(x.rows) if x.rows else rows, _extent(x.cols)), x.dtype, "X")]
    operands = []
    for tail in layer.tails:
        operands.append(tensors := dict[Node, te.Tensor]())
        for node in tail.operands:
            is_weights = any(node is linear.args[1] for linear in tail.linears)
            shape = (_extent(node.rows or 1) if is_weights or node.rows == 1 else rows, _extent(node.cols))
            params.append(te.placeholder(shape, node.dtype, f"{'W' if is_weights else 'B'}{len(params)}"))
            tensors[node] = params[-1]
    if layer.is_stacked:
        return te.create_prim_func([*params, _side_by_side(params[0], layer, operands)])
    result = params[0]
    for number, (tail, tensors) in enumerate(zip(layer.tails, operands, strict=True)):
        sums: dict[Node, Element] = {
            linear: _product(
                result, _weights(linear, tensors), (rows, linear.cols), linear.filter, f"product{number}{i}"
            )
            for i, linear in enumerate(tail.linears)
        }
        name = "Y" if tail is layer.tails[-1] else "hidden"
        result = te.compute((rows, _extent(tail.result.cols)), _element(tail, sums, tensors), name)
    return te.create_prim_func([*params, result])


def _extent(count: int) -> Expr:
    return tirx.IntImm("int64", count)


def _wide(dtype: str) -> str:
    return dtype if dtype in ("float64", "bool") else "float32"


def _weights(linear: Node, tensors: dict[Node, te.Tensor]) -> Element:
    matrix = tensors[linear.args[1]]
    return lambda col, term: matrix[term, col] if linear.detail else matrix[col, term]


def _product(x: te.Tensor, weights: Element, shape: tuple[Expr, int], window: Filter | None, name: str) -> te.Tensor:
    left, depth = (window.patches(x), x.shape[1] * math.prod(window.size)) if window else (x, x.shape[1])
    k, wide = te.reduce_axis((_extent(0), depth), "k"), _wide(str(x.dtype))

    def element(i: Expr, j: Expr) -> Expr:
        return te.sum(left(i, k.var).astype(wide) * weights(j, k.var).astype(wide), k)

    return te.compute((shape[0], _extent(shape[1])), element, name)


def _element(tail: Tail, sums: dict[Node, Element], tensors: dict[Node, te.Tensor]) -> Element:
    """The arithmetic is in float32 at the least. Only a cast to a type that the layer does not have rounds."""
    wide = "float64" if any(node.dtype == "float64" for node in tail.members) else "float32"

    def value(node: Node, row: Expr, col: Expr) -> Expr:
        if node.op == "number":
            return tirx.const(node.detail, wide)
        if node in sums:
            return cast(wide, sums[node](row, col))
        if node not in tail.members:
            loaded = tensors[node](0 if node.rows == 1 else row, 0 if node.cols == 1 else col)
            return loaded if node.dtype == "bool" else cast(wide, loaded)
        args = [value(arg, row, col + node.detail if node.op == "slice" else col) for arg in node.args]
        if node.op == "cast" and node.dtype != tail.x.dtype and _is_narrower(node.dtype, dtype_of(args[0])):
            return cast(wide, cast(node.dtype, args[0]))
        return ELEMENTWISE[node.op](*args) if node.op in ELEMENTWISE else args[0]

    return lambda i, j: cast(tail.result.dtype, value(tail.result, i, j))


def _is_narrower(dtype: str, other: str) -> bool:
    return numpy_dtype(dtype).itemsize < numpy_dtype(other).itemsize


def _side_by_side(x: te.Tensor, layer: Layer, operands: Sequence[dict[Node, te.Tensor]]) -> te.Tensor:
    tails, starts, cols = layer.tails, layer.starts, sum(result.cols for result in layer.results)

    def joined(col: Expr, parts: Sequence[Callable[[Expr], Expr]]) -> Expr:
        chosen = parts[0](col)
        for start, part in zip(starts[1:], parts[1:], strict=True):
            chosen = te.if_then_else(col < start, chosen, part(col - start))
        return chosen

    matrices = [_weights(tail.linears[0], tensors) for tail, tensors in zip(tails, operands, strict=True)]

    def weights(col: Expr, term: Expr) -> Expr:
        return joined(col, [functools.partial(matrix, term=term) for matrix in matrices])  # type: ignore[call-arg]

    product = _product(x, weights, (x.shape[0], cols), None, "product")

    def element(i: Expr, j: Expr) -> Expr:
        sums: Element = lambda row, col: product(i, j)  # noqa: E731
        parts = (_element(tail, {tail.linears[0]: sums}, each) for tail, each in zip(tails, operands, strict=True))
        return joined(j, [functools.partial(part, i) for part in parts])

    return te.compute(product.shape, element, "Y")
