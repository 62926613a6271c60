//! Has the linker put the functions that a sidecar runs side by side. Scattered, they keep most of the binary resident.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=layout");
    let is = |name, value: &str| var(name).is_ok_and(|set| set == value);
    // Not every linker reads such a script, so one that the user chose is left alone.
    let chose_linker =
        var("RUSTC_LINKER").is_ok() || var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("link"));
    if is("PROFILE", "release") && is("CARGO_CFG_TARGET_OS", "linux") && !chose_linker {
        println!("cargo::rustc-link-arg-bins=-T{}/layout/sidecar.ld", env!("CARGO_MANIFEST_DIR"));
    }
}
