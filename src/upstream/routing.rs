//! Chooses the connection for each request, within what its placement allows.

use std::time::Duration;

use super::{
    ClientId, Peer, Router,
    connection::Holder,
    lane::{Content, Lane},
    lanes::{Found, LaneId, LaneKey},
    setup::Identity,
    slot::Own,
};
use crate::{
    guard::LANE_NAME,
    session::{Context, Event, HIGH_WATER, Needs, Placement, Profile},
};

/// A client that is busy on lanes sends a batch on its own connection this often, which is cheaper than
/// keeping that alive with a command of the proxy's.
const OWN_PERIOD: Duration = Duration::from_millis(500);

/// A larger write saves no more, and this much stays in the processor's cache.
const FLUSH_AT: usize = 96 * 1024;

const MAX_UNSENT_ON_LANE: usize = 1 << 20;

/// Once a client has sent WAIT, others like it are likely to, so their writes take no lane for this long.
const BARRED_AFTER_WAIT: Duration = Duration::from_secs(30);

enum Choice {
    Lane(LaneId),
    Own,
    /// A lane could have taken the request, if the client were known to reach the same server.
    OwnAndIdentify,
}

impl Router {
    #[inline]
    pub fn has_unflushed_lanes(&self) -> bool {
        !self.lanes.unflushed.is_empty()
    }

    /// The lanes on which replies are due.
    pub fn busy_lanes(&self) -> Vec<Peer> {
        let busy = self.lanes.iter().filter(|(_, lane)| !lane.is_idle());
        busy.map(|(_, lane)| Peer::Server(lane.connection)).collect()
    }

    /// Call once everything that was ready has been read.
    #[inline]
    pub fn flush_lanes(&mut self) {
        self.lanes.unflushed.drain(..).for_each(|connection| self.connections.flush(connection));
    }

    /// Sends a session's next request, and says whether it did.
    #[inline]
    pub(super) fn route(&mut self, id: ClientId, cx: &mut Context) -> bool {
        let slot = &self.clients[id];
        // A session has one request on a lane at most, and nothing may overtake that.
        let needs = match slot.retry {
            _ if slot.lane.is_some() || slot.flushed_at.is_some() => None,
            _ if slot.ends_after_lane => {
                self.tell(id, Event::ABANDONED, cx);
                return false;
            }
            Some(_) => Some(Needs::default()),
            None => slot.session.peek_request(cx),
        };
        let Some(needs) = needs else { return false };
        let choice = match (needs.placement, slot.write_lane) {
            (Placement::Own, _) => Choice::Own,
            (Placement::SharedRead, _) if cx.now < slot.reads_alone_until => Choice::Own,
            (Placement::SharedRead | Placement::SharedWrite, _) => self.choose_lane(id, needs, cx),
            (Placement::EarlierWrites, Some(lane))
                if self.connections[self.lanes[lane].connection].is_ready() =>
            {
                // Other clients' writes would move the offset that WAIT measures.
                self.lanes.retire(lane, cx.now + BARRED_AFTER_WAIT);
                Choice::Lane(lane)
            }
            (Placement::EarlierWrites, _) => {
                self.tell(id, Event::WritesLost { were_shared: true }, cx);
                return false;
            }
        };
        match choice {
            Choice::Lane(lane) => self.send_on_lane(id, lane, needs, cx),
            Choice::Own => return self.send_on_own(id, needs, false, cx),
            Choice::OwnAndIdentify => return self.send_on_own(id, needs, true, cx),
        }
        true
    }

