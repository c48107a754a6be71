use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};

use crate::{
    command::{Access, Role, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "slow-command",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A command that held the server for a long time",
    harm: "Redis runs one command at a time, so every other client waited as long.",
    fix: "Split the work into smaller commands, and delete large keys with UNLINK.",
    details: "\
A late reply may only have waited behind another command, or for the network. So the rule reads SLOWLOG, with the \
client's own rights, and reports only a command that the server itself measured as slow. Where SLOWLOG is refused or \
switched off, it reports nothing. Blocking commands are not judged, and neither are those that do a small, fixed amount \
of work, such as GET and SET.",
    example_config: "",
    bad: r#"EVAL "local sum = 0 for i = 1, ARGV[1] do sum = sum + i % 7 end return sum" 0 30000000"#,
    good: r#"EVAL "local sum = 0 for i = 1, ARGV[1] do sum = sum + i % 7 end return sum" 0 1000"#,
    settings: &[MAX_TIME],
    build: |settings| {
        Box::new(SlowCommand(Arc::new(Inquiry {
            max_time: settings.time(&MAX_TIME),
            round: Mutex::default(),
            reported: RecentMap::new(1024, Duration::from_secs(24 * 3600)),
            refused_users: RecentMap::new(1024, Duration::from_secs(600)),
        })))
    },
};

const MAX_TIME: Setting = Setting {
    name: "max_time",
    default: Value::Time(Duration::from_millis(100)),
    about: "The longest that a command may hold the server",
};

/// How long late replies are gathered for one reading of SLOWLOG.
const ROUND: Duration = Duration::from_millis(500);
/// The culprit is answered before those that waited for it, so it is among the first.
const MAX_SUSPECTS: usize = 256;

struct SlowCommand(Arc<Inquiry>);

struct Inquiry {
    max_time: Duration,
    /// When the present round ends, and its suspects.
    round: Mutex<Option<(Instant, Arc<Suspects>)>>,
    /// The entries of SLOWLOG that have made a finding.
    reported: RecentMap<()>,
    /// Asking again would only fill the server's ACL LOG.
    refused_users: RecentMap<()>,
}

/// The commands with a late reply, by [`signature`].
type Suspects = Mutex<HashMap<u64, Suspicion>>;

impl Check for SlowCommand {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let can_be_slow = match spec.role {
            Role::Short => spec.name == "DEL",
            Role::Blocking => false,
            _ => spec.access != Access::Other && spec.name != "KEYS",
        };
        Trigger::Slow(self.0.max_time).only_if(can_be_slow)
    }

    fn reply(&self, case: &mut Case, answer: &Answer) {
        let (Evidence { command, client, now, .. }, inquiry) = (**case, &self.0);
        if answer.latency < inquiry.max_time || command.may_block() || case.is_excepted(None) {
            return;
        }
        let user = fingerprint_of(&client.user);
        let mut round = inquiry.round.lock();
        if round.as_ref().is_none_or(|&(end, _)| now >= end) {
            if inquiry.refused_users.get(user, now).is_some() {
                return;
            }
            let (end, suspects) = round.insert((now + ROUND, Arc::default())).clone();
            let inquiry = inquiry.clone();
            case.probe(
                None,
                ROUND,
                &[b"SLOWLOG", b"GET", b"32"],
                move |log, suspicion| match log? {
                    OwnedFrame::Array(log) => inquiry.blame(log, &suspects, end, suspicion),
                    OwnedFrame::Error(error) if !error.starts_with("BUSY") => {
                        inquiry.refused_users.insert(user, (), end);
                        None
                    }
                    _ => None,
                },
            );
        }
        let Some((_, suspects)) = &*round else { return };
        let mut suspects = suspects.lock();
        if suspects.len() < MAX_SUSPECTS {
            let name = client.name.as_deref().unwrap_or_default().as_bytes();
            let suspect = suspects.entry(signature(name, command.args()));
            suspect.or_insert_with(|| case.suspicion(command.first_key()));
        }
    }
}

