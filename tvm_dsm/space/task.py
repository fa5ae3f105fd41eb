"""What the strategy and the cost model know of a MetaSchedule task whose design spaces come from a `Space`."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from tvm.s_tir import meta_schedule as ms

from .choice import Choice, Space


@dataclass(frozen=True, eq=False)
class Task:
    space: Space
    past: dict[Choice, float | None] | None = None
    """The trials that count as done, with None for a failure. Without it, those of the task's database do."""
    hints: Sequence[Choice] = ()
    """Choices to measure first, such as the best of outdated records."""
    floor_us: float | None = None
    """A time that no plan beats."""


# MetaSchedule hands its parts only bare handles of each other, so they meet here.
_tasks: weakref.WeakValueDictionary[int, Task] = weakref.WeakValueDictionary()


def announce(context: int, task: Task) -> None:
    """`context` is a TuneContext's handle. The entry lasts for as long as the caller keeps `task`."""
    _tasks[context] = task


def task_of(context: ms.TuneContext | int) -> Task | None:
    return _tasks.get(context if isinstance(context, int) else context.__chandle__())
