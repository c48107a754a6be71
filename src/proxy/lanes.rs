//! A worker's shared lanes: one for each server, login, database and protocol that is busy.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::{Rc, Weak},
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{self, Poll, Waker},
    time::{Duration, Instant},
};

use super::{
    connection::Connection, endpoint::Endpoint, internal::InternalConnection, stream::Stream,
    worker::Worker,
};
use crate::{
    config::Upstream,
    guard::Client,
    session::{Context, Lane, LaneBroken, LaneKey, ServerId, Session},
};

const MAX_LANES: usize = 64;

/// Merging pays only under load from several clients, so a lane opens after this many batches that
/// each came from another client than the one before.
const DEMAND_TO_OPEN: u32 = 32;

/// Under the shortest `timeout` that a server can have, so that it never closes a lane itself.
const IDLE_TIMEOUT: Duration = Duration::from_millis(700);
const RETRY_AFTER: Duration = Duration::from_secs(30);

pub type Rider = Weak<RefCell<Connection>>;

#[derive(Default)]
pub struct Lanes(RefCell<Vec<Rc<LaneHandle>>>);

pub struct LaneHandle {
    endpoint: Arc<Endpoint>,
    upstream: Arc<Upstream>,
    key: LaneKey,
    state: RefCell<State>,
    last_wanted: Cell<Instant>,
}

enum State {
    Wanted {
        demand: u32,
        last_client: u64,
    },
    Opening,
    Open(Box<OpenLane>),
    Failed(Instant),
    /// No longer in the worker's list.
    Closed,
}

struct OpenLane {
    lane: Lane<Rider>,
    waker: Waker,
}

impl Lanes {
    /// Puts the session's batch on a lane, if it may take one and one is open.
    #[inline]
    pub fn offer(
        &self,
        worker: &Rc<Worker>,
        last_lane: &mut Option<Rc<LaneHandle>>,
        (endpoint, upstream): (&Arc<Endpoint>, &Arc<Upstream>),
        session: &mut Session,
        rider: &Rc<RefCell<Connection>>,
        cx: &mut Context,
    ) {
        if !session.wants_lane(cx) {
            return;
        }
        if !last_lane.as_ref().is_some_and(|handle| handle.serves(session)) {
            *last_lane = self.find_or_add(endpoint, upstream, session, cx.now);
        }
        let Some(handle) = last_lane else { return };
        handle.last_wanted.set(cx.now);
        let state = &mut *handle.state.borrow_mut();
        match state {
            State::Open(open) => {
                let was_idle = open.lane.unsent().is_empty();
                if open.lane.board(Rc::downgrade(rider), session, cx) && was_idle {
                    // The lane's task runs after the other clients that are ready, and writes once.
                    open.waker.wake_by_ref();
                }
            }
            State::Wanted { demand, last_client } => {
                *demand += u32::from(
                    std::mem::replace(last_client, session.client().id) != session.client().id,
                );
                if *demand >= DEMAND_TO_OPEN {
                    *state = State::Opening;
                    tokio::task::spawn_local(
                        handle.clone().run(worker.clone(), session.client().clone()),
                    );
                }
            }
            State::Opening | State::Failed(_) | State::Closed => {}
        }
    }

    /// Closes the lanes that nobody wants.
    pub fn tick(&self, now: Instant) {
        self.0.borrow_mut().retain(|handle| {
            let (state, is_idle) =
                (&mut *handle.state.borrow_mut(), now > handle.last_wanted.get() + IDLE_TIMEOUT);
            let expires = match state {
                State::Wanted { .. } => is_idle,
                State::Opening => false,
                State::Open(open) => is_idle && open.lane.next_rider().is_none(),
                State::Failed(at) => now > *at + RETRY_AFTER,
                State::Closed => true,
            };
            if expires && let State::Open(open) = std::mem::replace(state, State::Closed) {
                open.waker.wake();
            }
            !expires
        });
    }

