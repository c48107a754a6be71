//! Judges recorded commands under another policy, and counts what it would do differently.
//!
//! A record has a command's name, keys, expiry and sender. That is enough to rebuild the command
//! for some rules. The others need values, options, scripts or replies, so for them only the
//! findings in the log can be judged again.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use super::{
    Draft,
    counts::{self, Names},
    input::{AuditRecord, client_of},
};
use crate::{
    audit::unix_millis,
    command::{Change, Command, CommandBuf, Effect, Keys, Role, Spec},
    guard::{
        Action, ActiveRule, Client, DeferredCheck, FindingSink, Occurrence, Policy, RuleInput,
        TimedReply, Verdict, rules, shape,
    },
    observe::wording::ActionWords,
    resp::Reply,
};

/// The built-in rules for which a record is enough. It is enough for a team's own rules too.
const JUDGED_FROM_RECORDS: [&str; 6] =
    ["keys", "flush", "server-admin", "monitor", "missing-ttl", "blocking-del"];
const SHAPES_PER_CHANGE: usize = 3;
/// Stands for an argument that the log does not hold.
const UNKNOWN: &[u8] = b"?";

pub struct DraftJudge {
    /// Each with its endpoint's name. The first also judges endpoints that have none of their own.
    policies: Vec<(Option<String>, Policy)>,
    /// The latest record's time, and the instant that stands for it.
    clock: Option<(SystemTime, Instant)>,
    changed: u64,
    blocked: u64,
    changes: Names,
}

struct Judgement<'a> {
    verdict: Verdict,
    /// The key that the rule acted on, if that is known.
    key: Option<&'a [u8]>,
}

impl DraftJudge {
    pub fn new(policies: Vec<(Option<String>, Policy)>) -> Self {
        Self { policies, clock: None, changed: 0, blocked: 0, changes: counts::large() }
    }

    pub fn judge(&mut self, record: &AuditRecord, spec: &Spec) {
        let now = self.advance(record.time());
        let own =
            self.policies.iter().find(|(name, _)| name.as_deref() == record.endpoint.as_deref());
        let Some((_, policy)) = own.or(self.policies.first()) else { return };
        policy.clock.set(now, unix_millis(record.time()));
        let client = identified_client(record, policy);
        let mut command = CommandBuf::new(&words_of(record, spec));
        let input = RuleInput {
            command: command.command(),
            client: &client,
            now,
            script: None,
            db_size: None,
        };

        let before = record.verdict.zip(record.rule.as_deref()).map(|(action, rule)| Verdict {
            rule: rule.into(),
            action,
            enforced: record.enforced != Some(false),
        });
        let replayed = replay(policy, &input, record);
        let again = judge_recorded_again(policy, &input, record);
        let again = again.map(|verdict| Judgement { verdict, key: None });
        let after = replayed.into_iter().chain(again).reduce(stricter);
        let key = after.as_ref().and_then(|after| after.key);
        let blocks = after.as_ref().is_some_and(|after| after.verdict.action == Action::Block);
        let (before, after) = (label(before.as_ref()), label(after.as_ref().map(|it| &it.verdict)));
        if before != after {
            let (subject, sender) = (subject(record, key), record.sender().grouped());
            let change = format!("{before} → {after}: {subject} by {sender}");
            counts::add(&mut self.changes, &change, 1);
            self.changed += 1;
            self.blocked += u64::from(blocks);
        }
    }

    /// `None` if there was no record to judge.
    pub fn finish(self) -> Option<Draft> {
        let rules = self.clock.and(self.policies.first())?.1.rules().iter();
        let not_judged = rules.filter(|rule| {
            rule.action != Action::Off && !is_judged(&rule.info.id) && !is_delete_limit(rule)
        });
        Some(Draft {
            changed: self.changed,
            blocked: self.blocked,
            changes: counts::of_names(&self.changes),
            not_judged: not_judged.map(|rule| rule.info.id.to_string()).collect(),
        })
    }

    fn advance(&mut self, time: SystemTime) -> Instant {
        let (latest, now) = self.clock.get_or_insert_with(|| (time, Instant::now()));
        match time.duration_since(*latest) {
            Ok(passed) => (*latest, *now) = (time, *now + passed.min(Duration::from_hours(24))),
            // Workers' records overlap a little. A longer step back is another proxy's log, whose
            // rates are counted separately.
            Err(back) if back.duration() > Duration::from_secs(5) => {
                (*latest, *now) = (time, *now + Duration::from_hours(24))
            }
            Err(_) => {}
        }
        *now
    }
}

fn is_judged(rule: &str) -> bool {
    JUDGED_FROM_RECORDS.contains(&rule) || rules::find(rule).is_none()
}

/// When `mass-delete` blocks, it only counts keys. When it warns, it also needs the database's
/// size.
fn is_delete_limit(rule: &ActiveRule) -> bool {
    *rule.info.id == *"mass-delete" && rule.action == Action::Block
}

