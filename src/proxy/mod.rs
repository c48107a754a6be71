//! The sockets, threads and clocks around the [`session`](crate::session)s.
//!
//! The main thread accepts connections and does the housekeeping. Each worker is a thread with a
//! runtime of its own, which serves its clients and their lanes without locks.

mod admission;
mod backend;
mod connection;
mod dialer;
mod endpoint;
mod internal;
mod lanes;
mod listener;
mod proxy_header;
mod questions;
mod recorder;
mod stream;
mod tls;
mod topology;
mod upkeep;
mod worker;

pub use dialer::Dialer;
pub use internal::{InternalConnection, Refused, field};
pub use recorder::FINDINGS_TARGET;
pub use tls::Tls;
pub use upkeep::Reloader;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Context as _;
use tokio::task::JoinSet;

use self::{
    backend::Backend,
    endpoint::Endpoint,
    listener::Acceptor,
    recorder::Outputs,
    worker::{Order, Workers},
};
use crate::{
    audit::Audit,
    config::{Address, Config, ServerConfig, units::MODES},
    observe::Telemetry,
    web,
};

/// Lets a client that connected just before the ports closed send its first commands.
const NEWCOMERS_GRACE: Duration = Duration::from_millis(200);

/// A running proxy.
pub struct Proxy {
    env: Arc<Environment>,
    address: Address,
    workers: Workers,
    /// The tasks that bring in new clients.
    intake: JoinSet<()>,
    /// The tasks that go on while clients drain.
    services: JoinSet<()>,
}

/// What every thread shares.
struct Environment {
    config: ServerConfig,
    endpoints: Vec<Arc<Endpoint>>,
    outputs: Arc<Outputs>,
}

impl Proxy {
    /// Listens and serves. With a `reloader`, the policy follows the configuration file.
    pub async fn start(config: Config, reloader: Option<Reloader>) -> anyhow::Result<Self> {
        let env = Environment::new(config)?;
        let workers = Workers::start(&env)?;
        let acceptor = Arc::new(Acceptor::new(env.clone(), workers.dispatcher()));
        let (mut intake, mut services) = (JoinSet::new(), JoinSet::new());
        // Before a port opens, since SIGHUP would end the process until then.
        services.spawn(upkeep::run(env.clone(), reloader)?);
        let mut open = Vec::new();
        for endpoint in &env.endpoints {
            open.push(topology::start(endpoint, &acceptor, &mut intake).await?);
        }
        if let Some(config) = env.config.http.clone() {
            let listener = listener::bind_tcp(config.listen, env.config.reuse_port)
                .with_context(|| format!("cannot serve HTTP on {}", config.listen))?;
            tracing::info!("dashboard and metrics on http://{}", listener.local_addr()?);
            services.spawn(web::serve(listener, config, env.http_sources(&open)));
            for (_, backend) in &open {
                services.spawn(upkeep::watch_upstream(backend.clone()));
            }
        }
        for (address, backend) in &open {
            let Endpoint { config, policy, .. } = &*backend.endpoint;
            let (upstream, mode) = (topology::describe(config), MODES.name(policy.load().mode));
            let (endpoint, workers) = (config.name.as_deref(), env.config.workers);
            tracing::info!(endpoint, %upstream, %mode, workers, "listening on {address}");
        }
        let address = open.swap_remove(0).0;
        Ok(Self { env, address, workers, intake, services })
    }

    /// Where clients connect to the first endpoint.
    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn telemetry(&self) -> &Telemetry {
        &self.env.outputs.telemetry
    }

    /// Stops accepting, and lets work in flight finish until the drain timeout or until `hurry`.
    /// With `settle`, it also waits for the rules that need a few seconds.
    pub async fn stop(mut self, settle: bool, hurry: impl Future<Output = ()>) {
        let telemetry = &self.env.outputs.telemetry;
        telemetry.health.draining.store(true, Relaxed);
        self.intake.shutdown().await;
        if telemetry.health.clients.load(Relaxed) > 0 {
            tokio::time::sleep(NEWCOMERS_GRACE).await;
        }
        self.workers.order(|| Order::Drain { settle });
        tokio::select! {
            () = self.workers.finished() => {}
            () = tokio::time::sleep(self.env.config.limits.drain_timeout) => {}
            () = hurry => {}
        }
        self.workers.order(|| Order::Stop);
        self.workers.finished().await;
        self.services.shutdown().await;
        self.env.outputs.audit_findings();
        self.env.outputs.audit.iter().for_each(|audit| audit.close());
    }
}

impl Environment {
    fn new(Config { server, policy, other_policies, .. }: Config) -> anyhow::Result<Arc<Self>> {
        let audit = server.audit.as_ref().map(Audit::open).transpose();
        let outputs = Outputs::new(audit.context("cannot open the audit log")?);
        let policies = std::iter::once(policy).chain(other_policies);
        let endpoints = (0..server.endpoints.len())
            .zip(policies)
            .map(|(index, policy)| Endpoint::new(&server, index, policy))
            .collect::<anyhow::Result<_>>()?;
        Ok(Arc::new(Self { config: server, endpoints, outputs }))
    }

    fn http_sources(&self, open: &[(Address, Arc<Backend>)]) -> web::Sources {
        let describe = |(address, backend): &(Address, Arc<Backend>)| {
            let Endpoint { config, policy, upstream_up, .. } = &*backend.endpoint;
            web::Endpoint {
                name: config.name.clone(),
                listen: address.to_string(),
                upstream: topology::describe(config),
                policy: policy.clone(),
                upstream_up: upstream_up.clone(),
            }
        };
        web::Sources {
            audit: self.outputs.audit.clone(),
            telemetry: self.outputs.telemetry.clone(),
            endpoints: open.iter().map(describe).collect(),
        }
    }
}
