"""The application of a mixed load: small answers at a limited capacity, large downloads, and counted uploads."""

import argparse
import asyncio
from contextlib import closing, nullcontext, suppress

BLOCK = bytes(1 << 16)
HEAD = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n"


class Application:
    def __init__(self, args: argparse.Namespace) -> None:
        self.small_answer: bytes = HEAD % args.body + b"x" * args.body
        self.bulk_path: str = args.bulk_path
        self.bulk_size: int = args.bulk_size
        self.work_seconds: float = args.work_ms / 1e3
        self.workers = asyncio.Semaphore(args.capacity) if args.capacity else nullcontext()
        self.uploaded = 0

    async def serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            while True:
                request_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
                method, path, _ = request_line.split()
                headers = {name: value for name, _, value in (line.partition(":") for line in lines)}
                if method == "post":
                    await self.receive_upload(reader, int(headers["content-length"]))
                    writer.write(self.small_answer)
                elif path == self.bulk_path:
                    await self.send_download(writer)
                else:
                    async with self.workers:  # like most applications, it does not notice that a caller has left
                        await asyncio.sleep(self.work_seconds)
                    writer.write(self.small_answer)

    async def receive_upload(self, reader: asyncio.StreamReader, left: int) -> None:
        while left:
            count = len(await reader.read(left))
            if not count:
                raise EOFError
            self.uploaded += count
            left -= count

    async def send_download(self, writer: asyncio.StreamWriter) -> None:
        writer.write(HEAD % self.bulk_size)
        for sent in range(0, self.bulk_size, len(BLOCK)):
            writer.write(BLOCK[: self.bulk_size - sent])
            await writer.drain()
            await asyncio.sleep(0)  # `drain` does not yield while the socket has room

    def report_uploaded(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(b"%d" % self.uploaded)
        writer.close()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counter", required=True, help="a Unix socket that tells the bytes uploaded so far")
    parser.add_argument("--bulk-path", required=True)
    for flag in ("--port", "--body", "--bulk-size", "--capacity", "--work-ms"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()
    application = Application(args)
    async with await asyncio.start_unix_server(application.report_uploaded, args.counter):
        server = await asyncio.start_server(application.serve_connection, "127.0.0.1", args.port, backlog=4096)
        await server.serve_forever()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
