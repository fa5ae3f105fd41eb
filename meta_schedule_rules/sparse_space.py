"""The knobs of a sparse product on a CPU or a GPU, and the plan that each choice of them means."""

import functools
import math
import random
from collections.abc import Mapping, Sequence

import numpy as np
from tvm.s_tir import Schedule
from tvm.target import Target, codegen

from tvm_dsm.dataflow.expressions import numpy_dtype
from tvm_dsm.dataflow.sizes import ceil_div
from tvm_dsm.errors import OptionError, ScheduleError
from tvm_dsm.schedule.nest import Expr
from tvm_dsm.search.family import Options
from tvm_dsm.search.space import Choice, Knobs, neighbours
from tvm_dsm.sparse.cost import SparseCost
from tvm_dsm.sparse.levels import state_plan
from tvm_dsm.sparse.plan import FORMATS, WARP, Plan, check, mma_operand, mma_vector
from tvm_dsm.sparse.product import Product
from tvm_dsm.sparse.statistics import Statistics
from tvm_dsm.target import HOPPER, gpu_architecture, usable_cores

from .pins import narrowed, upto

_POWERS = tuple(1 << n for n in range(10))
_DRAWS, _CLIMBERS, _STARTS = 250, 4, 40


class SparseSpace:
    """A sketch for each format. Every plan gives the same bits on every run."""

    version = "sparse1"

    def __init__(self, product: Product, statistics: Statistics, target: Target, options: Options) -> None:
        self.product, self._architecture = product, gpu_architecture(target)
        self.cost = SparseCost(product, statistics, bool(self._architecture))
        loops = _gpu_loops(product, self._architecture) if self._architecture else _cpu_loops(product, target)
        sketches = {name: loops | knobs for name, knobs in _formats(product, loops).items()}
        if self._architecture and "bcsr" in sketches and mma_operand(product) and self._architecture != "sm_75":
            modes = (1, 2) if options.allow_tf32 and product.dtype == "float32" else (1,)
            sketches["bcsr+tensor_cores"] = sketches["bcsr"] | {
                "rows": (16, 32),
                "cols": (1,),
                "fill": (0, 10),
                "vector": (mma_vector(product),),
                "repeat": (1,),
                "lanes": (WARP,),
                "tensor_cores": modes,
            }
        self.sketches: Mapping[str, Knobs] = narrowed(sketches, options.pins or {}, "format")

    def plan(self, choice: Choice) -> Plan:
        plan = self._checked(choice)
        self.cost.loads(plan)
        return plan

    def predict_us(self, choice: Choice) -> float:
        return self.cost.predict_us(self._checked(choice))

    def schedule(self, sch: Schedule, knobs: Mapping[str, Expr], sketch: str) -> None:
        state_plan(sch, self.product, sketch.partition("+")[0], knobs)

    def features(self, choice: Choice) -> Mapping[str, np.ndarray]:
        p = self._checked(choice)
        counts = (p.rows, p.cols, p.vector, p.repeat, p.unroll, p.threads, p.lanes, p.sharers, p.cluster, 1 + p.bucket)
        flags = [p.fill / 25, p.sort, p.stream, p.strips_outside, p.tensor_cores, p.skew]
        vector = np.array([*map(math.log2, counts), *flags, *(p.format == name for name in FORMATS)], float)
        # The model is rough, and each format errs in its own way.
        return {"loops": 2 * vector, "memory": 4 * np.array([*flags[1:], math.log2(p.threads)]), choice.sketch: vector}

    def starts(self) -> Sequence[Choice]:
        return self._starts

    @functools.cached_property
    def _starts(self) -> list[Choice]:
        """Random draws of each sketch, the best of which climb while their predictions improve."""
        rng, found = random.Random(0), []
        for sketch, knobs in self.sketches.items():
            times: dict[Choice, float] = {}
            draws = [Choice.of(sketch, {name: rng.choice(v) for name, v in knobs.items()}) for _ in range(_DRAWS)]
            draws.append(Choice.of(sketch, {name: options[0] for name, options in knobs.items()}))
            for choice in self._ranked(draws, times)[:_CLIMBERS]:
                while (best := self._ranked([choice, *neighbours(self, choice)], times)[0]) != choice:
                    choice = best
            found += self._ranked(list(times), times)[:_STARTS]
        if not found:
            raise OptionError("No plan in the given space fits this pattern: each is illegal, or pads too much.")
        return found

    def _ranked(self, choices: list[Choice], times: dict[Choice, float]) -> list[Choice]:
        for choice in (each for each in choices if each not in times):
            try:
                times[choice] = self.predict_us(choice)
            except ScheduleError:
                times[choice] = math.inf
        return sorted((each for each in dict.fromkeys(choices) if times[each] < math.inf), key=times.__getitem__)

    def _checked(self, choice: Choice) -> Plan:
        plan = Plan(choice.sketch.partition("+")[0], **dict(choice.values))
        check(self.product, plan, self._architecture)
        return plan


