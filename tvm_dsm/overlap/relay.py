"""Carries tiles between hosts through torch.distributed, in threads beside the kernels."""

import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import RankError
from .layout import CELL
from .plan import TileOrder
from .transfers import Transfer
from .workspace import Workspace, awaiting


@dataclass(frozen=True)
class Message:
    peer: int
    nbytes: int
    addresses: Sequence[int]
    """Where its rows are taken from, or each place where they land."""
    cells: Sequence[int] = ()
    """The addresses of the signals that it completes."""
    place: int = 0


class Relay:
    """It passes data and signals by copies from the host's memory, which need none of the SMs that wait for them."""

    def __init__(
        self, workspace: Workspace, sends: Sequence[Message], receives: Sequence[Message], arrivals: int = 1
    ) -> None:
        self._workspace, self._ranks, self._arrivals = workspace, workspace.ranks, arrivals
        self._sends, self._receives = (self._with_buffers(each) for each in (sends, receives))
        self._due, self._one = (self._on_host(CELL).view(torch.int32).fill_(1) for _ in range(2))
        self._threads = ThreadPoolExecutor(2)

    @staticmethod
    def of_tiles(workspace: Workspace, order: TileOrder) -> "Relay":
        """A gathered tile crosses to each host once, where one rank hands it to the others."""
        ranks, gathers, sends, receives = workspace.ranks, order.operation.gathers, [], []

        def host_of(rank: int) -> list[int]:
            return [each for each in range(ranks.count) if ranks.hosts[each] == ranks.hosts[rank]]

        for place in range(order.remote if any(ranks.hosts) else 0):
            for sender in (ranks.rank, order.sender(ranks.rank, place)):
                transfer = Transfer(order, sender, place)
                receiver, (source, count), (target, _) = transfer.receiver, *map(order.shards.rows, transfer.tiles)
                takers = host_of(receiver) if gathers else [receiver]
                if sender in host_of(receiver) or receiver != takers[host_of(sender).index(sender) % len(takers)]:
                    continue
                nbytes = count * workspace.layout.region(transfer.names[0])[0].row_bytes
                if sender == ranks.rank:
                    sends.append(
                        Message(receiver, nbytes, [workspace.address(transfer.names[0], source, sender)], (), place)
                    )
                    continue
                places = {
                    each: order.place((each - sender - 1) % ranks.count, order.split(place)[1]) for each in takers
                }
                cells = [workspace.addresses[each] + workspace.layout.channel_cell(at) for each, at in places.items()]
                landings = [workspace.address(transfer.names[1], target, each) for each in takers]
                receives.append(Message(sender, nbytes, landings, cells, place))
        return Relay(workspace, sends, receives, order.plan.arrivals)

    @contextlib.contextmanager
    def beside(self, ready: Callable[[int], None] = lambda place: None) -> Iterator[None]:
        """Runs beside the body, and ends with it. `ready` waits, on the current stream, for the tile at a place."""
        if not (self._sends or self._receives) or self._workspace.is_rehearsing:
            for message, _ in self._sends[:1]:
                ready(message.place)
            yield
            return
        lanes = [self._workspace.lane(name) if self._ranks.on_gpu else None for name in ("send", "receive")]
        for lane in filter(None, lanes):
            lane.wait_stream(torch.cuda.current_stream())
        tasks = [lambda: self._send(ready), self._receive]
        with awaiting([self._threads.submit(self._run, *each) for each in zip(tasks, lanes, strict=True)]):
            yield

    def _run(self, task: Callable[[], None], lane: Any) -> None:
        ranks = self._ranks
        with ranks.current(), torch.cuda.stream(lane), contextlib.suppress(RankError):
            task()
            ranks.check()

    def _send(self, ready: Callable[[int], None]) -> None:
        sent = []
        for message, buffer in self._sends:
            ready(message.place)
            self._workspace.copy(buffer.data_ptr(), message.addresses[0], message.nbytes)
            self._ranks.check()  # after a timeout the tile may be wrong
            with self._or_lost(message):
                sent.append(torch.distributed.isend(buffer, group_dst=message.peer, **self._channel))
        for (message, _), work in zip(self._sends, sent, strict=True):
            self._wait(message, work)

    def _receive(self) -> None:
        workspace, posted = self._workspace, []
        workspace.copy(self._due.data_ptr(), workspace.addresses[self._ranks.rank], CELL)
        self._ranks.check()
        self._due *= self._arrivals
        for message, buffer in self._receives:
            with self._or_lost(message):
                posted.append(torch.distributed.irecv(buffer, group_src=message.peer, **self._channel))
        for (message, buffer), work in zip(self._receives, posted, strict=True):
            self._wait(message, work)
            for address in message.addresses:
                workspace.copy(address, buffer.data_ptr(), message.nbytes)
            for cell in message.cells:
                workspace.copy(cell, self._due.data_ptr(), CELL)

    @property
    def _channel(self) -> dict[str, Any]:
        """Ranks that call different operators then time out, and take no message of another size."""
        return {"group": self._ranks.between_hosts, "tag": self._workspace.tag}

    def _wait(self, message: Message, work: Any) -> None:
        with self._or_lost(message):
            work.wait(datetime.timedelta(seconds=self._ranks.timeout))

    @contextlib.contextmanager
    def _or_lost(self, message: Message) -> Iterator[None]:
        """Ends the kernels' waits, as their own timeout would."""
        ranks = self._ranks
        try:
            yield
        except RuntimeError as error:
            ranks.loss = ranks.loss or f"has lost rank {message.peer}, on another host ({str(error)[:300]})"
            self._workspace.copy(ranks.failed.data_ptr(), self._one.data_ptr(), CELL)
            ranks.check()

    def _with_buffers(self, messages: Sequence[Message]) -> list[tuple[Message, torch.Tensor]]:
        sizes = [each.nbytes for each in messages]
        return list(zip(messages, self._on_host(sum(sizes)).split(sizes), strict=True))

    def _on_host(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=self._ranks.on_gpu)
