use std::time::Duration;

use crate::{
    command::{Access, Spec},
    guard::{tables::Window, *},
};

pub static RULE: Rule = Rule {
    id: "repeated-error",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A sender that gets the same error again and again",
    harm: "The work that it should do is not being done, and retries with no pause load the server.",
    fix: "Log the error in the app and remove its cause, and wait longer after each failed attempt.",
    details: "\
Errors of reads and writes are counted by command and code, for each service, or for each address and user. The finding \
gives the code and never the text, which may hold a value. The rule ignores errors that clients handle by design \
(NOSCRIPT, MOVED, ASK, REDIRECT, TRYAGAIN, BUSYGROUP), those of a server that is starting, busy, full or failing over \
(LOADING, BUSY, OOM, CLUSTERDOWN, MASTERDOWN), and the commands of a handshake.",
    example_config: "",
    bad: "1500 times: XREADGROUP GROUP mail worker-1 STREAMS orders >",
    good: "\
XGROUP CREATE orders mail $ MKSTREAM
1500 times: XREADGROUP GROUP mail worker-1 STREAMS orders >",
    settings: &[MAX_ERRORS],
    build: |settings| {
        let rate = settings.rate(&MAX_ERRORS);
        Box::new(RepeatedError { rate, errors: RecentMap::new(4096, rate.period) })
    },
};

const MAX_ERRORS: Setting = Setting {
    name: "max_errors",
    default: Value::Rate(Rate::new(1000, Duration::from_mins(1))),
    about: "The most errors with one code that one sender may get for one command",
};

const IGNORED_CODES: [&str; 11] = [
    "NOSCRIPT",
    "MOVED",
    "ASK",
    "REDIRECT",
    "TRYAGAIN",
    "BUSYGROUP",
    "LOADING",
    "BUSY",
    "OOM",
    "CLUSTERDOWN",
    "MASTERDOWN",
];

struct RepeatedError {
    rate: Rate,
    errors: RecentMap<Window>,
}

impl Check for RepeatedError {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Error.only_if(spec.access != Access::Other || spec.name.ends_with("PUBLISH"))
    }

    fn reply(&self, cx: &mut RuleContext, TimedReply { reply, .. }: &TimedReply) {
        let RuleInput { command, client, now, .. } = **cx;
        // A script puts the error of a call inside one of its own.
        let has = |text: &[u8]| memchr::memmem::find(reply.bytes(), text).is_some();
        if !reply.is_error() || has(b"respguard[") || has(b"OOM command not allowed") {
            return;
        }
        let (name, code) = (command.name(), command.error_code(reply));
        if IGNORED_CODES.contains(&code) {
            return;
        }
        let (max, period) = (self.rate.count.get(), self.rate.period);
        let id = fingerprint_of((Origin::fingerprint(client), name, code));
        if self.errors.upsert(id, now, |errors| errors.add(1, period, now)) > max.into() {
            let period = humantime::format_duration(period);
            let detail =
                format_args!("{name} failed with {code} more than {max} times in {period}");
            cx.flag(command.first_key(), detail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    fn findings(line: &str, reply: &str, gap_millis: u64) -> Vec<String> {
        let mut harness = Harness::of(&RULE, Action::Warn);
        for _ in 0..1001 {
            harness.exchange(line, reply);
            harness.now += Duration::from_millis(gap_millis);
        }
        harness.found.findings
    }

    #[test]
    fn a_flood_of_one_error_is_reported_by_its_code_alone() {
        assert_eq!(
            findings("XREADGROUP GROUP g c STREAMS s >", "-NOGROUP No such key 's'¶", 1),
            ["repeated-error warn: XREADGROUP failed with NOGROUP more than 1000 times in 1m"]
        );
        let from_script = findings(&format!("EVALSHA {} 0", "ab".repeat(20)), "-HUNTER two¶", 1);
        assert!(from_script[0].contains("failed with error more"));
    }

    #[test]
    fn expected_and_occasional_errors_are_quiet() {
        for (line, reply, gap) in [
            ("GET k", "-WRONGTYPE no¶", 100),
            ("GET k", "-MOVED 1 a:1¶", 1),
            ("GET k", "-LOADING wait¶", 1),
            ("GET k", "-ERR respguard[upstream]: down¶", 1),
            ("EVALSHA 00 0", "-NOSCRIPT none¶", 1),
            ("XGROUP CREATE s g $", "-BUSYGROUP exists¶", 1),
            ("HELLO 3", "-NOPROTO no¶", 1),
            ("CLIENT SETINFO LIB-NAME x", "-ERR unknown subcommand¶", 1),
            ("CLIENT MAINT_NOTIFICATIONS ON", "-ERR unknown subcommand¶", 1),
        ] {
            assert_eq!(findings(line, reply, gap), [""; 0], "{line} {reply}");
        }
    }
}
