"""How each kind of checkpoint stores a matrix of N outputs and K inputs. Arrays may have a first axis of experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ...ir.arithmetic import ceil_div

Arrays = Mapping[str, torch.Tensor]
Spec = dict[str, tuple[tuple[torch.dtype, ...], tuple[int, ...]]]
"""The types that each array may have, and its shape."""

_FLOATS, _WORDS = (torch.float16, torch.bfloat16, torch.float32), (torch.int32,)
_INDICES = (torch.int32, torch.int64)


class Layout(Protocol):
    def spec(self, n: int, k: int) -> Spec: ...

    def decode(self, arrays: Arrays, n: int, k: int) -> torch.Tensor:
        """[N, K] in float32."""


@dataclass(frozen=True)
class Bytes:
    """An 8-bit float or integer for each weight, and a scale for each block. A block of 0 spans its axis."""

    scale: str
    block: tuple[int, int]
    dtypes: tuple[torch.dtype, ...] = (torch.float8_e4m3fn,)
    has_zeros: bool = False

    def spec(self, n: int, k: int) -> Spec:
        blocks = _groups(n, self.block[0]), _groups(k, self.block[1])
        zeros: Spec = {"weight_zero_point": ((torch.int8,), blocks)} if self.has_zeros else {}
        return {"weight": (self.dtypes, (n, k)), self.scale: (_FLOATS, blocks)} | zeros

    def decode(self, arrays: Arrays, n: int, k: int) -> torch.Tensor:
        def whole(name: str) -> torch.Tensor:
            return _repeated(_repeated(arrays[name], -1, self.block[1], k), -2, self.block[0], n).float()

        codes = arrays["weight"].float()
        return (codes - whole("weight_zero_point") if self.has_zeros else codes) * whole(self.scale)


@dataclass(frozen=True)
class PackQuantized:
    """Of compressed-tensors. Its codes and zero points are signed, and stored with half their range added."""

    bits: int
    group: int
    has_zeros: bool
    is_reordered: bool

    def spec(self, n: int, k: int) -> Spec:
        count, groups = 32 // self.bits, _groups(k, self.group)
        spec: Spec = {"weight_packed": (_WORDS, (n, ceil_div(k, count))), "weight_scale": (_FLOATS, (n, groups))}
        spec |= {"weight_zero_point": (_WORDS, (ceil_div(n, count), groups))} if self.has_zeros else {}
        return spec | ({"weight_g_idx": (_INDICES, (k,))} if self.is_reordered else {})

    def decode(self, arrays: Arrays, n: int, k: int) -> torch.Tensor:
        def whole(grouped: torch.Tensor) -> torch.Tensor:
            return _by_term(grouped.mT, self.group, k, arrays.get("weight_g_idx")).mT

        codes, zeros = _fields(arrays["weight_packed"], -1, self.bits, k), 1 << self.bits - 1
        own = whole(_fields(arrays["weight_zero_point"], -2, self.bits, n)) if self.has_zeros else zeros
        return (codes - own).float() * whole(arrays["weight_scale"]).float()


@dataclass(frozen=True)
class Gptq:
    bits: int
    group: int
    zero_offset: int
    """The first version stores each zero point less 1."""
    is_reordered: bool

    def spec(self, n: int, k: int) -> Spec:
        count, groups = 32 // self.bits, _groups(k, self.group)
        spec: Spec = {"qweight": (_WORDS, (ceil_div(k, count), n)), "qzeros": (_WORDS, (groups, ceil_div(n, count)))}
        return spec | {"scales": (_FLOATS, (groups, n))} | ({"g_idx": (_INDICES, (k,))} if self.is_reordered else {})

    def decode(self, arrays: Arrays, n: int, k: int) -> torch.Tensor:
        zeros = _fields(arrays["qzeros"], -1, self.bits, n) + self.zero_offset & (1 << self.bits) - 1
        zeros, scales = (_by_term(each, self.group, k, arrays.get("g_idx")) for each in (zeros, arrays["scales"]))
        return ((_fields(arrays["qweight"], -2, self.bits, k) - zeros).float() * scales.float()).mT


@dataclass(frozen=True)
class Awq:
    group: int

    def spec(self, n: int, k: int) -> Spec:
        words, groups = ceil_div(n, 8), _groups(k, self.group)
        return {"qweight": (_WORDS, (k, words)), "qzeros": (_WORDS, (groups, words)), "scales": (_FLOATS, (groups, n))}

    def decode(self, arrays: Arrays, n: int, k: int) -> torch.Tensor:
        column = torch.arange(8, dtype=torch.int32, device=arrays["qweight"].device)
        shifts = (column >> 1) * 4 + (column & 1) * 16  # a word has the even columns, and then the odd ones
        codes, zeros = ((arrays[name][..., None] >> shifts & 15).flatten(-2) for name in ("qweight", "qzeros"))
        zeros, scales = (_repeated(each, -2, self.group, k) for each in (zeros, arrays["scales"]))
        return ((codes - zeros)[..., :n].float() * scales.float()).mT


def _groups(length: int, size: int) -> int:
    return ceil_div(length, size or length)


def _fields(words: torch.Tensor, axis: int, bits: int, length: int) -> torch.Tensor:
    """The lowest first."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device).view(-1, *[1] * (-1 - axis))
    return (words.unsqueeze(axis) >> shifts & (1 << bits) - 1).flatten(axis - 1, axis).narrow(axis, 0, length)


def _repeated(grouped: torch.Tensor, axis: int, size: int, length: int) -> torch.Tensor:
    shape: list[Any] = [-1] * (grouped.ndim + 1)
    shape[axis] = size or length
    return grouped.unsqueeze(axis).expand(shape).flatten(axis - 1, axis).narrow(axis, 0, length)


def _by_term(grouped: torch.Tensor, size: int, k: int, groups: torch.Tensor | None) -> torch.Tensor:
    """[K, N] from [groups, N]. The clamp changes nothing, and shows a compiler that the index is in range."""
    return _repeated(grouped, -2, size, k) if groups is None else grouped[groups.clamp(0, len(grouped) - 1)]
