//! A parsed document of any format.

use std::borrow::Cow;

use crate::model::Code;

pub(crate) const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug)]
pub struct Node<'a> {
    /// The byte offset of the node's key or, if it has no key, of its value.
    pub at: usize,
    pub value: Value<'a>,
}

#[derive(Clone, Debug)]
pub enum Value<'a> {
    Null,
    Flag(bool),
    /// The number's source text, since `1.10` may be meant as a string.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    List(Vec<Node<'a>>),
    /// In order, with any repeated keys.
    Map(Vec<Pair<'a>>),
}

pub type Pair<'a> = (Cow<'a, str>, Node<'a>);

pub struct SyntaxError {
    pub at: usize,
    pub code: Code,
    pub cause: String,
}

impl<'a> Node<'a> {
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn pairs(&self) -> &[Pair<'a>] {
        if let Value::Map(pairs) = &self.value { pairs } else { &[] }
    }

    /// A lone value counts as a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn get(&self, field: &str) -> Option<&Self> {
        self.pairs().iter().find(|(key, _)| same_key(key, field)).map(|(_, node)| node)
    }

    /// The text of a scalar.
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) | Value::Number(text) => Some(text),
            Value::Flag(flag) => Some(if *flag { "true" } else { "false" }),
            _ => None,
        }
    }

    pub(crate) fn text_of(&self, field: &str) -> &str {
        self.get(field).and_then(Self::text).unwrap_or_default()
    }

    pub(crate) fn describe(&self) -> String {
        match (&self.value, self.text()) {
            (_, Some(text)) => format!("`{text:.40}`"),
            (Value::List(_), _) => "a list".into(),
            (Value::Null, _) => "nothing".into(),
            _ => "an object".into(),
        }
    }
}

/// `PathPrefix`, `pathPrefix` and `path_prefix` are one key.
pub fn same_key(one: &str, other: &str) -> bool {
    fn letters(key: &str) -> impl Iterator<Item = u8> {
        key.bytes().filter(|byte| *byte != b'_').map(|byte| byte.to_ascii_lowercase())
    }
    letters(one).eq(letters(other))
}

/// The offsets at which lines end.
pub struct Lines(Vec<usize>);

impl Lines {
    pub fn new(text: &str) -> Self {
        Self(memchr::memchr_iter(b'\n', text.trim_end().as_bytes()).collect())
    }

    pub fn of(&self, at: usize) -> u32 {
        self.0.partition_point(|end| *end < at) as u32 + 1
    }
}
