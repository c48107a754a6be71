//! What `respguard scan` found, as text, JSON or HTML. A [`Tally`] takes the keys one by one.

mod html;
mod model;
mod tally;
mod text;

pub use model::{Gap, PolicyRow, ScanReport, WarningKind};
pub use tally::{KeyExpiry, ScannedKey, Tally};

use std::io::{self, Write};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ScanFormat {
    Text,
    Json,
    Html,
}

impl ScanReport {
    /// Text has colours, so give it an `anstream` stream, which removes them where there is no
    /// terminal.
    pub fn write(&self, format: ScanFormat, out: &mut dyn Write) -> io::Result<()> {
        match format {
            ScanFormat::Text => text::write(self, out),
            ScanFormat::Json => super::write_json(self, out),
            ScanFormat::Html => html::write(self, out),
        }
    }
}
