"""Chooses the lowering for a scheduled dense function, from that function alone."""

from tvm import s_tir, tirx
from tvm.target import Target

from ..codegen.host import Program
from ..codegen.stock import lower_stock
from ..errors import PatternError, TargetError
from ..ir.graph import Graph
from ..ir.loops import find, thread_tag
from ..runtime.target import HOPPER, gpu_architecture
from ..schedule import marks
from .analyzer import analyze
from .chain import read_chain
from .kernels.chain import lower_chain
from .kernels.rows import lower_rows
from .rows import is_row_program, read_rows


def lower_dense(func: tirx.PrimFunc, target: Target) -> Program:
    loops = find(func.body, tirx.For)
    nodes = loops + find(func.body, s_tir.SBlock)
    marked = any(str(key).startswith(marks.PREFIX) for node in nodes for key in node.annotations)
    architecture = gpu_architecture(target)
    if marked and architecture != HOPPER:
        raise TargetError(
            f'This schedule uses clusters or wgmma, which need the target "cuda -arch={HOPPER}". '
            "To check its tiling on a CPU, build tvm_dsm.schedule.as_serial(sch.mod)."
        )
    tags = {thread_tag(loop).partition(".")[0] for loop in loops} - {""}
    if not marked and (architecture != HOPPER or tags != {"blockIdx"}):
        return lower_stock(func, target)
    try:
        chain = read_chain(func)
    except PatternError as not_a_chain:
        if not marked:
            return lower_stock(func, target)
        return _lower_other(func, not_a_chain)
    return lower_chain(chain, analyze(chain))


def _lower_other(func: tirx.PrimFunc, reason: PatternError) -> Program:
    try:
        graph = Graph(func)
        if is_row_program(graph):
            return lower_rows(read_rows(graph))
    except PatternError as not_rows:
        reason = not_rows
    raise PatternError(
        f"The cluster primitives lower chains of products and reductions along rows. This is neither: {reason}."
    )
