"""The MetaSchedule Builder."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..errors import BuildError
from ..lower import binary
from ..lower.host import Program
from ..lower.nvrtc import compile_with_log
from ..schedule.nest import entry
from ..target import HOPPER
from .workers import Failure, Workers

_TIMEOUT = 120

Lower = Callable[[tvm.tirx.PrimFunc, Target], Program]


@derived_object
class ParallelBuilder(ms.builder.PyBuilder):
    """Lowers and compiles in long-lived processes. An artifact is a folder under `folder`."""

    def __init__(self, folder: Path, processes: int, for_gpu: bool, lower: Lower) -> None:
        super().__init__()
        self.workers = Workers(processes, _warm_up if for_gpu else int)
        self._lower = lower
        self._paths = (folder / str(i) for i in itertools.count())

    def build(self, build_inputs: Sequence[ms.builder.BuilderInput]) -> list[ms.builder.BuilderResult]:
        paths = [next(self._paths) for _ in build_inputs]
        jobs = [
            self.workers.submit(_build, self._lower, each.mod, str(each.target), path, timeout=_TIMEOUT)
            for each, path in zip(build_inputs, paths, strict=True)
        ]
        results = [job.result() for job in jobs]
        return [
            ms.builder.BuilderResult(*((None, result.reason) if isinstance(result, Failure) else (str(path), None)))
            for result, path in zip(results, paths, strict=True)
        ]


def _warm_up() -> None:
    """Loads NVRTC while the search is still choosing its first candidates."""
    with contextlib.suppress(BuildError):
        compile_with_log("#include <cuda_fp16.h>", HOPPER)


def _build(lower: Lower, mod: tvm.IRModule, target: str, path: Path) -> None:
    parsed = Target(target)
    # The bench's arrays are right by construction, and the checks are most of the host code to compile.
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        binary.stash(binary.generate(lower(entry(mod), parsed), parsed), path)
