"""Matrices and signals that every rank has, and that the others can reach."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from ..errors import ArgumentError, OptionError, RankError
from ..ir.expressions import numpy_dtype
from ..ir.loops import Buffer
from ..runtime.driver import api, checked, first_launch
from .kernels import Begin, built
from .layout import Region, WorkspaceLayout
from .link import Link, Team
from .memory import Shared
from .ranks import Ranks

_MAX_SIGNALS = 1 << 24


class Workspace:
    """`matrices` gives each name its rows, columns and type. Its calls must not run beside each other."""

    def __init__(
        self, ranks: Ranks, matrices: Mapping[str, tuple[int, int, str]], *, channels: int = 0, peer_tiles: int = 0
    ) -> None:
        ranks.agree("the workspace", (dict(matrices), channels, peer_tiles))
        self.ranks, self.layout = ranks, _layout(ranks, matrices, channels, peer_tiles)
        with ranks.current():
            self._share()
            own = self.addresses[ranks.rank]
            fields = [ranks.rank, own, ranks.failed.data_ptr(), ranks.report.data_ptr(), int(ranks.timeout * 1e9)]
            self.table = torch.tensor(fields + self.addresses, device=ranks.device)
            """What a kernel takes for its `link`."""
        self._lanes: dict[int | str, Any] = {}
        self._is_closed = self.is_rehearsing = False
        self.tag = next(ranks.tags)
        self.rehearse(self.begin)

    def _share(self) -> None:
        ranks = self.ranks
        with contextlib.ExitStack() as until_open:
            with ranks.together():
                self._begin = built(Begin(self.layout), ranks.target)
                self._memory = Shared(self.layout.bytes, ranks.device)
                until_open.callback(self._memory.withdraw)
            handles = ranks.gathered(self._memory.handle)
            with ranks.together():
                self.addresses = [self._memory.open(each) if ranks.is_near(i) else 0 for i, each in enumerate(handles)]

    @classmethod
    def of(cls, ranks: Ranks, layout: WorkspaceLayout) -> "Workspace":
        matrices = {region.name: (region.rows, region.cols, region.dtype) for region in layout.regions}
        return cls(ranks, matrices, channels=layout.channels, peer_tiles=layout.peer_tiles)

    def __getitem__(self, name: str) -> torch.Tensor:
        region, offset = self.layout.region(name)
        raw = self._memory.own[offset : offset + region.rows * region.row_bytes]
        return raw.view(getattr(torch, region.dtype)).view(region.rows, region.cols)

    def address(self, name: str, row: int, rank: int) -> int:
        region, offset = self.layout.region(name)
        return self.addresses[rank] + offset + row * region.row_bytes

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Between two addresses, on the current stream."""
        if self.ranks.on_gpu:
            stream = torch.cuda.current_stream(self.ranks.device).cuda_stream
            checked(api().cuMemcpyAsync(target, source, nbytes, stream))
        else:
            ctypes.memmove(target, source, nbytes)

    def link(self, table: Buffer) -> Link:
        """Inside a TVMScript function, for the primitives. `table` is its parameter for `workspace.table`."""
        if self.layout.spans_hosts:
            raise RankError("The primitives reach only the ranks of one host. Make Ranks of a group within it.")
        return Link(self.layout, table, Team.whole_cta() if self.ranks.on_gpu else Team())

    def begin(self) -> None:
        """Starts a call: all signals are unset, and no rank is still using the matrices in the call before."""
        if self._is_closed:
            raise ArgumentError("The workspace has been closed.")
        self.ranks.check(wait=False)
        with self.ranks.current():
            self._begin(self.table)

    def rehearse(self, call: Callable[[], Any]) -> None:
        """Runs a call with its signals off, and starts the count anew. Do so before the first real one.

        CUDA loads a kernel at its first launch, and that may wait for one that is spinning.
        """
        ranks = self.ranks
        with ranks.together():
            ranks.check()
        with ranks.together(), ranks.current(), first_launch:
            ranks.failed.fill_(1)
            self.is_rehearsing = True
            try:
                call()
            finally:
                self.is_rehearsing = False
                ranks.failed.zero_()
                ranks.check()
        with ranks.together():
            self._memory.own[: self.layout.signal_bytes].zero_()
            ranks.check()

    def poison(self) -> None:
        """Sets every bit of the matrices, so that a tile that is never moved shows as NaN."""
        self._memory.own[self.layout.signal_bytes :].fill_(0xFF)

    def close(self) -> None:
        """Frees the memory, once every rank has called it. No tensor from `workspace[name]` may be used after."""
        if not self._is_closed:
            self._is_closed = True
            with self.ranks.current():
                with self.ranks.together():
                    self.ranks.check()
                with self.ranks.together():
                    self._memory.unmap()
                self._memory.free()

    @contextlib.contextmanager
    def beside(self, tasks: Sequence[Callable[[], None]], name: str = "") -> Iterator[None]:
        """Each task runs beside the body, after all that came before: on a stream, or on a CPU in a thread.

        One that is nested in another needs a `name`.
        """
        lanes = [self.lane(f"{name}{i}") for i in range(len(tasks))]
        if not self.ranks.on_gpu:
            with awaiting([lane.submit(task) for lane, task in zip(lanes, tasks, strict=True)]):
                yield
            return
        main = torch.cuda.current_stream()
        for lane in lanes:
            lane.wait_stream(main)
        yield  # first, as it takes the most SMs, and Python may be slow to enqueue the tasks
        for lane, task in zip(lanes, tasks, strict=True):
            with torch.cuda.stream(lane):
                task()
            main.wait_stream(lane)

    def staged(self, stages: Sequence[Callable[..., None]], items: Sequence[tuple[int, ...]]) -> None:
        """Each stage for each item. On a GPU a stage has its own stream, so that copies follow back to back."""
        if not self.ranks.on_gpu:
            for item in items:
                for stage in stages:
                    stage(*item)
            return
        lanes = [torch.cuda.current_stream(), *(self.lane(-i) for i in range(1, len(stages)))]
        for item in items:
            for i, (lane, stage) in enumerate(zip(lanes, stages, strict=True)):
                if i:
                    lane.wait_stream(lanes[i - 1])
                with torch.cuda.stream(lane):
                    stage(*item)
        if items and len(lanes) > 1:
            lanes[0].wait_stream(lanes[-1])

    def lane(self, number: int | str) -> Any:
        if number not in self._lanes:
            if self.ranks.on_gpu:  # not from PyTorch's pool, which gives one stream to several users
                stream = checked(api().cuStreamCreate(api().CUstream_flags.CU_STREAM_NON_BLOCKING))
                self._lanes[number] = torch.cuda.ExternalStream(int(stream), self.ranks.device)
            else:
                self._lanes[number] = ThreadPoolExecutor(1)
        return self._lanes[number]


