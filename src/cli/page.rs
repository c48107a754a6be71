//! Lays out text for a terminal: headings, labelled lines, tables and progress bars.

use std::{
    fmt::Display,
    io::{self, Write},
    iter,
};

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use textwrap::{Options, WordSeparator, WordSplitter, core::display_width};

use crate::{
    guard::Action,
    report::style::{BOLD, DIM},
};

const WIDTH: usize = 100;
/// The template of a progress bar that counts keys.
pub const KEY_PROGRESS: &str = "{bar:40} {human_pos} of {human_len} keys, {eta} left";

/// Collects styled text. The styles are dropped when stdout is not a terminal.
#[derive(Default)]
pub struct TextPage(String);

impl TextPage {
    pub fn heading(&mut self, title: impl Display) {
        self.gap();
        self.verbatim(0, styled(BOLD, title));
    }

    pub fn gap(&mut self) {
        if !self.0.is_empty() {
            self.0.push('\n');
        }
    }

    /// Text whose lines are kept as they are.
    pub fn verbatim(&mut self, indent: usize, text: impl Display) {
        self.0 += &textwrap::indent(&format!("{text}\n"), &" ".repeat(indent));
    }

    pub fn paragraph(&mut self, indent: usize, text: impl Display) {
        self.wrap_after(&" ".repeat(indent), &text.to_string());
    }

    /// Aligned columns, of which the last one wraps.
    pub fn table<const N: usize>(&mut self, rows: impl IntoIterator<Item = [String; N]>) {
        let rows: Vec<_> = rows.into_iter().collect();
        let widest =
            |column: usize| rows.iter().map(|row| display_width(&row[column])).max().unwrap_or(0);
        let widths: Vec<_> = (0..N - 1).map(widest).collect();
        for row in &rows {
            let mut lead = "  ".to_owned();
            for (cell, width) in row.iter().zip(&widths) {
                lead += &format!("{cell}{}", " ".repeat(width + 2 - display_width(cell)));
            }
            self.wrap_after(&lead, &row[N - 1]);
        }
    }

    /// A table of labels and their values.
    pub fn facts<'a>(&mut self, facts: impl IntoIterator<Item = (&'a str, String)>) {
        self.table(facts.into_iter().map(|(label, fact)| [dimmed(label), fact]));
    }

    pub fn print(&self) -> io::Result<()> {
        anstream::stdout().write_all(self.0.as_bytes())
    }

    /// Writes `lead`, and then `text` wrapped in the space to its right.
    fn wrap_after(&mut self, lead: &str, text: &str) {
        let blank = " ".repeat(display_width(lead));
        let options = Options::new(WIDTH.saturating_sub(blank.len()).max(40))
            .break_words(false)
            .word_separator(WordSeparator::AsciiSpace)
            .word_splitter(WordSplitter::NoHyphenation);
        let leads = iter::once(lead).chain(iter::repeat(&*blank));
        for (lead, line) in leads.zip(textwrap::wrap(text, options)) {
            self.0 += format!("{lead}{line}").trim_end();
            self.0.push('\n');
        }
    }
}

/// `text` in the colour that stands for `action`.
pub fn coloured(action: Action, text: impl Display) -> String {
    let style = match action {
        Action::Off => DIM,
        Action::Drill | Action::Warn | Action::Delay => AnsiColor::Yellow.on_default(),
        Action::Rewrite => AnsiColor::Cyan.on_default(),
        Action::Block => AnsiColor::Red.on_default(),
    };
    styled(style, text)
}

pub fn dimmed(text: impl Display) -> String {
    styled(DIM, text)
}

/// Shows only on a terminal.
pub fn progress_bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear)
}

fn styled(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}
