//! Applies edits to a document's text as byte-range replacements.

use std::ops::Range;
use std::rc::Rc;

use serde_json::{Value, json};

use super::diff::{Change, Edit, Step, is_free_form};
use super::layout::{Collection, Member, Place, Style, Text};
use super::render::{Writer, capital, capitalised, indented};
use crate::config::read::{Format, same_key};
use crate::model::identity::DEFAULT_NAMESPACE;
use crate::model::{Entry, or};

/// A collection and the index of one of its members.
#[derive(Clone)]
struct Slot(Rc<Collection>, usize);

struct Splicer<'a> {
    text: Text<'a>,
    root: Place,
    is_native: bool,
}

/// A byte range and its replacement.
type Splice = (Range<usize>, String);

/// Applies one or more leading edits, and returns the new text and their count. `None` if no edit is left or the text
/// has an unsupported shape.
pub fn apply(text: Text, entry: &Entry, edits: &[Edit]) -> Option<(String, usize)> {
    let Edit { path, change, is_native } = edits.first()?;
    let root = text.documents().iter().find_map(|document| find_entry(text, document, entry, *is_native))?;
    let splicer = Splicer { text, root, is_native: *is_native };
    let (splices, made) = match (splicer.series(edits), change) {
        (series, _) if !series.is_empty() => (series.concat(), series.len()),
        (_, Change::Set(value)) => (splicer.set(path, value)?, 1),
        (_, Change::Insert(_, value)) => (splicer.append(path, value)?, 1),
        (_, Change::Remove) => (splicer.remove(path)?, 1),
    };
    let mut new = String::new();
    let mut kept = 0;
    for (span, replacement) in splices {
        new.extend([text.text.get(kept..span.start)?, &replacement]);
        kept = span.end;
    }
    Some((new + &text.text[kept..], made))
}

fn find_entry(text: Text, place: &Place, entry: &Entry, is_native: bool) -> Option<Place> {
    let collection = text.open(place)?;
    let splicer = Splicer { text, root: place.clone(), is_native };
    let scalar = |path: &[&str]| {
        let found = splicer.find(&path.iter().map(|field| Step::Field((*field).into())).collect::<Vec<_>>());
        found.first().map(|slot| text.scalar(slot.member().value.span.clone())).unwrap_or_default()
    };
    let (kind, name) = match is_native {
        true => (entry.kind().native_name(), &["name"][..]),
        false => (entry.kind().name(), &["metadata", "name"][..]),
    };
    let is_entry = !collection.is_list
        && scalar(&["kind"]).eq_ignore_ascii_case(kind)
        && scalar(name) == *entry.name.name
        && or(&scalar(&["namespace"]), DEFAULT_NAMESPACE) == &*entry.name.namespace;
    let mut inner = collection.members.iter().filter(|member| collection.is_list || member.key == "items");
    is_entry.then(|| place.clone()).or_else(|| inner.find_map(|it| find_entry(text, &it.value, entry, is_native)))
}

impl Slot {
    fn member(&self) -> &Member {
        &self.0.members[self.1]
    }

    fn all(collection: Collection) -> impl Iterator<Item = Self> {
        let collection = Rc::new(collection);
        (0..collection.members.len()).map(move |index| Self(collection.clone(), index))
    }
}

