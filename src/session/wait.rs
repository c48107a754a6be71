//! Keeps WAIT and WAITAOF exact. Redis measures them against the writes of the connection that
//! sends them, so they are also asked on the lane that carried the client's writes, and the client
//! gets the lower answer.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::BytesMut;

use super::{
    Context, NotYet, Session, Shared, Until,
    lookup::{Lookup, Topic},
    notes::Notes,
};
use crate::{
    command::{Change, Command, Effect, Success},
    guard::{Client, Replies, Rewrite, fingerprint_of},
    resp::{Reply, encode_header, parse_integer},
};

/// Several clients may ask on one lane, so none of them blocks it. They ask again after this time.
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// Only a WAIT that blocks makes the server ask its replicas, so one does this often, briefly.
const BLOCKING_PERIOD: Duration = Duration::from_millis(250);

const UNKNOWN_DURABILITY: &str = "ERR respguard[wait]: the connection that carried this client's last \
    writes is gone, so how durable they are is not known. Write again, and then wait.";

/// Where the client's writes went, apart from its present connection.
#[derive(Debug, Default)]
pub struct Durability {
    on_lane: bool,
    /// Some are on a connection that can no longer be asked.
    is_unknown: bool,
    has_waited: bool,
    /// The last batch was, or ended with, a WAIT.
    pub is_answered: bool,
}

impl Durability {
    /// Whether it matters that a later write has certainly been replicated after the earlier ones.
    #[inline]
    pub fn awaits_certain_write(&self) -> bool {
        self.is_unknown || (self.on_lane && self.has_waited)
    }

    #[inline]
    pub fn learn(&mut self, command: &Command, reply: &Reply) {
        if self.awaits_certain_write() && is_certain_write(command, reply) {
            self.is_unknown = false;
            // Once a client has waited, none of its writes takes a lane.
            self.on_lane &= !self.has_waited;
        }
    }
}

impl Shared {
    /// Whether this client's user has sent WAIT or WAITAOF, so that its writes should take no lane.
    pub fn expects_wait(&self, client: &Client, now: Instant) -> bool {
        self.waiting_users.get(fingerprint_of(&client.user), now).is_some()
    }
}

impl Session {
    #[inline]
    pub fn handle_writes_on_lane(&mut self) {
        self.durability.on_lane = true;
    }

    /// A connection that carried the client's writes has closed, or serves another client now.
    pub fn handle_writes_lost(&mut self, were_on_lane: bool) {
        self.durability.on_lane &= !were_on_lane;
        self.durability.is_unknown = true;
    }

    /// Stops asking a lane that has closed, so that WAIT is refused. Returns whether it was asking.
    pub fn abandon_wait_on_lane(&mut self) -> bool {
        let was_asking =
            self.preparation.as_mut().is_some_and(|kept| kept.cancel(Topic::Durability));
        if was_asking {
            // Nothing else is under way during a look-up.
            (self.batch, self.in_flight, self.frame, self.scanner) = Default::default();
            self.durability.is_unknown = true;
        }
        was_asking
    }

    #[inline]
    pub fn has_writes_on_lane(&self) -> bool {
        self.durability.on_lane
    }

    /// Whether the client may be about to ask how durable its last writes are.
    pub fn may_wait_next(&self, cx: &Context) -> bool {
        !self.durability.is_answered && cx.shared.expects_wait(self.client(), cx.now)
    }

    #[inline]
    pub(super) fn has_waited(&self) -> bool {
        self.durability.has_waited
    }

