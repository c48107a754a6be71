//! Holds a command that deletes a protected key, until the undo store has a copy.
//!
//! The plain deletes right behind it are held with it, so that one procedure copies all their keys.

use std::time::Duration;

use bytes::BytesMut;

use super::{Context, decision::Decision, in_flight::Handling, pipeline::Pipeline};
use crate::{
    command::{Command, Effect, Spec},
    guard::{Client, Mode, RuleInput, TimedReply},
    procedure::{CopyFailure, CopyInsideExec, CopyKeys},
    resp::Reply,
};

const MAX_COMMANDS: usize = 512;

pub struct HeldDeletes {
    pub commands: Vec<Held>,
    /// `None` once it has been started.
    pub copies: Option<CopyKeys>,
    bytes: usize,
}

pub struct Held {
    pub spec: &'static Spec,
    pub request: BytesMut,
    pub decision: Decision,
}

impl HeldDeletes {
    /// Returns the decision if the command can be sent at once.
    #[inline]
    pub fn hold_if_protected(
        held: &mut Option<Box<Self>>,
        (command, decision): (&Command, Decision),
        pipeline: &Pipeline,
        cx: &Context,
    ) -> Option<Decision> {
        let may_delete = cx.shared.undo.is_some() && !decision.plan.stops_command();
        let keys = if may_delete { protected_keys(command, cx) } else { Vec::new() };
        if keys.is_empty() && held.is_none() {
            return Some(decision);
        }
        let held = held.get_or_insert_with(|| {
            let db = command.destination_db().or(pipeline.db_of_next_command());
            let copies = Some(CopyKeys::new(pipeline.client(), db));
            Box::new(Self { commands: Vec::new(), copies, bytes: 0 })
        });
        held.copies.as_mut()?.add(command.name(), &keys);
        held.commands.push(Held { spec: command.spec, request: command.bytes().into(), decision });
        held.bytes += command.bytes().len() * 2;
        None
    }

    /// Only deletes join other deletes, since a write would change what a later one has to copy.
    pub fn can_add(&self, command: &Command) -> bool {
        let deletes = |spec: &Spec| matches!(spec.effect, Effect::Deletes(_));
        deletes(command.spec)
            && self.commands.last().is_some_and(|last| deletes(last.spec))
            && self.copies.is_some()
            && self.commands.len() < MAX_COMMANDS
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

#[inline(always)]
pub fn may_concern(command: &Command, cx: &Context) -> bool {
    cx.shared.undo.is_some()
        && command.spec.may_destroy_keys()
        && !protected_keys(command, cx).is_empty()
}

/// Queues the commands that copy the command's keys ahead of it, if it is in a transaction and its
/// keys are in that transaction's database. Returns whether it did.
pub fn copy_inside_exec(command: &Command, pipeline: &mut Pipeline, cx: &Context) -> bool {
    let is_possible = pipeline.transaction.is_open() && command.destination_db().is_none();
    let Some(db) = pipeline.db_of_next_command().filter(|_| is_possible) else { return false };
    let client = &pipeline.state.client;
    let copies = pipeline.copies.get_or_insert_with(|| Box::new(CopyInsideExec::new(client, cx)));
    let ask = copies.add(command.name(), db, &protected_keys(command, cx));
    pipeline.send_ask(&ask, Handling::Copy, cx.now);
    true
}

/// Returns the error for the client. In observe mode the command runs without its copy.
pub fn handle_failed_copy(
    command: &Command,
    failure: CopyFailure,
    client: &Client,
    cx: &mut Context,
) -> Option<String> {
    let mut report = |cause: &str| {
        cx.worker.counters.copies_failed += 1;
        cx.observer.copy_failed(client, cause);
        format!("ERR respguard[undo]: nothing was deleted, since a key cannot be copied: {cause}")
    };
    let error = match failure {
        CopyFailure::Server(error) => error,
        CopyFailure::Copy(cause) => report(&cause),
        CopyFailure::Unasked => report("the server could not be asked for it"),
    };
    (cx.policy.mode_for(client) == Mode::Enforce).then(|| {
        // A rule that has counted the keys as deleted must learn that they are not.
        let failed = TimedReply { reply: Reply::new(b"-ERR\r\n"), latency: Duration::ZERO };
        let input =
            RuleInput { command: *command, client, now: cx.now, script: None, db_size: None };
        cx.policy.judge_reply(&input, &failed, cx.observer);
        error
    })
}

fn protected_keys<'a>(command: &Command<'a>, cx: &Context) -> Vec<&'a [u8]> {
    let mut keys = Vec::new();
    if let Some(rules) = &cx.shared.undo {
        command.for_each_destroyed_key(cx.unix_millis(cx.now), |key| {
            keys.extend(rules.keys.iter().any(|glob| glob.matches(key)).then_some(key))
        });
    }
    keys
}
