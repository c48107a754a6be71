//! Passes what one worker sees to the findings, the log, the audit log and the statistics.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use super::{
    Finding, Findings, Health, Traffic,
    audit::{Audit, Producer},
};
use crate::{
    config::AuditConfig,
    guard::{Client, Probe, RecentMap, Sighting, Witness, fingerprint},
    session::{Exchange, Observer, Tally},
};

/// The `tracing` target under which findings are logged.
pub const FINDINGS_TARGET: &str = "findings";

/// Everything that the workers report to.
#[derive(Clone)]
pub struct Observatory {
    pub findings: Arc<Findings>,
    pub traffic: Arc<Traffic>,
    pub health: Arc<Health>,
    pub audit: Option<Arc<Audit>>,
    /// The names under which Redis has accepted a login.
    users: Arc<RecentMap<()>>,
}

pub struct Recorder {
    observatory: Observatory,
    audit: Option<Producer>,
    /// Waiting for the worker to run them.
    pub probes: Vec<Probe>,
}

impl Observatory {
    pub fn open(audit: Option<&AuditConfig>) -> io::Result<Self> {
        let (findings, traffic, health) = Default::default();
        let users = Arc::new(RecentMap::new(4096, Duration::from_hours(24 * 30)));
        Ok(Self { findings, traffic, health, users, audit: audit.map(Audit::open).transpose()? })
    }

    pub fn recorder(&self) -> Recorder {
        let audit = self.audit.as_ref().map(|audit| audit.producer());
        Recorder { observatory: self.clone(), audit, probes: Vec::new() }
    }

    /// How many audit records could not be written.
    pub fn audit_lost(&self) -> u64 {
        self.audit.as_ref().map_or(0, |audit| audit.lost())
    }

    /// Brings the audit log's counts of findings up to date.
    pub fn audit_findings(&self) {
        if let Some(audit) = &self.audit {
            audit.findings(&self.findings.snapshot());
        }
    }
}

impl Recorder {
    /// One tick's worth. Rules ask seldom, so only a flood of distinct shapes reaches this.
    const MAX_PROBES: usize = 256;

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
    pub fn publish(&mut self, tally: &mut Tally) {
        self.observatory.traffic.publish(tally, SystemTime::now());
        self.with_audit(Producer::flush);
    }

    #[inline]
    fn with_audit(&mut self, record: impl FnOnce(&mut Producer)) {
        if let Some(audit) = &mut self.audit {
            record(audit);
        }
    }
}

impl Witness for Recorder {
    fn sighting(&mut self, sighting: &Sighting) {
        let mut due = None;
        self.observatory.findings.record(sighting, SystemTime::now(), |finding| {
            due = (finding.count == 10u64.pow(finding.count.ilog10())).then(|| finding.clone());
        });
        due.iter().for_each(log);
    }

    fn probe(&mut self, probe: Probe) {
        if self.probes.len() < Self::MAX_PROBES {
            self.probes.push(probe);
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
        self.observatory.traffic.sample(exchange, weight);
    }

    /// A name that Redis has never accepted may be a password in the wrong place.
    fn login(&mut self, client: &Client, user: &[u8], accepted: bool) {
        let (users, id, now) = (&self.observatory.users, fingerprint(None, user), Instant::now());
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
