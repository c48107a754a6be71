//! Reads the fields that make a `[[rule]]` a drill.

use std::time::Duration;

use super::{
    Mistake,
    table::{Parsed, TomlTable},
    units,
};
use crate::guard::{Drill, Fault, ServerError};

/// `None` unless the entry, whose action is this word, injects a fault.
pub fn read(table: &mut TomlTable, action: &str, seed: u64) -> Parsed<Option<Drill>> {
    let delay = table.get("delay", |text| units::time(text, Duration::from_hours(1)))?;
    let error = table.get("error", server_error)?;
    let chance = table.get("chance", chance)?;
    let fault = match action {
        // A drill that is switched off keeps its fields.
        "off" => return Ok(None),
        "delay" => delay.map(Fault::Delay),
        "miss" => Some(Fault::Miss),
        "fail" => Some(Fault::Fail(error.ok_or_else(|| table.missing("error").or_help(ERRORS))?)),
        "disconnect" => Some(Fault::Disconnect),
        _ => None,
    };
    let fields = [
        ("delay", action == "delay", r#"action = "delay""#),
        ("error", action == "fail", r#"action = "fail""#),
        ("chance", fault.is_some(), "a drill"),
    ];
    match fields.into_iter().find(|&(name, belongs, _)| table.has(name) && !belongs) {
        Some((name, _, owner)) => {
            Err(table.locate(name, Mistake::new(format!("`{name}` goes only with {owner}"))))
        }
        None => {
            Ok(fault.map(|fault| Drill { fault, chance: chance.unwrap_or(Drill::ALWAYS), seed }))
        }
    }
}

const ERRORS: &str = r#"write error = "OOM", "READONLY", "LOADING" or "BUSY""#;

fn server_error(text: &str) -> Parsed<ServerError> {
    units::choose("error", text, &ServerError::ALL.map(|error| (error.code(), error)))
}

/// The sign is required, since `0.5` could mean a half or half a percent.
fn chance(text: &str) -> Parsed<u32> {
    let percent =
        text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let chance = percent.filter(|percent| (0.0..=100.0).contains(percent)).ok_or_else(|| {
        Mistake::new("expected a percentage up to 100%").help(r#"write "10%" or "0.5%""#)
    })?;
    Ok((chance / 100.0 * f64::from(Drill::ALWAYS)).round() as u32)
}
