//! A folder of `src/` imports only from those before it in `docs/architecture.md`.

use std::path::Path;

const LAYERS: &[&str] = &[
    "model",
    "message",
    "routing",
    "pki",
    "config",
    "transport",
    "telemetry",
    "proxy",
    "discovery",
    "rollout",
    "kubernetes",
    "admin",
    "cli",
];

fn layer(module: &str) -> usize {
    LAYERS.iter().position(|layer| *layer == module).unwrap_or_else(|| panic!("{module} has no layer"))
}

#[test]
fn imports_go_only_upwards() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let import = regex::Regex::new(r"\bcrate::(\{|[a-z_]+)").unwrap();
    let mut checked = 0;
    for file in walkdir::WalkDir::new(&root).into_iter().map(Result::unwrap) {
        let path = file.path().strip_prefix(&root).unwrap();
        let module = path.iter().next().unwrap_or_default().to_str().unwrap().trim_end_matches(".rs");
        if path.extension().is_none_or(|extension| extension != "rs") || ["lib", "main"].contains(&module) {
            continue;
        }
        let text = std::fs::read_to_string(file.path()).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        for used in code.flat_map(|line| import.captures_iter(line)).map(|found| found[1].to_owned()) {
            let place = format!("{} uses {used}", path.display());
            assert_ne!(used, "{", "{place}: name one module in each import");
            assert!(layer(&used) <= layer(module), "{place}, which is below it");
            let is_plumbing = ["pki", "transport", "telemetry"].contains(&module);
            assert!(
                !is_plumbing || !["routing", "config"].contains(&&*used),
                "{place}, and must know nothing of routing"
            );
            checked += 1;
        }
        // Sources publish to the shared state, and know nothing else of the proxy.
        let uses_proxy = text.replace("crate::proxy::live", "").contains("crate::proxy");
        assert!(module != "discovery" || !uses_proxy, "{} uses more of the proxy than `live`", path.display());
    }
    assert!(checked > 100);
}
