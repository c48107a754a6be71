//! `respguard` with no subcommand: serves until it is told to stop.

use std::process::ExitCode;

use tracing::Level;
use tracing_subscriber::filter::Targets;

use super::{flags::ServeFlags, log::Log, sandbox::Sandbox, signals::Signals};
use crate::{
    config::Watcher,
    proxy::{Proxy, Reloader},
};

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: ServeFlags) -> anyhow::Result<ExitCode> {
    let source = flags.source();
    let watcher = Watcher::new(source.clone());
    let mut config = source.load()?;
    let baseline = config.server.clone();
    let log = Log::start(flags.log_format, Targets::new().with_default(Level::INFO));
    if let Some(seed) = config.policy.drill_seed {
        tracing::warn!(seed, "drills are on: the configuration may inject faults");
    }
    let mut signals = Signals::catch_twice()?;
    let _sandbox = Sandbox::start_if(flags.sandbox, &mut config.server).await?;

    let proxy = Proxy::start(config, Some(Reloader { watcher, baseline })).await?;
    log.count_dropped_lines_in(&proxy.telemetry().health);
    signals.next().await;
    tracing::info!("draining; a second signal stops at once");
    proxy.stop(false, async { _ = signals.next().await }).await;
    Ok(ExitCode::SUCCESS)
}
