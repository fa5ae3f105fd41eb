"""A thread's codes of quantised weights: where they lie in a stage of the ring, and the scales that go with them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T

from ...ir.arithmetic import ceil_div
from ...ir.expressions import bytes_of, cast, dtype_of, substitute, with_loads
from ...ir.loops import Buffer, Expr, find, uses
from ...ir.operands import Matrix
from ..cta import Cta
from ..emit import u32
from ..host import Host
from .decoders import decoder_of
from .launch import batch_of
from .tile import Tile

CHUNK = 32  # terms that are decoded at once


def code_tile(cols: int, depth: int, branches: int, bits: int, packed: tuple[int, int], along_terms: bool) -> Tile:
    if along_terms:
        return Tile(cols, depth * bits // 16, branches)
    return Tile(depth // packed[1], cols * bits * packed[1] // 16, branches)


@dataclass(frozen=True, eq=False)
class Portion:
    """What a thread decodes of each step's tile."""

    tile: Tile
    branch: int
    rows: Sequence[Expr]
    """Two rows of the weights, counted from the tile's first."""
    first: Expr
    depth: int
    """Its warp has so many terms, from the `first` of the step."""
    in_runs: bool
    """Whether it takes 8 neighbours of each chunk, or else the four pairs that wgmma's fragment has."""


@dataclass(frozen=True, eq=False)
class _Scale:
    """A load that whole groups of terms share, as they do a scale. It is fetched a step ahead."""

    load: Expr
    group: int
    now: Buffer
    ahead: Buffer


