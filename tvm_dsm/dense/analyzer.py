"""Reads the Plan that a scheduled chain's loops and annotations state."""

import math
from dataclasses import dataclass, replace

from tvm import tirx

from ..codegen.sm90.resources import Release
from ..errors import ResourceError, ScheduleError
from ..ir.arithmetic import ceil_div, round_up
from ..ir.definitions import Definition, shape_of
from ..ir.loops import Nest, contains, mark, thread_tag
from ..ir.stages import Contraction, RowStage, StageGraph
from ..schedule import marks
from .attention import attention_of
from .chains import can_fuse, chain_size, result_block, transform_of
from .footprint import TILE_ROWS, footprints
from .plan import FusedPlan, GemmPlan, GlobalPlan, Pipelining, Plan
from .row_analyzer import analyze_rows
from .row_plans import RowPlan
from .sizes import gemm_size, score_depth

_GRID, _CLUSTER, _SERIAL = "blockIdx", "cluster_bind", "a serial loop"
_OWN_KERNEL = (marks.STAGING, marks.SWAPPED, marks.EVICT)


def plan_of(graph: StageGraph) -> Plan | RowPlan:
    """Of a scheduled chain, or of one row stage."""
    first = graph.stages[0]
    return analyze_rows(first) if isinstance(first, RowStage) and not graph.contractions else analyze(graph)


def analyze(graph: StageGraph) -> Plan:
    """The plan of a scheduled chain. Raises ScheduleError if it is illegal or does not fit the device."""
    if attention_of(graph):
        return _attention(graph)
    first, last = graph.contractions[0].nests[0], graph.contractions[-1].nests[0]
    shared = [loop for loop in first.loops if last.is_under(loop)] if len(graph.contractions) == 2 else []
    holders = [nest for nest in graph.nests if mark(nest.block, marks.PLACE)]
    if any(len(graph.contractions) == 1 or not last.reads_from(nest) for nest in holders):
        raise ScheduleError("place applies to the block that the second product of a chain reads.")
    level = mark(holders[0].block, marks.PLACE) if holders else None
    persistent = any(mark(nest.block, marks.PERSISTENT) for nest in graph.nests)
    if (shared or persistent) and any(stage.needs_own_kernel for stage in graph.contractions):
        raise ScheduleError("A product with quantised weights or with experts needs a kernel of its own.")
    if shared:
        if persistent or any(mark(nest.block, key) for nest in graph.nests for key in _OWN_KERNEL):
            raise ScheduleError(f"{', '.join(_OWN_KERNEL)} and {marks.PERSISTENT} need products that share no loop.")
        if level == "global":
            raise ScheduleError("A hidden layer in global memory parts two kernels, so they cannot share a loop.")
        if not can_fuse(graph):
            raise ScheduleError("The second convolution reads other pixels of the first, so they cannot share a loop.")
        return _fused(graph, shared, level)
    if any(mark(nest.block, marks.BRANCHES, 1) > 1 for nest in graph.nests):
        raise ScheduleError("dsm_all_exchange feeds a fused second product. Use compute_at to fuse it first.")
    if persistent and not can_fuse(graph):
        raise ScheduleError(f"{marks.PERSISTENT} needs two products, of which the second reads the first row by row.")
    plan = GlobalPlan(tuple(_gemm(graph, i) for i in range(len(graph.contractions))), persistent)
    footprints(chain_size(graph), plan)
    return plan


@dataclass(frozen=True)
class _Axis:
    """The loops over one axis of a product: its tile, and those that step from tile to tile."""

    name: str
    tile: int
    outer: tuple[tirx.For, ...]

    def allow(self, *roles: str) -> "_Axis":
        for loop in self.outer:
            if _role(loop) in roles:
                continue
            if _role(loop) == _CLUSTER and any(role.startswith("dsm") for role in roles):
                exchanges = " or ".join(role for role in roles if role.startswith("dsm"))
                raise ScheduleError(
                    f"The CTAs of loop {loop.loop_var.name} each hold a part of the {self.name}, and the next block "
                    f"would see that part alone. Apply {exchanges}."
                )
            way_out = f"It needs {' or '.join(roles)}." if roles else "Move it outside both products."
            raise ScheduleError(f"Loop {loop.loop_var.name} over the {self.name} has {_role(loop)}. {way_out}")
        return self

    def count(self, role: str) -> int:
        return math.prod(int(loop.extent) for loop in self.outer if _role(loop) == role)

    def flag(self, key: str) -> bool:
        return any(mark(loop, key) for loop in self.outer)

    def part(self, shared: list[tirx.For], inside: bool) -> "_Axis":
        return replace(self, outer=tuple(loop for loop in self.outer if contains(shared, loop) == inside))


