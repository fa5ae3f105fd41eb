"""The stages of a function that is to be tuned, and what its candidates are run on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.target import Target

from ..errors import PatternError
from ..ir.definitions import shape_of, size_of
from ..ir.expressions import dtype_of, evaluate, is_float
from ..ir.loops import Buffer, Expr, entry, find, thread_tag, uses
from ..ir.operands import Matrix
from ..ir.stages import StageGraph
from ..runtime.signature import Param
from ..runtime.target import HOPPER, gpu_architecture
from ..search.problem import TOLERANCES, Case, random_array
from .attention import attention_of
from .canonical import CANONICAL
from .recognition import read_stages
from .reference import reference

_POOL = 100_003  # a prime, so that no two rows are alike


def unscheduled_stages(mod: tvm.IRModule, target: Target) -> StageGraph:
    """Raises PatternError where none of our plans can apply."""
    if gpu_architecture(target) != HOPPER:
        raise PatternError(f"the plans for dense functions need the target {HOPPER}")
    graph = read_stages(entry(mod))
    if any(thread_tag(loop) or len(loop.annotations) for nest in graph.nests for loop in nest.loops):
        raise PatternError("it is already scheduled")
    return graph


@dataclass(frozen=True)
class StagesProblem:
    """Random operands, scaled so that each sum stays near 1. The weights, or else the rows, are cold."""

    mod: tvm.IRModule

    def case(self) -> Case:
        case = self._operands(graph := read_stages(entry(self.mod)))
        return replace(case, expected=reference(graph, case.arrays))

    def operands(self) -> Case:
        """With nothing expected, for plans that have been verified."""
        return self._operands(read_stages(entry(self.mod)))

    def _operands(self, graph: StageGraph) -> Case:
        matrices = [part for stage in graph.contractions for weights in stage.weights for part in weights.parts]
        scales = {each: 1.0 for matrix in matrices if matrix.decoding for each in matrix.arrays}
        scales |= {matrix.buffer: matrix.cols**-0.5 for matrix in matrices if not matrix.decoding}
        arrays = [
            random_array(Param(param.name, shape_of(param), dtype_of(param)), i, scales.get(param, 1.0))
            for i, param in enumerate(graph.params)
        ]
        for param, values in steering_values(graph).items():
            arrays[list(graph.params).index(param)][...] = values
        for matrix in (each for each in matrices if each.decoding):
            _fill_codes(matrix, dict(zip(graph.params, arrays, strict=True)))
        cold = scales.keys() or {max(graph.stages[0].reads, key=size_of, default=None)}
        positions = {i for i, param in enumerate(graph.params) if param in cold}
        return Case(arrays, {}, positions, tolerance=_tolerance(graph), follows_ours=CANONICAL in entry(self.mod).attrs)


def _tolerance(graph: StageGraph) -> float | None:
    """Tensor cores truncate their sums, and a value that a later product reads may round the other way."""
    types = ["float16" if each is graph.stages[0] else each.x.dtype for each in graph.contractions]
    return max((TOLERANCES[each] for each in types), default=None)


def _fill_codes(matrix: Matrix, arrays: dict[Buffer, np.ndarray]) -> None:
    """Any bits for the codes and for packed zero points, and scales that give the weights the usual size."""
    assert matrix.decoding
    decoding, rng = matrix.decoding, np.random.default_rng(matrix.rows)
    loads = find(decoding.value, tvm.ir.TensorLoad)
    indices = {each.source for load in loads for each in find(list(load.indices), tvm.ir.TensorLoad)}
    for buffer in (each for each in decoding.arrays if not is_float(dtype_of(each))):
        stored = arrays[buffer].view(np.uint8)
        if buffer.same_as(matrix.buffer) or (buffer not in indices and arrays[buffer].itemsize > 1):
            stored[...] = np.resize(rng.integers(256, size=_POOL, dtype=np.uint8), stored.shape)
        elif buffer not in indices:  # as an exponent, it is near 2**-6
            stored[...] = rng.integers(120, 123, size=stored.shape)
    if scales := [each for each in decoding.arrays[1:] if is_float(dtype_of(each))]:
        at = np.ix_([0], range(min(matrix.rows, 64)), range(matrix.cols))
        sample = evaluate(decoding.value, arrays | dict(zip(decoding.at, at, strict=True)))
        arrays[scales[-1]][...] = arrays[scales[-1]] / (np.sqrt(matrix.cols * np.mean(sample**2)) or 1)


def _even_choices(array: Buffer, count: int) -> np.ndarray:
    """As of a balanced router, which gives a token no expert twice."""
    top = (1, *shape_of(array))[-1]
    ranks = np.random.default_rng(count).random((size_of(array) // top, max(top, count))).argsort()
    return (ranks[:, :top] % count).reshape(shape_of(array))


def steering_values(graph: StageGraph) -> dict[Buffer, Any]:
    """For the arrays that steer a kernel: masks that hide little, a place of its own for each row of a cache."""

    def read_by(values: Sequence[Expr]) -> list[Buffer]:
        return [load.source for load in find(list(values), tvm.ir.TensorLoad)]

    def counting(buffer: Buffer) -> np.ndarray:
        return np.arange(size_of(buffer)).reshape(shape_of(buffer))

    found: dict[Buffer, Any] = {each: counting(each) % 7 < 6 for each in graph.params if dtype_of(each) == "bool"}
    for scatter in (store.scatter for stage in graph.contractions for store in stage.stores if store.scatter):
        found[scatter.buffer] = 0  # or the rest of it would hide an error
        found |= {each: counting(each) for each in read_by(scatter.indices)}
    for pages in (part.pages for stage in graph.contractions for part in stage.weights[0].parts if part.pages):
        found[pages.entry.source] = counting(pages.entry.source)[..., ::-1] % pages.count
    for routes in filter(None, (stage.routes for stage in graph.contractions)):
        found |= {each: _even_choices(each, routes.count) for each in routes.arrays if "int" in dtype_of(each)}
    if (attention := attention_of(graph)) and (band := attention.band):
        of_rows = (each for each in find(band.mask.shown, tirx.GT) if not uses(each, attention.scores.at.col))
        found |= dict.fromkeys(read_by([*band.firsts, *of_rows]), 0) | dict.fromkeys(
            read_by(band.ends), attention.dots.cols
        )
    return found
