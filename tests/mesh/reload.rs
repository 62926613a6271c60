//! Changing the configuration under a running sidecar.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::Signal;

use crate::support::*;
use crate::websocket;

fn splitter(canary: u32) -> String {
    Mesh::document("ServiceSplitter", "api", "", &Mesh::splits(canary))
}

/// Everything goes to `api-1`, until a splitter says otherwise.
async fn stable(mesh: &Mesh) -> (Instance, [Instance; 2]) {
    let instances = mesh.two_versions().await;
    mesh.subsets("api", "defaultSubset: v1");
    let web = mesh.caller("api").await;
    assert_eq!(web.tally(20).await.sources(), ["api-1"]);
    (web, instances)
}

#[tokio::test]
async fn a_hundred_changes_under_load_fail_no_request_and_close_no_connection() {
    let mesh = Mesh::new("http").await;
    mesh.entry("ServiceDefaults", "db", "protocol: tcp");
    let (db, chat) = (mesh.service("db").start().await, mesh.service("chat").start().await);
    db.app.take_over().await.echo();
    websocket::echo(&chat).await;
    let instances = mesh.two_versions().await;
    mesh.split("api", 50);
    let web = mesh.service("web").upstream("api").upstream("db").upstream("chat").flags("--workers 1").start().await;
    let (mut tcp, mut socket) = (Raw::connect(web.upstreams[1]).await, websocket::open(web.upstreams[2], "/").await);
    tcp.assert_echoes().await;
    let load = Load::mixed(web.upstream()).await;

    for canary in 0..100 {
        if canary == 50 {
            mesh.entry("ServiceSplitter", "api", "splits: [{wieght: 100, serviceSubset: v1}]");
            web.sidecar.logs("wieght").await;
            assert!(web.sidecar.log().contains("ServiceSplitter-api.yaml"));
            load.advance(20).await;
        }
        let change = || {
            mesh.split("api", canary);
            mesh.route("api", &format!("requestHeaders: {{set: {{x-table: '{canary}'}}}}"));
            mesh.route("chat", &format!("requestTimeout: {}s", canary + 1));
            mesh.subsets("api", &format!("defaultSubset: v{}", canary % 2 + 1));
        };
        web.admin.reloads(change).await;
    }

    load.finish().await.assert_no_failure();
    tcp.assert_echoes().await;
    websocket::assert_echoes(&mut socket).await;
    for instance in instances {
        assert_eq!(instance.admin.counts("connections_opened_total kind=peer", 1).await, 1, "the link was not kept");
        // A pause in an instance's traffic costs a new connection, and a lost pool one or more at each change.
        assert!(instance.app.connections() < 50, "the pool was not kept: {}", instance.app.connections());
    }
}

#[tokio::test]
async fn a_file_may_be_created_saved_in_place_renamed_over_and_deleted() {
    let mesh = Mesh::new("http").await;
    let (web, _instances) = stable(&mesh).await;
    let path = mesh.path("config/later/deeper/splitter.yaml");

    mesh.write("config/later/deeper/splitter.yaml", &splitter(100));
    web.settles_on(&["api-2"]).await;
    fs::write(&path, splitter(0)).unwrap();
    web.settles_on(&["api-1"]).await;
    mesh.write("config/later/deeper/splitter.yaml", &splitter(100));
    web.settles_on(&["api-2"]).await;
    fs::remove_file(&path).unwrap();
    web.settles_on(&["api-1"]).await;
}

#[tokio::test]
async fn a_config_maps_symlink_swap_is_followed() {
    let mesh = Mesh::new("http").await;
    let publish = |generation: u32, canary| {
        mesh.write(&format!("config/..{generation}/splitter.yaml"), &splitter(canary));
        symlink(format!("..{generation}"), mesh.path("config/..data_tmp")).unwrap();
        fs::rename(mesh.path("config/..data_tmp"), mesh.path("config/..data")).unwrap();
        let _ = fs::remove_dir_all(mesh.path(&format!("config/..{}", generation - 1)));
    };
    publish(1, 0);
    symlink("..data/splitter.yaml", mesh.path("config/splitter.yaml")).unwrap();
    let (web, _instances) = stable(&mesh).await;

    publish(2, 100);
    web.settles_on(&["api-2"]).await;
    publish(3, 0);
    web.settles_on(&["api-1"]).await;
}

