"""What a user calls."""

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import ArgumentError
from ..runtime.arguments import bind
from ..runtime.signature import Param, Signature
from ..runtime.target import gpu_architecture
from ..tuner.settings import Settings
from .checking import params_of
from .executor import executor_of
from .layout import VECTOR, WorkspaceLayout
from .plan import Operation, TileOrder
from .ranks import Ranks
from .tuning import Tuner
from .workspace import Workspace


class Collective:
    """Every rank calls it the same number of times, on its current stream. It returns the outputs."""

    def __init__(self, ranks: Ranks, params: Sequence[Param], layout: WorkspaceLayout) -> None:
        self.params, self._ranks, self._workspace = tuple(params), ranks, Workspace.of(ranks, layout)
        self._signature = Signature(self.params, (), gpu_architecture(ranks.target), VECTOR)
        self._outputs = [i for i, param in enumerate(params) if param.role == "output"]

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        ranks, call = self._ranks, bind(self._signature, args, named)
        if not all(isinstance(each, torch.Tensor) and each.device == ranks.device for each in call.values):
            raise ArgumentError(f"The operator takes PyTorch tensors on {ranks.device}.")
        passed, copies = call.passed(VECTOR)
        with ranks.current():
            if any(ranks.hosts) and ranks.on_gpu and torch.cuda.is_current_stream_capturing():
                raise ArgumentError("Between hosts an operator needs threads, which a CUDA graph cannot hold.")
            self._call(*passed)
        for i in copies.keys() & self._outputs:
            call.values[i].detach().copy_(passed[i])
        if not ranks.on_gpu:
            ranks.check()
        return tuple(call.values[i] for i in self._outputs) if self._outputs[1:] else call.values[-1]

    def close(self) -> None:
        """Frees the shared memory, once every rank has called it."""
        self._workspace.close()

    def _call(self, *arrays: torch.Tensor) -> None:
        raise NotImplementedError

    def _rehearse(self) -> None:
        with self._ranks.together():
            zeros = [
                torch.zeros(p.shape, dtype=getattr(torch, p.dtype), device=self._ranks.device) for p in self.params
            ]
        self._workspace.rehearse(lambda: self._call(*zeros))


class Operator(Collective):
    """A product with the gather before it or the scatter after, under the plan that tuning finds."""

    positions: torch.Tensor
    """Attention's: where in the sequence each of this rank's tokens is."""

    def __init__(self, ranks: Ranks, operation: Operation, settings: Settings) -> None:
        super().__init__(ranks, params_of(operation), operation.layout)
        with ranks.current():
            self.plan, self.time_us, self.trials = Tuner(self._workspace, operation, settings).best()
            with ranks.together():
                self._executor = executor_of(self._workspace, TileOrder(operation, self.plan))
        self._rehearse()

    def _call(self, *arrays: torch.Tensor) -> None:
        self._executor(*arrays)


class FeedForward:
    """It takes this rank's tokens, a mixture's routing and shares for those, and this rank's slice of the weights."""

    def __init__(self, up: Operator, down: Operator) -> None:
        self.up, self.down = up, down

    def __call__(self, x: torch.Tensor, *rest: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        names = [*(each.name for each in self.down.params[1:-2]), *(x.name for x in self.up.params if x.name[0] == "w")]
        if len(rest) != len(names) + 1:
            raise ArgumentError(f"It takes x, {', '.join(names)} and w_down, not {1 + len(rest)} arguments.")
        routing, weights = rest[: len(self.down.params) - 3], rest[len(self.down.params) - 3 :]
        return self.down(self.up(x, *routing[:1], *weights[:-1]), *routing, weights[-1], out=out)

    def close(self) -> None:
        self.up.close()
        self.down.close()