def _gemm(graph: StageGraph, index: int) -> GemmPlan:
    rows, cols, depth = _axes(graph, index)
    rows.allow(_GRID, _CLUSTER)
    cols.allow(_GRID, _CLUSTER, _SERIAL)
    depth.allow(_SERIAL, marks.REDUCE_SCATTER, marks.INTER_CLUSTER)
    staging, swapped, evict = (mark(graph.contractions[index].nests[0].block, key, 0) for key in _OWN_KERNEL)
    if (warpgroups := mark(graph.contractions[index].nests[0].block, marks.WARPGROUPS, 1)) not in (1, 2, 4):
        raise ScheduleError(f"{marks.WARPGROUPS} is 1, 2 or 4.")
    if not isinstance(staging, int) or swapped not in (0, 1) or evict not in (0, 1):
        raise ScheduleError(f"{marks.STAGING} is an integer, and {marks.SWAPPED} and {marks.EVICT} are 0 or 1.")
    return GemmPlan(
        rows.tile,
        cols.tile,
        depth.tile,
        cluster_rows=rows.count(_CLUSTER),
        cluster_cols=cols.count(_CLUSTER),
        reducers=depth.count(marks.REDUCE_SCATTER),
        splits=depth.count(marks.INTER_CLUSTER),
        atomic=depth.flag(marks.ATOMIC),
        multicast_weights=rows.flag(marks.MULTICAST),
        multicast_input=cols.flag(marks.MULTICAST),
        pipeline=_pipeline(graph.contractions[index]),
        turns=cols.count(_SERIAL),
        staging=staging,
        swapped=bool(swapped),
        evict=bool(evict),
        transforms=None if index else _transforms(graph),
        warpgroups=warpgroups,
    )


def _fused(graph: StageGraph, shared: list[tirx.For], level: str | None) -> FusedPlan:
    up_rows, hidden, depth = _axes(graph, 0)
    rows, cols, summed = _axes(graph, 1)
    up_rows.part(shared, False).allow()
    rows.part(shared, False).allow()
    rows.allow(_GRID, _CLUSTER)
    cols.part(shared, True).allow(_GRID)
    cols = cols.part(shared, False).allow(_CLUSTER, _SERIAL)
    summed.part(shared, False).allow(_SERIAL)
    summed = summed.part(shared, True).allow(_SERIAL, marks.REDUCE_SCATTER, marks.INTER_CLUSTER)
    hidden = hidden.part(shared, False).allow(_SERIAL, marks.SHUFFLE)
    depth.allow(_SERIAL, marks.ALL_EXCHANGE)
    plan = FusedPlan(
        rows.tile,
        round_up(hidden.tile, 16) if hidden.tile >= graph.contractions[0].cols else hidden.tile,
        cols.tile,
        depth.tile,
        cluster_rows=rows.count(_CLUSTER),
        reducers=summed.count(marks.REDUCE_SCATTER),
        shufflers=hidden.count(marks.SHUFFLE),
        exchangers=depth.count(marks.ALL_EXCHANGE),
        branch_ctas=max(mark(nest.block, marks.BRANCHES, 1) for nest in graph.nests),
        splits=summed.count(marks.INTER_CLUSTER),
        atomic=summed.flag(marks.ATOMIC),
        rounds=summed.count(_SERIAL),
        strip=hidden.count(_SERIAL),
        col_steps=cols.count(_SERIAL),
        multicast_weights=rows.flag(marks.MULTICAST),
        multicast_input=summed.flag(marks.MULTICAST) or hidden.flag(marks.MULTICAST),
        pipeline=_pipeline(graph.contractions[1]),
        transforms=_transforms(graph),
    )
    if cols.count(_CLUSTER) != plan.cluster_cols:
        raise ScheduleError(
            f"The two products need the same cluster: {plan.cluster_cols} CTAs hold each tile of the hidden layer, "
            f"but {cols.count(_CLUSTER)} split the output's columns. Bind a column loop of {plan.cluster_cols}."
        )
    if cols.flag(marks.MULTICAST):
        raise ScheduleError("multicast: CTAs that split a fused chain's output columns load no common tile.")
    return _place(graph, plan, level)


def _attention(graph: StageGraph) -> FusedPlan:
    """The second product's loops say it all: each of its steps makes a tile of the scores."""
    mix, (dots, _) = _gemm(graph, 1), (size := chain_size(graph))
    is_plain = mix.cluster_cols * mix.splits * mix.turns == 1 and not (mix.staging or mix.swapped or mix.evict)
    if not is_plain or mark(graph.contractions[1].nests[0].block, marks.TRANSFORM) != 1:
        raise ScheduleError(
            f"Attention's second product needs {marks.TRANSFORM}=1, and a CTA for each tile. Its cluster may share "
            "the rows by multicast, and the keys by dsm_reduce_scatter."
        )
    plan = FusedPlan(
        mix.rows,
        mix.depth,
        mix.cols,
        score_depth(dots),
        cluster_rows=mix.cluster_rows,
        reducers=mix.reducers,
        rounds=ceil_div(dots.cols, mix.reducers * mix.depth),
        multicast_weights=mix.multicast_weights,
        pipeline=mix.pipeline,
        transforms=_transforms(graph),
    )
    footprints(size, plan)
    return plan


