"""A sparse product on a CPU: each thread starts on an equal share of the entries, a register tile at a time."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.emit import all_of, equal, new_buffer, sequence
from tvm_dsm.codegen.host import Program
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr

from ..codegen.chunks import Chunk
from ..codegen.dots import Dots
from ..codegen.function import At, Function
from ..codegen.row_tiles import ALONE, RowTile, Strip
from ..codegen.softmax_tiles import SoftmaxTile
from ..formats.plan import Part, parts, strip_team
from ..notation.parser import accesses
from . import amx
from .shares import CLAIM, Shares
from .sums import Sums

_SERIAL = tirx.ForKind.SERIAL

# What TensorIR cannot say: a non-temporal store, the fence after it, a gather, a prefetch of two lines into L2,
# and a pointer as a number. Unless it is volatile, LLVM may merge that store with the ordinary one for a misaligned
# place, and a cache line that gets stores of both kinds takes many times as long.
_INSTRUCTIONS = """
define linkonce_odr i64 @as_number(ptr %pointer) alwaysinline {{
  %number = ptrtoint ptr %pointer to i64
  ret i64 %number
}}
define linkonce_odr void @stream_store_{size}(ptr %to, ptr %from) alwaysinline {{
  %vector = load <{words} x float>, ptr %from, align 4
  store volatile <{words} x float> %vector, ptr %to, align {size}, !nontemporal !0
  ret void
}}
declare <{rows} x {real}> @llvm.masked.gather.v{rows}{kind}.v{rows}p0(
    <{rows} x ptr>, i32, <{rows} x i1>, <{rows} x {real}>)
