//! Counts the clients of each service, for `max_clients`.

use std::sync::Arc;

use foldhash::HashMap;

use crate::guard::Client;

/// A service and a node, since each node of a cluster has its own limit on clients.
type Group = (Arc<str>, u64);

/// Holds only open connections, so `limits.clients` bounds it.
#[derive(Debug, Default)]
pub struct ServiceClients {
    groups: HashMap<u64, Group>,
    counts: HashMap<Group, u32>,
}

impl ServiceClients {
    /// Counts the client unless its service has `limit` others. Returns whether it is counted.
    pub fn admit(&mut self, client: &Client, limit: Option<u32>) -> bool {
        let is_counted = self.follow(client);
        let Some(group) = group_of(client).filter(|_| !is_counted) else { return true };
        let count = self.counts.entry(group.clone()).or_default();
        let has_room = limit.is_none_or(|limit| *count < limit);
        if has_room {
            *count += 1;
            self.groups.insert(client.id, group);
        }
        has_room
    }

    /// Stops counting a client that has left its service. Returns whether it is still counted.
    pub fn follow(&mut self, client: &Client) -> bool {
        let Some(counted_in) = self.groups.get(&client.id) else { return false };
        let has_stayed = Some(counted_in) == group_of(client).as_ref();
        if !has_stayed {
            self.remove(client);
        }
        has_stayed
    }

    pub fn remove(&mut self, client: &Client) {
        if let Some(group) = self.groups.remove(&client.id)
            && let Some(count @ 2..) = self.counts.remove(&group)
        {
            self.counts.insert(group, count - 1);
        }
    }
}

fn group_of(client: &Client) -> Option<Group> {
    Some((client.service.clone()?, client.node))
}
