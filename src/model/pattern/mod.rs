//! Regular expressions with the semantics of RE2, which Consul and Envoy use.
//!
//! A pattern is checked and sized without being compiled, so the controller never pays for a tenant's patterns.

mod size;

use std::cell::Cell;
use std::convert::Infallible;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError, Weak};

use regex::{Regex, RegexBuilder};
use regex_syntax::ast::{self, AssertionKind, Ast, ClassPerl, ClassPerlKind, ClassSetItem};
use regex_syntax::hir::literal::Extractor;

pub(crate) const MAX_PATTERN_BYTES: usize = 4096;
const MAX_COMPILED_MIB: usize = 4;
const DEFAULT_BUDGET_MIB: usize = 128;

/// Live patterns by translated text, so that a pattern shared by many discovery chains is compiled once.
static IN_USE: LazyLock<Mutex<SharedRegexes>> = LazyLock::new(Mutex::default);

type SharedRegexes = std::collections::HashMap<Arc<str>, Weak<OnceLock<Regex>>>;

/// The memory limit for one entry's compiled patterns, and the amount used so far.
pub struct Budget {
    limit_mib: usize,
    spent: Cell<usize>,
}

/// A validated RE2 pattern, compiled on first use.
#[derive(Clone, Debug)]
pub struct Pattern {
    source: String,
    /// In the syntax of the regex crate.
    translated: Arc<str>,
    regex: Arc<OnceLock<Regex>>,
}

impl Budget {
    pub(crate) fn of_mib(limit_mib: usize) -> Self {
        Self { limit_mib, spent: Cell::new(0) }
    }

    pub(crate) fn spent(&self) -> usize {
        self.spent.get()
    }

    /// Charges a pattern of `size` bytes, of which `counted` were charged earlier.
    fn spend(&self, size: usize, counted: usize) -> Result<(), InvalidPattern> {
        self.spent.update(|spent| spent + size.min(MAX_COMPILED_MIB << 20).saturating_sub(counted));
        if size > MAX_COMPILED_MIB << 20 {
            return Err(InvalidPattern(format!("compiled, it is over the limit of {MAX_COMPILED_MIB} MiB")));
        }
        if self.spent.get() > self.limit_mib << 20 {
            let limit = self.limit_mib;
            return Err(InvalidPattern(format!("the patterns of this entry pass the limit of {limit} MiB, compiled")));
        }
        Ok(())
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::of_mib(DEFAULT_BUDGET_MIB)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidPattern(String);

impl Pattern {
    /// A pattern that must cover the whole value, as in routes and intentions.
    pub fn whole(source: &str) -> Result<Self, InvalidPattern> {
        Self::whole_within(source, &Budget::default())
    }

    pub(crate) fn whole_within(source: &str, budget: &Budget) -> Result<Self, InvalidPattern> {
        Self::check(source, &format!(r"\A(?:{})\z", translate(source)?), budget)
    }

    /// A pattern that may match anywhere, as in filters.
    pub(crate) fn search(source: &str, budget: &Budget) -> Result<Self, InvalidPattern> {
        Self::check(source, &translate(source)?, budget)
    }

    fn check(source: &str, translated: &str, budget: &Budget) -> Result<Self, InvalidPattern> {
        let ast =
            ast::parse::Parser::new().parse(translated).map_err(|error| InvalidPattern(error.kind().to_string()))?;
        let at_least = size::of_syntax(&ast);
        budget.spend(at_least, 0)?;
        let hir = regex_syntax::hir::translate::Translator::new().translate(translated, &ast);
        let hir = hir.map_err(|error| InvalidPattern(error.kind().to_string()))?;
        budget.spend(size::compiled(&hir).max(at_least), at_least)?;

        let translated: Arc<str> = translated.into();
        let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        if in_use.len() == in_use.capacity() {
            in_use.retain(|_, regex| regex.strong_count() > 0);
        }
        let regex = in_use.get(&translated).and_then(Weak::upgrade).unwrap_or_default();
        in_use.insert(translated.clone(), Arc::downgrade(&regex));
        Ok(Self { source: source.into(), translated, regex })
    }

    /// Compiles the pattern now, to keep that off the request path.
    pub(crate) fn prepare(&self) {
        self.regex();
    }

    fn regex(&self) -> &Regex {
        let build = || RegexBuilder::new(&self.translated).size_limit(usize::MAX).build();
        self.regex.get_or_init(|| build().expect("the same parser has accepted it, and its size is bounded"))
    }

    pub fn as_str(&self) -> &str {
        &self.source
    }

    /// Invalid UTF-8 is matched as a replacement character, so that it cannot evade `.*` in a deny rule.
    pub fn is_match(&self, value: &[u8]) -> bool {
        self.regex().is_match(&String::from_utf8_lossy(value))
    }

    /// ASCII text with which every match begins, letter case aside. It may be empty.
    pub fn literal_prefix(&self) -> Vec<u8> {
        let Ok(hir) = regex_syntax::parse(&self.translated) else { return Vec::new() };
        let literals = Extractor::new().extract(&hir);
        let common = literals.longest_common_prefix().unwrap_or_default();
        common.iter().copied().take_while(u8::is_ascii).collect()
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.translated == other.translated
    }
}

impl Eq for Pattern {}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.translated.hash(state);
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

/// Escapes what is literal in RE2 but not in the regex crate: `\Q...\E`, and a brace that starts no repetition.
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
            budget.spent()
        };
        assert!(cost(r"/api/v\d+/users/[^/]+/.*") * 10_000 < DEFAULT_BUDGET_MIB << 20);
        assert!((400 << 10..1 << 20).contains(&cost(r"\pL{10}")));
        assert!(cost(&format!("(?i){}", "[!-\u{270f}]".repeat(300))) > 2 << 20);
        let spent = Budget { spent: Cell::new(DEFAULT_BUDGET_MIB << 20), ..Budget::default() };
        assert!(Pattern::whole_within("a", &spent).unwrap_err().to_string().contains("128 MiB"));
        for huge in [r"\pL{100}", "((a{1000}){1000}){1000}", "((a?){1000}){1000}", &r"(?i)\p{Any}".repeat(5)] {
            assert!(Pattern::whole(huge).unwrap_err().to_string().contains("limit of 4 MiB"), "{huge}");
        }
    }

    #[test]
    fn the_size_of_a_pattern_is_close_to_what_it_takes_compiled() {
        for pattern in [r"\pL{1,16}", "[a-z0-9]{900}", ".{300}", "(ab|cd|ef){200}", r"(?i)[a-z]{500}", "x{999}"] {
            let budget = Budget::default();
            let checked = Pattern::whole_within(pattern, &budget).unwrap();
            let fits = |size| RegexBuilder::new(&checked.translated).size_limit(size).build().is_ok();
            assert!(fits(budget.spent() * 2) && !fits(budget.spent() / 4), "{pattern}: {}", budget.spent());
        }
    }
}
