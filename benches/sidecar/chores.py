"""What happens to the caller's sidecar beside the load: scrapes, and changes of configuration."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from .job import Job, RunFailed
from .processes import LOAD_CORE
from .proxies import Proxy
from .proxies.base import admin_page


@contextmanager
def chores(job: Job, proxy: Proxy, pid: int) -> Iterator[None]:
    if job.scenario.scrape:
        with repeating(1, lambda _: scrape(job, proxy.metrics_path)):
            yield
    elif job.scenario.swaps:
        with repeating(job.scenario.swaps, lambda turn: proxy.set_canary(job, pid, 11 - turn % 3)):
            yield
    else:
        yield


def scrape(job: Job, path: str) -> None:
    last_target = list(job.subsets())[-1]
    if f'"{last_target}"'.encode() not in admin_page(path):
        raise RunFailed(f"{path} has no series for {last_target}")


@contextmanager
def repeating(per_second: int, chore: Callable[[int], None]) -> Iterator[None]:
    """Keeps a schedule on the load's core. Turns fall in the middle of their periods, and so inside the load."""
    stop, start = threading.Event(), time.monotonic()

    def repeat() -> None:
        os.sched_setaffinity(0, {int(LOAD_CORE)})
        for turn in itertools.count():
            if stop.wait(start + (turn + 0.5) / per_second - time.monotonic()):
                return
            chore(turn)

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        outcome.result()
