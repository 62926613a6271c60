"""The small GETs of a mixed load: from callers that pause, or at a fixed rate."""

import asyncio
import random
import time
from contextlib import closing
from dataclasses import dataclass, field

from ..job import PATH, Job
from ..scenarios import MixedLoad
from .client import Client

TIMEOUT_SECONDS = 30
MEAN_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Summary:
    answers_per_s: float
    p50_ms: float
    p99_ms: float
    failures: int


@dataclass
class Answers:
    latencies: list[float] = field(default_factory=list)  # in seconds, of the good answers after the warm-up
    failures: int = 0

    def percentile_ms(self, percent: int) -> float:
        """The timeout, if nothing was answered."""
        ordered = sorted(self.latencies) or [TIMEOUT_SECONDS]
        return ordered[len(ordered) * percent // 100] * 1e3

    def summary(self, seconds: int) -> Summary:
        return Summary(len(self.latencies) / seconds, self.percentile_ms(50), self.percentile_ms(99), self.failures)


async def with_pauses(job: Job, load: MixedLoad, seconds: int) -> Summary:
    """Each connection sends a request, waits for its answer and pauses. Failures count in the warm-up too."""
    answers = Answers()
    warm = time.monotonic() + load.warm_up_seconds

    async def caller(rng: random.Random) -> None:
        with closing(Client(job)) as client:
            while time.monotonic() < warm + seconds:
                start = time.monotonic()
                if not await client.request(PATH, job.scenario.body, timeout=TIMEOUT_SECONDS):
                    answers.failures += 1
                elif (end := time.monotonic()) > warm:
                    answers.latencies.append(end - start)
                await asyncio.sleep(rng.uniform(0, 2 * MEAN_PAUSE_SECONDS))

    await asyncio.gather(*(caller(random.Random(seed)) for seed in range(job.scenario.connections)))
    return answers.summary(seconds)


async def at_fixed_rate(job: Job, load: MixedLoad, seconds: int) -> Summary:
    """Each request has a new connection, which closes at its deadline if it has one.

    Every proxy meets the same deadlines. Arrivals go on until the last counted request's deadline, so that it too
    meets an overloaded application.
    """
    answers = Answers()
    rng = random.Random(0)
    longest = load.deadline_ms / 1e3
    counted = range(load.warm_up_seconds * load.rate, (load.warm_up_seconds + seconds) * load.rate)

    async def caller(number: int, deadline: float) -> None:
        with closing(Client(job)) as client:
            start = time.monotonic()
            answered = await client.request(PATH, job.scenario.body, timeout=deadline)
        if number in counted:
            if answered:
                answers.latencies.append(time.monotonic() - start)
            else:
                answers.failures += 1

    first = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for number in range(counted.stop + int(longest * load.rate)):
            await asyncio.sleep(first + number / load.rate - time.monotonic())
            deadline = rng.uniform(longest / 10, longest) if longest else TIMEOUT_SECONDS
            tasks.create_task(caller(number, deadline))
    return answers.summary(seconds)
