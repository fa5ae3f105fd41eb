"""Times a kernel beside the vendor's library as PyTorch calls it, on the same operands."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import DeviceError, OptionError
from ..ir.arithmetic import ceil_div
from ..runtime.device import current_gpu
from ..runtime.kernel import Kernel
from ..runtime.timing import cpu_time_us, replayed_us

_CALLS = 20


def chain_times(kernel: Kernel, activation: str, gated: bool) -> dict[str, Any]:
    """With enough copies of the weights that they are cold."""
    torch, (x, *weights, out) = _operands(kernel)
    function = getattr(torch.nn.functional, activation, lambda value: value)
    function = torch.nn.GELU("tanh") if activation == "gelu_tanh" else function

    def theirs(first: Any, *rest: Any) -> Any:
        hidden = function(x @ first.T) * (x @ rest[0].T) if gated else function(x @ first.T)
        return hidden @ rest[-1].T if rest[gated:] else hidden

    count = min(256, ceil_div(2 * current_gpu().l2_bytes, sum(each.nbytes for each in weights))) if x.is_cuda else 1
    copies = [[each.clone() for each in weights] for _ in range(count)]
    calls = [[functools.partial(f, *each) for each in copies] for f in (lambda *w: kernel(x, *w, out), theirs)]
    return _race("cuBLAS" if x.is_cuda else "PyTorch's CPU kernels", x.is_cuda, *calls)


def sparse_times(kernel: Kernel, a: Any) -> dict[str, Any]:
    torch, (*dense, out) = _operands(kernel)
    with warnings.catch_warnings(action="ignore"):  # that its sparse tensors are in beta
        matrix = torch.sparse_csr_tensor(a.indptr, a.indices, a.data, a.shape, dtype=out.dtype).to(out.device)

    def theirs() -> Any:
        return torch.sparse.sampled_addmm(matrix, dense[0], dense[1].T, beta=0) if dense[1:] else matrix @ dense[0]

    try:
        theirs()
    except RuntimeError as error:
        raise OptionError(f"PyTorch has no such product to compare with: {error}") from None
    vendor = "cuSPARSE, through torch.sparse" if out.is_cuda else "torch.sparse"
    return _race(vendor, out.is_cuda, [lambda: kernel(*dense, out)] * _CALLS, [theirs] * _CALLS)


def _operands(kernel: Kernel) -> tuple[Any, list[Any]]:
    try:
        import torch
    except ImportError:
        raise OptionError("--compare needs PyTorch: pip install 'tvm-dsm[torch]'") from None
    device = "cuda" if kernel._binary.signature.architecture else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise DeviceError("--compare needs a GPU for this target, and a PyTorch that can use it.")
    made = (torch.randn(param.shape, device=device).to(getattr(torch, param.dtype)) / 16 for param in kernel.params)
    return torch, list(made)


def _race(vendor: str, on_gpu: bool, *contenders: Sequence[Callable[[], Any]]) -> dict[str, Any]:
    ours, theirs = (replayed_us(calls) if on_gpu else cpu_time_us(calls[0]) for calls in contenders)
    return {"vendor": vendor, "vendor_us": theirs, "ours_us": ours, "ratio": theirs / ours}
