"""Pointsman as the injector runs it, and what the controller would tell it."""

import json
import sys
from pathlib import Path
from typing import Any

from .. import programs
from ..job import CALLER_ID, INBOUND, MESH_PORT, NODE_IP, POD_IPS, SERVICE_IP, SERVICE_PORT, Command, Job
from ..processes import Server

Json = dict[str, Any]
FEED_PORT = 8443
RANGES = [f"{SERVICE_IP}/32", *(f"{address}/32" for address in POD_IPS.values())]


def sidecar(job: Job, party: str) -> Command:
    return [
        programs.pointsman(),
        "sidecar",
        "--captured",
        f"--controller=https://{NODE_IP}:{FEED_PORT}",
        f"--controller-root={(job.certs / 'ca.pem').read_text()}",
        f"--token-file={job.write(f'token-{party}', party)}",
        f"--pod-addresses={POD_IPS[party]}",
        f"--workers={job.scenario.workers}",
    ]


def controller(job: Job, resources: list[Json]) -> Server:
    entries = [{"value": {"name": "my-app", "kind": it["kind"], "spec": it["spec"]}} for it in resources]
    pods = {party: pod(job, party, entries) for party in POD_IPS}
    job.write("feed.json", json.dumps(pods))
    script = Path(__file__).with_name("feed.py")
    return Server([sys.executable, "-I", str(script), str(job.folder), NODE_IP, str(FEED_PORT)], FEED_PORT, NODE_IP)


def pod(job: Job, party: str, entries: list[Json]) -> Json:
    def of_kinds(*kinds: str) -> list[Json]:
        return [entry for entry in entries if entry["value"]["kind"].removeprefix("Service") in kinds]

    service = "web" if party == "caller" else "my-app"
    governing = [] if party == "caller" else of_kinds("Defaults", "Intentions")
    served = {"instance": instance(service, party), "ports": [{"port": job.app_port}], "permissive": False}
    own = {"services": [served | {"entries": governing}], "datacenter": "dc1"}
    chain = {"entries": of_kinds("Defaults", "Resolver", "Splitter", "Router"), "services": ["my-app"]}
    members = {
        "ports": [{"name": "http", "number": SERVICE_PORT, "protocol": ""}],
        "pods": [{"instance": instance("my-app", version), "targets": [job.app_port]} for version in INBOUND],
    }
    at_service = [
        [{"address": SERVICE_IP}, {"address": {"service": "my-app"}}],
        [{"chain": "my-app"}, {"chain": chain}],
        [{"members": "my-app"}, {"members": members}],
    ]
    answers = [
        ["own", [["own", {"own": own}]]],
        ["ranges", [["ranges", {"ranges": RANGES}]]],
        [{"address": SERVICE_IP}, at_service],
    ]
    return {"id": CALLER_ID.removesuffix("web") + service, "answers": answers}


def instance(service: str, party: str) -> Json:
    where = {"address": POD_IPS[party], "connect": {"sidecar_service": {"port": MESH_PORT, "proxy": {}}}}
    return {"Service": {"id": f"{service}-{party}", "name": service, "meta": {"version": party}, **where}}
