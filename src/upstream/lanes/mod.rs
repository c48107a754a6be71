//! Lanes: connections that carry the small batches of many clients with the same profile.
//!
//! The server spends far more on a socket read and write than on a command, so a lane pays as soon
//! as several clients are busy. Batches that only read have lanes of their own, and are sent again
//! on the client's own connection if the lane does not answer. A batch with a write never is.

mod ending;

use std::{
    hash::{Hash, Hasher},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    Action, Peer, Router,
    connection::{Awaited, Connection, Holder, LaneBatch, OutputLimit, ServerId, Step},
    member::{Lease, Member},
};
use crate::{
    guard::LANE_NAME,
    resp::Garbled,
    session::{Batch, Context, HIGH_WATER, Profile},
};

/// A larger batch gains nothing from merging, and would delay the lane's other clients.
const MAX_COMMANDS: usize = 256;
const MAX_BYTES: usize = 32 * 1024;

/// A client whose batch gets more than this takes its own connection for its next batches.
const LARGE_REPLIES: usize = 64 * 1024;
const CREDIT_AFTER_LARGE_REPLIES: i8 = -64;

/// A batch that must prove small takes a lane after this many like it have had small replies.
const CREDIT_TO_PROVE_SMALL: i8 = 16;

/// A lane opens after this many batches that each came from another client than the one before.
const DEMAND_TO_OPEN: u32 = 32;

/// A larger write saves no more, and this much stays in the processor's cache.
const FLUSH_AT: usize = 96 * 1024;

const MAX_LANES: usize = 64;
const MAX_WANTED: usize = 1024;
const MAX_UNSENT: usize = 1 << 20;

/// A lane that has been silent for this long takes no batch.
const SLOW_AFTER: Duration = Duration::from_millis(50);

/// Under the shortest `timeout` that a server can have, so that it never closes a lane in use.
const IDLE_TIMEOUT: Duration = Duration::from_millis(700);

#[derive(Default)]
pub struct Lanes {
    by_key: HashMap<LaneKey, Entry>,
    /// Every connection that is a lane, retired ones included.
    open: Vec<usize>,
    /// Those with batches that have not been written.
    unflushed: Vec<usize>,
}

/// Clients with equal keys cannot tell one another's connections apart. The whole login counts,
/// since an authentication module may choose the user by the password.
#[derive(PartialEq)]
struct LaneKey {
    profile: Profile,
    writes: bool,
}

struct Entry {
    state: State,
    wanted_at: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Wanted { demand: u32, last_member: usize },
    Open(usize),
    Refused(Instant),
}

impl Lanes {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        !self.open.is_empty()
    }
}

impl Member {
    /// Call for each batch that takes the member's own connection.
    #[inline]
    pub fn update_credit(&mut self, batch: &Batch) {
        if std::mem::take(&mut self.reply_bytes) > LARGE_REPLIES {
            self.credit = CREDIT_AFTER_LARGE_REPLIES;
        } else if self.credit < 0 || batch.must_prove_small() {
            self.credit = self.credit.saturating_add(1);
        }
    }

    #[inline]
    fn may_share(&self, cx: &Context) -> bool {
        let batch = self.session.batch();
        let is_small = batch.replies <= MAX_COMMANDS && batch.bytes.len() <= MAX_BYTES;
        let has_small_replies = self.credit
            >= if batch.must_prove_small() { CREDIT_TO_PROVE_SMALL } else { 0 }
            && self.reply_bytes <= LARGE_REPLIES;
        let may_skip_lease = match &self.lease {
            Lease::New => false,
            Lease::Held(_) => cx.now < self.lease_due_at,
            Lease::Reclaimed(reclaimed) => {
                reclaimed.unexplained.is_none() && self.waiting_since.is_none()
            }
        };
        is_small && has_small_replies && may_skip_lease && self.session.may_share(cx)
    }
}

impl Router {
    #[inline]
    pub fn has_unflushed_lanes(&self) -> bool {
        !self.lanes.unflushed.is_empty()
    }

    /// The lanes on which replies are due.
    pub fn busy_lanes(&self) -> Vec<Peer> {
        let open = self.lanes.open.iter().copied();
        open.filter(|&lane| !self.connections[lane].awaited.is_empty()).map(Peer::Server).collect()
    }

