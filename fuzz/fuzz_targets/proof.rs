//! No bytes make the parser of certificate proofs panic, and what it accepts encodes to the same bytes.
#![no_main]

use pointsman::transport::tls::Proof;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(proof) = Proof::parse(bytes) {
        assert_eq!(proof.encode().as_deref(), Some(bytes));
    }
});