#[tokio::test]
async fn sighup_reads_a_change_that_no_event_announces() {
    let mesh = Mesh::new("http").await;
    // A write through a hard link in another folder tells nobody who watches `config`.
    mesh.write("elsewhere/splitter.yaml", &splitter(0));
    fs::hard_link(mesh.path("elsewhere/splitter.yaml"), mesh.path("config/splitter.yaml")).unwrap();
    let (web, _instances) = stable(&mesh).await;
    let mut client = web.http1().await;

    fs::write(mesh.path("elsewhere/splitter.yaml"), splitter(100)).unwrap();
    web.sidecar.signal(Signal::HUP);
    eventually("v2 answers", async || client.send(get("/")).await.from() == "api-2").await;
}

#[tokio::test]
async fn an_emptied_or_broken_file_leaves_the_last_good_chain() {
    let mesh = Mesh::new("http").await;
    let (web, _instances) = stable(&mesh).await;
    let sum_is_off = splitter(40).replace("60", "50");
    for broken in ["", "spec: [unclosed", &sum_is_off, &splitter(0).replace("v1", "v9")] {
        mesh.write("config/splitter.yaml", &splitter(100));
        eventually("all is well", async || web.admin.problems().await.is_empty()).await;
        web.settles_on(&["api-2"]).await;

        fs::write(mesh.path("config/splitter.yaml"), broken).unwrap();
        eventually("the file is named", async || web.admin.problems().await.contains("splitter.yaml")).await;
        assert_eq!(web.tally(20).await.sources(), ["api-2"], "after {broken:?}");
        assert!(web.admin.is_ready().await);
    }
}

#[tokio::test]
async fn a_broken_chain_holds_back_neither_its_instances_nor_other_services() {
    let mesh = Mesh::new("http").await;
    let (_instances, _cart) = (mesh.two_versions().await, mesh.service("cart").start().await);
    mesh.split("api", 100);
    let web = mesh.service("web").upstream("api").upstream("cart").start().await;
    mesh.entry("ServiceSplitter", "api", "splits: [{weight: 100, serviceSubset: missing}]");
    web.sidecar.logs("missing").await;

    let _added = mesh.service("api").version("v2").start().await;
    web.settles_on(&["api-2", "api-3"]).await;
    mesh.route("cart", "responseHeaders: {set: {x-new: yes}}");
    eventually("cart changes", async || get("/").send_to(web.upstreams[1]).await.header("x-new") == "yes").await;
}

#[tokio::test]
async fn entries_may_be_applied_and_deleted_in_any_order() {
    let mesh = Mesh::new("http").await;
    mesh.remove("ProxyDefaults", "global");
    let _instances = mesh.two_versions().await;
    mesh.remove("ServiceResolver", "api");
    let web = mesh.caller("api").await;
    let kinds = ["ServiceDefaults", "ServiceResolver", "ServiceSplitter", "ServiceRouter"];
    let apply = |kind| match kind {
        "ServiceDefaults" => mesh.entry(kind, "api", "protocol: http"),
        "ServiceResolver" => mesh.subsets("api", ""),
        "ServiceSplitter" => mesh.split("api", 100),
        _ => mesh.entry(kind, "api", "routes: [{match: {http: {pathPrefix: /old}}, destination: {serviceSubset: v1}}]"),
    };
    // Every step is either taken up or reported.
    let step = async |change: &dyn Fn()| {
        let state = async || (web.admin.version().await, web.admin.problems().await);
        let before = state().await;
        change();
        eventually("the step is noticed", async || state().await != before).await;
    };
    let (empty, mut complete) = (web.admin.version().await, Vec::new());

    // Each kind comes in each place, and both before and after each other kind.
    for order in [[0, 1, 3, 2], [1, 2, 0, 3], [2, 3, 1, 0], [3, 0, 2, 1]] {
        for kind in order {
            step(&|| apply(kinds[kind])).await;
        }
        // A reload updates the version and the problems separately, so `step` can return before its own reload.
        eventually("the router is in force", async || web.get("/old").await.from() == "api-1").await;
        eventually("no problem is reported", async || web.admin.problems().await.is_empty()).await;
        web.settles_on(&["api-2"]).await;
        assert_eq!(web.get("/old").await.from(), "api-1");
        assert_eq!(web.admin.problems().await, "");
        complete.push(web.admin.version().await);
        for kind in order {
            step(&|| mesh.remove(kinds[kind], "api")).await;
        }
        eventually("the first table is back", async || web.admin.version().await == empty).await;
    }
    assert!(complete.iter().all(|version| *version == complete[0]), "{complete:?}");
}