class CodeReader:
    def __init__(self, host: Host, cta: Cta, matrix: Matrix, portion: Portion, col: Expr, overhangs: bool) -> None:
        """The tile starts at row `col` of the matrix. `overhangs` says that the last step goes beyond its terms."""
        assert matrix.decoding
        self._host, self._cta, self._matrix, self._portion, self._overhangs = host, cta, matrix, portion, overhangs
        self._decoding, self._decoder = decoding, decoder = matrix.decoding, decoder_of(matrix.decoding)
        self._is_whole = decoding.packed == (1, 8) or (decoding.along_terms and decoding.packed[0] == 1)
        """Whether a run's codes are one load."""
        self.is_interleaved = portion.in_runs and self._is_whole and bool(decoder.scaled and decoder.scaled.is_nibble)
        """Whether pair i of a run has its terms i and i + 4, which one mask takes from a word."""
        self._zero = cta.zero_after_wait()
        self._rows = [cta.let("row", tirx.min(col + each, matrix.rows - 1)) for each in portion.rows]
        self._fragments = [cta.registers("fragments", CHUNK // 4, "uint32") for _ in range(2)]
        self._scales = list[_Scale]()
        for load, group in _shared_loads(matrix, portion.depth):
            now, ahead = (cta.registers("scales", 2 * portion.depth // group, dtype_of(load)) for _ in range(2))
            self._scales.append(_Scale(load, group, now, ahead))

    def fetch_scales(self, term: Expr, varying: bool = False) -> None:
        """Of the step from this term, or with `varying` only those that depend on it."""
        for scale in (each for each in self._scales if not varying or uses(each.load, self._decoding.at[2])):
            for i in range(int(scale.ahead.shape[0])):
                there = tirx.min(term + self._portion.first + i // 2 * scale.group, self._matrix.cols - 1)
                self._cta.store(scale.ahead, i, self._host.element(self._at(scale.load, i % 2, there), self._zero))

    def advance(self, next_term: Expr) -> None:
        for scale in self._scales:
            for i in range(int(scale.now.shape[0])):
                self._cta.store(scale.now, i, scale.ahead[i])
        self.fetch_scales(next_term, varying=True)

    def fetch(self, tile: Expr, chunk: int) -> list[list[Expr]]:
        """The codes for each word of a chunk, as `Decoder.pair` takes them."""
        cta, portion, first = self._cta, self._portion, self._portion.first + chunk * CHUNK
        if portion.in_runs and self._is_whole:
            runs = [self._words(tile, row, first + self._pair(0)[0], self._decoding.bits // 4) for row in portion.rows]
            return [self._of_run(runs[word % 2], word // 2) for word in range(8)]
        if self._decoding.along_terms and self._decoding.packed == (1, 8):  # a row's four threads need each word
            runs = [self._words(tile, row, first, 4) for row in portion.rows]
            return [[runs[word % 2][word // 2]] * 2 for word in range(8)]
        size, shared = bytes_of(dtype_of(self._decoding.code)), self._decoding.packed[1] > 1
        is_one_load, found = size == 1 and self._decoding.along_terms and not shared, []
        for word in range(8):
            codes = cta.registers("codes", count := 1 if shared or is_one_load else 2, "uint32")
            for i in range(count):
                at = self._address(tile, portion.rows[word % 2], first + self._pair(word // 2)[i])
                cta.ptx(f"ld.shared.u{16 if is_one_load else 8 * size}", codes[i], at)
            found.append([codes[0]] if is_one_load else [codes[0], codes[count - 1]])
        return found

    def decode(self, fetched: Sequence[Sequence[Expr]], first_term: Expr, chunk: int) -> list[list[Expr]]:
        """The left operands of a chunk's two products, in the step from this term."""
        cta, words, depth = self._cta, self._fragments[chunk % 2], self._matrix.cols
        for word, codes in enumerate(fetched):
            terms = [first_term + self._portion.first + chunk * CHUNK + each for each in self._pair(word // 2)]
            place = functools.partial(self._placed, chunk, word % 2, terms)
            self._decoder.pair(cta, words[word], codes, place, self.is_interleaved)
            if self._overhangs:  # the input is 0 there, and a weight might be infinite
                last = tirx.Select(terms[0] < depth, u32(0xFFFF), u32(0))
                cta.store(words, word, words[word] & tirx.Select(terms[1] < depth, u32(0xFFFFFFFF), last))
        return [[words[first + i] for i in range(4)] for first in (0, 4)]

    def _pair(self, i: int) -> list[Expr]:
        """Its two terms within a chunk."""
        quad = self._cta.lane % 4
        first = 8 * quad + (i if self.is_interleaved else 2 * i) if self._portion.in_runs else 8 * i + 2 * quad
        return [first, first + (4 if self.is_interleaved else 1)]

    def _words(self, tile: Expr, row: Expr, term: Expr, count: int) -> Buffer:
        words, vector = self._cta.registers("codes", count, "uint32"), f".v{count}" * (count > 1)
        self._cta.ptx(f"ld.shared{vector}.b32", *(words[i] for i in range(count)), self._address(tile, row, term))
        return words

    def _of_run(self, run: Buffer, pair: int) -> list[Expr]:
        bits, packed = self._decoding.bits, self._decoding.packed[1]
        word, shift = divmod(4 * pair if self.is_interleaved else 2 * pair // packed * packed * bits, 32)
        return [run[word] >> u32(shift)] * (2 if packed > 1 else 1)

    def _placed(self, chunk: int, half: int, terms: Sequence[Expr], expr: Expr, second: int) -> Expr:
        def load(node: Expr) -> Expr:
            if scale := next((each for each in self._scales if tvm_ffi.structural_equal(each.load, node)), None):
                return scale.now[chunk * CHUNK // scale.group * 2 + half]
            return self._host.element(self._at(node, half, tirx.min(terms[second], self._matrix.cols - 1)), self._zero)

        return self._at(with_loads(expr, load), half, terms[second])

    def _address(self, address: Expr, row: Expr, term: Expr) -> Expr:
        decoding, tile = self._decoding, self._portion.tile
        row, term = row // decoding.packed[0], term // decoding.packed[1]
        line, along = (row, term) if decoding.along_terms else (term, row)
        byte, line = along * bytes_of(dtype_of(decoding.code)), self._portion.branch * tile.rows + line
        return u32(address + tile.swizzled(line, byte // 2) + byte % 2)

    def _at(self, expr: Expr, half: int, term: Expr) -> Expr:
        return substitute(
            expr, list(zip(self._decoding.at, (batch_of(self._cta), self._rows[half], term), strict=True))
        )


def prefetch_scales(
    host: Host, cta: Cta, threads: int, matrix: Matrix, origin: tuple[Expr, Expr], extents: tuple[int, int]
) -> None:
    """Asks L2 for those of so many rows and terms. The first `threads` take part, perhaps before the wait."""
    assert matrix.decoding
    for load, group in _shared_loads(matrix, 256):
        count = ceil_div(extents[1], group) if uses(load, matrix.decoding.at[2]) else 1
        with cta.loop("i", cast("int32", ceil_div(extents[0] * count, threads))) as i:
            n = i * threads + cta.thread
            row = tirx.max(0, tirx.min(origin[0] + tirx.min(n // count, extents[0] - 1), matrix.rows - 1))
            at = batch_of(cta), row, tirx.min(origin[1] + n % count * group, matrix.cols - 1)
            element = host.element(substitute(load, list(zip(matrix.decoding.at, at, strict=True))), 0)
            cta.ptx("prefetch.global.L2", T.address_of(element))


def _shared_loads(matrix: Matrix, depth: int) -> list[tuple[Expr, int]]:
    """The loads of a decoder that whole chunks share, each with the number of its terms, which divides `depth`."""
    assert matrix.decoding
    decoder, found = decoder_of(matrix.decoding), list[tuple[Expr, int]]()
    sizes = dict.fromkeys([depth, *(math.gcd(depth, n) for n in (128, 64, CHUNK))])
    for load in find(decoder.value, tvm.ir.TensorLoad):
        is_known = any(tvm_ffi.structural_equal(each, load) for each, _ in found)
        if not (is_known or find(list(load.indices), tvm.ir.TensorLoad) or uses(load, decoder.code)):
            found.append((load, matrix.decoding.sharers(load, 2, matrix.cols, sizes)))
    return [(load, group) for load, group in found if group]
