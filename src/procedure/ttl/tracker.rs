//! Follows one client's writes, and works out from their replies which keys need what.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    longest,
    memory::{Known, Owner, Status},
    note::TtlNote,
    pending::{Inspection, LEAST_GRACE, PendingTtl, Stage},
    written::{UNANSWERED_RUNS_WITHIN, Written, existed},
};
use crate::{
    command::{self, Command, Condition, Effect, ExpireCondition},
    guard::{Client, fingerprint},
    procedure::{Context, Scheduled},
    resp::Reply,
};

/// For this long, a key that has had an expiry and has not been created anew is taken to have one.
const TRUSTED_MILLIS: i64 = 30_000;

/// Exists while commands that concern a TTL are under way. Keys are known by their fingerprints.
#[derive(Default)]
pub struct TtlTracker {
    /// Commands tracked since the client was last idle outside a transaction.
    pub tracked: usize,
    /// One of them may give a key a policy's TTL, which only its reply will show.
    pub may_attach_unseen: bool,
    /// One of them may carry a policy's TTL to any key, so every write is tracked.
    pub tracks_all: bool,
    /// What the open transaction may do to the expiry of each key.
    changed: HashMap<u64, Change>,
    /// What is to be sent once nothing is in flight.
    due: HashMap<u64, PendingTtl>,
    /// A copy of the client, for findings that come later.
    client: Option<Arc<Client>>,
}

#[derive(Clone)]
pub enum Change {
    Any,
    /// The key gets the expiry that this key has now.
    RenamedFrom(Box<[u8]>),
}

impl TtlTracker {
    /// Call for a command that is about to be sent.
    pub fn track(&mut self, command: &Command, note: &TtlNote, client: &Client, db: Option<u32>) {
        let carries =
            matches!(command.spec.effect, Effect::Renames | Effect::Copies | Effect::Moves)
                || !note.carried.is_empty();
        self.tracked += 1;
        self.may_attach_unseen |= note.appended.is_some();
        self.tracks_all |= carries;
        let leaves_expiry = || {
            let skips = Some(ExpireCondition::SkipsPermanentKey);
            command.set_options().is_some_and(|set| set.condition == Condition::IfAbsent)
                || note.claim.is_some_and(|claim| claim.condition == skips)
        };
        if !client.in_transaction || leaves_expiry() {
            return;
        }
        command.for_each_change(None, |key, change| match change {
            command::Change::Updated => {}
            command::Change::Received { source_remains: false, .. } => {
                let source = command.arg(1).unwrap_or_default();
                let change = match self.changed.insert(fingerprint(db, source), Change::Any) {
                    // RENAMENX and MOVE may leave their destination as it is.
                    _ if command.name() != "RENAME" => Change::Any,
                    earlier => earlier.unwrap_or_else(|| Change::RenamedFrom(source.into())),
                };
                self.changed.insert(fingerprint(db, key), change);
            }
            _ => _ = self.changed.insert(fingerprint(db, key), Change::Any),
        });
    }

    pub fn change_of(&self, db: Option<u32>, key: &[u8]) -> Option<Change> {
        self.changed.get(&fingerprint(db, key)).cloned()
    }

    #[inline]
    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Takes what is due, to be sent now on the connection of `client`.
    pub fn take_due(&mut self, client: &Client, now: Instant) -> Vec<Scheduled> {
        let client = self.copy_of(client);
        let due = self.drain_due().map(|ttl| PendingTtl { client: client.clone(), ..ttl });
        due.map(|ttl| ttl.due_at(now)).collect()
    }

    /// Leaves what is due to another connection. The writes that it follows may not have run yet.
    pub fn hand_over(&mut self, cx: &mut Context) {
        let due = cx.now + UNANSWERED_RUNS_WITHIN;
        cx.worker.scheduled.extend(self.drain_due().map(|ttl| ttl.due_at(due)));
    }

