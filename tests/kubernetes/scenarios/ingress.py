"""Ingress, through the Service pointsman-ingress. Each scenario's hosts end in its namespace's name."""

import re
import tempfile
from collections import Counter

from kit import (
    CONTROLLER,
    PROJECT,
    Json,
    Namespace,
    Refused,
    assert_share,
    beside,
    certificate,
    controller_pods,
    eventually,
    helm_install,
    http,
    intentions,
    manifest,
    pod,
    run,
    same,
    scenario,
    scenario_alone,
    service,
    template,
    unmeshed,
)

URL = "http://pointsman-ingress.pointsman/"


def ingress(name: str, host: str, paths: dict[str, str], annotations: Json | None = None, **spec: object) -> Json:
    """`paths` maps prefixes to Services. The annotations are given without nginx's prefix."""
    listed = [
        {"path": path, "pathType": "Prefix", "backend": {"service": {"name": backend, "port": {"name": "web"}}}}
        for path, backend in paths.items()
    ]
    rules = [{"host": host, "http": {"paths": listed}}]
    made = manifest(
        "networking.k8s.io/v1", "Ingress", name, spec={"ingressClassName": "pointsman", "rules": rules, **spec}
    )
    made["metadata"]["annotations"] = {f"nginx.ingress.kubernetes.io/{k}": v for k, v in (annotations or {}).items()}
    return made


def web(name: str, **selector: str) -> Json:
    return service(name, selector=selector, ports=[{"name": "web", "port": 80, "targetPort": 8080}])


def gateway_pods() -> list[str]:
    """The addresses of those that are ready and not leaving."""
    CONTROLLER.rolled_out("deploy/pointsman-ingress")
    found = CONTROLLER.get("pods", "-l", "app.kubernetes.io/component=ingress")["items"]
    # A concurrent scenario may be restarting the gateway, and a new pod has no address yet.
    ready = [it for it in found if any(c["ready"] for c in it["status"].get("containerStatuses", []))]
    addresses = [it["status"]["podIP"] for it in ready if "deletionTimestamp" not in it["metadata"]]
    if not addresses:
        raise Refused("no pod of the gateway is ready")
    return addresses


def curl(url: str, *flags: str) -> str:
    """Such as `200 v1`."""
    body, status = run("curl", "-sS", "-m10", "-w", " %{http_code}", *flags, url).rsplit(" ", 1)
    return f"{status} {body.strip()}"


def everywhere(host: str, path: str, answer: str, *flags: str) -> None:
    """Waits until each of the gateway's pods gives that answer."""

    def look() -> bool:
        for address in gateway_pods():
            if not (found := curl(f"http://{address}:8080{path}", "-H", f"Host: {host}", *flags)).startswith(answer):
                raise Refused(found)
        return True

    eventually(f"{host}{path} answers {answer}", look)


def warned(space: Namespace, name: str, reason: str, part: str) -> None:
    selector = f"--field-selector=type=Warning,reason={reason},involvedObject.kind=Ingress,involvedObject.name={name}"
    eventually(
        f"the Ingress {name} has the event {reason} {part}",
        lambda: any(part in it["message"] for it in space.get("events", selector)["items"]),
    )


@scenario
def ingress_carries_a_canary_and_restarts_without_loss(space: Namespace) -> str:
    host = f"app.{space.name}.test"
    by_host = f"--header=host: {host}"

    def canary(weight: int) -> Json:
        annotations = {"canary": "true", "canary-weight": str(weight), "canary-by-header": "uid"}
        return ingress("app-canary", host, {"/": "canary"}, annotations)

    def select(name: str, version: str) -> None:
        space.apply(web(name, app="app", version=version))

    def settled_at(percent: int) -> Counter[str]:
        tally = space.tally("caller", URL, 300, by_host)
        try:
            assert_share(tally, "v2", percent)
        except AssertionError as error:
            raise Refused(str(error)) from error
        return tally

    pods = [pod(version, template("app", version)) for version in ("v1", "v2")]
    services = [web("stable", app="app", version="v1"), web("canary", app="app", version="none")]
    space.start(*services, http("stable"), http("canary"), *pods, unmeshed("caller"))
    space.apply(ingress("app", host, {"/": "stable"}), canary(0))
    # The canary has no endpoints yet.
    everywhere(host, "/", "200 v1", "-H", "uid: always")
    address = [{"ip": CONTROLLER.get("service/pointsman-ingress")["spec"]["clusterIP"]}]
    eventually(
        "it has the address", lambda: space.get("ingress/app")["status"]["loadBalancer"].get("ingress") == address
    )

    with space.load("caller", URL, by_host, "--get-and-post", "--callers=2") as load:
        # As in a release, a selector moves only while its Service gets none of the load.
        select("canary", "v2")
        everywhere(host, "/", "200 v2", "-H", "uid: always")
        space.apply(canary(30))
        eventually("the canary has its share", lambda: settled_at(30))
        space.apply(canary(100))
        eventually("the canary has everything", lambda: settled_at(100))
        select("stable", "v2")
        everywhere(host, "/", "200 v2", "-H", "uid: never")
        space.apply(canary(0))
        leaving = CONTROLLER.get("pods", "-l", "app.kubernetes.io/component=ingress")["items"][0]["metadata"]["name"]
        CONTROLLER.kubectl("delete", f"pod/{leaving}")
    count = load.assert_clean()

    gateway = {"name": "pointsman-ingress", "namespace": CONTROLLER.name, "action": "deny"}
    space.apply(intentions("stable", gateway))
    everywhere(host, "/", "403")
    return f"{count} requests, and none failed"


