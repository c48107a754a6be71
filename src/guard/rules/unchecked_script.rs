use crate::{
    command::{Role, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "unchecked-script",
    default: Action::Warn,
    actions: &[Action::Warn],
    summary: "A script whose text the proxy has not seen or cannot analyse",
    harm: "The flush and unbounded-script rules cannot vouch for it.",
    fix: "Send SCRIPT FLUSH at a quiet time, so that clients load their scripts again through the proxy.",
    details: "\
Clients that try EVALSHA first never send the text of a script that Redis already has. The proxy reads \
code back where the server can (FUNCTION LIST WITHCODE, Valkey's SCRIPT SHOW), and never fakes \
NOSCRIPT. A client has one finding, not one for each SHA.",
    example_config: "",
    bad: r#"EVAL "return loadstring(ARGV[1])()" 0 "return 1""#,
    good: r#"EVAL "return tonumber(ARGV[1])" 0 1"#,
    settings: &[],
    build: |_| Box::new(UncheckedScript),
};

struct UncheckedScript;

impl Check for UncheckedScript {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.role {
            Role::Script(_) => vec![Trigger::Request, Trigger::Watched],
            _ => Vec::new(),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        if cx.script.is_some_and(|script| script.analysis.unchecked.is_some()) {
            cx.watch_reply();
        }
    }

    /// Waits for the reply, since a script that Redis does not have, or cannot compile, never ran.
    fn reply(&self, cx: &mut RuleContext, answer: &TimedReply) {
        if let Some(script) = cx.script
            && let Some(reason) = script.analysis.unchecked
            && !answer.reply.is_error()
        {
            cx.flag(None, format_args!("{script} is unchecked: {reason}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn only_a_script_that_ran_is_reported() {
        let (mut harness, line) =
            (Harness::of(&RULE, Action::Warn), format!("EVALSHA {} 0", "ab".repeat(20)));
        harness.exchange(&line, "-NOSCRIPT No matching script.¶");
        assert_eq!(harness.found.findings.len(), 0);
        harness.exchange(&line, ":1¶");
        assert_eq!(harness.found.findings.len(), 1);
    }
}
