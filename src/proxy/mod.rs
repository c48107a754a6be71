//! The sockets, threads and clocks around the [`session`](crate::session)s.
//!
//! The main thread accepts connections and does the housekeeping. Each worker is a thread with a
//! runtime of its own, which serves its clients and their lanes without locks.

mod admission;
mod backend;
mod connection;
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

pub use backend::Dialer;
pub use internal::{InternalConnection, Refused, field};
pub use recorder::FINDINGS_TARGET;
pub use tls::Tls;
pub use upkeep::Reloader;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context as _;
use arc_swap::ArcSwap;
use tokio::task::JoinSet;

use self::{
    listener::Acceptor,
    questions::Researcher,
    recorder::Outputs,
    worker::{Order, Workers},
};
use crate::{
    audit::Audit,
    config::{Address, Config, ServerConfig},
    guard::Policy,
    observe::Telemetry,
    session::{AuditLevel, Shared},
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
    policy: Arc<ArcSwap<Policy>>,
    sessions: Shared,
    outputs: Arc<Outputs>,
    upstream_up: Arc<AtomicBool>,
    tls: Arc<Tls>,
    dialer: Dialer,
    researcher: Researcher,
}

impl Proxy {
    /// Listens and serves. With a `reloader`, the policy follows the configuration file.
    pub async fn start(
        Config { server, policy, .. }: Config,
        reloader: Option<Reloader>,
    ) -> anyhow::Result<Self> {
        let audit = server.audit.as_ref().map(Audit::open).transpose();
        let outputs = Outputs::new(audit.context("cannot open the audit log")?);
        let audit_level = server.audit.as_ref().map_or(AuditLevel::Off, |audit| audit.level);
        let tls = Arc::new(Tls::load(&server)?);
        let env = Arc::new(Environment {
            policy: Arc::new(ArcSwap::from_pointee(policy)),
            sessions: Shared::new(server.limits.session, audit_level),
            dialer: Dialer::new(tls.clone(), server.limits.connect_timeout),
            researcher: Researcher::default(),
            config: server,
            outputs,
            upstream_up: Arc::default(),
            tls,
        });
        let workers = Workers::start(&env)?;
        let acceptor = Arc::new(Acceptor::new(env.clone(), workers.dispatcher()));
        let (mut intake, mut services) = (JoinSet::new(), JoinSet::new());
        // Before the port opens, since SIGHUP would end the process until then.
        services.spawn(upkeep::run(env.clone(), reloader)?);
        let (address, backend) = topology::start(&env, &acceptor, &mut intake).await?;
        let upstream = topology::describe(&env.config);

        if let Some(config) = env.config.http.clone() {
            let listener = listener::bind_tcp(config.listen, env.config.reuse_port)
                .with_context(|| format!("cannot serve HTTP on {}", config.listen))?;
            tracing::info!("dashboard and metrics on http://{}", listener.local_addr()?);
            services.spawn(web::serve(
                listener,
                config,
                env.http_sources(&address, upstream.clone()),
            ));
            services.spawn(upkeep::watch_upstream(env.clone(), backend));
        }
        let mode = format!("{:?}", env.policy.load().mode).to_lowercase();
        tracing::info!(%upstream, %mode, workers = env.config.workers, "listening on {address}");
        Ok(Self { env, address, workers, intake, services })
    }

    /// Where clients connect.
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
    fn http_sources(&self, listen: &Address, upstream: String) -> web::Sources {
        let (telemetry, policy) = (self.outputs.telemetry.clone(), self.policy.clone());
        web::Sources {
            audit: self.outputs.audit.clone(),
            telemetry,
            endpoints: vec![web::Endpoint {
                name: None,
                policy,
                listen: listen.to_string(),
                upstream,
                upstream_up: self.upstream_up.clone(),
            }],
        }
    }
}
