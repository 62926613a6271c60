//! A recursive-descent parser for filters. Keywords are not reserved, so it backtracks when an alternative fails.

use super::{InvalidFilter, unescape};

const MAX_BYTES: usize = 16 * 1024;
const MAX_DEPTH: usize = 64;
const BLANKS: [char; 4] = [' ', '\t', '\r', '\n'];

/// A boolean expression with leaves of type `T`.
#[derive(Clone, Debug)]
pub enum Expression<T> {
    Any(Vec<Self>),
    All(Vec<Self>),
    Not(Box<Self>),
    Test(T),
}

pub struct Test {
    pub path: Vec<String>,
    pub operator: Operator,
    pub negated: bool,
    pub value: String,
}

#[derive(Clone, Copy)]
pub enum Operator {
    Equals,
    Contains,
    Matches,
    IsEmpty,
}

impl<T> Expression<T> {
    pub fn holds(&self, test: &impl Fn(&T) -> bool) -> bool {
        match self {
            Self::Any(parts) => parts.iter().any(|part| part.holds(test)),
            Self::All(parts) => parts.iter().all(|part| part.holds(test)),
            Self::Not(inner) => !inner.holds(test),
            Self::Test(leaf) => test(leaf),
        }
    }

    pub(crate) fn try_map<U, E>(self, map: &impl Fn(T) -> Result<U, E>) -> Result<Expression<U>, E> {
        let each = |parts: Vec<Self>| parts.into_iter().map(|part| part.try_map(map)).collect::<Result<_, E>>();
        Ok(match self {
            Self::Any(parts) => Expression::Any(each(parts)?),
            Self::All(parts) => Expression::All(each(parts)?),
            Self::Not(inner) => Expression::Not(Box::new(inner.try_map(map)?)),
            Self::Test(leaf) => Expression::Test(map(leaf)?),
        })
    }
}

pub fn parse(text: &str) -> Result<Expression<Test>, InvalidFilter> {
    if text.is_empty() {
        return Ok(Expression::All(Vec::new()));
    }
    if text.len() > MAX_BYTES {
        return Err(InvalidFilter::new("syntax", format!("the filter is longer than the limit of {MAX_BYTES} bytes")));
    }
    let mut parser = Parser { rest: text, furthest: (text, "a selector such as Service.Meta.version") };
    parser.blanks();
    let whole = parser.disjunction(0).filter(|_| {
        parser.blanks();
        parser.rest.is_empty() || parser.expected::<()>("`and`, `or` or the end").is_some()
    });
    whole.ok_or_else(|| {
        let (rest, expected) = parser.furthest;
        let column = text[..text.len() - rest.len()].chars().count() + 1;
        let found = if rest.is_empty() { "the end".into() } else { format!("`{rest:.20}`") };
        let cause = format!("at column {column}, expected {expected} but found {found}");
        let hint = match rest.chars().next() {
            Some('-') => Some("write a key with a hyphen in brackets: Service.Meta[\"pod-name\"]"),
            Some('\'') => Some("quote text with \" or `"),
            Some('\\') => Some("put a regular expression in backquotes, or double its backslashes"),
            _ => None,
        };
        InvalidFilter { kind: "syntax", cause, hint: hint.map(Into::into) }
    })
}

struct Parser<'a> {
    rest: &'a str,
    /// The remaining input at the furthest failure, and what was expected there. Used for the error message.
    furthest: (&'a str, &'static str),
}

impl<'a> Parser<'a> {
    fn disjunction(&mut self, depth: usize) -> Option<Expression<Test>> {
        let conjunction = |parser: &mut Self| parser.series("and", |p| p.negation(depth)).map(Expression::All);
        self.series("or", conjunction).map(Expression::Any)
    }

    fn series<T>(&mut self, separator: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.keywords(&[separator, ""]) {
            items.push(item(self)?);
        }
        Some(items)
    }

    fn negation(&mut self, depth: usize) -> Option<Expression<Test>> {
        if depth > MAX_DEPTH {
            self.furthest = ("", "nesting within the limit of 64 levels");
            return None;
        }
        if self.eat("(") {
            self.blanks();
            let inner = self.disjunction(depth + 1)?;
            self.blanks();
            return if self.eat(")") { Some(inner) } else { self.expected("`and`, `or` or `)`") };
        }
        let negated = self.attempt(|p| (p.eat("not") && p.blanks()).then(|| p.negation(depth + 1))?);
        match negated {
            Some(inner) => Some(Expression::Not(Box::new(inner))),
            None => self.attempt(Self::comparison).or_else(|| self.membership()).map(Expression::Test),
        }
    }

