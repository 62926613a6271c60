"""One round of a mixed load through one kind of proxy."""

import asyncio
import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic

from .. import probe
from ..application import application
from ..job import Job
from ..measure import Figures, callees, caller, started
from ..namespaces import inside
from ..processes import LOAD_CORE, cpu_seconds, megabytes, proxy_cores, running
from ..proxies import Proxy
from ..scenarios import MixedLoad, Network
from . import saturation, small
from .bulk import Transfers
from .network import emulated


def measure(job: Job, proxy: Proxy, seconds: int) -> Figures:
    """It measures for twice `seconds`, because throughput varies over many round trips."""
    scenario = job.scenario
    assert scenario.mixed
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sidecars = started_on_network(job, proxy, scenario.network) if scenario.network else started(job, proxy)
    with sidecars as pids, on_load_core():
        probe.check_answers(job)
        if scenario.mixed.saturate:
            saturation.fill_pools(job)
        return asyncio.run(offer(job, scenario.mixed, pids, 2 * seconds))


@contextmanager
def started_on_network(job: Job, proxy: Proxy, network: Network) -> Iterator[list[int]]:
    """Meanwhile this thread is in the caller's namespace."""
    cores = proxy_cores(job.scenario.workers)
    with emulated(network) as (caller_side, callee_side), ExitStack() as stack:
        with inside(callee_side):
            stack.enter_context(running([application(job)], LOAD_CORE, job.folder / "app.log"))
            pids = stack.enter_context(running(callees(job, proxy), cores, job.folder / "callees.log"))
        with inside(caller_side), running(caller(job, proxy), cores, job.log) as caller_pids:
            yield caller_pids + pids


@contextmanager
def on_load_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {int(LOAD_CORE)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


async def offer(job: Job, load: MixedLoad, pids: list[int], seconds: int) -> Figures:
    transfers = Transfers(job, load)
    bulk = asyncio.create_task(transfers.run())
    if load.saturate:
        requests = asyncio.create_task(asyncio.to_thread(saturation.saturate, job, load, seconds))
    elif load.rate:
        requests = asyncio.create_task(small.at_fixed_rate(job, load, seconds))
    else:
        requests = asyncio.create_task(small.with_pauses(job, load, seconds))

    await asyncio.sleep(load.warm_up_seconds)
    cpu_before = cpu_seconds(pids)
    start = monotonic()
    mbit = await transfers.measure_mbit(seconds)
    cpu_share = (cpu_seconds(pids) - cpu_before) / (monotonic() - start)
    answers = await requests  # the last of them, too, run beside bulk
    bulk.cancel()
    with suppress(asyncio.CancelledError):
        await bulk

    figures = {"bulk_mbit": mbit} if load.transfers else {}
    if load.deadline_ms or load.saturate:
        figures["answers_per_s"] = answers.answers_per_s
    return figures | {
        "p50_ms": answers.p50_ms,
        "p99_ms": answers.p99_ms,
        "failures": answers.failures + transfers.failures,
        "cpu_percent": cpu_share * 100,
        "peak_mb": max(megabytes(pid, peak=True) for pid in pids),
    }
