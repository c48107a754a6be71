//! A worker of a proxy. Every call to the core is in this file.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use respguard::{
    config::Source,
    guard::{
        Client, DeferredCheck, FindingSink, Glob, Occurrence, Policy, Script, ScriptSource, rules,
        use_fixed_fingerprints,
    },
    session::{
        AuditLevel, Context, Exchange, Limits, Observer, Session, Shared, TaskResult, UndoRules,
        WorkerState,
    },
    upstream::{Capacity, Router, Settings},
};
pub use respguard::{
    guard::LANE_NAME,
    session::{Counters, KeyCopy, Task},
    upstream::{Action, ConnectionId, Peer},
};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The keys that undo protects.
pub const PROTECTED: &str = ":b:";

/// The core only compares instants, so any will do as the start.
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

#[derive(Debug, Clone, Default)]
pub struct ProxyConfig {
    /// The policy, as in a configuration file.
    pub policy: String,
    pub workers: usize,
    /// `limits.upstream_connections`.
    pub cap: Option<usize>,
    /// An audit log of everything keeps commands off the fast path.
    pub audits: bool,
    pub has_undo: bool,
    /// Otherwise only the rules that refuse or rewrite the clients' commands are on.
    pub has_all_rules: bool,
}

pub struct Worker {
    /// The commands that the audit log has heard of, by client.
    pub audited: BTreeMap<u64, usize>,
    /// Those that rules have asked for, and that the router has not been given yet.
    checks: Vec<DeferredCheck>,
    router: Router,
    state: WorkerState,
    proxy: Rc<Proxy>,
}

struct Proxy {
    policy: Rc<Policy>,
    /// Whether the checks that rules ask for are run.
    runs_checks: bool,
    shared: Shared,
}

impl Worker {
    /// The workers of one proxy.
    pub fn of_proxy(config: &ProxyConfig, rng: &mut fastrand::Rng) -> Vec<Self> {
        let audit = if config.audits { AuditLevel::All } else { AuditLevel::Off };
        let protected = vec![Glob::new(format!("*{PROTECTED}*"))];
        let undo = config.has_undo.then(|| UndoRules::new(protected, Vec::new(), 1 << 20));
        let proxy = Rc::new(Proxy {
            policy: policy_for(config),
            runs_checks: config.has_all_rules,
            shared: Shared::new(Limits::default(), audit, undo),
        });
        let capacity = Arc::new(Capacity::new(config.cap, config.workers));
        let settings = Settings { connect_timeout: CONNECT_TIMEOUT, explains_outage: true };
        let worker = |_| Self {
            audited: BTreeMap::new(),
            checks: Vec::new(),
            router: Router::new(settings, capacity.clone(), *START),
            state: WorkerState::new(rng.u64(..)),
            proxy: proxy.clone(),
        };
        (0..config.workers).map(worker).collect()
    }

    pub fn add_client(&mut self, number: usize, now: Duration) -> Peer {
        let session = Session::new(Client::new(number as u64, None), None);
        Peer::Client(self.call(now, |router, cx| router.add_client(session, false, cx)))
    }

    pub fn may_read(&mut self, peer: Peer, now: Duration) -> bool {
        self.router.may_read(peer, *START + now)
    }

    pub fn handle_input(&mut self, peer: Peer, bytes: &[u8], now: Duration) {
        self.call(now, |router, cx| router.handle_input(peer, bytes, cx));
    }

    pub fn splice(
        &mut self,
        connection: ConnectionId,
        now: Duration,
        splice: impl FnOnce(Peer, usize) -> usize,
    ) -> usize {
        let splice = |client, most| splice(Peer::Client(client), most);
        self.call(now, |router, cx| router.splice(connection, cx, splice))
    }

    pub fn transmit(
        &mut self,
        peer: Peer,
        now: Duration,
        write: impl FnOnce(&[u8]) -> Option<usize>,
    ) {
        self.call(now, |router, cx| router.transmit(peer, cx, write));
    }

    /// Once nothing is left to do, the core's invariants must hold.
    pub fn poll_action(&mut self, now: Duration) -> Option<Action> {
        for check in std::mem::take(&mut self.checks) {
            if self.proxy.runs_checks {
                self.call(now, |router, cx| router.schedule(check, cx));
            }
        }
        let action = self.call(now, |router, cx| router.poll_action(cx));
        if action.is_none() {
            self.router.check_invariants(*START + now);
        }
        action
    }

    pub fn has_unflushed_lanes(&self) -> bool {
        self.router.has_unflushed_lanes()
    }

    pub fn flush_lanes(&mut self) {
        self.router.flush_lanes();
    }

    pub fn handle_connected(&mut self, connection: ConnectionId, now: Duration) {
        self.call(now, |router, cx| router.handle_connected(connection, true, cx));
    }

