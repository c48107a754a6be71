//! Tries each command that respguard needs, in a form that changes nothing.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, anyhow};

use super::{
    Servers,
    connection::{AdminConnection, error_text},
};
use crate::{
    config::{Config, Topology},
    guard::{Credentials, Glob},
    observe::{
        needs::{
            self, Impairment, InternalCommand, Refusal, State,
            table::{self, ABSENT_KEY},
        },
        printable,
    },
};

pub struct Diagnosis {
    /// Such as "redis 8.8.0".
    pub version: String,
    pub user: Arc<str>,
    pub is_cluster: bool,
    /// Why the proxy's own login does not work at all.
    pub own_login_fault: Option<String>,
    /// Also those of features that are not in use.
    pub impairments: Vec<Impairment>,
}

/// The refused commands, by name.
type Refused = BTreeMap<&'static str, Refusal>;

/// One login's connection to one server.
struct Examiner<'a> {
    servers: &'a Servers,
    node: usize,
    login: Option<&'a Credentials>,
    db: u32,
    connection: Option<AdminConnection>,
    /// No key has this in its name.
    token: String,
}

/// Examines every primary, since each has an ACL of its own. `servers` has the app's login.
pub async fn examine(servers: &Servers, config: &Config, db: u32) -> anyhow::Result<Diagnosis> {
    let endpoint = &config.server.endpoints[0];
    let own_login = endpoint.login.as_deref();
    let (user, mut own_login_fault) = (user_of(servers.login()), None);
    let (mut refused, mut impairments) = (Refused::new(), Vec::new());
    for node in 0..servers.count() {
        let mut app = Examiner::new(servers, node, servers.login(), db);
        let mut refused_here = app.try_all(InternalCommand::all()).await?;
        if own_login.is_some() {
            let checks = || InternalCommand::all().filter(|command| command.takes_own_login);
            match Examiner::new(servers, node, own_login, 0).try_all(checks()).await {
                Ok(also_refused) => checks()
                    .filter(|check| !also_refused.contains_key(check.name))
                    .for_each(|check| _ = refused_here.remove(check.name)),
                Err(error) => own_login_fault = Some(format!("{error:#}")),
            }
        }
        refused.extend(refused_here);
        impairments.extend(app.slow_log_is_off().await?);
        impairments.extend(Examiner::new(servers, node, None, 0).prevents_reuse().await?);
        impairments.extend(app.is_read_only().await?);
        let undo = config.server.undo.iter();
        for pattern in undo.flat_map(|undo| undo.keys.iter().chain(&undo.changes)) {
            impairments.extend(app.key_rights(pattern).await?);
        }
    }
    let by_table = needs::impairments(&config.policy, &user, |it| refused.get(it.name).copied());
    impairments.extend(by_table.into_iter().filter(|it| it.features != [table::NODE_LIST]));
    if servers.is_cluster() {
        impairments.extend(node_list(servers, config).await);
    }
    let version = Examiner::new(servers, 0, servers.login(), db).version().await?;
    Ok(Diagnosis { version, user, is_cluster: servers.is_cluster(), own_login_fault, impairments })
}

/// The proxy never asks for the nodes with a client's login.
async fn node_list(servers: &Servers, config: &Config) -> Option<Impairment> {
    let endpoint = &config.server.endpoints[0];
    let login = match &endpoint.topology {
        Topology::Cluster(cluster) => cluster.login.as_deref().or(endpoint.login.as_deref()),
        _ => endpoint.login.as_deref(),
    };
    let commands = InternalCommand::all().filter(|command| command.name.starts_with("CLUSTER"));
    let outcome = Examiner::new(servers, 0, login, 0).try_all(commands).await;
    let refusal = |command: &InternalCommand| match &outcome {
        Ok(refused) => refused.get(command.name).copied(),
        Err(_) => Some(Refusal::Unknown),
    };
    let mut impairments = needs::impairments(&config.policy, &user_of(login), refusal).into_iter();
    let mut impairment = impairments.find(|it| it.features == [table::NODE_LIST])?;
    impairment.takes_own_login = false;
    match (outcome, login) {
        (Err(_), None) => impairment.reason = "the proxy has no login of its own".into(),
        (Err(error), Some(_)) => impairment.reason = format!("{error:#}"),
        (Ok(_), _) => {}
    }
    Some(impairment)
}

pub fn user_of(login: Option<&Credentials>) -> Arc<str> {
    login.map_or("default".into(), |login| String::from_utf8_lossy(&login.user).into())
}

impl<'a> Examiner<'a> {
    fn new(servers: &'a Servers, node: usize, login: Option<&'a Credentials>, db: u32) -> Self {
        let token = format!("respguard-doctor-{:032x}", fastrand::u128(..));
        Self { servers, node, login, db, connection: None, token }
    }

