//! A serde deserializer from the parsed tree to the model, as lenient as Consul's.
//!
//! On an error it records a diagnostic and supplies a default, so that one run reports every error.

use std::fmt::Write;
use std::sync::Arc;

use serde::de::value::{Error, StrDeserializer};
use serde::de::{DeserializeOwned, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use smallvec::{SmallVec, smallvec};

use super::tree::{Lines, Node, Pair, Value, same_key};
use crate::model::{Code, Diagnostic, FieldLines, GoDuration, Origin, Severity};

/// Bookkeeping fields in Consul's exports and replies that are ignored, by struct name.
const IGNORED: &[(&str, &[&str])] = &[
    ("IntentionSource", &["Precedence", "Type", "LegacyID", "LegacyMeta", "LegacyCreateTime", "LegacyUpdateTime"]),
    ("Registration", &["CreateIndex", "ModifyIndex", "ContentHash", "Token", "PeerName", "ProxyDestination"]),
    ("Node", &["CreateIndex", "ModifyIndex", "Partition", "PeerName", "Locality"]),
    ("CheckState", &["CreateIndex", "ModifyIndex", "Definition", "Interval", "Timeout", "ExposedPort"]),
    ("CheckState", &["Namespace", "Partition", "PeerName"]),
    ("CheckDefinition", &["Token"]),
];

/// The name, line index and decoding options of the file being read.
pub struct File {
    pub name: Arc<str>,
    pub lines: Lines,
    /// In HCL a repeated block adds to the first. Elsewhere a repeated key is a mistake.
    pub repeats_merge: bool,
    pub unknown_fields: Severity,
}

impl File {
    pub fn report(&self, node: &Node, diagnostic: Diagnostic) -> Diagnostic {
        Diagnostic { file: Some(self.name.clone()), line: Some(self.lines.of(node.at)), ..diagnostic }
    }
}

/// The state for decoding one entry or instance: the current field path, field offsets and diagnostics.
pub struct Reading<'f> {
    pub diagnostics: Vec<Diagnostic>,
    pub unknown_fields: Severity,
    pub kubernetes: bool,
    file: &'f File,
    /// The code of its errors.
    code: Code,
    path: String,
    offsets: Vec<(u64, usize)>,
}

type Nodes<'n> = SmallVec<[&'n Node<'n>; 1]>;

impl<'f> Reading<'f> {
    pub fn new(file: &'f File, code: Code) -> Self {
        let (diagnostics, path, offsets) = Default::default();
        Self { diagnostics, unknown_fields: file.unknown_fields, kubernetes: false, file, code, path, offsets }
    }

    pub fn decode<T: DeserializeOwned + Default>(&mut self, path: &str, node: Option<&Node>) -> T {
        self.decode_with(path, node, &[], |decoder| T::deserialize(decoder)).unwrap_or_default()
    }

