//! Ranks clients, keys and key shapes from a sample of the commands.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use serde::Serialize;

use super::{Coverage, Ranked, coverage::Writes, ranking::Ranking};
use crate::{
    guard::{Policy, write_shape},
    observe::Sender,
    session::Exchange,
};

/// One key, without its name.
#[derive(Debug, Clone, Serialize)]
pub struct HotKey {
    pub shape: String,
    /// Tells keys of one shape apart. It is part of a hash whose seed never leaves the process, so
    /// a guess at the key cannot be checked against it.
    pub tag: String,
    pub db: Option<u32>,
}

#[derive(Debug, Serialize)]
pub struct KeyShape {
    pub shape: String,
    /// `None` if nothing was written, or only by scripts.
    pub ttl: Option<Coverage>,
}

/// Keeps the cost of a huge MGET down.
const KEYS_PER_COMMAND: usize = 16;
/// A key that was drawn no more often than this may have been drawn by chance.
const CHANCE_DRAWS: f64 = 3.0;
/// The least share of all key accesses that makes a key hot.
const HOT_SHARE: f64 = 0.01;

#[derive(Default)]
pub struct Samples {
    hasher: RandomState,
    clients: Ranking<Sender>,
    keys: Ranking<HotKey>,
    shapes: Ranking<(String, Writes)>,
}

impl Samples {
    pub fn add(&mut self, exchange: &Exchange, weight: f64) {
        let Exchange { command, client, reply, .. } = exchange;
        let sender = Sender::from(*client);
        self.clients.add(self.hasher.hash_one(&sender), weight, || sender);

        let mut shape = String::new();
        for key in command.keys().take(KEYS_PER_COMMAND) {
            write_shape(key, &mut shape);
            let id = self.hasher.hash_one((client.db, key));
            self.keys.add(id, weight, || HotKey {
                shape: shape.clone(),
                tag: format!("{:04x}", id as u16),
                db: client.db,
            });
            let id = self.hasher.hash_one(&shape);
            self.shapes.add(id, weight, || (shape.clone(), Writes::default()));
        }

        let mut budget = 0..KEYS_PER_COMMAND;
        command.for_each_change(reply.as_ref(), |key, change| {
            if budget.next().is_some() {
                write_shape(key, &mut shape);
                if let Some((_, writes)) = self.shapes.get_mut(self.hasher.hash_one(&shape)) {
                    writes.add(command, client.db, key, change, weight);
                }
            }
        });
    }

    pub fn advance(&mut self, second: u64) {
        self.clients.advance(second, |_, _| {});
        self.keys.advance(second, |_, _| {});
        self.shapes.advance(second, |(_, writes), factor| writes.fade(factor));
    }

    pub fn clients(&self) -> Vec<Ranked<Sender>> {
        self.clients.top(0.0, Sender::clone)
    }

    pub fn hot_keys(&self) -> Vec<Ranked<HotKey>> {
        let mut keys = self.keys.top(CHANCE_DRAWS, HotKey::clone);
        keys.retain(|key| key.share >= HOT_SHARE);
        keys
    }

    pub fn shapes(&self, policy: &Policy) -> Vec<Ranked<KeyShape>> {
        self.shapes.top(0.0, |(shape, writes)| KeyShape {
            shape: shape.clone(),
            ttl: writes.coverage(policy),
        })
    }
}
