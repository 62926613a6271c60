"""The namespace is the boundary of trust."""

from functools import partial

from kit import (
    Namespace,
    apply_unvalidated,
    entry,
    holds,
    http,
    pod,
    refusal,
    run,
    same,
    scenario,
    service,
    subsets,
    template,
)


@scenario
def another_namespace_gets_neither_identity_nor_routing(space: Namespace) -> None:
    other = Namespace(f"{space.name}-other").create()
    try:
        claims = {"connect-service": "my-app", "service-meta-k8s-namespace": space.name}
        other.apply(pod("my-app", template("my-app", "impostor", claims)), service("my-app"))
        space.start(pod("my-app"), service("my-app"), pod("db"), service("db"))
        sources = [{"name": "my-app", "action": "allow"}, {"name": "*", "action": "deny"}]
        guard = entry("ServiceIntentions", "db", destination={"name": "db"}, sources=sources)
        space.enforce(http("my-app"), http("db"), subsets("my-app", "v1"), guard)

        for name in (f"{space.name}/my-app", "sa.default", f"my-app/../../{space.name}"):
            forged = pod("forged", template("my-app", annotations={"connect-service": name}))
            holds(refusal(partial(other.apply, forged)), "connect-service: expected")
        anyone = [{"name": "*", "namespace": "*", "action": "allow"}]
        ignored = [
            entry("ServiceIntentions", "db", destination={"name": "db", "namespace": space.name}, sources=anyone),
            entry("ServiceIntentions", "all", destination={"name": "*", "namespace": "*"}, sources=anyone),
            entry("ProxyDefaults", "global", config={"protocol": "grpc"}),
            entry("Mesh", "mesh", allowEnablingPermissiveMutualTLS=True),
        ]
        other.apply(*ignored)
        for it in ignored:
            holds(other.condition(f"{it['kind']}/{it['metadata']['name']}", "Synced", "False")["message"], "move")
        redirect = entry("ServiceResolver", "db", redirect={"service": "my-app", "namespace": other.name})
        router = entry(
            "ServiceRouter",
            "my-app",
            routes=[{"destination": {"prefixRewrite": "/pod"}, "match": {"http": {"pathExact": "/"}}}],
        )
        other.enforce(http("my-app"), http("db"), redirect, router)

        other.reaches(
            "my-app", f"http://my-app.{space.name}:8080/caller", f"URI=spiffe://cluster.local/ns/{other.name}/"
        )
        holds(other.call("my-app", f"http://db.{space.name}:8080/"), "403")
        holds(other.call("my-app", f"http://{space.address('db')}:8080/"), "403")
        same(space.tally("db", "http://my-app:8080/", 100), {"200 v1": 100})
        same(space.tally("my-app", "http://db:8080/pod", 20), {"200 db": 20})
    finally:
        run("kubectl", "delete", "namespace", other.name, "--wait=false")


@scenario
def the_feed_takes_only_a_token_made_for_it_and_for_a_pod(space: Namespace) -> None:
    space.start(pod("app"))
    sidecar = next(it for it in space.get("pod/app")["spec"]["initContainers"] if it["name"] == "pointsman")
    to_pod = ["--bound-object-kind=Pod", "--bound-object-name=app"]
    cases = {
        "other-audience": (to_pod, "not valid for the audience"),
        "no-pod": (["--audience=pointsman"], "not bound to a pod"),
    }
    for name, (flags, _) in cases.items():
        space.kubectl(
            "create",
            "secret",
            "generic",
            name,
            f"--from-literal=token={space.kubectl('create', 'token', 'default', *flags)}",
        )
        own = {key: sidecar[key] for key in ("image", "command", "env")}
        mounts = [it for it in sidecar["volumeMounts"] if it["name"] == "pointsman-token"]
        bare = template(
            name, "v1", {"connect-inject": "false"}, args=[], readinessProbe=None, volumeMounts=mounts, **own
        )
        space.apply(pod(name, bare, volumes=[{"name": "pointsman-token", "secret": {"secretName": name}}]))
    for name, (_, why) in cases.items():
        space.logs(name, why)


@scenario
def an_entry_that_means_less_than_in_consul_says_so(space: Namespace) -> None:
    everyone = entry("ServiceIntentions", "all", destination={"name": "*"}, sources=[{"name": "*", "action": "allow"}])
    # Every cluster has a Service of this name, in the namespace `default`.
    space.enforce(everyone, http("kubernetes"))
    notes = space.condition("serviceintentions/all", "Synced")["message"]
    holds(notes, "`*` covers only this namespace")
    holds(notes, f"the source `*` covers only {space.name}")
    holds(space.condition("servicedefaults/kubernetes", "Synced")["message"], "sharedNamespaces")
    space.apply({**everyone, "metadata": {"name": "later"}})
    same(space.condition("serviceintentions/later", "Synced", "False")["reason"], "Duplicate")


@scenario
def a_slip_that_gets_past_the_webhook_keeps_the_denies(space: Namespace) -> None:
    sources = [{"name": "*", "action": "deny"}]
    space.start(pod("app"), service("db", "app"))
    space.enforce(http("db"), entry("ServiceIntentions", "db", destination={"name": "db"}, sources=sources))
    holds(space.call("app", "http://db:8080/"), "403")
    apply_unvalidated(space, entry("ServiceIntentions", "db", sources=sources))
    holds(space.condition("serviceintentions/db", "Synced", "False")["message"], "the name is missing")
    holds(space.call("app", "http://db:8080/"), "403")
