"""Carries IP packets between two TUN devices, with a delay, a bottleneck and random loss. Ends when stdin closes."""

import argparse
import os
import random
import select
import sys
import time
from collections import deque
from dataclasses import dataclass, field

READS_IN_A_ROW = 64  # a burst must not hold up the packets that are due


@dataclass
class Direction:
    """A drop-tail queue in front of a link of fixed rate. Times are in seconds."""

    source: int
    sink: int
    delay: float
    bytes_per_second: float
    longest_wait: float
    loss: float
    rng: random.Random
    busy_until: float = 0
    in_flight: deque[tuple[float, bytes]] = field(default_factory=deque)  # with their times of arrival

    def receive(self) -> None:
        for _ in range(READS_IN_A_ROW):
            try:
                packet = os.read(self.source, 65536)
            except BlockingIOError:
                return
            now = time.monotonic()
            if self.busy_until - now <= self.longest_wait and self.rng.random() >= self.loss:
                self.busy_until = max(self.busy_until, now) + len(packet) / self.bytes_per_second
                self.in_flight.append((self.busy_until + self.delay, packet))

    def deliver(self) -> None:
        now = time.monotonic()
        while self.in_flight and self.in_flight[0][0] <= now:
            os.write(self.sink, self.in_flight.popleft()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", type=int, nargs=2, help="inherited descriptors, which do not block")
    for flag in ("--rtt-ms", "--mbit", "--queue-ms", "--loss"):
        parser.add_argument(flag, type=float, required=True)
    args = parser.parse_args()
    directions = [
        Direction(
            source,
            sink,
            delay=args.rtt_ms / 2e3,
            bytes_per_second=args.mbit * 1e6 / 8,
            longest_wait=args.queue_ms / 1e3,
            loss=args.loss,
            rng=random.Random(seed),
        )
        for seed, (source, sink) in enumerate([args.devices, args.devices[::-1]])
    ]
    stdin = sys.stdin.fileno()
    while True:
        due = [direction.in_flight[0][0] for direction in directions if direction.in_flight]
        timeout = max(min(due) - time.monotonic(), 0) if due else None
        readable, _, _ = select.select([stdin, *args.devices], [], [], timeout)  # epoll would round up to 1 ms
        if stdin in readable:
            return
        for direction in directions:
            if direction.source in readable:
                direction.receive()
            direction.deliver()


if __name__ == "__main__":
    main()
