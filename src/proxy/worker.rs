//! A thread that serves its share of the clients.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::{Rc, Weak},
    sync::Arc,
    time::{Duration, Instant},
};

use slab::Slab;
use tokio::{
    runtime,
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    task::{JoinSet, spawn_local},
    time::MissedTickBehavior,
};

use super::{
    Environment,
    admission::{self, Arrival},
    connection::Connection,
    endpoint::Endpoint,
    lanes::Lanes,
    questions::Inquiry,
    recorder::Recorder,
    upkeep::Throttle,
};
use crate::{
    config::Upstream,
    guard::{DeferredCheck, Policy},
    session::{Context, WorkerState},
};

const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_TRIM: u32 = 10;
const READ_BUFFER: usize = 128 * 1024;
const MAX_CHECKS: usize = 1024;

/// The main thread's hold on the workers.
pub struct Workers {
    dispatcher: Dispatcher,
    /// Closes when the last worker has ended.
    running: mpsc::Receiver<()>,
}

/// The number of clients bounds the channels.
#[derive(Clone)]
pub struct Dispatcher(Arc<[Mailbox]>);

struct Mailbox {
    orders: UnboundedSender<Order>,
    /// Each of the worker's clients holds a clone.
    load: Arc<()>,
}

pub enum Order {
    Serve(Arrival, Arc<()>),
    Drain { settle: bool },
    Stop,
}

impl Workers {
    pub fn start(env: &Arc<Environment>) -> io::Result<Self> {
        let (alive, running) = mpsc::channel(1);
        let start = |number| {
            let (orders, inbox) = mpsc::unbounded_channel();
            let (env, alive) = (env.clone(), alive.clone());
            std::thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
                let runtime = runtime::Builder::new_current_thread()
                    .enable_all()
                    .build_local(Default::default());
                let runtime =
                    runtime.expect("a process that has just started has descriptors to spare");
                runtime.block_on(Worker::new(env).run(inbox));
                drop(alive);
            })?;
            Ok(Mailbox { orders, load: Arc::default() })
        };
        let mailboxes = (0..env.config.workers).map(start).collect::<io::Result<_>>()?;
        Ok(Self { dispatcher: Dispatcher(mailboxes), running })
    }

    pub fn dispatcher(&self) -> Dispatcher {
        self.dispatcher.clone()
    }

    pub fn order(&self, order: impl Fn() -> Order) {
        self.dispatcher.0.iter().for_each(|mailbox| _ = mailbox.orders.send(order()));
    }

    pub async fn finished(&mut self) {
        self.running.recv().await;
    }
}

