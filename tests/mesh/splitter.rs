//! ServiceSplitter.

use crate::support::*;

#[tokio::test]
async fn nested_splits_across_services_multiply_their_weights() {
    let mesh = Mesh::new("http").await;
    let (_api, _old) = (mesh.two_versions().await, mesh.service("old").start().await);
    mesh.split("api", 25);
    let splits = "splits: [{weight: 80, service: api}, {weight: 20, service: old}, {weight: 0, service: never}]";
    mesh.entry("ServiceSplitter", "shop", splits);
    let tally = mesh.caller("shop").await.tally(1000).await;
    assert_eq!(tally.sources(), ["api-1", "api-2", "old-1"]);
    tally.assert_share("api-1", 60.0);
    tally.assert_share("api-2", 20.0);
}

#[tokio::test]
async fn in_nested_splits_the_inner_edit_wins_on_requests_and_the_outer_on_responses() {
    let mesh = Mesh::new("http").await;
    let api = mesh.service("api").start().await;
    for (name, value) in [("shop", "outer"), ("api", "inner")] {
        let edits = format!("{{set: {{x-by: {value}}}}}");
        let split = format!("{{weight: 100, service: api, requestHeaders: {edits}, responseHeaders: {edits}}}");
        mesh.entry("ServiceSplitter", name, &format!("splits: [{split}]"));
    }
    assert_eq!(mesh.caller("shop").await.get("/").await.header("x-by"), "outer");
    assert_eq!(api.app.last().header("x-by"), "inner");
}

#[tokio::test]
async fn an_empty_leg_answers_503_and_names_its_subset() {
    let mesh = Mesh::new("http").await;
    mesh.subsets("api", "");
    mesh.split("api", 50);
    let _stable = mesh.service("api").version("v1").start().await;
    let web = mesh.caller("api").await;
    let tally = web.tally(300).await;
    tally.assert_share("no-healthy-instance", 50.0);
    let failed = tally.of("no-healthy-instance") as u64;
    assert_eq!(web.admin.counts("errors_total subset=v2 reason=no-healthy-instance", failed).await, failed);

    web.admin.reloads(|| mesh.split("api", 100)).await;
    let reply = web.get("/").await;
    reply.assert_error(503, "no-healthy-instance");
    assert!(reply.text().contains("v2"), "{reply:?}");
    web.sidecar.logs("v2").await;
}

#[tokio::test]
async fn a_retry_stays_in_the_leg_that_was_drawn() {
    let mesh = Mesh::new("http").await;
    let [_stable, canary] = &mesh.two_versions().await;
    canary.app.script(|_| Answer::status(503));
    mesh.split("api", 50);
    mesh.route("api", "retryOnStatusCodes: [503]");
    let tally = mesh.caller("api").await.tally(60).await;
    assert!(tally.of("api-2") > 0);
    assert_eq!(canary.app.requests(), 2 * tally.of("api-2"));
}
