"""The decisions of an operator, for the same search and cost model as any other space."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx
from tvm.s_tir import Schedule

from ..codegen.sm90.resources import MMA_ROWS, PANEL_COLS
from ..dense.cost import predict_us
from ..dense.footprint import footprints
from ..dense.plan import FusedPlan, GemmPlan, Pipelining
from ..dense.sizes import score_depth
from ..errors import OptionError, ScheduleError
from ..ir.arithmetic import ceil_div, round_up
from ..ir.expressions import numpy_dtype
from ..ir.loops import Expr
from ..meta_schedule_rules.chain_knobs import attention_knobs
from ..runtime.device import current_gpu
from ..space.choice import Choice, Estimate, Knobs, Surroundings
from ..space.pins import narrowed, upto
from .attending import Attending
from .plan import SMALLEST_TILE, Operation, OverlapPlan, TileOrder
from .products import OverlappedGemm

_TILES = tuple(SMALLEST_TILE << n for n in range(10))
_TAPERS, _LEADS = (0, 1, 2, 4, 8), (1, 2, 4)
_MOST_COPIES = 256
_SIGNALLING_SMS = 4  # left free for the small kernels around the copy engine's copies
_STAGED_PANELS = 2
_STARTS = 400
_PREFIX = "overlap."
_Knobs = dict[str, tuple[int, ...]]

# Estimates, which the trials correct.
_BYTES_PER_US_OF_A_MOVER = 2.5e4
_BYTES_PER_US_OF_A_SORTER = 3e4  # or of a CTA that adds up results
_NETWORK_BYTES_PER_US, _MESSAGE_US = 3e3, 100
_TILE_US = {"sm": 2.0, "copy": 2.5}
_SHARE_OF_LINK_FOR_SMS = 0.85
_EPILOGUE_US, _LAUNCH_US, _L2_BYTES_PER_US = 1.0, 4.0, 8e6
_CPU_FLOPS_PER_US, _CPU_TILE_US = 2e4, 100


def space_of(operation: Operation, sms: int, link_bytes_per_us: float, pins: Mapping[str, Any]) -> "OverlapSpace":
    return (_AttentionSpace if isinstance(operation, Attending) else OverlapSpace)(
        operation, sms, link_bytes_per_us, pins
    )


class OverlapSpace:
    """The sketch is the engine, "sm" or "copy", and whether a scatter has a lead."""

    version = "overlap1"
    uncertainty = 0.05

    def __init__(self, operation: Operation, sms: int, link_bytes_per_us: float, pins: Mapping[str, Any]) -> None:
        self._operation, self._sms, self._rate = operation, sms, link_bytes_per_us
        # Between hosts only the sender knows when a tile is ready.
        knobs = {"move.tile": upto(_TILES, operation.shard), "move.interleaved": (0, 1)}
        knobs["move.pull"] = (0,) if operation.hosts else (0, 1)
        movers: _Knobs = {"move.movers": (2, 4, 6, 8, 16, 32)} if operation.on_gpu else {}
        self.sketches: Mapping[str, Knobs] = narrowed(self._sketches(movers, knobs), pins, "engine")
        self.searched: Mapping[str, Knobs] = self.sketches

    def _sketches(self, movers: _Knobs, knobs: _Knobs) -> dict[str, _Knobs]:
        operation = self._operation
        if operation.on_gpu:
            cols = [n // (1 + operation.gated) for n in (64, 96, 128, 160, 192, 224, 256)]
            knobs |= {
                "gemm.rows": upto((16, 32, 64, 128), operation.shard),
                "gemm.cols": upto(cols, operation.out_width),
                "gemm.depth": upto((32, 64, 128), operation.width),
                "gemm.cluster_rows": (1, 2),
            }
        copy = (movers if operation.experts else {"move.taper": _TAPERS}) | knobs
        leads = operation.on_gpu and not (operation.gathers or operation.experts)
        return {"sm": movers | knobs, "copy": copy} | ({"copy+lead": copy | {"move.lead": _LEADS}} if leads else {})

    def plan(self, choice: Choice) -> OverlapPlan:
        operation, v = self._operation, {name.rpartition(".")[2]: value for name, value in choice.values}
        copies, movers, gemm = choice.sketch != "sm", v.get("movers", 1), None
        signalling = _SIGNALLING_SMS if copies or operation.hosts else 0
        ctas = (
            self._sms
            - signalling
            - (0 if copies else movers)
            - (movers * (2 - operation.gathers) if operation.experts else 0)
        )
        if operation.on_gpu:
            tiles, sharers = (v["rows"], v["cols"], v["depth"]), v["cluster_rows"]
            gemm = GemmPlan(*tiles, sharers, multicast_weights=sharers > 1, pipeline=Pipelining(prefetch=0))
            if operation.gathers and not operation.experts and operation.shard % v["tile"] == 0:
                gemm = replace(gemm, staging=min(_STAGED_PANELS, gemm.cols // PANEL_COLS))
        plan = OverlapPlan(
            v["tile"], bool(v["interleaved"]), bool(v["pull"]), copies, movers, gemm, ctas, v.get("taper", 0)
        )
        order = TileOrder(operation, plan := self._with_lead(plan, v["lead"]) if "lead" in v else plan)
        if plan.interleaved and (operation.ranks < 3 or order.per_shard == 1) and self._has_another_order(choice):
            raise ScheduleError("It is the same as shard by shard.")
        if plan.taper and plan.interleaved:
            raise ScheduleError("A run of tiles is from one shard.")
        if plan.taper and len(order.runs) == order.remote and 0 in self.sketches[choice.sketch]["move.taper"]:
            raise ScheduleError("It is the same as with no taper.")
        is_too_fine = copies and (order.remote > 8 * _MOST_COPIES or len(order.runs) > _MOST_COPIES)
        if ctas < 2 or (plan.tile % plan.block and not operation.experts) or is_too_fine:
            raise ScheduleError("The product has no SMs, its tiles span two signals, or there are too many copies.")
        if gemm:
            OverlappedGemm(order).footprint()
        return plan

    def _with_lead(self, plan: OverlapPlan, lead: int) -> OverlapPlan:
        """Its tiles are the narrowest of which a band is one wave."""
        assert isinstance(plan.gemm, GemmPlan)
        across = plan.gemm_ctas // ceil_div(plan.tile, plan.gemm.rows)
        cols = round_up(ceil_div(self._operation.out_width, max(1, across)), PANEL_COLS)
        singles = itertools.takewhile(lambda run: run[1] == 1, TileOrder(self._operation, plan).runs)
        if cols >= plan.gemm.cols or lead > len(list(singles)):
            raise ScheduleError("A lead needs narrower tiles than the product's, and a copy for each of its bands.")
        return replace(plan, lead=lead, lead_cols=cols)

    def estimate(self, choice: Choice) -> Estimate:
        operation, plan = self._operation, self.plan(choice)
        order, size = TileOrder(operation, plan), operation.size
        moving = self._moving_us(order)
        turn = computing = size.rows * size.weight_bytes / _CPU_FLOPS_PER_US
        if isinstance(plan.gemm, GemmPlan):
            turn, computing = _product_us(OverlappedGemm(order))
        exposed = _exposed_us(order, moving, computing, turn if plan.gemm else 0)
        if plan.lead:  # the product proper starts after it, while the link has its bands
            first, leading = _product_us(OverlappedGemm(order, leads=True))
            computing += leading + _LAUNCH_US
            exposed = max(first, exposed + leading + _LAUNCH_US - moving * plan.lead / order.remote)
        time_us = max(computing, moving + exposed) + 0.1 * min(computing, moving) + 0.01 * plan.interleaved
        return Estimate(time_us, {"moving": moving, "computing": computing})

    def _moving_us(self, order: TileOrder) -> float:
        operation, plan = order.operation, order.plan
        shard = operation.shard * operation.moved_width * numpy_dtype(operation.dtype).itemsize
        by_sms = min(_SHARE_OF_LINK_FOR_SMS * self._rate, plan.movers * _BYTES_PER_US_OF_A_MOVER)
        tile_us = _TILE_US["copy" if plan.by_copy_engine else "sm"] if plan.gemm else _CPU_TILE_US
        times = [
            (operation.ranks - 1) * shard / (self._rate if plan.by_copy_engine else by_sms) + len(order.runs) * tile_us
        ]
        if operation.hosts:
            far = len(set(operation.hosts)) - 1 if operation.gathers else operation.ranks - operation.hosts.count(0)
            times.append(far * (shard / _NETWORK_BYTES_PER_US + order.per_shard * _MESSAGE_US))
        if operation.experts and plan.gemm:
            rows = operation.tokens * operation.top_k * numpy_dtype(operation.dtype).itemsize
            times.append(rows * max(operation.width, operation.moved_width) / (plan.movers * _BYTES_PER_US_OF_A_SORTER))
        return max(times)

    def surroundings(self) -> Surroundings:
        return Surroundings({"gpu": self._operation.on_gpu, "cores": self._sms})

    def features(self, choice: Choice) -> Mapping[str, np.ndarray]:
        parts: dict[str, list[float]] = {}
        for name, value in choice.values:
            part, _, knob = name.partition(".")
            value = value or 16 if knob == "taper" else value
            scaled = 2 * value if knob in ("interleaved", "pull") else math.log2(value) * (4 if knob == "cols" else 1.5)
            parts.setdefault(f"move by {choice.sketch}" if part == "move" else part, []).append(scaled)
        return {part: np.array(values) for part, values in parts.items()}

    def schedule(self, sch: Schedule, knobs: Mapping[str, Expr], sketch: str) -> None:
        """No loop of one rank's function states how ranks exchange tiles, so the decisions are only annotations."""
        root = sch.get_sblock("root")
        for name, value in {"engine": sketch, **knobs}.items():
            sch.annotate(root, _PREFIX + name, value)

    def plan_of(self, func: tirx.PrimFunc) -> OverlapPlan:
        notes = {str(name): getattr(note, "value", note) for name, note in func.body.block.annotations.items()}
        sketch = str(notes[_PREFIX + "engine"])
        return self.plan(Choice.of(sketch, {name: int(notes[_PREFIX + name]) for name in self.sketches[sketch]}))

    def starts(self) -> Sequence[Choice]:
        return self._starts

    @functools.cached_property
    def _starts(self) -> list[Choice]:
        found = []
        for sketch, knobs in self.sketches.items():
            options = {name: values[-2:] if name == "gemm.rows" else values for name, values in knobs.items()}
            options |= {name: knobs[name][:1] for name in knobs if name.endswith("interleaved")}
            options |= {name: knobs[name][:3:2] for name in knobs if name.endswith("taper")}
            for grid in (options, knobs):
                if timed := self._legal(sketch, grid):
                    found += sorted(timed, key=timed.__getitem__)[:_STARTS]
                    break
        if not found:
            raise OptionError("No plan in the given space fits. Pin fewer decisions, or other values.")
        return found

    def _legal(self, sketch: str, options: Mapping[str, Sequence[int]]) -> dict[Choice, float]:
        timed = {}
        for values in itertools.product(*options.values()):
            choice = Choice.of(sketch, dict(zip(options, values, strict=True)))
            try:
                timed[choice] = self.estimate(choice).time_us
            except ScheduleError:
                continue
        return timed

    def _has_another_order(self, choice: Choice) -> bool:
        return len(self.sketches[choice.sketch]["move.interleaved"]) > 1


