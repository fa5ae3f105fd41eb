"""The space of a chain's plans."""

import functools
import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tvm.s_tir import Schedule

from tvm_dsm.codegen.sm90.resources import Release
from tvm_dsm.dense.chains import Outline, outline_of
from tvm_dsm.dense.cost import estimate, predict_kernel_us
from tvm_dsm.dense.footprint import footprints, reads_in_place
from tvm_dsm.dense.plan import FusedPlan, GemmPlan, GlobalPlan, Plan
from tvm_dsm.errors import OptionError, ScheduleError
from tvm_dsm.ir.loops import Expr
from tvm_dsm.ir.stages import StageGraph
from tvm_dsm.runtime.device import current_gpu
from tvm_dsm.schedule import marks, place
from tvm_dsm.space.choice import Choice, Estimate, Knobs, Surroundings
from tvm_dsm.space.pins import as_options, narrowed

from .chain_knobs import (
    attention_knobs,
    fused_knobs,
    fused_plan,
    gemm_knobs,
    gemm_plan,
    known_gemm_plan,
    of_part,
    persistent_knobs,
    persistent_parts,
    persistent_plan,
    pipeline_knobs,
)
from .chain_sketches import attend, fuse_in_cluster, normalise, tile_gemm
from .chain_starts import fused_starts, gemm_starts, persistent_starts

_STARTS, _FUSED_DRAWS = 60, 250
_NEVER_WON = {"splits", "col_steps"}  # and so are searched only on request
_PER_CUT = 4
_PAIRS_OF_BEST = 4


