//! The ways to reach an agent, and Consul as a store.

use pointsman::discovery::consul::Api;
use pointsman::model::Kind;
use serde_json::json;

use crate::*;

#[tokio::test]
async fn consuls_variables_set_up_tls_and_the_address() {
    let keys = tempfile::tempdir().unwrap();
    let path = |name: &str| keys.path().join(name).display().to_string();
    for arguments in ["tls ca create", "tls cert create -server", "tls cert create -cli"] {
        let mut command = std::process::Command::new("consul");
        command.args(arguments.split(' ')).current_dir(&keys);
        run(command).await.success();
    }
    let (ca, server) = (path("consul-agent-ca.pem"), path("dc1-server-consul-0"));
    let tls =
        format!("ca_file: {ca}, cert_file: {server}.pem, key_file: {server}-key.pem, verify_incoming_https: true");
    let (_, agent) = http_mesh(&format!("{tls}, ports: {{https: 8501}}")).await;
    let address = format!("{}:8501", agent.address.ip());
    let identity =
        [("CONSUL_CLIENT_CERT", path("dc1-cli-consul-0.pem")), ("CONSUL_CLIENT_KEY", path("dc1-cli-consul-0-key.pem"))];
    let check = async |scheme: &str, variables: &[(&str, &str)]| {
        let mut command = with_consul("check", format_args!("{scheme}{address}"));
        command.envs(identity.clone()).envs(variables.iter().copied());
        run(command).await
    };
    let (roots, name) = (("CONSUL_CACERT", &*ca), ("CONSUL_TLS_SERVER_NAME", "server.dc1.consul"));

    check("https://", &[roots, name]).await.success();
    check("", &[roots, name, ("CONSUL_HTTP_SSL", "true")]).await.success();
    check("https://", &[("CONSUL_CAPATH", &path("")), name]).await.success();
    check("https://", &[("CONSUL_HTTP_SSL_VERIFY", "false")]).await.success();
    check("https://", &[name]).await.assert_refused("TLS");
    check("https://", &[roots]).await.assert_refused("not valid for name");
    let anonymous = [roots, name, ("CONSUL_CLIENT_CERT", ""), ("CONSUL_CLIENT_KEY", "")];
    check("https://", &anonymous).await.assert_refused("from Consul");

    let mut by_variable = without_consul_variables(pointsman("check"));
    by_variable.env("CONSUL_HTTP_ADDR", format!("http://{}", agent.address));
    assert!(run(by_variable).await.success().contains("1 entry"));
}

#[tokio::test]
async fn an_agent_is_reached_on_a_unix_socket() {
    let folder = tempfile::tempdir().unwrap();
    let socket = format!("unix://{}/http.sock", folder.path().display());
    let agent = Agent::dev(&format!("addresses: {{http: '{socket} $IP'}}")).await;
    speak_http(&agent).await;
    assert!(run(with_consul("check", socket)).await.success().contains("1 entry"));
}

#[tokio::test]
async fn an_entry_or_a_key_is_written_only_if_nobody_else_has_changed_it() {
    let agent = Agent::dev("").await;
    let api = Api::new(&agent.address.to_string()).unwrap();
    let entry = |protocol| json!({"Kind": "service-defaults", "Name": "api", "Protocol": protocol});
    assert!(api.entry(Kind::ServiceDefaults, "api").await.unwrap().is_none());
    assert!(api.put_entry(&entry("http"), 0).await.unwrap());
    let first = api.entry(Kind::ServiceDefaults, "api").await.unwrap().unwrap();
    assert!(!api.put_entry(&entry("grpc"), 0).await.unwrap());
    assert!(api.put_entry(&entry("http2"), first.modify_index).await.unwrap());
    assert!(!api.put_entry(&entry("grpc"), first.modify_index).await.unwrap());
    assert_eq!(api.entry(Kind::ServiceDefaults, "api").await.unwrap().unwrap().json["Protocol"], "http2");
    api.delete_entry(Kind::ServiceDefaults, "api").await.unwrap();
    assert!(api.entry(Kind::ServiceDefaults, "api").await.unwrap().is_none());

    assert!(api.key("a b/c").await.unwrap().is_none() && api.put_key("a b/c", b"one".into(), 0).await.unwrap());
    assert!(!api.put_key("a b/c", b"two".into(), 0).await.unwrap());
    assert_eq!(api.key("a b/c").await.unwrap().unwrap().value, b"one");
}
