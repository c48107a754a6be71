//! The main thread's periodic tasks: reloading, and checking that each upstream answers.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;
use tokio::signal::unix::{SignalKind, signal};

use super::{Environment, backend::Backend, internal::InternalConnection, topology};
use crate::config::{
    self, Config, ConfigError, HttpConfig, Mistake, ServerConfig, Watcher, outline,
};

const PERIOD: Duration = Duration::from_secs(1);

/// How long a server counts as unavailable after it has told a client that it is busy or loading.
const UNAVAILABLE_FOR: Duration = Duration::from_secs(3);

/// Follows the configuration file.
pub struct Reloader {
    pub watcher: Watcher,
    /// The settings as the file had them at the start.
    pub baseline: ServerConfig,
}

/// SIGHUP is caught from the moment that this returns.
pub fn run(
    env: Arc<Environment>,
    mut reloader: Option<Reloader>,
) -> io::Result<impl Future<Output = ()>> {
    let mut hangups = signal(SignalKind::hangup())?;
    audit_start(&env);
    publish_undo_size(&env);
    Ok(async move {
        loop {
            let is_asked = tokio::time::timeout(PERIOD, hangups.recv()).await.is_ok();
            env.outputs.audit_findings();
            publish_undo_size(&env);
            env.outputs.audit.iter().filter(|_| is_asked).for_each(|audit| audit.reopen());
            if let Some(Reloader { watcher, baseline }) = &mut reloader
                && let Some(loaded) = watcher.poll(is_asked)
                && let Err(error) = loaded.and_then(|config| adopt(&env, config, baseline))
            {
                reject(&env, &error);
            }
            for endpoint in &env.endpoints {
                config::set_clock(&endpoint.policy.load());
                match endpoint.tls.reload_if_changed() {
                    Some(Ok(())) => tracing::info!("reloaded the certificates"),
                    Some(Err(error)) => tracing::error!("keeping the old certificates: {error:#}"),
                    None => {}
                }
            }
        }
    })
}

fn publish_undo_size(env: &Environment) {
    if let Some((store, config)) = env.undo.as_ref().zip(env.config.undo.as_ref()) {
        let health = &env.outputs.telemetry.health;
        health.undo_bytes.store(store.folder_bytes(), Relaxed);
        health.undo_max_bytes.store(config.max_size, Relaxed);
    }
}

fn audit_start(env: &Environment) {
    let Some(audit) = &env.outputs.audit else { return };
    for endpoint in &env.endpoints {
        let (config, name) = (&endpoint.config, endpoint.config.name.as_deref());
        audit.endpoint(name, &config.listen.to_string(), &topology::describe(config));
        let policy = endpoint.policy.load();
        audit.policy_loaded(name, &policy.hash, &outline::drills(&policy));
    }
}

/// Replaces the policy of every endpoint, or of none.
fn adopt(env: &Environment, config: Config, baseline: &ServerConfig) -> Result<(), ConfigError> {
    let Config { server, policy, other_policies, .. } = config;
    let names: Vec<_> = server.endpoints.iter().map(|endpoint| &endpoint.name).collect();
    if env.endpoints.iter().any(|running| !names.contains(&&running.config.name)) {
        let gone = Mistake::new("an endpoint that is being served is no longer in the file");
        return Err(gone.help("removing or renaming an endpoint needs a restart").into());
    }
    for (name, mut policy) in names.into_iter().zip([policy].into_iter().chain(other_policies)) {
        let Some(endpoint) = env.endpoints.iter().find(|running| running.config.name == *name)
        else {
            continue;
        };
        let old = endpoint.policy.load_full();
        policy.inherit(&old);
        if let Some(audit) = &env.outputs.audit {
            audit.policy_loaded(name.as_deref(), &policy.hash, &outline::changes(&old, &policy));
        }
        endpoint.policy.store(Arc::new(policy));
    }
    let health = &env.outputs.telemetry.health;
    health.reloads.fetch_add(1, Relaxed);
    *health.rejected_config.lock() = None;
    if let (Some(running), Some(http)) = (&env.http, &server.http) {
        env.outputs.telemetry.traffic.name_keys(!http.key_shapes);
        running.store(Arc::new(HttpConfig { listen: running.load().listen, ..http.clone() }));
    }
    let changed = baseline.changed_settings(&server);
    health.awaiting_restart.lock().clone_from(&changed);
    if !changed.is_empty() {
        tracing::warn!("these settings change only with a restart: {}", changed.join(", "));
    }
    tracing::info!("reloaded the policy");
    Ok(())
}

fn reject(env: &Environment, error: &ConfigError) {
    let (health, summary) = (&env.outputs.telemetry.health, error.summary());
    health.failed_reloads.fetch_add(1, Relaxed);
    env.outputs.audit.iter().for_each(|audit| audit.policy_rejected(&summary));
    *health.rejected_config.lock() = Some(summary);
    tracing::error!(
        "keeping the old policy:\n{}",
        anstream::adapter::strip_str(&error.to_string())
    );
}

/// Keeps `/readyz` up to date, by a PING each second on one connection.
pub async fn watch_upstream(backend: Arc<Backend>) {
    let endpoint = &backend.endpoint;
    let (mut counted, mut last_unavailable) = (0, None);
    loop {
        if let Ok(upstream) = backend.upstream().await
            && let Ok(mut connection) =
                InternalConnection::open(&endpoint.dialer, &upstream, None).await
        {
            while backend.still_uses(&upstream)
                && let Ok(reply) = connection.ask(&[b"PING"]).await
            {
                let count = endpoint.sessions.unavailable_replies.load(Relaxed);
                if std::mem::replace(&mut counted, count) != count {
                    last_unavailable = Some(Instant::now());
                }
                let is_up = match &reply {
                    // A server checks the login first, so only its replies to clients show
                    // whether it is busy or loading.
                    OwnedFrame::Error(text)
                        if text.starts_with("NOAUTH") || text.starts_with("NOPERM") =>
                    {
                        last_unavailable.is_none_or(|at| at.elapsed() >= UNAVAILABLE_FOR)
                    }
                    OwnedFrame::Error(_) => false,
                    _ => true,
                };
                endpoint.upstream_up.store(is_up, Relaxed);
                tokio::time::sleep(PERIOD).await;
            }
        }
        endpoint.upstream_up.store(false, Relaxed);
        tokio::time::sleep(PERIOD / 4).await;
    }
}
