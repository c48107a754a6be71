//! The sockets, threads and clocks around the [`upstream`](crate::upstream) routers.
//!
//! Each worker is a thread with an event loop that serves its clients without locks; the first one
//! also accepts. Handshakes, dials and script analyses run in the background and reach a worker by
//! mail. The main thread reloads the policy, follows the topology and serves HTTP.

mod admission;
mod backend;
mod background;
mod checks;
mod closing;
mod dialer;
mod endpoint;
mod environment;
mod fleet;
mod internal;
mod listener;
mod mailbox;
mod own_login;
mod proxy_header;
mod recorder;
mod server;
mod socket;
#[cfg(target_os = "linux")]
mod splice;
mod stream;
mod tasks;
mod throttle;
mod tls;
mod token;
mod topology;
mod upkeep;
mod worker;
mod workers;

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
    backend::Backend, endpoint::Endpoint, environment::Environment, fleet::Membership,
    mailbox::Message, workers::Workers,
};
use crate::{
    config::{Address, Config, units::MODES},
    fleet::Fleet,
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
    membership: Option<Membership>,
    /// The tasks that bring in new clients.
    intake: JoinSet<()>,
    /// The tasks that go on while clients drain.
    services: JoinSet<()>,
}

impl Proxy {
    /// Listens and serves. With a `reloader`, the policy follows the configuration file.
    pub async fn start(config: Config, reloader: Option<Reloader>) -> anyhow::Result<Self> {
        let env = Environment::new(config)?;
        let (workers, acceptor) = Workers::start(&env)?;
        let (mut intake, mut services) = (JoinSet::new(), JoinSet::new());
        // Before a port opens, since SIGHUP would end the process until then.
        services.spawn(upkeep::run(env.clone(), reloader)?);
        let mut open = Vec::new();
        for endpoint in &env.endpoints {
            open.push(topology::start(endpoint, &acceptor, &mut intake).await?);
        }
        let join = |config| Membership::start(&env, config, &open[0].0);
        let membership = env.config.fleet.clone().map(join).transpose()?;
        if let Some(http) = env.http.clone() {
            let config = http.load_full();
            let listener = listener::bind_tcp(config.listen, env.config.reuse_port)
                .with_context(|| format!("cannot serve HTTP on {}", config.listen))?;
            tracing::info!("dashboard and metrics on http://{}", listener.local_addr()?);
            let fleet = membership.as_ref().map(|membership| membership.fleet.clone());
            services.spawn(web::serve(listener, http, env.http_sources(&open, fleet)));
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
        Ok(Self { env, address, workers, membership, intake, services })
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
        self.workers.tell(|| Message::Drain { settle });
        let drained = async {
            self.workers.finished().await;
            if settle {
                self.env.outputs.checks.finished().await;
            }
        };
        tokio::select! {
            () = drained => {}
            () = tokio::time::sleep(self.env.config.limits.drain_timeout) => {}
            () = hurry => {}
        }
        self.workers.tell(|| Message::Stop);
        self.workers.finished().await;
        self.services.shutdown().await;
        self.env.undo.iter().for_each(|store| store.close());
        self.env.outputs.audit_findings();
        self.env.outputs.audit.iter().for_each(|audit| audit.close());
        if let Some(membership) = self.membership {
            membership.leave().await;
        }
    }
}

impl Environment {
    fn http_sources(
        &self,
        open: &[(Address, Arc<Backend>)],
        fleet: Option<Arc<Fleet>>,
    ) -> web::Sources {
        let describe = |(address, backend): &(Address, Arc<Backend>)| {
            let Endpoint { config, policy, upstream_up, refusals, .. } = &*backend.endpoint;
            web::Endpoint {
                name: config.name.clone(),
                listen: address.to_string(),
                upstream: topology::describe(config),
                policy: policy.clone(),
                upstream_up: upstream_up.clone(),
                refusals: refusals.clone(),
            }
        };
        web::Sources {
            audit: self.outputs.audit.clone(),
            telemetry: self.outputs.telemetry.clone(),
            fleet,
            endpoints: open.iter().map(describe).collect(),
        }
    }
}
