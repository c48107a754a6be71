//! A rule's logic, and when the policy calls it.

use std::time::{Duration, Instant};

use crate::{
    command::Spec,
    guard::{Call, RuleContext, Script},
    guard::{SharedBudget, Tallies},
    resp::Reply,
};

/// A rule's logic. One value serves every worker.
pub trait Check: Send + Sync {
    /// When to call this rule for such a command. Asked once, when the policy is compiled.
    fn triggers(&self, spec: &Spec) -> Vec<Trigger>;

    /// Judges a command before it is sent.
    fn request(&self, _cx: &mut RuleContext) {}

    /// Judges a command by its name before it is sent, whether the client sends it or a script calls it.
    fn call(&self, _cx: &mut RuleContext, _call: &Call) {}

    /// Whether this rule, if it blocks, refuses some call of the script because of what its text says.
    fn may_refuse(&self, _script: &Script) -> bool {
        false
    }

    /// Whether [`request`](Self::request) charges commands to an allowance. The session then finds
    /// out first whether the client is logged in.
    fn counts_commands(&self) -> bool {
        false
    }

    /// Judges an answered command. Another rule's trigger can cause the call, so test the condition again.
    /// Long values have been cut short by now; keys are whole.
    fn reply(&self, _cx: &mut RuleContext, _reply: &TimedReply) {}

    /// Sees an answered command that was drawn at random, and stands for `weight` commands.
    fn sample(&self, _cx: &mut RuleContext, _reply: &TimedReply, _weight: u32) {}

    /// Sees an event of a client's connection. The context's command is [`CONNECTION`].
    ///
    /// [`CONNECTION`]: crate::command::CONNECTION
    fn connection(&self, _cx: &mut RuleContext, _event: ConnectionEvent) {}

    /// The budget that the fleet divides among its proxies.
    fn budget(&self) -> Option<&dyn SharedBudget> {
        None
    }

    /// This proxy's part of the figures from which the rule names a culprit.
    fn tallies(&self, _now: Instant) -> Option<Tallies> {
        None
    }

    /// Takes the [`tallies`](Self::tallies) of the fleet's other proxies.
    fn set_other_tallies(&self, _others: Vec<Tallies>) {}
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionEvent {
    /// It has been open for about a second, by when a client has logged in and named itself.
    Established,
    Closed {
        commands: u64,
        was_established: bool,
    },
    /// The server refused a connection for this client, because it has reached `maxclients`.
    ServerFull,
    /// The connection is ending for want of a server: there was none, it closed the connection, or
    /// the client gave up waiting for a reply. `Closed` follows.
    Failed,
    /// The server closed the connection while the client was subscribed. `Failed` follows.
    SubscriberDropped,
}

/// A cheap test that the policy makes on a rule's behalf, so that most commands call no rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    /// [`Check::request`], always.
    Request,
    /// [`Check::call`], always.
    Call,
    /// [`Check::request`], if there is any TTL policy.
    RequestUnderTtl,
    /// [`Check::request`], from this many bytes or this many arguments, the name included.
    LargeRequest { bytes: usize, args: usize },
    /// [`Check::request`], for a SET or the like with four or more words. In heavy traffic, one that is
    /// [usual](crate::command::Command::usual_set) counts only for a sample of the keys.
    SetOptions,
    /// Like [`SetOptions`](Self::SetOptions), but one with a condition such as NX counts for every key.
    SetCondition,
    /// [`Check::reply`], if [`RuleContext::watch_reply`] was called.
    Watched,
    /// [`Check::reply`], if the reply is nil.
    Miss,
    /// [`Check::reply`], from this many bytes or this many elements.
    LargeReply { bytes: usize, elements: u64 },
    /// [`Check::reply`], from this latency.
    Slow(Duration),
    /// [`Check::reply`], if the reply is an error.
    Error,
    /// [`Check::sample`].
    Sample,
    /// [`Check::connection`]. It counts for [`CONNECTION`](crate::command::CONNECTION) only.
    Connection,
}

impl Trigger {
    /// This trigger alone if `condition` holds, else none.
    pub fn only_if(self, condition: bool) -> Vec<Self> {
        condition.then_some(self).into_iter().collect()
    }
}

/// A reply, and how long it took to come.
#[derive(Debug, Clone, Copy)]
pub struct TimedReply<'a> {
    pub reply: Reply<'a>,
    pub latency: Duration,
}
