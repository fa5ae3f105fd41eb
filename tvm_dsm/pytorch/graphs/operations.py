"""What graph layers do along their edges. An array over the edges is in their own order."""

from typing import Any

import torch

from ...errors import ArgumentError, OptionError
from ...sparse.notation.product import ENTRIES
from .edges import COLS, ROWS, Edges, edges_of
from .running import run_on

REDUCTIONS = ("sum", "mean", "max", "min")
_MIX = "Y[i,h,j] = sum(on(A[i,k], P[i,k,h]) * V[k,h,j]; k)"


@torch.compiler.disable
def spmm(a: Any, x: torch.Tensor, reduce: str = "sum") -> torch.Tensor:
    """`a @ x` for a sparse matrix or an EdgeIndex that may be new at each call. A row with no entries gives 0."""
    if reduce not in REDUCTIONS:
        raise OptionError(f"reduce must be one of {', '.join(REDUCTIONS)}, not {reduce!r}.")
    if not (torch.is_tensor(x) and x.layout == torch.strided and x.ndim):
        raise ArgumentError("x must be a dense tensor, with a row for each column of the matrix.")
    edges, values = _read(a, len(x))
    flat = x.reshape(len(x), x.shape[1:].numel())
    return aggregated(edges, flat, values, reduce).view(edges.shape[0], *x.shape[1:])


def aggregated(edges: Edges, x: torch.Tensor, weights: torch.Tensor | None, reduce: str) -> torch.Tensor:
    term = f"on(A[i,k], {'' if weights is None else 'W[i,k] * '}X[k,j])"
    text = f"sum({term}; k) / max(1, sum(on(A[i,k], 1); k))" if reduce == "mean" else f"{reduce}({term}; k)"
    inputs = {"X": (COLS, x)} | ({} if weights is None else {"W": (ENTRIES, weights)})
    return run_on(edges, f"Y[i,j] = {text}", inputs, Y=(ROWS, x.shape[1]))


def by_heads(edges: Edges, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    text = "Y[i,h,j] = sum(on(A[i,k], W[i,k,h] * X[k,h,j]); k)"
    return run_on(edges, text, {"X": (COLS, x), "W": (ENTRIES, weights)}, Y=(ROWS, *x.shape[1:]))


def additive_weights(edges: Edges, targets: torch.Tensor, sources: torch.Tensor, slope: float) -> torch.Tensor:
    """GAT's."""
    return _softmax(edges, _additive(slope), {"T": (ROWS, targets), "U": (COLS, sources)})


def additive_attention(edges: Edges, v: torch.Tensor, targets: Any, sources: Any, slope: float) -> torch.Tensor:
    inputs = {"T": (ROWS, targets), "U": (COLS, sources), "V": (COLS, v)}
    return _softmax(edges, _additive(slope), inputs, _MIX, Y=(ROWS, *v.shape[1:]))


def dot_weights(edges: Edges, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    return _softmax(edges, _dot(q), {"Q": (ROWS, q), "K": (COLS, k)})


def attention(edges: Edges, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    inputs = {"Q": (ROWS, q), "K": (COLS, k), "V": (COLS, v)}
    return _softmax(edges, _dot(q), inputs, _MIX, Y=(ROWS, *v.shape[1:]))


def _additive(slope: float) -> str:
    return f"leaky_relu(T[i,h] + U[k,h], {float(slope)!r})"


def _dot(q: torch.Tensor) -> str:
    return f"{q.shape[2] ** -0.5!r} * sum(Q[i,h,d] * K[k,h,d]; d)"


def _softmax(edges: Edges, score: str, inputs: dict[str, Any], then: str = "", **shapes: Any) -> torch.Tensor:
    text = f"S[i,k,h] = on(A[i,k], {score})\nP[i,k,h] = softmax(on(A[i,k], S[i,k,h]); k)\n{then}"
    own = ENTRIES, next(iter(inputs.values()))[1].shape[1]
    return run_on(edges, text, inputs, S=own, P=own, **shapes)


def _read(a: Any, cols: int) -> tuple[Edges, torch.Tensor | None]:
    if type(a).__name__ == "EdgeIndex":
        return edges_of(a.as_tensor()[0], a.as_tensor()[1], (a.get_sparse_size(0), a.sparse_size(1) or cols)), None
    layouts = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
    if not (torch.is_tensor(a) and a.layout in layouts and a.ndim == 2 and not a.dense_dim()):
        raise ArgumentError("The matrix must be an EdgeIndex, or a PyTorch matrix in COO, CSR or CSC.")
    if a.layout == torch.sparse_coo:
        rows, cols = (a := a.coalesce()).indices()
        return edges_of(rows, cols, tuple(a.shape)), a.values()
    is_csr = a.layout == torch.sparse_csr
    starts, inner = (a.crow_indices(), a.col_indices()) if is_csr else (a.ccol_indices(), a.row_indices())
    outer = torch.searchsorted(starts, torch.arange(len(inner), dtype=starts.dtype, device=a.device), right=True) - 1
    return edges_of(*((outer, inner) if is_csr else (inner, outer)), tuple(a.shape)), a.values()
