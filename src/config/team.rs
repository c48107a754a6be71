//! Reads the `[[rule]]` entries.

use super::{
    Drills, Mistake, drill, matcher,
    table::{Parsed, TomlTable},
    units::{self, MODES, Words},
};
use crate::guard::{Action, ActiveRule, Mode, RateLimit, RateScope, RateUnit, TeamRule, rules};

/// A team's own rule as the file gives it.
#[derive(Debug, Clone)]
pub struct TeamEntry {
    pub id: String,
    pub action: Action,
    pub mode: Option<Mode>,
    pub rule: TeamRule,
}

impl TeamEntry {
    pub fn activate(&self) -> ActiveRule {
        ActiveRule { mode: self.mode, ..self.rule.clone().activate(&self.id, self.action) }
    }
}

const SCOPES: Words<RateScope> = Words(
    "choice",
    &[
        ("address", RateScope::Address),
        ("user", RateScope::User),
        ("service", RateScope::Service),
        ("all", RateScope::All),
    ],
);

pub fn read(top: &mut TomlTable, drills: Drills, endpoints: &[String]) -> Parsed<Vec<TeamEntry>> {
    let mut entries: Vec<TeamEntry> = Vec::new();
    top.each("rule", |table| {
        let entry = entry(table, drills, endpoints)?;
        if entries.iter().any(|earlier| earlier.id.eq_ignore_ascii_case(&entry.id)) {
            return Err(table.locate("id", Mistake::new("an earlier [[rule]] has the same id")));
        }
        entries.push(entry);
        Ok(())
    })?;
    Ok(entries)
}

fn entry(table: &mut TomlTable, drills: Drills, endpoints: &[String]) -> Parsed<TeamEntry> {
    let id = table.require("id", id)?;
    let word = table.require("action", action_word)?;
    // Each drill draws its own numbers, or two with the same chance would pick the same commands.
    let seed = drills.seed().unwrap_or(0) ^ (u64::from(crc32fast::hash(id.as_bytes())) << 32);
    let drill = drill::read(table, word, seed)?;
    let action = match word {
        "off" => Action::Off,
        _ if drill.is_some() => Action::Drill,
        "warn" => Action::Warn,
        "delay" => Action::Delay,
        _ => Action::Block,
    };
    let needs_message = !matches!(action, Action::Drill | Action::Off);
    let rule = TeamRule {
        matcher: matcher::read(table, endpoints)?,
        allowed_keys: table.list("key_must_match", matcher::glob)?,
        limit: rate_limit(table, action)?,
        drill,
        until: table.get("until", units::date_time)?,
        message: match needs_message {
            true => table.require("message", units::line)?,
            false => table.get("message", units::line)?.unwrap_or_default(),
        },
    };
    let mut mode = table.get("mode", |text| MODES.parse(text))?;
    table.reject_unknown_fields()?;
    match (action, drills) {
        (Action::Drill, Drills::Refused) => {
            let refused = Mistake::new(format!("`{id}` is a drill, which needs --drills"))
                .help("it injects faults on purpose; outside staging or a test, remove it");
            return Err(table.locate("action", refused));
        }
        (Action::Drill, Drills::Idle) => mode = Some(Mode::Observe),
        (Action::Delay, _) if rule.limit.is_none() => {
            let bare = Mistake::new("a delay needs `rate` or `delay`")
                .help(r#"write rate = "200/s" for a limit, or delay = "200ms" for a drill"#);
            return Err(table.locate("action", bare));
        }
        _ => {}
    }
    if needs_message && rule.conditions().is_empty() {
        let unconditional =
            Mistake::new("this rule has no condition, so it would hit every command")
                .help("add command, key, db, user, client, addr, service, endpoint, script, key_must_match or rate");
        return Err(table.locate("id", unconditional));
    }
    Ok(TeamEntry { id, action, mode, rule })
}

fn action_word(text: &str) -> Parsed<&'static str> {
    const WORDS: [&str; 7] = ["off", "warn", "block", "delay", "miss", "fail", "disconnect"];
    if text.trim().eq_ignore_ascii_case(Action::Rewrite.as_str()) {
        let help = format!("its actions are: {}", WORDS.join(", "));
        return Err(Mistake::new("this rule cannot rewrite").help(help));
    }
    units::choose("action", text, &WORDS.map(|word| (word, word)))
}

/// An id goes into error replies and metric labels.
fn id(text: &str) -> Parsed<String> {
    match rules::find(&text.to_ascii_lowercase()) {
        Some(rule) => Err(Mistake::new(format!("`{}` is a built-in rule", rule.id))
            .help(format!("choose another id, or configure that rule under [rules.{}]", rule.id))),
        None => units::name(text),
    }
}

fn rate_limit(table: &mut TomlTable, action: Action) -> Parsed<Option<RateLimit>> {
    let rate = table.get("rate", units::rate_with_unit)?;
    let per = table.get("per", |text| SCOPES.parse(text))?;
    let Some((rate, unit)) = rate else {
        return if per.is_some() { Err(table.missing("rate")) } else { Ok(None) };
    };
    let mistake = match (action, unit) {
        (Action::Drill, _) => Mistake::new("a drill takes no rate").help(
            r#"write chance = "10%" to spare some commands; a limit has `rate` and no `delay`"#,
        ),
        (Action::Warn | Action::Block, RateUnit::Bytes) => {
            Mistake::new("only a delay can limit bytes")
                .help(r#"write action = "delay", with mode = "observe" if it should only report"#)
        }
        _ => return Ok(Some(RateLimit { rate, unit, per: per.unwrap_or(RateScope::Address) })),
    };
    Err(table.locate("rate", mistake))
}
