//! Intentions that are edited, broken and deleted under a running proxy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pointsman::config::compile::{Compiler, DeletedIntentions, IntentionUnit, Options, Purpose};
use pointsman::config::read::FileSet;
use pointsman::message::Head;
use pointsman::routing::Access;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::support::*;
use crate::tables::own;

const FILE: &str = "intentions.yaml";
const CALLERS: [&str; 4] = ["a", "b", "c", "stranger"];
const DELETION_DELAY: Duration = Duration::from_secs(5);

/// The sidecar of `my-app`, with a clock that the test moves.
struct Callee {
    folder: Folder,
    files: FileSet,
    compiler: Compiler,
    deleted: DeletedIntentions,
    now: Instant,
}

impl Callee {
    fn new() -> Self {
        let folder = Folder::canary();
        let (files, options) =
            (FileSet::new(vec![folder.path("")]), Options::new(Purpose::Sidecar { id: "my-app-1".into() }));
        let deleted = DeletedIntentions::new(IntentionUnit::Entry);
        let mut callee = Self { folder, files, compiler: Compiler::new(options), deleted, now: Instant::now() };
        callee.reload();
        callee
    }

    fn reload(&mut self) -> Arc<Access> {
        let mut snapshot = self.files.load();
        self.deleted.update(&snapshot.entries, self.now);
        snapshot.deleted_intentions = self.deleted.entries().cloned().collect();
        own(&self.compiler.compile(&snapshot).table.unwrap()).access.clone()
    }

    /// Those of [`CALLERS`] who get in.
    fn admitted(&mut self) -> Vec<&'static str> {
        let access = self.reload();
        CALLERS.into_iter().filter(|caller| access.admit(&(*caller).into(), None).is_ok()).collect()
    }

    fn after_saving(&mut self, text: impl AsRef<[u8]>) -> Vec<&'static str> {
        self.folder.write(FILE, text);
        self.admitted()
    }
}

fn intentions(sources: &str) -> String {
    entry("ServiceIntentions", "my-app", &format!("destination: {{name: my-app}}, sources: [{sources}]"))
}

#[test]
fn an_invalid_source_is_denied_and_the_others_take_effect() {
    let mut callee = Callee::new();
    assert_eq!(callee.after_saving(intentions("{name: c, action: deny}")), ["a", "b", "stranger"]);
    let edit = "{name: a, action: deny}, {name: b, action: alow}, {name: c, action: allow}";
    assert_eq!(callee.after_saving(intentions(edit)), ["c", "stranger"]);
}

#[test]
fn an_entry_that_is_invalid_as_a_whole_needs_both_versions_to_allow() {
    let mut callee = Callee::new();
    callee.after_saving(intentions("{name: c, action: deny}"));
    let edit = intentions("{name: a, action: deny}, {name: c, action: allow}").replace("sources:", "typo: 1, sources:");
    assert_eq!(callee.after_saving(edit), ["b", "stranger"]);
}

#[test]
fn an_entry_whose_destination_cannot_be_read_closes_its_namesake() {
    let nameless = intentions("{name: a, action: deny}").replace("destination:", "destinaton:");
    assert_eq!(Callee::new().after_saving(nameless), [""; 0]);
}

#[test]
fn deleted_intentions_deny_for_five_seconds_more() {
    let mut callee = Callee::new();
    callee.after_saving(intentions("{name: a, action: allow}, {name: '*', action: deny}"));
    callee.folder.remove(FILE);
    assert_eq!(callee.admitted(), ["a"]);
    callee.now += DELETION_DELAY - Duration::from_millis(1);
    assert_eq!(callee.admitted(), ["a"]);
    callee.now += Duration::from_millis(1);
    assert_eq!(callee.admitted(), CALLERS);
}

#[test]
fn an_allow_that_is_removed_ends_even_if_what_is_left_is_invalid() {
    let closed = entry("ServiceIntentions", "all", "destination: {name: '*'}, sources: [{name: '*', action: deny}]");
    let neighbour = entry("ServiceDefaults", "other", "protocol: http");
    for edit in [intentions("") + &neighbour, neighbour.replace("ServiceDefaults", "ServiceDefalts"), "# off".into()] {
        let mut callee = Callee::new();
        callee.folder.write("closed.yaml", &closed);
        assert_eq!(callee.after_saving(intentions("{name: a, action: allow}") + &neighbour), ["a"]);
        assert_eq!(callee.after_saving(&edit), [""; 0], "{edit}");
    }
}

#[test]
fn an_allow_that_is_deleted_beside_a_broken_file_stays_only_if_it_may_have_moved_there() {
    let allow = intentions("{name: a, action: allow}");
    for (broken, expected) in [("spec: [".to_owned(), &[][..]), (allow.clone() + "[", &["a"][..])] {
        let mut callee = Callee::new();
        let closed = "destination: {name: '*'}, sources: [{name: '*', action: deny}]";
        callee.folder.write("closed.yaml", entry("ServiceIntentions", "all", closed));
        assert_eq!(callee.after_saving(&allow), ["a"]);
        callee.folder.write("other.yaml", broken).remove(FILE);
        assert_eq!(callee.admitted(), expected);
    }
}

