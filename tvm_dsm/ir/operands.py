"""The operands and the results of a product, as views of stored arrays."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import tirx

from .arithmetic import ceil_div
from .expressions import bytes_of, cast, dtype_of, substitute
from .layouts import Layout, analyzer_for, offset_at, with_simple_indices
from .loops import Buffer, Expr, find, uses

TMA_ALIGNMENT = 8  # elements: TMA wants each row of a 16-bit matrix to start on 16 bytes
_TMA_BATCH_AXES = 3  # of a tensor map's five


@dataclass(frozen=True, eq=False)
class Window:
    """The rows that a launch works on, where those are known only at run time."""

    first: Expr
    count: Expr


@dataclass(frozen=True, eq=False)
class Pages:
    """A matrix that lies in pieces of so many `lines` of memory, wherever a table says."""

    entry: Expr
    """The load of the table, in terms of these two variables."""
    batch: Expr
    piece: Expr
    lines: int
    stride: int
    count: int
    """How many the array has room for."""

    def page_of(self, batch: Expr, line: Expr) -> Expr:
        return substitute(self.entry, [(self.batch, batch), (self.piece, line // self.lines)])


@dataclass(frozen=True, eq=False)
class Routes:
    """Each row of a product is multiplied by the one of `count` weights that it chooses, as a token by its expert.

    A row that chooses none of them has sums of 0.
    """

    choice: Expr
    """An int64, in terms of `row` and of loads."""
    row: Expr
    count: int

    @property
    def arrays(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.source for load in find(self.choice, tvm.ir.TensorLoad)))

    def choice_of(self, row: Expr) -> Expr:
        return substitute(self.choice, [(self.row, row)])

    def exists(self, choice: Expr) -> Expr:
        return tirx.And(choice >= 0, choice < self.count)


def are_routed_alike(a: Routes | None, b: Routes | None) -> bool:
    return a is b or bool(a and b and a.count == b.count and tvm_ffi.structural_equal(a.choice, b.choice))


@dataclass(frozen=True, eq=False)
class Decoding:
    """An operand that is an expression of narrow codes, and perhaps of scales and zero points."""

    value: Expr
    """In terms of these three variables and of loads, one of which is `code`."""
    at: tuple[Expr, Expr, Expr]
    code: Expr
    lines: "Matrix"
    """The codes' memory, in units of 16 bits."""
    along_terms: bool
    """Whether a line runs along the terms, or along the rows."""
    packed: tuple[int, int]
    """The rows and the terms whose codes share an element."""

    @property
    def bits(self) -> int:
        """Of a weight's code."""
        return 8 * bytes_of(dtype_of(self.code)) // math.prod(self.packed)

    @property
    def arrays(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.source for load in [self.code, *find(self.value, tvm.ir.TensorLoad)]))

    def value_at(self, batch: Expr, row: Expr, term: Expr) -> Expr:
        return substitute(self.value, list(zip(self.at, (batch, row, term), strict=True)))

    def sharers(self, expr: Expr, axis: int, extent: int, sizes: Iterable[int]) -> int:
        """The first of these sizes whose groups of rows (1) or terms (2) each have one value of `expr`, or 0."""
        var = self.at[axis]
        group, within = (tvm.ir.Var(name, dtype_of(var)) for name in ("group", "within"))
        for size in sizes:
            analyzer = analyzer_for([(group, ceil_div(extent, size)), (within, size)])
            if not uses(with_simple_indices(substitute(expr, [(var, group * size + within)]), analyzer), within):
                return size
        return 0

    @property
    def scale(self) -> Expr:
        """Of an 8-bit float that goes to the tensor cores as it is. Its value is the code times this."""
        return self.value.b if isinstance(self.value, tirx.Mul) else tirx.const(1, "float32")


