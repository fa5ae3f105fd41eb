"""Layers that keep their weights as they were stored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...errors import FormatError
from .layouts import Arrays, Layout

_GROUP_INDICES = ("g_idx", "weight_g_idx")


class QuantisedLinear(torch.nn.Module):
    def __init__(self, n: int, k: int, layout: Layout, arrays: Arrays, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features, self.layout, self._names = n, k, layout, list(arrays)
        for name, array in (*arrays.items(), ("bias", bias)):
            self.register_parameter(name, None if array is None else torch.nn.Parameter(array, requires_grad=False))

    @property
    def arrays(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in self._names}

    def decoded(self, dtype: torch.dtype, arrays: Arrays | None = None) -> torch.Tensor:
        return self.layout.decode(arrays or self.arrays, self.out_features, self.in_features).to(dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(
            x, self.decoded(x.dtype), None if self.bias is None else self.bias.to(x.dtype)
        )

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.layout}"

    def settle(self, name: str) -> None:
        """Once it is loaded: gives each array its layout's shape, and drops an index that only counts the groups."""
        for key, (_, shape) in self.layout.spec(self.out_features, self.in_features).items():
            setattr(self, key, torch.nn.Parameter(getattr(self, key).reshape(shape), requires_grad=False))
        layout: Any = self.layout
        for key in set(_GROUP_INDICES) & set(self._names):
            index = getattr(self, key)
            usual = torch.arange(len(index), device=index.device) // (layout.group or len(index))
            if index.min() < 0 or index.max() > usual[-1]:
                raise FormatError(f"{name}.{key} names a group that does not exist.")
            if (index == usual).all():
                self.layout = replace(layout, is_reordered=False)
                self._names.remove(key)
                delattr(self, key)


class QuantisedExperts(torch.nn.Module):
    """In the place of transformers' experts, and called as they are."""

    def __init__(self, name: str, projections: Sequence[Sequence[QuantisedLinear]], activation: Any) -> None:
        """`projections` has the gate, up and down weights of each expert."""
        super().__init__()
        self.count, self.activation = len(projections), activation
        self.gate, self.up, self.down = (_stacked(name, each) for each in zip(*projections, strict=True))

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        ids, rows = chosen.flatten().clamp(0, self.count - 1), x.repeat_interleave(chosen.shape[1], 0)

        def product(weights: QuantisedLinear, rows: torch.Tensor) -> torch.Tensor:
            if torch.compiler.is_compiling():  # our kernels neither decode nor gather these in memory
                return torch.bmm(weights.decoded(x.dtype)[ids], rows[..., None])[..., 0]
            result = rows.new_empty(len(rows), weights.out_features)
            for expert in ids.unique().tolist():
                own: Mapping[str, torch.Tensor] = {name: each[expert] for name, each in weights.arrays.items()}
                result[ids == expert] = rows[ids == expert] @ weights.decoded(x.dtype, own).T
            return result

        down = product(self.down, self.activation(product(self.gate, rows)) * product(self.up, rows))
        return (down.view(*chosen.shape, -1) * shares[..., None]).sum(1).to(x.dtype)


def _stacked(name: str, experts: Sequence[QuantisedLinear]) -> QuantisedLinear:
    first = experts[0]
    if any(each.layout != first.layout or each.bias is not None for each in experts):
        raise FormatError(f"The experts of {name} have biases, or are not all quantised alike.")
    if getattr(first.layout, "is_reordered", False):
        raise FormatError(f"The experts of {name} have their inputs in groups of their own order (desc_act).")
    arrays = {key: torch.stack([getattr(each, key) for each in experts]) for key in first.arrays}
    return QuantisedLinear(first.out_features, first.in_features, first.layout, arrays, None)
