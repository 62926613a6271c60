//! Who may call what.

use crate::support::*;

const ALLOW_THE_REST: &str = "{action: allow, http: {pathPrefix: /}}";

async fn guarded(mesh: &Mesh, deny: &str) -> (Instance, Instance) {
    mesh.intentions(
        "api",
        &format!("{{name: web, permissions: [{{action: deny, http: {{{deny}}}}}, {ALLOW_THE_REST}]}}"),
    );
    mesh.pair().await
}

#[tokio::test]
async fn the_most_specific_intention_decides() {
    let mesh = Mesh::new("http").await;
    let api = mesh.service("api").flags("--default-intention deny").start().await;
    let web = mesh.caller_of(&api).await;
    let mut client = web.http1().await;
    client.send(get("/")).await.assert_error(403, "denied");
    assert_eq!(api.app.connections(), 0);

    let steps = [
        ("*", "{name: '*', action: allow}", 200),
        ("*", "{name: '*', action: allow}, {name: web, action: deny}", 403),
        ("api", "{name: '*', action: allow}", 200),
        ("api", "{name: '*', action: allow}, {name: web, action: deny}", 403),
        ("api", "{name: '*', action: deny}, {name: web, action: allow}", 200),
        ("api", "{name: '*', action: deny}, {name: webby, action: allow}", 403),
    ];
    for (destination, sources, status) in steps {
        api.admin.reloads(|| mesh.intentions(destination, sources)).await;
        assert_eq!(client.send(get("/")).await.status, status, "{sources} to {destination}");
    }
}

#[tokio::test]
async fn the_first_matching_permission_decides_and_otherwise_the_default() {
    let mesh = Mesh::new("grpc").await;
    let permissions = "{action: deny, http: {pathExact: /open/secret}}, \
        {action: allow, http: {pathPrefix: /open, methods: [GET]}}, {action: allow, http: {pathRegex: '/u/[0-9]+'}}";
    mesh.intentions("api", &format!("{{name: '*', action: allow}}, {{name: web, permissions: [{permissions}]}}"));
    let _api = mesh.service("api").flags("--default-intention deny").start().await;
    let web = mesh.caller("api").await;
    let mut client = web.http2().await;
    for (path, status) in [("/open/x", 200), ("/open/secret?a", 403), ("/u/1", 200), ("/u/1x", 403), ("/", 403)] {
        assert_eq!(client.send(get(path)).await.status, status, "{path}");
    }
    let reply = client.send(grpc("/open/x")).await;
    assert_eq!((reply.from(), &*reply.grpc_status()), ("denied", "7"));
}

#[tokio::test]
async fn a_new_deny_ends_open_connections_and_streams() {
    let mesh = Mesh::new("http").await;
    mesh.entry("ServiceDefaults", "db", "protocol: tcp");
    let (db, _api) = (mesh.service("db").start().await, mesh.service("api").start().await);
    let listener = db.app.take_over().await;
    let web = mesh.service("web").upstream("db").upstream("api").start().await;
    let (mut tunnel, mut far_end) = tokio::join!(web.raw(), listener.accept());
    let stream = Client::http1(web.upstreams[1]).await.open(get("/drip/10000/20")).await;

    mesh.intentions("*", "{name: web, action: deny}");
    tunnel.assert_closed().await;
    far_end.assert_closed().await;
    assert!(Reply::read(stream).await.is_err());
    web.raw().await.assert_closed().await;
    assert!(tokio::time::timeout(ms(100), listener.accept()).await.is_err());
}

#[tokio::test]
async fn new_permissions_end_a_connection_from_when_the_service_spoke_tcp() {
    let mesh = Mesh::new("tcp").await;
    let (web, api) = mesh.pair().await;
    let listener = api.app.take_over().await;
    let (mut tunnel, mut far_end) = tokio::join!(web.raw(), listener.accept());

    api.admin.reloads(|| mesh.entry("ServiceDefaults", "api", "protocol: http")).await;
    mesh.intentions("api", "{name: web, permissions: [{action: deny, http: {pathPrefix: /admin}}]}");
    tunnel.assert_closed().await;
    far_end.assert_closed().await;
}

#[tokio::test]
async fn broken_intentions_never_widen_access() {
    let mesh = Mesh::new("http").await;
    mesh.intentions("api", "{name: web, action: deny}");
    let (web, api) = mesh.pair().await;
    mesh.intentions("api", "{name: web, action: alow}");
    api.sidecar.logs("alow").await;
    web.get("/").await.assert_error(403, "denied");
    mesh.write("config/ServiceIntentions-api.yaml", "");
    eventually("the empty file is reported", async || api.admin.problems().await.contains("empty")).await;
    web.get("/").await.assert_error(403, "denied");
}

#[tokio::test]
async fn a_rule_that_cannot_be_enforced_closes_the_service() {
    let mesh = Mesh::new("http").await;
    let spec = "destination: {name: api}, sources: [{name: web, action: allow}], jwt: {providers: [{name: okta}]}";
    mesh.entry("ServiceIntentions", "api", spec);
    let (web, api) = mesh.pair().await;
    web.get("/").await.assert_error(403, "denied");
    assert!(api.sidecar.log().to_lowercase().contains("jwt"));
}

