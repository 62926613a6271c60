//! One configuration gives one result, in whichever format and however it was saved.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::*;

const ENTRY_FILES: [&str; 4] = ["defaults.yaml", "resolver.yaml", "splitter.yaml", "router.yaml"];

const ROUTER_HCL: &str = r#"
Kind = "service-router" # the beta rule
Name = "my-app"
Routes = [
  {
    Match {
      HTTP { Header = [{ Name = "x-user-group", Exact = "beta" },] }
    }
    /* a block inside a list item */
    Destination = { ServiceSubset = "v2" }
  },
]
"#;

const SPLITTER_HCL: &str = r#"
kind = "service-splitter"
name = "my-app"
splits { weight = "90" service_subset = "v1" }
splits { weight = 10.0 service_subset = "v2" } // repeated blocks make a list
"#;

const RESOLVER_HCL: &str = r#"
Kind = "service-resolver"
Name = "my-app"
Subsets "v1" { Filter = "Service.Meta.version == \"v1\"" }
Subsets { "v2" = { Filter = "Service.Meta.version == \"v2\"" } }
"#;

const DEFAULTS_JSON: &str = r#"// exported
{"Kind": "service-defaults", "Name": "my-app", "Protocol": "http", "MeshGateway": {}, "Expose": [{}],
 "Meta": null, "CreateIndex": 7, "ModifyIndex": 9}"#;

/// The version is a hash of all that was read.
fn version(folder: &Folder) -> Value {
    assert_eq!(folder.check(), [""; 0]);
    folder.json(&["explain", "http://my-app/"])["version"].clone()
}

fn native() -> Folder {
    let folder = without_entries().0;
    folder.write("router.hcl", ROUTER_HCL).write("splitter.hcl", SPLITTER_HCL);
    folder.write("resolver.hcl", RESOLVER_HCL).write("defaults.json", DEFAULTS_JSON);
    folder
}

fn without_entries() -> (Folder, [String; 4]) {
    let folder = Folder::canary();
    let texts = ENTRY_FILES.map(|name| folder.read(name));
    ENTRY_FILES.iter().for_each(|name| folder.remove(name));
    (folder, texts)
}

#[test]
fn native_hcl_and_json_in_any_spelling_equal_the_kubernetes_form() {
    assert_eq!(version(&native()), version(&Folder::canary()));
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(bytes).collect()
    }
    let savings: [fn(&str) -> Vec<u8>; 6] = [
        |text| format!("\u{feff}{text}").into(),
        |text| text.replace('\n', "\r\n").into(),
        |text| utf16(text, u16::to_le_bytes),
        |text| utf16(text, u16::to_be_bytes),
        |text| format!("\n# note\n{}", text.trim_end()).into(),
        |text| [b"# caf\xe9\n", text.as_bytes()].concat(),
    ];
    let expected = version(&Folder::canary());
    for save in savings {
        let folder = native();
        for name in ["services.yaml", "router.hcl", "defaults.json"] {
            folder.write(name, save(&folder.read(name)));
        }
        assert_eq!(version(&folder), expected);
    }
}

#[test]
fn a_slip_in_the_gateway_apis_group_is_not_taken_for_another_products_object() {
    let object = |group| format!("apiVersion: {group}/v1\nkind: Gateway\nmetadata: {{name: edge}}\nspec: {{}}\n");
    let folder = Folder::canary();
    folder.write("edge.yaml", object("networking.istio.io")).assert_finds(&[]);
    folder.write("edge.yaml", object("gateway.networking.k8s.com"));
    folder.assert_finds(&["error invalid-entry edge.yaml:1 apiVersion: expected the group gateway.networking.k8s.io"]);
}

#[test]
fn a_listeners_protocol_may_be_in_any_letter_case() {
    let [upper, lower] = ["HTTP", "http"].map(|protocol| {
        let folder = Folder::canary();
        let gateway = include_str!("../../config/gateway/gateway.yaml");
        folder.write("edge.yaml", gateway.replace("protocol: HTTP", &format!("protocol: {protocol}")));
        version(&folder)
    });
    assert_eq!(upper, lower);
}

