//! Writes lines on a thread of its own, so that a blocked log never blocks traffic.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Beyond this, lines are dropped and counted.
const MAX_PENDING: usize = 4 << 20;
/// Lines gather for this long after a write, so that a busy log costs few system calls.
const GATHER: Duration = Duration::from_millis(10);

#[derive(Clone, Default)]
pub struct LineWriter(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    pending: Vec<u8>,
    is_writing: bool,
    dropped: u64,
}

impl LineWriter {
    pub fn start(mut sink: impl Write + Send + 'static) -> io::Result<Self> {
        let writer = Self::default();
        let shared = writer.0.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || {
            loop {
                let lines = shared.take_lines();
                if sink.write_all(&lines).is_err() {
                    shared.lock().dropped += memchr::memchr_iter(b'\n', &lines).count() as u64;
                }
                std::thread::sleep(GATHER);
            }
        })?;
        Ok(writer)
    }

    /// `line` ends in a line break.
    pub fn push(&self, line: &[u8]) {
        let mut state = self.0.lock();
        if state.pending.len() + line.len() > MAX_PENDING {
            state.dropped += 1;
            return;
        }
        state.pending.extend_from_slice(line);
        if !std::mem::replace(&mut state.is_writing, true) {
            self.0.changed.notify_all();
        }
    }

    pub fn dropped(&self) -> u64 {
        self.0.lock().dropped
    }

    /// Waits briefly for what is pending, before the process exits.
    pub fn finish(&self) {
        drop(self.0.changed.wait_timeout_while(self.0.lock(), Duration::from_millis(500), |state| state.is_writing));
    }
}

impl Shared {
    fn take_lines(&self) -> Vec<u8> {
        let mut state = self.lock();
        while state.pending.is_empty() {
            state.is_writing = false;
            self.changed.notify_all();
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        std::mem::take(&mut state.pending)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each write is one whole line, which is how `tracing` writes.
impl Write for LineWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
