//! Request handling at a gateway: strips untrusted headers, normalises the request and selects the virtual host.

use super::Exchange;
use crate::message::{Fields, Head, ProxyError, Reason};
use crate::proxy::serve::ExternalClient;
use crate::routing::{Edge, VirtualHost};

const FORWARDED_FOR: &str = "x-forwarded-for";
const FORWARDED_PROTO: &str = "x-forwarded-proto";
/// Headers that say where a request came from. An entry that ends in a hyphen is a prefix.
const FORWARDING: [&str; 3] = ["x-forwarded-", "forwarded", "x-real-ip"];
/// Headers that only a mesh proxy may set, and `proxy`, which CGI programs take for their outgoing proxy (httpoxy).
const INTERNAL: [&str; 4] = ["x-forwarded-client-cert", "x-envoy-", "pointsman-", "proxy"];

impl Exchange<'_> {
    /// Returns the virtual host whose routes apply. `None` asks for a redirect to the normalised target.
    pub(super) fn receive<'e>(
        &mut self,
        request: &mut Head,
        edge: &'e Edge,
    ) -> Result<Option<&'e VirtualHost>, ProxyError> {
        let client = self.downstream.external_client.as_deref();
        let Some(client) = client.filter(|client| client.server_name.is_some() == edge.listener_info.is_tls) else {
            self.relay.caller.close_after_response();
            return Err(Reason::Misdirected.because("this port has changed its protocol"));
        };
        describe_caller(&mut request.fields, client);
        self.relay.clock.caller_patience = Some(client.idle_timeout);
        edge.receive(request, client.server_name.as_deref())
    }
}

fn describe_caller(fields: &mut Fields, client: &ExternalClient) {
    let scheme = if client.server_name.is_some() { "https" } else { "http" };
    fields.retain(|name, _| {
        // An application may read other punctuation as a hyphen, though the trusted proxy in front does not. Such a
        // spelling could be forged, so it is removed.
        let is_trusted_header =
            || client.is_trusted && name.iter().all(|byte| *byte == b'-' || byte.is_ascii_alphanumeric());
        !is_among(name, &INTERNAL) && (!is_among(name, &FORWARDING) || is_trusted_header())
    });
    if !client.is_trusted {
        fields.append(FORWARDED_FOR, &*client.address);
        return fields.append(FORWARDED_PROTO, scheme);
    }
    let earlier = fields.joined(FORWARDED_FOR, b", ").map(|hops| [&hops, &b", "[..]].concat()).unwrap_or_default();
    fields.set(FORWARDED_FOR, [&earlier, client.address.as_bytes()].concat());
    if fields.values(FORWARDED_PROTO).next().is_none() {
        fields.append(FORWARDED_PROTO, scheme);
    }
}

fn is_among(name: &[u8], names: &[&str]) -> bool {
    let fold = |byte: &u8| if byte.is_ascii_alphanumeric() { byte.to_ascii_lowercase() } else { b'-' };
    names.iter().any(|known| {
        let compared = if known.ends_with('-') { name.get(..known.len()).unwrap_or_default() } else { name };
        compared.len() == known.len() && compared.iter().map(fold).eq(known.bytes())
    })
}
