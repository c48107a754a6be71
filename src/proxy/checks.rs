//! Decides with which login a rule's deferred check runs, and notes when the server refuses it.

use std::sync::Arc;

use redis_protocol::resp2::types::OwnedFrame;
use tokio::{runtime::Handle, sync::Semaphore};

use super::{endpoint::Endpoint, internal::InternalConnection};
use crate::{
    command::CommandBuf,
    guard::{Client, DeferredCheck, FindingSink},
    observe::needs::{InternalCommand, table},
    resp::Reply,
};

/// Past this many checks on the proxy's own login, further ones use their client's.
const MAX_RUNNING: u32 = 64;

pub struct Checks {
    endpoints: Vec<Arc<Endpoint>>,
    runtime: Handle,
    running: Arc<Semaphore>,
}

impl Checks {
    /// Checks on the proxy's own login will run on the caller's runtime.
    pub fn new(endpoints: Vec<Arc<Endpoint>>) -> Self {
        let running = Arc::new(Semaphore::new(MAX_RUNNING as usize));
        Self { endpoints, runtime: Handle::current(), running }
    }

    /// Returns the check if it is for the worker to run. Otherwise it starts here, and its finding
    /// goes to the sink that `make_sink` returns.
    pub fn route<Sink: FindingSink>(
        &self,
        check: DeferredCheck,
        make_sink: impl FnOnce() -> Sink + Send + 'static,
    ) -> Option<DeferredCheck> {
        let command = InternalCommand::find(CommandBuf::new(&check.command).command().name());
        let rule = &*check.pending.rule.id;
        debug_assert!(
            rule.is_empty() || command.is_some_and(|command| table::lists(rule, command)),
            "the table of needs lacks a command of {rule}"
        );
        let (Some(command), Some(endpoint)) = (command, self.endpoint_of(&check.pending.client))
        else {
            return Some(check);
        };
        let refusals = endpoint.refusals.clone();
        let check = check.inspect(move |reply, client| match (reply, &client.user) {
            (OwnedFrame::Error(text), Some(user)) => {
                refusals.record(user, command.name, Some(text))
            }
            (_, Some(user)) => refusals.record(user, command.name, None),
            (_, None) => {}
        });
        if command.takes_own_login
            && endpoint.own_login.is_some()
            && let Ok(permit) = self.running.clone().try_acquire_owned()
        {
            let endpoint = endpoint.clone();
            self.runtime.spawn(async move {
                tokio::time::sleep_until(check.due.into()).await;
                let reply = ask(&endpoint, &check.pending.client, &check.command).await;
                check.conclude(reply.as_ref(), &mut make_sink());
                drop(permit);
            });
            return None;
        }
        Some(check)
    }

    /// Takes the reply to an internal command that the core has sent with a client's login.
    pub fn record(&self, client: &Client, command: &'static str, reply: Reply) {
        let (Some(endpoint), Some(user)) = (self.endpoint_of(client), &client.user) else { return };
        // The proxy's own login is tried next, and that outcome counts.
        if !(endpoint.own_login.is_some() && command == table::FUNCTION_LIST.name) {
            let error = reply.is_error().then(|| reply.error_text());
            endpoint.refusals.record(user, command, error.as_deref());
        }
    }

    /// Waits for the checks that run on the proxy's own login.
    pub async fn finished(&self) {
        _ = self.running.acquire_many(MAX_RUNNING).await;
    }

    fn endpoint_of(&self, client: &Client) -> Option<&Arc<Endpoint>> {
        self.endpoints.iter().find(|endpoint| endpoint.config.name == client.endpoint)
    }
}

/// The client's login is tried second, so that a wrong login of the proxy's turns no rule off.
async fn ask(endpoint: &Endpoint, client: &Client, command: &[Vec<u8>]) -> Option<OwnedFrame> {
    let own_login = endpoint.own_login.as_ref()?;
    let server = own_login.server_of(client)?;
    let words: Vec<_> = command.iter().map(Vec::as_slice).collect();
    if let Ok(reply) = own_login.ask(&server, &words).await {
        return Some(Reply::new(&reply).decode());
    }
    let mut connection =
        InternalConnection::open_as(&endpoint.dialer, &server, client).await.ok()?;
    connection.ask(&words).await.ok()
}
