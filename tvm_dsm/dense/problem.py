"""The stages of a function that is to be tuned, and what its candidates are run on."""

from dataclasses import dataclass

import tvm
from tvm.target import Target

from ..errors import PatternError
from ..ir.definitions import shape_of, size_of
from ..ir.expressions import dtype_of
from ..ir.loops import entry, thread_tag
from ..ir.stages import StageGraph
from ..runtime.signature import Param
from ..runtime.target import HOPPER, gpu_architecture
from ..search.problem import Case, random_array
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
        cold = scales.keys() or {max(graph.stages[0].reads, key=size_of, default=None)}
        return Case(arrays, reference(graph, arrays), {i for i, param in enumerate(graph.params) if param in cold})
