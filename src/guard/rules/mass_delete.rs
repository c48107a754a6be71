use std::{sync::Arc, time::Duration};

use crate::{
    command::{Effect, Role, Spec},
    guard::{
        detectors::shrinkage::{Certainty, Deleted, Limits, Shrinkage},
        scripts::{Deletion, joined_text, matches_every_key},
        tables::Window,
        *,
    },
    lua::KeySource,
    resp::{Reply, parse_integer},
};

mod named_keys;

use named_keys::{MANY_KEYS, NamedKeys, cleans_a_queue};

pub static RULE: Rule = Rule {
    id: "mass-delete",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "One sender deleting a large number of keys",
    harm: "A wrong pattern or a wrong server erases live data in seconds, on the replicas too.",
    fix: "If this is intended, delete more slowly, raise max_keys in [rules.mass-delete], or add an [[allow]] entry for these keys.",
    details: "\
The rule counts the keys that DEL, UNLINK, GETDEL, DELEX and an expiry in the past delete, and the keys that a \
script that deletes declares or takes from ARGV. A sender is a service, or else an address and a user, across all \
its connections to one proxy, or with [a store](fleet.md) to any proxy.

With `warn`, a sender that goes over `max_keys` makes the rule read DBSIZE twice, three seconds apart. It reports if \
the database has lost more than `max_keys` and at least `min_share`, or if DBSIZE fails. So it is quiet about \
invalidation that new keys make up for, and about clearing a small cache. It also ignores keys that are named like a \
queue's jobs, unless the sender has just used SCAN or KEYS. On a cluster it reads the size of each node, and divides \
`max_keys` among the nodes on which the sender deletes. The finding's total covers all nodes, and goes up in the API \
and in reports while the deletion lasts. The log has the total of the first check.

With `block`, `max_keys` is a hard limit in every stretch of its period, for all nodes of a cluster together, and a \
command that would exceed it is refused whole. Keys that turn out not to exist do not count. A script's keys count \
once in a period, and not at all if they are named like a lock. Exempt busy caches and queues with `[[allow]]` \
entries by `key`.

`respguard restore` brings back deleted keys that `[undo]` covers.

A script that deletes whatever KEYS or a full SCAN returns for a pattern is always reported, or refused, since its \
keys cannot be counted. One that deletes a page of SCAN counts as the page's COUNT, however few keys match, and \
Redis may put a few more keys on a page than that. With `block` it is refused if the COUNT is computed, or if one \
run reads several pages. An `[[allow]]` entry by `key` covers such scripts when the pattern starts with its prefix. \
A queue's own clean-up, such as Bull's `removeJobs`, is not counted by pages: it declares at least three keys under \
the pattern's prefix, and removes elements from collections.

A script whose calls are unknown counts only if it declares more than 100 keys. An expiry that a script computes or \
tests counts only with `block`, and only for more than 100 keys or for a pattern. The rule does not count keys whose \
names a script reads from Redis, such as the members of a set, or builds by appending to a declared key.",
    example_config: "[rules.mass-delete]\nmax_keys = \"100/min\"",
    bad: "500 times: SET session:{n} data\n500 times: DEL session:{n}",
    good: "500 times: SET session:{n} data\n20 times: DEL session:{n}",
    settings: &[MAX_KEYS, MIN_SHARE],
    build: |settings| {
        let rate @ Rate { count, period } = settings.rate(&MAX_KEYS);
        let (max_keys, min_share) = (count.get().into(), settings.number(&MIN_SHARE));
        let limits = Limits { max_keys, period, min_share };
        let budget = Arc::new(Budget::new(rate, 16_384, period * 2));
        Box::new(MassDelete {
            limits,
            shrinkage: Shrinkage::new(limits, budget.clone()),
            budget,
            script_keys: RecentMap::new(65_536, period / 2),
            listed: RecentMap::new(4096, Duration::from_mins(1)),
        })
    },
};

const MAX_KEYS: Setting = Setting {
    name: "max_keys",
    default: Value::Rate(Rate::new(2000, Duration::from_mins(1))),
    about: "The most keys that one sender may delete",
};
const MIN_SHARE: Setting = Setting {
    name: "min_share",
    default: Value::Percent(10),
    about: "How much of the database must be lost for a warning",
};

struct MassDelete {
    limits: Limits,
    shrinkage: Shrinkage,
    budget: Arc<Budget<Window>>,
    /// The keys that scripts have been charged for. A queue's scripts declare the same ones each time.
    script_keys: RecentMap<()>,
    /// The senders that have used SCAN or KEYS.
    listed: RecentMap<()>,
}