    /// Call once everything that was ready has been read.
    #[inline]
    pub fn flush_lanes(&mut self) {
        self.actions.extend(self.lanes.unflushed.drain(..).map(Peer::Server).map(Action::Write));
    }

    /// Returns whether a lane took the member's batch.
    #[inline]
    pub(super) fn send_on_lane(&mut self, position: usize, cx: &mut Context) -> bool {
        let member = &self.members[position];
        let lane = match member.write_lane {
            Some(lane) if member.session.batch().needs_write_lane => {
                // Other clients' writes must not queue behind a WAIT.
                self.retire_lanes(|open| open == lane);
                // A slow reader at the head of the lane is no longer the only one who waits.
                self.actions.push_back(Action::Read(Peer::Server(lane)));
                Some(lane)
            }
            _ if member.may_share(cx) => self.find_lane(position, cx),
            _ => None,
        };
        let Some(lane) = lane else { return false };
        let (member, connection) = (&mut self.members[position], &mut self.connections[lane]);
        let batch = member.session.take_batch();
        if connection.output.is_empty() {
            connection.output.reserve(FLUSH_AT + MAX_BYTES);
            self.lanes.unflushed.push(lane);
        }
        connection.output.extend_from_slice(&batch.bytes);
        if connection.output.len() >= FLUSH_AT {
            self.actions.push_back(Action::Write(Peer::Server(lane)));
        }
        if connection.awaited.is_empty() {
            connection.used_at = cx.now;
        }
        if batch.has_writes {
            member.write_lane = Some(lane);
            member.session.handle_writes_on_lane();
        }
        let (may_be_slow, has_transaction) = (batch.must_prove_small(), batch.has_transaction());
        let reads = (!(batch.has_writes || batch.needs_write_lane)).then_some(batch.bytes);
        let (replies, due) = (batch.replies, batch.replies);
        connection.awaited.push_back(Awaited::Batch(LaneBatch {
            member: position,
            replies,
            due,
            reads,
            may_be_slow,
            has_transaction,
        }));
        (member.lane, member.reply_bytes, member.has_shared_since_lease) = (Some(lane), 0, true);
        cx.worker.counters.shared_commands += replies as u64;
        true
    }

    /// Gives the batch at the head its part of `bytes`.
    #[inline]
    pub(super) fn handle_lane_replies(
        &mut self,
        lane: usize,
        bytes: &mut &[u8],
        cx: &mut Context,
    ) -> Result<(), Garbled> {
        let connection = &mut self.connections[lane];
        let Some(Awaited::Batch(batch)) = connection.awaited.front_mut() else { return Ok(()) };
        let (position, member) = (batch.member, &mut self.members[batch.member]);
        if bytes.starts_with(b">") && !member.session.is_mid_reply() {
            return Err(Garbled);
        }
        let rest = member.session.handle_replies(bytes, &mut batch.due, cx)?;
        // If EXEC has left the transaction open, the server would queue the next client's commands.
        if batch.due == 0 && batch.has_transaction && member.session.is_in_transaction() {
            return Err(Garbled);
        }
        if batch.may_be_slow {
            member.session.handle_replies_on_lane();
        }
        member.reply_bytes += bytes.len() - rest.len();
        (*bytes, connection.used_at) = (rest, cx.now);
        if batch.due == 0 {
            connection.awaited.pop_front();
            member.lane = None;
            // What follows the last batch of a retired lane answers reads that were sent again.
            if connection.holder == (Holder::Lane { writes: false, is_retired: true })
                && connection.awaited.is_empty()
            {
                *bytes = &[];
                self.close_connection(lane, cx);
            }
        } else if batch.reads.is_some() && member.reply_bytes > HIGH_WATER {
            self.move_reads_off(lane, 1);
        }
        self.update(position, cx);
        Ok(())
    }

