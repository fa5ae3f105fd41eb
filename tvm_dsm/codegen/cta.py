"""One CTA's view of a launch: where it is, its shared memory, and its barriers."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ..errors import ResourceError
from ..ir.arithmetic import round_up
from ..ir.expressions import bytes_of, cast, dtype_of
from ..ir.loops import Buffer, Expr, find
from ..runtime.device import current_gpu
from .emit import Code, equal, new_buffer, sequence, u32

BARRIER_BYTES = 1024
TILE_ALIGNMENT = 1024  # the period of the 128-byte swizzle
_PAST_L1 = {"int32": "ld.global.cg.s32", "int64": "ld.global.cg.s64", "float32": "ld.global.cg.f32"}


def can_pass_l1(values: Sequence[Expr]) -> bool:
    loads = find(list(values), tvm.ir.TensorLoad)
    return all(dtype_of(each) in _PAST_L1 and not find(list(each.indices), tvm.ir.TensorLoad) for each in loads)


class Cta(Code):
    """The body of a kernel. Shared memory is named by its 32-bit addresses."""

    def __init__(self, grid: dict[str, Expr], cluster: dict[str, int], threads: int) -> None:
        super().__init__()
        self.cluster = cluster
        self.cluster_size = math.prod(cluster.values())
        self._extents = {"blockIdx.x": math.prod(grid.values()) * self.cluster_size, "threadIdx.x": threads}
        self._block, self.thread = (tvm.ir.Var(tag.replace(".", "_"), "int32") for tag in self._extents)
        self.lane, self.warps = self.thread % 32, threads // 32
        self.warp = self.uniform("warp", self.thread // 32)
        self.rank = self._block % self.cluster_size if self.cluster_size > 1 else 0
        self.in_grid = self._coordinates("grid", self._block // self.cluster_size, grid)
        self.in_cluster = self._coordinates("cluster", self.rank, cluster)
        self.shared = tvm.ir.Var("shared", "int32")
        self.pool = new_buffer("pool", [0], "uint8", scope="shared.dyn")
        self.shared_bytes = 0
        self.releases_early = False
        """Whether it lets the next launch start before it has waited for the last."""
        self._arrivals: list[tuple[int, int, Expr]] = []

    def regrouped(self, grid: dict[str, Expr], cluster: dict[str, int]) -> "Cta":
        """The same CTA with other axes, for one phase of its kernel. Each phase allocates from the same start."""
        phase = copy.copy(self)
        phase.cluster = cluster
        phase.in_grid = self._coordinates("grid", self._block // self.cluster_size, grid)
        phase.in_cluster = self._coordinates("cluster", self.rank, cluster)
        return phase

    def _coordinates(self, prefix: str, index: Expr, axes: dict[str, Expr]) -> dict[str, Expr]:
        found: dict[str, Expr] = {}
        for name, extent in reversed(axes.items()):
            if isinstance(extent, int):
                found[name] = self.let(f"{prefix}_{name}", index % extent) if extent > 1 else 0
                index = index // extent
            elif len(found) + 1 == len(axes):
                found[name] = index
            else:
                found[name] = self.let(f"{prefix}_{name}", tirx.truncmod(index, extent))
                index = tirx.truncdiv(index, extent)
        return found

    def allocate(self, nbytes: int, alignment: int = TILE_ALIGNMENT) -> Expr:
        start = round_up(max(self.shared_bytes, BARRIER_BYTES), alignment)
        self.shared_bytes = start + nbytes
        return self.shared + start

    def take_all(self, count: int, dtype: str) -> Buffer:
        """Its shared memory as one array, for a kernel that has no other use for it."""
        self.pool = new_buffer("held", [count], dtype, scope="shared.dyn")
        self.shared_bytes = count * bytes_of(dtype)
        return self.pool

    def barriers(self, count: int, arrivals: int | Callable[[Expr], Expr] = 1) -> "Barriers":
        """`arrivals` is a number, or a function of the barrier's index."""
        self.shared_bytes = max(self.shared_bytes, BARRIER_BYTES)
        offset = sum(8 * earlier for _, earlier, _ in self._arrivals)
        assert offset + 8 * count <= BARRIER_BYTES
        self._arrivals.append((offset, count, arrivals))
        return Barriers(self, offset)

    def start(self) -> None:
        """Sets up the barriers. After this, every peer is running and may be written to."""
        warps = self._extents["threadIdx.x"] // 32
        for n, (offset, count, arrivals) in enumerate(self._arrivals):
            with self.one_thread_of(n % warps), self.loop("i", count, unroll=True) as i:
                expected = arrivals(i) if callable(arrivals) else arrivals
                self.ptx("mbarrier.init.shared.b64", u32(self.shared + offset + 8 * i), u32(expected))
        self.ptx("fence.mbarrier_init.release.cluster")
        self.do(T.cuda.cta_sync())
        if self.cluster_size > 1:
            self.ptx("barrier.cluster.arrive.relaxed.aligned")
            self.ptx("barrier.cluster.wait.aligned")

    def wait_for_previous_launch(self) -> None:
        """Until this, the launch before may still be using any array."""
        self.ptx("griddepcontrol.wait")

    def zero_after_wait(self) -> Expr:
        """Add this to an input's index, or the compiler may take it for constant and load it before the wait."""
        zero = self.registers("after_wait", 1, "int32")
        self.store(zero, 0, 0)
        self.touch(zero[0])
        return zero[0]

    def past_l1(self, name: str, load: Expr) -> Expr:
        """For a load before the wait: a line that stayed in L1 could be stale after it."""
        value = self.registers(name, 1, dtype_of(load))
        self.ptx(_PAST_L1[dtype_of(load)], value[0], T.address_of(load))
        return value[0]

    def release_next_launch(self) -> None:
        self.ptx("griddepcontrol.launch_dependents")

    def sync_warp(self) -> None:
        self.ptx("bar.warp.sync", u32(0xFFFFFFFF))

    def sync(self, barrier: int, threads: int) -> None:
        """A named barrier, for some of the CTA's warps."""
        self.ptx("bar.sync", u32(barrier), u32(threads))

    def uniform(self, name: str, value: Expr) -> Expr:
        """A value that a warp shares, in a form that tells the compiler so."""
        return self.let(name, T.tvm_warp_shuffle(u32(0xFFFFFFFF), value, 0, 32, 32))

    def from_lane(self, value: Expr, lane: Expr) -> Expr:
        return self.let("other", T.tvm_warp_shuffle(u32(0xFFFFFFFF), value, lane, 32, 32))

    def from_lane_across(self, value: Expr, distance: int) -> Expr:
        """The value of the lane whose number differs from ours in these bits. The whole warp must take part."""
        return self.let("other", T.tvm_warp_shuffle_xor(u32(0xFFFFFFFF), value, distance, 32, 32))

    @contextmanager
    def one_thread_of(self, warp: int) -> Iterator[None]:
        with self.when(equal(self.warp, warp)), self.when(T.cuda.elect_sync() != u32(0)):
            yield

    def group(self, *axes: str) -> "Group":
        return Group(self, axes)

    def at_peer(self, address: Expr, rank: Expr) -> Expr:
        """The same address in another CTA's shared memory."""
        mapped = self.registers("remote", 1, "uint32")
        self.ptx("mapa.shared::cluster.u32", mapped[0], u32(address), u32(rank))
        return mapped[0]

    def finish(self, per_sm: int) -> tirx.Stmt:
        if self.shared_bytes > (most := current_gpu().shared_per_cta):
            raise ResourceError(f"The kernel needs {self.shared_bytes} bytes of shared memory, and a CTA has {most}.")
        opening = []
        if self.shared_bytes:
            size = tirx.AttrStmt(0, "tirx.dyn_smem_bytes", tirx.const(self.shared_bytes, "int64"), sequence([]))
            base = T.cuda.cvta_generic_to_shared(T.address_of(self.pool[0]))
            opening = [tirx.AllocBuffer(self.pool), size, tirx.Bind(self.shared, cast("int32", base))]
        body = sequence(opening + self._scopes[0])
        body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", tirx.const(per_sm), body)
        axes = list(zip(self._extents.items(), (self._block, self.thread), strict=True))
        if self.cluster_size > 1:
            axes.insert(0, (("clusterCtaIdx.x", self.cluster_size), tvm.ir.Var("rank", "int32")))
        for (tag, extent), var in reversed(axes):
            axis = tirx.IterVar(tvm.ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", cast("int32", extent), body)
        return body


class Group:
    """The CTAs of a cluster that differ from this one only along some axes."""

    def __init__(self, cta: Cta, axes: Sequence[str]) -> None:
        self._steps: list[tuple[int, int]] = []
        self.index: Expr = 0
        self._first = cta.rank
        self.size = stride = 1
        for name, extent in reversed(cta.cluster.items()):
            if name in axes and extent > 1:
                self._steps.append((extent, stride))
                self.index = self.index + cta.in_cluster[name] * self.size
                self._first = self._first - cta.in_cluster[name] * stride
                self.size *= extent
            stride *= extent

    def rank(self, member: Expr) -> Expr:
        return self._first + self._offset(member)

    def _offset(self, member: Expr) -> Expr:
        offset = 0
        for extent, stride in self._steps:
            offset, member = offset + member % extent * stride, member // extent
        return offset

    @property
    def mask(self) -> Expr:
        pattern = sum(1 << self._offset(member) for member in range(self.size))
        return cast("uint16", u32(pattern) << u32(self._first))

    def includes_me_as(self, member: Expr) -> Expr | bool:
        return True if self.size == 1 else equal(self.index, member)


class Barriers:
    """An array of mbarriers. A barrier's n-th use completes the phase of parity n % 2."""

    def __init__(self, cta: Cta, offset: int) -> None:
        self._cta, self._offset = cta, offset

    def address(self, index: Expr = 0) -> Expr:
        return u32(self._cta.shared + self._offset + 8 * index)

    def expect(self, index: Expr, nbytes: Expr) -> None:
        self._cta.ptx("mbarrier.arrive.expect_tx.shared.b64", self.address(index), u32(nbytes))

    def arrive(self, index: Expr, pred: Expr = None) -> None:
        self._cta.ptx("mbarrier.arrive.shared.b64", self.address(index), pred=pred)

    def arrive_at(self, index: Expr, rank: Expr, pred: Expr = None) -> None:
        self._cta.ptx("mbarrier.arrive.shared::cluster.b64", self._cta.at_peer(self.address(index), rank), pred=pred)

    def arrive_at_each(self, index: Expr, group: Group) -> None:
        """Once for the whole warp, at every CTA of the group."""
        self._cta.sync_warp()
        with self._cta.when(self._cta.lane < group.size):
            self.arrive_at(index, group.rank(self._cta.lane))

    def wait(self, index: Expr, use: Expr, *, for_peers: bool = False) -> None:
        """`for_peers` also makes visible what other CTAs stored before they signalled."""
        wait = T.cuda.mbarrier_wait_acquire_cluster if for_peers else T.cuda.mbarrier_wait
        self._cta.do(wait(T.address_of(self._cta.pool[self._offset + 8 * index]), use % 2))
