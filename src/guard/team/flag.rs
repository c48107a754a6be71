//! A `[[rule]]` that warns or blocks.

use std::sync::Arc;

use super::{TeamRule, limiter::Limiter, rule::Selected};
use crate::{
    command::Spec,
    guard::{Check, RuleContext, SharedBudget, Trigger},
};

pub(super) struct FlagCheck {
    rule: Arc<TeamRule>,
    limiter: Option<Limiter>,
}

impl FlagCheck {
    pub fn new(rule: Arc<TeamRule>) -> Self {
        Self { limiter: rule.limit.map(Limiter::new), rule }
    }
}

impl Check for FlagCheck {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        Trigger::Request.only_if(self.rule.may_select(spec) && !self.rule.skips(spec))
    }

    fn counts_commands(&self) -> bool {
        self.limiter.is_some()
    }

    fn budget(&self) -> Option<&dyn SharedBudget> {
        self.limiter.as_ref().map(Limiter::budget)
    }

    fn request(&self, cx: &mut RuleContext) {
        let selected = self.rule.select(cx).filter(|_| !self.rule.skips(cx.command.spec));
        let Some(Selected { call, key }) = selected else { return };
        let subject = self.rule.subject(call);
        match &self.limiter {
            // A command that Redis will refuse, or that an exception allows, uses up no allowance.
            Some(_) if cx.client.may_lack_login || cx.is_excepted(Some(&call)) => {}
            Some(limiter) if limiter.admits(cx.client, 1, cx.now) => {}
            Some(limiter) => {
                let limit = limiter.describe(cx.client);
                cx.flag_call(&call, key, format_args!("{subject} exceeds the rate of {limit}"));
            }
            None if self.rule.allowed_keys.is_empty() => {
                cx.flag_call(&call, key, format_args!("{subject} is not allowed here"));
            }
            None if key.is_none() => {
                let problem = "may use a key that matches none of the allowed patterns";
                cx.flag_call(&call, key, format_args!("{subject} {problem}"));
            }
            None => cx.flag_call(&call, key, "the key's name matches none of the allowed patterns"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::guard::{
        Action, CommandPattern, Exception, Glob, Matcher, Rate, RateLimit, RateScope, RateUnit,
        testing::Harness,
    };

    fn blocking(rule: TeamRule) -> Harness {
        Harness::with(vec![rule.activate("ours", Action::Block)])
    }

    fn limited(per: RateScope) -> TeamRule {
        let rate = Rate::new(2, Duration::from_secs(1));
        TeamRule {
            limit: Some(RateLimit { rate, unit: RateUnit::Commands, per }),
            ..TeamRule::default()
        }
    }

    fn admitted(harness: &mut Harness, attempts: usize) -> usize {
        (0..attempts).filter(|_| !harness.flags("GET k")).count()
    }

    #[test]
    fn a_read_only_endpoint_stops_writing_scripts_and_lets_reading_ones_through() {
        let matcher = Matcher { commands: vec![CommandPattern::Writes], ..Matcher::default() };
        let message = "Write through the primary endpoint.".into();
        let mut harness = blocking(TeamRule { matcher, message, ..TeamRule::default() });
        assert_eq!(
            harness.send("set k v").refusal.unwrap(),
            "NOPERM respguard[ours]: SET is not allowed here. Write through the primary endpoint."
        );
        for (line, refused) in [
            ("EVAL redis.call('del',KEYS[1]) 1 k", true),
            ("EVAL redis.call(ARGV[1],KEYS[1]) 1 k incr", true),
            (&format!("EVALSHA {} 0", "ab".repeat(20)), true),
            ("JSON.SET k $ 1", true),
            ("SHUTDOWN", true),
            ("EVAL redis.call('get',KEYS[1]) 1 k", false),
            ("EVAL redis.call(ARGV[1],KEYS[1]) 1 k get", false),
            (&format!("EVALSHA_RO {} 0", "ab".repeat(20)), false),
            ("GET k", false),
            ("MULTI", false),
        ] {
            assert_eq!(harness.flags(line), refused, "{line}");
        }
    }

    #[test]
    fn any_argument_of_an_undescribed_command_may_be_a_key() {
        let (commands, keys) = (vec![CommandPattern::Writes], vec![Glob::new("billing:*")]);
        let matcher = Matcher { commands, keys, ..Matcher::default() };
        let mut harness = blocking(TeamRule { matcher, ..TeamRule::default() });
        assert!(
            harness.flags("JSON.SET billing:1 $ 1")
                && harness.flags("JSON.MSET a $ 1 billing:1 $ 1")
        );
        assert!(!harness.flags("JSON.SET user:1 $ 1"));
    }

    #[test]
    fn naming_concerns_every_key_that_the_matcher_selects() {
        let matcher = Matcher { keys: vec![Glob::new("user:*")], ..Matcher::default() };
        let allowed_keys = vec![Glob::new("user:*:cart"), Glob::new("user:*:profile")];
        let mut harness = blocking(TeamRule { matcher, allowed_keys, ..TeamRule::default() });
        assert!(harness.flags("MGET user:1:cart user:1:stuff"));
        assert!(!harness.flags("MGET user:1:cart user:1:profile other") && !harness.flags("PING"));
    }

    #[test]
    fn an_exception_for_one_call_does_not_cover_the_rest_of_the_script() {
        let naming = |names: &[&str]| {
            let pattern = |name: &&str| CommandPattern::Known(crate::command::find(name).unwrap());
            Matcher { commands: names.iter().map(pattern).collect(), ..Matcher::default() }
        };
        let rule = TeamRule { matcher: naming(&["DEL", "UNLINK"]), ..TeamRule::default() };
        let mut rule = rule.activate("ours", Action::Block);
        rule.exceptions.push(Exception::new(naming(&["DEL"]), ""));
        let mut harness = Harness::with(vec![rule]);
        assert!(!harness.flags("EVAL redis.call('del','a') 0"));
        assert!(harness.flags("EVAL redis.call('del','a');redis.call('unlink','b') 0"));
    }

    #[test]
    fn a_rate_admits_a_burst_and_then_refills() {
        let mut harness = blocking(limited(RateScope::All));
        assert_eq!(admitted(&mut harness, 5), 2);
        for (millis, expected) in [(499, 0), (1, 1), (1000, 2), (60_000, 2)] {
            harness.now += Duration::from_millis(millis);
            assert_eq!(admitted(&mut harness, 5), expected, "after {millis} ms");
        }
    }

    #[test]
    fn the_scope_says_who_shares_an_allowance() {
        for (per, expected) in [
            (RateScope::Address, [2, 0, 2]),
            (RateScope::User, [2, 2, 0]),
            (RateScope::Service, [2, 2, 2]),
            (RateScope::All, [2, 0, 0]),
        ] {
            let mut harness = blocking(limited(per));
            let senders =
                [("10.0.0.1:1", "web"), ("[::ffff:10.0.0.1]:2", "jobs"), ("10.0.0.2:1", "web")];
            let counts = senders.map(|(address, user)| {
                harness.client.address = address.parse().ok();
                harness.client.user = Some(user.into());
                admitted(&mut harness, 3)
            });
            assert_eq!(counts, expected, "{per:?}");
        }
    }

    #[test]
    fn a_rate_never_breaks_a_transaction_open_and_skips_exceptions() {
        let mut rule = limited(RateScope::All).activate("ours", Action::Block);
        let matcher = Matcher { keys: vec![Glob::new("health")], ..Matcher::default() };
        rule.exceptions.push(Exception::new(matcher, ""));
        let mut harness = Harness::with(vec![rule]);
        assert!(!harness.flags("GET health") && !harness.flags("SELECT 1"));
        assert_eq!(admitted(&mut harness, 5), 2);
        assert!(!harness.flags("MULTI") && !harness.flags("EXEC"));
    }
}
