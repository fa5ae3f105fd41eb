"""A folder of tuning records: the two files of a stock MetaSchedule JSON database, which processes can share."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from ...errors import FormatError

FORMAT = 1
WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
_RECORD_LINE = re.compile(rb"\s*\[\s*(\d+)\s*,(.*)")


class UnwritableError(FormatError):
    """The folder is read-only or full."""


class RecordFolder:
    """Read and append only inside `opened`, which holds the lock."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def records(self) -> list[tuple[int, bytes]]:
        """In the order of their trials: the position of each one's function, and the rest of its line."""
        matches = [_RECORD_LINE.fullmatch(line) for line in self.lines(RECORDS)]
        if None in matches:
            raise ValueError(f"line {matches.index(None) + 1} of {RECORDS} is not a record")
        return [(int(match[1]), match[2]) for match in matches if match]

    def merge(self, other: "RecordFolder") -> int:
        """Adds the other's records that it lacks, and says how many."""
        with other.opened():
            workloads, records = other.lines(WORKLOADS), other.records()
            functions = [workloads[position] for position, _ in records]
        with self.opened(to_write=True):
            ours = self.lines(WORKLOADS)
            self.append(WORKLOADS, new := [line for line in dict.fromkeys(functions) if line not in ours])
            known, positions = set(self.records()), {line: i for i, line in enumerate(ours + new)}
            moved = ((positions[function], rest) for function, (_, rest) in zip(functions, records, strict=True))
            added = [b"[%d,%s" % record for record in dict.fromkeys(moved) if record not in known]
            self.append(RECORDS, added)
        return len(added)

    @contextlib.contextmanager
    def opened(self, *, to_write: bool = False) -> Iterator[None]:
        """Reading writes nothing but the lock, and does without that in a folder that is read-only or full."""
        try:
            with contextlib.ExitStack() as held:
                if to_write or self.path.exists():
                    with contextlib.suppress(*() if to_write else (OSError,)):
                        held.enter_context(FileLock(self.path / "lock"))  # which makes the folder
                self._check_format(to_write)
                yield
        except FormatError:
            raise
        except OSError as error:
            kind = UnwritableError if to_write else FormatError
            raise kind(f"Cannot keep records in {self.path}: {error.strerror}. Give another work_dir.") from None
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            raise FormatError(
                f"Cannot read the records in {self.path}: {str(error)[:200]}. Mend them, or give another work_dir."
            ) from None

    def lines(self, name: str) -> list[bytes]:
        path = self.path / name
        *lines, last = path.read_bytes().split(b"\n") if path.exists() else [b""]
        return [line for line in lines + [last] * _is_whole(last) if line.strip()]

    def append(self, name: str, lines: list[bytes]) -> None:
        """First it drops a line that a crash or a full disk has cut short, which was never reported as stored."""
        with open(self.path / name, "a+b") as file:
            size, text = file.seek(0, os.SEEK_END), b"".join(line + b"\n" for line in lines)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                last = (self.path / name).read_bytes().rpartition(b"\n")[2]
                if _is_whole(last):
                    text = b"\n" + text
                else:
                    file.truncate(size - len(last))
            file.write(text)
            file.flush()
            os.fsync(file.fileno())

    def _check_format(self, to_write: bool) -> None:
        path = self.path / "format.json"
        if not path.exists() or not path.stat().st_size:
            if to_write:
                path.write_text(json.dumps({"format": FORMAT}))
        elif (version := json.loads(path.read_text())["format"]) > FORMAT:
            raise FormatError(f"{self.path} has format {version}, and this release reads {FORMAT}. Upgrade tvm_dsm.")


def _is_whole(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), list)
    except ValueError:
        return False
