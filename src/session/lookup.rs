//! Internal commands whose replies the session needs before it can take a request.
//!
//! A look-up runs in turn on the client's own connection, which stays logged in when a password
//! changes. If the client has turned replies off, they are turned on around it. Inside a transaction,
//! or once replies are uncounted, it runs in a second session with the client's login. If that fails
//! too, a transaction is discarded, and queued again afterwards.

use std::{collections::VecDeque, ops::Range, rc::Rc, sync::Arc, time::Instant};

use bytes::BytesMut;

use super::{
    Context, NotYet, Session, Task, TaskResult, Until,
    in_flight::{Internal, Pending},
    notes::Notes,
    state::{NextCommand, ReplyMode},
};
use crate::{
    command::Command,
    guard::{Client, Replies, Script},
    resp::{Reply, RequestReader, encode_request},
};

/// What has been found out for the request at the start of the input.
#[derive(Default)]
pub struct Preparation {
    running: Option<Lookup>,
    done: Vec<Rc<Lookup>>,
    /// Set once an analysis has ended, with the script if it was of one.
    pub(super) analysed: Option<Option<Arc<Script>>>,
    pub(super) saved: Option<Result<(), String>>,
    pub(super) waiting_since: Option<Instant>,
    pub(super) notes: Option<Box<Notes>>,
}

/// A request asks about each topic at most once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Topic {
    Login,
    ReplyMode,
    Command,
    Code,
    DbSize,
    KeysRight,
    Ttls,
    Durability,
    Sizes,
    Dumps,
    Framing,
}

pub struct Lookup {
    topic: Topic,
    /// Each step is sent once the one before is answered.
    steps: VecDeque<(After, BytesMut)>,
    due: usize,
    db: Option<u32>,
    replies: Vec<u8>,
    /// Where each reply stands in `replies`.
    spans: Vec<Range<usize>>,
    follows_asking: bool,
    /// It runs between a DISCARD and a MULTI of its own.
    requeues: bool,
    pub asked_at: Instant,
    pub answered_at: Instant,
}

/// The reply that must end the step before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum After {
    Success,
    Error,
}

impl Topic {
    /// Whether the answer is the same in every database.
    fn is_about_server(self) -> bool {
        matches!(self, Self::Command | Self::Code | Self::KeysRight)
    }
}

impl Lookup {
    pub fn ask(mut self, words: &[&[u8]]) -> Self {
        self.steps.back_mut().into_iter().for_each(|(_, step)| encode_request(step, words));
        self
    }

    pub fn in_db(self, db: Option<u32>) -> Self {
        Self { db, ..self }
    }

    pub fn then(mut self, after: After) -> Self {
        self.steps.push_back((after, BytesMut::new()));
        self
    }

    /// The reply to a command, by its position. `None` if it could not be asked.
    pub fn reply(&self, position: usize) -> Option<Reply<'_>> {
        let span = self.spans.get(position + usize::from(self.requeues))?;
        Some(Reply::new(&self.replies[span.clone()]))
    }
}

impl Preparation {
    pub fn bytes(&self) -> usize {
        let lookups = self.done.iter().map(Rc::as_ref).chain(&self.running);
        lookups.map(|lookup| lookup.replies.len()).sum()
    }

    /// Returns whether a look-up on this topic was under way.
    pub(super) fn cancel(&mut self, topic: Topic) -> bool {
        self.running.take_if(|lookup| lookup.topic == topic).is_some()
    }

    pub(super) fn forget(&mut self, topic: Topic) {
        self.done.retain(|lookup| lookup.topic != topic);
    }
}

impl Session {
    /// A session without a client, which sends internal commands with that client's rights.
    pub fn on_behalf_of(client: &Client, db: Option<u32>) -> Option<Self> {
        client.user.as_ref().and(db)?;
        let (id, credentials) = (client.id, client.credentials.clone());
        let client = Client { user: client.user.clone(), credentials, db, ..Client::new(id, None) };
        let mut session = Self::new(client, None);
        session.state.is_logged_in = true;
        Some(session)
    }

    /// For a session that was made for a [`Task::LookUp`], once it has ended.
    pub fn take_result(&mut self) -> Option<TaskResult> {
        let Preparation { running, mut done, .. } = *self.preparation.take()?;
        let unfinished = running.map(|lookup| Lookup { spans: Vec::new(), ..lookup });
        done.pop().or(unfinished.map(Rc::new)).map(TaskResult::LookedUp)
    }

    pub fn handle_task_result(&mut self, result: TaskResult, cx: &mut Context) {
        if self.pause.take_if(|pause| *pause == Until::Task).is_some() {
            let preparation = self.preparation.get_or_insert_default();
            match result {
                TaskResult::LookedUp(lookup) => preparation.done.push(lookup),
                TaskResult::Analysed(script) => preparation.analysed = Some(script),
                TaskResult::Saved(outcome) => preparation.saved = Some(outcome),
            }
            self.take_buffered(cx);
        }
    }

