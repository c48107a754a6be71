//! One key that a tracked command has changed.

use std::time::Duration;

use super::{
    memory::{Deadline, Known, Owner, Status},
    note::TtlNote,
};
use crate::{
    command::{Command, Expiry},
    guard::{Client, TtlPolicy},
    procedure::Context,
    resp::Reply,
};

/// A command whose reply is never seen is taken to have run this long after it was sent.
pub const UNANSWERED_RUNS_WITHIN: Duration = Duration::from_millis(500);

pub struct Written<'a> {
    pub command: &'a Command<'a>,
    pub note: &'a TtlNote,
    pub client: &'a Client,
    pub db: u32,
    pub key: &'a [u8],
    pub id: u64,
    pub policy: Option<&'a TtlPolicy>,
    pub is_answered: bool,
    /// In milliseconds since the Unix epoch, like the next.
    pub sent_at: i64,
    pub now: i64,
}

impl Written<'_> {
    /// For a command that has set the key's expiry, removed that, or deleted the key.
    pub fn remember_apps_choice(&self, cx: &Context) {
        let deadline = match self.command.expiry() {
            Expiry::In(millis) => self.deadline_after(millis),
            Expiry::At(at) => Deadline::after(0, (at, at)),
            expiry => {
                let status =
                    if expiry == Expiry::Persist { Status::Permanent } else { Status::Unsure };
                return cx.shared.ttls.keys.insert(self.id, Known { expiry: None, status }, cx.now);
            }
        };
        self.remember(Owner::App, deadline, cx);
        // Counting too few only makes a shape the app's later, which keeps keys.
        if cx.worker.draws_next_write() {
            cx.shared.ttls.count_expiry(Owner::App, self.db, self.key, cx.now);
        }
    }

    /// For a SET that was sent with the policy's TTL appended.
    pub fn remember_appended(&self, millis: u64, cx: &mut Context) {
        self.remember(Owner::Policy, self.deadline_after(millis as i64), cx);
        cx.worker.counters.ttls_attached += 1;
    }

    fn remember(&self, owner: Owner, deadline: Deadline, cx: &Context) {
        let is_sure = self.is_answered && deadline.earliest > self.now;
        let status = if is_sure { Status::Expires(self.now) } else { Status::Unsure };
        let known = Known { expiry: Some((owner, deadline)), status };
        cx.shared.ttls.keys.insert(self.id, known, cx.now);
    }

    fn deadline_after(&self, millis: i64) -> Deadline {
        let delay = if self.is_answered { 0 } else { UNANSWERED_RUNS_WITHIN.as_millis() as i64 };
        Deadline::after(millis, (self.sent_at, self.now + delay))
    }
}

/// Whether the reply proves that the write did not create its key.
#[inline]
pub fn existed(command: &Command, reply: &Reply) -> bool {
    let differs =
        |increment: Option<i64>| increment.zip(reply.integer()).is_some_and(|(a, b)| a != b);
    let float = |text: &[u8]| str::from_utf8(text).ok()?.trim_ascii_end().parse::<f64>().ok();
    let float_differs = |at| {
        let sum = reply.bulk().or_else(|| reply.bytes().strip_prefix(b","));
        sum.and_then(float)
            .zip(command.arg(at).and_then(float))
            .is_some_and(|(a, b)| (a - b).abs() > 1e-6 * a.abs())
    };
    match command.name() {
        "HSET" | "ZADD" | "GEOADD" => reply.integer() == Some(0),
        "INCR" => differs(Some(1)),
        "DECR" => differs(Some(-1)),
        "INCRBY" => differs(command.integer(2)),
        "DECRBY" => differs(command.integer(2).and_then(i64::checked_neg)),
        "HINCRBY" => differs(command.integer(3)),
        "LPUSH" | "RPUSH" => differs(Some(command.arg_count() as i64 - 2)),
        "INCRBYFLOAT" | "ZINCRBY" => float_differs(2),
        "HINCRBYFLOAT" => float_differs(3),
        name => matches!(
            name,
            "HDEL"
                | "SREM"
                | "ZREM"
                | "LREM"
                | "LTRIM"
                | "LSET"
                | "LPOP"
                | "RPOP"
                | "SPOP"
                | "XDEL"
                | "XTRIM"
        ),
    }
}
