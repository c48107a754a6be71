//! Procedures of one step, whose answer a command's plan depends on.

use super::{
    Answers, Ask, Context, Database, Input, Procedure, Route, Step, TaskResult, ttl::Deadline,
};
use crate::{
    command::{Command, Described, LearnedCommands},
    guard::{Client, fingerprint_of},
};

/// Whether the server lets the client run commands.
#[derive(Default)]
pub struct LoginCheck {
    has_sent_ping: bool,
    /// `None` if no reply has shown it.
    pub is_let_in: Option<bool>,
}

impl Procedure for LoginCheck {
    fn resume(&mut self, input: Input, _: &mut Context) -> Step {
        let Input::Answers(answers) = input else {
            return Step::Ask(Ask::new(&[b"HELLO"]).by(Route::Own));
        };
        let Some(reply) = answers.first() else { return Step::Done };
        // An ERR, such as for a disabled command, can come before the server checks the login.
        if reply.error_code() != Some(b"ERR") {
            self.is_let_in = Some(reply.error_code() != Some(b"NOAUTH"));
        } else if !std::mem::replace(&mut self.has_sent_ping, true) {
            return Step::Ask(Ask::new(&[b"PING"]).by(Route::Own));
        }
        Step::Done
    }
}

#[derive(Default)]
pub struct DbSize {
    pub keys: Option<u64>,
}

impl Procedure for DbSize {
    fn resume(&mut self, input: Input, _: &mut Context) -> Step {
        let Input::Answers(answers) = input else { return Step::Ask(Ask::new(&[b"DBSIZE"])) };
        self.keys = answers.first().and_then(|reply| reply.integer()?.try_into().ok());
        Step::Done
    }
}

/// Learns the name, keys and access of a command that the table lacks.
pub struct DescribeCommand(Box<[u8]>);

impl DescribeCommand {
    /// `None` if there is nothing to learn, or the server has lately been asked in vain.
    #[inline]
    pub fn if_needed(command: &Command, client: &Client, cx: &Context) -> Option<Self> {
        let name = LearnedCommands::name_to_ask(command)?;
        let is_needed = cx.shared.commands.get(*command).is_none()
            && cx.shared.absent_commands.get(fingerprint_of(name), cx.now).is_none()
            && !cx.was_denied("COMMAND INFO", client);
        is_needed.then(|| Self(name.into()))
    }
}

impl Procedure for DescribeCommand {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        let name = &*self.0;
        let Input::Answers(answers) = input else {
            return Step::Ask(Ask::new(&[b"COMMAND", b"INFO", name]).in_db(Database::Any));
        };
        if let Some(info) = answers.first()
            && cx.shared.commands.learn(name, &info) == Described::Absent
        {
            cx.shared.absent_commands.insert(fingerprint_of(name), (), cx.now);
        }
        Step::Done
    }
}

pub struct ReadTtls {
    ask: Ask,
    /// For each key that has a TTL, its milliseconds and when they run out. Empty after a failure.
    pub ttls: Vec<Option<(i64, Deadline)>>,
}

impl ReadTtls {
    pub fn new<'a>(keys: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let ask = keys.into_iter().fold(Ask::default(), |ask, key| ask.and(&[b"PTTL", key]));
        // A TTL policy must never make a transaction fail.
        Self { ask: ask.by(Route::Harmless), ttls: Vec::new() }
    }
}

impl Procedure for ReadTtls {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        let Input::Answers(answers) = input else {
            return Step::Ask(std::mem::take(&mut self.ask));
        };
        let between = (cx.unix_millis(answers.asked_at), cx.unix_millis(cx.now));
        let millis = answers.iter().map(|reply| reply.integer().filter(|&millis| millis >= 0));
        self.ttls =
            millis.map(|millis| Some((millis?, Deadline::after(millis?, between)))).collect();
        Step::Done
    }
}

/// Sends another procedure's commands on a second connection, and gives its client the replies.
pub struct Relay {
    pub client: u64,
    pub ask: Ask,
}

impl Procedure for Relay {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        let answers: Answers = match input {
            Input::Answers(answers) => answers,
            _ => return Step::Ask(std::mem::take(&mut self.ask)),
        };
        cx.worker.results.push((self.client, TaskResult::Answered(answers)));
        Step::Done
    }
}
