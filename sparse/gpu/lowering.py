"""A sparse product on a GPU. One launch covers every length bucket, the longest rows first."""

import functools
import math
from collections.abc import Sequence

from tvm import tirx

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import all_of, tiles_of
from tvm_dsm.codegen.host import DEPENDENT_LAUNCH, Program
from tvm_dsm.ir.expressions import cast, dtype_of
from tvm_dsm.ir.loops import Expr
from tvm_dsm.runtime.target import HOPPER

from ..codegen.chunks import Chunk
from ..codegen.dots import Dots
from ..codegen.function import Function
from ..codegen.row_tiles import RowTile, Share, Strip
from ..codegen.softmax_tiles import SoftmaxTile
from ..formats.plan import WARP, WARPGROUP, Part, SparsePlan, has_heads_inside, is_staged_warp, mma_strip, parts
from .dot_chunks import DotChunk
from .projection import ProjectedRows
from .reductions import SharerReduction, across_warp, scattered_across
from .sampled_blocks import SampledBlock
from .staged import HeldRows, StagedTile, StagedWarpTile
from .tensor_cores import WarpTile
from .vector_runs import Sums
from .warpgroups import WarpgroupTile


def lower_for_gpu(function: Function, dots: Dots | None = None) -> Program:
    plan, sampled = function.plan, function.product.reduction is None
    everything = [] if sampled else list(reversed(list(enumerate(parts(plan, on_gpu=True)))))
    staged, everything = ([each for each in everything if each[1].plan.is_staged == kind] for kind in (True, False))
    firsts: list[Expr] = [0]
    for number, part in everything:
        firsts.append(function.host.let("clusters", firsts[-1] + _clusters(function, part, number)))
    if staged:
        firsts.append(firsts[-1] + function.number("bands") * _strips(function, staged[0][1]))
    if sampled:
        chunks = plan.shares or tiles_of(function.number("tiles"), plan.threads // (plan.lanes * plan.sharers))
        firsts.append(chunks * function.batches)
    cta = Cta({"all": tirx.max(cast("int32", firsts[-1]), 1)}, {"part": plan.cluster}, plan.threads)
    if function.architecture == HOPPER:
        cta.release_next_launch()
    projected = ProjectedRows(function, cta, plan) if function.product.projection else None
    sums = dots.attach(function, cta, lambda arrays: Sums(cta, arrays)) if dots else None
    reserved = cta.shared_bytes
    if sampled:
        (_run_blocks if plan.level.has_blocks else _run_chunks)(function, cta)
    if staged:  # first, so that the other parts reuse its shared memory
        with cta.when(all_of(cta.in_grid["all"] >= firsts[-2], cta.in_grid["all"] < firsts[-1])):
            _run_band(function, cta, staged, cta.in_grid["all"] - firsts[-2])
    for (number, part), first, last in zip(everything, firsts, firsts[1:], strict=False):
        with cta.when(all_of(cta.in_grid["all"] >= first, cta.in_grid["all"] < last)):
            _run_part(function, cta, part, number, cta.in_grid["all"] - first, projected, reserved)
    _wait(function, cta)  # also for a CTA with no work: our end must imply the end of the launch before
    if sums:
        sums.store(plan.threads, cta.in_grid["all"], tirx.max(cast("int32", firsts[-1]), 1))
    function.host.add(cta.finish(1))
    return function.program(DEPENDENT_LAUNCH if function.architecture == HOPPER else {})


def _wait(function: Function, cta: Cta) -> None:
    if function.architecture == HOPPER:
        cta.wait_for_previous_launch()


def _start_on_operands(function: Function, cta: Cta) -> None:
    """Everything before this reads only the packed matrix, and overlaps the launch ahead."""
    _wait(function, cta)
    function.after_wait = cta.zero_after_wait() if function.architecture == HOPPER else 0


def _strip_width(part: Part) -> int:
    plan = part.plan
    return mma_strip(plan) if plan.tensor_cores else plan.lanes * plan.repeat * plan.vector


def _heads(function: Function, part: Part) -> Expr:
    """Those of the batch that neighbouring groups of lanes take. Otherwise each has CTAs of its own."""
    return cast("int64", function.batches) if _has_heads(function, part) else 1


def _has_heads(function: Function, part: Part) -> bool:
    return has_heads_inside(function.product) and not part.plan.tensor_cores


def _strips(function: Function, part: Part) -> Expr:
    return tiles_of(function.width, _strip_width(part)) * (1 if _has_heads(function, part) else function.batches)


def _tiles_per_cluster(part: Part) -> int:
    return part.plan.threads * part.plan.cluster // (part.plan.lanes * part.plan.sharers)


def _clusters(function: Function, part: Part, number: int) -> Expr:
    tiles = function.number(f"{number}.tiles") * _heads(function, part)
    return cast("int32", tiles_of(tiles, _tiles_per_cluster(part))) * _strips(function, part)


def _run_part(
    function: Function, cta: Cta, part: Part, number: int, cluster: Expr, projected: ProjectedRows | None, reserved: int
) -> None:
    """A CTA has neighbouring tiles and one strip, so that the rows that they share stay in L1."""
    plan, strips, heads = part.plan, _strips(function, part), _heads(function, part)
    tiles, across = function.number(f"{number}.tiles") * heads, tiles_of(function.width, _strip_width(part))
    thread, group = cta.rank * plan.threads + cta.thread, plan.lanes * plan.sharers
    if plan.strips_outside:
        strip, place = _divided(cta, cluster, cast("int32", tiles_of(tiles, _tiles_per_cluster(part))))
    else:
        place, strip = _divided(cta, cluster, strips)
    tile = cta.let("tile", cast(dtype_of(tiles), place) * _tiles_per_cluster(part) + thread // group)
    first, batch = tirx.truncmod(strip, across) * _strip_width(part), tirx.truncdiv(strip, across)
    # A thread beyond the last tile repeats that one, since it must still meet the others at their barriers.
    mine = cta.let("mine", tirx.min(tile, tiles - 1))
    if _has_heads(function, part):
        mine, batch = (cast("int32", each) for each in _divided(cta, mine, heads))
    reduction = SharerReduction(cta, plan, function.product, reserved)
    if plan.tensor_cores:
        kind = WarpgroupTile if plan.lanes == WARPGROUP else WarpTile
        work: RowTile = kind(function, cta, part, number, mine, first, batch)
    else:
        columns = strip_of(plan, first, thread, batch)
        work = (SoftmaxTile if function.product.score else RowTile)(function, cta, part, number, mine, columns)
    share = Share(thread % group // plan.lanes, plan.sharers)
    work.prefetch(share)
    _start_on_operands(function, cta)
    work.reduce(share)
    leads = reduction.combine(work, share)
    if projected:
        return projected.finish(work, tile < tiles, leads)
    with cta.when(all_of(tile < tiles, leads)):
        work.finish(functools.partial(function.store_vector, cta))


def _run_band(function: Function, cta: Cta, staged: Sequence[tuple[int, Part]], index: Expr) -> None:
    """The strips of a band are neighbours, so that its entries are in L2 for all but the first."""
    band, strip = _divided(cta, index, _strips(function, staged[0][1]))
    held = HeldRows(function, cta, band, first := strip * _strip_width(staged[0][1]), len(staged))
    _start_on_operands(function, cta)
    held.fill()
    for i, (number, part) in enumerate(staged):
        plan, group = part.plan, part.plan.lanes * part.plan.sharers
        start, end = (cta.let("bound", function.index[function.number(f"{number}.bands") + band + n]) for n in (0, 1))
        for turn in held.turns(i, start, end, WARP // group):
            tile, share = turn + cta.lane // group, Share(cta.thread % group // plan.lanes, plan.sharers)
            mine = cta.let("mine", tirx.min(tile, end - 1))
            kind = StagedWarpTile if is_staged_warp(function.product, plan) else StagedTile
            work = kind(function, cta, part, number, mine, strip_of(plan, first, cta.thread, 0), held)
            work.reduce(share)
            with cta.when(all_of(tile < end, SharerReduction(cta, plan, function.product).combine(work, share))):
                work.finish(functools.partial(function.store_vector, cta))


def strip_of(plan: SparsePlan, first: Expr, thread: Expr, batch: Expr) -> Strip:
    return Strip(first + thread % plan.lanes * plan.vector, plan.lanes * plan.vector, plan.repeat, plan.vector, batch)


def _divided(cta: Cta, number: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    return cta.let("quotient", tirx.truncdiv(number, divisor)), cta.let("remainder", tirx.truncmod(number, divisor))


def _run_blocks(function: Function, cta: Cta) -> None:
    place, batch = _divided(cta, cta.in_grid["all"], function.batches)
    number, blocks = cta.let("block", place * (function.plan.threads // WARP) + cta.warp), function.number("tiles")
    with cta.when(number < blocks):
        block = SampledBlock(function, cta, number, batch)
        _start_on_operands(function, cta)
        block.reduce()
        block.finish()


def _run_chunks(function: Function, cta: Cta) -> None:
    plan, group = function.plan, function.plan.lanes * function.plan.sharers
    (place, batch), at_once = _divided(cta, cta.in_grid["all"], function.batches), plan.threads // group
    if plan.shares:
        first, last = (cta.let("bound", function.index[function.number("bounds") + place + i]) for i in (0, 1))
    else:
        first, last = place * at_once, function.number("tiles")
    with cta.when(first < last), cta.loop("turn", tiles_of(last - first, at_once) if plan.shares else 1) as turn:
        number, lane = cta.let("piece", first + turn * at_once + cta.thread // group), cta.thread % plan.lanes
        chunk = (DotChunk if plan.tensor_cores else Chunk)(function, cta, tirx.min(number, last - 1), batch, lane)
        _walk_chunk(function, cta, chunk, cta.let("end", tirx.Select(number < last, chunk.end, chunk.start)))


def _walk_chunk(function: Function, cta: Cta, chunk: Chunk, end: Expr) -> None:
    """Every group takes the same number of steps, so that a warp stays together for its shuffles."""
    plan = function.plan
    group, lane, spread = plan.lanes * plan.sharers, cta.thread % plan.lanes, math.gcd(plan.unroll, plan.lanes)
    steps = cta.registers("steps", 1, "int32")
    cta.store(steps, 0, tiles_of(end - chunk.start, plan.sharers * plan.unroll))
    across_warp(cta, steps, tirx.max, group, WARP)
    chunk.prefetch()
    _start_on_operands(function, cta)
    chunk.hold_row()
    with cta.loop_of(tirx.ForKind.SERIAL, "step", cta.let("count", steps[0])) as step:
        first = cta.let("first", chunk.start + (step * plan.sharers + cta.thread % group // plan.lanes) * plan.unroll)
        mine = [first + n + lane % spread for n in range(0, plan.unroll, spread)]
        stored = [chunk.stored(tirx.min(p, chunk.end - 1)) for p in mine]
        parts = chunk.inner_sums([cta.let("p", tirx.min(first + n, chunk.end - 1)) for n in range(plan.unroll)])
        totals = scattered_across(cta, parts, plan.lanes)
        for n, p in enumerate(mine):
            with cta.when(all_of(p < end, lane < spread)):
                chunk.finish(p, stored[n], totals[n])
