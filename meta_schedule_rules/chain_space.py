"""The knobs of a chain, and the plan that each choice of them means."""

import functools
import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tvm.s_tir import Schedule

from tvm_dsm.cost.analytical import estimate, predict_kernel_us
from tvm_dsm.dataflow.chain import Chain
from tvm_dsm.dataflow.footprint import MMA_MAX_COLS, TILE_ROWS, footprints
from tvm_dsm.dataflow.plan import FusedPlan, GemmPlan, GlobalPlan, Pipeline, Plan, Release
from tvm_dsm.dataflow.sizes import GemmSize, ceil_div
from tvm_dsm.errors import OptionError, ScheduleError
from tvm_dsm.hardware import H100
from tvm_dsm.schedule import place
from tvm_dsm.schedule.nest import Expr
from tvm_dsm.search.space import Choice, Estimate, Knobs, Surroundings

from .chain_sketches import fuse_in_cluster, normalise, tile_gemm
from .chain_starts import fused_starts, gemm_starts
from .pins import as_options, narrowed, upto

_SHARED_KB = (56, 75, 113, 151, 227)  # a quarter, a third, a half, two thirds, and all of an SM
_PREFETCH = (0, 2, 4, 8, 16, 32)
_TURNS = tuple(range(1, 33))
_STARTS, _FUSED_DRAWS = 60, 250
_PER_CUT = 4
_PAIRS_OF_BEST = 4


