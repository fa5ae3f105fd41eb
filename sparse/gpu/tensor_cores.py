"""A tile whose blocks a warp multiplies with mma.sync, straight from global memory."""

from collections.abc import Iterator, Sequence

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import u32
from tvm_dsm.codegen.sm90.mainloop import HALVES_OF, PTX_TYPES
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr

from ..codegen.function import Function
from ..codegen.row_tiles import RowTile, Share, Strip
from ..formats.blocks import add_block_column, bitmap_of, in_bitmap
from ..formats.plan import Part, mma_operand
from ..notation.operations import literal

_TF32_BITS = 0xFFFFE000


class FragmentTile(RowTile):
    """Blocks of one column, packed in groups as the fragments of a tensor core's left operand."""

    def __init__(
        self, function: Function, cta: Cta, part: Part, number: int, tile: Expr, first: Expr, strip: Strip
    ) -> None:
        self.cta, self.first, self.group = cta, first, 2 * part.plan.vector
        super().__init__(function, cta, part, number, tile, strip)

    def walk(self, share: Share, *, exact: bool) -> None:
        """The same groups of blocks as the fast walk, an entry at a time."""
        for first in self.groups(share):
            with self.cta.loop_of(tirx.ForKind.SERIAL, "column", cast("int32", self.group), first) as column:
                add_block_column(self, column, self.at("col0", column), exact)

    def groups(self, share: Share) -> Iterator[Expr]:
        for group, _ in self.steps(self.start // self.group, self.end // self.group, share):
            yield group * self.group

    def load_blocks(self, words: Buffer, quad: int, lane: Expr) -> None:
        """A lane's four words of a fragment. The lanes are counted through all fragments."""
        if not self.plan.bitmaps:
            return load_words(self.cta, words, quad, self.stored("values", lane * self.plan.vector))
        (first, bits), halves = bitmap_of(self, lane), self.cta.registers("halves", 8, "uint32")
        for i in range(8):
            self.cta.store(halves, i, 0)
            with self.cta.when((bits & 1 << i) > 0):
                self.cta.ptx(
                    "ld.global.nc.u16", halves[i], T.address_of(self.stored("values", in_bitmap(first, bits, i)))
                )
        for i in range(4):
            self.cta.store(words, 4 * quad + i, halves[2 * i] | halves[2 * i + 1] << u32(16))

    def dense_vector(self, row: Expr, col: Expr) -> Expr:
        """The first of 16 bytes of the dense operand. Beyond the width, it is the last such vector."""
        function, product, operand = self.function, self.product, mma_operand(self.product)
        assert operand is not None
        at = function.unflatten(self.strip.batch, product.batch_indices)
        at |= {product.col_indices[0]: row, product.lane_index: tirx.min(col, product.width - self.plan.vector)}
        return function.element(operand, at)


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
                load_words(cta, dense, i, self.dense_vector(row, self.first + cta.lane // 4 * vector))
            for f in range(fragments):
                self.load_blocks(left, f, first * (self.plan.rows // vector) + f * 32 + cta.lane)
            for q in range(vector):
                for f in range(fragments):
                    sums = [((2 * f + half) * 2 + u) * vector + q for half in (0, 1) for u in (0, 1)]
                    b = right_operand(cta, dense, q, vector)
                    multiply(cta, self.function, self.accumulator, sums, [left[4 * f + i] for i in range(4)], b)


def right_operand(cta: Cta, dense: Buffer, q: int, vector: int) -> list[Expr]:
    """Of the mma that takes element q of a lane's vectors, one from each of its terms."""
    if vector == 4:
        return [dense[q], dense[4 + q]]
    b = cta.registers("right", 2, "uint32")
    for i in range(2):
        cta.ptx("prmt.b32", b[i], dense[8 * i + q // 2], dense[8 * i + 4 + q // 2], u32(HALVES_OF[q % 2]))
    return [b[0], b[1]]


def load_words(cta: Cta, words: Buffer, quad: int, element: Expr) -> None:
    cta.ptx("ld.global.v4.b32", *(words[4 * quad + i] for i in range(4)), T.address_of(element))


def multiply(cta: Cta, function: Function, sums: Buffer, at: Sequence[int], a: list[Expr], b: list[Expr]) -> None:
    """Adds the product of two fragments to four of the sums.

    For float32 at full accuracy, each factor is split in two TF32 numbers, and the three larger products are taken.
    Tensor cores round their sums toward zero, so the running total is added outside them.
    """
    if kind := PTX_TYPES.get(function.product.dtype):
        totals = [sums[i] for i in at]
        cta.ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32", *totals, *a, *b, *totals)
        return
    instruction = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
    (a_high, a_low), (b_high, b_low) = (list(zip(*map(_split, words), strict=True)) for words in (a, b))
    products = [(a_low, b_high), (a_high, b_low), (a_high, b_high)]
    if function.plan.tensor_cores == 2:
        products = [(tuple(map(_rounded, a)), tuple(map(_rounded, b)))]
    part = cta.registers("part", 4)
    fresh = [part[i] for i in range(4)]
    for n, (left, right) in enumerate(products):
        cta.ptx(instruction, *fresh, *left, *right, *(fresh if n else [function.constant(0)] * 4))
    for i, term in zip(at, fresh, strict=True):
        cta.store(sums, i, sums[i] + term)


def _rounded(word: Expr) -> Expr:
    """Rounding carries out of the GPU's own NaN, 0x7FFFFFFF, and leaves a zero. Adding `0 * x` brings it back."""
    x, high = (tirx.reinterpret("float32", each) for each in (word, _split(word)[0]))
    return tirx.reinterpret("uint32", x * literal(0, "float32") + high)


def _split(word: Expr) -> tuple[Expr, Expr]:
    high = (word + u32(0x1000)) & u32(_TF32_BITS)  # to nearest
    low = tirx.reinterpret("float32", word) - tirx.reinterpret("float32", high)
    return high, tirx.reinterpret("uint32", low)
