"""An HTTP/1.1 client that discards bodies. It reads into one buffer, so that Python keeps up with a fast download."""

import asyncio
import re
import socket

from ..job import Job

DISCARDED = memoryview(bytearray(1 << 20))
BLOCK = bytes(1 << 16)
CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)\r\n", re.IGNORECASE)


class WrongAnswer(Exception):
    pass


class Client:
    """One connection, which is opened again after a failure."""

    def __init__(self, job: Job) -> None:
        self.address = job.dialled
        self.headers = "".join(f"{name}: {value}\r\n" for name, value in job.headers().items())
        self.connection: socket.socket | None = None
        self.received = 0  # bytes in the bodies of 200s, finished or not

    async def request(self, path: str, answer_size: int, *, upload: int = 0, timeout: float | None = None) -> bool:
        """Whether a 200 of that size came in time. With `upload`, it is a POST of that many bytes."""
        try:
            async with asyncio.timeout(timeout):
                connection = self.connection or await self.connect()
                await self.send(connection, path, upload)
                await self.receive(connection, answer_size)
        except (OSError, WrongAnswer):  # TimeoutError is an OSError
            self.close()
            return False
        return True

    async def connect(self) -> socket.socket:
        self.connection = socket.socket()
        self.connection.setblocking(False)
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(self.connection, self.address)
        return self.connection

    async def send(self, connection: socket.socket, path: str, upload: int) -> None:
        loop = asyncio.get_running_loop()
        method = "POST" if upload else "GET"
        length = f"Content-Length: {upload}\r\n" if upload else ""
        head = f"{method} {path} HTTP/1.1\r\nHost: my-app\r\n{self.headers}{length}\r\n"
        await loop.sock_sendall(connection, head.encode())
        for sent in range(0, upload, len(BLOCK)):
            await loop.sock_sendall(connection, BLOCK[: upload - sent])
            await asyncio.sleep(0)  # a socket call that need not wait does not yield

    async def receive(self, connection: socket.socket, size: int) -> None:
        loop = asyncio.get_running_loop()
        start = b""
        while b"\r\n\r\n" not in start:
            more = await loop.sock_recv(connection, 4096)
            if not more:
                raise WrongAnswer
            start += more
        head, _, body = start.partition(b"\r\n\r\n")
        length = CONTENT_LENGTH.search(head + b"\r\n")
        if not head.startswith(b"HTTP/1.1 200") or not length or int(length[1]) != size:
            raise WrongAnswer
        self.received += len(body)
        left = size - len(body)
        while left > 0:
            count = await loop.sock_recv_into(connection, DISCARDED[:left])
            if not count:
                raise WrongAnswer
            self.received += count
            left -= count
            await asyncio.sleep(0)
        if b"\r\nconnection: close" in head.lower():
            self.close()

    def close(self) -> None:
        if self.connection:
            self.connection.close()
            self.connection = None
