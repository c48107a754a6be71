//! Copies keys from inside the transaction that deletes them.
//!
//! After WATCH a transaction cannot be discarded and queued again. If no second connection can be had
//! either, as after a change of password, DUMP and PTTL are queued ahead of the delete. EXEC is then
//! answered once the store has the copies. A key's size cannot be checked first.

use super::KeyCopy;
use crate::{
    guard::Client,
    procedure::{Answers, Ask, Context, Input, Procedure, Step, Task, TaskResult},
    resp::Reply,
};

pub struct CopyInsideExec {
    client: Client,
    /// They lack their values.
    keys: Vec<KeyCopy>,
    /// The command of the first copy, while the store has not answered.
    saving: Option<&'static str>,
    answers: Answers,
    elements: usize,
}

impl CopyInsideExec {
    pub fn new(client: &Client, cx: &Context) -> Self {
        Self {
            client: client.clone(),
            keys: Vec::new(),
            saving: None,
            answers: Answers::new(cx.now),
            elements: 0,
        }
    }

    /// Returns what is to be queued ahead of the command.
    pub fn add(&mut self, command: &'static str, keys: impl Iterator<Item = Box<[u8]>>) -> Ask {
        let mut ask = Ask::default();
        for key in keys {
            ask = ask.and(&[b"DUMP", &key]).and(&[b"PTTL", &key]);
            self.keys.push(KeyCopy { command, key, ..KeyCopy::default() });
        }
        ask
    }

    /// Takes the next of those commands' elements in EXEC's reply. Only now is their database known,
    /// since a queued SELECT may fail.
    pub fn handle_element(&mut self, element: &Reply, db: Option<u32>) {
        self.keys.get_mut(self.elements / 2).into_iter().for_each(|key| key.db = db);
        self.elements += 1;
        self.answers.push(element);
    }
}

impl Procedure for CopyInsideExec {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        let copies = match (input, self.saving.take()) {
            // The transaction has run, so all that is left is to say what the store lacks.
            (Input::Task(TaskResult::Saved(Err(cause))), Some(command)) => {
                cx.worker.counters.copies_failed += 1;
                cx.observer.copy_failed(&self.client, &cause);
                vec![KeyCopy::gap(command, None, &cause, 0)]
            }
            (Input::Task(_), _) => return Step::Done,
            _ => {
                let (now, mut replies) = (cx.unix_millis(cx.now), self.answers.iter());
                let copy = |key: KeyCopy| key.with_value(replies.next()?, replies.next()?, now);
                let copies: Vec<_> = self.keys.drain(..).filter_map(copy).collect();
                cx.worker.counters.keys_saved += copies.len() as u64;
                self.saving = copies.first().map(|copy| copy.command);
                copies
            }
        };
        Step::Run(Task::Save(Box::new(self.client.clone()), copies))
    }

    fn bytes(&self) -> usize {
        self.answers.bytes()
    }
}
