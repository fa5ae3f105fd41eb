"""The `torch.compile` backend: our kernels for linear layers and chains, and Inductor for the rest."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
import tvm
from torch import fx
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

from ..errors import BuildError, OptionError, ScheduleError, TuningError
from ..ir.expressions import HALVES
from ..layers.parts import Layer
from ..layers.translation import Value
from ..runtime.driver import can_run
from ..runtime.target import HOPPER, parse_target
from ..tuner.settings import Settings
from ..tuner.units import Unit
from .comparison import compare
from .operators import inference_op
from .reading import op_name
from .reports import Outcome, note
from .rewriting import replace_layers

_TRIALS = 32  # for each distinct layer


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """`options` has those of `tune`, and Inductor's."""
    names, options = {each.name for each in fields(Settings)}, dict(options or {})
    settings = Settings.of({"max_trials": _TRIALS} | {name: options.pop(name) for name in names & set(options)})
    if unknown := set(options) - set(torch._inductor.list_options()):
        raise OptionError(f"{sorted(unknown)[0]!r} is an option neither of tvm_dsm.tune nor of Inductor.")

    def compile_graph(graph: fx.GraphModule, examples: Sequence[Any], **how: Any) -> Any:
        reason = None if how.get("is_inference") else "it is compiled for training"
        if any(op_name(node).startswith("as_strided") for node in graph.graph.nodes):
            reason = reason or "the graph has an as_strided, which depends on how results lie in memory"
        replace_layers(graph, functools.partial(_serve, settings, reason))
        return compile_fx_inner(graph, examples, **how)

    patches = torch._inductor.list_mode_options(mode or "default") | options
    # That cache does not know of our rewriting, and would trade graphs with plain Inductor.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(module, inputs, inner_compile=compile_graph, config_patches=patches)


def _serve(settings: Settings, reason: str | None, layers: Sequence[Layer]) -> Any:
    reason = reason or next(filter(None, map(_obstacle, layers)), None)
    operator, times = None, (None, None)
    if reason is None:
        with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch.no_grad():
            with torch.cuda.device(layers[0].products[0].meta["val"].device):
                reason, operator, times = _contest(settings, layers[0])
    note(Outcome(str(layers[0]), len(layers), reason, *times))
    return None if reason else operator


def _obstacle(layer: Layer) -> str | None:
    example = layer.products[0].meta["val"]
    device, dtype = example.device, str(example.dtype).removeprefix("torch.")
    if device.type != "cuda" or not can_run(HOPPER, device.index):
        return f"{device} is not a Hopper GPU"
    if dtype not in HALVES:
        return f"it is {dtype}"
    if layer.part.reason:
        return layer.part.reason
    if any(each.origin is None for each in (*layer.inputs, *layer.outputs)):
        return "an operand would first have to be copied to another layout"
    if any(each.origin.meta["val"].device != device for each in layer.inputs):
        return "its operands are on several devices"
    if not all(map(_is_dense, layer.weights)):
        return "its weights are strided, or a convolution's not channels_last, and would have to be copied"
    return None


def _is_dense(value: Value) -> bool:
    example = value.origin.meta["val"]
    with example.fake_mode:
        return bool((example.permute(value.order) if value.order else example).is_contiguous())


def _contest(settings: Settings, layer: Layer) -> tuple[str | None, Any, Any]:
    try:
        target = parse_target(f"cuda -arch={HOPPER}")
        result = Unit.of(tvm.IRModule({"main": layer.func}), target, settings).tune(settings)
        if result.fallback_reason:
            return result.fallback_reason, None, (None, None)
        kernel = result.build()
        ours, theirs = times = compare(kernel, layer)
    except (BuildError, ScheduleError, TuningError, torch.OutOfMemoryError) as error:
        return f"it could not be tuned: {error}", None, (None, None)
    return (None, inference_op(kernel), times) if ours < theirs else ("that is faster", None, times)