    pub fn handle_refusal(&mut self, connection: ConnectionId, now: Duration) {
        let cause = "cannot reach the server: connection refused".into();
        self.call(now, |router, cx| router.handle_connect_failure(connection, cause, false, cx));
    }

    /// Returns the copies that have reached the undo store.
    pub fn run_task(
        &mut self,
        client: u64,
        task: Task,
        has_disk: bool,
        now: Duration,
    ) -> Vec<KeyCopy> {
        let (result, copies) = match task {
            Task::AnalyseScript(text) => {
                (TaskResult::Analysed(Some(self.analyse(&text, now))), vec![])
            }
            Task::Save(_, copies) if has_disk => (TaskResult::Saved(Ok(())), copies),
            Task::Save(..) => (TaskResult::Saved(Err("the disk is full".into())), vec![]),
            _ => panic!("no client gives cause for that task"),
        };
        self.call(now, |router, cx| router.handle_task_result(client, result, cx));
        copies
    }

    pub fn handle_tick(&mut self, now: Duration) {
        self.call(now, Router::handle_tick);
    }

    /// When the router wants a tick before the next regular one.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        self.router.poll_deadline(*START + now).map(|deadline| deadline - *START)
    }

    /// Whether it has no session and no connection.
    pub fn is_unused(&self) -> bool {
        self.router.is_unused()
    }

    /// The bytes that are held for clients, and for what is still to be done for them.
    pub fn buffered(&self) -> usize {
        self.router.buffered() + self.state.sleeping_bytes
    }

    pub fn counters(&self) -> &Counters {
        &self.state.counters
    }

    /// Parsing Lua would take longer than the rest of a run, so each thread does it once.
    fn analyse(&self, text: &[u8], now: Duration) -> Arc<Script> {
        thread_local!(static ANALYSED: RefCell<BTreeMap<Vec<u8>, Arc<Script>>> = RefCell::default());
        let (scripts, source) = (&self.proxy.shared.scripts, ScriptSource::Text(text));
        let script = ANALYSED.with_borrow_mut(|analysed| {
            let resolve = || scripts.resolve(&source, || *START + now);
            analysed.entry(text.into()).or_insert_with(resolve).clone()
        });
        scripts.insert(source.name(), script.clone(), *START + now);
        script
    }

    fn call<R>(&mut self, now: Duration, input: impl FnOnce(&mut Router, &mut Context) -> R) -> R {
        let cx = &mut Context {
            now: *START + now,
            policy: &self.proxy.policy,
            shared: &self.proxy.shared,
            worker: &mut self.state,
            observer: &mut Recorder { audited: &mut self.audited, checks: &mut self.checks },
            audit_failed: false,
        };
        input(&mut self.router, cx)
    }
}

/// Compiling a policy would take a third of a run's time. Rules remember traffic, so a policy is used
/// again only if it has no rule whose memory affects a command.
fn policy_for(config: &ProxyConfig) -> Rc<Policy> {
    const ACTING: [&str; 5] = ["flush", "keys", "missing-ttl", "server-admin", "unchecked-script"];
    thread_local!(static COMPILED: RefCell<BTreeMap<String, Rc<Policy>>> = RefCell::default());
    let compile = || {
        let mut text = config.policy.clone();
        for rule in
            rules::ALL.iter().filter(|it| !(config.has_all_rules || ACTING.contains(&it.id)))
        {
            text += &format!("\n[rules.{}]\naction = 'off'", rule.id);
        }
        use_fixed_fingerprints();
        let mut policy = Source::default().parse(&text).unwrap().policy;
        // The clock would round from the real time at which it was first set.
        policy.clock = Default::default();
        policy.clock.set(*START, 1_800_000_000_000);
        Rc::new(policy)
    };
    match config.has_all_rules {
        true => compile(),
        false => COMPILED.with_borrow_mut(|all| {
            all.entry(config.policy.clone()).or_insert_with(compile).clone()
        }),
    }
}

struct Recorder<'a> {
    audited: &'a mut BTreeMap<u64, usize>,
    checks: &'a mut Vec<DeferredCheck>,
}

impl Observer for Recorder<'_> {
    fn command(&mut self, exchange: &Exchange) {
        *self.audited.entry(exchange.client.id).or_default() += 1;
    }

    fn waiting(&mut self, _: &Exchange) {}
    fn sample(&mut self, _: &Exchange, _: u32) {}
    fn login(&mut self, _: &Client, _: &[u8], _: bool) {}
    fn copy_failed(&mut self, _: &Client, _: &str) {}
}

impl FindingSink for Recorder<'_> {
    fn occurrence(&mut self, _: &Occurrence) {}
    fn defer(&mut self, check: DeferredCheck) {
        self.checks.push(check);
    }
}
