"""The pass that builds a module's layers and sparse products from records."""

import os
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..runtime.target import parse_target
from ..tuner.settings import Settings
from .callees import find_callees, with_kernels


def ApplyDatabase(
    target: str | dict[str, Any] | Target, database: ms.Database | str | os.PathLike[str] | None = None, **options: Any
) -> tvm.transform.Pass:
    """Apply it after FuseChains. `database` may be a `work_dir`, or None for the user's cache.

    A function with no record gets the cost model's pick. The options are those of `tune` that shape a space.
    """
    is_folder = not isinstance(database, ms.Database)
    parsed = parse_target(target)
    settings = Settings.of(options | {"max_trials": 0} | ({"work_dir": database} if is_folder else {}))

    def apply(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        mod, callees = find_callees(mod, parsed, settings)
        results = [
            [job.tune(settings) if is_folder else job.recall(database, settings) for job in callee.unit.jobs]
            for callee in callees
        ]
        return with_kernels(mod, callees, results)

    return tvm.transform.module_pass(apply, opt_level=0, name="tvm_dsm.ApplyDatabase")
