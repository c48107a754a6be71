//! One connection to the server: what is to be written, and how it is given a client's state.

use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use secrecy::ExposeSecret;

use super::{
    ClientId,
    lanes::LaneId,
    setup::{Baseline, Identity, Step, Steps},
};
use crate::{
    resp::{Garbled, Reply},
    session::{Profile, Request},
};

/// Under the shortest `timeout` that a server can have, which is a second.
pub const SAFE_IDLE: Duration = Duration::from_millis(700);

pub struct Connection {
    pub holder: Holder,
    pub state: State,
    /// What it has, or will have once its steps are done. A client's own commands change it.
    pub profile: Profile,
    pub baseline: Baseline,
    pub identity: Identity,
    /// A client has seen its id, or has left state on it that RESET may keep.
    pub is_single_use: bool,
    /// It comes from the pool and has not been used since, so its end is nothing to do with its client.
    pub is_unproven: bool,
    pub has_answered: bool,
    /// How often clients had been shown all ids when it was opened.
    pub client_lists: u32,
    pub opened_at: Instant,
    /// When it was last given something to send.
    pub used_at: Instant,
    output: BytesMut,
    /// Their replies come before any other.
    steps: Option<Box<Steps>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Client(ClientId),
    Lane(LaneId),
    Pool,
    /// It was given up while it was being dialled.
    Nobody,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Dialing,
    /// With whether the server is on this host.
    Open {
        is_local: bool,
    },
    HalfClosed,
}

/// A whole frame that came while a step was awaited.
pub enum Frame {
    Passed(Step),
    /// With the text of the error, if the reply was one.
    Failed(Step, String),
    /// The step has failed for now, since the server is busy or loading.
    Unavailable,
    /// The server will not serve the connection, and says this.
    Refusal(String),
    Push(Vec<u8>),
}

impl Connection {
    pub fn new(holder: Holder, client_lists: u32, now: Instant) -> Self {
        Self {
            holder,
            state: State::Dialing,
            profile: Profile::default(),
            baseline: Baseline::NotAsked,
            identity: Identity::NotAsked,
            is_single_use: false,
            is_unproven: false,
            has_answered: false,
            client_lists,
            opened_at: now,
            used_at: now,
            output: BytesMut::new(),
            steps: None,
        }
    }

