use pointsman::message::{Fields, Head};
use pointsman::model::pattern::Pattern;
use pointsman::routing::{Condition, Matcher, Normalization, PathMatch, Subject, Test};
use proptest::prelude::*;
use proptest::sample::select;

use crate::deny::admits;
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

/// An application with any mix of the usual liberties. Servlet containers drop parameters before they decode.
fn as_read_by_application(path: &str, [drops_first, decodes, drops_parameters, merges]: [bool; 4]) -> String {
    let mut path = path.to_owned();
    if drops_first {
        path = path.split('/').map(|segment| segment.split(';').next().unwrap()).collect::<Vec<_>>().join("/");
    }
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

fn on_path(path: PathMatch) -> Matcher {
    Matcher { path, ..Matcher::default() }
}

fn on_header(name: &str, test: Test) -> Matcher {
    Matcher { conditions: vec![Condition::new(Subject::Header(name.into()), test)], ..Matcher::default() }
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn no_spelling_reaches_a_denied_prefix(
        path in path(),
        prefix in select(&["/admin", "/admin/x", "/x/admin"][..]),
        by_header: bool,
        liberties: [bool; 4],
    ) {
        let denied =
            if by_header { on_header(":path", Test::Prefix(prefix.into())) } else { on_path(PathMatch::Prefix(prefix.into())) };
        let forwarded = normalized(&path);
        if admits(denied, &get(&forwarded, NO_HEADERS)) {
            prop_assert!(!as_read_by_application(&forwarded, liberties).starts_with(prefix), "{forwarded}");
        }
    }
}

#[test]
fn a_deny_holds_for_an_application_that_takes_only_some_liberties() {
    let secrets = || on_path(PathMatch::Regex(Pattern::whole(r"/files/.*\.key").unwrap()));
    assert!(!admits(secrets(), &get("/files%2Fa;b.key", NO_HEADERS)));
    assert!(!admits(secrets(), &get("/files/a.key;%2Fb", NO_HEADERS)));
    assert!(admits(secrets(), &get("/files%2Fa;b%2F.txt", NO_HEADERS)));
}

#[test]
fn a_denied_path_is_denied_whichever_of_its_bytes_are_escaped() {
    let spellings = ["/café:a|b", "/caf%C3%A9%3Aa%7Cb", "/caf%c3%a9:a%7cb", "/café%3aa|b"];
    for (rule, sent) in spellings.into_iter().flat_map(|rule| spellings.map(|sent| (rule, sent))) {
        let longer = get(&format!("{sent}/x"), NO_HEADERS);
        assert!(!admits(on_path(PathMatch::Exact(rule.into())), &get(sent, NO_HEADERS)), "{rule} {sent}");
        assert!(!admits(on_path(PathMatch::Prefix(rule.into())), &longer), "{rule} {sent}");
        assert!(admits(on_path(PathMatch::Exact(rule.into())), &longer), "{rule} {sent}");
    }
}

#[test]
fn a_denied_method_is_denied_in_any_case() {
    let by_list = Matcher { methods: vec!["DELETE".into()], ..Matcher::default() };
    for denied in [by_list, on_header(":method", Test::Exact("DELETE".into()))] {
        let passes = |method: &str| admits(denied.clone(), &Head::request(method.as_bytes(), b"/", Fields::default()));
        assert_eq!(["DELETE", "delete", "Delete", "GET"].map(passes), [false, false, false, true]);
    }
}

#[test]
fn nothing_is_decoded_twice() {
    assert_eq!(normalized("/a/%252e%252e/%62"), "/a/%252e%252e/b");
    assert_eq!(normalized("/a/%%32%65%%32%65/b"), "/a/%%32%65%%32%65/b");
    assert_eq!(normalized("/a/./b/%2E%2e/c%2Fd//e/.."), "/a/c%2Fd//");
}
