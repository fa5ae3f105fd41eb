"""The primitives that run in a kernel. On a GPU all threads of a CTA call each one together.

A notification releases all that those threads wrote before it, and a wait acquires it, across the whole system.
"""

from tvm import tirx

from ..codegen.emit import tiles_of
from ..errors import OptionError
from ..ir.expressions import cast
from ..ir.loops import Expr
from .instructions import pointer
from .layout import RANK_SLOTS, VECTOR, Awaited
from .link import Link
from .mappings import Mapping

_IN_FLIGHT = 4  # vectors that a thread loads before it stores the first
_WORDS = VECTOR // 4


def producer_tile_notify(link: Link, mapping: Mapping, tile: Expr, rank: Expr | None = None) -> None:
    """One of the arrivals of the tile's channel, on `rank` or else here."""
    channel = _within(mapping.channels(tile)[0], link.layout.channels, "channel")
    link.notify(link.layout.channel_cell(channel), rank, mapping.arrivals)


def consumer_tile_wait(link: Link, mapping: Mapping, tile: Expr) -> None:
    """Until each of the tile's channels here has had all its arrivals in this call."""
    first, count = mapping.channels(tile)
    cell = link.layout.channel_cell(_within(first, link.layout.channels, "channel"))
    link.wait(cell, count, mapping.arrivals, (Awaited.TILE, mapping.rank(tile), tile))


def peer_tile_notify(link: Link, tile: Expr, rank: Expr) -> None:
    """Tells `rank` that we are done with this tile."""
    link.notify(link.layout.peer_cell(link.rank, _within(tile, link.layout.peer_tiles, "peer tile")), rank)


def peer_tile_wait(link: Link, tile: Expr, rank: Expr) -> None:
    """Until `rank` has told us so in this call."""
    cell = link.layout.peer_cell(rank, _within(tile, link.layout.peer_tiles, "peer tile"))
    link.wait(cell, 1, 1, (Awaited.PEER_TILE, rank, tile))


def rank_notify(link: Link, rank: Expr, slot: int = 1) -> None:
    """Tells `rank` that we have reached a point of the call. Each such point has a slot, from 1 to 3."""
    link.notify(link.layout.rank_cell(link.rank, _within(slot, RANK_SLOTS, "slot")), rank)


def rank_wait(link: Link, rank: Expr, slot: int = 1) -> None:
    """Until `rank` has reached that point."""
    link.wait(link.layout.rank_cell(rank, _within(slot, RANK_SLOTS, "slot")), 1, 1, (Awaited.RANK, rank, slot))


def tile_push_data(
    link: Link, mapping: Mapping, tile: Expr, source: str, target: str, rank: Expr, at: Expr | None = None
) -> None:
    """Copies the tile's rows of our matrix `source` to `target` on `rank`: to the same rows, or those from `at`."""
    first, count = mapping.rows(tile)
    copy_rows(link, (source, first, None), (target, first if at is None else at, rank), count)


def tile_pull_data(
    link: Link, mapping: Mapping, tile: Expr, source: str, target: str, rank: Expr | None = None, at: Expr | None = None
) -> None:
    """Copies the tile's rows of `source` on its rank, or on `rank`, to our matrix `target`."""
    (first, count), owner = mapping.rows(tile), mapping.rank(tile) if rank is None else rank
    copy_rows(link, (source, first, owner), (target, first if at is None else at, None), count)


Place = tuple[str, Expr, Expr | None]
"""A matrix, a row, and a rank unless it is ours."""


def copy_rows(link: Link, source: Place, target: Place, count: Expr) -> None:
    widths = [link.layout.region(name)[0].row_bytes for name, _, _ in (source, target)]
    if widths[0] != widths[1]:
        raise OptionError(f"The rows of {source[0]} have {widths[0]} bytes, and those of {target[0]} {widths[1]}.")
    copy_between(link, link.row_address(*source), link.row_address(*target), count, widths[0])


def copy_between(link: Link, origin: Expr, destination: Expr, count: Expr, row_bytes: int) -> None:
    """So many rows, from one address to another."""
    team = link.team
    with link.writing() as (code, _):
        if not link.layout.on_gpu:
            nbytes = cast("int64", count) * row_bytes
            code.do(tirx.call_extern("handle", "memmove", pointer(destination), pointer(origin), nbytes))
            return
        vectors, size = code.let("vectors", cast("int32", count) * (row_bytes // VECTOR)), code.let("team", team.size)
        starts = [code.let("start", address) for address in (origin, destination)]
        registers = code.registers("held", _WORDS * _IN_FLIGHT, "uint32")
        held = [[registers[n * _WORDS + i] for i in range(_WORDS)] for n in range(_IN_FLIGHT)]
        with code.loop_of(tirx.ForKind.SERIAL, "step", tiles_of(vectors, size * _IN_FLIGHT)) as step:
            mine = [(step * _IN_FLIGHT + n) * size + team.index for n in range(_IN_FLIGHT)]
            for vector, words in zip(mine, held, strict=True):
                with code.when(vector < vectors):
                    code.ptx("ld.global.v4.b32", *words, pointer(starts[0] + cast("int64", vector) * VECTOR))
            for vector, words in zip(mine, held, strict=True):
                with code.when(vector < vectors):
                    code.ptx("st.global.v4.b32", pointer(starts[1] + cast("int64", vector) * VECTOR), *words)


def _within(index: Expr, count: int, noun: str) -> Expr:
    if count == 0 or (isinstance(index, int) and not 0 <= index < count):
        raise OptionError(f"The workspace has {count} {noun}s, and so no {noun} {index}.")
    return index
