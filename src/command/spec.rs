//! The columns of the command table.

use super::Sharing;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Spec {
    /// The row's position in [`COMMANDS`](super::COMMANDS).
    pub id: usize,
    pub name: &'static str,
    pub access: Access,
    pub role: Role,
    pub keys: Keys,
    pub effect: Effect,
    pub sharing: Sharing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Changes data or the server's state, or may: scripts and unknown commands count.
    Write,
    /// Stops, reconfigures, copies or replaces the server.
    Admin,
    Other,
}

/// What a command means for the connection that carries it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// One reply, no connection state, never blocks, and reads or writes no whole collection.
    Short,
    /// One reply and no connection state.
    Plain,
    Blocking,
    /// Blocks when given the BLOCK option.
    StreamRead,
    /// Blocks until this connection's writes are durable.
    Wait,
    Script(ScriptRole),
    /// The reply holds server addresses.
    Topology,
    Auth,
    Hello,
    Reset,
    Select,
    SetName,
    SetInfo,
    Multi,
    Exec,
    Discard,
    Watch,
    Unwatch,
    Subscribe(Channel),
    Unsubscribe(Channel),
    ReplyMode,
    /// Changes how the server treats this connection from now on.
    Sticky,
    /// The reply shows this connection's id, by which other clients can refer to it.
    Identifies,
    /// Asks for pushes that send the client to another address.
    Relocates,
    /// Lets the next command reach a migrating slot.
    Asking,
    /// May close the connection, or hold up what follows.
    Disruptive,
    Quit,
    /// Once it succeeds, replies cannot be matched to requests.
    Uncounted,
    /// May get no reply at all.
    Unanswered,
    /// From here on, what the server sends is not RESP.
    Replication,
    /// A name that takes subcommands, followed by none that the table knows.
    Container,
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScriptRole {
    Eval,
    EvalSha,
    Load,
    LoadLibrary,
    CallFunction,
    DropLibraries,
    Exists,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Channel {
    Named,
    Pattern,
    Shard,
}

/// Where the keys stand.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    None,
    /// No key, but a pattern that is matched against every key.
    Pattern,
    /// As in COMMAND: a negative `last` counts from the end.
    Range {
        first: u8,
        last: i8,
        step: u8,
    },
    /// The argument at `count` says how many keys follow it.
    Counted {
        count: u8,
        step: u8,
    },
    /// A destination, then a count of sources.
    StoreCounted,
    /// A source, and perhaps a STORE option among those from `options` on.
    StoreOption {
        options: u8,
    },
    Streams,
    Migrate,
}

/// What a write does to the expiry of its keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Writes no key's value, or only ever removes whole databases.
    None,
    /// Writes the first key and keeps its expiry.
    Updates(Success),
    UpdatesAll(Success),
    /// Writes the one key that the reply names.
    Pops,
    /// Replaces the first key, and so clears its expiry.
    Replaces,
    /// Replaces the key of its STORE option.
    Stores,
    /// Options decide; see [`SetOptions`](super::SetOptions).
    Sets,
    Restores,
    Expires,
    Persists,
    /// GETEX and INCREX, whose options may set or clear the expiry.
    MayExpire,
    Deletes(Success),
    Renames,
    Copies,
    Moves,
    /// May do anything to any of its keys.
    Opaque,
}

/// Which replies, errors apart, mean that the write changed something.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Success {
    Always,
    /// An integer above 0.
    Positive,
    /// Neither nil nor an empty array.
    NotEmpty,
    /// An array with a 1 in it.
    AnyOne,
    /// An array with a string in it.
    AnyString,
    /// ZADD and GEOADD, where 0 may also mean "updated".
    Scored,
    /// BITFIELD with more than GETs.
    FieldWritten,
    /// SETRANGE with something to write.
    RangeWritten,
}

impl Spec {
    /// Whether the command adds to a number, after which apps often set an expiry of their own.
    pub fn is_counter(&self) -> bool {
        matches!(
            self.name,
            "INCR"
                | "INCRBY"
                | "INCRBYFLOAT"
                | "INCREX"
                | "DECR"
                | "DECRBY"
                | "HINCRBY"
                | "HINCRBYFLOAT"
                | "ZINCRBY"
        )
    }

    /// Whether the command changes data or the server, or may.
    pub fn writes(&self) -> bool {
        matches!(self.access, Access::Write | Access::Admin)
    }

    /// Whether the command is KEYS.
    pub fn lists_keys(&self) -> bool {
        self.keys == Keys::Pattern
    }

    /// Whether this is `other`, or one of its subcommands.
    pub fn belongs_to(&self, other: &Self) -> bool {
        let rest = self.name.strip_prefix(other.name);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(' '))
    }

    /// Whether the command logs in, sets the connection up, or begins or ends a transaction.
    pub fn controls_connection(&self) -> bool {
        use Role::*;
        self.name == "QUIT"
            || matches!(self.role, Auth | Hello | Reset | Select | SetName | SetInfo | ReplyMode)
            || matches!(
                self.role,
                Multi | Exec | Discard | Watch | Unwatch | Unsubscribe(_) | Asking
            )
    }

    /// Whether the table lacks the command. The server may have described it.
    pub fn is_outside_table(&self) -> bool {
        self.id == 0
    }
}

impl Role {
    /// Whether such a command neither changes the connection's state nor, by itself, holds it up.
    pub fn is_self_contained(self) -> bool {
        use ScriptRole::{CallFunction, Eval, EvalSha, Exists, Load};
        matches!(
            self,
            Self::Short
                | Self::Plain
                | Self::Identifies
                | Self::StreamRead
                | Self::Script(Eval | EvalSha | Load | Exists | CallFunction)
        )
    }

    /// Whether such a command may leave state on its connection that lasts, and cannot be replayed.
    pub fn ties_client_to_connection(self) -> bool {
        use Role::*;
        matches!(
            self,
            Subscribe(_)
                | Watch
                | Sticky
                | Identifies
                | Uncounted
                | Unanswered
                | Replication
                | Unknown
        )
    }
}
