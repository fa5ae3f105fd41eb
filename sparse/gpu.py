"""A sparse product on a GPU. One launch covers every length bucket, the longest rows first."""

import functools
import math
from collections.abc import Iterator

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.dataflow.expressions import cast
from tvm_dsm.dataflow.sizes import ceil_div
from tvm_dsm.lower.cta import Cta
from tvm_dsm.lower.emit import all_of, equal, u32
from tvm_dsm.lower.host import DEPENDENT_LAUNCH, Program
from tvm_dsm.schedule.nest import Buffer, Expr
from tvm_dsm.target import HOPPER

from .physical import Function
from .pieces import Piece
from .plan import WARP, WARPGROUP, Part, mma_strip, parts
from .tensor_cores import WarpTile
from .terms import IN_TIR
from .tiles import Share, Strip, Tile
from .warpgroups import WarpgroupTile


def lower_for_gpu(function: Function) -> Program:
    plan, sampled = function.plan, function.product.reduction is None
    everything = [] if sampled else list(reversed(list(enumerate(parts(plan, on_gpu=True)))))
    firsts: list[Expr] = [0]
    for number, part in everything:
        firsts.append(function.host.let("clusters", firsts[-1] + _clusters(function, part, number)))
    if sampled:
        pieces = ceil_div_expr(function.number("tiles"), plan.threads // (plan.lanes * plan.sharers))
        firsts.append(pieces * function.product.batches)
    cta = Cta({"all": tirx.max(firsts[-1], 1)}, {"part": plan.cluster}, plan.threads)
    if function.architecture == HOPPER:
        cta.release_next_launch()
    if sampled:
        _run_pieces(function, cta)
    joiner = _Joiner(function, cta)
    for (number, part), first, last in zip(everything, firsts, firsts[1:], strict=False):
        with cta.when(all_of(cta.in_grid["all"] >= first, cta.in_grid["all"] < last)):
            _run_part(function, cta, joiner, part, number, cta.in_grid["all"] - first)
    _wait(function, cta)  # also for a CTA with no work: our end must imply the end of the launch before
    function.host.add(cta.finish(1))
    return function.program(DEPENDENT_LAUNCH if function.architecture == HOPPER else {})


def ceil_div_expr(a: Expr, b: int) -> Expr:
    return tirx.truncdiv(a + (b - 1), b)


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


def _strips(function: Function, part: Part) -> int:
    return ceil_div(function.product.width, _strip_width(part)) * function.product.batches


def _tiles_per_cluster(part: Part) -> int:
    return part.plan.threads * part.plan.cluster // (part.plan.lanes * part.plan.sharers)


def _clusters(function: Function, part: Part, number: int) -> Expr:
    return ceil_div_expr(function.number(f"{number}.tiles"), _tiles_per_cluster(part)) * _strips(function, part)


def _run_part(function: Function, cta: Cta, joiner: "_Joiner", part: Part, number: int, cluster: Expr) -> None:
    """A CTA has neighbouring tiles and one strip, so that the rows that they share stay in L1."""
    plan, strips, tiles = part.plan, _strips(function, part), function.number(f"{number}.tiles")
    across = ceil_div(function.product.width, _strip_width(part))
    thread, group = cta.rank * plan.threads + cta.thread, plan.lanes * plan.sharers
    if plan.strips_outside:
        strip, place = _divided(cta, cluster, ceil_div_expr(tiles, _tiles_per_cluster(part)))
    else:
        place, strip = _divided(cta, cluster, strips)
    tile = cta.let("tile", place * _tiles_per_cluster(part) + thread // group)
    first, batch = tirx.truncmod(strip, across) * _strip_width(part), tirx.truncdiv(strip, across)
    # A thread beyond the last tile repeats that one, since it must still meet the others at their barriers.
    mine = cta.let("mine", tirx.min(tile, tiles - 1))
    if plan.tensor_cores:
        kind = WarpgroupTile if plan.lanes == WARPGROUP else WarpTile
        work: Tile = kind(function, cta, part, number, mine, first, batch)
    else:
        columns = Strip(
            first + thread % plan.lanes * plan.vector, plan.lanes * plan.vector, plan.repeat, plan.vector, batch
        )
        work = Tile(function, cta, part, number, mine, columns)
    share = Share(thread % group // plan.lanes, plan.sharers)
    work.prefetch(share)
    _start_on_operands(function, cta)
    work.reduce(share)
    joiner.join(work)
    with cta.when(all_of(tile < tiles, equal(share.me, 0))):
        work.finish(functools.partial(_store_vector, function, cta))


def _divided(cta: Cta, number: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    return cta.let("quotient", tirx.truncdiv(number, divisor)), cta.let("remainder", tirx.truncmod(number, divisor))


def _store_vector(function: Function, cta: Cta, vector: Buffer, offset: Expr) -> None:
    with cta.loop_of(tirx.ForKind.VECTORIZED, "v", int(vector.shape[0])) as v:
        cta.store(function.arrays[function.product.output.name], offset + cast("int64", v), vector[v])


def _run_pieces(function: Function, cta: Cta) -> None:
    """Every group takes the same number of steps, so that a warp stays together for its shuffles."""
    plan, batches, tiles = function.plan, function.product.batches, function.number("tiles")
    group, lane = plan.lanes * plan.sharers, cta.thread % plan.lanes
    number = cta.let(
        "piece", tirx.truncdiv(cta.in_grid["all"], batches) * (plan.threads // group) + cta.thread // group
    )
    with cta.when(tiles > 0):
        piece = Piece(function, cta, tirx.min(number, tiles - 1), tirx.truncmod(cta.in_grid["all"], batches), lane)
        end = cta.let("end", tirx.Select(number < tiles, piece.end, piece.start))
        steps = cta.registers("steps", 1, "int32")
        cta.store(steps, 0, ceil_div_expr(end - piece.start, plan.sharers * plan.unroll))
        _across_warp(cta, steps, "max", group, WARP)
        _start_on_operands(function, cta)
        piece.hold_row()
        with cta.loop_of(tirx.ForKind.SERIAL, "step", cta.let("count", steps[0])) as step:
            first = piece.start + (step * plan.sharers + cta.thread % group // plan.lanes) * plan.unroll
            positions = [cta.let("p", tirx.min(first + n, piece.end - 1)) for n in range(plan.unroll)]
            stores = [all_of(first + n < end, equal(lane, n % plan.lanes)) for n in range(plan.unroll)]
            piece.entries(positions, stores, lambda totals: _across_warp(cta, totals, "sum", 1, plan.lanes))


def _across_warp(cta: Cta, values: Buffer, op: str, distance: int, end: int) -> None:
    """Combines the lanes whose numbers differ by `distance`, twice that, and so on below `end`."""
    while distance < end:
        with cta.loop("i", int(values.shape[0]), unroll=True) as i:
            cta.store(values, i, IN_TIR[op](values[i], cta.from_lane_across(values[i], distance)))
        distance *= 2


class _Joiner:
    """Brings a tile's sums to its first sharer, in a fixed order: by shuffles, shared memory, and then DSM."""

    def __init__(self, function: Function, cta: Cta) -> None:
        self._cta = cta
        self._size = 8 if function.product.sum_dtype == "float64" else 4

    def join(self, work: Tile) -> None:
        cta, plan, op = self._cta, work.plan, work.reduction.op
        group = plan.lanes * plan.sharers
        _across_warp(cta, work.sums, op, plan.lanes, min(group, WARP))
        unit = max(plan.lanes, WARP)
        if group <= unit:
            return
        units, holds = min(group, plan.threads) // unit, cta.thread % unit < plan.lanes
        per_unit = work.count * plan.lanes * self._size
        cta.shared_bytes = max(cta.shared_bytes, plan.threads // unit * per_unit)  # a CTA runs only one part
        mine = cta.shared + cta.thread // unit * per_unit + cta.thread % unit * self._size * self._vector(work)
        leads = all_of(holds, equal(cta.thread // unit % units, 0))
        if units > 1:
            self._free_memory(work)
            with cta.when(all_of(holds, tirx.Not(leads))):
                self._put(work, mine)
            cta.do(T.cuda.cta_sync())
            with cta.when(leads), cta.loop("unit", units, start=1) as other:
                self._add(work, "shared", u32(mine + other * per_unit))
        if group > plan.threads:
            with cta.when(all_of(leads, cta.rank > 0)):
                self._put(work, mine)
            cta.do(T.cuda.cluster_sync())
            with cta.when(all_of(leads, equal(cta.rank, 0))), cta.loop("peer", plan.cluster, start=1) as peer:
                self._add(work, "shared::cluster", cta.at_peer(mine, peer))
            cta.do(T.cuda.cluster_sync())  # the first CTA may still be reading ours

    def _free_memory(self, work: Tile) -> None:
        """The sums go where other warpgroups may still have gathered rows."""
        if work.plan.lanes == WARPGROUP:
            self._cta.do(T.cuda.cta_sync())

    def _vector(self, work: Tile) -> int:
        return math.gcd(work.count, 16 // self._size)

    def _pieces(self, work: Tile, address: Expr) -> Iterator[tuple[str, list[Expr], Expr]]:
        """Iterating over it emits a loop over the sums' vectors: their PTX type, their indices and their address."""
        vector = self._vector(work)
        with self._cta.loop("i", work.count // vector, unroll=True) as i:
            kind = f"v{vector}." * (vector > 1) + f"f{8 * self._size}"
            offset = i * vector * work.plan.lanes * self._size
            yield kind, [i * vector + v for v in range(vector)], u32(address) + u32(offset)

    def _put(self, work: Tile, address: Expr) -> None:
        for kind, indices, where in self._pieces(work, address):
            self._cta.ptx(f"st.shared.{kind}", where, *(work.sums[i] for i in indices))

    def _add(self, work: Tile, space: str, address: Expr) -> None:
        cta, other = self._cta, self._cta.registers("other", self._vector(work), work.product.sum_dtype)
        for kind, indices, where in self._pieces(work, address):
            cta.ptx(f"ld.{space}.{kind}", *(other[v] for v in range(len(indices))), where)
            for v, i in enumerate(indices):
                cta.store(work.sums, i, IN_TIR[work.reduction.op](work.sums[i], other[v]))
