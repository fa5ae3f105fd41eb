"""Adds up the sums of a tile's sharers, in a fixed order: by shuffles, shared memory, and then DSM."""

import math
import operator
from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import all_of, equal, u32
from tvm_dsm.codegen.sm90.exchanges import SEND
from tvm_dsm.ir.arithmetic import round_up
from tvm_dsm.ir.expressions import dtype_of
from tvm_dsm.ir.loops import Buffer, Expr

from ..codegen.row_tiles import RowTile, Share
from ..formats.plan import WARP, WARPGROUP, SparsePlan, inbox_bytes
from ..notation.operations import ON_GPU
from ..notation.product import SparseProduct

_WARPS = WARPGROUP // WARP


def across_warp(cta: Cta, values: Buffer, combine: Callable[[Expr, Expr], Expr], distance: int, end: int) -> None:
    """Combines the lanes whose numbers differ by `distance`, twice that, and so on below `end`."""
    while distance < end:
        with cta.loop("i", int(values.shape[0]), unroll=True) as i:
            cta.store(values, i, combine(values[i], cta.from_lane_across(values[i], distance)))
        distance *= 2


def scattered_across(cta: Cta, parts: list[Expr], lanes: int) -> Buffer:
    """Adds up each part over a group of lanes. Lane n ends with total n % `spread`, and each `spread`-th after it.

    `spread` is the greatest common divisor of the two counts. Until then, each shuffle serves two parts.
    """
    distance = 1
    while distance < lanes and len(parts) % 2 == 0:
        is_lower, pairs = equal(cta.lane // distance % 2, 0), zip(parts[::2], parts[1::2], strict=True)
        parts = [
            cta.let("part", tirx.Select(is_lower, a, b) + cta.from_lane_across(tirx.Select(is_lower, b, a), distance))
            for a, b in pairs
        ]
        distance *= 2
    totals = cta.registers("totals", len(parts), dtype_of(parts[0]))
    for i, part in enumerate(parts):
        cta.store(totals, i, part)
    across_warp(cta, totals, operator.add, distance, lanes)
    return totals


class SharerReduction:
    def __init__(self, cta: Cta, plan: SparsePlan, product: SparseProduct, reserved: int = 0) -> None:
        """Make it before the tile takes shared memory, and before the wait. The first bytes may be `reserved`."""
        self._cta, self._size = cta, 8 if product.sum_dtype == "float64" else 4
        self._base = round_up(reserved, 16)
        if inbox_bytes(plan):
            self._arrived, self._inbox = cta.barriers(1), cta.allocate(inbox_bytes(plan))
            self._base = cta.shared_bytes
            cta.start()

    def combine(self, work: RowTile, share: Share) -> Expr | bool:
        """Returns whether this thread ends with whole sums."""
        cta, plan = self._cta, work.plan
        group, unit = plan.lanes * plan.sharers, max(plan.lanes, WARP)
        if not work.more_state:
            across_warp(cta, work.accumulator, ON_GPU[work.reduction.op], plan.lanes, min(group, WARP))
        for distance in (n for n in (1, 2, 4, 8, 16) if work.more_state and plan.lanes <= n < group):
            other = cta.registers("other", work.count, work.product.sum_dtype)
            with cta.loop("i", work.count, unroll=True) as i:
                cta.store(other, i, cta.from_lane_across(work.accumulator[i], distance))
            work.merge(other)
        if group <= unit:
            return equal(share.me, 0)
        units, holds = min(group, plan.threads) // unit, cta.thread % unit < plan.lanes
        per_unit, vector_bytes = work.count * plan.lanes * self._size, self._size * self._vector(work)
        # A CTA runs only one part, so the parts share this memory.
        cta.shared_bytes = max(cta.shared_bytes, self._base + plan.threads // unit * per_unit)
        mine = cta.shared + self._base + cta.thread // unit * per_unit + cta.thread % unit * vector_bytes
        leads = all_of(holds, equal(cta.thread // unit % units, 0))
        if units > 1:
            if plan.lanes == WARPGROUP:  # another may still have gathered rows there
                cta.do(T.cuda.cta_sync())
            with cta.when(all_of(holds, tirx.Not(leads))):
                self._put(work, mine)
            cta.do(T.cuda.cta_sync())
            with cta.when(leads), cta.loop("unit", units, start=1) as other:
                self._add(work, "shared", mine + other * per_unit, plan.lanes)
        if inbox_bytes(plan):
            return self._scatter(work, leads)
        if group > plan.threads:
            with cta.when(all_of(leads, cta.rank > 0)):
                self._put(work, mine)
            cta.do(T.cuda.cluster_sync())
            with cta.when(all_of(leads, equal(cta.rank, 0))), cta.loop("peer", plan.cluster, start=1) as peer:
                self._add(work, "shared::cluster", cta.at_peer(mine, peer), plan.lanes)
            cta.do(T.cuda.cluster_sync())  # the first CTA may still be reading ours
        return equal(share.me, 0)

    def _scatter(self, work: RowTile, leads: Expr) -> Expr | bool:
        """A warpgroup's tile is too large for one CTA to take in, so each warp's rows go to another."""
        cta, cluster = self._cta, work.plan.cluster
        warp, per_warp, owned = cta.thread // WARP, work.count * WARP * self._size, max(1, _WARPS // cluster)
        slot, owns = self._inbox + warp // cluster * per_warp + cta.lane * 16, equal(warp % cluster, cta.rank)
        with cta.when(all_of(leads, tirx.Not(owns))):
            barrier = cta.at_peer(self._arrived.address(), warp % cluster)
            theirs = cta.at_peer(slot + cta.rank * owned * per_warp, warp % cluster)
            for _, indices, where in self._vectors(work, theirs, WARP):
                cta.ptx(SEND, where, *(work.accumulator[i] for i in indices), barrier)
        with cta.when(all_of(leads, owns)):
            with cta.when(equal(cta.thread, cta.rank * WARP)):
                self._arrived.expect(0, (cluster - 1) * owned * per_warp)
            self._arrived.wait(0, 0, for_peers=True)
            with cta.loop("peer", cluster, start=1, unroll=True) as peer:
                self._add(work, "shared", slot + (cta.rank + peer) % cluster * owned * per_warp, WARP)
        return all_of(leads, owns)

    def _vector(self, work: RowTile) -> int:
        return math.gcd(work.count, 16 // self._size)

    def _vectors(self, work: RowTile, address: Expr, lanes: int) -> Iterator[tuple[str, list[Expr], Expr]]:
        """Iterating over it emits a loop over the sums' vectors: their PTX type, their indices and their address."""
        vector = self._vector(work)
        with self._cta.loop("i", work.count // vector, unroll=True) as i:
            kind = f"v{vector}." * (vector > 1) + f"f{8 * self._size}"
            offset = i * vector * lanes * self._size
            yield kind, [i * vector + v for v in range(vector)], u32(address) + u32(offset)

    def _put(self, work: RowTile, address: Expr) -> None:
        for kind, indices, where in self._vectors(work, address, work.plan.lanes):
            self._cta.ptx(f"st.shared.{kind}", where, *(work.accumulator[i] for i in indices))

    def _add(self, work: RowTile, space: str, address: Expr, lanes: int) -> None:
        cta = self._cta
        other = cta.registers("other", work.count if work.more_state else self._vector(work), work.product.sum_dtype)
        if work.more_state:
            for kind, indices, where in self._vectors(work, address, lanes):
                cta.ptx(f"ld.{space}.{kind}", *(other[i] for i in indices), where)
            work.merge(other)
            return
        for kind, indices, where in self._vectors(work, address, lanes):
            cta.ptx(f"ld.{space}.{kind}", *(other[v] for v in range(len(indices))), where)
            for v, i in enumerate(indices):
                cta.store(work.accumulator, i, ON_GPU[work.reduction.op](work.accumulator[i], other[v]))
