//! `chain`, `instances` and `explain`, from files.

use serde_json::{Value, json};

use crate::support::*;

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn chain_draws_the_example() {
    let expected = r#"my-app (http)
├─ route 0: header x-user-group is "beta"
│  └─ 100% subset v2 of my-app in dc1  where Service.Meta.version == "v2"  (1 instance)
└─ everything else
   ├─ 90% subset v1 of my-app in dc1  where Service.Meta.version == "v1"  (3 instances)
   └─ 10% subset v2 of my-app in dc1  where Service.Meta.version == "v2"  (1 instance)
"#;
    assert_eq!(Folder::canary().run(&["chain", "my-app"]).stdout, expected);
}

#[test]
fn operands_may_follow_the_paths_and_wrong_usage_exits_with_2() {
    let folder = Folder::canary();
    let config = folder.path("");
    let run = |arguments: &[&str]| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_pointsman"));
        command.env_clear().args(arguments).output().unwrap().status.code()
    };
    assert_eq!(run(&["instances", "--config", config.to_str().unwrap(), "my-app"]), Some(0));
    assert_eq!(run(&["check", config.to_str().unwrap()]), Some(0));
    assert_eq!(run(&["check", "no-such-folder"]), Some(1));
    assert_eq!([run(&["check"]), run(&["chain", "my-app"]), run(&["explain"])], [Some(2); 3]);
}

#[test]
fn a_misspelt_service_gets_the_likely_name() {
    for arguments in [["chain", "my-ap"], ["instances", "my-ap"], ["explain", "http://my-ap/"]] {
        assert!(Folder::canary().run(&arguments).stderr.contains("did you mean `my-app`?"), "{arguments:?}");
    }
}

#[test]
fn instances_lists_what_a_filter_selects() {
    let run = Folder::canary().run(&["instances", "my-app", "--filter", "Service.Meta.version == v2"]);
    assert!(run.stdout.contains("my-app-4") && run.stdout.ends_with("1 of 4 selected\n"), "{run:?}");
}

#[test]
fn explain_says_why_routes_missed_and_who_is_in_and_out() {
    let folder = Folder::canary();
    folder.replace("services.yaml", "port: 8081", "port: 8081\n    check: {ttl: 5s, status: critical}");
    folder.replace("services.yaml", "    connect: { sidecar_service: { port: 21002 } }\n", "");
    let answer = folder.json(&["explain", "-H", "x-user-group: Beta", "http://my-app.service.consul/a?b"]);
    assert_eq!(answer["missed"][0]["why"], "header x-user-group is \"Beta\"");
    assert_eq!(column(&answer["route"]["splits"], "chance"), json!([90.0, 10.0]));
    let whys = column(&answer["route"]["splits"][0]["targets"][0]["instances"], "why");
    assert_eq!(
        whys,
        json!(["a health check is critical", "weight 1", "it has no sidecar", "the filter does not select it"])
    );

    let text = folder.run(&["explain", "-H", "X-User-Group:beta", "127.0.0.1:9191", "--for", "web-1"]).stdout;
    for part in ["from web to my-app", "route 0 matched", "in  my-app-4", answer["version"].as_str().unwrap()] {
        assert!(text.contains(part), "no {part} in {text}");
    }
    assert!(folder.run(&["explain", "--local", "my-app"]).stdout.contains("in  my-app-2 at 127.0.0.1:8082"));
}

#[test]
fn explain_follows_failover_redistribution_and_stickiness() {
    let folder = Folder::canary();
    let splits =
        |arguments: &[&str]| folder.json(&[&["explain", "my-app"], arguments].concat())["route"]["splits"].clone();
    let annotate = |annotation: &str| folder.write("splitter.yaml", splitter("my-app", 10).replace("{}", annotation));
    annotate("{pointsman-sticky: 'cookie:user'}");
    let mut pinned = column(&splits(&["-H", "Cookie: user=ann"]), "chance").as_array().unwrap().clone();
    pinned.sort_by_key(Value::to_string);
    assert_eq!(pinned, [0.0, 100.0]);

    folder.replace("services.yaml", "version: v2", "version: v3");
    annotate("{pointsman-redistribute: 'true'}");
    assert_eq!(column(&splits(&[]), "chance"), json!([100.0, 0.0]));

    let failover = format!("{SUBSETS}, failover: {{v2: {{targets: [{{datacenter: dc2}}, {{serviceSubset: v1}}]}}}}");
    folder.write("resolver.yaml", entry("ServiceResolver", "my-app", &failover));
    assert_eq!(column(&splits(&[])[1]["targets"], "serving"), json!([false, false, true]));
}

#[test]
fn explain_judges_the_request_as_the_callee_will_see_it() {
    let folder = Folder::canary();
    let own = "destination: {name: my-app}, sources: [{name: '*', action: deny}, {name: web, permissions: [
        {action: deny, http: {pathPrefix: /admin}}, {action: allow, http: {methods: [GET]}}]}]";
    let all = "destination: {name: '*'}, sources: [{name: ops, action: allow}]";
    let rewrite = "routes: [{match: {http: {pathPrefix: /old}}, destination: {prefixRewrite: /admin}}]";
    folder.write("intentions.yaml", entry("ServiceIntentions", "a", own) + &entry("ServiceIntentions", "b", all));
    folder.write("router.yaml", entry("ServiceRouter", "my-app", rewrite));
    for (arguments, allowed, intention) in [
        ("--from web my-app/", true, "web => my-app"),
        ("--from web my-app/x/../admin", false, "web => my-app"),
        ("--from web my-app/old", false, "web => my-app"),
        ("--from web -X POST my-app/", true, "web => my-app"),
        ("--from web -X POST my-app/ --default-intention deny", false, "web => my-app"),
        ("--from ops my-app/", false, "* => my-app"),
        ("--from shop/web my-app/", false, "* => my-app"),
        ("--from ops web/ --default-intention deny", true, "ops => *"),
        ("--from web my-app/admin --for my-app-1", false, "web => my-app"),
    ] {
        let answer = folder.json(&["explain"].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>());
        let verdict = &answer["route"]["splits"][0]["intention"];
        assert_eq!((&verdict["allowed"], &verdict["intention"]), (&allowed.into(), &intention.into()), "{arguments}");
    }
}
