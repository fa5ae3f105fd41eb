"""Ready-made modules. They are plain TE: nothing in them is marked for tvm_dsm."""

from collections.abc import Callable
from numbers import Integral

import tvm
from tvm import te

from .errors import OptionError

__all__ = ["ffn", "linear"]

Activation = Callable[[tvm.ir.Expr], tvm.ir.Expr]

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_ACTIVATIONS: dict[str, Activation] = {
    "identity": lambda x: x,
    "relu": lambda x: te.max(x, 0.0),
    "silu": lambda x: x * te.sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1.0 + te.erf(x * 0.5**0.5)),
}


def ffn(
    tokens: int | str,
    width: int,
    hidden: int,
    *,
    out_width: int | None = None,
    activation: str | Activation = "relu",
    gated: bool = False,
    dtype: str = "float16",
) -> tvm.IRModule:
    """`main(X, W1, W2, Y)` with Y = f(X W1') W2'; gated, `main(X, Wg, Wu, Wd, Y)` with f(X Wg') * (X Wu').

    Weights are stored as in `torch.nn.Linear`. The blocks are "gate", "up", "hidden", "down" and "Y".
    """
    out_width = width if out_width is None else out_width
    _check_dtype(dtype)
    _check_sizes(width=width, hidden=hidden, out_width=out_width)
    f = _activation(activation)
    x = te.placeholder((_rows(tokens), width), dtype, "X")
    names = {"gate": "Wg", "up": "Wu"} if gated else {"up": "W1"}
    first = [te.placeholder((hidden, width), dtype, name) for name in names.values()]
    last = te.placeholder((out_width, hidden), dtype, "Wd" if gated else "W2")
    a, *b = (_product(x, w, block) for w, block in zip(first, names, strict=True))
    h = te.compute(
        a.shape, lambda i, j: (f(a[i, j]) * b[0][i, j] if gated else f(a[i, j])).astype(dtype), name="hidden"
    )
    down = _product(h, last, "down")
    y = te.compute(down.shape, lambda i, j: down[i, j].astype(dtype), name="Y")
    return tvm.IRModule({"main": te.create_prim_func([x, *first, last, y])})


def linear(
    tokens: int | str,
    width: int,
    out_width: int,
    *,
    activation: str | Activation = "identity",
    gated: bool = False,
    dtype: str = "float16",
) -> tvm.IRModule:
    """`main(X, W, Y)` with Y = f(X W'); gated, `main(X, W, Wu, Y)`. The blocks are "product", "up" and "Y"."""
    _check_dtype(dtype)
    _check_sizes(width=width, out_width=out_width)
    f = _activation(activation)
    x, names = te.placeholder((_rows(tokens), width), dtype, "X"), {"product": "W"} | ({"up": "Wu"} if gated else {})
    weights = [te.placeholder((out_width, width), dtype, name) for name in names.values()]
    a, *b = (_product(x, w, block) for w, block in zip(weights, names, strict=True))
    y = te.compute(a.shape, lambda i, j: (f(a[i, j]) * b[0][i, j] if gated else f(a[i, j])).astype(dtype), name="Y")
    return tvm.IRModule({"main": te.create_prim_func([x, *weights, y])})


def _rows(tokens: int | str) -> int | tvm.ir.Var:
    """A name stands for a number that is known only at the call."""
    if isinstance(tokens, str) and tokens.isascii() and tokens.isidentifier():
        return tvm.ir.Var(tokens, "int64")
    _check_sizes(tokens=tokens)
    return tokens


def _product(x: te.Tensor, w: te.Tensor, name: str) -> te.Tensor:
    k = te.reduce_axis((0, x.shape[1]), "k")
    wide = "float64" if x.dtype == "float64" else "float32"
    return te.compute(
        (x.shape[0], w.shape[0]), lambda i, j: te.sum(x[i, k].astype(wide) * w[j, k].astype(wide), k), name=name
    )


def _activation(activation: str | Activation) -> Activation:
    if callable(activation):
        return activation
    if activation not in _ACTIVATIONS:
        raise OptionError(f"Unknown activation {activation!r}. Give one of {list(_ACTIVATIONS)}, or a function.")
    return _ACTIVATIONS[activation]


def _check_dtype(dtype: str) -> None:
    if dtype not in _DTYPES:
        raise OptionError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")


def _check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or not 1 <= int(size) < 2**31:
            raise OptionError(f"{name} must be an integer from 1 to 2**31 - 1, not {size!r}.")
