//! `pointsman ca`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use x509_parser::prelude::{GeneralName, Pem, X509Certificate};

use crate::support::*;

fn inspect<T>(mesh: &Mesh, file: &str, look: impl FnOnce(X509Certificate) -> T) -> T {
    let pem = Pem::iter_from_buffer(mesh.read(file).as_bytes()).next().unwrap().unwrap();
    look(pem.parse_x509().unwrap())
}

fn roots(mesh: &Mesh) -> usize {
    mesh.read("certs/ca.pem").matches("BEGIN CERTIFICATE").count()
}

fn files(mesh: &Mesh, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(mesh.path(folder)).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn roots_and_leaves_have_p_256_keys() {
    let mesh = Mesh::new("http").await;
    mesh.run("ca issue web").await.success();
    for file in ["certs/ca.pem", "certs/web.pem"] {
        assert_eq!(inspect(&mesh, file, |certificate| certificate.public_key().parsed().unwrap().key_size()), 256);
    }
}

#[tokio::test]
async fn keys_are_private_and_the_cas_is_kept_apart() {
    let mesh = Mesh::new("http").await;
    mesh.run("ca issue web my.app").await.success();
    assert_eq!(files(&mesh, "certs"), ["ca.pem", "my.app.key", "my.app.pem", "web.key", "web.pem"]);
    assert!(!mesh.read("certs/ca.pem").contains("PRIVATE"));
    for (file, mode) in [("certs/web.key", 0o600), ("certs.ca/authority.json", 0o600), ("certs.ca", 0o700)] {
        assert_eq!(fs::metadata(mesh.path(file)).unwrap().permissions().mode() & 0o777, mode, "{file}");
    }
    mesh.run("ca init --certs other --ca other/keys").await.assert_refused("inside");
}

#[tokio::test]
async fn a_leaf_has_consuls_name_is_backdated_and_never_outlives_the_root() {
    let mesh = Mesh::without_ca("http");
    mesh.run("ca init --trust-domain Shop.Consul --datacenter east --ttl 2h").await.success();
    mesh.run("ca issue web --ttl 1h").await.success();
    inspect(&mesh, "certs/web.pem", |leaf| {
        let names = &leaf.subject_alternative_name().unwrap().unwrap().value.general_names;
        let id = "spiffe://shop.consul/ns/default/dc/east/svc/web";
        assert_eq!(*names, [GeneralName::URI(id), GeneralName::DNSName("web")]);
        let usage = leaf.extended_key_usage().unwrap().unwrap().value;
        assert!(usage.client_auth && usage.server_auth && !leaf.is_ca());
        let now = time::OffsetDateTime::now_utc().unix_timestamp();
        assert!(leaf.validity().not_before.timestamp() <= now - 60);
        assert!((3500..=3600).contains(&(leaf.validity().not_after.timestamp() - now)));
    });

    assert!(mesh.run("ca issue web --ttl 3h").await.stderr.contains("the root expires"));
    let end = |file| inspect(&mesh, file, |certificate| certificate.validity().not_after);
    assert_eq!(end("certs/web.pem"), end("certs/ca.pem"));
}

#[tokio::test]
async fn a_ca_is_never_overwritten() {
    let mesh = Mesh::new("http").await;
    let before = (mesh.read("certs/ca.pem"), mesh.read("certs.ca/authority.json"));
    mesh.run("ca init").await.assert_refused("already holds a CA");
    mesh.run("ca init --ca elsewhere").await.assert_refused("another CA's root");
    mesh.run("ca init --certs elsewhere --ca certs.ca").await.assert_refused("already holds a CA");
    assert_eq!((mesh.read("certs/ca.pem"), mesh.read("certs.ca/authority.json")), before);
}

#[tokio::test]
async fn bad_names_and_lifetimes_are_refused_and_write_nothing() {
    let mesh = Mesh::new("http").await;
    for name in ["ca", "CA", "Ca"] {
        mesh.run(&format!("ca issue {name}")).await.assert_refused("reserved");
    }
    for name in ["../web", "/tmp/web", "a/b", "..", ".web", "wéb", "web?", "web --namespace a/b", "web --datacenter %"]
    {
        mesh.run(&format!("ca issue {name}")).await.assert_refused("not a valid");
    }
    mesh.run("ca issue web a/b").await.assert_refused("not a valid");
    for ttl in ["0s", "99999y"] {
        mesh.run(&format!("ca issue web --ttl {ttl}")).await.assert_refused("lifetime");
    }
    assert_eq!(files(&mesh, "certs"), ["ca.pem"]);
    mesh.run("ca issue web --certs nowhere").await.assert_refused("ca init");
}

#[tokio::test]
async fn a_ca_of_a_later_format_is_refused_untouched() {
    let mesh = Mesh::new("http").await;
    mesh.write("certs.ca/authority.json", r#"{"format": 2}"#);
    mesh.run("ca rotate").await.assert_refused("format 2");
    assert_eq!(mesh.read("certs.ca/authority.json"), r#"{"format": 2}"#);
}

#[tokio::test]
async fn a_ca_in_the_first_format_opens() {
    let mesh = Mesh::without_ca("http");
    let (key, mut params) = (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::default());
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let signing =
        serde_json::json!({"certificate": params.self_signed(&key).unwrap().pem(), "key": key.serialize_pem()});
    let state = serde_json::json!({"format": 1, "trust_domain": "old.consul", "datacenter": "dc1", "signing": signing});
    mesh.write("certs.ca/authority.json", &state.to_string());
    assert!(mesh.run("ca issue web").await.success().contains("spiffe://old.consul/ns/default/dc/dc1/svc/web"));
}

#[tokio::test]
async fn a_rotation_goes_stage_by_stage_and_shows_who_needs_the_old_root() {
    let mesh = Mesh::new("http").await;
    mesh.run("ca issue web api").await.success();
    let (old_root, old_leaf, key) = (mesh.read("certs/ca.pem"), mesh.read("certs/web.pem"), mesh.read("certs/web.key"));
    let stragglers = async || mesh.run("ca status").await.success().matches("needs the old root").count();
    mesh.run("ca rotate --stage reissue").await.assert_refused("first stage");

    for _ in 0..2 {
        mesh.run("ca rotate --stage add").await.success();
        assert_eq!((roots(&mesh), stragglers().await), (2, 2));
    }
    mesh.run("ca rotate --stage retire").await.assert_refused("still need the old root");
    mesh.run("ca rotate --stage reissue").await.success();
    assert_eq!((roots(&mesh), stragglers().await, mesh.read("certs/web.key")), (2, 0, key));

    // As if that stage had been interrupted.
    mesh.write("certs/web.pem", &old_leaf);
    mesh.run("ca rotate --stage retire").await.assert_refused("web.pem still needs the old root");
    mesh.run("ca rotate --wait 0s").await.success();
    assert_eq!((roots(&mesh), stragglers().await), (1, 0));
    assert_ne!(mesh.read("certs/ca.pem"), old_root);
    let issuer = inspect(&mesh, "certs/web.pem", |leaf| leaf.issuer().to_string());
    assert_eq!(issuer, inspect(&mesh, "certs/ca.pem", |root| root.subject().to_string()));
}

#[tokio::test]
async fn a_rotation_leaves_other_roots_and_their_leaves_alone() {
    let (mesh, other) = (Mesh::new("http").await, Mesh::new("http").await);
    let (root, leaf) = (other.read("certs/ca.pem"), Identity::of(&other, "guest").await.certificate);
    mesh.write("certs/ca.pem", &format!("\u{feff}{}{root}", mesh.read("certs/ca.pem")).replace('\n', "\r\n"));
    mesh.write("certs/guest.pem", &leaf);
    mesh.run("ca rotate --wait 0s").await.success();
    assert!(roots(&mesh) == 2 && mesh.read("certs/ca.pem").contains(&root));
    assert_eq!(mesh.read("certs/guest.pem"), leaf);
    assert!(mesh.run("ca status").await.success().contains("not signed by this CA"));
}

#[tokio::test]
async fn a_rotation_revives_no_expired_leaf() {
    let mesh = Mesh::new("http").await;
    let lapsed = Root::of(&mesh).sign_valid(&[&Mesh::spiffe_id("gone")], -7200, -3600);
    lapsed.install(&mesh, "gone");
    mesh.run("ca issue web").await.success();
    let said = mesh.run("ca rotate --wait 0s").await.success();
    assert!(said.contains("gone.pem: expired") && said.contains("web.pem: signed by the new root"), "{said}");
    assert_eq!((mesh.read("certs/gone.pem"), roots(&mesh)), (lapsed.certificate, 1));
}

#[tokio::test]
async fn each_of_many_services_gets_its_own_name_and_key() {
    let mesh = Mesh::new("http").await;
    let names: Vec<_> = (0..300).map(|number| format!("s{number}")).collect();
    mesh.run(&format!("ca issue {} s7", names.join(" "))).await.success();
    assert_eq!(files(&mesh, "certs").len(), 2 * names.len() + 1);
    for name in names {
        let [chain, key] = ["pem", "key"].map(|ending| mesh.read(&format!("certs/{name}.{ending}")));
        let leaf = pointsman::transport::tls::Leaf::from_pem(chain.as_bytes(), key.as_bytes()).unwrap();
        assert_eq!(leaf.id.to_string(), Mesh::spiffe_id(&name));
    }
}

#[tokio::test]
async fn a_stale_backup_or_another_meshs_ca_adds_no_root() {
    let mesh = Mesh::new("http").await;
    let stale = mesh.read("certs.ca/authority.json");
    mesh.run("ca rotate --stage add").await.success();
    let halfway = mesh.read("certs.ca/authority.json");
    assert!(mesh.run("ca rotate --wait 0s").await.success().contains("Back it up again"));
    let trusted = mesh.read("certs/ca.pem");
    mesh.write("certs.ca/authority.json", &stale);
    mesh.run("ca init --certs other").await.success();
    for command in ["issue db", "rotate --wait 0s", "issue db --ca other.ca", "rotate --wait 0s --ca other.ca"] {
        mesh.run(&format!("ca {command}")).await.assert_refused("restore the newest backup or correct --ca");
    }
    assert_eq!(files(&mesh, "certs"), ["ca.pem"]);

    // This backup has the key of the root in force.
    mesh.write("certs.ca/authority.json", &halfway);
    mesh.run("ca issue db").await.assert_refused("finish the rotation");
    mesh.run("ca rotate --wait 0s").await.success();
    mesh.run("ca issue db").await.success();
    assert_eq!(mesh.read("certs/ca.pem"), trusted);
}

#[tokio::test]
async fn a_new_root_that_expires_before_it_signs_is_replaced() {
    let mesh = Mesh::new("http").await;
    mesh.run("ca issue web").await.success();
    mesh.run("ca rotate --ttl 1s --wait 2s").await.assert_refused("the new root has expired");
    mesh.run("ca issue api").await.success();
    assert_eq!(mesh.run("ca rotate --wait 0s").await.success().matches("signed by the new root").count(), 2);
    assert_eq!(roots(&mesh), 1);
}

#[tokio::test]
async fn a_new_root_that_expires_as_the_signer_is_replaced() {
    let mesh = Mesh::new("http").await;
    mesh.run("ca issue web").await.success();
    mesh.run("ca rotate --ttl 1s --wait 2s").await.assert_refused("the new root has expired");
    let mut state: serde_json::Value = serde_json::from_str(&mesh.read("certs.ca/authority.json")).unwrap();
    state["outgoing"] = state["signing"].take();
    state["signing"] = state["incoming"].take();
    mesh.write("certs.ca/authority.json", &state.to_string());
    mesh.run("ca rotate --stage retire").await.assert_refused("the new root has expired");
    assert!(mesh.run("ca rotate --wait 0s").await.success().contains("web.pem: signed by the new root"));
    assert_eq!(roots(&mesh), 1);

    // The same, from a backup that still has a root which was retired since.
    mesh.write("certs.ca/authority.json", &state.to_string());
    mesh.write("certs/ca.pem", state["signing"]["certificate"].as_str().unwrap());
    mesh.run("ca rotate --stage add").await.success();
    assert!(!mesh.read("certs/ca.pem").contains(state["outgoing"]["certificate"].as_str().unwrap()));
    mesh.run("ca rotate --wait 0s").await.success();
    mesh.run("ca issue web").await.success();
}

#[tokio::test]
async fn a_leaf_of_another_identity_is_not_overwritten() {
    let mesh = Mesh::new("http").await;
    let issue = "ca issue db --namespace prod --datacenter east";
    mesh.run(issue).await.success();
    mesh.write("certs/db.pem", &format!("\u{feff}{}", mesh.read("certs/db.pem")).replace('\n', "\r\n"));
    let before = (mesh.read("certs/db.pem"), mesh.read("certs/db.key"));
    for flags in ["", "--namespace prod", "--datacenter east"] {
        mesh.run(&format!("ca issue web db {flags}")).await.assert_refused("delete the file");
    }
    assert_eq!((mesh.read("certs/db.pem"), mesh.read("certs/db.key")), before);
    assert_eq!(files(&mesh, "certs"), ["ca.pem", "db.key", "db.pem"]);
    mesh.run(issue).await.success();
    fs::remove_file(mesh.path("certs/db.pem")).unwrap();
    mesh.run("ca issue db").await.success();
}

#[tokio::test]
async fn a_sidecar_keeps_its_service_but_takes_new_roots_and_a_new_trust_domain() {
    let (mesh, other) = (Mesh::new("http").await, Mesh::new("http").await);
    let api = mesh.service("api").start().await;
    for id in [Mesh::spiffe_id("db"), Mesh::spiffe_id("api").replace("/default/", "/prod/")] {
        Root::of(&mesh).sign(&[&id]).install(&mesh, "api");
        api.sidecar.logs(&format!("names {id}, not api")).await;
    }
    mesh.caller("api").await.get("/").await.assert_ok();

    let guest = Identity::of(&other, "web").await.connector(&mesh);
    mesh.write("certs/ca.pem", &(mesh.read("certs/ca.pem") + &other.read("certs/ca.pem")));
    eventually("the new root is trusted", async || api.call_inbound(&guest, get("/")).await.is_some()).await;

    let moved = Mesh::spiffe_id("api").replace(Mesh::TRUST_DOMAIN, "moved.consul");
    Root::of(&other).sign(&[&moved]).install(&mesh, "api");
    api.sidecar.logs(&format!("{moved} is in force")).await;
}

#[tokio::test]
async fn a_sidecar_that_started_with_the_wrong_leaf_takes_its_own() {
    let mesh = Mesh::new("http").await;
    mesh.run("ca issue api --namespace prod").await.success();
    let api = mesh.service("api").start().await;
    Root::of(&mesh).sign(&[&Mesh::spiffe_id("api")]).install(&mesh, "api");
    api.sidecar.logs(&format!("{} is in force", Mesh::spiffe_id("api"))).await;
}

#[tokio::test]
async fn the_old_root_is_not_retired_while_the_new_one_is_missing() {
    let mesh = Mesh::new("http").await;
    let before = mesh.read("certs/ca.pem");
    mesh.run("ca rotate --stage add").await.success();
    mesh.run("ca rotate --stage reissue").await.success();
    mesh.run("ca rotate --stage add").await.assert_refused("past this stage");
    for synced in ["", &before] {
        mesh.write("certs/ca.pem", synced);
        for command in ["ca rotate --stage retire", "ca rotate --wait 0s"] {
            mesh.run(command).await.assert_refused("lacks the new root");
        }
        assert_eq!(mesh.read("certs/ca.pem"), synced);
    }
    mesh.run("ca issue web").await.assert_refused("--stage add");
    mesh.run("ca rotate --stage add").await.success();
    mesh.run("ca rotate --stage retire").await.success();
    assert!(roots(&mesh) == 1 && mesh.read("certs/ca.pem") != before);
}

#[tokio::test]
async fn a_rotation_names_the_leaves_that_a_root_cut_short() {
    let mesh = Mesh::without_ca("http");
    mesh.run("ca init --ttl 1h").await.success();
    assert!(mesh.run("ca issue web").await.stderr.contains("then issue again"));
    mesh.run("ca issue brief --ttl 30m").await.success();
    let warned = mesh.run("ca rotate --wait 0s").await.stderr;
    assert!(warned.contains("web.pem is valid only until") && !warned.contains("brief"), "{warned}");
    assert_eq!(mesh.run("ca issue web").await.stderr, "");
    let warned = mesh.run("ca rotate --wait 0s --ttl 2h").await.stderr;
    assert!(warned.contains("web.pem is valid only until") && !warned.contains("brief"), "{warned}");
}
