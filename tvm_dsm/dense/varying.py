"""A chain whose number of rows is known only at the call, seen as a few chains of fixed sizes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..errors import PatternError
from ..ir.arithmetic import ceil_div
from ..ir.expressions import cast, dtype_of, flat_index, substitute
from ..ir.graph import MAX_ELEMENTS, linear_form
from ..ir.loops import Expr, contains, find
from ..ir.operands import Matrix, Window
from ..ir.patches import Patches
from ..ir.stages import Stage
from ..runtime.signature import Shape
from .chain import Chain, read_chain, size_of

RANGES = (16, 64, 128, 512, 2048)
"""The most rows of each: from decoding, which only streams weights, to sizes that fill the tensor cores."""
_PROBES = ((2, 3, 5, 7), (11, 7, 3, 2))


@dataclass(frozen=True, eq=False)
class Varying:
    shapes: tuple[Shape, ...]
    functions: tuple[tirx.PrimFunc, ...]
    """One for each range, at its largest size."""


def is_varying(func: tirx.PrimFunc) -> bool:
    return bool(_symbols(func))


def read_varying(func: tirx.PrimFunc) -> Varying:
    """Raises PatternError unless it is a chain that treats all rows alike, however many there are."""
    symbols = _symbols(func)
    extents = [extent for param in func.params if tirx.is_buffer_var(param) for extent in param.shape]
    if not all(isinstance(extent, tirx.IntImm | tvm.ir.Var) for extent in extents):
        raise PatternError("one of its extents is an expression, not a number or a variable")
    if len({symbol.name for symbol in symbols}) < len(symbols) or len(symbols) > len(_PROBES[0]):
        raise PatternError(f"it has more than {len(_PROBES[0])} variable extents, or two of one name")
    if not all(map(tirx.is_buffer_var, func.params)) or _computes_with(func, symbols):
        raise PatternError("it has a variable extent, and also takes or computes with such a number")
    probes = [dict(zip(symbols, values, strict=False)) for values in _PROBES]
    chains = [read_chain(_fixed(func, values)) for values in probes]
    if any(isinstance(stage.x, Patches) for stage in chains[0].stages):
        raise PatternError("it has a variable extent, and gathers a product's input as a convolution does")
    per_unit, rest = divmod(chains[0].stages[0].rows, math.prod(probes[0].values()))
    outline = _outline(chains[0])
    if rest or chains[1].stages[0].rows != per_unit * math.prod(probes[1].values()) or _outline(chains[1]) != outline:
        raise PatternError("more than its number of rows varies")
    widest = max(max(stage.cols, size_of(stage).depth) for stage in chains[0].stages)
    rows = [most for most in RANGES if most * widest <= MAX_ELEMENTS // 2] or RANGES[:1]
    units = sorted({max(2, ceil_div(most, per_unit)) for most in rows})
    functions = tuple(_fixed(func, dict.fromkeys(symbols, 1) | {symbols[-1]: count}) for count in units)
    if any(_outline(read_chain(each)) != outline for each in functions):
        raise PatternError("more than its number of rows varies")
    shapes = (tuple(int(e) if isinstance(e, tirx.IntImm) else str(e.name) for e in p.shape) for p in func.params)
    return Varying(tuple(shapes), functions)


def within(chain: Chain, window: Window) -> Chain:
    """The chain on these rows of arrays that may have any number."""

    def windowed(x: object) -> Matrix | None:
        return replace(x, window=window) if isinstance(x, Matrix) else None

    stages = (replace(stage, x=windowed(stage.x), epilogue=_unbounded(stage), window=window) for stage in chain.stages)
    return replace(chain, stages=tuple(stages))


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


def _outline(chain: Chain) -> list[object]:
    """All that the chain is, less its number of rows."""

    def named(load: Expr) -> Expr:
        position = next(i for i, param in enumerate(chain.graph.params) if param.same_as(load.source))
        return tirx.call_pure_extern(dtype_of(load), f"array{position}", load.indices[-1] if load.indices else 0)

    return [
        (
            stage.x and replace(stage.x, rows=0),
            stage.weights,
            str(tvm_ffi.structural_map(_unbounded(stage), (tvm.ir.TensorLoad, named))),
        )
        for stage in chain.stages
    ]


def _unbounded(stage: Stage) -> Expr:
    """The epilogue with a flat index in each load, which holds for any row."""
    row = tvm.ir.Var("row", dtype_of(stage.row))

    def flatten(load: Expr) -> Expr:
        if not load.indices:
            return load
        flat = cast(dtype_of(row), flat_index(load.source, load.indices))
        if contains(find(flat, tvm.ir.Var), stage.row):
            form = linear_form(flat, [(stage.row, stage.rows), (stage.col, stage.cols)])
            flat = row * form[0] + stage.col * form[1] + form[2] if form else flat
        return tirx.BufferLoad(load.source, [cast(dtype_of(row), 0)] * (len(load.indices) - 1) + [flat])

    flattened = tvm_ffi.structural_map(stage.epilogue, (tvm.ir.TensorLoad, flatten))
    if contains(find(flattened, tvm.ir.Var), stage.row):
        raise PatternError("its rows vary, and it computes with a row's number or does not read an operand row by row")
    return substitute(flattened, [(row, stage.row)])
