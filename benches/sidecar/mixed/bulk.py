"""The bulk transfers of a mixed load, and their throughput."""

import asyncio
import time
from contextlib import closing

from ..job import BULK_PATH, Job
from ..scenarios import MixedLoad
from .client import Client

RETRY_SECONDS = 0.1
POST_TIMEOUT_SECONDS = 30


class Transfers:
    def __init__(self, job: Job, load: MixedLoad) -> None:
        self.job = job
        self.load = load
        self.downloaders = [Client(job) for _ in range(load.downloads)]
        self.posted = 0  # bytes in the POSTs that were answered
        self.failures = 0

    async def run(self) -> None:
        """Downloads and uploads until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for client in self.downloaders:
                tasks.create_task(self.repeat(client, answer_size=self.load.size, upload=0))
            for _ in range(self.load.uploads):
                tasks.create_task(self.repeat(Client(self.job), self.job.scenario.body, upload=self.load.size))

    async def repeat(self, client: Client, answer_size: int, upload: int) -> None:
        with closing(client):
            while True:
                if not await client.request(BULK_PATH, answer_size, upload=upload):
                    self.failures += 1
                    await asyncio.sleep(RETRY_SECONDS)

    async def post(self) -> None:
        size = self.load.size
        with closing(Client(self.job)) as client:
            if await client.request(BULK_PATH, self.job.scenario.body, upload=size, timeout=POST_TIMEOUT_SECONDS):
                self.posted += size
            else:
                self.failures += 1

    async def measure_mbit(self, seconds: float) -> float:
        """Over that time or, if the load has POSTs, from when it sends them until the last has ended."""
        before = await self.delivered()
        start = time.monotonic()
        if self.load.posts:
            await asyncio.gather(*(self.post() for _ in range(self.load.posts)))
        else:
            await asyncio.sleep(seconds)
        return (await self.delivered() - before) * 8 / 1e6 / (time.monotonic() - start)

    async def delivered(self) -> int:
        """Bytes are counted by their receiver, since the sender's count includes those in buffers."""
        downloaded = sum(client.received for client in self.downloaders)
        if not self.load.uploads:
            return downloaded + self.posted
        reader, writer = await asyncio.open_unix_connection(self.job.upload_counter)
        with closing(writer):
            return downloaded + int(await reader.read())
