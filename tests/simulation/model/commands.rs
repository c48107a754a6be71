//! The commands that the model knows.

use super::{Product, User, scripts};

#[derive(Debug, Clone, Copy)]
pub struct Spec {
    /// As in COMMAND INFO: a negative number is the least.
    pub arity: i8,
    pub class: Class,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// It reads the key in its first argument.
    Read,
    /// It writes that key.
    Write,
    /// It reads the database as a whole.
    Survey,
    Script,
    /// Anyone may send it, logged in or not.
    Login,
    Transaction,
    Admin,
    Other,
}

impl Spec {
    /// `name` is in upper case.
    pub fn of(name: &str) -> Option<Self> {
        use Class::*;
        let (arity, class) = match name {
            "GET" | "PTTL" | "DUMP" | "LLEN" | "TYPE" => (2, Read),
            "EXISTS" | "PFCOUNT" => (-2, Read),
            "LRANGE" => (4, Read),
            "SET" | "RPUSH" | "PEXPIRE" | "BLPOP" => (-3, Write),
            "INCRBY" | "RENAME" => (3, Write),
            "GETDEL" | "PERSIST" => (2, Write),
            "DEL" | "LPOP" => (-2, Write),
            "KEYS" => (2, Survey),
            "SCAN" | "MEMORY" => (-2, Survey),
            "DBSIZE" => (1, Survey),
            "EVAL" | "EVALSHA" => (-3, Script),
            "AUTH" => (-2, Login),
            "HELLO" | "QUIT" => (-1, Login),
            "RESET" => (1, Login),
            "MULTI" | "EXEC" | "DISCARD" | "UNWATCH" => (1, Transaction),
            "WATCH" => (-2, Transaction),
            "INFO" | "CONFIG" | "SLOWLOG" => (-1, Admin),
            "PING" | "UNSUBSCRIBE" | "COMMAND" => (-1, Other),
            "ECHO" | "SELECT" | "MODULE.KEEP" | "MODULE.RECALL" => (2, Other),
            "CLIENT" | "ACL" | "SCRIPT" | "SUBSCRIBE" => (-2, Other),
            "WAIT" => (3, Other),
            _ => return None,
        };
        Some(Self { arity, class })
    }

    /// Whether `CLIENT PAUSE WRITE` holds the command.
    pub fn may_replicate(name: &str) -> bool {
        name == "PFCOUNT"
            || Self::of(name).is_some_and(|spec| matches!(spec.class, Class::Write | Class::Script))
    }

    pub fn accepts(self, words: usize) -> bool {
        let least = usize::from(self.arity.unsigned_abs());
        words == least || (self.arity < 0 && words > least)
    }

    pub fn has_key(self) -> bool {
        matches!(self.class, Class::Read | Class::Write)
    }

    pub fn is_open_to_all(self, name: &str, product: Product) -> bool {
        self.class == Class::Login && !(product == Product::Redis6 && name == "RESET")
    }

    pub fn is_open_to(self, user: User, name: &str, product: Product) -> bool {
        match user {
            User::Default | User::Tenant => true,
            // Redis 6.2 has no rights for subcommands, and some of these are dangerous.
            User::App if product == Product::Redis6 && matches!(name, "CLIENT" | "ACL") => false,
            User::App => self.class != Class::Admin && name != "KEYS",
            User::Few => {
                self.has_key() || self.class == Class::Survey || self.is_open_to_all(name, product)
            }
        }
    }
}

/// Whether the default rules refuse the command.
pub fn is_forbidden(words: &[&str]) -> bool {
    match words {
        ["FLUSHALL", ..] | ["CONFIG", "set", ..] => true,
        ["EVAL", scripts::FLUSH, ..] => true,
        ["EVALSHA", sha, "0", "*"] => *sha == scripts::sha(scripts::PURGE),
        [name, ..] => name.contains('\0'),
        [] => false,
    }
}
