"""The stages of a function that is to be tuned, and what its candidates are run on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.target import Target

from ..errors import PatternError
from ..ir.definitions import shape_of, size_of
from ..ir.expressions import dtype_of
from ..ir.loops import Buffer, Expr, entry, find, thread_tag, uses
from ..ir.stages import StageGraph
from ..runtime.signature import Param
from ..runtime.target import HOPPER, gpu_architecture
from ..search.problem import Case, random_array
from .attention import attention_of
from .recognition import read_stages
from .reference import reference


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
        graph = read_stages(entry(self.mod))
        matrices = (part for stage in graph.contractions for weights in stage.weights for part in weights.parts)
        scales = {matrix.buffer: matrix.cols**-0.5 for matrix in matrices}
        arrays = [
            random_array(Param(param.name, shape_of(param), dtype_of(param)), i, scales.get(param, 1.0))
            for i, param in enumerate(graph.params)
        ]
        for param, values in steering_values(graph).items():
            arrays[list(graph.params).index(param)][...] = values
        cold = scales.keys() or {max(graph.stages[0].reads, key=size_of, default=None)}
        return Case(arrays, reference(graph, arrays), {i for i, param in enumerate(graph.params) if param in cold})


def steering_values(graph: StageGraph) -> dict[Buffer, Any]:
    """For the arrays that steer a kernel: masks that hide little, and a place of its own for each row of a cache."""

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
    if (attention := attention_of(graph)) and (band := attention.band):
        of_rows = (each for each in find(band.mask.shown, tirx.GT) if not uses(each, attention.scores.at.col))
        found |= dict.fromkeys(read_by([*band.firsts, *of_rows]), 0) | dict.fromkeys(
            read_by(band.ends), attention.dots.cols
        )
    return found
