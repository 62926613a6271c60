//! The head of a request or a response.

use std::ops::Range;

use super::{Fields, Known};

/// A head holds no hop-by-hop field except `TE: trailers` and a live `Upgrade`. An HTTP/2 authority is its `Host`.
#[derive(Clone, Debug)]
pub struct Head {
    pub fields: Fields,
    pub length: Length,
    /// 0 in a request.
    pub status: u16,
    method: Range<u32>,
    /// A request's target, or a response's reason phrase.
    text: Range<u32>,
}

/// How much body follows a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    Empty,
    /// As `Content-Length` says. Over HTTP/2 even a length of 0 may be followed by trailers.
    Exact(u64),
    Unknown,
}

impl Head {
    pub fn request(method: &[u8], target: &[u8], mut fields: Fields) -> Self {
        let (method, text) = (fields.keep_text(method), fields.keep_text(target));
        Self { fields, length: Length::Empty, status: 0, method, text }
    }

    pub fn response(status: u16, phrase: &[u8], mut fields: Fields) -> Self {
        let text = fields.keep_text(phrase);
        Self { fields, length: Length::Empty, status, method: 0..0, text }
    }

    /// A TCP connection travels as a request that is granted with 101, so that it is routed, authorised and moved to
    /// another instance by the same code as HTTP. No caller can send one: the HTTP adapters refuse `CONNECT`.
    pub fn tcp() -> Self {
        Self::request(b"CONNECT", b"/", Fields::default())
    }

    pub fn is_tcp(&self) -> bool {
        self.method() == b"CONNECT"
    }

    pub fn is_request(&self) -> bool {
        self.status == 0
    }

    pub fn method(&self) -> &[u8] {
        self.fields.text(&self.method)
    }

    /// The path with its query.
    pub fn target(&self) -> &[u8] {
        self.fields.text(&self.text)
    }

    pub fn phrase(&self) -> &[u8] {
        self.fields.text(&self.text)
    }

    pub fn path(&self) -> &[u8] {
        let target = self.target();
        &target[..memchr::memchr(b'?', target).unwrap_or(target.len())]
    }

    /// Replaces the path and keeps the query.
    pub fn set_path(&mut self, path: &[u8]) {
        let target = [path, &self.target()[self.path().len()..]].concat();
        self.text = self.fields.keep_text(&target);
    }

    /// Names and values as written, not percent-decoded.
    pub fn query(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let query = self.target().get(self.path().len() + 1..).unwrap_or_default();
        query.split(|byte| *byte == b'&').filter(|pair| !pair.is_empty()).map(split_pair)
    }

    pub fn cookies(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.fields.values("cookie").flat_map(|line| line.split(|byte| *byte == b';')).map(|pair| {
            let (name, value) = split_pair(pair.trim_ascii());
            (name, value.strip_prefix(b"\"").and_then(|inner| inner.strip_suffix(b"\"")).unwrap_or(value))
        })
    }

    /// `Host` without its port.
    pub fn hostname(&self) -> &[u8] {
        let host = self.fields.known(Known::Host).unwrap_or_default();
        match memchr::memrchr(b':', host) {
            Some(colon) if !host.ends_with(b"]") => &host[..colon],
            _ => host,
        }
    }

    /// The hostname without a dot at its end, which names the same host.
    pub fn domain(&self) -> &[u8] {
        let hostname = self.hostname();
        hostname.strip_suffix(b".").unwrap_or(hostname)
    }

    pub fn size(&self) -> usize {
        self.method.len() + self.text.len() + self.fields.size()
    }

    pub fn is_idempotent(&self) -> bool {
        matches!(self.method(), b"GET" | b"HEAD" | b"OPTIONS" | b"TRACE" | b"PUT" | b"DELETE")
    }

    pub fn is_grpc(&self) -> bool {
        let subtype = self.fields.known(Known::ContentType).and_then(|kind| kind.strip_prefix(b"application/grpc"));
        matches!(subtype, Some([] | [b'+' | b';', ..]))
    }

    /// Whether a 101 may answer this request.
    pub fn asks_for_tunnel(&self) -> bool {
        self.fields.known(Known::Upgrade).is_some() || self.is_tcp()
    }

    pub fn opens_tunnel(&self) -> bool {
        self.status == 101
    }

    /// Whether another response head follows this one.
    pub fn is_interim(&self) -> bool {
        matches!(self.status, 100 | 102..=199)
    }

    pub fn is_whole_message(&self) -> bool {
        self.length == Length::Empty && !matches!(self.status, 100..=199)
    }
}

fn split_pair(pair: &[u8]) -> (&[u8], &[u8]) {
    match memchr::memchr(b'=', pair) {
        Some(at) => (&pair[..at], &pair[at + 1..]),
        None => (pair, &[]),
    }
}
