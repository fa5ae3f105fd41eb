"""The sizes of a stage: all that planning needs to know of it."""

import math
from dataclasses import dataclass, replace

import tvm

from ..codegen.sm90.decoders import instructions_of
from ..codegen.sm90.routing import needs_sorting
from ..ir.arithmetic import ceil_div, round_up
from ..ir.definitions import size_of
from ..ir.expressions import bytes_of, dtype_of
from ..ir.loops import Buffer, Expr, find, uses
from ..ir.operands import TMA_ALIGNMENT, Matrix, seam
from ..ir.patches import Patches
from ..ir.stages import Contraction, Placed, RowStage, head_unit
from .recognition.codes import float8_step


@dataclass(frozen=True)
class RowSize:
    rows: int
    cols: int
    width: int
    """The neighbouring columns that a thread takes at once."""
    reductions: int
    input_bytes: int
    output_bytes: int
    words: tuple[int, ...]
    """The registers that a run takes: in each pass, and then for the stores."""
    all_words: int
    """Those for all of them together."""
    placed: tuple[str, ...] = ()
    """The level of each value that a schedule keeps for every element."""


@dataclass(frozen=True)
class Codes:
    """Of quantised weights."""

    bits: int
    packed: tuple[int, int]
    along_terms: bool
    instructions: int
    """About how many decode two weights."""