    #[inline]
    fn choose_lane(&mut self, id: ClientId, needs: Needs, cx: &mut Context) -> Choice {
        let (slot, capacity) = (&self.clients[id], &self.connections.capacity);
        let may_skip_own = match slot.own {
            Own::Held(own) => cx.now < self.connections[own].used_at + OWN_PERIOD,
            Own::Reclaimed(epoch) => epoch == capacity.epoch(),
            Own::None | Own::Waiting(_) => false,
        };
        if !may_skip_own {
            return Choice::Own;
        }
        let writes = needs.placement == Placement::SharedWrite;
        let key = LaneKey { profile: slot.session.state().unlabelled_profile(), writes };
        let lane = match self.lanes.find(&key, id, capacity.lanes_per_worker(), cx.now) {
            Found::Open(lane) => lane,
            Found::Due => {
                self.open_lane(key, cx);
                return Choice::Own;
            }
            Found::None => return Choice::Own,
        };
        let connection = &self.connections[self.lanes[lane].connection];
        // WAIT can ask only one lane.
        let is_bound = writes && slot.write_lane.is_some_and(|earlier| earlier != lane);
        let is_usable = matches!(connection.identity, Identity::Known(_))
            && connection.unsent() < MAX_UNSENT_ON_LANE
            && self.lanes[lane].takes_batches(cx.now);
        match slot.identity {
            _ if is_bound || !is_usable => Choice::Own,
            Identity::NotAsked => Choice::OwnAndIdentify,
            identity if identity == connection.identity => Choice::Lane(lane),
            _ => Choice::Own,
        }
    }

    #[cold]
    fn open_lane(&mut self, key: LaneKey, cx: &mut Context) {
        let holder = Holder::Lane(self.lanes.next_id());
        let Some(id) = self.take_for_lane(holder, cx) else { return };
        let connection = &mut self.connections[id];
        connection.replay(Profile { name: Some(LANE_NAME.into()), ..key.profile.clone() });
        connection.identify();
        connection.used_at = cx.now;
        self.connections.flush(id);
        self.lanes.insert(Lane::new(id, key, cx.now));
    }

    #[inline]
    fn send_on_lane(&mut self, id: ClientId, lane: LaneId, needs: Needs, cx: &mut Context) {
        let (slot, connection) = (&mut self.clients[id], self.lanes[lane].connection);
        // A command of the proxy's would join an open transaction.
        slot.is_ahead_of_own |= needs.placement != Placement::EarlierWrites
            || slot.session.status(cx.now).can_run_procedures;
        let request = slot.session.take_request(true);
        if !self.connections[connection].has_output() {
            self.lanes.unflushed.push(connection);
        }
        self.connections[connection].append(&request, cx.now);
        if self.connections[connection].unsent() >= FLUSH_AT {
            self.connections.flush(connection);
        }
        let replies = request.replies();
        let content = match needs.placement {
            Placement::SharedRead => Content::Reads { request, may_be_slow: needs.may_be_slow },
            Placement::SharedWrite => Content::Writes,
            Placement::EarlierWrites | Placement::Own => Content::Wait,
        };
        slot.lane = Some(lane);
        if matches!(content, Content::Writes) {
            slot.write_lane = Some(lane);
        }
        self.lanes[lane].push(id, replies, content, cx.now);
        cx.worker.counters.shared_commands += replies as u64;
    }

    #[inline]
    fn send_on_own(
        &mut self,
        id: ClientId,
        needs: Needs,
        identifies: bool,
        cx: &mut Context,
    ) -> bool {
        if needs.holds_connection && self.connections.capacity.has_cap() && !self.try_hold(id, cx) {
            return false;
        }
        let slot = &mut self.clients[id];
        let Some(own) = slot.connection() else {
            self.request_connection(id, cx);
            return false;
        };
        let connection = &mut self.connections[own];
        if !connection.is_ready() || (needs.is_login && connection.has_steps()) {
            self.connections.flush(own);
            return false;
        } else if slot.unsent >= HIGH_WATER {
            return false;
        }
        if needs.is_login {
            (connection.identity, slot.identity) = (Identity::NotAsked, Identity::NotAsked);
        } else if identifies {
            connection.identify();
            slot.identity = connection.identity;
        }
        connection.is_single_use |= needs.reveals_id;
        slot.has_written_on_own |= needs.has_writes;
        slot.is_ahead_of_own = false;
        let request = slot.retry.take().map_or_else(|| slot.session.take_request(false), |it| *it);
        connection.send(request, cx.now);
        // The session is then given no second large piece before this one is written.
        if connection.unsent() >= HIGH_WATER {
            slot.unsent = connection.unsent();
        }
        self.connections.flush(own);
        true
    }
}