@contextlib.contextmanager
def awaiting(futures: Sequence[Future]) -> Iterator[None]:
    """Also after an error, which might otherwise free the memory that the threads use."""
    try:
        yield
    finally:
        wait(futures)
    for future in futures:
        future.result()


def rank_copy_data(workspace: Workspace, source: tuple[str, int, int], target: tuple[str, int, int], rows: int) -> None:
    """Copies rows by the copy engine, on the current stream. Each place is a matrix, its first row, and a rank."""
    addresses, widths = [], set()
    for name, first, rank in (target, source):
        region, _ = workspace.layout.region(name)
        if not (0 <= first <= first + rows <= region.rows and 0 <= rank < workspace.ranks.count):
            raise ArgumentError(f"Rank {rank} has no rows {first} to {first + rows} of {name}.")
        if not workspace.ranks.is_near(rank):
            raise RankError(f"Rank {rank} is on another host.")
        addresses.append(workspace.address(name, first, rank))
        widths.add(region.row_bytes)
    if len(widths) > 1:
        raise ArgumentError(f"The rows of {source[0]} and {target[0]} differ in size.")
    workspace.copy(addresses[0], addresses[1], rows * widths.pop())


def _layout(ranks: Ranks, matrices: Mapping[str, Any], channels: Any, peer_tiles: Any) -> WorkspaceLayout:
    if not all(isinstance(count, int) and 0 <= count <= _MAX_SIGNALS for count in (channels, peer_tiles)):
        raise OptionError(f"channels and peer_tiles must be from 0 to {_MAX_SIGNALS}.")
    try:
        regions = tuple(
            Region(name, max(0, int(rows)), int(cols), numpy_dtype(str(dtype).removeprefix("torch.")).name)
            for name, (rows, cols, dtype) in matrices.items()
        )
    except (TypeError, ValueError):
        raise OptionError('Give each matrix as (rows, columns, type), as in {"x": (64, 128, "float16")}.') from None
    return WorkspaceLayout(ranks.count, ranks.on_gpu, regions, channels, peer_tiles, any(ranks.hosts))
