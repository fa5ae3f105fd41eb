"""Defines an operator, and how it behaves under autograd, `torch.func` and autocast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from ..errors import ArgumentError

NAMESPACE = "tvm_dsm"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_AUTOCAST = ("AutocastCPU", "AutocastCUDA")


class Derivatives(Protocol):
    """Of one operator. Each sequence has an item for each of its arguments, or results, with None for a zero."""

    def saved(self, args: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        """What `backward` will be given in place of the arguments."""

    def backward(self, saved: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]: ...

    def forward(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any: ...


def define(name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """`allocate` gives results of the right shapes and types, for tracing."""
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default
    torch.library.register_fake(operator, allocate, lib=_library)
    return operator


def register_transforms(operator: Any, derivatives: Derivatives) -> None:
    """`register_autograd` has no forward mode, and does not work under `torch.func`.

    So this does what PyTorch's own operators do: it records one level, and leaves the others to the dispatcher.
    """
    arity, written = len(operator._schema.arguments), _written(operator)

    def below(keys: Any, args: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, state: tuple[Any, bool, bool], *args: Any) -> tuple[Any, ...]:
        keys, records_backward, records_forward = state
        with torch.set_grad_enabled(records_backward), forward_ad._set_fwd_grad_enabled(records_forward):
            results = _as_tuple(below(keys, args))
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*(args[i] for i in written))
        tensors, ctx.others = _split(derivatives.saved(args, ctx.needs_input_grad[1:]))
        ctx.save_for_backward(*tensors)
        if forward_ad._current_level >= 0:
            ctx.for_jvp = args, records_forward
        return *results, *(args[i] for i in written)

    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if all(each is None for each in gradients):
            return (None,) * (1 + arity)
        saved = [other if each is None else each for each, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        return None, *derivatives.backward(saved, gradients, ctx.needs_input_grad[1:])

    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        # PyTorch has turned the forward mode off, which would hide this step from an enclosing jvp.
        args, records_forward = vars(ctx).pop("for_jvp")
        with forward_ad._set_fwd_grad_enabled(records_forward):
            primals = [forward_ad.unpack_dual(each).primal if isinstance(each, torch.Tensor) else each for each in args]
            return derivatives.forward(primals, tangents)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    function: Any = type(operator._opname, (torch.autograd.function._SingleLevelFunction,), methods)

    def record(keys: Any, *args: Any) -> Any:
        if forward_ad._current_level < 0 and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return below(keys, args)
        is_nested = torch._C._are_functorch_transforms_active()  # then the levels below have to record as well
        state = keys, is_nested and torch.is_grad_enabled(), is_nested and torch._C._is_fwd_grad_enabled()
        with enable_single_level_autograd_function():
            results = function.apply(state, *args, *[None] * (arity - len(args)))
        return _as_declared(operator, results[: len(results) - len(written)])

    _library.impl(operator, record, "Autograd", with_keyset=True)
    torch.library.register_vmap(operator, functools.partial(_one_by_one, operator), lib=_library)


def register_autocast(operator: Any, dtypes: Sequence[Any]) -> None:
    """Each input takes the kernel's type. As in PyTorch's own operators, float64 is never narrowed."""
    keys = [getattr(torch._C.DispatchKey, name) for name in _AUTOCAST]
    off, written = functools.reduce(lambda a, b: a | b, map(torch._C.DispatchKeySet, keys)), _written(operator)

    def cast(i: int, arg: Any) -> Any:
        is_eligible = isinstance(arg, torch.Tensor) and arg.is_floating_point() and arg.dtype != torch.float64
        return arg.to(dtypes[i]) if is_eligible and i not in written and dtypes[i].is_floating_point else arg

    def run(*args: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(off):
            return operator(*(cast(i, arg) for i, arg in enumerate(args)))

    for name in _AUTOCAST:
        _library.impl(operator, run, name)


def returned(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _as_declared(operator: Any, results: Sequence[Any]) -> Any:
    is_list = any(isinstance(each.type, torch.ListType) for each in operator._schema.returns)
    return list(results) if is_list else returned(results)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return (results,) if isinstance(results, torch.Tensor) else tuple(results or ())


def _written(operator: Any) -> list[int]:
    return [i for i, each in enumerate(operator._schema.arguments) if each.is_write]


def _split(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The tensors, and the others, with None in each other's places."""
    tensors = [each if isinstance(each, torch.Tensor) else None for each in values]
    return tensors, [None if isinstance(each, torch.Tensor) else each for each in values]


def _one_by_one(operator: Any, info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    """A kernel is tuned for one shape, so `vmap` calls it for each member of the batch."""
    if any(axes[i] is None for i in _written(operator)):
        raise ArgumentError("vmap must also run over each array that the kernel updates in place.")

    def member(arg: Any, axis: int | None, i: int) -> Any:
        if axis is None:
            return arg
        return arg.select(axis, i) if info.batch_size else arg.sum(axis, dtype=arg.dtype)

    calls = ([member(*pair, i) for pair in zip(args, axes, strict=True)] for i in range(info.batch_size or 1))
    members = [_as_tuple(operator(*each)) for each in calls]
    results = [torch.stack(each)[: info.batch_size] for each in zip(*members, strict=True)]
    return _as_declared(operator, results), _as_declared(operator, [0] * len(results))