    /// `elsewhere` are keys of `node` that the caller reads itself.
    pub(crate) fn decode_with<T>(
        &mut self,
        path: &str,
        node: Option<&Node>,
        elsewhere: &'static [&'static str],
        deserialize: impl FnOnce(Decoder) -> Result<T, Error>,
    ) -> Option<T> {
        path.clone_into(&mut self.path);
        let at = node.map_or(0, |node| node.at);
        self.offsets.extend(node.map(|node| (FieldLines::key(path), node.at)));
        let result = deserialize(Decoder { reading: self, nodes: node.into_iter().collect(), elsewhere });
        result.map_err(|error| self.note(at, Diagnostic::error(self.code, error.to_string()))).ok()
    }

    /// Refuses the keys of `node` that are not among `known`, or that stand twice.
    pub(crate) fn allow_only(&mut self, node: &Node, known: &'static [&'static str]) {
        self.path.clear();
        Decoder { reading: self, nodes: smallvec![node], elsewhere: &[] }.fields("", known);
    }

    pub fn origin(&self, node: &Node, with_fields: bool) -> Origin {
        let lines = &self.file.lines;
        let offsets = if with_fields { &self.offsets[..] } else { &[] };
        let fields = FieldLines::new(offsets.iter().map(|&(key, at)| (key, lines.of(at))).collect());
        Origin {
            file: Some(self.file.name.clone()),
            line: Some(lines.of(node.at)),
            kubernetes: self.kubernetes,
            object_name: None,
            fields,
        }
    }

    fn note(&mut self, at: usize, diagnostic: Diagnostic) {
        let dot = if self.path.is_empty() || diagnostic.field.is_empty() { "" } else { "." };
        let field = format!("{}{dot}{}", self.path, diagnostic.field);
        self.diagnostics.push(Diagnostic { line: Some(self.file.lines.of(at)), field, ..diagnostic });
    }

    fn mismatch(&mut self, node: &Node, wanted: &str) {
        self.note(node.at, Diagnostic::error(self.code, format!("expected {wanted}, found {}", node.describe())));
    }

    fn repeated(&mut self, first: &Node, again: &Node, key: &str) {
        let cause = format!("it is set twice, first on line {}", self.file.lines.of(first.at));
        let diagnostic = Diagnostic::error(self.code, cause).at(key);
        let lost_separator = same_key(key, "kind") && self.path.is_empty();
        self.note(
            again.at,
            if lost_separator { diagnostic.hint("is a `---` between entries missing?") } else { diagnostic },
        );
    }

    fn unknown(&mut self, (key, node): &Pair, known: &[&str]) {
        let is_free_form = self.path.ends_with(".config");
        let diagnostic = match self.unknown_fields {
            Severity::Error if !is_free_form => Diagnostic::error(self.code, format!("unknown field `{key}`")),
            _ => Diagnostic::warning(Code::UnknownField, format!("unknown field `{key}` has no effect")),
        };
        let listed = diagnostic.hint(format!("the fields here are {}", known.join(", ")));
        self.note(node.at, listed.at(&**key).suggest(key, known.iter().copied()));
    }

    /// Decodes the value one step further down the path.
    fn descend<'de, S: DeserializeSeed<'de>>(&mut self, step: Step, nodes: Nodes, seed: S) -> Result<S::Value, Error> {
        let length = self.path.len();
        match step {
            Step::Key(key) => self.path.extend([if length == 0 { "" } else { "." }, key]),
            Step::Index(index) => drop(write!(self.path, "[{index}]")),
        }
        self.offsets.extend(nodes.first().map(|node| (FieldLines::key(&self.path), node.at)));
        let value = seed.deserialize(Decoder { reading: self, nodes, elsewhere: &[] });
        self.path.truncate(length);
        value
    }
}

#[derive(Clone, Copy)]
enum Step<'n> {
    Key(&'n str),
    Index(usize),
}

/// Deserializes one field from all the nodes that set it. HCL allows a block to be repeated.
pub struct Decoder<'r, 'f, 'n> {
    reading: &'r mut Reading<'f>,
    nodes: Nodes<'n>,
    elsewhere: &'static [&'static str],
}

type Children<'n> = Vec<(Step<'n>, Nodes<'n>)>;

impl<'n> Decoder<'_, '_, 'n> {
    /// Decodes a scalar. An empty string counts as unset.
    fn scalar<T: Default>(&mut self, wanted: impl Fn() -> String, convert: impl Fn(&'n Node<'n>) -> Option<T>) -> T {
        if let [first, again, ..] = self.nodes[..] {
            self.reading.repeated(first, again, "");
        }
        let Some(&node) = self.nodes.first().filter(|node| !node.is_null() && node.text() != Some("")) else {
            return T::default();
        };
        convert(node).unwrap_or_else(|| {
            self.reading.mismatch(node, &wanted());
            T::default()
        })
    }

    fn integer<T: Default + TryFrom<u64>>(&mut self, max: u64) -> T {
        let whole = |text: &str| text.trim().strip_suffix(".0").unwrap_or(text.trim()).parse::<u64>().ok();
        self.scalar(|| format!("a whole number from 0 to {max}"), |node| whole(node.text()?)?.try_into().ok())
    }

    /// HCL's JSON form wraps an object in a list, so a list of objects counts as one object.
    fn pairs(&mut self) -> SmallVec<[&'n Pair<'n>; 16]> {
        let mut pairs = SmallVec::new();
        for &node in &self.nodes {
            if node.items().iter().all(|item| matches!(item.value, Value::Map(_))) {
                pairs.extend(node.items().iter().flat_map(Node::pairs));
            } else {
                self.reading.mismatch(node, "an object");
            }
        }
        pairs
    }

    fn fields(&mut self, name: &str, fields: &'static [&'static str]) -> Children<'n> {
        let mut children = Children::new();
        for pair @ (key, node) in self.pairs() {
            let Some(&field) = fields.iter().find(|field| same_key(field, key)) else {
                let ignored = IGNORED.iter().filter(|(within, _)| *within == name).flat_map(|(_, keys)| *keys);
                if !ignored.chain(self.elsewhere).any(|known| same_key(known, key)) {
                    self.reading.unknown(pair, &[fields, self.elsewhere].concat());
                }
                continue;
            };
            match children.iter_mut().find(|(step, _)| matches!(step, Step::Key(key) if *key == field)) {
                Some((_, nodes)) => self.add_repeat(nodes, node, field),
                None => children.push((Step::Key(field), smallvec![node])),
            }
        }
        children
    }

    fn add_repeat(&mut self, nodes: &mut Nodes<'n>, node: &'n Node<'n>, key: &str) {
        if self.reading.file.repeats_merge && node.text().is_none() {
            nodes.push(node);
        } else {
            self.reading.repeated(nodes[0], node, key);
        }
    }
}

