"""What a run of stages computes: in words for the user, and as a kernel's name for a profiler."""

from collections.abc import Sequence

import tvm
from tvm import tirx

from ..ir.expressions import function_name
from ..ir.heads import HeadSum, Partner
from ..ir.loops import find
from ..ir.operands import Stack
from ..ir.patches import Patches
from ..ir.stages import Contraction, OtherStage, RowStage, Stage

_MOST_NAMED = 6  # blocks


def kernel_name(stages: Sequence[Contraction | RowStage]) -> str:
    """It has none of the user's names, so that equal kernels stay equal."""
    return "_".join([*map(_kind, stages), "x".join(map(str, _extents(stages)))]).replace(" ", "_")


def in_words(stages: Sequence[Stage]) -> str:
    results = [str(buffer.name) for buffer in stages[-1].writes]
    reductions = [block.name for stage in stages for block in stage.blocks if getattr(block, "summed", True)]
    names = list(dict.fromkeys([*reductions, *results]))
    blocks = ", ".join(names if len(names) <= _MOST_NAMED else [*names[: _MOST_NAMED - 2], "...", names[-1]])
    planned = [stage for stage in stages if not isinstance(stage, OtherStage)]
    if not planned:
        return blocks
    rows, *widths = _extents(planned)
    return f"{blocks}: {' + '.join(map(_kind, planned))}, {rows} rows of {' -> '.join(map(str, widths))}"


def _extents(stages: Sequence[Contraction | RowStage]) -> list[int]:
    products = [stage for stage in stages if isinstance(stage, Contraction)]
    if not products:
        return [stages[0].rows, stages[0].cols]
    return [products[0].batch * products[0].rows, products[0].depth, *(stage.cols for stage in products)]


def _kind(stage: Contraction | RowStage) -> str:
    if isinstance(stage, Contraction):
        words = {
            "batched": stage.batch > 1,
            "grouped": bool(stage.routes),
            "fp8" if stage.is_float8 else "quantised": bool(stage.decoding),
            "gated": len(stage.weights) > 1,
            "stacked": isinstance(stage.weights[0], Stack),
        }
        taken = {type(each) for store in stage.stores for each in store.heads.taken}
        after = {
            "headnorm": HeadSum in taken,
            "rotary": Partner in taken,
            "scatter": any(s.scatter for s in stage.stores),
        }
        return " ".join(
            [
                *(word for word, applies in words.items() if applies),
                "implicit gemm" if isinstance(stage.x, Patches) and not stage.routes else "gemm",
                *(word for word, applies in after.items() if applies),
            ]
        )
    functions = {function_name(call) for value in stage.values for call in find(value, tvm.ir.Call)}
    if not stage.reductions:
        return "elementwise"
    if "exp" in functions and any(each.reduction.term(tirx.Max) is not None for each in stage.reductions):
        return "softmax"
    return "norm" if functions & {"rsqrt", "sqrt"} else "row reduction"
