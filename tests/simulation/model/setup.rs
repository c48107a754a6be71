//! Which server is modelled, and its users.

#[derive(Debug, Clone, Copy)]
pub struct Setup {
    pub product: Product,
    pub access: Access,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Product {
    /// It has no conditions on PEXPIRE.
    Redis6,
    Redis7,
    /// It does not answer a failed login behind unsent replies.
    Redis8,
    Valkey,
    /// Redis 7, but RESET logs the connection in as the default user, as on Kvrocks.
    ResetLogsIn,
    /// Redis 7, but an unknown command does not abort a transaction, as on Dragonfly and Garnet.
    IgnoresUnknown,
    /// Redis 7 with HELLO renamed away.
    LacksHello,
}

/// What a new connection is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// The default user, who has no password.
    Open,
    /// Nobody, until it logs in.
    Password,
    /// [`User::App`], by its certificate. The default user has no password.
    Certificate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum User {
    Default,
    /// It may run no dangerous command, and touch no key under `secret:`.
    App,
    /// It may only read and write keys.
    Few,
    /// On Valkey, it is limited to database 1.
    Tenant,
}

impl Product {
    pub fn has_setinfo(self) -> bool {
        matches!(self, Self::Redis8 | Self::Valkey)
    }
}

impl User {
    pub const ALL: [Self; 4] = [Self::Default, Self::App, Self::Few, Self::Tenant];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|user| user.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::App => "app",
            Self::Few => "few",
            Self::Tenant => "tenant",
        }
    }

    pub fn first_password(self) -> &'static str {
        match self {
            Self::Default => "root-word",
            Self::App => "app-word",
            Self::Few => "few-word",
            Self::Tenant => "tenant-word",
        }
    }
}
