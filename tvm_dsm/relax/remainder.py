"""What a model leaves to stock kernels, and the result that says so."""

import collections
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ..codegen.stock.blocks import Block, guess
from ..codegen.stock.scheduling import iterations, steps_of
from ..ir.expressions import dtype_of, numpy_dtype
from ..ir.loops import find
from ..report.figures import Share
from ..runtime.device import current_gpu
from ..runtime.target import gpu_architecture
from ..tuner.jobs import Job
from ..tuner.result import Combined
from ..tuner.settings import Settings
from .fusing import LAYER
from .rewriting import bindings_of, op_name

# Rough rates, which only have to give proportions. A step is one term of a sum, or one element.
_GPU_LAUNCH_US, _GPU_STEPS_PER_US = 2.0, 5e6
_CPU_CALL_US, _CPU_BYTES_PER_US, _CPU_STEPS_PER_US = 0.5, 1e4, 2e4
_LISTED_SHARE = 0.01


@dataclass(frozen=True)
class StockPart:
    """Equal calls of one function that has no plan of ours."""

    name: str
    calls: int
    reason: str
    has_product: bool
    estimate_us: float
    """For all of its calls, from its launches, bytes and arithmetic. Nothing was timed."""
    share: float
    """Of the whole model's estimated time."""

    def __str__(self) -> str:
        return f"{self.share:4.0%}  {self.calls} x {self.name}, because {self.reason}"


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelResult(Combined):
    _stock: Callable[[], list[StockPart]] = field(repr=False)

    @cached_property
    def stock(self) -> tuple[StockPart, ...]:
        """All that is left to stock kernels, the slowest first."""
        return tuple(sorted(self._stock(), key=lambda part: -part.estimate_us))

    def _shares(self) -> list[Share]:
        tuned = [each for each in super()._shares() if each.time_us]
        return tuned + [
            Share(f"{x.calls} x {x.name}: a stock kernel, because {x.reason}", x.estimate_us, "estimated")
            for x in self.stock
        ]

    def __str__(self) -> str:
        lines = [super().__str__()]
        if self.stock:
            lines.append(f"Left to stock kernels: {sum(part.share for part in self.stock):.0%} of the estimated time")
            small = [part for part in self.stock if not part.has_product and part.share < _LISTED_SHARE]
            lines += [f"    {part}" for part in self.stock if part not in small]
            if small:
                lines.append(f"    {sum(part.share for part in small):4.0%}  {len(small)} more, with no product")
        return "\n".join(lines)


def stock_parts(
    mod: tvm.IRModule, target: Target, reasons: Mapping[relax.Var, str | None], tuned_us: float
) -> list[StockPart]:
    """`reasons` are for the calls that are tasks: None for those that have a plan."""
    calls = collections.Counter[tuple[tvm.ir.GlobalVar, str | None]]()
    for binding in bindings_of(mod):
        if op_name(binding.value).startswith("call_tir") and reasons.get(binding.var, "") is not None:
            calls[binding.value.args[0], reasons.get(binding.var)] += 1
    found = []
    for (var, reason), count in calls.items():
        func = mod[var]
        steps = steps_of(func) or [func.body]
        has_product = any(isinstance(step, Block) and step.product for step in steps)
        reason = reason or (_reason(func, target) if has_product else "it has no product")
        found.append((_name(var, func), count, reason, has_product, count * _estimate_us(steps, target)))
    total = tuned_us + sum(each[-1] for each in found)
    return [StockPart(*each, each[-1] / total) for each in found]


def _reason(func: tirx.PrimFunc, target: Target) -> str:
    job = Job.of(tvm.IRModule({"main": func.with_attr("global_symbol", "main")}), target, Settings.of({}))
    return job.reason or "its function has several results, or takes a number"


def _name(var: tvm.ir.GlobalVar, func: tirx.PrimFunc) -> str:
    if LAYER in func.attrs:
        return str(func.attrs[LAYER])
    output = [param for param in func.params if tirx.is_buffer_var(param)][-1]
    shape = ", ".join(str(int(each) if isinstance(each, tirx.IntImm) else "any") for each in output.shape)
    operators = re.sub(r"^fused_|tir_|\d+(?=_|$)", "", var.name_hint)
    return f"{operators}, giving {dtype_of(output)} [{shape}]"


def _estimate_us(steps: list, target: Target) -> float:
    total = 0.0
    for step in steps:
        work = step.steps if isinstance(step, Block) else iterations(step)
        if isinstance(step, Block):
            arrays = {step.output, *(load.source for load in step.loads)}
        else:
            arrays = set(filter(tirx.is_buffer_var, find(step, tvm.ir.Var)))
        sizes = [(math.prod(map(guess, each.shape)), numpy_dtype(dtype_of(each)).itemsize) for each in arrays]
        moved = sum(min(elements, work) * itemsize for elements, itemsize in sizes)
        if gpu_architecture(target):
            total += _GPU_LAUNCH_US + max(moved / current_gpu().dram_bytes_per_us, work / _GPU_STEPS_PER_US)
        else:
            total += _CPU_CALL_US + max(moved / _CPU_BYTES_PER_US, work / _CPU_STEPS_PER_US)
    return total
