//! Before a command is sent: whether to track it, and how the app's own expiry commands stay true.

use super::{Context, Pause, decision::Decision, judge::Judge, state::NextCommand};
use crate::{
    command::{Command, Effect, ExpireCondition, Role},
    guard::{Action, Client, Rewrite, Script, TtlPolicy, fingerprint, rules},
    procedure::{
        CommandKey, ReadTtls, report_finding,
        ttl::{Change, Claim, Deadline, Owner, RIGHT_AFTER_MILLIS, Status, TtlNote, longest},
    },
};

/// A batch of tracked commands ends at this size.
const MAX_BATCH: usize = 4096;

#[inline(always)]
pub fn may_concern(command: &Command, cx: &Context) -> bool {
    cx.policy.attaches_ttls() && (command.spec.effect != Effect::None || reads_ttl(command))
}

fn reads_ttl(command: &Command) -> bool {
    matches!(command.name(), "TTL" | "PTTL")
}

impl Judge<'_> {
    /// Whether TTLs that may be due must be attached before this command goes out.
    #[inline]
    pub fn ttls_come_first(&self, command: &Command) -> bool {
        let Some(ttls) = &self.pipeline.ttls else { return false };
        let role = command.spec.role;
        command.may_block()
            || !(role.is_self_contained() || role == Role::Exec)
            || (ttls.tracked >= MAX_BATCH && !self.pipeline.client().in_transaction)
    }

    #[inline]
    pub fn prepare_ttl(
        &mut self,
        command: &Command,
        decision: &mut Decision,
        cx: &mut Context,
    ) -> Result<(), Pause> {
        if !(may_concern(command, cx) && cx.policy.attaches_ttls_for(self.pipeline.client())) {
            return Ok(());
        } else if reads_ttl(command) {
            report_if_just_attached(command, self.pipeline.client(), cx);
            return Ok(());
        }
        let (script, plan) = (decision.script.as_deref(), &decision.plan);
        let is_tracked =
            matches!(plan.rewrite, Some(Rewrite::AttachExpiry | Rewrite::AppendExpiry(_)))
                || self.pipeline.ttls.as_ref().is_some_and(|ttls| ttls.tracks_all)
                || command.keys().any(|key| cx.policy.ttls.may_cover(key));
        if !is_tracked || script.is_some_and(|script| !script.may_write(*command)) {
            return Ok(());
        }
        let may_rename = script.is_some_and(|script| may_rename(script, command));
        let carried =
            if may_rename { self.expiries_that_may_be_carried(command, cx)? } else { Vec::new() };
        let claim = self.claim_policys_expiry(command, cx)?;
        let note = decision.ttl.insert(TtlNote {
            attaches: plan.rewrite == Some(Rewrite::AttachExpiry),
            appended: if let Some(Rewrite::AppendExpiry(millis)) = plan.rewrite {
                Some(millis)
            } else {
                None
            },
            needs_grace: command.spec.is_counter()
                || !self.pipeline.counts_replies()
                || script.is_some_and(|code| counts(code, command)),
            is_quiet: plan
                .exception
                .as_ref()
                .is_some_and(|used| *used.rule == *rules::MISSING_TTL.id),
            follows_asking: self.pipeline.state.next_command == NextCommand::Asking,
            claim,
            may_rename,
            carried,
        });
        let (db, pipeline) = (self.pipeline.db_of_next_command(), &mut *self.pipeline);
        match (command.first_key(), db) {
            (Some(key), _) if note.attaches => cx.shared.ttls.keys.expect(fingerprint(db, key)),
            // The finding has just shaped the key. Counting a SET that fails only keeps more keys.
            (Some(key), Some(db)) if note.appended.is_some() => {
                cx.shared.ttls.count_expiry(Owner::Policy, db, key, cx.now)
            }
            _ => {}
        }
        pipeline.ttls.get_or_insert_default().track(command, note, &pipeline.state.client, db);
        Ok(())
    }

    /// For a command whose outcome depends on whether its key has an expiry.
    fn claim_policys_expiry(
        &mut self,
        command: &Command,
        cx: &mut Context,
    ) -> Result<Option<Claim>, Pause> {
        let condition = command.expire_condition();
        let depends = condition.is_some() || command.spec.effect == Effect::Persists;
        let Some(key) = command.first_key().filter(|_| depends) else { return Ok(None) };
        let (db, ttls) = (self.pipeline.db_of_next_command(), self.pipeline.ttls.as_deref());
        let change = ttls.and_then(|ttls| ttls.change_of(db, key));
        let key = match (&change, self.pipeline.client().in_transaction) {
            (Some(Change::Any), true) => return Ok(None),
            (Some(Change::RenamedFrom(origin)), true) => origin,
            _ => key,
        };
        if change.is_some() || ttls.is_some_and(|ttls| ttls.may_attach_unseen) {
            self.wait_until_settled()?;
        }
        let id = fingerprint(db, key);
        let Some(deadline) = cx.shared.ttls.get(id, cx.now).deadline_set_by(Owner::Policy) else {
            return Ok(None);
        };
        let found = self.require(cx, |_, _| ReadTtls::new([key]))?.ttls.first().copied().flatten();
        let is_unchanged = found.is_some_and(|(_, now)| now.may_equal(deadline));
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
    ) -> Result<Vec<Deadline>, Pause> {
        const MOST_KEYS: usize = 64;
        let (Some(db), policies) = (self.pipeline.db_of_next_command(), &cx.policy.ttls) else {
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
        let found = self.require(cx, |_, _| ReadTtls::new(covered.iter().map(|&(key, _)| key)))?;
        let suspect = |((key, policy), found): ((&[u8], &TtlPolicy), Option<_>)| {
            let (millis, deadline) = found?;
            let apps =
                cx.shared.ttls.get(fingerprint(Some(db), key), cx.now).deadline_set_by(Owner::App);
            let is_apps = millis > longest(policy)
                || apps.is_some_and(|apps| apps.may_equal(deadline))
                || cx.shared.ttls.is_apps_shape(db, key, cx.now);
            (!is_apps).then_some(deadline)
        };
        Ok(covered.into_iter().zip(found.ttls.iter().copied()).filter_map(suspect).collect())
    }
}

fn report_if_just_attached(command: &Command, client: &Client, cx: &mut Context) {
    let Some(key) = command.first_key().filter(|key| cx.policy.ttls.may_cover(key)) else {
        return;
    };
    let known = cx.shared.ttls.get(fingerprint(client.db, key), cx.now);
    let is_recent = matches!(known.status, Status::Expires(at) if cx.unix_millis(cx.now) - at < RIGHT_AFTER_MILLIS);
    let policy = cx.policy.ttls.covering(client.db, key).filter(|policy| policy.grace.is_zero());
    if is_recent && policy.is_some() && known.deadline_set_by(Owner::Policy).is_some() {
        let detail = "the app asked for the TTL right after a write, and saw the policy's; if it \
                then decides whether to set its own, give the policy a `grace` of 1s";
        let rule = (rules::MISSING_TTL, Action::Warn);
        let key = CommandKey { command: command.name(), key, is_first: true };
        report_finding(rule, client, key, &detail, cx);
    }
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
