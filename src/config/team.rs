//! Reads the `[[rule]]` entries.

use super::{
    Mistake, matcher,
    table::{Parsed, TomlTable},
    units::{self, Words},
};
use crate::guard::{Action, RateLimit, RateScope, TeamRule, rules};

/// A team's own rule as the file gives it.
#[derive(Debug, Clone)]
pub struct TeamEntry {
    pub id: String,
    pub action: Action,
    pub rule: TeamRule,
}

const SCOPES: Words<RateScope> = Words(
    "choice",
    &[("address", RateScope::Address), ("user", RateScope::User), ("all", RateScope::All)],
);

pub fn read(top: &mut TomlTable, endpoints: &[String]) -> Parsed<Vec<TeamEntry>> {
    let mut entries: Vec<TeamEntry> = Vec::new();
    top.each("rule", |table| {
        let entry = entry(table, endpoints)?;
        if entries.iter().any(|earlier| earlier.id.eq_ignore_ascii_case(&entry.id)) {
            return Err(table.locate("id", Mistake::new("an earlier [[rule]] has the same id")));
        }
        entries.push(entry);
        Ok(())
    })?;
    Ok(entries)
}

fn entry(table: &mut TomlTable, endpoints: &[String]) -> Parsed<TeamEntry> {
    let id = table.require("id", id)?;
    let action =
        table.require("action", |text| units::action(text, &[Action::Warn, Action::Block]))?;
    let rule = TeamRule {
        matcher: matcher::read(table, endpoints)?,
        allowed_keys: table.list("key_must_match", matcher::glob)?,
        limit: rate_limit(table)?,
        message: table.require("message", units::line)?,
    };
    table.reject_unknown_fields()?;
    if rule.conditions().is_empty() {
        let unconditional =
            Mistake::new("this rule has no condition, so it would hit every command")
                .help("add command, key, db, user, client, addr, service, endpoint, script, key_must_match or rate");
        return Err(table.locate("id", unconditional));
    }
    Ok(TeamEntry { id, action, rule })
}

/// An id goes into error replies and metric labels.
fn id(text: &str) -> Parsed<String> {
    match rules::find(&text.to_ascii_lowercase()) {
        Some(rule) => Err(Mistake::new(format!("`{}` is a built-in rule", rule.id))
            .help(format!("choose another id, or configure that rule under [rules.{}]", rule.id))),
        None => units::name(text),
    }
}

fn rate_limit(table: &mut TomlTable) -> Parsed<Option<RateLimit>> {
    match (table.get("rate", units::rate)?, table.get("per", |text| SCOPES.parse(text))?) {
        (Some(rate), per) => Ok(Some(RateLimit { rate, per: per.unwrap_or(RateScope::Address) })),
        (None, Some(_)) => Err(table.missing("rate")),
        (None, None) => Ok(None),
    }
}
