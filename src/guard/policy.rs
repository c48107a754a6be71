//! The compiled policy: the rules in force, indexed by command.

use std::{fmt, time::Duration};

use super::{
    Action, Answer, Case, Check, Client, Evidence, Exception, Replies, Rule, RuleInfo, Settings,
    Trigger, TtlPolicies, Verdict, Witness, rules,
};
use crate::command::{COMMANDS, Command, Spec};

#[derive(Debug)]
pub struct Policy {
    pub mode: Mode,
    pub share: Share,
    pub ttls: TtlPolicies,
    rules: Vec<ActiveRule>,
    hooks: Vec<Hooks>,
    attaches_ttls: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Enforce,
    /// Change nothing; report what would have happened.
    Observe,
}

/// Which commands may use a shared lane.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Share {
    Off,
    #[default]
    Reads,
    All,
}

/// A rule as configured.
pub struct ActiveRule {
    pub info: RuleInfo,
    pub action: Action,
    pub settings: Settings,
    pub exceptions: Vec<Exception>,
    pub check: Box<dyn Check>,
}

impl ActiveRule {
    pub fn built_in(rule: &Rule, action: Action, settings: Settings) -> Self {
        let info = RuleInfo { id: rule.id.into(), harm: rule.harm.into(), fix: rule.fix.into() };
        Self { info, action, check: (rule.build)(&settings), settings, exceptions: Vec::new() }
    }

    /// Every built-in rule as it is by default.
    pub fn defaults() -> Vec<Self> {
        rules::ALL
            .iter()
            .map(|rule| Self::built_in(rule, rule.default, Settings::default()))
            .collect()
    }
}

impl Policy {
    pub fn new(mode: Mode, share: Share, rules: Vec<ActiveRule>, ttls: TtlPolicies) -> Self {
        let hooks = COMMANDS.iter().map(|spec| Hooks::compile(spec, &rules, &ttls)).collect();
        let mut policy = Self { mode, share, ttls, rules, hooks, attaches_ttls: false };
        policy.attaches_ttls = !policy.ttls.is_empty()
            && policy
                .enforces(rules::MISSING_TTL)
                .is_some_and(|rule| rule.action >= Action::Rewrite);
        policy
    }

    /// All rules, those that are off included.
    pub fn rules(&self) -> &[ActiveRule] {
        &self.rules
    }

    /// The built-in rule, unless it is off or the proxy only observes.
    pub fn enforces(&self, rule: &Rule) -> Option<&ActiveRule> {
        let found = self.rules.iter().find(|active| *active.info.id == *rule.id)?;
        (self.mode == Mode::Enforce && found.action != Action::Off).then_some(found)
    }

    pub fn attaches_ttls(&self) -> bool {
        self.attaches_ttls
    }

    /// Whether the verdict depends on [`Evidence::db_size`].
    pub fn needs_db_size(&self, command: &Command, client: &Client) -> bool {
        command.name() == "KEYS"
            && client.in_transaction
            && client.replies == Replies::Counted
            && self.enforces(rules::KEYS).is_some_and(|rule| rule.action == Action::Rewrite)
    }

    /// Whether any rule wants to see this request. For most traffic none does.
    #[inline]
    pub fn concerns_request(&self, command: &Command) -> bool {
        self.hooks[command.spec.id].smallest_request.is_reached_by(command)
    }

    pub fn judge_request(&self, evidence: &Evidence, witness: &mut dyn Witness) -> Verdict {
        let hooks = &self.hooks[evidence.command.spec.id].request;
        let due = hooks.iter().filter(|(_, size)| size.is_reached_by(&evidence.command));
        self.consult(due.map(|&(rule, _)| rule), evidence, witness, |check, case| {
            check.request(case)
        })
    }

    /// Whether any rule wants to see this reply, though none asked to watch it.
    #[inline]
    pub fn concerns_reply(&self, spec: &Spec, answer: &Answer) -> bool {
        let hooks = &self.hooks[spec.id];
        answer.reply.size >= hooks.reply_bytes
            || answer.reply.element_count >= hooks.reply_elements
            || answer.latency >= hooks.latency
            || (hooks.misses && answer.reply.is_nil())
    }