fn is_delete(command: &Command) -> bool {
    matches!(command.spec.effect, Effect::Deletes(_))
}

/// Whether the rebuilt command shows this rule all that the real one did.
fn can_replay(policy: &Policy, rule: &str, command: &Command, record: &AuditRecord) -> bool {
    let is_recorded = [record.rule.as_deref(), record.excepted_rule()].contains(&Some(rule));
    match rule {
        // Only the server could describe a module's command.
        _ if command.spec.is_outside_table() => rules::find(rule).is_none(),
        // What happened may have depended on the script's text, which is not recorded.
        _ if is_recorded && matches!(command.spec.role, Role::Script(_)) => false,
        // The pattern of KEYS and the COUNT of SCAN are not recorded either.
        "keys" => !is_recorded && command.spec.lists_keys(),
        "mass-delete" => is_delete(command) && policy.rules().iter().any(is_delete_limit),
        "missing-ttl" => record.ttl_ms.is_none(),
        _ => is_judged(rule),
    }
}

/// The strictest verdict among the rules that can judge the rebuilt command.
fn replay<'a>(
    policy: &Policy,
    input: &RuleInput<'a>,
    record: &AuditRecord,
) -> Option<Judgement<'a>> {
    struct Judgements<'a>(Command<'a>, Vec<Judgement<'a>>);

    impl FindingSink for Judgements<'_> {
        fn occurrence(&mut self, &Occurrence { rule, action, enforced, key, .. }: &Occurrence) {
            let verdict = Verdict { rule: rule.id.clone(), action, enforced };
            self.1.push(Judgement { verdict, key: self.0.keys().find(|&own| Some(own) == key) });
        }

        fn defer(&mut self, _: DeferredCheck) {}
    }

    let mut found = Judgements(input.command, Vec::new());
    let plan = policy.judge_request(input, &mut found);
    // Keys that did not exist do not count toward a limit on deletes.
    let deleted = record.deleted.or(record.noop.then_some(0));
    if let Some(deleted) = deleted.filter(|_| plan.refusal.is_none() && is_delete(&input.command)) {
        let count = format!(":{deleted}\r\n");
        let reply = TimedReply { reply: Reply::new(count.as_bytes()), latency: Duration::ZERO };
        policy.judge_reply(input, &reply, &mut Judgements(input.command, Vec::new()));
    }
    // A TTL that is attached after the reply has a verdict now, but no finding until then.
    let planned = plan.verdict.map(|verdict| {
        let attaches_ttl = *verdict.rule == *rules::MISSING_TTL.id;
        Judgement { key: attaches_ttl.then(|| key_under_ttl(policy, input)).flatten(), verdict }
    });
    (found.1.into_iter().chain(planned))
        .filter(|judged| can_replay(policy, &judged.verdict.rule, &input.command, record))
        .reduce(stricter)
}

/// The first key that the command writes and a `[[ttl]]` policy covers.
fn key_under_ttl<'a>(policy: &Policy, input: &RuleInput<'a>) -> Option<&'a [u8]> {
    let mut found = None;
    input.command.for_each_change(None, |key, change| {
        if change != Change::Settled && policy.ttls.covering(input.client.db, key).is_some() {
            found.get_or_insert(key);
        }
    });
    found
}

/// The log shows that a rule fired, or was excepted. This is what the draft would do about it.
fn judge_recorded_again(
    policy: &Policy,
    input: &RuleInput,
    record: &AuditRecord,
) -> Option<Verdict> {
    let id = record.rule.as_deref().or(record.excepted_rule())?;
    let rule: &ActiveRule = policy.rules().iter().find(|rule| *rule.info.id == *id)?;
    // An exception that was used may match on a script or a pattern, which the log lacks.
    let used = record.exception.as_ref().filter(|used| used.rule == id);
    let time = || unix_millis(record.time());
    let is_excepted = rule.exceptions.iter().any(|exception| {
        let is_the_used_one = used.is_some_and(|used| exception.reason.starts_with(&used.reason));
        (is_the_used_one && !exception.has_ended(time)) || exception.applies(input, None, time)
    });
    if can_replay(policy, id, &input.command, record) || rule.action == Action::Off || is_excepted {
        return None;
    }
    let has_default_action =
        rules::find(id).is_some_and(|built_in| built_in.default == rule.action);
    let action = record.verdict.filter(|&recorded| has_default_action && recorded <= rule.action);
    let enforced = policy.is_enforced(rule, input.client);
    Some(Verdict { rule: rule.info.id.clone(), action: action.unwrap_or(rule.action), enforced })
}

fn stricter<'a>(first: Judgement<'a>, second: Judgement<'a>) -> Judgement<'a> {
    if second.verdict.action > first.verdict.action { second } else { first }
}

