"""The processes that work together, as torch.distributed has joined them."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
import torch.distributed
from tvm.target import Target

from ..errors import DeviceError, OptionError, RankError
from ..runtime.device import H100
from ..runtime.driver import can_run
from ..runtime.target import HOPPER, parse_target
from .layout import Awaited
from .memory import host_identity

_SPARE_SMS = 12  # where ranks share a process and a GPU, a spinning kernel must leave the others room
_AFTERMATH = (
    "That rank has died, has failed, or makes other calls. The results since are NaN, and these Ranks cannot be used "
    "again."
)


class Ranks:
    """Making one is collective, as is making anything from it: every rank does so, in the same order."""

    rank: int
    count: int
    device: torch.device
    on_gpu: bool
    target: Target
    sms: int
    """How many a rank's kernels may fill."""
    hosts: tuple[int, ...]
    """For each rank, the first rank of its host."""
    link_bytes_per_us = 3.5e5
    """NVLink's rate, from which the tuner starts."""
    loss: str | None = None
    """Why a message between hosts has failed, if one has."""

    def __init__(self, device: str | torch.device, group: Any = None, *, timeout: float = 30) -> None:
        """`group` is a process group, by default the whole world. No wait in a kernel outlasts `timeout` seconds."""
        if not isinstance(timeout, Real) or not 0 < float(timeout) <= 1e6:
            raise OptionError(f"timeout must be from 0 to a million seconds, not {timeout!r}.")
        self._group: Any = group
        self.timeout: float = float(timeout)
        self.device = _checked_device(device)
        self.rank, self.count = self._place()
        self.on_gpu = self.device.type == "cuda"
        self.target = parse_target(f"cuda -arch={HOPPER}" if self.on_gpu else "llvm")
        with self.current():
            self.failed: Any = torch.zeros(1, dtype=torch.int32, device=self.device)
            self.report: Any = torch.zeros(3, dtype=torch.int32, pin_memory=self.on_gpu)
        self._words: Any = self.report.numpy()
        self.agree("the kind of device", self.device.type)
        self.hosts = tuple(map((identities := self.gathered(host_identity())).index, identities))
        self.between_hosts: Any = self._own_group() if any(self.hosts) else None
        self.tags: Iterator[int] = itertools.count()
        places = self.gathered((self.hosts[self.rank], os.getpid(), self.device.index))
        together = max(map(places.count, places))
        sms = torch.cuda.get_device_properties(self.device).multi_processor_count if self.on_gpu else H100.sms
        self.sms = min(self.gathered(sms if together == 1 else (sms - _SPARE_SMS) // together))

    def is_near(self, rank: int) -> bool:
        return self.hosts[rank] == self.hosts[self.rank]

    def gathered(self, value: Any) -> list[Any]:
        """Each rank's value. It is also a barrier between the processes."""
        values = [None] * self.count
        try:
            with self.current():
                torch.distributed.all_gather_object(values, value, self._group)
        except RuntimeError as error:
            raise RankError(f"Rank {self.rank} has lost another rank: {str(error)[:300]}") from None
        return values

    def agree(self, what: str, value: Any) -> None:
        values = self.gathered(value)
        if odd := [rank for rank, each in enumerate(values) if each != values[0]]:
            raise RankError(
                f"The ranks disagree on {what}: rank 0 has {values[0]}, and rank {odd[0]} {values[odd[0]]}."
            )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Ends with a barrier. If the body fails on one rank, it raises on all."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RankError):
                self.gathered(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gathered(None)):
            if failure:
                raise RankError(f"Rank {rank} failed with {failure}")

    def check(self, *, wait: bool = True) -> None:
        """Raises RankError if a wait has timed out. With `wait`, the current stream finishes first."""
        if wait and self.on_gpu:
            torch.cuda.current_stream(self.device).synchronize()
        if self.loss:
            raise RankError(f"Rank {self.rank} {self.loss}. {_AFTERMATH}")
        if self._words[0]:
            kind, rank, tile = self._words.tolist()
            point = f"point {tile} of a call" if tile else "the start of a call"
            what = f"rank {rank} to reach {point}" if kind == Awaited.RANK else f"tile {tile} from rank {rank}"
            raise RankError(f"Rank {self.rank} waited {self.timeout:g} s for {what}. {_AFTERMATH}")

    def current(self) -> Any:
        return torch.cuda.device(self.device) if self.on_gpu else contextlib.nullcontext()

    def _own_group(self) -> Any:
        """So that no message meets one of the caller's, and a timeout closes none of the caller's connections."""
        members = None if self._group is None else torch.distributed.get_process_group_ranks(self._group)
        return torch.distributed.new_group(members, backend="gloo", use_local_synchronization=members is not None)

    def _place(self) -> tuple[int, int]:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            raise RankError('Call torch.distributed.init_process_group("gloo") first, in a script under torchrun.')
        return torch.distributed.get_rank(self._group), torch.distributed.get_world_size(self._group)


def _checked_device(given: Any) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise OptionError(f'device must be "cpu" or a GPU such as "cuda:0", not {given!r}.')
    if device.type == "cpu":
        return torch.device("cpu")
    index = (torch.cuda.current_device() if torch.cuda.is_available() else 0) if device.index is None else device.index
    if not can_run(HOPPER, index):
        raise DeviceError(f'cuda:{index} is not a Hopper GPU. The same programs run on "cpu".')
    return torch.device("cuda", index)
