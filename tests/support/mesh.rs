//! One test's world: a folder with `config/` and `certs/`, a CA, and a loopback address.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Admin, Finished, Instance, Loopback, Process, Service, pointsman, run};

pub struct Mesh {
    pub net: Loopback,
    folder: TempDir,
    instances: RefCell<HashMap<String, usize>>,
}

/// A running `pointsman local`.
pub struct Local {
    pub address: SocketAddr,
    pub admin: Admin,
    pub process: Process,
}

impl Mesh {
    pub const TRUST_DOMAIN: &str = "11111111-2222-3333-4444-555555555555.consul";

    /// Every service speaks `protocol` unless it says otherwise.
    pub async fn new(protocol: &str) -> Self {
        let mesh = Self::without_ca(protocol);
        mesh.run(&format!("ca init --trust-domain {}", Self::TRUST_DOMAIN)).await.success();
        mesh
    }

    pub fn without_ca(protocol: &str) -> Self {
        let mesh = Self { net: Loopback::v4(), folder: TempDir::new().unwrap(), instances: RefCell::default() };
        mesh.entry("ProxyDefaults", "global", &format!("config: {{protocol: {protocol}}}"));
        mesh
    }

    /// The commonest mesh: `web` calls one instance of `api`. Both read the entries written so far.
    pub async fn pair(&self) -> (Instance, Instance) {
        let api = self.service("api").start().await;
        (self.caller_of(&api).await, api)
    }

    /// Returns once the callee has read of the caller, since a test could take that reload for one of its own change.
    pub async fn caller_of(&self, api: &Instance) -> Instance {
        let alone = api.admin.version().await;
        let web = self.caller("api").await;
        super::eventually("api has seen web", async || api.admin.version().await != alone).await;
        web
    }

    /// Instances are numbered from 1: `api-1`, `api-2`.
    pub fn service(&self, name: &str) -> Service<'_> {
        let mut instances = self.instances.borrow_mut();
        let number = instances.entry(name.into()).or_default();
        *number += 1;
        Service::new(self, name, format!("{name}-{number}"))
    }

    pub async fn instances<const N: usize>(&self, name: &str) -> [Instance; N] {
        let mut instances = Vec::new();
        for _ in 0..N {
            instances.push(self.service(name).start().await);
        }
        instances.try_into().unwrap_or_else(|_| unreachable!())
    }

    /// `api-1` in subset `v1` and `api-2` in subset `v2`.
    pub async fn two_versions(&self) -> [Instance; 2] {
        self.subsets("api", "");
        [self.service("api").version("v1").start().await, self.service("api").version("v2").start().await]
    }

    /// An instance of `web` with one upstream. Start it last, and it knows every instance from the start.
    pub async fn caller(&self, upstream: &str) -> Instance {
        self.service("web").upstream(upstream).start().await
    }

    pub async fn local(&self, flags: &str) -> Local {
        let (address, admin) = (self.net.address(), Admin(self.net.address()));
        let command = self.command(&format!(
            "local --listen {address} --admin {} --config config --exit-with-stdin {flags}",
            admin.0
        ));
        let process = Process::spawn("local", command);
        admin.wait_ready(&process).await;
        Local { address, admin, process }
    }

    /// Writes or replaces `config/KIND-NAME.yaml`. `spec` is the inside of a YAML flow mapping.
    pub fn entry(&self, kind: &str, name: &str, spec: &str) {
        self.annotated(kind, name, "", spec);
    }

    pub fn annotated(&self, kind: &str, name: &str, annotations: &str, spec: &str) {
        self.write(&format!("config/{kind}-{name}.yaml"), &Self::document(kind, name, annotations, spec));
    }

    pub fn document(kind: &str, name: &str, annotations: &str, spec: &str) -> String {
        let metadata = json!({"name": name, "annotations": mapping(annotations)});
        let api = "consul.hashicorp.com/v1alpha1";
        let document = json!({"apiVersion": api, "kind": kind, "metadata": metadata, "spec": mapping(spec)});
        serde_yaml::to_string(&document).unwrap()
    }

    pub fn remove(&self, kind: &str, name: &str) {
        fs::remove_file(self.path(&format!("config/{kind}-{name}.yaml"))).unwrap();
    }

    /// A resolver with subsets `v1` and `v2` by `Service.Meta.version`, and `more` fields.
    pub fn subsets(&self, service: &str, more: &str) {
        let subsets = "v1: {filter: Service.Meta.version == v1}, v2: {filter: Service.Meta.version == v2}";
        self.entry("ServiceResolver", service, &format!("subsets: {{{subsets}}}, {more}"));
    }

    /// Gives subset `v2` that percentage and `v1` the rest.
    pub fn split(&self, service: &str, canary: u32) {
        self.entry("ServiceSplitter", service, &Self::splits(canary));
    }

    pub fn splits(canary: u32) -> String {
        format!("splits: [{{weight: {}, serviceSubset: v1}}, {{weight: {canary}, serviceSubset: v2}}]", 100 - canary)
    }

    /// A router with one route for everything.
    pub fn route(&self, service: &str, destination: &str) {
        self.entry("ServiceRouter", service, &format!("routes: [{{destination: {{{destination}}}}}]"));
    }

    /// The `upstreamConfig.defaults` of `web`.
    pub fn upstream_defaults(&self, defaults: &str) {
        self.entry("ServiceDefaults", "web", &format!("upstreamConfig: {{defaults: {{{defaults}}}}}"));
    }

    pub fn intentions(&self, destination: &str, sources: &str) {
        let spec = format!("destination: {{name: '{destination}'}}, sources: [{sources}]");
        self.entry("ServiceIntentions", &destination.replace('*', "any"), &spec);
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// Atomically.
    pub fn write(&self, relative: &str, content: &str) {
        let (path, draft) = (self.path(relative), self.path("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, content).unwrap();
        fs::rename(draft, path).unwrap();
    }

    pub fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap_or_else(|error| panic!("{relative}: {error}"))
    }

    /// `pointsman` in the mesh's folder.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = pointsman(arguments);
        command.current_dir(self.folder.path());
        command
    }

    pub async fn run(&self, arguments: &str) -> Finished {
        run(self.command(arguments)).await
    }

    pub fn spiffe_id(service: &str) -> String {
        format!("spiffe://{}/ns/default/dc/dc1/svc/{service}", Self::TRUST_DOMAIN)
    }
}

pub(super) fn mapping(inside: &str) -> Value {
    serde_yaml::from_str(&format!("{{{inside}}}")).unwrap_or_else(|error| panic!("{error} in {inside}"))
}
