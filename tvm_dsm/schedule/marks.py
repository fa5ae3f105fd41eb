"""The annotations that the primitives leave. Stored traces hold these names, so they never change."""

import difflib

from tvm import s_tir, tirx

from ..errors import ScheduleError
from ..ir.loops import find

PREFIX = "dsm."

# On loops.
CLUSTER = "dsm.cluster"
EXCHANGE = "dsm.exchange"
MULTICAST = "dsm.multicast"
ATOMIC = "dsm.atomic"

# The values of EXCHANGE, which are the names of the primitives.
ALL_EXCHANGE = "dsm_all_exchange"
SHUFFLE = "dsm_shuffle"
REDUCE_SCATTER = "dsm_reduce_scatter"
INTER_CLUSTER = "inter_cluster_reduce"

# On blocks.
PLACE = "dsm.place"
BRANCHES = "dsm.branches"
SHARED_KB = "dsm.shared_kb"
PREFETCH = "dsm.prefetch"
RELEASE = "dsm.release"
STAGING = "dsm.staging"
SWAPPED = "dsm.swapped"
EVICT = "dsm.evict"
WARPGROUPS = "dsm.warpgroups"
PERSISTENT = "dsm.persistent"
TRANSFORM = "dsm.transform"
PARTS = "dsm.parts"

LEVELS = ("register", "shared", "dsm", "global")

_KNOWN = {
    tirx.For: (CLUSTER, EXCHANGE, MULTICAST, ATOMIC),
    s_tir.SBlock: (
        PLACE,
        BRANCHES,
        SHARED_KB,
        PREFETCH,
        RELEASE,
        STAGING,
        SWAPPED,
        EVICT,
        WARPGROUPS,
        PERSISTENT,
        TRANSFORM,
        PARTS,
    ),
}


def check_marks(func: tirx.PrimFunc) -> bool:
    """Whether it has any. Raises ScheduleError for one that would be ignored."""
    found = [(kind, str(key)) for kind in _KNOWN for node in find(func.body, kind) for key in node.annotations]
    found = [(kind, key) for kind, key in found if key.startswith(PREFIX)]
    for kind, key in (each for each in found if each[1] not in _KNOWN[each[0]]):
        here, there = ("a loop", "a block") if kind is tirx.For else ("a block", "a loop")
        if any(key in known for known in _KNOWN.values()):
            raise ScheduleError(f"The annotation {key} is on {here}, and belongs on {there}.")
        (nearest,) = difflib.get_close_matches(key, _KNOWN[kind], 1, 0)
        raise ScheduleError(f"{key!r} is not an annotation of tvm_dsm. The nearest one for {here} is {nearest!r}.")
    return bool(found)
