//! Runs `scan` or `restore` to its end.

use std::{fs, process::Command};

use crate::support::*;

pub struct Finished {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// An empty `config` means no file.
    pub fn run(command: &mut Command, config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        if !config.is_empty() {
            fs::write(folder.path().join("respguard.toml"), config).unwrap();
            command.arg("--config").arg(folder.path().join("respguard.toml"));
        }
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let code = output.status.code().unwrap();
        Self { code, stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Checks the exit code, and that the output holds each text.
    #[track_caller]
    pub fn says(&self, code: i32, texts: &[&str]) -> &Self {
        let all = self.output();
        assert_eq!(self.code, code, "{all}");
        texts.iter().for_each(|text| assert!(all.contains(text), "{text:?} is not in:\n{all}"));
        self
    }

    #[track_caller]
    pub fn omits(&self, text: &str) -> &Self {
        assert!(!self.output().contains(text), "{text:?} is in:\n{}", self.output());
        self
    }

    fn output(&self) -> String {
        self.stdout.clone() + &self.stderr
    }
}

/// Runs the commands in large pipelines, and checks that none fails.
pub fn fill(client: &mut Wire, commands: impl IntoIterator<Item = String>) {
    for chunk in commands.into_iter().collect::<Vec<_>>().chunks(2000) {
        let replies = client.pipeline(chunk);
        assert_eq!(replies.iter().find(|reply| reply.starts_with('-')), None);
    }
}