def _place(graph: StageGraph, plan: FusedPlan, level: str | None) -> FusedPlan:
    """Puts the hidden layer where it was placed, or else in the fastest level with room."""
    *faster, slowest = [level] if level else ["dsm"] if plan.shufflers > 1 else ["register", "shared"]
    for candidate in (replace(plan, placement=name) for name in faster):
        try:
            footprints(chain_size(graph), candidate)
        except ResourceError:
            continue
        return candidate
    plan = replace(plan, placement=slowest)
    footprints(chain_size(graph), plan)
    return plan


def _axes(graph: StageGraph, index: int) -> tuple[_Axis, _Axis, _Axis]:
    stage = graph.contractions[index]
    axes = [_product_axes(graph, index, product) for product in stage.nests]
    outlines = [[(axis.tile, [(_role(x), int(x.extent)) for x in axis.outer]) for axis in each] for each in axes]
    if outlines[0] != outlines[-1]:
        names = " and ".join(product.name for product in stage.nests)
        raise ScheduleError(f"Blocks {names} run as one product, so tile and bind them alike.")
    return axes[0]


def _product_axes(graph: StageGraph, index: int, product: Nest) -> tuple[_Axis, _Axis, _Axis]:
    size = gemm_size(graph.contractions[index])
    # A packed product spans gate and up; the block that joins them has the tile's columns.
    packed = shape_of(product.block.body.buffer)[-1] != size.cols
    across = (result_block(graph, graph.contractions[index]) if packed else None) or product
    row_axes = [axis for axis in product.spatial if not contains(_column_axes(product), axis)]
    rows = _axis(f"rows of {product.name}", product.loops_over(row_axes))
    cols = _axis(f"columns of {product.name}", across.loops_over(_column_axes(across)))
    depth = _axis(f"sum of {product.name}", product.loops_over(product.reduced))
    # A tile that holds a whole axis is padded to what the tensor cores take.
    if graph.contractions[index].rows <= rows.tile <= TILE_ROWS[-1]:
        rows = replace(rows, tile=next(tile for tile in TILE_ROWS if tile >= rows.tile))
    if cols.tile >= size.cols:
        cols = replace(cols, tile=round_up(cols.tile, size.col_unit))
    if depth.tile >= size.depth:
        depth = replace(depth, tile=round_up(depth.tile, 32 if size.float8 else 16))
    return rows, cols, depth


def _column_axes(nest: Nest) -> list[tirx.IterVar]:
    store = nest.block.body
    direct = [axis for axis in nest.spatial if axis.var.same_as(store.indices[-1])]
    if direct or shape_of(store.buffer)[-1] == 1:
        return direct or [axis for axis in nest.spatial[-1:] if int(axis.dom.extent) == 1]
    return [axis for axis, stride in zip(nest.spatial, Definition.of(nest).strides, strict=True) if stride == 1]


def _axis(name: str, loops: list[tirx.For]) -> _Axis:
    tile = int(loops.pop().extent) if loops and _role(loops[-1]) == _SERIAL else 1
    return _Axis(name, tile, tuple(loop for loop in loops if int(loop.extent) > 1))


def _role(loop: tirx.For) -> str:
    if mark(loop, marks.EXCHANGE):
        return str(mark(loop, marks.EXCHANGE))
    if mark(loop, marks.CLUSTER):
        return _CLUSTER
    return thread_tag(loop).partition(".")[0] or _SERIAL


def _transforms(graph: StageGraph) -> bool | None:
    if (value := mark(graph.contractions[0].nests[0].block, marks.TRANSFORM, 0)) not in (0, 1):
        raise ScheduleError(f"{marks.TRANSFORM} is 0 or 1.")
    return bool(value) if value or transform_of(graph) else None


def _pipeline(stage: Contraction) -> Pipelining:
    block, default = stage.nests[0].block, Pipelining()
    keys = {marks.SHARED_KB: default.shared_kb, marks.PREFETCH: default.prefetch, marks.RELEASE: default.release}
    shared_kb, prefetch, release = values = [mark(block, key, value) for key, value in keys.items()]
    if not all(isinstance(value, int) for value in values) or release not in list(Release):
        raise ScheduleError(f"{', '.join(keys)} are integers, and the last is 0, 1 or 2.")
    return Pipelining(shared_kb, prefetch, Release(release))
