"""A Builder and a Runner that deal candidates out to the tracker's servers, and go on when one is lost."""

import contextlib
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ...errors import DeviceError
from ...ir.arithmetic import ceil_div
from ...runtime.device import Device
from ...runtime.target import gpu_architecture, gpu_of, parse_target
from ...search.problem import Problem
from ..measure.artifacts import generator_digest
from ..measure.delegating import delegating_to
from ..measure.measuring import BATCH, leaving_no_process
from ..measure.workers import Failure, Workers
from . import session
from .address import Address
from .serving import check_tracker, cpu_name

_log = logging.getLogger("tvm_dsm")
_CALL_SECONDS, _RETRY_SECONDS = 30, 0.2
_SLOWEST_BYTES_PER_SECOND = 100_000
_PATIENCE = 600  # seconds with every server busy
_ATTEMPTS = 2  # a candidate may be what brings its servers down


@contextlib.contextmanager
def servers_for(address: Address, problem: Problem, target: Target) -> Iterator[tuple[ms.Builder, ms.Runner]]:
    check_tracker(address)
    with leaving_no_process(), contextlib.closing(_Pool(address, problem, target)) as pool:
        pool.start()
        yield delegating_to(pool.submit)


def servers_gpu(address: Address, target: Target, waits: bool) -> Device | None:
    """None if no server can tell. Stored records may do, and otherwise `servers_for` gives the reason."""
    deadline = time.monotonic() + _PATIENCE * waits
    with contextlib.suppress(DeviceError):
        check_tracker(address)
        with leaving_no_process(), contextlib.closing(Workers(1, int)) as link:
            while _count(link, address):
                with contextlib.suppress(_LostError):
                    fields = _device(link, address, target)
                    return Device(**fields | {"clusters_at_once": tuple(fields["clusters_at_once"])})
                if time.monotonic() > deadline:
                    break
                time.sleep(_RETRY_SECONDS)
    return None


@dataclass
class _Candidate:
    module: str
    outcome: Future = field(default_factory=Future)
    attempts: int = 0


class _LostError(Exception):
    """A server died, or stopped answering."""


class _Pool:
    """A thread for each server takes its share of the waiting candidates."""

    def __init__(self, address: Address, problem: Problem, target: Target) -> None:
        self._address, self._problem, self._target = address, cloudpickle.dumps(problem), target
        self._changed = threading.Condition()
        self._waiting: deque[_Candidate] = deque()
        self._links = [Workers(1, int)]
        self._connected, self._last_seen = 0, time.monotonic()
        self._device = gpu_of(target).model if gpu_architecture(target) else None
        self._end: BaseException | None = None

    def start(self) -> None:
        self._links += [Workers(1, int) for _ in range(min(_count(self._links[0], self._address), BATCH) - 1)]
        for link in self._links:
            threading.Thread(target=self._attend, args=(link,), daemon=True).start()

    def submit(self, modules: Sequence[tvm.IRModule]) -> list[Future]:
        """The servers build, so this host needs no compiler for their device."""
        candidates = [_Candidate(tvm.ir.save_json(mod)) for mod in modules]
        self._offer(candidates)
        return [candidate.outcome for candidate in candidates]

    def close(self) -> None:
        self._stop(DeviceError("Tuning was stopped."))
        for link in self._links:
            link.close()

    def _offer(self, candidates: Sequence[_Candidate]) -> None:
        with self._changed:
            self._waiting.extend(candidates)
            while self._end and self._waiting:
                self._waiting.popleft().outcome.set_exception(self._end)
            self._changed.notify_all()

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self._end = self._end or error
            self._offer([])

    def _attend(self, link: Workers) -> None:
        try:
            while not self._end:
                try:
                    self._connect(link)
                    self._work(link)
                except _LostError as lost:
                    _log.info("A server of %s is busy or lost: %s", self._address, lost)
                    if not self._connected and time.monotonic() > self._last_seen + _PATIENCE:
                        raise DeviceError(
                            f"No server of {self._address} has served for {_PATIENCE} s: {lost}"
                        ) from None
                    time.sleep(_RETRY_SECONDS)
        except Exception as error:
            self._stop(error)

    def _connect(self, link: Workers) -> None:
        if not self._connected:
            _count(link, self._address)
        device = _device(link, self._address, self._target)
        self._check(device["model"] if gpu_architecture(self._target) else device)
        _ask(link, session.call, "open", self._problem, str(self._target), size=len(self._problem))

    def _check(self, device: str) -> None:
        """Times from another device would be stored as this target's."""
        server = f"A server of {self._address}"
        if not gpu_architecture(self._target) and device != cpu_name(self._target):
            if cpu_name(self._target) == cpu_name(parse_target("llvm")):
                raise DeviceError(f'{server} has another CPU than this host. Give target="{device}".')
        with self._changed:
            self._device = self._device or device
        if device != self._device:
            raise DeviceError(f'{server} has "{device}", and another "{self._device}". Give each kind its own key.')

    def _work(self, link: Workers) -> None:
        taken: deque[_Candidate] = deque()
        with self._changed:
            self._connected += 1
        try:
            while taken := self._take():
                modules = json.dumps([candidate.module for candidate in taken])
                _ask(link, session.call, "submit", modules, size=len(modules))
                while taken:
                    if (outcome := _ask(link, session.call, "poll")) is not None:
                        taken.popleft().outcome.set_result(_read(outcome))
        except _LostError as lost:
            taken[0].attempts += 1
            if taken[0].attempts == _ATTEMPTS:
                taken.popleft().outcome.set_result(Failure(f"Its server was lost, {_ATTEMPTS} times: {lost}"))
            raise
        finally:
            with self._changed:
                self._connected, self._last_seen = self._connected - 1, time.monotonic()
                self._offer(taken)

    def _take(self) -> deque[_Candidate]:
        """Empty when the run has ended. A server builds side by side, so its share is as large as is fair."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._end)
            count = min(len(self._waiting), ceil_div(BATCH, len(self._links)))
            return deque(self._waiting.popleft() for _ in range(count))


def _count(link: Workers, address: Address) -> int:
    try:
        count = _ask(link, session.count_servers, address)
    except _LostError as lost:
        raise DeviceError(f"The tracker of {address} does not answer: {lost}") from None
    if not count:
        raise DeviceError(f"The tracker has no server. Start one with: tvm-dsm serve {address}")
    return count


def _device(link: Workers, address: Address, target: Target) -> Any:
    """Takes a free server, and gives the name of its CPU or the fields of its GPU."""
    server, about = f"A server of {address}", _ask(link, session.connect, address, str(target))
    if not about:
        raise DeviceError(f"{server} cannot build our candidates. Start it with: tvm-dsm serve {address}")
    if about["generator"] != generator_digest():
        raise DeviceError(f"{server} has another version of tvm_dsm or TVM. Install the same on both hosts.")
    if about["device"] is None:
        raise DeviceError(f"{server} has no GPU that runs {gpu_architecture(target)}.")
    return about["device"]


def _ask(link: Workers, job: Any, *args: Any, size: int = 0) -> Any:
    reply = link.submit(job, *args, timeout=_CALL_SECONDS + size / _SLOWEST_BYTES_PER_SECOND, restart=True).result()
    if isinstance(reply, Failure):
        raise _LostError(reply.reason.strip().splitlines()[-1])
    return reply


def _read(outcome: float | str) -> float | Failure:
    return Failure(outcome) if isinstance(outcome, str) else 1e6 * outcome
