//! The command with which a rule confirms a suspicion.

use std::sync::Arc;

use super::{Ask, Context, Input, Procedure, Scheduled, Step};
use crate::guard::DeferredCheck;

struct RuleCheck(Option<DeferredCheck>);

impl Scheduled {
    pub(crate) fn check(check: DeferredCheck) -> Self {
        let (client, due) = (Arc::new(check.pending.client.clone()), check.due);
        Self { is_required: false, ..Self::new(client, due, RuleCheck(Some(check))) }
    }
}

impl Procedure for RuleCheck {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        match (input, self.0.take()) {
            (Input::Answers(answers), Some(check)) => {
                check.conclude(answers.first().map(|reply| reply.decode()).as_ref(), cx.observer);
                Step::Done
            }
            (_, Some(check)) => {
                let words = self.0.insert(check).command.iter().map(Vec::as_slice);
                Step::Ask(Ask::new(&words.collect::<Vec<_>>()))
            }
            (_, None) => Step::Done,
        }
    }

    /// Its texts, its key and what its rule keeps for it come to about this.
    fn bytes(&self) -> usize {
        1024
    }
}
