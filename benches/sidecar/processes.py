"""Starts and stops processes, and reads what they have used."""

import errno
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .job import Command, RunFailed

CORES = [str(core) for core in sorted(os.sched_getaffinity(0))]
LOAD_CORE = CORES[0]

# A shell starts background jobs with SIGINT ignored, and the servers must not inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass(frozen=True)
class Server:
    command: Command
    port: int
    host: str = "127.0.0.1"


def proxy_cores(workers: int) -> str:
    """A core for each worker. The load's own is the last resort."""
    return ",".join([*CORES[1:], LOAD_CORE][:workers])


@contextmanager
def running(servers: list[Server], cores: str, log: Path, *, wait: bool = True) -> Iterator[list[int]]:
    """Yields the servers' process ids, once they listen."""
    for server in servers:
        require_free(server.port)
    log.write_bytes(b"")
    processes: list[subprocess.Popen[bytes]] = []
    try:
        with log.open("ab") as sink:
            for server in servers:
                command = ["taskset", "-c", cores, *server.command]
                processes.append(subprocess.Popen(command, stdout=sink, stderr=sink, process_group=0))
        for server, process in zip(servers, processes):
            if wait:
                wait_for(server, process, log)
        yield [process.pid for process in processes]
    finally:
        for process in processes:
            process.send_signal(signal.SIGINT)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)  # an instrumented build writes its counts as it exits
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def require_free(port: int) -> None:
    """Keeps the load off a stranger's server. The workers of a proxy that was just killed may need a moment."""
    for _ in range(100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise RunFailed(f"port {port} is taken: set BASE_PORT")


def wait_for(server: Server, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline and process.poll() is None:
        # A listener for captured traffic resets whoever dials it directly.
        with suppress(OSError), socket.socket() as knock:
            knock.settimeout(1)
            if knock.connect_ex((server.host, server.port)) in (0, errno.ECONNRESET):
                return
        time.sleep(0.02)
    raise RunFailed(f"nothing listens on {server.port}:\n{log.read_text()[-2000:]}")


def family(pid: int) -> list[Path]:
    """A process and its workers, in /proc."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [Path(f"/proc/{member}") for member in (pid, *children)]


def cpu_seconds(pids: list[int]) -> float:
    """In user space and in the kernel."""
    tasks = (task for pid in pids for process in family(pid) for task in (process / "task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def megabytes(pid: int, *, peak: bool = False) -> float:
    """Resident memory."""
    pattern = r"VmHWM:\s+(\d+)" if peak else r"VmRSS:\s+(\d+)"
    return sum(int(field(pattern, (process / "status").read_text())) for process in family(pid)) / 1024


def field(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    if not found:
        raise RunFailed(f"no {pattern!r} in:\n{text}")
    return found[1]
