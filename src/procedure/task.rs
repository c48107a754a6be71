//! Work that a procedure waits for, and that the surroundings do.

use std::sync::Arc;

use super::{Answers, KeyCopy};
use crate::guard::{Client, Script};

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
