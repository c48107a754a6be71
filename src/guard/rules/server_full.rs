use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    command::{Access, Change, Effect, Role, Spec},
    guard::{
        detectors::{
            culprits::Culprits,
            info::{Reading, ServerCounter},
            writers::WriterId,
        },
        *,
    },
};

pub static RULE: Rule = Rule {
    id: "server-full",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "Redis refuses writes or evicts keys because it is out of memory, or refuses connections because it has reached maxclients",
    harm: "Every app that shares the server fails or loses keys, not only the one that filled it.",
    fix: "For memory, give the largest writer's keys an expiry or a server of their own; `respguard scan` shows what fills it. For connections, shrink the largest holder's pool, or set limits.upstream_connections.",
    details: "\
After a refusal, the finding's sender is the client that was refused, and its text names the likely cause: who wrote \
the most bytes, and the most without an expiry, which a `volatile-` policy cannot evict; or who holds the most \
connections. The figures cover this proxy's clients, or with [a store](fleet.md) the fleet's. Bytes are sampled.

For evictions, the sender is the one that wrote the most in the last five minutes. They are [read from INFO](managed.md) \
after it has written a megabyte. One sender with one key shape evicts only its own keys, and is \
not reported. For a larger cache that is meant to evict, add an `[[allow]]` entry for its keys.",
    example_config: "",
    bad: "on the server: CONFIG SET maxmemory 4mb\n40 times: SET report:{n} {256kb}",
    good: "\
on the server: CONFIG SET maxmemory 16mb
on the server: CONFIG SET maxmemory-policy allkeys-lru
100 times: SET report:{n} {256kb}",
    settings: &[],
    build: |_| {
        Box::new(ServerFull {
            culprits: Arc::default(),
            evictions: ServerCounter::new("evicted_keys"),
        })
    },
};

/// A writer causes a check for evictions once it has written this much, and at most one for each delay.
const CHECK_AFTER_BYTES: u64 = 1 << 20;
const CHECK_DELAY: Duration = Duration::from_secs(3);

struct ServerFull {
    culprits: Arc<Culprits>,
    evictions: ServerCounter,
}

impl Check for ServerFull {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let shrinks = spec.removes_elements() || matches!(spec.effect, Effect::Deletes(_));
        let mut triggers = match spec.access {
            Access::Write if !shrinks => vec![Trigger::Error, Trigger::Sample],
            _ => Trigger::Error.only_if(spec.role == Role::Exec),
        };
        triggers.push(Trigger::Connection);
        triggers
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        // A script or EXEC puts this text inside an error of its own.
        const OUT_OF_MEMORY: &[u8] = b"OOM command not allowed";
        let reply = timed.reply;
        if reply.is_error() && memchr::memmem::find(reply.bytes(), OUT_OF_MEMORY).is_some() {
            let now = cx.now;
            let cause = clause(|| self.culprits.largest_writers(now));
            cx.flag(None, format_args!("Redis is out of memory and refuses writes{cause}"));
        }
    }

    fn sample(&self, cx: &mut RuleContext, timed: &TimedReply, weight: u32) {
        let RuleInput { command, client, now, .. } = **cx;
        let Some(key) = command.first_key().filter(|_| !timed.reply.is_error()) else { return };
        let mut change = None;
        command.for_each_change(Some(&timed.reply), |_, it| change = change.or(Some(it)));
        let Some(change) = change else { return };
        let bytes = command.sent_size().saturating_mul(weight as usize) as u64;
        let has_policy = cx.ttls.covering(client.db, key).is_some();

        let mut writers = self.culprits.writers.lock();
        let id = writers.id(client, key);
        let writer = writers.add(id.clone(), client, bytes, now);
        match change {
            _ if command.spec.effect == Effect::Expires => writer.expires_later = true,
            Change::Updated | Change::Replaced if !has_policy => writer.lasting_bytes += bytes,
            _ => {}
        }
        if writer.unchecked_bytes >= CHECK_AFTER_BYTES
            && writer.checked.is_none_or(|due| now >= due)
        {
            (writer.unchecked_bytes, writer.checked) = (0, Some(now + CHECK_DELAY));
            drop(writers);
            self.check_evictions(cx, key, id);
        }
    }

    fn connection(&self, cx: &mut RuleContext, event: ConnectionEvent) {
        if event != ConnectionEvent::ServerFull {
            self.culprits.connections.lock().record(cx.client, Origin::of, event);
            return;
        }
        let now = cx.now;
        let cause = clause(|| self.culprits.largest_holder(now));
        cx.flag(None, format_args!("Redis has reached maxclients and refuses connections{cause}"));
    }

    fn tallies(&self, now: Instant) -> Option<Tallies> {
        Some(self.culprits.tallies(now))
    }

    fn set_other_tallies(&self, others: Vec<Tallies>) {
        self.culprits.others.set(others);
    }
}

