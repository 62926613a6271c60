//! One line for each exchange.

use std::cell::RefCell;
use std::io::Write;
use std::time::SystemTime;

use super::{Fact, LineWriter, Report};

pub struct AccessLog {
    pub lines: LineWriter,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    /// One object on each line
    Json,
    /// name=value pairs
    Text,
}

thread_local! {
    static LINE: RefCell<Vec<u8>> = RefCell::default();
}

impl AccessLog {
    pub(super) fn write(&self, report: &Report) {
        LINE.with_borrow_mut(|line| {
            line.clear();
            self.format.write(report, SystemTime::now(), line);
            self.lines.push(line);
        });
    }
}

impl LogFormat {
    // Writing to a Vec cannot fail.
    fn write(self, report: &Report, now: SystemTime, line: &mut Vec<u8>) {
        let (time, remote, is_json) = (humantime::format_rfc3339_millis(now), report.remote, self == Self::Json);
        let _ = match self {
            Self::Json => write!(line, r#"{{"time":"{time}","remote":"{remote}""#),
            Self::Text => write!(line, "{time} remote={remote}"),
        };
        report.facts(|name, fact| {
            for piece in if is_json { [",\"", name, "\":"] } else { [" ", name, "="] } {
                line.extend_from_slice(piece.as_bytes());
            }
            match fact {
                Fact::Number(number) => line.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
                Fact::Text(text) if !is_json && text.iter().all(is_bare) => line.extend_from_slice(text),
                Fact::Text(text) => drop(serde_json::to_writer(&mut *line, &String::from_utf8_lossy(text))),
            }
        });
        line.extend_from_slice(if is_json { b"}\n" } else { b"\n" });
    }
}

fn is_bare(byte: &u8) -> bool {
    byte.is_ascii_graphic() && !matches!(byte, b'"' | b'=' | b'\\')
}
