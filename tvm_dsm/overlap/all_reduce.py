"""GEMM + AllReduce for a few rows: each rank gets all the parts at once, and adds them up itself."""

from dataclasses import dataclass
from typing import Any

import torch
import tvm
from tvm import te

from .. import workloads
from ..runtime.kernel import Kernel
from ..runtime.signature import Param
from ..tuner.building import build
from ..tuner.result import Result
from ..tuning import tune
from .exchange import Exchange
from .kernels import Finish, built
from .layout import Region, WorkspaceLayout
from .operators import Collective
from .plan import Operation, exchanged_tiles
from .ranks import Ranks

NORMS = {None: (), "rms": ("gain",), "layer": ("gain", "bias")}


@dataclass(frozen=True)
class Ending:
    """The sum of the parts, in the ranks' order. With a norm, also the residual and then that."""

    operation: Operation
    norm: str | None
    eps: float

    @property
    def params(self) -> list[Param]:
        dtype, shape = self.operation.dtype, (self.operation.tokens, self.operation.out_width)
        inputs = [Param("residual", shape, dtype), *(Param(name, shape[1:], dtype) for name in NORMS[self.norm])]
        y, normed = (Param(name, shape, dtype, "output") for name in ("y", "normed"))
        return [*inputs, y, normed] if self.norm else [y]

    def module(self) -> tvm.IRModule:
        ranks, dtype = self.operation.ranks, self.operation.dtype
        rows, cols = self.operation.tokens, self.operation.out_width
        parts = te.placeholder((ranks * rows, cols), dtype, "parts")
        inputs = [te.placeholder(each.shape, dtype, each.name) for each in self.params if each.role == "input"]

        def total(i: Any, j: Any) -> Any:
            terms = [*(parts[rank * rows + i, j] for rank in range(ranks)), *(each[i, j] for each in inputs[:1])]
            return sum((each.astype("float32") for each in terms[1:]), terms[0].astype("float32")).astype(dtype)

        def mean(term: Any) -> te.Tensor:
            k = te.reduce_axis((0, cols), "k")
            sums = te.compute((rows,), lambda i: te.sum(term(i, k), k))
            return te.compute((rows,), lambda i: sums[i] / cols)

        outputs = [y := te.compute((rows, cols), total, "y")]
        if self.norm:
            centre = mean(lambda i, k: y[i, k].astype("float32")) if self.norm == "layer" else None
            x = te.compute(y.shape, lambda i, j: y[i, j].astype("float32") - (0 if centre is None else centre[i]))
            squares = mean(lambda i, k: x[i, k] * x[i, k])

            def normed(i: Any, j: Any) -> Any:
                gain, *bias = (each[j].astype("float32") for each in inputs[1:])
                return sum(bias, x[i, j] * te.rsqrt(squares[i] + self.eps) * gain).astype(dtype)

            outputs.append(te.compute(y.shape, normed, "normed"))
        return tvm.IRModule({"main": te.create_prim_func([parts, *inputs, *outputs])})


class AllReduce(Collective):
    """`plan`, `time_us` and `trials` are those of the product."""

    def __init__(self, ranks: Ranks, ending: Ending, options: dict[str, Any]) -> None:
        tokens, width, cols, dtype = (getattr(ending.operation, x) for x in ("tokens", "width", "out_width", "dtype"))
        parts = Region("parts", ranks.count * tokens, cols, dtype)
        tiles, params = exchanged_tiles(parts, ranks.count), [Param("x", (tokens, width), dtype)]
        params += [Param("w", (cols, width), dtype), *ending.params]
        super().__init__(ranks, params, WorkspaceLayout(ranks.count, ranks.on_gpu, (parts,), 0, tiles.tiles_per_rank))
        self._product, result = self._tuned(workloads.linear(tokens, width, cols, dtype=dtype), options)
        self._ending, _ = self._tuned(ending.module(), options | {"space": None})
        facts = result and (result.plan, result.time_us if result.measured else None, result.trials)
        self.plan, self.time_us, self.trials = ranks.gathered(facts)[0]
        with ranks.together(), ranks.current():
            self._exchange, self._parts = Exchange(self._workspace, "parts"), self._workspace["parts"]
            self._finish = built(Finish(self._workspace.layout, dtype), ranks.target)
        self._rehearse()

    def _call(self, *arrays: torch.Tensor) -> None:
        self._workspace.begin()
        self._product(*arrays[:2], self._exchange.mine)
        self._exchange()
        self._finish(self._workspace.table, self._exchange.mine.view(-1))  # a NaN there reaches both outputs
        self._ending(self._parts, *arrays[2:])

    def _tuned(self, mod: tvm.IRModule, options: dict[str, Any]) -> tuple[Kernel, Result | None]:
        """By rank 0 for all, so that a norm gives the same bits on each. Only that rank has the result."""
        ranks = self._ranks
        with ranks.together(), ranks.current():
            result = None if ranks.rank else tune(mod, ranks.target, **options)
        scheduled = ranks.gathered(result and tvm.ir.save_json(result.schedule.mod))[0]
        with ranks.together(), ranks.current():
            return build(tvm.ir.load_json(scheduled), ranks.target), result
