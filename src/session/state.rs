//! The state of the client's own connection, as the server's replies show it.

use std::sync::Arc;

use super::{Context, subscriptions::Subscriptions};
use crate::{
    command::{Command, Role},
    guard::{Client, Credentials, Replies},
    resp::Reply,
};

/// The longest client or library name that is kept.
const MAX_LABEL: usize = 128;

/// The [`Client`] that rules see runs ahead of this, on the forecast that commands in flight succeed.
#[derive(Debug, Default)]
pub struct State {
    pub db: Option<u32>,
    pub resp3: bool,
    /// The server has accepted a command since the connection opened or was reset.
    pub logged_in: bool,
    /// The server has said NOAUTH when asked.
    pub denied_without_login: bool,
    pub in_transaction: bool,
    /// The elements of EXEC's reply are arriving.
    pub executing: bool,
    pub watching: bool,
    pub subscriptions: Subscriptions,
    /// The server treats this connection unlike others, or may.
    pub is_sticky: bool,
    /// What the server sends is not RESP.
    pub is_raw: bool,
    /// The next command follows ASKING.
    pub asking: bool,
    /// For the next command to be sent.
    pub silence: Silence,
    /// What the errand before CLIENT REPLY found.
    pub obeys_client_reply: Option<bool>,
}

/// The mode that CLIENT REPLY sets.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Silence {
    #[default]
    None,
    Skip,
    Off,
}

impl Silence {
    pub fn asked_by(command: &Command) -> Option<Self> {
        if command.spec.role != Role::ReplyMode || command.arg_count() != 3 {
            return None;
        }
        let modes = [("ON", Self::None), ("SKIP", Self::Skip), ("OFF", Self::Off)];
        modes.into_iter().find(|(word, _)| command.is_option(2, word)).map(|(_, mode)| mode)
    }

    pub fn after_a_command(self) -> Self {
        if self == Self::Skip { Self::None } else { self }
    }
}

impl State {
    pub fn new(client: &Client) -> Self {
        Self { db: client.db, ..Self::default() }
    }

    /// Whether the server accepts only pub/sub commands, and sends messages as plain arrays.
    pub fn is_subscriber(&self) -> bool {
        !self.resp3 && self.subscriptions.any()
    }

    /// Assumes that a command that has just been sent will succeed.
    pub fn forecast(&mut self, command: &Command, is_silent: bool, client: &mut Client) {
        let role = command.spec.role;
        match role {
            Role::Multi => client.in_transaction = true,
            Role::Exec | Role::Discard | Role::Reset => {
                (client.in_transaction, client.watching) = (false, false)
            }
            Role::Watch => client.watching = true,
            Role::Unwatch => client.watching &= client.in_transaction,
            _ => {}
        }
        self.asking = role == Role::Asking || (self.asking && client.in_transaction);
        self.is_sticky |= is_silent || role == Role::Asking;
        self.silence = match Silence::asked_by(command) {
            _ if !is_silent => Silence::None,
            Some(asked) if self.silence != Silence::Off => asked,
            _ => self.silence.after_a_command(),
        };
    }

    /// Call when nothing is in flight.
    #[inline]
    pub fn correct_forecast(&self, client: &mut Client) {
        if client.replies != Replies::Uncounted {
            (client.in_transaction, client.watching) = (self.in_transaction, self.watching);
        }
    }

    pub fn show_silence(&self, client: &mut Client) {
        if client.replies != Replies::Uncounted {
            client.replies =
                if self.silence == Silence::None { Replies::Counted } else { Replies::Off };
        }
    }

    /// For a command whose reply will not be recognised. A fact that may be wrong must not open an
    /// exception.
    pub fn forget_what_may_change(&mut self, command: &Command, client: &mut Client) {
        let role = command.spec.role;
        if matches!(role, Role::Select | Role::Reset) {
            self.set_db(None, client);
        }
        if role == Role::Reset
            || (matches!(role, Role::Auth | Role::Hello) && command.hello().login.is_some())
        {
            set_login(client, None, None);
        }
    }

    pub fn set_db(&mut self, db: Option<u32>, client: &mut Client) {
        self.db = db;
        client.revision += u32::from(std::mem::replace(&mut client.db, db) != db);
    }

    /// Takes in the reply to a command that really ran.
    pub fn learn(
        &mut self,
        command: &Command,
        reply: &Reply,
        client: &mut Client,
        cx: &mut Context,
    ) {
        let role = command.spec.role;
        if matches!(role, Role::Auth | Role::Hello) {
            return self.learn_handshake(command, reply, client, cx);
        } else if reply.error_code() == Some(b"EXECABORT") {
            self.watching = false;
        }
        match role {
            _ if reply.is_error() => {}
            Role::Reset => {
                let is_sticky = self.is_sticky;
                *self = Self { is_sticky, ..Self::default() };
                self.set_db(Some(0), client);
                client.name = None;
                set_login(client, Some(b"default"), None);
            }
            Role::Select => {
                self.set_db(command.integer(1).and_then(|db| db.try_into().ok()), client)
            }
            Role::SetName => set_name(client, command.arg(2)),
            Role::SetInfo if command.is_option(2, "LIB-NAME") => {
                client.library = label(command.arg(3));
                client.revision += 1;
            }
            Role::Multi => self.in_transaction = true,
            Role::Watch => self.watching = true,
            Role::Unwatch => self.watching = false,
            Role::Sticky | Role::Unknown => self.is_sticky = true,
            Role::Container => self.is_sticky |= command.name() == "CLIENT",
            _ => {}
        }
    }

    fn learn_handshake(
        &mut self,
        command: &Command,
        reply: &Reply,
        client: &mut Client,
        cx: &mut Context,
    ) {
        let hello = command.hello();
        if !reply.is_error() {
            self.resp3 = hello.protocol.map_or(self.resp3, |protocol| protocol == 3);
            hello.name.into_iter().for_each(|name| set_name(client, Some(name)));
        }
        let Some((user, password)) = hello.login else { return };
        if !reply.is_error() {
            let credentials = Credentials { user: user.into(), password: password.to_vec().into() };
            set_login(client, Some(user), Some(credentials));
        } else if command.spec.role == Role::Hello && !is_plain_failed_login(command, reply) {
            // Before Redis 7.2, HELLO can log in and then fail on a later option.
            set_login(client, None, None);
        }
        cx.observer.login(client, user, !reply.is_error());
    }
}

fn is_plain_failed_login(hello: &Command, reply: &Reply) -> bool {
    let logins = (2..hello.arg_count()).filter(|&at| hello.is_option(at, "AUTH")).count();
    reply.error_code() == Some(b"NOPROTO")
        || (reply.error_code() == Some(b"WRONGPASS") && logins == 1)
}

fn set_login(client: &mut Client, user: Option<&[u8]>, credentials: Option<Credentials>) {
    client.user = user.map(|user| String::from_utf8_lossy(user).into());
    client.credentials = credentials.map(Arc::new);
    client.revision += 1;
}

fn set_name(client: &mut Client, name: Option<&[u8]>) {
    client.name = label(name);
    client.revision += 1;
}

fn label(text: Option<&[u8]>) -> Option<Arc<str>> {
    text.filter(|text| !text.is_empty())
        .map(|text| String::from_utf8_lossy(&text[..text.len().min(MAX_LABEL)]).into())
}
