"""Two network namespaces, the caller's and the callees', joined only by the packet relay."""

import fcntl
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..job import CALLEE_IP, CALLER_IP, RunFailed
from ..namespaces import Namespace, inside, ip, namespace
from ..processes import LOAD_CORE
from ..scenarios import Network

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
DEVICE = "wan"
RELAY = Path(__file__).with_name("relay.py")


@contextmanager
def emulated(network: Network) -> Iterator[tuple[Namespace, Namespace]]:
    """Yields the caller's namespace and the callees'."""
    with (
        namespace() as caller,
        namespace() as callees,
        tun_device(network, caller, CALLER_IP, CALLEE_IP) as caller_device,
        tun_device(network, callees, CALLEE_IP, CALLER_IP) as callee_device,
    ):
        devices = [caller_device, callee_device]
        flags = [f"--rtt-ms={network.rtt_ms}", f"--mbit={network.mbit}"]
        flags += [f"--queue-ms={network.queue_ms}", f"--loss={network.loss}"]
        # It goes before the load on their core, or the load's work would add to the delay.
        command = ["taskset", "-c", LOAD_CORE, "nice", "-n", "-15", sys.executable, str(RELAY), *map(str, devices)]
        with subprocess.Popen([*command, *flags], stdin=subprocess.PIPE, pass_fds=devices, process_group=0) as relay:
            yield caller, callees
            if relay.poll() is not None:
                raise RunFailed(f"the packet relay ended early, with status {relay.returncode}")


@contextmanager
def tun_device(network: Network, place: Namespace, address: str, peer: str) -> Iterator[int]:
    with inside(place):  # a device belongs to the namespace in which its file was opened
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), IFF_TUN | IFF_NO_PI))
        algorithm = f"congctl {network.congestion_control}" if network.congestion_control else ""
        with inside(place):
            ip(
                f"address add {address}/32 dev {DEVICE}",
                f"link set {DEVICE} mtu {network.mtu} txqueuelen 10000 up",
                f"route add {peer}/32 dev {DEVICE} {algorithm}",
            )
        yield device
    finally:
        os.close(device)
