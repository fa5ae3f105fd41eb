"""Where the search over a chain's knobs starts: for each shape of cluster, the tiles that fill the GPU."""

import itertools
from collections.abc import Collection, Iterator

from tvm_dsm.dataflow.sizes import ChainSize, GemmSize, ceil_div
from tvm_dsm.hardware import H100
from tvm_dsm.search.space import Knobs

_USUAL = {"depth": 64, "prefetch": 4, "release": 2, "shared_kb": 113}

Values = dict[str, int]


def gemm_starts(size: GemmSize, knobs: Knobs, clusters: Collection[int]) -> Iterator[Values]:
    for v in _grid(knobs, "rows cluster_rows cluster_cols reducers splits"):
        cluster = v["cluster_rows"] * v["cluster_cols"] * v["reducers"]
        if cluster not in clusters:
            continue
        row_clusters = ceil_div(size.rows, v["rows"] * v["cluster_rows"]) * v["splits"]
        room = H100.clusters_at_once[cluster - 1] // row_clusters
        widths = {ceil_div(size.cols, max(1, int(room * fill)) * v["cluster_cols"]) for fill in (0.5, 0.75, 1, 2)}
        covering = {_covering(knobs["cols"], width) for width in widths}
        for cols in sorted(covering | {_covering(knobs["cols"], 128 // size.branches)} if room == 0 else covering):
            yield from _budgets(knobs, v | {"cols": cols})
            if "turns" in knobs:
                turns = _covering(knobs["turns"], ceil_div(size.cols, max(1, room) * v["cluster_cols"] * cols))
                if turns != v["turns"]:
                    yield from _budgets(knobs, v | {"cols": cols, "turns": turns})


def fused_starts(size: ChainSize, knobs: Knobs, branch_ctas: int, clusters: Collection[int]) -> Iterator[Values]:
    up, down = size
    for v in _grid(knobs, "rows reducers shufflers exchangers splits"):
        holders = v["shufflers"] * v["exchangers"] * branch_ctas
        cluster = v["cluster_rows"] * v["reducers"] * holders
        if cluster not in clusters:
            continue
        slices = v["splits"] * v["reducers"] * v["shufflers"] * v["strip"]
        hidden = _covering(knobs["hidden"], min(128 // up.branches * branch_ctas, ceil_div(up.cols, slices)))
        room = H100.clusters_at_once[cluster - 1] // (ceil_div(up.rows, v["rows"]) * v["splits"])
        widths = {min(192, ceil_div(down.cols, max(1, int(room * fill)) * holders)) for fill in (0.25, 0.5, 1)}
        for cols in sorted({_covering(knobs["cols"], width) for width in widths}):
            yield from _budgets(knobs, v | {"hidden": hidden, "cols": cols})


def _grid(knobs: Knobs, varied: str) -> Iterator[Values]:
    """Every combination of the named knobs, with usual values for the others."""
    usual = {name: min(options, key=lambda v: abs(v - _USUAL.get(name, 0))) for name, options in knobs.items()}
    names = varied.split()
    for values in itertools.product(*(knobs[name] for name in names)):
        yield usual | dict(zip(names, values, strict=True))


def _budgets(knobs: Knobs, values: Values) -> Iterator[Values]:
    """Half an SM lets the next kernel start beside this one, and a whole one gives deeper rings."""
    yield values
    yield values | {"shared_kb": knobs["shared_kb"][-1]}


def _covering(options: tuple[int, ...], needed: int) -> int:
    return next((option for option in options if option >= needed), options[-1])
