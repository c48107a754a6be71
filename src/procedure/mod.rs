//! What the proxy asks of the server for itself: look-ups, TTLs, the KEYS walk, copies for undo and
//! the rules' checks.
//!
//! Each is a small state machine behind [`Procedure`]. It says what to ask and never where: a
//! session's runner chooses the connection, and always one with the client's own rights. To add one,
//! implement the trait, and either require it before a request or put it in a [`Scheduled`].

mod ask;
mod check;
mod context;
mod counters;
mod finding;
mod framing;
mod keys;
mod keys_queue;
mod look_ups;
mod observer;
mod pace;
mod requeue;
mod sampler;
mod scripts;
mod task;
pub(crate) mod ttl;
mod undo;
mod wait;

pub(crate) use ask::{Answers, Ask, Database, Route};
pub use context::{Context, Limits, Shared, WorkerState};
pub use counters::{Counters, Traffic};
pub(crate) use finding::{CommandKey, report_finding};
pub(crate) use framing::{Framing, FramingCheck};
pub(crate) use keys::{KeysOutcome, KeysWalk};
pub(crate) use look_ups::{DbSize, DescribeCommand, LoginCheck, ReadTtls, Relay};
pub use observer::{AuditLevel, Exchange, Observer};
pub use pace::Pace;
pub(crate) use requeue::Requeue;
pub(crate) use scripts::{ABSENT_SHA, Code, FindCode, FindMarked, LoadMarker, libraries};
pub use task::{Task, TaskResult};
pub(crate) use undo::{CopyFailure, CopyInsideExec, CopyKeys, Need, Reason, Writer};
pub use undo::{KeyCopy, RecordKind, UndoRules};
pub(crate) use wait::WaitForEarlierWrites;

use std::{any::Any, sync::Arc, time::Instant};

use crate::guard::Client;

/// Ends a transaction without running it, whatever the user's rights.
pub(crate) const FAILING_EXEC: [&[u8]; 2] = [b"EXEC", b"respguard"];

/// A finished procedure keeps its result in its own fields.
pub(crate) trait Procedure: Any {
    /// Takes what the last step waited for, and returns the next step.
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step;

    /// The client that waits for this procedure has closed its side of the connection.
    fn handle_client_eof(&mut self, _at: Instant) {}

    /// The memory that it holds beyond its own size.
    fn bytes(&self) -> usize {
        0
    }
}

pub(crate) enum Input {
    /// The procedure starts, or its sleep is over.
    Wake,
    Answers(Answers),
    Task(TaskResult),
}

pub(crate) enum Step {
    Ask(Ask),
    Sleep(Instant),
    /// Only a procedure that a request waits for may start a task.
    Run(Task),
    Done,
}

/// A procedure that no request waits for, and that runs whether its client stays or not.
pub struct Scheduled {
    /// Its commands are sent with this client's login, in this client's database.
    pub(crate) client: Arc<Client>,
    pub(crate) due: Instant,
    /// A key would be left without its TTL if it were dropped, so a stop waits for it.
    pub(crate) is_required: bool,
    /// False once the client's own connection has been found busy.
    pub(crate) prefers_own_connection: bool,
    pub(crate) procedure: Box<dyn Procedure>,
}

impl Scheduled {
    pub(crate) fn new(client: Arc<Client>, due: Instant, procedure: impl Procedure) -> Self {
        let procedure = Box::new(procedure);
        Self { client, due, is_required: true, prefers_own_connection: true, procedure }
    }

    /// Tells the procedure that nothing more can be asked, for as long as it tries again.
    pub fn abandon(mut self, cause: &'static str, cx: &mut Context) {
        while !matches!(self.fail(cause, cx), Step::Done) {}
    }

    pub(crate) fn fail(&mut self, cause: &'static str, cx: &mut Context) -> Step {
        self.procedure.resume(Input::Answers(Answers::failed(cause, cx.now)), cx)
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.procedure) + self.procedure.bytes()
    }
}
