"""The knobs of a sparse product on a CPU or a GPU, and the plan that each choice of them means."""

import contextlib
import functools
import math
import random
import sys
from collections.abc import Mapping, Sequence

import numpy as np
from tvm.s_tir import Schedule
from tvm.target import Target, codegen

from tvm_dsm.errors import OptionError, ScheduleError
from tvm_dsm.ir.arithmetic import ceil_div
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.ir.loops import Expr
from tvm_dsm.runtime.device import current_gpu
from tvm_dsm.runtime.target import HOPPER, cores_of, gpu_architecture, vector_bytes
from tvm_dsm.search.family import Options
from tvm_dsm.space.choice import Choice, Estimate, Knobs, Surroundings
from tvm_dsm.space.pins import narrowed, upto
from tvm_dsm.sparse.cpu.cost import cpu_estimate
from tvm_dsm.sparse.formats.blocks import AMX_ROWS, mma_vector
from tvm_dsm.sparse.formats.loads import Loads
from tvm_dsm.sparse.formats.ordering import BY_COLUMNS, BY_COMMUNITIES, BY_LOCAL_LENGTH
from tvm_dsm.sparse.formats.plan import (
    FORMATS,
    WARP,
    WARPGROUP,
    SparsePlan,
    can_be_dense,
    can_be_staged,
    dot_operands,
    mma_operand,
    strip_team,
)
from tvm_dsm.sparse.formats.statistics import Statistics
from tvm_dsm.sparse.gpu.cost import gpu_estimate
from tvm_dsm.sparse.legality import check
from tvm_dsm.sparse.notation.parser import IndexReduction, walk
from tvm_dsm.sparse.notation.product import SparseProduct
from tvm_dsm.sparse.schedule import state_plan

_POWERS = tuple(1 << n for n in range(10))
_DRAWS, _LEGAL_DRAWS, _STARTS = 600, 80, 30
_SECTOR, _LINE = 32, 64  # bytes
_LARGE_OPERAND = 1 << 21  # bytes; a smaller one stays in a cache in any order
_SMALLEST_L2 = 1 << 18  # bytes for each core of a CPU
_MANY_ENTRIES = 1 << 20
_LARGE_MATRIX = 1 << 24  # bytes, from which a GPU's time goes into reading it


