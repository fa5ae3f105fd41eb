"""Whether a plan can run a product on a device."""

from tvm_dsm.codegen.cta import BARRIER_BYTES
from tvm_dsm.errors import ResourceError, ScheduleError
from tvm_dsm.runtime.device import current_gpu

from .formats.blocks import AMX_ROWS, mma_vector
from .formats.jammed import MOST_JAMMED
from .formats.plan import (
    WARP,
    WARPGROUP,
    SparsePlan,
    can_be_dense,
    can_be_staged,
    can_project,
    dense_footprint,
    dot_operands,
    held_rows,
    inbox_bytes,
    mma_operand,
    mma_strip,
    projected_bytes,
    sampled_registers,
    strip_bytes,
)
from .notation.product import SparseProduct

_MAX_TILE_ROWS, _MAX_SHARES = 64, 4096
_PROJECTED_BYTES = 40 << 10


def check(product: SparseProduct, plan: SparsePlan, architecture: str | None) -> None:
    """Raises ScheduleError if the plan cannot run this product."""
    for rule, broken in (_dense_rules if plan.is_dense else _rules)(product, plan, architecture).items():
        if broken:
            raise ScheduleError(f"{rule}, so this plan does not fit: {plan}.")
    if plan.is_dense and dense_footprint(product, plan).rings[0].stages < plan.unroll:
        raise ResourceError(f"The stages do not fit in shared memory: {plan}.")


def _dense_rules(product: SparseProduct, plan: SparsePlan, architecture: str | None) -> dict[str, object]:
    counts = (plan.repeat, plan.cluster, plan.multicast_matrix, plan.multicast_operand)
    return {
        "The dense format needs sm_90a, a 16-bit type and a plain SpMM": not can_be_dense(product, architecture),
        "A dense block has 64 or 128 rows and columns": {plan.rows, plan.cols} - {64, 128},
        "The dense format has vectors of 4 on tensor cores, and all rows in order in one part": (
            (plan.vector, plan.tensor_cores, plan.sort, plan.bucket, plan.fill) != (4, 1, 0, 0, 0)
        ),
        "Repeats, clusters and multicasts are powers of two": any(n < 1 or n & (n - 1) for n in counts),
        "Each CTA of a cluster ends with at least 16 columns": mma_strip(plan) < 16 * plan.cluster,
        "The ring has 2 to 16 stages": not 2 <= plan.unroll <= 16,
    }


def _rules(product: SparseProduct, plan: SparsePlan, architecture: str | None) -> dict[str, object]:
    sampled, itemsize, level = product.reduction is None, product.itemsize, plan.level
    held = plan.repeat * plan.vector * (1 if sampled else plan.rows)
    counts = (plan.rows, plan.cols, plan.vector, plan.repeat, plan.unroll, plan.threads, plan.lanes, plan.sharers)
    rules: dict[str, object] = {
        "Counts start at 1": min(*counts, plan.cluster) < 1 or min(plan.fill, plan.bucket, plan.panel, plan.shares) < 0,
        "There are five orders of the rows": plan.sort not in range(5),
        "An output at each entry needs CSR, COO in the pattern's order, or BCSR on tensor cores": sampled
        and (
            plan.format not in (("bcsr", "csr") if plan.tensor_cores else ("csr", "coo"))
            or plan.bucket + plan.fill + (plan.format != "csr") * plan.panel + (plan.format == "coo") * plan.sort
        ),
        f"Up to {_MAX_SHARES} shares are for the chunks of an output at each entry, on a GPU": plan.shares
        > (_MAX_SHARES if sampled and architecture and not level.has_blocks else 0),
        "Panels are for an output at each entry": plan.panel and not (sampled and product.col_indices),
        "CSF needs two reduced sparse indices; BCSR, CSC and jamming one": not level.fits(len(product.coordinates)),
        "Blocks and columns have no room for an entry that repeats": product.keeps_repeats
        and plan.format in ("bcsr", "csc", "dense", "jammed"),
        f"A CPU jams up to {MOST_JAMMED} rows, of a product with a width": plan.format == "jammed"
        and (architecture or plan.rows > MOST_JAMMED or not product.lane_index),
        "A CPU prefetches up to 64 entries ahead, in CSR with a width": plan.prefetch
        and (architecture or plan.format != "csr" or not (product.lane_index and 0 < plan.prefetch <= 64)),
        "Only a CPU's threads share out strips": plan.strips_outside not in range(2 if architecture else 3),
        "A softmax needs CSR, and one strip of columns at a time": product.score
        and (plan.format not in ("csr", "dcsr") or plan.strips_outside),
        "A width that varies rules out copies, streaming stores and a GPU's vectors": product.lane_index
        in product.varying
        and (plan.strips_outside or plan.stream or (architecture and plan.vector > 1)),
        "CSR, DCSR and CSF have one row in a tile": plan.rows > 1 and not sampled and "row" not in dict(level.loops),
        "Diagonal blocks have one column, and a fill for those at the edges": plan.skew
        and (plan.cols > 1 or not plan.fill or plan.tensor_cores),
        "Only BCSR has columns and a fill": not level.has_blocks and (plan.cols > 1 or plan.fill),
        f"A tile has at most {_MAX_TILE_ROWS} rows and columns": not sampled
        and max(plan.rows, plan.cols) > _MAX_TILE_ROWS,
        "A dense reduction inside a term rules out vectors": product.has_inner_loops and plan.vector > 1,
        "Streaming stores need whole vectors of an output's last axis": plan.stream
        and (
            sampled
            or product.wide
            or product.output.indices[-1:] != (product.lane_index,)
            or plan.vector * itemsize not in (16, 32, 64, 128, 256)
        ),
        "TVM widens bfloat16 in a CPU's registers, so it cannot be streamed": plan.stream
        and product.dtype == "bfloat16",
        "Scalar loads are for a CPU's slices, of an even number of rows with no width": plan.scalar_loads
        and (
            architecture or product.lane_index or plan.rows % 2 or not (level.interleaves_rows and product.col_indices)
        ),
        "Offsets are for a GPU's slices, of an even number of rows": plan.offsets
        and not (architecture and level.interleaves_rows and product.col_indices and plan.rows % 2 == 0),
        "Bitmaps are for the blocks of a 16-bit SpMM on tensor cores": plan.bitmaps
        and not (plan.tensor_cores and level.has_blocks and itemsize == 2 and not sampled),
        "Only a staged plan has bands and holds rows": not plan.is_staged and (plan.bands or plan.held_kb),
        "A staged plan needs sm_90a, and a plain SpMV or SpMM": plan.is_staged
        and not can_be_staged(product, architecture),
        "A layer on chip needs a GPU, and CSR with whole rows of 16-byte vectors in a CTA": product.projection
        and not (
            architecture
            and can_project(product)
            and plan.format in ("csr", "dcsr")
            and (plan.cluster, plan.vector) == (1, mma_vector(product))
            and product.width <= plan.lanes * plan.repeat * plan.vector
            and plan.threads // plan.lanes * projected_bytes(product) <= _PROJECTED_BYTES
        ),
        "A thread holds too many sums": held > (1024 if architecture is None else 128) and not plan.tensor_cores,
        "Only the dense format has multicast": (plan.multicast_matrix, plan.multicast_operand) != (1, 1),
        "Unrolling goes up to 16": plan.unroll > 16,
    }
    if architecture is None:
        rules["A CPU has no lanes, sharers or clusters"] = plan.lanes * plan.sharers * plan.cluster > 1
        rules[
            "AMX takes a plain SpMM in bfloat16, in place, as blocks of 16 or 32 x 1 and one or two vectors of 16"
        ] = plan.tensor_cores and not (
            mma_operand(product)
            and (product.dtype, plan.format, plan.cols, plan.vector) == ("bfloat16", "bcsr", 1, AMX_ROWS)
            and (plan.tensor_cores, plan.strips_outside, plan.bitmaps) == (1, 0, 0)
            and plan.rows in (AMX_ROWS, 2 * AMX_ROWS)
            and plan.repeat <= 2
        )
    else:
        rules |= _gpu_rules(product, plan, architecture)
    return rules


