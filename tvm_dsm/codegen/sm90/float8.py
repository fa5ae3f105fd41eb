"""The mainloop of 8-bit floats. Each step's products are scaled, and added to the sums in float32."""

from collections.abc import Sequence

from tvm import tirx

from ...ir.expressions import cast, dtype_of, substitute
from ...ir.loops import Buffer, Expr, uses
from ...ir.operands import Matrix
from ..elementwise import in_float32
from ..host import Host
from .launch import batch_of
from .mainloop import Accumulator, descriptor, left_in_shared, one_group, pin
from .pipeline import Pipeline
from .resources import Needs
from .roles import Consumers

_TYPES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


class ScaledProducts:
    """The ring's tiles count pairs of terms, as 32 of these lie just as 16 of twice their width do."""

    @staticmethod
    def needs(width: int) -> Needs:
        return Needs(registers=width // 2 + 8)

    def __init__(self, host: Host, x: Matrix, weights: Sequence[Matrix]) -> None:
        self._host, self._x, self._weights = host, x, weights

    def accumulate(
        self,
        consumers: Consumers,
        ring: Pipeline,
        sums: Accumulator,
        at: tuple[Expr, Expr, Expr],
        steps: tuple[Expr, int],
    ) -> None:
        """For the tile from this row, column and term. `steps` has the first of the ring's, and their number."""
        cta, (first, count), (x, w) = consumers.cta, steps, (each.tile for each in ring.operands)
        self._consumers, self._zero = consumers, cta.zero_after_wait()
        part = Accumulator.new(cta, "part", sums.groups, sums.branches)
        types = ".".join(_TYPES[dtype_of(each.buffer)] for each in (self._x, self._weights[0]))
        instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * part.count}k32.f32.{types}"
        part.clear(cta)
        with cta.loop("k", cast("int32", count)) as k:
            left = left_in_shared(consumers, x, lambda step: ring.tile_address(0, first + step))(k)
            right, term = descriptor(cta, w, ring.tile_address(1, first + k)), at[2] + 2 * x.depth * k
            rows = self._of_rows(at[0], term)
            cols = [self._of_cols(each, sums.groups, at[1], term, True) for each in self._weights]
            ring.wait(first + k)
            pin(cta, part)
            with one_group(cta):
                for pair in range(0, x.depth, 16):
                    registers = (part.registers[i] for i in range(part.count))
                    cta.ptx(instruction, *registers, *left(pair), right(pair), cast("bool", int(pair > 0)), 1, 1)
            cta.ptx("wgmma.wait_group.sync.aligned", 0)
            pin(cta, part)
            ring.release(first + k)
            for branch, own in enumerate(cols):
                with cta.loop("i", 4 * sums.groups, unroll=True) as i:
                    slot, scale = 4 * sums.groups * branch + i, rows[i // 2 % 2] * _at_col(own, i)
                    cta.store(sums.registers, slot, sums.registers[slot] + part.registers[slot] * scale)
        for branch, each in enumerate(self._weights):
            own = self._of_cols(each, sums.groups, at[1], 0, False)
            with cta.loop("i", 4 * sums.groups, unroll=True) as i:
                slot = 4 * sums.groups * branch + i
                cta.store(sums.registers, slot, sums.registers[slot] * _at_col(own, i))

    def _of_rows(self, row: Expr, term: Expr) -> Buffer:
        scales = self._consumers.cta.registers("row_scales", 2)
        for half in range(2):
            self._consumers.cta.store(scales, half, self._scale(self._x, row + self._consumers.row + 8 * half, term))
        return scales

    def _of_cols(self, weights: Matrix, groups: int, col: Expr, term: Expr, in_steps: bool) -> Buffer:
        """A scale that is the same for all terms waits for the end, and one that a whole tile shares is one load."""
        assert weights.decoding
        cta, decoding = self._consumers.cta, weights.decoding
        is_due = uses(decoding.scale, decoding.at[2]) == in_steps
        is_shared = not is_due or decoding.sharers(decoding.scale, 1, weights.rows, [8 * groups])
        scales = cta.registers("col_scales", count := 1 if is_shared else 2 * groups)
        with cta.loop("i", count, unroll=True) as i:
            own = col if is_shared else col + i // 2 * 8 + self._consumers.col + i % 2
            cta.store(scales, i, self._scale(weights, own, term) if is_due else 1)
        return scales

    def _scale(self, matrix: Matrix, row: Expr, term: Expr) -> Expr:
        assert matrix.decoding
        at = batch_of(self._consumers.cta), tirx.min(row, matrix.live_rows - 1), tirx.min(term, matrix.cols - 1)
        scale = substitute(matrix.decoding.scale, list(zip(matrix.decoding.at, at, strict=True)))
        return in_float32(scale, lambda load: self._host.element(load, self._zero), approximate=False)


def _at_col(scales: Buffer, i: Expr) -> Expr:
    return scales[i // 4 * 2 + i % 2 if int(scales.shape[0]) > 1 else 0]
