"""PyTorch Geometric's layers, with their passes over the edges as our programs. Whatever else is asked stays PyG's."""

import operator
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric.utils import add_self_loops, remove_self_loops

from . import operations
from .edges import Edges, edges_of

_HOOKED = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = operator.attrgetter(*(f"_{name}_forward_{when}hooks" for name in _HOOKED for when in ("", "pre_")))
_REDUCTIONS = {getattr(pyg, f"{name.title()}Aggregation"): name for name in operations.REDUCTIONS}
_known = WeakIdKeyDictionary()


def _edges(
    layer: Any, edge_index: Any, x: Any, size: Any = None, call: str = "propagate", with_loops: bool = False
) -> Edges | None:
    """`x` has the features of the sources, and perhaps of the targets. `with_loops` gives each node one to itself."""
    is_list = torch.is_tensor(edge_index) and edge_index.layout == torch.strided and not edge_index.is_floating_point()
    if not is_list or edge_index.shape[:-1] != (2,):
        return None
    if any(_HOOKS(layer)) or layer.explain or layer.flow != "source_to_target":
        return None
    declared = size or (edge_index.sparse_size() if type(edge_index).__name__ == "EdgeIndex" else (None, None))
    shape = x[1].shape[0] if x[1] is not None else declared[1] or x[0].shape[0], x[0].shape[0]
    if any(each not in (None, own) for each, own in zip(declared, shape[::-1], strict=True)):
        return None
    plain = edge_index.as_tensor() if type(edge_index).__name__ == "EdgeIndex" else edge_index

    def packed() -> Edges:
        index = add_self_loops(remove_self_loops(plain)[0], num_nodes=shape[0])[0] if with_loops else plain
        return edges_of(index[1], index[0], shape)

    if plain.is_inference():  # which has no version to show a change
        return packed()
    (key, edges, users), wanted = _known.get(edge_index, (None, None, set())), (edge_index._version, shape, with_loops)
    if key != wanted or not _is_current(edges, plain, (id(layer), call) in users):
        edges, users = packed(), set()
    _known[edge_index] = wanted, edges, users | {(id(layer), call)}
    return edges


def _is_current(edges: Edges, index: torch.Tensor, is_next_pass: bool) -> bool:
    """NumPy, CuPy and a CUDA graph change a tensor without its version. A comparison would wait for a GPU,
    so there a packing serves the layers of just one pass."""
    return all(map(torch.equal, edges.ends[::-1], index)) if index.is_cpu else not is_next_pass


def _reduction(layer: Any) -> str | None:
    return _REDUCTIONS.get(type(layer.aggr_module))


class GCNConv(pyg.GCNConv):
    @torch.compiler.disable
    def propagate(self, edge_index: Any, x: Any, edge_weight: Any, size: Any = None) -> Any:
        if not (x.ndim == 2 and (reduce := _reduction(self)) and (edges := _edges(self, edge_index, (x, x), size))):
            return super().propagate(edge_index, x=x, edge_weight=edge_weight, size=size)
        return operations.aggregated(edges, x, None if edge_weight is None else edge_weight.view(-1), reduce)


class SAGEConv(pyg.SAGEConv):
    @torch.compiler.disable
    def propagate(self, edge_index: Any, x: Any, size: Any = None) -> Any:
        if not (x[0].ndim == 2 and (reduce := _reduction(self)) and (edges := _edges(self, edge_index, x, size))):
            return super().propagate(edge_index, x=x, size=size)
        return operations.aggregated(edges, x[0], None, reduce)


class GATConv(pyg.GATConv):
    @torch.compiler.disable
    def forward(
        self, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None, return_attention_weights: Any = None
    ) -> Any:
        """Where nothing needs the weights of the edges, the softmax is inside the sum."""
        is_plain = torch.is_tensor(x) and x.ndim == 2 and self.lin is not None and _reduction(self) == "sum"
        is_plain &= edge_attr is size is return_attention_weights is None and not (self.training and self.dropout)
        if not (is_plain and (edges := _edges(self, edge_index, (x, x), with_loops=self.add_self_loops))):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        features = self.lin(x).view(-1, self.heads, self.out_channels)
        targets, sources = self._scores(features)
        out = operations.additive_attention(edges, features, targets, sources, self.negative_slope)
        out = out.flatten(1) if self.concat else out.mean(1)
        out = out if self.res is None else out + self.res(x)
        return out if self.bias is None else out + self.bias

    def _scores(self, features: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Those of the targets and of the sources, by one product where PyG makes four passes over the features."""
        vectors = torch.cat([self.att_dst, self.att_src])
        with torch.autocast(features.device.type, enabled=False):
            every = features.to(vectors.dtype) @ vectors.flatten(0, 1).T  # each head's features by all heads' vectors
        return every.unflatten(2, (2, self.heads)).diagonal(dim1=1, dim2=3).unbind(1)

    @torch.compiler.disable
    def edge_updater(self, edge_index: Any, alpha: Any, edge_attr: Any, size: Any = None) -> Any:
        is_plain = alpha[1] is not None and (edge_attr is None or self.lin_edge is None)
        if not (is_plain and (edges := _edges(self, edge_index, alpha, size, "edge_updater"))):
            return super().edge_updater(edge_index, alpha=alpha, edge_attr=edge_attr, size=size)
        weights = operations.additive_weights(edges, alpha[1], alpha[0], self.negative_slope)
        return torch.nn.functional.dropout(weights, self.dropout, self.training)

    @torch.compiler.disable
    def propagate(self, edge_index: Any, x: Any, alpha: Any, size: Any = None) -> Any:
        if not (_reduction(self) == "sum" and (edges := _edges(self, edge_index, x, size))):
            return super().propagate(edge_index, x=x, alpha=alpha, size=size)
        return operations.by_heads(edges, x[0], alpha)


class TransformerConv(pyg.TransformerConv):
    _shows_weights = False

    def forward(self, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None) -> Any:
        self._shows_weights = return_attention_weights is not None
        return super().forward(x, edge_index, edge_attr, return_attention_weights)

    @torch.compiler.disable
    def propagate(self, edge_index: Any, query: Any, key: Any, value: Any, edge_attr: Any, size: Any = None) -> Any:
        is_plain = edge_attr is None and self.lin_edge is None and _reduction(self) == "sum"
        if not (is_plain and (edges := _edges(self, edge_index, (key, query), size))):
            return super().propagate(edge_index, query=query, key=key, value=value, edge_attr=edge_attr, size=size)
        if not (self._shows_weights or (self.training and self.dropout)):
            return operations.attention(edges, query, key, value)
        self._alpha = operations.dot_weights(edges, query, key)
        return operations.by_heads(edges, value, torch.nn.functional.dropout(self._alpha, self.dropout, self.training))


_OURS = {each.__base__: each for each in (GCNConv, SAGEConv, GATConv, TransformerConv)}


def accelerate(model: Any) -> Any:
    for layer in (each for each in model.modules() if type(each) in _OURS):
        layer.__class__ = _OURS[type(layer)]
    return model
