//! Tells the user what is wrong and where, without showing a secret.

use std::{fmt, ops::Range, path::Path};

use annotate_snippets::{Annotation, AnnotationKind, Group, Level, Renderer, Snippet};

/// A configuration that cannot be used. It displays as the whole diagnostic.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// What is wrong with a value. It never quotes one that could hold a secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mistake {
    message: String,
    help: Option<String>,
    span: Option<Range<usize>>,
    /// The span is the name of a field about which nothing is known, so its value may be a secret.
    hides_value: bool,
}

impl Mistake {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), help: None, span: None, hides_value: false }
    }

    /// `word` is none of the `valid` ones. Names the nearest, or else all of them if they are few.
    pub fn unknown<'a>(kind: &str, word: &str, valid: impl IntoIterator<Item = &'a str>) -> Self {
        let valid: Vec<_> = valid.into_iter().collect();
        let mistake = Self::new(format!("unknown {kind} `{}`", word.escape_debug()));
        match nearest(word, valid.iter().copied()) {
            Some(nearest) => mistake.help(format!("did you mean `{nearest}`?")),
            None if valid.len() > 40 => mistake,
            None => mistake.help(format!("expected one of: {}", valid.join(", "))),
        }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    pub(super) fn or_help(self, help: &str) -> Self {
        if self.help.is_some() { self } else { self.help(help) }
    }

    /// Names the setting, for a value that has no line to show.
    pub(super) fn about(self, setting: &str) -> Self {
        Self { message: format!("{setting}: {}", self.message), ..self }
    }

    pub(super) fn at(self, span: Option<Range<usize>>) -> Self {
        Self { span, ..self }
    }

    pub(super) fn hiding_value(self, hides_value: bool) -> Self {
        Self { hides_value, ..self }
    }

    /// Shows the mistake with its line of `text`.
    pub(super) fn in_file(&self, path: &Path, text: &str) -> ConfigError {
        let Some(span) = &self.span else { return self.clone().into() };
        let start = text.floor_char_boundary(span.start.min(text.trim_end().len()));
        let line_start = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let before = &text[..line_start];
        let line = text[line_start..].lines().next().unwrap_or_default();
        let within = |at: usize| line.floor_char_boundary(at.saturating_sub(line_start));
        let marked = within(start)..within(span.end);
        let continues_string = ["\"\"\"", "'''"].iter().any(|q| before.matches(q).count() % 2 == 1);
        let unknown_from = self.hides_value.then_some(marked.end);
        let secret =
            if continues_string { Some(0..line.len()) } else { secret_part(line, unknown_from) };
        let (line, marked) = match secret {
            Some(secret) => mask(line, secret, marked),
            None => (line.to_owned(), marked),
        };
        let snippet = Snippet::source(line)
            .path(path.display().to_string())
            .line_start(before.matches('\n').count() + 1)
            .annotation(AnnotationKind::Primary.span(marked));
        self.render(Some(snippet))
    }

    fn render<'a>(&'a self, snippet: Option<Snippet<'a, Annotation<'a>>>) -> ConfigError {
        let group = Group::with_title(Level::ERROR.primary_title(&self.message))
            .elements(snippet)
            .elements(self.help.as_ref().map(|help| Level::HELP.message(help)));
        ConfigError(Renderer::plain().render(&[group]))
    }
}

impl ConfigError {
    /// The message and its place in the file, on one line.
    pub fn summary(&self) -> String {
        let mut lines = self.0.lines();
        let message = lines.next().unwrap_or_default().trim_start_matches("error: ");
        match lines.next().and_then(|line| line.trim_start().strip_prefix("--> ")) {
            Some(place) => format!("{place}: {message}"),
            None => message.to_owned(),
        }
    }
}

impl From<Mistake> for ConfigError {
    fn from(mistake: Mistake) -> Self {
        mistake.render(None)
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(f, "; {help}"))
    }
}

impl std::error::Error for Mistake {}

/// The valid word that `word` is most likely a misspelling of.
pub(super) fn nearest<'a>(word: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |valid: &str| {
        let valid = valid.to_lowercase();
        let edits = strsim::damerau_levenshtein(&word, &valid);
        let likeness = strsim::jaro_winkler(&word, &valid);
        if edits <= (valid.len() + 1) / 4 { likeness + 1.0 / (edits + 1) as f64 } else { likeness }
    };
    let scored = valid.into_iter().map(|valid| (likeness(valid), valid));
    let (likeness, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness > 0.85).then_some(best)
}

/// The part of a line that may hold a secret. The line need not be valid TOML.
fn secret_part(line: &str, unknown_from: Option<usize>) -> Option<Range<usize>> {
    let unknown = unknown_from.and_then(|end| value_after(line, end));
    let parts = [unknown, after_secret_word(line), url_login(line)];
    parts.into_iter().flatten().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

/// Whatever follows a word such as `password`, however it is spelt.
fn after_secret_word(line: &str) -> Option<Range<usize>> {
    let is_secret = |word: &str| {
        let word = word.to_ascii_lowercase();
        ["pass", "pw", "token", "secret", "auth", "apikey", "api_key", "private"]
            .iter()
            .any(|hint| word.contains(hint))
            || nearest(&word, ["password", "token"]).is_some()
    };
    let is_separator = |c: char| !c.is_alphanumeric() && c != '_';
    let mut end = 0;
    line.split_inclusive(is_separator).find(|piece| {
        end += piece.len();
        is_secret(piece.trim_end_matches(is_separator))
    })?;
    value_after(line, end)
}

fn value_after(line: &str, name_end: usize) -> Option<Range<usize>> {
    let value = line[name_end..].trim_start_matches([' ', '\t', '=', ':']);
    (!value.is_empty() && !value.starts_with(']')).then_some(line.len() - value.len()..line.len())
}

/// The part of an address before its `@`. If the `@` was forgotten, an extra colon suggests a
/// password, and this is the whole address.
fn url_login(line: &str) -> Option<Range<usize>> {
    let after = |mark: &str| line.find(mark).map(|at| at + mark.len());
    let start = after("://").or_else(|| after("\"")).or_else(|| after("'")).or(after("="))?;
    let address = &line[start..];
    let is_login_end = |&(at, _): &(usize, _)| !address[..at].ends_with(['"', '\'']) && at > 0;
    let end = address.rmatch_indices('@').find(is_login_end).map(|(at, _)| start + at);
    let has_spare_colon = address.starts_with(':') || address.matches(':').count() > 1;
    let spare_colon = has_spare_colon && line.contains("://") && !address.starts_with('[');
    Some(start..end.or(spare_colon.then_some(line.len()))?)
}

/// Replaces `secret` by stars that do not tell its length, and moves `marked` to match.
fn mask(line: &str, secret: Range<usize>, marked: Range<usize>) -> (String, Range<usize>) {
    const STARS: &str = "***";
    let moved = |at: usize, if_hidden: usize| match at {
        _ if at <= secret.start => at,
        _ if at < secret.end => secret.start + if_hidden,
        _ => at - secret.len() + STARS.len(),
    };
    let masked = [&line[..secret.start], STARS, &line[secret.end..]].concat();
    (masked, moved(marked.start, 0)..moved(marked.end, STARS.len()))
}
