//! One connection to the server: who awaits each reply, and how it is given a client's state.
//!
//! Nothing is emulated. A login is replayed with the client's own password, which the server checks.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use secrecy::ExposeSecret;

use crate::{
    command::{Command, Role},
    guard::fingerprint_of,
    resp::{Garbled, Reply, ReplyScanner, RequestReader, encode_request, parse_integer},
    session::Profile,
};

/// The reply to a setup command is a few kilobytes at most.
const LONGEST_SETUP_REPLY: usize = 1 << 20;

pub struct Connection {
    pub holder: Holder,
    /// Requests that have not been written yet.
    pub output: BytesMut,
    /// Once it is empty, whatever comes belongs to the member that holds the lease.
    pub awaited: VecDeque<Awaited>,
    /// The state that it has, or will have once its setup is done. A lessee's commands change it.
    pub profile: Profile,
    pub reset: Reset,
    pub server: ServerId,
    pub output_limit: OutputLimit,
    /// The server is on this host.
    pub is_local: bool,
    pub is_half_closed: bool,
    /// When it last carried a command, or for a lane, last brought a reply.
    pub used_at: Instant,
    pub opened_at: Instant,
    /// It has had no client.
    is_new: bool,
    /// What has still to be sent to give it its profile.
    setup: Setup,
    partial: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Dialing,
    /// The server has not answered yet, and may refuse the connection.
    Greeting,
    Pool,
    Member(usize),
    /// A retired lane takes no more batches, and closes once nobody needs it.
    Lane {
        writes: bool,
        is_retired: bool,
    },
}

/// Whether the server may close a connection for large replies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputLimit {
    NotAsked,
    /// The server has a limit, has not answered yet, or refuses CONFIG GET.
    Possible,
    Absent,
}

pub enum Awaited {
    Setup(Step),
    /// A member's commands on a lane.
    Batch(LaneBatch),
}

pub struct LaneBatch {
    pub member: usize,
    pub replies: usize,
    /// How many of them have not come yet.
    pub due: usize,
    /// The requests, if they only read and so may be sent again.
    pub reads: Option<BytesMut>,
    /// It had to prove small, so it may hold a script or another command that keeps the server busy.
    pub may_be_slow: bool,
    pub has_transaction: bool,
}

/// An internal command that belongs to the connection and to no session.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// The first HELLO.
    Greet,
    /// A first RESET, to learn whether the server has it.
    TryReset,
    Reset,
    /// CLIENT SETINFO with no value.
    DropLibrary,
    /// Part of a profile.
    Replay,
    /// A new client's AUTH, or the SELECT behind it, in place of RESET.
    LogInAgain,
    /// INFO server.
    Identify,
    /// CONFIG GET client-output-buffer-limit.
    BufferLimit,
    /// CONFIG GET maxmemory-clients.
    ClientEviction,
    /// INFO clients.
    Survey,
    /// CONFIG GET timeout, for a client whose last connection was closed after being idle this long.
    ExplainClose(Duration),
    /// HELLO, which protected mode expects to be refused.
    RequirePassword,
    /// Its reply does not matter.
    Ignore,
}

/// What RESET can be relied on for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reset {
    /// Every user may run it, so a client's commands can follow it in the same write.
    Always,
    /// Redis 6.2 checks the user's right to it, so its reply must be awaited.
    Checked,
    Never,
}

