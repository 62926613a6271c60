//! A rule of an HTTPRoute or GRPCRoute: filters, and then one of several backends, each with a chain of its own.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use super::route::draw_weighted;
use super::{Chain, Cors, EditContext, HeaderEdits};
use crate::message::{Fields, Head, Known, ProxyError, Reason};

#[derive(Debug)]
pub struct Rule {
    /// For people, such as `HTTPRoute shop/cart rules[0]`.
    pub name: String,
    pub filters: Vec<Filter>,
    pub backends: Vec<Backend>,
    pub listener_info: ListenerInfo,
}

/// The listener or Service port that a rule is attached to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct ListenerInfo {
    pub is_tls: bool,
    /// `None` takes the port from the request's `Host`.
    pub port: Option<u16>,
}

#[derive(Debug)]
pub struct Backend {
    /// For people, such as `shop/cart:80`.
    pub name: String,
    pub weight: u32,
    pub filters: Vec<Filter>,
    /// The backend's chain, whose routes carry the rule's timeouts, retries and mirrors. `Err` says why the backend is
    /// unusable; it keeps its share of requests, which then fail.
    pub chain: Result<Arc<Chain>, String>,
}

#[derive(Clone, Debug)]
pub enum Filter {
    RequestHeaders(HeaderEdits),
    ResponseHeaders(HeaderEdits),
    Rewrite {
        hostname: Option<String>,
        path: Option<NewPath>,
    },
    Redirect(Redirect),
    Cors(Cors),
    /// A filter that we cannot run. Requests fail rather than skip it, since it may enforce access control.
    Unresolved(String),
}

#[derive(Clone, Debug)]
pub enum NewPath {
    Whole(String),
    /// Both without a slash at the end.
    Prefix {
        old: String,
        new: String,
    },
}

#[derive(Clone, Debug)]
pub struct Redirect {
    pub status: u16,
    pub to_tls: Option<bool>,
    pub hostname: Option<String>,
    pub port: Option<u16>,
    pub path: Option<NewPath>,
}

/// A response that a filter makes, with no body.
#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub fields: Fields,
}

impl Rule {
    pub(crate) fn draw_backend(&self, random: u64) -> Option<usize> {
        draw_weighted(self.backends.iter().map(|backend| backend.weight).enumerate(), random)
    }

    /// Runs the rule's filters and then the backend's, and gives the chain that the request goes on to.
    pub fn admit(&self, backend: Option<usize>, request: &mut Head) -> Result<Result<&Arc<Chain>, Answer>, ProxyError> {
        for filter in self.filters_for(backend) {
            match filter {
                Filter::RequestHeaders(edits) => apply(edits, &mut request.fields),
                Filter::ResponseHeaders(_) => {}
                Filter::Rewrite { hostname, path } => {
                    hostname.iter().for_each(|hostname| request.fields.set("host", hostname));
                    path.iter().for_each(|path| request.set_path(&path.replacing(request.path())));
                }
                Filter::Redirect(redirect) => return redirect.answer(request, self.listener_info).map(Err),
                Filter::Cors(_) if Cors::is_preflight(request) => {
                    return Ok(Err(Answer { status: 204, fields: Fields::default() }));
                }
                Filter::Cors(_) => {}
                Filter::Unresolved(why) => return Err(Reason::InvalidBackend.because(why)),
            }
        }
        let backend = backend.ok_or_else(|| Reason::InvalidBackend.because(format_args!("{} has none", self.name)))?;
        self.backends[backend].chain.as_ref().map(Ok).map_err(|why| Reason::InvalidBackend.because(why))
    }

    pub(crate) fn edits_responses(&self, backend: Option<usize>) -> bool {
        self.filters_for(backend).any(|filter| matches!(filter, Filter::ResponseHeaders(_) | Filter::Cors(_)))
    }

    pub(crate) fn edit_response(&self, backend: Option<usize>, request: &Head, response: &mut Fields) {
        for filter in self.filters_for(backend) {
            match filter {
                Filter::ResponseHeaders(edits) => apply(edits, response),
                Filter::Cors(cors) => cors.grant(request, response),
                _ => {}
            }
        }
    }

    /// The chains of the backends that can be used.
    pub fn chains(&self) -> impl Iterator<Item = &Arc<Chain>> {
        self.backends.iter().filter_map(|backend| backend.chain.as_ref().ok())
    }

    fn filters_for(&self, backend: Option<usize>) -> impl Iterator<Item = &Filter> {
        self.filters.iter().chain(backend.map_or(&[][..], |backend| &self.backends[backend].filters))
    }
}

/// A filter's values are plain text, so they need no facts about the request.
fn apply(edits: &HeaderEdits, fields: &mut Fields) {
    let caller = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
    edits.apply(fields, EditContext { caller, request: &Fields::default() });
}

impl NewPath {
    fn replacing(&self, path: &[u8]) -> Vec<u8> {
        let path = match self {
            Self::Whole(new) => new.clone().into_bytes(),
            Self::Prefix { old, new } => [new.as_bytes(), path.strip_prefix(old.as_bytes()).unwrap_or(path)].concat(),
        };
        if path.is_empty() { b"/".into() } else { path }
    }
}

impl Redirect {
    fn answer(&self, request: &Head, listener: ListenerInfo) -> Result<Answer, ProxyError> {
        let hostname = self.hostname.as_ref().map_or(request.hostname(), String::as_bytes);
        if hostname.is_empty() {
            return Err(Reason::BadRequest.because("a redirect needs the request's Host"));
        }
        let (scheme, default_port) =
            if self.to_tls.unwrap_or(listener.is_tls) { ("https://", 443) } else { ("http://", 80) };
        let port = match self.port.or(self.to_tls.map(|_| default_port)).or(listener.port) {
            Some(port) if port == default_port => Vec::new(),
            Some(port) => format!(":{port}").into_bytes(),
            None => request.fields.known(Known::Host).unwrap_or_default()[request.hostname().len()..].to_vec(),
        };
        let path = self.path.as_ref().map_or_else(|| request.path().to_vec(), |path| path.replacing(request.path()));
        let query = &request.target()[request.path().len()..];
        let mut fields = Fields::default();
        fields.append("location", [scheme.as_bytes(), hostname, &port, &path, query].concat());
        Ok(Answer { status: self.status, fields })
    }
}
