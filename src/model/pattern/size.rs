//! Estimates of the memory that a regular expression takes when compiled. The regex crate tells only by compiling it.

use std::convert::Infallible;

use regex_syntax::ast::{self, Ast, ClassSetItem, Flag, GroupKind};
use regex_syntax::hir::{Class, Hir, HirKind};
use regex_syntax::utf8::Utf8Sequences;

/// The fixed overhead of a compiled pattern, in bytes.
const BASE: usize = 6 << 10;
const STATE: usize = 48;
/// One byte range of a character class.
const TRANSITION: usize = 20;
/// The minimum size of a Unicode class.
const UNICODE_CLASS: usize = 8 << 10;
/// The charge for case-folding all of Unicode. Folding takes time per character, so each is charged one byte.
const ALL_CHARACTERS: usize = 1 << 20;

/// A lower bound that is known before the classes are looked up, which is the costly step.
pub(crate) fn of_syntax(ast: &Ast) -> usize {
    let Ok(classes) = ast::visit(ast, WideClasses::default());
    match classes.ignores_case {
        true => BASE + classes.folded_characters,
        false => BASE + classes.unicode * UNICODE_CLASS,
    }
}

pub fn compiled(hir: &Hir) -> usize {
    states(hir).saturating_add(BASE)
}

fn states(hir: &Hir) -> usize {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => STATE,
        HirKind::Literal(literal) => literal.0.len() * STATE,
        HirKind::Class(Class::Bytes(class)) => STATE + class.ranges().len() * TRANSITION,
        HirKind::Class(Class::Unicode(class)) => {
            let sequences = class.iter().flat_map(|range| Utf8Sequences::new(range.start(), range.end()));
            STATE + sequences.map(|sequence| sequence.len() * TRANSITION).sum::<usize>()
        }
        HirKind::Repetition(repetition) => {
            let copies = repetition.max.unwrap_or(repetition.min).max(1) as usize;
            states(&repetition.sub).saturating_add(STATE / 2).saturating_mul(copies)
        }
        HirKind::Capture(capture) => states(&capture.sub).saturating_add(2 * STATE),
        HirKind::Concat(parts) | HirKind::Alternation(parts) => parts.iter().map(states).fold(0, usize::saturating_add),
    }
}

/// Counts the character classes of a pattern that are costly to translate.
#[derive(Default)]
struct WideClasses {
    unicode: usize,
    /// A character inside nested classes is folded once for each.
    folded_characters: usize,
    nesting: usize,
    /// Whether any part of the pattern is case-insensitive.
    ignores_case: bool,
}

impl ast::Visitor for WideClasses {
    type Output = Self;
    type Err = Infallible;

    fn finish(self) -> Result<Self, Infallible> {
        Ok(self)
    }

    fn visit_pre(&mut self, ast: &Ast) -> Result<(), Infallible> {
        let flags = match ast {
            Ast::Flags(set) => Some(&set.flags),
            Ast::Group(group) if let GroupKind::NonCapturing(flags) = &group.kind => Some(flags),
            _ => None,
        };
        self.ignores_case |= flags.is_some_and(|flags| flags.flag_state(Flag::CaseInsensitive) == Some(true));
        if let Ast::ClassUnicode(_) = ast {
            self.unicode += 1;
            self.folded_characters += ALL_CHARACTERS;
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        let characters = match item {
            ClassSetItem::Unicode(_) => ALL_CHARACTERS,
            ClassSetItem::Range(range) => (range.end.c as usize).saturating_sub(range.start.c as usize),
            ClassSetItem::Bracketed(class) if class.negated => ALL_CHARACTERS,
            ClassSetItem::Ascii(class) if class.negated => ALL_CHARACTERS,
            _ => 0,
        };
        self.folded_characters += characters * (self.nesting + 1);
        self.unicode += usize::from(matches!(item, ClassSetItem::Unicode(_)));
        self.nesting += usize::from(matches!(item, ClassSetItem::Bracketed(_)));
        Ok(())
    }

    fn visit_class_set_item_post(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        self.nesting -= usize::from(matches!(item, ClassSetItem::Bracketed(_)));
        Ok(())
    }
}
