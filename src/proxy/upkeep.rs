//! The main thread's chores: reloading, and asking whether the upstream is there.

use std::{
    fmt, io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redis_protocol::resp2::types::OwnedFrame;
use tokio::signal::unix::{SignalKind, signal};

use super::{Environment, backend::Backend, internal::InternalConnection};
use crate::config::{Config, ConfigError, ServerConfig, Watcher};

const PERIOD: Duration = Duration::from_secs(1);

/// Follows the configuration file.
pub struct Reloader {
    pub watcher: Watcher,
    /// The settings as the file had them at the start.
    pub baseline: ServerConfig,
}

/// Keeps a fault that strikes every connection from flooding the log.
#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub fn warn(&self, message: impl fmt::Display) {
        let mut last = self.0.lock();
        if last.is_none_or(|last| last.elapsed() >= PERIOD) {
            *last = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

/// SIGHUP is caught from the moment that this returns.
pub fn run(
    env: Arc<Environment>,
    mut reloader: Option<Reloader>,
) -> io::Result<impl Future<Output = ()>> {
    let mut hangups = signal(SignalKind::hangup())?;
    Ok(async move {
        loop {
            let is_asked = tokio::time::timeout(PERIOD, hangups.recv()).await.is_ok();
            env.outputs.audit_findings();
            env.outputs.audit.iter().filter(|_| is_asked).for_each(|audit| audit.reopen());
            if let Some(Reloader { watcher, baseline }) = &mut reloader
                && let Some(loaded) = watcher.poll(is_asked)
            {
                adopt(&env, loaded, baseline);
            }
            for reloaded in env.endpoints.iter().filter_map(|each| each.tls.reload_if_changed()) {
                match reloaded {
                    Ok(()) => tracing::info!("reloaded the certificates"),
                    Err(error) => tracing::error!("keeping the old certificates: {error:#}"),
                }
            }
        }
    })
}

fn adopt(env: &Environment, loaded: Result<Config, ConfigError>, baseline: &ServerConfig) {
    let health = &env.outputs.telemetry.health;
    match loaded {
        Ok(Config { server, policy, other_policies, .. }) => {
            let policies = std::iter::once(policy).chain(other_policies);
            for (config, policy) in server.endpoints.iter().zip(policies) {
                let running = env.endpoints.iter().find(|each| each.config.name == config.name);
                running.inspect(|endpoint| endpoint.policy.store(Arc::new(policy)));
            }
            health.reloads.fetch_add(1, Relaxed);
            let changed = baseline.changed_settings(&server);
            if !changed.is_empty() {
                tracing::warn!("these settings change only with a restart: {}", changed.join(", "));
            }
            tracing::info!("reloaded the policy");
        }
        Err(error) => {
            health.failed_reloads.fetch_add(1, Relaxed);
            tracing::error!(
                "keeping the old policy:\n{}",
                anstream::adapter::strip_str(&error.to_string())
            );
        }
    }
}

/// Keeps `/readyz` true to the upstream, by a PING each second on one connection.
pub async fn watch_upstream(backend: Arc<Backend>) {
    let (is_up, dialer) = (&backend.endpoint.upstream_up, &backend.endpoint.dialer);
    loop {
        if let Ok(upstream) = backend.upstream().await
            && let Ok(mut side) = InternalConnection::open(dialer, &upstream, None).await
        {
            while backend.still_uses(&upstream)
                && let Ok(answer) = side.ask(&[b"PING"]).await
            {
                // Refusing a stranger is a healthy server's answer; LOADING and BUSY are not.
                let is_refusal =
                    |text: &str| text.starts_with("NOAUTH") || text.starts_with("NOPERM");
                is_up.store(
                    !matches!(&answer, OwnedFrame::Error(text) if !is_refusal(text)),
                    Relaxed,
                );
                tokio::time::sleep(PERIOD).await;
            }
        }
        is_up.store(false, Relaxed);
        tokio::time::sleep(PERIOD / 4).await;
    }
}
