"""A function as a graph of stages: contractions, work along rows, and whatever else it has."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import tvm

from .definitions import Block, Definition, Scatter
from .heads import WIDEST_HEAD, Heads
from .loops import Buffer, Expr, Nest, contains, find
from .operands import SEAM_UNIT, Decoding, Matrix, Permuted, Routes, Weights, in_row_order
from .patches import Patches
from .row_states import Reduction, RowState
from .transforms import VECTOR, Fetches, Run


class Coordinates(NamedTuple):
    """The variables in which all stages of a function are written."""

    batch: Expr
    row: Expr
    col: Expr
    term: Expr


_NO_HEADS = Heads()


@dataclass(frozen=True, eq=False)
class Store:
    """One result of a stage."""

    to: Matrix | Permuted
    value: Expr
    first_col: int = 0
    """The stage's column that is this result's column 0."""
    heads: Heads = _NO_HEADS
    scatter: Scatter | None = None
    """With one, `to` is never stored: its elements go straight to their places in another array."""

    @property
    def buffer(self) -> Buffer:
        return self.scatter.buffer if self.scatter else self.to.buffer

    @property
    def values(self) -> list[Expr]:
        return [*(each.value for each in self.heads.taken), self.value, *(self.scatter.indices if self.scatter else ())]

    def mapped(self, function: Callable[[Expr], Expr]) -> "Store":
        return replace(self, value=function(self.value), heads=self.heads.mapped(function))


def head_unit(stores: Sequence[Store]) -> int:
    """A tile of a multiple of so many columns holds whole heads."""
    return math.lcm(*(each.heads.width for each in stores))


def heads_fit(stores: Sequence[Store], seam: int) -> bool:
    unit = head_unit(stores)
    is_aligned = all(each.first_col % each.heads.width == 0 for each in stores)
    return is_aligned and seam % unit == 0 and math.lcm(unit, SEAM_UNIT) <= WIDEST_HEAD


@dataclass(frozen=True, eq=False)
class _Stage:
    blocks: tuple[Block, ...]
    """Those of the function that it stands for, in order."""


@dataclass(frozen=True, eq=False)
class _Planned(_Stage):
    """A stage that one of our kernels can take."""

    at: Coordinates
    rows: int
    stores: tuple[Store, ...]
    """Any with a scatter come first."""
    live_rows: Expr
    """Fewer than `rows`, where their number is known only at run time."""

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.buffer for store in self.stores)


@dataclass(frozen=True, eq=False)
class Contraction(_Planned):
    """`sums[i] = x @ weights[i]'` for each of a batch. The stores are in terms of those, the coordinates and loads."""

    batch: int
    x: Matrix | Patches
    weights: tuple[Weights, ...]
    sums: tuple[Expr, ...]
    products: tuple[Definition, ...]

    @property
    def cols(self) -> int:
        return self.weights[0].rows

    @property
    def depth(self) -> int:
        return self.x.cols

    @property
    def decoding(self) -> Decoding | None:
        """That of its first weights. The others' tiles are alike."""
        return self.weights[0].parts[0].decoding

    @property
    def routes(self) -> Routes | None:
        return self.weights[0].parts[0].routes

    @property
    def is_float8(self) -> bool:
        """Whether its input and its weights are 8-bit floats with scales, which the tensor cores take as they are."""
        return isinstance(self.x, Matrix) and bool(self.x.decoding)

    @property
    def needs_own_kernel(self) -> bool:
        return bool(self.decoding or self.routes)

    @property
    def weights_need_repacking(self) -> bool:
        return not (all(w.row_major for w in self.weights) or all(w.col_major for w in self.weights))

    @property
    def has_one_plain_result(self) -> bool:
        return len(self.stores) == 1 and not (self.stores[0].heads.taken or self.stores[0].scatter)

    @property
    def values(self) -> list[Expr]:
        return [value for store in self.stores for value in store.values]

    @functools.cached_property
    def others(self) -> tuple[Buffer, ...]:
        """What it reads beside its input: any scales of that, the weights, and what its epilogue loads."""
        weights = (array for each in self.weights for part in each.parts for array in part.arrays)
        scales = self.x.arrays[1:] if isinstance(self.x, Matrix) else ()
        return tuple(dict.fromkeys((*scales, *weights, *_loaded(self.values))))

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys((self.x.buffer, *self.others)))

    @property
    def nests(self) -> list[Nest]:
        return [product.nest for product in self.products if product.nest]


