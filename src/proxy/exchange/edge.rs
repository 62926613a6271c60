//! A gateway's side: believe nothing, normalise, and take only what a route names.

use super::Exchange;
use crate::message::{Fields, Head, ProxyError, Reason};
use crate::proxy::serve::ExternalClient;
use crate::routing::{Edge, VirtualHost};

const FORWARDED_FOR: &str = "x-forwarded-for";
const FORWARDED_PROTO: &str = "x-forwarded-proto";
/// Names, or with a hyphen at the end their beginnings, that say where a request came from.
const FORWARDING: [&str; 3] = ["x-forwarded-", "forwarded", "x-real-ip"];
/// Those that only a proxy of the mesh may write, and one that CGI programs take for their own outgoing proxy.
const INTERNAL: [&str; 4] = ["x-forwarded-client-cert", "x-envoy-", "pointsman-", "proxy"];

impl Exchange<'_> {
    /// The listener whose routes are to be tried. `None` asks for a redirect to the normalised target.
    pub(super) fn receive<'e>(
        &mut self,
        request: &mut Head,
        edge: &'e Edge,
    ) -> Result<Option<&'e VirtualHost>, ProxyError> {
        let outsider = self.origin.outsider.as_deref();
        let Some(outsider) = outsider.filter(|outsider| outsider.server_name.is_some() == edge.front.is_tls) else {
            self.relay.caller.close_after_response();
            return Err(Reason::Misdirected.because("this port has changed its protocol"));
        };
        describe_caller(&mut request.fields, outsider);
        self.relay.clock.caller_patience = Some(outsider.idle_timeout);
        edge.receive(request, outsider.server_name.as_deref())
    }
}

fn describe_caller(fields: &mut Fields, outsider: &ExternalClient) {
    let scheme = if outsider.server_name.is_some() { "https" } else { "http" };
    fields.retain(|name, _| {
        // An application may not tell other punctuation from a hyphen, though the proxy in front of us does.
        let is_believed =
            || outsider.is_trusted && name.iter().all(|byte| *byte == b'-' || byte.is_ascii_alphanumeric());
        !is_among(name, &INTERNAL) && (!is_among(name, &FORWARDING) || is_believed())
    });
    if !outsider.is_trusted {
        fields.append(FORWARDED_FOR, &*outsider.address);
        return fields.append(FORWARDED_PROTO, scheme);
    }
    let earlier = fields.joined(FORWARDED_FOR, b", ").map(|hops| [&hops, &b", "[..]].concat()).unwrap_or_default();
    fields.set(FORWARDED_FOR, [&earlier, outsider.address.as_bytes()].concat());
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