    /// Whether a session's commands may be sent.
    #[inline]
    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Open { .. })
            && self.steps.as_ref().is_none_or(|steps| steps.allows_requests())
    }

    #[inline]
    pub fn has_steps(&self) -> bool {
        self.steps.is_some()
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        self.output.len()
    }

    /// For a client's own connection, where the request is usually all that there is to write.
    #[inline]
    pub fn send(&mut self, request: Request, now: Instant) {
        debug_assert!(self.is_ready());
        (self.used_at, self.is_unproven) = (now, false);
        match self.output.is_empty() {
            true => self.output = request.into_bytes(),
            false => self.output.extend_from_slice(request.bytes()),
        }
    }

    /// For a lane, where the requests of many clients are written together.
    #[inline]
    pub fn append(&mut self, request: &Request, now: Instant) {
        debug_assert!(self.is_ready());
        self.used_at = now;
        self.output.extend_from_slice(request.bytes());
    }

    #[inline]
    pub fn transmit(&mut self, write: impl FnOnce(&[u8]) -> Option<usize>) {
        // After a failed write the server's last replies may still be there to read.
        match write(&self.output) {
            Some(sent) if sent < self.output.len() => self.output.advance(sent),
            // Lanes are few, and each would allocate a large buffer again in the next turn.
            _ if matches!(self.holder, Holder::Lane(_)) => self.output.clear(),
            _ => self.output = BytesMut::new(),
        }
    }

    /// Call only while no session awaits a reply here.
    pub fn ask(&mut self, step: Step, words: &[&[u8]]) {
        let steps = self.steps.get_or_insert_default();
        steps.push(step, words);
        steps.send(&mut self.output);
    }

    /// Keeps the server's `timeout` from closing it. HELLO needs no right.
    pub fn keep_alive(&mut self, now: Instant) {
        self.used_at = now;
        if !self.has_steps() {
            self.ask(Step::Ignore, &[b"HELLO"]);
        }
    }

    pub fn identify(&mut self) {
        self.identity = Identity::Unknown;
        self.ask(Step::Role, &[b"HELLO"]);
        self.ask(Step::Address, &[b"CLIENT", b"INFO"]);
    }

    /// Undoes what its last client did, and has the server show that it is as it was when new.
    pub fn reset(&mut self) {
        let Profile { library, library_version, .. } = std::mem::take(&mut self.profile);
        // RESET keeps these two.
        if library.is_some() || library_version.is_some() {
            self.ask(Step::Replay, &[b"CLIENT", b"SETINFO", b"LIB-NAME", b""]);
            self.ask(Step::Replay, &[b"CLIENT", b"SETINFO", b"LIB-VER", b""]);
        }
        self.identity = Identity::NotAsked;
        self.ask(Step::Reset, &[b"RESET"]);
        self.ask(Step::Verify, &[b"CLIENT", b"INFO"]);
    }

    /// Prepares one from the pool for its next holder.
    pub fn leave_pool(&mut self, holder: Holder, now: Instant) {
        (self.holder, self.is_unproven) = (holder, true);
        // It would stay logged in if the server has gained a password while it was in the pool.
        if now > self.used_at + SAFE_IDLE {
            self.ask(Step::Confirm, &[b"RESET"]);
        } else if self.baseline != Baseline::NeedsLogin {
            self.ask(Step::Ignore, &[b"RESET"]);
        }
    }

    /// Gives a new connection this state, by no command that a client with that state may lack.
    pub fn replay(&mut self, profile: Profile) {
        let Profile { is_logged_in, login, was_reset, db, resp3, name, library, library_version } =
            &profile;
        let name = name.as_ref().map(|name| [b"SETNAME", name.as_bytes()]);
        if *was_reset {
            self.ask(Step::Confirm, &[b"RESET"]);
        }
        if *resp3 {
            let login =
                login.as_ref().map(|it| [&b"AUTH"[..], &it.user, it.password.expose_secret()]);
            let options = login.iter().flatten().chain(name.iter().flatten()).copied();
            self.ask(
                Step::LogIn,
                &[&b"HELLO"[..], b"3"].into_iter().chain(options).collect::<Vec<_>>(),
            );
        } else if let Some(login) = login {
            self.ask(Step::LogIn, &login.auth_command());
        } else if *is_logged_in {
            self.ask(Step::RequireOpen, &[b"PING"]);
        }
        if *db != 0 {
            self.ask(Step::Replay, &[b"SELECT", db.to_string().as_bytes()]);
        }
        if let Some([option, name]) = name.filter(|_| !resp3) {
            self.ask(Step::Ignore, &[b"CLIENT", option, name]);
        }
        for (field, value) in [("LIB-NAME", library), ("LIB-VER", library_version)] {
            if let Some(value) = value {
                self.ask(
                    Step::Ignore,
                    &[b"CLIENT", b"SETINFO", field.as_bytes(), value.as_bytes()],
                );
            }
        }
        self.profile = profile;
    }

    /// Moves the next frame from `bytes` once all of it has come.
    pub fn take_frame(&mut self, bytes: &mut &[u8]) -> Result<Option<Frame>, Garbled> {
        let steps = self.steps.get_or_insert_default();
        let Some(frame) = steps.take_frame(bytes)? else { return Ok(None) };
        let (step, reply) = (steps.answered_by(&frame), Reply::new(&frame));
        steps.send(&mut self.output);
        self.steps.take_if(|steps| steps.is_empty());
        self.is_unproven &= step.is_none();
        let is_first = !std::mem::replace(&mut self.has_answered, true);
        Ok(Some(match step {
            _ if is_first && is_refusal(&frame) => Frame::Refusal(reply.error_text()),
            None => Frame::Push(frame),
            Some(step) if self.learn(step, &reply) => Frame::Passed(step),
            Some(_) if reply.is_unavailable() => Frame::Unavailable,
            Some(step) => Frame::Failed(step, reply.error_text()),
        }))
    }

    /// Takes in what a reply says of the connection itself. Returns whether the step has passed.
    fn learn(&mut self, step: Step, reply: &Reply) -> bool {
        let needs_login = reply.error_code() == Some(b"NOAUTH");
        match step {
            Step::Baseline => self.baseline = Baseline::of(reply),
            Step::Role => self.identity = Identity::of_role(reply),
            Step::Address => self.identity = self.identity.with_address(reply),
            Step::Reset => return reply.bytes() == b"+RESET\r\n",
            Step::Verify => return Baseline::of(reply) == self.baseline,
            Step::LogIn | Step::Replay => return !reply.is_error(),
            Step::RequireOpen => return !needs_login,
            Step::RequirePassword => return needs_login,
            Step::Confirm | Step::Ignore => {}
        }
        true
    }
}

/// Whether this is all that a server sends to a connection that it will not serve.
pub fn is_refusal(bytes: &[u8]) -> bool {
    (bytes.starts_with(b"-ERR max number of") || bytes.starts_with(b"-DENIED"))
        && bytes.ends_with(b"\r\n")
}
