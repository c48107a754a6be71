//! With TEST_FEW_RIGHTS set, each server is set up as a managed one is. Every user loses
//! `@dangerous` and CONFIG is renamed, and only [`Server::connect`] gets round both.

use std::{cell::Cell, env};

use super::{Server, Wire};

const OPERATOR: &str = "operator operators-password";

thread_local! {
    static NEEDS_ALL: Cell<bool> = const { Cell::new(false) };
}

/// Call first in a test that is about dangerous commands, or about a feature that needs them.
/// The servers that this thread starts then keep all their users' rights.
pub fn needs_all_rights() {
    NEEDS_ALL.set(true);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rights {
    All,
    Few,
}

impl Rights {
    pub fn of_this_test() -> Self {
        let are_few = env::var_os("TEST_FEW_RIGHTS").is_some() && !NEEDS_ALL.get();
        if are_few { Self::Few } else { Self::All }
    }

    /// Lines for redis.conf. A replica logs in as the operator, since PSYNC is dangerous.
    pub(super) fn settings(self) -> &'static str {
        match self {
            Self::All => "",
            Self::Few => {
                "user operator on >operators-password ~* &* +@all\n\
                 masteruser operator\nmasterauth operators-password\n\
                 rename-command CONFIG operators-config\n"
            }
        }
    }

    pub(super) fn apply_to_users(self, server: &Server) {
        if self == Self::All {
            return;
        }
        let mut operator = server.connect();
        let users = operator.call("ACL USERS");
        for user in users.split('¶').skip(2).step_by(2).filter(|&user| user != "operator") {
            assert_eq!(operator.call(&format!("ACL SETUSER {user} -@dangerous")), "+OK¶");
        }
    }

    pub(super) fn connect_operator(self, address: &str) -> Wire {
        let mut wire = Wire::connect(address);
        if self == Self::Few {
            assert_eq!(wire.call(&format!("AUTH {OPERATOR}")), "+OK¶");
            wire.translate = for_operator;
        }
        wire
    }
}

/// Tests log their operator in with the default user's password, and know CONFIG by that name.
/// MIGRATE logs in to its target, where it needs RESTORE.
fn for_operator(line: &str) -> String {
    match line.split_once(' ') {
        Some(("CONFIG", rest)) => format!("operators-config {rest}"),
        Some(("MIGRATE", _)) => format!("{line} AUTH2 {OPERATOR}"),
        Some(("AUTH", password)) if !password.contains(' ') => format!("AUTH {OPERATOR}"),
        _ => line.into(),
    }
}
