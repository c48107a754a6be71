//! The request's side: which commands to track, and how the app's own expiry commands stay true.

use bytes::BytesMut;

use super::Expiries;
use crate::{
    command::{Change, Command, Condition, Effect, ExpireCondition, Role},
    guard::{Replies, Rewrite, Script, fingerprint},
    resp::encode_request,
    session::{Context, Session},
};

/// A batch of tracked commands ends at this size, which bounds the replies held back for it.
const MAX_BATCH: usize = 4096;

/// What the reply's side needs to know about a tracked command.
#[derive(Debug, Clone, Copy)]
pub struct Tracking {
    /// Keys that it writes are to get their policy's TTL.
    pub(super) attaches: bool,
    /// It was sent with the policy's TTL appended.
    pub(super) appended: bool,
    pub(super) asking: bool,
    /// Its condition would see the proxy's TTL on this key, so it is sent as it acts on a key with none.
    pub overrides: Option<(u64, ExpireCondition)>,
}

impl Tracking {
    pub fn encode_override(self, command: &Command, out: &mut BytesMut) {
        let args = command.args().enumerate();
        if let Some((_, ExpireCondition::AppliesToPermanentKey)) = self.overrides {
            let is_condition = |at| at > 1 && command.is_any_option(at, &["NX", "LT", "ENX"]);
            encode_request(out, args.filter(|&(at, _)| !is_condition(at)).map(|(_, arg)| arg));
        } else {
            // No key's expiry is earlier than this, so it changes nothing and answers 0.
            encode_request(out, args.take(2).map(|(_, arg)| arg).chain([&b"0"[..], b"GT"]));
        }
    }

    /// The command did not run, so the TTL that it was to replace is still the proxy's.
    pub fn give_back(self, cx: &Context) {
        if let Some((id, ExpireCondition::AppliesToPermanentKey)) = self.overrides {
            cx.shared.attachments.insert(id, (), cx.now);
        }
    }
}

impl Session {
    /// Whether the TTLs that may be owed must be attached before this command goes out.
    pub(in crate::session) fn expiries_come_first(&self, command: &Command) -> bool {
        let Some(expiries) = self.expiries.as_ref().filter(|expiries| !expiries.is_unused()) else {
            return false;
        };
        let role = command.spec.role;
        if command.may_block() || !(role.is_self_contained() || role == Role::Exec) {
            return true;
        }
        let is_undecided = |key| expiries.foreseen.contains_key(&fingerprint(self.client.db, key));
        !self.client.in_transaction
            && (expiries.tracked >= MAX_BATCH
                || (command.expire_condition().is_some()
                    && command.first_key().is_some_and(is_undecided)))
    }

    pub(in crate::session) fn track_expiry(
        &mut self,
        command: &Command,
        script: Option<&Script>,
        rewrite: Option<Rewrite>,
        cx: &Context,
    ) -> Option<Tracking> {
        if !cx.policy.attaches_ttls()
            || command.spec.effect == Effect::None
            || script.is_some_and(|script| !script.may_write(*command))
        {
            return None;
        }
        let attaches = rewrite == Some(Rewrite::AttachExpiry);
        let appended = matches!(rewrite, Some(Rewrite::AppendExpiry(_)));
        let tracks_all = self.expiries.as_ref().is_some_and(|expiries| expiries.tracks_all);
        if !(attaches
            || appended
            || tracks_all
            || command.keys().any(|key| cx.policy.ttls.may_cover(key)))
        {
            return None;
        }
        let db = self.client.db;
        if self.client.replies != Replies::Counted {
            // Whatever it does to a TTL goes unseen, and the app's own must never be taken for ours.
            command
                .keys()
                .for_each(|key| _ = cx.shared.attachments.remove(fingerprint(db, key), cx.now));
            return None;
        }
        let expiries = self.expiries.get_or_insert_default();
        expiries.tracked += 1;
        let overrides = command.expire_condition().and_then(|condition| {
            let id = fingerprint(db, command.first_key()?);
            expiries.claim(id, condition, cx).then_some((id, condition))
        });
        if command.expire_condition() != Some(ExpireCondition::SkipsPermanentKey) {
            expiries.foresee(command, db, self.client.in_transaction, cx);
        }
        Some(Tracking { attaches, appended, asking: self.state.asking, overrides })
    }
}

impl Expiries {
    /// Whether the key's TTL will be the proxy's when the command runs. Of several clients that race
    /// to replace it, one is told so.
    fn claim(&self, id: u64, condition: ExpireCondition, cx: &Context) -> bool {
        match (self.foreseen.get(&id), condition) {
            (Some(&is_ours), _) => is_ours,
            (None, ExpireCondition::AppliesToPermanentKey) => {
                cx.shared.attachments.remove(id, cx.now).is_some()
            }
            (None, ExpireCondition::SkipsPermanentKey) => self.is_ours(id, cx),
        }
    }

    /// Outside a transaction a later command waits to see what this one did. Inside, it cannot, and
    /// goes by this forecast.
    fn foresee(&mut self, command: &Command, db: Option<u32>, in_transaction: bool, cx: &Context) {
        let only_creates = match command.spec.effect {
            Effect::Sets => {
                command.set_options().is_some_and(|set| set.condition == Condition::IfAbsent)
            }
            Effect::Renames => command.name() == "RENAMENX",
            Effect::Copies | Effect::Restores => !command.has_option(3, "REPLACE"),
            effect => effect == Effect::Moves,
        };
        command.for_each_change(None, |key, change| {
            let will_be_ours = |this: &Self, id| {
                this.foreseen.get(&id).copied().unwrap_or_else(|| this.is_ours(id, cx))
            };
            let target_db =
                if let Change::Received { db: db @ Some(_), .. } = change { db } else { db };
            let id = fingerprint(target_db, key);
            match change {
                Change::Updated => {}
                _ if only_creates && in_transaction && will_be_ours(self, id) => {}
                Change::Received { source_remains, .. } => {
                    let source = fingerprint(db, command.arg(1).unwrap_or_default());
                    let is_ours = will_be_ours(self, source);
                    self.foreseen.extend([(source, is_ours && source_remains), (id, is_ours)]);
                }
                _ => _ = self.foreseen.insert(id, false),
            }
            self.tracks_all |= matches!(change, Change::Received { .. });
        });
    }
}