macro_rules! decode_integers {
    ($($method:ident => $visit:ident: $type:ty),*) => {$(
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.integer::<$type>(<$type>::MAX.into()))
        }
    )*};
}

impl<'de> Deserializer<'de> for Decoder<'_, '_, '_> {
    type Error = Error;

    decode_integers!(deserialize_u16 => visit_u16: u16, deserialize_u32 => visit_u32: u32, deserialize_u64 => visit_u64: u64);

    fn deserialize_f64<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        let finite = |node: &Node| node.text()?.trim().parse().ok().filter(|number: &f64| number.is_finite());
        visitor.visit_f64(self.scalar(|| "a number".into(), finite))
    }

    fn deserialize_bool<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        // Kubernetes reads YAML 1.1, which has more ways to say yes and no.
        let flag = |node: &Node| match &*node.text()?.to_ascii_lowercase() {
            "yes" | "on" => Some(true),
            "no" | "off" => Some(false),
            text => crate::model::filter::flag(text),
        };
        visitor.visit_bool(self.scalar(|| "true or false".into(), flag))
    }

    fn deserialize_string<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        let text = self.scalar(|| "text".into(), Node::text);
        if text.contains(char::REPLACEMENT_CHARACTER) {
            self.reading.mismatch(self.nodes[0], "text saved as UTF-8");
        }
        visitor.visit_str(text)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(mut self, name: &str, visitor: V) -> Result<V::Value, Error> {
        if name != GoDuration::NAME {
            return visitor.visit_newtype_struct(self);
        }
        let native = !self.reading.kubernetes;
        let duration = |node: &Node| match &node.value {
            Value::Number(nanoseconds) if native => nanoseconds.parse().ok().map(GoDuration),
            _ => node.text()?.parse().ok(),
        };
        let duration = self.scalar(|| "a duration such as 250ms, 5s or 1m30s".into(), duration);
        visitor.visit_newtype_struct(StrDeserializer::new(&duration.to_string()))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.nodes.iter().all(|node| node.is_null()) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = self.nodes.iter().flat_map(|node| node.items());
        let children = items.enumerate().map(|(index, item)| (Step::Index(index), smallvec![item])).collect();
        visitor.visit_seq(Access::new(self.reading, children))
    }

    fn deserialize_map<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        let mut pairs = self.pairs();
        pairs.sort_by_key(|pair| &pair.0);
        let mut children = Children::new();
        for (key, node) in pairs {
            match children.last_mut() {
                Some((Step::Key(last), nodes)) if last == key => self.add_repeat(nodes, node, key),
                _ => children.push((Step::Key(key), smallvec![node])),
            }
        }
        visitor.visit_map(Access::new(self.reading, children))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let children = self.fields(name, fields);
        visitor.visit_map(Access::new(self.reading, children))
    }

    /// Only free-form maps come here.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let [node] = self.nodes[..] else { return self.deserialize_seq(visitor) };
        match &node.value {
            Value::Null => visitor.visit_unit(),
            Value::Flag(flag) => visitor.visit_bool(*flag),
            Value::Text(text) => visitor.visit_str(text),
            Value::Number(text) => match (text.parse(), text.parse()) {
                (Ok(integer), _) => visitor.visit_i64(integer),
                (_, fraction) => visitor.visit_f64(fraction.unwrap_or(f64::NAN)),
            },
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 f32 char str bytes byte_buf unit unit_struct tuple tuple_struct enum identifier ignored_any
    }
}

/// Gives serde the children of a list, map or struct.
struct Access<'r, 'f, 'n> {
    reading: &'r mut Reading<'f>,
    children: std::vec::IntoIter<(Step<'n>, Nodes<'n>)>,
}

impl<'r, 'f, 'n> Access<'r, 'f, 'n> {
    fn new(reading: &'r mut Reading<'f>, children: Children<'n>) -> Self {
        Self { reading, children: children.into_iter() }
    }
}

impl<'de> SeqAccess<'de> for Access<'_, '_, '_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.children.next().map(|(step, nodes)| self.reading.descend(step, nodes, seed)).transpose()
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.children.len())
    }
}

impl<'de> MapAccess<'de> for Access<'_, '_, '_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((Step::Key(key), _)) = self.children.as_slice().first() else { return Ok(None) };
        seed.deserialize(StrDeserializer::new(key)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.next_element_seed(seed)?.ok_or_else(|| serde::de::Error::custom("a key has no value"))
    }
}
