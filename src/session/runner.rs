//! Runs a session's procedures, and decides where their commands go.
//!
//! | The client is | A procedure's commands run |
//! |---|---|
//! | Between commands | On its connection, in turn |
//! | In a transaction, subscribed, blocked or gone | In a background session with its login |
//! | In a transaction, and that fails | On its connection, between a DISCARD and a new MULTI |

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Context, TaskResult,
    in_flight::{Handling, Pending},
    pipeline::Pipeline,
    schedule::{Backlog, Schedule},
    state::NextCommand,
};
use crate::{
    guard::Client,
    procedure::{Answers, Ask, Database, Input, Procedure, Relay, Requeue, Route, Scheduled, Step},
    resp::Reply,
};

/// A procedure waits this long for its client's own connection, whose password may be out of date.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Runner {
    /// The procedure that the client's next request waits for.
    preparing: Option<Box<Preparing>>,
    /// Those that have finished for that request, which asks for each kind at most once.
    finished: Vec<Box<dyn Procedure>>,
    schedule: Option<Box<Schedule>>,
    /// The replies so far to the step at the head of the queue.
    answers: Option<Box<Answers>>,
    is_background: bool,
}

struct Preparing {
    procedure: Box<dyn Procedure>,
    /// While it is there, it gets the input, and in the end it gives `procedure` its answers.
    requeue: Option<Requeue>,
    wait: Wait,
}

enum Wait {
    Time(Instant),
    /// For this many more replies on the client's own connection.
    Replies(usize),
    /// Since this time, for a background session to send this.
    Relay(Instant, Ask),
    Task,
}

impl Runner {
    pub fn background() -> Self {
        Self { is_background: true, ..Self::default() }
    }

    pub fn is_background(&self) -> bool {
        self.is_background
    }

    #[inline]
    pub fn is_preparing(&self) -> bool {
        self.preparing.is_some()
    }

    #[inline]
    pub fn has_results(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Has the next request wait for this procedure. Call it only when the session is settled.
    pub fn prepare(&mut self, procedure: impl Procedure, now: Instant) {
        debug_assert!(!self.is_preparing());
        let (procedure, wait) = (Box::new(procedure), Wait::Time(now));
        self.preparing = Some(Box::new(Preparing { procedure, requeue: None, wait }));
    }

    /// The finished procedure of this kind.
    pub fn result<P: Procedure>(&self) -> Option<&P> {
        self.finished.iter().find_map(|procedure| (&**procedure as &dyn Any).downcast_ref())
    }

    pub fn take<P: Procedure>(&mut self) -> Option<Box<P>> {
        let is_it = |procedure: &dyn Procedure| (procedure as &dyn Any).is::<P>();
        let position = self.finished.iter().position(|procedure| is_it(&**procedure))?;
        (self.finished.remove(position) as Box<dyn Any>).downcast().ok()
    }

    #[inline]
    pub fn forget_results(&mut self) {
        self.finished = Vec::new();
    }

    /// The request that waited will not be sent. Replies that are still due to it are dropped.
    pub fn stop_preparing(&mut self) {
        self.preparing = None;
        self.forget_results();
    }

    pub fn adopt(&mut self, mut scheduled: Scheduled, cx: &mut Context) {
        if let Some(stops_by) = cx.worker.stops_by.filter(|_| scheduled.is_required) {
            scheduled.due = scheduled.due.min(stops_by);
        }
        self.schedule.get_or_insert_default().push_sleeping(scheduled, cx);
    }

    /// Runs a procedure's first step now.
    pub fn start(&mut self, mut scheduled: Scheduled, pipeline: &mut Pipeline, cx: &mut Context) {
        let step = scheduled.procedure.resume(Input::Wake, cx);
        self.follow(scheduled, step, pipeline, cx);
    }

    /// Wakes what is due. `eof_at` is when the client closed its side.
    #[inline]
    pub fn poll(&mut self, pipeline: &mut Pipeline, eof_at: Option<Instant>, cx: &mut Context) {
        if let Some(preparing) = &mut self.preparing {
            eof_at.inspect(|&at| preparing.procedure.handle_client_eof(at));
            if matches!(preparing.wait, Wait::Time(at) if at <= cx.now) {
                self.resume_preparing(Input::Wake, pipeline, cx);
            }
        }
        if self.schedule.is_some() {
            self.wake_scheduled(pipeline, cx);
        }
    }

    #[inline]
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let preparing = match self.preparing.as_deref() {
            Some(&Preparing { wait: Wait::Time(at), .. }) => Some(at),
            _ => None,
        };
        // One that is overdue waits for the connection, and is looked at again with each reply.
        let scheduled = self.schedule.as_ref().and_then(|schedule| schedule.next_due());
        let scheduled = scheduled.map(|due| if due > now { due } else { due + PATIENCE });
        preparing.into_iter().chain(scheduled).min()
    }

