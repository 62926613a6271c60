//! Normalising and authorising take any path, and leave no dot segment behind.
#![no_main]

use pointsman::message::{Fields, Head};
use pointsman::routing::{Access, Action, Intention, Matcher, Normalization, PathMatch, Permission};

libfuzzer_sys::fuzz_target!(|path: &[u8]| {
    let mut request = Head::request(b"GET", &[b"/", path].concat(), Fields::default());
    Normalization::default().apply(&mut request).unwrap();
    assert!(request.path().split(|byte| *byte == b'/').all(|segment| segment != b".." && segment != b"."));
    let matcher = Matcher { path: PathMatch::Prefix("/a".into()), ..Matcher::default() };
    let permissions = vec![Permission { matcher, action: Action::Deny }];
    let intention = Intention {
        label: String::new(),
        source_namespace: None,
        source_name: None,
        action: None,
        permissions,
        only_denies: false,
    };
    let access = Access { intentions: vec![intention], ..Access::by_default(Action::Allow) };
    assert!(access.admit(&"web".into(), Some(&request)).is_err() || !request.path().starts_with(b"/a"));
});
