"""The mainloop of quantised weights. Their codes pass through the ring, and are decoded into wgmma's register operand.

Each thread fetches just the codes of its own fragment, so neither the weights nor the input need another order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from ...errors import ScheduleError
from ...ir.arithmetic import ceil_div
from ...ir.expressions import bytes_of, cast, dtype_of, substitute, with_loads
from ...ir.loops import Buffer, Expr, find, uses
from ...ir.operands import Matrix, Weights, first_rows
from ..emit import all_of, u32
from ..host import Host
from .decoders import decoder_of
from .launch import batch_of
from .mainloop import Accumulator, descriptor, one_group, pin, wgmma
from .pipeline import Pipeline
from .resources import MMA_ROWS, Needs
from .roles import Consumers
from .tile import Tile

_CHUNK = 32  # terms, which are decoded while the products of the last ones run


def code_tile(cols: int, depth: int, branches: int, bits: int, packed: tuple[int, int], along_terms: bool) -> Tile:
    if along_terms:
        return Tile(cols, depth * bits // 16, branches)
    return Tile(depth // packed[1], cols * bits * packed[1] // 16, branches)


@dataclass(frozen=True, eq=False)
class Block:
    """Up to 64 columns of one branch, which are the rows of a wgmma."""

    sums: Accumulator
    branch: int
    first: int


class DecodedProducts:
    @staticmethod
    def needs(rows: int, cols: int, branches: int) -> Needs:
        """Beside the registers of the tile's sums."""
        blocks, rest = divmod(branches * ceil_div(cols, MMA_ROWS), groups := ceil_div(rows, MMA_ROWS))
        if rest:
            raise ScheduleError(
                f"{groups} warpgroups decode a tile of {rows} rows, and each needs as many blocks of 64 columns."
            )
        return Needs(registers=max(0, blocks * (rows // 2 + 28) - branches * cols // 2))

    def __init__(self, host: Host, weights: Sequence[Weights], cols: int, overhangs: bool) -> None:
        """`overhangs` says that the CTAs' steps go beyond the last term."""
        self.host, self._weights, self.cols, self.overhangs = host, weights, cols, overhangs

    def accumulate(
        self,
        consumers: Consumers,
        ring: Pipeline,
        blocks: Sequence[Block],
        col: Expr,
        first_term: Expr,
        steps: tuple[Expr, int],
    ) -> None:
        """For the tile from this column and term. `steps` has the first of the ring's, and their number."""
        starts = first_rows(self._weights[0])
        for i, (start, end) in enumerate(zip(starts, [*starts[1:], 0], strict=True)):
            with consumers.cta.when(all_of(not start or col >= start, not end or col < end)):
                readers = [
                    _Reader(self, consumers, ring, self._weights[each.branch].parts[i], each, col - start)
                    for each in blocks
                ]
                self._stream(consumers, ring, readers, first_term, *steps)

    @staticmethod
    def _stream(
        consumers: Consumers, ring: Pipeline, readers: Sequence["_Reader"], first_term: Expr, first: Expr, steps: int
    ) -> None:
        cta, x = consumers.cta, ring.operands[0].tile
        for reader in readers:
            reader.fetch_scales(first_term)
            pin(cta, reader.block.sums)
        with cta.loop("k", cast("int32", steps)) as k:
            term, right = first_term + k * x.depth, descriptor(cta, x, ring.tile_address(0, first + k))
            for reader in readers:
                reader.advance(term + x.depth)
            ring.wait(first + k)
            for chunk in range(x.depth // _CHUNK):
                lefts = [reader.decode(ring.tile_address(1, first + k), term, chunk) for reader in readers]
                with one_group(cta):
                    for half in range(_CHUNK // 16):
                        for reader, words in zip(readers, lefts, strict=True):
                            left = [words[4 * half + i] for i in range(4)]
                            wgmma(cta, reader.block.sums, left, right(chunk * _CHUNK + 16 * half), False, reader.dtype)
                cta.ptx("wgmma.wait_group.sync.aligned", 1)
                if not chunk:
                    ring.release_in_line(first + tirx.max(k - 1, 0), k > 0)
        cta.ptx("wgmma.wait_group.sync.aligned", 0)
        for reader in readers:
            pin(cta, reader.block.sums)
        ring.release(first + steps - 1)


@dataclass(frozen=True, eq=False)
class _Scale:
    """A load that whole groups of terms share, as they do a scale. It is fetched a step ahead."""

    load: Expr
    group: int
    now: Buffer
    ahead: Buffer


class _Reader:
    """A thread's two rows of a block."""

    def __init__(
        self, whole: DecodedProducts, consumers: Consumers, ring: Pipeline, matrix: Matrix, block: Block, col: Expr
    ) -> None:
        assert matrix.decoding
        self._host, self._overhangs, self._cta = whole.host, whole.overhangs, consumers.cta
        self._matrix, self.block, self.dtype = matrix, block, matrix.dtype
        self._decoding, self._decoder = matrix.decoding, decoder_of(matrix.decoding)
        self._tile, self._depth, cta = ring.operands[1].tile, ring.operands[0].tile.depth, consumers.cta
        self._zero, own = cta.zero_after_wait(), block.first + consumers.row % MMA_ROWS
        self._in_tile = [tirx.min(own + 8 * half, whole.cols - 1) for half in range(2)]
        self._rows = [cta.let("row", tirx.min(col + each, matrix.rows - 1)) for each in self._in_tile]
        self._fragments = [cta.registers("fragments", _CHUNK // 4, "uint32") for _ in range(2)]
        self._scales = list[_Scale]()
        for load in find(self._decoder.value, tvm.ir.TensorLoad):
            if (group := self._group_of(load)) and not self._scale_of(load):
                count = 2 * ceil_div(self._depth, group)
                self._scales.append(
                    _Scale(load, group, *(cta.registers("scales", count, dtype_of(load)) for _ in range(2)))
                )

    def fetch_scales(self, term: Expr, varying: bool = False) -> None:
        """Of the step from this term, or with `varying` only those that depend on it."""
        for scale in (each for each in self._scales if not varying or uses(each.load, self._decoding.at[2])):
            for i in range(int(scale.ahead.shape[0])):
                there = tirx.min(term + i // 2 * scale.group, self._matrix.cols - 1)
                self._cta.store(scale.ahead, i, self._host.element(self._at(scale.load, i % 2, there), self._zero))

    def advance(self, next_term: Expr) -> None:
        for scale in self._scales:
            for i in range(int(scale.now.shape[0])):
                self._cta.store(scale.now, i, scale.ahead[i])
        self.fetch_scales(next_term, varying=True)

    def decode(self, address: Expr, first_term: Expr, chunk: int) -> Buffer:
        """Word 2 * i + half has row `half`, and terms 8 * i + 2 * (lane % 4) and the next."""
        cta, words, depth = self._cta, self._fragments[chunk % 2], self._matrix.cols
        for half in range(2):
            whole = self._words(address, half, chunk * _CHUNK)
            with cta.loop("eight", _CHUNK // 8, unroll=True) as i:
                start = chunk * _CHUNK + 8 * i
                term = start + cta.lane % 4 * 2

                def place(expr: Expr, second: int, start: Expr = start, term: Expr = term, half: int = half) -> Expr:
                    def load(node: Expr) -> Expr:
                        if scale := self._scale_of(node):
                            return scale.now[start // scale.group * 2 + half]
                        clamped = tirx.min(first_term + term + second, depth - 1)
                        return self._host.element(self._at(node, half, clamped), self._zero)

                    return self._at(with_loads(expr, load), half, first_term + term + second)

                codes = self._codes(address, half, term) if whole is None else [whole[i]] * 2
                self._decoder.pair(cta, words[2 * i + half], codes, place)
                if self._overhangs:  # the input is 0 there, and a weight might be infinite
                    last = tirx.Select(first_term + term < depth, u32(0xFFFF), u32(0))
                    inside = tirx.Select(first_term + term + 1 < depth, u32(0xFFFFFFFF), last)
                    cta.store(words, 2 * i + half, words[2 * i + half] & inside)
        return words

    def _words(self, address: Expr, half: int, term: int) -> Buffer | None:
        """A chunk's 16 bytes at once, where all four threads of a row need each of its words."""
        if not (self._decoding.along_terms and self._decoding.packed == (1, 8)):
            return None
        words = self._cta.registers("codes", 4, "uint32")
        self._cta.ptx("ld.shared.v4.b32", *(words[i] for i in range(4)), self._address(address, half, term))
        return words

    def _codes(self, address: Expr, half: int, term: Expr) -> list[Expr]:
        size, shared = bytes_of(dtype_of(self._decoding.code)), self._decoding.packed[1] > 1
        is_one_load = size == 1 and self._decoding.along_terms and not shared
        codes = self._cta.registers("codes", count := 1 if shared or is_one_load else 2, "uint32")
        for i in range(count):
            self._cta.ptx(
                f"ld.shared.u{16 if is_one_load else 8 * size}", codes[i], self._address(address, half, term + i)
            )
        return [codes[0]] if is_one_load else [codes[0], codes[count - 1]]

    def _address(self, tile: Expr, half: int, term: Expr) -> Expr:
        decoding = self._decoding
        row, term = self._in_tile[half] // decoding.packed[0], term // decoding.packed[1]
        line, along = (row, term) if decoding.along_terms else (term, row)
        byte, line = along * bytes_of(dtype_of(decoding.code)), self.block.branch * self._tile.rows + line
        return u32(tile + self._tile.swizzled(line, byte // 2) + byte % 2)

    def _at(self, expr: Expr, half: int, term: Expr) -> Expr:
        return substitute(
            expr, list(zip(self._decoding.at, (batch_of(self._cta), self._rows[half], term), strict=True))
        )

    def _scale_of(self, load: Expr) -> _Scale | None:
        return next((each for each in self._scales if tvm_ffi.structural_equal(each.load, load)), None)

    def _group_of(self, load: Expr) -> int:
        """How many terms of a step share the load, or 0 if that is fewer than 16."""
        if find(list(load.indices), tvm.ir.TensorLoad) or uses(load, self._decoder.code):
            return 0
        sizes = dict.fromkeys([self._depth, *(math.gcd(self._depth, n) for n in (128, 64, 32, 16))])
        return self._decoding.sharers(load, 2, self._matrix.cols, sizes)
