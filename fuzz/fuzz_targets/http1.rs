//! However bytes arrive, they decode alike, and what we write from them decodes to the same messages.
#![no_main]

use pointsman::message::{Fields, Head, Part};
use pointsman::transport::http1::{Codec, Side};

/// The parts of the first message, if that is whole and valid.
fn decode(side: Side, bytes: &[u8], piece: usize) -> Option<Vec<Part>> {
    let (mut codec, mut parts, mut pieces) = (Codec::new(side), Vec::new(), bytes.chunks(piece));
    if side == Side::Client {
        codec.encode_head(&Head::request(b"GET", b"/", Fields::default())).unwrap();
    }
    while !parts.last().is_some_and(Part::is_last) {
        match codec.decode().ok()? {
            Some(part) => parts.push(part),
            None => match pieces.next() {
                Some(piece) => codec.receive(piece.into()),
                None => parts.push(codec.decode_end()?),
            },
        }
    }
    Some(parts)
}

fn essence(parts: &[Part]) -> Vec<u8> {
    let of = |part: &Part| match part {
        Part::Head(head) => [head.method(), b" ", head.target(), &head.status().to_be_bytes()].concat(),
        Part::Data { bytes, .. } => bytes.to_vec(),
        Part::Trailers(_) | Part::Hangup => Vec::new(),
    };
    parts.iter().flat_map(of).collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, bytes)) = input.split_first() else { return };
    let (side, other) = if choice & 1 == 0 { (Side::Server, Side::Client) } else { (Side::Client, Side::Server) };
    let whole = decode(side, bytes, usize::MAX);
    let in_pieces = decode(side, bytes, usize::from(choice >> 1) + 1);
    assert_eq!(whole.as_deref().map(essence), in_pieces.as_deref().map(essence));
    let Some(mut parts) = whole else { return };
    if let Part::Head(head) = &mut parts[0] {
        head.fields.set("Host", "a");
    }
    let mut writer = Codec::new(other);
    parts.iter().for_each(|part| writer.encode(part.clone()).unwrap());
    let written = writer.output.take();
    assert_eq!(decode(side, &written, usize::MAX).as_deref().map(essence), Some(essence(&parts)));
});
