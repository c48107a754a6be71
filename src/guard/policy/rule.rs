//! What a built-in rule is made of.

use crate::guard::{Action, Check, Setting, Settings};

/// A built-in rule: its reference text, its settings and its check.
#[derive(Debug)]
pub struct Rule {
    pub id: &'static str,
    pub default: Action,
    /// The actions that the rule allows besides `off`.
    pub actions: &'static [Action],
    /// What it catches, in one line.
    pub summary: &'static str,
    /// Why that hurts in production.
    pub harm: &'static str,
    /// What to do instead. Ends a refusal, so it is one line.
    pub fix: &'static str,
    /// Anything else that a user should know, in Markdown.
    pub details: &'static str,
    /// The configuration that the examples need.
    pub example_config: &'static str,
    /// Commands, one a line, that cause a finding. A line may start with `100 times:`,
    /// `10 clients:`, `100 connections:` (a new one for each command), `for 1s:` or
    /// `on the server:`. `{n}` counts the repetitions, `{5..9}` is a number in that range, and
    /// `{2mb}` a value of that size. The first line may start with `meanwhile:`, for a command that
    /// another app keeps sending. `wait 1s` is a pause.
    pub bad: &'static str,
    /// Commands that do the same job and cause none.
    pub good: &'static str,
    pub settings: &'static [Setting],
    pub build: fn(&Settings) -> Box<dyn Check>,
}
