//! A team's own rules: the `[[rule]]` entries of the configuration.

use std::{fmt, sync::Arc, time::Instant};

use crate::{
    command::{Keys, Role, Spec, UNKNOWN},
    guard::{
        Allowance, Call, Check, Client, CommandPattern, Glob, Matcher, Rate, Reach, RecentMap,
        RuleContext, Trigger, fingerprint_of,
    },
};

/// Flags the commands that the matcher selects. `allowed_keys` and `limit` each narrow that.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct TeamRule {
    pub matcher: Matcher,
    /// What to do instead. Ends a refusal.
    pub message: String,
    /// Unless empty, only a key that matches none of these is flagged.
    pub allowed_keys: Vec<Glob>,
    /// If given, only what exceeds it is flagged.
    pub limit: Option<RateLimit>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RateLimit {
    pub rate: Rate,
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
    pub(super) fn into_check(self: Arc<Self>) -> Arc<dyn Check> {
        Arc::new(TeamCheck { limiter: self.limit.map(Limiter::new), rule: self })
    }

    /// Each field that narrows the rule, in words.
    pub fn conditions(&self) -> Vec<String> {
        let mut conditions = self.matcher.conditions();
        let allowed: Vec<_> = self.allowed_keys.iter().map(ToString::to_string).collect();
        if !allowed.is_empty() {
            conditions.push(format!("keys other than {}", allowed.join(" or ")));
        }
        conditions.extend(self.limit.map(|limit| format!("more than {limit}")));
        conditions
    }

    fn skips(&self, spec: &Spec) -> bool {
        self.matcher.commands.is_empty() && controls_connection(spec)
    }

    /// The name to show for a call. A word that no server has described may be a password.
    fn name_of<'a>(&'a self, call: &Call) -> &'a str {
        match self.matcher.commands.iter().find(|pattern| pattern.names(call)) {
            Some(CommandPattern::Other(name)) => name,
            _ if call.spec == UNKNOWN => "a command that the server has not described",
            _ => call.spec.name,
        }
    }
}

/// Displays as `10 in 1s for each address`.
impl fmt::Display for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scope = match self.per {
            RateScope::Address => "for each address",
            RateScope::User => "for each user",
            RateScope::All => "for all clients together",
        };
        let Rate { count, period } = self.rate;
        write!(f, "{count} in {} {scope}", humantime::format_duration(period))
    }
}

struct TeamCheck {
    rule: Arc<TeamRule>,
    limiter: Option<Limiter>,
}

impl Check for TeamCheck {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        let TeamRule { matcher, allowed_keys, .. } = &*self.rule;
        let needs_keys = !matcher.keys.is_empty() || !allowed_keys.is_empty();
        let may_have_keys =
            !matches!(spec.keys, Keys::None | Keys::Pattern) || spec.is_outside_table();
        let applies = matcher.may_select(spec) && (may_have_keys || !needs_keys);
        Trigger::Request.only_if(applies && !self.rule.skips(spec))
    }

    fn counts_commands(&self) -> bool {
        self.limiter.is_some()
    }

    fn request(&self, cx: &mut RuleContext) {
        let TeamRule { matcher, allowed_keys, .. } = &*self.rule;
        // An exception for one of a script's calls must not cover the others.
        let selected = matcher
            .select_all(cx, || cx.unix_millis())
            .reduce(|first, next| if cx.is_excepted(Some(&first)) { next } else { first });
        let Some(call) = selected.filter(|_| !self.rule.skips(cx.command.spec)) else { return };
        let mut key = None;
        let has_offending_key = cx.reaches(|reach| {
            let offends = (matcher.keys.is_empty() || reach.may_match(&matcher.keys))
                && !reach.must_match(allowed_keys);
            if let (true, Reach::Key(name)) = (offends, reach) {
                key = Some(name);
            }
            offends
        });
        let subject = call.subject(self.rule.name_of(&call));
        match &self.limiter {
            _ if !has_offending_key && !allowed_keys.is_empty() => {}
            // A command that Redis will refuse, or that an exception allows, uses up no allowance.
            Some(_) if cx.client.may_lack_login || cx.is_excepted(Some(&call)) => {}
            Some(limiter) if limiter.admits(cx.client, cx.now) => {}
            Some(Limiter { limit, .. }) => {
                cx.flag_call(&call, key, format_args!("{subject} exceeds the rate of {limit}"));
            }
            None if allowed_keys.is_empty() => {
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

/// A rule applies to these only if it names them. Refusing a pipeline's MULTI or SELECT would change what
/// the commands behind it do, and refusing EXEC would leave the transaction open.
fn controls_connection(spec: &Spec) -> bool {
    use Role::*;
    spec.name == "QUIT"
        || matches!(spec.role, Auth | Hello | Reset | Select | SetName | SetInfo | ReplyMode)
        || matches!(spec.role, Multi | Exec | Discard | Watch | Unwatch | Unsubscribe(_) | Asking)
}

/// Remembers at least the 65,536 latest senders, in at most about 8 MB. One that is forgotten
/// starts with a full allowance.
struct Limiter {
    limit: RateLimit,
    allowances: RecentMap<Allowance>,
}

impl Limiter {
    fn new(limit: RateLimit) -> Self {
        Self { limit, allowances: RecentMap::new(65_536, limit.rate.period) }
    }

    fn admits(&self, client: &Client, now: Instant) -> bool {
        let sender = match self.limit.per {
            RateScope::Address => fingerprint_of(client.address.map(|at| at.ip().to_canonical())),
            RateScope::User => fingerprint_of(&client.user),
            RateScope::All => 0,
        };
        self.allowances.update(sender, now, |allowance| {
            allowance.get_or_insert_default().take(self.limit.rate, 1, now)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::guard::{Action, Exception, testing::Harness};

    fn blocking(rule: TeamRule) -> Harness {
        Harness::with(vec![rule.activate("ours", Action::Block)])
    }

    fn limited(per: RateScope) -> TeamRule {
        let rate = Rate::new(2, Duration::from_secs(1));
        TeamRule { limit: Some(RateLimit { rate, per }), ..TeamRule::default() }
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
