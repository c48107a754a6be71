//! This proxy, as far as the fleet is concerned with it.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use arc_swap::ArcSwap;

use super::replicas::Description;
use crate::{
    guard::{Action, ActiveRule, Policy},
    observe::Telemetry,
};

type EndpointName = Option<Arc<str>>;

pub struct Member {
    pub host: String,
    pub listen: String,
    pub started: SystemTime,
    pub telemetry: Telemetry,
    /// The policy of each endpoint. There is at least one.
    pub policies: Vec<(EndpointName, Arc<ArcSwap<Policy>>)>,
}

impl Member {
    pub(super) fn describe(&self) -> Description {
        Description {
            host: self.host.clone(),
            listen: self.listen.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            policy_hash: self.policies[0].1.load().hash.clone(),
            started: self.started,
            commands: self.telemetry.traffic.totals().commands.iter().sum(),
            connections: self.telemetry.health.clients.load(Relaxed),
        }
    }

    /// Visits each rule that is on, with its name in the store: `RULE` or `ENDPOINT/RULE`.
    pub(super) fn for_each_rule(&self, mut visit: impl FnMut(&dyn fmt::Display, &ActiveRule)) {
        for (endpoint, policy) in &self.policies {
            for rule in policy.load().rules().iter().filter(|rule| rule.action != Action::Off) {
                match endpoint {
                    Some(endpoint) => visit(&format_args!("{endpoint}/{}", rule.info.id), rule),
                    None => visit(&rule.info.id, rule),
                }
            }
        }
    }

    /// Whether any rule judges a command by what is left of this proxy's share of a budget.
    pub(super) fn has_limits(&self) -> bool {
        let mut has_limits = false;
        self.for_each_rule(|_, rule| {
            let is_limit = rule.team.is_some() || rule.action == Action::Block;
            has_limits |= is_limit && rule.check.budget().is_some();
        });
        has_limits
    }
}
