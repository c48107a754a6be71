//! Parses options by position, as Redis does.

use super::{Command, Effect, Keys};

/// The options of SORT and GEORADIUS whose values may look like options, and how many each takes.
pub(super) const SORT_OPTIONS: &[(&str, usize)] =
    &[("STORE", 1), ("STOREDIST", 1), ("BY", 1), ("GET", 1), ("LIMIT", 2)];

/// How a command of the SET family writes.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct SetOptions {
    pub condition: Condition,
    pub expiry: Expiry,
    /// The reply is the old value.
    pub returns_old: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Always,
    IfAbsent,
    IfPresent,
    /// IFEQ and its relatives.
    ByValue,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    #[default]
    Unnamed,
    Keep,
    Persist,
    /// Milliseconds from now.
    In(i64),
    /// Milliseconds since the Unix epoch.
    At(i64),
}

impl Expiry {
    pub fn is_set(self) -> bool {
        matches!(self, Self::In(_) | Self::At(_))
    }
}

/// What a conditional EXPIRE does to a key that has no expiry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExpireCondition {
    /// NX and LT.
    AppliesToPermanentKey,
    /// XX and GT.
    SkipsPermanentKey,
}

/// What an AUTH or HELLO asks for.
#[derive(Default)]
pub struct Hello<'a> {
    pub protocol: Option<i64>,
    /// The user and the password.
    pub login: Option<(&'a [u8], &'a [u8])>,
    pub name: Option<&'a [u8]>,
}

pub(super) struct StreamReadOptions {
    pub blocks: bool,
    pub first_key: usize,
}

impl<'a> Command<'a> {
    /// `None` for other commands, and for options that Redis would reject or that are new to us.
    #[inline]
    pub fn set_options(&self) -> Option<SetOptions> {
        let plain = SetOptions::default();
        match self.name() {
            "SET" if self.arg_count() == 3 => Some(plain),
            _ if self.spec.effect != Effect::Sets || self.arg_count() < 3 => None,
            "SET" => self.set_options_from(3),
            "MSETEX" => self.set_options_from(self.key_positions().last()? + 2),
            "SETNX" | "MSETNX" => Some(SetOptions { condition: Condition::IfAbsent, ..plain }),
            "SETEX" => Some(SetOptions { expiry: self.time(2, 1000, Expiry::In)?, ..plain }),
            "PSETEX" => Some(SetOptions { expiry: self.time(2, 1, Expiry::In)?, ..plain }),
            name => Some(SetOptions { returns_old: name == "GETSET", ..plain }),
        }
    }

    /// The condition, if this is a SETEX, a PSETEX, or a SET with only EX or PX and perhaps NX, whose
    /// number is too short to be a Unix time. Most writes to a cache and most locks are, and few
    /// rules have anything to say of them.
    #[inline]
    pub fn usual_set(&self) -> Option<Condition> {
        let is_ttl = |at| self.is_any_option(at, &["EX", "PX"]);
        let (number, condition) = match (self.arg_count(), self.name()) {
            (5, "SET") if is_ttl(3) => (4, Condition::Always),
            (6, "SET") if self.is_option(3, "NX") && is_ttl(4) => (5, Condition::IfAbsent),
            (6, "SET") if self.is_option(5, "NX") && is_ttl(3) => (4, Condition::IfAbsent),
            (4, "SETEX" | "PSETEX") => (2, Condition::Always),
            _ => return None,
        };
        (self.arg(number)?.len() < 10).then_some(condition)
    }

