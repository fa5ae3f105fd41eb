"""Tunes several functions for a GPU at once, so that one's builds overlap another's search and trials."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from threadpoolctl import threadpool_limits

from ..errors import TuningError
from ..runtime import driver
from ..runtime.target import usable_cores
from .measure.workers import called_off
from .progress import progress
from .result import Result
from .settings import Settings

Tuning = Callable[[], Result]
_CORES_EACH, _MOST = 3, 6  # more would only queue for Python's lock, which the searches hold


def side_by_side(tunings: Sequence[Tuning], settings: Settings) -> Sequence[Tuning]:
    """For each, a function that gives its result or raises its error.

    Tunings that would share the user's own parts, servers or seconds are left to run when they are called.
    """
    shared = settings.strategy, settings.cost_model, settings.rules, settings.rpc, settings.time_budget
    width = min(len(tunings), usable_cores() // _CORES_EACH, _MOST)
    if width < 2 or not settings.max_trials or called_off.get() or any(each is not None for each in shared):
        return tunings
    stop, take_gpu = threading.Event(), driver.current_for_threads()

    def run(tune: Tuning) -> Result:
        called_off.set(stop)
        take_gpu()
        return tune()

    with progress(), threadpool_limits(1, "blas"), ThreadPoolExecutor(width) as threads:
        try:
            futures = [threads.submit(contextvars.copy_context().run, run, each) for each in tunings]
            while wait(futures, 0.1).not_done:  # so that Ctrl-C is seen
                pass
        except BaseException:
            stop.set()
            threads.shutdown(cancel_futures=True)
            raise
    # One in which no candidate worked gets another chance alone, as the others may have had the GPU's memory.
    pairs = zip(tunings, futures, strict=True)
    return [tune if isinstance(future.exception(), TuningError) else future.result for tune, future in pairs]
