use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{
    command::Spec,
    guard::{detectors::connections::OpenConnections, tables::Window, *},
};

pub static RULE: Rule = Rule {
    id: "connection-churn",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A sender that opens a connection for each request, or whose open connections only ever grow",
    harm: "Connecting costs far more than a command, and leaked connections end at maxclients, where Redis refuses every app.",
    fix: "Create one client or pool when the process starts, and share it among requests.",
    details: "\
A connection is short if it sends a command and closes within about a second. Short connections are counted for \
each service, or for each address and user. They are not counted for a few seconds after one of the sender's \
connections has failed, or has met a server that is starting or failing over. Open connections are counted for each address and user, and count as a \
leak once they are over `max_open` and have grown in five different seconds with hardly any closing. So a large pool \
that connects all at once is not reported.",
    example_config: "[rules.connection-churn]\nmax_short = \"100/min\"",
    bad: "150 connections: GET page:{n}",
    good: "150 times: GET page:{n}",
    settings: &[MAX_SHORT, MAX_OPEN],
    build: |settings| {
        let Rate { count, period } = settings.rate(&MAX_SHORT);
        Box::new(ConnectionChurn {
            max_short: count.get().into(),
            period,
            max_open: settings.number(&MAX_OPEN),
            short: RecentMap::new(4096, period),
            failed: RecentMap::new(4096, RECONNECT_TIME),
            open: Mutex::default(),
        })
    },
};

const MAX_SHORT: Setting = Setting {
    name: "max_short",
    default: Value::Rate(Rate::new(1000, Duration::from_mins(1))),
    about: "The most short connections from one sender",
};
const MAX_OPEN: Setting = Setting {
    name: "max_open",
    default: Value::Count(500),
    about: "From this many open connections, steady growth is reported",
};

/// In how many different seconds a leak must have grown.
const MIN_STEPS: u32 = 5;
/// For this long after a failure, a pool may open short connections to look for a server.
const RECONNECT_TIME: Duration = Duration::from_secs(3);
/// Clients answer these errors by closing the connection and opening another.
const UNAVAILABLE: [&[u8]; 5] = [b"READONLY", b"LOADING", b"MASTERDOWN", b"CLUSTERDOWN", b"BUSY"];

struct ConnectionChurn {
    max_short: u64,
    period: Duration,
    max_open: u64,
    short: RecentMap<Window>,
    /// The hosts that have lost their server. A connection that never logged in has no user or service.
    failed: RecentMap<()>,
    open: Mutex<OpenConnections<Trend>>,
}

/// How a host's open connections have grown since they last fell by a tenth.
#[derive(Default)]
struct Trend {
    peak: u64,
    steps: u32,
    next_step: Option<Instant>,
    reported: u64,
}

impl Check for ConnectionChurn {
    fn triggers(&self, _: &Spec) -> Vec<Trigger> {
        vec![Trigger::Connection, Trigger::Error]
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        if timed.reply.error_code().is_some_and(|code| UNAVAILABLE.contains(&code)) {
            self.failed.insert(host(cx.client), (), cx.now);
        }
    }

    fn connection(&self, cx: &mut RuleContext, event: ConnectionEvent) {
        let RuleInput { client, now, .. } = **cx;
        if matches!(event, ConnectionEvent::Failed | ConnectionEvent::ServerFull) {
            return self.failed.insert(host(client), (), now);
        }
        if let ConnectionEvent::Closed { commands, was_established: false } = event {
            let add = |short: &mut Window| short.add(1, self.period, now);
            if commands > 0
                && self.failed.get(host(client), now).is_none()
                && self.short.upsert(Origin::fingerprint(client), now, add) > self.max_short
            {
                let (max, period) = (self.max_short, humantime::format_duration(self.period));
                cx.flag(
                    None,
                    format_args!(
                        "the sender opened more than {max} short connections to this proxy in {period}"
                    ),
                );
            }
            return;
        }
        let mut open = self.open.lock();
        let Some((count, trend)) = open.record(client, Origin::host_of, event) else { return };
        if trend.is_leak(count, self.max_open, now) {
            drop(open);
            cx.flag(
                None,
                format_args!(
                    "the sender's open connections to this proxy have grown to {count}, and hardly any close"
                ),
            );
        }
    }
}

fn host(client: &Client) -> u64 {
    fingerprint_of(client.address.map(|address| address.ip().to_canonical()))
}

impl Trend {
    /// Takes the new count. It returns true once for each tenth by which a leak grows.
    fn is_leak(&mut self, count: u64, max_open: u64, now: Instant) -> bool {
        if count < self.peak - self.peak / 10 {
            *self = Self { peak: count, ..Self::default() };
        } else if count > self.peak {
            self.peak = count;
            if self.next_step.is_none_or(|next| now >= next) {
                (self.steps, self.next_step) = (self.steps + 1, Some(now + Duration::from_secs(1)));
            }
        }
        let is_leak =
            self.steps >= MIN_STEPS && count > max_open.max(self.reported + self.reported / 10);
        if is_leak {
            self.reported = count;
        }
        is_leak
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn only_many_short_connections_that_send_commands_count() {
        for (commands, was_established, gap, findings) in
            [(1, false, 10, 500), (1, false, 100, 0), (0, false, 10, 0), (1, true, 10, 0)]
        {
            let mut harness = Harness::of(&RULE, Action::Warn);
            for id in 0..1500 {
                harness.connection(id, ConnectionEvent::Closed { commands, was_established });
                harness.now += Duration::from_millis(gap);
            }
            assert_eq!(
                harness.found.findings.len(),
                findings,
                "{commands} {was_established} {gap}"
            );
        }
    }

    #[test]
    fn a_pool_that_looks_for_its_server_is_not_blamed() {
        let failures: [fn(&mut Harness); 3] = [
            |harness| harness.connection(0, ConnectionEvent::Failed),
            |harness| drop(harness.exchange("SET k v", "-READONLY replica¶")),
            |harness| drop(harness.exchange("PING", "-LOADING wait¶")),
        ];
        for fail in failures {
            let mut harness = Harness::of(&RULE, Action::Warn);
            for id in 0..4000 {
                assert!(id > 3000 || harness.found.findings.is_empty());
                if id <= 2000 && id % 100 == 0 {
                    fail(&mut harness);
                }
                let event = ConnectionEvent::Closed { commands: 2, was_established: false };
                harness.connection(id, event);
                harness.now += Duration::from_millis(10);
            }
            assert!(!harness.found.findings.is_empty(), "churn counts again after the failure");
        }
    }

    #[test]
    fn a_leak_grows_for_a_while_and_closes_little() {
        // Each connection closes once `kept` newer ones are open.
        for (gap, kept, is_leak) in [(10, 9999, true), (1, 9999, false), (10, 400, false)] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            for id in 0..1000_u64 {
                harness.connection(id, ConnectionEvent::Established);
                if let Some(old) = id.checked_sub(kept) {
                    harness.connection(
                        old,
                        ConnectionEvent::Closed { commands: 9, was_established: true },
                    );
                }
                harness.now += Duration::from_millis(gap);
            }
            assert_eq!(!harness.found.findings.is_empty(), is_leak, "{gap} {kept}");
        }
    }
}
