"""The operators, from their sizes. `tokens` counts those of all ranks, and the other sizes are one rank's."""

from typing import Any

from ..errors import OptionError
from ..ir.expressions import HALVES
from ..ir.graph import MAX_ELEMENTS
from ..tuner.settings import Settings
from .operators import FeedForward, Operator
from .plan import Operation
from .ranks import Ranks

_TRIALS = 16
_UNIT = 8  # elements, so that every row is whole vectors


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


def _operator(
    ranks: Ranks, gathers: bool, sizes: tuple[int, int, int], dtype: Any, options: dict[str, Any], **more: Any
) -> Operator:
    if not isinstance(ranks, Ranks):
        raise OptionError(f"The first argument must be tvm_dsm.overlap.Ranks, not {type(ranks).__name__}.")
    with ranks.together():
        if not isinstance(more.get("activation", ""), str):
            raise OptionError('activation must be a name, such as "silu".')
        operation = Operation(gathers, ranks.count, ranks.on_gpu, *sizes, str(dtype).removeprefix("torch."), **more)
        settings = Settings.of({"max_trials": _TRIALS} | options)
        if settings.rules is not None or settings.strategy is not None:
            raise OptionError("An operator between ranks takes no rules or strategy.")
        _check(operation, "experts" in more)
    ranks.agree("the operator", (operation, settings.space))
    return Operator(ranks, operation, settings)


def _check(operation: Operation, mixes: bool) -> None:
    names = ["tokens", "width", "out_width", "top_k", *["experts"] * mixes]
    for name, size in ((name, getattr(operation, name)) for name in names):
        if not isinstance(size, int) or size < 1:
            raise OptionError(f"{name} must be a positive integer, not {size!r}.")
    if operation.tokens % operation.ranks or operation.width % _UNIT or operation.out_width % _UNIT:
        raise OptionError(f"tokens must be a multiple of the {operation.ranks} ranks, and each width of {_UNIT}.")
    weights = max(1, operation.experts) * operation.width * operation.out_width
    if max(weights, operation.rows * max(operation.width, operation.out_width)) > MAX_ELEMENTS:
        raise OptionError("An array would have 2**31 elements or more. Split the tokens over several calls.")
    if operation.dtype not in (dtypes := (*HALVES, *["float32"] * (not operation.on_gpu))):
        raise OptionError(f"dtype must be one of {dtypes}, not {operation.dtype!r}.")
    operation.product(operation.tokens)
