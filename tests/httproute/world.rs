//! One config of the cases as files, with a backend for each Service and the proxies that its cases call.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::support::*;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct RenderContext {
    gateways: HashMap<String, Gateway>,
    callers: HashMap<String, Instance>,
    /// By `namespace/name`.
    pub backends: BTreeMap<String, Backend>,
    pub statuses: Value,
    objects: Value,
    mesh: Mesh,
}

pub enum Backend {
    Plain { id: String, app: App },
    Meshed(Box<Instance>),
}

impl RenderContext {
    pub async fn start(file: &Value, objects: &Value, cases: &[&Value], with_sidecars: bool) -> Self {
        // No service declares a protocol, as in a mesh with no entries.
        let mesh = Mesh::new("tcp").await;
        let mut documents = objects.as_array().unwrap().clone();
        if !documents.iter().any(|it| it["kind"] == "GatewayClass" && it["metadata"]["name"] == "under-test") {
            mesh.resource("GatewayClass", "under-test", "controllerName: pointsman.dev/gateway");
        }
        for (name, labels) in file["namespaces"].as_object().unwrap() {
            documents
                .push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}));
        }
        let (written, mut backends) = (objects.to_string(), BTreeMap::new());
        for (service, spec) in file["services"].as_object().unwrap() {
            let (namespace, name) = service.split_once('/').unwrap();
            let ports: Value = spec["ports"].as_array().unwrap().iter().map(|port| json!({"port": port})).collect();
            let metadata = json!({"namespace": namespace, "name": name});
            documents
                .push(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": ports}}));
            let is_dialled =
                |case: &&Value| ["service", "podOf"].iter().any(|key| case["request"]["to"][key] == **service);
            let backend =
                match cases.iter().any(is_dialled) || with_sidecars && written.contains(&format!("\"{name}\"")) {
                    _ if spec["ready"] == false => continue,
                    true => Backend::Meshed(Box::new(member(&mesh, service).await.start().await)),
                    false => {
                        let plain = mesh.service(name).with(&format!("namespace: {namespace}, connect: null"));
                        Backend::Plain { id: plain.id.clone(), app: plain.start_app() }
                    }
                };
            backends.insert(service.clone(), backend);
        }
        mesh.write("config/objects.json", &format!("{:#}", Value::from(documents)));
        let (gateways, callers, statuses) = (HashMap::new(), HashMap::new(), mesh.statuses().await);
        Self { gateways, callers, backends, statuses, objects: objects.clone(), mesh }
    }

    pub async fn connect(&mut self, request: &Value) -> Box<dyn Stream> {
        let (to, from) = (&request["to"], request["from"].as_str().unwrap_or("default"));
        let port = to["port"].as_u64().unwrap() as u16;
        let address = match ["gateway", "service", "podOf"].map(|key| to[key].as_str()) {
            [Some(gateway), ..] => self.gateway(gateway).await.ports[&port],
            [_, Some(service), _] => self.upstream(from, service, port).await,
            [.., Some(service)] => return self.connect_to_pod(from, service).await,
            _ => panic!("{to} names no destination"),
        };
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Box::new(stream)
    }

    async fn gateway(&mut self, name: &str) -> &Gateway {
        if !self.gateways.contains_key(name) {
            let specs = self.objects.as_array().unwrap().iter().filter_map(|it| it["spec"]["listeners"].as_array());
            let ports: Vec<_> = specs.flatten().map(|listener| listener["port"].as_u64().unwrap() as u16).collect();
            let flags = format!("--gateway {name} --certs {}", issue(&self.mesh, name).await);
            self.gateways.insert(name.into(), self.mesh.gateway(&ports, &flags).await);
        }
        &self.gateways[name]
    }

    /// A sidecar's listener for that Service port, which from files is what a cluster IP is on Kubernetes.
    async fn upstream(&mut self, from: &str, service: &str, port: u16) -> SocketAddr {
        let key = format!("{from} {service} {port}");
        if !self.callers.contains_key(&key) {
            let ((namespace, name), address) = (service.split_once('/').unwrap(), self.mesh.net.address());
            let upstream = json!({
                "destination_namespace": namespace, "destination_name": name, "destination_port": port,
                "local_bind_address": address.ip(), "local_bind_port": address.port(),
            });
            let caller = member(&self.mesh, &format!("{from}/caller")).await;
            let caller = caller.with(&format!("connect: {{sidecar_service: {{proxy: {{upstreams: [{upstream}]}}}}}}"));
            self.callers.insert(key.clone(), Instance { upstreams: vec![address], ..caller.start().await });
        }
        self.callers[&key].upstream()
    }

    /// Only a pod captures traffic, so here the test plays the caller's sidecar and dials the backend's.
    async fn connect_to_pod(&self, from: &str, service: &str) -> Box<dyn Stream> {
        let Backend::Meshed(instance) = &self.backends[service] else { unreachable!("it is dialled") };
        let identity =
            Root::of(&self.mesh).sign(&[&Mesh::spiffe_id("caller").replace("/default/", &format!("/{from}/"))]);
        Box::new(instance.dial_inbound(&identity.connector(&self.mesh)).await.unwrap())
    }
}

impl Backend {
    pub fn id(&self) -> &str {
        match self {
            Self::Plain { id, .. } => id,
            Self::Meshed(instance) => &instance.id,
        }
    }

    pub fn app(&self) -> &App {
        match self {
            Self::Plain { app, .. } => app,
            Self::Meshed(instance) => &instance.app,
        }
    }
}

async fn member<'a>(mesh: &'a Mesh, service: &str) -> Service<'a> {
    let (namespace, name) = service.split_once('/').unwrap();
    mesh.service(name).with(&format!("namespace: {namespace}")).certs(&issue(mesh, service).await)
}

/// Returns the folder, which is the namespace's own since names repeat.
async fn issue(mesh: &Mesh, service: &str) -> String {
    let (namespace, name) = service.split_once('/').unwrap();
    let folder = format!("certs-{namespace}");
    mesh.run(&format!("ca issue {name} --namespace {namespace} --certs {folder} --ca certs.ca")).await.success();
    folder
}
