"""Splitting traffic by entries: the example, and the writes of Argo Rollouts' Consul plugin."""

import json
import time
from datetime import datetime
from itertools import permutations

from kit import (
    PROJECT,
    Json,
    Namespace,
    Refused,
    assert_share,
    deployment,
    entry,
    eventually,
    holds,
    http,
    pod,
    refusal,
    same,
    scenario,
    scenario_alone,
    service,
    split,
    subsets,
    template,
)

URL = "http://my-app:8080/"
EXAMPLE = PROJECT / "config/kubernetes"


@scenario_alone
def the_example_shifts_traffic_within_a_second(space: Namespace) -> str:
    # Backwards: each entry comes before those that it needs, and all before the pods.
    for name in ("router", "splitter", "resolver", "defaults", "my-app", "web"):
        space.kubectl("apply", "-f", str(EXAMPLE / f"{name}.yaml"))
    space.start(pod("caller"))
    for name in ("my-app-v1", "my-app-v2", "web"):
        space.rolled_out(f"deploy/{name}")
    holds(space.kubectl("exec", "deploy/web", "--", "wget", "-qO-", URL), "v")
    assert_share(tally := space.tally("caller", URL, 600), "v2", 10)
    same(space.tally("caller", URL, 50, "--header=x-user-group:beta"), {"200 v2": 50})
    listed = space.kubectl("get", "servicerouters,servicesplitters,serviceresolvers")
    same([line.split()[1:3] for line in listed.splitlines() if "/" in line], [["True", "True"]] * 3)
    holds(listed, "SYNCED")
    delays = []
    for v2 in (30, 70):
        with space.load("caller", URL, pause_ms=10) as load:
            space.apply(split("my-app", f"to-{v2}", v1=100 - v2, v2=v2))
            applied = time.monotonic()
            delays.append(max(0.0, load.first(f"to-{v2}") - applied))
        load.assert_clean()
        assert_share(space.tally("caller", URL, 400), "v2", v2)
    assert max(delays) < 1, delays
    return f"{tally['200 v2']} of 600 to v2; changes live after {delays[0]:.2f} s and {delays[1]:.2f} s"


@scenario
def entries_come_in_any_order(space: Namespace) -> None:
    """A service for each order of three entries, all of which lead to one pod."""
    orders = list(permutations(range(3)))
    names = [f"order-{number}" for number in range(len(orders))]
    space.start(pod("app", template("app", "v2")), pod("caller"), *(service(name, "app") for name in names))
    for step in range(3):
        entries = [[http(it), subsets(it, "v1", "v2"), split(it, it, v1=0, v2=100)] for it in names]
        space.apply(*(three[order[step]] for three, order in zip(entries, orders, strict=True)))
        if step == 0:
            holds(space.condition("servicesplitter/order-5", "Synced", "False")["message"], "has no subset `v1`")
    for name in names:
        space.condition(f"servicesplitter/{name}")
        same(space.call("caller", f"http://{name}:8080/"), f"200 v2 {name}")


@scenario
def a_wrong_entry_is_refused_at_apply(space: Namespace) -> None:
    holds(refusal(lambda: space.apply(split("app", v1=90, v2=20))), "spec.splits")
    broken_filter = entry("ServiceResolver", "app", subsets={"v1": {"filter": "Service.Meta.version =="}})
    holds(refusal(lambda: space.apply(broken_filter)), "spec.subsets.v1.filter")
    holds(refusal(lambda: space.apply(entry("ServiceDefaults", "app", protocl="http"))), "protocl")
    holds(refusal(lambda: space.apply(entry("Mesh", "other"))), "must be named `mesh`")


def plugin_writes(space: Namespace, canary: str, stable: str | None, weight: int, resolver_first: bool) -> None:
    """One call of the plugin: it reads both objects, passes its gate, and replaces both whole."""

    def passes_gate(found: Json) -> bool:
        status = found.get("status", {})
        for synced in (it for it in status.get("conditions", []) if it["type"] == "Synced"):
            times = [datetime.fromisoformat(it) for it in (synced["lastTransitionTime"], status["lastSyncedTime"])]
            if synced["status"] != "True" or abs((times[0] - times[1]).total_seconds()) > 2:
                return False
        return True

    def attempt() -> bool:
        resolver, splitter = space.get("serviceresolver/my-app", "servicesplitter/my-app")["items"]
        assert passes_gate(resolver) and passes_gate(splitter), (resolver["status"], splitter["status"])
        # It leaves out zero values, and adds durations of zero.
        resolver["spec"] |= {"connectTimeout": "0s", "requestTimeout": "0s"}
        resolver["spec"]["subsets"]["canary"] = {"filter": f"Service.Meta.version == {canary}"} if canary else {}
        if stable:
            resolver["spec"]["subsets"]["stable"] = {"filter": f"Service.Meta.version == {stable}"}
        weights = {"stable": 100 - weight, "canary": weight}
        splitter["spec"]["splits"] = [{"serviceSubset": it} | ({"weight": n} if n else {}) for it, n in weights.items()]
        both = [resolver, splitter] if resolver_first else [splitter, resolver]
        try:
            space.kubectl("replace", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": both}))
        except Refused as conflict:
            raise AssertionError(f"a status write got in the way: {conflict}") from None
        return True

    eventually("the plugin has written", attempt)
    space.condition("serviceresolver/my-app")
    space.condition("servicesplitter/my-app")


@scenario
def argo_s_plugin_promotes_and_aborts(space: Namespace) -> None:
    versions = [deployment(f"my-app-{it}", template("my-app", version)) for it, version in enumerate(("1", "1.4.0"))]
    resolver = entry(
        "ServiceResolver", "my-app", subsets={"stable": {"filter": "Service.Meta.version == 1"}, "canary": {}}
    )
    space.start(service("my-app"), pod("caller"), *versions)
    space.enforce(http("my-app"), resolver, split("my-app", stable=100, canary=0))
    with space.load("caller", URL) as load:
        for weight in (0, 20, 100):
            plugin_writes(space, "1.4.0", None, weight, resolver_first=True)
            assert_share(space.tally("caller", URL, 200), "1.4.0", weight)
        plugin_writes(space, "", "1.4.0", 0, resolver_first=True)
        same(space.tally("caller", URL, 50), {"200 1.4.0": 50})
        # The old pods now play the next release, which is aborted.
        plugin_writes(space, "1", None, 50, resolver_first=False)
        assert_share(space.tally("caller", URL, 200), "1", 50)
        plugin_writes(space, "", None, 0, resolver_first=False)
        same(space.tally("caller", URL, 50), {"200 1.4.0": 50})
    load.assert_clean()
    # A canary whose pods never come must not close the gate on the abort.
    plugin_writes(space, "2", None, 10, resolver_first=False)
    plugin_writes(space, "", None, 0, resolver_first=False)
    same(space.tally("caller", URL, 50), {"200 1.4.0": 50})
