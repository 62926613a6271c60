//! Two sessions joined by a wire that cuts their bytes anywhere.

use std::collections::BTreeMap;
use std::task::{Poll, Waker};

use bytes::Bytes;
use pointsman::message::{Delivery, Head, Length, Part, Reason};
use pointsman::wire::link::{End, Event, Session, StreamId};

use crate::get;

fn pair() -> (Session, Session) {
    (Session::new(End::Caller), Session::new(End::Callee { max_streams: 100 }))
}

fn carry(from: &mut Session, to: &mut Session, random: &mut fastrand::Rng) {
    from.serve_line();
    let size = 1 << random.usize(2..17);
    from.output.take().chunks(size + random.usize(..size)).for_each(|piece| to.receive(piece));
}

fn upload(caller: &mut Session, body: &Bytes) -> StreamId {
    let (id, mut head): (_, Head) = (caller.open(), get("/", &[("Host", "a")]));
    head.length = Length::Unknown;
    caller.send_head(id, 0, &head);
    caller.send(id, Part::Data { bytes: body.clone(), last: true });
    id
}

fn fault_of(session: &mut Session, id: StreamId) -> Option<(Reason, Delivery)> {
    let Poll::Ready(fault) = session.poll_fault(id, Waker::noop()) else { return None };
    Some((fault.reason, fault.delivery))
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
    let (mut random, (mut caller, mut callee)) = (fastrand::Rng::with_seed(1), pair());
    let accepted = upload(&mut caller, &Bytes::new());
    carry(&mut caller, &mut callee, &mut random);
    callee.go_away();
    let crossed = upload(&mut caller, &Bytes::new());
    carry(&mut caller, &mut callee, &mut random);
    carry(&mut callee, &mut caller, &mut random);
    let opened = std::iter::from_fn(|| callee.next_event()).filter(|event| matches!(event, Event::Opened { .. }));
    assert_eq!(opened.count(), 1);
    assert_eq!(fault_of(&mut caller, accepted), None);
    assert_eq!(fault_of(&mut caller, crossed), Some((Reason::Draining, Delivery::Unseen)));
}

#[test]
fn silence_leaves_rotation_within_two_seconds_and_fails_between_three_and_five() {
    let (mut random, (mut caller, mut callee)) = (fastrand::Rng::with_seed(1), pair());
    let id = upload(&mut caller, &Bytes::new());
    caller.ping();
    carry(&mut caller, &mut callee, &mut random);
    carry(&mut callee, &mut caller, &mut random);
    let mut quarters = 0;
    let mut seconds_until = |done: &dyn Fn(&Session) -> bool| {
        while !done(&caller) {
            caller.tick();
            quarters += 1;
        }
        f64::from(quarters) / 4.
    };
    assert!(seconds_until(&Session::is_silent) < 2.);
    assert!((3.75..5.).contains(&seconds_until(&|session| session.closed().is_some())));
    assert_eq!(fault_of(&mut caller, id), Some((Reason::PeerSilent, Delivery::Stale)));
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