def _gpu_rules(product: SparseProduct, plan: SparsePlan, architecture: str) -> dict[str, object]:
    powers = (plan.threads, plan.lanes, plan.sharers, plan.cluster, plan.vector)
    version, group = int(architecture[3:].rstrip("af")), plan.lanes * plan.sharers
    rules: dict[str, object] = {
        "Threads, lanes, sharers, clusters and vectors are powers of two": any(n & (n - 1) for n in powers),
        "A CTA has 32 to 512 threads, or 1,024 with shares or bands": not WARP
        <= plan.threads
        <= (1024 if plan.shares or plan.bands else 512),
        "A vector has at most 16 bytes, and divides the width": plan.vector * product.itemsize > 16
        or product.width % plan.vector,
        "A cluster needs sm_90a, and has at most 8 CTAs": plan.cluster > (8 if version == 90 else 1),
        "Streaming stores are for a CPU": plan.stream,
        "Strips are for a sum over the entries": plan.strips_outside and product.reduction is None,
        "Tensor cores need sm_80, a plain product, vectors of 16 bytes and blocks of one column": plan.tensor_cores
        and (
            version < 80
            or (mma_operand(product) or dot_operands(product)) is None
            or (plan.cols, plan.vector) != (1, mma_vector(product))
            or plan.tensor_cores > (2 if product.dtype == "float32" else 1)
        ),
    }
    if plan.is_staged:
        rules |= {
            "A staged row has one warp at most, and no cluster": group > WARP or plan.cluster > 1,
            "Held rows are copied in words, with a thread for each vector and each word of a row": (
                plan.vector * product.itemsize < 4
                or plan.repeat & (plan.repeat - 1)
                or strip_bytes(product, plan) > 4 * plan.threads
            ),
            "A staged plan has bands, and holds rows in the shared memory that there is": plan.bands < 1
            or held_rows(product, plan) < 1
            or (plan.held_kb << 10) + 2 * BARRIER_BYTES > current_gpu().shared_per_cta,
            "A staged plan's sums and quads fit in its registers": plan.threads
            * (36 + (2 * plan.repeat * plan.vector + 3 * plan.unroll) * max(1, product.itemsize // 4))
            > 65536 + 4 * plan.threads,
        }
    if plan.tensor_cores and not plan.level.has_blocks:
        return rules | {
            "Without BCSR, tensor cores take a 16-bit dot product at each entry": product.reduction is not None
            or product.itemsize != 2,
            "4 to 16 lanes and their sharers fill a warp, alone": not 4 <= plan.lanes <= 16
            or (group, plan.cluster) != (WARP, 1),
            "The lanes cover the width in up to 16 whole steps": product.width % (8 * plan.lanes)
            or product.width > 128 * plan.lanes,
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
            > current_gpu().shared_per_cta,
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
