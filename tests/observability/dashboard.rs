//! The dashboard in a real browser.

use rustix::process::Signal;
use serde_json::json;

use crate::browser::Page;
use crate::support::*;

const FITS: &str = "document.documentElement.scrollWidth <= innerWidth";

async fn explain(page: &mut Page, headers: &str) {
    let form = "document.forms.question";
    page.eval(&format!("{form}.elements.headers.value = {}; {form}.querySelector('button').click()", json!(headers)))
        .await;
}

#[tokio::test]
async fn it_follows_a_canary_and_explains_a_request() {
    let mesh = Mesh::new("http").await;
    let [_stable, canary] = &mesh.two_versions().await;
    mesh.split("api", 0);
    let beta = "{match: {http: {header: [{name: x-group, exact: beta}]}}, destination: {serviceSubset: v2}}";
    mesh.entry("ServiceRouter", "api", &format!("routes: [{beta}]"));
    let web = mesh.caller("api").await;
    let mut page = Page::open(&mesh, web.admin).await;
    page.shows("#chain", &[r#"header x-group is "beta""#, "Service.Meta.version == v2", "api-1", "api-2"]).await;
    assert_eq!(page.eval("document.querySelectorAll('#tracks path').length").await, 8);

    let load = Load::start(web.upstream(), 1, |_| get("/delay/20")).await;
    page.shows("tbody tr", &["v1 100% 100%"]).await;
    drop(load);
    canary.app.script(|_| Answer::status(500));
    web.send(get("/").header("x-group", "beta")).await;
    page.shows("tbody tr:last-child .bad", &["100%"]).await;
    assert_eq!(
        page.eval("[...document.querySelectorAll('.curve')].every(curve => curve.getAttribute('d'))").await,
        true
    );

    explain(&mut page, "").await;
    page.shows("#answer", &["missed route 0", "header x-group is absent", "matched route 1"]).await;
    explain(&mut page, "x-group: beta").await;
    page.shows("#answer", &["matched route 0", "subset v2 of api", "api-2", "allowed"]).await;
    page.shows(".route.faded", &["everything else"]).await;

    mesh.entry("ServiceSplitter", "api", "splits: [{weight: 7}]");
    page.shows("#alerts", &["refused", "ServiceSplitter-api.yaml"]).await;
    mesh.split("api", 25);
    page.shows("#fixed", &["was fixed"]).await;
    page.shows("#chain", &["75% v1 25% v2"]).await;

    let progress =
        json!({"name": "api", "phase": "Paused", "step": 2, "steps": 6, "weight": 25, "message": "<i>pause"});
    mesh.annotated("ServiceSplitter", "api", &format!("pointsman-rollout: '{progress}'"), &Mesh::splits(25));
    page.shows("#rollouts", &["Paused Rollout api <i>pause", "step 2 of 6", "canary at 25%"]).await;

    let background = "getComputedStyle(document.body).backgroundColor";
    let light = page.eval(background).await;
    page.call("Emulation.setEmulatedMedia", json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]}))
        .await;
    assert_ne!(page.eval(background).await, light);
    page.resize(360).await;
    assert_eq!(page.eval(FITS).await, true);

    page.eval("document.querySelector('nav a:last-child').click()").await;
    page.shows("#summary", &["web inbound"]).await;
    assert_eq!(page.complaints, [""; 0]);
    web.sidecar.signal(Signal::KILL);
    page.shows("#alerts", &["does not answer"]).await;
}

#[tokio::test]
async fn a_gateway_shows_a_backends_split_apart_from_its_other_routes() {
    let mesh = Mesh::without_ca("http");
    mesh.subsets("api", "");
    let progress = "pointsman-rollout: '{\"name\": \"api\", \"phase\": \"Degraded\"}'";
    mesh.annotated("ServiceSplitter", "api", progress, &Mesh::splits(0));
    let beta = "{match: {http: {header: [{name: x-group, exact: beta}]}}, destination: {serviceSubset: v2}}";
    mesh.entry("ServiceRouter", "api", &format!("routes: [{beta}]"));
    let _apps = [mesh.service("api").version("v1"), mesh.service("api").version("v2"), mesh.service("cart")]
        .map(|service| service.with("connect: null").start_app());
    let rule =
        |path, to| format!("{{matches: [{{path: {{value: {path}}}}}], backendRefs: [{{name: {to}, port: 80}}]}}");
    mesh.http_route("shop", &[rule("/api", "api"), rule("/lost", "nobody"), rule("/", "cart")].join(", "));
    let edge = mesh.edge("").await;
    let _load = Load::start(edge.http(), 1, |id| get(if id % 2 == 0 { "/api" } else { "/delay/20" })).await;

    let mut page = Page::open(&mesh, edge.admin).await;
    page.shows("#chain", &["path is /api", r#"if header x-group is "beta""#, "nobody", "cart-1"]).await;
    page.shows("#subsets", &["api · v1 100% 100%", "api · v2 also by route 1 0% 0%", "cart by route 2 – –"]).await;
    page.shows("#rollouts", &["Degraded Rollout api"]).await;
    explain(&mut page, "").await;
    page.shows("#answer", &["matched route 2", "backend", "cart-1"]).await;
    assert_eq!(page.eval("document.querySelectorAll('.route.faded').length").await, 2);
    assert_eq!(page.complaints, [""; 0]);
}

#[tokio::test]
async fn markup_in_names_stays_text() {
    let markup = format!("<img src=x onerror=alert(1)>{}&amp;#%", "long".repeat(20));
    let mesh = Mesh::without_ca("http");
    for name in ["api", &markup] {
        let instance =
            json!({"name": name, "id": format!("{name}-1"), "address": mesh.net.ip, "port": mesh.net.address().port()});
        mesh.write(&format!("config/{}.json", name.len()), &json!({"service": instance}).to_string());
    }
    let route =
        json!({"match": {"http": {"header": [{"name": "x", "exact": markup}]}}, "destination": {"service": markup}});
    mesh.entry("ServiceRouter", "api", &format!("routes: [{route}]"));
    let local = mesh.local("").await;
    let mut page = Page::open(&mesh, local.admin).await;
    page.shows("nav", &[&markup]).await;

    page.eval("document.querySelector('nav a:last-child').click()").await;
    page.shows("#chain", &[&format!("header x is \"{markup}\""), &format!("{markup}-1")]).await;
    explain(&mut page, &format!("x: {markup}")).await;
    page.shows("#answer", &["matched route 0", &format!("{markup}-1")]).await;
    mesh.entry("ServiceDefaults", "api", &format!("protocol: {}", json!(markup)));
    page.shows("#alerts", &["<img src=x"]).await;
    page.resize(360).await;
    assert_eq!(page.eval(FITS).await, true);
    page.eval("document.querySelector('nav a').click()").await;
    page.shows("h1", &[&markup]).await;

    assert_eq!(page.eval("document.querySelectorAll('img').length").await, 1);
    assert_eq!(page.complaints, [""; 0]);
}
