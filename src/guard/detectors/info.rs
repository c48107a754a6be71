//! Reads a server's INFO in a deferred check.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};

use crate::guard::{Client, RecentMap, RuleContext, fingerprint_of};

pub fn field<'a>(info: &'a OwnedFrame, name: &str) -> Option<&'a str> {
    info.as_str()?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

/// Follows one counter of INFO stats on each server.
pub struct ServerCounter(Arc<State>);

struct State {
    name: &'static str,
    readings: RecentMap<u64>,
    /// Users who may not run INFO. Trying again would only fill the server's ACL LOG.
    refused_users: RecentMap<()>,
}

#[derive(Debug, Clone, Copy)]
pub enum Reading {
    /// The server is too old to have the counter, or the user may not ask.
    Unknown,
    /// There is no earlier reading to compare it with.
    First(u64),
    RoseBy(u64),
}

impl ServerCounter {
    pub fn new(name: &'static str) -> Self {
        let readings = RecentMap::new(4096, Duration::from_hours(24));
        let refused_users = RecentMap::new(1024, Duration::from_mins(10));
        Self(Arc::new(State { name, readings, refused_users }))
    }

    pub fn has_read(&self, cx: &RuleContext) -> bool {
        self.0.readings.get(server(cx.client), cx.now).is_some()
    }

    pub fn is_refused(&self, cx: &RuleContext) -> bool {
        self.0.refused_users.get(user(cx.client), cx.now).is_some()
    }

    /// Asks the server after `delay`, and makes a finding of what `interpret` returns. That is not
    /// called if the server is unreachable. It gets a function that takes the reading, so that it
    /// can leave a rise for a later check to find.
    pub fn read_later(
        &self,
        cx: &mut RuleContext,
        key: Option<&[u8]>,
        delay: Duration,
        interpret: impl FnOnce(&dyn Fn() -> Reading) -> Option<String> + Send + 'static,
    ) {
        let (state, due) = (self.0.clone(), cx.now + delay);
        let (server, user) = (server(cx.client), user(cx.client));
        cx.confirm_later(key, delay, &[b"INFO", b"stats"], move |info, _| {
            let info = info?;
            if matches!(info, OwnedFrame::Error(error) if !error.starts_with("BUSY")) {
                state.refused_users.insert(user, (), due);
            }
            interpret(&|| state.read(server, info, due))
        });
    }
}

impl State {
    fn read(&self, server: u64, info: &OwnedFrame, now: Instant) -> Reading {
        let value = field(info, self.name).and_then(|value| value.parse().ok());
        let Some(value) = value else { return Reading::Unknown };
        match self.readings.update(server, now, |earlier| earlier.replace(value)) {
            Some(earlier) if earlier <= value => Reading::RoseBy(value - earlier),
            // After a restart the server counts from 0 again.
            _ => Reading::First(value),
        }
    }
}

/// Tells the servers of one process apart.
pub fn server(client: &Client) -> u64 {
    fingerprint_of((&client.endpoint, client.node))
}

fn user(client: &Client) -> u64 {
    fingerprint_of((&client.endpoint, &client.user))
}
