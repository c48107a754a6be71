//! Passes what one worker sees to the findings, the log, the audit log and the statistics.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use super::{checks::Checks, throttle::Throttle};
use crate::{
    audit::{Audit, Producer},
    command::Command,
    guard::{
        Client, DeferredCheck, FindingSink, Injection, Occurrence, RecentMap, ServerLoad,
        fingerprint, fingerprint_of,
    },
    observe::{Finding, Sender, Telemetry},
    resp::Reply,
    session::{Counters, Exchange, Observer, Traffic},
};

/// The `tracing` target under which findings are logged.
pub const FINDINGS_TARGET: &str = "findings";

/// Within this time, a rule logs at most so many lines for one sender, and so many in all.
const LOG_WINDOW: Duration = Duration::from_mins(10);
const LINES_PER_SENDER: u32 = 200;
const LINES_PER_RULE: u32 = 1000;

/// Where the recorders of all workers write.
pub struct Outputs {
    pub telemetry: Telemetry,
    pub audit: Option<Arc<Audit>>,
    pub checks: Checks,
    /// The names under which Redis has accepted a login.
    users: RecentMap<()>,
    /// When each rule's, and each sender's, current log window began, and its lines since.
    logged: RecentMap<(Instant, u32)>,
    warnings: Throttle,
}

pub struct Recorder {
    outputs: Arc<Outputs>,
    audit: Option<Producer>,
    /// The time of this batch's findings, read when the first is made.
    time: Option<SystemTime>,
    /// Waiting for the worker to run them.
    pub checks: Vec<DeferredCheck>,
}

impl Outputs {
    pub fn new(audit: Option<Arc<Audit>>, checks: Checks) -> Arc<Self> {
        let users = RecentMap::new(4096, Duration::from_hours(24 * 30));
        let logged = RecentMap::new(4096, LOG_WINDOW);
        Arc::new(Self {
            telemetry: Telemetry::default(),
            audit,
            checks,
            users,
            logged,
            warnings: Throttle::default(),
        })
    }

    pub fn recorder(self: &Arc<Self>) -> Recorder {
        let audit = self.audit.as_ref().map(|audit| audit.producer());
        Recorder { outputs: self.clone(), audit, time: None, checks: Vec::new() }
    }

    /// Brings the audit log's counts of findings up to date.
    pub fn audit_findings(&self) {
        if let Some(audit) = &self.audit {
            audit.add_findings(self.telemetry.findings.take_added());
        }
    }

    /// Keeps a flood of distinct findings from filling the log, and from silencing other senders.
    fn may_log(&self, finding: &Finding) -> bool {
        let now = Instant::now();
        let take_line = |id, limit| {
            self.logged.update(id, now, |window| {
                window.take_if(|(start, _)| now.saturating_duration_since(*start) > LOG_WINDOW);
                let (_, lines) = window.get_or_insert((now, 0));
                *lines = lines.saturating_add(1);
                if *lines == limit + 1 {
                    let (rule, sender) = (&finding.rule, &finding.sender);
                    tracing::warn!(target: FINDINGS_TARGET, "{rule} has too many findings to log them all, the latest from {sender}; they are still counted");
                }
                *lines <= limit
            })
        };
        take_line(fingerprint_of((&finding.rule, &finding.sender)), LINES_PER_SENDER)
            && take_line(fingerprint_of(&finding.rule), LINES_PER_RULE)
    }
}

impl Recorder {
    /// The worker takes the checks after each batch, so only a flood of shapes reaches this.
    const MAX_CHECKS: usize = 256;

    #[inline]
    pub fn begin_batch(&mut self) {
        self.time = None;
        self.with_audit(|audit| audit.set_time(SystemTime::now()));
    }

    pub fn connected(&mut self, client: &Client) {
        self.with_audit(|audit| audit.connected(client));
    }

    pub fn disconnected(&mut self, client: &Client, reason: &str) {
        self.with_audit(|audit| audit.disconnected(client, reason));
    }

