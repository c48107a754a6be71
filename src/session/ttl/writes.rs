//! After a tracked command is answered: which of its keys need what.

use std::{sync::Arc, time::Duration};

use super::{
    UNANSWERED_RUNS_WITHIN,
    commands::LEAST_GRACE,
    memory::{Deadline, Known, Owner, Status},
    note::TtlNote,
    pending::{Inspection, PendingTtl, Step},
    requests::longest,
};
use crate::{
    command::{Change, Command, Effect, Expiry},
    guard::{TtlPolicy, fingerprint},
    resp::Reply,
    session::{Context, Session, in_flight::Pending},
};

/// For this long, a key that has had an expiry and has not been created anew is taken to have one.
const TRUSTED_MILLIS: i64 = 30_000;

/// A write without a reply may still be waiting in the server, so its key is looked for this often.
const CHECKS_OF_UNANSWERED: u8 = 20;

/// One key that a tracked command changed.
struct Written<'a> {
    command: &'a Command<'a>,
    note: &'a TtlNote,
    db: u32,
    key: &'a [u8],
    id: u64,
    policy: Option<&'a TtlPolicy>,
    is_answered: bool,
    /// In milliseconds since the Unix epoch, like the next.
    sent_at: i64,
    now: i64,
}

impl Written<'_> {
    /// For a command that has set the key's expiry, removed that, or deleted the key.
    fn remember_apps_choice(&self, cx: &Context) {
        let deadline = match self.command.expiry() {
            Expiry::In(millis) => self.deadline_after(millis),
            Expiry::At(at) => Deadline::after(0, (at, at)),
            expiry => {
                let status =
                    if expiry == Expiry::Persist { Status::Permanent } else { Status::Unsure };
                return cx.shared.ttls.keys.insert(self.id, Known { expiry: None, status }, cx.now);
            }
        };
        self.remember(Owner::App, deadline, cx);
        // Counting too few only makes a shape the app's later, which keeps keys.
        if cx.worker.sampler.draws_next() {
            cx.shared.ttls.count_expiry(Owner::App, self.db, self.key, cx.now);
        }
    }

    fn remember(&self, owner: Owner, deadline: Deadline, cx: &Context) {
        let is_sure = self.is_answered && deadline.earliest > self.now;
        let status = if is_sure { Status::Expires(self.now) } else { Status::Unsure };
        cx.shared.ttls.keys.insert(
            self.id,
            Known { expiry: Some((owner, deadline)), status },
            cx.now,
        );
    }

    fn deadline_after(&self, millis: i64) -> Deadline {
        let delay = if self.is_answered { 0 } else { UNANSWERED_RUNS_WITHIN.as_millis() as i64 };
        Deadline::after(millis, (self.sent_at, self.now + delay))
    }
}

impl Session {
    /// With no `reply`, the command is taken to succeed. Returns the reply that the client should
    /// get instead.
    #[inline]
    pub(in crate::session) fn note_ttls(
        &mut self,
        command: &Command,
        pending: &Pending,
        reply: Option<&Reply>,
        cx: &mut Context,
    ) -> Option<Vec<u8>> {
        let (note, current_db, policies) = (pending.ttl()?, self.state.db?, &cx.policy.ttls);
        let has_failed = reply.is_some_and(Reply::is_error);
        if has_failed {
            note.give_back(&cx.shared.ttls, cx.now);
        }
        let (sent_at, now) = (cx.unix_millis(pending.sent_at), cx.unix_millis(cx.now));
        let carried =
            note.may_rename.then(|| self.carried_by_script(command, note, current_db)).flatten();
        command.for_each_change(reply, |key, change| {
            let db =
                if let Change::Received { db: Some(db), .. } = change { db } else { current_db };
            let (id, policy) = (fingerprint(Some(db), key), policies.covering(Some(db), key));
            let is_answered = reply.is_some();
            let written = Written { command, note, db, key, id, policy, is_answered, sent_at, now };
            if matches!(change, Change::Replaced | Change::Settled) {
                self.cancel(id);
            }
            match change {
                Change::Updated => {
                    let existed = reply.is_some_and(|reply| existed(command, reply));
                    self.attach(&written, existed, false, cx)
                }
                Change::Unclear if let (None, Some(carried)) = (policy, &carried) => {
                    self.make_due(&written, Step::Inspect(carried.clone()))
                }
                Change::Replaced if let Some(millis) = note.appended => {
                    written.remember(Owner::Policy, written.deadline_after(millis as i64), cx);
                    cx.shared.ttls.count_expiry(Owner::Policy, db, key, cx.now);
                    cx.worker.counters.ttls_attached += 1;
                }
                Change::Unclear | Change::Replaced => self.attach(&written, false, false, cx),
                Change::Received { source_remains, .. } => {
                    self.note_received(&written, current_db, source_remains, cx)
                }
                Change::Settled if policy.is_some() => written.remember_apps_choice(cx),
                Change::Settled => {}
            }
        });
        if self.has_ttls_due() {
            self.held_from.get_or_insert(self.output.len());
        }
        // To the app the key had no TTL, so its PERSIST removed none.
        let hides_removal = note.claim.is_some() && command.spec.effect == Effect::Persists;
        (hides_removal && !has_failed).then(|| b":0\r\n".into())
    }

    /// Which expiries on a script's keys may be a policy's, that it or an earlier rename has moved.
    fn carried_by_script(&self, command: &Command, note: &TtlNote, db: u32) -> Option<Inspection> {
        let inspection_due =
            |key| match &self.ttls.as_ref()?.due.get(&fingerprint(Some(db), key))?.step {
                Step::Inspect(inspection) => Some(inspection.clone()),
                _ => None,
            };
        let own = || (!note.carried.is_empty()).then(|| Inspection::Among(note.carried.clone()));
        command.keys().find_map(inspection_due).or_else(own)
    }

