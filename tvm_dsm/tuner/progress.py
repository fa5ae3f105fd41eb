"""The bars that show a tuning's trials, in a terminal and in a notebook that has widgets."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_shown: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def progress() -> Iterator[Progress]:
    """Within another, it is that one."""
    if outer := _shown.get():
        yield outer
        return
    console = Console(stderr=True, force_jupyter=None if importlib.util.find_spec("ipywidgets") else False)
    columns = TextColumn("Tuning"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    is_seen = console.is_interactive or console.is_jupyter
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not is_seen) as bars:
        token = _shown.set(bars)
        try:
            yield bars
        finally:
            _shown.reset(token)
