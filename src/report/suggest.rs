//! Suggests `[[ttl]]` blocks for key shapes without expiry, where a TTL is safe.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashSet;

use super::{page::format::cut, shapes::ShapeTotals, style::time_span};
use crate::{
    guard::{PLACEHOLDERS, TtlPolicies, is_named_like_a_lock, job_queue_under},
    observe::{printable, printable::is_printable},
};

/// Suggests a block for each shape without expiry whose prefix reaches no queue, lock or existing
/// policy. Returns the `limit` that would free the most, and how many there are in all.
pub fn suggest(
    shapes: &BTreeMap<String, ShapeTotals>,
    policies: &TtlPolicies,
    limit: usize,
) -> (String, usize) {
    let stays = |(shape, used): &(&String, &ShapeTotals)| {
        used.must_stay || is_named_like_a_lock(shape.as_bytes())
    };
    let staying = shapes.iter().filter(stays).map(|(shape, _)| (shape, literal_start(shape)));
    let staying: Vec<_> = staying.collect();
    let is_safe = |prefix: &str| {
        // A key of `job:{id}:wait` may begin with `job:x`, so compare only the literal parts.
        let may_reach = |(shape, start): &(&String, Option<&str>)| {
            shape.starts_with(prefix) || start.is_some_and(|start| prefix.starts_with(start))
        };
        job_queue_under(prefix.as_bytes()).is_none()
            && !staying.iter().any(may_reach)
            && !policies.all().iter().any(|policy| prefix.as_bytes().starts_with(&policy.prefix))
    };

    let mut untimed: Vec<_> = shapes.iter().filter(|(_, used)| used.without_expiry() > 0).collect();
    let amount = |used: &ShapeTotals| {
        used.usage.weight() as f64 / used.usage.keys as f64 * used.without_expiry() as f64
    };
    untimed.sort_by(|(_, a), (_, b)| amount(b).total_cmp(&amount(a)));
    let mut seen = HashSet::default();
    let prefixes = untimed.iter().filter_map(|(shape, _)| prefix_of(shape));
    let prefixes: Vec<_> = prefixes.filter(|&it| seen.insert(it) && is_safe(it)).collect();

    let mut blocks: Vec<_> = prefixes.iter().take(limit).map(|it| block(it, shapes)).collect();
    blocks.extend((prefixes.len() > limit).then(|| format!("# {}\n", cut(limit, prefixes.len()))));
    (blocks.join("\n"), prefixes.len())
}

fn block(prefix: &str, shapes: &BTreeMap<String, ShapeTotals>) -> String {
    const NAMED: usize = 4;
    let covered = shapes.range(prefix.to_owned()..).take_while(|(it, _)| it.starts_with(prefix));
    let (names, covered): (Vec<_>, Vec<&ShapeTotals>) = covered.unzip();
    let mut names: Vec<_> = names.iter().take(NAMED).map(|it| printable(it).to_string()).collect();
    if covered.len() > NAMED {
        names.push(format!("{} more", covered.len() - NAMED));
    }
    let without_expiry = covered.iter().filter(|used| used.without_expiry() > 0);
    let longest = without_expiry.map(|used| used.longest_ttl_ms).max().unwrap_or(0);
    let (seconds, origin) = match longest.div_ceil(1000) {
        seconds @ 1..=31_536_000 => (seconds, "the longest that the app itself sets here"),
        _ => (24 * 3600, "a guess: choose how stale these may get"),
    };
    let ttl = match seconds {
        _ if seconds % 3600 == 0 => format!("{}h", seconds / 3600),
        _ => time_span(Duration::from_secs(seconds)),
    };
    let grace = match covered.iter().any(|used| used.needs_grace) {
        true => "grace = \"1s\"  # the app asks for the TTL right after it writes\n",
        false => "",
    };
    let force =
        if prefix.contains('*') { "force = true  # the keys do hold this star\n" } else { "" };
    let names = names.join(", ");
    format!(
        "[[ttl]]  # covers {names}\nprefix = \"{prefix}\"\nttl = \"{ttl}\"  # {origin}\n{grace}{force}"
    )
}

/// What all keys of the shape begin with. `None` for a single key, which cannot accumulate.
fn prefix_of(shape: &str) -> Option<&str> {
    let is_plain = |c: char| is_printable(c) && !matches!(c, '"' | '\\');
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
