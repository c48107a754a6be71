//! The state that the server keeps for a client, as its replies show it.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use super::subscriptions::Subscriptions;
use crate::{
    command::{Command, Keys, Role, UNKNOWN},
    guard::{Client, Credentials, Replies},
    procedure::Framing,
    resp::Reply,
};

/// A longer client or library name is cut short.
const MAX_LABEL: usize = 128;

/// Follows commands and their replies. `client.in_transaction` and `client.watching` run ahead of
/// the rest, on the forecast that the commands in flight succeed.
#[derive(Debug)]
pub struct ClientState {
    pub client: Client,
    /// Unlike `client.db`, it stays known while a SELECT waits in a transaction.
    pub(super) db: Option<u32>,
    pub(super) resp3: bool,
    /// The server has accepted a command since the client connected or sent RESET.
    pub(super) is_logged_in: bool,
    /// The server has accepted a password from it, and so is likely to ask for one after RESET.
    pub(super) has_used_password: bool,
    pub(super) is_watching: bool,
    /// The connection has state that cannot be replayed, or other clients can refer to it.
    pub(super) is_pinned: bool,
    /// The server has answered QUIT, and closes the connection.
    pub has_quit: bool,
    pub(super) subscriptions: Subscriptions,
    pub(super) framing: Framing,
    pub(super) next_command: NextCommand,
    library_version: Option<Arc<str>>,
}

/// The state that can be replayed on another connection. The default is that of a new one.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Profile {
    pub is_logged_in: bool,
    pub login: Option<Arc<Credentials>>,
    pub was_reset: bool,
    pub db: u32,
    pub resp3: bool,
    pub name: Option<Arc<str>>,
    pub library: Option<Arc<str>>,
    pub library_version: Option<Arc<str>>,
}

/// What CLIENT REPLY asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ReplyMode {
    On,
    Skip,
    Off,
}

/// A flag that lasts for one command, and that an internal command would use up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum NextCommand {
    Plain,
    Asking,
    /// CLIENT CACHING or one like it.
    Flagged,
}

impl ClientState {
    pub fn new(client: Client) -> Self {
        Self {
            db: client.db,
            client,
            resp3: false,
            is_logged_in: false,
            has_used_password: false,
            is_watching: false,
            is_pinned: false,
            has_quit: false,
            subscriptions: Subscriptions::default(),
            framing: Framing::Sound,
            next_command: NextCommand::Plain,
            library_version: None,
        }
    }

    pub(crate) fn profile(&self) -> Profile {
        Profile {
            name: self.client.name.clone(),
            library: self.client.library.clone(),
            library_version: self.library_version.clone(),
            ..self.unlabelled_profile()
        }
    }

    /// The part of the profile that decides what a command does.
    #[inline]
    pub(crate) fn unlabelled_profile(&self) -> Profile {
        Profile {
            is_logged_in: self.is_logged_in,
            login: self.client.credentials.clone(),
            was_reset: self.client.was_reset,
            db: self.db.unwrap_or_default(),
            resp3: self.resp3,
            ..Profile::default()
        }
    }

    /// Assumes that a command that has just been sent will succeed.
    pub fn forecast(&mut self, command: &Command) {
        let (role, client) = (self.presumed_role(command), &mut self.client);
        match role {
            Role::Multi => client.in_transaction = true,
            Role::Exec | Role::Discard | Role::Reset => {
                (client.in_transaction, client.watching) = (false, false)
            }
            Role::Watch => client.watching = true,
            Role::Unwatch => client.watching &= client.in_transaction,
            _ => {}
        }
        self.next_command = match role {
            Role::Asking => NextCommand::Asking,
            Role::Sticky => NextCommand::Flagged,
            _ if client.in_transaction => self.next_command,
            _ => NextCommand::Plain,
        };
    }

    /// Takes in the reply to a command that ran, as opposed to being queued.
    pub fn learn(&mut self, command: &Command, reply: &Reply) {
        let role = command.spec.role;
        self.is_logged_in |= !reply.is_error();
        match role {
            Role::Auth | Role::Hello => self.learn_handshake(command, reply),
            _ if reply.error_code() == Some(b"EXECABORT") => self.is_watching = false,
            _ if reply.is_error() => {}
            Role::Reset => {
                (self.resp3, self.is_logged_in, self.is_watching) = (false, false, false);
                self.subscriptions = Subscriptions::default();
                self.set_db(Some(0));
                self.client.name = None;
                self.set_login(Some(b"default"), None);
                self.client.was_reset = true;
            }
            Role::Select => self.set_db(command.integer(1).and_then(|db| db.try_into().ok())),
            Role::SetName => self.client.name = self.label(command.arg(2)),
            Role::SetInfo if command.is_option(2, "LIB-NAME") => {
                self.client.library = self.label(command.arg(3))
            }
            Role::SetInfo if command.is_option(2, "LIB-VER") => {
                self.library_version = self.label(command.arg(3))
            }
            Role::Unknown | Role::Unanswered => {
                self.is_pinned = true;
                self.forget_what_may_change(command);
            }
            Role::Watch => self.is_watching = true,
            Role::Unwatch => self.is_watching = false,
            Role::Container => self.is_pinned |= command.name() == "CLIENT",
            Role::Quit => (self.is_pinned, self.has_quit) = (true, true),
            Role::SetInfo | Role::Sticky | Role::Identifies => self.is_pinned = true,
            _ => {}
        }
    }

    /// For a command whose reply will not be recognised. A fact that may be wrong must not open an
    /// exception.
    pub(super) fn forget_what_may_change(&mut self, command: &Command) {
        let role = self.presumed_role(command);
        if matches!(role, Role::Select | Role::Reset) {
            self.set_db(None);
        }
        self.is_logged_in &= role != Role::Reset;
        let is_login = matches!(role, Role::Auth | Role::Hello)
            && (command.spec.is_outside_table() || command.hello().login.is_some());
        if role == Role::Reset || is_login {
            self.set_login(None, None);
        }
    }

