"""Which service name a pod has, and so which intentions guard it."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kit import (
    DELETION_GRACE,
    PATIENCE,
    Namespace,
    allow_only,
    eventually,
    holds,
    http,
    is_refused,
    manifest,
    pod,
    same,
    scenario,
    service,
    template,
)

WEB_URL = "http://web:8080/"
CONTAINER_PORTS = [{"containerPort": 8080}, {"containerPort": 7000}]


def wait_for_name(space: Namespace, caller: str, name: str) -> None:
    eventually(f"{caller} calls out as {name}", lambda: space.identity(caller, WEB_URL) == name)


@contextmanager
def open_stream(space: Namespace, caller: str, address: str) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that holds a TCP connection, and exits when the connection ends."""
    with subprocess.Popen(space.inside(caller, "greet", address, "--hold"), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline().strip(), f"{address} sent no greeting"
            yield process
        finally:
            process.kill()


@scenario
def an_annotation_renames_its_own_pod_alone(space: Namespace) -> None:
    """A Job's pods outnumber the Service's own, and so do pods that have finished."""
    renamed = {"connect-service": "orders-migrate"}
    space.start(service("web"), service("orders"), pod("web"), pod("orders"))
    space.enforce(http("web"), http("orders"), allow_only("orders", "web"))

    running = template("orders", "job", renamed)
    running["spec"]["restartPolicy"] = "Never"
    space.apply(manifest("batch/v1", "Job", "migrate", spec={"template": running, "parallelism": 2}))
    eventually("the Job's pods are ready", lambda: space.get("job/migrate").get("status", {}).get("ready") == 2)
    migrator = space.get("pods", "-l", "job-name=migrate")["items"][0]["metadata"]["name"]
    wait_for_name(space, migrator, "orders-migrate")

    def assert_unchanged() -> None:
        same(space.identity("orders", WEB_URL), "orders")
        space.reaches("web", "http://orders:8080/caller", "/svc/orders;")
        same(space.tally("web", "http://orders:8080/", 20), {"200 v1": 20})
        for host in ("orders", space.address("orders")):
            same(space.statuses(migrator, f"http://{host}:8080/"), {"403"})

    assert_unchanged()
    brief = template("orders", "done", renamed, args=["call", WEB_URL, "--count=1"], readinessProbe=None)
    space.apply(*(pod(name, brief, restartPolicy="Never") for name in ("done-0", "done-1")))
    space.kubectl(
        "wait", "--for=jsonpath={.status.phase}=Succeeded", f"--timeout={PATIENCE}s", "pod/done-0", "pod/done-1"
    )
    assert_unchanged()


@scenario
def a_pod_that_loses_its_service_stays_closed(space: Namespace) -> None:
    """The pod `shop` is called throughout by a denied caller, and `cache` has a stream open to an allowed one."""
    space.start(
        manifest("v1", "ServiceAccount", "cache"),
        service("web"),
        service("shop"),
        service("cache", ports=[{"port": 7000}]),
        pod("web"),
        pod("shop", template("shop", ports=CONTAINER_PORTS)),
        pod("cache", template("cache", ports=CONTAINER_PORTS), serviceAccountName="cache"),
    )
    space.enforce(http("web"), http("shop"), *(allow_only(name, "web") for name in ("shop", "cache", "sa.cache")))
    url = f"http://{space.address('shop')}:8080/"
    space.reaches("web", url, "200 v1")
    eventually("the cache greets", lambda: space.greeting("web", "cache:7000"))

    with open_stream(space, "web", f"{space.address('cache')}:7000") as stream, space.load("cache", url) as denied:
        space.apply(service("shop", "green"))
        space.reaches("web", "http://shop:8080/", "503")
        same(space.identity("shop", WEB_URL), "shop")

        space.kubectl("delete", "service/shop", "service/cache")
        wait_for_name(space, "shop", "sa.default")
        wait_for_name(space, "cache", "sa.cache")
        eventually("no intention names the pod, so it is closed", lambda: is_refused(space.call("web", url)))
        space.enforce(allow_only("sa.default", "web"))
        space.reaches("web", url, "200 v1")

        assert stream.poll() is None, "the stream ended while both of the pod's names allowed it"
        # The sidecar no longer hears of denies under its former name, so it ends such streams after 30 s.
        space.apply(allow_only("cache"))
        stream.wait(PATIENCE)
    same({answer for _, answer in denied.answers if answer.startswith("200")}, set())


@scenario
def a_pods_name_does_not_depend_on_which_service_is_older(space: Namespace) -> None:
    names = {"billing": "billing-account", "db": "db-client", "queue": "qa"}
    db_client = service("db-client", "db", ports=[{"port": 7000}])
    space.apply(
        manifest("v1", "ServiceAccount", "billing-account"),
        service("web"),
        # The name of the ServiceAccount comes first, then a cluster IP, then the shortest name, then the alphabet.
        service("billing"),
        service("billing-account", "billing", clusterIP="None"),
        db_client,
        service("db", clusterIP="None", ports=[{"port": 7000}]),
        *(service(name, "queue") for name in ("a-queue", "qb", "qa")),
    )
    # The two Services of `db` disagree on the protocol of one port.
    space.enforce(http("web"), http("db"), allow_only("web", *names.values()))
    space.start(pod("web"), pod("billing", serviceAccountName="billing-account"), pod("db"), pod("queue"))
    for caller, name in names.items():
        wait_for_name(space, caller, name)
        space.warned(caller, "AmbiguousIdentity")
    eventually("the headless name speaks TCP", lambda: space.greeting("web", "db:7000") == "db")

    with space.load("db", WEB_URL) as load:
        space.replace_by_force(db_client)
        # A new pod would be named after this one.
        space.apply(service("q", "queue"))
        time.sleep(DELETION_GRACE + 1)
    load.assert_clean()
    same({caller: space.identity(caller, WEB_URL) for caller in names}, names)
    same(space.greeting("web", "db:7000"), "db")


@scenario
def a_port_that_no_service_exposes_needs_the_consent_of_all(space: Namespace) -> None:
    services = [service("front", "app"), service("back", "app"), service("web")]
    space.start(*services, pod("app", template("app", ports=CONTAINER_PORTS)), pod("web"))
    address = f"{space.address('app')}:7000"
    for allowing, denying in (("front", "back"), ("back", "front")):
        space.enforce(allow_only(allowing, "web"), allow_only(denying, "web"))
        eventually("both Services admit the caller", lambda: space.greeting("web", address) == "app")
        space.enforce(allow_only(denying))
        same(space.greeting("web", address), "")
        holds(space.call("web", f"http://{allowing}:8080/"), "200 v1")