class SparseSpace:
    """A sketch for each format. Every plan gives the same bits on every run."""

    version = "sparse2"
    uncertainty = 0.08

    def __init__(self, product: SparseProduct, statistics: Statistics, target: Target, options: Options) -> None:
        self.product, self._architecture = product, gpu_architecture(target)
        self._hardware = _hardware(target)
        self.loads = Loads(product, statistics, bool(self._architecture))
        loops = _gpu_loops(product, self._architecture) if self._architecture else _cpu_loops(product, self._hardware)
        sketches = {name: loops | knobs for name, knobs in _formats(product, loops).items()}
        if self._architecture and self._architecture != "sm_75":
            sketches |= _tensor_cores(product, sketches.get("bcsr", loops), self._architecture, options.allow_tf32)
            sketches |= _dot_chunks(product, sketches["csr"])
        elif product.dtype == "bfloat16" and mma_operand(product) and _has_amx(target) and not product.keeps_repeats:
            tiles = {
                "rows": (16, 32),
                "cols": (1,),
                "vector": (AMX_ROWS,),
                "repeat": upto((1, 2), product.width / AMX_ROWS),
            }
            sketches["bcsr+amx"] = tiles | {
                "threads": loops["threads"],
                "fill": (0, 10),
                "sort": (0, 2),
                "tensor_cores": (1,),
            }
        if can_be_dense(product, self._architecture) and statistics.entries:
            sketches["dense"] = _dense(product)
        if product.inner_sum and not (self._architecture or product.reduction):
            together = {"rows": (32, 64, 256), "repeat": loops["repeat"][:2], "unroll": (4, 8)}
            sketches |= {f"{name}+unrolled": sketches[name] | together for name in ("csr", "coo")}
        if self.loads.cols * self.loads.row_bytes >= _LARGE_OPERAND:
            if "strips_outside" in loops and product.lane_index and not self._architecture:
                sketches["csr+prefetch"] = sketches["csr"] | {"strips_outside": (0,), "prefetch": (4, 8, 16)}
            if "csr+unrolled" in sketches:
                sketches["csr+prefetch"] = loops | {"rows": (256,), "unroll": (2, 4, 8), "prefetch": (4, 8)}
            for knobs in sketches.values():
                if self.loads.cols == statistics.rows and BY_COLUMNS in knobs.get("sort", ()):
                    knobs["sort"] += (BY_COMMUNITIES, BY_LOCAL_LENGTH) if self._architecture else (BY_COMMUNITIES,)
            if can_be_staged(product, self._architecture) and statistics.entries:
                sketches["staged"] = _staged(product, loops, self.loads.cols == statistics.rows)
        is_streamed = bool(self._architecture) and self.loads.least_bytes > _LARGE_MATRIX
        if is_streamed and "sell" in sketches and product.col_indices and not product.lane_index:
            sketches["sell+offsets"] = sketches["sell"] | {"offsets": (1,)}
        for name in ("bcsr+tensor_cores", "bcsr+warpgroups"):
            if name in sketches and product.itemsize == 2 and product.reduction:
                sketches[f"{name}+bitmaps"] = sketches[name] | {"bitmaps": (1,)}
        self.sketches: Mapping[str, Knobs] = narrowed(sketches, given := options.pins or {}, "format")
        # These have never won. They stay sketches so that their records count, and are searched only if asked for.
        pins = {"csc": "format"} | ({"bcsr+diagonals": "skew"} if self._architecture and not is_streamed else {})
        pins |= {name: "bitmaps" for name in self.sketches if name.endswith("+bitmaps")}
        searched = [name for name in self.sketches if name not in pins or pins[name] in given]
        kept = {name: self.sketches[name] for name in searched or self.sketches}
        if self._architecture and (diagonals := kept.get("bcsr+diagonals")):
            # A thread reads its block alone, and should find it in one sector.
            heights = tuple(n for n in diagonals["rows"] if n * product.itemsize <= _SECTOR)
            kept["bcsr+diagonals"] = {**diagonals, "rows": heights or diagonals["rows"]}
        has_dots = product.score and any(isinstance(each, IndexReduction) for each in walk(product.score))
        if self._architecture and has_dots and statistics.entries > _MANY_ENTRIES and "unroll" not in given:
            # The registers of a second entry's rows cost more warps than its loads make up for.
            kept = {name: {**knobs, "unroll": (1,)} for name, knobs in kept.items()}
        stays_in_l2 = self.loads.output_bytes < _SMALLEST_L2 * self._hardware["cores"]
        rows_share_lines = self.loads.row_bytes % _LINE
        if (stays_in_l2 or rows_share_lines) and "stream" not in given:
            kept = {name: {**knobs, "stream": (0,)} if "stream" in knobs else knobs for name, knobs in kept.items()}
        self.searched: Mapping[str, Knobs] = kept

    def plan(self, choice: Choice) -> SparsePlan:
        plan = self._checked(choice)
        self.loads.of(plan)
        return plan

    def estimate(self, choice: Choice) -> Estimate:
        plan = self._checked(choice)
        return Estimate(*(gpu_estimate if self._architecture else cpu_estimate)(self.loads, plan), not plan.is_staged)

    def surroundings(self) -> Surroundings:
        return Surroundings(self._hardware, self.loads.statistics.summary(), self.loads.statistics.images())

    def schedule(self, sch: Schedule, knobs: Mapping[str, Expr], sketch: str) -> None:
        state_plan(sch, self.product, sketch.partition("+")[0], knobs)

    def features(self, choice: Choice) -> Mapping[str, np.ndarray]:
        p = _plan(choice)
        counts = [p.rows, p.cols, p.vector, p.repeat, p.unroll, p.threads, p.lanes, p.sharers, p.cluster]
        counts += [p.multicast_matrix, p.multicast_operand, 1 + p.bucket]
        sizes = [*map(math.log2, (*counts, 1 + p.panel / 16)), p.fill / 25]
        sizes += [math.log2(p.bands / 256), math.log2(p.held_kb / 110)] if p.is_staged else [0, 0]
        flags = [
            p.offsets,
            p.bitmaps,
            *(p.sort == n for n in (1, 2, 3, 4)),
            p.stream,
            p.strips_outside > 0,
            p.tensor_cores,
            p.skew,
        ]
        amounts = [*flags, p.shares > 0, math.log2(1 + p.prefetch) / 8, math.log2(strip_team(self.product, p)) / 4]
        vector = np.array([*sizes, *amounts, *(p.format == name for name in FORMATS)], float)
        memory = np.array([*amounts, math.log2(p.threads) * (not self._architecture)], float)
        # Each format errs in its own way.
        return {"loops": vector, "memory": 4 * memory, choice.sketch: vector}

    def starts(self) -> Sequence[Choice]:
        return self._starts

    @functools.cached_property
    def _starts(self) -> list[Choice]:
        """The best of each sketch's random draws."""
        rng, found = random.Random(0), []
        for sketch, knobs in self.searched.items():
            times = dict[Choice, float]()
            choice = Choice.of(sketch, {name: options[0] for name, options in knobs.items()})
            for _ in range(min(_DRAWS, 8 * math.prod(map(len, knobs.values())))):
                with contextlib.suppress(ScheduleError):
                    times[choice] = times.get(choice) or self.estimate(choice).time_us
                if len(times) == _LEGAL_DRAWS:
                    break
                choice = Choice.of(sketch, {name: rng.choice(options) for name, options in knobs.items()})
            found += sorted(times, key=times.__getitem__)[:_STARTS]
        if not found:
            raise OptionError("No plan in the given space fits this pattern: each is illegal, or pads too much.")
        return found

    def _checked(self, choice: Choice) -> SparsePlan:
        plan = _plan(choice)
        check(self.product, plan, self._architecture)
        return plan


