//! Turns the rankings that a log or a scan has filled into lists.

use serde::Serialize;

use crate::{guard::fingerprint_of, observe::traffic::Ranking};

/// How many entries a ranking lists.
pub const RANKED: usize = 10;
const CAPACITY: usize = 50_000;
const MAX_NAME: usize = 1024;

/// One row of a ranking.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct NamedCount {
    pub name: String,
    pub count: u64,
}

/// A ranking with room for the entries of nearly any log or server.
pub fn large<T>() -> Ranking<T> {
    Ranking::with_capacity(CAPACITY)
}

/// Adds to the weight of a name, and returns what the ranking keeps for it.
pub fn add<'a, T: Default>(
    ranking: &'a mut Ranking<(String, T)>,
    name: &str,
    weight: u64,
) -> &'a mut T {
    let name = &name[..name.floor_char_boundary(MAX_NAME)];
    &mut ranking.add(fingerprint_of(name), weight as f64, || (name.into(), T::default())).1
}

/// A ranking that keeps nothing but the names and their counts.
pub type Names = Ranking<(String, ())>;

pub fn of_names(ranking: &Names) -> Vec<NamedCount> {
    of_ranking(ranking, |(name, ())| name.clone())
}

pub fn of_ranking<T>(ranking: &Ranking<T>, name: impl Fn(&T) -> String) -> Vec<NamedCount> {
    sorted(ranking.ranked(0.0).map(|ranked| (name(ranked.item), ranked.total)))
}

/// The counts that are above 0, the largest first.
pub fn sorted(counts: impl Iterator<Item = (String, u64)>) -> Vec<NamedCount> {
    let mut counts: Vec<_> = counts
        .filter(|&(_, count)| count > 0)
        .map(|(name, count)| NamedCount { name, count })
        .collect();
    counts.sort_unstable_by(|a, b| b.count.cmp(&a.count).then_with(|| a.name.cmp(&b.name)));
    counts
}

/// The first [`RANKED`] entries, and how many there were.
pub fn top(mut counts: Vec<NamedCount>) -> (Vec<NamedCount>, u64) {
    let all = counts.len() as u64;
    counts.truncate(RANKED);
    (counts, all)
}
