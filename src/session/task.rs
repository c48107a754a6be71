//! Work that a session waits for, and that its surroundings do.

use std::{rc::Rc, sync::Arc};

use super::{Session, lookup::Lookup};
use crate::guard::{Client, Script};

/// The session takes no request until it has the [`TaskResult`].
pub enum Task {
    /// Run this session until it ends, and take its result.
    LookUp(Box<Session>),
    /// Analyse this Lua, off the worker.
    AnalyseScript(Box<[u8]>),
    /// Analyse these libraries, and record that the server holds their functions.
    AnalyseLibraries(Vec<Box<[u8]>>),
    /// Write these to the undo store.
    Save(Box<Client>, Vec<KeyCopy>),
}

pub enum TaskResult {
    LookedUp(Rc<Lookup>),
    Analysed(Option<Arc<Script>>),
    Saved(Result<(), String>),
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
