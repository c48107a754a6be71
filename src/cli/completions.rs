//! `respguard completions`: prints a completion script.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::CommandFactory;
use clap_complete::Shell;

pub fn run(shell: Shell) -> anyhow::Result<ExitCode> {
    // The generator panics when a write fails, so it gets a buffer rather than a pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Cli::command(), "respguard", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
