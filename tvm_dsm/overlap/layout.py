"""How the memory that ranks share is laid out. It is the same on every rank."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from ..errors import OptionError
from ..ir.arithmetic import round_up
from ..ir.expressions import numpy_dtype
from ..ir.graph import MAX_ELEMENTS

CELL = 4
"""A signal is a 32-bit counter that only grows. In the n-th call it is due to reach n times its arrivals."""
VECTOR = 16  # bytes
RANK_SLOTS = 4
"""Of the signals from each rank, slot 0 opens a call, and the others are free."""
_ALIGNMENT = 256


class Field(IntEnum):
    """The int64 table that a kernel takes. After these come the addresses of each rank's memory, or 0 off this host."""

    RANK = 0
    OWN = 1
    FAILED = 2
    """The address of a cell that is set once a wait has timed out."""
    REPORT = 3
    """The address, in the host's memory, of what that wait was for."""
    TIMEOUT_NS = 4
    PEERS = 5


class Awaited(IntEnum):
    RANK = 1
    TILE = 2
    PEER_TILE = 3


@dataclass(frozen=True)
class Region:
    """A matrix that every rank has."""

    name: str
    rows: int
    cols: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return self.cols * numpy_dtype(self.dtype).itemsize


@dataclass(frozen=True)
class WorkspaceLayout:
    """The number of the call; the signals from ranks, from peers' tiles, and of channels; and then the regions."""

    ranks: int
    on_gpu: bool
    regions: tuple[Region, ...]
    channels: int = 0
    peer_tiles: int = 0
    spans_hosts: bool = False

    def __post_init__(self) -> None:
        for region in self.regions:
            if region.row_bytes % VECTOR or not 0 < region.rows * region.cols <= MAX_ELEMENTS:
                raise OptionError(
                    f"{region.name} is {region.rows} x {region.cols} of {region.dtype}. A shared matrix needs rows "
                    f"that are a multiple of {VECTOR} bytes, and from 1 to 2**31 - 1 elements."
                )

    def rank_cell(self, rank: int, slot: int) -> int:
        return CELL * (1 + rank * RANK_SLOTS + slot)

    def peer_cell(self, rank: int, tile: int) -> int:
        return self.rank_cell(self.ranks, 0) + CELL * (rank * self.peer_tiles + tile)

    def channel_cell(self, channel: int) -> int:
        return self.peer_cell(self.ranks, 0) + CELL * channel

    @property
    def signal_bytes(self) -> int:
        return round_up(self.channel_cell(self.channels), _ALIGNMENT)

    @cached_property
    def _offsets(self) -> list[int]:
        offsets = [self.signal_bytes]
        for region in self.regions:
            offsets.append(offsets[-1] + round_up(region.rows * region.row_bytes, _ALIGNMENT))
        return offsets

    @property
    def bytes(self) -> int:
        return self._offsets[-1]

    def region(self, name: str) -> tuple[Region, int]:
        """With its offset."""
        for region, offset in zip(self.regions, self._offsets, strict=False):
            if region.name == name:
                return region, offset
        raise OptionError(f"The workspace has no matrix {name!r}. It has {[each.name for each in self.regions]}.")
