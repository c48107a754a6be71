use std::time::Duration;

use crate::{
    command::{Command, Effect, Role, Spec},
    guard::{
        script::matches_every_key,
        shrinkage::{Deleted, Limits, Shrinkage},
        window::Window,
        *,
    },
    resp::Reply,
};

pub static RULE: Rule = Rule {
    id: "mass-delete",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "One sender deleting a large number of keys",
    harm: "A wrong pattern or a wrong server erases live data in seconds, on the replicas too.",
    fix: "If this is intended, delete more slowly, raise max_keys in [rules.mass-delete], or add an [[allow]] entry for these keys.",
    details: "\
The rule counts the keys that DEL, UNLINK, GETDEL, DELEX and an expiry in the past delete, and the declared keys of \
a script that deletes. A sender is a service, or else an address and a user, across all its connections to one proxy.

With `warn`, a sender that goes over `max_keys` makes the rule read DBSIZE twice, three seconds apart. It reports \
if the database has lost more than `max_keys` and at least `min_share`, or if DBSIZE fails. So it is quiet about \
invalidation that new keys make up for, and about clearing a small cache. It also ignores keys that are named like a \
queue's jobs, unless the sender has just used SCAN or KEYS. On a cluster it reads the size of each node, and divides \
`max_keys` among the nodes on which the sender deletes.

With `block`, `max_keys` is a hard limit in every stretch of its period, for all nodes of a cluster together, and a command that would exceed it is \
refused whole. Keys that turn out not to exist do not count. A script's declared keys count once in a period, and \
not at all if they are named like a lock. Exempt busy caches and queues with `[[allow]]` entries by `key`.

`respguard restore` brings back deleted keys that `[undo]` covers.

A script that deletes whatever KEYS or a full SCAN returns for a pattern is always reported, or refused, since its \
keys cannot be counted. A script whose calls are unknown counts only if it declares more than 100 keys.",
    example_config: "[rules.mass-delete]\nmax_keys = \"100/min\"",
    bad: "500 times: SET session:{n} data\n500 times: DEL session:{n}",
    good: "500 times: SET session:{n} data\n20 times: DEL session:{n}",
    settings: &[MAX_KEYS, MIN_SHARE],
    build: |settings| {
        let Rate { count, period } = settings.rate(&MAX_KEYS);
        let (max_keys, min_share) = (count.get().into(), settings.number(&MIN_SHARE));
        let limits = Limits { max_keys, period, min_share };
        Box::new(MassDelete {
            limits,
            shrinkage: Shrinkage::new(limits),
            budgets: RecentMap::new(16_384, period * 2),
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

/// A script that declares more keys than this most likely deletes them all, if it deletes any.
const MANY_KEYS: usize = 100;

struct MassDelete {
    limits: Limits,
    shrinkage: Shrinkage,
    budgets: RecentMap<Window>,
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
            self.charge(cx, keys);
        } else if !sees_reply {
            self.watch(cx, Deleted { keys, is_certain: true });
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
            self.watch(cx, Deleted { keys, is_certain: true });
        } else if keys < named && !cx.is_excepted(None) {
            self.budgets.modify(budget_id(cx.client), cx.now, |spent| spent.subtract(named - keys));
        }
    }
}

impl MassDelete {
    fn script(&self, cx: &mut RuleContext) {
        let RuleInput { command, client, now, script: Some(script), .. } = **cx else { return };
        for (line, pattern) in script.pattern_deletes(command) {
            // The `flush` rule has the patterns that match every key, but it may be off.
            if pattern.is_none_or(|pattern| pattern.iter().any(|byte| b"*?[".contains(byte))) {
                let which = if pattern.is_some_and(matches_every_key) {
                    ""
                } else {
                    " that matches a pattern"
                };
                let detail = format_args!("line {line} of {script} deletes every key{which}");
                return cx.flag(pattern, detail);
            }
        }
        if !script_may_delete(cx) {
            return;
        }
        let has_many_keys = has_many_keys(&command);
        if cx.action() != Action::Block {
            if has_many_keys && client.replies == Replies::Counted {
                return cx.watch_reply();
            }
            let keys = command.key_positions().count() as u64;
            let is_certain = has_many_keys && !client.may_lack_login;
            return self.watch(cx, Deleted { keys, is_certain });
        }
        let ids = || {
            let keys = command.keys().filter(|key| has_many_keys || !is_named_like_a_lock(key));
            keys.map(|key| fingerprint_of((budget_id(client), client.db, key)))
        };
        let new = ids().filter(|&id| self.script_keys.get(id, now).is_none()).count();
        if new > 0 && self.charge(cx, new as u64) {
            ids().for_each(|id| _ = self.script_keys.insert_new(id, (), now));
        }
    }

    /// After an error such as MOVED the script has not run, but after another it may have.
    fn script_reply(&self, cx: &mut RuleContext, reply: &Reply) {
        let was_awaited = cx.action() != Action::Block && has_many_keys(&cx.command);
        if was_awaited && !reply.is_queued() && script_may_delete(cx) {
            let keys = cx.command.key_positions().count() as u64;
            self.watch(cx, Deleted { keys, is_certain: !reply.is_error() });
        }
    }

    /// Takes the keys from the sender's budget and returns true, or else flags the command.
    fn charge(&self, cx: &mut RuleContext, keys: u64) -> bool {
        let (Limits { max_keys, period, .. }, now) = (self.limits, cx.now);
        if cx.is_excepted(None) {
            return false;
        }
        let total = self.budgets.upsert(budget_id(cx.client), now, |spent| {
            let total = spent.total(period, now) + keys;
            if total <= max_keys { spent.add(keys, period, now) } else { total }
        });
        if total > max_keys {
            let period = humantime::format_duration(period);
            let detail = format_args!(
                "the sender would delete {total} keys in {period}, and the limit is {max_keys}"
            );
            cx.flag(cx.command.first_key(), detail);
        }
        total <= max_keys
    }

    #[inline]
    fn watch(&self, cx: &mut RuleContext, deleted: Deleted) {
        let Some(key) = cx.command.first_key().filter(|_| deleted.keys > 0) else { return };
        let has_listed = || self.listed.get(Origin::fingerprint(cx.client), cx.now).is_some();
        if !cx.is_excepted(None) && (!is_named_like_a_job(key) || has_listed()) {
            self.shrinkage.add(cx, key, deleted);
        }
    }
}

fn has_many_keys(command: &Command) -> bool {
    command.key_positions().nth(MANY_KEYS).is_some()
}

fn script_may_delete(cx: &RuleContext) -> bool {
    let RuleInput { command, script: Some(script), .. } = **cx else { return false };
    let has_many_keys = has_many_keys(&command);
    let deletes = |called: Option<&Spec>| {
        called.map_or(has_many_keys, |spec| matches!(spec.effect, Effect::Deletes(_)))
    };
    let may_delete = script.calls(command).any(|(_, called)| deletes(called))
        || (has_many_keys && script.analysis.unchecked.is_some());
    may_delete && script.may_write(command)
}

fn lists_keys(spec: &Spec) -> bool {
    spec.lists_keys() || spec.name == "SCAN"
}

/// Clients that may not be logged in share a separate budget, so that they cannot use up a user's.
fn budget_id(client: &Client) -> u64 {
    fingerprint_of((Origin::fingerprint(client), client.may_lack_login))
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
