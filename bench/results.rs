//! The figures of every trial, and their medians.

use std::collections::BTreeMap;

use crate::contender::Contender;

/// In the order of a table's columns. CPU is for one command, latency for one batch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Metric {
    Throughput,
    P50,
    P99,
    ProxyCpu,
    RedisCpu,
    LoadCpu,
    LongestHold,
    TotalTime,
    ClientMemory,
    PeakMemory,
}

impl Metric {
    pub fn heading(self) -> &'static str {
        match self {
            Self::Throughput => "Commands/s",
            Self::P50 => "p50, µs",
            Self::P99 => "p99, µs",
            Self::ProxyCpu => "Proxy CPU, ns",
            Self::RedisCpu => "Redis CPU, ns",
            Self::LoadCpu => "Load CPU, ns",
            Self::LongestHold => "Longest hold, ms",
            Self::TotalTime => "Whole answer, ms",
            Self::ClientMemory => "Memory a client, KiB",
            Self::PeakMemory => "Peak memory, MiB",
        }
    }
}

pub type Sample = BTreeMap<Metric, f64>;

#[derive(Default)]
pub struct Results(BTreeMap<String, BTreeMap<Contender, Vec<Sample>>>);

impl Results {
    pub fn add(&mut self, scenario: &str, contender: Contender, sample: Sample) {
        self.0.entry(scenario.to_owned()).or_default().entry(contender).or_default().push(sample);
    }

    pub fn samples(&self, scenario: &str, contender: Contender) -> &[Sample] {
        self.0.get(scenario).and_then(|by| by.get(&contender)).map_or(&[], Vec::as_slice)
    }

    pub fn median(&self, scenario: &str, contender: Contender, metric: Metric) -> Option<f64> {
        let values = self.sorted(scenario, contender, metric);
        let upper = values.get(values.len() / 2)?;
        Some(upper.midpoint(values[(values.len() - 1) / 2]))
    }

    /// The range of the trials as a share of their median, which tells how noisy the machine was.
    pub fn spread(&self, scenario: &str, contender: Contender, metric: Metric) -> Option<f64> {
        let [least, .., most] = self.sorted(scenario, contender, metric)[..] else { return None };
        Some((most - least) / self.median(scenario, contender, metric)?)
    }

    fn sorted(&self, scenario: &str, contender: Contender, metric: Metric) -> Vec<f64> {
        let samples = self.samples(scenario, contender).iter();
        let mut values: Vec<f64> = samples.filter_map(|it| it.get(&metric).copied()).collect();
        values.sort_by(f64::total_cmp);
        values
    }
}

/// At least three significant digits, with commas between thousands.
pub fn figure(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => indicatif::HumanCount(value.round() as u64).to_string(),
    }
}
