//! Two sessions joined by a wire that cuts their bytes anywhere.

use std::collections::BTreeMap;
use std::task::{Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use pointsman::message::{Delivery, Fields, Head, Length, Part, Reason};
use pointsman::transport::Receipt;
use pointsman::transport::flow::{DEFAULT_BUDGET, Usage};
use pointsman::transport::link::{End, Event, Notice, Opening, Session, StreamId};
use pointsman::transport::liveness::{Silence, TICK};

use crate::get;

fn pair() -> (Session, Session) {
    (Session::new(End::Caller), Session::new(End::Callee { max_streams: 100 }))
}

fn carry(from: &mut Session, to: &mut Session, random: &mut fastrand::Rng) {
    from.drain_send_queue();
    let size = 1 << random.usize(2..17);
    from.output.take().chunks(size + random.usize(..size)).for_each(|piece| to.receive(piece));
}

fn upload(caller: &mut Session, body: &Bytes) -> StreamId {
    let (id, mut head): (_, Head) = (caller.open(), get("/", &[("Host", "a")]));
    head.length = Length::Unknown;
    caller.send_head(id, Opening::default(), &head);
    caller.send(id, Part::Data { bytes: body.clone(), last: true });
    id
}

fn error_of(session: &mut Session, id: StreamId) -> Option<(Reason, Delivery)> {
    let Poll::Ready(error) = session.poll_error(id, Waker::noop()) else { return None };
    Some((error.reason, error.delivery))
}

#[test]
fn bodies_arrive_whole_past_streams_that_nobody_reads() {
    for seed in 0..8 {
        let (mut random, (mut caller, mut callee)) = (fastrand::Rng::with_seed(seed), pair());
        let noise: Bytes = (0..600_000).map(|_| random.u8(..)).collect();
        let stalled: Vec<StreamId> = (0..3).map(|_| upload(&mut caller, &noise)).collect();
        let bodies = (0..6).map(|_| noise.slice(random.usize(..noise.len())..));
        let sent: BTreeMap<StreamId, Bytes> = bodies.map(|body| (upload(&mut caller, &body), body)).collect();
        let mut received: BTreeMap<StreamId, Vec<u8>> = BTreeMap::new();
        for _ in 0..60 {
            carry(&mut caller, &mut callee, &mut random);
            for id in sent.keys() {
                while let Poll::Ready(Ok(Part::Data { bytes, .. })) = callee.poll_part(*id, Waker::noop()) {
                    received.entry(*id).or_default().extend(bytes);
                }
            }
            carry(&mut callee, &mut caller, &mut random);
        }
        assert!(sent.iter().all(|(id, body)| received[id] == *body), "seed {seed}");
        assert!(stalled.iter().all(|id| caller.poll_sent(*id, Waker::noop()).is_pending()), "credit did not hold them");
    }
}

#[test]
fn a_go_away_tells_which_requests_were_never_seen() {
    for (draining, reason) in [(true, Reason::Draining), (false, Reason::RefusedStream)] {
        let (mut random, (mut caller, mut callee)) = (fastrand::Rng::with_seed(1), pair());
        let accepted = upload(&mut caller, &Bytes::new());
        carry(&mut caller, &mut callee, &mut random);
        callee.announce(&Notice { draining, ..Notice::default() });
        callee.go_away();
        let crossed = upload(&mut caller, &Bytes::new());
        carry(&mut caller, &mut callee, &mut random);
        carry(&mut callee, &mut caller, &mut random);
        let opened = std::iter::from_fn(|| callee.next_event()).filter(|event| matches!(event, Event::Opened { .. }));
        assert_eq!(opened.count(), 1);
        assert_eq!(error_of(&mut caller, accepted), None);
        assert_eq!(error_of(&mut caller, crossed), Some((reason, Delivery::Unseen)));
    }
}

/// Both ends have heard each other, over a path with that round-trip time.
fn greeted(round_trip: Duration) -> (Session, Session) {
    let (mut caller, mut callee) = pair();
    callee.receive(&caller.output.take());
    caller.set_time(round_trip);
    caller.receive(&callee.output.take());
    callee.receive(&caller.output.take());
    (caller, callee)
}

/// A stream whose response has begun.
fn download(caller: &mut Session, callee: &mut Session) -> StreamId {
    let id = upload(caller, &Bytes::new());
    callee.receive(&caller.output.take());
    let mut response = Head::response(200, b"OK", Fields::default());
    response.length = Length::Unknown;
    callee.send_head(id, Opening::default(), &response);
    caller.receive(&callee.output.take());
    id
}

/// Ticks as the driver would, and returns the seconds until `is_done`.
fn seconds_until(session: &mut Session, other_link: bool, mut is_done: impl FnMut(&mut Session) -> bool) -> f64 {
    let mut seconds = 0.;
    while !is_done(session) {
        seconds += session.tick_interval().expect("nothing watches the link").as_secs_f64();
        session.tick(other_link);
    }
    seconds
}

/// The peer's last byte came at some time before this tick.
fn last_heard(caller: &mut Session) {
    caller.tick(false);
}

#[test]
fn silence_leaves_rotation_in_1_5_seconds_fails_waiting_requests_in_4_25_and_streams_in_33() {
    let (mut caller, mut callee) = greeted(Duration::ZERO);
    let established = download(&mut caller, &mut callee);
    let waiting = upload(&mut caller, &Bytes::new());
    last_heard(&mut caller);
    assert_eq!(seconds_until(&mut caller, false, |session| session.is_silent()), 1.5);
    assert_eq!(seconds_until(&mut caller, false, |session| error_of(session, waiting).is_some()), 4.25 - 1.5);
    assert_eq!(error_of(&mut caller, waiting), Some((Reason::PeerSilent, Delivery::Stale)));
    assert!(!caller.takes_streams());
    assert_eq!(seconds_until(&mut caller, false, |session| error_of(session, established).is_some()), 33. - 4.25);
}

#[test]
fn handshakes_with_other_proxies_are_held_to_the_same_times() {
    let seconds = |silence| (TICK * (0..).find(|ticks| Silence::after(*ticks) == silence).unwrap()).as_secs_f64();
    assert_eq!([Silence::OutOfRotation, Silence::FailWaiting, Silence::FailAll].map(seconds), [1.5, 4.25, 33.]);
}

#[test]
fn a_request_that_has_waited_for_long_is_watched_as_closely_as_a_new_one() {
    let (mut caller, mut callee) = greeted(Duration::ZERO);
    let waiting = upload(&mut caller, &Bytes::new());
    for _ in 0..400 {
        caller.tick(false);
        callee.receive(&caller.output.take());
        caller.receive(&callee.output.take());
    }
    last_heard(&mut caller);
    assert_eq!(seconds_until(&mut caller, false, |session| error_of(session, waiting).is_some()), 4.25);
}

#[test]
fn a_callee_is_heard_while_the_callers_ping_waits_behind_its_uploads() {
    let (mut caller, mut callee) = greeted(Duration::ZERO);
    upload(&mut caller, &Bytes::from(vec![0; 60_000]));
    for byte in caller.output.take().chunks(1).take(200) {
        callee.receive(byte);
        assert_eq!(callee.tick_interval(), Some(TICK));
        callee.tick(false);
        let said = callee.output.take();
        if !said.is_empty() {
            caller.receive(&said);
        }
        caller.tick(false);
        assert!(caller.is_recently_heard());
    }
}

#[test]
fn a_long_round_trip_or_a_word_on_another_link_is_not_silence() {
    let (mut caller, _) = greeted(Duration::from_secs(1));
    last_heard(&mut caller);
    assert_eq!(seconds_until(&mut caller, false, |session| session.is_silent()), 2.5);

    let (mut caller, _) = greeted(Duration::ZERO);
    let waiting = upload(&mut caller, &Bytes::new());
    last_heard(&mut caller);
    assert_eq!(seconds_until(&mut caller, true, |session| error_of(session, waiting).is_some()), 90.);
}

#[test]
fn an_unused_link_stops_ticking_after_ten_seconds() {
    let (mut caller, mut callee) = greeted(Duration::ZERO);
    let ticks = (0..100).position(|_| {
        caller.tick(false);
        callee.receive(&caller.output.take());
        let said = callee.output.take();
        if !said.is_empty() {
            caller.receive(&said);
        }
        caller.tick_interval().is_none()
    });
    assert_eq!(ticks, Some(40));
}

#[test]
fn bodies_arrive_whole_however_the_budget_changes_the_windows() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut caller, mut callee) = greeted(Duration::ZERO);
        let noise: Bytes = (0..300_000).map(|_| random.u8(..)).collect();
        let bodies = (0..4).map(|_| noise.slice(random.usize(..noise.len())..)).collect::<Vec<_>>();
        let sent: BTreeMap<StreamId, Bytes> =
            bodies.into_iter().map(|body| (upload(&mut caller, &body), body)).collect();
        let mut received: BTreeMap<StreamId, Vec<u8>> = BTreeMap::new();
        for turn in 0..400 {
            for session in [&mut caller, &mut callee] {
                let used = DEFAULT_BUDGET - (DEFAULT_BUDGET >> random.u32(..3));
                session.set_time(Duration::from_millis(turn * 60));
                session.adjust_windows(&Usage { used, copies: used, ..Usage::unused(DEFAULT_BUDGET) });
            }
            carry(&mut caller, &mut callee, &mut random);
            for id in sent.keys().filter(|_| random.bool()) {
                while let Poll::Ready(Ok(Part::Data { bytes, .. })) = callee.poll_part(*id, Waker::noop()) {
                    received.entry(*id).or_default().extend(bytes);
                }
            }
            carry(&mut callee, &mut caller, &mut random);
        }
        assert!(sent.iter().all(|(id, body)| received[id] == *body), "seed {seed}");
    }
}

