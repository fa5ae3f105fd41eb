"""The derivatives of a dense kernel, which has none. Asking for one is an error, and merely calling it is not."""

from collections.abc import Sequence
from typing import Any

from ..errors import ArgumentError
from ..runtime.autograd import WAYS_OUT
from .registration import define


def _refuse(gradient: Any, name: str) -> None:
    raise ArgumentError(f"The operator {name} is a dense kernel, which has no gradient. {WAYS_OUT}")


# An operator, since torch.compile traces a backward pass that may never run.
_refusal = define("_no_gradient", "(Tensor gradient, str name) -> Tensor", _refuse, lambda like, _: like.new_empty(()))


class NoGradient:
    def __init__(self, name: str) -> None:
        self._name = name

    def saved(self, args: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        return [(arg.shape, arg.dtype) if is_needed else None for arg, is_needed in zip(args, needed, strict=True)]

    def backward(self, saved: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        never = _refusal(next(each for each in gradients if each is not None), self._name)
        return [each and never.to(each[1]).expand(each[0]) for each in saved]

    def forward(self, args: Sequence[Any], tangents: Sequence[Any]) -> None:
        _refuse(None, self._name)
