//! A team's own rules: the `[[rule]]` entries of the configuration.

use std::{
    fmt,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use governor::{
    Quota, RateLimiter,
    clock::FakeRelativeClock,
    middleware::NoOpMiddleware,
    nanos::Nanos,
    state::{InMemoryState, NotKeyed},
};

use super::{
    Action, ActiveRule, Check, Client, Glob, Matcher, RecentMap, RuleContext, RuleInfo, Settings,
    Trigger, fingerprint_of,
};
use crate::command::{Keys, Role, Spec};

/// Flags the commands that the matcher selects. `allowed_keys` and `rate` each narrow that.
#[derive(Debug, Default, Clone)]
pub struct TeamRule {
    pub matcher: Matcher,
    /// What to do instead. Ends a refusal.
    pub message: String,
    /// Unless empty, only a key that matches none of these is flagged.
    pub allowed_keys: Vec<Glob>,
    /// If given, only what exceeds it is flagged.
    pub rate: Option<Rate>,
}

/// A burst of `count` commands passes at once, and then `count` in each `period`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    pub count: NonZeroU32,
    pub period: Duration,
    pub per: RateScope,
}

/// Who shares one allowance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RateScope {
    /// The connections from one IP address. Those on a Unix socket count as one address.
    Address,
    User,
    All,
}

impl TeamRule {
    pub fn activate(self, id: &str, action: Action) -> ActiveRule {
        let harm = "It breaks one of the team's own rules.".into();
        let info = RuleInfo { id: id.into(), harm, fix: self.message.as_str().into() };
        let check = Box::new(TeamCheck { limiter: self.rate.map(Limiter::new), rule: self });
        ActiveRule { info, action, settings: Settings::default(), exceptions: Vec::new(), check }
    }
}

/// Displays as `10 in 1s for each address`.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scope = match self.per {
            RateScope::Address => "for each address",
            RateScope::User => "for each user",
            RateScope::All => "for all clients together",
        };
        write!(f, "{} in {} {scope}", self.count, humantime::format_duration(self.period))
    }
}

struct TeamCheck {
    rule: TeamRule,
    limiter: Option<Limiter>,
}

impl Check for TeamCheck {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let TeamRule { matcher, allowed_keys, .. } = &self.rule;
        let needs_keys = !matcher.keys.is_empty() || !allowed_keys.is_empty();
        let is_spared = (needs_keys && spec.keys == Keys::None && spec.role != Role::Unknown)
            || (matcher.commands.is_empty() && steers_connection(spec));
        Trigger::Request.only_if(matcher.may_select(spec) && !is_spared)
    }

    fn request(&self, cx: &mut RuleContext) {
        let TeamRule { matcher, allowed_keys, .. } = &self.rule;
        if !matcher.selects(cx) {
            return;
        }
        let any_matches = |globs: &[Glob], key| globs.iter().any(|glob| glob.matches(key));
        let key = cx.command.keys().find(|key| {
            (matcher.keys.is_empty() || any_matches(&matcher.keys, key))
                && !any_matches(allowed_keys, key)
        });
        let name = cx.command.name();
        match &self.limiter {
            _ if key.is_none() && !allowed_keys.is_empty() => {}
            // What an exception lets through uses up nobody's allowance.
            Some(limiter) if cx.is_excepted(None) || limiter.admits(cx.client, cx.now) => {}
            Some(Limiter { rate, .. }) => {
                cx.flag(key, format_args!("{name} exceeds the rate of {rate}"));
            }
            None if allowed_keys.is_empty() => {
                cx.flag(key, format_args!("{name} is not allowed here"));
            }
            None => cx.flag(key, "the key's name matches none of the allowed patterns"),
        }
    }
}

/// A rule reaches these only by naming them. Refusing a pipeline's MULTI or SELECT would change what
/// the commands behind it do, and refusing EXEC would leave the transaction open.
fn steers_connection(spec: &Spec) -> bool {
    use Role::*;
    spec.name == "QUIT"
        || matches!(spec.role, Auth | Hello | Reset | Select | SetName | SetInfo | ReplyMode)
        || matches!(spec.role, Multi | Exec | Discard | Watch | Unwatch | Unsubscribe(_) | Asking)
}

/// Remembers at least the 65,536 latest senders, in at most about 30 MB. One that is forgotten
/// starts with a full allowance.
struct Limiter {
    rate: Rate,
    quota: Quota,
    allowances: RecentMap<Allowance>,
}

struct Allowance {
    /// Its clock moves only when told to.
    cells: RateLimiter<NotKeyed, InMemoryState, FakeRelativeClock, NoOpMiddleware<Nanos>>,
    as_of: Instant,
}

impl Limiter {
    fn new(rate: Rate) -> Self {
        let interval = (rate.period / rate.count.get()).max(Duration::from_nanos(1));
        let quota = Quota::with_period(interval).expect("the interval is not zero");
        let allowances = RecentMap::new(65_536, rate.period);
        Self { rate, quota: quota.allow_burst(rate.count), allowances }
    }

    fn admits(&self, client: &Client, now: Instant) -> bool {
        let sender = match self.rate.per {
            RateScope::Address => fingerprint_of(client.address.map(|at| at.ip().to_canonical())),
            RateScope::User => fingerprint_of(&client.user),
            RateScope::All => 0,
        };
        self.allowances.update(sender, now, |entry| {
            let allowance = entry.get_or_insert_with(|| Allowance {
                cells: RateLimiter::direct_with_clock(self.quota, FakeRelativeClock::default()),
                as_of: now,
            });
            allowance.cells.clock().advance(now.saturating_duration_since(allowance.as_of));
            allowance.as_of = allowance.as_of.max(now);
            allowance.cells.check().is_ok()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::{CommandPattern, Exception, testing::Harness};

    fn blocking(rule: TeamRule) -> Harness {
        Harness::with(vec![rule.activate("ours", Action::Block)])
    }

    fn limited(per: RateScope) -> TeamRule {
        let rate = Rate { count: NonZeroU32::new(2).unwrap(), period: Duration::from_secs(1), per };
        TeamRule { rate: Some(rate), ..TeamRule::default() }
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
    fn a_rule_by_key_takes_the_first_argument_of_a_modules_command_for_its_key() {
        let (commands, keys) = (vec![CommandPattern::Writes], vec![Glob::new("billing:*")]);
        let matcher = Matcher { commands, keys, ..Matcher::default() };
        let mut harness = blocking(TeamRule { matcher, ..TeamRule::default() });
        assert!(harness.flags("JSON.SET billing:1 $ 1") && !harness.flags("BF.ADD seen billing:1"));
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
    fn a_rate_never_breaks_a_transaction_open_and_spares_exceptions() {
        let mut rule = limited(RateScope::All).activate("ours", Action::Block);
        let matcher = Matcher { keys: vec![Glob::new("health")], ..Matcher::default() };
        rule.exceptions.push(Exception { matcher, reason: String::new() });
        let mut harness = Harness::with(vec![rule]);
        assert!(!harness.flags("GET health") && !harness.flags("SELECT 1"));
        assert_eq!(admitted(&mut harness, 5), 2);
        assert!(!harness.flags("MULTI") && !harness.flags("EXEC"));
    }
}