    /// The expiry that the command asks for, whichever way it spells that.
    pub fn expiry(&self) -> Expiry {
        let expiry = match (self.spec.effect, self.name()) {
            (Effect::Sets, _) => self.set_options().map(|options| options.expiry),
            (Effect::Persists, _) => Some(Expiry::Persist),
            // Every value that GETEX and INCREX take is a number, so none looks like an option.
            (Effect::MayExpire, _) => (2..self.arg_count()).find_map(|at| self.expiry_option(at)),
            (Effect::Restores, _) if self.integer(2) == Some(0) => None,
            (Effect::Restores, _) if self.has_option(4, "ABSTTL") => self.time(2, 1, Expiry::At),
            (Effect::Restores, _) | (_, "PEXPIRE") => self.time(2, 1, Expiry::In),
            (_, "EXPIRE") => self.time(2, 1000, Expiry::In),
            (_, "EXPIREAT") => self.time(2, 1000, Expiry::At),
            (_, "PEXPIREAT") => self.time(2, 1, Expiry::At),
            _ => None,
        };
        expiry.unwrap_or_default()
    }

    /// The expiry that the command asks for on fields of a hash. The key's own is not affected.
    pub fn field_expiry(&self) -> Expiry {
        let expiry = match self.name() {
            "HEXPIRE" => self.time(2, 1000, Expiry::In),
            "HPEXPIRE" => self.time(2, 1, Expiry::In),
            "HEXPIREAT" => self.time(2, 1000, Expiry::At),
            "HPEXPIREAT" => self.time(2, 1, Expiry::At),
            "HGETEX" => self.field_expiry_option(1),
            "HSETEX" => self.field_expiry_option(2),
            _ => None,
        };
        expiry.unwrap_or_default()
    }

    /// `None` unless this is a valid command that sets an expiry depending on the present one.
    pub fn expire_condition(&self) -> Option<ExpireCondition> {
        if self.spec.effect == Effect::MayExpire {
            return (self.has_option(2, "ENX") && self.expiry().is_set())
                .then_some(ExpireCondition::AppliesToPermanentKey);
        } else if self.spec.effect != Effect::Expires || !self.expiry().is_set() {
            return None;
        }
        const OPTIONS: [&str; 4] = ["NX", "XX", "GT", "LT"];
        (3..self.arg_count()).all(|at| self.is_any_option(at, &OPTIONS)).then_some(())?;
        match OPTIONS.map(|option| self.has_option(3, option)) {
            [true, false, false, false] | [false, false, false, true] => {
                Some(ExpireCondition::AppliesToPermanentKey)
            }
            [false, true, false, _] | [false, _, true, false] => {
                Some(ExpireCondition::SkipsPermanentKey)
            }
            _ => None,
        }
    }

