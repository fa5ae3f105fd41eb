"""Rank 0 of 8 on one GPU. The other ranks are only memory, with their work done and all their signals given."""

import dataclasses

import torch

from tvm_dsm.overlap import Ranks, Workspace
from tvm_dsm.overlap.checking import example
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

    `order` is the plan that is about to run. With `in_place`, a gather's tiles count as having arrived.
    """

    order, in_place = None, False

    def __init__(self, operation, link_bytes_per_us):
        layout, ranks = operation.layout, PhantomRanks(link_bytes_per_us)
        self.operation, ranks.nbytes = operation, layout.bytes
        matrices = {each.name: (each.rows, each.cols, each.dtype) for each in layout.regions}
        super().__init__(ranks, matrices, channels=layout.channels)
        for rank in range(1, COUNT) if operation.gathers else ():
            self.shard(rank, "gathered", rank).copy_(example(operation, rank, ranks.device)[0])
        self.poison()

    def shard(self, holder, name, owner):
        region, offset = self.layout.region(name)
        memory = self.ranks.memories[holder - 1] if holder else self._memory.own
        matrix = memory[offset : offset + region.rows * region.row_bytes].view(getattr(torch, region.dtype))
        return matrix.view(COUNT, -1, region.cols)[owner]

    def poison(self):
        super().poison()
        for rank in () if self.operation.gathers else range(1, COUNT):
            x, w = example(self.operation, rank, self.ranks.device)
            self.shard(0, "inbox", rank).copy_(x[: self.operation.shard] @ w.T)

    def rehearse(self, call):
        super().rehearse(call)
        cells = self._memory.own[: self.layout.signal_bytes].view(torch.int32)
        cells[self.layout.rank_cell(1, 0) // CELL : self.layout.rank_cell(COUNT, 0) // CELL] = GIVEN
        if self.order and (self.in_place or not self.operation.gathers):
            first = self.layout.channel_cell(0) // CELL
            cells[first : first + self.order.remote] = GIVEN
