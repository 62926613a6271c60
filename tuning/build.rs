//! Has the linker put what a sidecar runs side by side. Scattered, it keeps most of the binary resident.

use std::collections::BTreeSet;
use std::env::var;
use std::fs;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=tuning/sidecar.order");
    let is = |name, value: &str| var(name).is_ok_and(|set| set == value);
    // Not every linker reads such a script, so one that the user chose is left alone.
    let chose_linker =
        var("RUSTC_LINKER").is_ok() || var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("link"));
    if is("PROFILE", "release") && is("CARGO_CFG_TARGET_OS", "linux") && !chose_linker {
        let path = format!("{}/sidecar.ld", var("OUT_DIR")?);
        fs::write(&path, script(&fs::read_to_string("tuning/sidecar.order")?))?;
        println!("cargo::rustc-link-arg-bins=-T{path}");
        // Unpacked, they are 600 KB that every start reads.
        if var("HOST") == var("TARGET") && loader_reads_packed_relocations() {
            println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
        }
    }
    Ok(())
}

fn loader_reads_packed_relocations() -> bool {
    let said = Command::new("getconf").arg("GNU_LIBC_VERSION").output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&said).trim().strip_prefix("glibc 2.").and_then(|minor| minor.parse().ok()) >= Some(36)
}

fn script(order: &str) -> String {
    let sections = |name: &str| format!("*(.text*.{name}*)\n");
    let exact: String = order.lines().map(sections).collect();
    // Another compiler or dependency changes the hashes. Without its own, a name stands for all that it may have become.
    let stems: BTreeSet<_> = order.lines().filter_map(|name| name.rsplit_once("17h")).map(|(stem, _)| stem).collect();
    let alike: String = stems.into_iter().map(sections).collect();
    // The cryptography's assembly is all in plain `.text`.
    format!("SECTIONS {{ .text.sidecar : {{ *(.text) {exact} {alike} }} }} INSERT BEFORE .text;\n")
}
