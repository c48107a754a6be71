//! Starts what a router cannot do itself. Each result comes back to the worker by mail.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use super::{
    backend::Backend,
    endpoint::Endpoint,
    environment::Environment,
    mailbox::{Mailbox, Message},
    own_login::Functions,
    stream::is_local,
};
use crate::{
    config::Upstream,
    guard::{Client, Script, ScriptName, ScriptSource},
    lua,
    procedure::libraries,
    resp::Reply,
    session::{KeyCopy, Task},
    undo::{ANY_DB, Record},
    upstream::ConnectionId,
};

/// One server of one worker.
#[derive(Clone)]
pub struct Tasks {
    pub env: Arc<Environment>,
    pub backend: Arc<Backend>,
    pub upstream: Arc<Upstream>,
    pub mailbox: Arc<Mailbox>,
    /// The server's position in the worker's list.
    pub server: usize,
}

/// Tells the worker that an analysis has ended, even if it has ended in a panic.
struct AnalysisResult {
    mailbox: Arc<Mailbox>,
    server: usize,
    client: u64,
    script: Option<Arc<Script>>,
}

impl Tasks {
    pub fn dial(&self, connection: ConnectionId) {
        let (endpoint, upstream) = (self.backend.endpoint.clone(), self.upstream.clone());
        let (mailbox, server) = (self.mailbox.clone(), self.server);
        self.env.background.spawn(async move {
            let dialed = endpoint.dialer.dial(&upstream).await;
            let outcome =
                dialed.and_then(|(stream, peer)| Ok((stream.into_socket()?, is_local(peer))));
            mailbox.send(Message::Dialed { server, connection, outcome });
        });
    }

    pub fn run(&self, client: u64, task: Task) {
        match task {
            Task::AnalyseScript(text) => self.analyse(client, vec![text], false, None),
            Task::AnalyseLibraries(texts) => self.analyse(client, texts, true, None),
            Task::Save(client, copies) => self.save(&client, &copies),
            Task::ReadFunctions => self.read_functions(client),
        }
    }

    /// Without a new reading, the client goes by what the proxy already knows.
    fn read_functions(&self, client: u64) {
        let this = self.clone();
        self.env.background.spawn(async move {
            let Endpoint { own_login, refusals, .. } = &*this.backend.endpoint;
            if let Some(login) = own_login
                && let Some(functions) = login.read_functions(&this.upstream, refusals).await
            {
                this.analyse(
                    client,
                    libraries(&Reply::new(&functions.list)),
                    true,
                    Some(functions),
                );
            } else {
                this.mailbox.send(Message::Analysed { server: this.server, client, script: None });
            }
        });
    }

    /// `source` is kept until the analysis has ended.
    fn analyse(
        &self,
        client: u64,
        texts: Vec<Box<[u8]>>,
        are_libraries: bool,
        source: Option<Functions>,
    ) {
        let endpoint = self.backend.endpoint.clone();
        let unchecked =
            (!are_libraries).then(|| Script::unseen(&ScriptName::Function(Box::default())));
        let (mailbox, server) = (self.mailbox.clone(), self.server);
        let mut result =
            AnalysisResult { mailbox, server, client, script: unchecked.map(Arc::new) };
        self.env.background.analyse(texts.iter().any(|text| lua::is_large(text)), move || {
            let (scripts, result) = (&endpoint.sessions.scripts, &mut result);
            let analyse = |text: &[u8]| scripts.resolve(&ScriptSource::Text(text), Instant::now);
            let analysed: Vec<_> = texts.iter().map(|text| analyse(text)).collect();
            match are_libraries {
                true => scripts.replace_functions(&analysed, Instant::now()),
                false => result.script = analysed.into_iter().next(),
            }
            drop(source);
        });
    }

    fn save(&self, client: &Client, copies: &[KeyCopy]) {
        let Some(store) = &self.env.undo else { return };
        let text =
            |text: &'_ Option<Arc<str>>| text.as_deref().unwrap_or_default().as_bytes().to_vec();
        let [endpoint, user, name, service] =
            [&client.endpoint, &client.user, &client.name, &client.service].map(text);
        let address = client.address.map(|address| address.to_string()).unwrap_or_default();
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let who = Record {
            time: now.as_millis() as i64,
            micros: (now.subsec_micros() % 1000) as u16,
            endpoint: &endpoint,
            user: &user,
            name: &name,
            service: &service,
            address: address.as_bytes(),
            ..Record::default()
        };
        let mut batch = Vec::new();
        for &KeyCopy { kind, command, db, ref key, ref payload, expires_at, until } in copies {
            let (db, command) = (db.unwrap_or(ANY_DB), command.as_bytes());
            Record { db, key, payload, expires_at, command, kind, until, ..who }.encode(&mut batch);
        }
        let (mailbox, server, client) = (self.mailbox.clone(), self.server, client.id);
        store.append(batch, move |outcome| {
            mailbox.send(Message::Saved {
                server,
                client,
                outcome: outcome.map_err(|error| error.to_string()),
            })
        });
    }
}

impl Drop for AnalysisResult {
    fn drop(&mut self) {
        let Self { server, client, .. } = *self;
        self.mailbox.send(Message::Analysed { server, client, script: self.script.take() });
    }
}