@dataclass(frozen=True)
class Matrix:
    """A two-dimensional view of an array, or a batch of them. For an operand, `cols` is the summed axis."""

    buffer: Buffer
    rows: int
    cols: int
    row_stride: int
    col_stride: int = 1
    offset: int = 0
    window: Window | None = None
    """With one, `rows` is the most that it can count."""
    batch: Layout = ()
    pages: Pages | None = None
    decoding: Decoding | None = None
    """With one, the strides only say that the matrix reaches the tensor cores row by row."""
    routes: Routes | None = None
    """With them, its batch is the weights to choose from."""

    @property
    def arrays(self) -> tuple[Buffer, ...]:
        own = self.decoding.arrays if self.decoding else (self.buffer,)
        return (*own, *([self.pages.entry.source] if self.pages else self.routes.arrays if self.routes else ()))

    @property
    def dtype(self) -> str:
        return dtype_of(self.decoding.value if self.decoding else self.buffer)

    @property
    def parts(self) -> tuple["Matrix", ...]:
        return (self,)

    @property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        """Of the batch, the rows and the columns."""
        rows, cols = (
            ((n, stride),) * (n > 1) for n, stride in ((self.rows, self.row_stride), (self.cols, self.col_stride))
        )
        return self.batch, rows, cols

    @property
    def distinct(self) -> int:
        """The matrices of the batch that are not one another."""
        return math.prod(extent for extent, stride in self.batch if stride or self.pages)

    @property
    def live_rows(self) -> Expr:
        return self.window.count if self.window else self.rows

    @property
    def start(self) -> Expr:
        """Where the first live row is."""
        return self.offset + self.window.first * self.row_stride if self.window else self.offset

    def index(self, batch: Expr, row: Expr, col: Expr) -> Expr:
        start = self.start
        if pages := self.pages:
            start += cast(dtype_of(row), pages.page_of(batch, row if self.row_major else col)) * pages.stride
            row, col = (row % pages.lines, col) if self.row_major else (row, col % pages.lines)
        return start + offset_at(batch, self.batch) + row * self.row_stride + col * self.col_stride

    def some_rows(self, first: int, step: int, count: int) -> "Matrix":
        stride = self.row_stride * (step if count > 1 else 1)
        return replace(self, rows=count, row_stride=stride, offset=self.offset + first * self.row_stride)

    @property
    def row_major(self) -> bool:
        """Whether TMA can read it row by row, and threads can store 16 bytes at once."""
        return self.col_stride == 1 and self._addressable(self.row_stride, self.cols)

    @property
    def col_major(self) -> bool:
        return self.row_stride == 1 and self._addressable(self.col_stride, self.rows)

    def _addressable(self, stride: int, length: int) -> bool:
        batch = [each for _, each in self.batch if each] + ([self.pages.stride] if self.pages else [])
        is_aligned = all(each % TMA_ALIGNMENT == 0 for each in (stride, self.offset, *batch))
        return stride >= length and is_aligned and len(batch) <= _TMA_BATCH_AXES


@dataclass(frozen=True)
class Permuted:
    """A result whose rows or columns are several axes of its array, as when it is stored head by head."""

    buffer: Buffer
    layouts: tuple[Layout, Layout, Layout]
    """Of the batch, the rows and the columns."""

    @property
    def dtype(self) -> str:
        return dtype_of(self.buffer)

    @property
    def rows(self) -> int:
        return math.prod(extent for extent, _ in self.layouts[1])

    live_rows = rows

    @property
    def cols(self) -> int:
        return math.prod(extent for extent, _ in self.layouts[2])

    def index(self, batch: Expr, row: Expr, col: Expr) -> Expr:
        return sum(map(offset_at, (batch, row, col), self.layouts))

    @property
    def row_major(self) -> bool:
        """Whether threads can store 16 bytes at once."""
        return any(stride == 1 and extent % TMA_ALIGNMENT == 0 for extent, stride in self.layouts[2][-1:])


@dataclass(frozen=True)
class Stack:
    """Weights that are several matrices end to end, as the queries', keys' and values' are."""

    parts: tuple[Matrix, ...]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def cols(self) -> int:
        return self.parts[0].cols

    @property
    def row_major(self) -> bool:
        return all(part.row_major for part in self.parts)

    @property
    def col_major(self) -> bool:
        return all(part.col_major for part in self.parts)

    @property
    def is_readable(self) -> bool:
        """Whether TMA reads all its parts alike, and no tile has to span two."""
        is_plain = not any(part.pages or part.routes for part in self.parts) and are_coded_alike(self.parts)
        return is_plain and (self.row_major or self.col_major) and seam(self) % SEAM_UNIT == 0


Weights = Matrix | Stack
SEAM_UNIT = 16  # the narrowest tile that weights of either layout allow


def in_row_order(array: Matrix | Permuted, batch: int, rows: int, cols: int) -> bool:
    """Whether it is a batch of matrices that follow one another, row by row with no gap."""
    return array.layouts == Matrix(array.buffer, rows, cols, cols, batch=((batch, rows * cols),) * (batch > 1)).layouts


def is_same_input(a: Matrix, b: Matrix) -> bool:
    values = [each.decoding.value if each.decoding else None for each in (a, b)]
    return replace(a, decoding=None) == replace(b, decoding=None) and tvm_ffi.structural_equal(values[:1], values[1:])


def are_coded_alike(matrices: Sequence[Matrix]) -> bool:
    """Whether their tiles have the same shape in shared memory."""
    return len({(own := each.decoding) and (own.bits, own.along_terms, own.packed) for each in matrices}) == 1


def first_rows(weights: Weights) -> list[int]:
    return list(itertools.accumulate((part.rows for part in weights.parts[:-1]), initial=0))


def seam(weights: Weights) -> int:
    """Every part starts on a multiple of this. It is 0 for a single matrix."""
    return math.gcd(*first_rows(weights))
