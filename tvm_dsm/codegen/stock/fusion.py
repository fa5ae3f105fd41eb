"""Which blocks share a kernel. Elementwise work joins its neighbours, and no reduction is ever computed twice."""

from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from ...ir.expressions import BINARY, cast, dtype_of, function_name, is_float, substitute
from ...ir.loops import Buffer, Expr, contains, find
from ..emit import new_buffer
from .blocks import Axis, Block, Step, size
from .numerics import in_float32
from .writer import Writer

_MAX_NODES = 400  # of a block's expressions, as inlining a value with several uses multiplies them
_LONG, _FEW, _PARTS = 1 << 15, 128, 256  # terms, outputs, and the parts that such a reduction is cut into


def fused(steps: list[Step], temporaries: list[Buffer]) -> list[Step]:
    steps = list(steps)
    for join in (_inlined, _as_epilogue):
        for step in list(steps):
            i = next((i for i, each in enumerate(steps) if _writes(each, step)), -1)
            producer = steps[i] if i >= 0 else None
            if isinstance(producer, Block) and contains(temporaries, producer.output) and _can_move(steps, i):
                readers = [each for each in steps if isinstance(each, Block) and _loads(each, producer)]
                if (joined := join(producer, readers)) is not None:
                    changed = dict(zip(map(id, readers), joined, strict=True))
                    steps = [changed.get(id(each), each) for each in steps if each is not producer]
    return steps


def in_parts(block: Block) -> list[Block]:
    """A long reduction with few outputs takes two steps: all cores share the first, and its sums stay accurate."""
    sums = block.reduction
    if not sums or not all(isinstance(axis.extent, tirx.IntImm) for axis in block.axes):
        return [block]
    varies = not all(isinstance(axis.extent, tirx.IntImm) for axis in sums.axes)
    if size(block.axes) > (_FEW // 8 if varies else _FEW) or (size(sums.axes) < _LONG and not varies):
        return [block]
    writer = Writer(block)
    depth = writer.count(sums.axes)
    part = Axis(tvm.ir.Var("part", writer.index_type), writer.index(_PARTS))
    step = Axis(tvm.ir.Var("step", writer.index_type), (depth + (_PARTS - 1)) // _PARTS)
    at = writer.point(sums.axes, flat := part.var * step.extent + step.var)
    guard = flat < depth
    if sums.guard is not None:
        guard = tirx.if_then_else(guard, substitute(sums.guard, at), tirx.const(False))
    axes = (part, *block.axes)
    partial = new_buffer("partial", [axis.extent for axis in axes], dtype_of(sums.result))
    indices = tuple(axis.var for axis in axes)
    first = replace(sums, axes=(step,), init=sums.identity, term=substitute(sums.term, at), guard=guard)
    second = replace(sums, axes=(part,), term=tirx.BufferLoad(partial, list(indices)), guard=None)
    return [Block(partial, indices, axes, sums.result, block.guard, first), replace(block, reduction=second)]


def _writes(step: Step, like: Step) -> bool:
    return isinstance(step, Block) and isinstance(like, Block) and step.output.same_as(like.output)


def _loads(reader: Block, producer: Block) -> list[Expr]:
    return [load for load in reader.loads if load.source.same_as(producer.output)]


def _can_move(steps: list, i: int) -> bool:
    """Whether only plain blocks use its result, nothing else writes that, and nothing changes its sources later."""
    producer = steps[i]
    sources = [load.source for load in producer.loads]
    for j, step in enumerate(steps):
        touched = [step.output] if isinstance(step, Block) else find(step, tvm.ir.Var)
        if j != i and (contains(touched, producer.output) or (j > i and any(contains(touched, s) for s in sources))):
            return False
    return producer.guard is None


def _at(producer: Block, load: Expr) -> list[tuple[Expr, Expr]]:
    return [pair for pair in zip(producer.indices, load.indices, strict=True) if isinstance(pair[0], tvm.ir.Var)]


def _inlined(producer: Block, readers: list[Block]) -> list[Block] | None:
    """Copies and casts always are. Arithmetic is, where that repeats little of it."""
    if producer.reduction:
        return None
    calls = [each for each in find(producer.value, tvm.ir.Call) if function_name(each) != "if_then_else"]
    arithmetic = [each for each in find(producer.value, tuple(BINARY)) if is_float(dtype_of(each))]
    work, times, nodes = len(arithmetic) + 8 * len(calls), 0, _nodes([producer.value])
    for reader in readers:
        in_terms = reader.reduction is not None and contains(find(reader.reduction.term, tvm.ir.Var), producer.output)
        loads = _loads(reader, producer)
        times += len(set(map(tvm_ffi.structural_hash, loads))) * (reader.steps if in_terms else size(reader.axes))
        if _nodes(reader.expressions) + nodes * len(loads) > _MAX_NODES:
            return None
    if work * (times - producer.steps) > max(8 * producer.steps, 1 << 14):
        return None
    dtype = dtype_of(producer.output)
    stored = cast(dtype, in_float32(producer.value))

    def inline(load: Expr) -> Expr:
        return substitute(stored, _at(producer, load)) if load.source.same_as(producer.output) else load

    return [reader.mapped((tvm.ir.TensorLoad, inline)) for reader in readers]


def _nodes(expressions: list[Expr]) -> int:
    return len(find(expressions, (*BINARY, tirx.Cast, tirx.Select, tvm.ir.Call, tvm.ir.TensorLoad)))


def _as_epilogue(producer: Block, readers: list[Block]) -> list[Block] | None:
    """A reduction's one reader, if that takes each of its results once."""
    if not producer.reduction or len(readers) != 1 or readers[0].reduction or readers[0].guard is not None:
        return None
    (reader,) = readers
    first, *others = _loads(reader, producer)
    at = _at(producer, first)
    extents = {axis.var: axis.extent for axis in (*producer.axes, *reader.axes)}
    if (
        not all(tvm_ffi.structural_equal(first, other) for other in others)
        or len(at) != len(reader.axes)
        or not all(contains([index for _, index in at], axis.var) for axis in reader.axes)
        or not all(tvm_ffi.structural_equal(extents[own], extents[index]) for own, index in at)
    ):
        return None
    moved = producer.mapped((tvm.ir.Var, lambda var: substitute(var, at)))
    stored = cast(dtype_of(producer.output), moved.value)

    def inline(load: Expr) -> Expr:
        return stored if load.source.same_as(producer.output) else load

    return [replace(reader.mapped((tvm.ir.TensorLoad, inline)), reduction=moved.reduction)]
