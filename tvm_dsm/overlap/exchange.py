"""An AllGather of a few rows, in one launch."""

from dataclasses import dataclass

from ..codegen.host import Program
from .kernels import KernelBuilder, built
from .layout import WorkspaceLayout
from .link import Team
from .plan import exchanged_tiles
from .primitives import peer_tile_notify, peer_tile_wait, tile_push_data
from .relay import Message, Relay
from .workspace import Workspace

_THREADS, _MOST_CTAS = 256, 64


@dataclass(frozen=True)
class ExchangeRows:
    layout: WorkspaceLayout
    name: str

    def lower(self) -> Program:
        ranks, tiles = self.layout.ranks, exchanged_tiles(self.layout.region(self.name)[0], self.layout.ranks)
        count = (ranks - 1) * tiles.tiles_per_rank
        launch = KernelBuilder(self.layout, (), max(1, min(count, _MOST_CTAS)), _THREADS)
        link, ctas, peers = launch.link, Team(launch.cta, launch.ctas), max(1, ranks - 1)
        with (
            launch.each("push", count, ctas) as i,
            launch.code.when(link.is_near(peer := (link.rank + 1 + i % peers) % ranks)),
        ):
            tile_push_data(link, tiles, link.rank * tiles.tiles_per_rank + i // peers, self.name, self.name, peer)
            peer_tile_notify(link, i // peers, peer)
        with launch.each("wait", count, ctas) as i:
            peer_tile_wait(link, i // peers, (link.rank + 1 + i % peers) % ranks)
        return launch.program("exchange rows")


class Exchange:
    """Each rank has an equal share of the matrix's rows, and gets those of the others."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        ranks, layout, self._table = workspace.ranks, workspace.layout, workspace.table
        region, own = layout.region(name)[0], workspace.addresses[ranks.rank]
        tiles, self._kernel = exchanged_tiles(region, ranks.count), built(ExchangeRows(layout, name), ranks.target)
        self.mine = workspace[name].chunk(ranks.count)[ranks.rank]

        def message(peer: int, owner: int) -> Message:
            cells = [own + layout.peer_cell(peer, tile) for tile in range(tiles.tiles_per_rank)]
            address = workspace.address(name, owner * tiles.rows_per_rank, ranks.rank)
            return Message(peer, tiles.rows_per_rank * region.row_bytes, [address], cells)

        far = [each for each in range(ranks.count) if not ranks.is_near(each)]
        self._relay = Relay(workspace, [message(x, ranks.rank) for x in far], [message(x, x) for x in far])

    def __call__(self) -> None:
        with self._relay.beside():
            self._kernel(self._table)
