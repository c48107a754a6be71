//! The compiled policy: the rules in force, indexed by command.

use std::{
    fmt,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::{
    Action, Check, Client, ConnectionEvent, Exception, FindingSink, Mode, Plan, Replies, Rule,
    RuleContext, RuleInfo, RuleInput, Service, Settings, TimedReply, Trigger, TtlPolicies, rules,
    service,
};
use crate::command::{COMMANDS, Command, Spec};

#[derive(Debug)]
pub struct Policy {
    pub mode: Mode,
    pub share: Share,
    pub ttls: TtlPolicies,
    /// Stands for the whole policy, so that two proxies can be compared.
    pub hash: String,
    rules: Vec<ActiveRule>,
    hooks: Vec<Hooks>,
    services: Vec<Service>,
    /// Differs from that of every other policy in this process, and is never zero.
    generation: u32,
    attaches_ttls: bool,
}

/// Which commands may use a shared lane.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Share {
    Off,
    Reads,
    #[default]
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
        static GENERATIONS: AtomicU32 = AtomicU32::new(1);
        let (hash, services) = (String::new(), Vec::new());
        let generation = GENERATIONS.fetch_add(1, Relaxed);
        Self { hash, mode, share, ttls, rules, hooks, services, generation, attaches_ttls: false }
            .with_services(Vec::new())
    }

    pub fn with_services(mut self, services: Vec<Service>) -> Self {
        self.services = services;
        self.attaches_ttls = !self.ttls.is_empty()
            && self.enforces(rules::MISSING_TTL).is_some_and(|rule| rule.action >= Action::Rewrite);
        self
    }

    pub fn services(&self) -> &[Service] {
        &self.services
    }

    /// Brings the client's service and mode up to date. Call it before judging its commands.
    #[inline]
    pub fn identify(&self, client: &mut Client) {
        if client.identified != (self.generation, client.revision) {
            service::assign(&self.services, client);
            client.identified = (self.generation, client.revision);
        }
    }

    #[inline]
    pub fn mode_for(&self, client: &Client) -> Mode {
        client.mode.unwrap_or(self.mode)
    }

    /// All rules, those that are off included.
    pub fn rules(&self) -> &[ActiveRule] {
        &self.rules
    }

    /// The built-in rule, unless it is off or every client is only observed.
    /// [`mode_for`](Self::mode_for) tells whether it is enforced on a given client.
    pub fn enforces(&self, rule: &Rule) -> Option<&ActiveRule> {
        let found = self.rules.iter().find(|active| *active.info.id == *rule.id)?;
        let modes = self.services.iter().filter_map(|service| service.mode);
        let is_enforced = modes.chain([self.mode]).any(|mode| mode == Mode::Enforce);
        (is_enforced && found.action != Action::Off).then_some(found)
    }

    pub fn attaches_ttls(&self) -> bool {
        self.attaches_ttls
    }

    /// Whether the verdict depends on [`RuleInput::db_size`].
    pub fn needs_db_size(&self, command: &Command, client: &Client) -> bool {
        command.name() == "KEYS"
            && client.in_transaction
            && self.mode_for(client) == Mode::Enforce
            && client.replies == Replies::Counted
            && self.enforces(rules::KEYS).is_some_and(|rule| rule.action == Action::Rewrite)
    }

    /// Whether any rule wants to see this request. For most traffic none does.
    #[inline]
    pub fn concerns_request(&self, command: &Command) -> bool {
        self.hooks[command.spec.id].smallest_request.is_reached_by(command)
    }

    pub fn judge_request(&self, input: &RuleInput, sink: &mut dyn FindingSink) -> Plan {
        let hooks = &self.hooks[input.command.spec.id].request;
        let due = hooks.iter().filter(|(_, size)| size.is_reached_by(&input.command));
        self.consult(due.map(|&(rule, _)| rule), input, sink, |check, cx| check.request(cx))
    }

    /// Whether any rule wants to see this reply, though none asked to watch it.
    #[inline]
    pub fn concerns_reply(&self, spec: &Spec, answer: &TimedReply) -> bool {
        let hooks = &self.hooks[spec.id];
        answer.reply.size >= hooks.reply_bytes
            || answer.reply.element_count >= hooks.reply_elements
            || answer.latency >= hooks.latency
            || (hooks.misses && answer.reply.is_nil())
            || (hooks.errors && answer.reply.is_error())
    }

    pub fn judge_reply(
        &self,
        input: &RuleInput,
        answer: &TimedReply,
        sink: &mut dyn FindingSink,
    ) -> Plan {
        let due = self.hooks[input.command.spec.id].reply.iter().copied();
        self.consult(due, input, sink, |check, cx| check.reply(cx, answer))
    }

    pub fn judge_sample(
        &self,
        input: &RuleInput,
        answer: &TimedReply,
        weight: u32,
        sink: &mut dyn FindingSink,
    ) {
        let due = self.hooks[input.command.spec.id].sample.iter().copied();
        self.consult(due, input, sink, |check, cx| check.sample(cx, answer, weight));
    }

    pub fn judge_connection(
        &self,
        client: &Client,
        event: ConnectionEvent,
        now: Instant,
        sink: &mut dyn FindingSink,
    ) {
        let command = Command::connection();
        let input = RuleInput { command, client, now, script: None, db_size: None };
        let due = self.hooks[command.spec.id].connection.iter().copied();
        self.consult(due, &input, sink, |check, cx| check.connection(cx, event));
    }

    fn consult(
        &self,
        rules: impl Iterator<Item = usize>,
        input: &RuleInput,
        sink: &mut dyn FindingSink,
        ask: impl Fn(&dyn Check, &mut RuleContext),
    ) -> Plan {
        let mut plan = Plan::default();
        for rule in rules.map(|index| &self.rules[index]) {
            ask(
                &*rule.check,
                &mut RuleContext { policy: self, input, rule, plan: &mut plan, sink },
            );
            if plan.refusal.is_some() {
                return Plan { rewrite: None, watch_reply: false, ..plan };
            }
        }
        plan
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
    errors: bool,
    connection: Vec<usize>,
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
            errors: false,
            connection: Vec::new(),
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
            Trigger::Connection => return self.connection.push(rule),
            Trigger::Watched => {}
            Trigger::Error => self.errors = true,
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
