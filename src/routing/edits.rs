//! Header modifiers.

use std::net::SocketAddr;

use crate::message::{Fields, Known};

/// Applied in the order of the fields. Names must have passed [`HeaderEdits::check_name`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HeaderEdits {
    pub remove: Vec<String>,
    pub set: Vec<(String, Template)>,
    pub add: Vec<(String, Template)>,
}

/// A header value in which Envoy's `%VARIABLE%`s stand for facts about the request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    source: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Piece {
    Text(String),
    CallerAddress,
    CallerIp,
    RequestHeader(String),
}

/// What the variables of a [`Template`] stand for.
#[derive(Clone, Copy)]
pub struct EditContext<'a> {
    pub caller: SocketAddr,
    pub request: &'a Fields,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidEdit {
    #[error("{0:?} is not a header name")]
    Name(String),
    #[error("{0} cannot be modified: routing or message framing depends on it")]
    Reserved(String),
    #[error("a header value cannot hold a line break or another control character")]
    Value,
    #[error(
        "%{0}% is not supported; the variables are %DOWNSTREAM_REMOTE_ADDRESS%, \
         %DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT% and %REQ(name)%, and %% is a percent sign"
    )]
    Variable(String),
}

impl HeaderEdits {
    pub(crate) fn check_name(name: &str) -> Result<(), InvalidEdit> {
        http::HeaderName::try_from(name).map_err(|_| InvalidEdit::Name(name.into()))?;
        let known = Known::of(name.as_bytes());
        if known.is_framing() || known == Known::Host { Err(InvalidEdit::Reserved(name.into())) } else { Ok(()) }
    }

    pub fn is_empty(&self) -> bool {
        self.remove.is_empty() && self.set.is_empty() && self.add.is_empty()
    }

    /// As in Envoy, a value that comes out empty is skipped.
    pub fn apply(&self, fields: &mut Fields, context: EditContext) {
        for name in &self.remove {
            fields.remove(name);
        }
        for (edits, replaces) in [(&self.set, true), (&self.add, false)] {
            for (name, template) in edits {
                match template.render(context).trim_ascii() {
                    [] => {}
                    value if replaces => fields.set(name, value),
                    value => fields.append(name, value),
                }
            }
        }
    }
}

impl Template {
    /// Text with no variables.
    pub fn literal(text: &str) -> Result<Self, InvalidEdit> {
        http::HeaderValue::from_bytes(text.as_bytes()).map_err(|_| InvalidEdit::Value)?;
        Ok(Self { source: text.into(), pieces: vec![Piece::Text(text.into())] })
    }

    /// A percent sign that begins no variable, as in `50%` or `a%20b`, stays as it is.
    pub fn parse(source: &str) -> Result<Self, InvalidEdit> {
        let mut template = Self::literal(source)?;
        template.pieces.clear();
        let mut rest = source;
        while let Some((text, after)) = rest.split_once('%') {
            let (piece, next) = match after.split_once('%') {
                Some(("", next)) => (Piece::Text("%".into()), next),
                Some((name, next)) if looks_like_variable(name) => (Piece::variable(name)?, next),
                _ => (Piece::Text("%".into()), after),
            };
            template.pieces.extend([Piece::Text(text.into()), piece]);
            rest = next;
        }
        template.pieces.push(Piece::Text(rest.into()));
        Ok(template)
    }

    pub fn as_str(&self) -> &str {
        &self.source
    }

    fn render(&self, context: EditContext) -> smallvec::SmallVec<[u8; 128]> {
        let mut value = smallvec::SmallVec::new();
        for piece in &self.pieces {
            match piece {
                Piece::Text(text) => value.extend_from_slice(text.as_bytes()),
                Piece::CallerAddress => value.extend(context.caller.to_string().bytes()),
                Piece::CallerIp => value.extend(context.caller.ip().to_string().bytes()),
                Piece::RequestHeader(name) => {
                    value.extend_from_slice(&context.request.joined(name, b",").unwrap_or_default());
                }
            }
        }
        value
    }
}

impl Piece {
    fn variable(name: &str) -> Result<Self, InvalidEdit> {
        match (name, name.strip_prefix("REQ(").and_then(|inner| inner.strip_suffix(')'))) {
            ("DOWNSTREAM_REMOTE_ADDRESS", _) => Ok(Self::CallerAddress),
            ("DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT", _) => Ok(Self::CallerIp),
            (_, Some(header)) if header.eq_ignore_ascii_case(":authority") => Ok(Self::RequestHeader("host".into())),
            (_, Some(header)) if !header.contains([':', '?']) => Ok(Self::RequestHeader(header.into())),
            _ => Err(InvalidEdit::Variable(name.into())),
        }
    }
}

fn looks_like_variable(text: &str) -> bool {
    let name = text.split('(').next().unwrap_or_default();
    name.len() > 2 && name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_')
}
