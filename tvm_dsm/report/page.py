"""The sections of the page, from the results of `tune`."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from html import escape
from pathlib import Path
from typing import Any

from ..dense.chains import chain_size
from ..dense.footprint import footprints
from ..dense.plan import FusedPlan, GlobalPlan
from ..dense.recognition import read_stages
from ..dense.traffic import unfused_traffic
from ..errors import FormatError
from ..ir.loops import entry, params_in_words
from ..runtime.target import identity
from ..sparse.logical import is_sparse_function, workload_of
from . import figures

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>tvm_dsm: the plan and its reasons</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 46em; margin: 2em auto; padding: 0 1em; color: #1c2430;
       background: #fff; overflow-wrap: anywhere }
h1 { font-size: 1.4em } h2 { font-size: 1.1em; margin: 1.6em 0 .3em }
th { text-align: left } th, td { padding: 0 1em 0 0; white-space: nowrap } svg { max-width: 100% }
.bar { display: inline-block; height: .8em } text { font-size: 12px }
.series0 { background: #1f6fb5; fill: #1f6fb5 } .series1 { background: #a0a8b3; fill: #a0a8b3 }
.tile { fill: #f4f6f9; stroke: #c3cad4 } .mine { fill: #1f6fb5; stroke: #fff }
polyline { fill: none; stroke: #1f6fb5; stroke-width: 2 }
</style>
"""
_LEVELS = ("DRAM", "L2", "DSM", "Shared memory")


def write_report(tasks: Mapping[str, Any], path: Path) -> None:
    sections = [part for name, task in tasks.items() for part in _task(name, task)]
    try:
        path.write_text(_HEAD + "\n".join(sections or [_text("p", "Nothing was tuned.")]) + "\n</html>\n", "utf-8")
    except OSError as error:
        raise FormatError(f"Cannot write {path}: {error.strerror}.") from None


def _text(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def _task(name: str, result: Any) -> Iterator[str]:
    func = entry(result.schedule.mod)
    yield _text("h1", name or f"A plan for {' '.join(identity(result.target)[:2])}")
    yield _text("p", params_in_words(func))
    if result.fallback_reason:
        yield _text("p", f"It has one of TVM's stock schedules, because {result.fallback_reason}.")
    elif is_sparse_function(func):
        yield from _sparse(result)
    elif isinstance(result.plan, GlobalPlan | FusedPlan):
        yield from _chain(result)
    elif result.plan:
        yield _text("p", f"The plan is {result.plan}. It moves {result._traffic}.")
    if result.time_us is not None:
        yield from _times(result)


def _chain(result: Any) -> Iterator[str]:
    size, plan = chain_size(read_stages(entry(result.schedule.mod))), result.plan
    yield _text("h2", "Tiles and clusters")
    yield _text("p", f"The plan is {plan}.")
    for kernel, footprint, stage in zip(plan.kernels, footprints(size, plan), size[-len(plan.kernels) :], strict=True):
        cols = kernel.cols * (kernel.col_steps if isinstance(kernel, FusedPlan) else kernel.turns)
        yield _text(
            "p",
            f"An output of {stage.rows} x {stage.cols} in tiles of {kernel.rows} x {cols}. The marked ones are those "
            f"of one cluster of {kernel.cluster}. There are {footprint.ctas} CTAs, with "
            f"{footprint.shared_bytes >> 10} KB of shared memory each.",
        )
        yield figures.tiling(stage.rows, stage.cols, (kernel.rows, cols), (kernel.cluster_rows, kernel.cluster_cols))
    yield _text("h2", "Bytes at each level")
    yield _text("p", "Counted, not measured. The unfused program has a kernel for each operator, in 128 x 128 tiles.")
    pairs = zip(astuple(result._traffic), astuple(unfused_traffic(size)), strict=True)
    megabytes = {level: [each / 1e6 for each in pair] for level, pair in zip(_LEVELS, pairs, strict=True)}
    yield figures.bars(megabytes, ("this plan", "unfused"), "MB")


def _sparse(result: Any) -> Iterator[str]:
    workload = workload_of(result.schedule.mod)
    pattern = workload.pattern
    yield _text("h2", "The pattern and its format")
    yield _text("p", f"{workload.product.text}, with {pattern.nnz:,} entries in {' x '.join(map(str, pattern.shape))}.")
    yield figures.pattern(pattern.shape, pattern.coords)
    yield _text("p", f"The plan is {result.plan}. It reads {result._traffic}.")


def _times(result: Any) -> Iterator[str]:
    yield _text("h2", "Time")
    times = {"measured" if result.measured else "predicted": result.time_us}
    if result.floor_us:
        times["floor"] = result.floor_us
        yield _text("p", f"It takes {result.time_us / result.floor_us:.2f} times what memory and arithmetic need.")
    yield figures.bars({"": list(times.values())}, list(times), "us")
    if any(history := result._store.history()):
        yield _text("h2", "Trials")
        yield _text("p", "The microseconds of each stored trial, and the best so far.")
        yield figures.convergence(history)
