//! Notices a changed file by reading it again, which also works when a symlink is swapped.

use super::{Config, ConfigError, Mistake, Source};

/// A writer may be halfway through, so a text is loaded only after this many polls in a row return
/// it.
const STEADY_POLLS: u32 = 2;
/// A file that lacks its last lines may still be being written, so it needs more polls.
const STEADY_POLLS_IF_SHORTENED: u32 = 6;

type Reading = Result<String, ConfigError>;

#[derive(Debug)]
pub struct Watcher {
    source: Source,
    in_force: String,
    /// The last reading that was acted on, good or bad.
    handled: Reading,
    latest: Reading,
    times_seen: u32,
}

impl Watcher {
    /// Call this before the first [`Source::load`], so that no edit falls between the two.
    pub fn new(mut source: Source) -> Self {
        // A pipe can be read only once.
        source.file.take_if(|file| !file.is_file());
        let latest = source.read();
        let in_force = latest.clone().unwrap_or_default();
        Self { source, in_force, handled: latest.clone(), latest, times_seen: 0 }
    }

    /// Returns the configuration once after each change of the file. With `force`, the user says
    /// that the file is complete, so it is returned at once, changed or not.
    pub fn poll(&mut self, force: bool) -> Option<Result<Config, ConfigError>> {
        self.source.file.as_ref()?;
        let reading = self.source.read();
        self.times_seen =
            if reading == self.latest { self.times_seen.saturating_add(1) } else { 1 };
        self.latest = reading;
        let needed = match self.missing_end() {
            Some(_) => STEADY_POLLS_IF_SHORTENED,
            None => STEADY_POLLS,
        };
        if !force && (self.latest == self.handled || self.times_seen < needed) {
            return None;
        }
        self.handled = self.latest.clone();
        Some(self.adopt(force))
    }

    fn adopt(&mut self, force: bool) -> Result<Config, ConfigError> {
        let text = self.latest.clone()?;
        if text.trim_matches(['\u{feff}', ' ', '\t', '\r', '\n']).is_empty() {
            let empty = Mistake::new("the configuration file is empty");
            return Err(empty.help(r#"to go back to the defaults, write mode = "enforce""#).into());
        }
        let breaks_line = |lost: &str| !text.ends_with('\n') && !lost.starts_with(['\r', '\n']);
        if !force && self.missing_end().is_some_and(breaks_line) {
            let cut = Mistake::new("the configuration file is cut off in the middle of a line");
            return Err(cut.help("if it is complete, end it with a newline or send SIGHUP").into());
        }
        let config = self.source.parse(&text)?;
        self.in_force = text;
        Ok(config)
    }

    /// The text that was removed, if the file is now a prefix of the text in force.
    fn missing_end(&self) -> Option<&str> {
        let text = self.latest.as_deref().ok()?;
        self.in_force.strip_prefix(text).filter(|lost| !lost.trim().is_empty())
    }
}
