//! Finds the byte ranges of list and object members in YAML, JSON or HCL, one level at a time. The text must parse.

use std::ops::Range;

use crate::config::read::Format;

#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub text: &'a str,
    pub format: Format,
}

/// The location of a value in the text.
#[derive(Clone)]
pub struct Place {
    pub span: Range<usize>,
    /// The style of the enclosing collection. `Bare` describes the value itself, whose text does not reveal it.
    pub within: Style,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// YAML by indentation.
    Block,
    /// In brackets or braces, in any format.
    Bracketed,
    /// HCL without braces: a whole file, or what follows a block's label.
    Bare,
}

/// A list or object, with the location of each member.
pub struct Collection {
    pub start: usize,
    pub is_list: bool,
    pub style: Style,
    pub members: Vec<Member>,
}

pub struct Member {
    /// Empty in a list.
    pub key: String,
    /// From its key or dash to the end of its value.
    pub span: Range<usize>,
    pub value: Place,
}

impl Text<'_> {
    pub fn documents(self) -> Vec<Place> {
        let place = |span, within| Place { span, within };
        let mut documents = Vec::new();
        match self.format {
            Format::Hcl => documents.push(place(self.skip_blanks(0)..self.text.len(), Style::Bare)),
            Format::Json => {
                let mut at = self.skip_blanks(0);
                while let Some(end) = self.value_end(at).filter(|end| *end > at) {
                    documents.push(place(at..end, Style::Bracketed));
                    at = self.skip_blanks(end);
                }
            }
            Format::Yaml => {
                let is_marker = |at: &usize| {
                    ["---", "..."].iter().any(|it| self.text[*at..].starts_with(it)) && self.is_blank(at + 3)
                };
                let mut start = 0;
                for end in self.line_starts(0..self.text.len()).filter(is_marker).chain([self.text.len()]) {
                    documents.push(self.block_value(start.min(end)..end));
                    start = end + 3;
                }
            }
        }
        documents
    }

    /// Splits a list or object into its members. `None` for a scalar.
    pub fn open(self, Place { span, within }: &Place) -> Option<Collection> {
        let start = span.start;
        let (is_list, style, members) = match (self.text[span.clone()].bytes().next()?, within) {
            (_, Style::Bare) => (false, Style::Bare, self.flow_members(start..span.end, false)?.0),
            (bracket @ (b'[' | b'{'), _) => {
                (bracket == b'[', Style::Bracketed, self.flow_members(start + 1..span.end, bracket == b'[')?.0)
            }
            (_, Style::Block) => (self.is_dash(start), Style::Block, self.block_members(span.clone())?),
            _ => return None,
        };
        Some(Collection { start, is_list, style, members })
    }

    pub fn scalar(self, span: Range<usize>) -> String {
        self.text[span].trim_matches(['"', '\'']).into()
    }

    fn block_members(self, span: Range<usize>) -> Option<Vec<Member>> {
        let column = self.column(span.start);
        let is_list = self.is_dash(span.start);
        let lines = self.line_starts(span.clone()).map(|at| self.skip(at, |byte| byte == b' ' || byte == b'\t'));
        let mut extents: Vec<Range<usize>> = Vec::new();
        for at in lines.filter(|at| *at < span.end && !matches!(self.byte(*at), Some(b'\n' | b'#'))) {
            let end = at + self.text[at..self.line_end(at).min(span.end)].trim_end().len();
            let is_continuation = self.is_dash(at) != is_list || matches!(self.byte(at), Some(b']' | b'}'));
            match extents.last_mut() {
                Some(extent) if self.column(at) != column || is_continuation => extent.end = end,
                _ => extents.push(at..end),
            }
        }
        let member = |span: Range<usize>| {
            let key_end = if is_list { span.start } else { self.scalar_end(span.start, false)? };
            let mark = self.skip(key_end, |byte| byte == b' ');
            let value =
                (mark < span.end && (is_list || self.byte(mark) == Some(b':'))).then_some(mark + 1..span.end)?;
            Some(Member { key: self.scalar(span.start..key_end), value: self.block_value(value), span })
        };
        extents.into_iter().map(member).collect()
    }

    /// The value in `room`, without the comments around it.
    fn block_value(self, room: Range<usize>) -> Place {
        let start = self.skip_properties(room.start);
        let span = match self.byte(start) {
            _ if start >= room.end => room.start..room.start,
            _ if self.text[start..room.end].contains('\n') && !self.text[start..].starts_with(['[', '{']) => {
                start..room.end
            }
            _ => {
                let ends_line = |end: &usize| self.skip_blanks(*end) >= room.end && *end <= room.end;
                let is_bracketed = self.text[start..].starts_with(['[', '{']);
                let end = if is_bracketed { self.value_end(start) } else { self.scalar_end(start, false) };
                start..end.filter(ends_line).unwrap_or(room.end)
            }
        };
        Place { span, within: Style::Block }
    }

    /// Returns the members up to a closing bracket or the end of `room`, and the offset at which they end.
    fn flow_members(self, room: Range<usize>, is_list: bool) -> Option<(Vec<Member>, usize)> {
        let mut members = Vec::new();
        let mut at = room.start;
        loop {
            at = self.skip_blanks(at);
            match self.byte(at).filter(|_| at < room.end) {
                None | Some(b']' | b'}') => return Some((members, at)),
                Some(b',') => at += 1,
                Some(_) => {
                    let member = self.flow_member(at, is_list).filter(|member| member.span.end > at)?;
                    at = member.span.end;
                    members.push(member);
                }
            }
        }
    }

    fn flow_member(self, start: usize, is_list: bool) -> Option<Member> {
        let key_end = if is_list { start } else { self.scalar_end(start, true)? };
        let key = self.scalar(start..key_end);
        let next = self.skip_blanks(key_end);
        let (span, within) = match self.byte(next)? {
            b':' | b'=' => self.flow_value(next + 1)?,
            byte if is_list || byte == b'{' || self.format != Format::Hcl => self.flow_value(next)?,
            _ if next == start => return None,
            _ => (self.flow_member(next, false)?.span, Style::Bare),
        };
        Some(Member { key, span: start..span.end, value: Place { span, within } })
    }

    fn flow_value(self, at: usize) -> Option<(Range<usize>, Style)> {
        let start = self.skip_properties(at);
        Some((start..self.value_end(start)?, Style::Bracketed))
    }

    fn value_end(self, start: usize) -> Option<usize> {
        match self.byte(start)? {
            bracket @ (b'[' | b'{') => {
                let closing = self.flow_members(start + 1..self.text.len(), bracket == b'[')?.1;
                self.byte(closing).map(|_| closing + 1)
            }
            b'<' if self.format == Format::Hcl => {
                let marker = self.text[start..self.line_end(start)].trim_start_matches(['<', '-']).trim();
                let mut lines = self.line_starts(start..self.text.len()).skip(1).map(|at| at..self.line_end(at));
                lines.find(|line| self.text[line.clone()].trim() == marker).map(|line| line.end)
            }
            _ => self.scalar_end(start, true),
        }
    }

    fn quoted_end(self, quote: u8, mut at: usize) -> Option<usize> {
        loop {
            match (quote, self.text.as_bytes().get(at..)?) {
                (b'"', [b'\\', ..]) | (b'\'', [b'\'', b'\'', ..]) => at += 2,
                (_, [byte, ..]) if *byte == quote => return Some(at + 1),
                _ => at += 1,
            }
        }
    }

    fn scalar_end(self, start: usize, in_flow: bool) -> Option<usize> {
        if let quote @ (b'"' | b'\'') = self.byte(start)? {
            return self.quoted_end(quote, start + 1);
        }
        let bytes = self.text.as_bytes();
        let ends = |at: &usize| match (bytes[*at], self.format) {
            (b'\n', _) => true,
            (b',' | b']' | b'}' | b'[' | b'{', _) => in_flow,
            (b':', Format::Yaml) => {
                self.is_blank(at + 1) || (in_flow && self.text[at + 1..].starts_with(['[', '{', ',', '}']))
            }
            (b'#', Format::Yaml) => *at > start && self.is_blank(at - 1),
            (byte, format) => format != Format::Yaml && b" \t:=#/\"".contains(&byte),
        };
        let end = (start..bytes.len()).find(ends).unwrap_or(bytes.len());
        Some(start + self.text[start..end].trim_end().len())
    }

    /// Skips whitespace and comments.
    pub(crate) fn skip_blanks(self, mut at: usize) -> usize {
        loop {
            at = match self.text.as_bytes()[at..] {
                [b' ' | b'\t' | b'\n', ..] => at + 1,
                [b'#', ..] => self.line_end(at),
                [b'/', b'/', ..] if self.format != Format::Yaml => self.line_end(at),
                [b'/', b'*', ..] if self.format != Format::Yaml => {
                    self.text[at + 2..].find("*/").map_or(self.text.len(), |length| at + length + 4)
                }
                _ => return at,
            };
        }
    }

    /// Skips whitespace, comments, and YAML anchors and tags.
    fn skip_properties(self, mut at: usize) -> usize {
        loop {
            at = self.skip_blanks(at);
            if self.format != Format::Yaml || !matches!(self.byte(at), Some(b'&' | b'!')) {
                return at;
            }
            at = self.skip(at, |byte| !byte.is_ascii_whitespace());
        }
    }

    pub fn skip(self, at: usize, is_skipped: impl Fn(u8) -> bool) -> usize {
        at + self.text.as_bytes()[at..].iter().take_while(|byte| is_skipped(**byte)).count()
    }

    fn line_starts(self, span: Range<usize>) -> impl Iterator<Item = usize> {
        let later = memchr::memchr_iter(b'\n', &self.text.as_bytes()[span.clone()]).map(move |at| span.start + at + 1);
        [span.start].into_iter().chain(later)
    }

    pub(crate) fn line_start(self, at: usize) -> usize {
        self.text[..at].rfind('\n').map_or(0, |end| end + 1)
    }

    pub(crate) fn line_end(self, at: usize) -> usize {
        self.text[at..].find('\n').map_or(self.text.len(), |length| at + length)
    }

    pub fn column(self, at: usize) -> usize {
        at - self.line_start(at)
    }

    pub fn byte(self, at: usize) -> Option<u8> {
        self.text.as_bytes().get(at).copied()
    }

    fn is_blank(self, at: usize) -> bool {
        self.byte(at).is_none_or(|byte| byte.is_ascii_whitespace())
    }

    fn is_dash(self, at: usize) -> bool {
        self.byte(at) == Some(b'-') && self.is_blank(at + 1)
    }
}