    /// The key has the value and the expiry of the command's first key.
    fn note_received(
        &mut self,
        written: &Written,
        source_db: u32,
        source_remains: bool,
        cx: &mut Context,
    ) {
        let source = written.command.arg(1).unwrap_or_default();
        let (source_id, memory) = (fingerprint(Some(source_db), source), &cx.shared.ttls);
        let (known, source_policy) =
            (memory.get(source_id, cx.now), cx.policy.ttls.covering(Some(source_db), source));
        let due = self.ttls.as_ref().and_then(|ttls| ttls.due.get(&source_id));
        let mut inspection = match (due.map(|due| &due.step), source_policy) {
            (Some(Step::Inspect(carried)), _) => Some(carried.clone()),
            (_, Some(policy)) if written.policy != Some(policy) => {
                let apps = known.deadline_set_by(Owner::App);
                Some(Inspection::Within { longest: longest(policy), apps })
            }
            _ => None,
        };
        inspection.take_if(|_| memory.is_apps_shape(source_db, source, cx.now));
        if !source_remains {
            self.cancel(source_id);
            memory.keys.insert(source_id, Known { expiry: None, status: Status::Unsure }, cx.now);
        }
        self.cancel(written.id);
        memory.keys.insert(written.id, Known { status: Status::Unknown, ..known }, cx.now);
        match inspection {
            Some(inspection) => self.make_due(written, Step::Inspect(inspection)),
            None => self.attach(
                written,
                false,
                matches!(known.status, Status::Due(_) | Status::Checking(_)),
                cx,
            ),
        }
    }

    /// Sees to it that the key gets its policy's TTL, now or after its grace period.
    #[inline]
    fn attach(&mut self, written: &Written, existed: bool, was_delayed: bool, cx: &mut Context) {
        let Some(policy) = written.policy.filter(|_| written.note.attaches) else { return };
        let needs_grace = written.note.needs_grace || was_delayed;
        let grace = policy.grace.max(if needs_grace { LEAST_GRACE } else { Duration::ZERO });
        let (now, memory) = (written.now, &cx.shared.ttls);
        match memory.get(written.id, cx.now).status {
            Status::Expires(at) if existed && now - at < TRUSTED_MILLIS => {}
            _ if grace.is_zero() || !PendingTtl::may_delay(cx) => {
                self.make_due(written, Step::Attach { delayed_to: None })
            }
            Status::Due(at) if at > now => {}
            // The check may have run before this write, which may have created the key anew.
            Status::Checking(at) if at > now => {
                memory.update(written.id, cx.now, |known| known.status = Status::Due(at))
            }
            _ => {
                self.pending_ttl(written, Step::Attach { delayed_to: None }).start_grace(grace, cx)
            }
        }
    }

    fn make_due(&mut self, written: &Written, step: Step) {
        let pending = self.pending_ttl(written, step);
        self.ttls.get_or_insert_default().due.entry(written.id).or_insert(pending);
    }

    fn cancel(&mut self, id: u64) {
        self.ttls.iter_mut().for_each(|ttls| _ = ttls.due.remove(&id));
    }

    fn pending_ttl(&mut self, written: &Written, step: Step) -> PendingTtl {
        let (client, ttls) = (&self.state.client, self.ttls.get_or_insert_default());
        ttls.client.take_if(|copy| copy.revision != client.revision);
        PendingTtl {
            client: ttls.client.get_or_insert_with(|| Arc::new(client.clone())).clone(),
            db: written.db,
            key: written.key.into(),
            cause: written.command.name(),
            is_first_key: written.command.first_key() == Some(written.key),
            follows_asking: written.note.follows_asking,
            attaches: written.note.attaches,
            is_quiet: written.note.is_quiet,
            checks_left: if written.is_answered { 0 } else { CHECKS_OF_UNANSWERED },
            step,
        }
    }
}

/// Whether the reply proves that the write did not create its key.
#[inline]
fn existed(command: &Command, reply: &Reply) -> bool {
    let differs =
        |increment: Option<i64>| increment.zip(reply.integer()).is_some_and(|(a, b)| a != b);
    let float = |text: &[u8]| str::from_utf8(text).ok()?.trim_ascii_end().parse::<f64>().ok();
    let float_differs = |at| {
        let sum = reply.bulk().or_else(|| reply.bytes().strip_prefix(b","));
        sum.and_then(float)
            .zip(command.arg(at).and_then(float))
            .is_some_and(|(a, b)| (a - b).abs() > 1e-6 * a.abs())
    };
    match command.name() {
        "HSET" | "ZADD" | "GEOADD" => reply.integer() == Some(0),
        "INCR" => differs(Some(1)),
        "DECR" => differs(Some(-1)),
        "INCRBY" => differs(command.integer(2)),
        "DECRBY" => differs(command.integer(2).and_then(i64::checked_neg)),
        "HINCRBY" => differs(command.integer(3)),
        "LPUSH" | "RPUSH" => differs(Some(command.arg_count() as i64 - 2)),
        "INCRBYFLOAT" | "ZINCRBY" => float_differs(2),
        "HINCRBYFLOAT" => float_differs(3),
        name => matches!(
            name,
            "HDEL"
                | "SREM"
                | "ZREM"
                | "LREM"
                | "LTRIM"
                | "LSET"
                | "LPOP"
                | "RPOP"
                | "SPOP"
                | "XDEL"
                | "XTRIM"
        ),
    }
}