class _AttentionSpace(OverlapSpace):
    """The tiles are the pages, head by head. The copy engine's signals are launches, for which it leaves no SM."""

    _operation: Attending

    def _sketches(self, movers: _Knobs, knobs: _Knobs) -> dict[str, _Knobs]:
        knobs |= {"move.tile": (self._operation.page,), "move.interleaved": (1,)}
        if self._operation.on_gpu:
            usual = attention_knobs(*self._operation.chain_size)
            knobs |= {f"gemm.{name}": tuple(usual[name]) for name in ("rows", "hidden", "cols", "cluster_rows")}
            knobs["gemm.shared_kb"] = (113, 227)
        return {"sm": movers | knobs}

    def plan(self, choice: Choice) -> OverlapPlan:
        operation, v, fused = self._operation, {name.rpartition(".")[2]: value for name, value in choice.values}, None
        if operation.on_gpu:
            size, sharers = operation.chain_size, v["cluster_rows"]
            fused = FusedPlan(
                *(v["rows"], v["hidden"], v["cols"], score_depth(size[0]), "register", sharers),
                rounds=ceil_div(operation.keys, v["hidden"]),
                multicast_weights=sharers > 1,
                pipeline=Pipelining(v["shared_kb"], prefetch=0),
            )
            footprints(size, fused)
        return OverlapPlan(
            v["tile"], True, bool(v["pull"]), False, v.get("movers", 1), fused, self._sms - v.get("movers", 1)
        )

    def estimate(self, choice: Choice) -> Estimate:
        size, plan = self._operation.chain_size, self.plan(choice)
        moving, computing = self._moving_us(TileOrder(self._operation, plan)), 2 * size[0].flops / _CPU_FLOPS_PER_US
        if isinstance(plan.gemm, FusedPlan):
            computing = predict_us(size, plan.gemm) * self._sms / max(1, plan.gemm_ctas)
        return Estimate(
            max(moving, computing) + 0.1 * min(moving, computing), {"moving": moving, "computing": computing}
        )


