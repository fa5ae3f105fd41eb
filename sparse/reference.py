"""A sparse product in float64 with NumPy, straight from its expression."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from tvm_dsm.runtime.target import usable_cores

from .formats.pattern import Rows
from .notation.operations import IDENTITIES, IN_NUMPY
from .notation.parser import Access, Apply, Node, Number, children, free_indices, walk
from .workload import Workload

_ELEMENTS_AT_ONCE = 1 << 18
_Result = TypeVar("_Result")


def reference(workload: Workload, dense: Mapping[str, np.ndarray]) -> np.ndarray:
    """Each value is an array whose first axis runs over entries or rows, with one more for each dense index."""
    product, rows = workload.product, Rows.of(workload.product, workload.pattern)
    extents, values = product.extents, workload.stored
    shown = [index for index in product.output.indices if index not in product.sparse.indices]
    taken = (*product.sparse.indices, *shown, *product.dense_indices)
    axes, last = (
        [*shown, *(i for i in extents if i not in taken)],
        product.projection.sum if product.projection else None,
    )
    grids = dict(zip(axes, np.ix_([0], *(range(extents[index]) for index in axes))[1:], strict=True))
    outer = tuple(extents[index] for index in shown)
    sizes = (math.prod(extents[i] for i in free_indices(each) if i in axes) for each in walk(product.value))
    step = max(1, _ELEMENTS_AT_ONCE // max(math.prod(outer), *sizes))

    def column(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, *[1] * len(axes))

    def value(node: Node, at: Mapping[Any, np.ndarray], known: Any) -> Any:
        if isinstance(node, Number):
            return np.float64(node.value)
        if node in (product.sparse, product.reduction, last):
            return known
        if isinstance(node, Apply) and node.op == "on":  # a sum over an index that only the first has counts its values
            return np.broadcast_arrays(*(value(arg, at, known) for arg in node.args))[1]
        if isinstance(node, Access):
            array, indices = dense[node.name], product.axes(node)
            if axes and indices[-1:] == (axes[-1],) and len(set(indices)) == len(indices) > 1:
                # Whole rows at a time, which is several times faster.
                return array[tuple(at[index][..., 0] for index in indices[:-1])].astype(np.float64)
            return array[tuple(at[index] for index in indices)].astype(np.float64)
        if isinstance(node, Apply):
            return IN_NUMPY[node.op](*(value(arg, at, known) for arg in node.args))
        summed = tuple(1 + axes.index(index) for index in node.indices)
        return IN_NUMPY[node.op].reduce(value(node.body, at, known), summed, keepdims=True)

    def evaluated(node: Node, row: np.ndarray, cols: Mapping[Any, np.ndarray], known: np.ndarray) -> np.ndarray:
        at = {**grids, **{index: column(coords) for index, coords in cols.items()}}
        for index in reversed(product.row_indices):
            at[index], row = column(row % extents[index]), row // extents[index]
        ones = [1] * (len(axes) - len(outer))
        return np.broadcast_to(value(node, at, known), (len(row), *outer, *ones)).reshape(len(row), *outer)

    reduction, owner = product.reduction, rows.owners()

    def at_entries(node: Node) -> Iterator[tuple[slice, np.ndarray]]:
        def terms(piece: slice) -> tuple[slice, np.ndarray]:
            cols = dict(zip(product.coordinates, rows.cols, strict=True)) | {None: rows.positions}
            stored = column(values[rows.positions[piece]].astype(np.float64))
            with np.errstate(all="ignore"):
                own = {index: each[piece] for index, each in cols.items()}
                return piece, evaluated(node, owner[piece], own, stored)

        return _on_all_cores(terms, len(owner), step)

    def reduced(op: str, pieces: Iterable[tuple[slice, np.ndarray]], width: int = 0) -> np.ndarray:
        found = np.full((rows.count, *outer[:-1], width) if width else (rows.count, *outer), IDENTITIES[op])
        for piece, terms in pieces:
            mine, firsts = np.unique(owner[piece], return_index=True)
            found[mine] = IN_NUMPY[op](found[mine], _by_row(op, terms, firsts))
        return found

    totals, plain = np.empty((len(owner) * (reduction is None), *outer)), product.factor
    if plain and (len(outer) > 1 or plain.indices != product.col_indices + product.dense_indices):
        plain = None
    with np.errstate(all="ignore"):
        if own := product.projection:
            left = replace(product, output=Access("", (*product.row_indices, *own.sum.indices)), value=own.left)
            weights = dense[own.weights.name].astype(np.float64)
            totals = reference(replace(workload, product=left), dense)
            totals = totals @ (weights if own.weights.indices[-1] == own.index else weights.T)
        elif plain:  # many times faster
            parts = values[rows.positions].astype(np.float64), rows.cols[0], rows.starts
            matrix = scipy.sparse.csr_array(parts, shape=(rows.count, extents[plain.indices[0]]))
            operand, share = dense[plain.name].astype(np.float64), 1 + rows.count // usable_cores()
            pieces = _on_all_cores(lambda piece: matrix[piece] @ operand, max(1, rows.count), share)
            totals = np.concatenate(list(pieces))
        elif reduction is None:
            for piece, terms in at_entries(product.value):
                totals[rows.positions[piece]] = terms
        elif product.score:
            score, factor = children(reduction.body)
            scores = [(piece, x[..., :1].copy()) for piece, x in at_entries(score)]  # one serves a row's columns
            peaks = reduced("max", scores, 1)
            powers = [(piece, np.exp(x - peaks[owner[piece]])) for piece, x in scores]
            pairs = zip(powers, at_entries(factor), strict=True)
            totals = reduced("sum", ((piece, a * b) for (piece, a), (_, b) in pairs)) / reduced("sum", powers, 1)
        else:
            totals = reduced(reduction.op, at_entries(reduction.body))
        if reduction:
            totals[(rows.lengths == 0) & (not last)] = reduction.empty
            for piece in (slice(i, i + step) for i in range(0, rows.count * (reduction is not product.value), step)):
                known = totals[piece].reshape(*totals[piece].shape, *[1] * (len(axes) - len(outer)))
                totals[piece] = evaluated(product.value, np.arange(rows.count)[piece], {}, known)
    leading = list(product.row_indices) if reduction else [None]
    totals = totals.reshape([*(len(owner) if index is None else extents[index] for index in leading), *outer])
    order = [*leading, *shown]
    return totals.transpose([order.index(index) for index in product.output_axes()])


def _on_all_cores(work: Callable[[slice], _Result], count: int, step: int) -> Iterator[_Result]:
    """For each piece of a range, in order. Only a few results are held at once."""
    with ThreadPoolExecutor(cores := usable_cores()) as threads:
        for first in range(0, count, batch := 4 * cores * step):
            yield from threads.map(work, (slice(i, i + step) for i in range(first, min(first + batch, count), step)))


def _by_row(op: str, terms: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    if op != "sum":
        return IN_NUMPY[op].reduceat(terms, firsts)
    count = len(terms)  # as a product, since reduceat is slow along the first axis
    adder = scipy.sparse.csr_array((np.ones(count), np.arange(count), np.append(firsts, count)))
    return (adder @ terms.reshape(count, -1)).reshape(len(firsts), *terms.shape[1:])
