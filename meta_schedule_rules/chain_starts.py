"""Where the search over a chain's knobs starts: for each shape of cluster, the tiles that fill the GPU."""

import itertools
from collections.abc import Collection, Iterator

from tvm_dsm.codegen.sm90.resources import PANEL_COLS
from tvm_dsm.dense.sizes import ChainSize, GemmSize
from tvm_dsm.ir.arithmetic import ceil_div
from tvm_dsm.runtime.device import current_gpu
from tvm_dsm.space.choice import Knobs

_USUAL = {"depth": 64, "prefetch": 4, "release": 2, "shared_kb": 113, "evict": 1}
_FEW_ROWS = _FEW_KEYS = 64

Values = dict[str, int]


def gemm_starts(size: GemmSize, knobs: Knobs, clusters: Collection[int]) -> Iterator[Values]:
    for v in _grid(_for_rows(knobs, size), "rows cluster_rows cluster_cols reducers splits swapped transform"):
        v |= {"depth": knobs["depth"][-1]} if size.float8 else {}
        cluster = v["cluster_rows"] * v["cluster_cols"] * v["reducers"]
        if cluster not in clusters or (v.get("transform") and v["cluster_cols"] > 1):
            continue
        row_clusters = ceil_div(size.rows, v["rows"] * v["cluster_rows"]) * v["splits"] * size.batch
        room = current_gpu().clusters_at_once[cluster - 1] // row_clusters
        widths = {ceil_div(size.cols, max(1, int(room * fill)) * v["cluster_cols"]) for fill in (0.5, 0.75, 1, 2)}
        covering = {_covering(knobs["cols"], width) for width in widths}
        for cols in sorted(covering | {_covering(knobs["cols"], 128 // size.branches)} if room == 0 else covering):
            yield from _budgets(knobs, v | {"cols": cols})
        if size.codes:  # a warpgroup decodes blocks of 64 columns, and the SM's others hide its waits
            for cols in sorted(covering | {_covering(knobs["cols"], n // size.branches) for n in (64, 128, 256)}):
                depth = _covering(knobs["depth"], 256 if v["rows"] < _FEW_ROWS else 128)
                warpgroups = _covering(knobs["warpgroups"], 2 if v["rows"] < _FEW_ROWS and depth > 64 else 1)
                yield from _budgets(knobs, v | {"cols": cols, "depth": depth, "warpgroups": warpgroups})
        if v["reducers"] * v["splits"] == 1 and len(knobs["turns"]) + len(knobs["staging"]) > 2:
            yield from _in_turns(knobs, v, ceil_div(size.cols, max(1, room) * v["cluster_cols"]))


def _in_turns(knobs: Knobs, v: Values, width: int) -> Iterator[Values]:
    """Ways for a CTA to make `width` columns, with and without TMA stores."""
    fewest = ceil_div(width, knobs["cols"][-1])
    for turns in sorted({_covering(knobs["turns"], count) for count in (fewest, fewest + 1, 2 * fewest)}):
        cols = _covering(knobs["cols"], ceil_div(width, turns))
        for staging in sorted({knobs["staging"][0], _covering(knobs["staging"], min(2, cols // PANEL_COLS))}):
            yield from _budgets(knobs, v | {"cols": cols, "turns": turns, "staging": staging})


def persistent_starts(size: ChainSize, knobs: Knobs, clusters: Collection[int]) -> Iterator[Values]:
    up, down = size
    for v in _grid(knobs, "rows cluster_rows reducers multicast up.swapped"):
        if (cluster := v["cluster_rows"] * v["reducers"]) not in clusters:
            continue
        room = max(1, current_gpu().clusters_at_once[cluster - 1] // ceil_div(up.rows, v["rows"] * v["cluster_rows"]))
        width = ceil_div(up.cols, room * v["reducers"])
        turns = _covering(knobs["up.turns"], ceil_div(width, knobs["up.cols"][-1]))
        own = {"up.turns": turns, "up.cols": _covering(knobs["up.cols"], ceil_div(width, turns))}
        own["down.cols"] = _covering(knobs["down.cols"], ceil_div(down.cols, room))
        yield from _budgets(knobs, v | own | {"down.swapped": _covering(knobs["down.swapped"], v["up.swapped"])})


def fused_starts(size: ChainSize, knobs: Knobs, branch_ctas: int, clusters: Collection[int]) -> Iterator[Values]:
    up, down = size
    for v in _grid(_for_rows(knobs, up), "rows reducers shufflers exchangers splits transform"):
        holders = v["shufflers"] * v["exchangers"] * branch_ctas
        cluster = v["cluster_rows"] * v["reducers"] * holders
        if cluster not in clusters:
            continue
        slices = v["splits"] * v["reducers"] * v["shufflers"] * v["strip"]
        hidden = _covering(knobs["hidden"], min(128 // up.branches * branch_ctas, ceil_div(up.cols, slices)))
        room = current_gpu().clusters_at_once[cluster - 1] // (ceil_div(up.rows, v["rows"]) * v["splits"] * up.batch)
        widths = {min(192, ceil_div(down.cols, max(1, int(room * fill)) * holders)) for fill in (0.25, 0.5, 1)}
        for cols in sorted({_covering(knobs["cols"], width) for width in widths}):
            yield from _budgets(knobs, v | {"hidden": hidden, "cols": cols})
            if down.softmax and hidden > _FEW_KEYS:  # with which two CTAs fit on an SM, and hide each other's softmax
                yield v | {"hidden": _covering(knobs["hidden"], _FEW_KEYS), "cols": cols}


def _for_rows(knobs: Knobs, size: GemmSize) -> Knobs:
    """Every CTA along the columns works out the input again, which does not pay for many rows."""
    return {**knobs, "transform": knobs["transform"][:1]} if size.transform and size.rows > _FEW_ROWS else knobs


def _grid(knobs: Knobs, varied: str) -> Iterator[Values]:
    """Every combination of the named knobs, with usual values for the others."""
    usual = {
        name: min(options, key=lambda v: abs(v - _USUAL.get(name.rpartition(".")[2], 0)))
        for name, options in knobs.items()
    }
    names = [name for name in varied.split() if name in knobs]
    for values in itertools.product(*(knobs[name] for name in names)):
        yield usual | dict(zip(names, values, strict=True))


def _budgets(knobs: Knobs, values: Values) -> Iterator[Values]:
    """Half an SM lets the next kernel start beside this one, and a whole one gives deeper rings."""
    yield values
    yield values | {"shared_kb": knobs["shared_kb"][-1]}


def _covering(options: tuple[int, ...], needed: int) -> int:
    return next((option for option in options if option >= needed), options[-1])
