"""The operators, from their sizes. `tokens` counts those of all ranks, and the other sizes are one rank's."""

from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

from ..errors import OptionError
from ..ir.expressions import HALVES
from ..ir.graph import MAX_ELEMENTS
from ..tuner.settings import Settings
from .all_reduce import NORMS, AllReduce, Ending
from .attending import Attending
from .checking import positions
from .operators import FeedForward, Operator
from .plan import Operation
from .ranks import Ranks

_TRIALS = 16
_UNIT = 8  # elements, so that every row is whole vectors
_WIDEST_HEAD = 256
_Kind = TypeVar("_Kind", bound=Operation)


def all_gather_gemm(
    ranks: Ranks,
    tokens: int,
    width: int,
    out_width: int,
    *,
    activation: str = "identity",
    gated: bool = False,
    dtype: Any = "float16",
    **options: Any,
) -> Operator:
    """`y = op(x, w)` is f(X w') for the tokens X of all ranks. Gated, `op(x, w_gate, w_up)`."""
    return _operator(ranks, True, (tokens, width, out_width), dtype, options, activation=activation, gated=bool(gated))


def gemm_reduce_scatter(
    ranks: Ranks, tokens: int, width: int, out_width: int, *, dtype: Any = "float16", **options: Any
) -> Operator:
    """`y = op(x, w)` is this rank's rows of the sum of x w' over all ranks."""
    return _operator(ranks, False, (tokens, width, out_width), dtype, options)


def ffn(
    ranks: Ranks,
    tokens: int,
    width: int,
    hidden: int,
    *,
    activation: str = "relu",
    gated: bool = False,
    dtype: Any = "float16",
    **options: Any,
) -> FeedForward:
    """A tensor-parallel feed-forward block. Each half is tuned with the whole of `options`."""
    up = all_gather_gemm(ranks, tokens, width, hidden, activation=activation, gated=gated, dtype=dtype, **options)
    return FeedForward(up, gemm_reduce_scatter(ranks, tokens, hidden, width, dtype=dtype, **options))


def all_gather_moe(
    ranks: Ranks,
    tokens: int,
    width: int,
    out_width: int,
    *,
    experts: int,
    top_k: int = 1,
    activation: str = "identity",
    gated: bool = False,
    dtype: Any = "float16",
    **options: Any,
) -> Operator:
    """`y = op(x, routing, w)` has y[t, j] = f(X[t] w[routing[t, j]]') for the tokens and routing of all ranks."""
    more = {"activation": activation, "gated": bool(gated), "experts": experts, "top_k": top_k}
    return _operator(ranks, True, (tokens, width, out_width), dtype, options, **more)


def moe_reduce_scatter(
    ranks: Ranks,
    tokens: int,
    width: int,
    out_width: int,
    *,
    experts: int,
    top_k: int = 1,
    dtype: Any = "float16",
    **options: Any,
) -> Operator:
    """`y = op(x, routing, shares, w)` is the sum of shares[t, j] x[t, j] w[routing[t, j]]' over j and all ranks."""
    return _operator(ranks, False, (tokens, width, out_width), dtype, options, experts=experts, top_k=top_k)


def moe(
    ranks: Ranks,
    tokens: int,
    width: int,
    hidden: int,
    *,
    experts: int,
    top_k: int = 1,
    activation: str = "relu",
    gated: bool = False,
    dtype: Any = "float16",
    **options: Any,
) -> FeedForward:
    """A mixture of tensor-parallel feed-forward blocks: `y = op(x, routing, shares, w1, w2)`."""
    options |= {"experts": experts, "top_k": top_k, "dtype": dtype}
    up = all_gather_moe(ranks, tokens, width, hidden, activation=activation, gated=gated, **options)
    return FeedForward(up, moe_reduce_scatter(ranks, tokens, hidden, width, **options))


