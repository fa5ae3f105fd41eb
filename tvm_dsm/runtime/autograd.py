"""Tells PyTorch about the tensors that compiled code writes, which it cannot see."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from ..errors import ArgumentError

WAYS_OUT = (
    "A sparse kernel has derivatives through tvm_dsm.torch.custom_op. For anything else, detach the inputs or call it "
    "under torch.no_grad() if no gradient is to pass, and otherwise compute this step in PyTorch."
)


def note_writes(read: Sequence[Any], written: Sequence[Any]) -> None:
    """Counts a new version of each written tensor, and makes a backward pass through it raise."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return
    read, written = ([each for each in group if isinstance(each, torch.Tensor)] for group in (read, written))
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        if any(forward_ad.unpack_dual(each).tangent is not None for each in (*read, *written)):
            raise ArgumentError(f"A kernel's call would drop the tangent of a dual tensor. {WAYS_OUT}")
    torch._C._increment_version(written)
    if not torch.is_grad_enabled() or not any(each.requires_grad for each in (*read, *written)):
        return
    for tensor in filter(torch.is_floating_point, written):
        if (base := tensor._base) is not None:
            # Views from `unbind` or `chunk` refuse a new history, lest a gradient go astray. None will pass here.
            for view in (each for each in (*read, *written) if each._base is base):
                torch._C._autograd._set_creation_meta(view, torch._C._autograd.CreationMeta.DEFAULT)
        elif isinstance(tensor.grad_fn, _barrier()._backward_cls) and not any(each is tensor for each in read):
            tensor.detach_()  # or a loop that reuses its output would keep the history of every call
        try:
            _barrier().apply(tensor, *(each for each in read if each.requires_grad and each is not tensor))
        except RuntimeError as error:
            raise ArgumentError(f"PyTorch does not let the output be written: {error} {WAYS_OUT}") from None


def is_guarded(*tensors: Any) -> bool:
    """Whether `note_writes` has already barred the way from the last to these same parameters."""
    return getattr(tensors[-1].grad_fn, "leaves", None) == [id(each) for each in tensors[:-1] if each.requires_grad]


@functools.cache
def _barrier() -> Any:
    function: Any = sys.modules["torch"].autograd.Function

    class KernelCall(function):
        @staticmethod
        def forward(ctx: Any, written: Any, *read: Any) -> Any:
            ctx.mark_dirty(written)
            if all(each.is_leaf for each in read):  # the graph keeps those alive, so their ids stay theirs
                ctx.leaves = list(map(id, read))
            return written

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> None:
            raise ArgumentError(f"The backward pass has reached a kernel's call, which has no gradient. {WAYS_OUT}")

    return KernelCall