def _plan(choice: Choice) -> SparsePlan:
    return SparsePlan(choice.sketch.partition("+")[0], **dict(choice.values))


def _hardware(target: Target) -> dict[str, float]:
    if gpu_architecture(target):
        return current_gpu().features
    gathers = int(codegen.target_has_features("fast-gather", target))
    return {"gpu": 0, "cores": cores_of(target), "vector_bytes": vector_bytes(target), "fast_gather": gathers}


def _has_amx(target: Target) -> bool:
    return target.kind.name == "llvm" and sys.platform == "linux" and codegen.target_has_features("amx-bf16", target)


def _tensor_cores(
    product: SparseProduct, bcsr: Knobs, architecture: str, allow_tf32: bool
) -> dict[str, dict[str, tuple[int, ...]]]:
    modes = (1, 2) if allow_tf32 and product.dtype == "float32" else (1,)
    common = {**bcsr, "cols": (1,), "vector": (mma_vector(product),), "sort": (0, 1, 2), "tensor_cores": modes}
    if dot_operands(product):
        blocks = {"rows": (16, 32), "repeat": (1, 2, 4, 8), "unroll": (1, 2, 4), "threads": (64, 128, 256)}
        return {"bcsr+tensor_cores": common | blocks | {"sort": (0, 2), "lanes": (WARP,), "sharers": (1,)}}
    if not mma_operand(product):
        return {}
    sketches = {"bcsr+tensor_cores": common | {"rows": (16, 32), "fill": (0, 10), "repeat": (1,), "lanes": (WARP,)}}
    if architecture == HOPPER and product.itemsize == 2:
        sketches["bcsr+warpgroups"] = common | {
            "rows": (64,),
            "fill": (0,),
            "bucket": (0,),
            "lanes": (WARPGROUP,),
            "repeat": upto((1, 2, 4), product.width / 64),
            "unroll": (2, 4, 8, 16),
            "threads": (128, 256, 512),
            "sharers": _POWERS[:6],
        }
    return sketches


def _dot_chunks(product: SparseProduct, csr: Knobs) -> dict[str, dict[str, tuple[int, ...]]]:
    """For a dot product at each entry: on tensor cores, and with a CTA for each SM, whose L1 then sees more reuse."""
    if not dot_operands(product):
        return {}
    shares = {"threads": (1024,), "shares": (current_gpu().sms,), "panel": (0,), "tensor_cores": (0, 1)}
    if product.itemsize != 2:
        return {"csr+shares": {**csr, **shares, "tensor_cores": (0,)}}
    dots = {"vector": (8,), "lanes": (4, 8, 16), "sharers": (2, 4, 8), "tensor_cores": (1,)}
    return {"csr+shares": {**csr, **shares}, "csr+tensor_cores": {**csr, **dots}}


