//! Findings of built-in rules that only a procedure is in a position to make.

use std::fmt;

use super::Context;
use crate::guard::{Action, Client, Occurrence, Rule, shape};

/// The key that a finding is about, and the command that named it.
pub struct CommandKey<'a> {
    pub command: &'static str,
    pub key: &'a [u8],
    /// The key is the command's first, and so not the destination of a rename or a move.
    pub is_first: bool,
}

pub fn report_finding(
    (rule, action): (&Rule, Action),
    client: &Client,
    CommandKey { command, key, is_first }: CommandKey,
    detail: &dyn fmt::Display,
    cx: &mut Context,
) {
    let Some(rule) = cx.policy.enforces(rule) else { return };
    let example = &fmt::from_fn(|f| match is_first {
        true => write!(f, "{command} {} ...", shape(key)),
        false => write!(f, "{command} ... {}", shape(key)),
    });
    let (rule, key, enforced, script) = (&rule.info, Some(key), true, None);
    let occurrence =
        Occurrence { rule, action, enforced, command, key, client, script, detail, example };
    cx.observer.occurrence(&occurrence);
}
