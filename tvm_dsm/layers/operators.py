"""One operator's TensorIR as definitions. If its extents vary it must treat all rows alike, and works on matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..codegen.stock.blocks import Block, read_steps
from ..errors import PatternError
from ..ir.definitions import Definition
from ..ir.expressions import cast, check_arithmetic, dtype_of, function_name, is_float, with_loads
from ..ir.loops import Buffer, Expr, contains, find

PROBE = 24
"""The number of rows at which a graph is partitioned if they vary."""
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")  # of positions, and of quantised weights
_COSTLY = ("sin", "cos", "tan")  # every layer would work out a rotary embedding's table again


def array(name: str, shape: Sequence[Any], dtype: str) -> Buffer:
    return tirx.decl_buffer([cast("int64", extent) for extent in shape], dtype, name, layout=None)


@dataclass(frozen=True, eq=False)
class Operator:
    inputs: list[Buffer]
    outputs: list[Buffer]
    blocks: list[Definition]
    products: list[Buffer]
    """Those of its arrays that hold the sums of a product."""
    with_rows: list[Buffer]
    """Those that stand for a varying number of rows."""


def read_operator(func: tirx.PrimFunc, outputs: int = 1) -> Operator | None:
    """None unless it is elementwise work, moves, products and reductions of floats along the last axis."""
    root = func.body.block if isinstance(func.body, s_tir.SBlockRealize) else None
    if root is None or root.match_buffers or func.attrs.get("tirx.is_scheduled"):
        return None
    params = [param for param in func.params if tirx.is_buffer_var(param)]
    steps, reader = read_steps(root.body if root.alloc_buffers else func.body), _Reader(params[:-outputs])
    try:
        for step in steps:
            reader.add(step)
        inputs, results = ([reader.array(each) for each in some] for some in (params[:-outputs], params[-outputs:]))
    except PatternError:
        return None
    written = [block.buffer for block in reader.blocks]
    if len(set(written)) < len(written) or set(inputs) & set(written) or not set(results) <= set(written):
        return None
    if any(not _is_fixed(each.shape) and not reader.is_matrix(each) for each in params):
        return None
    return Operator(inputs, results, reader.blocks, reader.products, reader.with_rows)


def _is_fixed(extents: Sequence[Expr]) -> bool:
    return all(isinstance(extent, tirx.IntImm) for extent in extents)


def _is_one(extent: Expr) -> bool:
    return isinstance(extent, tirx.IntImm) and int(extent) == 1


def _picks_slices(value: Expr) -> bool:
    """Whether it takes the rows or the matrices that an array names, such as experts or the scales of groups."""
    is_load = isinstance(value, tvm.ir.TensorLoad) and len(value.indices) in (2, 3)
    return is_load and all(isinstance(each, tvm.ir.Var | tirx.IntImm) for each in list(value.indices)[1:])


def _require(condition: Any) -> None:
    if not condition:
        raise PatternError("the operator is opaque")


class _Reader:
    def __init__(self, inputs: Sequence[Buffer]) -> None:
        varying = next((list(each.shape) for each in inputs if not _is_fixed(each.shape)), [])
        self._leading = [extent for extent in varying[:-1] if not _is_one(extent)]
        self._row = tvm.ir.Var("row", "int64")
        self._arrays: dict[Buffer, Buffer] = {}
        self.blocks, self.products, self.with_rows = list[Definition](), list[Buffer](), list[Buffer]()

    def is_matrix(self, buffer: Buffer) -> bool:
        """Whether its last axis is its columns, as the graph takes it to be."""
        last = buffer.shape[-1]
        return isinstance(last, tirx.IntImm) and int(last) == int(self.array(buffer).shape[1])

    def array(self, buffer: Buffer) -> Buffer:
        if buffer not in self._arrays:
            shape = list(buffer.shape)
            if varies := not _is_fixed(shape):
                extents, count = [extent for extent in shape if not _is_one(extent)], len(self._leading)
                _require(count and len(extents) - count in (0, 1) and _is_fixed(extents[count:]))
                _require(tvm_ffi.structural_equal(extents[:count], self._leading))
                shape = [PROBE, *(extents[count:] or [1])]
            _require(math.prod(map(int, shape)) > 0 and not len(buffer.strides))
            self._arrays[buffer] = array(str(buffer.name), list(map(int, shape)), dtype_of(buffer))
            self.with_rows += [self._arrays[buffer]] * varies
        return self._arrays[buffer]

    def add(self, block: Any) -> None:
        _require(isinstance(block, Block) and block.guard is None)
        out, sums = self.array(block.output), block.reduction
        _require(is_float(dtype_of(out)) or (dtype_of(out) in ("bool", *INTEGERS) and not sums))
        _require(sums or not any(function_name(each) in _COSTLY for each in find(block.value, tvm.ir.Call)))
        leading = block.axes[: len(self._leading) * contains(self.with_rows, out)]
        axes, summed = block.axes[len(leading) :], sums.axes if sums else ()
        _require(all(_is_fixed([axis.extent]) and dtype_of(axis.var) == "int64" for axis in (*axes, *summed)))
        _require(
            tvm_ffi.structural_equal([a.extent for a in block.axes], [e for e in block.output.shape if not _is_one(e)])
        )
        known = [axis.var for axis in (*axes, *summed)]

        def indices(buffer: Buffer, given: Sequence[Expr]) -> list[Expr]:
            if not contains(self.with_rows, self.array(buffer)):
                return list(given)
            moving = [index for index, extent in zip(given, buffer.shape, strict=True) if not _is_one(extent)]
            _require(leading and tvm_ffi.structural_equal(moving[: len(leading)], [axis.var for axis in leading]))
            return [self._row, *(moving[len(leading) :] or [cast("int64", 0)])]

        def translated(value: Expr) -> Expr:
            is_plain = not any(find(list(load.indices), tvm.ir.TensorLoad) for load in find(value, tvm.ir.TensorLoad))
            _require(is_plain or (_picks_slices(value) and not leading))
            value = with_loads(value, lambda x: tirx.BufferLoad(self.array(x.source), indices(x.source, x.indices)))
            _require(all(tirx.is_buffer_var(v) or contains([self._row, *known], v) for v in find(value, tvm.ir.Var)))
            return value

        ranges = [(self._row, PROBE)] * bool(leading) + [(axis.var, int(axis.extent)) for axis in axes]
        name, at = str(out.name), indices(block.output, block.indices)
        if not sums:
            check_arithmetic(value := translated(block.value))
            self.blocks.append(Definition(name, out, ranges, at, cast(dtype_of(out), value)))
            return
        is_along_rows = len(summed) == 1 and any(
            load.indices and load.indices[-1].same_as(sums.axes[0].var) for load in find(sums.term, tvm.ir.TensorLoad)
        )
        _require((block.product or is_along_rows) and sums.guard is None and isinstance(sums.init, tirx.FloatImm))
        total = out if dtype_of(out) == dtype_of(sums.result) else array(name, out.shape, dtype_of(sums.result))
        update = sums.combine(tirx.BufferLoad(total, at), translated(sums.term))
        terms = [(axis.var, int(axis.extent)) for axis in summed]
        self.blocks.append(Definition(name, total, ranges, at, update, terms, sums.init))
        self.products += [total] * bool(block.product)
        if total is not out:
            self.with_rows += [total] * bool(leading)
            self.blocks.append(
                Definition(f"{name}_rounded", out, ranges, at, cast(dtype_of(out), tirx.BufferLoad(total, at)))
            )
