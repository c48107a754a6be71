//! Holds a command that deletes or changes a protected key, until the undo store has a copy.
//!
//! The plain deletes and writes right behind it are held with it, so that one procedure copies all
//! their keys.

use std::time::Duration;

use bytes::BytesMut;

use super::{Context, decision::Decision, in_flight::Handling, pipeline::Pipeline};
use crate::{
    command::{Command, Effect, Role, Spec},
    guard::{RuleInput, Script, TimedReply},
    procedure::{CopyFailure, CopyInsideExec, CopyKeys, Need, Reason, Writer},
    resp::Reply,
};

const MAX_COMMANDS: usize = 512;

pub struct HeldWrites {
    pub commands: Vec<Held>,
    /// `None` once it has been started.
    copies: Option<CopyKeys>,
    bytes: usize,
}

pub struct Held {
    pub spec: &'static Spec,
    pub request: BytesMut,
    pub decision: Box<Decision>,
}

impl HeldWrites {
    /// Returns the decision if the command can be sent at once.
    #[inline]
    pub fn hold_if_protected(
        held: &mut Option<Box<Self>>,
        (command, decision): (&Command, Box<Decision>),
        pipeline: &Pipeline,
        cx: &Context,
    ) -> Option<Box<Decision>> {
        if cx.shared.undo.is_none() {
            return Some(decision);
        }
        let needs = needs(command, &decision, pipeline, cx);
        if needs.is_empty() && held.is_none() {
            return Some(decision);
        }
        let held = held.get_or_insert_with(|| {
            let copies = Some(CopyKeys::new(pipeline.client(), db_of(command, pipeline)));
            Box::new(Self { commands: Vec::new(), copies, bytes: 0 })
        });
        held.copies.as_mut()?.add(command.name(), needs, cx);
        held.commands.push(Held { spec: command.spec, request: command.bytes().into(), decision });
        held.bytes += command.bytes().len() * 2;
        None
    }

    /// A delete joins only other deletes, since a write would change what it has to copy. A change
    /// needs only the key as it was before them all.
    pub fn can_add(&self, command: &Command, cx: &Context) -> bool {
        let deletes = |spec: &Spec| matches!(spec.effect, Effect::Deletes(_));
        let is_plain = |spec: &Spec| {
            spec.role == Role::Short
                && matches!(spec.effect, Effect::Sets | Effect::Updates(_) | Effect::Expires)
        };
        let only_changes = is_plain(command.spec)
            && command.expire_condition().is_none()
            && !command.expires_at_once(cx.unix_millis(cx.now));
        self.commands.last().is_some_and(|Held { spec: last, .. }| {
            (deletes(last) && (deletes(command.spec) || only_changes))
                || (is_plain(last) && only_changes)
        }) && self.copies.is_some()
            && self.commands.len() < MAX_COMMANDS
    }

    /// The procedure that they wait for, unless it has been started. The pipeline must be settled.
    pub fn take_procedure(&mut self, pipeline: &Pipeline, cx: &mut Context) -> Option<CopyKeys> {
        let mut copies = self.copies.take()?;
        let is_in_its_db = copies.db.is_some() && copies.db == pipeline.db_of_next_command();
        copies.can_copy_inside_exec = pipeline.transaction.is_open() && is_in_its_db;
        copies.fail_destinations(&pipeline.transaction.destinations(), cx);
        Some(copies)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Whether the command must wait for the store. A script is taken not to until it is known.
#[inline(always)]
pub fn concerns(
    command: &Command,
    script: Option<&Script>,
    pipeline: &Pipeline,
    cx: &Context,
) -> bool {
    let mut has_need = false;
    if let Some(undo) = cx.shared.undo.as_ref().filter(|undo| undo.may_concern(command)) {
        let writer = Writer::new(pipeline.client(), db_of(command, pipeline), cx);
        undo.for_each_need((command, script), &writer, |_| has_need = true);
    }
    has_need
}

/// Whether undo must know the code that the command runs or loads.
#[inline(always)]
pub fn needs_code(command: &Command, cx: &Context) -> bool {
    cx.shared.undo.is_some() && matches!(command.spec.role, Role::Script(_))
}

/// A gap is saved without asking the server, and a client that is not let in must leave none.
#[inline]
pub fn needs_login(command: &Command, cx: &Context) -> bool {
    needs_code(command, cx) || (cx.shared.undo.is_some() && command.damage().is_some())
}

/// Refuses the command, or queues the commands that copy its keys ahead of it.
pub fn handle_failed_copy(
    (command, decision): (&Command, &mut Decision),
    failure: CopyFailure,
    pipeline: &mut Pipeline,
    cx: &mut Context,
) {
    let client = &pipeline.state.client;
    if let CopyFailure::Refused(error) = failure {
        // A rule that has counted the keys as deleted must learn that they are not.
        let failed = TimedReply { reply: Reply::new(b"-ERR\r\n"), latency: Duration::ZERO };
        let input =
            RuleInput { command: *command, client, now: cx.now, script: None, db_size: None };
        cx.policy.judge_reply(&input, &failed, cx.observer);
        decision.plan.refusal = Some(error);
        return;
    }
    let deleted =
        needs(command, decision, pipeline, cx).into_iter().filter_map(|need| match need {
            Need::Copy { key, reason: Reason::Delete | Reason::ScriptDelete, .. } => {
                Some(key.into())
            }
            _ => None,
        });
    let copies = pipeline.copies.get_or_insert_with(|| Box::new(CopyInsideExec::new(client, cx)));
    let ask = copies.add(command.name(), deleted);
    pipeline.send_ask(&ask, Handling::Copy, cx.now);
}

/// Each key once, with its strongest reason.
fn needs<'a>(
    command: &Command<'a>,
    decision: &'a Decision,
    pipeline: &Pipeline,
    cx: &Context,
) -> Vec<Need<'a>> {
    let (mut needs, script) = (Vec::new(), decision.script.as_deref());
    // The server is sent another SHA for a script that it lacks.
    let runs = !(decision.plan.stops_command()
        || (script.is_some() && decision.plan.replacement.is_some()));
    if let Some(undo) = cx.shared.undo.as_ref().filter(|undo| runs && undo.may_concern(command)) {
        let writer = Writer::new(pipeline.client(), db_of(command, pipeline), cx);
        undo.for_each_need((command, script), &writer, |need| needs.push(need));
    }
    needs.sort();
    needs.dedup_by(|later, first| {
        matches!((later, first), (Need::Copy { key, .. }, Need::Copy { key: known, .. }) if key == known)
    });
    needs
}

#[inline]
fn db_of(command: &Command, pipeline: &Pipeline) -> Option<u32> {
    command.destination_db().or_else(|| pipeline.db_of_next_command())
}
