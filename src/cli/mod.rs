//! The command line: a file for each subcommand.

mod check;
mod child;
mod completions;
mod doctor;
mod drills;
mod explain;
mod flags;
mod log;
mod page;
mod parse;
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
    command: Option<CliCommand>,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Validate the configuration and print the resulting policy
    Check(ServeFlags),
    /// Show which rules and features work on a server for an app's user; changes nothing
    Doctor(doctor::DoctorFlags),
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
    /// Put deleted or changed keys back from the undo folder
    Restore(restore::RestoreFlags),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.command {
        Some(CliCommand::Check(flags)) => check::run(&flags),
        Some(CliCommand::Doctor(flags)) => doctor::run(flags),
        Some(CliCommand::Explain(flags)) => explain::run(flags),
        Some(CliCommand::Rules(flags)) => rules::run(&flags),
        Some(CliCommand::Report(flags)) => report::run(flags),
        Some(CliCommand::Run(flags)) => run::run(*flags),
        Some(CliCommand::Scan(flags)) => scan::run(flags),
        Some(CliCommand::Restore(flags)) => restore::run(flags),
        Some(CliCommand::Completions { shell }) => completions::run(shell),
        None => serve::run(cli.serve),
    };
    outcome.unwrap_or_else(|error| report_failure(&error))
}

fn report_failure(error: &anyhow::Error) -> ExitCode {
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
