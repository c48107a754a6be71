//! How a lane ends: it breaks, stalls, is refused, or is no longer needed.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashSet;

use super::{IDLE_TIMEOUT, State};
use crate::{
    session::Context,
    upstream::{
        Action, Notice, Router,
        connection::{Awaited, Holder, LaneBatch, OutputLimit},
    },
};

/// A lane that has been silent for this long gives its reads up.
const STALLED_AFTER: Duration = Duration::from_millis(300);

const RETRY_AFTER: Duration = Duration::from_secs(30);

impl Router {
    pub(in crate::upstream) fn handle_lane_lost(
        &mut self,
        lane: usize,
        awaited: VecDeque<Awaited>,
        is_lost: bool,
    ) {
        self.lanes.open.retain(|&open| open != lane);
        self.lanes.by_key.retain(|_, entry| entry.state != State::Open(lane));
        self.actions.extend(
            (is_lost && !awaited.is_empty()).then_some(Action::Notice(Notice::ConnectionBroke)),
        );
        self.give_up_batches(awaited);
        for (position, member) in
            self.members.iter_mut().filter(|(_, member)| member.write_lane == Some(lane))
        {
            member.write_lane = None;
            if member.session.has_writes_on_lane() {
                member.session.handle_writes_lost(true);
            }
            if member.session.abandon_wait_on_lane() {
                self.changed.push_back(position);
            }
        }
    }

    /// The lane cannot be set up. Its clients keep to their own connections, and nothing fails.
    pub(in crate::upstream) fn handle_lane_refused(
        &mut self,
        lane: usize,
        cause: &str,
        cx: &mut Context,
    ) {
        for (key, entry) in
            self.lanes.by_key.iter_mut().filter(|(_, entry)| entry.state == State::Open(lane))
        {
            entry.state = State::Refused(cx.now);
            let user = key
                .profile
                .login
                .as_ref()
                .map_or("default".into(), |login| String::from_utf8_lossy(&login.user));
            self.actions.push_back(Action::Notice(Notice::NoLane {
                user: user.into(),
                cause: cause.into(),
            }));
        }
        self.close_connection(lane, cx);
    }

    pub(in crate::upstream) fn retire_lanes(&mut self, selects: impl Fn(usize) -> bool) {
        self.lanes
            .by_key
            .retain(|_, entry| !matches!(entry.state, State::Open(lane) if selects(lane)));
        for &lane in self.lanes.open.iter().filter(|&&lane| selects(lane)) {
            if let Holder::Lane { is_retired, .. } = &mut self.connections[lane].holder {
                *is_retired = true;
            }
        }
    }

    /// With `sweeps`, it also looks for write lanes that no client needs any longer.
    pub(in crate::upstream) fn tick_lanes(&mut self, sweeps: bool, cx: &mut Context) {
        self.lanes.by_key.retain(|_, entry| match entry.state {
            State::Wanted { .. } => cx.now < entry.wanted_at + IDLE_TIMEOUT,
            State::Open(_) => true,
            State::Refused(at) => cx.now < at + RETRY_AFTER,
        });
        let needed: Option<HashSet<_>> = (sweeps && self.lanes.has_any()).then(|| {
            let writers =
                self.members.iter().filter(|(_, member)| member.session.has_writes_on_lane());
            writers.filter_map(|(_, member)| member.write_lane).collect()
        });
        for lane in self.lanes.open.clone() {
            let connection = &mut self.connections[lane];
            let Holder::Lane { writes, is_retired } = connection.holder else { continue };
            // The server may be given a limit while the lane is open.
            if sweeps && connection.output_limit == OutputLimit::Absent {
                connection.output_limit = OutputLimit::NotAsked;
            }
            let (silence, head) = (cx.now - connection.used_at, connection.awaited.front());
            let is_needed = writes && needed.as_ref().is_none_or(|needed| needed.contains(&lane));
            match head {
                Some(Awaited::Batch(head)) if !writes && silence > STALLED_AFTER => {
                    // Half a reply cannot be taken back, and a slow reader is no fault of the lane.
                    let member = &self.members[head.member];
                    let keeps_head = member.session.is_mid_reply() || !member.wants_replies();
                    // A slow command may be the cause, and would hold the server a second time.
                    let is_slow = |awaited: &Awaited| matches!(awaited, Awaited::Batch(batch) if batch.may_be_slow);
                    let last_slow = connection
                        .awaited
                        .iter()
                        .rposition(is_slow)
                        .filter(|_| silence < RETRY_AFTER);
                    match last_slow.or(keeps_head.then_some(0)) {
                        Some(last_kept) => self.move_reads_off(lane, last_kept + 1),
                        None => self.close_connection(lane, cx),
                    }
                }
                Some(Awaited::Setup(_)) if !is_needed && silence > RETRY_AFTER => {
                    self.close_connection(lane, cx)
                }
                Some(_) => {}
                None if !is_needed && (is_retired || silence > IDLE_TIMEOUT) => {
                    self.close_connection(lane, cx)
                }
                None if silence > self.capacity.keepalive() => self.wake_lane(lane),
                None => {}
            }
        }
    }

    /// Retires a read lane, and sends all but its first `kept` batches again.
    #[cold]
    pub(super) fn move_reads_off(&mut self, lane: usize, kept: usize) {
        self.retire_lanes(|open| open == lane);
        let stranded = self.connections[lane].awaited.split_off(kept);
        self.give_up_batches(stranded);
    }

    fn give_up_batches(&mut self, awaited: VecDeque<Awaited>) {
        for awaited in awaited {
            let Awaited::Batch(LaneBatch { member: position, replies, due, reads, .. }) = awaited
            else {
                continue;
            };
            let member = &mut self.members[position];
            match reads
                .filter(|_| !member.session.is_mid_reply() && member.session.ending().is_none())
            {
                Some(requests) => member.session.send_again(requests, replies - due),
                None if member.session.abandon_wait_on_lane() => {}
                None => member.session.end("its shared lane broke"),
            }
            (member.lane, member.stops_reading) = (None, None);
            self.changed.push_back(position);
        }
    }
}