    #[inline]
    fn find_lane(&mut self, position: usize, cx: &mut Context) -> Option<usize> {
        let member = &self.members[position];
        let writes = member.session.batch().has_writes;
        let key = LaneKey { profile: member.session.state().unlabelled_profile(), writes };
        let lane = match self.lanes.by_key.get(&key) {
            Some(&Entry { state: State::Open(lane), .. }) => lane,
            _ => return self.note_demand(key, position, cx),
        };
        let connection = &self.connections[lane];
        // WAIT can ask only one lane.
        let is_bound =
            writes && member.session.has_writes_on_lane() && member.write_lane != Some(lane);
        let is_same_server =
            matches!(member.server, ServerId::Known(_)) && member.server == connection.server;
        let silence = cx.now.saturating_duration_since(connection.used_at);
        match connection.awaited.front() {
            _ if !connection.is_ready() => return None,
            None if connection.server == ServerId::NotAsked || silence > IDLE_TIMEOUT => {
                self.wake_lane(lane);
                return None;
            }
            Some(_) if silence > SLOW_AFTER => return None,
            Some(Awaited::Batch(head)) if self.members[head.member].reply_bytes > LARGE_REPLIES => {
                return None;
            }
            _ => {}
        }
        // The server's limit on output would close the lane on other clients' writes.
        if writes
            && member.session.batch().must_prove_small()
            && connection.output_limit != OutputLimit::Absent
        {
            self.ask_output_limit(lane);
            return None;
        }
        let has_room = connection.output.len() < MAX_UNSENT;
        (is_same_server && has_room && !is_bound && !self.close_if_restarted(position))
            .then_some(lane)
    }

    /// Opens a lane once enough clients have wanted it. None is ready for the present batch.
    fn note_demand(&mut self, key: LaneKey, position: usize, cx: &mut Context) -> Option<usize> {
        let (profile, writes) = (key.profile.clone(), key.writes);
        if self.lanes.by_key.len() >= MAX_WANTED {
            self.lanes
                .by_key
                .retain(|_, entry| !matches!(entry.state, State::Wanted { demand: 0..2, .. }));
            self.lanes
                .by_key
                .get(&key)
                .map(drop)
                .or((self.lanes.by_key.len() < MAX_WANTED).then_some(()))?;
        }
        let wanted =
            Entry { state: State::Wanted { demand: 0, last_member: position }, wanted_at: cx.now };
        let entry = self.lanes.by_key.entry(key).or_insert(wanted);
        let State::Wanted { demand, last_member } = &mut entry.state else { return None };
        *demand += u32::from(std::mem::replace(last_member, position) != position);
        entry.wanted_at = cx.now;
        if *demand < DEMAND_TO_OPEN {
            return None;
        } else if writes && cx.shared.expects_wait(self.members[position].session.client(), cx.now)
        {
            entry.state = State::Refused(cx.now);
            return None;
        } else if self.lanes.open.len() >= MAX_LANES.min(self.capacity.share_for_lanes(cx.now)) {
            *demand = 0;
            return None;
        }
        let lane = self.take_for_lane(cx)?;
        let connection = &mut self.connections[lane];
        (connection.holder, connection.used_at) =
            (Holder::Lane { writes, is_retired: false }, cx.now);
        connection.prepare(Profile { name: Some(LANE_NAME.into()), ..profile.clone() }, cx.now);
        self.lanes.open.push(lane);
        self.lanes.by_key.insert(
            LaneKey { profile, writes },
            Entry { state: State::Open(lane), wanted_at: cx.now },
        );
        self.actions.push_back(Action::Write(Peer::Server(lane)));
        None
    }

    /// Has the server answer on a lane that is new, or so idle that it may be about to be closed.
    fn wake_lane(&mut self, lane: usize) {
        let connection: &mut Connection = &mut self.connections[lane];
        match connection.server {
            ServerId::NotAsked => connection.require(Step::Identify, &[b"INFO", b"server"]),
            _ => connection.require(Step::Ignore, &[b"HELLO"]),
        }
        self.actions.push_back(Action::Write(Peer::Server(lane)));
    }

    fn ask_output_limit(&mut self, lane: usize) {
        let connection = &mut self.connections[lane];
        if connection.output_limit == OutputLimit::NotAsked {
            connection.output_limit = OutputLimit::Possible;
            connection.send(Step::BufferLimit, &[b"CONFIG", b"GET", b"client-output-buffer-limit"]);
            self.actions.push_back(Action::Write(Peer::Server(lane)));
        }
    }
}

impl Eq for LaneKey {}

impl Hash for LaneKey {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let user = self.profile.login.as_ref().map(|login| &login.user);
        (user, self.profile.db, self.writes).hash(hasher);
    }
}
