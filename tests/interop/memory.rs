//! With default settings, 5,000 stalled bodies leave every proxy under 128 MiB. `--nocapture` shows the peaks.

use tokio::sync::Mutex;

use crate::support::*;

const REQUESTS: usize = 5000;
/// Endless bodies would fill the proxies' socket buffers up to the whole machine's `tcp_mem`.
const BODY_BYTES: u64 = 192 << 10;
const LIMIT_KB: u64 = 128 << 10;
/// An idle proxy counts for this much at most. Only a debug build, with its larger code, holds more.
const IDLE_KB: u64 = 20 << 10;

/// Each case needs two descriptors a request in this process, and much of the kernel's socket memory.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

async fn assert_under_the_limit(stall: Stall) {
    let _turn = ONE_AT_A_TIME.lock().await;
    assert!(allow_many_descriptors() > 2 * REQUESTS as u64 + 1000, "the hard limit on open files is too low");
    let mut footprints = Vec::new();
    for via in Via::MESH {
        for callers in [Callers::Http1, Callers::Http2] {
            footprints.extend(
                Backlog { stall, callers, via, requests: REQUESTS, body_bytes: BODY_BYTES, flags: "" }.measure().await,
            );
        }
    }
    footprints.retain(|footprint| footprint.peak_kb - footprint.before_kb.saturating_sub(IDLE_KB) >= LIMIT_KB);
    assert!(footprints.is_empty(), "{footprints:?}");
}

#[tokio::test]
async fn five_thousand_uploads_that_the_application_does_not_read() {
    assert_under_the_limit(Stall::UnreadUploads).await;
}

#[tokio::test]
async fn five_thousand_uploads_that_wait_for_an_answer() {
    assert_under_the_limit(Stall::UnansweredUploads).await;
}

#[tokio::test]
async fn five_thousand_downloads_that_callers_do_not_read() {
    assert_under_the_limit(Stall::UnreadDownloads).await;
}

#[tokio::test]
async fn five_thousand_copies_for_a_hung_mirror() {
    assert_under_the_limit(Stall::HungMirror).await;
}
