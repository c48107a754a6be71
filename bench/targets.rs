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
    for (scenario, contender, lead) in [
        ("deployed-get-1", Deployed, 1.0),
        ("deployed-get-16", Deployed, 2.0),
        ("deployed-set-1", Deployed, 1.0),
        ("deployed-set-16", Deployed, 1.0),
        ("deployed-count-16", Deployed, 1.0),
        ("deployed-set-1", OnePolicy, 1.05),
        ("deployed-set-16", OnePolicy, 1.3),
        ("deployed-count-16", OnePolicy, 1.2),
        ("lock-16", Respguard, 1.2),
        ("crowd-40", Respguard, 0.9),
        ("crowd-150", Respguard, 1.1),
    ] {
        targets.push(ratio(scenario, ProxyCpu, Predixy, contender, AtLeast(lead)));
    }
    for scenario in ["deployed-get-1", "deployed-set-16"] {
        targets.push(ratio(scenario, ProxyCpu, FewRights, Respguard, AtMost(1.05)));
        targets.push(ratio(scenario, RedisCpu, Direct, Deployed, Bound::None));
    }
    for scenario in ["100k-get", "huge-get"] {
        targets.push(ratio(scenario, ProxyCpu, Twemproxy, Respguard, AtLeast(1.1)));
    }
    // These keep to each client's own connection, as they do in HAProxy.
    for scenario in ["script", "transaction", "mix-16"] {
        targets.push(ratio(scenario, ProxyCpu, Haproxy, Respguard, AtLeast(1.0)));
    }
    let leads = [
        (&["get-1", "set-1", "mix"][..], 1.15),
        (&["get-16", "set-16", "set-ex-16"], 2.0),
        (&["get-128", "set-128"], 3.0),
        (&["many-get", "many-set", "large-get", "large-set"], 1.1),
        (&["reconnect"], 1.0),
    ];
    for (scenarios, lead) in leads {
        for scenario in scenarios {
            let over = |peer| ratio(scenario, ProxyCpu, peer, Respguard, AtLeast(lead));
            targets.extend([Twemproxy, Predixy].map(over));
        }
    }
    for scenario in ["get-1", "set-1", "mix"] {
        targets.push(ratio(scenario, Throughput, Respguard, Direct, AtLeast(1.0)));
    }
    for scenario in ["ttl-hset-1", "ttl-hset-16", "ttl-count-1", "ttl-count-16"] {
        targets.push(ratio(scenario, Throughput, OnePolicy, OtherPolicy, AtLeast(0.85)));
    }
    targets.extend([
        ratio("reconnect-login", ProxyCpu, Predixy, Respguard, AtLeast(1.0)),
        ceiling("set-1", RedisCpu, 1500.0),
        ratio("unshared", ProxyCpu, ShareOff, Haproxy, AtMost(1.05)),
        ratio("rules", ProxyCpu, ThousandRules, OneRule, AtMost(1.5)),
        ratio("lone-client", P50, Respguard, Haproxy, AtMost(1.05)),
        ratio("huge-get", ProxyCpu, Respguard, Haproxy, AtMost(1.25)),
        ratio("huge-set", ProxyCpu, Respguard, Haproxy, AtMost(1.25)),
        ratio("million-elements", ProxyCpu, Respguard, Haproxy, AtMost(1.25)),
        // The reply is 68 MiB, so only a proxy that streams it stays under half of that.
        ceiling("million-elements", PeakMemory, 34.0),
        ceiling("idle", ClientMemory, 1.5),
        ceiling("idle-after-burst", ClientMemory, 1.5),
        ratio("keys", LongestHold, Direct, Respguard, AtLeast(50.0)),
        ratio("keys", TotalTime, Respguard, Direct, AtMost(4.0)),
        ratio("ttl-get", ProxyCpu, ThousandPolicies, OnePolicy, AtMost(1.05)),
        ratio("ttl-set", ProxyCpu, ThousandPolicies, OnePolicy, AtMost(1.05)),
        ratio("audit", Throughput, Audit, Respguard, AtLeast(0.85)),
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
