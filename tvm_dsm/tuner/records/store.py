"""The tuning records of one function on one target, in the files of a stock MetaSchedule JSON database."""

import contextlib
import errno
import hashlib
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import Trace
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ...runtime.folders import cache_folder
from ...runtime.target import gpu_architecture, identity
from .folder import RECORDS, WORKLOADS, RecordFolder, UnwritableError

_log = logging.getLogger("tvm_dsm")
_FAILED = 1e10  # seconds; how MetaSchedule records a candidate that did not run


@dataclass(frozen=True, eq=False)
class Record:
    trace: Trace
    time_us: float | None
    """None for a candidate that failed."""
    is_borrowed: bool = False
    """It was timed on another model of GPU, so it is only a starting point."""


class Records:
    """A stock database replays every function's traces when it opens, and appends by position. This reads only
    its own, and holds the folder's lock only while it reads or appends, so that processes can share it."""

    def __init__(self, folder: Path | None, mod: tvm.IRModule, target: Target) -> None:
        self._hash = tvm_ffi.structural_hash(mod) % 2**64
        self.folder = (folder or cache_folder() / "records" / f"{self._hash:016x}").absolute()
        self._files, self._target = RecordFolder(self.folder), target
        self._mod, self._is_cache, self._has_unsaved = mod, folder is None, False
        self.forget()

    def forget(self) -> None:
        """Empties `in_memory`, which has what was read or added, for a strategy to consult. The files stay."""
        self.in_memory = ms.database.MemoryDatabase()
        self._workload = self.in_memory.commit_workload(self._mod)

    def stored(self) -> list[Record]:
        """The fastest first, with those of the architecture's other models."""
        with self._files.opened(), tempfile.TemporaryDirectory() as excerpt:
            workloads = self._files.lines(WORKLOADS)
            if not (ours := self._positions(workloads)):
                return []
            kept = [b"[0," + rest for position, rest in self._files.records() if position in ours]
            records = _database_of([workloads[ours[0]]], kept, excerpt).get_all_tuning_records()
        found = []
        for record in records:
            if read := self._read(record):
                found.append(read)
                if not read.is_borrowed:
                    self.in_memory.commit_tuning_record(self._stock(read, record.args_info))
        return found

    def history(self) -> list[float | None]:
        """The microseconds of each trial on this target in turn, or None for one that failed."""
        with self._files.opened():
            ours = self._positions(self._files.lines(WORKLOADS))
            trials = [trial_of(rest) for position, rest in self._files.records() if position in ours]
        return [time_us for target, time_us in trials if target == identity(self._target)]

    def stored_in(self, database: ms.Database) -> list[Record]:
        """Those that another database has of the function."""
        if not database.has_workload(self._mod):
            return []
        workload = database.commit_workload(self._mod)
        theirs = (each for each in database.get_all_tuning_records() if each.workload.same_as(workload))
        return list(filter(None, map(self._read, theirs)))

    def check_writable(self) -> None:
        """Before any trial. A `work_dir` must keep the records; the cache is done without."""
        with self._sparing_the_cache(), self._files.opened(to_write=True):
            pass

    def add(self, records: Sequence[Record], arguments: list[ms.arg_info.ArgInfo]) -> None:
        """When it returns, the death of this process can no longer lose them."""
        stock = [self._stock(record, arguments) for record in records]
        for record in stock:
            self.in_memory.commit_tuning_record(record)
        with self._sparing_the_cache(), self._files.opened(to_write=True), tempfile.TemporaryDirectory() as excerpt:
            writer = ms.database.JSONDatabase(work_dir=excerpt)
            writer.commit_workload(self._workload.mod)
            for record in stock:
                writer.commit_tuning_record(record)
            function, lines = (RecordFolder(Path(excerpt)).lines(name) for name in (WORKLOADS, RECORDS))
            if (len(function), len(lines)) != (1, len(records)):  # TVM does not report a write that fails
                raise OSError(errno.ENOSPC, f"No space left in {tempfile.gettempdir()}")
            workloads = self._files.lines(WORKLOADS)
            if not (ours := self._positions(workloads)):
                self._files.append(WORKLOADS, function)
            start = b"[%d," % min(ours, default=len(workloads))
            self._files.append(RECORDS, [start + line.partition(b",")[2] for line in lines])

    @contextlib.contextmanager
    def _sparing_the_cache(self) -> Iterator[None]:
        try:
            yield
        except UnwritableError as error:
            if not self._is_cache:
                raise
            if not self._has_unsaved:
                _log.warning("This tuning will not be remembered. %s", error)
            self._has_unsaved = True

    def database(self) -> ms.Database:
        """All of the folder. If that cannot be written, it is a copy in memory."""
        if self._has_unsaved:
            return self.in_memory
        try:
            with self._files.opened(to_write=True):
                for name in (WORKLOADS, RECORDS):
                    self._files.append(name, [])
                return ms.database.JSONDatabase(work_dir=str(self.folder))
        except UnwritableError:
            with self._files.opened(), tempfile.TemporaryDirectory() as copy:
                return merged([_database_of(self._files.lines(WORKLOADS), self._files.lines(RECORDS), copy)])

    def settled_at(self, search: str) -> int:
        """The largest budget within which this search has ended by itself."""
        try:
            return int(self._settled(search).read_text())
        except (OSError, ValueError):
            return 0

    def settle(self, search: str, max_trials: int) -> None:
        with contextlib.suppress(OSError):  # the next run then searches a little further
            self._settled(search).parent.mkdir(exist_ok=True)
            self._settled(search).write_text(str(max_trials))

    def _settled(self, search: str) -> Path:
        name = f"{self._hash} {identity(self._target)} {search}"
        return self.folder / "settled" / hashlib.sha256(name.encode()).hexdigest()[:32]

    def _read(self, record: ms.database.TuningRecord) -> Record | None:
        if not record.run_secs or record.target is None:
            return None
        architecture, is_borrowed = gpu_architecture(self._target), identity(record.target) != identity(self._target)
        if is_borrowed and not (architecture and architecture == gpu_architecture(record.target)):
            return None
        seconds = sum(map(float, record.run_secs)) / len(record.run_secs)
        return Record(record.trace, 1e6 * seconds if seconds < _FAILED / 10 else None, is_borrowed)

    def _stock(self, record: Record, arguments: Any) -> ms.database.TuningRecord:
        seconds = _FAILED if record.time_us is None else record.time_us / 1e6
        return ms.database.TuningRecord(record.trace, self._workload, [seconds], self._target, arguments)

    def _positions(self, workloads: list[bytes]) -> list[int]:
        """Each line starts with its function's hash."""
        return [
            position
            for position, fields in enumerate(map(json.loads, workloads))
            if int(fields[0]) % 2**64 == self._hash
            and tvm_ffi.structural_equal(ms.database.Workload.from_json(fields).mod, self._workload.mod)
        ]


def _database_of(workloads: list[bytes], records: list[bytes], folder: str) -> ms.Database:
    for name, lines in ((WORKLOADS, workloads), (RECORDS, records)):
        Path(folder, name).write_bytes(b"".join(line + b"\n" for line in lines))
    return ms.database.JSONDatabase(work_dir=folder)


def merged(databases: Iterable[ms.Database]) -> ms.Database:
    """A copy of their records, in memory."""
    copy = ms.database.MemoryDatabase()
    for record in (record for each in databases for record in each.get_all_tuning_records()):
        fields = (record.trace, copy.commit_workload(record.workload.mod), record.run_secs, record.target)
        copy.commit_tuning_record(ms.database.TuningRecord(*fields, record.args_info))
    return copy


def trial_of(rest: bytes) -> tuple[tuple[str, ...], float | None]:
    """The target and the microseconds in a record's line, with no replay of its trace."""
    _, seconds, target, *_ = json.loads(b"[" + rest)[0]
    mean = sum(seconds) / len(seconds) if seconds else _FAILED
    return identity(Target(target)) if target else (), 1e6 * mean if mean < _FAILED / 10 else None
