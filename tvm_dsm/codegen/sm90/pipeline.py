"""The TMA ring: one producer thread keeps stages of operand tiles filled ahead of the consumers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx
from tvm.script import tirx as T

from ...ir.expressions import bytes_of, dtype_of, unflatten
from ...ir.layouts import Layout
from ...ir.loops import Expr
from ...ir.operands import Decoding
from ..cta import Cta, Group
from ..emit import all_of, equal, u32
from .resources import LOADER_WARPS, Needs, PipelineSize
from .tile import Tile

_LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
_PREFETCH = "cp.async.bulk.prefetch.tensor.{}d.L2.global"


def place_of(decoding: Decoding, row: Expr, term: Expr) -> tuple[Expr, Expr]:
    """The line of the codes' memory, and the 16 bits along it, where a tile from this weight starts."""
    row, term = row // decoding.packed[0], term // decoding.packed[1]
    line, along = (row, term) if decoding.along_terms else (term, row)
    return line, along * bytes_of(dtype_of(decoding.code)) // 2


@dataclass(frozen=True)
class Paging:
    lines: int
    """Of one copy, which lie in one page."""
    locate: Callable[[Cta, Expr, Expr], tuple[Expr, Expr]]
    """For a line of one of the batch's matrices: where it is in its page, and the page. Only after the wait."""


@dataclass(frozen=True)
class Source:
    """A matrix that fills one part of a tile, in the CTAs where `condition` holds."""

    tensor_map: Expr
    part: int = 0
    condition: Expr | bool = True
    first_row: int = 0
    """Where it starts in the operand."""
    batch: Layout = ()
    paging: Paging | None = None
    decoding: Decoding | None = None


class Loader(Protocol):
    """Fills an operand's tiles by the threads of LOADER_WARPS warps, where TMA cannot."""

    @property
    def live_rows(self) -> Expr: ...

    def attach(self, cta: Cta, tile: Tile) -> None:
        """Takes its shared memory."""

    def prime(self, cta: Cta, thread: Expr) -> None:
        """Its work before the previous launch has finished."""

    def fill(self, ring: "Pipeline", thread: Expr) -> None:
        """At each step of the ring, each thread acquires the stage, and arrives at its barrier."""


@dataclass(frozen=True)
class Operand:
    tile: Tile
    sources: Sequence[Source]
    origin: Callable[[Expr], tuple[Expr, Expr]]
    """The first row and the first term of the tile, at a step."""
    sharers: Group
    """The CTAs that one load serves, by multicast."""
    prefetches: Expr | bool = False
    """Whether this CTA is the one that fetches the operand into L2."""
    settled: bool = False
    """Whether no running launch can be writing it, so that it may be loaded at once."""
    gate: Callable[[Expr], None] | None = None
    """Holds the producer back until a step's tile may be loaded."""
    evicts: bool = False
    """Whether L2 should drop it before anything else."""
    loader: Loader | None = None
    """With one it has no sources."""
    batch: Expr = 0

    def boxes(self, cta: Cta, source: Source, step: Expr) -> list[tuple[int, tuple[Expr, ...]]]:
        row, term = self.origin(step)
        digits = zip(unflatten(self.batch, [extent for extent, _ in source.batch]), source.batch, strict=True)
        outer = [digit for digit, (_, stride) in digits if stride][::-1]
        row = row - source.first_row
        boxes = self.tile.boxes(
            source.part, *(place_of(source.decoding, row, term) if source.decoding else (row, term))
        )
        if not (paging := source.paging):
            return [(offset, (*at, *outer)) for offset, at in boxes]
        (width, lines), (_, (_, first)) = self.tile.box, boxes[0]
        pieces = {i: paging.locate(cta, self.batch, first + i) for i in range(0, lines, paging.lines)}
        return [
            (offset + 2 * width * i, (across, line, *outer, page))
            for offset, (across, _) in boxes
            for i, (line, page) in pieces.items()
        ]


