//! Any text is a pattern or an error, and whatever a pattern matches begins with its literal prefix.
#![no_main]

use pointsman::model::pattern::Pattern;

libfuzzer_sys::fuzz_target!(|input: (&str, &[u8])| {
    let (source, value) = input;
    drop(pointsman::routing::Template::parse(source));
    if let Some(pattern) = Pattern::whole(source).ok().filter(|pattern| pattern.is_match(value)) {
        assert!(value.to_ascii_lowercase().starts_with(&pattern.literal_prefix().to_ascii_lowercase()));
    }
});
