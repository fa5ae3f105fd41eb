"""A mapping takes a tile to its rows, its rank and its signal channels."""

from dataclasses import dataclass
from typing import Any, Protocol

from tvm import tirx

from ..errors import OptionError
from ..ir.arithmetic import ceil_div
from ..ir.expressions import cast, dtype_of
from ..ir.loops import Buffer, Expr


class Mapping(Protocol):
    @property
    def arrivals(self) -> int:
        """How many notifications complete a channel in each call."""

    def rows(self, tile: Expr) -> tuple[Expr, Expr]:
        """The first, and how many."""

    def rank(self, tile: Expr) -> Expr: ...

    def channels(self, tile: Expr) -> tuple[Expr, Expr]:
        """The first, and how many. A producer signals the first, and a consumer waits for all."""


@dataclass(frozen=True)
class AffineMapping:
    """Each rank has `rows_per_rank` rows in turn, cut into tiles, and each tile has a channel."""

    rows_per_rank: int
    tile_rows: int
    arrivals: int = 1
    first_channel: int = 0

    def __post_init__(self) -> None:
        counts = (self.rows_per_rank, self.tile_rows, self.arrivals, self.first_channel + 1)
        if not all(isinstance(count, int) and count > 0 for count in counts):
            raise OptionError(f"{self} needs positive integers, and a first channel of 0 or more.")

    @property
    def tiles_per_rank(self) -> int:
        return ceil_div(self.rows_per_rank, self.tile_rows)

    def rows(self, tile: Expr) -> tuple[Expr, Expr]:
        within = tile % self.tiles_per_rank * self.tile_rows
        least = min if isinstance(within, int) else tirx.min
        return self.rank(tile) * self.rows_per_rank + within, least(self.tile_rows, self.rows_per_rank - within)

    def rank(self, tile: Expr) -> Expr:
        return tile // self.tiles_per_rank

    def channels(self, tile: Expr) -> tuple[Expr, Expr]:
        return self.first_channel + tile, 1


@dataclass(frozen=True)
class TableMapping:
    """For each tile, a row of an int32 buffer: first row, rows, rank, first channel, channels."""

    table: Buffer
    arrivals: int = 1

    def __post_init__(self) -> None:
        shape: Any = self.table.shape if tirx.is_buffer_var(self.table) and dtype_of(self.table) == "int32" else ()
        if len(shape) != 2 or not isinstance(shape[1], tirx.IntImm) or int(shape[1]) < 5:
            raise OptionError("A TableMapping takes an int32 buffer with 5 columns.")

    def rows(self, tile: Expr) -> tuple[Expr, Expr]:
        return self._at(tile, 0), self._at(tile, 1)

    def rank(self, tile: Expr) -> Expr:
        return self._at(tile, 2)

    def channels(self, tile: Expr) -> tuple[Expr, Expr]:
        return self._at(tile, 3), self._at(tile, 4)

    def _at(self, tile: Expr, column: int) -> Expr:
        return self.table[cast("int32", tile), column]
