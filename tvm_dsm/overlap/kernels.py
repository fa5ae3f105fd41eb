"""The small kernels of a call. Each is described by a frozen value, which also names it in the cache."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import tvm
from tvm import tirx
from tvm.script import tirx as T
from tvm.target import Target

from ..codegen.cta import Cta
from ..codegen.emit import Code, new_buffer, sequence, tiles_of, u32
from ..codegen.host import VECTOR_PIPELINE, Program
from ..ir.expressions import cast
from ..ir.loops import Buffer, Expr
from ..runtime.binary import unstash
from ..runtime.device import Device, planning_for
from ..runtime.signature import Signature
from ..runtime.target import HOPPER, gpu_architecture, gpu_of, usable_cores
from ..tuner.measure.artifacts import artifact_name, build_artifact, cached_artifact
from ..tuner.measure.workers import Workers
from .layout import Field, WorkspaceLayout
from .link import Link, Team
from .primitives import rank_notify, rank_wait

_BUILD_TIMEOUT = 120
_building = threading.Lock()
_loaded: dict[str, Any] = {}


class KernelSpec(Protocol):
    def lower(self) -> Program: ...


def built(kernel: KernelSpec, target: Target) -> Any:
    with _building:
        if (name := artifact_name(repr(kernel), target)) not in _loaded:
            with tempfile.TemporaryDirectory(prefix="tvm_dsm") as spare:
                path = cached_artifact(name) or build_artifact(kernel.lower, target, name, Path(spare))
                _loaded[name] = unstash(path).module["main"]
        return _loaded[name]


def build_ahead(kernels: Sequence[KernelSpec], target: Target) -> None:
    """Side by side, into the cache. What fails there is built again by `built`, which raises the reason."""
    named = {artifact_name(repr(kernel), target): kernel for kernel in kernels}
    missing = [kernel for name, kernel in named.items() if name not in _loaded and not cached_artifact(name)]
    if len(missing) < 3 or usable_cores() < 4:
        return
    workers = Workers(min(usable_cores(), len(missing)), int, compiles=bool(gpu_architecture(target)))
    with closing(workers):
        for job in [
            workers.submit(_build, kernel, str(target), gpu_of(target), timeout=_BUILD_TIMEOUT) for kernel in missing
        ]:
            job.result()


def _build(kernel: KernelSpec, target: str, gpu: Device) -> None:
    with planning_for(gpu), tempfile.TemporaryDirectory(prefix="tvm_dsm") as spare:
        build_artifact(kernel.lower, parsed := Target(target), artifact_name(repr(kernel), parsed), Path(spare))


class KernelBuilder:
    """A function that takes the table and then `params`. On a CPU each of its launches is one CTA of one thread."""

    def __init__(
        self,
        layout: WorkspaceLayout,
        params: Sequence[Any] = (),
        ctas: int = 1,
        threads: int = 32,
        paired: bool = False,
    ) -> None:
        self._params = [new_buffer("table", [int(Field.PEERS) + layout.ranks], "int64", data_alignment=8), *params]
        self._layout, self._launches = layout, list[tirx.Stmt]()
        self._start(ctas, threads, paired)

    def next_launch(self, ctas: int, threads: int) -> None:
        """What follows runs once all that came before has ended."""
        self._end()
        self._start(ctas, threads, False)

    def _start(self, ctas: int, threads: int, paired: bool) -> None:
        self.ctas, self.threads = (ctas, threads) if self._layout.on_gpu else (1, 1)
        self.code: Code = Code()
        self.cta: Expr = 0
        team = Team()
        if self._layout.on_gpu:
            pair = 2 - ctas % 2 if paired else 1
            self.code = cta = Cta({"pair": ctas // pair}, {"half": pair}, threads)
            self.cta = cta.in_grid["pair"] * pair + cta.rank
            team = Team(cta.thread, threads, lambda code: code.do(T.cuda.cta_sync()))
        self.link = Link(self._layout, self._params[0], team, self.code)

    def _end(self) -> None:
        self._launches.append(self.code.finish(1) if isinstance(self.code, Cta) else self.code.body())

    @property
    def all_ctas(self) -> Link:
        """For a copy that every thread of the launch has a part in."""
        return self.link.by(Team(self.cta * self.threads + self.link.team.index, self.ctas * self.threads))

    @contextmanager
    def each(self, name: str, count: Expr, team: Team | None = None) -> Iterator[Expr]:
        """The members of a team, by default all threads, deal out so many items."""
        team = team or self.all_ctas.team
        with self.code.loop_of(tirx.ForKind.SERIAL, name, tiles_of(count, team.size)) as step:
            item = step * team.size + team.index
            with self.code.when(item < count):
                yield item

    def meet_near_ranks(self, slot: int) -> None:
        for primitive in (rank_notify, rank_wait):
            with self.each("rank", self.link.layout.ranks) as rank, self.code.when(self.link.is_near(rank)):
                primitive(self.link.by(Team()), rank, slot)

    def program(self, name: str) -> Program:
        self._end()
        signature = Signature((), (), HOPPER if self._layout.on_gpu else None, 16)
        return Program(tirx.PrimFunc(self._params, sequence(self._launches)), VECTOR_PIPELINE, signature, name)


def flat(name: str, elements: Any, dtype: str) -> Buffer:
    return new_buffer(name, [elements], dtype, data_alignment=16)


@dataclass(frozen=True)
class Begin:
    """Counts the call, and waits until this host's ranks have begun it. Each has then done with the call before."""

    layout: WorkspaceLayout

    def lower(self) -> Program:
        launch = KernelBuilder(self.layout)
        link = launch.link
        with link.writing() as (code, do):
            with launch.each("first", 1):
                do.add_one(link.address(0))
            link.team.sync(code)
        launch.meet_near_ranks(0)
        return launch.program("begin call")


@dataclass(frozen=True)
class Finish:
    """After a timeout, fills the output with NaN."""

    layout: WorkspaceLayout
    dtype: str

    def lower(self) -> Program:
        size = tvm.ir.Var("size", "int32")
        launch = KernelBuilder(self.layout, [out := flat("out", size, self.dtype)], 2, 256)
        with launch.link.within_gpu().writing() as (code, do), code.when(tirx.NE(launch.link.failures(do), u32(0))):
            with launch.each("element", size) as i:
                code.store(out, i, cast(self.dtype, tirx.reinterpret("float32", u32(0x7FC00000))))
        return launch.program("finish call")
