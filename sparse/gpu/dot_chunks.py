"""A chunk of entries whose 16-bit dot products are on tensor cores, which spares converting the gathered values."""

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import equal
from tvm_dsm.ir.loops import Expr

from ..codegen.chunks import Chunk
from ..codegen.function import Function
from ..formats.plan import dot_operands
from .tensor_cores import load_words, multiply


class DotChunk(Chunk):
    """The 16 bytes that a lane gathers are its left fragment as they are: two words in its quad's row, two 8 below.

    A warp has one chunk. For the q-th quad of an entry's lanes, columns 2q and 2q + 1 of the right fragment hold the
    matching words of the chunk's row. So lane q of that quad gets both of its sums, and the others are thrown away.
    """

    def __init__(self, function: Function, cta: Cta, chunk: Expr, batch: Expr, lane: Expr) -> None:
        super().__init__(function, cta, chunk, batch, lane)
        operands = dot_operands(function.product)
        assert operands is not None
        self._cta, (self._of_row, self._of_col) = cta, operands
        self._right = cta.registers("right", 2 * self._steps, "uint32")

    def hold_row(self) -> None:
        cta, at, column = self._cta, self._place(None), self._cta.lane // 4
        matching = (column // 2 * 4 + cta.lane % 4) % self._plan.lanes
        for step in range(self._steps):
            first = step * self._stride + matching * self._vector + column % 2 * 2
            for i in range(2):
                word = self._function.element(self._of_row, {**at, self._product.lane_index: first + 4 * i})
                cta.ptx("ld.global.b32", self._right[2 * step + i], T.address_of(word))

    def inner_sums(self, positions: list[Expr]) -> list[Expr]:
        cta, found = self._cta, []
        gathered = [cta.registers("gathered", 4 * self._steps, "uint32") for _ in positions]
        for words, at in zip(gathered, [self._place(p) for p in positions], strict=True):
            for step in range(self._steps):
                load_words(cta, words, step, self._function.element(self._of_col, self._along(at, step)))
        for words in gathered:
            sums = cta.registers("sums", 4)
            for i in range(4):
                cta.store(sums, i, 0)
            for step in range(self._steps):
                left, right = [words[4 * step + i] for i in range(4)], [self._right[2 * step + i] for i in range(2)]
                multiply(cta, self._function, sums, range(4), left, right)
            is_matched = equal(cta.lane % 4, self._lane // 4)
            found.append(cta.let("total", tirx.Select(is_matched, sums[0] + sums[3], self._function.constant(0))))
        return found
