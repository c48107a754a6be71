use crate::{
    command::{Role, Spec},
    guard::{
        scripts::{joined_text, matches_every_key},
        *,
    },
    lua::{KeySource, KeyUse, Word},
};

pub static RULE: Rule = Rule {
    id: "flush",
    default: Action::Block,
    actions: &[Action::Warn, Action::Block],
    summary: "FLUSHALL, FLUSHDB, SWAPDB and other commands that erase keys without naming them, also in scripts",
    harm: "It erases the data of every app that shares the server, on the replicas too, with no undo.",
    fix: "Let cached keys expire, or change their prefix or version; if the database is yours alone, add an [[allow]] entry for it.",
    details: "\
It also covers CLUSTER FLUSHSLOT, `FT.DROPINDEX index DD`, FT.DROP without KEEPDOCS, and a script that deletes \
what `KEYS *` or a full SCAN returns, or gives it an expiry that has passed. The pattern may be a constant, an argument, or \
several of those joined with `..`.

Django's `cache.clear()` and Laravel's `Cache::flush()` send FLUSHDB. If the cache has a database to \
itself, allow that with `command = \"FLUSHDB\"` and its `db`.

In a script the rule follows aliases, `pcall`, escapes, constant concatenation and a name passed in \
ARGV. Lua can still compute a name at run time; only the server's ACL stops that.",
    example_config: "",
    bad: "FLUSHALL",
    good: "UNLINK page:1 page:2",
    settings: &[],
    build: |_| Box::new(Flush),
};

struct Flush;

impl Check for Flush {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match spec.role {
            Role::Script(_) => vec![Trigger::Request],
            _ => Trigger::Call.only_if(spec.damage().is_some()),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        let RuleInput { command, script: Some(script), .. } = **cx else { return };
        if !script.deletes_by_pattern {
            return;
        }
        let lists_every_key = |keys: &KeySource| {
            matches!(keys, KeySource::Matching(pattern)
                if joined_text(pattern, command).is_some_and(|text| matches_every_key(&text)))
        };
        let mut deletions = cx.script_deletions(cx.unix_millis());
        if let Some(found) = deletions.find(|it| it.is_certain && lists_every_key(it.keys)) {
            let line = found.line;
            cx.flag(
                None,
                format_args!("line {line} of {script} would delete every key of the database"),
            );
        }
    }

    fn call(&self, cx: &mut RuleContext, call: &Call) {
        // The options of a call inside a script are unknown.
        let damage = call.command().map_or(call.spec.damage(), |command| command.damage());
        if let Some(damage) = damage {
            cx.flag_call(call, None, format_args!("{call} would {damage}"));
        }
    }

    fn may_refuse(&self, script: &Script) -> bool {
        let may_list_every_key = |it: &KeyUse| {
            matches!(&it.keys, KeySource::Matching(pattern)
                if matches_every_key(&widest(pattern)))
        };
        script.may_call(|spec| spec.damage().is_some())
            || script.analysis.key_uses.iter().any(may_list_every_key)
    }
}

/// The pattern with `*` for each part that the caller gives. A computed part is never refused.
fn widest(pattern: &Word) -> Vec<u8> {
    match pattern {
        Word::Literal(text) => text.to_vec(),
        Word::Argv(_) | Word::Key(_) => b"*".into(),
        Word::Joined(parts) => parts.iter().flat_map(widest).collect(),
        Word::AnyArgv | Word::AnyKey | Word::Unknown => b"unknown".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{command, guard::testing::Harness};

    #[test]
    fn scripts_are_judged_by_their_calls_and_arguments() {
        let mut harness = Harness::of(&RULE, Action::Block);
        for (line, refused) in [
            ("flushdb async", true),
            ("EVAL redis.call('flushall') 0", true),
            ("SCRIPT LOAD redis.call('flush'..'all\\0')", true),
            ("EVAL redis.call(ARGV[1]) 1 k FlushAll", true),
            ("EVAL redis.call(ARGV[1]) 1 flushall PING", false),
            ("EVAL redis.call(unpack(ARGV)) 0 cluster flushslot 1", true),
            ("EVAL redis.call('get','flushall') 0", false),
            ("SCRIPT LOAD redis.call('del',unpack(redis.call('keys','*')))", true),
            ("EVAL redis.call('del',unpack(redis.call('keys',ARGV[1]))) 0 **", true),
            ("EVAL redis.call('del',unpack(redis.call('keys',KEYS[1]))) 1 ?*", true),
            ("EVAL redis.call('del',unpack(redis.call('keys',ARGV[1]))) 0 a*", false),
        ] {
            assert_eq!(harness.send(line).refusal.is_some(), refused, "{line}");
        }
    }

    #[test]
    fn an_exception_for_one_database_does_not_cover_the_others() {
        let mut rule = ActiveRule::built_in(&RULE, Action::Block, Settings::default());
        let matcher = Matcher { dbs: vec![0], ..Matcher::default() };
        rule.exceptions.push(Exception::new(matcher, ""));
        let mut harness = Harness::with(vec![rule]);
        assert!(harness.send("FLUSHDB").refusal.is_none());
        for line in ["FLUSHALL", "SWAPDB 1 2", "EVAL redis.call('flushall') 0"] {
            assert!(harness.send(line).refusal.is_some(), "{line}");
        }
    }

    #[test]
    fn an_exception_needs_its_command_and_a_confirmed_database() {
        let mut rule = ActiveRule::built_in(&RULE, Action::Block, Settings::default());
        let commands = vec![CommandPattern::Known(command::find("FLUSHDB").unwrap())];
        let matcher = Matcher { commands, dbs: vec![3], ..Matcher::default() };
        rule.exceptions.push(Exception::new(matcher, ""));
        let mut harness = Harness::with(vec![rule]);
        for (db, line, refused) in [
            (Some(3), "FLUSHDB", false),
            (Some(3), "EVAL redis.call('flushdb') 0", false),
            (Some(3), "EVAL redis.call('select',0);redis.call('flushdb') 0", true),
            (Some(3), "FLUSHALL", true),
            (Some(0), "FLUSHDB", true),
            (None, "FLUSHDB", true),
        ] {
            harness.client.db = db;
            assert_eq!(harness.send(line).refusal.is_some(), refused, "{line} in {db:?}");
        }
    }
}