impl Check for MassDelete {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.effect {
            Effect::Deletes(_) => {
                vec![Trigger::Request, Trigger::LargeReply { bytes: 0, elements: 0 }]
            }
            Effect::Expires | Effect::MayExpire => vec![Trigger::Request, Trigger::Watched],
            Effect::Sets if matches!(spec.name, "SET" | "MSETEX") => {
                vec![Trigger::SetOptions, Trigger::Watched]
            }
            _ if matches!(spec.role, Role::Script(_)) => vec![Trigger::Request, Trigger::Watched],
            _ => Trigger::Request.only_if(lists_keys(spec)),
        }
    }

    fn counts_commands(&self) -> bool {
        true
    }

    fn may_refuse(&self, script: &Script) -> bool {
        script.may_call(|spec| matches!(spec.effect, Effect::Deletes(_)))
            || script.analysis.key_uses.iter().any(|it| it.expiry.is_some())
    }

    fn budget(&self) -> Option<&dyn SharedBudget> {
        Some(&*self.budget)
    }

    fn request(&self, cx: &mut RuleContext) {
        let RuleInput { command, client, now, .. } = **cx;
        let (blocks, sees_reply) =
            (cx.action() == Action::Block, client.replies == Replies::Counted);
        match command.spec.effect {
            Effect::Deletes(_) if !blocks && sees_reply => return,
            // Looking for the option first avoids parsing the options of most SETs.
            Effect::Sets if !command.has_option(3, "EXAT") && !command.has_option(3, "PXAT") => {
                return;
            }
            _ if cx.runs_script() => return self.script(cx),
            Effect::None if lists_keys(command.spec) => {
                return self.listed.insert(Origin::fingerprint(client), (), now);
            }
            _ => {}
        }
        let keys = named_keys(cx);
        if keys == 0 {
            return;
        } else if blocks {
            self.charge(cx, command.first_key(), keys);
        } else if !sees_reply {
            self.watch(cx, command.first_key(), Deleted { keys, certainty: Certainty::Certain });
        }
        if !matches!(command.spec.effect, Effect::Deletes(_)) {
            cx.watch_reply();
        }
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        if matches!(cx.command.spec.role, Role::Script(_)) {
            return self.script_reply(cx, &timed.reply);
        }
        let named = named_keys(cx);
        let Some(keys) = deleted_keys(named, &timed.reply) else { return };
        if cx.action() != Action::Block {
            self.watch(cx, cx.command.first_key(), Deleted { keys, certainty: Certainty::Certain });
        } else if keys < named && !cx.is_excepted(None) {
            let (spender, unused) = (Spender::origin_of(cx.client), named - keys);
            self.budget.refund(spender, unused, cx.now, |spent, _| spent.subtract(unused));
        }
    }
}

impl MassDelete {
    fn script(&self, cx: &mut RuleContext) {
        let RuleInput { client, now, script: Some(script), .. } = **cx else { return };
        let blocks = cx.action() == Action::Block;
        if script.deletes_by_pattern {
            let mut deletions = cx.script_deletions(cx.unix_millis());
            if deletions.any(|it| (it.is_certain || blocks) && self.by_pattern(cx, script, it)) {
                return;
            }
        }
        let Some(named) = NamedKeys::of(cx) else { return };
        if !blocks {
            if named.are_many() && client.replies == Replies::Counted {
                return cx.watch_reply();
            }
            return self.watch_script(cx, &named, named.are_many() && !client.may_lack_login);
        }
        let ids = || {
            let keys = named.names().filter(|key| named.are_many() || !is_named_like_a_lock(key));
            keys.map(|key| fingerprint_of((Spender::origin_of(client), client.db, key)))
        };
        let new = ids().filter(|&id| self.script_keys.get(id, now).is_none()).count();
        if new > 0 && self.charge(cx, named.example(), new as u64) {
            ids().for_each(|id| _ = self.script_keys.insert_new(id, (), now));
        }
    }

