"""Programs that reduce along rows, such as a softmax or a norm, and how a cluster shares each row."""

import math
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ..codegen.cta import BARRIER_BYTES
from ..errors import PatternError, ResourceError, ScheduleError
from ..ir.arithmetic import ceil_div
from ..ir.expressions import HALVES, dtype_of, evaluate, flat_index, substitute, unflatten
from ..ir.graph import Graph, axes_at, linear_form, shape_of
from ..ir.loops import Expr, Nest, contains, find, mark, thread_tag
from ..runtime.device import current_gpu
from ..schedule import marks

_MAX_HELD_REGISTERS = 48  # of the 64 that each of 1,024 threads can have
_DEFAULT_THREADS = 256


@dataclass(frozen=True, eq=False)
class Step:
    """A block that is not inlined: a reduction, a placed intermediate, or an output."""

    nest: Nest
    value: Expr
    """For a reduction, one term. It is written in `row`, `col`, and loads of inputs and earlier steps."""
    per_element: bool
    combine: type | None = None
    init: Expr = None
    level: str | None = None


@dataclass(frozen=True, eq=False)
class RowProgram:
    """Each row has a cluster, whose threads deal out its columns."""

    graph: Graph
    row: Expr
    col: Expr
    rows: int
    cols: int
    steps: tuple[Step, ...]
    cluster: int
    threads: int

    @property
    def per_thread(self) -> int:
        return ceil_div(self.cols, self.cluster * self.threads)


def is_row_program(graph: Graph) -> bool:
    """Whether it has reductions, all to one value for each row of some input."""
    reductions = [nest for nest in graph.nests if nest.reduced]
    sizes = {math.prod(int(axis.dom.extent) for axis in nest.block.iter_vars) for nest in reductions}
    return len(sizes) == 1 and any(math.prod(shape_of(param)) in sizes for param in graph.params)


def read_rows(graph: Graph) -> RowProgram:
    reductions = [nest for nest in graph.nests if nest.reduced]
    shapes = {(_size(nest), *(int(axis.dom.extent) for axis in nest.reduced)) for nest in reductions}
    if len(shapes) != 1 or len(reductions[0].reduced) != 1:
        raise PatternError("its reductions are not all over one axis, of the same rows")
    ((rows, cols),) = shapes
    dtype = dtype_of(reductions[0].reduced[0].var)
    row, col = tvm.ir.Var("row", dtype), tvm.ir.Var("col", dtype)
    tilings = {_tiling(nest) for nest in reductions}
    if len(tilings) != 1:
        raise ScheduleError("All reductions of a row run in one cluster, so split and bind their loops alike.")
    kept = [nest for nest in graph.nests if _is_kept(nest) or contains(graph.outputs, nest.block.body.buffer)]
    steps = tuple(_step(graph, nest, (row, rows), (col, cols)) for nest in kept)
    program = RowProgram(graph, row, col, rows, cols, steps, *tilings.pop())
    _check_room(program)
    return program


def _size(nest: Nest) -> int:
    return math.prod(shape_of(nest.block.body.buffer))


def _is_kept(nest: Nest) -> bool:
    return bool(nest.reduced or mark(nest.block, marks.PLACE))


def _tiling(nest: Nest) -> tuple[int, int]:
    for loop in nest.loops_over(nest.spatial):
        if int(loop.extent) > 1 and not thread_tag(loop).startswith("blockIdx"):
            raise ScheduleError(f"Each row of {nest.name} gets a cluster. Bind loop {loop.loop_var.name} to blockIdx.")
    cluster, threads = 1, 1
    for loop in nest.loops_over(nest.reduced):
        if mark(loop, marks.CLUSTER) or mark(loop, marks.EXCHANGE):
            if mark(loop, marks.EXCHANGE) != marks.ALL_EXCHANGE:
                raise ScheduleError(
                    f"The CTAs of loop {loop.loop_var.name} each hold a part of {nest.name}, and a row's one value "
                    "cannot be scattered. Apply cluster_bind and dsm_all_exchange."
                )
            cluster *= int(loop.extent)
        elif thread_tag(loop).startswith("threadIdx"):
            threads *= int(loop.extent)
    if threads > 1024 or (threads > 1 and threads % 32):
        raise ScheduleError(f"{nest.name} is bound to {threads} threads. Use a multiple of 32, up to 1,024.")
    return cluster, threads if threads > 1 else _DEFAULT_THREADS


