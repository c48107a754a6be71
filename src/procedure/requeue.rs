//! Asks inside a client's transaction, by discarding it and queuing its commands again.
//!
//! This is the last resort, for when no second connection can be had with the client's login.

use super::{Answers, Ask, Context, Input, Procedure, Route, Step};

pub struct Requeue {
    stage: Stage,
    ask: Ask,
    /// The commands that the client has queued so far.
    queued: Ask,
    /// The replies to `ask`, or else the failure that led here.
    pub answers: Answers,
    /// The client believes that its commands are being queued, and they would run at once.
    pub has_lost_transaction: bool,
}

#[derive(Clone, Copy)]
enum Stage {
    Discarding,
    Asking,
    Beginning,
    Queuing,
}

impl Requeue {
    pub fn new(ask: Ask, queued: Ask, failure: Answers) -> Self {
        Self {
            stage: Stage::Discarding,
            ask,
            queued,
            answers: failure,
            has_lost_transaction: false,
        }
    }
}

impl Procedure for Requeue {
    fn resume(&mut self, input: Input, _: &mut Context) -> Step {
        let Input::Answers(answers) = input else {
            return Step::Ask(Ask::new(&[b"DISCARD"]).by(Route::Own));
        };
        let has_failed = answers.iter().any(|reply| reply.is_error());
        let (stage, ask) = match self.stage {
            Stage::Discarding if has_failed => return Step::Done,
            Stage::Discarding => (Stage::Asking, std::mem::take(&mut self.ask)),
            Stage::Asking => {
                self.answers = answers;
                (Stage::Beginning, Ask::new(&[b"MULTI"]))
            }
            Stage::Beginning if !(has_failed || self.queued.is_empty()) => {
                (Stage::Queuing, std::mem::take(&mut self.queued))
            }
            Stage::Beginning | Stage::Queuing => {
                self.has_lost_transaction = has_failed;
                return Step::Done;
            }
        };
        self.stage = stage;
        Step::Ask(ask.by(Route::Own))
    }
}
