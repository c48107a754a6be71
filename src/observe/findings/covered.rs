//! Whether an exception covers a finding that was made before it.

use std::net::SocketAddr;

use super::{Finding, finding::MAX_EXAMPLES};
use crate::{
    command::{self, Access, Effect, Spec},
    guard::{Action, Client, CommandPattern, Exception, Glob, Matcher, PLACEHOLDERS},
};

impl Finding {
    /// A finding keeps less than the commands that caused it, so in doubt the answer is no.
    pub fn is_covered_by(&self, exception: &Exception) -> bool {
        let Matcher { commands, keys, dbs, scripts, .. } = &exception.matcher;
        let Some(spec) = command::find(&self.command) else { return false };
        let is_script = |sha| self.script.as_deref() == Some(&hex::encode(sha));
        !(exception.keep_rewrite && self.action == Action::Block)
            && (commands.is_empty() || commands.iter().any(|pattern| describes(pattern, spec)))
            && (dbs.is_empty() || self.db.is_some_and(|db| dbs.contains(&db)))
            && (scripts.is_empty() || scripts.iter().any(is_script))
            && self.all_clients_match(&exception.matcher)
            && (keys.is_empty() || keys.iter().any(|glob| self.all_keys_match(glob, spec)))
    }

    fn all_keys_match(&self, glob: &Glob, spec: &Spec) -> bool {
        let (Some(pattern), Some(shape)) = (self.key_pattern(spec), &self.shape) else {
            return false;
        };
        // Only a `*` matches both of these in place of an id.
        let matches_with = |id: &str| {
            glob.matches(
                PLACEHOLDERS.iter().fold(shape.clone(), |key, it| key.replace(it, id)).as_bytes(),
            )
        };
        *glob == Glob::new(pattern) || (matches_with("\u{1}") && matches_with("\u{2}\u{3}"))
    }

    fn all_clients_match(&self, matcher: &Matcher) -> bool {
        let sender = &self.sender;
        let names = all_or(&self.client_names, &sender.name, !matcher.clients.is_empty());
        let ips = all_or(&self.addresses, &sender.ip, !matcher.addresses.is_empty());
        let (Some(names), Some(ips)) = (names, ips) else { return false };
        let client = |name: &Option<_>, ip: &Option<_>| Client {
            name: name.clone(),
            user: sender.user.clone(),
            service: sender.service.clone(),
            endpoint: sender.endpoint.clone(),
            ..Client::new(0, ip.map(|ip| SocketAddr::new(ip, 0)))
        };
        names
            .iter()
            .all(|name| ips.iter().all(|ip| matcher.matches_client(&client(name, ip), false)))
    }
}

/// A service's examples, or else the sender's own value. `None` if they matter and may be only some.
fn all_or<T: Clone>(examples: &[T], own: &Option<T>, matters: bool) -> Option<Vec<Option<T>>> {
    match examples.len() {
        MAX_EXAMPLES.. if matters => None,
        1.. if matters => Some(examples.iter().cloned().map(Some).collect()),
        _ => Some(vec![own.clone()]),
    }
}

fn describes(pattern: &CommandPattern, spec: &Spec) -> bool {
    match pattern {
        CommandPattern::Known(known) => {
            known.id == spec.id || spec.name.split(' ').next() == Some(known.name)
        }
        CommandPattern::Other(_) => false,
        CommandPattern::Reads => spec.access == Access::Read,
        CommandPattern::Writes => spec.writes(),
        CommandPattern::Deletes => matches!(spec.effect, Effect::Deletes(_)),
    }
}
