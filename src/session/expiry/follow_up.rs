//! The hidden commands that pay the debts.

use std::{fmt, sync::atomic::Ordering::Relaxed};

use super::{Debt, DebtKind};
use crate::{
    guard::{Action, Occurrence, fingerprint, rules, shape},
    resp::Reply,
    session::{Context, Session, in_flight::Errand},
};

/// For Redis 6.2, and for a key in another database: a SELECT in a script ends with the script.
const SCRIPT: &[u8] = b"redis.call('select', ARGV[1]) \
    if ARGV[2] == '' then return redis.call('persist', KEYS[1]) end \
    return redis.call('pttl', KEYS[1]) == -1 and redis.call('pexpire', KEYS[1], ARGV[2]) or 0";

impl Session {
    pub(super) fn send_follow_ups(&mut self, cx: &mut Context) {
        let Some(mut expiries) = self.expiries.take() else { return };
        for (_, debt) in expiries.debts.drain() {
            let (mut digits, mut db_digits) = (itoa::Buffer::new(), itoa::Buffer::new());
            let millis = match (debt.kind, cx.policy.ttls.covering(Some(debt.db), &debt.key)) {
                (DebtKind::Detach, _) => &[][..],
                (DebtKind::Attach, Some(policy)) => digits.format(policy.draw_millis()).as_bytes(),
                (DebtKind::Attach, None) => continue,
            };
            let is_here = Some(debt.db) == self.state.db;
            let words: &[&[u8]] = match debt.kind {
                DebtKind::Detach if is_here => &[b"PERSIST", &debt.key],
                _ if is_here && !cx.shared.lacks_expire_options.load(Relaxed) => {
                    &[b"PEXPIRE", &debt.key, millis, b"NX"]
                }
                _ => &[
                    b"EVAL",
                    SCRIPT,
                    b"1",
                    &debt.key,
                    db_digits.format(debt.db).as_bytes(),
                    millis,
                ],
            };
            if debt.asking {
                self.run_errand(Errand::Asking, &[b"ASKING"], cx.now);
            }
            self.run_errand(Errand::Expiry, words, cx.now);
            expiries.paying.push_back(debt);
        }
        self.expiries = Some(expiries);
    }

    pub(in crate::session) fn handle_follow_up(&mut self, reply: &Reply, cx: &mut Context) {
        let Some(expiries) = &mut self.expiries else { return };
        let Some(debt) = expiries.paying.pop_front() else { return };
        let id = || fingerprint(Some(debt.db), &debt.key);
        if reply.bytes().starts_with(b"-ERR wrong number of arguments for 'pexpire'") {
            cx.shared.lacks_expire_options.store(true, Relaxed);
            expiries.debts.insert(id(), debt);
        } else if let Some(code) = reply.error_code() {
            cx.worker.counters.ttls_failed += 1;
            let verb = if debt.kind == DebtKind::Attach { "attached" } else { "left behind" };
            let detail = format_args!(
                "the policy's TTL could not be {verb}: the server answered {}",
                code.escape_ascii()
            );
            self.report_debt(&debt, Action::Warn, &detail, cx);
        } else if debt.kind == DebtKind::Attach && reply.integer() == Some(1) {
            cx.shared.attachments.insert(id(), (), cx.now);
            cx.worker.counters.ttls_attached += 1;
            if let Some(policy) = cx.policy.ttls.covering(Some(debt.db), &debt.key) {
                self.report_debt(&debt, Action::Rewrite, &policy.attached(), cx);
            }
        }
    }

    fn report_debt(
        &self,
        debt: &Debt,
        action: Action,
        detail: &dyn fmt::Display,
        cx: &mut Context,
    ) {
        let Some(rule) = cx.policy.enforces(rules::MISSING_TTL) else { return };
        let command = debt.cause.name;
        let example = &fmt::from_fn(|f| write!(f, "{command} {} ...", shape(&debt.key)));
        let (rule, key, client) = (&rule.info, Some(&*debt.key), &self.client);
        cx.observer.occurrence(&Occurrence {
            rule,
            action,
            enforced: true,
            command,
            key,
            client,
            script: None,
            detail,
            example,
        });
    }
}
