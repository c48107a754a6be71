//! A router's lanes, and when to open one.

use std::{
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use slab::Slab;

use super::{ClientId, ConnectionId, connection::SAFE_IDLE, lane::Lane};
use crate::session::Profile;

/// A lane opens after this many batches that each came from another client than the one before.
const DEMAND_TO_OPEN: u32 = 32;

const MAX_LANES: usize = 64;
const MAX_KEYS: usize = 1024;

/// A stalled lane is looked at this often, so that it is closed soon after its last client has left.
const STALLED_PERIOD: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneId(usize);

/// Clients with equal keys cannot tell one another's connections apart. The whole login counts,
/// since an authentication module may choose the user by the password.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LaneKey {
    pub profile: Profile,
    pub writes: bool,
}

#[derive(Default)]
pub struct Lanes {
    /// Retired ones too.
    table: Slab<Lane>,
    by_key: HashMap<LaneKey, State>,
    /// The connections with batches that have not been written.
    pub unflushed: Vec<ConnectionId>,
}

#[derive(Debug, Clone, Copy)]
enum State {
    Wanted { demand: u32, last_client: ClientId, at: Instant },
    Open(LaneId),
    Barred { until: Instant },
}

pub enum Found {
    Open(LaneId),
    /// Enough clients have wanted one.
    Due,
    None,
}

impl Lanes {
    /// Finds the lane for a client's batch, or else counts the demand for one.
    #[inline]
    pub fn find(&mut self, key: &LaneKey, client: ClientId, most: usize, now: Instant) -> Found {
        let is_full = self.by_key.len() >= MAX_KEYS;
        match self.by_key.get_mut(key) {
            Some(&mut State::Open(lane)) => return Found::Open(lane),
            Some(State::Barred { .. }) => {}
            Some(State::Wanted { demand, last_client, at }) => {
                *demand += u32::from(std::mem::replace(last_client, client) != client);
                *at = now;
                if *demand >= DEMAND_TO_OPEN && self.table.len() < most.min(MAX_LANES) {
                    *demand = 0;
                    return Found::Due;
                }
            }
            None if is_full => {}
            None => {
                self.by_key
                    .insert(key.clone(), State::Wanted { demand: 0, last_client: client, at: now });
            }
        }
        Found::None
    }

    /// The id that the next lane will get.
    pub fn next_id(&self) -> LaneId {
        LaneId(self.table.vacant_key())
    }

    pub fn insert(&mut self, lane: Lane) {
        self.by_key.insert(lane.key.clone(), State::Open(self.next_id()));
        self.table.insert(lane);
    }

    /// Gives the lane no more batches, and opens no other for its clients before `until`.
    pub fn retire(&mut self, id: LaneId, until: Instant) {
        let lane = &mut self.table[id.0];
        if !std::mem::replace(&mut lane.is_retired, true) {
            self.by_key.insert(lane.key.clone(), State::Barred { until });
        }
    }

    pub fn remove(&mut self, id: LaneId) -> Lane {
        let lane = self.table.remove(id.0);
        if !lane.is_retired {
            self.by_key.remove(&lane.key);
        }
        self.unflushed.retain(|&connection| connection != lane.connection);
        lane
    }

    pub fn expire_keys(&mut self, now: Instant) {
        self.by_key.retain(|_, state| match *state {
            State::Wanted { at, .. } => now < at + SAFE_IDLE,
            State::Open(_) => true,
            State::Barred { until } => now < until,
        });
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let stalls_at = self.table.iter().filter_map(|(_, lane)| lane.stalls_at()).min()?;
        Some(stalls_at.max(now + STALLED_PERIOD))
    }

    pub fn iter(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        self.table.iter().map(|(id, lane)| (LaneId(id), lane))
    }

    pub fn ids(&self) -> Vec<LaneId> {
        self.iter().map(|(id, _)| id).collect()
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }
}

impl Index<LaneId> for Lanes {
    type Output = Lane;

    #[inline]
    fn index(&self, id: LaneId) -> &Lane {
        &self.table[id.0]
    }
}

impl IndexMut<LaneId> for Lanes {
    #[inline]
    fn index_mut(&mut self, id: LaneId) -> &mut Lane {
        &mut self.table[id.0]
    }
}
