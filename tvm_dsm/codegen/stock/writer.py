"""What the loops of a plain block have in common on both devices."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import tvm
from tvm import tirx

from ...ir.expressions import cast, dtype_of, substitute
from ...ir.loops import Buffer, Expr
from ..emit import Code, new_buffer, sequence
from .blocks import Axis, Bindings, Block


def with_temporary(buffer: Buffer, body: tirx.Stmt) -> tirx.Stmt:
    """It is a view, as TVM would try to shrink the array, and with extents that vary it divides by zero, or fails."""
    storage = new_buffer(f"{buffer.name}_storage", [math.prod(buffer.shape)], dtype_of(buffer))
    last_use = tirx.Evaluate(storage.data)  # TVM does not see those through the view, and would reuse the memory
    return tirx.SeqStmt([tirx.AllocBuffer(storage), tirx.DeclBuffer(buffer, data=storage.data), body, last_use])


class Writer(Code):
    """Unlike our own kernels, stock ones may need 64-bit indices."""

    private = "local"
    """The scope of a thread's own arrays."""

    def __init__(self, block: Block | None, axes: Sequence[Axis] = ()) -> None:
        super().__init__()
        self.block: Any = block
        self.sums: Any = block and block.reduction
        every = (*axes, *(block.axes if block else ()), *(self.sums.axes if self.sums else ()))
        self.index_type = "int32" if all(dtype_of(axis.var) == "int32" for axis in every) else "int64"

    def index(self, value: Expr | int) -> Expr:
        return cast(self.index_type, int(value) if isinstance(value, tirx.IntImm) else value)

    def count(self, axes: Sequence[Axis]) -> Expr:
        count = self.index(1)
        for axis in axes:
            count = count * self.index(axis.extent)
        return count

    def tiles(self, axes: Sequence[Axis], tile: int) -> Expr:
        return (self.count(axes) + (tile - 1)) // tile

    def point(self, axes: Sequence[Axis], flat: Expr) -> Bindings:
        """The axes' values at a position in row-major order."""
        at: Bindings = []
        for i, axis in reversed(list(enumerate(axes))):
            at.append((axis.var, flat % self.index(axis.extent) if i else flat))
            flat = flat // self.index(axis.extent)
        return at

    @contextmanager
    def over(self, extent: Expr | int, kind: tirx.ForKind | str = tirx.ForKind.SERIAL) -> Iterator[Expr]:
        """A loop. `kind` may be the name of a thread index."""
        var, extent, thread = tvm.ir.Var("i", self.index_type), self.index(extent), None
        with self.scope() as body:
            yield var
        if isinstance(kind, str):
            thread = tirx.IterVar(None, tvm.ir.Var("thread", self.index_type), tirx.IterVar.ThreadIndex, kind)
            kind = tirx.ForKind.THREAD_BINDING
        self.add(tirx.For(var, self.index(0), extent, kind, sequence(body), thread))

    @contextmanager
    def nest(self, axes: Sequence[Axis]) -> Iterator[Bindings]:
        with ExitStack() as stack:
            yield [(axis.var, stack.enter_context(self.over(axis.extent))) for axis in axes]

    def array(self, name: str, count: int, scope: str) -> Buffer:
        """Of the type of the sums."""
        buffer = new_buffer(name, [count], dtype_of(self.sums.result), scope=scope)
        self.add(tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": tirx.const(1)}))
        self.do(buffer.data)  # which keeps TVM from giving it a size that varies
        return buffer

    @contextmanager
    def temporary(self, name: str, count: Expr) -> Iterator[Buffer]:
        """An array on a CPU's heap."""
        with self.scope() as body:
            yield (buffer := new_buffer(name, [count], dtype_of(self.sums.result)))
        self.add(with_temporary(buffer, sequence(body)))

    def accumulators(self, count: int) -> Buffer:
        sums = self.array("sums", count, self.private)
        with self.over(count) as i:
            self.store(sums, i, self.sums.identity)
        return sums

    def combine(self, sums: Buffer, i: Expr | int, value: Expr) -> None:
        self.store(sums, i, self.sums.combine(sums[i], value))

    def step(self, sums: Buffer, i: Expr | int, at: Bindings) -> None:
        """Takes in one term."""
        with self._guarded(self.block.guard, at), self._guarded(self.sums.guard, at):
            self.combine(sums, i, substitute(self.sums.term, at))

    def finish(self, at: Bindings, total: Expr | None = None) -> None:
        """Stores one element, given what its terms came to."""
        block = self.block
        if total is not None:
            at = [*at, (self.sums.result, self.sums.combine(substitute(self.sums.init, at), total))]
        store = tirx.BufferStore(block.output, cast(dtype_of(block.output), block.value), list(block.indices))
        with self._guarded(block.guard, at):
            self.add(substitute(store, at))

    def element(self, at: Bindings) -> None:
        """Computes and stores one element, with its terms in order."""
        if not self.sums:
            return self.finish(at)
        sums = self.accumulators(1)
        with self.nest(self.sums.axes) as term:
            self.step(sums, 0, at + term)
        return self.finish(at, sums[0])

    def _guarded(self, guard: Expr | None, at: Bindings) -> Any:
        return self.when(True if guard is None else substitute(guard, at))
