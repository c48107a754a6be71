//! Moves bytes between one client's two sockets and its session.

use std::{
    cell::RefCell,
    pin::Pin,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{self, Poll, Waker},
    time::Instant,
};

use tokio::io::AsyncWrite;

use super::{
    backend::Backend,
    lanes::{LaneHandle, Rider},
    questions::Inquiry,
    stream::Stream,
    worker::{Phase, Worker},
};
use crate::{
    config::Upstream,
    session::{Context, Lane, LaneBroken, Response, Session},
};

/// After this many reads in a row, the worker's other clients get their turn.
const ROUNDS_PER_TURN: usize = 8;

/// A client's buffers count towards the total in steps of this size.
const ACCOUNTING_STEP: usize = 64 * 1024;

pub struct Connection {
    pub session: Session,
    backend: Arc<Backend>,
    /// The server that the own connection reaches.
    upstream: Arc<Upstream>,
    client: Stream,
    server: Stream,
    /// The lane that this client took last.
    lane: Option<Rc<LaneHandle>>,
    inquiry: Option<Pin<Box<dyn Future<Output = Response>>>>,
    waker: Waker,
    /// Nothing more can be written to the client. Its commands are still seen through.
    client_is_gone: bool,
    server_is_shut: bool,
    /// The task wakes by itself when either socket has something to read.
    is_listening: bool,
    accounted: usize,
    ticks_since_poll: u8,
}

impl Connection {
    pub fn new(
        session: Session,
        client: Stream,
        server: Stream,
        backend: Arc<Backend>,
        upstream: Arc<Upstream>,
    ) -> Self {
        Self {
            session,
            backend,
            upstream,
            client,
            server,
            lane: None,
            inquiry: None,
            waker: Waker::noop().clone(),
            client_is_gone: false,
            server_is_shut: false,
            is_listening: false,
            accounted: 0,
            ticks_since_poll: 0,
        }
    }

    /// Does all that can be done now. Ready when the session is over.
    pub fn poll(
        &mut self,
        task: &mut task::Context,
        worker: &Rc<Worker>,
        this: &Rc<RefCell<Self>>,
    ) -> Poll<()> {
        self.waker.clone_from(task.waker());
        self.ticks_since_poll = 0;
        let buffer = &mut **worker.buffer.borrow_mut();
        worker.with_context(&self.backend.endpoint.clone(), &self.upstream.clone(), |cx| {
            let (mut server_is_quiet, mut client_is_quiet) = (false, false);
            for round in 0..ROUNDS_PER_TURN {
                let mut progressed = false;
                if !server_is_quiet && self.session.wants_replies() {
                    server_is_quiet = self
                        .server
                        .receive(task, buffer)
                        .map(|bytes| self.take_replies(bytes, round, cx))
                        .is_pending();
                    progressed |= !server_is_quiet;
                }
                if !client_is_quiet && self.wants_requests(worker) {
                    client_is_quiet = self
                        .client
                        .receive(task, buffer)
                        .map(|bytes| self.take_requests(bytes, round, cx))
                        .is_pending();
                    progressed |= !client_is_quiet;
                }
                progressed |= self.inquire(task, cx);
                progressed |= self.send_requests(task, worker, this, cx);
                progressed |= self.send_replies(task, cx);
                self.enforce_limits(worker);
                if worker.phase() != Phase::Serving {
                    progressed |= self.wind_down(worker.phase(), cx);
                }
                if self.session.ending().is_some() {
                    return Poll::Ready(());
                } else if !progressed {
                    self.is_listening = server_is_quiet && client_is_quiet;
                    return Poll::Pending;
                }
            }
            task.waker().wake_by_ref();
            Poll::Pending
        })
    }