@dataclass(frozen=True, eq=False)
class Reduced:
    """A value for each row."""

    block: Definition
    var: Expr
    reduction: Reduction
    state: RowState

    @property
    def value(self) -> Expr:
        return self.state.term


@dataclass(frozen=True, eq=False)
class Placed:
    """A value for each element, which a schedule keeps in "register" or "shared" memory."""

    block: Definition
    var: Expr
    value: Expr
    level: str


@dataclass(frozen=True, eq=False)
class RowStage(_Planned):
    """Passes over each row, and then stores of one value for each element or each row. With no pass it is elementwise.

    A value is in terms of the row, the column, loads and the variables of earlier passes.
    """

    cols: int
    passes: tuple[Reduced | Placed, ...]

    @property
    def reductions(self) -> list[Reduced]:
        return [each for each in self.passes if isinstance(each, Reduced)]

    @property
    def leading_blocks(self) -> list[Definition]:
        """Those whose loops state its plan: the reductions, or with none the result."""
        last = [each for each in self.blocks[-1:] if isinstance(each, Definition)]
        return [each.block for each in self.reductions] or last

    @property
    def values(self) -> list[Expr]:
        return [*(each.value for each in self.passes), *(store.value for store in self.stores)]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return _loaded(self.values)

    @functools.cached_property
    def fetches(self) -> Fetches:
        width = 1 if self.cols % VECTOR else VECTOR
        return Fetches(self.values, Run(self.at.row, self.at.col, self.rows, self.cols, width))


@dataclass(frozen=True, eq=False)
class OtherStage(_Stage):
    """At most one reduction, with its elementwise work, that none of our kernels takes."""

    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    reason: str


Stage = Contraction | RowStage | OtherStage


@dataclass(frozen=True, eq=False)
class StageGraph:
    """Its edges are arrays. Which of them stay on the chip is left to a partition and its plans."""

    params: Sequence[Buffer]
    stages: Sequence[Stage]
    """Each comes after those that it reads."""
    nests: Sequence[Nest] = ()
    """The function's blocks, with their loops and annotations."""
    settled: Sequence[Buffer] = ()
    """The parameters that no launch can still be writing when the function is called."""

    @property
    def outputs(self) -> list[Buffer]:
        return [param for param in self.params if param in self._writers]

    @property
    def updated(self) -> list[Buffer]:
        """The outputs that keep a part of what they held."""
        return [block.buffer for stage in self.stages for block in stage.blocks if isinstance(block, Scatter)]

    @property
    def contractions(self) -> list[Contraction]:
        return [stage for stage in self.stages if isinstance(stage, Contraction)]

    @functools.cached_property
    def _params(self) -> set[Buffer]:
        return set(self.params)

    @functools.cached_property
    def _writers(self) -> dict[Buffer, Stage]:
        return {buffer: stage for stage in self.stages for buffer in stage.writes}

    @functools.cached_property
    def _readers(self) -> dict[Buffer, list[Stage]]:
        found: dict[Buffer, list[Stage]] = {}
        for stage in self.stages:
            for buffer in stage.reads:
                found.setdefault(buffer, []).append(stage)
        return found

    def writer_of(self, buffer: Buffer) -> Stage | None:
        return self._writers.get(buffer)

    def only_reader(self, buffer: Buffer) -> Stage | None:
        """Of a temporary."""
        readers = self._readers.get(buffer, [])
        return readers[0] if len(readers) == 1 and buffer not in self._params else None

    def source_of(self, stage: Contraction) -> Contraction | RowStage | None:
        """The stage whose one result is this one's input, and is needed for nothing else."""
        x = stage.x.buffer
        if self.only_reader(x) is not stage or contains(stage.others, x) or stage.is_float8:
            return None
        source = self._writers[x]
        if isinstance(source, Contraction):
            return source if source.has_one_plain_result else None
        return source if isinstance(source, RowStage) and len(source.stores) == 1 else None

    def row_source_of(self, stage: Contraction) -> Contraction | RowStage | None:
        """That stage, if a row of this one needs only the same row of it."""
        source, x = self.source_of(stage), stage.x
        if source is None or not isinstance(x, Matrix) or x.offset:
            return None
        made = source.stores[0].to
        if isinstance(source, Contraction):
            return source if made.layouts == x.layouts else None
        is_same = (made.rows, made.cols, source.cols) == (stage.batch * x.rows, x.cols, x.cols)
        return source if is_same and not stage.routes and in_row_order(x, stage.batch, x.rows, x.cols) else None


def _loaded(values: Sequence[Expr]) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(load.source for value in values for load in find(value, tvm.ir.TensorLoad)))
