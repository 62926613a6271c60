"""Nothing leaves in plain text by mistake: not for a new address, and not for the sidecar's user."""

import ipaddress
import json

from kit import (
    Namespace,
    Skipped,
    holds,
    http,
    manifest,
    pod,
    restarted_with_rights,
    same,
    scenario,
    scenario_alone,
    service,
    start_controller,
    stop_controller,
    template,
    unmeshed,
)


def declares_ranges(space: Namespace) -> bool:
    """Whether the cluster declares where both its pods and its Services get their addresses."""
    has_pod_ranges = all(node["spec"].get("podCIDRs") for node in space.get("nodes")["items"])
    return has_pod_ranges and "servicecidrs" in space.kubectl("api-resources", "--api-group=networking.k8s.io")


def claim(space: Namespace, name: str, address: str) -> None:
    """A meshed pod, as far as the API server knows, in a range that nothing declares. It is never scheduled."""
    space.apply(pod(name, schedulerName="none"))
    status = {"status": {"podIP": address, "podIPs": [{"ip": address}]}}
    space.kubectl("patch", f"pod/{name}", "--subresource=status", "--type=merge", "-p", json.dumps(status))


@scenario_alone
def an_address_that_the_controller_has_yet_to_see_gets_no_plain_text(space: Namespace) -> None:
    """Servers on the nodes' own addresses stand for machines outside, and answer whatever plain text comes."""
    nodes = [it["metadata"]["name"] for it in space.get("nodes")["items"] if not it["spec"].get("taints")][:2]
    if len(nodes) < 2:
        raise Skipped("it needs two nodes")
    plain = template("plain", "plain", {"connect-inject": "false"})
    servers = [pod(f"plain-{index}", plain, hostNetwork=True, nodeName=node) for index, node in enumerate(nodes)]
    space.start(pod("caller"), pod("other"), *servers)
    machine, taken = (space.address(f"plain-{index}") for index in range(2))
    if not ipaddress.ip_address(machine).is_private or ":" in machine:
        raise Skipped("it needs nodes with private IPv4 addresses")

    # A sidecar that has nobody to ask lets an address through only if it is outside ranges that the cluster declares.
    expected = "200" if declares_ranges(space) else "error"
    try:
        stop_controller()
        same({answer.split()[0] for answer in space.tally("other", f"http://{machine}:8080/", 8)}, {expected})
    finally:
        start_controller()

    # From this pod the controller infers a range, with both machines in it.
    claim(space, "neighbour", f"{machine.rsplit('.', 1)[0]}.254")
    space.apply(service("own", "caller"), http("own"), service("first", "caller"))
    space.reaches("other", "http://first:8080/", "200 v1")
    space.reaches("other", f"http://{machine}:8080/", "200 plain")
    # The controller lists pods and Services when it starts, and then hears of no change.
    with restarted_with_rights("pods", "list"):
        # A sidecar that has the new feed keeps the answer that it had from the old one.
        space.reaches("other", "http://own:8080/", "200 v1")
        same(space.call("other", f"http://{machine}:8080/"), "200 plain")
        space.reaches("caller", "http://own:8080/", "200 v1")
        claim(space, "unseen", taken)
        holds(space.call("caller", f"http://{taken}:8080/"), "error")
    space.reaches("caller", f"http://{machine}:8080/", "200 plain")
    holds(space.call("caller", f"http://{taken}:8080/"), "error")

    # A pod that is deleted by force may run on.
    space.kubectl("delete", "pod/unseen", "pod/neighbour", "--force")
    holds(space.call("caller", f"http://{taken}:8080/"), "error")
    stop_controller()
    start_controller()


@scenario_alone
def a_service_without_pods_is_settled_for_those_who_dialled_it_early(space: Namespace) -> None:
    """Alone, so that nobody else makes the controller check its watches."""
    space.start(pod("caller"), unmeshed("plain"), service("early", "plain"))
    address = space.get("service/early")["spec"]["clusterIP"]
    space.kubectl("delete", "service/early")
    space.reaches("caller", f"http://{address}:8080/", "error")
    listed = manifest("discovery.k8s.io/v1", "EndpointSlice", "late", addressType="IPv4", ports=[{"port": 8080}])
    listed["metadata"]["labels"] = {"kubernetes.io/service-name": "late"}
    listed["endpoints"] = [{"addresses": [space.address("plain")]}]
    space.apply(service("late", "nothing", clusterIP=address), listed)
    space.reaches("caller", f"http://{address}:8080/", "200 plain")


@scenario
def a_process_with_the_sidecars_user_is_captured(space: Namespace) -> None:
    """Injection cannot see a user that comes from the image, or that an entrypoint changes to."""
    idle = {"image": "busybox:1", "args": ["sh", "-c", "trap exit TERM; sleep 600 & wait"], "readinessProbe": None}
    space.start(pod("box", template("box", "v1", None, **idle)), pod("app"), service("app"))
    space.enforce(http("app"))
    space.kubectl("exec", "box", "-c", "app", "--", "sh", "-c", "echo app:x:5995:5995::/:/bin/sh >> /etc/passwd")
    for user in ("app", "app:root"):
        fetch = ["start-stop-daemon", "-S", "-c", user, "-x", "wget", "--", "-qO-", "http://app:8080/caller"]
        holds(space.kubectl("exec", "box", "-c", "app", "--", *fetch), "/svc/sa.default")
