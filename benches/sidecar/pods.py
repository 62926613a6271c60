"""Network namespaces that stand for a node and its pods."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from . import programs
from .job import NODE_IP, POD_IPS, Command
from .namespaces import Namespace, inside, ip, namespace, run

SIDECAR_USER, SIDECAR_GROUP = 5995, 60817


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
