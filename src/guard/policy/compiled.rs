//! The compiled policy: the rules in force, indexed by command.

use std::{
    cell::OnceCell,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Instant,
};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::{hooks::Hooks, service, service_clients::ServiceClients};
use crate::{
    command::{Command, Expiry, Spec},
    guard::{
        Action, ActiveRule, Check, Client, ConnectionEvent, ExceptionUses, FindingSink, Mode, Plan,
        Rule, RuleContext, RuleInput, Service, TimedReply, TtlPolicies, WallClock, keys::KeySample,
        matching::MatcherIndex, rules,
    },
};

/// With more `[[rule]]` entries, trying each on every new client would cost more than it saves.
const MOST_RULES_TRIED_ON_CLIENTS: usize = 64;

#[derive(Debug)]
pub struct Policy {
    pub mode: Mode,
    pub share: Share,
    pub ttls: TtlPolicies,
    /// A hash of the whole policy, so that two proxies can be compared.
    pub hash: String,
    /// The seed of the drills, if the proxy was started with `--drills`.
    pub drill_seed: Option<u64>,
    /// Tells when an exception ends, and whether an absolute expiry has passed.
    pub clock: WallClock,
    pub raise: Option<super::Raise>,
    key_sample: KeySample,
    rules: Vec<ActiveRule>,
    hooks: Vec<Hooks>,
    /// The same for a client that no `[[rule]]` can match.
    built_in_hooks: Vec<Hooks>,
    /// The position in `rules` from which all are `[[rule]]` entries.
    built_in_count: usize,
    team_index: MatcherIndex,
    services: Vec<Service>,
    /// It survives a reload.
    service_clients: Arc<Mutex<ServiceClients>>,
    /// Differs from that of every other policy in this process, and is never zero.
    generation: u32,
    attaches_ttls: bool,
    /// The mode of the rule that attaches them.
    ttl_mode: Option<Mode>,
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
        let hooks = Hooks::compile_all(&rules, &ttls, is_indexed);
        let built_in_count = rules.iter().rposition(|it| it.team.is_none()).map_or(0, |at| at + 1);
        let built_in_hooks = Hooks::compile_all(&rules[..built_in_count], &ttls, is_indexed);
        let policy = Self {
            mode,
            share,
            ttls,
            hash: String::new(),
            drill_seed: None,
            clock: WallClock::default(),
            raise: None,
            key_sample: KeySample::default(),
            rules,
            hooks,
            built_in_hooks,
            built_in_count,
            team_index,
            services: Vec::new(),
            service_clients: Arc::default(),
            generation: GENERATIONS.fetch_add(1, Relaxed),
            attaches_ttls: false,
            ttl_mode: None,
        };
        policy.with_services(Vec::new())
    }

    /// Takes over the state of each rule whose settings are the same in `old`.
    pub fn inherit(&mut self, old: &Self) {
        self.service_clients = old.service_clients.clone();
        let old: HashMap<_, _> = old.rules.iter().map(|rule| (&*rule.info.id, rule)).collect();
        for rule in &mut self.rules {
            let Some(old) = old.get(&*rule.info.id) else { continue };
            rule.injected = old.injected.clone();
            // These actions have checks of their own, while the others share one.
            let kind = |action| matches!(action, Action::Delay | Action::Drill).then_some(action);
            if (&old.settings.0, &old.team) == (&rule.settings.0, &rule.team)
                && kind(old.action) == kind(rule.action)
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
        let ttl_rule = self.enforces(rules::MISSING_TTL).filter(|it| it.action >= Action::Rewrite);
        (self.attaches_ttls, self.ttl_mode) =
            (!self.ttls.is_empty() && ttl_rule.is_some(), ttl_rule.and_then(|rule| rule.mode));
        self
    }

    /// Makes every rule observe every client, whatever their own modes are.
    pub fn observe_only(&mut self) {
        (self.mode, self.attaches_ttls) = (Mode::Observe, false);
        self.rules.iter_mut().for_each(|rule| rule.mode = Some(Mode::Observe));
    }

    pub fn services(&self) -> &[Service] {
        &self.services
    }

    /// Brings the client's service and mode up to date. Call it before judging its commands.
    #[inline]
    pub fn identify(&self, client: &mut Client) {
        if !self.has_identified(client) {
            self.identify_again(client);
        }
    }

    /// The client's mode under a rule that has no mode of its own.
    #[inline]
    pub fn mode_for(&self, client: &Client) -> Mode {
        client.mode.unwrap_or(self.mode)
    }

    #[inline]
    pub fn is_enforced(&self, rule: &ActiveRule, client: &Client) -> bool {
        rule.mode.unwrap_or(self.mode_for(client)) == Mode::Enforce
    }

    /// Whether the rule is enforced on any client.
    pub fn is_ever_enforced(&self, rule: &ActiveRule) -> bool {
        let modes = self.services.iter().filter_map(|service| service.mode);
        modes.chain([self.mode]).any(|mode| rule.mode.unwrap_or(mode) == Mode::Enforce)
    }

    /// All rules, those that are off included.
    pub fn rules(&self) -> &[ActiveRule] {
        &self.rules
    }

    pub fn drills(&self) -> impl Iterator<Item = &ActiveRule> {
        self.rules.iter().filter(|rule| rule.action == Action::Drill)
    }

    /// The built-in rule, unless it is off or every client is only observed.
    pub fn enforces(&self, rule: &Rule) -> Option<&ActiveRule> {
        Some(&self.rules[self.position_of(rule)?]).filter(|rule| self.is_ever_enforced(rule))
    }

    /// The built-in rule, unless it is off or only observes this client.
    pub fn enforces_on(&self, rule: &Rule, client: &Client) -> Option<&ActiveRule> {
        Some(&self.rules[self.position_of(rule)?]).filter(|rule| self.is_enforced(rule, client))
    }

    /// Whether any client's keys get their policy's TTL.
    pub fn attaches_ttls(&self) -> bool {
        self.attaches_ttls
    }

    #[inline]
    pub fn attaches_ttls_for(&self, client: &Client) -> bool {
        self.attaches_ttls && self.ttl_mode.unwrap_or(self.mode_for(client)) == Mode::Enforce
    }

    /// Whether a rule counts this command, which it may do only once the client is known to be
    /// logged in.
    #[inline]
    pub fn needs_login(&self, command: &Command) -> bool {
        let hooks = &self.hooks[command.spec.id];
        hooks.is_counted
            || (hooks.is_counted_with_expiry
                && command.usual_set().is_none()
                && matches!(command.expiry(), Expiry::At(_)))
    }

    /// Whether any rule wants to see this request. For most traffic none does.
    #[inline]
    pub fn concerns(&self, client: &Client, command: &Command) -> bool {
        let hooks = if client.has_team_rules { &self.hooks } else { &self.built_in_hooks };
        hooks[command.spec.id].concern(command, &self.key_sample) || !self.has_identified(client)
    }

    pub fn judge_request(&self, input: &RuleInput, sink: &mut dyn FindingSink) -> Plan {
        let mut plan = Plan::default();
        self.add_to_plan(input, &mut plan, sink);
        plan
    }

    /// Like [`judge_request`](Self::judge_request). No rule runs if the plan has a refusal.
    pub fn add_to_plan(&self, input: &RuleInput, plan: &mut Plan, sink: &mut dyn FindingSink) {
        // A client that is still logging in may turn out to belong to another service.
        if input.client.awaits_admission && !input.command.spec.controls_connection() {
            self.admit(input, plan, sink);
        }
        match &self.raise {
            None => self.run_request_rules(input, plan, sink),
            Some(raise) => {
                raise.apply(plan, sink, |plan, sink| self.run_request_rules(input, plan, sink))
            }
        }
    }

    fn run_request_rules(&self, input: &RuleInput, plan: &mut Plan, sink: &mut dyn FindingSink) {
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
        for (rule, size) in &hooks.for_request(&input.command, &self.key_sample).rules {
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
        let hooks = &self.hooks[input.command.spec.id];
        let on_error = if answer.reply.is_error() { &hooks.error[..] } else { &[] };
        let due = hooks.reply.iter().chain(on_error).copied();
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

    /// The plan may say that an idle client is to be turned away.
    pub fn judge_connection(
        &self,
        client: &Client,
        event: ConnectionEvent,
        now: Instant,
        sink: &mut dyn FindingSink,
    ) -> Plan {
        let command = Command::connection();
        let input = RuleInput { command, client, now, script: None, db_size: None };
        let due = self.hooks[command.spec.id].connection.iter().copied();
        let mut plan = self.run_each(due, &input, sink, |check, cx| check.connection(cx, event));
        match event {
            // A service without a limit is counted too, since a reload may give it one.
            ConnectionEvent::Established if client.service.is_some() => {
                self.admit(&input, &mut plan, sink);
            }
            ConnectionEvent::Closed { .. } => self.service_clients.lock().remove(client),
            _ => {}
        }
        plan
    }

    /// The position of a built-in rule, unless it is off.
    fn position_of(&self, rule: &Rule) -> Option<usize> {
        self.rules.iter().position(|it| *it.info.id == *rule.id && it.action != Action::Off)
    }

    #[inline]
    fn has_identified(&self, client: &Client) -> bool {
        client.identified == (self.generation, client.revision)
    }

    fn identify_again(&self, client: &mut Client) {
        service::assign(&self.services, client);
        let team_rules = &self.rules[self.built_in_count..];
        let mut in_force = team_rules.iter().filter(|rule| rule.action != Action::Off);
        client.has_team_rules = team_rules.len() > MOST_RULES_TRIED_ON_CLIENTS
            || in_force
                .any(|rule| rule.team.iter().all(|it| it.matcher.matches_client(client, true)));
        let is_counted = !self.services.is_empty() && self.service_clients.lock().follow(client);
        client.awaits_admission =
            !is_counted && service::max_clients(&self.services, client).is_some();
        // Until it is admitted, each of its commands must be judged.
        let generation = if client.awaits_admission { 0 } else { self.generation };
        client.identified = (generation, client.revision);
    }

    /// Counts the client among those of its service, or turns it away.
    fn admit(&self, input: &RuleInput, plan: &mut Plan, sink: &mut dyn FindingSink) {
        let limit = service::max_clients(&self.services, input.client);
        if self.service_clients.lock().admit(input.client, limit) {
            return;
        }
        if let Some((rule, limit)) = self.position_of(rules::TOO_MANY_CLIENTS).zip(limit) {
            self.run(rule, input, plan, sink, |_, cx| {
                let detail = format_args!("the service already has {limit} clients on this proxy");
                cx.turn_away("ERR max number of clients reached", detail);
            });
        }
        if !plan.stops_command() {
            self.service_clients.lock().admit(input.client, None);
        }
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
        if !plan.stops_command() {
            let rule = &self.rules[rule];
            let cx = &mut RuleContext {
                ttls: &self.ttls,
                attaches_ttls: self.attaches_ttls_for(input.client),
                key_sample: &self.key_sample,
                clock: &self.clock,
                is_enforced: self.is_enforced(rule, input.client),
                input,
                rule,
                plan,
                sink,
                exception: OnceCell::new(),
            };
            ask(&*rule.check, cx);
            if plan.stops_command() {
                (plan.rewrite, plan.replacement, plan.watch_reply) = (None, None, false);
            }
        }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::new(Mode::default(), Share::default(), ActiveRule::defaults(), TtlPolicies::default())
    }
}