#[tokio::test]
async fn no_spelling_of_a_path_beats_a_deny() {
    let mesh = Mesh::new("http").await;
    let (web, api) = guarded(&mesh, "pathPrefix: /admin").await;
    let direct = Identity::of(&mesh, "web").await.connector(&mesh);
    let spellings = r"/admin //admin /x/../admin /./admin /%61dmin /x/%2e%2e/admin /x/.%2E/admin /x/..;/admin /;x/admin
        /x%2f..%2fadmin /%2fadmin /x\..\admin /\admin /x%5c..%5cadmin /%00/../admin /x%00 /admin#x /x#/../admin
        /../admin /%%361dmin /;%2fx/admin /;%5cx/admin http://api/admin";
    for path in spellings.split_whitespace() {
        let request = format!("GET {path} HTTP/1.1\r\nHost: api\r\n\r\n");
        let mut inbound = Raw::over(api.dial_inbound(&direct).await.unwrap());
        inbound.send(&request).await;
        for reply in [inbound.reply().await, Raw::exchange(web.upstream(), &request).await] {
            assert!(matches!(reply.status, 400 | 403), "{path}: {reply:?}");
        }
    }
    assert_eq!(api.app.requests(), 0);

    for (sent, seen) in
        [("/admin/../public", "/public"), ("/%2561dmin", "/%2561dmin"), ("/a?/../admin", "/a?/../admin")]
    {
        web.get(sent).await.assert_ok();
        assert_eq!(api.app.last().target, seen);
    }
}

#[tokio::test]
async fn a_deny_on_a_header_applies_to_any_of_its_values() {
    let mesh = Mesh::new("http").await;
    let (web, _api) = guarded(&mesh, "header: [{name: x-role, exact: guest}]").await;
    for values in [&["guest"][..], &["guest", "guest"], &["staff", "guest"], &["staff,guest"], &["guest , staff"]] {
        let call = values.iter().fold(get("/"), |call, value| call.header("X-Role", value));
        assert_eq!(web.send(call).await.status, 403, "{values:?}");
    }
    web.send(get("/").header("x-role", "guests")).await.assert_ok();
}

#[tokio::test]
async fn a_deny_on_a_cookie_applies_to_any_of_its_values() {
    let mesh = Mesh::new("http").await;
    let (web, _api) = guarded(&mesh, "header: [{name: 'cookie:role', exact: guest}]").await;
    web.send(get("/").header("cookie", "role=staff; role=guest")).await.assert_error(403, "denied");
    web.send(get("/").header("cookie", "role=staff; was=guest")).await.assert_ok();
}

#[tokio::test]
async fn the_host_that_is_supplied_for_a_request_without_one_is_judged_too() {
    let mesh = Mesh::new("http").await;
    let (_web, api) = guarded(&mesh, "header: [{name: host, exact: public.test, invert: true}]").await;
    let direct = Identity::of(&mesh, "web").await.connector(&mesh);
    let mut inbound = Raw::over(api.dial_inbound(&direct).await.unwrap());
    inbound.send("GET / HTTP/1.0\r\n\r\n").await;
    inbound.reply().await.assert_error(403, "denied");
}

#[tokio::test]
async fn a_deny_can_look_inside_a_value_and_ignore_case() {
    let mesh = Mesh::new("http").await;
    let (web, _api) = guarded(&mesh, "header: [{name: x-role, contains: guest, ignoreCase: true}]").await;
    web.send(get("/").header("x-role", "a-GUEST-b")).await.assert_error(403, "denied");
    web.send(get("/").header("x-role", "staff")).await.assert_ok();
}

#[tokio::test]
async fn hosts_compare_without_case_and_conflicting_ones_get_nowhere() {
    let mesh = Mesh::new("http").await;
    let (web, api) = guarded(&mesh, "header: [{name: host, exact: admin.test}]").await;
    for head in [
        "GET / HTTP/1.1\r\nHost: ADMIN.test",
        "GET / HTTP/1.1\r\nHost: admin.test:80:80",
        "GET / HTTP/1.1\r\nHost: admin.test:]",
        "GET / HTTP/1.1\r\nHost: public.test\r\nHost: admin.test",
        "GET http://admin.test/ HTTP/1.1\r\nHost: public.test",
    ] {
        let reply = Raw::exchange(web.upstream(), format!("{head}\r\n\r\n")).await;
        assert!(matches!(reply.status, 400 | 403), "{head}: {reply:?}");
    }
    let mut frames = Frames::client(web.raw().await).await;
    let conflicting = Frames::request("GET", "/", &[("host", "admin.test")]);
    frames.send(Frames::HEADERS, Frames::END_HEADERS | Frames::END_STREAM, 1, &conflicting).await.unwrap();
    frames.next().await;
    assert_eq!(api.app.requests(), 0);
}
