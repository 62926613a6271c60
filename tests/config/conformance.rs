//! Cases recorded from a real Consul. Those flagged `quirk-` get our own, documented result.

use serde_json::{Value, json};

use crate::support::Folder;

fn has_flag(case: &Value, flag: &str) -> bool {
    case["flags"].as_array().unwrap().contains(&flag.into())
}

fn chains(form: &str) {
    let corpus: Value = serde_json::from_str(include_str!("../conformance/chains.json")).unwrap();
    for case in corpus["cases"].as_array().unwrap() {
        let (name, service, entries) =
            (&case["name"], case["service"].as_str().unwrap(), case[form].as_array().unwrap());
        let folder = Folder::with("entries.json", case[form].to_string());
        let mut expected = case["expect"].clone();
        if let Some(reason) = expected["reason"].as_str() {
            let errors: Vec<_> = folder.check().into_iter().filter(|line| line.starts_with("error")).collect();
            let has_reason = |line: &String| line.starts_with(&format!("error {reason} "));
            assert!(!errors.is_empty() && errors.iter().all(has_reason), "{name}: {errors:#?}");
            assert_eq!(folder.run(&["chain", service]).code, 1, "{name}");
            folder.write("entries.json", json!(entries[..entries.len() - 1]).to_string());
        } else {
            expected.as_object_mut().unwrap().remove("accepted");
            if has_flag(case, "quirk-empty-protocol") {
                expected["protocol"] = "http".into();
            }
            assert_eq!(folder.json(&["chain", service]), expected, "{name}");
        }
        assert_eq!(folder.run(&["check"]).code, 0, "{name}");
    }
}

#[test]
fn chains_from_native_entries() {
    chains("entries");
}

#[test]
fn chains_from_kubernetes_objects() {
    chains("crds");
}

#[test]
fn filters() {
    let corpus: Value = serde_json::from_str(include_str!("../conformance/filters.json")).unwrap();
    let folder = Folder::with("health.json", corpus["catalog"].to_string());
    let service = corpus["service"].as_str().unwrap();
    for case in corpus["cases"].as_array().unwrap() {
        let filter = case["filter"].as_str().unwrap();
        let mut expected = case["expect"].clone();
        let having = |wanted: &dyn Fn(&Value) -> bool| -> Value {
            let selected = corpus["catalog"].as_array().unwrap().iter().filter(|instance| wanted(instance));
            selected.map(|instance| instance["Service"]["ID"].clone()).collect()
        };
        let words: Vec<&str> = filter.split(' ').collect();
        let selected = |instance: &Value| instance.pointer(&format!("/{}", words[0].replace('.', "/"))).cloned();
        if has_flag(case, "quirk-missing-key-matches") {
            let recorded = case["expect"]["ids"].as_array().unwrap();
            expected["ids"] =
                having(&|instance| selected(instance).is_some() && recorded.contains(&instance["Service"]["ID"]));
        } else if has_flag(case, "quirk-bare-value") {
            expected = json!({"ids": having(&|instance| selected(instance) == Some(words[2].into()))});
        }
        let arguments = ["instances", service, "--filter", filter];
        if let Some(error) = expected["error"].as_str() {
            let run = folder.run(&arguments);
            assert!(run.code == 1 && run.stderr.contains(&format!("[{error}]")), "{filter}: {run:?}");
        } else {
            let ids: Value = folder.json(&arguments).as_array().unwrap().iter().map(|row| row["id"].clone()).collect();
            assert_eq!(ids, expected["ids"], "{filter}");
        }
    }
}
