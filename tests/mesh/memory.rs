//! `--buffer-budget` bounds the body bytes that a proxy holds. `tests/interop/memory.rs` has the same at full size.

use crate::support::*;

const REQUESTS: u64 = 250;
/// The budget, 12 KiB for each stream, and room for connections, the allocator and a debug build's larger tasks.
const ALLOWED_GROWTH_KB: u64 = 4096 + REQUESTS * 12 + 20_000;

async fn assert_bounded(stall: Stall, body_bytes: u64) {
    let flags = "--buffer-budget 4MiB --workers 2";
    let mut footprints = Vec::new();
    for (via, callers) in [(Via::Sidecar, Callers::Http1), (Via::Gateway, Callers::Http2), (Via::Local, Callers::Http2)]
    {
        footprints
            .extend(Backlog { stall, callers, via, requests: REQUESTS as usize, body_bytes, flags }.measure().await);
    }
    footprints.retain(|footprint| footprint.peak_kb > footprint.before_kb + ALLOWED_GROWTH_KB);
    assert!(footprints.is_empty(), "{footprints:?}");
}

#[tokio::test]
async fn uploads_that_the_application_does_not_read_stay_within_the_budget() {
    assert_bounded(Stall::UnreadUploads, 1 << 30).await;
}

#[tokio::test]
async fn uploads_that_wait_for_an_answer_stay_within_the_budget() {
    assert_bounded(Stall::UnansweredUploads, 256 << 10).await;
}

#[tokio::test]
async fn downloads_that_callers_do_not_read_stay_within_the_budget() {
    assert_bounded(Stall::UnreadDownloads, 1 << 30).await;
}

#[tokio::test]
async fn copies_for_a_hung_mirror_stay_within_the_budget() {
    assert_bounded(Stall::HungMirror, 256 << 10).await;
}
