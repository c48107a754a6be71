use std::time::{Duration, Instant};

use crate::{
    command::{Role, ScriptRole, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "script-churn",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A client that keeps sending new scripts, as when values are pasted into the source",
    harm: "Redis compiles and caches each one, outside maxmemory's eviction, and a pasted value can inject Lua.",
    fix: "Keep the source constant, and pass the values in KEYS and ARGV.",
    details: "\
New scripts are counted for each address and user, over all their connections. Sending the same text again is \
fine, and the default leaves room for libraries: BullMQ has about 55 scripts.",
    example_config: "",
    bad: r#"250 times: EVAL "return redis.call('GET', 'user:{n}')" 0"#,
    good: r#"250 times: EVAL "return redis.call('GET', KEYS[1])" 1 user:{n}"#,
    settings: &[MAX_SCRIPTS, WINDOW],
    build: |settings| {
        let window = settings.time(&WINDOW);
        Box::new(ScriptChurn {
            max_scripts: settings.number(&MAX_SCRIPTS),
            window,
            known: RecentMap::new(8192, Duration::from_secs(24 * 3600)),
            senders: RecentMap::new(4096, window),
        })
    },
};

const MAX_SCRIPTS: Setting = Setting {
    name: "max_scripts",
    default: Value::Count(200),
    about: "The most new scripts from one sender within the window",
};
const WINDOW: Setting = Setting {
    name: "window",
    default: Value::Time(Duration::from_secs(3600)),
    about: "How long new scripts are counted together",
};

struct ScriptChurn {
    max_scripts: u64,
    window: Duration,
    known: RecentMap<()>,
    /// When the sender's window began, and its new scripts since.
    senders: RecentMap<(Instant, u64)>,
}

impl Check for ScriptChurn {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Request
            .only_if(matches!(spec.role, Role::Script(ScriptRole::Eval | ScriptRole::Load)))
    }

    fn request(&self, cx: &mut RuleContext) {
        let RuleInput { client, now, script: Some(script), .. } = **cx else { return };
        if self.known.update(fingerprint_of(script.sha), now, |known| known.replace(())).is_some() {
            return;
        }
        let sender = fingerprint_of((client.address.map(|address| address.ip()), &client.user));
        let count = self.senders.update(sender, now, |entry| {
            entry.take_if(|(since, _)| now.saturating_duration_since(*since) > self.window);
            let (_, count) = entry.get_or_insert((now, 0));
            *count += 1;
            *count
        });
        if count > self.max_scripts {
            cx.flag(None, format_args!("the client has sent {count} different scripts"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    fn flagged(harness: &mut Harness, scripts: std::ops::Range<u64>) -> usize {
        let send = |&n: &u64| {
            harness.client.id = n;
            harness.flags(&format!("EVAL return({n}) 0"))
        };
        scripts.filter(send).count()
    }

    #[test]
    fn only_new_text_counts_for_its_own_sender_and_window() {
        let mut harness = Harness::of(&RULE, Action::Warn);
        assert_eq!(flagged(&mut harness, 0..200), 0);
        assert_eq!(flagged(&mut harness, 0..203), 3);
        harness.now += Duration::from_secs(3601);
        assert_eq!(flagged(&mut harness, 0..400), 0);
        harness.client.user = Some("other".into());
        assert_eq!(flagged(&mut harness, 400..500), 0);
    }
}
