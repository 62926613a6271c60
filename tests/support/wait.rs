//! Waiting for conditions, never for a guessed time.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Long enough for anything on a loaded machine. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        tokio::time::sleep(ms(10)).await;
    }
}

pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("waited in vain for {what}"))
}

/// Adds up how late this test's own timers fire, which is the time that a busy machine takes from every process.
pub struct Stalls(Arc<Mutex<Duration>>);

impl Stalls {
    pub fn watch() -> Self {
        let total = Arc::<Mutex<Duration>>::default();
        let shared = Arc::downgrade(&total);
        tokio::spawn(async move {
            loop {
                let start = Instant::now();
                tokio::time::sleep(ms(100)).await;
                let Some(total) = shared.upgrade() else { return };
                *total.lock().unwrap() += start.elapsed().saturating_sub(ms(102));
            }
        });
        Self(total)
    }

    pub fn total(&self) -> Duration {
        *self.0.lock().unwrap()
    }
}
