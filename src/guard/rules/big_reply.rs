use crate::{
    command::{Access, Spec},
    guard::*,
    resp::Reply,
};

pub static RULE: Rule = Rule {
    id: "big-reply",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A very large reply, as from HGETALL, SMEMBERS or LRANGE 0 -1 on a collection that has grown",
    harm: "Other clients wait while Redis builds it, and the wait grows with the data.",
    fix: "Read in pages, with HSCAN, SSCAN, ZSCAN or a bounded range, or split the key.",
    details: "\
The rule judges the reply, since reading a whole collection is fine while it is small. A field and its value \
are two elements. Pages of the SCAN family and of streams are judged by their bytes alone. Replies about the \
server, such as those to INFO and COMMAND, are not judged.",
    example_config: "",
    bad: "12000 times: RPUSH feed {n}\nLRANGE feed 0 -1",
    good: "12000 times: RPUSH feed {n}\nLRANGE feed 0 99",
    settings: &[MAX_SIZE, MAX_ELEMENTS],
    build: |settings| {
        Box::new(BigReply {
            max_size: settings.number(&MAX_SIZE) as usize,
            max_elements: settings.number(&MAX_ELEMENTS),
        })
    },
};

const MAX_SIZE: Setting =
    Setting { name: "max_size", default: Value::Bytes(1 << 20), about: "The largest reply" };
const MAX_ELEMENTS: Setting = Setting {
    name: "max_elements",
    default: Value::Count(10_000),
    about: "The most elements in a reply",
};

struct BigReply {
    max_size: usize,
    max_elements: u64,
}

impl Check for BigReply {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let returns_data = matches!(spec.access, Access::Read | Access::Write);
        Trigger::LargeReply { bytes: self.max_size, elements: self.max_elements }
            .only_if(returns_data && !spec.lists_keys())
    }

    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        let (command, Reply { size, element_count, .. }) = (cx.command, timed.reply);
        let is_page = || command.name().ends_with("SCAN") || command.name().starts_with('X');
        if element_count > self.max_elements && !is_page() {
            cx.flag(command.first_key(), format_args!("the reply has {element_count} elements"));
        } else if size > self.max_size {
            cx.flag(command.first_key(), format_args!("the reply has {size} bytes"));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn only_data_over_a_limit_counts() {
        for (words, size, elements, findings) in [
            (&["SMEMBERS", "k"][..], 90_000, 10_001, 1),
            (&["SMEMBERS", "k"], 1 << 20, 10_000, 0),
            (&["GET", "k"], (1 << 20) + 1, 0, 1),
            (&["HSCAN", "k", "0", "COUNT", "5000"], 90_000, 10_040, 0),
            (&["XRANGE", "k", "-", "+"], 2 << 20, 90_000, 1),
            (&["COMMAND", "DOCS"], 2 << 20, 90_000, 0),
            (&["EXEC"], 2 << 20, 90_000, 0),
        ] {
            let mut harness = Harness::of(&RULE, Action::Warn);
            let reply = Reply::measured(b"*", size, elements);
            harness.judge(words, Some(TimedReply { reply, latency: Duration::ZERO }));
            assert_eq!(harness.found.findings.len(), findings, "{words:?}");
        }
    }
}
