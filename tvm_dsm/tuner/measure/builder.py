"""The MetaSchedule Builder."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ...codegen.host import Program
from ...ir.loops import entry
from ...runtime.target import usable_cores
from .artifacts import artifact_name, build_artifact
from .workers import Failure, Workers, awaited

_TIMEOUT = 120

Lower = Callable[[tvm.tirx.PrimFunc, Target], Program]


@derived_object
class ParallelBuilder(ms.builder.PyBuilder):
    """Lowers and compiles in long-lived processes. An artifact is a folder under `folder`.

    Functions with the same `identity` must lower to the same program.
    """

    def __init__(
        self, folder: Path, processes: int, for_gpu: bool, lower: Lower, identity: Callable[[tvm.tirx.PrimFunc], str]
    ) -> None:
        super().__init__()
        self.workers = Workers(processes, int, compiles=for_gpu)
        self._folder, self._lower, self._identity = folder, lower, identity

    def build(self, build_inputs: Sequence[ms.builder.BuilderInput]) -> list[ms.builder.BuilderResult]:
        with ThreadPoolExecutor(usable_cores()) as threads:
            paths = list(threads.map(self._path, build_inputs))
        jobs = {
            path: self.workers.submit(_build, self._lower, each.mod, str(each.target), path, timeout=_TIMEOUT)
            for each, path in zip(build_inputs, paths, strict=True)
            if not path.is_dir()
        }
        results = [awaited(jobs[path]) if path in jobs else None for path in paths]
        # A file in the folder, since MetaSchedule's own callback removes an artifact's parent.
        return [
            ms.builder.BuilderResult(None, result.reason)
            if isinstance(result, Failure)
            else ms.builder.BuilderResult(str(path / "signature.json"), None)
            for result, path in zip(results, paths, strict=True)
        ]

    def _path(self, candidate: ms.builder.BuilderInput) -> Path:
        return self._folder / artifact_name(self._identity(entry(candidate.mod)), candidate.target)


def _build(lower: Lower, mod: tvm.IRModule, target: str, path: Path) -> None:
    parsed = Target(target)
    build_artifact(lambda: lower(entry(mod), parsed), parsed, path)
