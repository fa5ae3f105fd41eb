"""The `torch.compile` backend: our kernels for linear layers and attention, and Inductor for the rest."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
import tvm
import tvm_ffi
from torch import fx
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.utils._pytree import tree_leaves
from tvm import tirx

from ..errors import BuildError, OptionError, ScheduleError, TuningError
from ..ir.expressions import HALVES
from ..layers.parts import Layer
from ..layers.translation import Value
from ..runtime.driver import can_run
from ..runtime.target import HOPPER, parse_target
from ..tuner.jobs import Job
from ..tuner.measure import forker
from ..tuner.neighbours import among_neighbours
from ..tuner.result import Result
from ..tuner.settings import Settings
from ..tuner.side_by_side import Tuning, side_by_side
from ..tuner.units import Unit
from .comparison import compare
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
        if not reason and settings.max_trials and settings.cache != "only" and can_run(HOPPER):
            forker.start()
        contests = _Contests(settings, reason)
        contests.report(replace_layers(graph, contests.serve))
        return compile_fx_inner(graph, examples, **how)

    _densify_masks(module)
    # Inductor pads those products that it happens to time as faster so, which would cut our layers up.
    is_training = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)
    patches = ({} if is_training else {"shape_padding": False}) | torch._inductor.list_mode_options(mode or "default")
    # That cache does not know of our rewriting, and would trade graphs with plain Inductor.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(module, inputs, inner_compile=compile_graph, config_patches=patches | options)


def _densify_masks(module: fx.GraphModule) -> None:
    """Under a mask that is broadcast along the keys, PyTorch would spell attention out in float32."""
    for node in module.graph.find_nodes(op="call_function", target=torch._C._nn.scaled_dot_product_attention):
        mask = node.args[3] if node.args[3:] else node.kwargs.get("attn_mask")
        if isinstance(mask, fx.Node) and mask.meta["example_value"].stride()[-1:] == (0,):
            with module.graph.inserting_before(node):
                node.replace_input_with(mask, dense := module.graph.call_method("contiguous", (mask,)))
            dense.meta["example_value"] = mask.meta["example_value"].contiguous()
    module.recompile()


class _Contests:
    """Each distinct layer is tuned once, and timed against PyTorch's own kernels."""

    def __init__(self, settings: Settings, reason: str | None) -> None:
        self._settings, self._reason = settings, reason
        self._known: dict[int, tuple[Result | None, Outcome]] = {}
        self._jobs: dict[int, Job] = {}

    def serve(self, layers: Sequence[Layer]) -> dict[tirx.PrimFunc, Result | None]:
        groups, new = dict[tirx.PrimFunc, list[Layer]](), dict[int, Layer]()
        for layer in layers:
            groups.setdefault(layer.func, []).append(layer)
        keys = {func: tvm_ffi.structural_hash(func) for func in groups}
        for key, group in zip(keys.values(), groups.values(), strict=True):
            reason = self._reason or next(filter(None, map(_obstacle, group)), None)
            if key not in self._known:
                self._known[key] = None, Outcome(str(group[0]), len(group), reason)
                new |= {} if reason else {key: group[0]}
            elif reason and (self._known[key][0] or new.pop(key, None)):
                self._known[key] = None, replace(self._known[key][1], reason=reason)
        tunings = side_by_side([functools.partial(self._tuned, *each) for each in new.items()], self._settings)
        for (key, layer), tuned in zip(new.items(), tunings, strict=True):
            self._known[key] = _contest(layer, tuned, self._known[key][1])
        if new:
            with torch.cuda.device(_device(next(iter(new.values())))):
                self._time_together([keys[layer.func] for layer in layers])
        return {func: self._known[key][0] for func, key in keys.items()}

    def report(self, replaced: Sequence[Layer]) -> None:
        counts = Counter(tvm_ffi.structural_hash(layer.func) for layer in replaced)
        for key, (_, outcome) in self._known.items():
            if counts[key] or outcome.reason:
                note(replace(outcome, count=counts[key] or outcome.count))

    def _tuned(self, key: int, layer: Layer) -> Result:
        with torch.cuda.device(_device(layer)):
            unit = Unit.of(tvm.IRModule({"main": layer.func}), parse_target(f"cuda -arch={HOPPER}"), self._settings)
            self._jobs |= {key: unit.jobs[0]} if unit.is_one_job else {}
            return unit.tune(self._settings)

    def _time_together(self, order: Sequence[int]) -> None:
        ours = {key: result for key in self._jobs if (result := self._known[key][0])}
        numbers = {key: i for i, key in enumerate(ours)}
        jobs, calls = [self._jobs[key] for key in ours], list(map(numbers.get, order))
        for key, result in zip(ours, among_neighbours(jobs, [*ours.values()], calls, self._settings), strict=True):
            self._known[key] = result, self._known[key][1]


def _contest(layer: Layer, tuned: Tuning, outcome: Outcome) -> tuple[Result | None, Outcome]:
    # PyTorch would copy an expert for each row.
    has_experts = any(getattr(each, "routes", None) for each in layer.part.stages)
    try:
        with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch.no_grad(), torch.cuda.device(_device(layer)):
            if (result := tuned()).fallback_reason:
                return None, replace(outcome, reason=result.fallback_reason)
            if has_experts or not layer.products:
                return result, outcome
            ours, theirs = compare(result, layer)
    except (BuildError, ScheduleError, TuningError, torch.OutOfMemoryError) as error:
        return None, replace(outcome, reason=f"it could not be tuned: {error}")
    outcome = replace(outcome, time_us=ours, torch_us=theirs)
    return (result, outcome) if ours < theirs else (None, replace(outcome, reason="that is faster"))


def _device(layer: Layer) -> torch.device:
    nodes = [*layer.products, *(each.origin for each in (*layer.inputs, *layer.outputs))]
    return next(tree_leaves(node.meta["val"])[0].device for node in nodes if node is not None)


def _obstacle(layer: Layer) -> str | None:
    device = _device(layer)
    if device.type != "cuda" or not can_run(HOPPER, device.index):
        return f"{device} is not a Hopper GPU"
    for dtype in (str(tree_leaves(node.meta["val"])[0].dtype).removeprefix("torch.") for node in layer.products):
        if dtype not in HALVES:
            return f"it is {dtype}"
    if layer.part.reason:
        return layer.part.reason
    if any(each.origin and each.origin.meta["val"].device != device for each in layer.inputs):
        return "its operands are on several devices"
    if not all(_is_dense(each) for each in layer.weights if each.origin):
        return "its weights are strided, or a convolution's not channels_last, and would have to be copied"
    return None


def _is_dense(value: Value) -> bool:
    example = value.origin.meta["val"]
    with example.fake_mode:
        return bool((example.permute(value.order) if value.order else example).is_contiguous())
