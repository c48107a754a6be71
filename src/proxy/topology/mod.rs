//! Finds the servers, and opens a port for each.

use std::sync::Arc;

use tokio::task::JoinSet;

use super::{
    Environment,
    backend::Backend,
    listener::{Doorman, Listener},
};
use crate::{command::Spec, config::Address, session::Addresses};

/// Spawns the accepting tasks into `intake`. Returns the main port and what is behind it.
pub async fn start(
    env: &Arc<Environment>,
    doorman: &Arc<Doorman>,
    intake: &mut JoinSet<()>,
) -> anyhow::Result<(Address, Arc<Backend>)> {
    let listener = Listener::bind(&env.config.listen, env.config.reuse_port)?;
    let address = listener.address.clone();
    let backend = Backend::new(env.config.upstream.clone(), |_| Arc::new(Standalone));
    intake.spawn(doorman.clone().serve(listener, backend.clone()));
    Ok((address, backend))
}

#[derive(Debug)]
struct Standalone;

impl Addresses for Standalone {
    fn translate(&self, _command: Option<&Spec>, _reply: &[u8]) -> Option<Vec<u8>> {
        None
    }
}
