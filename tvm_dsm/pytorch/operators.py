"""A kernel as a PyTorch custom operator."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import OptionError
from ..runtime.kernel import Kernel
from ..runtime.signature import Param
from ..sparse.kernel import SparseKernel
from ..tuner.settings import Settings
from .sparse_gradients import Gradients, with_device_values

NAMESPACE = "tvm_dsm"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_defined: dict[str, tuple[str, Any]] = {}
_defining = threading.RLock()


def custom_op(kernel: Kernel, name: str | None = None, **options: Any) -> Any:
    """`torch.ops.tvm_dsm.<name>`, which takes the kernel's inputs and returns its outputs.

    A sparse kernel's also takes `values=`, and has gradients. Their kernels are tuned with `options` at first use.
    """
    if not isinstance(kernel, Kernel):
        raise OptionError(f"custom_op takes a built kernel, such as result.build(), not {type(kernel).__name__}.")
    if name is not None and not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise OptionError(f"name must be an identifier, not {name!r}.")
    settings, digest = Settings.of(options), _digest(kernel)
    name = name or f"kernel_{digest[:16]}"
    with _defining:
        if name not in _defined:
            _defined[name] = digest, _define(kernel, name, settings)
        if _defined[name][0] != digest:
            raise OptionError(f"{NAMESPACE}::{name} is already another kernel. Give this one a name of its own.")
        return _defined[name][1]


def _digest(kernel: Kernel) -> str:
    """The same in every process, so that Inductor's cache holds."""
    digest = hashlib.sha256(f"{kernel.source} {kernel._binary.signature}".encode())
    for each in kernel._constants:
        digest.update(each.tobytes() if hasattr(each, "tobytes") else repr(each).encode())
    if isinstance(kernel, SparseKernel):  # these say what `values=` means
        digest.update(kernel.workload.product.to_json().encode())
        for axis in kernel.workload.pattern.coords:
            digest.update(axis.tobytes())
    return digest.hexdigest()


def _define(kernel: Kernel, name: str, settings: Settings) -> Any:
    inputs = [param for param in kernel.params if param.role != "output"]
    outputs = [param for param in kernel.params if param.role == "output"]
    places = [(inputs + outputs).index(param) for param in kernel.params]
    allocate, is_sparse = _allocator(inputs, outputs), isinstance(kernel, SparseKernel)

    def run(*args: Any) -> Any:
        made = allocate(args)
        if len(args) > len(inputs) and args[-1] is not None:
            with_device_values(kernel, args[-1], [*args[:-1], *made])
        else:
            everything = (*args[: len(inputs)], *made)
            kernel(*[everything[i] for i in places])
        return _returned(made)

    arguments = [f"{_schema_type(param, i)} arg{i}" for i, param in enumerate(inputs)]
    arguments += ["Tensor? values=None"] * is_sparse
    returns = "Tensor" if len(outputs) == 1 else f"({', '.join(['Tensor'] * len(outputs))})"
    _library.define(f"{name}({', '.join(arguments)}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default
    torch.library.register_fake(operator, lambda *args: _returned(allocate(args)), lib=_library)
    if isinstance(kernel, SparseKernel):
        gradients = Gradients(kernel, settings, custom_op)
        torch.library.register_autograd(operator, gradients.backward, setup_context=gradients.remember, lib=_library)
    return operator


def _allocator(inputs: list[Param], outputs: list[Param]) -> Callable[[Sequence[Any]], list[Any]]:
    sources: dict[int | str, Callable[[Sequence[Any]], Any]] = {}
    for i, param in enumerate(inputs):
        if param.shape is None:
            sources[param.name] = lambda args, i=i: args[i]  # type: ignore[misc]
        for axis, extent in enumerate(param.shape or ()):
            if isinstance(extent, str):
                sources[extent] = lambda args, i=i, axis=axis: args[i].shape[axis]  # type: ignore[misc]
    arrays = [i for i, param in enumerate(inputs) if param.shape is not None]
    unknown = [e for param in outputs for e in param.shape or () if isinstance(e, str) and e not in sources]
    if unknown or not arrays:
        raise OptionError("An operator's inputs must include an array, and give every extent of its outputs.")
    wanted = [(param.shape or (), getattr(torch, param.dtype)) for param in outputs]

    def allocate(args: Sequence[Any]) -> list[Any]:
        like = args[arrays[0]]
        return [like.new_empty([sources[e](args) if e in sources else e for e in s], dtype=t) for s, t in wanted]

    return allocate


def _schema_type(param: Param, position: int) -> str:
    if param.shape is None:
        return "SymInt" if "int" in param.dtype else "float"
    return f"Tensor(a{position}!)" if param.role == "inout" else "Tensor"


def _returned(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
