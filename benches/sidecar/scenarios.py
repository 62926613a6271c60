"""What is measured: each scenario is a load, and the job that every proxy must do under it."""

from dataclasses import dataclass
from typing import Literal

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Scenario:
    connections: int = 64  # or streams, spread over four HTTP/2 connections
    talk: Literal["http", "tcp", "grpc", "grpc-stream", "websocket"] = "http"
    layout: Literal["mesh", "local", "gateway", "handshakes", "to-envoy", "from-envoy"] = "mesh"
    body: int = KIB  # bytes in an answer or a message
    upload: int = 0  # bytes in a request
    chunks: int = 0  # the answer has no length, and comes in this many pieces
    app_h2: bool = False  # caller and application speak cleartext HTTP/2
    close: bool = False  # the caller opens a connection for each request
    pause_ms: int = 0  # mean wait between two requests on one connection
    many_headers: bool = False
    routes: int = 0  # rules that are tried, and missed, first
    match: Literal["prefix", "header", "regex"] = "prefix"
    targets: bool = False  # each prefix rule has a target, and so metrics, of its own
    scrape: bool = False  # the caller's sidecar is scraped once a second
    instances: int = 2  # half of them v1, and half v2
    policies: bool = False  # retries, header edits, hashing and intentions by request
    swaps: int = 0  # changes of the split in each second
    workers: int = 1
    access_log: bool = False
    pods: bool = False  # each sidecar has a network namespace, and the caller's takes captured traffic

    def __post_init__(self) -> None:
        is_plain = (self.talk, self.layout, self.instances) == ("http", "mesh", 2)
        if self.pods and (not is_plain or self.swaps or self.scrape or self.access_log):
            raise ValueError("pods go with none of talk, layout, instances, swaps, scrape and access_log")

    @property
    def grpc(self) -> bool:
        return self.talk in ("grpc", "grpc-stream")

    @property
    def h2(self) -> bool:
        return self.app_h2 or self.grpc

    @property
    def bulk(self) -> bool:
        """Whether large buffers pay."""
        return max(self.body, self.upload) > 8 * KIB

    @property
    def warm_up_seconds(self) -> int:
        """Long enough to fill the pools."""
        return 1 + self.connections // 250


SCENARIOS = {
    "busy": Scenario(),
    "serial": Scenario(1),
    "paced": Scenario(16, pause_ms=8),
    "many": Scenario(1000),
    "churn": Scenario(32, close=True),
    "large": Scenario(8, body=MIB),
    "h2": Scenario(app_h2=True),
    "routes": Scenario(routes=1000),
    "header-routes": Scenario(routes=1000, match="header"),
    "regex-routes": Scenario(routes=1000, match="regex"),
    "grpc": Scenario(talk="grpc"),
    "grpc-stream": Scenario(talk="grpc-stream"),
    "upload": Scenario(upload=4 * KIB),
    "upload-large": Scenario(8, upload=MIB),
    "chunked": Scenario(body=16 * KIB, chunks=16),
    "headers": Scenario(many_headers=True),
    "tcp": Scenario(talk="tcp"),
    "tcp-large": Scenario(8, talk="tcp", body=MIB),
    "websocket": Scenario(talk="websocket"),
    "handshakes": Scenario(16, layout="handshakes"),
    "instances": Scenario(instances=200),
    "policies": Scenario(policies=True, instances=4),
    "swaps": Scenario(swaps=100),
    "to-envoy": Scenario(layout="to-envoy"),
    "from-envoy": Scenario(layout="from-envoy"),
    "workers": Scenario(workers=2),
    "logged": Scenario(access_log=True),
    "targets": Scenario(routes=1000, targets=True),
    "scraped": Scenario(routes=1000, targets=True, scrape=True),
    "local": Scenario(layout="local"),
    "gateway": Scenario(layout="gateway"),
    "pods": Scenario(pods=True),
    "pods-churn": Scenario(32, close=True, pods=True),
}