#[test]
fn no_more_of_a_body_leaves_than_can_be_kept_until_the_callee_confirms_it() {
    let (mut caller, mut callee) = greeted(Duration::ZERO);
    caller.adjust_windows(&Usage { copies: DEFAULT_BUDGET / 2, ..Usage::unused(DEFAULT_BUDGET) });
    let id = upload(&mut caller, &Bytes::from(vec![0; 100_000]));
    callee.receive(&caller.output.take());
    assert_eq!(caller.receipt(id), Receipt::Awaited);
    let Poll::Ready(Ok(Part::Data { bytes, .. })) = callee.poll_part(id, Waker::noop()) else { panic!("no data came") };
    assert_eq!(bytes.len(), 2048);
    caller.receive(&callee.output.take());
    caller.drain_send_queue();
    assert_eq!(caller.receipt(id), Receipt::Confirmed);
    assert!(caller.poll_sent(id, Waker::noop()).is_ready());
}

#[test]
fn a_peer_that_ignores_small_windows_has_its_streams_reset_at_twice_the_budget() {
    let mut caller = Session::new(End::Caller);
    let mut callee = Session::new(End::Callee { max_streams: 1000 });
    let body = Bytes::from(vec![0; 128 * 1024]);
    for _ in 0..700 {
        upload(&mut caller, &body);
        callee.receive(&caller.output.take());
        callee.adjust_windows(&Usage { used: callee.reserved_bytes(), ..Usage::unused(DEFAULT_BUDGET) });
    }
    assert!((DEFAULT_BUDGET..=2 * DEFAULT_BUDGET + body.len()).contains(&callee.reserved_bytes()));
    assert_eq!(error_of(&mut callee, 1), None);
    assert_eq!(error_of(&mut callee, 700), Some((Reason::Overloaded, Delivery::Uncertain)));
}

#[test]
fn data_that_began_before_its_stream_was_opened_never_enters_it() {
    let (mut caller, _) = pair();
    let last_data_for_stream_1 = [0x82, 0, 0, 4, 0, 0, 0, 1];
    caller.receive(&last_data_for_stream_1);
    let id = upload(&mut caller, &Bytes::new());
    caller.receive(b"body");
    assert_eq!(id, 1);
    assert!(caller.poll_part(id, Waker::noop()).is_pending());
}

#[test]
fn a_small_chunk_lets_go_of_its_read_buffer_whether_it_is_written_or_waits() {
    for before in [0, 1 << 20] {
        let (mut caller, _) = pair();
        let (id, mut head): (_, Head) = (caller.open(), get("/", &[("Host", "a")]));
        head.length = Length::Unknown;
        caller.send_head(id, Opening::default(), &head);
        caller.send(id, Part::Data { bytes: vec![0; before].into(), last: false });
        let read_buffer = Bytes::from(vec![0; 65536]);
        caller.send(id, Part::Data { bytes: read_buffer.slice(..1), last: false });
        assert_eq!(caller.poll_sent(id, Waker::noop()).is_pending(), before > 0);
        assert!(read_buffer.is_unique(), "after {before} bytes");
    }
}
