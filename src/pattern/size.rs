//! Estimates of the memory that a regular expression takes when compiled. The regex crate tells only by compiling it.

use std::convert::Infallible;

use regex_syntax::ast::{self, Ast, ClassSetItem, Flag, GroupKind};
use regex_syntax::hir::{Class, Hir, HirKind};
use regex_syntax::utf8::Utf8Sequences;

/// What any compiled pattern takes, beside its states.
const BASE: usize = 6 << 10;
const STATE: usize = 48;
/// One byte range of a character class.
const TRANSITION: usize = 20;
/// The least for a Unicode class.
const UNICODE_CLASS: usize = 8 << 10;
/// Folding the case of a wide class takes milliseconds, however small the result. It counts as a size that takes as long.
const FOLDED_WIDE_CLASS: usize = 1 << 20;
const WIDE_RANGE: u32 = 10_000;

/// A lower bound that is known before the classes are looked up, which is the costly step.
pub fn of_syntax(ast: &Ast) -> usize {
    let Ok(classes) = ast::visit(ast, WideClasses::default());
    match classes.ignores_case {
        true => BASE + (classes.unicode + classes.other) * FOLDED_WIDE_CLASS,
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

#[derive(Default)]
struct WideClasses {
    unicode: usize,
    /// Long ranges, and negated classes inside others.
    other: usize,
    /// Whether any part of the pattern may.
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
        self.unicode += usize::from(matches!(ast, Ast::ClassUnicode(_)));
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        match item {
            ClassSetItem::Unicode(_) => self.unicode += 1,
            ClassSetItem::Range(range) => {
                self.other += usize::from(range.end.c as u32 - range.start.c as u32 > WIDE_RANGE)
            }
            ClassSetItem::Bracketed(class) => self.other += usize::from(class.negated),
            ClassSetItem::Ascii(class) => self.other += usize::from(class.negated),
            _ => {}
        }
        Ok(())
    }
}
