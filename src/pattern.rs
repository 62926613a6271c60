//! Regular expressions that mean what they mean in RE2, which Consul and Envoy use.

use std::cell::Cell;
use std::convert::Infallible;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use regex::{Regex, RegexBuilder};
use regex_syntax::ast::{self, AssertionKind, Ast, ClassPerl, ClassPerlKind, ClassSetItem};
use regex_syntax::hir::literal::Extractor;

pub const MAX_PATTERN_BYTES: usize = 4096;
/// The regex crate tells only whether a pattern fits a size, so a pattern counts as the first of these that it fits.
const COMPILED_SIZES: [usize; 4] = [8 << 10, 32 << 10, 128 << 10, 1 << 20];
const BUDGET_MIB: usize = 128;

/// What the patterns of one entry have taken so far.
#[derive(Default)]
pub struct Budget(Cell<usize>);

#[derive(Clone, Debug)]
pub struct Pattern {
    source: String,
    regex: Regex,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidPattern(String);

impl Pattern {
    /// A pattern that must cover the whole value, as in routes and intentions.
    pub fn whole(source: &str) -> Result<Self, InvalidPattern> {
        Self::whole_within(source, &Budget::default())
    }

    pub fn whole_within(source: &str, budget: &Budget) -> Result<Self, InvalidPattern> {
        Self::compile(source, &format!(r"\A(?:{})\z", translate(source)?), budget)
    }

    /// A pattern that may match anywhere, as in filters.
    pub fn search(source: &str, budget: &Budget) -> Result<Self, InvalidPattern> {
        Self::compile(source, &translate(source)?, budget)
    }

    fn compile(source: &str, translated: &str, Budget(spent): &Budget) -> Result<Self, InvalidPattern> {
        if spent.get() >= BUDGET_MIB << 20 {
            return Err(InvalidPattern(format!(
                "those before it in this entry reach the limit of {BUDGET_MIB} MiB, compiled"
            )));
        }
        let (mut size, mut built) = (0, Err(regex::Error::CompiledTooBig(0)));
        for larger in COMPILED_SIZES {
            if matches!(built, Err(regex::Error::CompiledTooBig(_))) {
                (size, built) = (larger, RegexBuilder::new(translated).size_limit(larger).build());
            }
        }
        spent.set(spent.get() + size);
        let regex = built.map_err(|error| {
            InvalidPattern(error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").into())
        })?;
        Ok(Self { source: source.into(), regex })
    }

    pub fn as_str(&self) -> &str {
        &self.source
    }

    /// A stray byte counts as one character, so that it cannot slip past `.*` in a deny rule.
    pub fn is_match(&self, value: &[u8]) -> bool {
        self.regex.is_match(&String::from_utf8_lossy(value))
    }

    /// ASCII text with which every match begins, letter case aside. It may be empty.
    pub fn literal_prefix(&self) -> Vec<u8> {
        let Ok(hir) = regex_syntax::parse(self.regex.as_str()) else { return Vec::new() };
        let literals = Extractor::new().extract(&hir);
        let common = literals.longest_common_prefix().unwrap_or_default();
        common.iter().copied().take_while(u8::is_ascii).collect()
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.regex.as_str() == other.regex.as_str()
    }
}

impl Eq for Pattern {}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.regex.as_str().hash(state);
    }
}

fn translate(source: &str) -> Result<String, InvalidPattern> {
    if source.len() > MAX_PATTERN_BYTES {
        return Err(InvalidPattern(format!("longer than the limit of {MAX_PATTERN_BYTES} bytes")));
    }
    let mut text = escape_literals(source);
    let ast = ast::parse::Parser::new().parse(&text).map_err(|error| InvalidPattern(error.kind().to_string()))?;
    let Ok(replacements) = ast::visit(&ast, AsciiClasses::default());
    for (span, ascii) in replacements.into_iter().rev() {
        text.replace_range(span, &ascii);
    }
    Ok(text)
}

