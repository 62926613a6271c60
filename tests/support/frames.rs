//! HTTP/2 frame by frame, for what no library would send and no library shows.

use std::io;

use tokio::io::AsyncReadExt;

use super::{Raw, soon};

pub struct Frames(pub Raw);

#[derive(Debug)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

impl Frames {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;
    pub const CONTINUATION: u8 = 9;
    pub const ACK: u8 = 1;
    pub const END_STREAM: u8 = 1;
    pub const END_HEADERS: u8 = 4;
    const PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

    pub async fn client(mut raw: Raw) -> Self {
        raw.send(Self::PREFACE).await;
        Self::greet(raw).await
    }

    pub async fn server(mut raw: Raw) -> Self {
        raw.expect(Self::PREFACE).await;
        Self::greet(raw).await
    }

    async fn greet(raw: Raw) -> Self {
        let mut frames = Self(raw);
        frames.send(Self::SETTINGS, 0, 0, &[]).await.unwrap();
        frames
    }

    /// HPACK with no table and no Huffman code, for names and values under 127 bytes.
    pub fn block(fields: &[(&str, &str)]) -> Vec<u8> {
        let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        fields.iter().flat_map(|(name, value)| [vec![0], text(name), text(value)].concat()).collect()
    }

    pub fn request(method: &str, path: &str, more: &[(&str, &str)]) -> Vec<u8> {
        let pseudo = [(":method", method), (":scheme", "http"), (":authority", "example.test"), (":path", path)];
        Self::block(&[&pseudo, more].concat())
    }

    pub fn encode(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    }

    pub async fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) -> io::Result<()> {
        self.0.try_send(Self::encode(kind, flags, stream, payload)).await
    }

    /// The next frame that is not housekeeping, which it answers. `None` once the connection has ended.
    pub async fn next(&mut self) -> Option<Frame> {
        loop {
            let mut head = [0; 9];
            soon("a frame", self.0.0.read_exact(&mut head)).await.ok()?;
            let payload = self.0.read(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize).await;
            let (kind, flags, stream) = (head[3], head[4], u32::from_be_bytes(head[5..].try_into().unwrap()));
            let _ = match (kind, flags) {
                (Self::SETTINGS, 0) => self.send(kind, Self::ACK, 0, &[]).await,
                (Self::PING, 0) => self.send(kind, Self::ACK, 0, &payload).await,
                (Self::SETTINGS | Self::PING | Self::WINDOW_UPDATE, _) => continue,
                _ => return Some(Frame { kind, flags, stream, payload }),
            };
        }
    }
}
