//! A `[[rule]]` that injects a fault. It makes no finding, since the app has done nothing wrong.

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{TeamRule, miss};
use crate::{
    command::{Access, Command, Effect, Keys, Spec},
    guard::{Check, Client, Reach, RuleContext, RuleInput, Trigger},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Drill {
    pub fault: Fault,
    /// How many of a million selected commands get the fault.
    pub chance: u32,
    /// Decides which of them do.
    pub seed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Delay(Duration),
    Miss,
    Fail(ServerError),
    Disconnect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServerError {
    OutOfMemory,
    ReadOnly,
    Loading,
    Busy,
}

/// A fault that a drill has injected.
pub struct Injection<'a> {
    pub rule: &'a str,
    pub fault: Fault,
    pub client: &'a Client,
    pub command: Command<'a>,
}

impl Drill {
    /// The `chance` of a drill that spares no command.
    pub const ALWAYS: u32 = 1_000_000;
}

/// Displays as `fail with OOM, chance 10%`.
impl fmt::Display for Drill {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.fault.action())?;
        match self.fault {
            Fault::Delay(time) => write!(f, " by {}", humantime::format_duration(time))?,
            Fault::Fail(error) => write!(f, " with {}", error.code())?,
            Fault::Miss | Fault::Disconnect => {}
        }
        match self.chance {
            Self::ALWAYS => Ok(()),
            chance => write!(f, ", chance {}%", f64::from(chance) / f64::from(Self::ALWAYS / 100)),
        }
    }
}

impl Fault {
    /// The `action` that the configuration has for it.
    pub fn action(self) -> &'static str {
        match self {
            Self::Delay(_) => "delay",
            Self::Miss => "miss",
            Self::Fail(_) => "fail",
            Self::Disconnect => "disconnect",
        }
    }
}

impl ServerError {
    pub const ALL: [Self; 4] = [Self::OutOfMemory, Self::ReadOnly, Self::Loading, Self::Busy];

    pub fn code(self) -> &'static str {
        self.text().split(' ').next().unwrap_or_default()
    }

    /// Clients recognise some of these by their whole text.
    fn text(self) -> &'static str {
        match self {
            Self::OutOfMemory => "OOM command not allowed when used memory > 'maxmemory'.",
            Self::ReadOnly => "READONLY You can't write against a read only replica.",
            Self::Loading => "LOADING Redis is loading the dataset in memory",
            Self::Busy => {
                "BUSY Redis is busy running a script. \
                 You can only call SCRIPT KILL or SHUTDOWN NOSAVE."
            }
        }
    }

    /// Whether a server in this state would refuse the request.
    fn refuses(self, input: &RuleInput) -> bool {
        let spec = input.command.spec;
        let writes_data = input.access() == Access::Write
            && (spec.keys != Keys::None || spec.damage().is_some() || spec.is_outside_table());
        match self {
            Self::OutOfMemory => writes_data && may_need_memory(spec),
            Self::ReadOnly => writes_data,
            Self::Loading | Self::Busy => true,
        }
    }
}

/// A full server still runs the writes that only remove, rename or expire.
fn may_need_memory(spec: &Spec) -> bool {
    match spec.effect {
        Effect::Updates(_) => !spec.removes_elements(),
        Effect::UpdatesAll(_) => spec.name != "SMOVE",
        Effect::Sets | Effect::Replaces | Effect::Stores | Effect::Restores => true,
        Effect::Copies | Effect::Opaque => true,
        Effect::MayExpire => spec.is_counter(),
        _ => spec.is_outside_table(),
    }
}

pub(super) struct DrillCheck {
    rule: Arc<TeamRule>,
    drill: Drill,
    random: Mutex<fastrand::Rng>,
}

impl DrillCheck {
    pub fn new(rule: Arc<TeamRule>, drill: Drill) -> Self {
        Self { rule, drill, random: Mutex::new(fastrand::Rng::with_seed(drill.seed)) }
    }

    fn can_affect(&self, input: &RuleInput) -> bool {
        match self.drill.fault {
            Fault::Miss => {
                miss::only_reads(input) && input.command.keys().any(|key| self.hides(key))
            }
            Fault::Fail(error) => !self.rule.matcher.commands.is_empty() || error.refuses(input),
            Fault::Delay(_) | Fault::Disconnect => true,
        }
    }

    fn hides(&self, key: &[u8]) -> bool {
        self.rule.selects_key(Reach::Key(key))
    }
}

impl Check for DrillCheck {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Request.only_if(self.rule.may_select(spec) && !self.rule.skips(spec))
    }

    fn request(&self, cx: &mut RuleContext) {
        let applies = cx.is_enforced() && !self.rule.skips(cx.command.spec) && self.can_affect(cx);
        let Some(selected) = applies.then(|| self.rule.select(cx)).flatten() else { return };
        if cx.is_excepted(Some(&selected.call))
            || self.random.lock().u32(..Drill::ALWAYS) >= self.drill.chance
        {
            return;
        }
        let (command, now) = (cx.command, cx.now);
        let plan = cx.inject(self.drill.fault);
        match self.drill.fault {
            Fault::Delay(time) => plan.delay_until = plan.delay_until.max(Some(now + time)),
            Fault::Miss => {
                let earlier = plan.replacement.take();
                plan.replacement = Some(miss::hide_keys(command, earlier, |key| self.hides(key)));
            }
            Fault::Fail(error) => plan.refusal = Some(error.text().into()),
            Fault::Disconnect => plan.disconnects = true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::{Action, Mode, testing::Harness};

    fn drilling(fault: Fault, chance: u32, seed: u64) -> Harness {
        let rule = TeamRule { drill: Some(Drill { fault, chance, seed }), ..TeamRule::default() };
        Harness::with(vec![rule.activate("ours", Action::Drill)])
    }

    #[test]
    fn the_seed_decides_which_commands_get_the_fault() {
        let hits = |seed| {
            let mut harness = drilling(Fault::Disconnect, Drill::ALWAYS / 10, seed);
            Vec::from_iter((0..2000).filter(|_| harness.send("GET k").disconnects))
        };
        assert_eq!(hits(1), hits(1));
        assert_ne!(hits(1), hits(2));
        assert!((160..240).contains(&hits(1).len()));
    }

    #[test]
    fn a_drill_is_no_finding_and_spares_handshakes_and_observed_clients() {
        let mut harness = drilling(Fault::Fail(ServerError::Busy), Drill::ALWAYS, 0);
        let plan = harness.send("GET k");
        assert!(plan.refusal.is_some() && plan.verdict.is_none());
        assert!(harness.found.findings.is_empty());
        assert!(harness.send("AUTH secret").is_empty() && harness.send("EXEC").is_empty());
        harness.client.mode = Some(Mode::Observe);
        assert!(harness.send("GET k").is_empty());
    }

    #[test]
    fn a_miss_changes_only_reads_of_keys() {
        let mut harness = drilling(Fault::Miss, Drill::ALWAYS, 0);
        for (line, misses) in [
            ("GET k", true),
            ("GETEX k EX 5", true),
            ("SORT k", true),
            ("EVAL redis.call('get',KEYS[1]) 1 k", true),
            ("EVAL redis.call('incr',KEYS[1]) 1 k", false),
            ("SORT k STORE other", false),
            ("SET k v GET", false),
            ("LPOP k", false),
            ("JSON.SET k $ 1", false),
            ("DBSIZE", false),
        ] {
            assert_eq!(harness.send(line).replacement.is_some(), misses, "{line}");
        }
    }
}
