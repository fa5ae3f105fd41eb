"""The knobs of each sketch of a chain, and the plan that their values mean."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from tvm_dsm.codegen.sm90.resources import PANEL_COLS, Release
from tvm_dsm.dense.footprint import MMA_MAX_COLS, MOST_SWAPPED_ROWS, TILE_ROWS, can_transform
from tvm_dsm.dense.plan import FusedPlan, GemmPlan, GlobalPlan, Pipelining
from tvm_dsm.dense.sizes import GemmSize, score_depth
from tvm_dsm.ir.arithmetic import ceil_div
from tvm_dsm.runtime.device import current_gpu
from tvm_dsm.space.pins import upto

Options = dict[str, tuple[int, ...]]

_SHARED_KB = (56, 75, 113, 151, 227)  # a quarter, a third, a half, two thirds, and all of an SM
_PREFETCH = (0, 2, 4, 8, 16, 32)
_FEW_ROWS, _MANY_ROWS, _LARGE_WEIGHTS = 16, 256, 6 << 20


def pipeline_knobs(deterministic: bool) -> Options:
    atomic = (0,) if deterministic else (0, 1)
    return {"atomic": atomic, "shared_kb": _SHARED_KB, "prefetch": _PREFETCH, "release": (0, 1, 2)}


def gemm_knobs(size: GemmSize, named: Collection[str] = ()) -> Options:
    """A knob that cannot pay at this size has one value, unless it is `named`."""
    cols = range(size.col_unit, MMA_MAX_COLS // size.branches + 1, size.col_unit)
    is_tall, is_wide = size.rows >= _MANY_ROWS, size.cols > current_gpu().sms * cols[-1]
    stages = size.tma_can_store and (is_tall or "staging" in named)
    usual = (64, 128, 256) if size.codes else (32, 64, 128) if size.depth > 16 else (16,)
    depths = tuple(n for n in (32, 64, 128) if n <= size.float8) or usual
    can_swap = not (size.transposed or size.float8) and (size.rows <= MOST_SWAPPED_ROWS or "swapped" in named)
    knobs: Options = {
        "rows": upto(TILE_ROWS, size.rows),
        "cols": upto([n for n in cols if size.seam % n == 0], size.cols),
        "depth": upto(depths, size.depth),
        "cluster_rows": (1,) if size.routed else upto((1, 2, 4), ceil_div(size.rows, 16)),
        "cluster_cols": (1,) if size.gathered else upto((1, 2, 4, 8), ceil_div(size.cols, 16)),
        "reducers": upto((1, 2, 3, 4, 5, 6, 8), ceil_div(size.depth, 32)),
        "splits": upto(
            (1, 2, 4, 8), ceil_div(size.depth, 32) if size.batch * size.head == 1 and not size.routed else 1
        ),
        "turns": tuple(range(1, 33)) if is_tall or is_wide or "turns" in named else (1,),
        "staging": tuple(range(cols[-1] // PANEL_COLS + 1)) if stages else (0,),
        "swapped": (1,) if size.codes else (0, 1) if can_swap else (0,),
        "evict": (0, 1) if (size.weight_bytes >= _LARGE_WEIGHTS and not is_tall) or "evict" in named else (0,),
    }
    return knobs | ({"warpgroups": (1, 2, 4)} if size.codes else {}) | _transform_knob(size, named)


def _transform_knob(size: GemmSize, named: Collection[str] = ()) -> Options:
    """In a step of generation, a launch for the norm before the heads' projections gains nothing."""
    ways = (1,) if size.head > 1 and size.rows <= _FEW_ROWS and "transform" not in named else (0, 1)
    return {"transform": ways if can_transform(size) else (0,)} if size.transform else {}


def persistent_knobs(up: GemmSize, down: GemmSize, named: Collection[str]) -> Options:
    """The CTAs of a cluster that split the second sum take neighbouring columns of the first product."""
    first, second = gemm_knobs(up, named), gemm_knobs(down, named)
    return {
        "rows": first["rows"],
        "cluster_rows": first["cluster_rows"][:2],
        "reducers": second["reducers"],
        "multicast": (0, 1),
        "shared_kb": _SHARED_KB[2:],
        "release": (0, 1, 2),
        **{f"up.{name}": first[name] for name in ("cols", "depth", "swapped", "evict")},
        "up.turns": tuple(range(1, 9)),
        "up.prefetch": _PREFETCH,
        **{f"down.{name}": second[name] for name in ("cols", "depth", "swapped", "evict")},
        "down.prefetch": _PREFETCH,
    }