@dataclass(frozen=True)
class GemmSize:
    rows: int
    cols: int
    depth: int
    branches: int = 1
    """2 when gate and up weights multiply the same input."""
    transposed: bool = False
    """Whether the weights reach the tensor cores as [depth, cols]."""
    repacked_bytes: int = 0
    """Operands that are first copied to a layout that TMA can address."""
    out_bytes: int = 2
    seam: int = 0
    """A tile's columns divide this, so that none spans two matrices of a stack."""
    image_bytes: int = 0
    """The array that the input is taken from, where its elements are used several times."""
    gathered: bool = False
    """Whether the kernel's own threads gather patches of that array into its ring."""
    batch: int = 1
    weight_sharers: int = 1
    """The products of the batch that have the same weights."""
    scattered: bool = False
    """Whether its results are anything but one matrix, stored row by row."""
    transform: RowSize | None = None
    """The work along rows that gives its input."""
    softmax: bool = False
    """Whether its input is a softmax of the product before."""
    seen: float = 1.0
    """The share of its arithmetic that no mask hides."""
    head: int = 1
    """The columns that its epilogue needs together."""
    codes: Codes | None = None
    float8: int = 0
    """For 8-bit floats on both sides, the most terms of a step."""
    scale_bytes: int = 0
    """Those of the weights' scales and zero points."""
    routed: int = 0
    """The rows that choose experts. `batch` is then the experts that a balanced router uses, and `rows` a share."""
    settled: bool = False
    """Whether its weights may be loaded while the launch before still runs, though it is the call's first."""

    @property
    def all_rows(self) -> int:
        return self.routed or self.batch * self.rows

    @property
    def input_width(self) -> int:
        """The bytes of an element."""
        return 1 if self.float8 else 2

    @property
    def weight_bits(self) -> int:
        return self.codes.bits if self.codes else 8 * self.input_width

    @property
    def sums(self) -> int:
        return self.all_rows * self.branches * self.cols

    @property
    def flops(self) -> int:
        return round(2 * self.sums * self.depth * self.seen)

    @property
    def input_bytes(self) -> int:
        """With each row counted for every product that reads it."""
        return self.input_width * self.all_rows * self.depth

    @property
    def weight_bytes(self) -> int:
        """Likewise."""
        return self.batch * self.branches * self.cols * self.depth * self.weight_bits // 8 + self.scale_bytes

    @property
    def result_bytes(self) -> int:
        return self.out_bytes * self.all_rows * self.cols

    @property
    def tma_can_store(self) -> bool:
        return self.out_bytes == 2 and self.cols % TMA_ALIGNMENT == 0 and not self.scattered

    @property
    def col_unit(self) -> int:
        """A tile's columns are a multiple of this: wgmma's 8 or the narrowest swizzled row, and whole heads."""
        if self.codes and not self.codes.along_terms:
            return math.lcm(8, self.head, 256 // (self.codes.bits * self.codes.packed[1]))
        return math.lcm(16 if self.transposed else 8, self.head)


ChainSize = tuple[GemmSize, ...]


def score_depth(size: GemmSize) -> int:
    """The terms in a step of attention's first product: all of a usual head."""
    return 16 if size.depth <= 16 else min(128, round_up(size.depth, 32))


def is_transposed(stage: Contraction) -> bool:
    return not stage.weights_need_repacking and not all(each.row_major for each in stage.weights)


def gemm_size(stage: Contraction, transform: RowStage | None = None, *, input_is_ours: bool = False) -> GemmSize:
    """With `input_is_ours`, the plan chooses how the input lies in memory."""
    x, out = stage.x, stage.stores[0].to
    gathered = isinstance(x, Patches) and x.run > 1
    repacked = sum(2 * part.distinct * part.rows * part.cols for each in stage.weights for part in each.parts)
    repacked *= stage.weights_need_repacking
    if not (gathered or input_is_ours or (isinstance(x, Matrix) and x.row_major)):
        repacked += 2 * (x.distinct if isinstance(x, Matrix) else 1) * x.rows * x.cols
    is_plain = isinstance(out, Matrix) and (out.row_stride, out.col_stride, out.cols) == (stage.cols, 1, stage.cols)
    others = {
        array for each in stage.weights for part in each.parts if part.decoding for array in part.decoding.arrays[1:]
    }
    size = GemmSize(
        stage.rows,
        stage.cols,
        stage.depth,
        branches=len(stage.weights),
        transposed=is_transposed(stage),
        repacked_bytes=repacked,
        out_bytes=ceil_div(sum(bytes_of(each.to.dtype) * each.to.cols for each in stage.stores), stage.cols),
        seam=seam(stage.weights[0]),
        image_bytes=bytes_of(dtype_of(x.buffer)) * size_of(x.buffer)
        if isinstance(x, Patches) or x.distinct < stage.batch
        else 0,
        gathered=gathered,
        batch=stage.batch,
        weight_sharers=stage.batch // stage.weights[0].parts[0].distinct,
        scattered=not (is_plain and stage.has_one_plain_result) or stage.batch > 1,
        head=head_unit(stage.stores),
        codes=_codes(stage),
        float8=_float8_step(stage),
        scale_bytes=sum(size_of(each) * bytes_of(dtype_of(each)) for each in others),
        transform=row_size(transform) if transform else None,
    )
    return _by_expert(size, stage.routes.count, not input_is_ours) if stage.routes else size


def _by_expert(size: GemmSize, count: int, gathered: bool) -> GemmSize:
    used = round(count * (1 - (1 - 1 / count) ** size.rows)) if needs_sorting(size.rows, count) else size.rows
    mean = size.rows / used
    rows = min(size.rows, math.ceil(mean + (mean - 1) ** 0.5))
    own = replace(size, rows=rows, batch=used, routed=size.rows, weight_sharers=1, scattered=True, gathered=gathered)
    return replace(own, scale_bytes=size.scale_bytes * used // count)


def _codes(stage: Contraction) -> Codes | None:
    if stage.is_float8 or not (first := stage.decoding):
        return None
    return Codes(first.bits, first.packed, first.along_terms, instructions_of(first))


def _float8_step(stage: Contraction) -> int:
    if not (stage.is_float8 and isinstance(stage.x, Matrix)):
        return 0
    return min(map(float8_step, (stage.x, *(each.parts[0] for each in stage.weights))))


def row_size(stage: RowStage) -> RowSize:
    fetches, count = stage.fetches, len(stage.passes)

    def words(exprs: list[Expr]) -> int:
        single = {str(each) for expr in exprs for each in find(expr, tvm.ir.TensorLoad) if uses(each, stage.at.col)}
        return sum(ceil_div(fetches.transforms[var].bytes, 4) for var in fetches.needed_by(exprs)) + len(single)

    def elements(array: Buffer) -> int:
        loads = {str(each) for each in find(stage.values, tvm.ir.TensorLoad) if each.source.same_as(array)}
        return min(size_of(array), stage.rows * stage.cols * (1 if stage.reductions else len(loads)))

    return RowSize(
        stage.rows,
        stage.cols,
        fetches.run.width,
        len(stage.reductions),
        sum(elements(each) * bytes_of(dtype_of(each)) for each in stage.reads),
        sum(math.prod((each.to.rows, each.to.cols, bytes_of(each.to.dtype))) for each in stage.stores),
        (*(words([expr]) for expr in fetches.exprs[:count]), words(fetches.exprs[count:])),
        words(fetches.exprs),
        tuple(each.level for each in stage.passes if isinstance(each, Placed)),
    )
