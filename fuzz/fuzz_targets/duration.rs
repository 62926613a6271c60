//! No text makes the parser of durations panic, and what it reads prints as text that reads the same.
#![no_main]

use pointsman::model::GoDuration;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(duration) = text.parse::<GoDuration>() {
        assert_eq!(duration.to_string().parse::<GoDuration>().unwrap(), duration);
    }
});
