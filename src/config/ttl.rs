//! Reads the `[[ttl]]` entries.

use std::{collections::HashSet, time::Duration};

use super::{
    Mistake,
    table::{Parsed, TomlTable},
    units,
};
use crate::guard::{PLACEHOLDERS, TtlPolicies, TtlPolicy, job_queue_under};

/// A hundred years. Even doubled by jitter it is far from the expiry that Redis rejects.
const LONGEST: Duration = Duration::from_secs(100 * 31_557_600);
const LONGEST_GRACE: Duration = Duration::from_secs(60);

/// Returns the policies that apply to `endpoint`, one of the `endpoints` that the file names.
pub fn read(
    top: &mut TomlTable,
    endpoints: &[String],
    endpoint: Option<&str>,
) -> Parsed<TtlPolicies> {
    let (mut own, mut general, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    top.each("ttl", |entry| {
        let only_on = entry.list("endpoint", |text| units::defined("endpoint", text, endpoints))?;
        let policy = policy(entry)?;
        let scopes = only_on.iter().cloned().map(Some).chain(only_on.is_empty().then_some(None));
        for scope in scopes {
            if !seen.insert((policy.prefix.clone(), policy.db, scope.clone())) {
                let twice = "an earlier [[ttl]] entry has the same prefix and database";
                return Err(entry.locate("prefix", Mistake::new(twice)));
            }
            match scope {
                None => general.push(policy.clone()),
                Some(name) if Some(&*name) == endpoint => own.push(policy.clone()),
                Some(_) => {}
            }
        }
        Ok(())
    })?;
    // An endpoint's own entry replaces a general one for the same prefix and database.
    let name = endpoint.map(str::to_owned);
    general.retain(|policy| {
        name.is_none() || !seen.contains(&(policy.prefix.clone(), policy.db, name.clone()))
    });
    general.append(&mut own);
    Ok(TtlPolicies::new(general))
}

fn policy(entry: &mut TomlTable) -> Parsed<TtlPolicy> {
    let prefix = entry.require("prefix", |text| Ok(text.to_owned()))?;
    let ttl = entry.require("ttl", ttl)?;
    let jitter = entry.get("jitter", |text| jitter(text, ttl))?.unwrap_or_default();
    let grace = entry.get("grace", grace)?.unwrap_or_default();
    let db = entry.get("db", units::database)?;
    let forced = entry.get("force", units::boolean)?.unwrap_or(false);
    entry.reject_unknown_fields()?;
    match prefix_risk(&prefix, ttl.is_some()).filter(|_| !forced) {
        Some(risk) => Err(entry.locate("prefix", risk)),
        None => Ok(TtlPolicy { prefix: prefix.as_bytes().into(), ttl, jitter, grace, db }),
    }
}

fn prefix_risk(prefix: &str, expires: bool) -> Option<Mistake> {
    let problem = match job_queue_under(prefix.as_bytes()) {
        _ if prefix.contains('*') => {
            return Some(Mistake::new("a prefix is plain text, so `*` matches only a star").help(
                "keep what comes before the star, or add `force = true` if the keys do hold one",
            ));
        }
        _ if let Some(placeholder) = PLACEHOLDERS.iter().find(|found| prefix.contains(**found)) => {
            let help =
                "keep what comes before it, or add `force = true` if the keys do hold this text";
            return Some(
                Mistake::new(format!("{placeholder} stands for any value only in a key's shape"))
                    .help(help),
            );
        }
        _ if !expires => return None,
        _ if prefix.is_empty() => "this prefix would make every key expire".to_owned(),
        Some(queue) => {
            format!("this prefix covers {queue}'s keys, and an expired queue loses jobs")
        }
        None => return None,
    };
    Some(Mistake::new(problem).help("narrow the prefix, or add `force = true` if you mean it"))
}

/// A bare number is seconds, as in EXPIRE.
fn ttl(text: &str) -> Parsed<Option<Duration>> {
    const NO_EXPIRY: &str = r#"write ttl = "none" for keys that must not expire"#;
    match text.trim().parse::<i64>() {
        _ if is_none(text) => Ok(None),
        Ok(..=0) => Err(Mistake::new("a TTL must be above zero").help(NO_EXPIRY)),
        Ok(seconds) => units::time(&format!("{seconds}s"), LONGEST).map(Some),
        Err(_) => {
            units::time(text, LONGEST).map(Some).map_err(|mistake| mistake.or_help(NO_EXPIRY))
        }
    }
}

fn jitter(text: &str, ttl: Option<Duration>) -> Parsed<Duration> {
    let text = text.trim();
    match (ttl, text.strip_suffix('%')) {
        _ if is_zero(text) => Ok(Duration::ZERO),
        (None, _) => Err(Mistake::new(r#"jitter has nothing to add to when `ttl` is "none""#)),
        (Some(ttl), Some(percent)) => Ok(ttl * units::number(percent, 0..=100)? / 100),
        _ if text.parse::<f64>().is_ok() => Err(Mistake::new("jitter needs a unit")
            .help(r#"write a share of the TTL, such as "20%", or a time, such as "30s""#)),
        _ => units::time(text, LONGEST),
    }
}

fn grace(text: &str) -> Parsed<Duration> {
    if is_zero(text) { Ok(Duration::ZERO) } else { units::time(text, LONGEST_GRACE) }
}

fn is_zero(text: &str) -> bool {
    is_none(text) || matches!(text.trim(), "0" | "0s")
}

fn is_none(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("none")
}
