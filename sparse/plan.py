"""A sparse plan: a format, which is a stack of levels, and the decisions of the loops over it."""

from dataclasses import dataclass, replace

from tvm_dsm.dataflow.footprint import BARRIER_BYTES
from tvm_dsm.errors import ScheduleError
from tvm_dsm.hardware import H100

from .notation import Access, Apply
from .product import Product

Level = tuple[str, str]
"""An axis ("row" or "col"), and how it is stored."""

_ROW, _COL = ("row", "dense"), ("col", "compressed")
FORMATS: dict[str, tuple[Level, ...]] = {
    "csr": (_ROW, _COL),
    "dcsr": (("row", "compressed"), _COL),
    "csf": (_ROW, _COL, _COL),
    "coo": (_ROW, ("row", "coordinate"), ("col", "coordinate")),
    "csc": (_ROW, _COL, ("row", "compressed")),
    "ell": (_ROW, ("col", "fixed"), _ROW),
    "sell": (_ROW, ("col", "padded"), _ROW),
    "bcsr": (_ROW, _COL, _ROW, ("col", "dense")),
}
"""Outermost first. The outer row level counts tiles of `rows` rows; "fixed" and "padded" lists have one length
throughout the matrix, or throughout a tile."""

PADDED = ("ell", "sell", "bcsr")
WARP, WARPGROUP = 32, 128
_MAX_TILE_ROWS = 64


