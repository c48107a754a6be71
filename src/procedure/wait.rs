//! Asks how durable a client's earlier writes are, on the connection that carried them.
//!
//! Redis measures WAIT and WAITAOF against the writes of the connection that sends them. Other clients
//! may ask on that connection too, so this polls it and does not block it.

use std::time::{Duration, Instant};

use bytes::BytesMut;

use super::{Ask, Context, Input, Procedure, Route, Step};
use crate::{
    command::Command,
    resp::{Reply, encode_header, parse_integer},
};

const POLL_PERIOD: Duration = Duration::from_millis(10);

/// Only a WAIT that blocks makes the server ask its replicas, so one does this often, briefly.
const BLOCKING_PERIOD: Duration = Duration::from_millis(250);

pub struct WaitForEarlierWrites {
    name: &'static str,
    wanted: Vec<i64>,
    /// `None` waits for ever.
    deadline: Option<Instant>,
    may_block: bool,
    was_refused: bool,
    /// The most that the numbers in the client's reply may be. `None` if the connection is gone.
    pub durable: Option<Box<[i64]>>,
}

impl WaitForEarlierWrites {
    /// `None` for arguments that the server will reject.
    pub fn new(command: &Command, may_block: bool, now: Instant) -> Option<Self> {
        let mut wanted: Vec<_> =
            command.args().skip(1).map(parse_integer).collect::<Option<_>>()?;
        let timeout = Duration::from_millis(wanted.pop()?.try_into().ok()?);
        let (name, deadline) = (command.name(), now.checked_add(timeout).filter(|&at| at > now));
        (wanted.len() == if name == "WAIT" { 1 } else { 2 }).then_some(Self {
            name,
            wanted,
            deadline,
            may_block,
            was_refused: false,
            durable: None,
        })
    }

    /// The timeout for the client's own command, in milliseconds, if that has to differ.
    pub fn time_left(&self, now: Instant) -> Option<u64> {
        let left = |at: Instant| (at.saturating_duration_since(now).as_millis() as u64).max(1);
        match self.is_enough() {
            _ if self.was_refused => None,
            true => self.deadline.map(left),
            false => Some(1),
        }
    }

    /// The reply to the client's own command, with no number above those in `durable`.
    pub fn limit(reply: &Reply, durable: &[i64]) -> Vec<u8> {
        let mut limited = BytesMut::new();
        if let Some(length) = reply.array_length() {
            encode_header(&mut limited, b'*', length);
        }
        for (own, earlier) in counts(reply).iter().zip(durable) {
            encode_header(&mut limited, b':', *own.min(earlier) as usize);
        }
        limited.into()
    }

    fn is_enough(&self) -> bool {
        let durable = self.durable.iter().flatten();
        self.wanted.iter().zip(durable).all(|(wanted, durable)| durable >= wanted)
    }

    fn ask(&self, cx: &mut Context) -> Step {
        let blocks = cx.worker.wait_blocked_at.is_none_or(|at| cx.now >= at + BLOCKING_PERIOD);
        if blocks {
            cx.worker.wait_blocked_at = Some(cx.now);
        }
        let numbers = self.wanted.iter().chain(&[1]);
        let numbers: Vec<_> = numbers.map(|&n| if blocks { n } else { 0 }.to_string()).collect();
        let mut words = vec![self.name.as_bytes()];
        words.extend(numbers.iter().map(String::as_bytes));
        Step::Ask(Ask::new(&words).by(Route::EarlierWrites))
    }
}

impl Procedure for WaitForEarlierWrites {
    fn resume(&mut self, input: Input, cx: &mut Context) -> Step {
        let Input::Answers(answers) = input else { return self.ask(cx) };
        let reply = answers.first();
        self.was_refused = reply.is_none_or(|reply| reply.is_error());
        self.durable = reply.map(|reply| match reply.is_error() {
            // The server gives the client's own command the same error. If not, nothing is promised.
            true => vec![0; self.wanted.len()].into(),
            false => counts(&reply),
        });
        let has_time =
            self.may_block && !self.was_refused && self.deadline.is_none_or(|at| cx.now < at);
        if has_time && !self.is_enough() { Step::Sleep(cx.now + POLL_PERIOD) } else { Step::Done }
    }

    fn handle_client_eof(&mut self, _: Instant) {
        self.may_block = false;
    }
}

fn counts(reply: &Reply) -> Box<[i64]> {
    let elements = reply.elements().filter_map(|count| count.integer());
    reply.integer().into_iter().chain(elements).collect()
}
