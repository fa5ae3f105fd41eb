"""The records in folders, as the command lists and merges them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule as ms

from ..errors import FormatError
from ..ir.loops import entry
from ..meta_schedule_rules.families import lowering_of
from ..runtime.folders import cache_folder
from ..tuner.records.folder import WORKLOADS, RecordFolder
from ..tuner.records.store import trial_of


def summaries(path: Path | None) -> list[dict[str, Any]]:
    times: dict[tuple[str, str, str], list[float | None]] = {}
    for folder in _folders(path):
        with folder.opened():
            functions = [(str(each[0]), _described(each)) for each in map(json.loads, folder.lines(WORKLOADS))]
            for position, rest in folder.records():
                target, time_us = trial_of(rest)
                name = " ".join(part for part in target if part != "None")
                times.setdefault((*functions[position], name), []).append(time_us)
    return [
        {
            "function": function,
            "hash": number,
            "target": target,
            "trials": len(each),
            "best_us": round(min(filter(None, each)), 2) if any(each) else None,
        }
        for (number, function, target), each in times.items()
    ]


def merged(into: Path, paths: Sequence[Path | None]) -> int:
    return sum(map(RecordFolder(into).merge, [folder for path in paths for folder in _folders(path)]))


def _folders(path: Path | None) -> list[RecordFolder]:
    """A cache has a folder for each function."""
    root = path or cache_folder()
    found = [each.parent for each in (root / WORKLOADS, *sorted(root.glob(f"records/*/{WORKLOADS}"))) if each.exists()]
    if path and not found:
        raise FormatError(f"{path} holds no records. Give a work_dir, or a cache folder.")
    return list(map(RecordFolder, found))


def _described(workload: Any) -> str:
    func = entry(ms.database.Workload.from_json(workload).mod)
    return lowering_of(func).in_words(func)
