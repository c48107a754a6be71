//! `respguard rules`: lists the built-in rules, explains one, or writes their reference page.

use std::{
    fmt,
    io::{self, Write},
    process::ExitCode,
};

use clap::Args;

use super::page::{TextPage, coloured, dimmed};
use crate::{
    config::{Mistake, units::show_value},
    guard::{Action, Rule, Setting, Value, rules},
};

#[derive(Args)]
pub struct RulesFlags {
    /// The rule to explain
    #[arg(value_name = "ID", value_parser = find)]
    rule: Option<&'static Rule>,

    /// Print docs/rules.md
    #[arg(long, hide = true, conflicts_with = "rule")]
    markdown: bool,
}

pub fn run(flags: &RulesFlags) -> anyhow::Result<ExitCode> {
    match flags.rule {
        Some(rule) => explanation(rule).print()?,
        None if flags.markdown => write!(io::stdout(), "{}", fmt::from_fn(reference))?,
        None => list().print()?,
    }
    Ok(ExitCode::SUCCESS)
}

fn find(id: &str) -> Result<&'static Rule, Mistake> {
    rules::find(&id.to_ascii_lowercase())
        .ok_or_else(|| Mistake::unknown("rule", id, rules::ALL.iter().map(|rule| rule.id)))
}

fn list() -> TextPage {
    let row =
        |rule: &&Rule| [rule.id.into(), coloured(rule.default, rule.default), rule.summary.into()];
    let header = ["rule", "default", "acts on"].map(dimmed);
    let mut page = TextPage::default();
    page.table([header].into_iter().chain(rules::ALL.iter().map(row)));
    page.gap();
    page.paragraph(0, "`respguard rules ID` explains one; `respguard check` shows those in force.");
    page
}

fn explanation(rule: &Rule) -> TextPage {
    let mut page = TextPage::default();
    page.heading(rule.id);
    page.facts([
        ("acts on", rule.summary.into()),
        ("harm", rule.harm.into()),
        ("fix", rule.fix.into()),
        ("actions", actions(rule)),
    ]);
    if !rule.details.is_empty() {
        page.gap();
        page.paragraph(2, rule.details);
    }
    for (title, text) in [("Given", rule.example_config), ("Bad", rule.bad), ("Good", rule.good)] {
        if !text.is_empty() {
            page.heading(title);
            page.verbatim(2, text);
        }
    }
    page.heading("Configuration, with its defaults");
    page.verbatim(2, fmt::from_fn(|f| default_table(f, rule)));
    page
}

fn reference(f: &mut fmt::Formatter) -> fmt::Result {
    f.write_str(INTRODUCTION)?;
    for Rule { id, default, summary, .. } in rules::ALL {
        writeln!(f, "| [`{id}`](#{id}) | {default} | {} |", summary.replace('|', "\\|"))?;
    }
    for rule in rules::ALL {
        let Rule { id, summary, harm, fix, details, example_config, bad, good, .. } = rule;
        write!(f, "\n## {id}\n\n{summary}.\n\n**Harm.** {harm}\n\n**Fix.** {fix}\n\n")?;
        if !details.is_empty() {
            write!(f, "{details}\n\n")?;
        }
        if !example_config.is_empty() {
            write!(f, "Given:\n\n```toml\n{example_config}\n```\n\n")?;
        }
        write!(f, "Bad:\n\n```text\n{bad}\n```\n\nGood:\n\n```text\n{good}\n```\n\n")?;
        write!(f, "Actions: {}.\n\n```toml\n", actions(rule))?;
        default_table(f, rule)?;
        f.write_str("\n```\n")?;
    }
    Ok(())
}

const INTRODUCTION: &str = "\
<!-- `make docs` writes this page from src/guard/rules. -->

# Rules

Each rule has one action. `warn` reports a finding and changes nothing. `rewrite` does the same job in a
safe way. `block` answers with an error such as `-NOPERM respguard[flush]: ...`; the connection stays
open, and a transaction is aborted. [Configuration](configuration.md) shows how to set actions, make
exceptions and add your own rules. `respguard rules ID` prints the same text in a terminal.

The rules use four terms:

- A *finding* is a report that a rule has acted, with the harm and the fix. Repeats are counted in one finding.
- A *sender* is the app that sent a command: its [service](configuration.md#services), or else its address and user.
  Findings are also [split by client name](monitoring.md#findings).
- A *[key shape](audit.md#key-shapes)* is a key with its variable parts replaced, such as `user:{id}:cart`.
- A *walk* is the series of SCAN commands that the proxy sends instead of KEYS.

The examples have one command on each line, as `redis-cli` takes it, and a short notation for traffic:

| Notation | Meaning |
|---|---|
| `100 times: ...` | One client sends the command 100 times |
| `10 clients: ...` | Each of 10 clients sends it once |
| `150 connections: ...` | 150 connections each send it once, and close |
| `for 5s: ...` | One client keeps sending it for 5 seconds |
| `on the server: ...` | It goes straight to Redis, not through the proxy |
| `meanwhile: ...` | Another app keeps sending it until the example ends |
| `wait 1s` | The clients stay connected and send nothing |
| `{n}` | The number of the repetition or client: 1, 2, 3 and so on |
| `{5..9}` | A number in that range, each in turn |
| `{2mb}` | A value of that size |

The built-in rules:

| Rule | Default | Acts on |
|---|---|---|
";

fn actions(rule: &Rule) -> String {
    let name = |&action: &Action| {
        format!("{action}{}", if action == rule.default { " (default)" } else { "" })
    };
    [Action::Off].iter().chain(rule.actions).map(name).collect::<Vec<_>>().join(", ")
}

/// The rule's table in TOML, without a final newline.
fn default_table(f: &mut fmt::Formatter, rule: &Rule) -> fmt::Result {
    let assignment = |setting: &Setting| match setting.default {
        Value::Count(count) => format!("{} = {count}", setting.name),
        value => format!("{} = \"{}\"", setting.name, show_value(value)),
    };
    let width = rule.settings.iter().map(|setting| assignment(setting).len()).max().unwrap_or(0);
    write!(f, "[rules.{}]\naction = \"{}\"", rule.id, rule.default)?;
    rule.settings
        .iter()
        .try_for_each(|setting| write!(f, "\n{:width$}  # {}", assignment(setting), setting.about))
}
