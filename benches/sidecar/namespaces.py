"""Makes and enters network namespaces.

They have no names and no link to the host, so the kernel removes them with the last process that uses them.
"""

import ctypes
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from . import programs
from .job import Command, RunFailed

CLONE_NEWNET = 0x40000000
LIBC = ctypes.CDLL(None, use_errno=True)  # `os` has unshare and setns only from Python 3.12
PRESENT_NAMESPACE = "/proc/thread-self/ns/net"

Namespace = int  # an open file


def require_root() -> None:
    with namespace():
        pass


@contextmanager
def namespace() -> Iterator[Namespace]:
    with leaving(partial(LIBC.unshare, CLONE_NEWNET)):
        ip("link set lo up")
        new = os.open(PRESENT_NAMESPACE, os.O_RDONLY)
    try:
        yield new
    finally:
        os.close(new)


def inside(place: Namespace) -> AbstractContextManager[None]:
    """The sockets and processes that this thread makes meanwhile stay there."""
    return leaving(partial(LIBC.setns, place, CLONE_NEWNET))


@contextmanager
def leaving(move: Callable[[], int]) -> Iterator[None]:
    with open(PRESENT_NAMESPACE, "rb") as home:
        checked(move())
        try:
            yield
        finally:
            checked(LIBC.setns(home.fileno(), CLONE_NEWNET))


def checked(status: int) -> None:
    if status:
        raise RunFailed(f"this scenario makes network namespaces, which takes root: {os.strerror(ctypes.get_errno())}")


def ip(*commands: str) -> None:
    for command in commands:
        run([programs.system("ip"), *command.split()])


def run(command: Command) -> None:
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    if done.returncode:
        raise RunFailed(f"{' '.join(command)}: {done.stderr.strip()}")
