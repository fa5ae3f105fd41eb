"""A kernel as a PyTorch custom operator."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import OptionError
from ..runtime.kernel import Kernel
from ..runtime.signature import Param
from ..sparse.kernel import MatrixKernel, SparseKernel
from ..sparse.notation.derivatives import is_multilinear
from ..sparse.resident import ResidentKernel
from ..tuner.settings import Settings
from .no_gradient import NoGradient
from .program_gradients import Programs
from .registration import NAMESPACE, define, register_autocast, register_transforms, returned
from .sparse_gradients import Products
from .sparse_values import WithValues

Allocate = Callable[[Sequence[Any]], list[Any]]

_SEARCH_OBJECTS = ("rules", "strategy", "cost_model")  # options that cannot be pickled


class _Definition:
    """An operator with all that PyTorch's own have. It pickles as the call of `custom_op` that makes it."""

    def __init__(self, kernel: Kernel, name: str, digest: str) -> None:
        self._kernel, self._name, self.digest, self._options = kernel, name, digest, dict[str, Any]()
        inputs, outputs = ([param for param in kernel.params if (param.role == "output") == x] for x in (False, True))
        allocate, dtypes = _allocator(inputs, outputs), [getattr(torch, param.dtype, None) for param in inputs]
        self._products: Products | Programs | None = None
        if isinstance(kernel, SparseKernel) and is_multilinear(kernel.workload.product):
            self.operator = _define(kernel, name, allocate, _by_slots(kernel, allocate))
            self._products = Products(kernel, self.operator, Settings.of({}))
        elif isinstance(kernel, MatrixKernel):
            self._products = programs = Programs(kernel, allocate)
            with_values = _by_slots(kernel, allocate) if isinstance(kernel, SparseKernel) else programs.with_values
            programs.register(operator := _define(kernel, name, allocate, with_values))
            self.operator = operator
        else:
            self.operator = _define(kernel, name, allocate, None)
            register_transforms(self.operator, NoGradient(name))
        dtypes += [getattr(torch, kernel.workload.product.dtype)] if isinstance(kernel, MatrixKernel) else []
        register_autocast(self.operator, dtypes)
        self.operator.__reduce_ex__ = lambda protocol: (_unpickled, (self._kernel, self._name, self._options))

    def tune_with(self, options: dict[str, Any]) -> None:
        self._options = {name: value for name, value in options.items() if name not in _SEARCH_OBJECTS}
        if self._products:
            self._products.settings = Settings.of(options)


_defined: dict[str, _Definition] = {}
_layers: dict[str, Any] = {}
_defining = threading.RLock()


def custom_op(kernel: Kernel, name: str | None = None, **options: Any) -> Any:
    """`torch.ops.tvm_dsm.<name>`, which takes the kernel's inputs and returns its outputs.

    A sparse kernel's also takes `values=`, and has gradients. Their kernels are tuned with `options` at first use.
    """
    if not isinstance(kernel, Kernel):
        raise OptionError(f"custom_op takes a built kernel, such as result.build(), not {type(kernel).__name__}.")
    if name is not None and not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise OptionError(f"name must be an identifier, not {name!r}.")
    Settings.of(options)
    kernel = kernel.on_host if isinstance(kernel, ResidentKernel) else kernel
    digest = _digest(kernel)
    name = name or f"kernel_{digest[:16]}"
    with _defining:
        if name not in _defined:
            _defined[name] = _Definition(kernel, name, digest)
        if _defined[name].digest != digest:
            raise OptionError(f"{NAMESPACE}::{name} is already another kernel. Give this one a name of its own.")
        if options:
            _defined[name].tune_with(options)
        return _defined[name].operator


def inference_op(kernel: Kernel, workspace: int = 0) -> Any:
    """For a graph that has been traced with no gradients. It spares each call autograd's turn through Python.

    It takes a list of the inputs, and one of any arrays that are updated. So many last outputs are not returned.
    """
    outputs = [param for param in kernel.params if param.role == "output"]
    allocate, count = _allocator([p for p in kernel.params if p.role == "input"], outputs), len(outputs) - workspace

    def run(inputs: list[Any], updated: Sequence[Any] = ()) -> Any:
        kernel(*inputs, *updated, *(made := allocate(inputs)))
        return returned(made[:count])

    updated = ", Tensor(a!)[] updated" * any(param.role == "inout" for param in kernel.params)
    schema, name = f"(Tensor[] inputs{updated}) -> {_returns(count)}", f"_layers_{_digest(kernel)[:16]}"
    with _defining:
        if name not in _layers:
            _layers[name] = define(name, schema, run, lambda inputs, updated=(): returned(allocate(inputs)[:count]))
        return _layers[name]


raise_counts = define(
    "_raise_counts",
    "(Tensor(a!)[] updated, int step) -> ()",
    lambda updated, step: torch._foreach_add_(updated, step) and None,
    lambda updated, step: None,
)


def _unpickled(kernel: Kernel, name: str, options: dict[str, Any]) -> Any:
    return custom_op(kernel, name, **options)


def _digest(kernel: Kernel) -> str:
    """The same in every process, so that Inductor's cache holds."""
    digest = hashlib.sha256(f"{kernel._binary.digest()} {kernel._binary.signature}".encode())
    for each in kernel._constants:
        digest.update(each.tobytes() if hasattr(each, "tobytes") else repr(each).encode())
    if isinstance(kernel, MatrixKernel):  # these say what `values=` means
        digest.update(kernel.workload.product.to_json().encode())
        for axis in kernel.workload.pattern.coords:
            digest.update(axis.tobytes())
    return digest.hexdigest()


def _by_slots(kernel: SparseKernel, allocate: Allocate) -> Callable[..., list[Any]]:
    call = WithValues(kernel)

    def run(values: Any, *inputs: Any) -> list[Any]:
        call(values, *inputs, *(made := allocate(inputs)))
        return made

    return run


def _define(kernel: Kernel, name: str, allocate: Allocate, with_values: Callable[..., list[Any]] | None) -> Any:
    inputs = [param for param in kernel.params if param.role != "output"]
    order = sorted(range(len(kernel.params)), key=lambda i: kernel.params[i].role == "output")
    places = [order.index(i) for i in range(len(order))]  # by position, as two parameters may have one name

    def run(*args: Any) -> Any:
        if with_values and len(args) > len(inputs) and args[-1] is not None:
            return returned(with_values(args[-1], *args[:-1]))
        everything = (*args[: len(inputs)], *(made := allocate(args)))
        kernel(*[everything[i] for i in places])
        return returned(made)

    arguments = [f"{_schema_type(param, i)} arg{i}" for i, param in enumerate(inputs)]
    arguments += ["Tensor? values=None"] * bool(with_values)
    schema = f"({', '.join(arguments)}) -> {_returns(len(kernel.params) - len(inputs))}"
    return define(name, schema, run, lambda *args: returned(allocate(args)))


def _returns(count: int) -> str:
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"


def _allocator(inputs: list[Param], outputs: list[Param]) -> Allocate:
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
