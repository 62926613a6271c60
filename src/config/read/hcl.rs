//! Parses HCL version 1, which Consul reads, into a tree. Unlike HCL 2, it allows blocks inside the objects of a list.

use std::borrow::Cow;

use super::serial::too_deep;
use super::tree::{MAX_DEPTH, Node, Pair, SyntaxError, Value};
use crate::model::Code;
use crate::model::filter::unescape;

type Parsed<T> = Result<T, SyntaxError>;

pub fn parse(text: &str) -> Parsed<Node<'_>> {
    let pairs = Parser { text, at: 0 }.body(None, 0)?;
    let at = pairs.first().map_or(0, |pair| pair.1.at);
    Ok(Node { at, value: if pairs.is_empty() { Value::Null } else { Value::Map(pairs) } })
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Parser<'a> {
    /// Parses attributes and blocks up to the `}` that matches the `{` at offset `opened`, or else to the end of the
    /// text.
    fn body(&mut self, opened: Option<usize>, depth: usize) -> Parsed<Vec<Pair<'a>>> {
        let mut pairs = Vec::new();
        loop {
            match (self.peek()?, opened) {
                (None, None) => return Ok(pairs),
                (None, Some(at)) => return Err(error(at, "this `{` is never closed")),
                (Some(b'}'), Some(_)) => {
                    self.at += 1;
                    return Ok(pairs);
                }
                _ => pairs.push(self.pair(depth, false)?),
            }
            self.eat(b',')?;
        }
    }

    /// `KEY = VALUE`, or `KEY "LABEL"... { ... }`, in which each label nests one level.
    fn pair(&mut self, depth: usize, is_label: bool) -> Parsed<Pair<'a>> {
        let at = self.at;
        let key = match self.peek()? {
            Some(b'"') => self.string()?,
            Some(byte) if begins_name(byte) => self.word().into(),
            _ => return Err(self.expected("a field name")),
        };
        let value = match self.peek()? {
            _ if depth > MAX_DEPTH => return Err(SyntaxError { at, code: Code::Limit, cause: too_deep() }),
            Some(b'=' | b':') if !is_label => {
                self.at += 1;
                self.value(depth)?.value
            }
            Some(b'{') => self.value(depth)?.value,
            Some(byte) if (byte == b'"' || begins_name(byte)) && !self.text[at..self.at].contains('\n') => {
                Value::Map(vec![self.pair(depth + 1, true)?])
            }
            _ if is_label => return Err(error(at, format!("expected `=` before `{key:.40}`, or `{{` after it"))),
            _ => return Err(error(at, format!("expected `=` or `{{` after `{key:.40}`"))),
        };
        Ok((key, Node { at, value }))
    }

    fn value(&mut self, depth: usize) -> Parsed<Node<'a>> {
        let first = self.peek()?;
        let at = self.at;
        let value = match first {
            Some(b'{' | b'[') if depth >= MAX_DEPTH => {
                return Err(SyntaxError { at, code: Code::Limit, cause: too_deep() });
            }
            Some(b'{') => {
                self.at += 1;
                Value::Map(self.body(Some(at), depth + 1)?)
            }
            Some(b'[') => Value::List(self.list(depth + 1)?),
            Some(b'"') => Value::Text(self.string()?),
            Some(b'<') => Value::Text(self.heredoc()?),
            _ => match self.word() {
                "true" => Value::Flag(true),
                "false" => Value::Flag(false),
                "null" => Value::Null,
                "" => return Err(self.expected("a value")),
                word => Value::Number(number(word).ok_or_else(|| error(at, format!("`{word:.40}` needs quotes")))?),
            },
        };
        Ok(Node { at, value })
    }

    fn list(&mut self, depth: usize) -> Parsed<Vec<Node<'a>>> {
        let opened = self.at;
        let mut items = Vec::new();
        self.at += 1;
        while !self.eat(b']')? {
            items.push(self.value(depth)?);
            match self.peek()? {
                Some(b',') => self.at += 1,
                Some(b']') => {}
                Some(_) => return Err(self.expected("`,` or `]`")),
                None => return Err(error(opened, "this `[` is never closed")),
            }
        }
        Ok(items)
    }

    fn string(&mut self) -> Parsed<Cow<'a, str>> {
        let bytes = self.text.as_bytes();
        let start = self.at + 1;
        let mut end = start;
        loop {
            match bytes.get(end) {
                Some(b'"') => break,
                Some(b'\\') => end += 2,
                Some(b'\n') | None => return Err(error(start, "this string is never closed")),
                Some(_) => end += 1,
            }
        }
        self.at = end + 1;
        let text = &self.text[start..end];
        if !text.contains('\\') {
            return Ok(text.into());
        }
        unescape(text).map(Cow::from).map_err(|at| error(start + at, "unknown escape; write a backslash as \\\\"))
    }

    /// `<<END` or, to drop the indentation of the closing line, `<<-END`.
    fn heredoc(&mut self) -> Parsed<Cow<'a, str>> {
        let opened = self.at;
        let header = self.text[opened..self.line_end(opened)].trim_end();
        let marker = header.strip_prefix("<<").map(|marker| marker.trim_start_matches('-'));
        let marker = marker.filter(|marker| !marker.is_empty()).ok_or_else(|| self.expected("a value"))?;
        let start = self.line_end(opened) + 1;
        let mut end = start;
        for line in self.text.get(start..).unwrap_or_default().split_inclusive('\n') {
            if line.trim() == marker {
                self.at = end + line.len();
                let indent = if header.starts_with("<<-") { &line[..line.len() - line.trim_start().len()] } else { "" };
                let lines = self.text[start..end].split_inclusive('\n');
                return Ok(lines.map(|line| line.strip_prefix(indent).unwrap_or(line)).collect::<String>().into());
            }
            end += line.len();
        }
        Err(error(opened, format!("no line `{marker:.40}` ends this text")))
    }

    fn word(&mut self) -> &'a str {
        let rest = &self.text[self.at..];
        let length = rest.find(|c: char| !c.is_alphanumeric() && !"_-.+".contains(c)).unwrap_or(rest.len());
        self.at += length;
        &rest[..length]
    }

    fn eat(&mut self, byte: u8) -> Parsed<bool> {
        let found = self.peek()? == Some(byte);
        self.at += usize::from(found);
        Ok(found)
    }

    /// Skips whitespace and comments, and returns the next byte without consuming it.
    fn peek(&mut self) -> Parsed<Option<u8>> {
        loop {
            self.at = match self.text.as_bytes()[self.at..] {
                [b' ' | b'\t' | b'\n', ..] => self.at + 1,
                [b'#', ..] | [b'/', b'/', ..] => self.line_end(self.at),
                [b'/', b'*', ..] => {
                    let length = self.text[self.at + 2..].find("*/");
                    self.at + 4 + length.ok_or_else(|| error(self.at, "this comment is never closed"))?
                }
                [byte, ..] => return Ok(Some(byte)),
                [] => return Ok(None),
            };
        }
    }

    fn line_end(&self, from: usize) -> usize {
        self.text[from..].find('\n').map_or(self.text.len(), |length| from + length)
    }

    fn expected(&self, what: &str) -> SyntaxError {
        match self.text[self.at..].chars().next() {
            Some(found) => error(self.at, format!("expected {what}, found {found:?}")),
            None => error(self.at, format!("expected {what}, found the end of the file")),
        }
    }
}

fn begins_name(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_'
}

fn number(word: &str) -> Option<Cow<'_, str>> {
    if let Some(hex) = word.strip_prefix("0x") {
        return u64::from_str_radix(hex, 16).ok().map(|number| number.to_string().into());
    }
    word.parse::<f64>().is_ok_and(f64::is_finite).then(|| word.into())
}

fn error(at: usize, cause: impl Into<String>) -> SyntaxError {
    SyntaxError { at, code: Code::Syntax, cause: cause.into() }
}
