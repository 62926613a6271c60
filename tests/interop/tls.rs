//! OpenSSL's certificates in sidecars, and OpenSSL as their peer.

use crate::shell;
use crate::support::*;

/// `NAME.key` and `NAME.pem`, signed by `issuer`.
fn certificate(name: &str, key: &str, issuer: &str, extension: &str) -> String {
    let is_ca = if extension.starts_with("keyUsage") { "TRUE" } else { "FALSE" };
    let signer = if issuer.is_empty() { String::new() } else { format!("-CA {issuer}.pem -CAkey {issuer}.key") };
    let new = format!("-newkey {key} -nodes -keyout {name}.key -out {name}.pem -subj /CN={name} -days 1");
    format!("openssl req -x509 {new} {signer} -addext basicConstraints=critical,CA:{is_ca} -addext {extension};")
}

#[tokio::test]
async fn certificates_of_every_usual_key_type_work_behind_an_intermediate_and_reload_under_load() {
    let mesh = Mesh::without_ca("http");
    let authorities = [("ca", ""), ("middle", "ca")];
    let authorities = authorities.map(|(name, issuer)| certificate(name, "rsa:2048", issuer, "keyUsage=keyCertSign"));
    shell(&mesh, &format!("mkdir certs made; cd made; {} cp ca.pem ../certs", authorities.concat())).await.success();
    let issue = async |key: &str| {
        for name in ["web", "api"] {
            let leaf = certificate(name, key, "middle", &format!("subjectAltName=URI:{}", Mesh::spiffe_id(name)));
            // The older key formats, and Windows' line ends.
            let form = if key == "ed25519" { "" } else { "-traditional" };
            let key = format!("openssl pkey -in {name}.key {form} -out ../certs/{name}.key");
            let chain = format!("cat {name}.pem middle.pem | sed 's/$/\\r/' >../certs/{name}.pem");
            shell(&mesh, &format!("cd made; {leaf} {key}; {chain}")).await.success();
        }
    };
    issue("rsa:2048").await;
    let (web, api) = mesh.pair().await;
    let load = Load::mixed(web.upstream()).await;
    for key in ["ec -pkeyopt ec_paramgen_curve:P-256", "ec -pkeyopt ec_paramgen_curve:P-384", "ed25519", "rsa:3072"] {
        let loaded = || [&web, &api].map(|instance| instance.sidecar.log().matches("in force until").count());
        let before = loaded();
        issue(key).await;
        eventually("both have reloaded", async || loaded()[0] > before[0] && loaded()[1] > before[1]).await;
        mesh.caller("api").await.get("/").await.assert_ok();
    }
    load.finish().await.assert_no_failure();
}

#[tokio::test]
async fn openssl_verifies_our_certificates_strictly_and_curl_calls_a_sidecar_with_one() {
    let mesh = Mesh::new("http").await;
    let (_web, api) = mesh.pair().await;
    for purpose in ["sslclient", "sslserver"] {
        let verify = format!("openssl verify -x509_strict -purpose {purpose} -CAfile certs/ca.pem certs/api.pem");
        shell(&mesh, &verify).await.success();
    }
    let curl = format!("curl -fsS --cacert certs/ca.pem --connect-to api:443:{} https://api/", api.inbound);
    for flags in ["--http1.1", "--http2", "--tls-max 1.2", "--no-alpn"] {
        let call = format!("{curl} {flags} --cert certs/web.pem --key certs/web.key");
        assert_eq!(shell(&mesh, &call).await.success(), "api-1");
    }
    assert_ne!(shell(&mesh, &curl).await.code, Some(0));
    assert_eq!(api.app.requests(), 4);
}
