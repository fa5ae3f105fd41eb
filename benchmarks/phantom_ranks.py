"""Rank 0 of 8 on one GPU. The other ranks are only memory, with their work done and all their signals given."""

import dataclasses

import torch
from overlap_peers import shard_of

from tvm_dsm.overlap import Ranks, Workspace
from tvm_dsm.overlap.checking import example, scattered_part
from tvm_dsm.overlap.layout import CELL
from tvm_dsm.overlap.memory import Handle

COUNT = 8
GIVEN = 1 << 30  # ahead of any call that a benchmark makes


class PhantomRanks(Ranks):
    """Their memory is pinned on the host, so that every tile crosses PCIe."""

    def __init__(self, link_bytes_per_us):
        super().__init__("cuda")
        self.link_bytes_per_us, self.nbytes, self.memories = link_bytes_per_us, 0, []
        self.sms = torch.cuda.get_device_properties().multi_processor_count

    def _place(self):
        return 0, COUNT

    def gathered(self, value):
        if not isinstance(value, Handle):
            return [value] * COUNT
        self.memories = [torch.empty(self.nbytes, dtype=torch.uint8, pin_memory=True) for _ in range(1, COUNT)]
        return [value, *(dataclasses.replace(value, address=each.data_ptr()) for each in self.memories)]


class PhantomWorkspace(Workspace):
    """A gather must pull, and a scatter push: only then does this rank do the moving.

    `order` is the plan that is about to run. With `in_place`, a gather's tiles are there before they are moved.
    """

    order = None

    def __init__(self, operation, link_bytes_per_us, in_place):
        layout, ranks = operation.layout, PhantomRanks(link_bytes_per_us)
        self.operation, self.in_place, ranks.nbytes = operation, in_place, layout.bytes
        matrices = {each.name: (each.rows, each.cols, each.dtype) for each in layout.regions}
        super().__init__(ranks, matrices, channels=layout.channels, peer_tiles=layout.peer_tiles)
        for rank in range(1, COUNT) if operation.gathers else ():
            self.shard(rank, "gathered", rank).copy_(shard_of(operation, example(operation, rank, ranks.device)))
        self.poison()

    def shard(self, holder, name, owner):
        region, offset = self.layout.region(name)
        memory = self.ranks.memories[holder - 1] if holder else self._memory.own
        matrix = memory[offset : offset + region.rows * region.row_bytes].view(getattr(torch, region.dtype))
        return matrix.view(COUNT, -1, region.cols)[owner]

    def part(self, sender, owner):
        """In a scatter, what one rank adds to another's rows."""
        inputs = (example(self.operation, each, self.ranks.device) for each in (sender, owner))
        return scattered_part(self.operation, owner, *inputs)

    def poison(self):
        super().poison()
        for rank in range(1, COUNT):
            if not self.operation.gathers:
                self.shard(0, "inbox", rank).copy_(self.part(rank, 0))
                self.shard(rank, "inbox", 0).fill_(torch.nan)
            elif self.in_place:
                self.shard(0, "gathered", rank).copy_(self.shard(rank, "gathered", rank))
            if self.operation.experts:
                shared = example(self.operation, rank, self.ranks.device)[1:3]
                for row, each in zip(self.shard(0, "routing", rank), shared, strict=True):
                    row[: each.numel()].copy_(each.view(torch.int32).view(-1))

    def rehearse(self, call):
        super().rehearse(call)
        cells = self._memory.own[: self.layout.signal_bytes].view(torch.int32)
        cells[self.layout.rank_cell(1, 0) // CELL : (first := self.layout.channel_cell(0) // CELL)] = GIVEN
        if self.order and not self.operation.gathers:
            cells[first : first + self.order.remote] = GIVEN