def _step(graph: Graph, nest: Nest, row: tuple[Expr, int], col: tuple[Expr, int]) -> Step:
    store, level = nest.block.body, mark(nest.block, marks.PLACE)
    per_element = _size(nest) != row[1]
    if _size(nest) not in (row[1], row[1] * col[1]) or (per_element and shape_of(store.buffer)[-1] != col[1]):
        raise PatternError(f"block {nest.name} has neither one value for each row, nor one for each element")
    if dtype_of(store.buffer) not in (*HALVES, "float32"):
        raise PatternError(f"block {nest.name} is {dtype_of(store.buffer)}, not a float of at most 32 bits")
    if level not in (None, "register", "shared"):
        raise ScheduleError(f'place: a CTA keeps its part of {nest.name} in "register" or "shared" memory.')
    shape = shape_of(store.buffer)
    axes = axes_at(nest, [*unflatten(row[0], shape[:-1]), col[0]] if per_element else unflatten(row[0], shape))
    value, combine, init = store.value, None, None
    if nest.reduced:
        combine, init, value = _reduction(nest)
        axes.append((nest.reduced[0].var, col[0]))
    value = graph.expand(substitute(value, axes), _is_kept)
    for load in find(value, tvm.ir.TensorLoad):
        if source := graph.writers.get(load.source):
            form = linear_form(flat_index(load.source, load.indices), [row, col]) or [-1] * 3
            own = [1, 0, 0] if _size(source) == row[1] else [col[1], 1, 0]
            if any(a != b and n > 1 for a, b, n in zip(form, own, (row[1], col[1], 2), strict=True)):
                raise PatternError(f"block {nest.name} reads another row's or column's {source.name}")
    arrays = [*graph.params, *graph.writers]
    evaluate(value, {array: np.ones(1) for array in arrays} | {row[0]: np.array(0), col[0]: np.array(0)})
    return Step(nest, value, per_element, combine, init, level)


def _reduction(nest: Nest) -> tuple[type, Expr, Expr]:
    store, init = nest.block.body, nest.block.init
    constant = isinstance(init, tirx.BufferStore) and isinstance(init.value, tirx.FloatImm)
    if constant and isinstance(store.value, tirx.Add | tirx.Max | tirx.Min):
        own = tirx.BufferLoad(store.buffer, store.indices)
        for total, term in ((store.value.a, store.value.b), (store.value.b, store.value.a)):
            sources = [load.source for load in find(term, tvm.ir.TensorLoad)]
            if tvm_ffi.structural_equal(total, own) and not contains(sources, store.buffer):
                return type(store.value), init.value, term
    raise PatternError(f"block {nest.name} is not a sum, a maximum or a minimum")


def _check_room(program: RowProgram) -> None:
    levels = [step.level for step in program.steps if step.per_element]
    if levels.count("register") * program.per_thread > _MAX_HELD_REGISTERS * min(4, 1024 // program.threads):
        raise ResourceError("A thread's part of the row overflows its registers. Use more CTAs, or shared memory.")
    inboxes = sum(step.combine is not None for step in program.steps) * program.cluster * program.threads // 8
    needed = BARRIER_BYTES + inboxes + levels.count("shared") * program.per_thread * program.threads * 4
    if needed > current_gpu().shared_per_cta:
        raise ResourceError(
            f"A CTA's part of the row needs {ceil_div(needed, 1024)} KB of shared memory, and there are "
            f"{current_gpu().shared_per_cta >> 10} KB. Use a larger cluster."
        )
