"""The numbers that describe the GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    sms: int
    max_cluster: int
    shared_per_sm: int
    shared_reserved_per_cta: int
    registers_per_partition: int
    """An SM has four partitions, and each warp's registers come from one of them."""
    l2_bytes: int
    dram_bytes_per_us: float
    flops_per_us: float
    clusters_at_once: tuple[int, ...]
    """How many clusters of 1, 2, ... CTAs run together when each CTA fills an SM."""

    @property
    def shared_per_cta(self) -> int:
        return self.shared_per_sm - self.shared_reserved_per_cta


# Capacities are from the CUDA programming guide (compute capability 9.0). The two rates were measured
# on an H100 SXM, and the cluster counts are what cuOccupancyMaxActiveClusters reports there.
H100 = Device(
    sms=132,
    max_cluster=16,
    shared_per_sm=228 << 10,
    shared_reserved_per_cta=1 << 10,
    registers_per_partition=16384,
    l2_bytes=50 << 20,
    dram_bytes_per_us=3.0e6,
    flops_per_us=798e6,
    clusters_at_once=(132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7),
)
