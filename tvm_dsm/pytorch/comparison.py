"""Times a layer's kernel and PyTorch's own, as a model would run them: in a CUDA graph, with cold weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..dense.problem import steering_values
from ..dense.recognition import read_stages
from ..ir.arithmetic import ceil_div
from ..ir.definitions import size_of
from ..ir.expressions import bytes_of
from ..ir.stages import Contraction
from ..layers.parts import Layer
from ..runtime.device import current_gpu
from ..runtime.timing import replayed_us
from ..tuner.result import Result
from .reading import is_attention, op_name

_USUAL_ROWS = 128
_MOST_COPIES = 64


def compare(result: Result, layer: Layer) -> tuple[float, float]:
    """Our microseconds and PyTorch's. Rows that vary are timed as they were when the graph was traced."""
    example = tree_leaves(layer.products[0].meta["val"])[0]
    random, rows = torch.Generator(example.device), _traced(example.shape)[0]  # the user's own sequence must not move
    cold_bytes = sum(size_of(each.buffer) * bytes_of(each.dtype) for each in layer.weights)
    copies = max(2, min(_MOST_COPIES, ceil_div(2 * current_gpu().l2_bytes, cold_bytes)))

    def made(shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        shape = [extent if isinstance(extent, int) else rows for extent in shape]
        values, scale = torch.zeros(shape, dtype=dtype, device=example.device), max(shape, default=1) ** -0.5
        return values.normal_(0, scale, generator=random) if dtype.is_floating_point and dtype.itemsize > 1 else values

    ours = (result.measured and result.time_us) or replayed_us(_our_calls(result, layer, made, copies))
    return ours, replayed_us(calls_in_pytorch(layer, made, copies))


def _our_calls(result: Result, layer: Layer, made: Callable[..., torch.Tensor], copies: int) -> list[Callable[[], Any]]:
    kernel = result.build()
    arrays = [made(param.shape or (), getattr(torch, param.dtype)) for param in kernel.params]
    if not any(each.varies for each in layer.inputs):
        graph = read_stages(layer.func)
        for param, values in steering_values(graph).items():
            arrays[list(graph.params).index(param)].copy_(torch.as_tensor(values))
    is_cold = [each in layer.weights for each in (*layer.inputs, *layer.outputs)]
    cold = ([each.clone() if flag else each for each, flag in zip(arrays, is_cold, strict=True)] for _ in range(copies))
    return [functools.partial(kernel, *each) for each in cold]


def calls_in_pytorch(layer: Layer, made: Callable[..., torch.Tensor], copies: int) -> list[Callable[[], Any]]:
    """The least that Inductor would launch: each product, and a pass for each kind of work around them."""

    def like(node: fx.Node) -> torch.Tensor:
        value = node.meta["val"]
        shape, strides = _traced(value.shape), _traced(value.stride())
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        return made([span], value.dtype).as_strided(shape, strides)

    def unbiased(node: fx.Node) -> tuple[Any, list[Any]]:
        if op_name(node) == "convolution":
            return node.target, [*fx.map_arg(node.args[:2], like), None, *node.args[3:]]
        if is_attention(node) or op_name(node) == "_scaled_mm":
            return functools.partial(node.target, **fx.map_arg(node.kwargs, like)), list(fx.map_arg(node.args, like))
        return torch.matmul, list(fx.map_arg(node.args[-2:], like))

    products = [unbiased(node) for node in layer.products]
    stages = layer.part.stages
    first, *later = (each for each in stages if isinstance(each, Contraction))
    if is_attention(layer.products[-1]):  # the copies of shared heads
        keys, values = products[-1][1][1:3]
        sizes = [keys.numel(), values.numel()] * (first.weights[0].parts[0].distinct < keys.shape[0] * keys.shape[1])
    else:
        sizes = [products[-1][1][0].numel()] * len(later)
    sizes += [products[0][1][0].numel()] * (stages[0] is not first)
    sizes += [each.to.rows * each.to.cols for each in first.stores if each.heads.taken or each.scatter][:2]
    passes = [(torch.neg, [made([size], products[0][1][0].dtype)]) for size in sizes]

    def run(launches: list[tuple[Any, list[Any]]]) -> None:
        for function, args in launches:
            function(*args)

    cold = ([(each, [x, w.clone(), *rest]) for each, (x, w, *rest) in products] for _ in range(copies))
    return [functools.partial(run, [*passes, *each]) for each in cold]


def _traced(extents: Sequence[Any]) -> list[int]:
    return [each if isinstance(each, int) else each.node.hint or _USUAL_ROWS for each in extents]
