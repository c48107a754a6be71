//! Passes what one worker sees to the findings, the log, the audit log and the statistics.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use crate::{
    audit::{Audit, Producer},
    guard::{Client, DeferredCheck, FindingSink, Occurrence, RecentMap, fingerprint},
    observe::{Finding, Telemetry},
    session::{Counters, Exchange, Observer},
};

/// The `tracing` target under which findings are logged.
pub const FINDINGS_TARGET: &str = "findings";

/// Where the recorders of all workers write.
pub struct Outputs {
    pub telemetry: Telemetry,
    pub audit: Option<Arc<Audit>>,
    /// The names under which Redis has accepted a login.
    users: RecentMap<()>,
}

pub struct Recorder {
    outputs: Arc<Outputs>,
    audit: Option<Producer>,
    /// Waiting for the worker to run them.
    pub checks: Vec<DeferredCheck>,
}

impl Outputs {
    pub fn new(audit: Option<Arc<Audit>>) -> Arc<Self> {
        let users = RecentMap::new(4096, Duration::from_hours(24 * 30));
        Arc::new(Self { telemetry: Telemetry::default(), audit, users })
    }

    pub fn recorder(self: &Arc<Self>) -> Recorder {
        let audit = self.audit.as_ref().map(|audit| audit.producer());
        Recorder { outputs: self.clone(), audit, checks: Vec::new() }
    }

    /// Brings the audit log's counts of findings up to date.
    pub fn audit_findings(&self) {
        if let Some(audit) = &self.audit {
            audit.findings(&self.telemetry.findings.snapshot());
        }
    }
}

impl Recorder {
    /// One tick's worth. Rules ask seldom, so only a flood of distinct shapes reaches this.
    const MAX_CHECKS: usize = 256;

    #[inline]
    pub fn begin_batch(&mut self) {
        self.with_audit(|audit| audit.set_time(SystemTime::now()));
    }

    pub fn connected(&mut self, client: &Client) {
        self.with_audit(|audit| audit.connected(client));
    }

    pub fn disconnected(&mut self, client: &Client, reason: &str) {
        self.with_audit(|audit| audit.disconnected(client, reason));
    }

    /// Hands over what has gathered since the last call.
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
        let mut due = None;
        self.outputs.telemetry.findings.record(occurrence, SystemTime::now(), |finding| {
            due = (finding.count == 10u64.pow(finding.count.ilog10())).then(|| finding.clone());
        });
        due.iter().for_each(log);
    }

    fn defer(&mut self, probe: DeferredCheck) {
        if self.checks.len() < Self::MAX_CHECKS {
            self.checks.push(probe);
        }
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
        self.outputs.telemetry.traffic.sample(exchange, weight, Instant::now());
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
}

/// Called when a finding is new, and again at 10, 100, 1,000 and so on, without the advice.
fn log(finding: &Finding) {
    let Finding { rule, example, detail, count, .. } = finding;
    let verb = finding.done().verb;
    let advice = |text| (*count == 1).then_some(text);
    let (harm, fix) = (advice(&*finding.harm), advice(&*finding.fix));
    let client = finding.sender.to_string();
    tracing::warn!(target: FINDINGS_TARGET, rule = &**rule, count, client, harm, fix, "{verb} `{example}`: {detail}");
}