define linkonce_odr void @gather_{rows}_{dtype}(ptr %to, ptr %from, ptr %at) alwaysinline {{
  %indices = load <{rows} x i32>, ptr %at, align 4
  %pointers = getelementptr {real}, ptr %from, <{rows} x i32> %indices
  %vector = call <{rows} x {real}> @llvm.masked.gather.v{rows}{kind}.v{rows}p0(
      <{rows} x ptr> %pointers, i32 4, <{rows} x i1> <{all}>, <{rows} x {real}> zeroinitializer)
  store <{rows} x {real}> %vector, ptr %to, align 4
  ret void
}}
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
define linkonce_odr void @prefetch_row(ptr %row) alwaysinline {{
  %next = getelementptr i8, ptr %row, i64 64
  call void @llvm.prefetch.p0(ptr %row, i32 0, i32 2, i32 1)
  call void @llvm.prefetch.p0(ptr %next, i32 0, i32 2, i32 1)
  ret void
}}
define linkonce_odr void @stream_fence() alwaysinline {{
  fence seq_cst
  ret void
}}
!0 = !{{i32 1}}
"""


def lower_for_cpu(function: Function, dots: Dots | None = None) -> Program:
    code, plan, has_rows = function.host, function.plan, function.product.reduction is not None
    with code.scope() as body:
        has_amx = amx.permission(code) if plan.uses_amx else False
        # A thread's dot products and its copies of a strip are for tiles that are known beforehand.
        may_steal, own_parts = not (dots or plan.strips_outside), parts(plan, on_gpu=False) if has_rows else []
        shares = [Shares(function, prefix, may_steal) for prefix in [f"{n}." for n in range(len(own_parts))] or [""]]
        with code.loop_of(tirx.ForKind.PARALLEL, "thread", plan.threads) as thread, amx.configured(code, has_amx):
            sums = dots and dots.attach(function, code, lambda arrays: Sums(code, arrays, plan.rows))
            if not has_rows:
                _run_chunks(function, shares[0], thread)
            for number, part in enumerate(own_parts):
                _run_part(function, part, number, shares[number], thread, has_amx)
            if sums:
                sums.store(thread, plan.threads)
            if plan.stream:
                code.do(tirx.call_extern("void", "stream_fence"))
    size = plan.vector * function.product.itemsize if plan.stream else 16
    real, kind = ("double", "f64") if function.product.dtype == "float64" else ("float", "f32")
    gather = {
        "dtype": function.product.dtype,
        "rows": plan.rows,
        "real": real,
        "kind": kind,
        "all": ", ".join(["i1 true"] * plan.rows),
    }
    source = tvm.ir.StringImm(
        _INSTRUCTIONS.format(words=size // 4, size=size, **gather) + CLAIM + amx.INTERLEAVE * plan.uses_amx
    )
    code.add(tirx.AttrStmt(0, "pragma_import_llvm", source, sequence(body)))
    return function.program({})


def _run_chunks(function: Function, shares: Shares, thread: Expr) -> None:
    code = function.host
    with shares.tiles(thread) as number, code.loop("batch", function.batches) as batch:
        chunk = Chunk(function, code, number, batch)
        chunk.hold_row()
        first = chunk.start
        for size in (function.plan.unroll >> n for n in range(function.plan.unroll.bit_length())):
            groups = code.let("groups", (chunk.end - first) // size)
            with code.loop_of(_SERIAL, "group", groups) as group:
                positions = [first + group * size + i for i in range(size)]
                for p, total in zip(positions, chunk.inner_sums(positions), strict=True):
                    chunk.finish(p, chunk.stored(p), total)
            first = code.let("first", first + groups * size)


def _run_part(function: Function, part: Part, number: int, shares: Shares, thread: Expr, has_amx: Expr) -> None:
    code, team = function.host, strip_team(function.product, function.plan)

    def run(tile: Expr, strip: Strip) -> None:
        if part.plan.uses_amx and strip.vector == part.plan.vector:
            work: RowTile = amx.AmxTile(function, part, number, tile, strip, has_amx)
        else:
            work = (SoftmaxTile if function.product.score else RowTile)(function, code, part, number, tile, strip)
        work.reduce(ALONE)
        streams = part.plan.stream and strip.vector == part.plan.vector
        work.finish((lambda vector, offset: _stream(function, vector, offset)) if streams else None)

    if part.plan.strips_outside:
        mine = shares.own(thread, team)
        for strip in strips_of(function):
            is_mine = team == 1 or equal(strip.first // (part.plan.repeat * part.plan.vector) % team, thread % team)
            with code.when(all_of(mine[0] > 0, is_mine)), copied(function, strip):
                with code.loop_of(_SERIAL, "tile", *mine) as tile:
                    run(tile, strip)
    else:
        with shares.tiles(thread) as tile:
            for strip in strips_of(function):
                run(tile, strip)


@contextmanager
def copied(function: Function, strip: Strip) -> Iterator[None]:
    """Gives the thread a dense copy of the strip. In place, its lines are a row apart, and crowd a few cache sets."""
    code, product, width = function.host, function.product, strip.repeat * strip.vector
    assert product.reduction is not None
    batch = function.unflatten(strip.batch, product.batch_indices)
    for access in dict.fromkeys(accesses(product.reduction.body)):
        varying = [index for index in access.indices if index not in product.batch_indices]
        if len(varying) != 2 or varying[0] not in product.col_indices or varying[1] != product.lane_index:
            continue
        col, lane = varying
        size = cast("int64", function.extent(col)) * width
        code.add(tirx.AllocBuffer(copy := new_buffer("strip", [size + 1], product.sum_dtype)))
        with code.loop_of(_SERIAL, "row", function.extent(col)) as row, code.loop("u", strip.repeat, unroll=True) as u:
            with function.each_lane(code, strip.vector) as v:
                value = function.value(code, access, {**batch, col: row, lane: strip.first + u * strip.vector + v}, {})
                code.store(copy, cast("int64", row) * width + cast("int64", u * strip.vector + v), value)
        function.copies[access] = functools.partial(_from_copy, copy, col, lane, width, strip.first)
    yield
    function.copies.clear()


def _from_copy(copy: Buffer, col: str, lane: str, width: int, first: Expr, at: At) -> Expr:
    return copy[cast("int64", at[col]) * width + cast("int64", at[lane] - first)]


def strips_of(function: Function) -> Iterator[Strip]:
    """Iterating over it emits the loops: whole strips, then the whole vectors that are left, then a short one."""
    code, vector, repeat, width = function.host, function.plan.vector, function.plan.repeat, function.width
    with code.loop("batch", function.batches) as batch:
        if not isinstance(width, int):
            done: Expr = 0
            for count, length in dict.fromkeys(((repeat, vector), (1, vector), (1, 1))):
                with code.loop("strip", (width - done) // (count * length)) as strip:
                    yield Strip(done + strip * count * length, length, count, length, batch)
                done = width // (count * length) * (count * length)
            return
        vectors, tail = divmod(width, vector)
        if vectors >= repeat:
            with code.loop("strip", vectors // repeat) as strip:
                yield Strip(strip * repeat * vector, vector, repeat, vector, batch)
        if vectors % repeat:
            yield Strip(vectors // repeat * repeat * vector, vector, vectors % repeat, vector, batch)
        if tail:
            yield Strip(vectors * vector, tail, 1, tail, batch)


def _stream(function: Function, vector: Buffer, offset: Expr) -> None:
    code, out, width = function.host, function.arrays[function.product.output.name], int(vector.shape[0])
    address = T.address_of(out[offset])
    as_number = tirx.call_pure_extern("int64", "as_number", address)
    misalignment = cast("int32", as_number % (width * function.product.itemsize))
    with code.when(equal(misalignment, 0)):
        code.do(
            tirx.call_extern(
                "void", f"stream_store_{width * function.product.itemsize}", address, T.address_of(vector[0])
            )
        )
    with code.otherwise(), function.each_lane(code, width) as v:
        code.store(out, offset + cast("int64", v), vector[v])
