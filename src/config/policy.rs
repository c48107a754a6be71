//! Reads the part of the configuration that a reload replaces.

use super::{
    EndpointConfig, Mistake, matcher,
    table::{Parsed, TomlTable},
    team::TeamEntry,
    ttl,
    units::{self, MODES, SHARES},
};
use crate::guard::{Action, ActiveRule, Exception, Mode, Policy, Rule, Settings, rules};

pub fn read(
    top: &mut TomlTable,
    mode_override: Option<Mode>,
    team: &[TeamEntry],
    endpoints: &[String],
    endpoint: &EndpointConfig,
) -> Parsed<Policy> {
    let mode = mode_override.or(top.get("mode", |text| MODES.parse(text))?).unwrap_or_default();
    let share = top.get("share", |text| SHARES.parse(text))?.unwrap_or_default();
    let mut rules = top.section("rules", built_in_rules)?.unwrap_or_else(ActiveRule::defaults);
    rules.extend(team.iter().map(TeamEntry::activate));
    if mode_override == Some(Mode::Observe) {
        rules.iter_mut().for_each(|rule| rule.mode = None);
    }
    top.each("allow", |entry| exception(entry, &mut rules, endpoints))?;
    Ok(Policy::new(mode, share, rules, ttl::read(top, endpoints, endpoint.name.as_deref())?))
}

fn built_in_rules(tables: &mut TomlTable) -> Parsed<Vec<ActiveRule>> {
    let configure = |rule: &&'static Rule| {
        let chosen = tables.section(rule.id, |table| built_in_rule(table, rule))?;
        Ok(chosen.unwrap_or_else(|| ActiveRule::built_in(rule, rule.default, Settings::default())))
    };
    rules::ALL.iter().map(configure).collect()
}

fn built_in_rule(table: &mut TomlTable, rule: &Rule) -> Parsed<ActiveRule> {
    let action =
        table.get("action", |text| units::action(text, rule.actions))?.unwrap_or(rule.default);
    let mode = table.get("mode", |text| MODES.parse(text))?;
    let mut changed = Vec::new();
    for setting in rule.settings {
        let value = table.get(setting.name, |text| units::value_like(setting.default, text))?;
        changed.extend(value.map(|value| (setting.name, value)));
    }
    Ok(ActiveRule { mode, ..ActiveRule::built_in(rule, action, Settings(changed)) })
}

fn exception(entry: &mut TomlTable, rules: &mut [ActiveRule], endpoints: &[String]) -> Parsed<()> {
    let ids = rules.iter().enumerate().map(|(index, rule)| (&*rule.info.id, index));
    let ids: Vec<_> = ids.collect();
    let excepted = entry.list("rule", |text| units::choose("rule", text, &ids))?;
    if excepted.is_empty() {
        return Err(entry.missing("rule"));
    }
    let matcher = matcher::read(entry, endpoints)?;
    let reason = entry.require("reason", units::line)?;
    let until = entry.get("until", units::date_time)?;
    let keep_rewrite = entry.get("keep_rewrite", units::boolean)?.unwrap_or(false);
    for index in excepted {
        let rule = &mut rules[index];
        let can_rewrite = |rule: &Rule| rule.actions.contains(&Action::Rewrite);
        if keep_rewrite && !rules::find(&rule.info.id).is_some_and(can_rewrite) {
            let useless = Mistake::new(format!("`{}` has no rewrite to keep", rule.info.id));
            return Err(entry.locate("keep_rewrite", useless));
        }
        let exception = Exception::new(matcher.clone(), &reason);
        rule.exceptions.push(Exception { until, keep_rewrite, ..exception });
    }
    Ok(())
}