    /// Returns the replies to the commands that `build` lists, or pauses until they have come.
    pub(super) fn look_up(
        &mut self,
        topic: Topic,
        cx: &mut Context,
        build: impl FnOnce(Lookup) -> Lookup,
    ) -> Result<Rc<Lookup>, NotYet> {
        self.wait_until_idle()?;
        let preparation = self.preparation.get_or_insert_default();
        let done = preparation.done.iter().rfind(|lookup| lookup.topic == topic).cloned();
        if let Some(done) = done.as_ref().filter(|done| !self.should_requeue_for(done)) {
            return Ok(done.clone());
        }
        let lookup = Lookup {
            topic,
            steps: [(After::Success, BytesMut::new())].into(),
            due: 0,
            db: self.db_of_next_command(),
            replies: Vec::new(),
            spans: Vec::new(),
            follows_asking: self.state.next_command == NextCommand::Asking,
            requeues: done.is_some(),
            asked_at: cx.now,
            answered_at: cx.now,
        };
        if lookup.requeues {
            let lookup = build(lookup.ask(&[b"DISCARD"]).then(After::Success));
            let mut lookup = lookup.ask(&[b"MULTI"]);
            let queued = self.transaction.requeueable().into_iter().flatten();
            lookup.steps.push_back((After::Success, queued.flatten().collect()));
            return Err(self.run_lookup(lookup, cx));
        }
        let lookup = build(lookup);
        match topic {
            Topic::ReplyMode | Topic::Durability => Err(self.run_lookup(lookup, cx)),
            // The check of the right to KEYS ends with DISCARD, which would clear a WATCH.
            Topic::KeysRight if self.state.is_watching => self.look_up_elsewhere(lookup, cx),
            _ if self.would_run_at_once() && lookup.db == self.client().db => {
                Err(self.run_lookup(lookup, cx))
            }
            _ => self.look_up_elsewhere(lookup, cx),
        }
    }

    pub(super) fn start_task(&mut self, task: Task, cx: &mut Context) -> NotYet {
        cx.worker.tasks.push(task);
        self.pause(Until::Task)
    }

    /// Whether an internal command that is sent now runs at once, is answered, and disturbs nothing.
    pub(super) fn can_send_internal(&self) -> bool {
        self.state.reply_mode() == ReplyMode::On && self.would_run_at_once()
    }

    pub(super) fn handle_lookup_reply(&mut self, reply: &Reply, cx: &mut Context) {
        let Some(Preparation { running, .. }) = self.preparation.as_deref_mut() else { return };
        if let Some(Lookup { replies, spans, due, .. }) = running {
            spans.push(replies.len()..replies.len() + reply.bytes().len());
            replies.extend_from_slice(reply.bytes());
            *due -= 1;
        }
        let Some(mut lookup) = running.take_if(|lookup| lookup.due == 0) else { return };
        lookup.answered_at = cx.now;
        let outcome = if reply.is_error() { After::Error } else { After::Success };
        if lookup.steps.front().is_some_and(|&(after, _)| after == outcome) {
            self.send_step(&mut lookup, cx);
        } else if lookup.requeues && lookup.steps.len() == 1 {
            // The client believes that its commands are being queued, and they would run at once.
            self.end("its transaction could not be restored");
        }
        let preparation = self.preparation.get_or_insert_default();
        match lookup.due {
            0 => preparation.done.push(Rc::new(lookup)),
            _ => preparation.running = Some(lookup),
        }
    }

    fn would_run_at_once(&self) -> bool {
        self.client().replies != Replies::Uncounted
            && self.state.next_command == NextCommand::Plain
            && !(self.client().in_transaction || self.state.is_subscriber())
    }

    /// A TTL policy must never make a transaction fail, so it does not take the risk.
    fn should_requeue_for(&self, failed: &Lookup) -> bool {
        failed.spans.is_empty()
            && !(failed.requeues || failed.topic == Topic::Ttls || self.state.is_watching)
            && self.state.next_command == NextCommand::Plain
            && (failed.db == self.state.db || failed.topic.is_about_server())
            && self.transaction.requeueable().is_some()
    }

    fn look_up_elsewhere(
        &mut self,
        lookup: Lookup,
        cx: &mut Context,
    ) -> Result<Rc<Lookup>, NotYet> {
        let Some(mut other) = Self::on_behalf_of(
            self.client(),
            lookup.db.or(lookup.topic.is_about_server().then_some(0)),
        ) else {
            return Ok(Rc::new(lookup));
        };
        other.addresses = self.addresses.clone();
        other.run_lookup(lookup, cx);
        Err(self.start_task(Task::LookUp(Box::new(other)), cx))
    }

    /// Assumes that a SELECT that waits in a transaction succeeds.
    pub(super) fn db_of_next_command(&self) -> Option<u32> {
        self.client().db.or_else(|| self.transaction.selected_db())
    }

    fn run_lookup(&mut self, mut lookup: Lookup, cx: &mut Context) -> NotYet {
        self.send_step(&mut lookup, cx);
        self.preparation.get_or_insert_default().running = Some(lookup);
        self.pause(Until::Idle)
    }

    fn send_step(&mut self, lookup: &mut Lookup, cx: &mut Context) {
        let step = lookup.steps.pop_front().map(|(_, step)| step).unwrap_or_default();
        self.with_replies_on(cx, |session, cx| {
            let (mut reader, mut rest) = (RequestReader::default(), &step[..]);
            while let Some(request) = reader.reread(rest) {
                if lookup.follows_asking {
                    session.send_ignored(&[b"ASKING"], cx);
                }
                session.send_parsed(
                    Pending::internal(Internal::Lookup, cx.now),
                    &Command::new(request),
                );
                (rest, lookup.due) = (&rest[request.bytes().len()..], lookup.due + 1);
            }
        });
        self.batch.needs_write_lane = lookup.topic == Topic::Durability;
        self.batch.is_exclusive |= lookup.topic == Topic::KeysRight;
    }
}
