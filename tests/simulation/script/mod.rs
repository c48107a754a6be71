//! What a client does. Each has keys of its own, which end in its number, and values that no other
//! command has, so every reply has one right value whatever the other clients do.

macro_rules! say {
    ($author:ident, $($line:tt)*) => {{
        let line = format!($($line)*);
        $author.steps.push_back(Step::Say(line));
    }};
}

mod phrases;

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;

use crate::{
    model::{Access, Server, User, scripts},
    scenario::{Profile, Scenario, pick},
};

/// The start of a key that another app has written without a TTL, and that its owner writes once.
pub const OLD_KEY: &str = "cache:old:";

#[derive(Debug, Clone)]
pub enum Step {
    /// Adds a command to the pipeline. Its words are separated by spaces.
    Say(String),
    /// Sends the pipeline, and waits for every reply.
    Await,
    /// Sends the pipeline, and waits for this long.
    Sleep(Duration),
    /// Like `Await` and `Sleep`, after which a key's short TTL has certainly run out.
    Outlive(Duration),
    StopReading(Duration),
    /// Another app sends this command, now that every reply has come.
    Outside(String),
    /// Another app sends this command at some time, before or after the BLPOP that follows.
    Produce(String),
    /// Another app sends this command long after the client has left.
    ProduceLate(String),
    HangUp {
        still_reads: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    Deletes,
    Expiry,
    Lists,
    LargeValues,
    Transactions,
    Watch,
    Blocking,
    PubSub,
    Scripts,
    Keys,
    Wait,
    Refusals,
    Logins,
    Labels,
    Ids,
    Module,
    ReplyModes,
    /// Commands that change the connection's state, in any order.
    Disorder,
}

impl Topic {
    pub const ALL: [Self; 18] = {
        use Topic::*;
        [
            Deletes,
            Expiry,
            Lists,
            LargeValues,
            Transactions,
            Watch,
            Blocking,
            PubSub,
            Scripts,
            Keys,
            Wait,
            Refusals,
            Logins,
            Labels,
            Ids,
            Module,
            ReplyModes,
            Disorder,
        ]
    };
}

pub struct Author<'a> {
    scenario: &'a Scenario,
    rng: &'a mut Rng,
    owner: usize,
    profile: Profile,
    server: &'a Server,
    steps: VecDeque<Step>,
}

impl<'a> Author<'a> {
    pub fn new(scenario: &'a Scenario, owner: usize, server: &'a Server, rng: &'a mut Rng) -> Self {
        let profile =
            if rng.u8(..8) > 0 { scenario.usual } else { Profile::new(scenario.setup, rng) };
        Self { scenario, rng, owner, profile, server, steps: VecDeque::new() }
    }

    /// A whole conversation, with about this many pipelines.
    pub fn write(mut self, pipelines: usize) -> VecDeque<Step> {
        let old_key = format!("{OLD_KEY}{}", self.owner);
        let has_old_key = self.scenario.has_ttl_policy && self.rng.bool();
        self.steps.extend(has_old_key.then(|| Step::Outside(format!("RPUSH {old_key} first"))));
        // Now and then a client does not log in, and must not gain an earlier one's login.
        if self.rng.u8(..10) > 0 {
            self.log_in();
        }
        if has_old_key {
            say!(self, "PING");
            say!(self, "RPUSH {old_key} {}", self.value());
        }
        self.end_pipeline();
        for _ in 0..pipelines {
            if self.rng.u8(..100) < self.scenario.variety && !self.scenario.topics.is_empty() {
                let topic = pick(self.rng, &self.scenario.topics);
                self.phrase(topic);
            } else {
                let writes = self.rng.u8(..100) < self.scenario.writes;
                (0..pick(self.rng, &[1, 1, 1, 2, 4])).for_each(|_| self.plain(writes));
            }
            self.end_pipeline();
        }
        self.leave();
        self.steps
    }

