//! A folder of files, and the real binary run in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

pub const HTTP: &str = "{Kind: proxy-defaults, Config: {protocol: http}}";
pub const SUBSETS: &str =
    "subsets: {v1: {filter: Service.Meta.version == v1}, v2: {filter: Service.Meta.version == v2}}";

pub struct Folder(tempfile::TempDir);

#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// One YAML document, with its spec on line 5.
pub fn entry(kind: &str, name: &str, spec: &str) -> String {
    annotated(kind, name, "", spec)
}

pub fn annotated(kind: &str, name: &str, annotations: &str, spec: &str) -> String {
    let metadata = format!("metadata: {{name: {name}, annotations: {{{annotations}}}}}");
    format!("---\napiVersion: consul.hashicorp.com/v1alpha1\nkind: {kind}\n{metadata}\nspec: {{{spec}}}\n")
}

pub fn splitter(name: &str, canary: u32) -> String {
    let splits =
        format!("splits: [{{weight: {}, serviceSubset: v1}}, {{weight: {canary}, serviceSubset: v2}}]", 100 - canary);
    entry("ServiceSplitter", name, &splits)
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with(name: &str, contents: impl AsRef<[u8]>) -> Self {
        let folder = Self::new();
        folder.write(name, contents);
        folder
    }

    /// A copy of `config/canary`.
    pub fn canary() -> Self {
        let folder = Self::new();
        for file in
            fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("config/canary")).unwrap().map(Result::unwrap)
        {
            fs::copy(file.path(), folder.0.path().join(file.file_name())).unwrap();
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn replace(&self, name: &str, old: &str, new: &str) {
        assert!(self.read(name).contains(old), "no {old} in {name}");
        self.write(name, self.read(name).replacen(old, new, 1));
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    /// Runs a command with `--config .` added.
    pub fn run(&self, arguments: &[&str]) -> Run {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pointsman"));
        let output = command.env_clear().current_dir(&self.0).args(arguments).args(["--config", "."]).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { code: output.status.code().expect("it was killed"), stdout, stderr }
    }

    pub fn json(&self, arguments: &[&str]) -> Value {
        let run = self.run(&[arguments, &["--json"]].concat());
        assert_eq!(run.code, 0, "{run:?}");
        serde_json::from_str(&run.stdout).unwrap()
    }

    /// What `check` finds, each as `SEVERITY CODE FILE:LINE FIELD: CAUSE (HINT)`.
    pub fn check(&self) -> Vec<String> {
        let run = self.run(&["check", "--json"]);
        let report: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
        let line = |found: &Value| {
            let [severity, code, file, field, cause, hint] = ["severity", "code", "file", "field", "cause", "hint"]
                .map(|key| found[key].as_str().unwrap_or_default());
            format!("{severity} {code} {}:{} {field}: {cause} ({hint})", file.trim_start_matches("./"), found["line"])
        };
        let lines: Vec<String> = report["diagnostics"].as_array().unwrap().iter().map(line).collect();
        assert_eq!(run.code, i32::from(lines.iter().any(|line| line.starts_with("error"))), "{lines:#?}");
        lines
    }

    /// Each pattern must fit one diagnostic, in order. `…` stands for any text.
    #[track_caller]
    pub fn assert_finds(&self, patterns: &[&str]) {
        let found = self.check();
        let fits = |(line, pattern): (&String, &&str)| {
            pattern.split('…').try_fold(line.as_str(), |rest, part| Some(rest.split_once(part)?.1)).is_some()
        };
        assert!(
            found.len() == patterns.len() && found.iter().zip(patterns).all(fits),
            "{found:#?}\nis not\n{patterns:#?}"
        );
    }
}
