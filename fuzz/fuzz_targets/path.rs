//! Normalising and authorising take any path, and leave no dot segment behind.
#![no_main]

#[path = "../../tests/properties/deny.rs"]
mod deny;

use pointsman::message::{Fields, Head};
use pointsman::routing::{Matcher, Normalization, PathMatch};

libfuzzer_sys::fuzz_target!(|path: &[u8]| {
    let mut request = Head::request(b"GET", &[b"/", path].concat(), Fields::default());
    Normalization::default().apply(&mut request).unwrap();
    assert!(request.path().split(|byte| *byte == b'/').all(|segment| segment != b".." && segment != b"."));
    let matcher = Matcher { path: PathMatch::Prefix("/a".into()), ..Matcher::default() };
    assert!(!deny::admits(matcher, &request) || !request.path().starts_with(b"/a"));
});