    async fn try_all(
        &mut self,
        commands: impl Iterator<Item = &'static InternalCommand>,
    ) -> anyhow::Result<Refused> {
        let commands: BTreeMap<_, _> = commands.map(|command| (command.name, command)).collect();
        let (mut refused, key) = (Refused::new(), self.token.clone());
        for (name, command) in commands {
            let error = self.try_on(command, &key).await?;
            anyhow::ensure!(!error.starts_with("NOAUTH"), "the server needs a login");
            refused.extend(Refusal::of(&error).map(|refusal| (name, refusal)));
            if matches!(name, "MULTI" | "RESET") {
                self.connection = None;
            }
        }
        Ok(refused)
    }

    /// Only a user who may run CONFIG GET can tell.
    async fn slow_log_is_off(&mut self) -> anyhow::Result<Option<Impairment>> {
        for (setting, off) in [("slowlog-log-slower-than", "-1"), ("slowlog-max-len", "0")] {
            let replies =
                self.connect().await?.call(&[b"CONFIG", b"GET", setting.as_bytes()]).await?;
            if replies.first().field(setting).and_then(|it| it.bulk()) == Some(off.as_bytes()) {
                let reason = format!("the server's {setting} is {off}");
                return Ok(Some(self.turned_off("slow-command", reason, None)));
            }
        }
        Ok(None)
    }

    /// After RESET, the proxy checks a connection with CLIENT INFO, unless that needs a login.
    async fn prevents_reuse(&mut self) -> anyhow::Result<Option<Impairment>> {
        let refusal = Refusal::of(&self.error_of(&["CLIENT", "INFO"]).await?);
        let acl = (refusal == Some(Refusal::NotAllowed)).then(|| "+client|info".into());
        let reason = "the server refuses CLIENT INFO to user default".into();
        Ok(refusal.map(|_| self.turned_off(table::REUSE, reason, acl)))
    }

    async fn is_read_only(&mut self) -> anyhow::Result<Option<Impairment>> {
        let error = self.try_on(table::RESTORE_KEY, &self.token.clone()).await?;
        let impairment = || Impairment {
            loss: "Restore to the primary.",
            ..self.turned_off(table::RESTORE, "the server is a replica".into(), None)
        };
        Ok(error.starts_with("READONLY").then(impairment))
    }

    /// Whether the user's key patterns allow a copy and a restore of the keys that undo protects.
    async fn key_rights(&mut self, pattern: &Glob) -> anyhow::Result<Vec<Impairment>> {
        let key = pattern.to_string().replace('*', &self.token);
        if !key.contains(&self.token) || !pattern.matches(key.as_bytes()) {
            return Ok(Vec::new());
        }
        let may_delete = !self.error_of(&["DEL", &key]).await?.starts_with("NOPERM");
        let mut found = Vec::new();
        for (feature, command, verb, matters) in [
            (table::UNDO, table::DUMP, "read", may_delete),
            (table::RESTORE, table::RESTORE_KEY, "write", true),
        ] {
            let error = self.try_on(command, &key).await?;
            if matters && error.starts_with("NOPERM") && Refusal::of(&error).is_none() {
                let user = user_of(self.login);
                let reason = format!("user {} may not {verb} the keys {pattern}", printable(&user));
                found.push(self.turned_off(feature, reason, Some(format!("~{pattern}"))));
            }
        }
        Ok(found)
    }

    async fn version(&mut self) -> anyhow::Result<String> {
        let replies = self.connect().await?.call(&[b"HELLO"]).await?;
        let field = |name| Some(replies.first().field(name)?.bulk()?.escape_ascii().to_string());
        let words: Option<Vec<_>> = ["server", "version"].into_iter().map(field).collect();
        Ok(words.map_or("unknown".into(), |words| words.join(" ")))
    }

    /// A feature that is off for a reason other than a refused command, with the same loss.
    fn turned_off(&self, feature: &'static str, reason: String, acl: Option<String>) -> Impairment {
        let need = table::NEEDS.iter().find(|need| need.features == [feature]);
        Impairment {
            features: vec![feature],
            state: State::Off,
            user: user_of(self.login),
            reason,
            loss: need.map_or("", |need| need.loss),
            acl: acl.into_iter().collect(),
            takes_own_login: false,
        }
    }

    async fn try_on(&mut self, command: &InternalCommand, key: &str) -> anyhow::Result<String> {
        let arguments =
            command.trial.iter().map(|&word| if word == ABSENT_KEY { key } else { word });
        self.error_of(&command.name.split(' ').chain(arguments).collect::<Vec<_>>()).await
    }

    /// The text of the error reply, which is empty after a success.
    async fn error_of(&mut self, words: &[&str]) -> anyhow::Result<String> {
        let bytes: Vec<_> = words.iter().map(|word| word.as_bytes()).collect();
        let address = self.servers.address(self.node);
        let replies = self.connect().await?.call(&bytes).await;
        let replies = replies.with_context(|| format!("{address} did not answer {}", words[0]))?;
        Ok(if replies.first().is_error() { error_text(replies.first()) } else { String::new() })
    }

    async fn connect(&mut self) -> anyhow::Result<&mut AdminConnection> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.servers.connect_with(self.node, self.login).await?,
        };
        let db = self.db;
        connection.select(db).await?.map_err(|error| anyhow!("cannot select db {db}: {error}"))?;
        Ok(self.connection.insert(connection))
    }
}