impl Dispatcher {
    /// Gives the client to the worker that has the fewest.
    pub fn dispatch(&self, arrival: Arrival) {
        if let Some(Mailbox { orders, load }) =
            self.0.iter().min_by_key(|mailbox| Arc::strong_count(&mailbox.load))
        {
            _ = orders.send(Order::Serve(arrival, load.clone()));
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Serving,
    Draining,
    Stopped,
}

pub struct Worker {
    pub env: Arc<Environment>,
    pub lanes: Lanes,
    /// Every read goes here first, so that an idle client holds no buffer.
    pub buffer: RefCell<Box<[u8]>>,
    pub complaints: Throttle,
    local: RefCell<Local>,
    connections: RefCell<Slab<Weak<RefCell<Connection>>>>,
    checks: RefCell<JoinSet<()>>,
    phase: Cell<Phase>,
    waits_for_audit: Cell<bool>,
    this: Weak<Worker>,
}

struct Local {
    /// One for each endpoint.
    policies: Vec<arc_swap::Cache<Arc<arc_swap::ArcSwap<Policy>>, Arc<Policy>>>,
    state: WorkerState,
    recorder: Recorder,
}

impl Worker {
    fn new(env: Arc<Environment>) -> Rc<Self> {
        let policies =
            env.endpoints.iter().map(|each| arc_swap::Cache::new(each.policy.clone())).collect();
        let local =
            Local { policies, state: WorkerState::default(), recorder: env.outputs.recorder() };
        Rc::new_cyclic(|this| Self {
            env,
            lanes: Lanes::default(),
            buffer: RefCell::new(vec![0; READ_BUFFER].into()),
            complaints: Throttle::default(),
            local: RefCell::new(local),
            connections: RefCell::default(),
            checks: RefCell::default(),
            phase: Cell::new(Phase::Serving),
            waits_for_audit: Cell::new(false),
            this: this.clone(),
        })
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    /// Lends sessions their context. Probes that rules ask for meanwhile go to `upstream`.
    #[inline]
    pub fn with_context<R>(
        &self,
        endpoint: &Arc<Endpoint>,
        upstream: &Arc<Upstream>,
        work: impl FnOnce(&mut Context) -> R,
    ) -> R {
        let Local { policies, state, recorder } = &mut *self.local.borrow_mut();
        recorder.begin_batch();
        let result = work(&mut Context {
            now: Instant::now(),
            policy: policies[endpoint.index].load(),
            shared: &endpoint.sessions,
            worker: state,
            observer: recorder,
            audit_failed: self
                .env
                .outputs
                .audit
                .as_ref()
                .is_some_and(|audit| audit.refuses_commands()),
        });
        while let Some(probe) = recorder.checks.pop() {
            self.schedule(probe, endpoint, upstream);
        }
        result
    }

    pub fn record(&self, record: impl FnOnce(&mut Recorder)) {
        let recorder = &mut self.local.borrow_mut().recorder;
        recorder.begin_batch();
        record(recorder);
    }

    pub fn register(&self, connection: &Rc<RefCell<Connection>>) -> usize {
        self.connections.borrow_mut().insert(Rc::downgrade(connection))
    }

    pub fn unregister(&self, registration: usize) {
        self.connections.borrow_mut().remove(registration);
    }

    /// A writer that is behind slows clients down. They are woken once it has caught up.
    #[inline]
    pub fn must_wait_for_audit(&self) -> bool {
        let Some(audit) = self.env.outputs.audit.as_ref().filter(|audit| audit.is_behind()) else {
            return false;
        };
        if let Some(worker) = self.this.upgrade().filter(|_| !self.waits_for_audit.replace(true)) {
            let audit = audit.clone();
            spawn_local(async move {
                audit.caught_up().await;
                worker.waits_for_audit.set(false);
                worker.for_each_connection(|connection| connection.wake());
            });
        }
        true
    }

    async fn run(self: Rc<Self>, mut inbox: UnboundedReceiver<Order>) {
        let (mut clients, mut clock, mut ticks) =
            (JoinSet::new(), tokio::time::interval(TICK), 0u32);
        let mut settles = false;
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.phase() == Phase::Serving
            || !clients.is_empty()
            || (settles && !self.checks.borrow().is_empty())
        {
            tokio::select! {
                Some(_) = clients.join_next() => {}
                _ = clock.tick() => {
                    ticks = ticks.wrapping_add(1);
                    self.tick(ticks.is_multiple_of(TICKS_PER_TRIM));
                }
                order = inbox.recv() => match order {
                    Some(Order::Serve(arrival, load)) => _ = clients.spawn_local(admission::serve(self.clone(), arrival, load)),
                    Some(Order::Drain { settle }) => {
                        settles = settle;
                        self.enter(Phase::Draining);
                    }
                    Some(Order::Stop) | None => {
                        self.enter(Phase::Stopped);
                        // Long enough for each task to record its open commands.
                        _ = tokio::time::timeout(TICK * 5, clients.join_all()).await;
                        break;
                    }
                },
            }
        }
        self.tick(false);
    }

    fn enter(&self, phase: Phase) {
        self.phase.set(phase);
        self.for_each_connection(|connection| connection.wake());
    }

    fn tick(&self, trims: bool) {
        self.for_each_connection(|connection| connection.tick(self, trims));
        self.lanes.tick(Instant::now());
        while self.checks.borrow_mut().try_join_next().is_some() {}
        let Local { state, recorder, .. } = &mut *self.local.borrow_mut();
        state.handle_tick();
        recorder.publish(&mut state.counters);
    }

    fn for_each_connection(&self, mut visit: impl FnMut(&mut Connection)) {
        let connections = self.connections.borrow();
        connections
            .iter()
            .filter_map(|(_, weak)| weak.upgrade())
            .for_each(|connection| visit(&mut connection.borrow_mut()));
    }

    #[cold]
    fn schedule(&self, probe: DeferredCheck, endpoint: &Arc<Endpoint>, upstream: &Arc<Upstream>) {
        let mut checks = self.checks.borrow_mut();
        let Some(worker) = self.this.upgrade().filter(|_| checks.len() < MAX_CHECKS) else {
            return;
        };
        let inquiry = Inquiry {
            endpoint: endpoint.clone(),
            upstream: upstream.clone(),
            client: probe.pending.client.clone(),
        };
        checks.spawn_local(async move {
            tokio::time::sleep_until(probe.due.into()).await;
            let answer = inquiry.ask(&probe.question).await;
            worker.record(|recorder| probe.conclude(answer.as_ref(), recorder));
        });
    }
}
