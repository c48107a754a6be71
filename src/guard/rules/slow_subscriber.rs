use std::{sync::Arc, time::Duration};

use crate::{
    command::Spec,
    guard::{
        detectors::info::{Reading, ServerCounter, server},
        *,
    },
};

pub static RULE: Rule = Rule {
    id: "slow-subscriber",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A subscriber that Redis disconnects because its messages exceed the output limit",
    harm: "It loses every message until it has subscribed again, and most clients reconnect without an error.",
    fix: "Read messages faster or publish smaller ones, and use a stream for those that must not be lost.",
    details: "\
When the server closes a subscriber's connection, the rule [reads INFO](managed.md), and reports if \
the count of such disconnections has risen. Where the server is too old to count them, or INFO is refused, it also \
reports a subscriber that was killed, and says that the cause is unknown.",
    example_config: "",
    bad: r#"on the server: CONFIG SET client-output-buffer-limit "pubsub 256kb 0 0"
SUBSCRIBE news
on the server: EVAL "for i = 1, 64 do redis.call('PUBLISH', 'news', ARGV[1]) end" 0 {8kb}
wait 1s"#,
    good: r#"on the server: CONFIG SET client-output-buffer-limit "pubsub 256kb 0 0"
SUBSCRIBE news
on the server: PUBLISH news article:7
wait 1s"#,
    settings: &[],
    build: |_| {
        Box::new(SlowSubscriber {
            disconnections: ServerCounter::new("client_output_buffer_limit_disconnections"),
            checked: RecentMap::new(1024, Duration::from_secs(1)),
            risen: Arc::new(RecentMap::new(1024, Duration::from_secs(2))),
        })
    },
};

struct SlowSubscriber {
    disconnections: ServerCounter,
    /// The origins that have just caused a check.
    checked: RecentMap<()>,
    /// The servers whose count has just risen. One message can disconnect several apps, and only
    /// the first check sees the rise.
    risen: Arc<RecentMap<()>>,
}

impl Check for SlowSubscriber {
    fn triggers(&self, _: &Spec) -> Vec<Trigger> {
        vec![Trigger::Connection]
    }

    fn connection(&self, cx: &mut RuleContext, event: ConnectionEvent) {
        let (server, now) = (server(cx.client), cx.now);
        let sender = || fingerprint_of((server, Origin::fingerprint(cx.client)));
        if event != ConnectionEvent::SubscriberDropped
            || !self.checked.insert_new(sender(), (), now)
        {
            return;
        }
        let risen = self.risen.clone();
        self.disconnections.read_later(cx, None, Duration::ZERO, move |read| {
            let reading = read();
            if let Reading::First(1..) | Reading::RoseBy(1..) = reading {
                risen.insert(server, (), now);
            }
            let cause = match reading {
                Reading::Unknown => {
                    "and does not say whether its output limit was the cause".into()
                }
                Reading::First(count @ 1..) => {
                    format!("and has closed {count} for the output limit since it started")
                }
                _ => risen
                    .get(server, now)
                    .map(|()| "because it exceeded the output limit".into())?,
            };
            Some(format!("Redis closed a subscriber's connection, {cause}"))
        });
    }
}

#[cfg(test)]
mod tests {
    use redis_protocol::resp2::types::OwnedFrame;

    use super::*;
    use crate::guard::testing::Harness;

    fn count(count: u32) -> Option<OwnedFrame> {
        let info = format!("client_output_buffer_limit_disconnections:{count}\r\n");
        Some(OwnedFrame::BulkString(info.into()))
    }

    #[test]
    fn the_servers_count_tells_the_output_limit_from_a_kill_or_a_restart() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        for (seconds, service, info, ending) in [
            (9, "chat", count(0), None),
            (9, "chat", count(2), Some("because it exceeded the output limit")),
            (0, "mail", count(2), Some("because it exceeded the output limit")),
            (9, "chat", count(2), None),
            (9, "chat", None, None),
            (9, "chat", count(1), Some("has closed 1 for the output limit since it started")),
            (9, "chat", Some(OwnedFrame::Error("NOPERM".into())), Some("was the cause")),
        ] {
            harness.now += Duration::from_secs(seconds);
            harness.client.service = Some(service.into());
            (0..9).for_each(|id| harness.connection(id, ConnectionEvent::SubscriberDropped));
            harness.answer_checks_in_turn(&[info]);
            let finding = harness.found.findings.pop();
            assert_eq!(finding.is_some(), ending.is_some(), "{finding:?}");
            assert!(finding.zip(ending).is_none_or(|(text, ending)| text.ends_with(ending)));
        }
    }
}
