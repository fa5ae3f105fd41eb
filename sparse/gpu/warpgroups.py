"""A tile of 64 rows whose blocks a warpgroup multiplies with wgmma, from dense rows gathered into shared memory."""

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import equal, u32
from tvm_dsm.codegen.sm90 import tile as shared
from tvm_dsm.codegen.sm90.mainloop import Accumulator, descriptor, left_in_registers, multiply, pin
from tvm_dsm.ir.loops import Buffer, Expr

from ..codegen.function import Function
from ..codegen.row_tiles import Share, Strip
from ..formats.plan import WARP, WARPGROUP, Part, mma_strip
from .tensor_cores import FragmentTile

_PANEL = 64  # elements in a swizzled line
_GROUP = 16  # columns that one wgmma sums


class WarpgroupTile(FragmentTile):
    """A round gathers `unroll` groups of rows at once, and other warpgroups hide its wait.

    The blocks go straight to registers, each round's during the one before.
    """

    def __init__(
        self, function: Function, cta: Cta, part: Part, number: int, tile: Expr, first: Expr, batch: Expr
    ) -> None:
        plan = part.plan
        self._thread, self._mine = cta.thread % WARPGROUP, cta.uniform("warpgroup", cta.thread // WARPGROUP)
        self._staged = shared.Tile(mma_strip(plan), _GROUP * plan.unroll, transposed=True)
        self._memory = cta.allocate(plan.threads // WARPGROUP * self._staged.bytes) + self._mine * self._staged.bytes
        self._cols_ahead = cta.registers("cols", plan.unroll, "int32")
        self._left = cta.registers("left", 4 * plan.unroll, "uint32")
        strip = paired_strip(cta, first, mma_strip(plan), batch)
        super().__init__(function, cta, part, number, tile, first, strip)

    @property
    def held_rows(self) -> int:
        return 2

    def row_in_tile(self, r: Expr) -> Expr:
        return self._thread // WARP * 16 + r * 8 + self.cta.lane // 4

    def prefetch(self, share: Share) -> None:
        self._load_cols(share, 0)
        self._load_blocks(share, 0)

    def walk_with_padding(self, share: Share) -> None:
        cta, stride = self.cta, share.count * self.plan.unroll
        sums = Accumulator.new(cta, "products", self._staged.rows // 8)
        sums.clear(cta)
        right = descriptor(cta, self._staged, self._memory)
        groups = cta.uniform("groups", (self.end - self.start) // _GROUP - share.me)
        with cta.loop_of(tirx.ForKind.SERIAL, "round", tirx.truncdiv(groups + stride - 1, stride)) as turn:
            self._gather_rows(share, turn)
            self._load_cols(share, turn + 1)
            cta.ptx("cp.async.wait_all")
            cta.ptx("fence.proxy.async.shared::cta")
            self._sync()
            left = left_in_registers(cta, self._left)(0)
            pin(cta, sums)
            multiply(cta, sums, left, [right], self._staged, self.product.dtype)
            cta.ptx("wgmma.wait_group.sync.aligned", 0)
            pin(cta, sums)
            left_in_registers(cta, self._left)  # wgmma has been reading them until now
            self._load_blocks(share, turn + 1)
            self._sync()
        pair_up(cta, sums, self.accumulator)

    def _sync(self) -> None:
        self.cta.ptx("bar.sync", u32(1 + self._mine), u32(WARPGROUP))

    def _column(self, share: Share, turn: Expr, u: int) -> Expr:
        return self.start + ((turn * self.plan.unroll + u) * share.count + share.me) * _GROUP

    def _load_cols(self, share: Share, turn: Expr) -> None:
        """The packer gives each lane four neighbouring columns, which wgmma takes as terms k, k + 1, k + 8, k + 9."""
        term = self._thread // 8
        for u in range(self.plan.unroll):
            self.cta.store(self._cols_ahead, u, 0)
            with self.cta.when((column := self._column(share, turn, u)) < self.end):
                mine = column + term % 8 // 2 * 4 + term // 8 * 2 + term % 2
                self.cta.store(self._cols_ahead, u, self.at("col0", mine))

    def _load_blocks(self, share: Share, turn: Expr) -> None:
        for u in range(self.plan.unroll):
            for i in range(4):
                self.cta.store(self._left, 4 * u + i, 0)
            with self.cta.when((column := self._column(share, turn, u)) < self.end):
                self.load_blocks(self._left, u, column * (self.plan.rows // 8) + self._thread)

    def _gather_rows(self, share: Share, turn: Expr) -> None:
        """Eight threads copy one line. A group beyond the tile's end is filled with zeros, and reads nothing."""
        term, piece = self._thread // 8, self._thread % 8
        line = self._memory + term * 2 * _PANEL + (piece ^ term % 8) * 16
        for u in range(self.plan.unroll):
            size = u32(tirx.Select(self._column(share, turn, u) < self.end, 16, 0))
            for offset, (col, _) in self._staged.boxes(0, self.first, 0):
                source = T.address_of(self.dense_vector(self._cols_ahead[u], col + piece * 8))
                where = u32(line + offset + self._staged.offset(_GROUP * u))
                self.cta.ptx("cp.async.cg.shared.global", where, source, 16, size)


def paired_strip(cta: Cta, first: Expr, cols: int, batch: Expr) -> Strip:
    """The columns that `pair_up` leaves a thread with."""
    return Strip(first + cta.lane % 2 * 8 + cta.lane % 4 // 2 * 4, 16, cols // 16, 4, batch)


def pair_up(cta: Cta, sums: Accumulator, into: Buffer) -> None:
    """Neighbouring lanes swap halves, so that each has four columns in a row and stores fill whole sectors."""
    is_even, repeat = equal(cta.lane % 2, 0), sums.groups // 2
    with cta.loop("u", repeat, unroll=True) as u:
        for r, v in ((0, 0), (0, 1), (1, 0), (1, 1)):
            low, high = (sums.quad(2 * u + half)[2 * r + v] for half in (0, 1))
            other = cta.from_lane_across(tirx.Select(is_even, high, low), 1)
            first = (r * repeat + u) * 4 + v
            cta.store(into, first, tirx.Select(is_even, low, other))
            cta.store(into, first + 2, tirx.Select(is_even, other, high))