/// Which server a connection reaches. Behind a load balancer, two may reach different ones.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum ServerId {
    #[default]
    NotAsked,
    Unknown,
    /// Stands for its `run_id`.
    Known(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Setup {
    Done,
    /// A client's commands must wait for the replies so far, or they could run as another user.
    Awaiting,
    /// The profile is sent once the replies so far have come.
    Unsent,
}

impl Connection {
    pub fn new(now: Instant) -> Self {
        Self {
            holder: Holder::Dialing,
            output: BytesMut::new(),
            awaited: VecDeque::new(),
            profile: Profile::default(),
            reset: Reset::Checked,
            server: ServerId::NotAsked,
            output_limit: OutputLimit::NotAsked,
            is_local: false,
            is_half_closed: false,
            used_at: now,
            opened_at: now,
            is_new: true,
            setup: Setup::Done,
            partial: Vec::new(),
        }
    }

    pub fn greet(&mut self, now: Instant) {
        (self.holder, self.opened_at, self.setup) = (Holder::Greeting, now, Setup::Awaiting);
        self.send(Step::Greet, &[b"HELLO"]);
        self.send(Step::TryReset, &[b"RESET"]);
    }

    /// Whether a session's commands may follow.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.setup == Setup::Done
    }

    /// Gives the connection this state. `since` is when the client connected: a connection from
    /// before then is reset even if unused, since it may have been let in without a password.
    pub fn prepare(&mut self, profile: Profile, since: Instant) {
        let is_clean = std::mem::take(&mut self.is_new)
            && (self.opened_at >= since || self.reset == Reset::Never);
        if profile.is_logged_in && self.profile == profile {
            return;
        } else if !is_clean {
            self.send_reset();
        }
        if profile != Profile::default() {
            self.setup = Setup::Unsent;
        }
        self.profile = profile;
        self.continue_setup();
    }

    /// Whether a login and a database are all that RESET would undo, and `auth` gives the same login.
    pub fn has_only_login(&self, auth: &[u8]) -> bool {
        let Profile { login: Some(login), resp3: false, name: None, .. } = &self.profile else {
            return false;
        };
        let mut reader = RequestReader::default();
        let auth = reader.reread(auth).filter(|request| request.bytes() == auth).map(Command::new);
        let auth = auth.filter(|auth| auth.spec.role == Role::Auth && auth.arg_count() <= 3);
        !self.has_library()
            && auth.and_then(|auth| auth.hello().login)
                == Some((&login.user, login.password.expose_secret()))
    }

    /// Saves a round trip, since a login cannot follow RESET in the same write. The server still
    /// checks the password, and the connection is closed if it refuses.
    pub fn log_in_again(&mut self, auth: &[u8]) {
        self.output.extend_from_slice(auth);
        self.awaited.push_back(Awaited::Setup(Step::LogInAgain));
        self.setup = Setup::Awaiting;
        if std::mem::take(&mut self.profile.db) != 0 {
            self.send(Step::LogInAgain, &[b"SELECT", b"0"]);
        }
    }

    /// Takes a departed client's name out of the server's CLIENT LIST.
    pub fn drop_labels(&mut self) {
        if self.profile.name.is_some() || self.has_library() {
            self.send_reset();
            self.profile = Profile::default();
        }
    }

    pub fn send(&mut self, step: Step, words: &[&[u8]]) {
        encode_request(&mut self.output, words);
        self.awaited.push_back(Awaited::Setup(step));
    }

    /// Like [`send`](Self::send), for a check that must pass before the client's commands are sent.
    pub fn require(&mut self, step: Step, words: &[&[u8]]) {
        self.send(step, words);
        self.setup = self.setup.max(Setup::Awaiting);
    }

    /// Moves the reply to the setup command at the head from `bytes`, once all of it has come.
    pub fn take_setup_reply(&mut self, bytes: &mut &[u8]) -> Result<Option<Vec<u8>>, Garbled> {
        let known = self.partial.len();
        self.partial.extend_from_slice(&bytes[..bytes.len().min(16 * 1024)]);
        let end = ReplyScanner::default().scan(&self.partial)?;
        *bytes = &bytes[end.unwrap_or(self.partial.len()) - known..];
        let Some(end) = end else {
            return if self.partial.len() > LONGEST_SETUP_REPLY { Err(Garbled) } else { Ok(None) };
        };
        self.partial.truncate(end);
        self.awaited.pop_front();
        Ok(Some(std::mem::take(&mut self.partial)))
    }

    /// Takes in what a reply says of the connection itself. Returns whether the step succeeded.
    pub fn learn(&mut self, step: Step, reply: &Reply) -> bool {
        let needs_login = reply.error_code() == Some(b"NOAUTH");
        let field = |name| reply.field(name)?.bulk();
        match step {
            // Only Redis 7 and later answer RESET before a login, or give such a version.
            Step::Greet => {
                let version = field("version");
                let is_new = version.is_some_and(|version| !version.starts_with(b"6."));
                self.reset = if needs_login || is_new { Reset::Always } else { Reset::Checked };
            }
            Step::TryReset if needs_login => self.reset = Reset::Checked,
            Step::TryReset if reply.is_error() => self.reset = Reset::Never,
            Step::Reset => return needs_login || reply.bytes() == b"+RESET\r\n",
            Step::LogInAgain => return reply.bytes() == b"+OK\r\n",
            Step::Replay | Step::DropLibrary => return !reply.is_error(),
            Step::Identify => {
                let run_id = reply.info_field("run_id");
                self.server =
                    run_id.map_or(ServerId::Unknown, |id| ServerId::Known(fingerprint_of(id)));
            }
            Step::BufferLimit => {
                let limits = field("client-output-buffer-limit");
                if limits.is_some_and(|limits| limits.starts_with(b"normal 0 0 ")) {
                    self.send(Step::ClientEviction, &[b"CONFIG", b"GET", b"maxmemory-clients"]);
                }
            }
            // Redis 6.2 lacks this setting.
            Step::ClientEviction => {
                if !reply.is_error() && field("maxmemory-clients").is_none_or(|limit| limit == b"0")
                {
                    self.output_limit = OutputLimit::Absent;
                }
            }
            Step::RequirePassword => return needs_login,
            Step::ExplainClose(idle) => {
                let timeout = field("timeout").and_then(parse_integer);
                return timeout
                    .is_none_or(|seconds| (1..=idle.as_secs() as i64).contains(&seconds));
            }
            Step::TryReset | Step::Survey | Step::Ignore => {}
        }
        true
    }

    /// A step has failed, so no session's commands may follow.
    pub fn fail(&mut self) {
        self.setup = Setup::Awaiting;
    }

    /// Call after each reply to a setup command.
    pub fn continue_setup(&mut self) {
        if self.awaited.is_empty() {
            self.awaited = VecDeque::new();
            // A login goes first in its write, since some servers do not answer a failed one otherwise.
            if std::mem::replace(&mut self.setup, Setup::Done) == Setup::Unsent {
                self.send_profile();
            }
        }
    }

    /// Adds a session's requests to what is to be written.
    #[inline]
    pub fn send_requests(&mut self, requests: BytesMut) {
        match self.output.is_empty() {
            true => self.output = requests,
            false => self.output.extend_from_slice(&requests),
        }
    }

    fn send_reset(&mut self) {
        // RESET keeps these two.
        if self.has_library() {
            self.require(Step::DropLibrary, &[b"CLIENT", b"SETINFO", b"LIB-NAME", b""]);
            self.require(Step::DropLibrary, &[b"CLIENT", b"SETINFO", b"LIB-VER", b""]);
        }
        match self.reset {
            Reset::Always => self.send(Step::Reset, &[b"RESET"]),
            Reset::Checked | Reset::Never => self.require(Step::Reset, &[b"RESET"]),
        }
    }

    /// HELLO needs no right, and fails for a client that was let in without a password if the server
    /// has one now.
    fn send_profile(&mut self) {
        let Profile { login, db, resp3, name, library, library_version, .. } = self.profile.clone();
        let mut hello: Vec<&[u8]> = vec![b"HELLO", if resp3 { b"3" } else { b"2" }];
        if let Some(login) = &login {
            hello.extend([&b"AUTH"[..], &login.user, login.password.expose_secret()]);
        }
        if let Some(name) = &name {
            hello.extend([b"SETNAME", name.as_bytes()]);
        }
        self.require(Step::Replay, &hello);
        if db != 0 {
            self.require(Step::Replay, &[b"SELECT", db.to_string().as_bytes()]);
        }
        for (field, value) in [("LIB-NAME", library), ("LIB-VER", library_version)] {
            if let Some(value) = value {
                self.send(
                    Step::Ignore,
                    &[b"CLIENT", b"SETINFO", field.as_bytes(), value.as_bytes()],
                );
            }
        }
    }

    fn has_library(&self) -> bool {
        self.profile.library.is_some() || self.profile.library_version.is_some()
    }
}
