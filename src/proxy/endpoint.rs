//! One listening address and the server behind it. Nothing here is shared with another endpoint.

use std::sync::{Arc, atomic::AtomicBool};

use arc_swap::ArcSwap;

use super::{dialer::Dialer, questions::Researcher, tls::Tls};
use crate::{
    config::{EndpointConfig, ServerConfig},
    guard::Policy,
    session::{AuditLevel, Shared},
};

pub struct Endpoint {
    /// Its place in [`ServerConfig::endpoints`].
    pub index: usize,
    pub config: EndpointConfig,
    pub policy: Arc<ArcSwap<Policy>>,
    pub sessions: Shared,
    pub tls: Arc<Tls>,
    pub dialer: Dialer,
    pub researcher: Researcher,
    /// The upstream answered when it was last asked.
    pub upstream_up: Arc<AtomicBool>,
}

impl Endpoint {
    pub fn new(server: &ServerConfig, index: usize, policy: Policy) -> anyhow::Result<Arc<Self>> {
        let config = server.endpoints[index].clone();
        let audit_level = server.audit.as_ref().map_or(AuditLevel::Off, |audit| audit.level);
        let tls = Arc::new(Tls::load(&config)?);
        Ok(Arc::new(Self {
            index,
            config,
            policy: Arc::new(ArcSwap::from_pointee(policy)),
            sessions: Shared::new(server.limits.session, audit_level),
            dialer: Dialer::new(tls.clone(), server.limits.connect_timeout),
            tls,
            researcher: Researcher::default(),
            upstream_up: Arc::default(),
        }))
    }
}
