//! The command line: a file for each subcommand.

mod check;
mod child;
mod completions;
mod explain;
pub mod flags;
mod page;
mod report;
mod restore;
mod rules;
mod run;
mod sandbox;
mod scan;
mod serve;
mod servers;
mod signals;

use std::{io, process::ExitCode};

use clap::{Parser, Subcommand};

use crate::config::ConfigError;
use flags::ServeFlags;

/// The exit code for bad usage or configuration, which clap uses too.
const BAD_USAGE: u8 = 2;

/// A guardrail proxy for Redis and Valkey; without a subcommand it serves
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, max_term_width = 100)]
#[command(after_help = "A flag overrides its variable, which overrides the configuration file.\n\
    Exit codes: 0 fine, 1 findings or a failure, 2 bad usage or configuration.")]
struct Cli {
    #[command(flatten)]
    serve: ServeFlags,
    #[command(subcommand)]
    task: Option<Task>,
}

#[derive(Subcommand)]
enum Task {
    /// Validate the configuration and print the resulting policy
    Check(ServeFlags),
    /// Show what would happen to a command, and why; needs no server
    Explain(explain::ExplainFlags),
    /// List the built-in rules, or explain one
    Rules(rules::RulesFlags),
    /// Sum up audit logs or a capture of MONITOR, or find out who touched a key
    Report(report::ReportFlags),
    /// Run a command against the proxy, and fail if it breaks a rule
    Run(Box<run::RunFlags>),
    /// Show what is in Redis: key shapes by memory, the biggest keys, and keys without expiry
    Scan(scan::ScanFlags),
    /// Put deleted keys back from the undo folder
    Restore(restore::RestoreFlags),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.task {
        Some(Task::Check(flags)) => check::main(&flags),
        Some(Task::Explain(flags)) => explain::main(flags),
        Some(Task::Rules(flags)) => rules::main(&flags),
        Some(Task::Report(flags)) => report::main(flags),
        Some(Task::Run(flags)) => run::run(*flags),
        Some(Task::Scan(flags)) => scan::run(flags),
        Some(Task::Restore(flags)) => restore::run(flags),
        Some(Task::Completions { shell }) => completions::main(shell),
        None => serve::serve(cli.serve),
    };
    outcome.unwrap_or_else(|error| explain_failure(&error))
}

fn explain_failure(error: &anyhow::Error) -> ExitCode {
    if let Some(diagnostic) = error.downcast_ref::<ConfigError>() {
        anstream::eprintln!("{diagnostic}");
        return ExitCode::from(BAD_USAGE);
    }
    // A closed pipe, as from `head`, needs no message.
    let outermost = error.chain().next().and_then(|cause| cause.downcast_ref::<io::Error>());
    if outermost.is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        anstream::eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}
