//! Finds the answers to sessions' questions and rules' probes, off the forwarding path.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    endpoint::Endpoint,
    internal::{InternalConnection, field},
};
use crate::{
    config::Upstream,
    guard::{Client, Script, ScriptName, ScriptSource},
    session::{Question, Response},
};

const LARGE_SCRIPT: usize = 64 * 1024;

/// The bounds on work that is done on the side.
pub struct Researcher {
    connections: Semaphore,
    /// Large scripts queue apart, so that they hold up no small one and little memory.
    small_analyses: Semaphore,
    large_analyses: Semaphore,
    lacks_script_show: AtomicBool,
}

impl Default for Researcher {
    fn default() -> Self {
        Self {
            connections: Semaphore::new(64),
            small_analyses: Semaphore::new(16),
            large_analyses: Semaphore::new(1),
            lacks_script_show: AtomicBool::new(false),
        }
    }
}

/// Research on behalf of one client.
pub struct Inquiry {
    pub endpoint: Arc<Endpoint>,
    pub upstream: Arc<Upstream>,
    pub client: Client,
}

impl Inquiry {
    pub async fn respond(self, question: Question) -> Response {
        match question {
            Question::Analyse(text) => Response::Script(self.analyse(text).await),
            Question::ReadBack(name) => Response::Script(self.read_back(name).await),
            Question::MayRunKeys => Response::Frame(self.keys_refusal().await.ok().flatten()),
            Question::Ask(words) => Response::Frame(self.ask(&words).await),
        }
    }

    pub async fn ask(&self, words: &[impl AsRef<[u8]>]) -> Option<OwnedFrame> {
        let (mut side, _permit) = self.connect().await.ok()?;
        side.ask(&words.iter().map(AsRef::as_ref).collect::<Vec<_>>()).await.ok()
    }

    async fn connect(&self) -> io::Result<(InternalConnection, SemaphorePermit<'_>)> {
        let permit =
            self.endpoint.researcher.connections.acquire().await.map_err(io::Error::other)?;
        Ok((
            InternalConnection::open_as(&self.endpoint.dialer, &self.upstream, &self.client)
                .await?,
            permit,
        ))
    }

    /// Redis checks the permission when it queues a command. Closing the connection discards it.
    async fn keys_refusal(&self) -> io::Result<Option<OwnedFrame>> {
        let (mut side, _permit) = self.connect().await?;
        side.require(&[b"MULTI"]).await?;
        let answer = side.ask(&[b"KEYS", b"respguard-permission-check"]).await?;
        Ok(Some(answer).filter(
            |answer| matches!(answer, OwnedFrame::Error(text) if text.starts_with("NOPERM")),
        ))
    }

    async fn analyse(&self, text: Box<[u8]>) -> Arc<Script> {
        let (endpoint, researcher) = (self.endpoint.clone(), &self.endpoint.researcher);
        let queue = if text.len() > LARGE_SCRIPT {
            &researcher.large_analyses
        } else {
            &researcher.small_analyses
        };
        let _permit = queue.acquire().await;
        let analysis = tokio::task::spawn_blocking(move || {
            endpoint.sessions.scripts.resolve(&ScriptSource::Text(&text), Instant::now)
        });
        analysis
            .await
            .unwrap_or_else(|_| Arc::new(Script::unseen(&ScriptName::Function(Box::default()))))
    }

    /// What cannot be read back is remembered as such, so that the next call costs one look-up.
    async fn read_back(&self, name: ScriptName) -> Arc<Script> {
        let (scripts, now) = (&self.endpoint.sessions.scripts, Instant::now());
        match &name {
            ScriptName::Sha(sha) => self.read_script(sha).await,
            ScriptName::Function(_) => self.read_libraries().await,
        };
        let script = scripts
            .get(&name, now)
            .map_or_else(|| Arc::new(Script::unseen(&name)), |(script, _)| script);
        scripts.insert(name, script.clone(), now);
        script
    }

    async fn read_script(&self, sha: &[u8]) -> Option<()> {
        let lacks_show = &self.endpoint.researcher.lacks_script_show;
        if lacks_show.load(Relaxed) {
            return None;
        }
        let (mut side, _permit) = self.connect().await.ok()?;
        if field(&side.ask(&[b"HELLO"]).await.ok()?, "server")?.as_str() == Some("redis") {
            lacks_show.store(true, Relaxed);
        } else if let OwnedFrame::BulkString(text) =
            side.ask(&[b"SCRIPT", b"SHOW", hex::encode(sha).as_bytes()]).await.ok()?
        {
            self.analyse(text.into()).await;
        }
        Some(())
    }

    async fn read_libraries(&self) -> Option<()> {
        let OwnedFrame::Array(libraries) = self.ask(&["FUNCTION", "LIST", "WITHCODE"]).await?
        else {
            return None;
        };
        for code in
            libraries.iter().filter_map(|library| field(library, "library_code")?.as_bytes())
        {
            let library = self.analyse(code.into()).await;
            self.endpoint.sessions.scripts.insert_functions(&library, Instant::now());
        }
        Some(())
    }
}
