"""The mainloop of quantised weights. Their codes pass through the ring, and are decoded into the left operand.

With many rows that is wgmma's, whose fragment fixes a thread's terms. A few rows would leave most of a wgmma idle, and
use mma.sync. There a thread loads the input too, and as a sum's terms may come in any order, it takes neighbours.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from ...errors import ScheduleError
from ...ir.arithmetic import ceil_div
from ...ir.loops import Expr
from ...ir.operands import Weights, first_rows
from ..cta import Cta
from ..emit import all_of, equal, u32
from ..host import Host
from .codes import CHUNK, CodeReader, Portion, prefetch_scales
from .mainloop import HALVES_OF, PTX_TYPES, Accumulator, descriptor, one_group, pin, wgmma
from .pipeline import Pipeline
from .resources import MMA_ROWS, Needs
from .roles import Consumers

FEW_ROWS = 16


@dataclass(frozen=True, eq=False)
class Block:
    """The sums of up to 64 columns of one branch, which are the tensor cores' rows."""

    sums: Accumulator
    branch: int
    first: int


@dataclass(frozen=True)
class Teams:
    """How the warpgroups share a tile."""

    rows: int
    blocks: int
    warpgroups: int

    @staticmethod
    def of(rows: int, cols: int, branches: int, warpgroups: int) -> "Teams":
        return Teams(rows, branches * ceil_div(cols, MMA_ROWS), max(warpgroups, ceil_div(rows, MMA_ROWS)))

    @property
    def slices(self) -> int:
        """Each takes an equal slice of a step's terms, unless this is 1 and each has blocks of its own."""
        return self.warpgroups if self.rows <= FEW_ROWS or self.blocks % self.warpgroups else 1

    def needs(self, depth: int, held: int) -> Needs:
        """Beside the `held` registers of the tile's sums, which are not live at the same time."""
        if self.warpgroups not in (1, 2, 4) or depth % (64 * self.slices):
            raise ScheduleError(f"1, 2 or 4 warpgroups decode a tile, and {self.slices} need 64 terms each at a step.")
        blocks = self.blocks * self.slices // self.warpgroups
        own = 16 * blocks + 24 if self.rows <= FEW_ROWS else blocks * (self.rows // 2 + 32)
        return Needs(registers=max(0, own - held))


class DecodedProducts:
    def __init__(self, host: Host, weights: Sequence[Weights], cols: int, teams: Teams) -> None:
        self._host, self._weights, self.cols, self.teams = host, weights, cols, teams
        self._depth, self._dtype = weights[0].parts[0].cols, weights[0].parts[0].dtype

    def prefetch(self, consumers: Consumers, col: Expr, first_term: Expr, terms: int) -> None:
        for weights in self._weights:
            for matrix, start in zip(weights.parts, first_rows(weights), strict=True):
                origin, threads = (col - start, first_term), 32 * consumers.warps
                prefetch_scales(self._host, consumers.cta, threads, matrix, origin, (self.cols, terms))

    def place(self, index: Expr) -> Expr:
        """Which of each 8 rows, of either operand, stands at this place in a fragment.

        With the bits reversed, the rows that neighbouring threads load from are in other banks.
        """
        return index % 2 * 4 + index // 2 % 2 * 2 + index // 4 if self.teams.rows <= FEW_ROWS else index

    def slice_of(self, cta: Cta) -> Expr:
        return cta.warp >> 2 if self.teams.slices > 1 else 0

    def accumulated(
        self, consumers: Consumers, ring: Pipeline, origin: tuple[Expr, Expr], first: Expr, steps: int
    ) -> Iterator[list[Block]]:
        """For the tile from this column and term, and so many of the ring's steps from `first`.

        Iterating over it emits a branch for each team of warpgroups, in which their blocks have their sums.
        """
        cta, teams, x = consumers.cta, self.teams.warpgroups // self.teams.slices, ring.operands[0].tile
        places = list(itertools.product(range(len(self._weights)), range(0, self.cols, MMA_ROWS)))
        starts, (col, term) = first_rows(self._weights[0]), origin
        real = cta.let("real", tirx.max(0, tirx.min(steps, (self._depth + x.depth - 1 - term) // x.depth)))
        for team in range(teams):
            with cta.when(teams == 1 or equal(cta.warp >> 2, team)):
                blocks = [Block(Accumulator.new(cta, "turned", x.rows // 8), *at) for at in places[team::teams]]
                for block in blocks:
                    block.sums.clear(cta)
                for i, (start, end) in enumerate(zip(starts, [*starts[1:], 0], strict=True)):
                    with cta.when(all_of(not start or col >= start, not end or col < end)):
                        readers = {each: self._reader(cta, ring, each, i, col - start) for each in blocks}
                        stream = self._by_warps if self.teams.rows <= FEW_ROWS else self._by_warpgroups
                        stream(cta, ring, readers, term, first, real)
                with cta.loop_of(tirx.ForKind.SERIAL, "k", steps - real, real) as k:  # beyond the last term
                    ring.wait(first + k)
                    ring.release(first + k)
                yield blocks

    def _reader(self, cta: Cta, ring: Pipeline, block: Block, part: int, col: Expr) -> CodeReader:
        own = block.first + cta.thread // 32 % 4 * 16 + self.place(cta.lane // 4)
        rows, step = [tirx.min(own + 8 * half, self.cols - 1) for half in range(2)], ring.operands[0].tile.depth
        depth, in_runs = step // self.teams.slices, self.teams.rows <= FEW_ROWS
        portion = Portion(ring.operands[1].tile, block.branch, rows, self.slice_of(cta) * depth, depth, in_runs)
        matrix = self._weights[block.branch].parts[part]
        return CodeReader(self._host, cta, matrix, portion, col, bool(self._depth % step))

    @contextmanager
    def _steps(
        self, cta: Cta, ring: Pipeline, readers: Sequence[CodeReader], term: Expr, first: Expr, steps: Expr
    ) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the ring's steps, each with its first term, once it has arrived."""
        depth = ring.operands[0].tile.depth
        for reader in readers:
            reader.fetch_scales(term)
        with cta.loop_of(tirx.ForKind.SERIAL, "k", steps) as k:
            for reader in readers:
                reader.advance(term + (k + 1) * depth)
            ring.wait(first + k)
            yield first + k, term + k * depth

    def _by_warps(
        self, cta: Cta, ring: Pipeline, readers: dict[Block, CodeReader], term: Expr, first: Expr, steps: Expr
    ) -> None:
        x, kind = ring.operands[0].tile, PTX_TYPES[self._dtype]
        depth, instruction = x.depth // self.teams.slices, f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
        with self._steps(cta, ring, list(readers.values()), term, first, steps) as (step, at):
            for chunk in range(depth // CHUNK):
                own, rights = self.slice_of(cta) * depth + chunk * CHUNK + cta.lane % 4 * 8, []
                for row in range(0, x.rows, 8):
                    words = cta.registers("input", 4, "uint32")
                    rights.append([words[i] for i in range(4)])
                    address = ring.tile_address(0, step) + x.swizzled(row + self.place(cta.lane // 4), own)
                    cta.ptx("ld.shared.v4.b32", *rights[-1], u32(address))
                for block, reader in readers.items():
                    lefts = reader.decode(reader.fetch(ring.tile_address(1, step), chunk), at, chunk)
                    for (i, left), (n, right) in itertools.product(enumerate(lefts), enumerate(rights)):
                        pairs = _interleaved(cta, right, i) if reader.is_interleaved else right[2 * i : 2 * i + 2]
                        cta.ptx(instruction, *block.sums.quad(n), *left, *pairs, *block.sums.quad(n))
            cta.sync_warp()
            ring.release(step)

    def _by_warpgroups(
        self, cta: Cta, ring: Pipeline, readers: dict[Block, CodeReader], term: Expr, first: Expr, steps: Expr
    ) -> None:
        """A chunk is decoded while the products of the last one run, and the codes of the next are on their way."""
        x = ring.operands[0].tile
        depth = x.depth // self.teams.slices
        for block in readers:
            pin(cta, block.sums)
        with self._steps(cta, ring, list(readers.values()), term, first, steps) as (step, at):
            right = descriptor(cta, x, ring.tile_address(0, step) + self.slice_of(cta) * x.offset(depth))
            ahead = [reader.fetch(ring.tile_address(1, step), 0) for reader in readers.values()]
            for chunk in range(chunks := depth // CHUNK):
                fetched = zip(readers.values(), ahead, strict=True)
                if chunk + 1 < chunks:
                    ahead = [reader.fetch(ring.tile_address(1, step), chunk + 1) for reader in readers.values()]
                lefts = [reader.decode(codes, at, chunk) for reader, codes in fetched]
                with one_group(cta):
                    for half, (block, left) in itertools.product(range(2), zip(readers, lefts, strict=True)):
                        wgmma(cta, block.sums, left[half], right(chunk * CHUNK + 16 * half), False, self._dtype)
                cta.ptx("wgmma.wait_group.sync.aligned", 1)
                if not chunk:
                    ring.release_in_line(tirx.max(step - 1, 0), step > first)
        cta.ptx("wgmma.wait_group.sync.aligned", 0)
        for block in readers:
            pin(cta, block.sums)
        with cta.when(steps > 0):
            ring.release(first + steps - 1)


def _interleaved(cta: Cta, run: Sequence[Expr], half: int) -> list[Expr]:
    """Of 8 terms in four words, the pairs (i, i + 4) for i = 2 * half and the next. Equal ones are worked out once."""
    permuted = (tirx.call_pure_extern("uint32", "__byte_perm", run[half], run[half + 2], u32(n)) for n in HALVES_OF)
    return [cta.let("pair", each) for each in permuted]
