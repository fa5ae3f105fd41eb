"""Flags in global memory by which the CTAs of one launch tell each other that a tile is stored."""

from tvm import tirx
from tvm.script import tirx as T

from ...ir.arithmetic import ceil_div
from ...ir.loops import Expr
from ..cta import Cta
from ..emit import equal, u32
from ..host import Host

_WARP = 32


class TileSignals:
    """One whole warp of each CTA takes part. The scratch holds a count, a handshake for each CTA, and the flags."""

    def __init__(self, host: Host, ctas: int, flags: int) -> None:
        self._ctas, self._flags = ctas, flags
        self._cells = host.scratch("tile signals", 1 + ctas + flags, "uint32")

    def open(self, cta: Cta, number: Expr) -> None:
        """Returns once CTA 0 has cleared the flags.

        Scratch may hold anything, so no value that a CTA finds there proves that. Each clears its own handshake, and
        CTA 0 keeps setting them all until every CTA has seen its own change.
        """
        with cta.when(equal(number, 0)):
            self._set(cta, 0, 1, 0)
            self._set(cta, 1 + self._ctas, self._flags, 0)
            answered = cta.registers("answered", 1, "uint32")
            cta.store(answered, 0, 0)
            cta.ptx("fence.acq_rel.gpu")
            cta.sync_warp()
            cta.ptx("fence.acq_rel.gpu")
            with cta.while_(answered[0] < u32(self._ctas - 1)):
                self._set(cta, 1, self._ctas, 1)
                cta.ptx("ld.relaxed.gpu.global.u32", answered[0], self._address(0))
        with cta.otherwise(), cta.when(equal(cta.lane, 0)):
            cta.ptx("st.relaxed.gpu.global.u32", self._address(1 + number), u32(0))
            self._spin(cta, 1 + number)
            cta.ptx("red.relaxed.gpu.global.add.u32", self._address(0), u32(1))
        cta.sync_warp()

    def notify(self, cta: Cta, flag: Expr) -> None:
        with cta.when(equal(cta.lane, 0)):
            cta.ptx("st.release.gpu.global.u32", self._address(1 + self._ctas + flag), u32(1))

    def wait(self, cta: Cta, first: Expr, last: Expr, most: int) -> None:
        """For the flags from `first` to `last`, of which there are up to `most`."""
        with cta.loop("i", ceil_div(most, _WARP)) as i:
            self._spin(cta, 1 + self._ctas + tirx.min(first + i * _WARP + cta.lane, last))

    def _set(self, cta: Cta, first: int, count: int, value: int) -> None:
        with cta.loop("i", ceil_div(count, _WARP)) as i, cta.when(i * _WARP + cta.lane < count):
            cta.ptx("st.relaxed.gpu.global.u32", self._address(first + i * _WARP + cta.lane), u32(value))

    def _spin(self, cta: Cta, cell: Expr) -> None:
        seen = cta.registers("seen", 1, "uint32")
        cta.store(seen, 0, 0)
        with cta.while_(tirx.EQ(seen[0], u32(0))):
            cta.ptx("ld.acquire.gpu.global.u32", seen[0], self._address(cell))

    def _address(self, cell: Expr) -> Expr:
        return T.address_of(self._cells[cell])
