"""Hides the communication between ranks behind their products, tile by tile. docs/overlap.md describes it."""

from .factories import (
    all_gather_gemm,
    all_gather_moe,
    attention,
    ffn,
    gemm_all_reduce,
    gemm_reduce_scatter,
    moe,
    moe_reduce_scatter,
)
from .mappings import AffineMapping, TableMapping
from .primitives import (
    consumer_tile_wait,
    peer_tile_notify,
    peer_tile_wait,
    producer_tile_notify,
    rank_notify,
    rank_wait,
    tile_pull_data,
    tile_push_data,
)
from .ranks import Ranks
from .workspace import Workspace, rank_copy_data

__all__ = [
    "AffineMapping",
    "Ranks",
    "TableMapping",
    "Workspace",
    "all_gather_gemm",
    "all_gather_moe",
    "attention",
    "consumer_tile_wait",
    "ffn",
    "gemm_all_reduce",
    "gemm_reduce_scatter",
    "moe",
    "moe_reduce_scatter",
    "peer_tile_notify",
    "peer_tile_wait",
    "producer_tile_notify",
    "rank_copy_data",
    "rank_notify",
    "rank_wait",
    "tile_pull_data",
    "tile_push_data",
]
