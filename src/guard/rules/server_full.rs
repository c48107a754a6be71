use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::{
    command::{Access, Change, Effect, Role, Spec},
    guard::{detectors::connections::OpenConnections, *},
};

pub static RULE: Rule = Rule {
    id: "server-full",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "Redis refuses writes because it is out of memory, or connections because it has reached maxclients",
    harm: "Every app that shares the server fails, not only the one that filled it.",
    fix: "Give the largest writer's keys an expiry, or shrink the largest holder's pool; `respguard scan` shows what fills the memory.",
    details: "\
The finding's sender is a client that was refused. Its text names the likely cause: the sender and key shape with \
the most bytes written lately, and those with the most bytes written without an expiry, which a `volatile-` policy \
cannot evict; or the sender with the most open connections. The figures cover only this proxy's clients, and the \
bytes are estimated from a sample.",
    example_config: "",
    bad: "on the server: CONFIG SET maxmemory 4mb\n40 times: SET report:{n} {256kb}",
    good: "\
on the server: CONFIG SET maxmemory 16mb
on the server: CONFIG SET maxmemory-policy allkeys-lru
100 times: SET report:{n} {256kb}",
    settings: &[],
    build: |_| Box::new(ServerFull::default()),
};

#[derive(Default)]
struct ServerFull {
    writers: Mutex<Writers>,
    connections: Mutex<OpenConnections<()>>,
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
            let cause = fmt::from_fn(|f| self.writers.lock().describe(f));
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

        let mut writers = self.writers.lock();
        let writer = writers.entry(client, key, now);
        if writer.bytes == 0 || writer.client_name != client.name {
            writer.client_name = client.name.clone().filter(|_| writer.bytes == 0);
        }
        writer.bytes += bytes;
        match change {
            _ if command.spec.effect == Effect::Expires => writer.expires_later = true,
            Change::Updated | Change::Replaced if !has_policy => writer.lasting_bytes += bytes,
            _ => {}
        }
    }

    fn connection(&self, cx: &mut RuleContext, event: ConnectionEvent) {
        if event != ConnectionEvent::ServerFull {
            self.connections.lock().record(cx.client, Origin::of, event);
            return;
        }
        let cause = fmt::from_fn(|f| {
            let connections = self.connections.lock();
            let Some((origin, count)) = connections.largest() else { return Ok(()) };
            write!(
                f,
                "; {origin} holds {count} of this proxy's {} connections",
                connections.total()
            )
        });
        cx.flag(None, format_args!("Redis has reached maxclients and refuses connections{cause}"));
    }
}

/// The bytes that each origin has written to each key shape.
#[derive(Default)]
struct Writers {
    folder: ShapeFolder,
    table: HashMap<(Origin, String), Writer>,
    halved: Option<Instant>,
}

#[derive(Default)]
struct Writer {
    /// The client name, if all these writes came with the same one.
    client_name: Option<Arc<str>>,
    bytes: u64,
    /// Those that were written with no expiry.
    lasting_bytes: u64,
    /// It also sends EXPIRE for keys of this shape.
    expires_later: bool,
}

impl Writers {
    const MAX_ENTRIES: usize = 512;
    /// Older writes count for less, since their keys may be gone.
    const HALF_LIFE: Duration = Duration::from_hours(1);

    fn entry(&mut self, client: &Client, key: &[u8], now: Instant) -> &mut Writer {
        if now.saturating_duration_since(*self.halved.get_or_insert(now)) >= Self::HALF_LIFE {
            self.halved = Some(now);
            for writer in self.table.values_mut() {
                (writer.bytes, writer.lasting_bytes) = (writer.bytes / 2, writer.lasting_bytes / 2);
            }
        }
        if self.table.len() >= Self::MAX_ENTRIES {
            let mut entries: Vec<_> = self.table.drain().collect();
            entries.sort_unstable_by_key(|(_, writer)| writer.bytes);
            self.table.extend(entries.into_iter().skip(Self::MAX_ENTRIES / 2));
        }
        self.table.entry((Origin::of(client), self.folder.shape(key))).or_default()
    }

    fn describe(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let total: u64 = self.table.values().map(|writer| writer.bytes).sum();
        let mut name_largest = |what: &str, bytes: fn(&Writer) -> u64| {
            let largest = self.table.iter().max_by_key(|(_, writer)| bytes(writer));
            let Some(((origin, shape), writer)) = largest.filter(|(_, it)| bytes(it) > 0) else {
                return Ok(());
            };
            let (shape, percent) =
                (self.folder.refold(shape), bytes(writer) / (total / 100).max(1));
            write!(f, "; {origin}")?;
            if let (Origin::Host(..), Some(name)) = (origin, &writer.client_name) {
                write!(f, " (client {})", name.escape_debug())?;
            }
            write!(f, " wrote the most{what}, to {shape} ({}% of all bytes)", percent.min(100))
        };
        name_largest("", |writer| writer.bytes)?;
        name_largest(" without an expiry", |it| if it.expires_later { 0 } else { it.lasting_bytes })
    }
}

#[cfg(test)]
mod tests {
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
              service shop wrote the most, to page:{id} (52% of all bytes); \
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
                .ends_with("service jobs holds 6 of this proxy's 9 connections")
        );
    }
}
