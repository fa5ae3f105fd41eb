"""The sections of the page, from the results of `tune`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import FormatError
from ..ir.loops import entry
from ..runtime.target import identity
from . import figures
from .figures import text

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
td.part { white-space: normal; padding-bottom: .4em }
.tile { fill: #f4f6f9; stroke: #c3cad4 } .mine { fill: #1f6fb5; stroke: #fff }
polyline { fill: none; stroke: #1f6fb5; stroke-width: 2 }
</style>
"""


def write_report(
    parts: Sequence[figures.Share], tasks: Mapping[str, Any], lowering_of: Callable[[Any], Any], path: Path
) -> None:
    """The whole's parts come first. Each task's own family gives the sections about its plan."""
    sections = [text("h1", "The parts"), figures.shares(parts)] if parts[1:] else []
    sections += [part for name, task in tasks.items() for part in _task(name, task, lowering_of)]
    try:
        path.write_text(_HEAD + "\n".join(sections or [text("p", "Nothing was tuned.")]) + "\n</html>\n", "utf-8")
    except OSError as error:
        raise FormatError(f"Cannot write {path}: {error.strerror}.") from None


def _task(name: str, result: Any, lowering_of: Callable[[Any], Any]) -> Iterator[str]:
    func = entry(result.schedule.mod)
    yield text("h1", name or f"A plan for {' '.join(identity(result.target)[:2])}")
    yield text("p", lowering_of(func).in_words(func))
    if result.fallback_reason:
        yield text("p", f"It has a stock schedule, because {result.fallback_reason}.")
    elif result.plan:
        yield from lowering_of(func).sections(result.schedule.mod, result.plan, result._traffic)
    if result.time_us is not None:
        yield from _times(result)


def _times(result: Any) -> Iterator[str]:
    yield text("h2", "Time")
    times = {"measured" if result.measured else "predicted": result.time_us}
    if result.floor_us:
        times["floor"] = result.floor_us
        yield text("p", f"It takes {result.time_us / result.floor_us:.2f} times what memory and arithmetic need.")
    yield figures.bars({"": list(times.values())}, list(times), "us")
    if any(history := result._store.history()):
        yield text("h2", "Trials")
        yield text("p", "The microseconds of each stored trial, and the best so far.")
        yield figures.convergence(history)
