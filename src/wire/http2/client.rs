//! An HTTP/2 connection to an upstream.

use std::cell::Cell;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use h2::client::{Builder, SendRequest};
use http::uri::Scheme;

use super::batch::Batch;
use super::{CONNECTION_WINDOW, DATA_FRAME_BUDGET, MAX_HEADER_LIST, STREAM_WINDOW, Stream};
use crate::message::{Fault, Reason};
use crate::wire::Transport;

/// The connection closes once this and all its streams are dropped.
pub struct Client {
    shared: Rc<Shared>,
    max_streams: Rc<Cell<usize>>,
    used: Cell<bool>,
}

/// Each stream holds one reference, so their count is the connection's load.
pub(super) struct Shared {
    pub sender: SendRequest<Bytes>,
    pub scheme: Scheme,
}

impl Client {
    /// Returns once the server has said how many streams it allows.
    pub async fn handshake(transport: Transport) -> Result<Self, Fault> {
        let failed = || Reason::ConnectFailed.because("the upstream did not complete an HTTP/2 handshake");
        let scheme = if transport.is_tls() { Scheme::HTTPS } else { Scheme::HTTP };
        let batch = Batch::new(transport, BytesMut::new());
        let mut builder = Builder::new();
        builder.initial_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        builder.max_header_list_size(MAX_HEADER_LIST).data_frame_budget(DATA_FRAME_BUDGET);
        builder.enable_push(false).initial_max_send_streams(0).max_send_buffer_size(STREAM_WINDOW as usize);
        let (sender, mut connection) = builder.handshake(batch.clone()).await.map_err(|_| failed())?;
        let settings = std::future::poll_fn(|cx| match std::pin::Pin::new(&mut connection).poll(cx) {
            Poll::Pending if connection.max_concurrent_send_streams() == 0 => Poll::Pending,
            polled => Poll::Ready(polled.is_pending()),
        });
        batch.drive(settings).await.filter(|is_open| *is_open).ok_or_else(failed)?;
        let max_streams = Rc::new(Cell::new(connection.max_concurrent_send_streams()));
        let limit = max_streams.clone();
        tokio::task::spawn_local(async move {
            let run = std::future::poll_fn(move |cx| {
                let polled = std::pin::Pin::new(&mut connection).poll(cx);
                limit.set(connection.max_concurrent_send_streams());
                polled
            });
            batch.drive(run).await;
        });
        Ok(Self { shared: Rc::new(Shared { sender, scheme }), max_streams, used: false.into() })
    }

    /// `None` if the server allows no more streams.
    pub fn open(&self) -> Option<Stream> {
        (self.streams() < self.max_streams.get())
            .then(|| Stream::unopened(self.shared.clone(), self.used.replace(true)))
    }

    pub fn streams(&self) -> usize {
        Rc::strong_count(&self.shared) - 1
    }

    /// Whether the connection has ended or been told to go away.
    pub fn is_closed(&self) -> bool {
        let ready = self.shared.sender.clone().poll_ready(&mut Context::from_waker(Waker::noop()));
        matches!(ready, Poll::Ready(Err(_)))
    }
}
