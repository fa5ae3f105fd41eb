"""The MetaSchedule Builder."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ...codegen.host import Program
from ...ir import row_states, transforms
from ...ir.loops import entry
from ...runtime.device import Device, planning_for
from ...runtime.target import gpu_architecture, gpu_of, usable_cores, with_plain_host
from .artifacts import artifact_name, build_artifact, cached_artifact
from .workers import Failure, Workers, awaited

_TIMEOUT = 120

Lower = Callable[[tvm.tirx.PrimFunc, Target], Program]


@derived_object
class ParallelBuilder(ms.builder.PyBuilder):
    """Lowers and compiles in long-lived processes. An artifact is a folder in the cache, or else under `spare`.

    Functions with the same `identity` must lower to the same program.
    """

    def __init__(
        self, spare: Path, processes: int, target: Target, lower: Lower, identity: Callable[[tvm.tirx.PrimFunc], str]
    ) -> None:
        super().__init__()
        parts = row_states.ROW_STATES, transforms.TRANSFORMS
        self.workers = Workers(processes, int, compiles=bool(gpu_architecture(target)))
        # The cache knows when our source changes, but not when a user's does.
        ours = all(getattr(each, "__module__", "").startswith("tvm_dsm.") for kind in parts for each in kind)
        self._salt = "" if ours else uuid.uuid4().hex
        self._spare, self._gpu, self._lower, self._identity = spare, gpu_of(target), lower, identity

    def build(self, build_inputs: Sequence[ms.builder.BuilderInput]) -> list[ms.builder.BuilderResult]:
        with ThreadPoolExecutor(usable_cores()) as threads:
            names = list(threads.map(self._name, build_inputs))
        cached = {name: cached_artifact(name) for name in names}
        jobs = {
            name: self.workers.submit(
                _build, self._lower, each.mod, str(each.target), self._gpu, name, self._spare, timeout=_TIMEOUT
            )
            for name, each in dict(zip(names, build_inputs, strict=True)).items()
            if not cached[name]
        }
        # A file in the folder, since MetaSchedule's own callback removes an artifact's parent.
        return [
            ms.builder.BuilderResult(None, result.reason)
            if isinstance(result := cached[name] or awaited(jobs[name]), Failure)
            else ms.builder.BuilderResult(str(result / "signature.json"), None)
            for name in names
        ]

    def _name(self, candidate: ms.builder.BuilderInput) -> str:
        return artifact_name(self._salt + self._identity(entry(candidate.mod)), candidate.target)


def _build(lower: Lower, mod: tvm.IRModule, target: str, gpu: Device, name: str, spare: Path) -> Path:
    parsed = Target(target)
    with planning_for(gpu):
        return build_artifact(lambda: lower(entry(mod), parsed), with_plain_host(parsed), name, spare)
