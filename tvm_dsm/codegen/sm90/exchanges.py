"""The exchanges through distributed shared memory: reduce-scatter, all-exchange and shuffle."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from ...ir.arithmetic import ceil_div, round_up
from ...ir.expressions import cast
from ...ir.loops import Buffer, Expr
from ..cta import TILE_ALIGNMENT, Cta, Group
from ..emit import all_of, equal, u32
from .mainloop import Accumulator
from .resources import Needs
from .roles import Consumers
from .tile import Tile

SEND = "st_async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
_SEND_TILE = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
_LARGE_EXCHANGE = 32 << 10  # bytes

Weigh = Callable[[], Sequence[Sequence[Expr]]]
"""For each member of a group, the factors of its sums in a thread's two rows. It may wait for them."""


class Mailbox:
    """The signals for shared memory that peers write: one says that all has come, one that it is vacant."""

    def __init__(self, cta: Cta, group: Group, warps: int) -> None:
        self._cta, self._group = cta, group
        self._arrived = cta.barriers(1)
        self._empty = cta.barriers(1, group.size * warps)

    def signal_at(self, member: Expr) -> Expr:
        return self._cta.at_peer(self._arrived.address(), self._group.rank(member))

    def receive(self, use: Expr, nbytes: Expr) -> None:
        with self._cta.when(equal(self._cta.thread, 0)):
            self._arrived.expect(0, nbytes)
        self._arrived.wait(0, use, for_peers=True)

    def release(self) -> None:
        """This warp is done with the memory. Every peer must later wait for this, or it may have exited."""
        self._empty.arrive_at_each(0, self._group)

    def acquire(self, use: Expr) -> None:
        self._empty.wait(0, use)