    /// Judges a script's deletion if it is of what KEYS or SCAN returns. Returns whether it flagged it.
    fn by_pattern(&self, cx: &mut RuleContext, script: &Script, deletion: Deletion) -> bool {
        let (command, blocks) = (cx.command, cx.action() == Action::Block);
        let (pattern, count) = match deletion.keys {
            KeySource::Matching(pattern) => (pattern, None),
            KeySource::ScanPage { pattern, count } => (pattern, Some(count)),
            _ => return false,
        };
        let pattern = joined_text(pattern, command);
        let pattern = pattern.as_deref();
        if pattern.is_some_and(|pattern| !pattern.iter().any(|byte| b"*?[".contains(byte))) {
            return false;
        }
        let page = count.map(|count| {
            let count = joined_text(count, command).and_then(|count| parse_integer(&count));
            // No page is larger, and the bound keeps the sums of pages from overflowing.
            count.map(|count| count.clamp(0, u32::MAX.into()) as u64)
        });
        let what = match page {
            Some(_) if pattern.is_some_and(|it| cleans_a_queue(script, command, it)) => {
                return false;
            }
            Some(Some(keys)) if blocks => return !self.charge(cx, pattern, keys),
            Some(Some(keys)) => {
                let certainty =
                    if cx.client.may_lack_login { Certainty::Possible } else { Certainty::AtMost };
                if !cx.is_excepted(None) {
                    self.shrinkage.add(cx, pattern, Deleted { keys, certainty });
                }
                return false;
            }
            Some(None) => "what SCAN returns, and the number of keys is unknown",
            // The `flush` rule has the patterns that match every key, but it may be off.
            None if pattern.is_some_and(matches_every_key) => "every key",
            None => "every key that matches a pattern",
        };
        let verb = if deletion.is_certain { "deletes" } else { "may at once expire" };
        cx.flag(pattern, format_args!("line {} of {script} {verb} {what}", deletion.line));
        true
    }

    /// After an error such as MOVED the script has not run, but after another it may have.
    fn script_reply(&self, cx: &mut RuleContext, reply: &Reply) {
        let may_be_awaited = cx.action() != Action::Block && cx.command.arg_count() > MANY_KEYS;
        if may_be_awaited
            && !reply.is_queued()
            && let Some(named) = NamedKeys::of(cx).filter(NamedKeys::are_many)
        {
            self.watch_script(cx, &named, !reply.is_error());
        }
    }

    fn watch_script(&self, cx: &mut RuleContext, named: &NamedKeys, is_certain: bool) {
        let certainty = if is_certain { Certainty::Certain } else { Certainty::Possible };
        self.watch(cx, named.example(), Deleted { keys: named.count as u64, certainty });
    }

    /// Takes the keys from the sender's budget and returns true, or else flags the command.
    fn charge(&self, cx: &mut RuleContext, key: Option<&[u8]>, keys: u64) -> bool {
        let (Limits { max_keys, period, .. }, now) = (self.limits, cx.now);
        if cx.is_excepted(None) {
            return false;
        }
        let spender = Spender::origin_of(cx.client);
        // A command that no share could admit must not draw the budget to this proxy.
        let wanted = if keys <= max_keys { keys } else { 0 };
        let taken = self.budget.spend(spender, wanted, now, |spent, share| {
            let total = spent.total(period, now) + keys;
            if total <= share.count.get().into() {
                Ok(spent.add(keys, period, now))
            } else {
                Err(total)
            }
        });
        if let Err(total) = taken {
            let (period, scope) = (humantime::format_duration(period), self.budget.scope(spender));
            let verb = if cx.runs_script() { "may" } else { "would" };
            let detail = format_args!(
                "the sender {verb} delete {total} keys in {period}, and the limit is {max_keys} {scope}"
            );
            cx.flag(key, detail);
        }
        taken.is_ok()
    }

    #[inline]
    fn watch(&self, cx: &mut RuleContext, key: Option<&[u8]>, deleted: Deleted) {
        let has_listed = || self.listed.get(Origin::fingerprint(cx.client), cx.now).is_some();
        if deleted.keys > 0
            && !cx.is_excepted(None)
            && (!key.is_some_and(is_named_like_a_job) || has_listed())
        {
            self.shrinkage.add(cx, key, deleted);
        }
    }
}

fn lists_keys(spec: &Spec) -> bool {
    spec.lists_keys() || spec.name == "SCAN"
}

/// How many keys the command deletes if they all exist.
fn named_keys(cx: &RuleContext) -> u64 {
    let mut keys = 0;
    match cx.command.spec.effect {
        Effect::Deletes(_) => keys = cx.command.key_positions().count() as u64,
        _ => cx.command.for_each_destroyed_key(cx.unix_millis(), |_| keys += 1),
    }
    keys
}

/// `None` while the command waits in a transaction.
fn deleted_keys(named: u64, reply: &Reply) -> Option<u64> {
    match reply.integer() {
        _ if reply.is_queued() => None,
        _ if reply.is_error() || reply.is_nil() => Some(0),
        Some(count) => Some(named.min(count.try_into().ok()?)),
        None => Some(named),
    }
}

#[cfg(test)]
mod tests;
