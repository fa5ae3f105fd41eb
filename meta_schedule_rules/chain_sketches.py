"""The schedules of a chain, as recipes over sampled knobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tvm_dsm.dense.canonical import CANONICAL
from tvm_dsm.dense.chains import result_block
from tvm_dsm.errors import PatternError
from tvm_dsm.ir.definitions import shape_of
from tvm_dsm.ir.expressions import dtype_of
from tvm_dsm.ir.loops import Expr, contains, entry, nests
from tvm_dsm.ir.stages import StageGraph
from tvm_dsm.schedule import (
    cluster_bind,
    dsm_all_exchange,
    dsm_reduce_scatter,
    dsm_shuffle,
    inter_cluster_reduce,
    marks,
    multicast,
    place,
)

Knobs = Mapping[str, Expr]


@dataclass(frozen=True)
class Blocks:
    """A stage after `normalise`: products over (row, column, term), and the one block that finishes them."""

    products: list[SBlockRV]
    result: SBlockRV


def normalise(sch: Schedule, graph: StageGraph) -> list[Blocks]:
    """Inlines every other block, and flattens leading axes into rows. A canonical function needs neither."""
    root = sch.get_sblock(entry(sch.mod).body.block.name_hint)
    handles = dict(zip(graph.nests, sch.get_child_blocks(root), strict=True))
    results, is_canonical = (
        [result_block(graph, each) for each in graph.contractions],
        CANONICAL in entry(sch.mod).attrs,
    )
    for nest in () if is_canonical else reversed(graph.nests):
        if not nest.reduced and nest not in results:
            sch.compute_inline(handles[nest])
    stages = []
    for stage, result in zip(graph.contractions, results, strict=True):
        products = [handles[nest] for nest in stage.nests]
        if result is None and len(products) > 1:
            raise PatternError("no single block joins its gate and up products")
        stages.append(Blocks(products, handles[result] if result else sch.cache_write(products[0], 0, "global")))
    for blocks in () if is_canonical else stages:
        for block in (*blocks.products, blocks.result):
            _flatten(sch, block)
    return stages


def tile_gemm(sch: Schedule, blocks: Blocks, knobs: Knobs) -> None:
    """A kernel of its own. A cluster shares operand tiles along rows and columns, and splits the sum."""
    m, n = _in_batch(sch, blocks.result, 2)
    m_grid, m_cluster, m_tile = sch.split(m, [None, knobs["cluster_rows"], knobs["rows"]])
    n_grid, n_cluster, n_turn, n_tile = sch.split(n, [None, knobs["cluster_cols"], knobs["turns"], knobs["cols"]])
    sch.reorder(m_grid, n_grid, m_cluster, n_cluster, n_turn, m_tile, n_tile)
    sch.bind(m_grid, "blockIdx.x")
    sch.bind(n_grid, "blockIdx.y")
    sums = [
        _tile_product(sch, product, n_turn, [knobs["splits"], knobs["reducers"]], knobs["cols"], knobs)
        for product in blocks.products
    ]
    for loop, is_shared in ((m_cluster, True), (n_cluster, knobs.get("multicast", True))):
        cluster_bind(sch, loop)
        multicast(sch, loop, enabled=is_shared)
    for product, (between, within) in zip(blocks.products, sums, strict=True):
        _share_sum(sch, product, between, within, knobs)
        _annotate(sch, product, knobs, marks.STAGING, marks.SWAPPED, marks.EVICT, marks.TRANSFORM, marks.WARPGROUPS)


def fuse_in_cluster(sch: Schedule, up: Blocks, down: Blocks, knobs: Knobs, level: str, branch_ctas: int) -> None:
    """One kernel. Each CTA computes slices of the hidden layer, and their share of the output."""
    (product,) = down.products
    m, l, n = _in_batch(sch, product, 3)  # noqa: E741
    m_grid, m_cluster, m_tile = sch.split(m, [None, knobs["cluster_rows"], knobs["rows"]])
    holders = [knobs["shufflers"], branch_ctas, knobs["exchangers"]]
    l_grid, *l_cluster, l_step, l_tile = sch.split(l, [None, *holders, knobs["col_steps"], knobs["cols"]])
    slices = [knobs["shufflers"], knobs["strip"], knobs["hidden"]]
    between, within, rounds, *n_slice, n_tile = sch.split(n, [knobs["splits"], knobs["reducers"], None, *slices])
    outer = [m_grid, l_grid, m_cluster, between, within, rounds]
    sch.reorder(*outer, *l_cluster, l_step, *n_slice, m_tile, l_tile, n_tile)
    sch.bind(m_grid, "blockIdx.x")
    sch.bind(l_grid, "blockIdx.y")

    sch.compute_at(up.result, rounds, preserve_unit_loops=True)
    rows, cols = sch.get_loops(up.result)[-2:]
    shuffle, strip, tile = sch.split(cols, slices)
    sch.reorder(shuffle, strip, rows, tile)
    sums = [_tile_product(sch, each, strip, [knobs["exchangers"]], knobs["hidden"], knobs) for each in up.products]
    sch.reverse_compute_at(down.result, m_cluster, preserve_unit_loops=True)

    for loop in (m_cluster, shuffle, *l_cluster):
        cluster_bind(sch, loop)
    _share_sum(sch, product, between, within, knobs)
    for each, (exchangers,) in zip(up.products, sums, strict=True):
        cluster_bind(sch, exchangers)
        dsm_all_exchange(sch, each, exchangers)
        _annotate(sch, each, knobs, marks.TRANSFORM)
    if branch_ctas > 1:
        dsm_all_exchange(sch, up.result)
    dsm_shuffle(sch, up.result, shuffle)
    multicast(sch, m_cluster)
    for loop in (within, shuffle):
        multicast(sch, loop, enabled=knobs["multicast"])
    place(sch, up.result, level)


def attend(sch: Schedule, dots: Blocks, mix: Blocks, knobs: Knobs) -> None:
    """One kernel, tiled as the second product. At each step it works out a tile of the scores and their softmax."""
    tile_gemm(sch, mix, {**knobs, "depth": knobs["hidden"], "cluster_cols": 1, "turns": 1, "transform": 1})
    _annotate(sch, dots.products[0], knobs, marks.TRANSFORM)


def _in_batch(sch: Schedule, block: SBlockRV, count: int) -> list[LoopRV]:
    """The block's last loops. Each product of a batch gets CTAs of its own."""
    loops = list(sch.get_loops(block))
    for batch in loops[:-count]:
        sch.bind(batch, "blockIdx.z")
    return loops[-count:]


