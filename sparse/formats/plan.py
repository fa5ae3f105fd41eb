"""A sparse plan: a format, which is a stack of levels, and the decisions of the loops over it."""

import math
from dataclasses import dataclass, replace

from tvm_dsm.codegen.sm90.resources import Footprint
from tvm_dsm.dense.footprint import gemm_footprint
from tvm_dsm.dense.plan import GemmPlan, Pipelining
from tvm_dsm.dense.sizes import GemmSize
from tvm_dsm.ir.arithmetic import ceil_div, round_up
from tvm_dsm.runtime.target import HOPPER

from ..notation.parser import Access, Apply
from ..notation.product import SparseProduct
from .blocks import Blocks, DenseBlocks, mma_vector
from .jammed import Jammed
from .levels import Entries, Fibers, Level, Slices, Staged, Tiles

_COLUMNS = Entries(("col", "compressed"))
FORMATS = {
    "csr": Tiles(_COLUMNS),
    "dcsr": Tiles(_COLUMNS, is_compressed=True),
    "csf": Tiles(Fibers(_COLUMNS)),
    "coo": Tiles(Entries(("row", "coordinate"), ("col", "coordinate"))),
    "csc": Tiles(Fibers(Entries(("row", "compressed")))),
    "ell": Tiles(Slices(is_fixed=True)),
    "sell": Tiles(Slices(is_fixed=False)),
    "bcsr": Tiles(Blocks()),
    "dense": Tiles(DenseBlocks()),
    "jammed": Tiles(Jammed()),
    "staged": Tiles(Staged()),
}
_EMPTY = "empty"  # the format of the rows that a compressed level leaves out

_ORDERS = ("length", "their columns", "communities", "communities and length")
_WIDEST_LAYER = 512  # every CTA reads all the weights
_MOST_HELD = 0xFFFF  # rows, whose places have 16 bits

WARP, WARPGROUP = 32, 128


