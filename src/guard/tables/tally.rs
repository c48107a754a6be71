//! Amounts by sender, from which a rule names a culprit. Those of several proxies add up.

use std::{cmp::Reverse, collections::BTreeMap};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::guard::Origin;

/// The rows that a proxy tells the others. A culprit is among the largest on each proxy it uses.
const MAX_ROWS: usize = 50;

/// A rule's tallies, by what they measure.
pub type Tallies = BTreeMap<String, Tally>;

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Tally {
    /// It includes the rows that were left out.
    pub total: u64,
    rows: Vec<TallyRow>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TallyRow {
    /// As a message shows it.
    pub sender: String,
    /// Present if all of the amount came under one client name.
    pub client_name: Option<String>,
    pub shape: Option<String>,
    pub amount: u64,
}

/// The tallies of one rule on the fleet's other proxies.
#[derive(Default)]
pub struct OtherTallies(Mutex<Vec<Tallies>>);

impl Tally {
    /// Adds up the rows that have the same sender and shape.
    pub fn of(rows: impl IntoIterator<Item = TallyRow>) -> Self {
        let mut sums = BTreeMap::<_, TallyRow>::new();
        for row in rows.into_iter().filter(|row| row.amount > 0) {
            let key = (row.sender.clone(), row.shape.clone());
            let sum = sums.entry(key).or_insert_with(|| TallyRow { amount: 0, ..row.clone() });
            sum.amount = sum.amount.saturating_add(row.amount);
            sum.client_name.take_if(|name| Some(&*name) != row.client_name.as_ref());
        }
        let mut rows: Vec<_> = sums.into_values().collect();
        let total = rows.iter().map(|row| row.amount).fold(0, u64::saturating_add);
        rows.sort_by_key(|row| Reverse(row.amount));
        rows.truncate(MAX_ROWS);
        Self { total, rows }
    }

    pub fn largest(&self) -> Option<&TallyRow> {
        self.rows.first()
    }

    /// The largest comes first.
    pub fn rows(&self) -> &[TallyRow] {
        &self.rows
    }
}

impl TallyRow {
    pub fn new(origin: &Origin, amount: u64) -> Self {
        Self { sender: origin.to_string(), client_name: None, shape: None, amount }
    }
}

impl OtherTallies {
    pub fn set(&self, others: Vec<Tallies>) {
        *self.0.lock() = others;
    }

    /// Adds the others' tallies of this measure to `own`.
    pub fn add_to(&self, own: Tally, measure: &str) -> Tally {
        let others = self.0.lock();
        let tallies = || others.iter().filter_map(|tallies| tallies.get(measure)).chain([&own]);
        let total = tallies().map(|tally| tally.total).fold(0, u64::saturating_add);
        Tally { total, ..Tally::of(tallies().flat_map(|tally| tally.rows.iter().cloned())) }
    }

    /// The proxies that such a sum covers, in words.
    pub fn proxies(&self) -> String {
        match self.0.lock().len() {
            0 => "this proxy".into(),
            others => format!("{} proxies", others + 1),
        }
    }
}
