"""No edit of intentions lets a denied caller in, and a refusal says who was refused and by what."""

import json
import time

from kit import (
    CONTROLLER,
    DELETION_GRACE,
    Namespace,
    allow_only,
    apply_unvalidated,
    entry,
    eventually,
    holds,
    http,
    intentions,
    is_refused,
    pod,
    same,
    scenario,
    scenario_alone,
    service,
    template,
    unmeshed,
)

URL = "http://api:8080/"
GUARD = "serviceintentions/api-guard"
DENY_OTHERS = {"name": "*", "action": "deny"}


@scenario
def each_source_of_intentions_is_judged_alone(space: Namespace) -> None:
    names = ("api", "web", "ops", "audit")
    space.start(*(service(name) for name in names), *(pod(name) for name in names))
    space.enforce(http("api"), allow_only("api", "web", "ops"))
    for caller, status in {"web": "200", "ops": "200", "audit": "403"}.items():
        space.reaches(caller, URL, status)

    actions = {"web": "deny", "ops": "alow", "audit": "allow"}
    sources = [{"name": name, "action": action} for name, action in actions.items()]
    apply_unvalidated(space, intentions("api", *sources, DENY_OTHERS))
    space.condition(GUARD, "Synced", "False")
    space.reaches("audit", URL, "200 v1")
    for caller in ("web", "ops"):
        same(space.statuses(caller, URL), {"403"})


@scenario
def deleted_intentions_open_nothing_at_once(space: Namespace) -> None:
    guard = allow_only("api", "web")
    space.start(service("api"), service("lab"), pod("api"), pod("lab"))
    space.enforce(http("api"), guard)
    space.reaches("lab", URL, "403")
    with space.load("lab", URL, "--callers=2", pause_ms=5) as load:
        for _ in range(5):
            space.replace_by_force(guard)
        space.condition(GUARD)
        deleted = time.monotonic()
        space.kubectl("delete", GUARD)
        opened = load.first("200 v1")
    # A slow machine can only make this longer.
    assert opened - deleted >= DELETION_GRACE, f"a denied caller got in {opened - deleted:.2f} s after the deletion"


@scenario
def a_refusal_names_the_caller_and_the_entry(space: Namespace) -> None:
    space.start(service("api"), service("stranger"), pod("api"), pod("stranger"))
    space.enforce(http("api"), allow_only("api", "web"))
    space.reaches("stranger", URL, "403")
    caller = f"spiffe://cluster.local/ns/{space.name}/dc/dc1/svc/stranger"

    def is_logged() -> bool:
        # The log takes one refusal a second.
        space.call("stranger", URL)
        lines = space.kubectl("logs", "api", "-c", "pointsman").splitlines()
        return any("denied" in line and caller in line and "api-guard" in line for line in lines)

    eventually("the callee's log names both", is_logged)


@scenario
def intentions_that_a_sidecar_refuses_say_so_and_still_deny(space: Namespace) -> None:
    speaks_tcp = template("api", annotations={"proxy-config-map": json.dumps({"protocol": "tcp"})})
    space.start(service("api"), service("web"), pod("legacy-0", speaks_tcp), pod("web"))
    space.enforce(http("api"), allow_only("api", "web"))
    space.reaches("web", URL, "200 v1")

    by_path = {"name": "ops", "permissions": [{"action": "allow", "http": {"pathPrefix": "/public"}}]}
    space.apply(intentions("api", by_path, DENY_OTHERS))
    holds(space.condition(GUARD, "Applied", "False", "RefusedByProxy")["message"], "legacy-0")
    eventually("the dropped allow is gone", lambda: is_refused(space.call("web", URL)))
    space.enforce(allow_only("api", "web"))
    space.reaches("web", URL, "200 v1")


@scenario_alone
def permissive_mode_drops_a_callers_own_identity_header(space: Namespace) -> None:
    space.start(service("api"), pod("api"), unmeshed("plain"))
    try:
        CONTROLLER.enforce(entry("Mesh", "mesh", allowEnablingPermissiveMutualTLS=True))
        space.enforce(entry("ServiceDefaults", "api", protocol="http", mutualTLSMode="permissive"))
        space.reaches("plain", URL, "200 v1")
        forged = f"--header=X-Forwarded-Client-Cert:URI=spiffe://cluster.local/ns/{space.name}/dc/dc1/svc/web"
        # Several requests on each connection, since the first is not the only one to check.
        same(space.tally("plain", f"{URL}caller", 20, forged), {"200 nobody": 20})
    finally:
        CONTROLLER.kubectl("delete", "mesh/mesh", "--ignore-not-found")
