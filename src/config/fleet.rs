//! The `[fleet]` section.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Mistake, Overrides, Upstream,
    address::{parse_upstream, split_login},
    endpoint,
    table::{Parsed, TomlTable},
    units,
};
use crate::guard::Credentials;

const PASSWORD_VARIABLE: &str = "RESPGUARD_FLEET_PASSWORD";

#[derive(Debug, Clone, PartialEq)]
pub struct FleetConfig {
    pub store: Upstream,
    /// Tells apart the fleets that share a store.
    pub name: String,
    pub login: Option<Arc<Credentials>>,
    /// Trusted for the store, instead of the system's roots.
    pub ca: Option<PathBuf>,
}

pub fn read(table: &mut TomlTable, overrides: &Overrides, folder: &Path) -> Parsed<FleetConfig> {
    let password = overrides.passwords.iter().find(|(name, _)| name == PASSWORD_VARIABLE);
    Ok(FleetConfig {
        store: table.require("store", |text| store(text, folder))?,
        name: table.get("name", units::name)?.unwrap_or_else(|| "default".into()),
        login: endpoint::login(table, password.map(|(_, password)| password.clone()))?,
        ca: table.get("ca", |text| units::file(text, folder))?,
    })
}

fn store(text: &str, folder: &Path) -> Parsed<Upstream> {
    let (_, login) = split_login(text);
    if login.user.is_some() || login.password.is_some() {
        return Err(Mistake::new("this address must not hold a user or a password")
            .help(format!("set {PASSWORD_VARIABLE}, and `user` under [fleet]")));
    }
    if login.db.is_some_and(|db| db != 0) {
        return Err(Mistake::new("this address must not name a database")
            .help("set `name` under [fleet] to keep several fleets apart in one store"));
    }
    let store = parse_upstream(text)?;
    Ok(Upstream { address: store.address.relative_to(folder), ..store })
}

impl FleetConfig {
    /// The store's address, which never holds a password.
    pub fn url(&self) -> String {
        format!("{}{}", if self.store.tls { "rediss://" } else { "" }, self.store.address)
    }
}