class ChainSpace:
    """The sketch "global" has a kernel for each stage. The others fuse both, and name the hidden layer's level."""

    version = "chain1"
    uncertainty = 0.05

    def __init__(self, chain: Chain, pins: Mapping[str, Any] | None = None, deterministic: bool = True) -> None:
        self.chain, self.size = chain, chain.size
        self._parts = ("up.", "down.") if len(self.size) == 2 else ("",)
        shared = {"atomic": (0,) if deterministic else (0, 1), "shared_kb": _SHARED_KB, "prefetch": _PREFETCH}
        pins = dict(pins or {})
        sketches: dict[str, dict[str, tuple[int, ...]]] = {"global": {}}
        for part, size in zip(self._parts, self.size, strict=True):
            knobs = _gemm_knobs(size) | shared | {"release": (1, 2) if part == "up." else (0, 1, 2)}
            # With no trials nothing checks a plan, so one that has never run on a GPU is offered only on request.
            if any(each + "turns" in pins for each in ("", *self._parts)):
                knobs["turns"] = _TURNS if {"turns", part + "turns"} & set(pins) else (1,)
            sketches["global"] |= {part + name: options for name, options in knobs.items()}
        for level in ("register", "shared", "dsm") if chain.can_fuse else ():
            for name in [level] + [f"{level}+branches"] * (self.size[0].branches > 1):
                sketches[name] = _fused_knobs(self.size[0], self.size[1], level) | shared | {"release": (0, 1, 2)}
        sketches = {name: knobs for name, knobs in sketches.items() if all(knobs.values())}
        allowed = as_options(pins.pop("cluster")) if "cluster" in pins else range(H100.max_cluster + 1)
        self._clusters = [size for size in range(1, H100.max_cluster + 1) if size in allowed]
        self.sketches: Mapping[str, Knobs] = narrowed(sketches, pins, "placement", also=["cluster", "turns"])

    def plan(self, choice: Choice) -> Plan:
        plan = self._unchecked(choice)
        footprints(self.size, plan)
        return plan

    def estimate(self, choice: Choice) -> Estimate:
        return Estimate(*estimate(self.size, self._unchecked(choice)))

    def surroundings(self) -> Surroundings:
        return Surroundings({"gpu": 1, "cores": H100.sms})

    def schedule(self, sch: Schedule, knobs: Mapping[str, Expr], sketch: str) -> None:
        stages = normalise(sch, self.chain)
        if sketch != "global":
            level, _, apart = sketch.partition("+")
            fuse_in_cluster(sch, stages[0], stages[1], knobs, level, 2 if apart else 1)
            return
        for part, blocks in zip(self._parts, stages, strict=True):
            tile_gemm(sch, blocks, _of_part(knobs, part))
        if len(stages) == 2:
            place(sch, stages[0].result, "global")

    def features(self, choice: Choice) -> Mapping[str, np.ndarray]:
        plan = self._unchecked(choice)
        parts = self._parts if isinstance(plan, GlobalPlan) else ("fused",)
        found = {}
        kernels: Sequence[GemmPlan | FusedPlan] = plan.kernels
        for part, kernel, footprint in zip(parts, kernels, footprints(self.size, plan), strict=True):
            ahead = max(ring.steps - ring.stages * (part == "down.") for ring in footprint.rings)
            counts: list[float] = [kernel.rows, kernel.cols, kernel.depth, kernel.cluster_rows, kernel.cluster_cols]
            counts += [kernel.reducers**2, kernel.splits**2, footprint.ctas**2, footprint.shared_bytes**2]
            counts += [1 + min(ahead, kernel.pipeline.prefetch) / 2, min(footprint.per_sm, 3) ** 2]
            flags = [kernel.multicast_input, kernel.atomic, *(kernel.pipeline.release == each for each in Release)]
            if isinstance(kernel, FusedPlan):
                counts += [kernel.hidden, kernel.shufflers, kernel.exchangers, kernel.col_steps, kernel.strip]
                flags += [kernel.placement == "register"]
            else:
                counts += [kernel.turns]
            found[part] = np.array([*map(math.log2, counts), *flags], float)
        return found

    def starts(self) -> Sequence[Choice]:
        return self._starts

    @functools.cached_property
    def _starts(self) -> list[Choice]:
        found = []
        for sketch in self.sketches:
            if sketch == "global":
                choices = self._global_starts()
            else:
                fused = list(fused_starts(self.size, self.sketches[sketch], 2 if "+" in sketch else 1, self._clusters))
                random.Random(0).shuffle(fused)
                choices = (Choice.of(sketch, values) for values in fused)
            timed = {}
            for choice in choices:
                try:
                    timed[choice] = self.estimate(choice).time_us
                except ScheduleError:
                    continue
                if sketch != "global" and len(timed) == _FUSED_DRAWS:
                    break
            found += sorted(timed, key=timed.__getitem__)[: 4 * _STARTS if sketch == "global" else _STARTS]
        if not found:
            raise OptionError("No plan in the given space fits the GPU. Pin fewer decisions, or other values.")
        return found

    def _unchecked(self, choice: Choice) -> Plan:
        if choice.sketch == "global":
            each = len(self.sketches["global"]) // len(self._parts)
            starts = range(0, each * len(self._parts), each)
            plan: Plan = GlobalPlan(tuple(_known_gemm_plan(choice.values[i : i + each]) for i in starts))
        else:
            plan = _fused_plan(self.size[0], choice.sketch, dict(choice.values))
        if any(kernel.cluster not in self._clusters for kernel in plan.kernels):
            raise ScheduleError(f"The space allows clusters of {list(self._clusters)} CTAs.")
        return plan

    def _global_starts(self) -> Iterator[Choice]:
        """The kernels are ranked apart, and then paired."""
        ranked = []
        for i, (part, size) in enumerate(zip(self._parts, self.size, strict=True)):
            timed = []
            for values in gemm_starts(size, _of_part(self.sketches["global"], part), self._clusters):
                try:
                    timed.append((predict_kernel_us(size, _gemm_plan(values), i > 0), values))
                except ScheduleError:
                    continue
            timed.sort(key=lambda pair: pair[0])
            ranked.append([{part + name: value for name, value in each.items()} for _, each in _varied(timed)])
        for places in itertools.product(*(range(len(each)) for each in ranked)):
            if min(places) < _PAIRS_OF_BEST:
                parts = [each[i] for each, i in zip(ranked, places, strict=True)]
                yield Choice.of("global", parts[0] | parts[-1])


