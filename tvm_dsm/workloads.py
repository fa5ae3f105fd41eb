"""Ready-made modules. They are plain TE: nothing in them is marked for tvm_dsm."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import tvm
from tvm import te

from .errors import OptionError

__all__ = ["ffn", "linear"]

Expr = Any
Activation = Callable[[Expr], Expr]

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_ACTIVATIONS: dict[str, Activation] = {
    "identity": lambda x: x,
    "relu": lambda x: te.max(x, 0.0),
    "silu": lambda x: x * te.sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1.0 + te.erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: 0.5 * x * (1.0 + te.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
}
_CODES = {"fp8": ("float8_e4m3fn", 1, 0), "int8": ("int8", 1, 0), "int4": ("int32", 8, 128)}
"""The stored type, the weights in each element, and those that share a scale, if not a whole row."""


def ffn(
    tokens: int | str,
    width: int,
    hidden: int,
    *,
    out_width: int | None = None,
    activation: str | Activation = "relu",
    gated: bool = False,
    dtype: str = "float16",
    weights: str | None = None,
    experts: tuple[int, int] | None = None,
) -> tvm.IRModule:
    """`main(X, W1, W2, Y)` with Y = f(X W1') W2'; gated, `main(X, Wg, Wu, Wd, Y)` with f(X Wg') * (X Wu').

    Weights are stored as in `torch.nn.Linear`. The blocks are "gate", "up", "hidden", "down" and "Y".
    docs/quantisation.md has the further parameters that `weights` and `experts` bring.
    """
    out_width = width if out_width is None else out_width
    _check_sizes(width=width, hidden=hidden, out_width=out_width)
    layers = _Layers(tokens, width, dtype, weights, experts)
    names = {"gate": "Wg", "up": "Wu"} if gated else {"up": "W1"}
    down = layers.product(
        layers.activated(names, hidden, activation, "hidden"), out_width, "down", "Wd" if gated else "W2"
    )
    sums = layers.mixed(down) if experts else down
    return layers.module(te.compute(sums.shape, lambda i, j: sums[i, j].astype(dtype), name="Y"))


def linear(
    tokens: int | str,
    width: int,
    out_width: int,
    *,
    activation: str | Activation = "identity",
    gated: bool = False,
    dtype: str = "float16",
    weights: str | None = None,
) -> tvm.IRModule:
    """`main(X, W, Y)` with Y = f(X W'); gated, `main(X, W, Wu, Y)`. The blocks are "product", "up" and "Y"."""
    _check_sizes(width=width, out_width=out_width)
    layers, names = _Layers(tokens, width, dtype, weights, None), {"product": "W"} | ({"up": "Wu"} if gated else {})
    return layers.module(layers.activated(names, out_width, activation, "Y"))


class _Layers:
    """Collects the parameters in the order in which they are made. With experts, a token has a row for each choice."""

    def __init__(
        self, tokens: int | str, width: int, dtype: str, weights: str | None, experts: tuple[int, int] | None
    ) -> None:
        _check_choice("dtype", dtype, _DTYPES)
        _check_choice("weights", weights, (None, *_CODES))
        self._dtype, self._weights, self._params = dtype, weights, list[te.Tensor]()
        self._wide = "float64" if dtype == "float64" else "float32"
        self._x, self._count, self._chosen = self._param("X", (_rows(tokens), width), dtype), 0, None
        if experts is not None:
            if not (isinstance(experts, tuple | list) and len(experts) == 2):
                raise OptionError(f"experts is their number, and how many a token takes, not {experts!r}.")
            _check_sizes(tokens=tokens, experts=experts[0], top=experts[1])
            self._count, self._chosen = experts[0], self._param("Chosen", (tokens, experts[1]), "int32")
            self._share = self._param("Share", self._chosen.shape, "float32")

    def module(self, y: te.Tensor) -> tvm.IRModule:
        return tvm.IRModule({"main": te.create_prim_func([*self._params, y])})

    def activated(self, names: dict[str, str], cols: int, activation: str | Activation, name: str) -> te.Tensor:
        f, (a, *b) = _activation(activation), (self.product(self._x, cols, *each) for each in names.items())
        return _compute(a.shape, lambda *at: (f(a(*at)) * b[0](*at) if b else f(a(*at))).astype(self._dtype), name)

    def product(self, x: te.Tensor, cols: int, block: str, name: str) -> te.Tensor:
        k, chosen, wide = te.reduce_axis((0, x.shape[-1]), "k"), self._chosen, self._wide
        weight = self._stored(name, cols, int(x.shape[-1]))
        if chosen is None:
            return _compute((x.shape[0], cols), lambda i, j: te.sum(x[i, k].astype(wide) * weight(j, k), k), block)

        def term(i: Expr, s: Expr, j: Expr) -> Expr:
            exists = te.all(chosen[i, s] >= 0, chosen[i, s] < self._count)
            own = te.if_then_else(exists, weight(j, k, chosen[i, s]), tvm.tirx.const(0, wide))
            return te.sum((x[i, k] if x is self._x else x[i, s, k]).astype(wide) * own, k)

        return te.compute((*chosen.shape, cols), term, block)

    def mixed(self, rows: te.Tensor) -> te.Tensor:
        s, shape = te.reduce_axis((0, rows.shape[1]), "s"), (rows.shape[0], rows.shape[2])
        return te.compute(shape, lambda i, j: te.sum(self._share[i, s].astype(self._wide) * rows[i, s, j], s), "mixed")

    def _stored(self, name: str, rows: int, depth: int) -> Callable[..., Expr]:
        """A weight by its row, its term, and any expert."""
        lead, dtype = [self._count] * bool(self._count), self._dtype
        if self._weights is None:
            w = self._param(name, (*lead, rows, depth), dtype)
            return lambda j, k, *e: w(*e, j, k).astype(self._wide)
        kind, packed, group = _CODES[self._weights]
        if depth % packed:
            raise OptionError(f"{self._weights} weights need widths that are multiples of {packed}, not {depth}.")
        w = self._param(name, (*lead, rows, depth // packed), kind)
        scales = self._param(
            f"{name}_scales", (*lead, rows, -(-depth // (group or depth))), dtype if group else "float32"
        )

        def weight(j: Expr, k: Expr, *e: Expr) -> Expr:
            code = (w(*e, j, k // 8) >> k % 8 * 4 & 15) - 8 if packed > 1 else w(*e, j, k)
            scale = scales(*e, j, k // group if group else 0)
            return (code.astype("float32") * scale.astype("float32")).astype(dtype).astype(self._wide)

        return weight

    def _param(self, name: str, shape: Sequence[Any], dtype: str) -> te.Tensor:
        self._params.append(te.placeholder(shape, dtype, name))
        return self._params[-1]


def _compute(shape: Sequence[Any], element: Callable[..., Expr], name: str) -> te.Tensor:
    """Records are found by a function's structure and names, so a matrix has the axes i and j."""
    return te.compute(shape, (lambda i, j: element(i, j)) if len(shape) == 2 else element, name)


def _rows(tokens: int | str) -> int | tvm.ir.Var:
    """A name stands for a number that is known only at the call."""
    if isinstance(tokens, str) and tokens.isascii() and tokens.isidentifier():
        return tvm.ir.Var(tokens, "int64")
    _check_sizes(tokens=tokens)
    return tokens


def _activation(activation: str | Activation) -> Activation:
    if callable(activation):
        return activation
    if activation not in _ACTIVATIONS:
        raise OptionError(f"Unknown activation {activation!r}. Give one of {list(_ACTIVATIONS)}, or a function.")
    return _ACTIVATIONS[activation]


def _check_choice(name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise OptionError(f"{name} must be one of {', '.join(map(str, options))}, not {value!r}.")


def _check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or not 1 <= int(size) < 2**31:
            raise OptionError(f"{name} must be an integer from 1 to 2**31 - 1, not {size!r}.")
