"""Turns a call's routing into tables, on its device and with no wait for the host, so that a graph can hold it."""

from typing import NamedTuple

import torch

from .plan import TileOrder

_FIRST_PLACE = 3


class Tables(NamedTuple):
    blocks: torch.Tensor
    """For each block of the sorted tokens, in the order in which a gather can fill them, or a scatter needs them."""
    sources: torch.Tensor
    """The row of the input that each sorted row is: a token's in a gather, and a choice's in a scatter."""
    rows: torch.Tensor
    """The sorted row of each choice of each token. That of no expert is one past the last."""


class Router:
    def __init__(self, order: TileOrder, rank: int, device: torch.device) -> None:
        operation, self._order, choice = (
            order.operation,
            order,
            torch.arange(order.operation.tokens * order.operation.top_k),
        )
        token = choice // operation.top_k
        owner, tile = token // operation.shard, token % operation.shard // order.plan.tile
        hop = ((rank - owner if operation.gathers else owner - rank) - 1) % operation.ranks
        # Our own tokens are there from a gather's start, and are the last of a scatter.
        place = torch.where(owner == rank, -1 if operation.gathers else order.remote + tile, order.place(hop, tile))
        senders = torch.tensor([order.sender(rank, each) for each in range(order.count)])
        self._source, self._place = (token if operation.gathers else choice).to(device), place.to(device)
        self._senders, self._places = senders.to(device), torch.arange(order.count + 1, dtype=torch.int32).to(device)

    def __call__(self, routing: torch.Tensor) -> Tables:
        """`routing` has every rank's choices, flat."""
        operation, size, places = self._order.operation, self._order.plan.block, self._order.count + 1
        experts, count = operation.experts, operation.blocks(size)
        expert = torch.where((routing >= 0) & (routing < experts), routing, experts).long()
        by_expert = torch.argsort(expert * places + self._place + 1, stable=True)
        expert, place = expert[by_expert], self._place[by_expert]
        totals = expert.new_zeros(experts + 1).scatter_add_(0, expert, torch.ones_like(expert))
        blocks_of = (totals + size - 1) // size
        within = torch.arange(len(expert), device=expert.device) - (totals.cumsum(0) - totals)[expert]
        block = torch.where(expert < experts, (blocks_of.cumsum(0) - blocks_of)[expert] + within // size, count)

        def by_block(values: torch.Tensor, how: str, start: int) -> torch.Tensor:
            return values.new_full((count + 1,), start).scatter_reduce_(0, block, values, how)[:count]

        last, filled = by_block(place, "amax", -1), by_block(torch.ones_like(place), "sum", 0)
        first = by_block(torch.where(place < 0, places, place), "amin", places)
        first = first.minimum(last + 1) if operation.gathers else first
        turn = torch.argsort(last if operation.gathers else first, stable=True)
        starts = torch.argsort(turn) * size
        columns = [starts, filled, self._senders[last], first, last + 1 - first, by_block(expert, "amax", 0)]
        row = torch.where(block < count, starts[block.clamp(max=count - 1)] + within % size, operation.rows)
        sources = row.new_zeros(operation.rows + 1).scatter_(0, row, self._source[by_expert])[: count * size]
        rows = torch.empty_like(row).scatter_(0, by_expert, row)
        return Tables(torch.stack(columns, 1)[turn].int(), sources.int(), rows.int())

    def needed(self, tables: Tables) -> torch.Tensor:
        """For each place of a scatter, how many blocks the places before it need."""
        return torch.searchsorted(tables.blocks[:, _FIRST_PLACE].contiguous(), self._places, out_int32=True)
