//! What a rule is made of.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Call, Rate, RuleContext};
use crate::{command::Spec, resp::Reply};

/// A built-in rule: its reference text, its settings and its check.
#[derive(Debug)]
pub struct Rule {
    pub id: &'static str,
    pub default: Action,
    /// The actions that the rule allows besides `off`.
    pub actions: &'static [Action],
    /// What it catches, in one line.
    pub summary: &'static str,
    /// Why that hurts in production.
    pub harm: &'static str,
    /// What to do instead. Ends a refusal, so it is one line.
    pub fix: &'static str,
    /// Anything else that a user should know, in Markdown.
    pub details: &'static str,
    /// The configuration that the examples need.
    pub example_config: &'static str,
    /// Commands, one a line, that cause a finding. A line may start with `100 times:`,
    /// `10 clients:`, `100 connections:` (a new one for each command), `for 1s:` or
    /// `on the server:`. `{n}` counts the repetitions, `{5..9}` is a number in that range, and
    /// `{2mb}` a value of that size.
    pub bad: &'static str,
    /// Commands that do the same job and cause none.
    pub good: &'static str,
    pub settings: &'static [Setting],
    pub build: fn(&Settings) -> Box<dyn Check>,
}

/// A rule's logic. One value serves every worker.
pub trait Check: Send + Sync {
    /// When to call this rule for such a command. Asked once, when the policy is compiled.
    fn triggers(&self, spec: &Spec) -> Vec<Trigger>;

    /// Judges a command before it is sent.
    fn request(&self, _cx: &mut RuleContext) {}

    /// Judges a command by its name before it is sent, whether the client sends it or a script calls it.
    fn call(&self, _cx: &mut RuleContext, _call: &Call) {}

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
    /// [usual](crate::command::Command::is_usual_set) counts only for a sample of the keys.
    SetOptions,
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

/// What a finding says about its rule, built in or a team's own.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RuleInfo {
    pub id: Arc<str>,
    pub harm: Arc<str>,
    pub fix: Arc<str>,
}

/// In rising order of force.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Off,
    Warn,
    Rewrite,
    Block,
}

impl Action {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Warn => "warn",
            Self::Rewrite => "rewrite",
            Self::Block => "block",
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A field of a rule's table in the configuration. Its default also gives its type.
#[derive(Debug, Clone, Copy)]
pub struct Setting {
    pub name: &'static str,
    pub default: Value,
    pub about: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Value {
    Count(u64),
    Bytes(u64),
    Percent(u64),
    Time(Duration),
    Rate(Rate),
}

/// The settings that the configuration changed.
#[derive(Debug, Clone, Default)]
pub struct Settings(pub Vec<(&'static str, Value)>);

impl Settings {
    pub fn value(&self, setting: &Setting) -> Value {
        let changed = self.0.iter().find(|(name, _)| *name == setting.name);
        changed.map_or(setting.default, |&(_, value)| value)
    }

    /// A count, a size in bytes, a percentage, or a time in milliseconds.
    pub fn number(&self, setting: &Setting) -> u64 {
        match self.value(setting) {
            Value::Count(number) | Value::Bytes(number) | Value::Percent(number) => number,
            Value::Time(time) => time.as_millis() as u64,
            Value::Rate(rate) => rate.count.get().into(),
        }
    }

    /// A setting that is no rate counts as that many in a second.
    pub fn rate(&self, setting: &Setting) -> Rate {
        match self.value(setting) {
            Value::Rate(rate) => rate,
            _ => Rate::new(self.number(setting) as u32, Duration::from_secs(1)),
        }
    }

    pub fn time(&self, setting: &Setting) -> Duration {
        Duration::from_millis(self.number(setting))
    }
}
