//! The scripts and functions that are known, by SHA or by name.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use quick_cache::{Weighter, sync::Cache};

use crate::{
    guard::{Script, ScriptName, ScriptSource},
    lua,
};

/// The scripts seen lately, in at most about 16 MB.
#[derive(Debug)]
pub struct Scripts(Cache<ScriptName, (Arc<Script>, Instant), BySize>);

impl Scripts {
    /// A function can be replaced by a route that the proxy does not see, and what could not be
    /// read back once may be the next time.
    const READ_BACK_AFTER: Duration = Duration::from_secs(60);

    /// Junk takes a Lua parser quadratic time. A real script takes a few milliseconds.
    const ANALYSIS_BUDGET: Duration = Duration::from_secs(1);

    /// The script as far as it can be known without a server. New text is analysed, which can take
    /// long, so call this off the worker.
    pub fn resolve(&self, source: &ScriptSource, clock: impl Fn() -> Instant) -> Arc<Script> {
        let (name, start) = (source.name(), clock());
        let script = Arc::new(match (self.get(&name, start), source, &name) {
            (Some((known, _)), ..) if !known.is_unseen() => return known,
            (_, ScriptSource::Text(text), ScriptName::Sha(sha)) => Script::new(
                Some(*sha),
                lua::analyse(text, &mut || clock() > start + Self::ANALYSIS_BUDGET),
            ),
            _ => Script::unseen(&name),
        });
        self.insert(name, script.clone(), start);
        script
    }

    /// The script, and whether it is time to read it back from the server again.
    pub fn get(&self, name: &ScriptName, now: Instant) -> Option<(Arc<Script>, bool)> {
        let (script, since) = self.0.get(name)?;
        let may_change = matches!(name, ScriptName::Function(_)) || script.is_unseen();
        Some((script, may_change && now.saturating_duration_since(since) > Self::READ_BACK_AFTER))
    }

    pub fn insert(&self, name: ScriptName, script: Arc<Script>, now: Instant) {
        self.0.insert(name, (script, now));
    }

    /// Records that the server holds this library.
    pub fn insert_functions(&self, library: &Script, now: Instant) {
        for (name, function) in &library.functions {
            self.insert(name.clone(), function.clone(), now);
        }
    }

    /// Records that the server holds these libraries and no others.
    pub fn replace_functions(&self, libraries: &[Arc<Script>], now: Instant) {
        let is_held = |name: &ScriptName| {
            libraries.iter().any(|library| library.functions.iter().any(|(held, _)| held == name))
        };
        self.0.retain(|name, _| matches!(name, ScriptName::Sha(_)) || is_held(name));
        libraries.iter().for_each(|library| self.insert_functions(library, now));
    }

    pub fn forget_functions(&self) {
        self.0.retain(|name, _| matches!(name, ScriptName::Sha(_)));
    }
}

impl Default for Scripts {
    fn default() -> Self {
        Self(Cache::with_weighter(4096, 16 << 20, BySize))
    }
}

#[derive(Debug, Clone)]
struct BySize;

impl Weighter<ScriptName, (Arc<Script>, Instant)> for BySize {
    fn weight(&self, _: &ScriptName, (script, _): &(Arc<Script>, Instant)) -> u64 {
        script.weight()
    }
}
