"""What a user calls."""

from typing import Any

import torch

from ..errors import ArgumentError
from ..runtime.arguments import bind
from ..runtime.signature import Signature
from ..runtime.target import gpu_architecture
from ..tuner.settings import Settings
from .checking import params_of
from .executor import Executor
from .layout import VECTOR
from .plan import Operation, TileOrder
from .ranks import Ranks
from .tuning import Tuner
from .workspace import Workspace


class Operator:
    """Every rank calls it the same number of times, on its current stream. It returns the output."""

    def __init__(self, ranks: Ranks, operation: Operation, settings: Settings) -> None:
        layout, self.params, self._ranks = operation.layout, params_of(operation), ranks
        self._signature = Signature(self.params, (), gpu_architecture(ranks.target), VECTOR)
        matrices = {region.name: (region.rows, region.cols, region.dtype) for region in layout.regions}
        self._workspace = Workspace(ranks, matrices, channels=layout.channels, peer_tiles=layout.peer_tiles)
        with ranks.current():
            self.plan, self.time_us, self.trials = Tuner(self._workspace, operation, settings).best()
            with ranks.together():
                self._call = Executor(self._workspace, TileOrder(operation, self.plan))
                zeros = [torch.zeros(p.shape, dtype=getattr(torch, p.dtype), device=ranks.device) for p in self.params]
            self._workspace.rehearse(lambda: self._call(*zeros))

    def __call__(self, /, *args: Any, **named: Any) -> torch.Tensor:
        call = bind(self._signature, args, named)
        if not all(isinstance(each, torch.Tensor) and each.device == self._ranks.device for each in call.values):
            raise ArgumentError(f"The operator takes PyTorch tensors on {self._ranks.device}.")
        passed, copies = call.passed(VECTOR)
        with self._ranks.current():
            self._call(*passed)
        if len(passed) - 1 in copies:
            call.values[-1].detach().copy_(passed[-1])
        if not self._ranks.on_gpu:
            self._ranks.check()
        return call.values[-1]

    def close(self) -> None:
        """Frees the shared memory, once every rank has called it."""
        self._workspace.close()


class FeedForward:
    """`ffn(x, w1, w2)`, or gated `ffn(x, w_gate, w_up, w_down)`, on this rank's tokens and slice of the weights."""

    def __init__(self, up: Operator, down: Operator) -> None:
        self.up, self.down = up, down

    def __call__(self, x: torch.Tensor, *weights: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if len(weights) != len(self.up.params) - 1:
            raise ArgumentError(f"It takes x and {len(self.up.params) - 1} weights, not {len(weights)}.")
        return self.down(self.up(x, *weights[:-1]), weights[-1], out=out)

    def close(self) -> None:
        self.up.close()
        self.down.close()
