"""A tile whose blocks a warp multiplies with mma.sync, straight from global memory."""

from collections.abc import Iterator

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.dataflow.expressions import cast
from tvm_dsm.lower.cta import Cta
from tvm_dsm.lower.emit import u32
from tvm_dsm.lower.mma import PTX_TYPES
from tvm_dsm.schedule.nest import Buffer, Expr

from .packing import fragment_slot
from .physical import Function
from .plan import Part, mma_operand
from .tiles import Share, Strip, Tile

_LOW_HALVES, _HIGH_HALVES = 0x5410, 0x7632
_TF32_BITS = 0xFFFFE000


class FragmentTile(Tile):
    """Blocks of one column, packed in groups as the fragments of a tensor core's left operand."""

    def __init__(
        self, function: Function, cta: Cta, part: Part, number: int, tile: Expr, first: Expr, strip: Strip
    ) -> None:
        self.cta, self.first, self.group = cta, first, 2 * part.plan.vector
        super().__init__(function, cta, part, number, tile, strip)

    def block_slot(self, column: Expr, r: Expr) -> Expr:
        return fragment_slot(column, self.row_in_tile(r), self.plan.rows, self.group)

    def walk(self, share: Share, *, exact: bool) -> None:
        """The same groups of blocks as the fast walk, an entry at a time."""
        for first in self.groups(share):
            with self.cta.loop_of(tirx.ForKind.SERIAL, "column", cast("int32", self.group), first) as column:
                self.add_block_column(column, self.at("col0", column), exact)

    def groups(self, share: Share) -> Iterator[Expr]:
        for group, _ in self._entries(self.start // self.group, self.end // self.group, share):
            yield group * self.group

    def dense_vector(self, row: Expr, col: Expr) -> Expr:
        """The first of 16 bytes of the dense operand. Beyond the width, it is the last such vector."""
        function, product, operand = self.function, self.product, mma_operand(self.product)
        assert operand is not None
        at = function.unflatten(self.strip.batch, product.batch_indices)
        at |= {product.col_indices[0]: row, product.lane_index: tirx.min(col, product.width - self.plan.vector)}
        return function.arrays[operand.name][function.offset(operand.indices, at)]

    def load_words(self, words: Buffer, quad: int, element: Expr) -> None:
        self.cta.ptx("ld.global.v4.b32", *(words[4 * quad + i] for i in range(4)), T.address_of(element))


class WarpTile(FragmentTile):
    """Each lane loads 16 bytes from a few of the dense operand's rows, and the q-th mma takes element q of them.

    That permutes the columns, and leaves a lane with two neighbouring vectors in every eighth row.
    """

    def __init__(
        self, function: Function, cta: Cta, part: Part, number: int, tile: Expr, first: Expr, batch: Expr
    ) -> None:
        vector = part.plan.vector
        strip = Strip(first + cta.lane % 4 * 2 * vector, vector, 2, vector, batch)
        super().__init__(function, cta, part, number, tile, first, strip)

    @property
    def held_rows(self) -> int:
        return self.plan.rows // 8

    def row_in_tile(self, r: Expr) -> Expr:
        return r * 8 + self.cta.lane // 4

    def walk_with_padding(self, share: Share) -> None:
        cta, vector, per_lane, fragments = self.cta, self.plan.vector, self.group // 4, self.plan.rows // 16
        for first in self.groups(share):
            dense, left = cta.registers("dense", 4 * per_lane, "uint32"), cta.registers("left", 4 * fragments, "uint32")
            for i in range(per_lane):
                row = self.at("col0", first + cta.lane % 4 * per_lane + i)
                self.load_words(dense, i, self.dense_vector(row, self.first + cta.lane // 4 * vector))
            for f in range(fragments):
                self.load_words(left, f, self.stored("values", first * self.plan.rows + (f * 32 + cta.lane) * vector))
            for q in range(vector):
                for f in range(fragments):
                    sums = [self.sums[((2 * f + half) * 2 + u) * vector + q] for half in (0, 1) for u in (0, 1)]
                    a = [left[4 * f + i] for i in range(4)]
                    if vector == 8:
                        self._multiply_halves(sums, a, dense, q)
                    else:
                        self._multiply_floats(sums, a, [dense[q], dense[4 + q]])

    def _multiply_halves(self, sums: list[Expr], a: list[Expr], dense: Buffer, q: int) -> None:
        b, kind = self.cta.registers("right", 2, "uint32"), PTX_TYPES[self.product.dtype]
        for i in range(2):
            pair = dense[8 * i + q // 2], dense[8 * i + 4 + q // 2]
            self.cta.ptx("prmt.b32", b[i], *pair, u32(_HIGH_HALVES if q % 2 else _LOW_HALVES))
        self.cta.ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32", *sums, *a, b[0], b[1], *sums)

    def _multiply_floats(self, sums: list[Expr], a: list[Expr], b: list[Expr]) -> None:
        """At full accuracy, each factor is split in two TF32 numbers, and the three larger products are taken.

        Tensor cores round their sums toward zero, so the running total is added outside them.
        """
        cta, instruction = self.cta, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        (a_high, a_low), (b_high, b_low) = (list(zip(*map(_split, words), strict=True)) for words in (a, b))
        products = [(a_low, b_high), (a_high, b_low)] * (self.plan.tensor_cores == 1) + [(a_high, b_high)]
        part = cta.registers("part", 4)
        fresh = [part[i] for i in range(4)]
        for n, (left, right) in enumerate(products):
            cta.ptx(instruction, *fresh, *left, *right, *(fresh if n else [self.function.constant(0)] * 4))
        for total, term in zip(sums, fresh, strict=True):
            cta.store(self.sums, total.indices[0], total + term)


def _split(word: Expr) -> tuple[Expr, Expr]:
    high = (word + u32(0x1000)) & u32(_TF32_BITS)  # to nearest
    low = tirx.reinterpret("float32", word) - tirx.reinterpret("float32", high)
    return high, tirx.reinterpret("uint32", low)
