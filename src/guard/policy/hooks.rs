//! Which rules each command concerns, worked out once for a policy.

use std::time::Duration;

use crate::{
    command::{COMMANDS, Command, Condition, Role, Spec},
    guard::{Action, ActiveRule, Trigger, TtlPolicies, keys::KeySample},
};

/// The rules that concern one command, and the least that it takes to trigger any of them.
#[derive(Debug)]
pub struct Hooks {
    pub request: RequestHooks,
    /// The same for a usual SET whose key is not sampled; see [`Trigger::SetOptions`].
    pub usual_set: RequestHooks,
    /// The same for one with NX.
    pub usual_set_nx: RequestHooks,
    pub call: Vec<usize>,
    pub reply: Vec<usize>,
    /// The rules that see a reply only if it is an error.
    pub error: Vec<usize>,
    pub sample: Vec<usize>,
    pub connection: Vec<usize>,
    /// A `[[rule]]` that the policy's index finds may concern this command.
    pub has_indexed_rules: bool,
    /// A rule counts this command against an allowance.
    pub is_counted: bool,
    /// A rule counts it if it has an absolute expiry, which may delete the key.
    pub is_counted_with_expiry: bool,
    pub reply_bytes: usize,
    pub reply_elements: u64,
    pub latency: Duration,
    pub misses: bool,
    pub errors: bool,
}

#[derive(Debug)]
pub struct RequestHooks {
    /// Blocks and drills come first, so that no rule reports a rewrite that a refusal then prevents.
    pub rules: Vec<(usize, RequestSize)>,
    pub smallest: RequestSize,
}

#[derive(Debug, Clone, Copy)]
pub struct RequestSize {
    bytes: usize,
    args: usize,
}

impl RequestSize {
    const ANY: Self = Self { bytes: 0, args: 0 };

    #[inline]
    pub fn is_reached_by(self, command: &Command) -> bool {
        command.bytes().len() >= self.bytes || command.arg_count() >= self.args
    }
}

impl RequestHooks {
    const NONE: Self =
        Self { rules: Vec::new(), smallest: RequestSize { bytes: usize::MAX, args: usize::MAX } };

    fn add(&mut self, rule: usize, bytes: usize, args: usize) {
        self.rules.push((rule, RequestSize { bytes, args }));
        let least = self.smallest;
        self.smallest = RequestSize { bytes: least.bytes.min(bytes), args: least.args.min(args) };
    }
}

impl Hooks {
    /// The hooks of each command. `is_indexed` says which rules the policy finds through its index.
    pub fn compile_all(
        rules: &[ActiveRule],
        ttls: &TtlPolicies,
        is_indexed: impl Fn(usize) -> bool,
    ) -> Vec<Self> {
        let mut all: Vec<_> =
            COMMANDS.iter().map(|spec| Self::compile(spec, rules, ttls, &is_indexed)).collect();
        Self::watch_scripts(&mut all);
        all
    }

    /// Whether any rule wants to see this request.
    #[inline]
    pub fn concern(&self, command: &Command, sample: &KeySample) -> bool {
        self.request.smallest.is_reached_by(command)
            && self.for_request(command, sample).smallest.is_reached_by(command)
    }

    #[inline]
    pub fn for_request(&self, command: &Command, sample: &KeySample) -> &RequestHooks {
        let is_sampled = || command.arg(1).is_some_and(|key| sample.includes(key));
        match command.usual_set().filter(|_| !is_sampled()) {
            None => &self.request,
            Some(Condition::IfAbsent) => &self.usual_set_nx,
            Some(_) => &self.usual_set,
        }
    }

    fn compile(
        spec: &Spec,
        rules: &[ActiveRule],
        ttls: &TtlPolicies,
        is_indexed: impl Fn(usize) -> bool,
    ) -> Self {
        let mut hooks = Self {
            request: RequestHooks::NONE,
            usual_set: RequestHooks::NONE,
            usual_set_nx: RequestHooks::NONE,
            call: Vec::new(),
            reply: Vec::new(),
            error: Vec::new(),
            sample: Vec::new(),
            connection: Vec::new(),
            has_indexed_rules: false,
            is_counted: false,
            is_counted_with_expiry: false,
            reply_bytes: usize::MAX,
            reply_elements: u64::MAX,
            latency: Duration::MAX,
            misses: false,
            errors: false,
        };
        for (index, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.action != Action::Off)
        {
            for trigger in rule.check.triggers(spec) {
                if rule.check.counts_commands() {
                    hooks.is_counted |= trigger == Trigger::Request;
                    hooks.is_counted_with_expiry |= trigger == Trigger::SetOptions;
                }
                if is_indexed(index) && trigger == Trigger::Request {
                    hooks.has_indexed_rules = true;
                    hooks.judge_every_request();
                } else if trigger != Trigger::RequestUnderTtl || !ttls.is_empty() {
                    hooks.add(index, trigger);
                }
            }
        }
        for list in hooks.request_lists() {
            list.rules.sort_by_key(|&(index, _)| match rules[index].action {
                Action::Block => 0,
                Action::Drill => 1,
                _ => 2,
            });
        }
        hooks.reply.dedup();
        hooks.error.retain(|rule| !hooks.reply.contains(rule));
        hooks
    }

    /// Makes every script concern the policy, if any rule wants to see a call.
    fn watch_scripts(all: &mut [Self]) {
        if all.iter().any(|hooks| !hooks.call.is_empty()) {
            for spec in COMMANDS.iter().filter(|spec| matches!(spec.role, Role::Script(_))) {
                all[spec.id].judge_every_request();
            }
        }
    }

    fn add(&mut self, rule: usize, trigger: Trigger) {
        match trigger {
            Trigger::Request | Trigger::RequestUnderTtl => return self.add_request(rule, 0, 0),
            Trigger::LargeRequest { bytes, args } => return self.add_request(rule, bytes, args),
            Trigger::SetOptions => return self.request.add(rule, usize::MAX, 4),
            Trigger::SetCondition => {
                self.usual_set_nx.add(rule, 0, 0);
                return self.request.add(rule, usize::MAX, 4);
            }
            Trigger::Call => {
                self.judge_every_request();
                return self.call.push(rule);
            }
            Trigger::Sample => return self.sample.push(rule),
            Trigger::Connection => return self.connection.push(rule),
            Trigger::Watched => {}
            Trigger::Error => {
                self.errors = true;
                return self.error.push(rule);
            }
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
        self.request_lists().into_iter().for_each(|list| list.add(rule, bytes, args));
    }

    fn judge_every_request(&mut self) {
        self.request_lists().into_iter().for_each(|list| list.smallest = RequestSize::ANY);
    }

    fn request_lists(&mut self) -> [&mut RequestHooks; 3] {
        [&mut self.request, &mut self.usual_set, &mut self.usual_set_nx]
    }
}
