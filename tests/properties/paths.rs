use pointsman::routing::{Access, Action, Intention, Matcher, Normalization, PathMatch, Permission};
use proptest::prelude::*;
use proptest::sample::select;

use crate::{get, seeded};

const NO_HEADERS: &[(&str, &str)] = &[];

fn path() -> impl Strategy<Value = String> {
    let pieces =
        &["/", "/", "/", "admin", "admin", "x", ".", "..", "%2e", "%2f", "%5C", "\\", ";", "%61dmin", "%25", "%", "2e"]
            [..];
    prop::collection::vec(select(pieces), 0..8).prop_map(|pieces| format!("/{}", pieces.concat()))
}

fn normalized(path: &str) -> String {
    let mut request = get(path, NO_HEADERS);
    Normalization::default().apply(&mut request).unwrap();
    String::from_utf8(request.path().into()).unwrap()
}

/// An application with any mix of the usual liberties.
fn as_read_by_application(path: &str, [decodes, drops_parameters, merges]: [bool; 3]) -> String {
    let mut path = path.to_owned();
    if decodes {
        for (escape, text) in [("%2e", "."), ("%2f", "/"), ("%5C", "/"), ("%61", "a")] {
            path = path.replace(escape, text);
        }
    }
    let mut kept = Vec::new();
    for segment in path.split(['/', '\\']).skip(1) {
        match if drops_parameters { segment.split(';').next().unwrap() } else { segment } {
            "." => {}
            "" if merges => {}
            ".." => drop(kept.pop()),
            name => kept.push(name),
        }
    }
    format!("/{}", kept.join("/"))
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn no_spelling_reaches_a_denied_prefix(path in path(), liberties: [bool; 3]) {
        let matcher = Matcher { path: PathMatch::Prefix("/admin".into()), ..Matcher::default() };
        let permissions = vec![Permission { matcher, action: Action::Deny }];
        let intention = Intention { label: String::new(), source_namespace: None, source_name: None, action: None, permissions };
        let access = Access { intentions: vec![intention], ..Access::by_default(Action::Allow) };
        let forwarded = normalized(&path);
        if access.admit(&"web".into(), Some(&get(&forwarded, NO_HEADERS))).is_ok() {
            prop_assert!(!as_read_by_application(&forwarded, liberties).starts_with("/admin"), "{forwarded}");
        }
    }
}

#[test]
fn nothing_is_decoded_twice() {
    assert_eq!(normalized("/a/%252e%252e/%62"), "/a/%252e%252e/b");
    assert_eq!(normalized("/a/%%32%65%%32%65/b"), "/a/%%32%65%%32%65/b");
    assert_eq!(normalized("/a/./b/%2E%2e/c%2Fd//e/.."), "/a/c%2Fd//");
}