    /// Publishes the counts and the audit records since the last call.
    pub fn publish(&mut self, counters: &mut Counters) {
        self.outputs.telemetry.traffic.publish(counters, SystemTime::now());
        self.with_audit(Producer::flush);
    }

    #[inline]
    fn with_audit(&mut self, record: impl FnOnce(&mut Producer)) {
        if let Some(audit) = &mut self.audit {
            record(audit);
        }
    }
}

impl FindingSink for Recorder {
    fn occurrence(&mut self, occurrence: &Occurrence) {
        let (time, mut due) = (*self.time.get_or_insert_with(SystemTime::now), None);
        self.outputs.telemetry.findings.record(occurrence, time, |finding| {
            let count = finding.count;
            if count == 1 || (count.is_multiple_of(10) && count == 10u64.pow(count.ilog10())) {
                due = Some(Box::new(finding.clone()));
            }
        });
        due.as_deref().into_iter().filter(|finding| self.outputs.may_log(finding)).for_each(log);
    }

    fn defer(&mut self, check: DeferredCheck) {
        if self.checks.len() < Self::MAX_CHECKS {
            let outputs = self.outputs.clone();
            self.checks.extend(self.outputs.checks.route(check, move || outputs.recorder()));
        }
    }

    fn drill(&mut self, injection: &Injection) {
        self.with_audit(|audit| audit.drill(injection));
    }

    fn take_server_load(&mut self, client: &Client, command: &Command) -> Option<ServerLoad> {
        self.outputs.telemetry.traffic.take_server_load(client, command)
    }
}

impl Observer for Recorder {
    fn command(&mut self, exchange: &Exchange) {
        self.with_audit(|audit| audit.command(exchange));
    }

    fn waiting(&mut self, exchange: &Exchange) {
        self.with_audit(|audit| audit.waiting(exchange));
    }

    fn sample(&mut self, exchange: &Exchange, weight: u32) {
        for check in self.outputs.telemetry.traffic.sample(exchange, weight, Instant::now()) {
            let (traffic, client) =
                (self.outputs.telemetry.traffic.clone(), exchange.client.clone());
            let (due, command) = (check.due(), check.command());
            self.defer(DeferredCheck::without_finding(due, client, command, move |reply| {
                traffic.add_check(check, reply, Instant::now());
            }));
        }
    }

    /// A name that Redis has never accepted may be a password in the wrong place.
    fn login(&mut self, client: &Client, user: &[u8], accepted: bool) {
        let (users, id, now) = (&self.outputs.users, fingerprint(None, user), Instant::now());
        if accepted {
            users.insert(id, (), now);
        }
        let is_user = user == b"default" || users.get(id, now).is_some();
        self.with_audit(|audit| audit.login(client, is_user.then_some(user), accepted));
    }

    fn looked_up(&mut self, client: &Client, command: &'static str, reply: Reply) {
        self.outputs.checks.record(client, command, reply);
    }

    fn traffic(&mut self, client: &Client, traffic: Traffic) {
        if let Some(service) = &client.service {
            self.outputs.telemetry.services.add(service, traffic);
        }
    }

    fn copy_failed(&mut self, client: &Client, cause: &str) {
        let sender = Sender::from(client);
        self.outputs
            .warnings
            .warn(format_args!("undo cannot copy a key that {sender} writes: {cause}"));
    }
}

/// Called when a finding is new, and again at 10, 100, 1,000 and so on, without the advice.
fn log(finding: &Finding) {
    let Finding { rule, example, detail, count, sender, db, .. } = finding;
    let is_new = *count == 1;
    tracing::warn!(
        target: FINDINGS_TARGET,
        rule = &**rule,
        count,
        service = sender.service.as_deref(),
        endpoint = sender.endpoint.as_deref(),
        client = finding.origin().to_string(),
        db,
        harm = is_new.then_some(&*finding.harm),
        fix = is_new.then_some(&*finding.fix),
        allow = is_new.then(|| finding.allow()).flatten(),
        limit = is_new.then(|| finding.limit()).flatten(),
        "{} `{example}`: {detail}",
        finding.done().verb,
    );
}