class Pipeline:
    """Each stage has a fixed loader among an operand's sharers.

    So a stage's barrier always counts the same warps, and each of them depends on this CTA's next load,
    which stops a fast peer from arriving twice in one phase.
    """

    @staticmethod
    def needs(*loads: tuple[int, int]) -> Needs:
        """A producer warp. Each load is the bytes that reach all CTAs, and the CTAs that one multicast serves."""
        return Needs(warps=1, l2=sum(each // sharers for each, sharers in loads), landed=sum(each for each, _ in loads))

    def __init__(
        self,
        cta: Cta,
        operands: Sequence[Operand],
        size: PipelineSize,
        consumer_warps: int,
        prefetch: int,
        may_be_short: bool = False,
    ) -> None:
        """The steps may be known only at run time, and with `may_be_short` fewer than the stages."""
        self._may_be_short, self._begun = may_be_short, 0
        self.cta, self.operands, self.size, self._prefetch = cta, operands, size, prefetch
        self.memory = cta.allocate(size.bytes)
        self._shared = [operand.sharers for operand in operands if operand.sharers.size > 1]

        def readers(stage: Expr) -> Expr:
            peers = (tirx.Select(self._loads(group, stage), group.size - 1, 0) for group in self._shared)
            return consumer_warps * sum(peers, 1)

        if self.loader:
            self.loader.attach(cta, operands[0].tile)
        self.full = cta.barriers(size.stages, 1 + 32 * LOADER_WARPS * bool(self.loader))
        self._empty = cta.barriers(size.stages, readers) if self.refills else self.full

    @property
    def refills(self) -> bool:
        return not isinstance(self.size.steps, int) or self.size.steps > self.size.stages

    @property
    def loader(self) -> Loader | None:
        return self.operands[0].loader

    def tile_address(self, operand: int, step: Expr) -> Expr:
        before = sum(other.tile.bytes for other in self.operands[:operand])
        return self.memory + step % self.size.stages * self.size.stage_bytes + before

    def begin(self, steps: int) -> None:
        """The producer's work on so many first steps, which are sure to exist, before it knows of the others."""
        self._fetch_maps()
        self._begun = min(steps, self.size.stages)
        with self.cta.loop("stage", self._begun) as stage:
            self._expect(stage)
            self._load(stage, settled=True)
        self.cta.wait_for_previous_launch()
        with self.cta.loop("stage", self._begun) as stage:
            self._load(stage, settled=False)

    def prime(self) -> None:
        """The producer's work before the previous launch has finished."""
        stages = self.size.stages
        if not self._begun:
            self._fetch_maps()
        with self._first_stages() as stage:
            self._expect(stage)
            self._load(stage, settled=True)
        for operand in self.operands:
            first = stages if operand.settled else 0
            self.fetch_into_l2(operand, first, first + self._prefetch)

    def fetch_into_l2(self, operand: Operand, first: int, last: int) -> None:
        cta, steps = self.cta, self.size.steps
        end = min(last, steps) if isinstance(steps, int) else last
        with cta.when(operand.prefetches), cta.loop("step", end, start=first) as step:
            for source in (each for each in operand.sources if not each.paging):
                with cta.when(all_of(source.condition, isinstance(steps, int) or step < steps)):
                    for _, at in operand.boxes(cta, source, step):
                        cta.ptx(_PREFETCH.format(len(at)), T.address_of(source.tensor_map), *at)

    def produce(self) -> None:
        cta, stages = self.cta, self.size.stages
        with self._first_stages() as stage:
            self._load(stage, settled=False)
        with cta.loop("step", self.size.steps, start=stages) as step:
            self._empty.wait(step % stages, step // stages - 1)
            self._expect(step)
            self._load(step)

    def acquire(self, step: Expr) -> None:
        """Waits until the consumers have released this step's stage."""
        with self.cta.when(self.refills and step >= self.size.stages):
            self._empty.wait(step % self.size.stages, step // self.size.stages - 1)

    def wait(self, step: Expr) -> None:
        self.full.wait(step % self.size.stages, step // self.size.stages)
        if self.loader:
            self.cta.ptx("fence.proxy.async.shared::cta")

    def release(self, step: Expr) -> None:
        """A consumer warp has read this step. Only a stage that will be refilled is signalled, so a
        signal never goes to a CTA that may have exited."""
        if not self.refills:
            return
        cta, stage = self.cta, step % self.size.stages
        with cta.when(all_of(step + self.size.stages < self.size.steps, equal(cta.lane, 0))):
            self._empty.arrive(stage)
            for group in self._shared:
                with cta.when(tirx.Not(self._loads(group, stage))):
                    self._empty.arrive_at(stage, group.rank(stage % group.size))

    def release_in_line(self, step: Expr, is_due: Expr) -> None:
        """With no branch, across which ptxas would not let a wgmma with an operand in registers run on."""
        if self.refills:
            stage = step % self.size.stages
            is_due = all_of(is_due, step + self.size.stages < self.size.steps, equal(self.cta.lane, 0))
            self._empty.arrive(stage, is_due)
            for group in self._shared:
                is_peers = all_of(is_due, tirx.Not(self._loads(group, stage)))
                self._empty.arrive_at(stage, group.rank(stage % group.size), is_peers)

    def _fetch_maps(self) -> None:
        for source in (source for operand in self.operands for source in operand.sources):
            self.cta.ptx("prefetch.tensormap", T.address_of(source.tensor_map))

    @contextmanager
    def _first_stages(self) -> Iterator[Expr]:
        with self.cta.loop("stage", self.size.stages, start=self._begun) as stage:
            with self.cta.when(not self._may_be_short or stage < self.size.steps):
                yield stage

    @staticmethod
    def _loads(group: Group, stage: Expr) -> Expr | bool:
        return group.includes_me_as(stage % group.size)

    def _expect(self, step: Expr) -> None:
        nbytes = sum(operand.tile.loaded_bytes for operand in self.operands if not operand.loader)
        self.full.expect(step % self.size.stages, nbytes)

    def _load(self, step: Expr, settled: bool | None = None) -> None:
        stage = step % self.size.stages
        for index, operand in enumerate(self.operands):
            if settled not in (None, operand.settled):
                continue
            if operand.gate:
                operand.gate(step)
            group, tile = operand.sharers, self.tile_address(index, step)
            suffix, extra = (".multicast::cluster", [group.mask]) if group.size > 1 else ("", [])
            if operand.evicts:
                policy = self.cta.registers("policy", 1, "uint64")
                self.cta.ptx("createpolicy.fractional.L2::evict_first.b64", policy[0])
                suffix, extra = suffix + ".L2::cache_hint", [*extra, policy[0]]
            for source in operand.sources:
                with self.cta.when(all_of(self._loads(group, stage), source.condition)):
                    for offset, at in operand.boxes(self.cta, source, step):
                        where = (u32(tile + offset), T.address_of(source.tensor_map), *at)
                        self.cta.ptx(_LOAD.format(len(at)) + suffix, *where, self.full.address(stage), *extra)
