//! Sends a batch of copies to the right servers and databases.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    time::SystemTime,
};

use anyhow::{Context, bail};

use super::pending::{Outcome, PendingKey};
use crate::{
    admin::{
        Servers,
        connection::{AdminConnection, error_text},
        servers::Redirection,
    },
    audit::unix_millis,
    resp::Reply,
};

const MAX_REDIRECTIONS: usize = 5;

pub struct Destination {
    servers: Servers,
    connections: BTreeMap<usize, AdminConnection>,
}

/// A key's place in the batch, and where it is to be sent next.
struct Attempt {
    key: usize,
    to: Redirection,
}

impl Destination {
    pub fn new(servers: Servers) -> Self {
        Self { servers, connections: BTreeMap::new() }
    }

    /// Gives each key its outcome. Fails if a server cannot take any key at present.
    pub async fn send(&mut self, keys: &mut [PendingKey<'_>]) -> anyhow::Result<()> {
        while keys.iter().any(|key| key.outcome.is_none()) {
            self.send_next_commands(keys).await?;
        }
        Ok(())
    }

    async fn send_next_commands(&mut self, keys: &mut [PendingKey<'_>]) -> anyhow::Result<()> {
        let first_attempt = |key: usize| {
            let node = self.servers.node_of(keys[key].record.key);
            Attempt { key, to: Redirection { node, is_ask: false } }
        };
        let mut attempts: Vec<_> =
            (0..keys.len()).filter(|&key| keys[key].outcome.is_none()).map(first_attempt).collect();
        for _ in 0..=MAX_REDIRECTIONS {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for attempt in attempts.drain(..) {
                let place = (attempt.to.node, keys[attempt.key].record.db);
                groups.entry(place).or_default().push(attempt);
            }
            for ((node, db), group) in groups {
                let redirected = self.send_group(node, db, &group, keys).await;
                let stopped = || format!("stopped at {}", self.servers.address(node));
                attempts.extend(redirected.with_context(stopped)?);
            }
        }
        for attempt in attempts {
            keys[attempt.key].outcome = Some(Outcome::Failed("too many redirections".into()));
        }
        Ok(())
    }

    /// Returns the keys that were redirected.
    async fn send_group(
        &mut self,
        node: usize,
        db: u32,
        group: &[Attempt],
        keys: &mut [PendingKey<'_>],
    ) -> anyhow::Result<Vec<Attempt>> {
        let connection = match self.connections.entry(node) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.servers.connect(node).await?),
        };
        if let Err(refusal) = connection.select(db).await? {
            let failure = Some(Outcome::Failed(refusal));
            group.iter().for_each(|attempt| keys[attempt.key].outcome = failure.clone());
            return Ok(Vec::new());
        }
        for attempt in group {
            if attempt.to.is_ask {
                connection.push(&[b"ASKING"]);
            }
            keys[attempt.key].push_command(connection);
        }
        let (replies, now) = (connection.exchange().await?, unix_millis(SystemTime::now()));

        let (mut replies, mut redirected, mut server_fault) = (replies.iter(), Vec::new(), None);
        for &Attempt { key, ref to } in group {
            let reply = replies.nth(usize::from(to.is_ask)).context("a reply is missing")?;
            if let Some(to) = self.servers.follow(node, reply) {
                redirected.push(Attempt { key, to });
            } else if concerns_every_key(reply) {
                server_fault = Some(reply);
            } else {
                keys[key].handle_reply(reply, now);
            }
        }
        match server_fault {
            Some(reply) => bail!("{}", error_text(reply)),
            None => Ok(redirected),
        }
    }
}

/// Whether the error describes the server's state, so that further keys would fail as well.
fn concerns_every_key(reply: Reply) -> bool {
    const CODES: [&str; 9] = [
        "BUSY",
        "CLUSTERDOWN",
        "LOADING",
        "MASTERDOWN",
        "MISCONF",
        "NOAUTH",
        "NOREPLICAS",
        "OOM",
        "READONLY",
    ];
    reply.error_code().is_some_and(|code| CODES.iter().any(|known| known.as_bytes() == code))
}
