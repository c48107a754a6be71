//! Before a command is sent: whether to track it, and how the app's own expiry commands stay true.

use super::{
    MAX_BATCH,
    memory::{Deadline, Owner, RIGHT_AFTER_MILLIS, Status},
    note::{Claim, TtlNote},
};
use crate::{
    command::{Change, Command, Condition, Effect, ExpireCondition, Role},
    guard::{Action, Replies, Rewrite, Script, TtlPolicy, fingerprint, rules},
    session::{
        Context, NotYet, Session, Until,
        lookup::{Lookup, Topic},
        notes::Notes,
        reporting::CommandKey,
        state::NextCommand,
    },
};

#[inline(always)]
pub fn may_concern(command: &Command, cx: &Context) -> bool {
    cx.policy.attaches_ttls() && (command.spec.effect != Effect::None || reads_ttl(command))
}

fn reads_ttl(command: &Command) -> bool {
    matches!(command.name(), "TTL" | "PTTL")
}

/// The longest TTL that a policy gives, in milliseconds.
pub(super) fn longest(policy: &TtlPolicy) -> i64 {
    (policy.ttl.unwrap_or_default() + policy.jitter).as_millis() as i64
}

impl Session {
    /// Whether TTLs that may be due must be attached before this command goes out.
    #[inline]
    pub(in crate::session) fn ttls_come_first(&self, command: &Command) -> bool {
        let Some(ttls) = &self.ttls else { return false };
        let role = command.spec.role;
        command.may_block()
            || !(role.is_self_contained() || role == Role::Exec)
            || (ttls.tracked >= MAX_BATCH && !self.client().in_transaction)
    }

    #[inline]
    pub(in crate::session) fn prepare_ttl(
        &mut self,
        command: &Command,
        notes: &mut Notes,
        cx: &mut Context,
    ) -> Result<(), NotYet> {
        if !(may_concern(command, cx) && self.is_enforced(cx)) {
            return Ok(());
        } else if reads_ttl(command) {
            self.report_if_just_attached(command, cx);
            return Ok(());
        }
        let (script, plan) = (notes.script.as_deref(), &notes.plan);
        let is_tracked =
            matches!(plan.rewrite, Some(Rewrite::AttachExpiry | Rewrite::AppendExpiry(_)))
                || self.ttls.as_ref().is_some_and(|ttls| ttls.tracks_all)
                || command.keys().any(|key| cx.policy.ttls.may_cover(key));
        if !is_tracked || script.is_some_and(|script| !script.may_write(*command)) {
            return Ok(());
        }
        let may_rename = script.is_some_and(|script| may_rename(script, command));
        let carried =
            if may_rename { self.expiries_that_may_be_carried(command, cx)? } else { Vec::new() };
        let claim = self.claim_policys_expiry(command, cx)?;
        let note = notes.ttl.insert(TtlNote {
            attaches: plan.rewrite == Some(Rewrite::AttachExpiry),
            appended: if let Some(Rewrite::AppendExpiry(millis)) = plan.rewrite {
                Some(millis)
            } else {
                None
            },
            needs_grace: command.spec.is_counter()
                || self.client().replies != Replies::Counted
                || script.is_some_and(|code| counts(code, command)),
            is_quiet: plan
                .exception
                .as_ref()
                .is_some_and(|used| *used.rule == *rules::MISSING_TTL.id),
            follows_asking: self.state.next_command == NextCommand::Asking,
            claim,
            may_rename,
            carried,
        });
        self.track(command, note);
        self.pause_if_ttl_may_move();
        Ok(())
    }

    /// After a rename, later commands must find the new key as they would without a policy.
    pub(in crate::session) fn pause_if_ttl_may_move(&mut self) {
        if self.ttls.as_ref().is_some_and(|ttls| ttls.tracks_all) && !self.client().in_transaction {
            self.pause = Some(Until::Idle);
        }
    }

    fn track(&mut self, command: &Command, note: &TtlNote) {
        let (db, in_transaction) = (self.db_of_next_command(), self.client().in_transaction);
        let ttls = self.ttls.get_or_insert_default();
        let carries =
            matches!(command.spec.effect, Effect::Renames | Effect::Copies | Effect::Moves)
                || !note.carried.is_empty();
        ttls.tracked += 1;
        ttls.may_attach_unseen |= note.appended.is_some();
        ttls.tracks_all |= carries;
        let leaves_expiry = || {
            command.set_options().is_some_and(|set| set.condition == Condition::IfAbsent)
                || note.claim.is_some_and(|claim| {
                    claim.condition == Some(ExpireCondition::SkipsPermanentKey)
                })
        };
        if in_transaction && !leaves_expiry() {
            command.for_each_change(None, |key, change| match change {
                Change::Updated => {}
                Change::Received { source_remains: false, .. } => {
                    let source = command.arg(1).unwrap_or_default();
                    let earlier = ttls.changed.insert(fingerprint(db, source), None);
                    // RENAMENX and MOVE may leave their destination as it is.
                    let origin = earlier.unwrap_or_else(|| Some(source.into()));
                    let origin = origin.filter(|_| command.name() == "RENAME");
                    ttls.changed.insert(fingerprint(db, key), origin);
                }
                _ => _ = ttls.changed.insert(fingerprint(db, key), None),
            });
        }
    }