@dataclass(frozen=True)
class Plan:
    format: str = "csr"
    rows: int = 1
    """The rows of a tile, whose sums one thread holds. Where each entry has an output: the entries of a piece."""
    cols: int = 1
    """The columns of a BCSR block."""
    fill: int = 0
    """BCSR keeps the blocks that are at least this many percent full, and the rest as CSR."""
    skew: int = 0
    """Whether a BCSR block is a piece of a diagonal: each of its rows is one column further right."""
    sort: int = 0
    """1 orders the rows by length, and 2 by the columns that they share."""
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
    tensor_cores: int = 0
    """GPU: 1 at full accuracy, and 2 for float32 rounded to TF32."""
    strips_outside: int = 0
    """Whether all rows are done for one strip of the width before the next. A CPU works from a copy of it."""
    stream: int = 0
    """CPU: whether stores bypass the cache."""

    def __str__(self) -> str:
        tile = f" {self.rows}x{self.cols}" if self.format == "bcsr" else f" {self.rows}" if self.rows > 1 else ""
        parts = {
            f"{self.format.upper()}{tile}": True,
            f"blocks under {self.fill}% full as CSR": self.fill,
            "blocks along diagonals": self.skew,
            f"rows sorted by {'length' if self.sort == 1 else 'their columns'}": self.sort,
            f"panels of {self.panel} columns": self.panel,
            f"length buckets from {self.bucket * self.sharers}": self.bucket,
            "tensor cores" + " in TF32" * (self.tensor_cores == 2): self.tensor_cores,
            f"{self.lanes} lanes a row": self.lanes > 1 and not self.tensor_cores,
            f"{self.repeat} x {self.vector} wide": self.repeat * self.vector > 1,
            f"{self.sharers} sharers": self.sharers > 1,
            f"{'long rows' if self.bucket else 'tiles'} over {self.cluster} CTAs": self.cluster > 1,
            "strip by strip": self.strips_outside,
            "streaming stores": self.stream,
            f"{self.threads} thread{'s' * (self.threads > 1)}": True,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


@dataclass(frozen=True)
class Part:
    """Some of the rows, in a format of their own."""

    plan: Plan
    longest: int | None
    """It takes the rows up to this length that no earlier part has."""
    listed: bool
    """Whether it stores its rows' numbers."""


def parts(plan: Plan, on_gpu: bool) -> list[Part]:
    """The length buckets. Each has four times the sharers of the one before; the last has a whole cluster."""
    ladder = [plan]
    rest = replace(plan, format="csr", rows=1, cols=1, fill=0, skew=0, tensor_cores=0)
    if plan.bucket and not on_gpu:
        ladder.append(rest)
    elif plan.bucket:
        most = plan.threads // plan.lanes
        sharers = [s for s in (4 * plan.sharers, 16 * plan.sharers, 64 * plan.sharers) if s < most] + [most]
        ladder += [replace(rest, sharers=s) for s in sharers + [most * plan.cluster] * (plan.cluster > 1)]
    listed = len(ladder) > 1 or bool(plan.sort) or plan.format == "dcsr"
    found = [Part(each, None if each is ladder[-1] else plan.bucket * each.sharers, listed) for each in ladder]
    if plan.format == "dcsr":  # empty rows have no pointers, but their outputs must still be written
        found.insert(0, Part(replace(rest, format="empty", sharers=1), 0, True))
    return found


def mma_operand(product: Product) -> Access | None:
    """The dense operand, if the product is one that tensor cores can do."""
    body = product.reduction.body if product.reduction and product.reduction.op == "sum" else None
    if not isinstance(body, Apply) or body.op != "*" or len(body.args) != 2 or product.dtype == "float64":
        return None
    other = body.args[0] if body.args[1] == product.sparse else body.args[1]
    if product.sparse not in body.args or not isinstance(other, Access) or len(product.col_indices) != 1:
        return None
    whole_vectors = product.width % mma_vector(product) == 0 and not product.has_inner_loops
    return (
        other
        if whole_vectors and product.along_lanes(other.indices) and not set(other.indices) & set(product.row_indices)
        else None
    )


def dot_operands(product: Product) -> tuple[Access, Access] | None:
    """The row's and the column's operand, if each entry needs a dot product that tensor cores can do."""
    body = product.inner_sum.body if product.inner_sum else None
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


def mma_vector(product: Product) -> int:
    """The elements in 16 bytes. An mma sums twice as many columns."""
    return 4 if product.dtype == "float32" else 8


def mma_strip(plan: Plan) -> int:
    """The columns of the output that a tile on tensor cores has."""
    return 8 * plan.vector * plan.repeat


def sampled_registers(plan: Plan) -> int:
    """Of a thread that has an output at each entry of a block."""
    sums = plan.rows * plan.repeat // 4
    return 32 + sums + max(2 * sums, (2 + 4 * plan.unroll) * (plan.rows // 8 + plan.repeat))


def inbox_bytes(plan: Plan) -> int:
    """Where a CTA receives its share of a warpgroup's tile from each of the cluster's CTAs."""
    return max(4, plan.cluster) * 16 * mma_strip(plan) * 4 if plan.lanes == WARPGROUP and plan.cluster > 1 else 0


def check(product: Product, plan: Plan, architecture: str | None) -> None:
    """Raises ScheduleError if the plan cannot run this product."""
    sampled, itemsize = product.reduction is None, product.itemsize
    held = plan.repeat * plan.vector * (1 if sampled else plan.rows)
    counts = (plan.rows, plan.cols, plan.vector, plan.repeat, plan.unroll, plan.threads, plan.lanes, plan.sharers)
    rules: dict[str, object] = {
        "Counts start at 1": min(*counts, plan.cluster) < 1 or min(plan.fill, plan.bucket, plan.panel) < 0,
        "There are three orders of the rows": plan.sort not in range(3),
        "An output at each entry needs CSR, COO in the pattern's order, or BCSR on tensor cores": sampled
        and (
            plan.format not in (("bcsr",) if plan.tensor_cores else ("csr", "coo"))
            or plan.bucket + plan.fill + (plan.format != "csr") * plan.panel + (plan.format == "coo") * plan.sort
        ),
        "Panels are for an output at each entry": plan.panel and not (sampled and product.col_indices),
        "CSF needs two reduced sparse indices": plan.format == "csf" and len(product.col_indices) < 2,
        "BCSR and CSC need one reduced sparse index": plan.format in ("bcsr", "csc") and len(product.col_indices) != 1,
        "CSR, DCSR and CSF have one row in a tile": plan.format in ("csr", "dcsr", "csf")
        and plan.rows > 1
        and not sampled,
        "Diagonal blocks have one column, and a fill for those at the edges": plan.skew
        and (plan.cols > 1 or not plan.fill or plan.tensor_cores),
        "Only BCSR has columns and a fill": plan.format != "bcsr" and (plan.cols > 1 or plan.fill),
        f"A tile has at most {_MAX_TILE_ROWS} rows and columns": not sampled
        and max(plan.rows, plan.cols) > _MAX_TILE_ROWS,
        "A dense reduction inside a term rules out vectors": product.has_inner_loops and plan.vector > 1,
        "Streaming stores need whole vectors of an output's last axis": plan.stream
        and (sampled or product.output.indices[-1:] != (product.lane_index,) or plan.vector * itemsize % 16),
        "TVM widens bfloat16 in a CPU's registers, so it cannot be streamed": plan.stream
        and product.dtype == "bfloat16",
        "A thread holds too many sums": held > (1024 if architecture is None else 128) and not plan.tensor_cores,
        "Unrolling goes up to 16": plan.unroll > 16,
    }
    if architecture is None:
        rules["A CPU has no lanes, sharers, clusters or tensor cores"] = (
            plan.lanes * plan.sharers * plan.cluster > 1 or plan.tensor_cores > 0
        )
    else:
        rules |= _gpu_rules(product, plan, architecture)
    for rule, broken in rules.items():
        if broken:
            raise ScheduleError(f"{rule}, so this plan does not fit: {plan}.")


def _gpu_rules(product: Product, plan: Plan, architecture: str) -> dict[str, object]:
    powers = (plan.threads, plan.lanes, plan.sharers, plan.cluster, plan.vector)
    version, group = int(architecture[3:].rstrip("af")), plan.lanes * plan.sharers
    rules: dict[str, object] = {
        "Threads, lanes, sharers, clusters and vectors are powers of two": any(n & (n - 1) for n in powers),
        "A CTA has 32 to 512 threads": not WARP <= plan.threads <= 512,
        "A vector has at most 16 bytes, and divides the width": plan.vector * product.itemsize > 16
        or product.width % plan.vector,
        "A cluster needs sm_90a, and has at most 8 CTAs": plan.cluster > (8 if version == 90 else 1),
        "Streaming stores are for a CPU": plan.stream,
        "Strips are for a sum over the entries": plan.strips_outside and product.reduction is None,
        "Tensor cores need sm_80, a plain product, and BCSR blocks of one column": plan.tensor_cores
        and (
            version < 80
            or (mma_operand(product) or dot_operands(product)) is None
            or (plan.format, plan.cols, plan.vector) != ("bcsr", 1, mma_vector(product))
            or plan.tensor_cores > (2 if product.dtype == "float32" else 1)
        ),
    }
    if plan.tensor_cores and product.reduction is None:
        return rules | {
            "A warp takes 16 or 32 rows, and up to 64 columns, alone": (group, plan.lanes, plan.cluster)
            != (WARP, WARP, 1)
            or plan.rows not in (16, 32)
            or plan.repeat > 8,
            "The unrolled steps divide the width": product.width % (4 * plan.vector * plan.unroll),
            "A warp's sums and operands fit in its registers": sampled_registers(plan)
            > min(255, 65536 // plan.threads),
        }
    if plan.lanes == WARPGROUP:
        return rules | {
            "A warpgroup needs sm_90a's tensor cores, a 16-bit type and 64 rows, with no other part": version != 90
            or (plan.tensor_cores, product.itemsize, plan.rows, plan.fill, plan.bucket) != (1, 2, 64, 0, 0),
            "A tile's warpgroups fit in a CTA, or fill a cluster": group > plan.threads
            if plan.cluster == 1
            else plan.threads < WARPGROUP or group != plan.threads * plan.cluster,
            "A warpgroup's sums and blocks fit in its registers": plan.repeat > 4
            or 32 * plan.repeat + 5 * plan.unroll + 48 > min(255, 65536 // plan.threads),
            "The gathered rows fit in shared memory": inbox_bytes(plan)
            + BARRIER_BYTES
            + 16 * plan.threads * plan.repeat * max(8, plan.unroll)
            > H100.shared_per_cta,
        }
    return rules | {
        "A row has at most 32 lanes": plan.lanes > WARP,
        "A tile's lanes and sharers fit in a CTA": group > plan.threads,
        "A cluster needs length buckets": plan.cluster > 1 and not plan.bucket,
        "Sharers in several warps hold too many sums to add in shared memory": group > WARP
        and not plan.tensor_cores
        and plan.threads * plan.rows * plan.repeat * plan.vector > 12288,
        "A warp's tensor cores take 16 or 32 rows, and one strip": plan.tensor_cores
        and ((plan.lanes, plan.repeat) != (WARP, 1) or plan.rows not in (16, 32)),
    }