def _varied(timed: list[tuple[float, dict[str, int]]]) -> list[tuple[float, dict[str, int]]]:
    """The best few of each way to cut the rows and the sum. Many differ only in their multicast."""
    counts: Counter[tuple[int, ...]] = Counter()
    kept = []
    for time_us, v in timed:
        counts[cut := (v["rows"], v["reducers"], v["splits"], v["shared_kb"])] += 1
        if counts[cut] <= _PER_CUT:
            kept.append((time_us, v))
    return kept[:_STARTS]


def _gemm_knobs(size: GemmSize) -> dict[str, tuple[int, ...]]:
    cols = range(size.col_unit, MMA_MAX_COLS // size.branches + 1, size.col_unit)
    return {
        "rows": upto(TILE_ROWS, size.rows),
        "cols": upto([n for n in cols if size.seam % n == 0], size.cols),
        "depth": upto((32, 64, 128), size.depth) if size.depth > 16 else (16,),
        "cluster_rows": upto((1, 2, 4), ceil_div(size.rows, 16)),
        "cluster_cols": upto((1, 2, 4, 8), ceil_div(size.cols, 16)),
        "reducers": upto((1, 2, 3, 4, 5, 6, 8, 12, 16), ceil_div(size.depth, 32)),
        "splits": upto((1, 2, 4, 8), ceil_div(size.depth, 32)),
    }


def _fused_knobs(up: GemmSize, down: GemmSize, level: str) -> dict[str, tuple[int, ...]]:
    first, slices = _gemm_knobs(up), ceil_div(up.cols, 16)
    cols = [n for n in (8, 16, 24, 32, 48, 64, 96, 128, 192, 256) if n % down.col_unit == 0]
    return {
        "rows": first["rows"],
        "hidden": upto((16, 32, 48, 64, 96, 128, 192, 256), up.cols),
        "cols": upto(cols, down.cols),
        "depth": first["depth"],
        "cluster_rows": first["cluster_rows"][:2],
        "reducers": upto((1, 2, 3, 4, 6, 8, 12, 16), slices),
        "shufflers": upto((1, 2, 3, 4, 6, 8, 12, 16), min(slices, down.cols))[1:] if level == "dsm" else (1,),
        "exchangers": upto((1, 2, 4), min(ceil_div(up.depth, 32), down.cols)),
        "splits": upto((1, 2, 4, 8), slices),
        "strip": (1,) if level == "register" else upto((1, 2, 3, 4), slices),
        "col_steps": upto((1, 2, 3, 4), ceil_div(down.cols, 16)),
        "multicast": (0, 1),
    }


def _of_part(knobs: Mapping[str, Any], part: str) -> dict[str, Any]:
    return {name.removeprefix(part): value for name, value in knobs.items() if name.startswith(part)}


def _common(v: Mapping[str, int]) -> dict[str, Any]:
    return {name: v[name] for name in ("rows", "cols", "depth", "cluster_rows", "reducers", "splits")} | {
        "atomic": bool(v["atomic"]) and v["splits"] > 1,
        "multicast_weights": v["cluster_rows"] > 1,
        "pipeline": Pipeline(v["shared_kb"], v["prefetch"], Release(v["release"])),
    }


def _gemm_plan(v: Mapping[str, int]) -> GemmPlan:
    across = v["cluster_cols"]
    return GemmPlan(**_common(v), cluster_cols=across, multicast_input=across > 1, turns=v.get("turns", 1))


@functools.lru_cache(maxsize=1 << 14)
def _known_gemm_plan(values: tuple[tuple[str, int], ...]) -> GemmPlan:
    return _gemm_plan({name.rpartition(".")[2]: value for name, value in values})


def _fused_plan(up: GemmSize, sketch: str, v: Mapping[str, int]) -> FusedPlan:
    level, _, apart = sketch.partition("+")
    own: dict[str, Any] = {name: v[name] for name in ("hidden", "shufflers", "exchangers", "strip", "col_steps")}
    return FusedPlan(
        **_common(v),
        **own,
        placement=level,
        branch_ctas=2 if apart else 1,
        rounds=ceil_div(up.cols, v["splits"] * v["reducers"] * v["shufflers"] * v["strip"] * v["hidden"]),
        multicast_input=bool(v["multicast"]) and v["reducers"] * v["shufflers"] > 1,
    )