@dataclass(frozen=True)
class SparsePlan:
    format: str = "csr"
    rows: int = 1
    """The rows of a tile, whose sums one thread holds. Where each entry has an output: the entries of a chunk."""
    cols: int = 1
    """The columns of a block."""
    fill: int = 0
    """BCSR keeps the blocks that are at least this many percent full, and the rest as CSR."""
    skew: int = 0
    """Whether a BCSR block is a piece of a diagonal: each of its rows is one column further right."""
    sort: int = 0
    """1 orders the rows by length, 2 by the columns that they share, 3 by a graph's communities, and 4 by those
    and then by length."""
    panel: int = 0
    """Where each entry has an output: the columns that a band of rows finishes before it takes the next."""
    bucket: int = 0
    """A row with more entries than this for each of its sharers moves to a CSR part with more sharers."""
    vector: int = 1
    repeat: int = 1
    """The vectors of a row that a thread holds."""
    unroll: int = 1
    threads: int = 1
    """On a CPU, the threads in all. On a GPU, those of a CTA."""
    lanes: int = 1
    """GPU: the threads across a row's width."""
    sharers: int = 1
    """GPU: the groups of lanes that split a tile's entries."""
    cluster: int = 1
    """GPU: the CTAs that share the longest rows, and add them up through DSM."""
    shares: int = 0
    """GPU, where each entry has an output: CTAs that take equal runs of the chunks. With 0, each group takes one."""
    multicast_matrix: int = 1
    """Dense: the CTAs, each with its own strip, that one load of a block serves."""
    multicast_operand: int = 1
    """Dense: the CTAs, each with its own rows, that one load of the dense operand serves."""
    tensor_cores: int = 0
    """1 at full accuracy, and 2 for float32 rounded to TF32. A CPU's are AMX."""
    strips_outside: int = 0
    """Whether all rows are done for one strip of the width before the next. A CPU works from a copy of it,
    and with 2 its threads take different strips."""
    stream: int = 0
    """CPU: whether stores bypass the cache."""
    scalar_loads: int = 0
    """CPU, for slices: a vector is filled by a load for each row, from 16-bit offsets where a pattern allows them."""
    prefetch: int = 0
    """CPU, for CSR with a width: how many entries ahead the dense operand's row is asked for."""
    offsets: int = 0
    """GPU, for slices: columns are 16-bit offsets where a pattern allows them."""
    bitmaps: int = 0
    """GPU, for 16-bit blocks on tensor cores: only the entries are stored, with a bit for each place."""
    bands: int = 0
    """Staged: about how many bands the rows are cut into, at the least."""
    held_kb: int = 0
    """Staged: the shared memory for rows of the dense operand."""

    @property
    def has_offsets(self) -> bool:
        return bool(self.offsets or self.scalar_loads)

    @property
    def uses_amx(self) -> bool:
        """A GPU's tensor cores have lanes, but for the dense format."""
        return bool(self.tensor_cores) and self.lanes == 1 and not self.is_dense

    @property
    def is_staged(self) -> bool:
        return isinstance(self.level, Staged)

    @property
    def level(self) -> Level:
        """The one under its tiles."""
        return Level() if self.format == _EMPTY else FORMATS[self.format].below

    @property
    def is_dense(self) -> bool:
        """Whether its kernel is a GEMM's."""
        return isinstance(self.level, DenseBlocks)

    def __str__(self) -> str:
        if self.is_dense:
            return f"dense, {self.unroll} stages of {gemm_plan(self)}"
        tile = f" {self.rows}x{self.cols}" if self.level.has_blocks else f" {self.rows}" if self.rows > 1 else ""
        parts = {
            f"{self.format.upper()}{tile}": True,
            f"blocks under {self.fill}% full as CSR": self.fill,
            "blocks along diagonals": self.skew,
            f"rows sorted by {_ORDERS[min(self.sort, len(_ORDERS)) - 1]}": self.sort,
            f"{self.bands} bands or more, each with {self.held_kb} KB of the operand in shared memory": self.bands,
            "16-bit offsets": self.offsets,
            "bitmaps": self.bitmaps,
            f"panels of {self.panel} columns": self.panel,
            f"length buckets from {self.bucket * self.sharers}": self.bucket,
            "AMX" if self.uses_amx else "tensor cores" + " in TF32" * (self.tensor_cores == 2): self.tensor_cores,
            f"{self.lanes} lanes a row": self.lanes > 1 and not (self.tensor_cores and self.level.has_blocks),
            f"{self.repeat} x {self.vector} wide": self.repeat * self.vector > 1,
            f"{self.sharers} sharers": self.sharers > 1,
            f"{'long rows' if self.bucket else 'tiles'} over {self.cluster} CTAs": self.cluster > 1,
            f"{self.shares} equal shares": self.shares,
            "strip by strip" if self.strips_outside == 1 else "strips shared out": self.strips_outside,
            f"prefetching {self.prefetch} ahead": self.prefetch,
            "streaming stores": self.stream,
            "scalar loads": self.scalar_loads,
            f"{self.threads} thread{'s' * (self.threads > 1)}": True,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


@dataclass(frozen=True)
class Part:
    """Some of the rows, in a format of their own."""

    plan: SparsePlan
    longest: int | None
    """It takes the rows up to this length that no earlier part has."""
    listed: bool
    """Whether it stores its rows' numbers."""


def parts(plan: SparsePlan, on_gpu: bool) -> list[Part]:
    """The length buckets. Each has four times the sharers of the one before; the last has a whole cluster."""
    ladder = [plan]
    rest = replace(plan, format="csr", rows=1, cols=1, fill=0, skew=0, tensor_cores=0, offsets=0, bitmaps=0)
    if plan.bucket and not on_gpu:
        ladder.append(rest)
    elif plan.bucket:
        most = plan.threads // plan.lanes
        sharers = [s for s in (4 * plan.sharers, 16 * plan.sharers, 64 * plan.sharers) if s < most] + [most]
        ladder += [replace(rest, sharers=s) for s in sharers + [most * plan.cluster] * (plan.cluster > 1)]
    if plan.is_staged:  # a band's warps never meet, so a row that needs more than one is left to CSR
        ladder = [replace(each, format="staged") if each.lanes * each.sharers <= WARP else each for each in ladder]
    is_compressed = FORMATS[plan.format].is_compressed
    listed = len(ladder) > 1 or bool(plan.sort) or is_compressed or plan.is_staged
    found = [Part(each, None if each is ladder[-1] else plan.bucket * each.sharers, listed) for each in ladder]
    if is_compressed:  # empty rows have no pointers, but their outputs must still be written
        found.insert(0, Part(replace(rest, format=_EMPTY, sharers=1), 0, True))
    return found


def strip_team(product: SparseProduct, plan: SparsePlan) -> int:
    """The CPU threads that take the same rows, each for strips of its own."""
    strips = ceil_div(product.width, plan.repeat * plan.vector)
    return math.gcd(plan.threads, strips) if plan.strips_outside == 2 else 1


def strip_bytes(product: SparseProduct, plan: SparsePlan) -> int:
    return plan.lanes * plan.repeat * plan.vector * product.itemsize


def held_rows(product: SparseProduct, plan: SparsePlan) -> int:
    """Of the dense operand, in a staged plan's shared memory. One more has zeros."""
    return min(_MOST_HELD, (plan.held_kb << 10) // strip_bytes(product, plan) - 1)


def is_staged_warp(product: SparseProduct, plan: SparsePlan) -> bool:
    """Whether tensor cores take this part's held entries: a warp has one row, and a strip 64 numbers of 16 bits."""
    return (
        plan.is_staged
        and product.itemsize == 2
        and (plan.lanes, plan.sharers, plan.vector, plan.repeat) == (8, 4, 8, 1)
    )


def can_be_staged(product: SparseProduct, architecture: str | None) -> bool:
    factor, lanes = product.factor, [product.lane_index] * bool(product.lane_index)
    is_plain = factor and factor.indices == (*product.col_indices, *lanes) and not product.batch_indices
    is_whole = not (product.projection or product.varying or product.reads_entries or product.has_inner_loops)
    return bool(architecture == HOPPER and is_plain and is_whole and factor and factor.name not in product.wide)


def can_project(product: SparseProduct) -> bool:
    """Whether a GPU's kernel can multiply its rows by the weights, with whole vectors and steps of an mma."""
    if (
        not product.projection
        or product.score
        or product.has_inner_loops
        or product.varying
        or product.dtype == "float64"
    ):
        return False
    vector, cols = mma_vector(product), product.extents[product.projection.index]
    is_rounded = {product.output.name, product.projection.weights.name}.isdisjoint(product.wide)
    return (
        is_rounded and not (product.width % (2 * vector) or cols % vector) and max(product.width, cols) <= _WIDEST_LAYER
    )


def projected_bytes(product: SparseProduct) -> int:
    """Of a reduced row in shared memory. The four rows of half a warp then start in different banks."""
    return round_up(product.width * product.itemsize, 128) + 32


def has_heads_inside(product: SparseProduct) -> bool:
    """Whether a gathered row has every head of the batch side by side, so that neighbouring lanes should take them."""
    last = (*product.col_indices, *product.dense_indices)
    return bool(product.batch_indices) and any(each.indices == last for each in product.dense_operands)


def mma_operand(product: SparseProduct) -> Access | None:
    """The dense operand, if the product is one that tensor cores can do."""
    factor = product.factor
    if (
        not (factor and product.is_plain)
        or product.dtype == "float64"
        or product.width % mma_vector(product)
        or product.has_inner_loops
    ):
        return None
    return (
        factor if product.along_lanes(factor.indices) and not set(factor.indices) & set(product.row_indices) else None
    )


def dot_operands(product: SparseProduct) -> tuple[Access, Access] | None:
    """The row's and the column's operand, if each entry needs a dot product that tensor cores can do."""
    body = product.inner_sum.body if product.inner_sum and product.is_plain else None
    if not isinstance(body, Apply) or body.op != "*" or len(body.args) != 2 or product.dtype == "float64":
        return None
    by_index = {
        tuple(index for index in each.indices if index in product.sparse.indices): each
        for each in body.args
        if isinstance(each, Access) and product.along_lanes(each.indices)
    }
    fits = len(product.col_indices) == 1 and product.width % (4 * mma_vector(product)) == 0
    found = fits and by_index.keys() == {product.row_indices, product.col_indices}
    return (by_index[product.row_indices], by_index[product.col_indices]) if found else None


def mma_strip(plan: SparsePlan) -> int:
    """The columns of the output that a tile on tensor cores has."""
    return 8 * plan.vector * plan.repeat


def gemm_plan(plan: SparsePlan) -> GemmPlan:
    """The dense format's kernel. The matrix is its input, and the dense operand its weights."""
    cluster = (plan.multicast_operand, plan.multicast_matrix, plan.cluster)
    tiles = GemmPlan(plan.rows, mma_strip(plan), plan.cols, *cluster, pipeline=Pipelining(prefetch=0))
    return replace(tiles, multicast_weights=plan.multicast_operand > 1, multicast_input=plan.multicast_matrix > 1)


def dense_footprint(product: SparseProduct, plan: SparsePlan) -> Footprint:
    """For a matrix that just fills the ring, as the same code serves one of any size."""
    size = GemmSize(plan.rows, product.width, plan.unroll * plan.cols * plan.cluster, transposed=True)
    return gemm_footprint(size, gemm_plan(plan))


def can_be_dense(product: SparseProduct, architecture: str | None) -> bool:
    operand = mma_operand(product) if architecture == HOPPER and product.itemsize == 2 else None
    return (
        operand is not None and operand.indices == (*product.col_indices, product.lane_index) and product.batches == 1
    )


def sampled_registers(plan: SparsePlan) -> int:
    """Of a thread that has an output at each entry of a block."""
    sums = plan.rows * plan.repeat // 4
    return 32 + sums + max(2 * sums, (2 + 4 * plan.unroll) * (plan.rows // 8 + plan.repeat))


def inbox_bytes(plan: SparsePlan) -> int:
    """Where a CTA receives its share of a warpgroup's tile from each of the cluster's CTAs."""
    return max(4, plan.cluster) * 16 * mma_strip(plan) * 4 if plan.lanes == WARPGROUP and plan.cluster > 1 else 0