    pub fn judge_reply(
        &self,
        evidence: &Evidence,
        answer: &Answer,
        witness: &mut dyn Witness,
    ) -> Verdict {
        let due = self.hooks[evidence.command.spec.id].reply.iter().copied();
        self.consult(due, evidence, witness, |check, case| check.reply(case, answer))
    }

    pub fn judge_sample(
        &self,
        evidence: &Evidence,
        answer: &Answer,
        weight: u32,
        witness: &mut dyn Witness,
    ) {
        let due = self.hooks[evidence.command.spec.id].sample.iter().copied();
        self.consult(due, evidence, witness, |check, case| check.sample(case, answer, weight));
    }

    fn consult(
        &self,
        rules: impl Iterator<Item = usize>,
        evidence: &Evidence,
        witness: &mut dyn Witness,
        ask: impl Fn(&dyn Check, &mut Case),
    ) -> Verdict {
        let mut verdict = Verdict::default();
        for rule in rules.map(|index| &self.rules[index]) {
            ask(
                &*rule.check,
                &mut Case { policy: self, evidence, rule, verdict: &mut verdict, witness },
            );
            if verdict.refusal.is_some() {
                return Verdict { rewrite: None, watch_reply: false, ..verdict };
            }
        }
        verdict
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::new(Mode::default(), Share::default(), ActiveRule::defaults(), TtlPolicies::default())
    }
}

impl fmt::Debug for ActiveRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} = {}", self.info.id, self.action)
    }
}

/// The rules that concern one command, and the least that it takes to trigger any of them.
#[derive(Debug)]
struct Hooks {
    request: Vec<(usize, RequestSize)>,
    reply: Vec<usize>,
    sample: Vec<usize>,
    smallest_request: RequestSize,
    reply_bytes: usize,
    reply_elements: u64,
    latency: Duration,
    misses: bool,
}

#[derive(Debug, Clone, Copy)]
struct RequestSize {
    bytes: usize,
    args: usize,
}

impl RequestSize {
    #[inline]
    fn is_reached_by(self, command: &Command) -> bool {
        command.bytes().len() >= self.bytes || command.arg_count() >= self.args
    }
}

impl Hooks {
    fn compile(spec: &Spec, rules: &[ActiveRule], ttls: &TtlPolicies) -> Self {
        let mut hooks = Self {
            request: Vec::new(),
            reply: Vec::new(),
            sample: Vec::new(),
            smallest_request: RequestSize { bytes: usize::MAX, args: usize::MAX },
            reply_bytes: usize::MAX,
            reply_elements: u64::MAX,
            latency: Duration::MAX,
            misses: false,
        };
        for (index, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.action != Action::Off)
        {
            for trigger in rule.check.triggers(spec) {
                if trigger != Trigger::RequestUnderTtl || !ttls.is_empty() {
                    hooks.add(index, trigger);
                }
            }
        }
        // Blocking rules go first, so that no rule reports a rewrite that a refusal then prevents.
        hooks.request.sort_by_key(|&(index, _)| rules[index].action != Action::Block);
        hooks.reply.dedup();
        hooks
    }

    fn add(&mut self, rule: usize, trigger: Trigger) {
        match trigger {
            Trigger::Request | Trigger::RequestUnderTtl => return self.add_request(rule, 0, 0),
            Trigger::LargeRequest { bytes, args } => return self.add_request(rule, bytes, args),
            Trigger::Sample => return self.sample.push(rule),
            Trigger::Watched => {}
            Trigger::Miss => self.misses = true,
            Trigger::Slow(latency) => self.latency = self.latency.min(latency),
            Trigger::LargeReply { bytes, elements } => {
                self.reply_bytes = self.reply_bytes.min(bytes);
                self.reply_elements = self.reply_elements.min(elements);
            }
        }
        self.reply.push(rule);
    }

    fn add_request(&mut self, rule: usize, bytes: usize, args: usize) {
        self.request.push((rule, RequestSize { bytes, args }));
        let least = self.smallest_request;
        self.smallest_request =
            RequestSize { bytes: least.bytes.min(bytes), args: least.args.min(args) };
    }
}
