"""The options of `tune`, checked."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..errors import OptionError
from ..runtime.device import H100, Device, local_gpu
from ..runtime.target import gpu_architecture
from .remote.address import Address
from .remote.pool import servers_gpu


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_trials: int = 64
    time_budget: float | None = None
    seed: int = 0
    work_dir: str | os.PathLike[str] | None = None
    cache: str = "use"
    space: Mapping[str, Any] | None = None
    rules: Sequence[ms.ScheduleRule] | None = None
    strategy: ms.SearchStrategy | None = None
    cost_model: ms.CostModel | None = None
    rpc: str | ms.runner.RPCConfig | None = None
    deterministic: bool = True
    allow_tf32: bool = False

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Settings":
        names = [each.name for each in fields(Settings)]
        if unknown := [name for name in options if name not in names]:
            raise OptionError(f"{unknown[0]!r} is not an option of tune. They are {', '.join(names)}.")
        return Settings(**options)

    def gpu(self, target: Target) -> Device:
        """The GPU that is tuned for: the servers' if they answer, or else the one here."""
        if (architecture := gpu_architecture(target)) is None:
            return H100
        if self.rpc is not None and architecture not in self._servers_gpus:
            waits = self.max_trials > 0 and self.cache != "only"
            self._servers_gpus[architecture] = servers_gpu(Address.of(self.rpc), target, waits)
        return self._servers_gpus.get(architecture) or local_gpu(architecture)

    @functools.cached_property
    def _servers_gpus(self) -> dict[str, Device | None]:
        return {}

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _CHECKS.items():
            value = getattr(self, name)
            if not (value is None and getattr(Settings, name) is None) and not is_valid(value):
                raise OptionError(f"{name} must be {expected}, not {value!r}.")
        if self.rpc is not None:
            Address.of(self.rpc)


_CHECKS: dict[str, tuple[Any, str]] = {
    "max_trials": (lambda n: isinstance(n, Integral) and 0 <= int(n) < 2**31, "0 or more"),
    "time_budget": (lambda seconds: isinstance(seconds, Real) and float(seconds) >= 0, "seconds"),
    "seed": (lambda seed: isinstance(seed, int) and seed >= 0, "an integer, 0 or more"),
    "work_dir": (lambda path: isinstance(path, str | os.PathLike), "a path"),
    "cache": (lambda mode: mode in ("use", "refresh", "only"), '"use", "refresh" or "only"'),
    "space": (lambda pins: isinstance(pins, Mapping), 'a dict, such as {"cluster": [2, 4]}'),
    "rules": (
        lambda rules: isinstance(rules, Sequence) and all(isinstance(rule, ms.ScheduleRule) for rule in rules),
        "a list of MetaSchedule ScheduleRules",
    ),
    "strategy": (lambda part: isinstance(part, ms.SearchStrategy), "a MetaSchedule SearchStrategy"),
    "cost_model": (lambda part: isinstance(part, ms.CostModel), "a MetaSchedule CostModel"),
}