class Inbox:
    """Quads of float32 from each member of a group: in each slot, one for each of its `holders`."""

    def __init__(self, cta: Cta, group: Group, holders: int, slots: int, memory: Expr | None = None) -> None:
        self.cta, self.group, self.mailbox = cta, group, Mailbox(cta, group, ceil_div(holders, 32))
        self.slot_bytes = 16 * holders
        self._slots = slots
        self._memory = cta.allocate(group.size * slots * self.slot_bytes) if memory is None else memory

    def address(self, sender: Expr, slot: Expr, holder: Expr | None = None) -> Expr:
        first = self._memory + (sender * self._slots + slot) * self.slot_bytes
        return first + 16 * (self.cta.thread if holder is None else holder)

    def send(self, member: Expr, quads: list[tuple[Expr, list[Expr]]], holder: Expr | None = None) -> None:
        cta, mine = self.cta, self.address(self.group.index, 0, holder)
        with cta.when(self.group.includes_me_as(member)):
            for slot, quad in quads:
                cta.ptx("st.shared.v4.f32", u32(mine + slot * self.slot_bytes), *quad)
        if self.group.size > 1:
            with cta.otherwise():
                remote, signal = cta.at_peer(mine, self.group.rank(member)), self.mailbox.signal_at(member)
                for slot, quad in quads:
                    cta.ptx(SEND, remote + u32(slot * self.slot_bytes), *quad, signal)

    def broadcast(self, quads: list[tuple[Expr, list[Expr]]]) -> None:
        with self.cta.loop("turn", self.group.size) as turn:
            self.send((self.group.index + turn + 1) % self.group.size, quads)

    def receive(self, use: Expr) -> None:
        """Waits until the other members have filled all their slots."""
        self.mailbox.receive(use, (self.group.size - 1) * self._slots * self.slot_bytes)

    def read(self, senders: range, slot: Expr) -> Buffer:
        """The quad that the same thread of each sent."""
        parts = self.cta.registers("parts", 4 * len(senders))
        for n, sender in enumerate(senders):
            self.cta.ptx("ld.shared.v4.f32", *(parts[4 * n + i] for i in range(4)), u32(self.address(sender, slot)))
        return parts

    def add_up(
        self, into: Buffer, first: Expr, senders: range, slot: Expr, factors: Sequence[Sequence[Expr]] = ()
    ) -> None:
        """Always in the senders' order, so that every run gives the same bits."""
        parts = self.read(senders, slot)
        for i in range(4):
            terms = [
                parts[4 * n + i] * factors[n][i // 2] if factors else parts[4 * n + i] for n in range(len(senders))
            ]
            self.cta.store(into, first + i, sum(terms[1:], terms[0]))

    def release(self) -> None:
        # A signal is ordered only within its own CTA, so a peer's next quads could overtake our loads.
        self.cta.ptx("fence.acq_rel.cluster")
        self.mailbox.release()


class ReduceScatter:
    """Each CTA of a group ends with the total of one run of column groups."""

    @staticmethod
    def share_bytes(rows: int, cols: int, branches: int, members: int, head: int = 1) -> int:
        """The float32 columns that one CTA ends with: whole groups of 8, and whole heads."""
        return 4 * rows * round_up(ceil_div(cols, members), math.lcm(8, head)) * branches

    @staticmethod
    def needs(rows: int, cols: int, branches: int, members: int, uses: int, sums: int, head: int) -> Needs:
        """For `uses` tiles of each CTA, and `sums` totals in the whole launch."""
        if members == 1:
            return Needs()
        inbox = round_up(members * ReduceScatter.share_bytes(rows, cols, branches, members, head), TILE_ALIGNMENT)
        sent, dsm = uses * 4 * rows * cols * branches * (members - 1) // members, 4 * sums * (members - 1)
        return Needs(shared=inbox, exchanges=uses, sent=sent, dsm=dsm, landed=dsm)

    def __init__(
        self,
        consumers: Consumers,
        group: Group,
        groups: int,
        branches: int,
        uses: int,
        ring: Expr | None,
        head: int = 1,
    ) -> None:
        """With `ring`, the inbox takes over that ring's memory once every member has drained its own."""
        self.share = round_up(ceil_div(groups, group.size), ceil_div(head, 8))
        self.first_group = group.index * self.share
        self._inbox = Inbox(consumers.cta, group, consumers.holders, branches * self.share, ring)
        self._uses, self._handovers = uses, int(ring is not None)

    def __call__(self, sums: Accumulator, use: Expr, weigh: Weigh | None = None) -> Accumulator:
        inbox, share = self._inbox, self.share
        cta, group, mailbox = inbox.cta, inbox.group, inbox.mailbox
        with cta.when(all_of(bool(self._handovers), equal(use, 0))):
            mailbox.release()
        with cta.when(use + self._handovers > 0):
            mailbox.acquire(use + self._handovers - 1)
        # With much to send, each CTA starts at its successor, so that they do not all queue at one SM.
        rotates = sums.count // 4 * inbox.slot_bytes >= _LARGE_EXCHANGE
        for is_due in (lambda m: group.index < m, lambda m: group.index >= m) if rotates else (lambda m: True,):
            for member in range(ceil_div(sums.groups, share)):
                owned = range(min(share, sums.groups - member * share))
                quads = [(b * share + g, sums.quad(member * share + g, b)) for b in range(sums.branches) for g in owned]
                with cta.when(is_due(member)):
                    inbox.send(member, quads)
        factors, mine = weigh() if weigh else (), tirx.max(0, tirx.min(share, sums.groups - self.first_group))
        mailbox.receive(use, (group.size - 1) * sums.branches * inbox.slot_bytes * mine)
        totals = Accumulator.new(cta, "totals", share, sums.branches)
        with cta.loop("slot", share * sums.branches, unroll=True) as slot:
            inbox.add_up(totals.registers, 4 * slot, range(group.size), slot, factors)
        with cta.when(use + 1 < self._uses):
            inbox.release()
        return totals


class AllExchange:
    """Every CTA of a group ends with the whole sums.

    With two `halves`, the first half of the group brings the gate's sums and the second the up's.
    """

    @staticmethod
    def needs(tile: int, members: int, uses: int, sums: int) -> Needs:
        """Each CTA brings `uses` tiles of so many sums, and the whole launch `sums`."""
        if members == 1:
            return Needs()
        sent, dsm = uses * 4 * tile * (members - 1), 4 * sums * (members - 1)
        return Needs(shared=4 * tile * members, exchanges=uses, sent=sent, dsm=dsm, landed=dsm)

    def __init__(self, consumers: Consumers, group: Group, slots: int, halves: int, uses: int) -> None:
        self._inbox = Inbox(consumers.cta, group, consumers.holders, slots)
        self._halves, self._uses = halves, uses

    def __call__(self, sums: Accumulator, use: Expr) -> Accumulator:
        inbox, slots = self._inbox, sums.count // 4
        cta, group, mailbox = inbox.cta, inbox.group, inbox.mailbox
        with cta.when(use > 0):
            mailbox.acquire(use - 1)
        inbox.broadcast([(slot, sums.quad(slot)) for slot in range(slots)])
        inbox.receive(use)
        totals = Accumulator.new(cta, "totals", sums.groups, sums.branches * self._halves)
        senders = group.size // self._halves
        for half in range(self._halves):
            with cta.loop("slot", slots, unroll=True) as slot:
                inbox.add_up(
                    totals.registers, 4 * (half * slots + slot), range(half * senders, (half + 1) * senders), slot
                )
        with cta.when(use + 1 < self._uses):
            inbox.release()
        return totals


class HeldTiles:
    """Tiles of the hidden layer in shared memory: `strip` from each CTA of a group, which shuffles them."""

    @staticmethod
    def needs(tile: Tile, members: int, strip: int, uses: int, elements: int) -> Needs:
        """Each CTA makes `uses` strips, and the whole launch so many `elements`."""
        sent, dsm = uses * strip * tile.loaded_bytes * (members - 1), 2 * elements * (members - 1)
        exchanges = uses * (members > 1)
        return Needs(members * strip * tile.bytes, exchanges=exchanges, sent=sent, dsm=dsm, landed=dsm + 2 * elements)

    def __init__(self, consumers: Consumers, group: Group, tile: Tile, strip: int) -> None:
        self._consumers, self._cta, self._group, self.tile, self._strip = consumers, consumers.cta, group, tile, strip
        self._memory = self._cta.allocate(group.size * strip * tile.bytes)
        self._mailbox = Mailbox(self._cta, group, consumers.holders // 32) if group.size > 1 else None

    def address(self, index: Expr) -> Expr:
        return self._memory + index * self.tile.bytes

    def write(self, index: Expr, words: Buffer) -> None:
        cta, consumers = self._cta, self._consumers
        mine = self.address(self._group.index * self._strip + index)
        with cta.loop("word", self.tile.depth // 4, unroll=True) as word:
            offset = self.tile.swizzled(consumers.row + word % 2 * 8, word // 2 * 8 + consumers.col)
            cta.ptx("st.shared.b32", u32(mine + offset), words[word])

    def share(self, use: Expr) -> None:
        """After this, wgmma may read every tile. Each CTA serves its successors in the ring first."""
        cta, group, nbytes = self._cta, self._group, self._strip * self.tile.bytes
        cta.ptx("fence.proxy.async.shared::cta")
        self._consumers.sync()
        if self._mailbox is None:
            return
        mine = self.address(group.index * self._strip)
        with cta.when(equal(cta.thread, 0)), cta.loop("turn", group.size, start=1) as turn:
            member = (group.index + turn) % group.size
            remote, signal = cta.at_peer(mine, group.rank(member)), self._mailbox.signal_at(member)
            cta.ptx(_SEND_TILE, remote, u32(mine), u32(nbytes), signal)
        self._mailbox.receive(use, cast("int32", (group.size - 1) * nbytes))

    def release(self) -> None:
        """This warp's last wgmma on the tiles is done."""
        if self._mailbox:
            self._mailbox.release()

    def acquire(self, use: Expr) -> None:
        """Also due before exit: until every peer has the tiles, a copy may still be reading ours."""
        if self._mailbox:
            self._mailbox.acquire(use)
        else:
            self._consumers.sync()