def _formats(product: Product, loops: Knobs) -> dict[str, dict[str, tuple[int, ...]]]:
    if product.reduction is None:
        return {name: {"rows": (4, 8, 16, 32, 64, 256)} for name in ("csr", "coo")}
    ordered: dict[str, tuple[int, ...]] = {"sort": (0, 1), "bucket": (0, 2, 4, 8, 16, 32, 64, 128)}
    lists: dict[str, tuple[int, ...]] = ordered if "lanes" in loops else {"sort": (0, 1)}
    if "lanes" not in loops:
        ordered = ordered | {"bucket": (0, 8, 32, 128)}
    tiled = {"rows": (2, 4, 8, 16, 32), "unroll": (1,)}
    formats: dict[str, dict[str, tuple[int, ...]]] = {"csr": lists, "dcsr": lists, "coo": lists | {"rows": (2, 4, 8)}}
    formats |= {"ell": ordered | tiled, "sell": ordered | tiled}
    if len(product.col_indices) == 1:
        formats["csc"] = lists | {"rows": (4, 8, 16, 32), "unroll": (1,)}
        blocks = {"rows": (2, 3, 4, 6, 8, 16, 32), "cols": (1, 2, 3, 4, 8), "fill": (0, 30, 60)}
        formats["bcsr"] = tiled | blocks | ({"bucket": ordered["bucket"]} if "lanes" in loops else {})
        if not product.lane_index:
            formats["bcsr+diagonals"] = formats["bcsr"] | {
                "rows": (4, 8, 16, 32),
                "cols": (1,),
                "fill": (1, 15, 30, 60),
                "skew": (1,),
            }
    else:
        formats["csf"] = lists | {"unroll": (1,)}
    return formats


def _cpu_loops(product: Product, target: Target) -> dict[str, tuple[int, ...]]:
    features = {"avx512f": 64, "avx": 32}
    nbytes = next((size for name, size in features.items() if codegen.target_has_features(name, target)), 16)
    vector = 1 if product.has_inner_loops else min(product.width, nbytes // numpy_dtype(product.sum_dtype).itemsize)
    vectors = product.width // vector
    cores = int(target.attrs.get("num-cores", usable_cores()))
    loops = {"vector": (vector,), "threads": tuple(sorted({1, ceil_div(cores, 4), cores}))}
    if product.reduction is None:
        return loops | {"repeat": upto((1, 2, 4), vectors)}
    loops |= {"repeat": upto((1, 2, 4, 8, 16), vectors), "strips_outside": upto((0, 1), vectors - 1)}
    return loops | {"stream": upto((0, 1), vector - 3)}


def _gpu_loops(product: Product, architecture: str) -> dict[str, tuple[int, ...]]:
    widest = 1 if product.has_inner_loops else math.gcd(product.width, 16 // product.itemsize)
    vectors = product.width // widest
    loops = {
        "vector": upto(_POWERS, widest)[-2:],
        "lanes": upto(_POWERS[:6], vectors)[-4:],
        "repeat": upto((1, 2, 4), vectors / 8) if product.reduction else (1,),
        "unroll": (1, 2, 4, 8),
        "threads": (64, 128, 256, 512),
        "sharers": _POWERS[:7],
    }
    return loops | ({"cluster": (1, 2, 4, 8)} if product.reduction and architecture == HOPPER else {})
