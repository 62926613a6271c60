//! Parses YAML and JSON into a tree.
//!
//! Neither library reports the positions of values, but both borrow strings from the input, so a string's address gives
//! its offset.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor};

use super::tree::{MAX_DEPTH, Node, Pair, SyntaxError, Value};
use crate::model::Code;

/// Aliases may add this many values, and as many bytes of text times [`BYTES_PER_VALUE`], to what the file spells out.
const MAX_ALIASED_VALUES: usize = 1_000_000;
const BYTES_PER_VALUE: usize = 32;
const MAX_OPEN_BRACKETS: usize = 1_000;

pub fn yaml(text: &str) -> Result<Vec<Node<'_>>, SyntaxError> {
    refuse_deep_brackets(text)?;
    let state = ParserState::new(text);
    let documents = serde_yaml::Deserializer::from_str(text).map(|document| state.builder().deserialize(document));
    documents.collect::<Result<_, _>>().map_err(|error| {
        let position = error.location().map(|position| (position.line(), position.column()));
        state.error(position, &error.to_string())
    })
}

pub fn json(text: &str) -> Result<Vec<Node<'_>>, SyntaxError> {
    let state = ParserState::new(text);
    let mut parser = serde_json::Deserializer::from_str(text);
    let mut documents = Vec::new();
    while parser.end().is_err() {
        let document = state.builder().deserialize(&mut parser);
        documents
            .push(document.map_err(|error| state.error(Some((error.line(), error.column())), &error.to_string()))?);
    }
    Ok(documents)
}

/// Replaces the comments in JSON with spaces, preserving byte offsets.
pub(crate) fn without_comments(text: &str) -> Cow<'_, str> {
    let bytes = text.as_bytes();
    let mut kept = String::new();
    let mut at = 0;
    let mut quoted = false;
    while at < bytes.len() {
        let end = |mark: &str, extra| text[at..].find(mark).map_or(text.len(), |length| at + length + extra);
        let comment_end = match bytes[at..] {
            [b'#', ..] | [b'/', b'/', ..] if !quoted => end("\n", 0),
            [b'/', b'*', ..] if !quoted => end("*/", 2),
            _ => {
                quoted ^= bytes[at] == b'"';
                at += if quoted && bytes[at] == b'\\' { 2 } else { 1 };
                continue;
            }
        };
        kept.push_str(&text[kept.len()..at]);
        kept.extend(bytes[at..comment_end].iter().map(|byte| if *byte == b'\n' { '\n' } else { ' ' }));
        at = comment_end;
    }
    if kept.is_empty() { text.into() } else { [&kept, &text[kept.len()..]].concat().into() }
}

/// The YAML scanner takes quadratic time over open brackets, before any limit of ours can apply.
fn refuse_deep_brackets(text: &str) -> Result<(), SyntaxError> {
    let mut open = 0_usize;
    let mut quote = None;
    for (at, byte) in text.bytes().enumerate() {
        match (byte, quote) {
            (b'\n', _) => quote = None,
            (_, Some(mark)) if byte == mark => quote = None,
            (b'"' | b'\'', None) => quote = Some(byte),
            (b'[' | b'{', None) => open += 1,
            (b']' | b'}', None) => open = open.saturating_sub(1),
            _ => {}
        }
        if open > MAX_OPEN_BRACKETS {
            return Err(SyntaxError { at, code: Code::Limit, cause: too_deep() });
        }
    }
    Ok(())
}

pub(crate) fn too_deep() -> String {
    format!("nested deeper than the limit of {MAX_DEPTH} levels")
}

struct ParserState<'a> {
    text: &'a str,
    /// The end offset of the last string or float whose position is known.
    cursor: Cell<usize>,
    values_left: Cell<usize>,
}

impl<'a> ParserState<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, cursor: Cell::new(0), values_left: Cell::new(text.len() / 2 + MAX_ALIASED_VALUES) }
    }

    fn builder(&self) -> Builder<'_, 'a> {
        Builder { state: self, depth: 0 }
    }

    fn error(&self, position: Option<(usize, usize)>, message: &str) -> SyntaxError {
        let line_start = |line: usize| self.text.split_inclusive('\n').take(line.saturating_sub(1)).map(str::len).sum();
        let at = position.map_or(self.cursor.get(), |(line, _)| line_start(line));
        // The YAML library puts the whole path before a message of ours.
        match message.rsplit(": ").next().filter(|cause| cause.contains("limit")) {
            Some(cause) if cause.contains("repetition") => {
                SyntaxError { at, code: Code::Limit, cause: too_many_aliases() }
            }
            Some(cause) => SyntaxError { at, code: Code::Limit, cause: cause.into() },
            None => SyntaxError { at, code: Code::Syntax, cause: format!("{message}{}", self.likely_cause(at)) },
        }
    }

    /// A hint about copy-and-paste damage near a syntax error: a Markdown fence, a no-break space or a tab.
    fn likely_cause(&self, at: usize) -> &'static str {
        let (before, after) = self.text.split_at_checked(at).unwrap_or_default();
        let line = after.lines().next().unwrap_or_default();
        if line.starts_with("```") {
            "; this line is a Markdown fence"
        } else if line.contains('\u{a0}') {
            "; this line has a no-break space"
        } else if before.lines().next_back().is_some_and(|previous| previous.contains('\u{a0}')) {
            "; the line before has a no-break space"
        } else if line.trim_start_matches(' ').starts_with('\t') && !self.text.trim_start().starts_with(['{', '[']) {
            "; this line is indented with a tab, and YAML needs spaces"
        } else {
            ""
        }
    }

    /// The source text of the float just read. It matters for versions: `1.10` differs from `1.1`.
    fn spelling(&self, number: f64) -> Cow<'a, str> {
        let ahead = self.text.get(self.cursor.get()..).unwrap_or_default();
        let ahead = &ahead[..ahead.floor_char_boundary(512)];
        let uncommented = ahead.lines().filter_map(|line| line.split(" #").next());
        let mut words = uncommented.flat_map(|line| line.split([' ', '\t', ',', ':', '[', ']', '{', '}']));
        let Some(word) = words.find(|word| word.contains(['.', 'e', 'E']) && word.parse() == Ok(number)) else {
            return format!("{number:?}").into();
        };
        self.pass(word);
        word.into()
    }

    /// Moves the cursor past a slice of the text.
    fn pass(&self, slice: &str) {
        self.cursor.set(slice.as_ptr().addr().wrapping_sub(self.text.as_ptr().addr()).wrapping_add(slice.len()));
    }
}

