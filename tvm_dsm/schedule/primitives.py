"""The seven primitives.

Each checks that it is legal and then annotates, so the trace holds only stock instructions, and the
function keeps its serial meaning: a sum that CTAs share is still a reduction loop.
"""

import math
from typing import Any

from tvm import s_tir, tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from ..errors import ScheduleError
from ..ir.loops import Expr, Nest, contains, entry, mark, nests
from ..runtime.device import current_gpu
from . import marks


def cluster_bind(sch: Schedule, loop: LoopRV) -> None:
    """The iterations of `loop` become CTAs of one cluster. Nested cluster loops multiply."""
    node = _free_loop("cluster_bind", sch, loop)
    under = [nest for nest in nests(entry(sch.mod)) if nest.is_under(node)]
    clusters = (math.prod(int(each.extent) for each in nest.loops if mark(each, marks.CLUSTER)) for nest in under)
    others = max(clusters, default=1)
    if int(node.extent) * others > current_gpu().max_cluster:
        beside = f", its other cluster loops have {others}" if others > 1 else ""
        raise ScheduleError(
            f"cluster_bind: loop {_name(node)} has {int(node.extent)} iterations{beside}, and a cluster holds "
            f"at most {current_gpu().max_cluster} CTAs. Split it first."
        )
    sch.annotate(loop, marks.CLUSTER, 1)


def place(sch: Schedule, block: SBlockRV | str, level: str) -> None:
    """The output of `block` lives in "register", "shared", "dsm" or "global" memory."""
    if level not in marks.LEVELS:
        raise ScheduleError(f"place: unknown level {level!r}. Use one of {', '.join(marks.LEVELS)}.")
    block, nest, everything = _block("place", sch, block)
    params = entry(sch.mod).params
    if any(contains(params, region.source) for region in nest.block.writes):
        raise ScheduleError(f"place: block {nest.name} writes a parameter, which stays in global memory.")
    if mark(nest.block, marks.PLACE):
        raise ScheduleError(f"place: block {nest.name} is already placed in {mark(nest.block, marks.PLACE)}.")
    for reader in (other for other in everything if other.reads_from(nest)):
        if level != "global" and not any(reader.is_under(loop) for loop in nest.loops):
            raise ScheduleError(
                f"place: {nest.name} and its reader {reader.name} share no loop, so they are separate kernels "
                f"and cannot meet in {level} memory. Use compute_at first."
            )
    sch.annotate(block, marks.PLACE, level)


def dsm_all_exchange(sch: Schedule, block: SBlockRV | str, loop: LoopRV | None = None) -> None:
    """The CTAs of the reduction `loop` combine their partial results, and each gets the whole.

    Without a loop, `block` joins two products (gate and up): each gets a CTA of its own, and both CTAs
    get the result. That doubles the cluster.
    """
    if loop is not None:
        _mark_reduction(marks.ALL_EXCHANGE, sch, block, _cluster_loop(marks.ALL_EXCHANGE, sch, loop), loop)
        return
    block, nest, everything = _block(marks.ALL_EXCHANGE, sch, block)
    if nest.reduced or not any(other.reduced and nest.reads_from(other) for other in everything):
        raise ScheduleError(
            f"dsm_all_exchange: {nest.name} does not join the results of two products. "
            "To add partial sums, also give the cluster loop that splits them."
        )
    sch.annotate(block, marks.BRANCHES, 2)


def dsm_shuffle(sch: Schedule, block: SBlockRV | str, loop: LoopRV) -> None:
    """The CTAs of `loop` pass their slices of `block`'s output round, so that each sees them all."""
    node = _cluster_loop(marks.SHUFFLE, sch, loop)
    _, nest, everything = _block(marks.SHUFFLE, sch, block)
    if not _moves(nest, node, nest.spatial[-1:]):
        raise ScheduleError(
            f"dsm_shuffle: loop {_name(node)} does not slice the columns of {nest.name}. "
            "Give a loop that was split from its last axis."
        )
    readers = [other for other in everything if other.reads_from(nest)]
    if not readers or any(reader.is_under(node) for reader in readers):
        raise ScheduleError(
            f"dsm_shuffle: no block after loop {_name(node)} reads the slices of {nest.name}. "
            "Compute it at a loop of its reader, and split it there."
        )
    sch.annotate(loop, marks.EXCHANGE, marks.SHUFFLE)


def dsm_reduce_scatter(sch: Schedule, block: SBlockRV | str, loop: LoopRV) -> None:
    """The CTAs of the reduction `loop` add their partial results; each finishes and stores one share."""
    _mark_reduction(marks.REDUCE_SCATTER, sch, block, _cluster_loop(marks.REDUCE_SCATTER, sch, loop), loop)


