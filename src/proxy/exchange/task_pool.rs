//! Tasks for the streams of shared connections. One that has finished waits for the next, which is cheaper than a new one.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use crate::message::{Head, ProxyError};
use crate::proxy::serve::Downstream;
use crate::transport::Pipe;

pub struct Job<Stream> {
    pub origin: Rc<Downstream>,
    pub stream: Stream,
    pub request: Result<Head, ProxyError>,
    pub port: u16,
}

/// Those that wait, the most recently busy last.
pub struct TaskPool<Stream>(RefCell<Vec<Rc<IdleTask<Stream>>>>);

struct IdleTask<Stream> {
    job: Cell<Option<Job<Stream>>>,
    waker: Cell<Option<Waker>>,
}

impl<Stream: Pipe + 'static> TaskPool<Stream> {
    pub fn new() -> Rc<Self> {
        Rc::new(Self(RefCell::default()))
    }

    pub fn start(self: &Rc<Self>, job: Job<Stream>) {
        let waiting = self.0.borrow_mut().pop();
        match waiting {
            Some(berth) => berth.wake(Some(job)),
            None => drop(tokio::task::spawn_local(self.clone().run_all(job))),
        }
    }

    /// Ends those that wait.
    pub(crate) fn shrink(&self) {
        self.0.take().into_iter().for_each(|berth| berth.wake(None));
    }

    async fn run_all(self: Rc<Self>, first: Job<Stream>) {
        let berth = Rc::new(IdleTask { job: Cell::new(Some(first)), waker: Cell::new(None) });
        while let Some(Job { origin, mut stream, mut request, port }) = poll_fn(|cx| berth.poll_job(cx.waker())).await {
            // Passed on, a flood of cancelled streams would make the application close the connection that all callers share.
            if let Poll::Ready(fault) = poll_fn(|cx| Poll::Ready(stream.poll_cancelled(cx))).await {
                request = Err(fault);
            }
            super::run(&origin, &mut stream, request, port).await;
            self.0.borrow_mut().push(berth.clone());
        }
    }
}

impl<Stream> IdleTask<Stream> {
    fn wake(&self, job: Option<Job<Stream>>) {
        self.job.set(job);
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    /// `None` once the berth is no longer listed.
    fn poll_job(self: &Rc<Self>, waker: &Waker) -> Poll<Option<Job<Stream>>> {
        let job = self.job.take();
        if job.is_some() || Rc::strong_count(self) == 1 {
            return Poll::Ready(job);
        }
        self.waker.set(Some(waker.clone()));
        Poll::Pending
    }
}