    pub(super) fn prepare_wait(
        &mut self,
        command: &Command,
        notes: &mut Notes,
        cx: &mut Context,
    ) -> Result<(), NotYet> {
        let numbers = command.args().skip(1).map(parse_integer);
        let numbers = numbers.collect::<Option<Vec<_>>>().unwrap_or_default();
        let (("WAIT", [_, timeout @ (0..)]) | ("WAITAOF", [_, _, timeout @ (0..)])) =
            (command.name(), &numbers[..])
        else {
            return Ok(());
        };
        let (wanted, timeout) = (&numbers[..numbers.len() - 1], *timeout as u64);
        if !self.client().may_lack_login {
            cx.shared.waiting_users.insert(fingerprint_of(&self.client().user), (), cx.now);
        }
        self.durability.has_waited = true;
        if !self.durability.awaits_certain_write() {
            return Ok(());
        }
        self.wait_until_idle()?;
        if self.durability.is_unknown || self.client().replies != Replies::Counted {
            notes.plan.refusal = Some(UNKNOWN_DURABILITY.into());
            return Ok(());
        } else if !self.batch.is_empty() {
            // Commands whose replies are off must not go on the lane with it.
            return Err(self.pause(Until::Sent));
        }
        let reply = self.ask_lane(command, cx)?;
        let Some(reply) = reply.reply(0).filter(|reply| !reply.is_error()) else {
            // The server gives the client's own command the same error. If not, nothing is promised.
            notes.durable = Some(vec![0; wanted.len()].into());
            return Ok(());
        };
        let durable = counts(&reply);
        let preparation = self.preparation.get_or_insert_default();
        let waited = cx.now - *preparation.waiting_since.get_or_insert(cx.now);
        let time_left = timeout.saturating_sub(waited.as_millis() as u64);
        let is_enough = wanted.iter().zip(&durable).all(|(wanted, durable)| durable >= wanted);
        let may_block = self.life.is_open() && !self.transaction.is_open();
        if !is_enough && may_block && (timeout == 0 || time_left > 0) {
            preparation.forget(Topic::Durability);
            return Err(self.pause(Until::Time(cx.now + POLL_PERIOD)));
        } else if timeout > 0 || !is_enough {
            let number = if is_enough { time_left.max(1) } else { 1 };
            notes.plan.rewrite = Some(Rewrite::SetNumber { at: numbers.len(), number });
        }
        notes.durable = Some(durable);
        Ok(())
    }

    fn ask_lane(&mut self, command: &Command, cx: &mut Context) -> Result<Rc<Lookup>, NotYet> {
        let (now, blocked_at) = (cx.now, cx.worker.lane_blocked_at);
        let blocks = blocked_at.is_none_or(|at| now >= at + BLOCKING_PERIOD);
        let mut words: Vec<&[u8]> = command.args().collect();
        match &mut words[1..] {
            [.., timeout] if blocks => *timeout = b"1",
            numbers => numbers.fill(b"0"),
        }
        let reply = self.look_up(Topic::Durability, cx, |lookup| lookup.ask(&words));
        if blocks && reply.is_err() {
            cx.worker.lane_blocked_at = Some(now);
        }
        reply
    }
}

/// The reply to WAIT or WAITAOF, with no number above the lane's.
pub fn limit_reply(reply: &Reply, notes: &Notes) -> Option<Vec<u8>> {
    let (durable, mut limited) = (notes.durable.as_ref()?, BytesMut::new());
    if let Some(length) = reply.array_length() {
        encode_header(&mut limited, b'*', length);
    }
    for (own, lane) in counts(reply).iter().zip(durable) {
        encode_header(&mut limited, b':', *own.min(lane) as usize);
    }
    Some(limited.into())
}

fn counts(reply: &Reply) -> Box<[i64]> {
    reply
        .integer()
        .into_iter()
        .chain(reply.elements().filter_map(|count| count.integer()))
        .collect()
}

/// Whether the reply proves that the command was replicated. That of DEL or a script does not.
fn is_certain_write(command: &Command, reply: &Reply) -> bool {
    let is_telling = match command.spec.effect {
        Effect::Sets => true,
        Effect::Updates(Success::Always) => reply.integer().is_some(),
        effect => matches!(effect, Effect::Updates(Success::Positive | Success::NotEmpty)),
    };
    let mut has_changed = false;
    command.for_each_change(Some(reply), |_, change| has_changed |= change != Change::Unclear);
    is_telling && has_changed
}