impl Inquiry {
    /// Puts the slowest suspect that the log confirms in `suspicion`. Nothing but a duration is
    /// taken from the log, which holds values.
    fn blame(
        &self,
        log: &[OwnedFrame],
        suspects: &Suspects,
        now: Instant,
        suspicion: &mut Suspicion,
    ) -> Option<String> {
        let mut suspects = suspects.lock();
        let confirmed = log.iter().filter_map(Entry::parse).filter(|entry| {
            entry.time >= self.max_time
                && suspects.contains_key(&entry.signature)
                && self.reported.insert_new(entry.id, (), now)
        });
        let slowest = confirmed.max_by_key(|entry| entry.time)?;
        *suspicion = suspects.remove(&slowest.signature)?;
        Some(format!("{} held the server for {} ms", suspicion.command, slowest.time.as_millis()))
    }
}

struct Entry {
    id: u64,
    time: Duration,
    signature: u64,
}

impl Entry {
    fn parse(entry: &OwnedFrame) -> Option<Self> {
        use OwnedFrame::{Array, Integer};
        let Array(fields) = entry else { return None };
        let [Integer(id), Integer(when), Integer(micros), Array(args), _address, name, ..] =
            &fields[..]
        else {
            return None;
        };
        Some(Self {
            id: fingerprint_of((id, when)),
            time: Duration::from_micros(u64::try_from(*micros).ok()?),
            signature: signature(name.as_bytes()?, args.iter().filter_map(OwnedFrame::as_bytes)),
        })
    }
}

/// Covers as much of a command as both SLOWLOG and the proxy keep.
fn signature<'a>(client_name: &[u8], args: impl Iterator<Item = &'a [u8]>) -> u64 {
    args.take(16).fold(fingerprint_of(client_name), |signature, arg| {
        fingerprint_of((signature, &arg[..arg.len().min(64)]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Trial;

    fn late(lines: &[&str]) -> Trial {
        let mut trial = Trial::of(&RULE, Action::Warn);
        trial.latency = Duration::from_millis(400);
        lines.iter().for_each(|line| drop(trial.exchange(line, ":1¶")));
        trial
    }

    fn log(entries: &[(i64, &str)]) -> OwnedFrame {
        use OwnedFrame::{Array, BulkString, Integer};
        let text = |text: &str| BulkString(text.into());
        let entry = |&(millis, line): &(i64, &str)| {
            let args = Array(line.split(' ').map(text).collect());
            let numbers = [millis, 1_800_000_000, millis * 1000].map(Integer);
            Array([&numbers[..], &[args, text("127.0.0.1:50000"), text("")]].concat())
        };
        Array(entries.iter().map(entry).collect())
    }

    #[test]
    fn the_log_picks_the_culprit_once() {
        let mut trial = late(&["LRANGE a 0 9", "SORT big BY secret", "DEL b"]);
        assert_eq!(trial.found.probes.len(), 1);
        let log = log(&[(900, "SUNION x y"), (350, "SORT big BY secret"), (20, "DEL b")]);
        trial.answer_probes_with(&log);
        trial.now += ROUND;
        trial.exchange("SORT big BY secret", ":1¶");
        trial.answer_probes_with(&log);
        assert_eq!(trial.found.findings, ["slow-command warn: SORT held the server for 350 ms"]);
    }

    #[test]
    fn waiting_behind_a_stranger_is_no_finding() {
        let mut trial = late(&["SORT small"]);
        trial.answer_probes_with(&log(&[(350, "SORT big")]));
        assert_eq!(trial.found.findings.len(), 0);
    }

    #[test]
    fn commands_that_wait_or_cannot_be_slow_cause_no_question() {
        let lines =
            ["GET k", "SET k v", "PING", "BLPOP k 0", "XREAD BLOCK 0 STREAMS k $", "WAIT 1 0"];
        assert_eq!(late(&lines).found.probes.len(), 0);
    }

    #[test]
    fn a_refused_user_is_not_asked_for_again() {
        let mut trial = late(&["SORT big"]);
        trial.answer_probes_with(&OwnedFrame::Error("NOPERM".into()));
        trial.now += ROUND;
        trial.exchange("SORT big", ":1¶");
        assert_eq!((trial.found.probes.len(), trial.found.findings.len()), (0, 0));
        trial.client.user = Some("admin".into());
        trial.exchange("SORT big", ":1¶");
        assert_eq!(trial.found.probes.len(), 1);
    }
}
