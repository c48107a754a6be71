//! Counts subscriptions, from the confirmations that the server sends.

use crate::{
    command::{Channel, Role},
    resp::Reply,
};

#[derive(Debug, Default)]
pub struct Subscriptions {
    named: u32,
    patterns: u32,
    shards: u32,
}

/// A frame that is not an ordinary reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    Message,
    /// Confirms one channel of a command with this role.
    Confirmation {
        role: Role,
        left: u32,
    },
}

impl Subscriptions {
    #[inline]
    pub fn any(&self) -> bool {
        self.named | self.patterns | self.shards != 0
    }

    /// Only for a frame that cannot be data, since a list can hold `message` too.
    pub fn read(&mut self, frame: &Reply) -> Option<Notice> {
        let mut elements = frame.elements();
        let role = match elements.next()?.bulk()? {
            b"message" | b"pmessage" | b"smessage" => return Some(Notice::Message),
            b"subscribe" => Role::Subscribe(Channel::Named),
            b"psubscribe" => Role::Subscribe(Channel::Pattern),
            b"ssubscribe" => Role::Subscribe(Channel::Shard),
            b"unsubscribe" => Role::Unsubscribe(Channel::Named),
            b"punsubscribe" => Role::Unsubscribe(Channel::Pattern),
            b"sunsubscribe" => Role::Unsubscribe(Channel::Shard),
            _ => return None,
        };
        let total = u32::try_from(elements.nth(1)?.integer()?).ok()?;
        // The server counts channels and patterns together, and shard channels apart.
        let (count, others) = match role {
            Role::Subscribe(Channel::Named) | Role::Unsubscribe(Channel::Named) => {
                (&mut self.named, self.patterns)
            }
            Role::Subscribe(Channel::Pattern) | Role::Unsubscribe(Channel::Pattern) => {
                (&mut self.patterns, self.named)
            }
            _ => (&mut self.shards, 0),
        };
        *count = total.saturating_sub(others);
        Some(Notice::Confirmation { role, left: *count })
    }
}