#[test]
fn documents_lists_and_unrelated_objects_may_share_a_file() {
    let (folder, texts) = without_entries();
    let deployment = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: my-app}\nspec: {replicas: !Ref count}\n";
    folder.write("all.YML", format!("---\n---\n# nothing\n---\n{deployment}---\n{}\n---\n", texts.join("---\n")));
    assert_eq!(version(&folder), version(&Folder::canary()));

    let items = texts.map(|text| {
        let mut object: Value = serde_yaml::from_str(&text).unwrap();
        object["metadata"]["namespace"] = "shop".into();
        object["metadata"]["annotations"] =
            json!({"kubectl.kubernetes.io/last-applied-configuration": "x".repeat(900)});
        object["status"] = json!({"conditions": [{"type": "Synced", "status": "True"}]});
        object
    });
    folder
        .write("all.YML", serde_yaml::to_string(&json!({"apiVersion": "v1", "kind": "List", "items": items})).unwrap());
    assert_eq!(version(&folder), version(&Folder::canary()));
}

#[test]
fn folders_are_read_through_links_and_without_leftovers() {
    let (folder, texts) = without_entries();
    for (name, text) in ENTRY_FILES.iter().zip(texts) {
        folder.write(&format!("deep/..2027/{name}"), text);
        symlink(format!("..data/{name}"), folder.path(&format!("deep/{name}"))).unwrap();
    }
    symlink("..2027", folder.path("deep/..data")).unwrap();
    symlink("nowhere", folder.path(".#services.yaml")).unwrap();
    symlink("..", folder.path("deep/loop")).unwrap();
    for leftover in [".services.yaml.swp", "services.yaml~", "#services.yaml#", "services.yaml.bak", "README.md"] {
        folder.write(leftover, "{ not: [config");
    }
    assert_eq!(version(&folder), version(&Folder::canary()));
}

#[test]
fn anchors_merge_and_numbers_keep_their_spelling() {
    let services = "services:
  - &first {name: api, id: a, port: '80', meta: {version: 1.10, canary: true}, tags: [1.1, 1.10, 2]}
  - <<: *first
    id: b
    meta:
      version: 1.1";
    let folder = Folder::with("services.yaml", services);
    let rows = folder.json(&["instances", "api"]);
    assert_eq!(rows[0]["meta"], json!({"version": "1.10", "canary": "true"}));
    assert_eq!(rows[1]["meta"], json!({"version": "1.1"}));
    assert_eq!((&rows[1]["tags"], &rows[1]["address"]), (&json!(["1.1", "1.10", "2"]), &json!("127.0.0.1:80")));
}

#[test]
fn hcl_definitions_get_an_agents_defaults() {
    let services = r#"
datacenter = "dc2"
check { service_id = "b" status = "critical" }
services { name = "api" port = 80 connect { sidecar_service {} } }
services { name = "api" id = "b" connect { sidecar_service { port = 21000 } }
  meta { note = <<-END
    two
    lines
    END
  }
}"#;
    let rows = Folder::with("agent.hcl", services).json(&["instances", "api"]);
    assert_eq!([&rows[0]["id"], &rows[0]["sidecar"], &rows[0]["datacenter"]], ["api", "127.0.0.1:21001", "dc2"]);
    assert_eq!([&rows[0]["status"], &rows[1]["status"]], ["passing", "critical"]);
    assert_eq!(rows[1]["meta"]["note"], "two\nlines\n");
}

#[test]
fn a_health_reply_joins_each_application_to_its_proxy() {
    let node = json!({"Node": "n1", "Address": "192.0.2.1", "CreateIndex": 3, "Future": 1});
    let proxy = json!({"DestinationServiceName": "api", "DestinationServiceID": "a", "Config": null});
    let reply = json!([
        {"Node": node, "Service": {"ID": "a", "Service": "api", "Port": 80, "Tags": null}, "Checks": []},
        {
            "Node": {"Node": "n1"},
            "Service": {"ID": "p", "Service": "api-sidecar-proxy", "Kind": "connect-proxy", "Port": 21000, "Proxy": proxy},
            "Checks": [{"Status": "warning", "ServiceID": "p", "Definition": {}}],
        },
    ]);
    let folder = Folder::with("health.json", reply.to_string());
    folder.assert_finds(&["warning unknown-field health.json:1 Node.Future"]);
    let rows = folder.json(&["instances", "api"]);
    assert_eq!(rows.as_array().unwrap().len(), 1);
    assert_eq!([&rows[0]["id"], &rows[0]["sidecar"], &rows[0]["status"]], ["a", "192.0.2.1:21000", "warning"]);
}
