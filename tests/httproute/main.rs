//! The request cases of `tests/conformance/httproute.json` and `more.yaml`, or of the file that `HTTPROUTE_CASES` names, through running
//! gateways and sidecars. The cases are this project's own, and not Gateway API's conformance suite.

#[path = "../support/mod.rs"]
mod support;

mod case;
mod world;

use serde_json::Value;
use world::RenderContext;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn every_case_holds_with_backends_behind_sidecars() {
    run_all(true).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn every_case_holds_with_backends_that_have_none() {
    run_all(false).await;
}

async fn run_all(with_sidecars: bool) {
    if let Ok(path) = std::env::var("HTTPROUTE_CASES") {
        let text = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
        return run_file(serde_json::from_str(&text).unwrap_or_else(|error| panic!("{path}: {error}")), with_sidecars)
            .await;
    }
    run_file(serde_json::from_str(include_str!("../conformance/httproute.json")).unwrap(), with_sidecars).await;
    run_file(serde_yaml::from_str(include_str!("more.yaml")).unwrap(), with_sidecars).await;
}

async fn run_file(file: Value, with_sidecars: bool) {
    let all = file["cases"].as_array().expect("the file has no cases");
    let (mut ran, mut failures) = (0, Vec::new());
    for (name, objects) in file["configs"].as_object().unwrap() {
        let cases: Vec<_> = all.iter().filter(|case| case["config"] == **name).collect();
        let mut world = RenderContext::start(&file, objects, &cases, with_sidecars).await;
        for case in cases {
            let id = case["id"].as_str().unwrap();
            failures.extend(case::run(&mut world, case).await.iter().map(|failure| format!("{id}: {failure}")));
            ran += 1;
        }
    }
    assert!(failures.is_empty(), "{} expectations failed:\n{}", failures.len(), failures.join("\n"));
    assert!(ran > 0 && ran == all.len(), "only {ran} of {} cases name a config", all.len());
    println!("{ran} cases passed");
}
