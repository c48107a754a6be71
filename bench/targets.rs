//! The figures that respguard sets out to meet.

use crate::contender::Contender::{self, *};
use crate::results::Metric::{self, *};
use crate::results::Results;

use Bound::{AtLeast, AtMost};

pub struct Target {
    pub scenario: String,
    pub metric: Metric,
    pub subject: Contender,
    /// With one, the bound is on the subject's figure divided by this contender's.
    pub baseline: Option<Contender>,
    pub bound: Bound,
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    /// A figure to hold a target against.
    None,
}

impl Target {
    pub fn measured(&self, results: &Results) -> Option<f64> {
        let median = |contender| results.median(&self.scenario, contender, self.metric);
        Some(median(self.subject)? / self.baseline.map_or(Some(1.0), median)?)
    }
}

pub fn all() -> Vec<Target> {
    let mut targets = Vec::new();
    for (depth, twemproxy, predixy) in [(1, 1.3, 1.2), (16, 3.5, 1.7), (128, 9.5, 2.0)] {
        for (command, respguard) in [("get", Respguard), ("set", ShareAll)] {
            let scenario = format!("{command}-{depth}");
            targets.push(ratio(&scenario, ProxyCpu, Twemproxy, respguard, AtLeast(twemproxy)));
            targets.push(ratio(&scenario, ProxyCpu, Predixy, respguard, AtLeast(predixy)));
        }
    }
    targets.extend([
        ratio("set-1", ProxyCpu, Respguard, Haproxy, AtMost(1.05)),
        ratio("set-16", ProxyCpu, Respguard, Haproxy, AtMost(1.05)),
        ratio("get-1", Throughput, Respguard, Direct, AtLeast(0.9)),
        ratio("get-16", Throughput, Respguard, Direct, AtLeast(0.9)),
        ratio("lone-client", P50, Respguard, Haproxy, AtMost(1.05)),
        ratio("large-get", ProxyCpu, Respguard, Haproxy, AtMost(1.25)),
        ratio("large-set", ProxyCpu, Respguard, Haproxy, AtMost(1.25)),
        ratio("huge-get", ProxyCpu, Respguard, Haproxy, AtMost(1.25)),
        ratio("huge-set", ProxyCpu, Respguard, Haproxy, AtMost(1.25)),
        ratio("million-elements", ProxyCpu, Respguard, Haproxy, AtMost(1.25)),
        // The reply is 68 MiB, so only a proxy that streams it stays under half of that.
        ceiling("million-elements", PeakMemory, 34.0),
        ceiling("idle", ClientMemory, 3.0),
        ceiling("idle-after-burst", ClientMemory, 3.0),
        ratio("keys", LongestHold, Direct, Respguard, AtLeast(50.0)),
        ratio("keys", TotalTime, Respguard, Direct, AtMost(4.0)),
        ratio("ttl-get", ProxyCpu, ThousandPolicies, OnePolicy, AtMost(1.05)),
        ratio("ttl-set", ProxyCpu, ThousandPolicies, OnePolicy, AtMost(1.05)),
        ratio("ttl-hset-1", Throughput, OnePolicy, OtherPolicy, AtLeast(0.5)),
        ratio("ttl-hset-16", Throughput, OnePolicy, OtherPolicy, AtLeast(0.5)),
        ratio("audit", Throughput, Audit, Respguard, AtLeast(0.8)),
        ratio("audit", Throughput, Monitor, Direct, Bound::None),
    ]);
    targets
}

fn ratio(
    scenario: &str,
    metric: Metric,
    subject: Contender,
    baseline: Contender,
    bound: Bound,
) -> Target {
    Target { scenario: scenario.to_owned(), metric, subject, baseline: Some(baseline), bound }
}

fn ceiling(scenario: &str, metric: Metric, most: f64) -> Target {
    Target { baseline: None, ..ratio(scenario, metric, Respguard, Respguard, AtMost(most)) }
}
