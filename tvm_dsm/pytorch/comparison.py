"""Times a layer's kernel and PyTorch's own, as a model would run them: in a CUDA graph, with cold weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..ir.arithmetic import ceil_div
from ..ir.definitions import size_of
from ..ir.stages import Contraction
from ..layers.parts import Layer
from ..runtime.device import current_gpu
from ..runtime.kernel import Kernel
from ..runtime.timing import replayed_us
from .reading import op_name

_USUAL_ROWS = 128
_MOST_COPIES = 64


def compare(kernel: Kernel, layer: Layer) -> tuple[float, float]:
    """Our microseconds and PyTorch's. Rows that vary are timed as they were when the graph was traced."""
    example = layer.products[0].meta["val"]
    random, rows = torch.Generator(example.device), _traced(example.shape)[0]  # the user's own sequence must not move
    cold_bytes = sum(2 * size_of(each.buffer) for each in layer.weights)
    copies = range(max(2, min(_MOST_COPIES, ceil_div(2 * current_gpu().l2_bytes, cold_bytes))))

    def made(shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        shape = [extent if isinstance(extent, int) else rows for extent in shape]
        values, scale = torch.empty(shape, dtype=dtype, device=example.device), max(shape, default=1) ** -0.5
        return values.normal_(0, scale, generator=random) if values.is_floating_point() else values.zero_()

    arrays = [made(param.shape or (), getattr(torch, param.dtype)) for param in kernel.params]
    is_cold = [each in layer.weights for each in (*layer.inputs, *layer.outputs)]
    cold = ([each.clone() if flag else each for each, flag in zip(arrays, is_cold, strict=True)] for _ in copies)
    ours = replayed_us([functools.partial(kernel, *each) for each in cold])
    return ours, replayed_us(calls_in_pytorch(layer, made, len(copies)))


def calls_in_pytorch(layer: Layer, made: Callable[..., torch.Tensor], copies: int) -> list[Callable[[], Any]]:
    """The least that Inductor would launch: each product, and one pass for a norm or for the activation of a chain."""

    def like(node: fx.Node) -> torch.Tensor:
        value = node.meta["val"]
        shape, order = _traced(value.shape), sorted(range(value.ndim), key=lambda i: -_traced(value.stride())[i])
        return made([shape[axis] for axis in order], value.dtype).permute([order.index(i) for i in range(value.ndim)])

    def unbiased(node: fx.Node) -> tuple[Any, list[Any]]:
        if op_name(node) == "convolution":
            return node.target, [*fx.map_arg(node.args[:2], like), None, *node.args[3:]]
        return torch.mm, list(fx.map_arg(node.args[-2:], like))

    products = [unbiased(node) for node in layer.products]
    stages = layer.part.stages
    sizes = [products[-1][1][0].numel()] * (sum(isinstance(each, Contraction) for each in stages) - 1)
    sizes += [products[0][1][0].numel()] * (not isinstance(stages[0], Contraction))
    passes = [(torch.neg, [made([size], products[0][1][0].dtype)]) for size in sizes]

    def run(launches: list[tuple[Any, list[Any]]]) -> None:
        for function, args in launches:
            function(*args)

    cold = ([(each, [x, w.clone(), *rest]) for each, (x, w, *rest) in products] for _ in range(copies))
    return [functools.partial(run, [*passes, *each]) for each in cold]


def _traced(extents: Sequence[Any]) -> list[int]:
    return [each if isinstance(each, int) else each.node.hint or _USUAL_ROWS for each in extents]
