//! Suggests `[[ttl]]` blocks for key shapes without expiry, where a TTL is safe.

use std::time::Duration;

use super::NamedCount;
use crate::{
    guard::{PLACEHOLDERS, TtlPolicies, is_named_like_a_lock, job_queue_under},
    observe::printable,
};

/// What a suggestion needs to know about one key shape.
#[derive(Debug, Default, Clone)]
pub struct ShapeFacts {
    pub shape: String,
    /// Some of its keys have no expiry.
    pub lacks_expiry: bool,
    /// It is a queue, or may be one, so a TTL could lose jobs.
    pub must_stay: bool,
    /// The longest TTL that the app gives such keys; 0 if it gives none.
    pub longest_ttl_ms: i64,
    /// The app asks for a key's TTL right after writing it, and may then set its own.
    pub needs_grace: bool,
}

/// Returns a block for each shape in `without_expiry` whose prefix reaches no queue, lock or
/// existing policy. `shapes` are all the shapes that were seen, sorted by name.
pub fn ttl_config(
    without_expiry: &[NamedCount],
    shapes: &[ShapeFacts],
    policies: &TtlPolicies,
) -> String {
    let mut prefixes: Vec<&str> = Vec::new();
    let mut blocks = Vec::new();
    for prefix in without_expiry.iter().filter_map(|shape| prefix_of(&shape.name)) {
        // A key of `job:{id}:wait` may begin with `job:x`, so compare only the literal parts.
        let may_reach = |shape: &str| {
            shape.starts_with(prefix) || literal_start(shape).is_some_and(|s| prefix.starts_with(s))
        };
        let is_unsafe = job_queue_under(prefix.as_bytes()).is_some()
            || shapes.iter().any(|ShapeFacts { shape, must_stay, .. }| {
                may_reach(shape) && (*must_stay || is_named_like_a_lock(shape.as_bytes()))
            });
        let has_policy =
            policies.all().iter().any(|policy| prefix.as_bytes().starts_with(&policy.prefix));
        if !is_unsafe && !has_policy && !prefixes.contains(&prefix) {
            prefixes.push(prefix);
            let covered = shapes.iter().filter(|facts| facts.shape.starts_with(prefix));
            blocks.push(block(prefix, &covered.collect::<Vec<_>>()));
        }
    }
    blocks.join("\n")
}

fn block(prefix: &str, covered: &[&ShapeFacts]) -> String {
    const NAMED: usize = 4;
    let mut names: Vec<_> =
        covered.iter().take(NAMED).map(|facts| printable(&facts.shape).to_string()).collect();
    if covered.len() > NAMED {
        names.push(format!("{} more", covered.len() - NAMED));
    }
    let without_expiry = covered.iter().filter(|facts| facts.lacks_expiry);
    let longest = without_expiry.map(|facts| facts.longest_ttl_ms).max().unwrap_or(0);
    let (seconds, origin) = match (longest as u64).div_ceil(1000) {
        seconds @ 1..=31_536_000 => (seconds, "the longest that the app itself sets here"),
        _ => (24 * 3600, "a guess: choose how stale these may get"),
    };
    let ttl = match seconds {
        _ if seconds % 3600 == 0 => format!("{}h", seconds / 3600),
        _ => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    };
    let grace = match covered.iter().any(|facts| facts.needs_grace) {
        true => "grace = \"1s\"  # the app asks for the TTL right after it writes\n",
        false => "",
    };
    let names = names.join(", ");
    format!(
        "[[ttl]]  # covers {names}\nprefix = \"{prefix}\"\nttl = \"{ttl}\"  # {origin}\n{grace}"
    )
}

/// What all keys of the shape begin with. `None` for a single key, which cannot accumulate.
fn prefix_of(shape: &str) -> Option<&str> {
    let is_plain = |c: char| !(c.is_control() || matches!(c, '"' | '\\'));
    literal_start(shape)
        .filter(|prefix| prefix.chars().all(is_plain) && prefix.contains(char::is_alphabetic))
}

fn literal_start(shape: &str) -> Option<&str> {
    let end = PLACEHOLDERS.iter().filter_map(|mark| shape.find(mark)).min()?;
    Some(&shape[..end]).filter(|start| !start.is_empty())
}

#[cfg(test)]
mod tests {
    use super::prefix_of;

    #[test]
    fn a_prefix_needs_a_letter_of_any_alphabet() {
        let shapes = ["cart:{id}", "корзина:{id}", ":{id}", "cart"];
        assert_eq!(shapes.map(prefix_of), [Some("cart:"), Some("корзина:"), None, None]);
    }
}
