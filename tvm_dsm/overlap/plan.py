"""What an operator computes, its plan, and the order in which tiles pass between the ranks."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import tvm

from .. import workloads
from ..dense.plan import FusedPlan, GemmPlan
from ..dense.sizes import GemmSize
from ..ir.arithmetic import ceil_div, round_up
from ..ir.expressions import cast
from ..ir.loops import Expr
from .layout import Region, WorkspaceLayout
from .mappings import AffineMapping

SMALLEST_TILE = 16
LARGEST_BLOCK = 256
"""The most rows that one cluster of the product takes at a time."""
_EXCHANGED_BYTES = 1 << 14  # what a CTA has in flight at once


def exchanged_tiles(region: Region, ranks: int) -> AffineMapping:
    """Of a matrix that passes between all ranks at once. The workspace needs a peer tile for each of a rank's."""
    return AffineMapping(region.rows // ranks, ceil_div(_EXCHANGED_BYTES, region.row_bytes))


@dataclass(frozen=True)
class Operation:
    """One rank's product of [tokens, width] and [out_width, width], with the gather before it or the scatter after."""

    gathers: bool
    ranks: int
    on_gpu: bool
    tokens: int
    width: int
    out_width: int
    dtype: str
    activation: str = "identity"
    gated: bool = False
    experts: int = 0
    top_k: int = 1
    hosts: tuple[int, ...] = ()
    """As in `Ranks`, if there are several."""
    fills_gpu = False
    """Whether the product has more CTAs than run at once, and so leaves no SM for a later launch."""

    @property
    def shard(self) -> int:
        return self.tokens // self.ranks

    @property
    def moved_width(self) -> int:
        return self.width if self.gathers else self.out_width

    def blocks(self, rows: int) -> int:
        """For a mixture: enough blocks of so many rows for any routing, when each has the tokens of one expert."""
        return ceil_div(self.tokens * self.top_k + self.experts * (rows - 1), rows)

    @property
    def rows(self) -> int:
        """The most that the product has."""
        return self.tokens * self.top_k + (self.experts + 1) * LARGEST_BLOCK if self.experts else self.tokens

    @property
    def size(self) -> GemmSize:
        return GemmSize(self.rows, self.out_width, self.width, 1 + self.gated)

    def product(self, rows: int | str) -> tvm.IRModule:
        return workloads.linear(
            rows, self.width, self.out_width, activation=self.activation, gated=self.gated, dtype=self.dtype
        )

    @cached_property
    def layout(self) -> WorkspaceLayout:
        """It has room for any plan."""
        names = ["gathered"] if self.gathers else ["partial", "inbox"]
        regions = [Region(name, self.tokens, self.moved_width, self.dtype) for name in names]
        channels = 2 * self.ranks * ceil_div(self.shard, SMALLEST_TILE)
        layout = WorkspaceLayout(self.ranks, self.on_gpu, tuple(regions), channels, 0, bool(self.hosts))
        if not self.experts:
            return layout
        # A rank has a row of choices, and in a scatter one of their float32 shares.
        routing = Region("routing", self.ranks * (2 - self.gathers), round_up(self.shard * self.top_k, 4), "int32")
        regions += [routing, Region("sorted", self.rows, self.width, self.dtype)]
        regions += [] if self.gathers else [Region("results", self.rows, self.out_width, self.dtype)]
        channels += (2 - self.gathers) * (self.blocks(SMALLEST_TILE) + self.experts)
        peer_tiles = exchanged_tiles(routing, self.ranks).tiles_per_rank
        return replace(layout, regions=tuple(regions), channels=channels, peer_tiles=peer_tiles)


@dataclass(frozen=True)
class OverlapPlan:
    tile: int
    """The rows that one signal covers."""
    interleaved: bool
    """Whether the peers take turns tile by tile, not shard by shard."""
    pull: bool
    by_copy_engine: bool
    movers: int
    """The CTAs that move tiles, as many that sort a mixture's tokens, and as many that add up their results."""
    gemm: GemmPlan | FusedPlan | None
    gemm_ctas: int
    taper: int = 0
    """With one, a copy takes a run of tiles, whose length doubles after each so many runs from the exposed end."""
    lead: int = 0
    """A scatter's first tiles, which a launch of their own spreads over all SMs, so that the link starts sooner."""
    lead_cols: int = 0

    @property
    def lead_gemm(self) -> GemmPlan:
        assert isinstance(self.gemm, GemmPlan)
        return replace(self.gemm, cols=self.lead_cols)

    @property
    def block(self) -> int:
        """The rows that the product takes at a time."""
        return self.gemm.rows * self.gemm.cluster_rows if self.gemm else min(self.tile, LARGEST_BLOCK)

    @property
    def pairs_movers(self) -> bool:
        """Pairs leave each GPC fit for the product's clusters, but might find no room beside its single CTAs."""
        return self.gemm is not None and self.gemm.cluster > 1

    @property
    def arrivals(self) -> int:
        """The notifications that say that a tile has been moved."""
        return 1 if self.by_copy_engine or not self.gemm else self.movers

    def __str__(self) -> str:
        engine = "the copy engine" if self.by_copy_engine else f"{self.movers} SMs" if self.gemm else "a kernel"
        order = "the peers in turn" if self.interleaved else "shard by shard"
        tiles = f"{'tapered runs of ' * bool(self.taper)}tiles of {self.tile} rows"
        moves = f"{tiles}, {'pulled' if self.pull else 'pushed'} by {engine}, {order}"
        moves += f", the first {self.lead} by a launch of their own" * bool(self.lead)
        return f"{moves}; the product on {self.gemm_ctas} SMs: {self.gemm}" if self.gemm else moves


@dataclass(frozen=True)
class TileOrder:
    """A rank's tiles by their place in its sequence: first the `remote` ones, which are moved, and then its own.

    The sender of a tile and its receiver give it the same place. Places and ranks are numbers or expressions.
    """

    operation: Operation
    plan: OverlapPlan

    @property
    def shards(self) -> AffineMapping:
        return AffineMapping(self.operation.shard, self.plan.tile)

    @cached_property
    def per_shard(self) -> int:
        return self.shards.tiles_per_rank

    @property
    def remote(self) -> int:
        return (self.operation.ranks - 1) * self.per_shard

    @property
    def count(self) -> int:
        return self.remote + self.per_shard

    def run_length(self, band: Any) -> Any:
        """Of the run that holds the product's n-th tile. A run starts at a multiple of its length, within a shard.

        Nothing hides a gather's last copy or a scatter's first, so the runs are shortest there.
        """
        distance = self.count - 1 - band if self.operation.gathers else band
        return _run_length(distance, self.per_shard, self.plan.taper)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The first place and the length of each copy."""
        return _runs(self.remote, self.operation.gathers, self.per_shard, self.plan.taper)

    def split(self, place: Any) -> tuple[Any, Any]:
        """How many ranks on the tile's receiver is from its sender, less one, and which tile of the shard it is."""
        peers = max(1, self.operation.ranks - 1)
        is_own = place // self.remote if self.remote else 1  # 0 or 1, with no branch
        hop, tile = place // self.per_shard, place % self.per_shard
        if self.plan.interleaved:
            hop, tile = place % peers, place // peers
        own_hop, own_tile = self.operation.ranks - 1, place - self.remote
        return hop + is_own * (own_hop - hop), tile + is_own * (own_tile - tile)

    def place(self, hop: Any, tile: Any) -> Any:
        """Of a remote tile."""
        return tile * (self.operation.ranks - 1) + hop if self.plan.interleaved else hop * self.per_shard + tile

    def receiver(self, sender: Any, place: Any) -> Any:
        return (sender + 1 + self.split(place)[0]) % self.operation.ranks

    def sender(self, receiver: Any, place: Any) -> Any:
        return (receiver + self.operation.ranks - 1 - self.split(place)[0]) % self.operation.ranks

    def tile(self, rank: Any, place: Any) -> Any:
        """In `shards`: the tile of that rank's rows."""
        return rank * self.per_shard + self.split(place)[1]

    def arrived(self, receiver: Expr) -> "Signals":
        return Signals(self, receiver, True, self.plan.arrivals, 0)

    def computed(self, rank: Expr, leads: bool = False) -> "Signals":
        """For a scatter. They are on the rank that moves the tile."""
        gemm, columns = self.plan.lead_gemm if leads else self.plan.gemm, self.operation.out_width
        arrivals = self.plan.tile // gemm.rows * ceil_div(columns, gemm.cols) if gemm else 1
        return Signals(self, rank, self.plan.pull, self.plan.movers if self.operation.experts else arrivals, self.count)


def _run_length(distance: Any, per_shard: int, taper: int) -> Any:
    length = 1
    for power in range((per_shard & -per_shard).bit_length() - 1 if taper else 0):
        is_far = distance >= taper << power + 1
        length = length + (cast("int32", is_far) if isinstance(is_far, tvm.ir.Expr) else is_far) * (1 << power)
    return length


@lru_cache
def _runs(remote: int, gathers: bool, per_shard: int, taper: int) -> list[tuple[int, int]]:
    lengths = (_run_length(remote - 1 - place if gathers else place, per_shard, taper) for place in range(remote))
    return [(place, length) for place, length in enumerate(lengths) if place % length == 0]


@dataclass(frozen=True)
class Signals:
    """A mapping with a channel for each place of the sequence."""

    order: TileOrder
    me: Expr
    from_sender: bool
    arrivals: int
    first_channel: int

    def rank(self, tile: Expr) -> Expr:
        return self.order.sender(self.me, tile) if self.from_sender else self.me

    def rows(self, tile: Expr) -> tuple[Expr, Expr]:
        return self.order.shards.rows(self.order.tile(self.rank(tile), tile))

    def channels(self, tile: Expr) -> tuple[Expr, Expr]:
        return self.first_channel + tile, 1
