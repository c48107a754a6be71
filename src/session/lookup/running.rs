//! Chooses where a look-up runs, sends its steps and collects their replies.

use std::rc::Rc;

use bytes::BytesMut;

use super::{After, Lookup, Preparation, Topic};
use crate::{
    command::Command,
    guard::{Client, Replies},
    resp::{Reply, RequestReader},
    session::{
        Context, NotYet, Session, Task, TaskResult, Until,
        in_flight::{Internal, Pending},
        state::{NextCommand, ReplyMode},
    },
};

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
    pub(in crate::session) fn look_up(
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

    pub(in crate::session) fn start_task(&mut self, task: Task, cx: &mut Context) -> NotYet {
        cx.worker.tasks.push(task);
        self.pause(Until::Task)
    }

    /// Whether an internal command that is sent now runs at once, is answered, and disturbs nothing.
    pub(in crate::session) fn can_send_internal(&self) -> bool {
        self.state.reply_mode() == ReplyMode::On && self.would_run_at_once()
    }

    pub(in crate::session) fn handle_lookup_reply(&mut self, reply: &Reply, cx: &mut Context) {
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
    pub(in crate::session) fn db_of_next_command(&self) -> Option<u32> {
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
