"""Which tiles a thread takes: its own share, and then by work stealing what slower threads have not begun."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.emit import tiles_of
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Expr

from ..codegen.function import Function

_SERIAL = tirx.ForKind.SERIAL
_CHUNKS = 16  # of a share
_IN_A_LOAD = 8  # entries of a block
_APART = 32  # counters, so that each has its cache lines to itself
_STEALS_FROM = 12_000  # loads by a thread; stealing costs 3 us on 16 cores, and saves about a fifth

# A look first, since it leaves the line with its other readers.
CLAIM = f"""
define linkonce_odr i32 @claim_chunk(ptr %counter) alwaysinline {{
  %seen = load atomic i32, ptr %counter monotonic, align 4
  %is_left = icmp slt i32 %seen, {_CHUNKS}
  br i1 %is_left, label %claim, label %leave
claim:
  %chunk = atomicrmw add ptr %counter, i32 1 monotonic
  ret i32 %chunk
leave:
  ret i32 {_CHUNKS}
}}
"""


class Shares:
    """Of one part of a format. Make it before the parallel loop."""

    def __init__(self, function: Function, prefix: str, may_steal: bool) -> None:
        self._function, self._prefix, code, threads = function, prefix, function.host, function.plan.threads
        self._steals: Expr | None = None
        if may_steal and threads > 1:
            counts = function.extent(None), tiles_of(function.width, function.plan.vector), function.batches
            is_narrow = function.plan.level.has_blocks and not function.product.lane_index  # a load is of a block
            work = math.prod(cast("int64", each) for each in counts) // (_IN_A_LOAD if is_narrow else 1)
            self._steals = code.let("steals", cast("int32", work >= _STEALS_FROM * threads))
            self._claims = code.registers("claims", threads * _APART, "int32")
            with code.loop_of(_SERIAL, "thread", threads * self._steals) as thread:
                code.store(self._claims, thread * _APART, 0)

    def own(self, thread: Expr, team: int = 1) -> tuple[Expr, Expr]:
        """The count of its tiles, and the first. Each `team` of threads pools its tiles."""
        function = self._function
        bounds = function.number(f"{self._prefix}bounds") + thread // team * team
        first, last = (function.host.let("bound", function.index[bounds + i]) for i in (0, team))
        return last - first, first

    @contextmanager
    def tiles(self, thread: Expr) -> Iterator[Expr]:
        code, threads, steals = self._function.host, self._function.plan.threads, self._steals
        if steals is None:
            with code.loop_of(_SERIAL, "tile", *self.own(thread)) as tile:
                yield tile
            return
        with code.loop_of(_SERIAL, "hop", 1 + (threads - 1) * steals) as hop:
            owner, chunk = code.let("owner", (thread + hop) % threads), code.registers("chunk", 1, "int32")
            (count, first), taken = self.own(owner), _CHUNKS - (_CHUNKS - 1) * steals

            def claim(otherwise: int) -> None:
                code.store(chunk, 0, otherwise)
                with code.when(steals > 0):
                    counter = T.address_of(self._claims[owner * _APART])
                    code.store(chunk, 0, tirx.call_extern("int32", "claim_chunk", counter))

            claim(0)
            with code.while_(chunk[0] < _CHUNKS):
                start, end = (
                    code.let("cut", cast("int32", cast("int64", count) * cast("int64", chunk[0] + n) // _CHUNKS))
                    for n in (0, taken)
                )
                with code.loop_of(_SERIAL, "tile", end - start, first + start) as tile:
                    yield tile
                claim(_CHUNKS)