    /// Takes in how a command that was sent in `current_db` ended. With no `reply`, it is taken to
    /// have succeeded.
    #[inline]
    pub fn handle_reply(
        &mut self,
        (command, note, sent_at): (&Command, &TtlNote, Instant),
        reply: Option<&Reply>,
        (client, current_db): (&Client, u32),
        cx: &mut Context,
    ) {
        use command::Change::{Received, Replaced, Settled, Unclear, Updated};
        if reply.is_some_and(Reply::is_error) {
            note.give_back(&cx.shared.ttls, cx.now);
        }
        let (sent_at, now) = (cx.unix_millis(sent_at), cx.unix_millis(cx.now));
        let (policies, is_answered) = (&cx.policy.ttls, reply.is_some());
        let carried =
            note.may_rename.then(|| self.carried_by_script(command, note, current_db)).flatten();
        command.for_each_change(reply, |key, change| {
            let db = if let Received { db: Some(db), .. } = change { db } else { current_db };
            let (id, policy) = (fingerprint(Some(db), key), policies.covering(Some(db), key));
            let written =
                Written { command, note, client, db, key, id, policy, is_answered, sent_at, now };
            if matches!(change, Replaced | Settled) {
                self.due.remove(&id);
            }
            match change {
                Updated => {
                    let existed = reply.is_some_and(|reply| existed(command, reply));
                    self.attach(&written, existed, false, cx)
                }
                Unclear if let (None, Some(carried)) = (policy, &carried) => {
                    self.make_due(&written, Stage::Inspect(carried.clone()))
                }
                Replaced if let Some(millis) = note.appended => {
                    written.remember_appended(millis, cx)
                }
                Unclear | Replaced => self.attach(&written, false, false, cx),
                Received { source_remains, .. } => {
                    self.note_received(&written, current_db, source_remains, cx)
                }
                Settled if policy.is_some() => written.remember_apps_choice(cx),
                Settled => {}
            }
        });
    }

    /// Which expiries on a script's keys may be a policy's, that it or an earlier rename has moved.
    fn carried_by_script(&self, command: &Command, note: &TtlNote, db: u32) -> Option<Inspection> {
        let own = || (!note.carried.is_empty()).then(|| Inspection::Among(note.carried.clone()));
        command.keys().find_map(|key| self.inspection_due(fingerprint(Some(db), key))).or_else(own)
    }

    fn inspection_due(&self, id: u64) -> Option<Inspection> {
        match &self.due.get(&id)?.stage {
            Stage::Inspect(inspection) => Some(inspection.clone()),
            _ => None,
        }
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
        let known = memory.get(source_id, cx.now);
        let left_policy = cx.policy.ttls.covering(Some(source_db), source);
        let left_policy = left_policy.filter(|&policy| written.policy != Some(policy));
        let apps = known.deadline_set_by(Owner::App);
        let inspection = (self.inspection_due(source_id))
            .or(left_policy.map(|policy| Inspection::Within { longest: longest(policy), apps }))
            .filter(|_| !memory.is_apps_shape(source_db, source, cx.now));
        if !source_remains {
            self.due.remove(&source_id);
            memory.keys.insert(source_id, Known { expiry: None, status: Status::Unsure }, cx.now);
        }
        self.due.remove(&written.id);
        memory.keys.insert(written.id, Known { status: Status::Unknown, ..known }, cx.now);
        let was_delayed = matches!(known.status, Status::Due(_) | Status::Checking(_));
        match inspection {
            Some(inspection) => self.make_due(written, Stage::Inspect(inspection)),
            None => self.attach(written, false, was_delayed, cx),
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
            _ if grace.is_zero() || !cx.worker.has_room_to_sleep(true) => {
                self.make_due(written, Stage::ATTACH_NOW)
            }
            Status::Due(at) if at > now => {}
            // The check may have run before this write, which may have created the key anew.
            Status::Checking(at) if at > now => {
                memory.update(written.id, cx.now, |known| known.status = Status::Due(at))
            }
            _ => {
                let mut pending = self.pending(written, Stage::ATTACH_NOW);
                let due = pending.start_grace(grace, cx);
                cx.worker.scheduled.push(pending.due_at(due));
            }
        }
    }

    fn make_due(&mut self, written: &Written, stage: Stage) {
        let pending = self.pending(written, stage);
        self.due.entry(written.id).or_insert(pending);
    }

    fn pending(&mut self, written: &Written, stage: Stage) -> PendingTtl {
        let Written { client, command, note, key, .. } = *written;
        PendingTtl {
            client: self.copy_of(client),
            db: written.db,
            key: key.into(),
            cause: command.name(),
            is_first_key: command.first_key() == Some(key),
            follows_asking: note.follows_asking,
            attaches: note.attaches,
            is_quiet: note.is_quiet,
            retries: 0,
            stage,
        }
    }

    /// In an order that does not depend on the map's.
    fn drain_due(&mut self) -> impl Iterator<Item = PendingTtl> + use<> {
        let mut due: Vec<_> = std::mem::take(&mut self.due).into_values().collect();
        due.sort_unstable_by(|a, b| (a.db, &a.key).cmp(&(b.db, &b.key)));
        due.into_iter()
    }

    fn copy_of(&mut self, client: &Client) -> Arc<Client> {
        self.client.take_if(|copy| copy.revision != client.revision);
        self.client.get_or_insert_with(|| Arc::new(client.clone())).clone()
    }
}
