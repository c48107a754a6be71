//! Reads the fields that `[[allow]]` and `[[rule]]` share.

use hex::FromHex;

use super::{
    Mistake, parse_network,
    table::{Parsed, TomlTable},
    units,
};
use crate::{
    command::{self, COMMANDS},
    guard::{CommandPattern, Glob, Matcher, PLACEHOLDERS, Sha},
};

/// `endpoints` are the names that the file defines.
pub fn read(entry: &mut TomlTable, endpoints: &[String]) -> Parsed<Matcher> {
    Ok(Matcher {
        commands: entry.list("command", command)?,
        keys: entry.list("key", glob)?,
        dbs: entry.list("db", units::database)?,
        scripts: entry.list("script", sha)?,
        services: entry.list("service", units::name)?,
        ..read_sender(entry, endpoints)?
    })
}

/// Reads the fields that describe a connection, which are all that a `[[service]]` may use.
pub fn read_sender(entry: &mut TomlTable, endpoints: &[String]) -> Parsed<Matcher> {
    Ok(Matcher {
        users: entry.list("user", units::line)?,
        clients: entry.list("client", |text| Ok(Glob::new(text)))?,
        addresses: entry.list("addr", parse_network)?,
        endpoints: entry.list("endpoint", |text| units::defined("endpoint", text, endpoints))?,
        ..Matcher::default()
    })
}

pub fn glob(text: &str) -> Parsed<Glob> {
    // Findings show shapes, which look like patterns and would match no key.
    let Some(placeholder) = PLACEHOLDERS.iter().find(|&placeholder| text.contains(placeholder))
    else {
        return Ok(Glob::new(text));
    };
    let pattern = PLACEHOLDERS.iter().fold(text.to_owned(), |text, each| text.replace(each, "*"));
    let escaped = placeholder.replace('}', "\\}");
    Err(Mistake::new(format!("`{placeholder}` is part of a key's shape, and matches only itself"))
        .help(format!("write {pattern:?}; for keys that hold this very text, write '{escaped}'")))
}

/// Rejects an unknown name, since a misspelt one would match nothing. A module's dotted name
/// passes.
fn command(text: &str) -> Parsed<CommandPattern> {
    let name = text.trim();
    if name.starts_with('@') {
        use CommandPattern::{Deletes, Reads, Writes};
        let classes = [("@read", &Reads), ("@write", &Writes), ("@delete", &Deletes)];
        return units::choose("class", name, &classes).cloned();
    }
    let is_in_module =
        name.contains('.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    match command::find(name) {
        Some(spec) => Ok(CommandPattern::Known(spec)),
        None if is_in_module => Ok(CommandPattern::Other(name.to_ascii_uppercase())),
        None if name.contains([',', '*']) => Err(Mistake::new("expected the name of one command")
            .help(r#"write several as a list, such as ["DEL", "UNLINK"]"#)),
        None => Err(Mistake::unknown("command", name, COMMANDS[1..].iter().map(|spec| spec.name))
            .or_help(
                "name a Redis command, a module's such as JSON.SET, @read, @write or @delete",
            )),
    }
}

fn sha(text: &str) -> Parsed<Sha> {
    Sha::from_hex(text.trim()).map_err(|_| Mistake::new("expected a script's SHA: 40 hex digits"))
}
