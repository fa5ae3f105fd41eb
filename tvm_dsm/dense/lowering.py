"""Lowers a scheduled dense function, from that function alone."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from ..codegen.emit import all_of, tiles_of
from ..codegen.host import Host, Program, params_of
from ..codegen.splicing import launch_stock
from ..codegen.stock import lower_stock
from ..errors import PatternError, TargetError
from ..ir.definitions import size_of
from ..ir.expressions import cast, dtype_of
from ..ir.graph import MAX_ELEMENTS
from ..ir.loops import Buffer, Expr, contains, entry, find, mark, private_copy, thread_tag
from ..ir.reading import read_graph
from ..ir.stages import RowStage, StageGraph
from ..runtime.target import HOPPER, gpu_architecture
from ..schedule import marks
from .analyzer import analyze
from .canonical import CANONICAL
from .chains import check_chain
from .kernels.chain import launch_chain
from .kernels.rows import row_kernel
from .recognition import read_stages
from .row_analyzer import analyze_rows
from .varying import Varying, within

_TOO_LARGE = "An array has 2**31 elements or more. Split the rows over several calls."


class Call(NamedTuple):
    """One scheduled part of a function."""

    func: tirx.PrimFunc
    arrays: Sequence[int]
    """For each of its parameters: one of the whole function's, or after those a temporary."""


def lower_dense(func: tirx.PrimFunc, target: Target) -> Program:
    is_marked, architecture = marks.check_marks(func), gpu_architecture(target)
    if is_marked and architecture != HOPPER:
        raise TargetError(
            f'This schedule uses clusters or wgmma, which need the target "cuda -arch={HOPPER}". '
            "To check its tiling on a CPU, build tvm_dsm.schedule.as_serial(sch.mod)."
        )
    if is_marked and (parts := mark(func.body.block, marks.PARTS)):
        calls = [Call(tvm.ir.load_json(part), arrays) for part, arrays in json.loads(parts)]
        whole = read_graph(func)
        host = Host(params_of(whole.params, whole.outputs, updated=whole.updated))
        _launch_parts(host, calls, host.arrays, target)
        return host.program()
    if not (graph := _ours(func, is_marked) if architecture == HOPPER else None):
        return lower_stock(func, target)
    host = Host(params_of(graph.params, graph.outputs, updated=graph.updated))
    host.settled = [
        array for array, param in zip(host.arrays, graph.params, strict=True) if contains(graph.settled, param)
    ]
    _launch(host, graph, host.arrays)
    return host.program()


def with_parts(mod: tvm.IRModule, calls: Sequence[Call]) -> s_tir.Schedule:
    """A schedule of the whole function, whose one annotation holds its scheduled parts."""
    sch = s_tir.Schedule(private_copy(mod))
    text = json.dumps([(tvm.ir.save_json(call.func), call.arrays) for call in calls])
    sch.annotate(sch.get_sblock(entry(sch.mod).body.block.name_hint), marks.PARTS, text)
    return sch


def lower_ranges(varying: Varying, ranges: Sequence[Sequence[Call]], target: Target) -> Program:
    """For any number of rows. They go in pieces as large as the last range, each to the first range that holds it."""
    func, limits = varying.functions[0], [0, *varying.rows[: len(ranges)]]
    params = params_of(func.params, read_graph(func).outputs, varying.shapes)
    host = Host(params)
    code, most = host.code, limits[-1]
    fits = all_of(*(host.elements(shape) <= MAX_ELEMENTS for shape in varying.shapes))
    code.add(tirx.AssertStmt(fits, tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(_TOO_LARGE)]))
    widths = [
        size_of(param) // varying.rows[0] * any(isinstance(extent, str) for extent in shape)
        for param, shape in zip(func.params, varying.shapes, strict=True)
    ]
    out = [param.role for param in params].index("output")
    rows = code.let("rows", cast("int32", host.elements(varying.shapes[out]) // widths[out]))
    with code.loop_of(tirx.ForKind.SERIAL, "piece", tiles_of(rows, most)) as piece:
        live = code.let("live_rows", tirx.min(rows - piece * most, most))
        arrays = [host.view(each, piece * most * n) if n else each for each, n in zip(host.arrays, widths, strict=True)]
        for calls, low, high in zip(ranges, limits, limits[1:], strict=False):
            with code.when(all_of(live > low, live <= high)):
                host.has_waited = False
                _launch_parts(host, calls, arrays, target, live)
    return host.program()


def _launch_parts(host: Host, calls: Sequence[Call], params: list[Buffer], target: Target, rows: Expr = None) -> None:
    known = dict(enumerate(params))
    for func, numbers in calls:
        for number, param in zip(numbers, func.params, strict=True):
            if number not in known:
                known[number] = host.scratch(str(param.name), size_of(param), dtype_of(param))
        arrays = [known[number] for number in numbers]
        if marks.check_marks(func) and (graph := _ours(func, True)):
            _launch(host, graph if rows is None else within(graph, rows), arrays)
        else:
            launch_stock(host, func, arrays, target)


def _ours(func: tirx.PrimFunc, is_marked: bool) -> StageGraph | None:
    """A chain needs no annotation if its loops are bound to blockIdx alone, which no stock schedule is."""
    if not is_marked and {thread_tag(loop).partition(".")[0] for loop in find(func.body, tirx.For)} - {""} != {
        "blockIdx"
    }:
        return None
    try:
        graph = read_stages(func)
        is_rows = all(isinstance(stage, RowStage) for stage in graph.stages)
        is_rows &= CANONICAL in func.attrs or any(nest.reduced for nest in graph.nests)
        return graph if is_marked and is_rows else check_chain(graph)
    except PatternError as error:
        if not is_marked:
            return None
        raise PatternError(
            f"The cluster primitives lower chains of products and reductions along rows. This is neither: {error}."
        ) from None


def _launch(host: Host, graph: StageGraph, arrays: Sequence[Buffer]) -> None:
    host.bind(graph.params, arrays)
    if graph.contractions:
        launch_chain(host, graph, analyze(graph))
        return
    for stage in (each for each in graph.stages if isinstance(each, RowStage)):
        inner = [each for each in stage.writes if not contains(graph.params, each)]
        host.bind(inner, [host.scratch(str(each.name), size_of(each), dtype_of(each)) for each in inner])
        row_kernel(host, stage, analyze_rows(stage))