    /// Takes this client's replies from a lane, and returns the rest. They are written out at once,
    /// so in the usual case the client's task need not wake at all.
    #[inline]
    pub fn ride<'a>(
        &mut self,
        lane: &mut Lane<Rider>,
        bytes: &'a [u8],
        worker: &Worker,
        cx: &mut Context,
    ) -> Result<&'a [u8], LaneBroken> {
        let rest = lane.deliver(bytes, Some(&mut self.session), cx)?;
        let waker = std::mem::replace(&mut self.waker, Waker::noop().clone());
        self.send_replies(&mut task::Context::from_waker(&waker), cx);
        let is_done =
            self.session.is_idle() && self.session.buffered() == 0 && self.session.wants_requests();
        if !(is_done && self.is_listening && worker.phase() == Phase::Serving) {
            waker.wake_by_ref();
        }
        self.waker = waker;
        Ok(rest)
    }

    pub fn tick(&mut self, worker: &Worker, trims: bool) {
        if !self.session.is_idle() {
            worker.with_context(&self.backend.endpoint, &self.upstream, |cx| {
                self.session.handle_tick(cx)
            });
        }
        if !self.backend.still_uses(&self.upstream) {
            self.session.end("the primary has changed");
        }
        // Once when the client falls silent, and now and then while it is busy.
        self.ticks_since_poll = self.ticks_since_poll.saturating_add(1);
        if self.ticks_since_poll == 2 || (self.ticks_since_poll == 1 && trims) {
            self.session.trim();
        }
        if self.session.ending().is_some() || worker.phase() != Phase::Serving {
            self.wake();
        }
    }

    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// Closes the server's side, and returns the client's with what is still to be said on it.
    pub fn close(mut self, worker: &Worker) -> (Stream, Vec<u8>) {
        let (reason, health) =
            (self.session.ending().unwrap_or_default(), &worker.env.outputs.telemetry.health);
        let last_words = self.session.output().to_vec();
        health.buffered_bytes.fetch_sub(self.accounted as u64, Relaxed);
        health.upstream_errors.fetch_add(u64::from(self.session.was_cut_off()), Relaxed);
        worker.with_context(&self.backend.endpoint, &self.upstream, |cx| {
            self.session.handle_close(cx)
        });
        worker.record(|recorder| recorder.disconnected(self.session.client(), reason));
        (self.client, last_words)
    }

    fn wants_requests(&self, worker: &Worker) -> bool {
        let winds_down = worker.phase() != Phase::Serving && self.session.is_between_requests();
        self.session.wants_requests() && !winds_down && !worker.must_wait_for_audit()
    }

    #[inline]
    fn take_requests(&mut self, bytes: &[u8], round: usize, cx: &mut Context) {
        refresh_clock(round, cx);
        if bytes.is_empty() {
            self.session.handle_client_eof(cx)
        } else {
            self.session.handle_requests(bytes, cx)
        }
    }

    #[inline]
    fn take_replies(&mut self, bytes: &[u8], round: usize, cx: &mut Context) {
        refresh_clock(round, cx);
        if bytes.is_empty() {
            self.session.handle_upstream_eof()
        } else {
            self.session.handle_replies(bytes, cx)
        }
    }

    /// Has the session's question answered. Returns whether it was.
    #[inline]
    fn inquire(&mut self, task: &mut task::Context, cx: &mut Context) -> bool {
        if let Some(question) = self.session.poll_question() {
            let (endpoint, upstream) = (self.backend.endpoint.clone(), self.upstream.clone());
            let inquiry = Inquiry { endpoint, upstream, client: self.session.client().clone() };
            self.inquiry = Some(Box::pin(inquiry.respond(question)));
        }
        let Some(Poll::Ready(response)) =
            self.inquiry.as_mut().map(|inquiry| inquiry.as_mut().poll(task))
        else {
            return false;
        };
        self.inquiry = None;
        self.session.handle_response(response, cx);
        true
    }

    #[inline]
    fn send_requests(
        &mut self,
        task: &mut task::Context,
        worker: &Rc<Worker>,
        this: &Rc<RefCell<Self>>,
        cx: &mut Context,
    ) -> bool {
        if !self.session.upstream().is_empty() {
            worker.lanes.offer(
                worker,
                &mut self.lane,
                (&self.backend.endpoint, &self.upstream),
                &mut self.session,
                this,
                cx,
            );
        }
        let requests = self.session.upstream();
        // After a failed write the server's last replies may still be there to read.
        let sent = self.server.send(task, requests).unwrap_or(requests.len());
        if !requests.is_empty() {
            self.session.advance_upstream(sent, cx.now);
        }
        let resumed = self.session.resume(cx);
        if !self.server_is_shut && self.session.is_upstream_finished() {
            self.server_is_shut = Pin::new(&mut self.server).poll_shutdown(task).is_ready();
        }
        sent > 0 || resumed
    }

    #[inline]
    fn send_replies(&mut self, task: &mut task::Context, cx: &mut Context) -> bool {
        let replies = self.session.output();
        let sent = if self.client_is_gone { None } else { self.client.send(task, replies).ok() };
        let done = sent.unwrap_or(replies.len());
        self.session.advance_output(done);
        if sent.is_none() && !std::mem::replace(&mut self.client_is_gone, true) {
            self.session.handle_client_eof(cx);
            return true;
        }
        done > 0
    }

    #[inline]
    fn enforce_limits(&mut self, worker: &Worker) {
        let buffered = self.session.buffered();
        let limits = &worker.env.config.limits;
        if buffered > limits.session.client_buffer {
            self.shed("limits.client_buffer", worker);
        }
        let accounted = buffered / ACCOUNTING_STEP * ACCOUNTING_STEP;
        if accounted != self.accounted {
            let (total, change) = (
                &worker.env.outputs.telemetry.health.buffered_bytes,
                accounted.wrapping_sub(self.accounted) as u64,
            );
            let total = total.fetch_add(change, Relaxed).wrapping_add(change);
            let grew = accounted > std::mem::replace(&mut self.accounted, accounted);
            // Clients within the ordinary high-water marks are never the cause, so they are spared.
            if grew && total > limits.total_buffer as u64 && buffered > 1 << 20 {
                self.shed("limits.total_buffer", worker);
            }
        }
    }

    /// Drops a client that made the proxy hold too much.
    #[cold]
    fn shed(&mut self, limit: &str, worker: &Worker) {
        let sender = crate::observe::Sender::from(self.session.client());
        worker.complaints.warn(format_args!(
            "closing {sender}: {} buffered bytes are over {limit}",
            self.session.buffered()
        ));
        worker.env.outputs.telemetry.health.connections_refused.fetch_add(1, Relaxed);
        self.session.handle_overflow(&format!(
            "ERR respguard[limits]: more is buffered for this client than {limit} allows"
        ));
    }

    #[cold]
    fn wind_down(&mut self, phase: Phase, cx: &mut Context) -> bool {
        if phase == Phase::Stopped {
            self.session.end("the proxy stopped");
        }
        self.session.handle_drain(cx)
    }
}

/// The first round's time is that of the context, which is fresh.
#[inline]
fn refresh_clock(round: usize, cx: &mut Context) {
    if round > 0 {
        cx.now = Instant::now();
    }
}