def _product_us(product: OverlappedGemm) -> tuple[float, float]:
    """The time until a first tile can be done, and that of them all."""
    order, gemm, gpu = product.order, product.gemm, current_gpu()
    operation, plan, size = order.operation, order.plan, order.operation.size
    cols, rows = gemm.cols * size.branches, max(MMA_ROWS, gemm.rows)
    flops = 2 * rows * cols * size.depth * gpu.sms / gpu.flops_per_us
    # Shared memory gives each wgmma its operands, and takes them in, which keeps pace with only the largest tile.
    flops *= max(1, (MMA_ROWS + cols + (rows + cols) * MMA_ROWS / rows) / (2 * cols))
    loads = 2 * (gemm.rows + cols / gemm.cluster) * size.depth * plan.gemm_ctas / _L2_BYTES_PER_US
    stalls = 0.1 * (gemm.depth < 64) + 0.5 / product.footprint().rings[0].stages ** 3
    turn = first = (flops**8 + loads**8) ** 0.125 * (1 + stalls) + _EPILOGUE_US
    passes = min(product.turns, len(order.runs) * operation.ranks / max(1, operation.ranks - 1))
    if operation.experts:  # a tile has tokens of every expert, and few neighbouring blocks share theirs
        blocks = plan.tile * operation.top_k / plan.block
        passes = operation.blocks(plan.block) / max(1, blocks / operation.experts)
        first *= math.ceil((operation.experts + blocks / 2) * product.per_band / product.clusters)
    streamed = size.weight_bytes * (passes if size.weight_bytes * max(1, operation.experts) > gpu.l2_bytes / 2 else 1)
    return first, ((product.turns * turn) ** 4 + (streamed / gpu.dram_bytes_per_us) ** 4) ** 0.25


def _exposed_us(order: TileOrder, moving: float, computing: float, turn: float) -> float:
    """The most by which the product of a run, and of those between it and the exposed end, outlasts their copies."""
    exposed, done = 0.0, 0
    for _, length in order.runs[:: -1 if order.operation.gathers else 1]:
        product = computing * (done + length) / order.count
        exposed = max(exposed, product + turn / 2 - moving * done / order.remote, turn)
        done += length
    return exposed