def persistent_parts(knobs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """As the knobs of two products."""
    plain = {"cluster_cols": 1, "splits": 1, "atomic": 0, "turns": 1, "staging": 0}
    shared = plain | {name: value for name, value in knobs.items() if "." not in name}
    up = shared | {"cluster_cols": knobs["reducers"], "reducers": 1, "release": 1}
    return [up | of_part(knobs, "up."), shared | of_part(knobs, "down.")]


def fused_knobs(up: GemmSize, down: GemmSize, level: str) -> Options:
    first, slices = gemm_knobs(up), ceil_div(up.cols, 16)
    cols = [n for n in (16, 24, 32, 48, 64, 96, 128, 192) if n % down.col_unit == 0]
    return {
        "rows": first["rows"],
        "hidden": upto((16, 32, 48, 64, 96, 128, 192, 256), up.cols),
        "cols": upto(cols, down.cols),
        "depth": first["depth"],
        "cluster_rows": first["cluster_rows"][:2],
        "reducers": upto((1, 2, 3, 4, 6, 8, 16), slices),
        "shufflers": upto((1, 2, 3, 4, 6, 8), min(slices, down.cols))[1:] if level == "dsm" else (1,),
        "exchangers": upto((1, 2), min(ceil_div(up.depth, 32), down.cols)),
        "splits": upto((1, 2, 4, 8), slices if up.batch == 1 else 1),
        "strip": (1,) if level == "register" else upto((1, 2), slices),
        "col_steps": upto((1, 2), ceil_div(down.cols, 16)),
        "multicast": (0,) if up.gathered else (0, 1),
    } | _transform_knob(up)


def attention_knobs(dots: GemmSize, mix: GemmSize) -> Options:
    fixed = {"depth": score_depth(dots), "exchangers": 1, "splits": 1, "col_steps": 1, "multicast": 0, "atomic": 0}
    reducers = {"reducers": upto((1, 2, 3, 4, 6, 8, 12, 16), ceil_div(dots.cols, 16))}
    return fused_knobs(dots, mix, "register") | reducers | {name: (value,) for name, value in fixed.items()}


def of_part(knobs: Mapping[str, Any], part: str) -> dict[str, Any]:
    return {name.removeprefix(part): value for name, value in knobs.items() if name.startswith(part)}


def _common(v: Mapping[str, int]) -> dict[str, Any]:
    return {name: v[name] for name in ("rows", "cols", "depth", "cluster_rows", "reducers", "splits")} | {
        "atomic": bool(v["atomic"]) and v["splits"] > 1,
        "transforms": bool(v["transform"]) if "transform" in v else None,
        "multicast_weights": v["cluster_rows"] > 1,
        "pipeline": Pipelining(v["shared_kb"], v["prefetch"], Release(v["release"])),
    }


def gemm_plan(v: Mapping[str, int]) -> GemmPlan:
    own: dict[str, Any] = {name: v[name] for name in ("cluster_cols", "turns", "staging")}
    own["warpgroups"] = v.get("warpgroups", 1)
    shares_input = v["cluster_cols"] > 1 and bool(v.get("multicast", True))
    return GemmPlan(
        **_common(v), **own, multicast_input=shares_input, swapped=bool(v["swapped"]), evict=bool(v["evict"])
    )


def persistent_plan(v: Mapping[str, int]) -> GlobalPlan:
    return GlobalPlan(tuple(map(gemm_plan, persistent_parts(v))), persistent=True)


@functools.lru_cache(maxsize=1 << 14)
def known_gemm_plan(values: tuple[tuple[str, int], ...]) -> GemmPlan:
    return gemm_plan({name.rpartition(".")[2]: value for name, value in values})


def fused_plan(up: GemmSize, sketch: str, v: Mapping[str, int]) -> FusedPlan:
    level, _, apart = sketch.partition("+")
    own: dict[str, Any] = {name: v[name] for name in ("hidden", "shufflers", "exchangers", "strip", "col_steps")}
    return FusedPlan(
        **_common(v),
        **own,
        placement=level,
        branch_ctas=2 if apart else 1,
        rounds=ceil_div(up.cols, v["splits"] * v["reducers"] * v["shufflers"] * v["strip"] * v["hidden"]),
        multicast_input=bool(v["multicast"]) and v["reducers"] * v["shufflers"] > 1,
    )
