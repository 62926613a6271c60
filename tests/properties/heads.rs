//! However a head is spelled and however many fields it has, it is written in the one tidy form, with nothing of an earlier one.

use fastrand::Rng;
use pointsman::message::{Fields, Head, MAX_FIELDS, Part};
use pointsman::transport::http1::{Codec, Side};

/// As sent, and as passed on.
type Spelling = (&'static [u8], &'static [u8]);

const REQUEST_LINES: &[Spelling] = &[
    (b"GET /a?b HTTP/1.1\r\n", b"GET /a?b HTTP/1.1\r\n"),
    (b"\r\nGET /a HTTP/1.1\r\n", b"GET /a HTTP/1.1\r\n"),
    (b"GET /a HTTP/1.1\n", b"GET /a HTTP/1.1\r\n"),
    (b"GET /a HTTP/1.0\r\n", b"GET /a HTTP/1.1\r\n"),
    (b"GET /\xff?\xc3\xa9 HTTP/1.1\r\n", b"GET /\xff?\xc3\xa9 HTTP/1.1\r\n"),
    (b"GET http://h?q HTTP/1.1\r\n", b"GET /?q HTTP/1.1\r\n"),
    (b"OPTIONS * HTTP/1.1\r\n", b"OPTIONS * HTTP/1.1\r\n"),
];
const STATUS_LINES: &[Spelling] = &[
    (b"HTTP/1.1 304 Not Modified\r\n", b"HTTP/1.1 304 Not Modified\r\n"),
    (b"HTTP/1.0 304 Same\r\n", b"HTTP/1.1 304 Same\r\n"),
    (b"\r\nHTTP/1.1 304 Same\r\n", b"HTTP/1.1 304 Same\r\n"),
    (b"HTTP/1.1  304  Same\r\n", b"HTTP/1.1 304 Same\r\n"),
    (b"HTTP/1.1 304 Same\n", b"HTTP/1.1 304 Same\r\n"),
    (b"HTTP/1.1 304\r\n", b"HTTP/1.1 304 \r\n"),
    (b"HTTP/1.1 304 \r\n", b"HTTP/1.1 304 \r\n"),
    (b"HTTP/1.1 304 \xff\r\n", b"HTTP/1.1 304 \r\n"),
];
/// Only a response may have the last two.
const FIELDS: &[Spelling] = &[
    (b"X-a: b\r\n", b"X-a: b\r\n"),
    (b"x:\t y \r\n", b"x: y\r\n"),
    (b"X:\r\n", b"X: \r\n"),
    (b"X: y\n", b"X: y\r\n"),
    (b"Keep-Alive: timeout=5\r\n", b""),
    (b"X : y\r\n", b"X: y\r\n"),
    (b"X: y\r\n  z\r\n", b"X: y z\r\n"),
];

/// `None` if the head is refused.
fn passed_on(side: Side, sent: &[u8]) -> Option<Vec<u8>> {
    let mut reader = Codec::new(side);
    if side == Side::Client {
        reader.encode_head(&Head::request(b"GET", b"/", Fields::default())).unwrap();
    }
    reader.receive(sent.into());
    let head: Part = reader.decode().ok()?.unwrap();
    let mut writer = Codec::new(if side == Side::Server { Side::Client } else { Side::Server });
    if side == Side::Client {
        writer.receive(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n"[..].into());
        writer.decode().unwrap();
    }
    writer.encode(head).unwrap();
    Some(writer.output.take())
}

#[test]
fn heads_are_passed_on_tidily() {
    let mut random = Rng::with_seed(7230);
    for _ in 0..2000 {
        let (side, lines, untidiest) = if random.bool() {
            (Side::Server, REQUEST_LINES, FIELDS.len() - 2)
        } else {
            (Side::Client, STATUS_LINES, FIELDS.len())
        };
        let count = random.choice([0, 1, 2, 5, 94, 95, 96, 97, MAX_FIELDS - 1, MAX_FIELDS]).unwrap();
        let fields = &FIELDS[..random.usize(1..=untidiest)];
        let mut pieces = vec![*random.choice(lines).unwrap(), (b"Host: h\r\n", b"Host: h\r\n")];
        pieces.extend((0..count).map(|_| random.choice(fields).unwrap()));
        pieces.push((b"\r\n", b"\r\n"));
        let (sent, tidy): (Vec<_>, Vec<_>) = pieces.into_iter().unzip();
        let sent = sent.concat();
        assert_eq!(passed_on(side, &sent), (count < MAX_FIELDS).then(|| tidy.concat()), "{}", sent.escape_ascii());
    }
}