def attention(
    ranks: Ranks,
    tokens: int,
    heads: int,
    head_width: int,
    *,
    kv_heads: int | None = None,
    causal: bool = True,
    scale: float | None = None,
    dtype: Any = "float16",
    **options: Any,
) -> Operator:
    """`y = op(q, k, v)`, each [heads, this rank's tokens, head_width], for the tokens at `op.positions`."""
    with _checking(ranks):
        kv_heads, unit = heads if kv_heads is None else kv_heads, _UNIT * ranks.count * (1 + bool(causal))
        _check_sizes(tokens=tokens, heads=heads, head_width=head_width, kv_heads=kv_heads)
        if tokens % unit or heads % kv_heads or head_width > _WIDEST_HEAD:
            raise OptionError(
                f"tokens must be a multiple of {unit}, heads of kv_heads, and head_width {_WIDEST_HEAD} at most."
            )
        _check_elements(tokens // ranks.count * heads * head_width)
        scale = _number("scale", head_width**-0.5 if scale is None else scale)
        more = {"heads": heads, "kv_heads": kv_heads, "causal": bool(causal), "scale": scale}
        operation = _operation(ranks, True, (tokens * kv_heads, 2 * head_width, head_width), dtype, Attending, **more)
        settings = _settings(options)
    ranks.agree("the operator", (operation, settings.space))
    operator = Operator(ranks, operation, settings)
    operator.positions = positions(operation, ranks.rank).to(ranks.device)
    return operator


def gemm_all_reduce(
    ranks: Ranks,
    tokens: int,
    width: int,
    out_width: int,
    *,
    norm: str | None = None,
    eps: float = 1e-6,
    dtype: Any = "float16",
    **options: Any,
) -> AllReduce:
    """`y = op(x, w)` is the sum of x w' over all ranks. With a norm, `y, normed = op(x, w, residual, gain)`."""
    with _checking(ranks):
        _check_sizes(tokens=tokens)
        if norm not in tuple(NORMS):
            raise OptionError(f'norm must be "rms", "layer" or None, not {norm!r}.')
        gathered = _operation(ranks, False, (tokens * ranks.count, width, out_width), dtype, Operation)
        ending, settings = Ending(replace(gathered, tokens=tokens), norm, _number("eps", eps)), _settings(options)
    ranks.agree("the operator", (ending, settings.space))
    return AllReduce(ranks, ending, {"max_trials": _TRIALS} | options)


def _operator(
    ranks: Ranks, gathers: bool, sizes: tuple[int, int, int], dtype: Any, options: dict[str, Any], **more: Any
) -> Operator:
    with _checking(ranks):
        if not isinstance(more.get("activation", ""), str):
            raise OptionError('activation must be a name, such as "silu".')
        _check_sizes(**{name: more[name] for name in ("experts", "top_k") if name in more})
        operation, settings = _operation(ranks, gathers, sizes, dtype, Operation, **more), _settings(options)
    ranks.agree("the operator", (operation, settings.space))
    return Operator(ranks, operation, settings)


def _checking(ranks: Ranks) -> AbstractContextManager[None]:
    if not isinstance(ranks, Ranks):
        raise OptionError(f"The first argument must be tvm_dsm.overlap.Ranks, not {type(ranks).__name__}.")
    return ranks.together()


def _settings(options: dict[str, Any]) -> Settings:
    settings = Settings.of({"max_trials": _TRIALS} | options)
    if settings.rules is not None or settings.strategy is not None:
        raise OptionError("An operator between ranks takes no rules or strategy.")
    return settings


def _operation(
    ranks: Ranks, gathers: bool, sizes: tuple[int, int, int], dtype: Any, kind: type[_Kind], **more: Any
) -> _Kind:
    _check_sizes(**dict(zip(("tokens", "width", "out_width"), sizes, strict=True)))
    more["hosts"] = ranks.hosts if any(ranks.hosts) else ()
    operation = kind(gathers, ranks.count, ranks.on_gpu, *sizes, str(dtype).removeprefix("torch."), **more)
    if operation.tokens % operation.ranks or operation.width % _UNIT or operation.out_width % _UNIT:
        raise OptionError(f"tokens must be a multiple of the {operation.ranks} ranks, and each width of {_UNIT}.")
    _check_elements(max(1, operation.experts) * operation.width * operation.out_width)
    _check_elements(operation.rows * max(operation.width, operation.out_width))
    if operation.dtype not in (dtypes := (*HALVES, *["float32"] * (not operation.on_gpu))):
        raise OptionError(f"dtype must be one of {dtypes}, not {operation.dtype!r}.")
    operation.product(operation.tokens)
    return operation


def _check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise OptionError(f"{name} must be a positive integer, not {size!r}.")


def _check_elements(count: int) -> None:
    if count > MAX_ELEMENTS:
        raise OptionError("An array would have 2**31 elements or more. Split the tokens over several calls.")


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < 1e30:
        raise OptionError(f"{name} must be a finite number, 0 or more, not {value!r}.")
    return float(value)
