"""What is in the mesh does not fall back to plain text, and what cannot be protected draws a warning."""

import json
import time

from kit import (
    DELETION_GRACE,
    PREFIX,
    Json,
    Namespace,
    eventually,
    holds,
    http,
    pod,
    refusal,
    same,
    scenario,
    scenario_alone,
    service,
    start_controller,
    stop_controller,
    template,
    unmeshed,
)

URL = "http://shop:8080/"


def without_sidecar(name: str, app: str) -> Json:
    return pod(name, template(app, "plain", {"connect-inject": "false"}))


@scenario
def a_service_stays_in_the_mesh_until_its_owner_takes_it_out(space: Namespace) -> None:
    services = [service("shop"), service("second", "shop")]
    space.start(*services, pod("meshed", template("shop")), without_sidecar("plain", "shop"), pod("caller"))
    space.enforce(http("shop"), http("second"))
    for name in ("shop", "second"):
        space.reaches("caller", f"http://{name}:8080/", "200 v1")
    with space.load("caller", URL, "--header=connection:close") as load:
        space.kubectl("delete", "pod/meshed")
        load.first("503")
        for name in ("shop", "second"):
            same(space.statuses("caller", f"http://{name}:8080/"), {"503"})
    assert all(answer != "200 plain" for _, answer in load.answers)

    space.kubectl("delete", "service/second")
    space.kubectl("label", "service/shop", f"{PREFIX}service-ignore=true")
    space.reaches("caller", URL, "200 plain")
    time.sleep(DELETION_GRACE + 1)
    space.apply(service("second", "shop"))
    space.reaches("caller", "http://second:8080/", "200 plain")


@scenario_alone
def names_and_membership_outlast_the_controller(space: Namespace) -> None:
    def certificates() -> int:
        return space.kubectl("logs", "meshed", "-c", "pointsman").count("certificate of")

    space.start(
        service("shop"), service("web"), pod("meshed", template("shop")), without_sidecar("plain", "shop"), pod("web")
    )
    space.enforce(http("shop"), http("web"), http("a"))
    space.reaches("web", URL, "200 v1")
    # A controller that knew only the present selectors would name the pod `a`, and find `shop` outside the mesh.
    space.apply(service("shop", selector={"version": "plain"}), service("a", "shop"))
    space.reaches("web", "http://a:8080/", "200 v1")
    space.reaches("web", URL, "503")
    try:
        stop_controller()
        before = certificates()
    finally:
        start_controller()
    # A new pod has no earlier answer to keep.
    space.start(pod("late"))
    same(space.statuses("late", URL), {"503"})
    eventually("the pod has the new feed", lambda: certificates() > before)
    same(space.identity("meshed", "http://web:8080/"), "shop")


@scenario
def a_pod_that_lacks_the_sidecar_it_asks_for_is_not_called(space: Namespace) -> None:
    space.start(service("shop"), unmeshed("shop"), pod("caller"))
    urls = [URL, f"http://{space.address('shop')}:8080/"]
    for url in urls:
        space.reaches("caller", url, "200 plain")
    # The webhook sees only new pods, so this one is now like a pod that was made while the webhook was absent.
    space.kubectl("annotate", "--overwrite", "pod/shop", f"{PREFIX}connect-inject=true")
    space.warned("shop", "SidecarMissing")
    eventually("nothing reaches it", lambda: all(space.statuses("caller", url) <= {"503", "error"} for url in urls))


@scenario
def capture_that_is_off_draws_warnings(space: Namespace) -> None:
    def admit_strictly(candidate: Json) -> str:
        return space.kubectl(
            "create", "--dry-run=server", "--warnings-as-errors", "-f", "-", stdin=json.dumps(candidate)
        )

    uncaptured = pod("shop", template("shop", annotations={"transparent-proxy": "false"}))
    admit_strictly(pod("captured"))
    holds(refusal(lambda: admit_strictly(uncaptured)), "plain text")
    space.start(service("shop"), uncaptured)
    space.warned("shop", "CaptureOff")
