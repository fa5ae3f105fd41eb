"""Tasks from a tuner's records: norms, attention, quantised weights, and the layers of models.

Such a task is stored as its sizes, which are all that its space needs, and is named by its widths and its function.
"""

import dataclasses
import json

import tvm_ffi
from tvm.s_tir import meta_schedule as ms

from tvm_dsm.dense.chains import Outline, outline_of
from tvm_dsm.dense.sizes import Codes, GemmSize, RowSize
from tvm_dsm.meta_schedule_rules.chain_space import ChainSpace
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.tuner.jobs import Job
from tvm_dsm.tuner.records.folder import WORKLOADS, RecordFolder
from tvm_dsm.tuner.settings import Settings

TARGET = "cuda -arch=sm_90a"


def recorded_in(folder):
    """For each chain there: its name, its stored form, and the times of its choices on this machine's kind of GPU."""
    for path in sorted(folder.rglob(WORKLOADS)):
        settings = Settings(work_dir=path.parent)
        for line in RecordFolder(path.parent).lines(WORKLOADS):
            job = Job.of(ms.database.Workload.from_json(json.loads(line)).mod, parse_target(TARGET), settings)
            if job.family and isinstance(job.family.space, ChainSpace):
                sizes, shares = outline_of(job.family.space.graph)
                stored = [list(map(dataclasses.asdict, sizes)), shares]
                records, _ = job.sorted_out(job.store(settings).stored())
                times = [(job.choice_of(each), each.time_us) for each in records if each.time_us]
                narrow, wide = sorted((sizes[-1].cols, sizes[-1].depth))
                yield f"{narrow}x{wide}-{tvm_ffi.structural_hash(job.mod) % 2**32:08x}", stored, times


def outline(stored):
    def rebuilt(kind, fields):
        return fields and kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()})

    def size(fields):
        parts = {"transform": rebuilt(RowSize, fields["transform"]), "codes": rebuilt(Codes, fields["codes"])}
        return GemmSize(**fields | parts)

    return Outline(tuple(map(size, stored[0])), stored[1])


def kind_of(size):
    if size[-1].softmax:
        return "Attention"
    return "Quantised weights" if size[0].codes else "Other layers"
