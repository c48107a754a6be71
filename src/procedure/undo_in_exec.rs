//! Copies keys from inside the transaction that deletes them.
//!
//! After WATCH a transaction cannot be discarded and queued again. If no second connection can be had
//! either, as after a change of password, DUMP and PTTL are queued ahead of the delete. EXEC is then
//! answered once the store has the copies. A key's size cannot be checked first.

use super::{Answers, Ask, Context, Input, KeyCopy, Procedure, Step, Task, TaskResult};
use crate::{guard::Client, resp::Reply};

pub struct CopyInsideExec {
    client: Client,
    /// Each with the command that deletes it, and its database.
    keys: Vec<(&'static str, u32, Box<[u8]>)>,
    answers: Answers,
}

impl CopyInsideExec {
    pub fn new(client: &Client, cx: &Context) -> Self {
        Self { client: client.clone(), keys: Vec::new(), answers: Answers::new(cx.now) }
    }

    /// Returns what is to be queued ahead of the command.
    pub fn add(&mut self, command: &'static str, db: u32, keys: &[&[u8]]) -> Ask {
        self.keys.extend(keys.iter().map(|&key| (command, db, key.into())));
        keys.iter().fold(Ask::default(), |ask, key| ask.and(&[b"DUMP", key]).and(&[b"PTTL", key]))
    }

    /// Takes the next of those commands' elements in EXEC's reply.
    pub fn handle_element(&mut self, element: &Reply) {
        self.answers.push(element);
    }
}

impl Procedure for CopyInsideExec {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        if let Input::Task(result) = input {
            if let TaskResult::Saved(Err(cause)) = result {
                cx.worker.counters.copies_failed += 1;
                cx.observer.copy_failed(&self.client, &cause);
            }
            return Step::Done;
        }
        let (now, mut replies) = (cx.unix_millis(cx.now), self.answers.iter());
        let copy = |(command, db, key)| {
            KeyCopy::from_replies((command, db, key), (replies.next(), replies.next()), now)
        };
        let copies: Vec<_> = self.keys.drain(..).filter_map(copy).collect();
        cx.worker.counters.keys_saved += copies.len() as u64;
        Step::Run(Task::Save(Box::new(self.client.clone()), copies))
    }

    fn bytes(&self) -> usize {
        self.answers.bytes()
    }
}
