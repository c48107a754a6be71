//! Tells which scripts a proxy must have read before it lets them run.

use crate::{
    command::{Role, Spec},
    guard::{Action, ActiveRule, Client, CommandPattern, Mode, Policy, Script, TeamRule},
};

impl Policy {
    /// Whether the client is enforced, or a rule that blocks is enforced on everyone.
    pub fn may_block(&self, client: &Client) -> bool {
        let blocks = |it: &ActiveRule| (it.action, it.mode) == (Action::Block, Some(Mode::Enforce));
        self.mode_for(client) == Mode::Enforce || self.rules().iter().any(blocks)
    }

    /// Whether some arguments, client or database get a call of the script refused because of what
    /// its text says. A refusal that needs no text, such as one for a declared key or for a rate,
    /// does not count, since a proxy that knows only the SHA gives it too.
    pub fn may_refuse(&self, script: &Script) -> bool {
        let may_refuse = |rule: &ActiveRule| match &rule.team {
            Some(team) => depends_on_text(team, !rule.exceptions.is_empty(), script),
            None => rule.check.may_refuse(script),
        };
        let blocks =
            |rule: &&ActiveRule| rule.action == Action::Block && self.is_ever_enforced(rule);
        self.rules().iter().filter(blocks).any(may_refuse)
    }
}

/// An unseen script belongs to every class of commands, so a class alone never needs the text.
fn depends_on_text(rule: &TeamRule, has_exceptions: bool, script: &Script) -> bool {
    let TeamRule { matcher, allowed_keys, .. } = rule;
    if !matcher.scripts.is_empty() && !script.sha.is_some_and(|sha| matcher.scripts.contains(&sha))
    {
        return false;
    }
    let names_a_call = matcher.commands.iter().any(|pattern| match pattern {
        CommandPattern::Known(known) => script.may_call(|spec| spec.belongs_to(known)),
        CommandPattern::Other(_) => script.may_call(Spec::is_outside_table),
        _ => false,
    });
    let selects_scripts = matcher.commands.is_empty()
        || matcher.commands.iter().any(|pattern| match pattern {
            CommandPattern::Known(known) => matches!(known.role, Role::Script(_)),
            CommandPattern::Other(_) => false,
            _ => true,
        });
    // An exception may name keys or a database as well.
    let tests_keys = has_exceptions || !matcher.keys.is_empty() || !allowed_keys.is_empty();
    let tests_db = has_exceptions || !matcher.dbs.is_empty();
    let reaches_further = (tests_keys && script.may_reach_undeclared_keys())
        || (tests_db && script.may_call(|spec| spec.role == Role::Select));
    names_a_call || (selects_scripts && reaches_further)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        command::find,
        guard::{
            Glob, Matcher, ScriptSource, Scripts, Settings, rules,
            testing::{Harness, start_of_time},
        },
    };

    const UNLOCK: &str = "if(redis.call('get',KEYS[1])==ARGV[1])then\tredis.call('del',KEYS[1])end";

    /// Each script comes with arguments that get it refused, if any do.
    #[track_caller]
    fn check(rules: Vec<ActiveRule>, cases: &[(&str, Option<&str>)]) {
        let mut harness = Harness::with(rules);
        for &(text, arguments) in cases {
            let source = ScriptSource::Text(text.as_bytes());
            let script = Scripts::default().resolve(&source, start_of_time);
            assert_eq!(script.analysis.unchecked, None, "{text}");
            assert_eq!(harness.policy.may_refuse(&script), arguments.is_some(), "{text}");
            if let Some(arguments) = arguments {
                let plan = harness.send(&format!("EVAL {text} {arguments}"));
                assert!(plan.refusal.is_some(), "{text}");
                harness.policy.mode = Mode::Observe;
                assert!(!harness.policy.may_refuse(&script), "{text}");
                harness.policy.mode = Mode::Enforce;
            }
        }
    }

    fn blocking(id: &str) -> Vec<ActiveRule> {
        vec![ActiveRule::built_in(rules::find(id).unwrap(), Action::Block, Settings::default())]
    }

    fn team(commands: Vec<CommandPattern>, keys: &[&str]) -> Vec<ActiveRule> {
        let keys = keys.iter().map(Glob::new).collect();
        let matcher = Matcher { commands, keys, ..Matcher::default() };
        vec![TeamRule { matcher, ..TeamRule::default() }.activate("ours", Action::Block)]
    }

    #[test]
    fn by_default_only_a_script_that_can_flush_or_administer_counts() {
        let cases = [
            ("redis.call('del',unpack(redis.call('keys',ARGV[1])))", Some("0 *")),
            ("redis.call('del',unpack(redis.call('keys',KEYS[1]..'*')))", Some("1 *")),
            ("redis.call(ARGV[1],KEYS[1])", Some("1 async flushall")),
            ("redis.call('cluster',ARGV[1],1)", Some("0 flushslot")),
            ("redis.call('flushdb')", Some("0")),
            ("redis.call('del',unpack(redis.call('keys',ARGV[1]..':*')))", None),
            ("redis.call('xinfo',ARGV[1],KEYS[1])", None),
            ("redis.call(ARGV[1]=='a'and'lpush'or'rpush',KEYS[1],1)", None),
            ("return\tredis.call('keys',ARGV[1])", None),
            (UNLOCK, None),
        ];
        check(ActiveRule::defaults(), &cases);
    }

    #[test]
    fn a_rule_that_is_set_to_block_adds_its_scripts() {
        let cases = [("redis.call('keys','a*')", Some("0")), (UNLOCK, None)];
        check(blocking("unbounded-script"), &cases);
        let cases = [
            ("redis.call('del',unpack(redis.call('keys','a*')))", Some("0")),
            ("redis.call('incr',KEYS[1])", None),
        ];
        check(blocking("mass-delete"), &cases);
    }

    #[test]
    fn a_teams_rule_counts_where_the_text_tells_more_than_the_sha() {
        let del = vec![CommandPattern::Known(find("DEL").unwrap())];
        check(team(del, &[]), &[(UNLOCK, Some("1 k v")), ("redis.call('incr',KEYS[1])", None)]);
        let undeclared = "redis.call('set',ARGV[1],1)";
        let cases = [(undeclared, Some("0 billing:1")), (UNLOCK, None)];
        check(team(vec![CommandPattern::Writes], &["billing:*"]), &cases);
        check(team(vec![CommandPattern::Writes], &[]), &[(undeclared, None)]);
    }
}
