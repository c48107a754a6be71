//! Work that a procedure waits for, and that the surroundings do.

use std::sync::Arc;

use super::Answers;
use crate::{
    guard::{Client, Script},
    resp::Reply,
};

pub enum Task {
    /// Analyse this Lua, off the worker.
    AnalyseScript(Box<[u8]>),
    /// Analyse these libraries, and record that the server holds their functions.
    AnalyseLibraries(Vec<Box<[u8]>>),
    /// Read the libraries with the proxy's own login, and then do the same.
    ReadFunctions,
    /// Write these to the undo store.
    Save(Box<Client>, Vec<KeyCopy>),
}

pub enum TaskResult {
    /// With the script, if the task was to analyse one.
    Analysed(Option<Arc<Script>>),
    Saved(Result<(), String>),
    /// The replies to commands that a second connection has carried.
    Answered(Answers),
}

#[derive(Debug)]
pub struct KeyCopy {
    pub command: &'static str,
    pub db: u32,
    pub key: Box<[u8]>,
    /// As DUMP gives it.
    pub payload: Box<[u8]>,
    /// In milliseconds since the Unix epoch.
    pub expires_at: Option<i64>,
}

impl KeyCopy {
    /// From the replies to DUMP and PTTL, at this Unix time. `None` if the key does not exist.
    pub(super) fn from_replies(
        (command, db, key): (&'static str, u32, Box<[u8]>),
        (dump, ttl): (Option<Reply>, Option<Reply>),
        now: i64,
    ) -> Option<Self> {
        let (payload, ttl) = (dump?.bulk()?.into(), ttl?.integer().filter(|&ttl| ttl >= -1)?);
        let expires_at = (ttl >= 0).then(|| now.saturating_add(ttl));
        Some(Self { command, db, key, payload, expires_at })
    }
}