impl ServerFull {
    fn check_evictions(&self, cx: &mut RuleContext, key: &[u8], id: WriterId) {
        if self.evictions.is_refused(cx) {
            return;
        }
        if !self.evictions.has_read(cx) {
            self.evictions.read_later(cx, Some(key), Duration::ZERO, |read| {
                read();
                None
            });
        }
        let (culprits, due) = (self.culprits.clone(), cx.now + CHECK_DELAY);
        self.evictions.read_later(cx, Some(key), CHECK_DELAY, move |read| {
            let cause = culprits.writer_if_busiest(&id, due)?;
            let Reading::RoseBy(keys @ 1..) = read() else { return None };
            Some(format!(
                "Redis is out of memory and evicts keys, {keys} since the last check; {cause}"
            ))
        });
    }
}

/// The cause is worked out only for the few occurrences whose text is shown.
fn clause(cause: impl Fn() -> Option<String>) -> impl fmt::Display {
    fmt::from_fn(move |f| cause().map_or(Ok(()), |cause| write!(f, "; {cause}")))
}

#[cfg(test)]
mod tests {
    use redis_protocol::resp2::types::OwnedFrame;

    use super::*;
    use crate::guard::testing::Harness;

    const OOM: &str = "-OOM command not allowed when used memory > 'maxmemory'.¶";

    #[test]
    fn the_finding_names_the_writer_of_keys_that_cannot_be_evicted() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        let page = "x".repeat(200);
        for n in 0..600 {
            harness.client.service = Some("shop".into());
            harness.exchange(&format!("SET page:{n} {page} EX 60"), "+OK¶");
            harness.exchange(&format!("HSET cart:{n} items {}", &page[..100]), ":1¶");
            harness.exchange(&format!("EXPIRE cart:{n} 60"), ":1¶");
            harness.client.service = Some("tags".into());
            harness.exchange(&format!("SADD tag:{n} page:{n}"), ":1¶");
        }
        harness.exchange("SET k v", "-ERR syntax error¶");
        harness.exchange("SET k v", OOM);
        assert_eq!(
            harness.found.findings,
            ["server-full warn: Redis is out of memory and refuses writes; \
              through this proxy, service shop wrote the most, to page:{id} (52% of all bytes); \
              service tags wrote the most without an expiry, to tag:{id} (8% of all bytes)"]
        );
    }

    #[test]
    fn a_refused_connection_names_who_holds_the_most() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        for id in 0..10 {
            harness.client.service = Some(if id < 3 { "shop" } else { "jobs" }.into());
            harness.connection(id, ConnectionEvent::Established);
        }
        harness.connection(9, ConnectionEvent::Closed { commands: 1, was_established: true });
        harness.connection(10, ConnectionEvent::ServerFull);
        assert!(
            harness.found.findings[0]
                .ends_with("service jobs holds 6 of the 9 connections to this proxy")
        );
    }

    #[test]
    fn only_new_evictions_on_a_shared_server_are_reported() {
        let evicted =
            |keys| Some(OwnedFrame::BulkString(format!("evicted_keys:{keys}\r\n").into()));
        for (is_shared, after, is_reported) in
            [(true, 900, true), (true, 500, false), (true, 7, false), (false, 900, false)]
        {
            let mut harness = Harness::of(&RULE, Action::Warn);
            if is_shared {
                harness.exchange("SET session:1 data", "+OK¶");
            }
            harness.weight = 10_000;
            (0..50).for_each(|n| drop(harness.exchange(&format!("SET page:{n} html"), "+OK¶")));
            harness.answer_checks_in_turn(&[evicted(500), evicted(after)]);
            let expected = "server-full warn: Redis is out of memory and evicts keys, 400 since the last check; \
                through this proxy, a Unix socket wrote the most lately, to page:{id} (100% of all bytes)";
            assert_eq!(harness.found.findings, Vec::from_iter(is_reported.then_some(expected)));
        }
    }
}
