"""Peak tensor memory."""

import collections
import gc
import math
import os
from collections.abc import Iterable
from unittest import mock

from torch.profiler import ProfilerActivity, profile

from benchmarks.contest import Contender, Failure, Figure
from fgrad._factors import pages

METHOD = (
    "Memory is the highest running total of the torch profiler's allocation events during one call, its "
    "result included. The output of `dense()` counts in full, also where its pages are reused or untouched."
)


def peak(contender: Contender) -> Figure:
    """Bytes. The result of the measured call is checked."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    try:
        run = contender.prepare()
        gc.collect()
        with (
            mock.patch.object(pages, "LARGE", math.inf),  # the profiler sees only what torch allocates
            profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
        ):
            result = run()
        contender.check(result)
    except Exception as error:
        return Failure.of(error)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return float(_highest_total(event.nbytes() for event in events))


def _highest_total(changes: Iterable[int]) -> int:
    """The profiler also reports the end of some blocks from before the call, which must not count."""
    live: collections.Counter[int] = collections.Counter()
    total = highest = 0
    for change in changes:
        if change > 0 or live[-change]:
            live[abs(change)] += 1 if change > 0 else -1
            total += change
            highest = max(highest, total)
    return highest
