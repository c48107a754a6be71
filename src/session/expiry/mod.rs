//! Gives keys under a policy their TTL, without the app noticing.
//!
//! A write is *tracked*; its reply shows which keys now *owe* a TTL; replies are held back until one
//! batch of hidden commands has paid the debts. The keys that got a TTL this way are remembered for
//! a while, so that the app's own later word on their expiry still wins.

mod follow_up;
mod intent;

pub use intent::Tracking;

use std::collections::VecDeque;

use foldhash::HashMap;

use super::{Context, Session};
use crate::{
    command::{Change, Command, Effect, Spec},
    guard::fingerprint,
    resp::Reply,
};

#[derive(Debug, Default)]
pub struct Expiries {
    /// Commands tracked since the session was last idle outside a transaction.
    tracked: usize,
    /// The keys whose expiry those commands may change, and whether it will then be the proxy's.
    foreseen: HashMap<u64, bool>,
    /// A TTL of the proxy's may be on its way to any key, so every write is tracked.
    tracks_all: bool,
    /// By the key's fingerprint.
    debts: HashMap<u64, Debt>,
    /// The debts whose commands have been sent, in order.
    paying: VecDeque<Debt>,
}

#[derive(Debug)]
struct Debt {
    db: u32,
    key: Box<[u8]>,
    kind: DebtKind,
    cause: &'static Spec,
    /// The write followed ASKING, so the follow-up must too.
    asking: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum DebtKind {
    /// Give the key its policy's TTL, unless it has one.
    Attach,
    /// The key carried the proxy's TTL out of its policy.
    Detach,
}

impl Expiries {
    pub fn is_unused(&self) -> bool {
        self.tracked == 0
    }

    /// Drops what is known about a key, and says whether its TTL was the proxy's.
    fn forget(&mut self, id: u64, cx: &Context) -> bool {
        let is_detaching = self.debts.remove(&id).is_some_and(|debt| debt.kind == DebtKind::Detach);
        cx.shared.attachments.remove(id, cx.now).is_some() || is_detaching
    }

    fn is_ours(&self, id: u64, cx: &Context) -> bool {
        self.debts.get(&id).is_some_and(|debt| debt.kind == DebtKind::Detach)
            || cx.shared.attachments.get(id, cx.now).is_some()
    }
}

impl Session {
    pub(super) fn tracks_expiries(&self) -> bool {
        self.expiries.as_ref().is_some_and(|expiries| !expiries.is_unused())
    }

    /// Books what a tracked command did. Returns the reply that the client should get instead.
    pub(super) fn note_expiries(
        &mut self,
        command: &Command,
        tracking: Tracking,
        reply: &Reply,
        cx: &mut Context,
    ) -> Option<Vec<u8>> {
        let (expiries, current_db) = (self.expiries.as_mut()?, self.state.db?);
        if reply.is_error() {
            tracking.give_back(cx);
        }
        let mut removed_ours = false;
        command.for_each_change(Some(reply), |key, change| {
            let db =
                if let Change::Received { db: Some(db), .. } = change { db } else { current_db };
            let id = fingerprint(Some(db), key);
            let is_covered = || cx.policy.ttls.covering(Some(db), key).is_some();
            let mut owed = Some(DebtKind::Attach).filter(|_| tracking.attaches && is_covered());
            match change {
                Change::Updated => {}
                Change::Replaced if tracking.appended => {
                    expiries.debts.remove(&id);
                    cx.shared.attachments.insert(id, (), cx.now);
                    cx.worker.counters.ttls_attached += 1;
                }
                Change::Replaced | Change::Unclear => _ = expiries.forget(id, cx),
                Change::Settled => (removed_ours, owed) = (expiries.forget(id, cx), None),
                Change::Received { source_remains, .. } => {
                    let source = fingerprint(Some(current_db), command.arg(1).unwrap_or_default());
                    let is_ours = if source_remains {
                        expiries.is_ours(source, cx)
                    } else {
                        expiries.forget(source, cx)
                    };
                    expiries.forget(id, cx);
                    match (is_ours, is_covered()) {
                        (true, true) => cx.shared.attachments.insert(id, (), cx.now),
                        (true, false) => owed = Some(DebtKind::Detach),
                        (false, _) => {}
                    }
                }
            }
            if let Some(kind) = owed {
                let debt = || Debt {
                    db,
                    key: key.into(),
                    kind,
                    cause: command.spec,
                    asking: tracking.asking,
                };
                expiries.debts.entry(id).or_insert_with(debt);
            }
        });
        if !expiries.debts.is_empty() {
            self.releasable.get_or_insert(self.output.len());
        }
        // To the app the key had no TTL, so its PERSIST removed none.
        (removed_ours && command.spec.effect == Effect::Persists).then(|| b":0\r\n".into())
    }

    /// Call when nothing is in flight: pays the debts, or else releases the replies.
    #[inline]
    pub(super) fn settle_expiries(&mut self, cx: &mut Context) {
        let Some(expiries) = &mut self.expiries else { return };
        if !expiries.debts.is_empty() {
            self.send_follow_ups(cx);
        }
        if let Some(expiries) = self.expiries.as_mut().filter(|_| self.in_flight.is_empty()) {
            self.releasable = None;
            if !self.state.in_transaction {
                (expiries.tracked, expiries.tracks_all) = (0, false);
                expiries.foreseen.clear();
            }
        }
    }
}