    fn end_pipeline(&mut self) {
        let longest = self.scenario.pace.as_micros() as u64;
        let pause = Step::Sleep(Duration::from_micros(self.rng.u64(..=longest.max(100))));
        match self.rng.u8(..200) {
            0..15 => {}
            15..30 => self.steps.push_back(pause),
            30 if self.scenario.timeout.is_some() => {
                self.steps.extend([Step::Await, Step::Sleep(Duration::from_secs(3))])
            }
            _ if longest == 0 => self.steps.push_back(Step::Await),
            _ => self.steps.extend([Step::Await, pause]),
        }
    }

    fn leave(&mut self) {
        let (owner, still_reads) = (self.owner, self.rng.bool());
        match self.rng.u8(..8) {
            0 => {
                say!(self, "QUIT");
                self.steps.push_back(Step::Await);
            }
            1 | 2 => (0..self.rng.u8(1..4)).for_each(|_| self.any_plain()),
            3 if self.scenario.topics.contains(&Topic::Blocking) => {
                self.steps.push_back(Step::Await);
                say!(self, "BLPOP jobs:{owner}.last 0");
                self.steps.push_back(Step::Sleep(Duration::from_millis(self.rng.u64(..50))));
                self.steps.push_back(Step::ProduceLate(format!("RPUSH jobs:{owner}.last late")));
            }
            3 | 4 if self.scenario.topics.contains(&Topic::Scripts) => {
                self.steps.push_back(Step::Await);
                say!(self, "EVAL {} 0 encode_keep_buffer x\r\n-y{owner}", scripts::RAISE);
                self.steps.push_back(Step::Await);
            }
            5 if self.scenario.topics.contains(&Topic::Transactions) => {
                say!(self, "MULTI");
                self.plain(true);
                self.steps.push_back(Step::Await);
            }
            // WAIT keeps a client off the lanes, so only one at its end can follow many writes there.
            6 => {
                self.plain(true);
                self.steps.extend([
                    Step::Await,
                    Step::Sleep(Duration::from_millis(self.rng.u64(..1500))),
                ]);
                say!(self, "WAIT 1 50");
                self.steps.push_back(Step::Await);
            }
            _ => self.steps.push_back(Step::Await),
        }
        self.steps.push_back(Step::HangUp { still_reads });
    }

    fn log_in(&mut self) {
        let Profile { user, db, is_resp3 } = self.profile;
        let password = if user == User::App {
            self.server.app_password.as_str()
        } else {
            user.first_password()
        };
        let needs_login = !matches!(
            (self.server.setup.access, user),
            (Access::Open, User::Default) | (Access::Certificate, User::App)
        );
        match (is_resp3, needs_login, user) {
            (true, true, _) => say!(self, "HELLO 3 AUTH {} {password}", user.name()),
            (true, false, _) => say!(self, "HELLO 3"),
            (false, true, User::Default) if self.server.setup.access == Access::Password => {
                say!(self, "AUTH {password}")
            }
            (false, true, _) => say!(self, "AUTH {} {password}", user.name()),
            (false, false, _) => {}
        }
        if db > 0 {
            say!(self, "SELECT {db}");
        }
    }

    fn key(&mut self) -> String {
        format!("{}:{}", pick(self.rng, &["cache:a", "cache:b", "plain:a", "plain:b"]), self.owner)
    }

    /// A number that names its owner, and that no other command has.
    fn value(&self) -> usize {
        (self.owner + 1) * 1_000_000 + self.steps.len()
    }

    fn any_plain(&mut self) {
        let writes = self.rng.bool();
        self.plain(writes);
    }

    fn plain(&mut self, writes: bool) {
        let (key, value) = (self.key(), self.value());
        match (writes, self.rng.u8(..8)) {
            (true, 0..4) => say!(self, "SET {key} {value}"),
            (true, 4..7) => say!(self, "INCRBY {key} {value}"),
            (true, _) => say!(self, "DEL {key}"),
            (false, 0) => say!(self, "EXISTS {key}"),
            (false, _) => say!(self, "GET {key}"),
        }
    }

    fn maybe_await(&mut self) {
        self.steps.extend(self.rng.bool().then_some(Step::Await));
    }
}
