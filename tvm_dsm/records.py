"""The tuning records of one function on one target, in a stock MetaSchedule JSON database."""

import json
from dataclasses import dataclass
from pathlib import Path

import tvm
import tvm_ffi
from filelock import FileLock
from tvm.s_tir import Trace
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from .errors import FormatError
from .folders import cache_folder
from .target import identity

FORMAT = 1
_FAILED = 1e10  # seconds; how MetaSchedule records a candidate that did not run


@dataclass(frozen=True, eq=False)
class Record:
    trace: Trace
    time_us: float | None
    """None for a candidate that failed."""


class Records:
    """Use it as a context: the database appends by position, so one process at a time has the folder."""

    def __init__(self, folder: Path | None, mod: tvm.IRModule, target: Target) -> None:
        # By default each function has a folder, as opening a database parses all of it.
        self.folder = folder or cache_folder() / "records" / f"{tvm_ffi.structural_hash(mod) % 2**64:016x}"
        self._mod, self._target = mod, target
        self._lock = FileLock(self.folder / "lock")

    def __enter__(self) -> "Records":
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except OSError as error:
            raise FormatError(
                f"Cannot keep records in {self.folder}: {error.strerror}. Give another work_dir."
            ) from None
        try:
            self._check_format()
            self.database = ms.database.JSONDatabase(work_dir=str(self.folder))
        except (OSError, RuntimeError, ValueError, TypeError, KeyError) as error:
            self._lock.release()
            if isinstance(error, FormatError):
                raise
            raise FormatError(
                f"Cannot read the records in {self.folder}: {str(error)[:200]}. Mend them, or give another work_dir."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def stored(self) -> list[Record]:
        """The fastest first."""
        found = []
        for record in self.database.get_all_tuning_records():
            ours = record.target is not None and identity(record.target) == identity(self._target)
            if ours and record.run_secs and tvm_ffi.structural_equal(record.workload.mod, self._mod):
                seconds = sum(map(float, record.run_secs)) / len(record.run_secs)
                found.append(Record(record.trace, 1e6 * seconds if seconds < _FAILED / 10 else None))
        return sorted(found, key=lambda record: record.time_us or float("inf"))

    def add(self, record: Record, arguments: list[ms.arg_info.ArgInfo]) -> None:
        seconds = _FAILED if record.time_us is None else record.time_us / 1e6
        workload = self.database.commit_workload(self._mod)
        self.database.commit_tuning_record(
            ms.database.TuningRecord(record.trace, workload, [seconds], self._target, arguments)
        )

    def _check_format(self) -> None:
        path = self.folder / "format.json"
        if not path.exists():
            path.write_text(json.dumps({"format": FORMAT}))
        elif (version := json.loads(path.read_text())["format"]) > FORMAT:
            raise FormatError(f"{self.folder} has format {version}, and this release reads {FORMAT}. Upgrade tvm_dsm.")
