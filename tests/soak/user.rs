//! The server's users.

#[derive(Clone, Copy, PartialEq)]
pub struct User {
    pub name: &'static str,
    pub rights: &'static str,
}

/// Most clients are this user's. Its password is the one that changes.
pub const SHOP: User = User { name: "shop", rights: "+@all" };

/// It alone sends WAIT, since that keeps all of a user's writes off the lanes.
pub const BILLING: User = User { name: "billing", rights: "+@all" };

/// Some of the proxy's internal commands fail for these two.
pub const NARROW: User = User { name: "narrow", rights: "+@all -info -config -slowlog" };
pub const APP: User = User { name: "app", rights: "+@all -@dangerous" };

pub const USERS: [User; 4] = [SHOP, BILLING, NARROW, APP];

impl User {
    pub fn password(self, rotations: u64) -> String {
        format!("{}-pw-{}", self.name, if self == SHOP { rotations } else { 0 })
    }
}