/// Escapes what RE2 takes literally and the regex crate does not: `\Q...\E`, and a brace that begins no count.
fn escape_literals(source: &str) -> String {
    let mut text = String::new();
    let mut rest = source;
    while let Some(at) = rest.find(['\\', '{']) {
        text.push_str(&rest[..at]);
        rest = &rest[at..];
        let taken = if let Some(quoted) = rest.strip_prefix(r"\Q") {
            let literal = quoted.split_once(r"\E").map_or(quoted, |(literal, _)| literal);
            text.push_str(&regex::escape(literal));
            rest.len().min(literal.len() + 4)
        } else {
            let begins_count = rest[1..].starts_with(|c: char| c.is_ascii_digit());
            if rest.starts_with('{') && !begins_count {
                text.push('\\');
            }
            let characters = match rest.as_bytes() {
                [b'\\', b'p' | b'P' | b'x', b'{', ..] => 3,
                [b'\\', ..] => 2,
                _ => 1,
            };
            let length = rest.chars().take(characters).map(char::len_utf8).sum();
            text.push_str(&rest[..length]);
            length
        };
        rest = &rest[taken..];
    }
    text + rest
}

/// Finds `\d`, `\s`, `\w` and `\b`, which are ASCII in RE2.
#[derive(Default)]
struct AsciiClasses(Vec<(Range<usize>, String)>);

impl AsciiClasses {
    fn replace(&mut self, span: &ast::Span, ascii: String) {
        self.0.push((span.start.offset..span.end.offset, ascii));
    }

    fn replace_class(&mut self, class: &ClassPerl) {
        let members = match class.kind {
            ClassPerlKind::Digit => "0-9",
            ClassPerlKind::Space => r"\t\n\f\r\x20",
            ClassPerlKind::Word => "0-9A-Za-z_",
        };
        self.replace(&class.span, format!("[{}{members}]", if class.negated { "^" } else { "" }));
    }
}

impl ast::Visitor for AsciiClasses {
    type Output = Vec<(Range<usize>, String)>;
    type Err = Infallible;

    fn finish(self) -> Result<Self::Output, Infallible> {
        Ok(self.0)
    }

    fn visit_pre(&mut self, ast: &Ast) -> Result<(), Infallible> {
        match ast {
            Ast::ClassPerl(class) => self.replace_class(class),
            Ast::Assertion(at) if at.kind == AssertionKind::WordBoundary => self.replace(&at.span, r"(?-u:\b)".into()),
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        if let ClassSetItem::Perl(class) = item {
            self.replace_class(class);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(pattern: &str, value: impl AsRef<[u8]>) -> bool {
        Pattern::whole(pattern).unwrap().is_match(value.as_ref())
    }

    #[test]
    fn patterns_read_as_in_re2() {
        assert!(covers(r"\d+", "42") && !covers(r"\d+", "٤٢") && !covers(r"[\w-]+", "é"));
        assert!(covers("a|b", "b") && !covers("a|b", "ab"));
        assert!(covers("/users/{id}", "/users/{id}") && covers("a{2}", "aa") && covers(r"\p{L}", "é"));
        assert!(covers(r"\Qa.b\E+", "a.bb") && !covers(r"\Qa.b", "axb"));
        assert!(covers("/admin.*", b"/admin\xff"));
        assert!(Pattern::whole("a)(b").is_err());
    }

    #[test]
    fn a_budget_takes_many_ordinary_patterns_and_few_huge_ones() {
        let cost = |pattern| {
            let budget = Budget::default();
            Pattern::whole_within(pattern, &budget).unwrap();
            budget.0.get()
        };
        assert!(cost(r"/api/v\d+/users/[^/]+/.*") * 10_000 < BUDGET_MIB << 20);
        assert_eq!(cost(r"\pL{10}"), 1 << 20);
        let spent = Budget(Cell::new(BUDGET_MIB << 20));
        assert!(Pattern::whole_within("a", &spent).unwrap_err().to_string().contains("128 MiB"));
    }
}