#[test]
fn a_path_that_either_of_two_duplicates_denies_is_denied() {
    let mut callee = Callee::new();
    let rule = |action, path| {
        intentions(&format!("{{name: a, permissions: [{{action: {action}, http: {{pathPrefix: {path}}}}}]}}"))
    };
    callee.after_saving(rule("allow", "/"));
    callee.folder.write("more.yaml", rule("deny", "/admin"));
    let access = callee.reload();
    let is_admitted = |path: &str| {
        access.admit(&"a".into(), Some(&Head::request(b"GET", path.as_bytes(), Default::default()))).is_ok()
    };
    assert!(is_admitted("/shop") && !is_admitted("/admin"));
}

#[test]
fn a_refusal_names_the_intention_and_its_entry() {
    let mut callee = Callee::new();
    callee.after_saving(intentions("{name: a, action: deny}"));
    let refusal = format!("{:?}", callee.reload().admit(&"a".into(), None).unwrap_err());
    assert!(
        refusal.contains("a => my-app") && refusal.contains("ServiceIntentions my-app in intentions.yaml"),
        "{refusal}"
    );
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Allow,
    Deny,
    MisspeltAction,
    UnknownField,
    NoAction,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    UnknownField,
    MisspeltKind,
    MisspeltDestination,
    MisspeltNamespace,
    SourceWithoutName,
    BrokenDocumentBeside,
}

/// Each source is a caller or `*`.
type Sources = Vec<(&'static str, Rule)>;

#[derive(Clone, Debug)]
enum Edit {
    Save(Sources, Flaw),
    /// A save in which no rule can be read.
    Garble(&'static str),
    Delete,
    Wait(Duration),
}

fn edit() -> impl Strategy<Value = Edit> {
    use Rule::*;
    let rule = select(vec![Allow, Allow, Allow, Deny, Deny, MisspeltAction, UnknownField, NoAction]);
    let sources = prop::collection::btree_map(select(vec!["a", "b", "c", "*"]), rule, 1..=4);
    let sources = sources.prop_map(Vec::from_iter).prop_shuffle();
    let flaw = select(vec![
        Flaw::UnknownField,
        Flaw::MisspeltKind,
        Flaw::MisspeltDestination,
        Flaw::MisspeltNamespace,
        Flaw::SourceWithoutName,
        Flaw::BrokenDocumentBeside,
    ]);
    prop_oneof![
        6 => (sources, prop_oneof![Just(Flaw::None), flaw]).prop_map(|(sources, flaw)| Edit::Save(sources, flaw)),
        2 => select(vec!["", "# all gone", "spec: [", "spec: {}", "kind: ServiceIntentions\nmetadata: {name: my-app"]).prop_map(Edit::Garble),
        1 => Just(Edit::Delete),
        1 => select(vec![1, 3, 6]).prop_map(|seconds| Edit::Wait(Duration::from_secs(seconds))),
    ]
}

fn written(sources: &Sources, flaw: Flaw) -> String {
    let source = |(name, rule): &(&str, Rule)| match rule {
        Rule::Allow => format!("{{name: '{name}', action: allow}}"),
        Rule::Deny => format!("{{name: '{name}', action: deny}}"),
        Rule::MisspeltAction => format!("{{name: '{name}', action: alow}}"),
        Rule::UnknownField => format!("{{name: '{name}', action: allow, permisions: []}}"),
        Rule::NoAction => format!("{{name: '{name}'}}"),
    };
    let text = intentions(&sources.iter().map(source).collect::<Vec<_>>().join(", "));
    match flaw {
        Flaw::None => text,
        Flaw::UnknownField => text.replace("sources:", "typo: 1, sources:"),
        Flaw::MisspeltKind => text.replace("ServiceIntentions", "ServiceIntention"),
        Flaw::MisspeltDestination => text.replace("destination:", "destinaton:"),
        Flaw::MisspeltNamespace => text.replace("destination: {", "destination: {namespce: default, "),
        Flaw::SourceWithoutName => text.replace("sources: [", "sources: [{action: deny}, "),
        Flaw::BrokenDocumentBeside => text + "---\nspec: [\n",
    }
}

fn allowed_by(sources: &Sources) -> Vec<&'static str> {
    let rule_for = |name: &str| sources.iter().find(|(source, _)| *source == name).map(|(_, rule)| *rule);
    let is_allowed = |caller: &&str| rule_for(caller).or(rule_for("*")).is_none_or(|rule| rule == Rule::Allow);
    CALLERS.into_iter().filter(is_allowed).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn nobody_gets_in_whom_the_newest_readable_rules_deny(edits in prop::collection::vec(edit(), 1..12)) {
        let mut callee = Callee::new();
        let mut newest_readable = Sources::new();
        let mut deleted_at = None;
        for edit in edits {
            match &edit {
                Edit::Save(sources, flaw) => {
                    callee.folder.write(FILE, written(sources, *flaw));
                    (newest_readable, deleted_at) = (sources.clone(), None);
                }
                Edit::Garble(text) => {
                    callee.folder.write(FILE, text);
                }
                Edit::Delete if callee.folder.path(FILE).exists() => {
                    callee.folder.remove(FILE);
                    deleted_at = deleted_at.or(Some(callee.now));
                }
                Edit::Delete => {}
                Edit::Wait(time) => callee.now += *time,
            }
            if deleted_at.is_some_and(|at| callee.now >= at + DELETION_DELAY) {
                newest_readable.clear();
            }
            let (admitted, allowed) = (callee.admitted(), allowed_by(&newest_readable));
            prop_assert!(admitted.iter().all(|caller| allowed.contains(caller)), "{admitted:?} got in after {edit:?}");
            if let Edit::Save(_, Flaw::None) = edit {
                prop_assert_eq!(admitted, allowed, "a readable entry takes effect in full");
            }
        }
    }
}
