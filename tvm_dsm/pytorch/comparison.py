"""Times a layer's kernel and PyTorch's own, as a model would run them: in a CUDA graph, with cold weights."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..ir.arithmetic import ceil_div
from ..layers.matching import Layer
from ..layers.nodes import Node
from ..runtime.device import current_gpu
from ..runtime.kernel import Kernel
from ..runtime.timing import replayed_us

_USUAL_ROWS = 128
_MOST_COPIES = 64


def compare(kernel: Kernel, layer: Layer) -> tuple[float, float]:
    """Our microseconds and PyTorch's. Rows that vary are timed as they were when the graph was traced."""
    example = layer.inputs[0].origin.meta["val"]
    rows = example.numel() // layer.inputs[0].cols
    rows = rows if isinstance(rows, int) else rows.node.hint or _USUAL_ROWS
    random = torch.Generator(example.device)  # the user's own sequence must not move
    weights = [linear.args[1] for linear in layer.linears]
    cold_bytes = sum(2 * (node.rows or 0) * node.cols for node in weights)

    def made(param: Any) -> Any:
        shape = [extent if isinstance(extent, int) else rows for extent in param.shape]
        values = torch.empty(shape, dtype=getattr(torch, param.dtype), device=example.device)
        return values.normal_(0, max(shape) ** -0.5, generator=random) if values.is_floating_point() else values.zero_()

    *first, out = map(made, kernel.params)
    copies = [
        [array.clone() if node in weights else array for node, array in zip(layer.inputs, first, strict=True)]
        for _ in range(max(2, min(_MOST_COPIES, ceil_div(2 * current_gpu().l2_bytes, cold_bytes))))
    ]
    ours = replayed_us([functools.partial(kernel, *arrays, out) for arrays in copies])
    return ours, replayed_us([functools.partial(_in_pytorch, layer, arrays) for arrays in copies])


def _in_pytorch(layer: Layer, arrays: Sequence[Any]) -> None:
    """The least that Inductor would launch: each product, and one pass for the activation of a chain."""
    x, known = arrays[0], dict[Node, Any](zip(layer.inputs[1:], arrays[1:], strict=True))
    for tail in layer.tails:
        sums = [product_in_pytorch(each, x, known[each.args[1]]) for each in tail.linears]
        if tail.result not in layer.results:
            x = sums[0][:, : tail.result.cols] * sums[-1][:, -tail.result.cols :]


def product_in_pytorch(linear: Node, x: Any, weights: Any) -> Any:
    if not (window := linear.filter):
        return x @ (weights if linear.detail else weights.T)
    x, weights = x.reshape(-1, *window.image, x.shape[1]), weights.view(-1, *window.size, x.shape[1])
    images = (each.permute(0, 3, 1, 2) for each in (x, weights))
    y = torch.nn.functional.conv2d(*images, None, window.stride, window.padding, window.dilation)
    return y.permute(0, 2, 3, 1).reshape(-1, linear.cols)
