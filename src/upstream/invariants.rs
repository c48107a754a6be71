//! What must hold between a router's parts whenever it has no action left.

use std::time::Instant;

use super::{
    Router,
    connection::{Holder, State},
    slot::Own,
};

impl Router {
    /// Panics if the router's state contradicts itself. The simulator calls it after each step.
    pub fn check_invariants(&self, now: Instant) {
        let mut pooled = 0;
        for id in self.connections.ids() {
            let connection = &self.connections[id];
            match connection.holder {
                Holder::Client(client) => assert_eq!(self.clients[client].own, Own::Held(id)),
                Holder::Lane(lane) => assert_eq!(self.lanes[lane].connection, id),
                Holder::Pool => {
                    assert!(
                        !connection.is_single_use,
                        "a connection whose id is known is in the pool"
                    );
                    pooled += 1;
                }
                Holder::Nobody => assert_eq!(connection.state, State::Dialing),
            }
        }
        assert_eq!(pooled, self.pool.len());
        for (id, lane) in self.lanes.iter() {
            assert_eq!(self.connections[lane.connection].holder, Holder::Lane(id));
            lane.clients().for_each(|client| assert_eq!(self.clients[client].lane, Some(id)));
        }
        for (id, slot) in self.clients.iter() {
            let status = slot.session.status(now);
            match slot.own {
                Own::Held(own) => assert_eq!(self.connections[own].holder, Holder::Client(id)),
                Own::Waiting(since) => assert!(self.pool.waiters.contains(&(id, since))),
                Own::Reclaimed(_) => {
                    assert!(
                        self.connections.capacity.has_cap(),
                        "a connection was reclaimed without a cap"
                    )
                }
                Own::None => {}
            }
            if let Some(lane) = slot.lane {
                assert_eq!(self.lanes[lane].clients().filter(|&client| client == id).count(), 1);
                assert!(slot.retry.is_none() && !status.is_idle);
            }
            slot.write_lane.inspect(|&lane| assert!(self.lanes[lane].key.writes));
        }
        let buffered: usize = self.clients.iter().map(|(_, slot)| slot.buffered).sum();
        assert_eq!(buffered, self.clients.buffered);
    }
}
