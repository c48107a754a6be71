//! The compiled policy: the rules in force, indexed by command.

use std::{
    cell::OnceCell,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Instant,
};

use foldhash::{HashMap, HashSet};

use super::{hooks::Hooks, hooks::RequestHooks, service};
use crate::{
    command::{COMMANDS, Command, Expiry, Spec},
    guard::{
        Action, ActiveRule, Check, Client, ConnectionEvent, ExceptionUses, FindingSink, Mode, Plan,
        Rule, RuleContext, RuleInput, Service, TimedReply, TtlPolicies, WallClock, keys::KeySample,
        matching::MatcherIndex, rules,
    },
};

#[derive(Debug)]
pub struct Policy {
    pub mode: Mode,
    pub share: Share,
    pub ttls: TtlPolicies,
    /// A hash of the whole policy, so that two proxies can be compared.
    pub hash: String,
    /// Tells when an exception ends, and whether an absolute expiry has passed.
    pub clock: WallClock,
    key_sample: KeySample,
    rules: Vec<ActiveRule>,
    hooks: Vec<Hooks>,
    team_index: MatcherIndex,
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

impl Policy {
    pub fn new(mode: Mode, share: Share, mut rules: Vec<ActiveRule>, ttls: TtlPolicies) -> Self {
        static GENERATIONS: AtomicU32 = AtomicU32::new(1);
        rules.iter_mut().for_each(|rule| rule.exceptions.build_index());
        let active = rules.iter().enumerate().filter(|(_, rule)| rule.action != Action::Off);
        let matchers: Vec<_> =
            active.filter_map(|(at, rule)| Some((at, &rule.team.as_ref()?.matcher))).collect();
        let team_index = MatcherIndex::new(&matchers);
        let unfiled: HashSet<_> = team_index.unfiled().iter().collect();
        let is_indexed = |at: usize| rules[at].team.is_some() && !unfiled.contains(&at);
        let mut hooks: Vec<_> =
            COMMANDS.iter().map(|spec| Hooks::compile(spec, &rules, &ttls, is_indexed)).collect();
        Hooks::watch_scripts(&mut hooks, &COMMANDS);
        let policy = Self {
            mode,
            share,
            ttls,
            hash: String::new(),
            clock: WallClock::default(),
            key_sample: KeySample::default(),
            rules,
            hooks,
            team_index,
            services: Vec::new(),
            generation: GENERATIONS.fetch_add(1, Relaxed),
            attaches_ttls: false,
        };
        policy.with_services(Vec::new())
    }

    /// Takes over the state of each rule whose settings are the same in `old`.
    pub fn inherit(&mut self, old: &Self) {
        let old: HashMap<_, _> = old.rules.iter().map(|rule| (&*rule.info.id, rule)).collect();
        for rule in &mut self.rules {
            if let Some(old) = old.get(&*rule.info.id)
                && (&old.settings.0, &old.team) == (&rule.settings.0, &rule.team)
            {
                rule.check = old.check.clone();
            }
        }
    }

    pub fn exception_uses(&self) -> ExceptionUses {
        let entries = self.rules.iter().flat_map(|rule| {
            rule.exceptions.iter().map(|exception| (rule.info.id.clone(), exception.clone()))
        });
        ExceptionUses(entries.collect())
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

    /// Whether a rule counts this command, which it may do only once the client is known to be
    /// logged in.
    #[inline]
    pub fn needs_login(&self, command: &Command) -> bool {
        let hooks = &self.hooks[command.spec.id];
        hooks.is_counted
            || (hooks.is_counted_with_expiry && matches!(command.expiry(), Expiry::At(_)))
    }

    /// Whether any rule wants to see this request. For most traffic none does.
    #[inline]
    pub fn concerns_request(&self, command: &Command) -> bool {
        self.hooks[command.spec.id].request.smallest.is_reached_by(command)
            && self.request_hooks(command).smallest.is_reached_by(command)
    }

    pub fn judge_request(&self, input: &RuleInput, sink: &mut dyn FindingSink) -> Plan {
        let mut plan = Plan::default();
        self.add_to_plan(input, &mut plan, sink);
        plan
    }

    /// Like [`judge_request`](Self::judge_request). No rule runs if the plan has a refusal.
    pub fn add_to_plan(&self, input: &RuleInput, plan: &mut Plan, sink: &mut dyn FindingSink) {
        let hooks = &self.hooks[input.command.spec.id];
        if input.script.is_some() || !hooks.call.is_empty() {
            for call in input.calls() {
                for &rule in &self.hooks[call.spec.id].call {
                    self.run(rule, input, plan, sink, |check, cx| check.call(cx, &call));
                }
            }
        }
        // A `[[rule]]` never rewrites, so it can go before the others.
        if hooks.has_indexed_rules {
            for rule in self.team_index.candidates(input) {
                self.run(rule, input, plan, sink, |check, cx| check.request(cx));
            }
        }
        for (rule, size) in &self.request_hooks(&input.command).rules {
            if size.is_reached_by(&input.command) {
                self.run(*rule, input, plan, sink, |check, cx| check.request(cx));
            }
        }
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
        self.run_each(due, input, sink, |check, cx| check.reply(cx, answer))
    }

    pub fn judge_sample(
        &self,
        input: &RuleInput,
        answer: &TimedReply,
        weight: u32,
        sink: &mut dyn FindingSink,
    ) {
        self.key_sample.follow_traffic(weight, input.now);
        let due = self.hooks[input.command.spec.id].sample.iter().copied();
        self.run_each(due, input, sink, |check, cx| check.sample(cx, answer, weight));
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
        self.run_each(due, &input, sink, |check, cx| check.connection(cx, event));
    }

    #[inline]
    fn request_hooks(&self, command: &Command) -> &RequestHooks {
        let hooks = &self.hooks[command.spec.id];
        let is_sampled = || command.arg(1).is_some_and(|key| self.key_sample.includes(key));
        if command.is_usual_set() && !is_sampled() { &hooks.usual_set } else { &hooks.request }
    }

    fn run_each(
        &self,
        rules: impl Iterator<Item = usize>,
        input: &RuleInput,
        sink: &mut dyn FindingSink,
        ask: impl Fn(&dyn Check, &mut RuleContext),
    ) -> Plan {
        let mut plan = Plan::default();
        rules.for_each(|rule| self.run(rule, input, &mut plan, sink, &ask));
        plan
    }

    /// Lets one rule add to the plan, unless the command has been refused already.
    #[inline]
    fn run(
        &self,
        rule: usize,
        input: &RuleInput,
        plan: &mut Plan,
        sink: &mut dyn FindingSink,
        ask: impl Fn(&dyn Check, &mut RuleContext),
    ) {
        if plan.refusal.is_none() {
            let rule = &self.rules[rule];
            let cx = &mut RuleContext {
                ttls: &self.ttls,
                attaches_ttls: self.attaches_ttls,
                key_sample: &self.key_sample,
                clock: &self.clock,
                is_enforced: self.mode_for(input.client) == Mode::Enforce,
                input,
                rule: &rule.info,
                action: rule.action,
                exceptions: &rule.exceptions,
                plan,
                sink,
                exception: OnceCell::new(),
            };
            ask(&*rule.check, cx);
            if plan.refusal.is_some() {
                (plan.rewrite, plan.watch_reply) = (None, false);
            }
        }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::new(Mode::default(), Share::default(), ActiveRule::defaults(), TtlPolicies::default())
    }
}
