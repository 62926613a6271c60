//! The fields of an instance that a filter can name.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use Reader::{EachCheck, EachPath, EachUpstream, OfProxy, Whole};

use super::InvalidFilter;
use crate::model::{CheckState, ExposedPath, Instance, Labels, Proxy, TaggedAddress, Upstream, did_you_mean};

/// A field path, resolved to the function that reads it.
#[derive(Clone, Debug)]
pub struct Selector {
    reader: Reader,
    /// The map key that matched `*` in the field's path.
    key: String,
}

/// The value of a selected field. `None` is a missing map key.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Text(Option<&'a str>),
    Integer(Option<u16>),
    Flag(bool),
    List(&'a [String]),
    Map(&'a Labels),
    Addresses(&'a BTreeMap<String, TaggedAddress>),
    Objects(usize),
}

/// Reads a field from an instance, from its proxy, or from each element of one of its lists.
#[derive(Clone, Copy, Debug)]
enum Reader {
    Whole(for<'a> fn(&'a Instance, &str) -> Value<'a>),
    OfProxy(fn(&Proxy) -> Value),
    EachCheck(fn(&CheckState) -> Value),
    EachUpstream(fn(&Upstream) -> Value),
    EachPath(fn(&ExposedPath) -> Value),
}

static BLANK_PROXY: LazyLock<Proxy> = LazyLock::new(Proxy::default);

impl Selector {
    pub fn find(path: &[String]) -> Result<Self, InvalidFilter> {
        let mut is_object = false;
        for (pattern, reader) in FIELDS {
            let mut parts = pattern.split('.');
            if !path.iter().all(|written| parts.next().is_some_and(|part| part == "*" || part == written)) {
                continue;
            }
            if parts.next().is_none() {
                let key = pattern.split('.').position(|part| part == "*").map(|at| path[at].clone());
                return Ok(Self { reader: *reader, key: key.unwrap_or_default() });
            }
            is_object = true;
        }
        let name = path.join(".");
        if is_object {
            return Err(InvalidFilter::new("operator", format!("no operator applies to {name}; select a field of it")));
        }
        let key = path.last().map_or("", String::as_str);
        let known: Vec<String> = FIELDS.iter().map(|(pattern, _)| pattern.replace('*', key)).collect();
        let hint = did_you_mean(&name, known.iter().map(String::as_str));
        Err(InvalidFilter { kind: "selector", cause: format!("an instance has no field {name}"), hint })
    }

    /// Whether the field satisfies `passes`. For a field in a list of objects, one element is enough.
    pub fn any(&self, instance: &Instance, passes: impl Fn(Value) -> bool) -> bool {
        let proxy = || instance.service.proxy.as_deref().unwrap_or(&BLANK_PROXY);
        match self.reader {
            Whole(read) => passes(read(instance, &self.key)),
            OfProxy(read) => passes(read(proxy())),
            EachCheck(read) => instance.checks.iter().map(read).any(passes),
            EachUpstream(read) => proxy().upstreams.iter().map(read).any(passes),
            EachPath(read) => proxy().expose.paths.iter().map(read).any(passes),
        }
    }

    /// A placeholder value of the field's type, for type-checking.
    pub fn sample(&self) -> Value<'static> {
        static BLANK: LazyLock<(Instance, CheckState, Upstream, ExposedPath)> = LazyLock::new(Default::default);
        match self.reader {
            Whole(read) => read(&BLANK.0, ""),
            OfProxy(read) => read(&BLANK_PROXY),
            EachCheck(read) => read(&BLANK.1),
            EachUpstream(read) => read(&BLANK.2),
            EachPath(read) => read(&BLANK.3),
        }
    }
}

impl Value<'_> {
    pub(crate) fn operators(self) -> &'static str {
        match self {
            Self::Text(_) => "is text and takes ==, !=, in, contains and matches",
            Self::Integer(_) | Self::Flag(_) => "takes == and !=",
            Self::List(_) | Self::Map(_) | Self::Addresses(_) => "takes in, contains and `is empty`",
            Self::Objects(_) => "takes only `is empty`",
        }
    }
}

fn text(text: &str) -> Value<'_> {
    Value::Text(Some(text))
}

fn integer(number: u16) -> Value<'static> {
    Value::Integer(Some(number))
}

fn tagged<'a>(instance: &'a Instance, key: &str) -> Option<&'a TaggedAddress> {
    instance.service.tagged_addresses.get(key)
}

