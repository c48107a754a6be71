//! Parses and checks the flag values that several subcommands take.

use std::time::SystemTime;

use crate::{
    config::{ConfigError, Mistake},
    observe::rfc3339,
    report::Baseline,
};

pub fn parse_baseline(path: &str) -> Result<Baseline, String> {
    Baseline::read(path.as_ref())
}

pub fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let ago =
        humantime::parse_duration(text).ok().and_then(|ago| SystemTime::now().checked_sub(ago));
    let completed = ["", "Z", ":00Z", "T00:00:00Z"]
        .iter()
        .find_map(|missing| chrono::DateTime::parse_from_rfc3339(&format!("{text}{missing}")).ok());
    ago.or(completed.map(Into::into))
        .map(rfc3339::clamp)
        .ok_or("write a time as 2h, 2027-01-02, '2027-01-02 14:30' or 2027-01-02T14:30:00+01:00")
}

pub fn check_period(since: Option<SystemTime>, until: Option<SystemTime>) -> anyhow::Result<()> {
    match (since, until) {
        (Some(since), Some(until)) if since > until => {
            Err(bad_usage("--since is later than --until"))
        }
        _ => Ok(()),
    }
}

/// An error that gives exit code 2.
pub fn bad_usage(message: impl Into<String>) -> anyhow::Error {
    ConfigError::from(Mistake::new(message)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_without_a_zone_is_utc() {
        let midnight = humantime::parse_rfc3339("2027-01-02T00:00:00Z").unwrap();
        for text in
            ["2027-01-02", "2027-01-02 00:00", "2027-01-02T00:00:00", "2027-01-02T01:00:00+01:00"]
        {
            assert_eq!(parse_time(text), Ok(midnight), "{text}");
        }
        assert!(parse_time("01/02/2027").is_err());
    }
}
