//! Consul's filter language, which picks the instances of a subset.

mod parse;
mod selector;

use crate::model::Instance;
use crate::model::pattern::{Budget, Pattern};
use parse::{Expression, Operator};
use selector::{Selector, Value};

/// A parsed and type-checked filter expression.
#[derive(Clone, Debug)]
pub struct Filter(Expression<Test>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct InvalidFilter {
    /// `syntax`, `selector`, `operator`, `value` or `regex`.
    pub kind: &'static str,
    pub cause: String,
    pub hint: Option<String>,
}

#[derive(Clone, Debug)]
struct Test {
    selector: Selector,
    negated: bool,
    operand: Operand,
}

/// A test's operator and its parsed right-hand side.
#[derive(Clone, Debug)]
enum Operand {
    Text(String),
    Integer(i64),
    Flag(bool),
    Part(String),
    Pattern(Pattern),
    Empty,
}

impl Filter {
    /// The empty filter selects everything.
    pub fn parse(text: &str) -> Result<Self, InvalidFilter> {
        Self::parse_within(text, &Budget::default())
    }

    pub(crate) fn parse_within(text: &str, budget: &Budget) -> Result<Self, InvalidFilter> {
        parse::parse(text)?.try_map(&|test| Test::bind(test, budget)).map(Self)
    }

    pub fn matches(&self, instance: &Instance) -> bool {
        self.0.holds(&|test| test.selector.any(instance, |value| test.operand.accepts(value) != test.negated))
    }
}

impl InvalidFilter {
    fn new(kind: &'static str, cause: String) -> Self {
        Self { kind, cause, hint: None }
    }
}

impl Test {
    fn bind(
        parse::Test { path, operator, negated, value }: parse::Test,
        budget: &Budget,
    ) -> Result<Self, InvalidFilter> {
        let selector = Selector::find(&path)?;
        let name = || path.join(".");
        let unfit = |wanted| InvalidFilter::new("value", format!("{} is {wanted}, and {value:?} is not", name()));
        let operand = match (operator, selector.sample()) {
            (Operator::Equals, Value::Text(_)) => Operand::Text(value),
            (Operator::Equals, Value::Integer(_)) => {
                Operand::Integer(integer(&value).ok_or_else(|| unfit("an integer"))?)
            }
            (Operator::Equals, Value::Flag(_)) => Operand::Flag(flag(&value).ok_or_else(|| unfit("a boolean"))?),
            (Operator::Contains, Value::Text(_) | Value::List(_) | Value::Map(_) | Value::Addresses(_)) => {
                Operand::Part(value)
            }
            (Operator::Matches, Value::Text(_)) => {
                Operand::Pattern(Pattern::search(&value, budget).map_err(|error| {
                    InvalidFilter::new("regex", format!("{value:?} is not a regular expression: {error}"))
                })?)
            }
            (Operator::IsEmpty, Value::List(_) | Value::Map(_) | Value::Addresses(_) | Value::Objects(_)) => {
                Operand::Empty
            }
            (_, sample) => {
                let cause = format!("this operator does not apply to {}, which {}", name(), sample.operators());
                return Err(InvalidFilter::new("operator", cause));
            }
        };
        Ok(Self { selector, negated, operand })
    }
}

impl Operand {
    /// Tests a field's value. A missing map key fails every test, and so passes every negated one.
    fn accepts(&self, value: Value) -> bool {
        match (self, value) {
            (Self::Text(wanted), Value::Text(Some(text))) => wanted == text,
            (Self::Integer(wanted), Value::Integer(Some(number))) => *wanted == i64::from(number),
            (Self::Flag(wanted), Value::Flag(flag)) => *wanted == flag,
            (Self::Pattern(pattern), Value::Text(Some(text))) => pattern.is_match(text.as_bytes()),
            (Self::Part(part), Value::Text(Some(text))) => text.contains(part),
            (Self::Part(item), Value::List(list)) => list.contains(item),
            (Self::Part(key), Value::Map(map)) => map.contains_key(key),
            (Self::Part(key), Value::Addresses(map)) => map.contains_key(key),
            (Self::Empty, Value::List(list)) => list.is_empty(),
            (Self::Empty, Value::Map(map)) => map.is_empty(),
            (Self::Empty, Value::Addresses(map)) => map.is_empty(),
            (Self::Empty, Value::Objects(count)) => count == 0,
            _ => false,
        }
    }
}

/// Parses an integer with an optional base prefix, as Go does.
fn integer(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text).to_ascii_lowercase();
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x', ..] => (16, &unsigned[2..]),
        [b'0', b'o', ..] => (8, &unsigned[2..]),
        [b'0', b'b', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, &*unsigned),
        _ => (10, &*unsigned),
    };
    let sign = if text.starts_with('-') { '-' } else { '+' };
    i64::from_str_radix(&format!("{sign}{digits}"), radix).ok()
}

/// Parses a boolean as Go's `strconv.ParseBool` does.
pub fn flag(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// The text between two double quotes, with Go's escapes resolved. The error is the offset of a bad escape.
pub(crate) fn unescape(quoted: &str) -> Result<String, usize> {
    let mut bytes = Vec::with_capacity(quoted.len());
    let mut rest = quoted;
    while let Some((plain, escape)) = rest.split_once('\\') {
        bytes.extend_from_slice(plain.as_bytes());
        rest = push_escape(escape, &mut bytes).ok_or(quoted.len() - escape.len() - 1)?;
    }
    bytes.extend_from_slice(rest.as_bytes());
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Decodes one escape into `bytes`, and returns the text after it.
fn push_escape<'a>(escape: &'a str, bytes: &mut Vec<u8>) -> Option<&'a str> {
    let letter = escape.chars().next()?;
    if let Some(position) = "abfnrtv\\\"".find(letter) {
        bytes.push(b"\x07\x08\x0c\n\r\t\x0b\\\""[position]);
        return Some(&escape[1..]);
    }
    let (span, radix) = match letter {
        'x' => (1..3, 16),
        'u' => (1..5, 16),
        'U' => (1..9, 16),
        _ => (0..3, 8),
    };
    let digits = escape.get(span.clone()).filter(|digits| !digits.starts_with('+'))?;
    let code = u32::from_str_radix(digits, radix).ok()?;
    match letter {
        'u' | 'U' => bytes.extend_from_slice(char::from_u32(code)?.encode_utf8(&mut [0; 4]).as_bytes()),
        _ => bytes.push(code.try_into().ok()?),
    }
    Some(&escape[span.end..])
}