    /// Since when the next request has waited for replies on another session's connection.
    pub fn relayed_at(&self) -> Option<Instant> {
        if let Wait::Relay(at, _) = self.preparing.as_ref()?.wait { Some(at) } else { None }
    }

    #[inline]
    pub fn backlog(&self) -> Backlog {
        self.schedule.as_ref().map_or(Backlog::None, |schedule| schedule.backlog())
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        let preparing = self.preparing.as_ref().map_or(0, |it| it.procedure.bytes());
        preparing + self.answers.as_ref().map_or(0, |answers| answers.bytes())
    }

    /// Takes the reply to `command`, which a procedure sent.
    pub fn handle_reply(
        &mut self,
        command: &Pending,
        reply: &Reply,
        pipeline: &mut Pipeline,
        cx: &mut Context,
    ) {
        let asking = self.schedule.as_mut().and_then(|schedule| schedule.first_asking());
        let due = match (command.handling, self.preparing.as_deref_mut(), asking) {
            (Handling::Preparing, Some(Preparing { wait: Wait::Replies(due), .. }), _) => {
                cx.note_answer(command.spec, pipeline.client(), reply);
                due
            }
            (Handling::Scheduled, _, Some((scheduled, due))) => {
                if scheduled.is_required {
                    cx.note_answer(command.spec, &scheduled.client, reply);
                }
                due
            }
            _ => return,
        };
        *due -= 1;
        let mut answers = self.answers.take().map_or(Answers::new(command.sent_at), |it| *it);
        answers.push(reply);
        if *due > 0 {
            self.answers = Some(Box::new(answers));
        } else if command.handling == Handling::Preparing {
            self.resume_preparing(Input::Answers(answers), pipeline, cx);
        } else if let Some(mut scheduled) = self.schedule.as_mut().and_then(|it| it.pop_asking()) {
            let step = scheduled.procedure.resume(Input::Answers(answers), cx);
            self.follow(scheduled, step, pipeline, cx);
        }
    }

    pub fn handle_task_result(
        &mut self,
        result: TaskResult,
        pipeline: &mut Pipeline,
        cx: &mut Context,
    ) {
        let Some(preparing) = &mut self.preparing else { return };
        let input = match (std::mem::replace(&mut preparing.wait, Wait::Task), result) {
            (Wait::Relay(_, ask), TaskResult::Answered(answers)) => {
                preparing.take_relayed(ask, answers, pipeline)
            }
            (_, result) => Input::Task(result),
        };
        self.resume_preparing(input, pipeline, cx);
    }

    /// The commands that the next request's procedure has sent will not be answered.
    pub fn fail_preparing(
        &mut self,
        cause: &'static str,
        pipeline: &mut Pipeline,
        cx: &mut Context,
    ) {
        self.answers = None;
        self.resume_preparing(Input::Answers(Answers::failed(cause, cx.now)), pipeline, cx);
    }

    /// The commands that scheduled procedures have sent will not be answered.
    pub fn fail_asking(&mut self, cause: &'static str, cx: &mut Context) {
        self.answers = None;
        while let Some(mut scheduled) = self.schedule.as_mut().and_then(|it| it.pop_asking()) {
            if let Step::Sleep(due) = scheduled.fail(cause, cx) {
                cx.worker.scheduled.push(Scheduled { due, ..scheduled });
            }
        }
    }

    /// Gives up every sleeping procedure, for the router to place anew.
    pub fn hand_over_sleeping(&mut self, cx: &mut Context) {
        while let Some(scheduled) = self.schedule.as_mut().and_then(|it| it.pop_sleeping(cx)) {
            cx.worker.scheduled.push(scheduled);
        }
        self.schedule.take_if(|schedule| schedule.is_empty());
    }

    fn resume_preparing(&mut self, mut input: Input, pipeline: &mut Pipeline, cx: &mut Context) {
        let Some(mut preparing) = self.preparing.take() else { return };
        preparing.wait = loop {
            let step = match &mut preparing.requeue {
                Some(requeue) => requeue.resume(input, cx),
                None => preparing.procedure.resume(input, cx),
            };
            input = match step {
                Step::Sleep(until) => break Wait::Time(until),
                Step::Run(task) => {
                    cx.worker.tasks.push(task);
                    break Wait::Task;
                }
                Step::Ask(ask) => match route(ask, pipeline, cx) {
                    Ok(wait) => break wait,
                    Err(ask) => {
                        let failure = Answers::failed("the client's login is not known", cx.now);
                        preparing.take_relayed(ask, failure, pipeline)
                    }
                },
                Step::Done => match preparing.requeue.take() {
                    None => return self.finished.push(preparing.procedure),
                    Some(requeue) => {
                        pipeline.is_closed |= requeue.has_lost_transaction;
                        Input::Answers(requeue.answers)
                    }
                },
            };
        };
        self.preparing = Some(preparing);
    }

