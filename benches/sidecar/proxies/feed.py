"""Plays the controller for Pointsman's sidecars in pods: feed.py FOLDER HOST PORT.

FOLDER/feed.json has, for each token, a SPIFFE ID and the documents that answer each topic. As in a cluster, a sidecar
makes its own key, and learns what is at an address only by asking, once its application has dialled it.
"""

import asyncio
import json
import ssl
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

HEARTBEAT_SECONDS = 5
SWITCH = b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: pointsman-feed/1\r\n\r\n"


async def attend(folder: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    token = head.partition("Bearer ")[2].split()[0]
    pod = json.loads((folder / "feed.json").read_text())[token]
    writer.write(SWITCH)

    def update(topics: list[Any], certificates: Any = None) -> None:
        changed = [document for topic, documents in pod["answers"] if topic in topics for document in documents]
        writer.write(json.dumps({"certificates": certificates, "changed": changed, "dropped": []}).encode() + b"\n")

    while not reader.at_eof():
        try:
            request = json.loads(await asyncio.wait_for(reader.readline(), HEARTBEAT_SECONDS) or "null")
        except TimeoutError:
            request = {"want": []}
        match request:
            case {"hello": {"public_key": key, "wanted": wanted}}:
                update(["own", *wanted], certificates(folder / "certs", key, pod["id"]))
            case {"want": wanted}:
                update(wanted)


def certificates(certs: Path, public_key: str, spiffe_id: str) -> dict[str, Any]:
    (certs / "pod.pub").write_text(public_key)
    (certs / "pod.ext").write_text(f"subjectAltName=URI:{spiffe_id}\nextendedKeyUsage=serverAuth,clientAuth\n")
    sign = "openssl x509 -new -subj /CN=pod -force_pubkey pod.pub -extfile pod.ext -CA ca.pem -CAkey ca.key -days 2"
    leaf = subprocess.check_output(sign.split(), cwd=certs, text=True)
    return {"roots": (certs / "ca.pem").read_text(), "leaves": [leaf]}


async def serve(folder: Path, host: str, port: int) -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "certs/localhost.both.pem")
    server = await asyncio.start_server(partial(attend, folder), host, port, ssl=tls)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