@scenario
def ingress_keeps_a_host_for_its_namespace_and_says_what_it_refuses(space: Namespace) -> None:
    host = f"shop.{space.name}.test"
    secret, trusted = certificate(f"secure.{space.name}.test")
    secure = secret["metadata"]["name"]
    with beside(space) as other, tempfile.NamedTemporaryFile("w") as authority:
        # It is the older one, and names the host only later.
        other.apply(web("app", app="app"), ingress("old", f"other.{host}", {"/": "app"}))
        space.start(web("app", app="app"), unmeshed("app"))
        space.apply(
            secret,
            ingress("open", host, {"/": "app"}, {"proxy-buffering": "on"}),
            ingress("admin", host, {"/admin": "app"}, {"auth-url": "http://auth/"}),
            ingress("office", host, {"/office": "app"}, {"whitelist-source-range": "192.0.2.0/24"}),
            ingress("secure", secure, {"/": "app"}, tls=[{"hosts": [secure], "secretName": secure}]),
            ingress("foreign", f"foreign.{host}", {"/": "app"}, ingressClassName="nginx"),
        )
        everywhere(host, "/", "200 plain")
        everywhere(host, "/admin", "500")
        everywhere(host, "/office", "403")
        everywhere(secure, "/", "308")
        everywhere(f"foreign.{host}", "/", "404")
        warned(space, "open", "NoEffect", "proxy-buffering")
        warned(space, "admin", "Refused", "auth-url")
        authority.write(trusted)
        authority.flush()

        def over_tls() -> bool:
            resolve = f"{secure}:8443:{gateway_pods()[0]}"
            return curl(f"https://{secure}:8443/", "--cacert", authority.name, "--resolve", resolve) == "200 plain"

        eventually("it serves HTTPS", over_tls)

        other.apply(ingress("old", host, {"/": "app", "/login": "app"}))
        warned(other, "old", "Conflict", f"belongs to the namespace {space.name}")
        everywhere(f"other.{host}", "/", "404")
        everywhere(host, "/login", "200 plain")
        record = f"configmap/pointsman-hosts-{space.name}"
        eventually("the host is on record", lambda: host in CONTROLLER.get(record)["data"]["hosts"].split())
        same(space.get("ingress/foreign")["status"]["loadBalancer"], {})
        encrypted = service("tls", selector={"app": "app"}, ports=[{"name": "web", "port": 443, "targetPort": 8443}])
        space.apply(encrypted, ingress("tls", host, {"/tls": "tls"}, {"backend-protocol": "HTTPS"}))
        space.kubectl("delete", "ingress/open")
        everywhere(host, "/", "404")
        everywhere(host, "/tls", "200 plain")
        space.kubectl("delete", "ingress", "--all")
        everywhere(host, "/login", "503")


@scenario
def ingress_guide_goes_as_written(space: Namespace) -> None:
    """In a namespace of its own, and with the chart that the suite has installed."""
    guide = (PROJECT / "docs" / "ingress.md").read_text()
    commands = next(it for it in re.findall(r"```sh\n(.*?)```", guide, re.DOTALL) if "kubectl apply" in it)
    space.start(service("my-app"), pod("my-app"))
    space.enforce(http("my-app"))
    gateway_pods()
    prelude = f"""
        set -e; cd '{PROJECT}'; trap 'kill $(jobs -p)' EXIT
        kubectl() {{ if [[ $* == *port-forward* ]]; then exec kubectl "$@"; else command kubectl -n {space.name} "$@"; fi; }}
    """
    eventually("the guide's request is answered", lambda: run("bash", "-c", prelude + commands).strip().endswith("v1"))


@scenario_alone
def ingress_needs_no_gateway_api_and_new_replicas_keep_the_hosts(space: Namespace) -> str:
    host = f"shop.{space.name}.test"
    with beside(space) as other:
        other.apply(web("app", app="app"), ingress("old", f"other.{host}", {"/": "app"}))
        space.start(web("app", app="app"), unmeshed("app"))
        space.apply(ingress("shop", host, {"/": "app"}))
        everywhere(host, "/", "200 plain")
        other.apply(ingress("old", host, {"/": "app"}))
        warned(other, "old", "Conflict", host)
        before = {it["metadata"]["name"] for it in controller_pods()}
        try:
            with space.load("app", URL, f"--header=host: {host}") as load:
                helm_install("gateway.enabled=false", secret_namespaces=())
                eventually(
                    "the old replicas are gone",
                    lambda: before.isdisjoint(it["metadata"]["name"] for it in controller_pods()),
                )
                tls = [{"hosts": [f"secure.{host}"], "secretName": "shop"}]
                space.apply(ingress("secure", f"secure.{host}", {"/": "app"}, tls=tls))
                warned(space, "secure", "UnresolvedReference", f"add {space.name} to gateway.secretNamespaces")
                everywhere(f"secure.{host}", "/", "308")
                everywhere(host, "/", "200 plain")
        finally:
            helm_install()
    return f"{load.assert_clean()} requests, and none failed"