    /// The role of a command that the server may have renamed. Without its COMMAND INFO, one with a
    /// single integer argument is taken for SELECT, and any other before a login for AUTH.
    #[inline]
    pub(super) fn presumed_role(&self, command: &Command) -> Role {
        let is_from_module = || command.arg(0).is_some_and(|name| name.contains(&b'.'));
        match command.spec {
            spec if !std::ptr::eq(spec, UNKNOWN) => spec.role,
            _ if is_from_module() => Role::Unknown,
            _ if command.arg_count() == 2 && command.integer(1).is_some() => Role::Select,
            _ if self.client.may_lack_login => Role::Auth,
            _ => Role::Unknown,
        }
    }

    /// Call when nothing is in flight.
    #[inline]
    pub(super) fn correct_forecast(&mut self, in_transaction: bool) {
        if self.client.replies != Replies::Uncounted {
            (self.client.in_transaction, self.client.watching) = (in_transaction, self.is_watching);
        }
    }

    #[inline]
    pub(super) fn is_replayable(&self) -> bool {
        !(self.is_pinned || self.is_watching || self.subscriptions.any())
            && self.next_command == NextCommand::Plain
            && self.framing == Framing::Sound
            && self.client.user.is_some()
    }

    /// Whether the server accepts only pub/sub commands, and sends messages as plain arrays.
    #[inline]
    pub(super) fn is_subscriber(&self) -> bool {
        !self.resp3 && self.subscriptions.any()
    }

    /// From here on replies are relayed as they come, and what a command does is not seen.
    pub(super) fn stop_counting(&mut self) {
        (self.client.replies, self.is_pinned) = (Replies::Uncounted, true);
    }

    /// Call for a command that has been answered with an error.
    pub(super) fn doubt_framing_after(&mut self, command: &Command) {
        let spec = command.spec;
        let may_echo_line_break = || {
            command.sent_size() > command.bytes().len()
                || command.args().any(|arg| arg.contains(&b'\r'))
        };
        let may_be_split = matches!(spec.role, Role::Script(_))
            || spec.is_outside_table()
            || (spec.keys == Keys::None && may_echo_line_break());
        if may_be_split && self.framing == Framing::Sound {
            self.framing = Framing::InDoubt;
        }
    }

    pub(super) fn set_db(&mut self, db: Option<u32>) {
        self.db = db;
        self.client.revision += u32::from(std::mem::replace(&mut self.client.db, db) != db);
    }

    fn learn_handshake(&mut self, command: &Command, reply: &Reply) {
        let hello = command.hello();
        if !reply.is_error() {
            self.resp3 = hello.protocol.map_or(self.resp3, |protocol| protocol == 3);
            if hello.name.is_some() {
                self.client.name = self.label(hello.name);
            }
        }
        // Before Redis 7.2, HELLO can set a name or log in, and then fail on a later option.
        self.is_pinned |= reply.is_error() && hello.name.is_some();
        let Some((user, password)) = hello.login else { return };
        if !reply.is_error() {
            let (password, names_user) = (password.to_vec().into(), command.arg_count() > 2);
            let credentials = Credentials { user: user.into(), password, names_user };
            self.set_login(Some(user), Some(credentials));
        } else if command.spec.role == Role::Hello && !is_plain_failed_login(command, reply) {
            self.set_login(None, None);
        }
    }

    fn set_login(&mut self, user: Option<&[u8]>, credentials: Option<Credentials>) {
        self.client.user = user.map(|user| String::from_utf8_lossy(user).into());
        self.client.was_reset = false;
        self.has_used_password |= credentials.is_some();
        self.client.credentials = credentials.map(Arc::new);
        self.client.revision += 1;
    }

    fn label(&mut self, text: Option<&[u8]>) -> Option<Arc<str>> {
        self.client.revision += 1;
        let text = text.filter(|text| !text.is_empty())?;
        if text.len() <= MAX_LABEL {
            return Some(String::from_utf8_lossy(text).into());
        }
        self.is_pinned = true;
        // The hash keeps two names apart that begin alike.
        let (start, hash) = (String::from_utf8_lossy(&text[..MAX_LABEL]), blake3::hash(text));
        Some(format!("{start}…{}", &hash.to_hex()[..8]).into())
    }
}

impl Profile {
    /// That of a session that runs procedures for this client.
    pub fn of(client: &Client) -> Self {
        let (login, db) = (client.credentials.clone(), client.db.unwrap_or_default());
        Self { is_logged_in: true, login, was_reset: client.was_reset, db, ..Self::default() }
    }
}

impl Eq for Profile {}

impl Hash for Profile {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.login.as_ref().map(|login| &login.user), self.db).hash(hasher);
    }
}

impl Default for ClientState {
    fn default() -> Self {
        Self::new(Client::new(0, None))
    }
}

impl ReplyMode {
    pub(super) fn asked_by(command: &Command) -> Option<Self> {
        if command.spec.role != Role::ReplyMode || command.arg_count() != 3 {
            return None;
        }
        let modes = [("ON", Self::On), ("SKIP", Self::Skip), ("OFF", Self::Off)];
        modes.into_iter().find(|(word, _)| command.is_option(2, word)).map(|(_, mode)| mode)
    }
}

fn is_plain_failed_login(hello: &Command, reply: &Reply) -> bool {
    let logins = (2..hello.arg_count()).filter(|&at| hello.is_option(at, "AUTH")).count();
    reply.error_code() == Some(b"NOPROTO")
        || (reply.error_code() == Some(b"WRONGPASS") && logins == 1)
}