    fn wake_scheduled(&mut self, pipeline: &mut Pipeline, cx: &mut Context) {
        let mut has_woken = false;
        while let Some(due) = self.schedule.as_ref().and_then(|it| it.next_due())
            && due <= cx.now
        {
            let has_room = !self.is_preparing() && pipeline.has_room_for_procedure();
            if !has_room && cx.now < due + PATIENCE {
                break;
            }
            let Some(scheduled) = self.schedule.as_mut().and_then(|it| it.pop_sleeping(cx)) else {
                break;
            };
            if self.is_background || (has_room && is_same_login(&scheduled.client, pipeline)) {
                self.start(scheduled, pipeline, cx);
            } else {
                cx.worker.scheduled.push(Scheduled { prefers_own_connection: false, ..scheduled });
            }
            has_woken = true;
        }
        self.schedule.take_if(|it| it.is_empty());
        if let Some(schedule) = self.schedule.as_mut().filter(|_| has_woken && !self.is_background)
        {
            schedule.space_from(cx.now);
        }
    }

    fn follow(
        &mut self,
        mut scheduled: Scheduled,
        mut step: Step,
        pipeline: &mut Pipeline,
        cx: &mut Context,
    ) {
        if matches!(step, Step::Ask(_)) && !pipeline.has_room_for_procedure() {
            step = scheduled.fail("the client's connection is busy", cx);
        }
        match step {
            Step::Ask(ask) => {
                pipeline.send_ask(&ask, Handling::Scheduled, cx.now);
                self.schedule.get_or_insert_default().push_asking(scheduled, ask.len());
            }
            Step::Sleep(due) => self.adopt(Scheduled { due, ..scheduled }, cx),
            Step::Run(_) | Step::Done => {}
        }
    }
}

impl Preparing {
    /// If no second connection could answer, the client's transaction may make room.
    fn take_relayed(&mut self, ask: Ask, answers: Answers, pipeline: &Pipeline) -> Input {
        let state = &pipeline.state;
        let may_requeue = answers.failure.is_some()
            && matches!(ask.route, Route::Any | Route::Unwatched)
            && !state.is_watching
            && state.next_command == NextCommand::Plain
            && db_of(&ask, pipeline) == state.db.or(Some(0));
        match pipeline.transaction.requeueable().filter(|_| may_requeue) {
            Some(queued) => {
                self.requeue = Some(Requeue::new(ask, queued, answers));
                Input::Wake
            }
            None => Input::Answers(answers),
        }
    }
}

/// Sends a step that a request waits for. It is given back if no connection can have the client's state.
fn route(mut ask: Ask, pipeline: &mut Pipeline, cx: &mut Context) -> Result<Wait, Ask> {
    let (db, client) = (db_of(&ask, pipeline), pipeline.client());
    let takes_own = match ask.route {
        Route::Own | Route::EarlierWrites => true,
        Route::Unwatched if pipeline.state.is_watching => false,
        _ => pipeline.can_send_internal() && (ask.db == Database::Any || db == client.db),
    };
    if takes_own {
        pipeline.send_ask(&ask, Handling::Preparing, cx.now);
        return Ok(Wait::Replies(ask.len()));
    } else if client.user.is_none() || db.is_none() {
        return Err(ask);
    }
    ask.follows_asking = pipeline.state.next_command == NextCommand::Asking;
    let relay = Relay { client: client.id, ask: ask.clone() };
    let scheduled = Scheduled::new(Arc::new(Client { db, ..client.clone() }), cx.now, relay);
    cx.worker.scheduled.push(Scheduled { prefers_own_connection: false, ..scheduled });
    Ok(Wait::Relay(cx.now, ask))
}

fn db_of(ask: &Ask, pipeline: &Pipeline) -> Option<u32> {
    match ask.db {
        Database::Selected => pipeline.db_of_next_command(),
        Database::Any => pipeline.state.db.or(Some(0)),
        Database::Number(db) => Some(db),
    }
}

fn is_same_login(wanted: &Client, pipeline: &Pipeline) -> bool {
    let client = pipeline.client();
    (&client.user, client.db, client.was_reset) == (&wanted.user, wanted.db, wanted.was_reset)
        && client.credentials == wanted.credentials
}
