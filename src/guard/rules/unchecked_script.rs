use crate::{
    command::{Role, ScriptRole, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "unchecked-script",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "A script whose text the proxy has not seen or cannot analyse",
    harm: "The flush and unbounded-script rules cannot check what it does.",
    fix: "Send the script's text through the proxy, or SCRIPT FLUSH at a quiet time so that every client does.",
    details: "\
Clients that try EVALSHA first never send the text of a script that Redis already has. The proxy reads \
code back where the server can (FUNCTION LIST WITHCODE, Valkey's SCRIPT SHOW). A client has one finding, not \
one for each SHA.

A function that is replaced directly on the server, or through another proxy, is judged by its old code for up to a \
minute, with no finding.

With `block`, EVALSHA of a script that the proxy has not seen is answered with NOSCRIPT, on which clients send the \
text. Inside MULTI that aborts the transaction. A script that cannot be analysed, and a function that cannot be read \
back, are refused.",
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
        let Some((script, reason)) = unchecked(cx) else { return };
        if cx.action() != Action::Block {
            return cx.watch_reply();
        }
        let detail = format_args!("{script} is unchecked: {reason}");
        match cx.command.spec.role {
            Role::Script(ScriptRole::EvalSha) if script.is_unseen() => {
                cx.flag_with_code("NOSCRIPT No matching script.", None, detail)
            }
            _ => cx.flag(None, detail),
        }
    }

    fn may_refuse(&self, script: &Script) -> bool {
        script.analysis.unchecked.is_some()
    }

    /// Waits for the reply, since a script that Redis does not have, or cannot compile, never ran.
    fn reply(&self, cx: &mut RuleContext, timed: &TimedReply) {
        if let Some((script, reason)) = unchecked(cx)
            && cx.action() != Action::Block
            && !timed.reply.is_error()
        {
            cx.flag(None, format_args!("{script} is unchecked: {reason}"));
        }
    }
}

fn unchecked<'a>(cx: &RuleContext<'a, '_>) -> Option<(&'a Script, &'static str)> {
    cx.script.and_then(|script| Some((script, script.analysis.unchecked?)))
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