def _tile_product(
    sch: Schedule, product: SBlockRV, at: LoopRV, sharers: list[Expr], cols: Expr, knobs: Knobs
) -> list[LoopRV]:
    """Moves a product to its result's tile, and returns the loops of the CTAs that share its sum."""
    sch.compute_at(product, at, preserve_unit_loops=True)
    m, n, k = sch.get_loops(product)[-3:]
    # compute_at clips a tile to its array, and these splits restore its size.
    m_one, m_tile = sch.split(m, [None, knobs["rows"]])
    n_one, n_tile = sch.split(n, [None, cols])
    *shared, k_step, k_tile = sch.split(k, [*sharers, None, knobs["depth"]])
    sch.reorder(m_one, n_one, *shared, k_step, m_tile, n_tile, k_tile)
    return shared


def _share_sum(sch: Schedule, product: SBlockRV, between: LoopRV, within: LoopRV, knobs: Knobs) -> None:
    inter_cluster_reduce(sch, product, between, atomic=knobs["atomic"])
    cluster_bind(sch, within)
    dsm_reduce_scatter(sch, product, within)
    _annotate(sch, product, knobs, marks.SHARED_KB, marks.PREFETCH, marks.RELEASE)


def _annotate(sch: Schedule, product: SBlockRV, knobs: Knobs, *keys: str) -> None:
    for key in keys:
        if (name := key.removeprefix(marks.PREFIX)) in knobs:
            sch.annotate(product, key, knobs[name])


def _flatten(sch: Schedule, handle: SBlockRV) -> None:
    """Gives a block the loops (row, column), and then its term if it is a product."""
    block = sch.get(handle)
    store = block.body
    batch = shape_of(store.buffer)[:-1]
    axes = list(block.iter_vars)
    nest = next(each for each in nests(entry(sch.mod)) if each.block.same_as(block))
    terms = nest.reduced
    in_order = len(axes) == 2 + bool(terms) and all(a.var.same_as(i) for a, i in zip(axes, store.indices, strict=False))
    loops = sch.get_loops(handle)
    values = nest.realize.iter_values
    if (
        len(batch) == 1
        and in_order
        and len(loops) == len(axes)
        and all(sch.get(loop).loop_var.same_as(value) for loop, value in zip(loops, values, strict=True))
    ):
        return
    if terms and all(int(axis.dom.extent) == 1 for axis in terms):
        raise PatternError("it has batch axes, and a product that sums a single term")
    dtype = dtype_of(axes[0].var)

    def flat(indices: list[Expr], extents: Sequence[int] = batch) -> Expr:
        position = tirx.const(0, dtype)
        for extent, index in zip(extents, indices, strict=False):
            position = position * extent + index
        return position

    term = [flat([axis.var for axis in terms], [int(axis.dom.extent) for axis in terms])] if terms else []
    new_axes = [flat(list(store.indices)), store.indices[-1], *term]
    sch.transform_block_layout(handle, tirx.IndexMap([axis.var for axis in axes], new_axes, None))
    if len(batch) != 1 and not contains(entry(sch.mod).params, store.buffer):
        flatten = tirx.IndexMap.from_func(lambda *at: [flat(list(at)), at[-1]], len(batch) + 1, index_dtype=dtype)
        sch.transform_layout(handle, ("write", 0), flatten)
