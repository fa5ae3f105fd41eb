"""What the kernels of a chain have in common: their tensor maps, and their grid."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..dataflow.footprint import Footprint, overread_bytes
from ..dataflow.plan import FusedPlan, GemmPlan
from ..dataflow.sizes import Matrix
from ..schedule.nest import Expr
from .cta import Cta
from .host import Host
from .ring import Source
from .tile import Tile


def sources(host: Host, matrices: Sequence[Matrix], tile: Tile) -> list[Source]:
    """Call it before the launch."""
    return [Source(host.tensor_map(matrix, tile.box, tile.transposed), i) for i, matrix in enumerate(matrices)]


@contextmanager
def launch(host: Host, plan: GemmPlan | FusedPlan, size: Footprint, cluster: dict[str, int]) -> Iterator[Cta]:
    # Rows go fastest, so that the CTAs which read the same weights run at the same time.
    grid = {"col": size.col_clusters, "split": plan.splits, "row": size.row_clusters}
    with host.launch(grid, cluster, 32 * size.warps, min(size.per_sm, 2)) as cta:
        yield cta
        cta.allocate(overread_bytes(plan.rows), 16)
        assert cta.shared_bytes <= size.shared_bytes, "the parts took more than the analyzer counted"


def tile_index(cta: Cta, axis: str) -> Expr:
    return cta.in_grid[axis] * cta.cluster[axis] + cta.in_cluster[axis]