def inter_cluster_reduce(sch: Schedule, block: SBlockRV | str, loop: LoopRV, *, atomic: bool | Expr = False) -> None:
    """Each iteration of the reduction `loop` is a cluster; their float32 sums meet in global memory.

    They are added in a fixed order, or with `atomic` by `cp.reduce.async.bulk` in any order.
    """
    _mark_reduction(marks.INTER_CLUSTER, sch, block, _free_loop(marks.INTER_CLUSTER, sch, loop), loop)
    sch.annotate(loop, marks.ATOMIC, _flag(atomic))


def multicast(sch: Schedule, loop: LoopRV, *, enabled: bool | Expr = True) -> None:
    """An operand tile that all CTAs of `loop` need is loaded once, into the shared memory of each.

    `enabled` may be a sampled variable, which leaves the decision to the tuner.
    """
    node = _loop("multicast", sch, loop)
    _require_cluster("multicast", node)
    under = [nest for nest in nests(entry(sch.mod)) if nest.is_under(node) and nest.reduced]
    if int(node.extent) > 1 and not any(contains(nest.loops_over(nest.spatial), node) for nest in under):
        raise ScheduleError(
            f"multicast: the CTAs of loop {_name(node)} share no operand tile. "
            "Give a loop over the rows or the columns of a product."
        )
    if marks.MULTICAST in node.annotations:
        raise ScheduleError(f"multicast: loop {_name(node)} already has it.")
    sch.annotate(loop, marks.MULTICAST, _flag(enabled))


def _mark_reduction(primitive: str, sch: Schedule, block: SBlockRV | str, node: tirx.For, loop: LoopRV) -> None:
    _, nest, _ = _block(primitive, sch, block)
    if not nest.reduced or not _moves(nest, node, nest.reduced):
        raise ScheduleError(
            f"{primitive}: loop {_name(node)} is not a reduction loop of {nest.name}, so it leaves no partial "
            "results to combine. Give a loop that was split from the reduced axis."
        )
    sch.annotate(loop, marks.EXCHANGE, primitive)


def _moves(nest: Nest, loop: tirx.For, axes: list[tirx.IterVar]) -> bool:
    # TVM simplifies a loop of one iteration out of the bindings.
    return nest.is_under(loop) and (int(loop.extent) == 1 or contains(nest.loops_over(axes), loop))


def _loop(primitive: str, sch: Schedule, loop: LoopRV) -> tirx.For:
    node = _resolve(primitive, sch, loop, LoopRV, "loop")
    if not isinstance(node.extent, tirx.IntImm):
        raise ScheduleError(f"{primitive}: loop {_name(node)} has no fixed extent. Split a fixed part off it.")
    return node


def _free_loop(primitive: str, sch: Schedule, loop: LoopRV) -> tirx.For:
    node = _loop(primitive, sch, loop)
    if node.kind != tirx.ForKind.SERIAL or mark(node, marks.CLUSTER) or mark(node, marks.EXCHANGE):
        raise ScheduleError(f"{primitive}: loop {_name(node)} is already bound. Give a serial loop.")
    return node


def _cluster_loop(primitive: str, sch: Schedule, loop: LoopRV) -> tirx.For:
    node = _loop(primitive, sch, loop)
    _require_cluster(primitive, node)
    if mark(node, marks.EXCHANGE):
        raise ScheduleError(f"{primitive}: loop {_name(node)} already has a {mark(node, marks.EXCHANGE)}.")
    return node


def _require_cluster(primitive: str, node: tirx.For) -> None:
    if not mark(node, marks.CLUSTER):
        raise ScheduleError(f"{primitive}: loop {_name(node)} is not in a cluster. Call cluster_bind on it first.")


def _block(primitive: str, sch: Schedule, block: SBlockRV | str) -> tuple[SBlockRV, Nest, list[Nest]]:
    everything = nests(entry(sch.mod))
    if isinstance(block, str):
        names = [nest.name for nest in everything]
        if names.count(block) != 1:
            raise ScheduleError(f"{primitive}: {block!r} does not name one block. The blocks are {names}.")
        block = sch.get_sblock(block)
    node: s_tir.SBlock = _resolve(primitive, sch, block, SBlockRV, "block")
    for nest in everything:
        if nest.block.same_as(node):
            return block, nest, everything
    raise ScheduleError(f"{primitive}: block {node.name_hint} is not directly under the function's root.")


def _resolve(primitive: str, sch: Schedule, handle: Any, kind: type, noun: str) -> Any:
    if not isinstance(handle, kind):
        raise ScheduleError(f"{primitive}: expected a {noun} of the schedule, not {type(handle).__name__}.")
    try:
        return sch.get(handle)
    except (IndexError, ValueError, RuntimeError):
        raise ScheduleError(f"{primitive}: that {noun} is no longer in the schedule. Get it again.") from None


def _flag(value: bool | Expr) -> Any:
    return int(value) if isinstance(value, bool) else value


def _name(loop: tirx.For) -> str:
    return str(loop.loop_var.name)
