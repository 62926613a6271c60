//! No HCL file makes the reader or the compiler panic, and every diagnostic names a line that exists.
#![no_main]

use pointsman::config::compile;
use pointsman::config::read::{Format, read};
use pointsman::model::Severity;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let lines = bytes.iter().filter(|byte| matches!(byte, b'\n' | b'\r')).count() + 1;
    for diagnostic in compile::check(&read("fuzz.hcl", Format::Hcl, bytes, Severity::Error), "dc1") {
        assert!(diagnostic.line.is_none_or(|line| (1..=lines).contains(&(line as usize))), "{diagnostic}");
    }
});
