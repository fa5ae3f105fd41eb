"""Turns a call's routing into tables, on its device and with no wait for the host, so that a graph can hold it."""

from typing import NamedTuple

import torch

from .plan import TileOrder


class Tables(NamedTuple):
    blocks: torch.Tensor
    """For each block of the sorted tokens, in the order in which they can be filled."""
    tokens: torch.Tensor
    """The token of each sorted row."""
    rows: torch.Tensor
    """The sorted row of each choice of each token. That of no expert is a last row, of zeros."""


class Router:
    def __init__(self, order: TileOrder, rank: int, device: torch.device) -> None:
        operation, self._order, self._rank = order.operation, order, rank
        token = torch.arange(operation.tokens).repeat_interleave(operation.top_k)
        hop = (rank - 1 - token // operation.shard) % operation.ranks
        place = order.place(hop, token % operation.shard // order.plan.tile)
        place[hop == operation.ranks - 1] = -1  # ours are there from the start
        senders = [order.sender(rank, each) for each in range(order.remote)] + [rank]
        self._token, self._place, self._senders = token.to(device), place.to(device), torch.tensor(senders).to(device)

    def __call__(self, routing: torch.Tensor) -> Tables:
        """`routing` has every rank's choices, flat."""
        operation, size, places = self._order.operation, self._order.plan.block, self._order.remote + 1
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
        first = by_block(torch.where(place < 0, places, place), "amin", places).minimum(last + 1)
        turn = torch.argsort(last, stable=True)
        starts = torch.argsort(turn) * size
        columns = [starts, filled, self._senders[last], first, last + 1 - first, by_block(expert, "amax", 0)]
        row = torch.where(block < count, starts[block.clamp(max=count - 1)] + within % size, operation.rows)
        tokens = row.new_zeros(operation.rows + 1).scatter_(0, row, self._token[by_expert])[: count * size]
        rows = torch.empty_like(row).scatter_(0, by_expert, row)
        return Tables(torch.stack(columns, 1)[turn].int(), tokens.int(), rows)