    pub fn hello(&self) -> Hello<'a> {
        let mut hello = Hello::default();
        if self.name() == "AUTH" {
            hello.login = match (self.arg(1), self.arg(2)) {
                (Some(password), None) => Some((b"default", password)),
                (user, password) => user.zip(password),
            };
            return hello;
        }
        hello.protocol = self.integer(1);
        let mut at = 2;
        while at < self.arg_count() {
            if self.is_option(at, "AUTH") {
                hello.login = self.arg(at + 1).zip(self.arg(at + 2)).or(hello.login);
                at += 1;
            } else if self.is_option(at, "SETNAME") {
                hello.name = self.arg(at + 1);
            }
            at += 2;
        }
        hello
    }

    /// Searches from position `from` on. Only for commands whose values there are all numbers.
    pub fn has_option(&self, from: usize, option: &str) -> bool {
        (from..self.arg_count()).any(|at| self.is_option(at, option))
    }

    #[inline]
    pub fn is_any_option(&self, index: usize, options: &[&str]) -> bool {
        options.iter().any(|option| self.is_option(index, option))
    }

    /// The positions of the options from `from` on; `takes` says how many values follow each.
    pub fn option_positions(
        &self,
        from: usize,
        takes: &'static [(&'static str, usize)],
    ) -> impl Iterator<Item = usize> + use<'a> {
        let command = *self;
        let next = move |&at: &usize| {
            let option = takes.iter().find(|(option, _)| command.is_option(at, option));
            Some(at + 1 + option.map_or(0, |&(_, values)| values))
        };
        std::iter::successors(Some(from), next).take_while(move |&at| at < command.arg_count())
    }

    /// Where the destination of SORT or GEORADIUS stands. The last STORE wins.
    pub(super) fn store_position(&self) -> Option<usize> {
        let Keys::StoreOption { options } = self.spec.keys else { return None };
        let options = self.option_positions(options.into(), SORT_OPTIONS);
        options
            .filter(|&at| self.is_any_option(at, &["STORE", "STOREDIST"]))
            .last()
            .map(|at| at + 1)
    }

    pub(super) fn migrate_keys_position(&self) -> Option<usize> {
        let mut options = self.option_positions(6, &[("AUTH", 1), ("AUTH2", 2)]);
        let keys = options.find(|&at| self.is_option(at, "KEYS"))?;
        self.arg(3)?.is_empty().then_some(keys + 1)
    }

    pub(super) fn stream_read_options(&self) -> StreamReadOptions {
        let mut blocks = false;
        for at in self.option_positions(1, &[("GROUP", 2)]) {
            blocks |= self.is_option(at, "BLOCK");
            if self.is_option(at, "STREAMS") {
                return StreamReadOptions { blocks, first_key: at + 1 };
            }
        }
        StreamReadOptions { blocks, first_key: self.arg_count() }
    }

    fn set_options_from(&self, mut at: usize) -> Option<SetOptions> {
        let mut options = SetOptions::default();
        while at < self.arg_count() {
            match self.option_name(at, &mut [0; 8]) {
                b"NX" => options.condition = Condition::IfAbsent,
                b"XX" => options.condition = Condition::IfPresent,
                b"GET" => options.returns_old = true,
                b"IFEQ" | b"IFNE" | b"IFDEQ" | b"IFDNE" => {
                    options.condition = Condition::ByValue;
                    at += 1;
                }
                name => {
                    options.expiry = self.expiry_named(name, at)?;
                    at += usize::from(options.expiry.is_set());
                }
            }
            at += 1;
        }
        (at == self.arg_count()).then_some(options)
    }

    /// Skips the fields, which may look like options. Newer servers take options after them too.
    fn field_expiry_option(&self, args_per_field: usize) -> Option<Expiry> {
        let next = |&at: &usize| {
            if !self.is_option(at, "FIELDS") {
                return at.checked_add(1);
            }
            let fields = usize::try_from(self.integer(at + 1)?).ok()?;
            fields.checked_mul(args_per_field)?.checked_add(at + 2)
        };
        std::iter::successors(Some(2), next)
            .take_while(|&at| at < self.arg_count())
            .find_map(|at| self.expiry_option(at))
    }

    fn expiry_option(&self, at: usize) -> Option<Expiry> {
        self.expiry_named(self.option_name(at, &mut [0; 8]), at)
    }

    #[inline(always)]
    fn expiry_named(&self, name: &[u8], at: usize) -> Option<Expiry> {
        match name {
            b"EX" => self.time(at + 1, 1000, Expiry::In),
            b"PX" => self.time(at + 1, 1, Expiry::In),
            b"EXAT" => self.time(at + 1, 1000, Expiry::At),
            b"PXAT" => self.time(at + 1, 1, Expiry::At),
            b"KEEPTTL" => Some(Expiry::Keep),
            b"PERSIST" => Some(Expiry::Persist),
            _ => None,
        }
    }

    /// The argument as Redis compares it, for options that are shorter than `buffer`.
    #[inline(always)]
    fn option_name<'b>(&self, at: usize, buffer: &'b mut [u8; 8]) -> &'b [u8] {
        let (arg, mut length) = (self.arg(at).unwrap_or_default(), 0);
        while length < arg.len().min(buffer.len()) && arg[length] != 0 {
            buffer[length] = arg[length].to_ascii_uppercase();
            length += 1;
        }
        &buffer[..length]
    }

    #[inline(always)]
    fn time(&self, at: usize, unit_millis: i64, expiry: fn(i64) -> Expiry) -> Option<Expiry> {
        self.integer(at)?.checked_mul(unit_millis).map(expiry)
    }
}
