"""What the kernels of a chain have in common: their tensor maps, and their grid."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from ...ir.expressions import cast
from ...ir.loops import Expr
from ...ir.operands import Matrix, Stack, Weights, first_rows
from ..cta import Cta
from ..emit import all_of
from ..host import Host
from .pipeline import Loader, Paging, Source
from .resources import Footprint
from .tile import Tile

Input = Matrix | Loader


def sources(host: Host, branches: Sequence[Weights | Loader], tile: Tile) -> list[Source]:
    """Call it before the launch."""
    return [
        _source(host, matrix, tile, i, first)
        for i, weights in enumerate(branches)
        if isinstance(weights, Matrix | Stack)
        for matrix, first in zip(weights.parts, first_rows(weights), strict=True)
    ]


def _source(host: Host, matrix: Matrix, tile: Tile, part: int, first_row: int) -> Source:
    (width, lines), paging = tile.box, None
    if decoding := matrix.decoding:
        lines_of = host.tensor_map(replace(decoding.lines, window=matrix.window), tile.box, False)
        return Source(lines_of, part, first_row=first_row, batch=decoding.lines.batch, decoding=decoding)
    if pages := matrix.pages:
        length = matrix.cols if tile.transposed else matrix.rows
        lines = math.gcd(lines, pages.lines) if pages.lines < length else lines

        def locate(cta: Cta, batch: Expr, line: Expr) -> tuple[Expr, Expr]:
            entry = host.element(pages.page_of(batch, tirx.min(line, length - 1)), cta.zero_after_wait())
            page = cta.let("page", tirx.max(-1, tirx.min(cast("int64", entry), pages.count)))
            # TMA reads zeros from a page that does not exist.
            return line % pages.lines, cast("int32", tirx.Select(line < length, page, cast("int64", -1)))

        paging = Paging(lines, locate)
    descriptor = host.tensor_map(matrix, (width, lines), tile.transposed)
    return Source(descriptor, part, first_row=first_row, batch=matrix.batch, paging=paging)


def are_settled(host: Host, branches: Sequence[Weights]) -> bool:
    return all(host.is_settled(part.buffer) and not part.pages for each in branches for part in each.parts)


def loader_of(x: Input) -> Loader | None:
    return None if isinstance(x, Matrix) else x


def batch_of(cta: Cta) -> Expr:
    return cta.in_grid.get("batch", 0)


def holding_row(stacked: Sequence[Source], row: Expr) -> list[Source]:
    """Of a stack, only the matrix that holds a tile's row is loaded. The last also takes the rows beyond it."""
    ends = [each.first_row for each in stacked[1:]]
    return [
        replace(each, condition=all_of(not each.first_row or row >= each.first_row, not end or row < end))
        for each, end in zip(stacked, [*ends, 0], strict=True)
    ]


@contextmanager
def launch(host: Host, name: str, grid: dict[str, Expr], size: Footprint, cluster: dict[str, int]) -> Iterator[Cta]:
    with host.launch(name, grid, cluster, 32 * size.warps, min(size.per_sm, 2)) as cta:
        yield cta
        assert cta.shared_bytes <= size.shared_bytes, "the parts took more than they declared"


def tile_index(cta: Cta, axis: str) -> Expr:
    return cta.in_grid[axis] * cta.cluster[axis] + cta.in_cluster[axis]
