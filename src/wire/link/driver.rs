//! Joins a [`Session`] to its connection.
//!
//! Streams only append frames and wake the driver. It runs after every task that was ready before it, so all that one
//! turn of the event loop produced is encrypted and written at once, with no timer.

use std::cell::{Cell, Ref, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::liveness::TICK;
use super::{End, Event, Session, StreamId};
use crate::message::{Fault, Head, Part, Reason};
use crate::wire::{Pipe, READ_PER_TURN, Transport, tls};

#[derive(Clone)]
pub struct Link(Rc<Shared>);

struct Shared {
    session: RefCell<Session>,
    /// Taken when the driver is woken, so that it is woken once in each turn.
    driver: Cell<Option<Waker>>,
}

pub struct Stream {
    link: Link,
    /// Given at the first head, so that streams reach the peer in the order of their ids.
    id: Option<StreamId>,
    port: u16,
}

impl Link {
    pub fn new(end: End) -> Self {
        Self(Rc::new(Shared { session: RefCell::new(Session::new(end)), driver: Cell::new(None) }))
    }

    pub fn open(&self, port: u16) -> Stream {
        Stream { link: self.clone(), id: None, port }
    }

    /// Takes charge of the stream of an [`Event::Opened`].
    pub fn accept(&self, id: StreamId) -> Stream {
        Stream { link: self.clone(), id: Some(id), port: 0 }
    }

    pub fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub fn session(&self) -> Ref<'_, Session> {
        self.0.session.borrow()
    }

    /// Acts on the session, and has the driver send what results.
    pub fn with<T>(&self, act: impl FnOnce(&mut Session) -> T) -> T {
        let mut session = self.0.session.borrow_mut();
        let result = act(&mut session);
        if (!session.output.is_empty() || !session.takes_streams())
            && let Some(driver) = self.0.driver.take()
        {
            driver.wake();
        }
        result
    }

    /// Runs the link to its end.
    pub async fn drive(&self, mut transport: Transport, mut on_event: impl FnMut(Event)) {
        let (mut tick, mut is_ticking) = (pin!(sleep(TICK)), true);
        let ends_gracefully = poll_fn(|cx| {
            self.0.driver.take();
            self.read(&mut transport, cx);
            let needs_ticks = self.session().needs_ticks();
            if needs_ticks && !is_ticking {
                tick.as_mut().reset(Instant::now() + TICK);
            }
            is_ticking = needs_ticks;
            while is_ticking && tick.as_mut().poll(cx).is_ready() {
                self.with(Session::tick);
                tick.as_mut().reset(Instant::now() + TICK);
            }
            while let Some(event) = self.with(Session::next_event) {
                on_event(event);
            }
            let is_flushed = self.write(&mut transport, cx);
            self.0.driver.set(Some(cx.waker().clone()));
            match self.session().closed() {
                Some(_) => Poll::Ready(false),
                None if is_flushed && self.session().is_finished() => Poll::Ready(true),
                None => Poll::Pending,
            }
        });
        if ends_gracefully.await {
            self.with(|session| session.close(Reason::Draining.into()));
            transport.close(Duration::from_secs(1)).await;
        }
    }

    fn read(&self, transport: &mut Transport, cx: &mut Context) {
        let (session, mut total) = (&mut *self.0.session.borrow_mut(), 0);
        while total < READ_PER_TURN {
            match transport.poll_read_with(cx, |bytes| {
                if !bytes.is_empty() {
                    session.receive(bytes)
                }
            }) {
                Poll::Pending => return,
                Poll::Ready(Ok(0)) => return session.close(lost(&io::ErrorKind::UnexpectedEof.into())),
                Poll::Ready(Ok(count)) => total += count,
                Poll::Ready(Err(error)) => return session.close(lost(&error)),
            }
        }
        cx.waker().wake_by_ref();
    }

    /// A failed write is left for reading to find, since the peer's last frames say which requests it never saw.
    fn write(&self, transport: &mut Transport, cx: &mut Context) -> bool {
        let session = &mut *self.0.session.borrow_mut();
        loop {
            session.serve_line();
            match transport.poll_write(&mut session.output, cx) {
                Poll::Ready(Ok(())) if session.serve_line() => {}
                written => return written.is_ready(),
            }
        }
    }
}

fn lost(error: &io::Error) -> Fault {
    if tls::is_certificate_refusal(error) {
        Reason::TlsFailed.because(format_args!("the peer refuses our certificate ({error})"))
    } else {
        Reason::StaleConnection.because("the link to the instance's sidecar closed")
    }
}

impl Stream {
    fn poll<T>(&self, act: impl FnOnce(&mut Session, StreamId) -> Poll<T>) -> Poll<T> {
        self.id.map_or(Poll::Pending, |id| self.link.with(|session| act(session, id)))
    }
}

impl Pipe for Stream {
    fn poll_recv(&mut self, cx: &mut Context) -> Poll<Result<Part, Fault>> {
        self.poll(|session, id| session.poll_part(id, cx.waker()))
    }

    fn send_head(&mut self, head: &Head) {
        self.link.with(|session| {
            let id = *self.id.get_or_insert_with(|| session.open());
            session.send_head(id, self.port, head);
        });
    }

    fn send(&mut self, part: Part) {
        if let Some(id) = self.id {
            self.link.with(|session| session.send(id, part));
        }
    }

    fn poll_flush(&mut self, cx: &mut Context) -> Poll<Result<(), Fault>> {
        self.poll(|session, id| session.poll_sent(id, cx.waker()))
    }

    fn poll_cancelled(&mut self, cx: &mut Context) -> Poll<Fault> {
        self.poll(|session, id| session.poll_fault(id, cx.waker()))
    }

    fn abort(&mut self, fault: &Fault) {
        if let Some(id) = self.id {
            self.link.with(|session| session.reset(id, fault));
        }
    }

    fn carries_faults(&self) -> bool {
        true
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.link.with(|session| session.release(id));
        }
    }
}