fn too_many_aliases() -> String {
    format!("aliases expand past the limit of {MAX_ALIASED_VALUES} values, or of 100 for each one written")
}

/// A serde visitor that builds a [`Node`], enforcing the depth and alias expansion limits.
#[derive(Clone, Copy)]
struct Builder<'s, 'a> {
    state: &'s ParserState<'a>,
    depth: usize,
}

impl<'a> Builder<'_, 'a> {
    fn node<E: de::Error>(self, value: Value<'a>) -> Result<Node<'a>, E> {
        let (first, bytes) = match &value {
            Value::Text(text) => (None, text.len()),
            Value::List(items) => (items.first().map(|item| item.at), 0),
            Value::Map(pairs) => (pairs.first().map(|pair| pair.1.at), 0),
            _ => (None, 0),
        };
        let left = self.state.values_left.get().checked_sub(1 + bytes / BYTES_PER_VALUE);
        self.state.values_left.set(left.ok_or_else(|| E::custom(too_many_aliases()))?);
        Ok(Node { at: first.unwrap_or(self.state.cursor.get()), value })
    }

    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH { Err(E::custom(too_deep())) } else { Ok(Self { depth: self.depth + 1, ..self }) }
    }
}

impl<'a> DeserializeSeed<'a> for Builder<'_, 'a> {
    type Value = Node<'a>;

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<Node<'a>, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_integers {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E: de::Error>(self, number: $type) -> Result<Node<'a>, E> {
            self.node(Value::Number(number.to_string().into()))
        }
    )*};
}

impl<'a> Visitor<'a> for Builder<'_, 'a> {
    type Value = Node<'a>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    visit_integers!(visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128);

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Node<'a>, E> {
        self.node(Value::Number(self.state.spelling(number)))
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<Node<'a>, E> {
        self.node(Value::Flag(flag))
    }

    fn visit_unit<E: de::Error>(self) -> Result<Node<'a>, E> {
        self.node(Value::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Node<'a>, E> {
        self.node(Value::Null)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node<'a>, E> {
        self.node(Value::Text(text.to_owned().into()))
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'a str) -> Result<Node<'a>, E> {
        self.state.pass(text);
        self.node(Value::Text(text.into()))
    }

    /// A YAML tag, which means nothing to us.
    fn visit_enum<A: EnumAccess<'a>>(self, tagged: A) -> Result<Node<'a>, A::Error> {
        tagged.variant::<de::IgnoredAny>()?.1.newtype_variant_seed(self.deeper()?)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Node<'a>, A::Error> {
        let inner = self.deeper()?;
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(inner)? {
            items.push(item);
        }
        self.node(Value::List(items))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Node<'a>, A::Error> {
        let inner = self.deeper()?;
        let mut pairs = Vec::new();
        let mut merged = Vec::new();
        while let Some(key) = map.next_key_seed(inner)? {
            let node = Node { at: key.at, ..map.next_value_seed(inner)? };
            match key.value {
                Value::Text(name) if name == "<<" => merged.extend(node.items().iter().flat_map(Node::pairs).cloned()),
                Value::Text(name) | Value::Number(name) => pairs.push((name, node)),
                _ => pairs.push((key.text().unwrap_or("null").to_owned().into(), node)),
            }
        }
        merge(&mut pairs, merged);
        self.node(Value::Map(pairs))
    }
}

/// YAML's `<<`: a key that is already there wins.
fn merge<'a>(pairs: &mut Vec<Pair<'a>>, merged: Vec<Pair<'a>>) {
    if !merged.is_empty() {
        let mut seen: foldhash::HashSet<_> = pairs.iter().map(|pair| pair.0.clone()).collect();
        pairs.extend(merged.into_iter().filter(|pair| seen.insert(pair.0.clone())));
    }
}
