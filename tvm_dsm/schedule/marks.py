"""The annotations that the primitives leave. Stored traces hold these names, so they never change."""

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
PERSISTENT = "dsm.persistent"

LEVELS = ("register", "shared", "dsm", "global")
