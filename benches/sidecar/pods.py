"""Network namespaces that stand for a node and its pods.

They have no names and no link to the host, so the kernel removes them with the last process that uses them.
"""

import ctypes
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from . import programs
from .job import NODE_IP, POD_IPS, Command, RunFailed

CLONE_NEWNET = 0x40000000
LIBC = ctypes.CDLL(None, use_errno=True)  # `os` has unshare and setns only from Python 3.12
PRESENT_NAMESPACE = "/proc/thread-self/ns/net"
SIDECAR_USER, SIDECAR_GROUP = 5995, 60817

Namespace = int  # an open file


@contextmanager
def network() -> Iterator[tuple[Namespace, dict[str, Namespace]]]:
    """A node with a bridge, and on it a pod for each party, under the rules of `pointsman capture`."""
    with ExitStack() as stack:
        node = stack.enter_context(namespace())
        pods = {party: stack.enter_context(namespace()) for party in POD_IPS}
        with inside(node):
            ip("link add pods up type bridge", f"address add {NODE_IP}/24 dev pods")
            for party, pod in pods.items():
                ip(f"link add {party}-end up master pods type veth peer name eth0 netns /proc/{os.getpid()}/fd/{pod}")
        for party, pod in pods.items():
            with inside(pod):
                ip(f"address add {POD_IPS[party]}/24 dev eth0", "link set eth0 up", f"route add default via {NODE_IP}")
                run([programs.pointsman(), "capture"])
        yield node, pods


def as_sidecar(command: Command) -> Command:
    """As the user and group that the rules let out. It keeps the right to use root's files, such as the job's folder."""
    user = [f"--reuid={SIDECAR_USER}", f"--regid={SIDECAR_GROUP}", "--clear-groups"]
    return ["setpriv", *user, "--inh-caps=+dac_override", "--ambient-caps=+dac_override", *command]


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
        raise RunFailed(f"pods are network namespaces, which take root: {os.strerror(ctypes.get_errno())}")


def ip(*commands: str) -> None:
    for command in commands:
        run([programs.system("ip"), *command.split()])


def run(command: Command) -> None:
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    if done.returncode:
        raise RunFailed(f"{' '.join(command)}: {done.stderr.strip()}")
