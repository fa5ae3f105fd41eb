"""Cluster and distributed-shared-memory primitives for a stock `tvm.s_tir.Schedule`."""

from .primitives import (
    cluster_bind,
    dsm_all_exchange,
    dsm_reduce_scatter,
    dsm_shuffle,
    inter_cluster_reduce,
    multicast,
    place,
)
from .serial import as_serial

__all__ = [
    "as_serial",
    "cluster_bind",
    "dsm_all_exchange",
    "dsm_reduce_scatter",
    "dsm_shuffle",
    "inter_cluster_reduce",
    "multicast",
    "place",
]
