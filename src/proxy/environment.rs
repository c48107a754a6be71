//! What every thread shares.

use std::sync::Arc;

use anyhow::Context as _;
use arc_swap::ArcSwap;

use super::{background::Background, checks::Checks, endpoint::Endpoint, recorder::Outputs};
use crate::{
    audit::Audit,
    config::{Config, HttpConfig, ServerConfig},
    undo::Store,
};

pub struct Environment {
    pub config: ServerConfig,
    pub endpoints: Vec<Arc<Endpoint>>,
    pub outputs: Arc<Outputs>,
    pub undo: Option<Arc<Store>>,
    /// The `[http]` settings in force. All but the address follow the file.
    pub http: Option<Arc<ArcSwap<HttpConfig>>>,
    pub background: Background,
}

impl Environment {
    pub fn new(Config { server, policy, other_policies, .. }: Config) -> anyhow::Result<Arc<Self>> {
        let audit = server.audit.as_ref().map(Audit::open).transpose();
        let audit = audit.context("cannot open the audit log")?;
        let undo = server.undo.as_ref().map(|config| {
            Store::open(config)
                .with_context(|| format!("cannot open the undo store {}", config.path.display()))
        });
        let policies = std::iter::once(policy).chain(other_policies);
        let endpoints: Vec<_> = (0..server.endpoints.len())
            .zip(policies)
            .map(|(index, policy)| Endpoint::new(&server, index, policy))
            .collect::<anyhow::Result<_>>()?;
        let outputs = Outputs::new(audit, Checks::new(endpoints.clone()));
        let background = Background::start(server.workers)?;
        Ok(Arc::new(Self {
            undo: undo.transpose()?,
            http: server.http.clone().map(|http| Arc::new(ArcSwap::from_pointee(http))),
            config: server,
            endpoints,
            outputs,
            background,
        }))
    }
}
