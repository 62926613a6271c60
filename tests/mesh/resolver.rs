//! ServiceResolver: subsets, redirects and failover.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn filters_choose_a_subsets_instances() {
    let mesh = Mesh::new("http").await;
    let _blue = mesh.service("api").with("tags: [blue], meta: {version: 1.4.0, pod-name: a}").start().await;
    let _green = mesh.service("api").with("tags: [green, beta], meta: {version: v2-rc1}").start().await;
    let _bare = mesh.service("api").start().await;
    let web = mesh.caller("api").await;
    assert_eq!(web.tally(9).await.sources(), ["api-1", "api-2", "api-3"]);

    let cases: [(_, &[_]); 7] = [
        ("Service.Meta.version == 1.4.0", &["api-1"]),
        ("Service.Meta.version != v2-rc1", &["api-1", "api-3"]),
        ("beta in Service.Tags or Service.Tags is empty", &["api-2", "api-3"]),
        ("Service.Meta.version matches `^v`", &["api-2"]),
        (r#"Service.Meta["pod-name"] == "a" and not (Service.Tags contains beta)"#, &["api-1"]),
        ("version not in Service.Meta", &["api-3"]),
        ("Service.ID == nobody", &["no-healthy-instance"]),
    ];
    for (filter, expected) in cases {
        let resolver = format!("defaultSubset: chosen, subsets: {{chosen: {{filter: '{filter}'}}}}");
        web.admin.reloads(|| mesh.entry("ServiceResolver", "api", &resolver)).await;
        assert_eq!(web.tally(9).await.sources(), expected, "{filter}");
    }
}

#[tokio::test]
async fn a_redirect_leads_to_another_service_and_its_subset() {
    let mesh = Mesh::new("http").await;
    let _instances = mesh.two_versions().await;
    mesh.entry("ServiceResolver", "oldest", "redirect: {service: older}");
    mesh.entry("ServiceResolver", "older", "redirect: {service: api, serviceSubset: v2}");
    assert_eq!(mesh.caller("oldest").await.tally(10).await.sources(), ["api-2"]);
}

#[tokio::test]
async fn failover_tries_its_targets_in_order_and_returns() {
    let mesh = Mesh::new("http").await;
    let [v1, v2] = &mesh.two_versions().await;
    let _backup = mesh.service("backup").start().await;
    mesh.subsets("api", "defaultSubset: v1, failover: {v1: {targets: [{serviceSubset: v2}, {service: backup}]}}");
    let web = mesh.caller("api").await;
    assert_eq!(web.tally(10).await.sources(), ["api-1"]);

    v1.deregister_from(&mesh, "config");
    web.settles_on(&["api-2"]).await;
    v2.deregister_from(&mesh, "config");
    web.settles_on(&["backup-1"]).await;
    web.admin.counts("failovers_total", 40).await;
    let _new = mesh.service("api").version("v1").start().await;
    web.settles_on(&["api-3"]).await;
}

#[tokio::test]
async fn failover_in_the_older_form_takes_over_from_a_dead_instance_with_no_failed_request() {
    let mesh = Mesh::new("http").await;
    mesh.entry("ServiceResolver", "api", "failover: {'*': {service: backup}}");
    let _backup = mesh.service("backup").start().await;
    let (web, api) = mesh.pair().await;
    assert_eq!(web.tally(10).await.sources(), ["api-1"]);
    drop(api);
    assert_eq!(web.tally(10).await.sources(), ["backup-1"]);
}

#[tokio::test]
async fn failover_and_redirects_reach_another_datacenter() {
    let mesh = Mesh::new("http").await;
    mesh.run("ca issue api --datacenter dc2 --certs far-certs --ca certs.ca").await.success();
    mesh.write("far/defaults.yaml", &Mesh::document("ServiceDefaults", "api", "", "protocol: http"));
    let far = mesh.service("api").config("far").certs("far-certs").start().await;
    // What `/v1/health/connect/api?dc=dc2` answers.
    let saved = json!([{
        "Node": {"Node": "far", "Address": far.inbound.ip(), "Datacenter": "dc2"},
        "Service": {
            "Kind": "connect-proxy", "ID": "api-1-sidecar-proxy", "Service": "api-sidecar-proxy",
            "Port": far.inbound.port(), "Proxy": {"DestinationServiceName": "api", "DestinationServiceID": "api-1"},
        },
        "Checks": [],
    }]);
    mesh.write("config/dc2.json", &saved.to_string());
    let web = mesh.caller("api").await;
    web.get("/").await.assert_error(503, "no-healthy-instance");

    for resolver in [
        "failover: {'*': {datacenters: [dc3, dc2]}}",
        "failover: {'*': {targets: [{datacenter: dc2}]}}",
        "redirect: {datacenter: dc2}",
    ] {
        web.admin.reloads(|| mesh.entry("ServiceResolver", "api", resolver)).await;
        assert_eq!(web.get("/").await.from(), far.id, "{resolver}");
    }
}
