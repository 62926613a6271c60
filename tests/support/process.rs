//! Child processes, each ended by its id when its test is over.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit, setrlimit};
use tempfile::NamedTempFile;

use super::{eventually, secs};

/// A server in the background.
pub struct Process {
    name: String,
    child: std::sync::Mutex<Child>,
    log: NamedTempFile,
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn binary() -> PathBuf {
    let path = std::env::var_os("POINTSMAN").unwrap_or(env!("CARGO_BIN_EXE_pointsman").into());
    fs::canonicalize(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"))
}

/// The binary under test, with arguments that are split at spaces.
pub fn pointsman(arguments: &str) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments.split_whitespace());
    command
}

/// Raises the soft limit on open files to the hard one, and returns it. Sidecars inherit it.
pub fn allow_many_descriptors() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    maximum.unwrap_or(u64::MAX)
}

/// Runs a command to its end, while the test's own servers keep running.
pub async fn run(command: Command) -> Finished {
    let name = format!("{command:?}");
    let mut command = tokio::process::Command::from(command);
    let output = tokio::time::timeout(secs(120), command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let output = output.unwrap_or_else(|_| panic!("{name} hangs")).unwrap_or_else(|error| panic!("{name}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

impl Finished {
    /// Its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn assert_refused(self, cause: &str) {
        assert!(self.code == Some(1) && self.stderr.contains(cause), "expected exit 1 and {cause:?}: {self:?}");
    }
}

impl Process {
    pub fn spawn(name: &str, mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::piped()).stdout(output()).stderr(output()).spawn();
        let child = child.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { name: name.into(), child: child.into(), log }
    }

    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    fn pid(&self) -> Pid {
        assert!(self.status().is_none(), "{} has exited", self.name);
        Pid::from_child(&self.child.lock().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// `None` while it runs.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    pub async fn exited(&self) -> ExitStatus {
        eventually(&format!("{} exits", self.name), async || self.status().is_some()).await;
        self.status().unwrap()
    }

    /// Standard output and standard error together.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    pub async fn logs(&self, text: &str) {
        eventually(&format!("{} logs {text:?}", self.name), async || self.log().contains(text)).await;
    }

    pub fn resident_kb(&self) -> u64 {
        self.status_field("VmRSS:")
    }

    pub fn peak_resident_kb(&self) -> u64 {
        self.status_field("VmHWM:")
    }

    pub fn threads(&self) -> u64 {
        self.status_field("Threads:")
    }

    pub fn descriptors(&self) -> u64 {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count() as u64
    }

    pub fn limit_descriptors(&self, limit: u64) {
        prlimit(Some(self.pid()), Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
    }

    /// User and system time, in hundredths of a second.
    pub fn cpu_ticks(&self) -> u64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    }

    fn status_field(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(name)).expect("the process has exited");
        value.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut().unwrap();
        let _ = child.kill();
        let _ = child.wait();
        let log = self.log();
        let panicked = log.contains("panicked at");
        if std::thread::panicking() || panicked {
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- log of {}\n{}", self.name, lines[lines.len().saturating_sub(20)..].join("\n"));
        }
        assert!(std::thread::panicking() || !panicked, "{} panicked", self.name);
    }
}