/// The command's name and the shape of `key`. Without a key, any of the command's keys may be the
/// cause, so it has each of their shapes.
fn subject(record: &AuditRecord, key: Option<&[u8]>) -> String {
    let keys = record.keys_or_shapes().iter().map(|key| &**key);
    let mut shapes = Vec::new();
    for key in keys.filter(|&other| key.is_none_or(|key| key == other)) {
        let shape = match record.shapes.is_empty() {
            true => shape(key),
            false => String::from_utf8_lossy(key).into(),
        };
        if shapes.contains(&shape) {
            continue;
        } else if shapes.len() == SHAPES_PER_CHANGE {
            shapes.push("...".into());
            break;
        }
        shapes.push(shape);
    }
    shapes.insert(0, record.command().into());
    shapes.join(" ")
}

/// `allowed`, or as a finding is headed: `blocked[flush]`.
fn label(verdict: Option<&Verdict>) -> String {
    verdict.map_or("allowed".into(), |Verdict { rule, action, enforced }| {
        format!("{}[{rule}]", ActionWords::of(*action, *enforced).tag)
    })
}

fn identified_client(record: &AuditRecord, policy: &Policy) -> Client {
    let (id, db) = (record.conn.unwrap_or(0), record.db);
    let mut client = Client { id, db, ..client_of(record.sender()) };
    let service = client.service.take();
    policy.identify(&mut client);
    // A name that the draft does not define came from `--service`.
    let is_defined =
        |name: &Arc<str>| policy.services().iter().any(|service| *service.name == **name);
    client.service = client.service.or(service.filter(|name| !is_defined(name)));
    client
}

/// A command with the record's keys in their places.
fn words_of<'a>(record: &'a AuditRecord, spec: &Spec) -> Vec<std::borrow::Cow<'a, [u8]>> {
    let mut words: Vec<_> =
        record.command().split(' ').map(|word| word.as_bytes().into()).collect();
    let keys = record.keys_or_shapes();
    let number = |number: usize| number.to_string().into_bytes().into();
    let (first, step) = match spec.keys {
        Keys::Pattern => (2, 1),
        Keys::None if spec.name == "CONFIG SET" && record.args.is_empty() => (4, 1),
        Keys::None => (0, 1),
        Keys::Range { first, step, .. } => (first.into(), step),
        Keys::Counted { count, step } => {
            words.resize(count.into(), UNKNOWN.into());
            words.push(number(keys.len()));
            (0, step)
        }
        Keys::Streams => {
            words.push(b"STREAMS".into());
            (0, 1)
        }
        Keys::StoreCounted | Keys::StoreOption { .. } => (1, 1),
        Keys::Migrate => {
            words.extend([UNKNOWN, UNKNOWN, b"", UNKNOWN, UNKNOWN, b"KEYS"].map(Into::into));
            (0, 1)
        }
    };
    words.resize(words.len().max(first), UNKNOWN.into());
    for (index, key) in keys.iter().enumerate() {
        match (spec.keys, index) {
            (Keys::StoreCounted, 1) => words.push(number(keys.len() - 1)),
            (Keys::StoreOption { options }, 1) => {
                words.resize(options.into(), UNKNOWN.into());
                words.push(b"STORE".into());
            }
            _ => {}
        }
        words.push((&**key).into());
        words.resize(words.len() + usize::from(step) - 1, UNKNOWN.into());
    }
    let trailing = match spec.keys {
        Keys::Streams => keys.len(),
        Keys::Range { last: ..=-2 | 1, .. } => 1,
        _ => 0,
    };
    words.resize(words.len() + trailing, UNKNOWN.into());
    words.extend(record.args.iter().map(|word| (&**word).into()));
    words.extend(record.keepttl.then(|| b"KEEPTTL".into()));
    words
}

#[cfg(test)]
mod tests {
    use super::{super::input::RecordedBytes, *};

    #[test]
    fn a_rebuilt_command_has_the_recorded_keys() {
        for line in [
            "GET a",
            "MSET a 1 b 2",
            "BLPOP a b 0",
            "RENAME a b",
            "EVAL script 2 a b 1",
            "ZUNIONSTORE a 2 b c",
            "SORT a LIMIT 0 1 STORE b",
            "XREADGROUP GROUP g c STREAMS a b 0 0",
            "MIGRATE host 1 a 0 1",
            "OBJECT FREQ a",
            "BITOP AND a b c",
        ] {
            let mut original = CommandBuf::from_line(line);
            let original = original.command();
            let keys = original.keys().map(|key| RecordedBytes(key.into())).collect();
            let record = AuditRecord {
                keys,
                ..AuditRecord::of_command(SystemTime::UNIX_EPOCH, original.name().into())
            };
            let mut rebuilt = CommandBuf::new(&words_of(&record, original.spec));
            assert!(rebuilt.command().keys().eq(original.keys()), "{line}");
        }
    }
}