    /// A test that begins with its selector.
    fn comparison(&mut self) -> Option<Test> {
        let path = self.selector()?;
        for (words, negated) in [(&["is", "empty"][..], false), (&["is", "not", "empty"], true)] {
            if self.keywords(words) {
                return Some(Test { path, operator: Operator::IsEmpty, negated, value: String::new() });
            }
        }
        let worded = [("contains", Operator::Contains), ("matches", Operator::Matches)];
        let found = worded.into_iter().find_map(|(word, operator)| Some((operator, self.negatable(word)?)));
        self.blanks();
        let (operator, negated) = match found {
            Some(found) => found,
            None if self.eat("==") => (Operator::Equals, false),
            None if self.eat("!=") => (Operator::Equals, true),
            None => return self.expected("==, !=, contains, matches, in or `is empty`"),
        };
        self.blanks();
        Some(Test { path, operator, negated, value: self.value()? })
    }

    /// `VALUE in SELECTOR`.
    fn membership(&mut self) -> Option<Test> {
        let value = self.value()?;
        let Some(negated) = self.negatable("in") else {
            // A dotted word without `in` was probably meant as a selector, so keep the selector's error.
            let as_selector = value.starts_with(|c: char| c.is_ascii_alphabetic()) && value.contains('.');
            return if as_selector { None } else { self.expected("`in`, as only that test begins with a value") };
        };
        Some(Test { path: self.selector()?, operator: Operator::Contains, negated, value })
    }

    fn selector(&mut self) -> Option<Vec<String>> {
        let mut path = vec![self.word().or_else(|| self.expected("a selector such as Service.Meta.version"))?];
        let dotted =
            |p: &mut Self| p.eat(".").then(|| p.word().or_else(|| p.expected("a name that begins with a letter")))?;
        while let Some(part) = self.attempt(dotted).or_else(|| self.attempt(Self::index)) {
            path.push(part);
        }
        Some(path)
    }

    fn index(&mut self) -> Option<String> {
        self.eat("[").then(|| self.blanks())?;
        let key = self.string()?;
        self.blanks();
        if self.eat("]") { Some(key) } else { self.expected("`]`") }
    }

    fn word(&mut self) -> Option<String> {
        let starts = self.rest.starts_with(|c: char| c.is_ascii_alphabetic());
        starts.then(|| self.run(|c| c.is_ascii_alphanumeric() || c == '_').into())
    }

    fn value(&mut self) -> Option<String> {
        if self.rest.starts_with(['"', '`']) {
            return self.string();
        }
        let start = self.rest;
        let bare = self.run(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-'));
        if self.rest.starts_with('[') {
            self.rest = start;
            return self.selector().map(|parts| parts.join("."));
        }
        if bare.is_empty() { self.expected("a value") } else { Some(bare.into()) }
    }

    /// A string ends at the next quote, even after a backslash.
    fn string(&mut self) -> Option<String> {
        let Some(quote) = self.rest.chars().next().filter(|c| matches!(c, '"' | '`')) else {
            return self.expected("quoted text");
        };
        let inner = &self.rest[1..];
        let closed = inner.split_once(quote).filter(|(text, _)| quote == '`' || !text.contains('\n'));
        let Some((text, after)) = closed else {
            self.rest = "";
            return self.expected("a closing quote");
        };
        let text = if quote == '`' { Ok(text.replace('\r', "")) } else { unescape(text) };
        self.rest = text.as_ref().map_or_else(|&at| &inner[at..], |_| after);
        text.ok().or_else(|| self.expected("one of Go's escapes"))
    }

    /// Reads `WORD` or `not WORD` between blanks, and tells whether it was negated.
    fn negatable(&mut self, word: &str) -> Option<bool> {
        if self.keywords(&[word, ""]) { Some(false) } else { self.keywords(&["not", word, ""]).then_some(true) }
    }

    /// Consumes all of these words, each after at least one blank, or else consumes nothing.
    fn keywords(&mut self, words: &[&str]) -> bool {
        self.attempt(|p| words.iter().all(|word| p.blanks() && p.eat(word)).then_some(())).is_some()
    }

    fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let start = self.rest;
        let result = read(self);
        if result.is_none() {
            self.rest = start;
        }
        result
    }

    fn expected<T>(&mut self, what: &'static str) -> Option<T> {
        if self.rest.len() < self.furthest.0.len() {
            self.furthest = (self.rest, what);
        }
        None
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn blanks(&mut self) -> bool {
        !self.run(|c| BLANKS.contains(&c)).is_empty()
    }

    fn run(&mut self, accept: impl Fn(char) -> bool) -> &'a str {
        let (run, rest) = self.rest.split_at(self.rest.find(|c| !accept(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        run
    }
}
