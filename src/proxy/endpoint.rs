//! One listening address and the server behind it. Nothing here is shared with another endpoint.

use std::sync::{Arc, Weak, atomic::AtomicBool};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{dialer::Dialer, own_login::OwnLogin, tls::Tls};
use crate::{
    config::{Address, EndpointConfig, ServerConfig, Upstream},
    guard::Policy,
    observe::needs::{Refusals, Setup},
    session::{AuditLevel, Shared, UndoRules},
    upstream::Capacity,
};

pub struct Endpoint {
    /// Its place in [`ServerConfig::endpoints`].
    pub index: usize,
    pub config: EndpointConfig,
    pub policy: Arc<ArcSwap<Policy>>,
    pub sessions: Shared,
    pub tls: Arc<Tls>,
    pub dialer: Dialer,
    pub own_login: Option<OwnLogin>,
    pub refusals: Arc<Refusals>,
    /// The upstream answered when it was last asked.
    pub upstream_up: Arc<AtomicBool>,
    /// One for each server that a worker has a router for.
    capacities: Mutex<HashMap<Address, Weak<Capacity>>>,
}

impl Endpoint {
    pub fn new(server: &ServerConfig, index: usize, policy: Policy) -> anyhow::Result<Arc<Self>> {
        let config = server.endpoints[index].clone();
        let audit_level = server.audit.as_ref().map_or(AuditLevel::Off, |audit| audit.level);
        let undo = server
            .undo
            .as_ref()
            .map(|undo| UndoRules::new(undo.keys.clone(), undo.changes.clone(), undo.max_key));
        let tls = Arc::new(Tls::load(&config)?);
        let dialer = Dialer::new(tls.clone(), server.limits.connect_timeout);
        let policy = Arc::new(ArcSwap::from_pointee(policy));
        let mut sessions = Shared::new(server.limits.session, audit_level, undo);
        sessions.has_own_login = config.login.is_some();
        Ok(Arc::new(Self {
            own_login: config.login.clone().map(|login| OwnLogin::new(login, dialer.clone())),
            refusals: Arc::new(Refusals::new(policy.clone(), Setup::of(server, &config))),
            index,
            config,
            policy,
            sessions,
            dialer,
            tls,
            capacities: Mutex::default(),
            upstream_up: Arc::default(),
        }))
    }

    pub fn capacity_of(&self, upstream: &Upstream, config: &ServerConfig) -> Arc<Capacity> {
        let mut capacities = self.capacities.lock();
        capacities.retain(|_, capacity| capacity.strong_count() > 0);
        let known = capacities.entry(upstream.address.clone()).or_default();
        let capacity = known.upgrade().unwrap_or_else(|| {
            Arc::new(Capacity::new(config.limits.upstream_connections, config.workers))
        });
        *known = Arc::downgrade(&capacity);
        capacity
    }
}