    /// For a command whose outcome depends on whether its key has an expiry.
    fn claim_policys_expiry(
        &mut self,
        command: &Command,
        cx: &mut Context,
    ) -> Result<Option<Claim>, NotYet> {
        let condition = command.expire_condition();
        let depends = condition.is_some() || command.spec.effect == Effect::Persists;
        let Some(key) = command.first_key().filter(|_| depends) else { return Ok(None) };
        let (db, ttls) = (self.db_of_next_command(), self.ttls.as_deref());
        let change = ttls.and_then(|ttls| ttls.changed.get(&fingerprint(db, key))).cloned();
        let key = match (&change, self.client().in_transaction) {
            (Some(None), true) => return Ok(None),
            (Some(Some(origin)), true) => origin,
            _ => key,
        };
        if change.is_some() || ttls.is_some_and(|ttls| ttls.may_attach_unseen) {
            self.wait_until_idle()?;
        }
        let id = fingerprint(db, key);
        let Some(deadline) = cx.shared.ttls.get(id, cx.now).deadline_set_by(Owner::Policy) else {
            return Ok(None);
        };
        let lookup = self.look_up(Topic::Ttls, cx, |lookup| lookup.ask(&[b"PTTL", key]))?;
        let is_unchanged =
            deadline_in(&lookup, 0, cx).is_some_and(|(_, now)| now.may_equal(deadline));
        let stays = is_unchanged && condition == Some(ExpireCondition::SkipsPermanentKey);
        // Of several clients that race to replace the TTL, only one finds it here.
        let is_first = stays
            || cx.shared.ttls.update(id, cx.now, |known| {
                known.expiry.take_if(|expiry| *expiry == (Owner::Policy, deadline)).is_some()
            });
        Ok((is_unchanged && is_first).then_some(Claim { id, deadline, condition }))
    }

    /// A script's reply does not say what it renamed, so expiries are compared before and after.
    fn expiries_that_may_be_carried(
        &mut self,
        command: &Command,
        cx: &mut Context,
    ) -> Result<Vec<Deadline>, NotYet> {
        const MOST_KEYS: usize = 64;
        let (Some(db), policies) = (self.db_of_next_command(), &cx.policy.ttls) else {
            return Ok(Vec::new());
        };
        let covered =
            command.keys().filter_map(|key| Some((key, policies.covering(Some(db), key)?)));
        let covered: Vec<_> = covered.take(MOST_KEYS).collect();
        if covered.is_empty()
            || command.keys().all(|key| policies.covering(Some(db), key).is_some())
        {
            return Ok(Vec::new());
        }
        let lookup = self.look_up(Topic::Ttls, cx, |lookup| {
            covered.iter().fold(lookup, |lookup, (key, _)| lookup.ask(&[b"PTTL", key]))
        })?;
        let suspect = |(position, (key, policy)): (usize, (&[u8], &TtlPolicy))| {
            let (millis, deadline) = deadline_in(&lookup, position, cx)?;
            let apps =
                cx.shared.ttls.get(fingerprint(Some(db), key), cx.now).deadline_set_by(Owner::App);
            let is_apps = millis > longest(policy)
                || apps.is_some_and(|apps| apps.may_equal(deadline))
                || cx.shared.ttls.is_apps_shape(db, key, cx.now);
            (!is_apps).then_some(deadline)
        };
        Ok(covered.into_iter().enumerate().filter_map(suspect).collect())
    }

    fn report_if_just_attached(&self, command: &Command, cx: &mut Context) {
        let Some(key) = command.first_key().filter(|key| cx.policy.ttls.may_cover(key)) else {
            return;
        };
        let known = cx.shared.ttls.get(fingerprint(self.client().db, key), cx.now);
        let is_recent = matches!(known.status, Status::Expires(at) if cx.unix_millis(cx.now) - at < RIGHT_AFTER_MILLIS);
        let policy =
            cx.policy.ttls.covering(self.client().db, key).filter(|policy| policy.grace.is_zero());
        if is_recent && policy.is_some() && known.deadline_set_by(Owner::Policy).is_some() {
            let detail = "the app asked for the TTL right after a write, and saw the policy's; if it \
                then decides whether to set its own, give the policy a `grace` of 1s";
            let rule = (rules::MISSING_TTL, Action::Warn);
            let key = CommandKey { command: command.name(), key, is_first: true };
            Self::report_finding(rule, self.client(), key, &detail, cx);
        }
    }
}

/// The TTL that a PTTL of the look-up found, if the key has one, and when that runs out.
fn deadline_in(lookup: &Lookup, position: usize, cx: &Context) -> Option<(i64, Deadline)> {
    let millis = lookup.reply(position)?.integer().filter(|&millis| millis >= 0)?;
    let between = (cx.unix_millis(lookup.asked_at), cx.unix_millis(lookup.answered_at));
    Some((millis, Deadline::after(millis, between)))
}

fn counts(script: &Script, command: &Command) -> bool {
    script.calls(*command).any(|(_, called)| called.is_some_and(|called| called.is_counter()))
}

fn may_rename(script: &Script, command: &Command) -> bool {
    let carries = |effect| matches!(effect, Effect::Renames | Effect::Copies);
    script.analysis.unchecked.is_some()
        || script
            .calls(*command)
            .any(|(_, called)| called.is_none_or(|called| carries(called.effect)))
}
