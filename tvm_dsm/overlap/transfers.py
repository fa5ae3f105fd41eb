"""The kernels that move tiles between ranks, or that tie the copy engine's copies to the signals."""

from dataclasses import dataclass
from typing import Any, Literal

import tvm
from tvm import tirx

from ..codegen.host import Program
from ..ir.loops import Expr
from .kernels import KernelBuilder
from .layout import WorkspaceLayout
from .link import Link, Team
from .mappings import AffineMapping
from .plan import TileOrder
from .primitives import consumer_tile_wait, producer_tile_notify, rank_notify, rank_wait, tile_pull_data, tile_push_data

MOVER_THREADS = 1024


@dataclass(frozen=True)
class Transfer:
    """The tile at one place of the sequence, as the rank that moves it sees it."""

    order: TileOrder
    me: Any
    place: Any

    @property
    def sender(self) -> Any:
        return self.order.sender(self.me, self.place) if self.order.plan.pull else self.me

    @property
    def receiver(self) -> Any:
        return self.me if self.order.plan.pull else self.order.receiver(self.me, self.place)

    @property
    def names(self) -> tuple[str, str]:
        return ("gathered", "gathered") if self.order.operation.gathers else ("partial", "inbox")

    @property
    def tiles(self) -> tuple[Any, Any]:
        """Where it is taken from and where it lands. A scatter's inbox has the rows of each sender."""
        owner = self.sender if self.order.operation.gathers else self.receiver
        return self.order.tile(owner, self.place), self.order.tile(self.sender, self.place)

    def wait_until_ready(self, link: Link) -> None:
        if not self.order.operation.gathers:
            link, lead = link if self.order.plan.pull else link.within_gpu(), self.order.plan.lead
            assert link.code
            for leads in (False, True)[: 1 + bool(lead)]:
                with link.code.when(self.place < lead if leads else not lead or self.place >= lead):
                    consumer_tile_wait(link, self.order.computed(self.me, leads), self.place)
        elif self.order.plan.pull:
            rank_wait(link, self.sender)

    def move(self, link: Link) -> None:
        shards, (source, target) = self.order.shards, self.tiles
        if self.order.plan.pull:
            tile_pull_data(link, shards, source, *self.names, self.sender, shards.rows(target)[0])
        else:
            tile_push_data(link, shards, source, *self.names, self.receiver, shards.rows(target)[0])

    def announce(self, link: Link) -> None:
        link = link.within_gpu() if self.order.plan.pull else link
        producer_tile_notify(link, self.order.arrived(self.receiver), self.place, self.receiver)


@dataclass(frozen=True)
class Mover:
    """All its CTAs share each tile, so that the tiles arrive one after another."""

    order: TileOrder

    def lower(self) -> Program:
        launch = KernelBuilder(
            self.order.operation.layout, (), self.order.plan.movers, MOVER_THREADS, self.order.plan.pairs_movers
        )
        if self.order.operation.fills_gpu:
            producer_tile_notify(launch.link.within_gpu(), _started(self.order), 0)
        with launch.code.loop_of(tirx.ForKind.SERIAL, "place", self.order.remote) as place:
            transfer = Transfer(self.order, launch.link.rank, place)
            with launch.code.when(launch.link.is_near(transfer.receiver)):
                transfer.wait_until_ready(launch.link)
                transfer.move(launch.all_ctas)
                transfer.announce(launch.link)
        return launch.program("all gather" if self.order.operation.gathers else "scatter")


@dataclass(frozen=True)
class AwaitMovers:
    """Until this host's movers have their SMs, which CTAs that wait for their tiles would never give up."""

    order: TileOrder

    def lower(self) -> Program:
        launch = KernelBuilder(self.order.operation.layout)
        consumer_tile_wait(launch.link.within_gpu(), _started(self.order), 0)
        launch.meet_near_ranks(2)
        return launch.program("await movers")


def _started(order: TileOrder) -> AffineMapping:
    return AffineMapping(1, 1, order.plan.movers, order.count)


@dataclass(frozen=True)
class Signal:
    """One signal for each tile of a run that the host gives."""

    order: TileOrder
    which: Literal["ready", "moved", "arrived", "computed"]

    def lower(self) -> Program:
        first, length = (tvm.ir.Var(name, "int32") for name in ("first", "length"))
        launch = KernelBuilder(self.order.operation.layout, [first, length])
        with launch.each("tile", length) as tile:
            self._signal(launch.link.by(Team()), first + tile)
        return launch.program("signal tiles")

    def _signal(self, link: Link, place: Expr) -> None:
        transfer = Transfer(self.order, link.rank, place)
        if self.which == "ready":
            transfer.wait_until_ready(link)
        elif self.which == "moved":
            transfer.announce(link)
        elif self.which == "arrived":
            consumer_tile_wait(link, self.order.arrived(link.rank), place)
        else:
            announce_computed(link, self.order, place)


def announce_computed(link: Link, order: TileOrder, place: Expr, leads: bool = False) -> None:
    mover = order.receiver(link.rank, place) if order.plan.pull else None
    producer_tile_notify(link if order.plan.pull else link.within_gpu(), order.computed(link.rank, leads), place, mover)


@dataclass(frozen=True)
class Publish:
    """Tells every rank that our shard may be pulled."""

    layout: WorkspaceLayout

    def lower(self) -> Program:
        launch = KernelBuilder(self.layout)
        with launch.each("rank", self.layout.ranks) as rank:
            rank_notify(launch.link.by(Team()), rank)
        return launch.program("publish shard")
