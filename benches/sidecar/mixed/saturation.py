"""Small GETs from wrk, on more connections than the proxies' core can serve promptly."""

import json

from .. import programs
from ..job import Job
from ..load import request, run
from ..scenarios import MixedLoad
from .small import TIMEOUT_SECONDS, Summary

PRINT_SUMMARY = """
function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"answers_per_s": %f, "p50_ms": %f, "p99_ms": %f, "failures": %d}',
    (summary.requests - errors.status) / summary.duration * 1e6,
    latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end"""


def fill_pools(job: Job) -> None:
    """One request on each connection, all at once. A saturated HAProxy would take the whole round for the handshakes.

    Unlike wrk, h2load leaves no request unanswered, which would cost an HTTP/1.1 peer its connection.
    """
    count = job.scenario.connections * 5 // 4  # the bulk needs some too, and the split between the pools varies
    run([programs.system("h2load"), "--h1", f"-c{count}", f"-n{count}", *request(job)], TIMEOUT_SECONDS)


def saturate(job: Job, load: MixedLoad, seconds: int) -> Summary:
    """The figures include the warm-up, since wrk cannot leave one out."""
    seconds += load.warm_up_seconds
    flags = ["-t1", f"-c{job.scenario.connections}", f"-d{seconds}", f"--timeout={TIMEOUT_SECONDS}s"]
    output = run([programs.system("wrk"), *flags, "-s", job.write("load.lua", PRINT_SUMMARY), *request(job)], seconds)
    return Summary(**json.loads(output.splitlines()[-1]))