def _staged(product: SparseProduct, loops: Knobs, is_square: bool) -> dict[str, tuple[int, ...]]:
    """Half of an SM's shared memory or all of it. A strip of 128 bytes or more meets no bank twice."""
    lanes = tuple(n for n in loops["lanes"] if n >= min(8, loops["lanes"][-1]))[:2]
    own = {"vector": loops["vector"][-1:], "lanes": lanes, "repeat": loops["repeat"][:2], "unroll": (1, 2, 4)}
    own |= {"threads": (512, 1024), "sharers": upto(_POWERS[:6], WARP // lanes[0]), "bucket": (0, 32, 128, 512)}
    own |= {"sort": (0, BY_COMMUNITIES)[: 1 + is_square], "bands": (64, 128, 256, 512), "held_kb": (110, 224)}
    # A thread that has its own entries reads each sector in several steps, and needs half of L1 to keep it meanwhile.
    return own | ({"threads": (1024,), "held_kb": (110,)} if lanes == (1,) else {})


def _dense(product: SparseProduct) -> dict[str, tuple[int, ...]]:
    strips = product.width / 32
    tiles = {"rows": (64, 128), "cols": (64, 128), "vector": (4,), "repeat": upto(_POWERS[:4], strips)}
    clusters = {"cluster": _POWERS[:4], "multicast_matrix": upto((1, 2), strips), "multicast_operand": (1, 2)}
    return tiles | clusters | {"unroll": (3, 4, 5, 6, 7, 8), "tensor_cores": (1,)}


def _formats(product: SparseProduct, loops: Knobs) -> dict[str, dict[str, tuple[int, ...]]]:
    if product.reduction is None:
        chunks: dict[str, tuple[int, ...]] = {"rows": (4, 8, 16, 32, 64, 256)}
        order = {"sort": (0, 2), "panel": (0, 32, 128, 512, 2048)} if product.lane_index and product.col_indices else {}
        return {"csr": {**chunks, **order}, "coo": chunks}
    ordered: dict[str, tuple[int, ...]] = {"sort": (0, 1), "bucket": (0, 2, 4, 8, 16, 32, 64, 128)}
    sort = (0, 1, 2) if product.lane_index else (0, 1)
    lists: dict[str, tuple[int, ...]] = (ordered if "lanes" in loops else {}) | {"sort": sort}
    if "lanes" not in loops:
        ordered = ordered | {"bucket": (0, 8, 32, 128)}
    tiled = {"rows": (2, 4, 8, 16, 32), "unroll": (1,)}
    formats: dict[str, dict[str, tuple[int, ...]]] = {"csr": lists, "dcsr": lists, "coo": lists | {"rows": (2, 4, 8)}}
    if product.score or product.projection:
        return {"csr": lists}
    formats |= {"ell": ordered | tiled, "sell": ordered | tiled}
    if not ("lanes" in loops or product.lane_index) and product.col_indices:
        formats["sell+loads"] = formats["sell"] | {"rows": (8, 16, 32), "bucket": (0, 128), "scalar_loads": (1,)}
    if len(product.coordinates) == 1 and not product.keeps_repeats:
        formats["csc"] = lists | {"rows": (4, 8, 16, 32), "unroll": (1,)}
        blocks = {"rows": (2, 3, 4, 6, 8, 16, 32), "cols": (1, 2, 3, 4, 8), "fill": (0, 30, 60)}
        blocks |= {"sort": (0, 2)} if product.lane_index else {}
        formats["bcsr"] = tiled | blocks | ({"bucket": ordered["bucket"]} if "lanes" in loops else {})
        if product.lane_index and "lanes" not in loops:
            formats["jammed"] = lists | {"rows": (2, 3, 4), "sort": (0, 2), "repeat": loops["repeat"][:4]}
        if not product.lane_index:
            formats["bcsr+diagonals"] = formats["bcsr"] | {
                "rows": (4, 8, 16, 32) if "lanes" in loops else (4, 8, 16, 32, 64),
                "cols": (1,),
                "fill": (1, 15, 30, 60),
                "skew": (1,),
            }
    elif product.col_indices[1:] or not product.col_indices:
        formats["csf"] = lists | {"unroll": (1,)}
    return formats


def _cpu_loops(product: SparseProduct, hardware: Mapping[str, float]) -> dict[str, tuple[int, ...]]:
    nbytes, cores = int(hardware["vector_bytes"]), int(hardware["cores"])
    vector = 1 if product.has_inner_loops else min(product.width, nbytes // numpy_dtype(product.sum_dtype).itemsize)
    vectors = product.width // vector
    loops = {"vector": (vector,), "threads": tuple(sorted({1, ceil_div(cores, 4), cores}))}
    if product.reduction is None:
        return loops | {"repeat": upto((1, 2, 4), vectors)}
    loops |= {"repeat": upto((1, 2, 4, 8, 16), vectors)}
    if product.lane_index in product.varying or product.score:
        return loops
    loops |= {"strips_outside": upto((0, 1, 2), vectors - 1)}
    return loops | {"stream": upto((0, 1), vector - 3)}


def _gpu_loops(product: SparseProduct, architecture: str) -> dict[str, tuple[int, ...]]:
    is_narrow = product.has_inner_loops or product.lane_index in product.varying
    widest = 1 if is_narrow else math.gcd(product.width, 16 // product.itemsize)
    vectors = product.width // widest
    loops = {
        "vector": upto(_POWERS, widest)[-2:],
        "lanes": upto(_POWERS[:6], vectors)[-4:],
        "repeat": upto((1, 2, 4, 8), vectors / 8) if product.reduction else (1,),
        "unroll": (1, 2, 4, 8),
        "threads": (64, 128, 256, 512),
        "sharers": _POWERS[:7],
    }
    if product.projection:
        return loops | {"vector": (widest,)}
    if product.reduction and vectors > 8 and not (product.score or product.lane_index in product.varying):
        loops["strips_outside"] = (0, 1)
    return loops | ({"cluster": (1, 2, 4, 8)} if product.reduction and architecture == HOPPER else {})