impl Splicer<'_> {
    /// Finds the members at `path`. There may be several, since HCL repeats a block to add to it.
    fn find(&self, path: &[Step]) -> Vec<Slot> {
        let Some((last, parent)) = path.split_last() else { return Vec::new() };
        let fields = || self.objects(parent).into_iter().flat_map(Slot::all);
        match last {
            Step::Field(field) => fields().filter(|slot| same_key(&slot.member().key, field)).collect(),
            Step::Key(key) => fields().filter(|slot| slot.member().key == *key).collect(),
            Step::Index(index) => self.items(parent).into_iter().skip(*index).take(1).collect(),
        }
    }

    /// The list items at `path`. As in the config parser, a lone object counts as a list of one.
    fn items(&self, path: &[Step]) -> Vec<Slot> {
        let items = |slot: Slot| match self.text.open(&slot.member().value) {
            Some(list) if list.is_list => Slot::all(list).collect(),
            Some(_) => vec![slot],
            None => Vec::new(),
        };
        self.find(path).into_iter().flat_map(items).collect()
    }

    /// The objects at `path`. A list of objects counts as one object, split into parts.
    fn objects(&self, path: &[Step]) -> Vec<Collection> {
        let places = self.items(path).into_iter().map(|slot| slot.member().value.clone());
        places.chain(path.is_empty().then(|| self.root.clone())).filter_map(|place| self.text.open(&place)).collect()
    }

    fn set(&self, path: &[Step], value: &Value) -> Option<Vec<Splice>> {
        let (last, parent) = path.split_last()?;
        let is_free = matches!(last, Step::Field(field) if is_free_form(field));
        let spelt = if self.is_native { capitalised(value, is_free) } else { value.clone() };
        if let Some(slot) = self.find(path).first() {
            return Some(self.replace(slot, &spelt));
        }
        let (Step::Field(key) | Step::Key(key)) = last else { return None };
        let Some(object) = self.objects(parent).pop() else { return self.set(parent, &json!({key: value})) };
        let key = if self.is_native && matches!(last, Step::Field(_)) { capital(key) } else { key.clone() };
        let pair = self.writer(object.style).pair(&key, &spelt);
        let start = object.start + 1;
        Some(match Slot::all(object).last() {
            Some(last) => self.add_after(&last, &pair),
            None => Vec::from([(start..start, pair)]),
        })
    }

    fn replace(&self, slot: &Slot, value: &Value) -> Vec<Splice> {
        let member = slot.member();
        let writer = self.writer(slot.0.style);
        let span = member.value.span.clone();
        let column = self.text.column(member.span.start);
        if writer.is_nested(value) {
            // The value starts on a new line, so a trailing comment on the key's line stays in place.
            let colon = self.text.text[..span.start].trim_end_matches(' ').len();
            let end = self.text.line_end(span.end);
            return Vec::from([
                (colon..span.end, String::new()),
                (end..end, indented(&writer.after_key(value), column)),
            ]);
        }
        let new = match value {
            _ if span.is_empty() => writer.after_key(value),
            Value::String(text) => writer.text(text, self.text.byte(span.start)),
            _ => writer.value(value),
        };
        Vec::from([(span, new)])
    }

    /// Batches consecutive insertions or removals before the end of one list: a router may have thousands of routes.
    fn series(&self, edits: &[Edit]) -> Vec<Vec<Splice>> {
        let first = &edits[0];
        let mut items = None;
        let splices = |(made, edit): (usize, &Edit)| match (&first.change, &edit.change, edit.path.split_last()?) {
            (Change::Insert(..), Change::Insert(index, value), _) if edit.path == first.path => {
                let next = items.get_or_insert_with(|| self.items(&edit.path)).get(index.checked_sub(made)?)?;
                Some(self.add_before(next, &self.item(next, value)?))
            }
            (Change::Remove, Change::Remove, (Step::Index(index), list)) if first.path.starts_with(list) => {
                let items = items.get_or_insert_with(|| self.items(list));
                items.get(index + made + 1).map(|_| self.cut(&items[index + made]))
            }
            _ => None,
        };
        edits.iter().enumerate().map_while(splices).collect()
    }

    fn append(&self, path: &[Step], value: &Value) -> Option<Vec<Splice>> {
        let Some(last) = self.items(path).pop() else { return self.set(path, &json!([value])) };
        Some(self.add_after(&last, &self.item(&last, value)?))
    }

    /// The text of a new item that is to stand beside `neighbour`.
    fn item(&self, neighbour: &Slot, value: &Value) -> Option<String> {
        let value = if self.is_native { capitalised(value, false) } else { value.clone() };
        let writer = self.writer(neighbour.0.style);
        match self.text.format {
            _ if neighbour.0.is_list => Some(writer.item(&value)),
            Format::Hcl => Some(format!("{} {}", neighbour.member().key, writer.value(&value))),
            _ => None,
        }
    }

    fn add_before(&self, slot: &Slot, new: &str) -> Vec<Splice> {
        let start = slot.member().span.start;
        let Some(indent) = self.indent(slot) else { return Vec::from([(start..start, format!("{new}, "))]) };
        // Insert above the member's leading comments, so that they stay with it.
        let mut at = self.text.line_start(start);
        while let Some(above) = at.checked_sub(1).map(|end| self.text.line_start(end))
            && ["#", "//"].iter().any(|mark| self.text.text[above..at].trim_start().starts_with(mark))
        {
            at = above;
        }
        Vec::from([(at..at, format!("{indent}{}{}\n", indented(new, indent.len()), self.separator(slot)))])
    }

    fn add_after(&self, slot: &Slot, new: &str) -> Vec<Splice> {
        let span = &slot.member().span;
        let block = (slot.0.style == Style::Block).then(|| " ".repeat(self.text.column(span.start)));
        let Some(indent) = block.as_deref().or(self.indent(slot)) else {
            return Vec::from([(span.end..span.end, format!(", {new}"))]);
        };
        let comma = self.comma_after(slot.member());
        let new = indented(new, indent.len());
        let (before, after) = if comma.is_some() { ("", ",") } else { (self.separator(slot), "") };
        let end = self.text.line_end(comma.unwrap_or(span.end));
        Vec::from([(span.end..span.end, before.into()), (end..end, format!("\n{indent}{new}{after}"))])
    }

    /// Removes the member at `path`, and any optional parent that is left empty.
    fn remove(&self, path: &[Step]) -> Option<Vec<Splice>> {
        let slot = self.find(path).pop()?;
        let collection = &slot.0;
        let parent = &path[..path.len() - 1];
        let is_optional = parent.len() > usize::from(!self.is_native) && !matches!(parent.last(), Some(Step::Index(_)));
        let is_lone = collection.members.len() == 1 && self.find(parent).len() == 1;
        if is_lone && is_optional && (!collection.is_list || collection.style == Style::Block) {
            return self.remove(parent);
        }
        Some(self.cut(&slot))
    }

    fn cut(&self, slot: &Slot) -> Vec<Splice> {
        let collection = &slot.0;
        let member = slot.member();
        let comma = self.comma_after(member);
        let earlier = slot.1.checked_sub(1).map(|index| &collection.members[index]);
        let end = comma.map_or(member.span.end, |comma| comma + 1);
        let own = match (self.indent(slot), comma, earlier) {
            (Some(_), ..) => self.text.line_start(member.span.start).saturating_sub(1)..self.text.line_end(end),
            (None, None, Some(_)) => self.text.text[..member.span.start].trim_end_matches(' ').len()..end,
            (None, ..) => member.span.start..self.text.skip(end, |byte| byte == b' '),
        };
        let spare = earlier.and_then(|earlier| self.comma_after(earlier)).filter(|_| comma.is_none());
        spare.map(|at| at..at + 1).into_iter().chain([own]).map(|span| (span, String::new())).collect()
    }

    /// The member's indentation, or `None` if it shares a line with something else.
    fn indent(&self, slot: &Slot) -> Option<&str> {
        let span = &slot.member().span;
        let end = self.comma_after(slot.member()).map_or(span.end, |comma| comma + 1);
        let before = &self.text.text[self.text.line_start(span.start)..span.start];
        (before.trim().is_empty() && self.text.skip_blanks(end) >= self.text.line_end(end)).then_some(before)
    }

    fn comma_after(&self, member: &Member) -> Option<usize> {
        let next = self.text.skip_blanks(member.span.end);
        (member.value.within != Style::Block && self.text.byte(next) == Some(b',')).then_some(next)
    }

    /// The separator between two members on separate lines.
    fn separator(&self, Slot(collection, _): &Slot) -> &'static str {
        let has_none = collection.style == Style::Block || (self.text.format == Format::Hcl && !collection.is_list);
        if has_none { "" } else { "," }
    }

    fn writer(&self, style: Style) -> Writer {
        Writer { format: self.text.format, is_block: style == Style::Block }
    }
}
