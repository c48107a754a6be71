//! The log on stderr. A reader that stops reading must not hold up the workers.

use std::{
    fmt,
    fs::File,
    io::{self, IsTerminal, Write},
    os::fd::AsFd,
    sync::{
        Arc, OnceLock,
        atomic::Ordering::Relaxed,
        mpsc::{self, SyncSender},
    },
    thread,
    time::Duration,
};

use clap::ValueEnum;
use tracing::field::{Field, Visit};
use tracing_subscriber::{
    field::{RecordFields, VisitOutput},
    filter::Targets,
    fmt::{
        FormatFields,
        format::{DefaultVisitor, Writer},
        writer::BoxMakeWriter,
    },
    prelude::*,
};

use crate::observe::Health;

/// Further lines are dropped, and counted.
const QUEUED_LINES: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// Dropping it waits up to a second for the queued lines to be written.
pub struct Log(Arc<LogQueue>);

struct LogQueue {
    messages: SyncSender<LogMessage>,
    health: OnceLock<Arc<Health>>,
}

enum LogMessage {
    Line(Vec<u8>),
    /// The sender is dropped once all earlier lines are written.
    Flush(#[expect(dead_code, reason = "only its drop matters")] mpsc::Sender<()>),
}

impl Log {
    /// Installs the process's logger. Keep the result until the end, so that no line is lost.
    pub fn start(format: LogFormat, filter: Targets) -> Self {
        let (messages, queued) = mpsc::sync_channel(QUEUED_LINES);
        let queue = Arc::new(LogQueue { messages, health: OnceLock::new() });
        // A write to a file does not wait for a reader, and a queue would lose lines in a crash.
        let writer = if stderr_is_file() {
            BoxMakeWriter::new(io::stderr)
        } else {
            thread::spawn(move || {
                for message in queued {
                    if let LogMessage::Line(line) = message {
                        _ = io::stderr().write_all(&line);
                    }
                }
            });
            BoxMakeWriter::new(queue.clone())
        };
        let log = tracing_subscriber::fmt()
            .with_writer(writer)
            .with_target(false)
            .log_internal_errors(false);
        match format {
            LogFormat::Text => log
                .with_ansi(io::stderr().is_terminal())
                .fmt_fields(TextFields)
                .finish()
                .with(filter)
                .init(),
            LogFormat::Json => log.json().flatten_event(true).finish().with(filter).init(),
        }
        Self(queue)
    }

    pub fn count_dropped_lines_in(&self, health: &Arc<Health>) {
        self.0.health.get_or_init(|| health.clone());
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (sender, flushed) = mpsc::channel();
        _ = self.0.messages.try_send(LogMessage::Flush(sender));
        _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// The logger writes each record in one call.
impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.messages.try_send(LogMessage::Line(line.into())).is_err()
            && let Some(health) = self.health.get()
        {
            health.dropped_log_lines.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Leaves out a finding's blocks of configuration, which are unreadable on one line.
struct TextFields;

impl<'w> FormatFields<'w> for TextFields {
    fn format_fields<R: RecordFields>(&self, writer: Writer<'w>, fields: R) -> fmt::Result {
        let mut text = DefaultVisitor::new(writer, true);
        fields.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if !matches!(field.name(), "allow" | "limit") {
                text.record_debug(field, value);
            }
        });
        text.finish()
    }
}

fn stderr_is_file() -> bool {
    let stderr = io::stderr().as_fd().try_clone_to_owned();
    stderr.and_then(|stderr| File::from(stderr).metadata()).is_ok_and(|found| found.is_file())
}
