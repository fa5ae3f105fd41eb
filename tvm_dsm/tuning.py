"""`tune`: from a function or a model to its best schedules."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import tvm
from tvm import tirx
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from .runtime.target import parse_target
from .sparse.composite import is_composite
from .sparse.logical import is_program
from .tuner.building import as_module
from .tuner.composites import CompositeUnit
from .tuner.programs import ProgramUnit
from .tuner.result import Result
from .tuner.settings import Settings
from .tuner.units import Unit


def tune(
    mod: tvm.IRModule | tirx.PrimFunc,
    target: str | dict[str, Any] | Target,
    *,
    max_trials: int = 64,
    time_budget: float | None = None,
    seed: int = 0,
    work_dir: str | os.PathLike[str] | None = None,
    cache: Literal["use", "refresh", "only"] = "use",
    space: Mapping[str, Any] | None = None,
    rules: Sequence[ms.ScheduleRule] | None = None,
    strategy: ms.SearchStrategy | None = None,
    cost_model: ms.CostModel | None = None,
    rpc: str | ms.runner.RPCConfig | None = None,
    deterministic: bool = True,
    allow_tf32: bool = False,
) -> Result:
    """Finds fast schedules for a TensorIR function or a Relax module. docs/api.md describes each option."""
    settings = Settings.of({name: value for name, value in locals().items() if name not in ("mod", "target")})
    if is_program(mod) or is_composite(mod):
        return (
            (ProgramUnit if is_program(mod) else CompositeUnit).of(mod, parse_target(target), settings).tune(settings)
        )
    if isinstance(mod, tvm.IRModule) and "main" in mod and not isinstance(mod["main"], tirx.PrimFunc):
        from .relax.tuning import tune_model  # late, as Relax takes a while to import

        return tune_model(mod, parse_target(target), settings)
    return Unit.of(as_module(mod), parse_target(target), settings).tune(settings)
