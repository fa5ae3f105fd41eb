"""A function whose number of rows is known only at the call, seen as a few functions of fixed sizes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..errors import PatternError
from ..ir.arithmetic import ceil_div
from ..ir.definitions import size_of
from ..ir.expressions import dtype_of, flat_index, substitute, with_loads
from ..ir.graph import MAX_ELEMENTS
from ..ir.layouts import analyzer_for
from ..ir.loops import Buffer, Expr, contains, find, uses
from ..ir.operands import Matrix, Window
from ..ir.stages import Contraction, OtherStage, RowStage, StageGraph
from ..runtime.signature import Shape
from .recognition import read_stages

RANGES = (16, 64, 128, 512, 2048)
"""The most rows of each: from decoding, which only streams weights, to sizes that fill the tensor cores."""
_PROBES = ((2, 3, 5, 7), (11, 7, 3, 2))
_UNALIKE = "more than its number of rows varies"


@dataclass(frozen=True, eq=False)
class Varying:
    shapes: tuple[Shape, ...]
    functions: tuple[tirx.PrimFunc, ...]
    """One for each range, at its largest size."""
    rows: tuple[int, ...]


def is_varying(func: tirx.PrimFunc) -> bool:
    return bool(_symbols(func))


def read_varying(func: tirx.PrimFunc, ranges: Sequence[int] = RANGES) -> Varying:
    """Raises PatternError unless all its stages are ours, and treat all rows alike, however many there are."""
    symbols = _symbols(func)
    extents = [extent for param in func.params if tirx.is_buffer_var(param) for extent in param.shape]
    if not all(isinstance(extent, tirx.IntImm | tvm.ir.Var) for extent in extents):
        raise PatternError("one of its extents is an expression, not a number or a variable")
    if len({symbol.name for symbol in symbols}) < len(symbols) or len(symbols) > len(_PROBES[0]):
        raise PatternError(f"it has more than {len(_PROBES[0])} variable extents, or two of one name")
    if not all(map(tirx.is_buffer_var, func.params)) or _computes_with(func, symbols):
        raise PatternError("it has a variable extent, and also takes or computes with such a number")
    shapes = tuple(tuple(int(e) if isinstance(e, tirx.IntImm) else str(e.name) for e in p.shape) for p in func.params)
    varies = [any(isinstance(extent, str) for extent in shape) for shape in shapes]
    probes = [dict(zip(symbols, values, strict=False)) for values in _PROBES]
    first, second = (_Outline(_fixed(func, values), varies) for values in probes)
    per_unit, rest = divmod(first.rows, math.prod(probes[0].values()))
    if rest or second.rows != per_unit * math.prod(probes[1].values()) or second.text != first.text:
        raise PatternError(_UNALIKE)
    rows = [most for most in ranges if most * first.widest <= MAX_ELEMENTS // 2] or RANGES[:1]
    units = sorted({max(2, ceil_div(most, per_unit)) for most in rows})
    functions = tuple(_fixed(func, dict.fromkeys(symbols, 1) | {symbols[-1]: count}) for count in units)
    if any(_Outline(each, varies).text != first.text for each in functions):
        raise PatternError(_UNALIKE)
    return Varying(shapes, functions, tuple(per_unit * count for count in units))


def within(graph: StageGraph, rows: Expr) -> StageGraph:
    """The stages on only the first so many rows."""
    window, stages = Window(0, rows), []
    for stage in graph.stages:
        assert isinstance(stage, Contraction | RowStage)
        stores = tuple(
            replace(each, to=replace(each.to, window=window)) for each in stage.stores if isinstance(each.to, Matrix)
        )
        x = (
            {"x": replace(stage.x, window=window)}
            if isinstance(stage, Contraction) and isinstance(stage.x, Matrix)
            else {}
        )
        stages.append(replace(stage, stores=stores, live_rows=rows, **x))  # type: ignore[arg-type]
    return replace(graph, stages=stages)


class _Outline:
    """All that a function of fixed sizes is, less its number of rows. Each row must use only the same row of others."""

    def __init__(self, func: tirx.PrimFunc, varies: list[bool]) -> None:
        graph = read_stages(func)
        if others := [stage for stage in graph.stages if isinstance(stage, OtherStage)]:
            raise PatternError(others[0].reason)
        stages = [stage for stage in graph.stages if not isinstance(stage, OtherStage)]
        made = [buffer for stage in stages for buffer in stage.writes]
        self._numbers = {buffer: i for i, buffer in reversed(list(enumerate([*graph.params, *made])))}
        self._with_rows = {*made, *(param for param, flag in zip(graph.params, varies, strict=True) if flag)}
        self.rows = stages[0].rows
        if any(stage.rows != self.rows for stage in stages) or any(
            size_of(each) % self.rows for each in self._with_rows
        ):
            raise PatternError(_UNALIKE)
        self.widest = max(size_of(each) // self.rows for each in self._with_rows)
        self.text = [self._stage(stage) for stage in stages]

    def _stage(self, stage: Contraction | RowStage) -> list[object]:
        if any(store.scatter for store in stage.stores):
            raise PatternError("its rows vary, and it writes where an array says")
        text: list[object] = [stage.cols, *(self._value(stage, each) for each in stage.values)]
        text += [(self._rows_of(store.to), store.first_col) for store in stage.stores]
        if isinstance(stage, Contraction):
            parts = [part for weights in stage.weights for part in weights.parts]
            if stage.batch > 1 or any(each in self._with_rows for part in parts for each in part.arrays):
                raise PatternError(_UNALIKE)
            x = stage.x
            if isinstance(x, Matrix) and x.decoding:
                text, x = [*text, self._value(stage, x.decoding.value)], replace(x, decoding=None)
            text += [self._rows_of(x), *(self._weights(part) for part in parts)]
        return text

    def _weights(self, matrix: Matrix) -> object:
        if not matrix.decoding:
            return replace(matrix, buffer=self._numbers[matrix.buffer])
        return matrix.rows, str(matrix.decoding.value), [self._numbers[each] for each in matrix.arrays]

    def _rows_of(self, view: object) -> Matrix:
        if not isinstance(view, Matrix):
            raise PatternError("it has a variable extent, and gathers an input or permutes a result")
        if view.buffer not in self._with_rows or view.row_stride * self.rows != size_of(view.buffer):
            raise PatternError(_UNALIKE)
        return replace(view, buffer=self._numbers[view.buffer], rows=0)

    def _value(self, stage: Contraction | RowStage, value: Expr) -> str:
        row, analyzer = stage.at.row, analyzer_for([(stage.at.row, stage.rows), (stage.at.col, stage.cols)])

        def within_row(load: Expr) -> Expr:
            index = flat_index(load.source, load.indices) - row * self._per_row(load.source)
            return tirx.call_pure_extern(
                dtype_of(load), f"array{self._numbers[load.source]}", analyzer.simplify(index, 3)
            )

        if uses(value := with_loads(value, within_row), row):
            raise PatternError(
                "its rows vary, and it computes with a row's number or does not read an operand row by row"
            )
        return str(value)

    def _per_row(self, buffer: Buffer) -> int:
        return size_of(buffer) // self.rows if buffer in self._with_rows else 0


def _symbols(func: tirx.PrimFunc) -> list[Expr]:
    shapes = (param.shape for param in func.params if tirx.is_buffer_var(param))
    return list(dict.fromkeys(var for shape in shapes for extent in shape for var in find(extent, tvm.ir.Var)))


def _computes_with(func: tirx.PrimFunc, symbols: list[Expr]) -> bool:
    def without_load(load: Expr) -> Expr:
        return tvm.ir.Var("loaded", dtype_of(load))

    values = [store.value for store in find(func.body, tirx.BufferStore)]
    values += [realize.predicate for realize in find(func.body, s_tir.SBlockRealize)]
    bare = (tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, without_load)) for value in values)
    return any(contains(symbols, var) for value in bare for var in find(value, tvm.ir.Var))


def _fixed(func: tirx.PrimFunc, values: Mapping[Expr, int]) -> tirx.PrimFunc:
    pairs, analyzer = list(values.items()), tvm.sym.Analyzer()
    buffers = {}
    for param in func.params:
        if any(not isinstance(extent, tirx.IntImm) for extent in param.shape):
            shape = [analyzer.simplify(substitute(extent, pairs)) for extent in param.shape]
            buffers[param] = tirx.decl_buffer(shape, dtype_of(param), param.name)
    fixed = s_tir.renew_defs(func.specialize(buffers))
    if len({dtype_of(axis.var) for block in find(fixed.body, s_tir.SBlock) for axis in block.iter_vars}) < 2:
        return fixed
    try:  # a 64-bit variable beside plain numbers gives indices of both widths
        return tirx.transform.ForceNarrowIndexToInt32()(tvm.IRModule({"main": fixed}))["main"]
    except RuntimeError:
        raise PatternError("its extents mix 32-bit and 64-bit integers") from None
