"""The application behind the sidecars: nginx where it can be, and otherwise `traffic serve`."""

import random

from . import programs
from .job import APP_H1, APP_H2, Job
from .processes import Server
from .proxies import nginx
from .scenarios import Scenario

LONGEST_NGINX_LITERAL = 4000


def needs_traffic(scenario: Scenario) -> bool:
    """nginx answers an upload without reading it, and makes neither chunks nor messages."""
    return scenario.talk != "http" or scenario.upload > 0 or scenario.chunks > 0


def answer(scenario: Scenario) -> bytes:
    if needs_traffic(scenario) or scenario.body <= LONGEST_NGINX_LITERAL:
        return b"x" * scenario.body
    return random.Random(0).randbytes(scenario.body)


def application(job: Job) -> Server:
    scenario = job.scenario
    if needs_traffic(scenario):
        sizes = [f"--body={scenario.body}", f"--upload={scenario.upload}", f"--chunks={scenario.chunks}"]
        talk = "http2" if scenario.app_h2 and not scenario.grpc else scenario.talk
        return Server([programs.traffic(), "serve", talk, str(job.app_port), *sizes], job.app_port)
    if scenario.body <= LONGEST_NGINX_LITERAL:
        reply = f'return 200 "{answer(scenario).decode()}";'
    else:
        (job.folder / "body").write_bytes(answer(scenario))
        reply = f"root {job.folder}; try_files /body =404;"
    if scenario.policies:
        reply = f"if ($http_x_mesh != bench) {{ return 400; }} if ($http_x_debug) {{ return 400; }} {reply}"
    if scenario.many_headers:
        reply = f"if ($cookie_crumb19 = '') {{ return 400; }} {reply}"
    http = f"""default_type application/json; sendfile on;
server {{ listen 127.0.0.1:{APP_H1} backlog=4096; location / {{ {reply} }} }}
server {{ listen 127.0.0.1:{APP_H2}; http2 on; location / {{ {reply} }} }}"""
    return Server(nginx.command(job, "app", nginx.http_block(job, http), connections=16000), job.app_port)
