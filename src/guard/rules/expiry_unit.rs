use crate::{
    command::{Effect, Expiry, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "expiry-unit",
    default: Action::Warn,
    actions: &[Action::Warn, Action::Block],
    summary: "A timestamp given as a duration, a duration given as a timestamp, or milliseconds given as seconds",
    harm: "The key or hash field either stays for decades and fills the memory, or is deleted at once.",
    fix: "Give EX, SETEX and EXPIRE a duration, give EXAT and EXPIREAT a Unix time, and use their P forms for milliseconds.",
    details: "\
A duration counts as a timestamp if it is within five years of the present Unix time, unless it is a round \
figure such as 60 years. A timestamp counts as a duration if it is before 1980, unless it is 1 or less, which is \
a usual way to delete a key.

The expiry of a hash's fields is judged in the same way, in HEXPIRE, HPEXPIRE, HEXPIREAT, HPEXPIREAT, HGETEX and HSETEX.",
    example_config: "",
    bad: "SET cart:7 items\nEXPIREAT cart:7 3600",
    good: "SET cart:7 items\nEXPIRE cart:7 3600",
    settings: &[],
    build: |_| Box::new(ExpiryUnit),
};

const DAY: i64 = 24 * 3600;
const YEAR: i64 = 365 * DAY;

struct ExpiryUnit;

impl Check for ExpiryUnit {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        match (spec.name, spec.effect) {
            ("SET" | "SETEX" | "PSETEX", _) => vec![Trigger::SetOptions],
            ("MSETEX", _)
            | ("HEXPIRE" | "HPEXPIRE" | "HEXPIREAT" | "HPEXPIREAT" | "HGETEX" | "HSETEX", _)
            | (_, Effect::Expires | Effect::MayExpire | Effect::Restores) => vec![Trigger::Request],
            _ => Vec::new(),
        }
    }

    fn request(&self, cx: &mut RuleContext) {
        let command = cx.command;
        let (key, year_of) = (command.first_key(), |seconds| 1970 + seconds / (YEAR + DAY / 4));
        let (expiry, subject) = match command.expiry() {
            Expiry::Unnamed => (command.field_expiry(), "field"),
            expiry => (expiry, "key"),
        };
        match expiry {
            Expiry::In(millis) if is_now(millis / 1000, cx) || is_now(millis / 1_000_000, cx) => {
                let years = millis / 1000 / YEAR;
                cx.flag(
                    key,
                    format_args!("the TTL is {years} years, so it looks like a Unix time"),
                );
            }
            Expiry::At(millis) if is_now(millis / 1_000_000, cx) => {
                let year = year_of(millis / 1000);
                cx.flag(
                    key,
                    format_args!(
                        "the {subject} expires in the year {year}, so the time looks like milliseconds"
                    ),
                );
            }
            Expiry::At(millis @ 1001..) if millis / 1000 < 10 * YEAR => {
                let year = year_of(millis / 1000);
                let mistake = if is_now(millis, cx) { "seconds" } else { "a duration" };
                cx.flag(
                    key,
                    format_args!(
                        "the expiry is in {year}, which deletes the {subject}, so it looks like {mistake}"
                    ),
                );
            }
            _ => {}
        }
    }
}

/// Whether the number of seconds looks like the present Unix time, rather than a chosen figure.
fn is_now(seconds: i64, cx: &RuleContext) -> bool {
    const ROUND: [i64; 4] = [YEAR, YEAR + DAY / 4, 360 * DAY, 100_000_000];
    seconds > 40 * YEAR
        && seconds.abs_diff(cx.unix_millis() / 1000) < 5 * YEAR as u64
        && ROUND.iter().all(|unit| seconds % unit != 0)
        && seconds != i64::from(i32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn mistaken_units_are_told_from_long_and_deliberate_times() {
        let mut harness = Harness::of(&RULE, Action::Block);
        harness.policy.clock.set(harness.now, 1_798_900_000_000);
        for (line, detail) in [
            ("SETEX k 1798928800 v", Some("the TTL is 57 years")),
            ("SET k v EX 1798928800", Some("the TTL is 57 years")),
            ("SET k v NX PX 1798928800123", Some("the TTL is 57 years")),
            ("EXPIRE k 1798928800123", Some("the TTL is 57043 years")),
            ("GETEX k EXAT 1798928800123", Some("looks like milliseconds")),
            (
                "EXPIREAT k 3600",
                Some("is in 1970, which deletes the key, so it looks like a duration"),
            ),
            ("SET k v PXAT 60000", Some("looks like a duration")),
            ("PEXPIREAT k 1798928800", Some("looks like seconds")),
            ("HEXPIRE k 1798928800 NX FIELDS 1 f", Some("the TTL is 57 years")),
            ("HPEXPIRE k 1798928800123 FIELDS 1 f", Some("the TTL is 57 years")),
            ("HEXPIREAT k 3600 FIELDS 1 f", Some("deletes the field, so it looks like a duration")),
            ("HPEXPIREAT k 1798928800 FIELDS 1 f", Some("looks like seconds")),
            ("HGETEX k EXAT 1798928800123 FIELDS 1 f", Some("the field expires in the year")),
            ("HSETEX k FNX EX 1798928800 FIELDS 1 f v", Some("the TTL is 57 years")),
            ("HSETEX k FIELDS 1 f v PXAT 60000", Some("looks like a duration")),
            ("HEXPIRE k 3600 FIELDS 1 f", None),
            ("HPEXPIREAT k 1798928800123 FIELDS 1 f", None),
            ("HSETEX k FIELDS 2 f v EXAT 3600", None),
            ("HGETEX k FIELDS 2 EXAT 3600", None),
            ("HSETEX k FIELDS 9223372036854775807 EXAT 3600", None),
            ("EXPIREAT k 1798928800", None),
            ("EXPIREAT k 1798000000", None),
            ("EXPIREAT k 1", None),
            ("EXPIREAT k 0", None),
            ("EXPIRE k -1", None),
            ("PEXPIRE k 1814400000", None),
            ("EXPIRE k 315360000", None),
            ("EXPIRE k 1892160000", None),
            ("EXPIRE k 2147483647", None),
            ("PEXPIRE k -9223372036854775808", None),
        ] {
            match (harness.send(line).refusal, detail) {
                (Some(refusal), Some(detail)) => assert!(refusal.contains(detail), "{refusal}"),
                (refusal, detail) => assert_eq!(refusal.as_deref(), detail, "{line}"),
            }
        }
    }
}
