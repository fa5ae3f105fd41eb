"""The arrays that timed launches take, beyond a case's own."""

from collections.abc import Collection, Sequence
from typing import Any

import tvm

from ...runtime.binary import Binary
from ...runtime.driver import attribute


def flushing_bytes(gpu: int) -> int:
    """After reads of so many others, an array is no longer in L2."""
    return 4 * attribute(gpu, "L2_CACHE_SIZE")


def cold_sets(arrays: Sequence[Any], cold: Collection[int], count: int) -> list[Sequence[Any]]:
    """The arguments of so many calls, which share all arrays but the cold ones."""
    return [arrays, *([x.copyto(x.device) if i in cold else x for i, x in enumerate(arrays)] for _ in range(1, count))]


def new_scratch(binary: Binary, device: tvm.runtime.Device) -> list[Any]:
    return [tvm.runtime.empty(param.shape, param.dtype, device) for param in binary.signature.scratch]