class ChainSpace:
    """The sketch "global" has a kernel for each stage, and "persistent" one for both. The others name H's level."""

    version = "chain1"

    def __init__(
        self,
        graph: StageGraph | Outline,
        pins: Mapping[str, Any] | None = None,
        deterministic: bool = True,
        follows_ours: bool = False,
    ) -> None:
        """With an outline in place of the graph, its plans can be ranked but not scheduled.

        `follows_ours` is as in `Case`. Other plans win behind an ordinary kernel than behind one of ours.
        """
        self._follows_ours = follows_ours
        self.graph, (self.size, can_share_a_kernel) = graph, graph if isinstance(graph, Outline) else outline_of(graph)
        self.uncertainty = 0.2 if self.size[-1].softmax else 0.05
        self._parts = ("up.", "down.") if len(self.size) == 2 else ("",)
        pins, shared = dict(pins or {}), pipeline_knobs(deterministic)
        sketches: dict[str, dict[str, tuple[int, ...]]] = {"global": {}}
        for part, size in zip(self._parts, self.size, strict=True):
            knobs = gemm_knobs(size, [pin.removeprefix(part) for pin in pins]) | shared
            knobs |= {"release": (1, 2)} if part == "up." else {}
            sketches["global"] |= {part + name: options for name, options in knobs.items()}
        self._first_knobs = len(of_part(sketches["global"], self._parts[0]))
        for level in ("register", "shared", "dsm") if can_share_a_kernel else ():
            for name in [level] + [f"{level}+branches"] * (self.size[0].branches > 1):
                sketches[name] = fused_knobs(self.size[0], self.size[1], level) | shared
        if self.size[-1].softmax:
            sketches = {"register": shared | attention_knobs(self.size[0], self.size[1])}
        # It was never the fastest, so it is searched only on request.
        is_wanted = "persistent" in as_options(pins.get("placement"))
        if is_wanted and can_share_a_kernel and reads_in_place(self.size):
            sketches["persistent"] = persistent_knobs(self.size[0], self.size[1], pins)
        sketches = {name: knobs for name, knobs in sketches.items() if all(knobs.values())}
        allowed = as_options(pins.pop("cluster")) if "cluster" in pins else range(current_gpu().max_cluster + 1)
        self._clusters = [size for size in range(1, current_gpu().max_cluster + 1) if size in allowed]
        self.sketches: Mapping[str, Knobs] = narrowed(sketches, pins, "placement", also=["cluster"])
        named = {pin.rpartition(".")[2] for pin in pins} | ({"splits"} if not deterministic else set())
        self.searched: Mapping[str, Knobs] = {
            sketch: {
                name: each[:1] if name.rpartition(".")[2] in _NEVER_WON - named else each
                for name, each in knobs.items()
            }
            for sketch, knobs in self.sketches.items()
        }

    def plan(self, choice: Choice) -> Plan:
        plan = self._unchecked(choice)
        footprints(self.size, plan)
        return plan

    def estimate(self, choice: Choice) -> Estimate:
        plan = self._unchecked(choice)
        return Estimate(*estimate(self.size, plan), is_steady=not self._crowds(plan))

    def surroundings(self) -> Surroundings:
        return Surroundings(current_gpu().features | {"follows_ours": self._follows_ours})

    def schedule(self, sch: Schedule, knobs: Mapping[str, Expr], sketch: str) -> None:
        assert isinstance(self.graph, StageGraph)
        stages = normalise(sch, self.graph)
        if self.size[-1].softmax:
            attend(sch, stages[0], stages[1], knobs)
            return
        if sketch not in ("global", "persistent"):
            level, _, apart = sketch.partition("+")
            fuse_in_cluster(sch, stages[0], stages[1], knobs, level, 2 if apart else 1)
            return
        parts = [of_part(knobs, part) for part in self._parts] if sketch == "global" else persistent_parts(knobs)
        for blocks, own in zip(stages, parts, strict=True):
            tile_gemm(sch, blocks, own)
        if len(stages) == 2:
            place(sch, stages[0].result, "global")
        if sketch == "persistent":
            sch.annotate(stages[0].result, marks.PERSISTENT, 1)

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
                counts += [kernel.turns, 1 + kernel.staging, kernel.warpgroups]
                flags += [kernel.swapped, kernel.evict]
            counts += [4 if kernel.transforms else 1]
            found[f"{choice.sketch} {part}" if choice.sketch == "persistent" else part] = np.array(
                [*map(math.log2, counts), *flags], float
            )
        return found

    def starts(self) -> Sequence[Choice]:
        return self._starts

    @functools.cached_property
    def _starts(self) -> list[Choice]:
        found = []
        for sketch in self.sketches:
            if sketch == "global":
                choices = self._global_starts()
            elif sketch == "persistent":
                found_values = persistent_starts(self.size, self.searched[sketch], self._clusters)
                choices = (Choice.of(sketch, values) for values in found_values)
            else:
                fused = list(fused_starts(self.size, self.searched[sketch], 2 if "+" in sketch else 1, self._clusters))
                random.Random(0).shuffle(fused)
                choices = (Choice.of(sketch, values) for values in fused)
            timed = {}
            for choice in choices:
                try:
                    if self._crowds(self._unchecked(choice)):
                        choice = choice.but({"up.release": int(Release.AFTER_WAIT)})
                    timed[choice] = self.estimate(choice).time_us
                except ScheduleError:
                    continue
                if sketch not in ("global", "persistent") and len(timed) == _FUSED_DRAWS:
                    break
            found += sorted(timed, key=timed.__getitem__)[: 4 * _STARTS if sketch == "global" else _STARTS]
        if not found:
            raise OptionError("No plan in the given space fits the GPU. Pin fewer decisions, or other values.")
        return found

    def _unchecked(self, choice: Choice) -> Plan:
        if choice.sketch == "global":
            parts = choice.values[: self._first_knobs], choice.values[self._first_knobs :]
            plan: Plan = GlobalPlan(tuple(known_gemm_plan(each) for each in parts if each))
        elif choice.sketch == "persistent":
            plan = persistent_plan(dict(choice.values))
        else:
            plan = fused_plan(self.size[0], choice.sketch, dict(choice.values))
        if any(kernel.cluster not in self._clusters for kernel in plan.kernels):
            raise ScheduleError(f"The space allows clusters of {list(self._clusters)} CTAs.")
        return plan

    def _global_starts(self) -> Iterator[Choice]:
        """The kernels are ranked apart, and then paired."""
        ranked = []
        for i, (part, size) in enumerate(zip(self._parts, self.size, strict=True)):
            timed = []
            for values in gemm_starts(size, of_part(self.searched["global"], part), self._clusters):
                try:
                    timed.append((predict_kernel_us(size, gemm_plan(values), i > 0), values))
                except ScheduleError:
                    continue
            timed.sort(key=lambda pair: pair[0])
            ranked.append([{part + name: value for name, value in each.items()} for _, each in _varied(timed)])
        for places in itertools.product(*(range(len(each)) for each in ranked)):
            if min(places) < _PAIRS_OF_BEST:
                parts = [each[i] for each, i in zip(ranked, places, strict=True)]
                yield Choice.of("global", parts[0] | parts[-1])

    def _crowds(self, plan: Plan) -> bool:
        """Whether the second kernel arrives while the first is ending, unless the user has asked for that.

        Where the first has one CTA on an SM that holds more, the earliest SMs to empty may then take two each.
        """
        if plan.placement != "global" or Release.AFTER_WAIT not in self.searched["global"].get("up.release", ()):
            return False
        if plan.kernels[0].pipeline.release != Release.AFTER_LOADS:
            return False
        first = footprints(self.size, plan)[0]
        return first.per_sm > 1 and first.ctas <= current_gpu().sms


def _varied(timed: list[tuple[float, dict[str, int]]]) -> list[tuple[float, dict[str, int]]]:
    """The best few of each way to cut the rows and the sum. Many differ only in their multicast."""
    counts: Counter[tuple[int | None, ...]] = Counter()
    kept = []
    for time_us, v in timed:
        cut = (*map(v.get, ("rows", "reducers", "splits", "shared_kb", "swapped", "transform")), v["turns"] > 1)
        counts[cut] += 1
        if counts[cut] <= _PER_CUT:
            kept.append((time_us, v))
    return kept[:_STARTS]
