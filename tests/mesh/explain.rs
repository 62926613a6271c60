//! Asking a running sidecar why.

use crate::support::*;

#[tokio::test]
async fn a_live_sidecar_explains_the_route_the_instances_and_the_intention() {
    let mesh = Mesh::new("http").await;
    let [_stable, _canary] = &mesh.two_versions().await;
    let dead = mesh.service("api").version("v2").register();
    mesh.split("api", 10);
    let beta = "{match: {http: {header: [{name: x-group, exact: beta}]}}, destination: {serviceSubset: v2}}";
    mesh.entry("ServiceRouter", "api", &format!("routes: [{{match: {{http: {{pathPrefix: /missed}}}}}}, {beta}]"));
    mesh.intentions("api", "{name: web, action: allow}");
    let web = mesh.caller("api").await;
    assert_eq!(web.http1().await.tally(6, |_| get("/").header("x-group", "beta")).await.sources(), ["api-2"]);

    let live = mesh.run(&format!("explain --admin {} -H x-group:beta http://api/", web.admin.0)).await.success();
    let version = web.admin.version().await;
    for expected in ["/missed", "x-group", "Service.Meta.version == v2", "api-2", "web => api", &version] {
        assert!(live.contains(expected), "no {expected:?} in:\n{live}");
    }
    assert!(live.lines().any(|line| line.contains(&dead.id) && line.contains("refused")), "{live}");

    let split = mesh.run(&format!("explain --admin {} http://api/", web.admin.0)).await.success();
    assert!(split.contains("90") && split.contains("api-1"), "{split}");
}

#[tokio::test]
async fn a_failure_has_the_same_reason_in_the_reply_the_log_and_the_metrics() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    api.app.stop().await;
    web.get("/").await.assert_error(503, "app-unreachable");
    for (instance, direction) in [(&web, "outbound"), (&api, "inbound")] {
        instance.sidecar.logs("app-unreachable").await;
        instance
            .admin
            .counts(&format!("errors_total direction={direction} service=api reason=app-unreachable"), 1)
            .await;
    }
}