#[tokio::test]
async fn linked_services_change_protocol_one_at_a_time() {
    let mesh = Mesh::new("http").await;
    let _api = mesh.service("api").start().await;
    let next = mesh.service("next").start().await;
    mesh.route("api", "service: next");
    let web = mesh.caller("api").await;

    mesh.entry("ServiceDefaults", "api", "protocol: grpc");
    eventually("the mismatch is reported", async || web.admin.problems().await.contains("protocol")).await;
    assert_eq!(web.get("/").await.from(), next.id);
    mesh.entry("ServiceDefaults", "next", "protocol: grpc");
    eventually("all is well", async || web.admin.problems().await.is_empty()).await;
    let over_http2 = async || {
        assert_eq!(web.http2().await.send(grpc("/Call")).await.from(), next.id);
        next.app.last().version == http::Version::HTTP_2
    };
    eventually("the application gets HTTP/2", over_http2).await;
}

#[tokio::test]
async fn a_new_upstream_gets_a_listener_and_a_removed_one_loses_it() {
    let mesh = Mesh::new("http").await;
    let (mut web, _api) = mesh.pair().await;
    let (old, new) = (web.upstream(), mesh.net.address());
    web.definition["connect"]["sidecar_service"]["proxy"]["upstreams"][0]["local_bind_port"] = new.port().into();
    web.register_in(&mesh, "config");
    let listens = async |address| tokio::net::TcpStream::connect(address).await.is_ok();
    eventually("the listener has moved", async || listens(new).await && !listens(old).await).await;
    get("/").send_to(new).await.assert_ok();
}

/// As when a Service's selector changes: each sidecar hears of it at its own time.
#[tokio::test]
async fn a_request_waits_while_its_callee_and_its_caller_disagree_on_who_serves() {
    let mesh = Mesh::new("http").await;
    mesh.write("callee/defaults.yaml", &mesh.read("config/ProxyDefaults-global.yaml"));
    let old = mesh.service("api").config("callee").start().await;
    old.register_in(&mesh, "config");
    let web = mesh.caller("api").await;
    let serve_as = |name: &str| {
        mesh.write("callee/api-1.json", &mesh.read("config/api-1.json").replace("\"api\"", &format!("\"{name}\"")))
    };
    let new = mesh.service("api").config("elsewhere");
    mesh.write("elsewhere/defaults.yaml", &mesh.read("config/ProxyDefaults-global.yaml"));
    let new = new.start().await;
    let refusals = async || old.admin.metrics().await.sum("errors_total reason=not-ready");

    let callee_catches_up = || serve_as("api");
    let caller_catches_up = || {
        new.register_in(&mesh, "config");
        old.deregister_from(&mesh, "config");
    };
    for (catch_up, expected) in [(&callee_catches_up as &dyn Fn(), "api-1"), (&caller_catches_up, "api-2")] {
        old.admin.reloads(|| serve_as("other")).await;
        let before = refusals().await;
        let meanwhile = async {
            eventually("the request is refused", async || refusals().await > before).await;
            catch_up();
        };
        assert_eq!(tokio::join!(web.send(post("/", "order")), meanwhile).0.from(), expected);
    }
    assert_eq!(old.app.requests() + new.app.requests(), 2);
}