const FIELDS: &[(&str, Reader)] = &[
    ("Node.ID", Whole(|i, _| text(&i.node.id))),
    ("Node.Node", Whole(|i, _| text(&i.node.node))),
    ("Node.Address", Whole(|i, _| text(&i.node.address))),
    ("Node.Datacenter", Whole(|i, _| text(&i.node.datacenter))),
    ("Node.Meta", Whole(|i, _| Value::Map(&i.node.meta))),
    ("Node.Meta.*", Whole(|i, key| Value::Text(i.node.meta.get(key).map(String::as_str)))),
    ("Node.TaggedAddresses", Whole(|i, _| Value::Map(&i.node.tagged_addresses))),
    ("Node.TaggedAddresses.*", Whole(|i, key| Value::Text(i.node.tagged_addresses.get(key).map(String::as_str)))),
    ("Service.Meta", Whole(|i, _| Value::Map(&i.service.meta))),
    ("Service.Meta.*", Whole(|i, key| Value::Text(i.service.meta.get(key).map(String::as_str)))),
    ("Service.ID", Whole(|i, _| text(&i.service.id))),
    ("Service.Service", Whole(|i, _| text(&i.service.name))),
    ("Service.Kind", Whole(|i, _| text(&i.service.kind))),
    ("Service.Address", Whole(|i, _| text(&i.service.address))),
    ("Service.SocketPath", Whole(|i, _| text(&i.service.socket_path))),
    ("Service.Port", Whole(|i, _| integer(i.service.port))),
    ("Service.Tags", Whole(|i, _| Value::List(&i.service.tags))),
    ("Service.Weights.Passing", Whole(|i, _| integer(i.service.passing_weight()))),
    ("Service.Weights.Warning", Whole(|i, _| integer(i.service.warning_weight()))),
    ("Service.EnableTagOverride", Whole(|i, _| Value::Flag(i.service.enable_tag_override))),
    ("Service.Connect.Native", Whole(|i, _| Value::Flag(i.service.connect.native))),
    ("Service.Locality.Region", Whole(|i, _| Value::Text(i.service.locality.as_ref().map(|at| &*at.region)))),
    ("Service.Locality.Zone", Whole(|i, _| Value::Text(i.service.locality.as_ref().map(|at| &*at.zone)))),
    ("Service.TaggedAddresses", Whole(|i, _| Value::Addresses(&i.service.tagged_addresses))),
    ("Service.TaggedAddresses.*.Address", Whole(|i, key| Value::Text(tagged(i, key).map(|at| &*at.address)))),
    ("Service.TaggedAddresses.*.Port", Whole(|i, key| Value::Integer(tagged(i, key).map(|at| at.port)))),
    ("Checks", Whole(|i, _| Value::Objects(i.checks.len()))),
    ("Checks.Node", EachCheck(|check| text(&check.node))),
    ("Checks.CheckID", EachCheck(|check| text(&check.check_id))),
    ("Checks.Name", EachCheck(|check| text(&check.name))),
    ("Checks.Status", EachCheck(|check| text(&check.status))),
    ("Checks.Notes", EachCheck(|check| text(&check.notes))),
    ("Checks.Output", EachCheck(|check| text(&check.output))),
    ("Checks.ServiceID", EachCheck(|check| text(&check.service_id))),
    ("Checks.ServiceName", EachCheck(|check| text(&check.service_name))),
    ("Checks.Type", EachCheck(|check| text(&check.r#type))),
    ("Checks.ServiceTags", EachCheck(|check| Value::List(&check.service_tags))),
    ("Service.Proxy.DestinationServiceName", OfProxy(|proxy| text(&proxy.destination_service_name))),
    ("Service.Proxy.DestinationServiceID", OfProxy(|proxy| text(&proxy.destination_service_id))),
    ("Service.Proxy.LocalServiceAddress", OfProxy(|proxy| text(&proxy.local_service_address))),
    ("Service.Proxy.Mode", OfProxy(|proxy| text(&proxy.mode))),
    ("Service.Proxy.MeshGateway.Mode", OfProxy(|proxy| text(&proxy.mesh_gateway.mode))),
    ("Service.Proxy.LocalServicePort", OfProxy(|proxy| integer(proxy.local_service_port))),
    (
        "Service.Proxy.TransparentProxy.OutboundListenerPort",
        OfProxy(|p| integer(p.transparent_proxy.outbound_listener_port)),
    ),
    ("Service.Proxy.Expose.Checks", OfProxy(|proxy| Value::Flag(proxy.expose.checks))),
    ("Service.Proxy.Expose.Paths", OfProxy(|proxy| Value::Objects(proxy.expose.paths.len()))),
    ("Service.Proxy.Expose.Paths.Path", EachPath(|path| text(&path.path))),
    ("Service.Proxy.Expose.Paths.Protocol", EachPath(|path| text(&path.protocol))),
    ("Service.Proxy.Expose.Paths.ListenerPort", EachPath(|path| integer(path.listener_port))),
    ("Service.Proxy.Expose.Paths.LocalPathPort", EachPath(|path| integer(path.local_path_port))),
    ("Service.Proxy.Expose.Paths.ParsedFromCheck", EachPath(|path| Value::Flag(path.parsed_from_check))),
    ("Service.Proxy.Upstreams", OfProxy(|proxy| Value::Objects(proxy.upstreams.len()))),
    ("Service.Proxy.Upstreams.DestinationType", EachUpstream(|up| text(&up.destination_type))),
    ("Service.Proxy.Upstreams.DestinationName", EachUpstream(|up| text(&up.destination_name))),
    ("Service.Proxy.Upstreams.DestinationNamespace", EachUpstream(|up| text(&up.destination_namespace))),
    ("Service.Proxy.Upstreams.Datacenter", EachUpstream(|up| text(&up.datacenter))),
    ("Service.Proxy.Upstreams.LocalBindAddress", EachUpstream(|up| text(&up.local_bind_address))),
    ("Service.Proxy.Upstreams.MeshGateway.Mode", EachUpstream(|up| text(&up.mesh_gateway.mode))),
    ("Service.Proxy.Upstreams.LocalBindPort", EachUpstream(|up| integer(up.local_bind_port))),
];
