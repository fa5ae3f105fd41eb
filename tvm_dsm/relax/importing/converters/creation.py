"""New tensors whose extents vary or are large, casts, and assertions. PyTorch itself makes the small fixed ones."""

from typing import Any

from ..builder import Builder, Tensor, is_float, literal
from .registry import converts


@converts("full full_like new_full")
def full(b: Builder, _: Any, fill_value: Any, size: Any = None) -> Tensor:
    return b.full(b.shape, fill_value, b.dtype)


@converts("scalar_tensor")
def scalar_tensor(b: Builder, number: Any) -> Tensor:
    return b.cast(number, b.dtype)


@converts("empty.memory_format empty_strided empty_permuted")
def empty(b: Builder, _: Any, stride: Any = None, physical_layout: Any = None) -> Tensor:
    return b.full(b.shape, 0, b.dtype)


@converts("arange.start_step")
def arange(b: Builder, start: Any, end: Any, step: Any) -> Tensor:
    exact = "float64" if is_float(b.dtype) else "int64"
    steps = b.compute("arange", b.shape, lambda i: literal(start, exact) + i[0].astype(exact) * literal(step, exact))
    return b.cast(steps, b.dtype)


@converts("prims::iota")
def iota(b: Builder, _: Any, start: Any, step: Any, requires_grad: bool) -> Tensor:
    return arange(b, start, None, step)


@converts("_to_copy clone alias detach lift_fresh_copy prims::convert_element_type prims::view_of")
def cast(b: Builder, x: Tensor) -> Tensor:
    return b.cast(x, b.dtype)


@converts("copy")
def copy(b: Builder, _: Tensor, src: Any) -> Tensor:
    return b.expand(b.cast(src, b.dtype), b.shape)


@converts("_assert_async.msg")
def assertion(b: Builder, holds: Tensor, assert_msg: str) -> None:
    if holds not in b.values or not b.values[holds].all():
        b.refuse_where(b.map("not", lambda v: v.astype("int8") == 0, b.cast(holds, "bool")), assert_msg.rstrip("."))


@converts("_assert_tensor_metadata")
def traced_assertion(b: Builder, _: Tensor, size: Any, stride: Any) -> None:
    """The trace has shown that it holds."""
