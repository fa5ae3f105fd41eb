"""A kernel's view of the ranks: their memory, the threads that act together, and waits that have a time limit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder.ir import add_to_parent

from ..codegen.emit import Code, equal, u32
from ..errors import OptionError
from ..ir.expressions import cast
from ..ir.loops import Buffer, Expr
from .instructions import Instructions, pointer
from .layout import CELL, Awaited, Field, WorkspaceLayout


@dataclass(frozen=True)
class Team:
    """The threads that call a primitive together."""

    index: Expr = 0
    size: Expr = 1
    sync: Callable[[Code], None] = lambda code: None

    @staticmethod
    def whole_cta() -> "Team":
        size = [cast("int32", T.cuda.mov_sreg(32, f"ntid.{axis}")) for axis in "xyz"]
        x, y, z = (cast("int32", T.cuda.mov_sreg(32, f"tid.{axis}")) for axis in "xyz")
        return Team((z * size[1] + y) * size[0] + x, size[0] * size[1] * size[2], lambda c: c.do(T.cuda.cta_sync()))


@dataclass(frozen=True)
class Link:
    layout: WorkspaceLayout
    table: Buffer
    team: Team
    code: Code | None = None
    """Where its statements go. None is the TVMScript function that is being parsed."""
    scope: str = "sys"

    @property
    def rank(self) -> Expr:
        return cast("int32", self.table[int(Field.RANK)])

    def is_near(self, rank: Expr) -> Expr | bool:
        """Whether the rank is on this host, where a kernel can reach its memory."""
        return not self.layout.spans_hosts or tirx.NE(self.address(0, rank), cast("int64", 0))

    def by(self, team: Team) -> "Link":
        return replace(self, team=team)

    def within_gpu(self) -> "Link":
        """For signals whose writers and readers are all on this device, which spares them the system's fence."""
        return replace(self, scope="gpu")

    def address(self, offset: Expr | int, rank: Expr | None = None) -> Expr:
        base = self.table[int(Field.OWN) if rank is None else int(Field.PEERS) + cast("int32", rank)]
        return base + cast("int64", offset)

    def row_address(self, name: str, row: Expr, rank: Expr | None = None) -> Expr:
        region, offset = self.layout.region(name)
        return self.address(cast("int64", row) * region.row_bytes + cast("int64", offset), rank)

    @contextmanager
    def writing(self) -> Iterator[tuple[Code, Instructions]]:
        code = self.code or Code()
        instructions = Instructions(code, self.layout.on_gpu, self.scope)
        with instructions.available():
            yield code, instructions
        if self.code is None:
            if not IRBuilder.is_in_scope():
                raise OptionError("Call the primitives inside a TVMScript function.")
            add_to_parent(code.body())

    def notify(self, cell: Expr, rank: Expr | None, arrivals: int = 1) -> None:
        """After a timeout nothing is signalled, since the data may be wrong. The peers then time out too."""
        with self.writing() as (code, do):
            self.team.sync(code)
            with code.when(equal(self.team.index, 0)), code.when(tirx.EQ(self.failures(do), u32(0))):
                if arrivals == 1:
                    do.store(self.address(cell, rank), do.load(self.address(0)))
                else:
                    do.add_one(self.address(cell, rank))

    def wait(self, cell: Expr, count: Expr, arrivals: int, awaited: tuple[Awaited, Expr, Expr]) -> None:
        """For `count` neighbouring cells of our own. `awaited` says what they stand for: the rank, and the tile."""
        with self.writing() as (code, do):
            with code.when(equal(self.team.index, 0)):
                due = code.let("due", do.load(self.address(0)) * u32(arrivals))
                with code.loop_of(tirx.ForKind.SERIAL, "cell", count) as i:
                    self._spin(code, do, self.address(cell + CELL * i), due, awaited)
            self.team.sync(code)

    def failures(self, do: Instructions) -> Expr:
        return do.load(self.table[int(Field.FAILED)])

    def _spin(self, code: Code, do: Instructions, cell: Expr, due: Expr, awaited: tuple[Awaited, Expr, Expr]) -> None:
        behind = code.registers("behind", 1, "int32")
        code.store(behind, 0, due - do.load(cell))  # a signed difference, which holds when the counter wraps
        with code.when(behind[0] > 0):
            deadline = code.let("deadline", do.nanoseconds() + self.table[int(Field.TIMEOUT_NS)])
            with code.while_(behind[0] > 0):
                do.pause()
                code.store(behind, 0, due - do.load(cell))
                with code.when(behind[0] > 0), code.when(do.nanoseconds() > deadline):
                    self._report(code, (int(awaited[0]), *awaited[1:]))
                with code.when(tirx.NE(self.failures(do), u32(0))):
                    code.store(behind, 0, 0)

    def _report(self, code: Code, words: tuple[Expr, ...]) -> None:
        """Only the first wait to time out says why. Its first word goes last, and tells the host that all are there."""
        do = Instructions(code, self.layout.on_gpu)
        with code.when(tirx.EQ(do.count(pointer(self.table[int(Field.FAILED)])), u32(0))):
            for i in reversed(range(len(words))):
                do.store(self.table[int(Field.REPORT)] + CELL * i, words[i])