    fn find_or_add(
        &self,
        endpoint: &Arc<Endpoint>,
        upstream: &Arc<Upstream>,
        session: &Session,
        now: Instant,
    ) -> Option<Rc<LaneHandle>> {
        let mut lanes = self.0.borrow_mut();
        let found = lanes
            .iter()
            .find(|handle| Arc::ptr_eq(&handle.upstream, upstream) && handle.serves(session))
            .cloned();
        found.or_else(|| {
            let state = RefCell::new(State::Wanted { demand: 0, last_client: 0 });

            let handle = Rc::new(LaneHandle {
                endpoint: endpoint.clone(),
                upstream: upstream.clone(),
                key: session.lane_key(),
                state,
                last_wanted: Cell::new(now),
            });
            (lanes.len() < MAX_LANES).then(|| lanes.push(handle.clone())).map(|()| handle)
        })
    }
}

impl LaneHandle {
    #[inline]
    fn serves(&self, session: &Session) -> bool {
        session.has_lane_key(&self.key) && !matches!(*self.state.borrow(), State::Closed)
    }

    async fn run(self: Rc<Self>, worker: Rc<Worker>, client: Client) {
        let (mut stream, server) = match self.open(&client).await {
            Ok(opened) => opened,
            Err(error) => {
                tracing::info!(
                    "no shared lane for user {:?}, whose clients keep to their own connections: {error}",
                    client.user.as_deref().unwrap_or_default()
                );
                self.state.replace(State::Failed(Instant::now()));
                return;
            }
        };
        let health = &worker.env.outputs.telemetry.health;
        let waker = std::future::poll_fn(|task| Poll::Ready(task.waker().clone())).await;
        self.state.replace(State::Open(Box::new(OpenLane { lane: Lane::new(server), waker })));
        health.lanes.fetch_add(1, Relaxed);
        // This task writes to many clients' sockets, which tokio would count against its budget.
        tokio::task::unconstrained(std::future::poll_fn(|task| {
            self.poll(task, &mut stream, &worker)
        }))
        .await;
        health.lanes.fetch_sub(1, Relaxed);

        if let State::Open(broken) = self.state.replace(State::Closed) {
            health.upstream_errors.fetch_add(1, Relaxed);
            for rider in broken.lane.into_riders().filter_map(|rider| rider.upgrade()) {
                let mut connection = rider.borrow_mut();
                connection.session.end("its shared lane broke");
                connection.wake();
            }
        }
    }

    async fn open(&self, client: &Client) -> io::Result<(Stream, ServerId)> {
        let mut side =
            InternalConnection::open_as(&self.endpoint.dialer, &self.upstream, client).await?;
        let info = side.require(&ServerId::QUESTION).await?;
        let server =
            ServerId::from_info(&info).ok_or_else(|| io::Error::other("INFO gives no run_id"))?;
        side.require(&[
            b"HELLO",
            if self.key.resp3 { b"3" } else { b"2" },
            b"SETNAME",
            b"respguard-lane",
        ])
        .await?;
        Ok((side.into_stream(), server))
    }

    /// Ready when the lane is closed or broken.
    fn poll(&self, task: &mut task::Context, stream: &mut Stream, worker: &Worker) -> Poll<()> {
        let State::Open(open) = &mut *self.state.borrow_mut() else { return Poll::Ready(()) };
        let (lane, buffer) = (&mut open.lane, &mut **worker.buffer.borrow_mut());
        let Ok(sent) = stream.send(task, lane.unsent()) else { return Poll::Ready(()) };
        lane.advance(sent);
        for _ in 0..4 {
            let bytes = std::task::ready!(stream.receive(task, buffer));
            if bytes.is_empty() || self.deliver(lane, bytes, worker).is_err() {
                return Poll::Ready(());
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    }

    fn deliver(
        &self,
        lane: &mut Lane<Rider>,
        mut bytes: &[u8],
        worker: &Worker,
    ) -> Result<(), LaneBroken> {
        worker.with_context(&self.endpoint, &self.upstream, |cx| {
            while !bytes.is_empty() {
                bytes = match lane.next_rider().and_then(Weak::upgrade) {
                    Some(rider) => rider.borrow_mut().ride(lane, bytes, worker, cx)?,
                    None => lane.deliver(bytes, None, cx)?,
                };
            }
            Ok(())
        })
    }
}
